//! `zero plan`: the memory and traffic of a run, worked out from the model's `config.json` alone.

mod formula;
mod gathers;
mod job;
mod print;
mod stage;
mod working;

use std::io::{self, Write};
use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::value_parser;
use zero_pipe::ScheduleKind;

use self::job::Job;
use self::print::Plan;
use crate::ranks::Device;
use crate::settings::Settings;
use crate::train::Reduction;

// A flag means what it does in `zero train`.
#[derive(Clone, Debug, clap::Args)]
pub struct Args {
    /// A folder with a Hugging Face config.json, or a model's name on the Hub; no weights are needed
    #[arg(long, value_name = "HUB_ID|DIR")]
    model: PathBuf,
    /// The branch, tag or commit of a model on the Hub [default: main]
    #[arg(long, value_name = "NAME")]
    revision: Option<String>,
    /// A DeepSpeed ds_config.json [default: ZeRO-3 with AdamW]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The tokens in the longest sample [default: the model's limit, at most 2048]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(2..))]
    seq_len: Option<u32>,
    /// Print one JSON object in place of the table
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    adapter: crate::adapter::Args,

    /// The ranks of the whole job
    #[arg(long, value_name = "N", default_value = "1", help_heading = "Layout")]
    ranks: NonZeroUsize,
    /// Where the ranks would compute; this machine needs no GPU
    #[arg(long, value_enum, default_value_t = Device::Cpu, help_heading = "Layout")]
    device: Device,
    /// Pipeline stages; the ranks are shared out evenly among them [default: 1]
    #[arg(long, value_name = "N", help_heading = "Layout")]
    stages: Option<NonZeroUsize>,
    /// The order in which a pipeline runs its micro-batches: 1f1b, gpipe, interleaved or interleaved:CHUNKS
    #[arg(long, value_name = "NAME", default_value = "1f1b", help_heading = "Layout")]
    schedule: ScheduleKind,
    /// Shard within groups of this many ranks, and replicate across the groups [default: all of a stage's ranks]
    #[arg(long, value_name = "N", help_heading = "Layout")]
    shard_ranks: Option<NonZeroUsize>,
    /// How gradients are summed over ranks [default: ordered on the CPU, local on GPUs]
    #[arg(long, value_enum, help_heading = "Layout")]
    reduction: Option<Reduction>,
    /// Recompute each block's activations in the backward pass, to save memory
    #[arg(long, help_heading = "Layout")]
    recompute: bool,

    #[command(flatten)]
    settings: Settings,
}

pub fn run(args: &Args) -> Result<()> {
    let job = Job::read(args)?;
    let plan = Plan::new(&job, stage::estimate(&job)?);
    let text = if args.json { format!("{:#}\n", plan.json()) } else { plan.to_string() };
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written.context("cannot print the plan"),
    }
}
