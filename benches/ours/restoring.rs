//! The memory that it takes to load and to export a checkpoint of SmolLM2-135M's full fine-tune.

use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result};
use zero_partition::{Checkpoint, Comm, Config, Setup};

use crate::figure::{Figure, MIB, across_ranks};
use crate::models::{self, SMOL};
use crate::process::{peak_resident_mib, watch};
use crate::run::{Mode, Run, Trace, scratch};
use crate::{RANKS, launch};

/// A parameter's bf16 weight, its fp32 master and two moments.
const BYTES_LOADED: usize = 2 + 3 * 4;

fn saved() -> Result<Trace> {
    Run { tokens: 8..=8, save: true, ..Run::new(Mode::Full, 2) }.trace()
}

/// The largest unit is the embedding, here in bf16.
fn allowance() -> Figure {
    let bytes = BYTES_LOADED * SMOL.parameters() / RANKS + 2 * SMOL.vocabulary * SMOL.hidden;
    Figure::one("a rank's shard and one unit", "MiB", bytes as f64 / MIB)
}

/// New processes do the loading, so that their peak is its own. They print the figures.
pub fn load() -> Result<Vec<Figure>> {
    launch(["--load".as_ref(), saved()?.checkpoint(1).as_os_str()])?;
    Ok(Vec::new())
}

pub fn load_on_rank(comm: &Comm, path: &Path) -> Result<Vec<Figure>> {
    let (checkpoint, config) = (Checkpoint::open(path)?, Config::from_json(models::config(1))?);
    let _partition = Setup::new(comm, &config).resume(&checkpoint).partition(checkpoint.params().to_vec())?;
    let peak = peak_resident_mib(std::process::id()).context("/proc has no peak for this process")?;
    Ok(vec![Figure::new("peak RSS a rank", "MiB", across_ranks(comm, &[peak], f64::max)?), allowance()])
}

pub fn export() -> Result<Vec<Figure>> {
    let (trace, folder) = (saved()?, scratch()?);
    let mut command = Command::new(env!("CARGO_BIN_EXE_zero"));
    command.arg("export").arg(trace.checkpoint(1)).arg("--out").arg(folder.path().join("model"));
    let mut peak = 0f64;
    watch(command.stdout(Stdio::null()).spawn()?, Duration::from_millis(2), |pid| {
        peak = peak.max(peak_resident_mib(pid).unwrap_or_default());
    })?;
    Ok(vec![Figure::one("peak RSS of zero export", "MiB", peak), allowance()])
}
