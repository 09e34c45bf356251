//! Gathers and reductions of SmolLM2-135M's tensors: bf16 weights with fp32 adapters.

use anyhow::{Result, ensure};
use zero_partition::comm::{Gradient, Reduce, shard_len};
use zero_partition::{Buffer, Comm, Config, DType, ParamId, ParamSpec, Partition, Setup};

use crate::figure::{Figure, copy_seconds, measure};
use crate::models::{Noise, SMOL};

const RUNS: usize = 201;
/// DeepSpeed's default `stage3_param_persistence_threshold`.
const PERSISTENT: usize = 100_000;

pub fn gather_persistent(comm: &Comm) -> Result<Vec<Figure>> {
    let small = SMOL.params(true).into_iter().filter(|spec| spec.numel() <= PERSISTENT);
    gather(comm, small.collect(), 9_839_232)
}

pub fn gather_block(comm: &Comm) -> Result<Vec<Figure>> {
    gather(comm, SMOL.block(0, true), 7_405_824)
}

/// `bytes` is what the peers gather.
fn gather(comm: &Comm, specs: Vec<ParamSpec>, bytes: usize) -> Result<Vec<Figure>> {
    let ids: Vec<_> = (0..specs.len()).map(ParamId::new).collect();
    let specs = specs.into_iter().map(ParamSpec::frozen).collect();
    let mut partition = Setup::new(comm, &Config::default()).partition(specs)?;
    // As in the MPI peer, each shard has just been written, so no other core's cache holds it.
    let rewrite = |partition: &mut Partition| {
        let mut gathered = partition.gathered(&ids)?;
        ensure!(ids.iter().filter_map(|&id| Some(gathered.get_mut(id)?.size())).sum::<usize>() == bytes);
        Ok(gathered.commit()?)
    };
    let seconds = measure(comm, RUNS, &mut partition, rewrite, |partition, ()| {
        Ok(partition.allgather_params_coalesced(&ids)?.wait().map(drop)?)
    })?;
    Ok(vec![
        Figure::milliseconds(format!("gather and release {} tensors", ids.len()), &seconds),
        Figure::milliseconds("both ranks copy those bytes", &copy_seconds(comm, RUNS, bytes)?),
    ])
}

/// Through [`Comm`], because a [`Partition`] leaves its last reduction running.
pub fn reduce_scatter(comm: &Comm) -> Result<Vec<Figure>> {
    let (device, noise, specs) = (comm.device(), Noise::new(), SMOL.block(0, false));
    let sums = specs.iter().map(|spec| device.zeros(DType::F32, shard_len(spec.numel(), comm.size())));
    let backward = |sums: &mut Vec<Buffer>| {
        let part = |(spec, sum): (&ParamSpec, Buffer)| {
            let mut gradient = device.scratch(DType::BF16, spec.numel())?;
            noise.write(gradient.as_mut_slice()?);
            Ok(Reduce { gradient: Gradient::Full(gradient), numel: spec.numel(), sum, fresh: true })
        };
        specs.iter().zip(sums.drain(..)).map(part).collect()
    };
    let seconds = measure(comm, RUNS, &mut sums.collect::<Result<_, _>>()?, backward, |sums, parts| {
        *sums = comm.reduce_scatter("a block", parts, comm.default_reduction())?.wait()?;
        Ok(())
    })?;
    // A rank reads its shard of both gradients, and writes as many bytes of sums.
    let bytes = specs.iter().map(|spec| 2 * spec.numel()).sum();
    Ok(vec![
        Figure::milliseconds("a block's bf16 gradients into fp32 shards", &seconds),
        Figure::milliseconds("both ranks copy those bytes", &copy_seconds(comm, RUNS, bytes)?),
    ])
}
