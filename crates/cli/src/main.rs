//! The `zero` command.

mod data;
mod doctor;
mod hub;
mod ranks;
mod report;
mod settings;
mod status;
mod train;

use std::process::ExitCode;

use clap::Parser;

/// Fine-tunes language models under ZeRO-3 and pipeline parallelism.
#[derive(Parser)]
#[command(name = "zero", version)]
enum Command {
    /// Fine-tune a Llama model, whole or with LoRA
    Train(Box<train::Args>),
    /// Check and time the kernels and transports that a job here would use
    Doctor(doctor::Args),
}

fn main() -> ExitCode {
    let command = Command::parse();
    report::start_log();
    match command {
        Command::Train(args) => args.ranks.run(|comm| train::run(&args, comm)),
        Command::Doctor(args) => args.ranks.run(|comm| doctor::run(&args, comm)),
    }
}
