//! The `zero` command.

mod config;
mod data;
mod doctor;
mod export;
mod hub;
mod monitor;
mod plan;
mod ranks;
mod report;
mod settings;
mod status;
mod stop;
mod train;

use std::process::ExitCode;

use clap::Parser;

/// Fine-tunes language models under ZeRO-3 and pipeline parallelism.
#[derive(Parser)]
#[command(name = "zero", version)]
enum Command {
    /// Fine-tune a Llama model, whole or with LoRA
    Train(Box<train::Args>),
    /// Show what a ds_config.json resolves to, and what it ignores
    Config(Box<config::Args>),
    /// Estimate a run's memory and traffic from the model's config alone
    Plan(Box<plan::Args>),
    /// Check and time the kernels and transports that a job here would use
    Doctor(doctor::Args),
    /// Turn a checkpoint into a Hugging Face model or a PEFT adapter
    Export(export::Args),
}

fn main() -> ExitCode {
    zero_candle::ops::keep_freed_memory();
    let command = Command::parse();
    report::start_log(matches!(&command, Command::Train(args) if args.trace.is_some()));
    match command {
        Command::Train(args) => train::main(&args),
        Command::Config(args) => report::exit(config::run(&args).map(|()| 0)),
        Command::Plan(args) => report::exit(plan::run(&args).map(|()| 0)),
        Command::Doctor(args) => args.ranks.run(|comm| doctor::run(&args, comm)),
        Command::Export(args) => report::exit(export::run(&args).map(|()| 0)),
    }
}
