//! The flags of `zero train`.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::{ValueEnum, value_parser};
use zero_pipe::ScheduleKind;

use crate::ranks::Ranks;
use crate::settings::Settings;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A folder with a Hugging Face model, or a model's name on the Hub
    #[arg(long, value_name = "HUB_ID|DIR")]
    pub model: PathBuf,
    /// The branch, tag or commit of a model on the Hub [default: main]
    #[arg(long, value_name = "NAME")]
    pub revision: Option<String>,
    /// JSON Lines of {"text"} or {"input_ids"}, one sample a line
    #[arg(long, value_name = "FILE")]
    pub data: PathBuf,
    /// The folder for metrics.jsonl and final/
    #[arg(long, value_name = "DIR")]
    pub out: PathBuf,
    /// Replace the run that --out holds
    #[arg(long)]
    pub overwrite: bool,
    /// A DeepSpeed ds_config.json [default: ZeRO-3 with AdamW]
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// Train a new LoRA adapter of this rank, and freeze the model
    #[arg(long, value_name = "RANK", conflicts_with = "adapter", value_parser = value_parser!(u16).range(1..=4096))]
    pub lora: Option<u16>,
    /// Go on training the PEFT adapter in this folder, and freeze the model
    #[arg(long, value_name = "DIR")]
    pub adapter: Option<PathBuf>,

    /// The run's last step [default: one epoch]
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..), help_heading = "Training")]
    pub steps: Option<u64>,
    /// Cut longer samples to this many tokens [default: the model's limit, at most 2048]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(2..), help_heading = "Training")]
    pub seq_len: Option<u32>,
    /// Take the samples in the file's order
    #[arg(long, help_heading = "Training")]
    pub no_shuffle: bool,
    /// Seeds the shuffle, new adapters and dropout
    #[arg(long, value_name = "N", default_value_t = 0, help_heading = "Training")]
    pub seed: u64,
    #[command(flatten)]
    pub settings: Settings,

    /// Pipeline stages; the ranks are shared out evenly among them [default: 1]
    #[arg(long, value_name = "N", help_heading = "Layout")]
    pub stages: Option<NonZeroUsize>,
    /// The order in which a pipeline runs its micro-batches: 1f1b, gpipe, interleaved or interleaved:CHUNKS
    #[arg(long, value_name = "NAME", default_value = "1f1b", help_heading = "Layout")]
    pub schedule: ScheduleKind,
    /// Shard within groups of this many ranks, and replicate across the groups [default: all of a stage's ranks]
    #[arg(long, value_name = "N", help_heading = "Layout")]
    pub shard_ranks: Option<NonZeroUsize>,
    /// How gradients are summed over ranks [default: ordered on one machine's CPU, else local]
    #[arg(long, value_enum, help_heading = "Layout")]
    pub reduction: Option<Reduction>,
    /// Recompute each block's activations in the backward pass, to save memory
    #[arg(long, help_heading = "Layout")]
    pub recompute: bool,

    #[command(flatten)]
    pub ranks: Ranks,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum Reduction {
    /// In micro-batch order: the same bits on any number of ranks
    Ordered,
    /// Within each rank and machine first: less traffic
    Local,
}
