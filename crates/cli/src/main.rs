//! The `zero` command.

mod adapter;
mod config;
mod data;
mod doctor;
mod export;
mod hub;
mod import;
mod layout;
mod plan;
mod ranks;
mod report;
mod sequences;
mod settings;
mod state;
mod status;
mod train;

use std::env;
use std::process::ExitCode;

use clap::Parser;
use zero_run::limits;

#[global_allocator]
static ALLOCATOR: limits::Allocator = limits::Allocator;

/// Fine-tunes language models under ZeRO-3 and pipeline parallelism.
#[derive(Parser)]
#[command(name = "zero", version)]
enum Command {
    /// Fine-tune a Llama model, whole or with LoRA
    Train(Box<train::Args>),
    /// Show samples as they will train, and count their tokens
    Data(Box<data::Args>),
    /// Show what a ds_config.json resolves to, and what it ignores
    Config(Box<config::Args>),
    /// Estimate a run's memory and traffic from the model's config alone
    Plan(Box<plan::Args>),
    /// Check and time the kernels and transports that a job here would use
    Doctor(doctor::Args),
    /// Turn a checkpoint into a Hugging Face model or a PEFT adapter
    Export(export::Args),
    /// Turn a DeepSpeed checkpoint into a run that `zero train --resume` continues
    Import(Box<import::Args>),
}

fn main() -> ExitCode {
    limits::report_breaches("allow more, or see with `zero plan` what needs less");
    zero_candle::ops::keep_freed_memory();
    let mut words: Vec<_> = env::args_os().collect();
    let mut inert = Vec::new();
    if words.get(1).is_some_and(|command| command == "train") {
        match train::translate(&words.split_off(2)) {
            Ok(translated) => {
                words.extend(translated.words);
                inert = translated.inert;
            }
            Err(error) => return report::exit(Err(error)),
        }
    }
    let command = Command::parse_from(words);
    report::start_log(matches!(&command, Command::Train(args) if args.trace.is_some()));
    match command {
        Command::Train(args) => train::main(&args, &inert),
        Command::Data(args) => report::exit(data::run(&args).map(|()| 0)),
        Command::Config(args) => report::exit(config::run(&args).map(|()| 0)),
        Command::Plan(args) => report::exit(plan::run(&args).map(|()| 0)),
        Command::Doctor(args) => args.ranks.run(|comm| doctor::run(&args, comm)),
        Command::Import(args) => report::exit(import::run(&args).map(|()| 0)),
        Command::Export(args) => report::exit(export::run(&args).map(|()| 0)),
    }
}
