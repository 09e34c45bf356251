//! The whole optimizer step: norm, verdict, clipping, AdamW and the cast to bf16.

use anyhow::{Result, ensure};
use zero_partition::{Comm, Config, DType, ParamId, ParamSpec, Partition, Setup};

use crate::figure::{Figure, measure};
use crate::models::{self, Noise};

const WIDTH: usize = 2048;
/// Parameters a rank.
const LOCAL: usize = 64 << 20;
/// For each parameter, the norm reads the gradient, and the update reads it again with the master and two moments.
pub const BYTES_READ: usize = 4 + 4 * 4;
/// The update writes the master, the moments and the bf16 weight.
pub const BYTES_WRITTEN: usize = 3 * 4 + 2;
const RUNS: usize = 7;

/// Square bf16 matrices, of `local` parameters a rank in all.
pub fn matrices(comm: &Comm, local: usize) -> Vec<ParamSpec> {
    let layers = 0..comm.size() * local / (WIDTH * WIDTH);
    layers.map(|layer| ParamSpec::new(format!("{layer}.weight"), [WIDTH, WIDTH], DType::BF16)).collect()
}

/// Collective: gives every parameter a gradient.
pub fn backward(partition: &mut Partition, noise: &Noise) -> Result<()> {
    for index in 0..partition.params().len() {
        let mut gradient = partition.device().scratch(DType::BF16, partition.params()[index].numel())?;
        noise.write(gradient.as_mut_slice()?);
        partition.reduce_scatter(vec![(ParamId::new(index), Some(gradient))])?;
    }
    Ok(())
}

/// Collective: the seconds of `runs` steps.
pub fn time_steps(comm: &Comm, partition: &mut Partition, runs: usize) -> Result<Vec<f64>> {
    let noise = Noise::new();
    let step = |partition: &mut Partition, ()| {
        ensure!(!partition.step()?.skipped(), "a step was skipped");
        Ok(())
    };
    measure(comm, runs, partition, |partition| backward(partition, &noise), step)
}

pub fn step(comm: &Comm) -> Result<Vec<Figure>> {
    let config = Config::from_json(models::config(1))?;
    let mut partition = Setup::new(comm, &config).weights(&Noise::new()).partition(matrices(comm, LOCAL))?;
    let seconds = time_steps(comm, &mut partition, RUNS)?;
    let gigabytes = ((BYTES_READ + BYTES_WRITTEN) * LOCAL * comm.size()) as f64 / 1e9;
    Ok(vec![
        Figure::new("a step", "ns/parameter", seconds.iter().map(|seconds| seconds * 1e9 / LOCAL as f64)),
        Figure::rate("read and written by the step", "GB/s", gigabytes, &seconds),
    ])
}
