//! `zero import`: a checkpoint of DeepSpeed's becomes a run that `zero train --resume` continues.

use std::path::PathBuf;

use anyhow::Result;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A ZeRO checkpoint: a tag's folder, the folder with `latest`, or a Trainer's checkpoint-N
    #[arg(value_name = "DEEPSPEED_FOLDER")]
    folder: PathBuf,
    /// The model that the run started from: a folder, or a name on the Hub
    #[arg(long, value_name = "HUB_ID|DIR")]
    model: PathBuf,
    /// The branch, tag or commit of a model on the Hub [default: main]
    #[arg(long, value_name = "NAME")]
    revision: Option<String>,
    /// The new run's folder, for `zero train --out DIR --resume`
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// The run's ds_config.json [default: the copy in the checkpoint]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// A folder with a LoRA run's adapter_config.json [default: the checkpoint's, as Trainer saves it]
    #[arg(long, value_name = "DIR")]
    adapter: Option<PathBuf>,
}

pub fn run(args: &Args) -> Result<()> {
    anyhow::bail!("cannot import {args:?} yet")
}
