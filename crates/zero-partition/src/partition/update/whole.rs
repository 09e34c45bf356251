//! Updating whole parameters, each on one owner.
//!
//! State stays sharded, so offload, checkpoints and resharding know nothing of this. For each bucket, the ranks send
//! their shards of the gradient, the state and the master to the owners, which update them and send back the last two.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::vec::IntoIter;

use zero_comm::{Call, Comm, Message, shard_range};
use zero_device::{Buffer, CopyJob, DType};

use super::{Due, apply, outputs};
use crate::error::Result;
use crate::optimizer::owners;
use crate::partition::{Partition, describe};
use crate::storage::{Access, Array, Piece, Row};

/// A parameter on its owner.
struct Owned {
    /// The parameter, and the offset of its arrays, which is 0.
    tag: (Due, usize),
    /// The gradient, the state and the master.
    arrays: Vec<Buffer>,
    /// Each rank's range, and its shards of the state and the master, whose memory carries the results back.
    shards: Vec<(Range<usize>, Vec<Buffer>)>,
}

/// Buffers by the rank that they go to or come from.
type Outgoing = BTreeMap<usize, Vec<Buffer>>;
type Incoming = BTreeMap<usize, IntoIter<Buffer>>;

impl Partition {
    /// Collective over the ranks that shard the parameters.
    pub(super) fn update_whole(&mut self, due: &[Due]) -> Result<()> {
        let comm = self.topology.shards.clone();
        let shapes: Vec<_> = due.iter().map(|due| self.specs[due.id.0].shape()).collect();
        for bucket in owners::assign(&shapes, comm.size(), self.config.zero().reduce_bucket_size()) {
            let call = describe(&self.specs, &bucket.iter().map(|entry| due[entry.0].id).collect::<Vec<_>>());
            let bucket = bucket.into_iter().map(|(index, owner)| (due[index], owner));
            let mine: Vec<_> =
                bucket.clone().filter(|entry| entry.1 == comm.rank()).map(|entry| entry.0).collect();
            let held: Vec<_> = bucket.filter(|(due, _)| !self.range(due.id).is_empty()).collect();
            let holders = mine.iter().flat_map(|due| 0..self.ranges(due).len()).collect();

            let mut shards = exchange(&comm, call.clone().about("to owners"), self.copies(&held)?, holders)?;
            let owned = mine.iter().map(|due| self.assemble(*due, &mut shards)).collect::<Result<_>>()?;
            let results = self.update_owned(owned)?;
            let owners = held.iter().map(|entry| entry.1).collect();
            let mut results = exchange(&comm, call.about("from owners"), results, owners)?;
            for (due, owner) in held {
                self.store_results(due, &take(&mut results, owner, due.states + 1))?;
            }
        }
        Ok(())
    }

    /// The range of each rank that holds more than padding.
    fn ranges(&self, due: &Due) -> Vec<Range<usize>> {
        let (numel, ranks) = (self.specs[due.id.0].numel(), self.topology.shards.size());
        (0..ranks).map(|rank| shard_range(numel, ranks, rank)).take_while(|range| !range.is_empty()).collect()
    }

    /// This rank's shards of the gradient, the state and the master of each parameter, for its owner.
    fn copies(&self, held: &[(Due, usize)]) -> Result<Outgoing> {
        let mut arrays: Vec<(usize, &Array)> = Vec::new();
        for (due, owner) in held {
            let held = self.held(due.id)?;
            let state = held.training.iter().flat_map(|training| &training.state);
            let all = self.gradients.total(due.id).into_iter().chain(state).chain([held.master()]);
            arrays.extend(all.map(|array| (*owner, array)));
        }
        arrays.iter().try_for_each(|(_, array)| array.read_ahead(&self.storage))?;
        let mut outgoing = Outgoing::new();
        for (owner, array) in arrays {
            outgoing.entry(owner).or_default().push(array.copy(&self.storage)?);
        }
        Ok(outgoing)
    }

