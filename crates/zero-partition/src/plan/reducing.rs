//! Reductions in a replay: the gradients that they hold, and the offloaded sums that they bring to a GPU.

use std::collections::HashSet;

use zero_comm::{Reduction, shard_len};
use zero_device::DType;

use super::pool::{Key, size};
use super::replay::{Replay, key};
use super::report::Row;
use super::time::Event;
use super::workload::{Group, Tier};
use crate::storage::Behind;

/// What the reductions of a step hold.
#[derive(Default)]
pub(super) struct Reductions {
    in_flight: Option<InFlight>,
    /// The units whose sums have been added to in this step.
    pub begun: HashSet<usize>,
    /// Buffers on their way to host memory, each with whether it is the pool's.
    stored: Behind<(Key, bool)>,
}

struct InFlight {
    buffers: Key,
    gradients: f64,
    sums: Vec<(Key, bool)>,
}

impl Replay<'_> {
    /// The sums of `tensors` that a reduction brings to the GPU.
    fn offloaded_sums(&self, group: Group, tensors: &[Key]) -> Vec<Key> {
        let tensors = tensors.iter().filter(|_| self.work.optimizer_tier == Tier::Host);
        tensors.map(|tensor| (DType::F32, shard_len(tensor.1, group.ranks))).collect()
    }

    /// Fetches the offloaded sums that the unit's gradients will be added to, unless they start from zero.
    pub fn expect_gradients(&mut self, unit: usize) {
        if self.reductions.begun.contains(&unit) {
            let tensors: Vec<_> = self.work.trainable(unit).map(key).collect();
            self.offloaded_sums(self.work.reducers, &tensors)
                .into_iter()
                .for_each(|sum| self.pool.take(sum, false));
        }
    }

    pub fn reduce_unit(&mut self, unit: usize, gradients: f64) {
        let tensors: Vec<_> = self.work.trainable(unit).map(key).collect();
        if self.work.defers || tensors.is_empty() {
            self.live.gradients -= gradients;
        } else {
            let fetched = !self.reductions.begun.insert(unit);
            self.start_reduction(self.work.reducers, self.work.reduction, &tensors, gradients, fetched);
        }
    }

    /// Starts a reduction at the step, of what the pool or the state holds already.
    pub fn reduce(&mut self, group: Group, order: Reduction, tensors: &[Key]) {
        self.start_reduction(group, order, tensors, 0.0, false);
    }

    /// Waits for the last reduction, and starts one that frees `gradients` bytes when it ends.
    fn start_reduction(
        &mut self,
        group: Group,
        order: Reduction,
        tensors: &[Key],
        gradients: f64,
        fetched: bool,
    ) {
        self.await_reduction();
        let sums: Vec<_> =
            self.offloaded_sums(group, tensors).into_iter().map(|sum| (sum, fetched)).collect();
        if !fetched {
            self.live.gradients += sums.iter().map(|sum| size(sum.0) as f64).sum::<f64>();
        }
        let (seconds, buffers) = self.collective(Row::Reductions, group, group.reduction(tensors, order));
        // An offloaded sum is fetched and stored again.
        let bytes: usize =
            tensors.iter().map(|tensor| size((DType::F32, shard_len(tensor.1, group.ranks)))).sum();
        self.events.push(Event::Reduce(seconds.max(self.work.optimizer_tier.seconds(2.0 * bytes as f64))));
        self.reductions.in_flight = Some(InFlight { buffers, gradients, sums });
        if group.ranks == 1 {
            self.await_reduction();
        }
    }

    pub fn await_reduction(&mut self) {
        let Some(InFlight { buffers, gradients, sums }) = self.reductions.in_flight.take() else { return };
        self.pool.put(buffers, false);
        self.live.gradients -= gradients;
        self.events.push(Event::AwaitReduce);
        sums.into_iter().for_each(|(sum, fetched)| self.write_behind(sum, fetched));
    }

    /// Starts copying a buffer to host memory. It is freed, or goes back to the pool, once later ones crowd it out.
    pub fn write_behind(&mut self, buffer: Key, is_pooled: bool) {
        let free = |(buffer, is_pooled)| {
            match is_pooled {
                true => self.pool.put(buffer, false),
                false => self.live.gradients -= size(buffer) as f64,
            }
            Ok(())
        };
        self.reductions.stored.push((buffer, is_pooled), size(buffer), free).expect("freeing cannot fail");
    }
}
