//! The flags of `zero plan`.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::builder::ArgPredicate;
use clap::value_parser;

use crate::layout::Layout;
use crate::ranks::Device;
use crate::sequences::Sequences;
use crate::settings::{Settings, positive};

// A flag means what it does in `zero train`.
#[derive(Clone, Debug, clap::Args)]
pub struct Args {
    /// A folder with a Hugging Face config.json, or a model's name on the Hub; no weights are needed
    #[arg(long, value_name = "HUB_ID|DIR")]
    pub model: PathBuf,
    /// The branch, tag or commit of a model on the Hub [default: main]
    #[arg(long, value_name = "NAME")]
    pub revision: Option<String>,
    /// A DeepSpeed ds_config.json [default: ZeRO-3 with AdamW]
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// The tokens in the longest sample [default: the model's limit, at most 2048]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(2..))]
    pub seq_len: Option<u32>,
    /// Print one JSON object in place of the table
    #[arg(long)]
    pub json: bool,

    #[command(flatten)]
    pub adapter: crate::adapter::Args,

    /// The ranks of the whole job
    #[arg(long, value_name = "N", default_value = "1", help_heading = "Layout")]
    pub ranks: NonZeroUsize,
    /// Where the ranks would compute; this machine needs no GPU [default: cuda with --gpu-memory, otherwise cpu]
    #[arg(long, value_enum, default_value = "cpu", hide_default_value = true, help_heading = "Layout")]
    #[arg(default_value_if("gpu_memory", ArgPredicate::IsPresent, "cuda"))]
    pub device: Device,
    #[command(flatten)]
    pub layout: Layout,

    /// Say whether the job fits GPUs of this size and, if not, the cheapest change that would
    #[arg(long, value_name = "GIB", value_parser = positive, help_heading = "Hardware")]
    pub gpu_memory: Option<f64>,
    /// What a rank sustains while it computes; on the CPU, times are given only with this [default: 400]
    #[arg(long, value_name = "RATE", value_parser = positive, help_heading = "Hardware")]
    pub tflops: Option<f64>,
    /// Each rank's link to other machines, in Gbit/s each way
    #[arg(long, value_name = "RATE", default_value = "400", value_parser = positive, help_heading = "Hardware")]
    pub link_gbits: f64,
    /// Each rank's link within its machine, in Gbit/s each way
    #[arg(long, value_name = "RATE", default_value = "3600", value_parser = positive, help_heading = "Hardware")]
    pub machine_gbits: f64,
    /// The ranks of one machine [default: 8 GPUs, or all CPU ranks]
    #[arg(long, value_name = "N", help_heading = "Hardware")]
    pub machine_ranks: Option<NonZeroUsize>,

    #[command(flatten)]
    pub sequences: Sequences,
    #[command(flatten)]
    pub settings: Settings,
}
