//! The `zero` command.

mod data;
mod hub;
mod ranks;
mod report;
mod status;
mod train;

use std::process::ExitCode;

use clap::Parser;

/// Fine-tunes language models under ZeRO-3 and pipeline parallelism.
#[derive(Parser)]
#[command(name = "zero", version)]
enum Command {
    /// Fine-tune a Llama model, whole or with LoRA
    Train(train::Args),
}

fn main() -> ExitCode {
    let command = Command::parse();
    report::start_log();
    match command {
        Command::Train(args) => args.ranks.run(|comm| train::run(&args, comm)),
    }
}
