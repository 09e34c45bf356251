//! Hybrid sharding: how every copy of a stage comes by the same total gradient.
//!
//! Under local reduction each copy sums its own micro-batches, and the copies' sums are [added](add) at the step.
//! That order depends on the layout. So under ordered reduction all the stage's ranks reduce each micro-batch
//! together, as they do with one copy, and at the step only [redistribute] the finished sums to the larger shards.

use std::ops::Range;

use zero_comm::{Gradient, Message, Reduce, Reduction, Shard, shard_len, shard_range};
use zero_device::{Buffer, CopyJob, DType};

use super::describe;
use crate::buckets::buckets;
use crate::error::Result;
use crate::param::{ParamId, ParamSpec};
use crate::storage::{Array, Storage};
use crate::topology::Topology;

/// Collective: replaces each of `totals` by its sum over the replicas. Each replica sums a part and shares it, so all
/// end with the same bits.
pub(super) fn add<'a>(
    topology: &Topology,
    storage: &Storage,
    specs: &[ParamSpec],
    totals: impl Iterator<Item = (ParamId, &'a mut Array)>,
    order: Reduction,
    bucket: usize,
) -> Result<()> {
    let replicas = &topology.replicas;
    for mut totals in buckets(totals, bucket, |(_, total)| total.len()) {
        let call = describe(specs, &totals.iter().map(|total| total.0).collect::<Vec<_>>());
        let parts = totals.iter_mut().map(|(_, total)| {
            let sum = storage.device.zeros(DType::F32, shard_len(total.len(), replicas.size()))?;
            let gradient = Gradient::Full(total.take(storage, false)?);
            Ok(Reduce { gradient, numel: total.len(), sum, fresh: true })
        });
        let sums = replicas.reduce_scatter(call.clone(), parts.collect::<Result<_>>()?, order)?.wait()?;
        let shards: Vec<_> =
            sums.into_iter().zip(&totals).map(|(sum, (_, total))| Shard::new(sum, total.len())).collect();
        let wholes = replicas.all_gather(call, &shards.iter().collect::<Vec<_>>())?.wait()?;
        totals.into_iter().zip(wholes).try_for_each(|((_, total), whole)| total.put(storage, whole))?;
    }
    Ok(())
}

/// A parameter's gradient, as it is sharded in two ways.
pub(super) struct Resharding<'a> {
    pub id: ParamId,
    pub from: &'a Array,
    pub to: &'a mut Array,
}

/// Collective over the stage: fills each shard of a gradient on runs of `to_ranks` ranks, from the shards that
/// overlap it in the nearest run of `from_ranks`.
pub(super) fn redistribute<'a>(
    topology: &Topology,
    storage: &Storage,
    specs: &[ParamSpec],
    gradients: impl Iterator<Item = Resharding<'a>>,
    (from_ranks, to_ranks): (usize, usize),
    bucket: usize,
) -> Result<()> {
    let (stage, device) = (&topology.reducers, &storage.device);
    let (rank, ranks) = (stage.rank(), stage.size());
    for mut gradients in buckets(gradients, bucket, |gradient| gradient.to.len().max(gradient.from.len())) {
        let ids: Vec<_> = gradients.iter().map(|gradient| gradient.id).collect();
        // What one rank gives another: each piece's gradient, and its range in the giver's and the taker's shard.
        let pieces = |from: usize, to: usize| {
            ids.iter().enumerate().filter_map(move |(index, id)| {
                let range = |ranks: usize, rank: usize| shard_range(specs[id.0].numel(), ranks, rank % ranks);
                let (given, taken) = (range(from_ranks, from), range(to_ranks, to));
                let shared = given.start.max(taken.start)..given.end.min(taken.end);
                let within = |shard: Range<usize>| shared.start - shard.start..shared.end - shard.start;
                (from / from_ranks == to / from_ranks && !shared.is_empty())
                    .then(|| (index, within(given), within(taken)))
            })
        };
        let sums =
            gradients.iter().map(|gradient| gradient.from.copy(storage)).collect::<Result<Vec<_>>>()?;
        let message_for = |to: usize| -> Result<Message> {
            let cut = pieces(rank, to).map(|(index, range, _)| {
                let mut piece = device.scratch(DType::F32, range.len())?;
                device.copy(vec![CopyJob { from: sums[index].view().range(range), to: piece.view_mut() }])?;
                Ok(piece)
            });
            Ok(Message { header: Vec::new(), buffers: cut.collect::<Result<Vec<Buffer>>>()? })
        };
        let (call, peers) = (describe(specs, &ids), (0..ranks).filter(|&peer| peer != rank));
        let takers = peers.clone().filter(|&to| pieces(rank, to).next().is_some());
        let sends = takers.map(|to| Ok((to, call.clone(), message_for(to)?))).collect::<Result<_>>()?;
        let givers: Vec<_> = peers.filter(|&from| pieces(from, rank).next().is_some()).collect();
        let receives = givers.iter().map(|&from| (from, call.clone())).collect();
        let messages = stage.send_receive(sends, receives)?.wait()?;

        let totals = gradients.iter_mut().map(|gradient| gradient.to.take(storage, true));
        let mut totals = totals.collect::<Result<Vec<_>>>()?;
        for (from, message) in givers.into_iter().zip(messages).chain([(rank, message_for(rank)?)]) {
            for ((index, _, range), piece) in pieces(from, rank).zip(&message.buffers) {
                device
                    .copy(vec![CopyJob { from: piece.view(), to: totals[index].view_mut().range(range) }])?;
            }
        }
        gradients
            .into_iter()
            .zip(totals)
            .try_for_each(|(gradient, total)| gradient.to.put(storage, total))?;
    }
    Ok(())
}