    fn assemble(&self, due: Due, incoming: &mut Incoming) -> Result<Owned> {
        let (device, numel, count) = (self.device(), self.specs[due.id.0].numel(), due.states + 2);
        let mut arrays =
            (0..count).map(|_| device.scratch(DType::F32, numel)).collect::<Result<Vec<_>, _>>()?;
        let mut shards = Vec::new();
        for (rank, range) in self.ranges(&due).into_iter().enumerate() {
            let mut theirs = take(incoming, rank, count);
            let jobs = theirs.iter().zip(&mut arrays).map(|(shard, whole)| CopyJob {
                from: shard.view().range(0..range.len()),
                to: whole.view_mut().range(range.clone()),
            });
            device.copy(jobs.collect())?;
            shards.push((range, theirs.split_off(1)));
        }
        Ok(Owned { tag: (due, 0), arrays, shards })
    }

    /// Updates the parameters, and returns each rank's new shards of their state and masters.
    ///
    /// The arrays are on the device wherever their shards are kept, so offload changes no bit.
    fn update_owned(&mut self, mut owned: Vec<Owned>) -> Result<Outgoing> {
        let device = &self.storage.device;
        let worker = if self.optimizer.uses_gpu() { device } else { &self.storage.host };
        for Owned { arrays, .. } in &mut owned {
            *arrays = arrays.drain(..).map(|array| worker.upload(array)).collect::<Result<_, _>>()?;
        }
        let pieces = owned.iter_mut().map(|Owned { tag, arrays, .. }| {
            let (gradient, rest) = arrays.split_first_mut().expect("the gradient comes first");
            let outputs = rest.iter_mut().map(Buffer::view_mut).collect();
            Piece { tag: &*tag, start: 0, inputs: vec![gradient.view()], outputs }
        });
        apply(&mut *self.optimizer, worker, &self.specs, pieces.collect())?;

        let mut outgoing = Outgoing::new();
        for Owned { arrays, mut shards, .. } in owned {
            let jobs = shards.iter_mut().flat_map(|(range, theirs)| {
                arrays[1..].iter().zip(theirs).map(move |(whole, shard)| CopyJob {
                    from: whole.view().range(range.clone()),
                    to: shard.view_mut().range(0..range.len()),
                })
            });
            device.copy(jobs.collect())?;
            for (rank, (_, theirs)) in shards.into_iter().enumerate() {
                outgoing.entry(rank).or_default().extend(theirs);
            }
        }
        Ok(outgoing)
    }

    /// Writes this rank's new shards of the state and the master, and rounds the master into the weights.
    fn store_results(&mut self, due: Due, results: &[Buffer]) -> Result<()> {
        let (len, device) = (self.range(due.id).len(), &self.storage.device);
        let arrays = outputs(self.held[due.id.0].as_mut().expect("it is due"), Access::Write);
        self.storage.stream(device, vec![Row { tag: (), len, arrays }], |pieces| {
            let jobs = pieces.into_iter().flat_map(|Piece { start, outputs, .. }| {
                let sources = results.iter().chain(results.last());
                sources
                    .zip(outputs)
                    .map(move |(from, to)| CopyJob { from: from.view().range(start..start + to.len()), to })
            });
            Ok(device.copy(jobs.collect())?)
        })
    }
}

/// Sends each rank its buffers, and returns those that `sources` sent. A rank's own stay where they are.
fn exchange(
    comm: &Comm,
    call: Call,
    mut outgoing: Outgoing,
    mut sources: BTreeSet<usize>,
) -> Result<Incoming> {
    let mut incoming =
        Incoming::from([(comm.rank(), outgoing.remove(&comm.rank()).unwrap_or_default().into_iter())]);
    sources.remove(&comm.rank());
    if !outgoing.is_empty() || !sources.is_empty() {
        let message = |buffers| Message { header: Vec::new(), buffers };
        let sends =
            outgoing.into_iter().map(|(peer, buffers)| (peer, call.clone(), message(buffers))).collect();
        let receives = sources.iter().map(|&peer| (peer, call.clone())).collect();
        let messages = comm.send_receive(sends, receives)?.wait()?;
        incoming
            .extend(sources.into_iter().zip(messages.into_iter().map(|message| message.buffers.into_iter())));
    }
    Ok(incoming)
}

/// The next `count` buffers from `rank`.
fn take(incoming: &mut Incoming, rank: usize, count: usize) -> Vec<Buffer> {
    incoming.get_mut(&rank).expect("it was asked").take(count).collect()
}
