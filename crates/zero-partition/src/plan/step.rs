//! The end of a step in a replay: the reductions that wait for it, and the update.

use std::collections::BTreeMap;

use zero_comm::shard_len;
use zero_device::DType;

use super::costs::HOST_MEMORY;
use super::pool::Key;
use super::replay::Replay;
use super::report::Row;
use super::time::Event;
use super::workload::{Tier, Workload};
use crate::buckets::buckets;
use crate::optimizer::{Optimizer, owners};
use crate::param::ParamSpec;
use crate::storage::PIECE;

const FP32: usize = DType::F32.size();

impl<'a> Replay<'a> {
    /// The stage's trainable parameters, each with the number of its uses here and on all stages.
    fn trained(&self) -> impl Iterator<Item = (&'a ParamSpec, usize, usize)> + use<'a> {
        let (work, layout) = (self.work, self.layout);
        layout.held.iter().filter(|id| work.specs[id.0].is_trainable()).map(|id| {
            let sites = &layout.sites[id.0];
            (&work.specs[id.0], sites.iter().filter(|site| site.stage == layout.stage).count(), sites.len())
        })
    }

    /// The whole fp32 gradients that wait for the step: one for each use.
    pub fn deferred(&self) -> Vec<Key> {
        let uses = self.trained().filter(|_| self.work.defers);
        uses.flat_map(|(spec, here, _)| vec![(DType::F32, spec.numel()); here]).collect()
    }

    /// Completes every parameter's total gradient.
    pub fn settle(&mut self) {
        let Workload { shards, replicas, reducers, reduction, stage_ranks, planner, .. } = *self.work;
        let bucket = planner.config.zero().reduce_bucket_size();
        for tensors in buckets(self.deferred(), bucket, |tensor| tensor.1) {
            self.reduce(reducers, reduction, &tensors);
        }
        self.await_reduction();

        let tied = |(spec, here, all): (&ParamSpec, usize, usize)| {
            FP32 * shard_len(spec.numel(), reducers.ranks) * (all - here)
        };
        let tied = self.trained().map(tied).sum::<usize>();
        let seconds = self.message(Row::Pipeline, tied as f64, planner.ranks);
        self.events.push(Event::Transfer(seconds));

        let totals = self.trained().map(|(spec, ..)| (DType::F32, shard_len(spec.numel(), shards.ranks)));
        if reducers.ranks > shards.ranks {
            // The sums were spread over the replicas too, and a rank receives up to all of its totals.
            let bytes = totals.map(|total| FP32 * total.1).sum::<usize>();
            let seconds = self.message(Row::Reductions, bytes as f64, stage_ranks);
            self.events.push(Event::Transfer(seconds));
        } else if replicas.ranks > 1 {
            for tensors in buckets(totals, bucket, |total| total.1) {
                self.reduce(replicas, reduction, &tensors);
                self.await_reduction();
                let (seconds, buffers) =
                    self.collective(Row::Reductions, replicas, replicas.gather(&tensors));
                self.note(tensors.iter().map(|total| FP32 * total.1).sum::<usize>() as f64);
                self.pool.put(buffers, false);
                self.events.push(Event::Transfer(seconds));
            }
        }
    }

    /// The optimizer is bound by memory: it reads each gradient twice, reads and writes the master and the state, and
    /// writes the weight.
    pub fn update(&mut self) {
        let work = self.work;
        let (mut state, mut weights) = (0.0, 0.0);
        for (spec, ..) in self.trained() {
            state += (2 * FP32 * (2 + work.state_arrays(spec)) * shard_len(spec.numel(), work.shards.ranks))
                as f64;
            weights += work.shard_bytes(spec);
            if (work.optimizer_tier, work.weight_tier) == (Tier::Device, Tier::Host) {
                let piece = (spec.dtype(), shard_len(spec.numel(), work.shards.ranks).min(PIECE));
                self.pool.take(piece, false);
                self.write_behind(piece, true);
            }
        }
        let rate = if work.optimizer_tier == Tier::Device { work.memory_rate() } else { HOST_MEMORY };
        self.events.push(Event::Compute((state + weights) / rate));
        let stored = if work.optimizer_tier == Tier::Disk { state } else { weights };
        self.events
            .push(Event::Transfer(work.optimizer_tier.seconds(stored) + work.weight_tier.seconds(weights)));
        self.update_whole();
    }

    /// Muon's matrices go whole to their owners, a bucket at a time, for five Newton-Schulz iterations.
    fn update_whole(&mut self) {
        let Workload { planner, shards, .. } = *self.work;
        let rule = planner.config.optimizer().rule();
        let matrices = self.trained().map(|param| param.0).filter(|spec| rule.needs_whole(spec));
        let shapes: Vec<_> = matrices.map(ParamSpec::shape).collect();
        let numel = |index: usize| shapes[index].iter().product::<usize>();
        let side = |index: usize| shapes[index][0].min(numel(index) / shapes[index][0].max(1));
        for bucket in owners::assign(&shapes, shards.ranks, planner.config.zero().reduce_bucket_size()) {
            let mut by_owner = BTreeMap::<usize, Vec<usize>>::new();
            bucket.iter().for_each(|&(index, owner)| by_owner.entry(owner).or_default().push(index));
            let elements = |owned: &[usize]| owned.iter().map(|&index| numel(index)).sum::<usize>();
            let owned = by_owner.values().max_by_key(|owned| elements(owned)).expect("a bucket is not empty");

            // The gradient, the momentum and the master arrive in pieces, which are joined. The last two go back.
            let arrays = |len| [(DType::F32, len); 3];
            let pieces = |index| arrays(shard_len(numel(index), shards.ranks));
            let sent =
                || bucket.iter().filter(|entry| !owned.contains(&entry.0)).flat_map(|entry| pieces(entry.0));
            let kept = || owned.iter().flat_map(|&index| pieces(index));
            let joined = || owned.iter().flat_map(|&index| arrays(numel(index)));
            let remote = (FP32 * elements(owned)) as f64 * (1.0 - 1.0 / shards.ranks as f64);
            kept().chain(sent()).for_each(|piece| self.pool.take(piece, false));
            sent().for_each(|piece| self.pool.put(piece, false));
            joined().for_each(|array| self.pool.take(array, false));
            for &index in owned {
                let (iterate, gram) = ((DType::BF16, numel(index)), (DType::BF16, side(index).pow(2)));
                let working = [(DType::F32, numel(index)), iterate, iterate, gram, gram];
                working.iter().for_each(|&buffer| self.pool.take(buffer, false));
                self.hold(3.0 * remote);
                working.iter().for_each(|&buffer| self.pool.put(buffer, false));
            }
            kept().chain(joined()).for_each(|array| self.pool.put(array, false));

            let transfer = self.message(Row::Update, 5.0 * remote, shards.ranks);
            let flops = |&index: &usize| {
                5.0 * side(index) as f64 * (4 * numel(index) + 2 * side(index).pow(2)) as f64
            };
            let flops = by_owner.values().map(|owned| owned.iter().map(flops).sum()).fold(0.0, f64::max);
            self.events.extend([Event::Transfer(transfer), Event::Compute(planner.rates.compute(flops))]);
        }
    }
}
