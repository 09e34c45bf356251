//! Checkpoints, and offload to files.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::Result;
use rustix::fs::{OFlags, fcntl_setfl};
use serde_json::{Value, json};
use zero_partition::{Checkpoints, Comm, Config, Partition, Setup};

use crate::figure::{Figure, MIB, across_ranks, copy_seconds, measure};
use crate::models::{self, Noise, Shape};
use crate::optimizer::{BYTES_READ, BYTES_WRITTEN, backward, matrices, time_steps};
use crate::run::{Mode, Run, scratch};

/// Parameters a rank.
const LOCAL: usize = 16 << 20;
/// A parameter's fp32 master and two moments.
const BYTES_SAVED: usize = 12;
/// Those, its fp32 gradient and its bf16 weight.
const BYTES_OF_STATE: usize = BYTES_SAVED + 4 + 2;
const RUNS: usize = 5;

fn partition(comm: &Comm, config: Value) -> Result<Partition> {
    Ok(Setup::new(comm, &Config::from_json(config)?)
        .weights(&Noise::new())
        .partition(matrices(comm, LOCAL))?)
}

pub fn save(comm: &Comm) -> Result<Vec<Figure>> {
    let folder = scratch()?;
    let paths = comm.exchange("sharing the folder", &serde_json::to_vec(folder.path())?)?;
    let checkpoints = Checkpoints::open(comm, serde_json::from_slice::<PathBuf>(&paths[0])?)?;
    let mut state = (partition(comm, models::config(1))?, checkpoints);
    state.1.reserve(&state.0)?;
    let (noise, mut first) = (Noise::new(), None);
    let train = |(partition, checkpoints): &mut (Partition, Checkpoints)| {
        checkpoints.wait()?;
        backward(partition, &noise)?;
        Ok(partition.step()?)
    };
    let stalls = measure(comm, RUNS, &mut state, train, |(partition, checkpoints), _| {
        let start = Instant::now();
        checkpoints.save(partition, Value::Null)?;
        first.get_or_insert(start.elapsed().as_secs_f64());
        Ok(())
    })?;
    state.1.wait()?;
    Ok(vec![
        Figure::milliseconds("a save stalls training", &stalls),
        Figure::milliseconds("one copy of the rank's state", &copy_seconds(comm, RUNS, BYTES_SAVED * LOCAL)?),
        Figure::milliseconds("the first save", &across_ranks(comm, first.as_slice(), f64::max)?),
    ])
}

fn offloaded(folder: &Path) -> Value {
    let mut config = models::config(1);
    for section in ["offload_optimizer", "offload_param"] {
        config["zero_optimization"][section] = json!({"device": "nvme", "nvme_path": folder});
    }
    config
}

/// Collective: the seconds in which all ranks at once read and write a step's bytes, in order and with direct I/O.
fn sequential_seconds(comm: &Comm, folder: &Path) -> Result<Vec<f64>> {
    const REQUEST: usize = 16 << 20;
    const ALIGNMENT: usize = 4096;
    let mut file = tempfile::tempfile_in(folder)?;
    let mut memory = vec![1u8; REQUEST + ALIGNMENT];
    let skip = memory.as_ptr().align_offset(ALIGNMENT);
    let buffer = &mut memory[skip..][..REQUEST];
    fcntl_setfl(&file, OFlags::DIRECT)?;
    let offsets = |bytes: usize| (0..(bytes * LOCAL) as u64).step_by(REQUEST);
    offsets(BYTES_READ).try_for_each(|at| file.write_all_at(buffer, at))?;
    let pass = |file: &mut File, ()| {
        offsets(BYTES_READ).try_for_each(|at| file.read_exact_at(buffer, at))?;
        Ok(offsets(BYTES_WRITTEN).try_for_each(|at| file.write_all_at(buffer, at))?)
    };
    measure(comm, RUNS, &mut file, |_| Ok(()), pass)
}

pub fn offload_step(comm: &Comm) -> Result<Vec<Figure>> {
    let folder = scratch()?;
    let steps = time_steps(comm, &mut partition(comm, offloaded(folder.path()))?, RUNS)?;
    let gigabytes = ((BYTES_READ + BYTES_WRITTEN) * LOCAL * comm.size()) as f64 / 1e9;
    Ok(vec![
        Figure::rate("the optimizer step", "GB/s", gigabytes, &steps),
        Figure::rate("sequential I/O", "GB/s", gigabytes, &sequential_seconds(comm, folder.path())?),
    ])
}

pub fn offload_memory() -> Result<Vec<Figure>> {
    let shape = Shape { vocabulary: 16384, hidden: 1024, inner: 2816, layers: 20, kv_heads: 4 };
    let folder = scratch()?;
    let run = Run { config: offloaded(folder.path()), weigh: true, ..Run::new(Mode::Full, 2) };
    let (ranks, trace) = (run.ranks as f64, run.on_random_model(shape)?);
    Ok(vec![
        Figure::one("the job's peak PSS", "MiB", trace.peak_mib(None) * ranks),
        Figure::one("its training state", "MiB", (BYTES_OF_STATE * shape.parameters()) as f64 / MIB),
        Figure::one("a training step", "s", trace.seconds[1]),
    ])
}
