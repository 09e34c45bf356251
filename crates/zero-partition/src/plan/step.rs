//! The end of a step in a replay: the reductions that wait for it, and the update.

use std::collections::HashMap;

use zero_comm::{Reduction, shard_len};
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
            self.reduce(reducers, reduction, &tensors, 0.0);
        }
        self.land();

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
                self.reduce(replicas, Reduction::Local, &tensors, 0.0);
                self.land();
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
        let Workload { planner, shards, optimizer_tier, .. } = *self.work;
        let rule = planner.config.optimizer().rule();
        let matrices = self.trained().map(|param| param.0).filter(|spec| rule.needs_whole(spec));
        let shapes: Vec<_> = matrices.map(ParamSpec::shape).collect();
        for bucket in owners::assign(&shapes, shards.ranks, planner.config.zero().reduce_bucket_size()) {
            let (mut by_owner, mut iterates) = (HashMap::<usize, (usize, f64)>::new(), 0);
            for (index, owner) in bucket {
                let (numel, rows) = (shapes[index].iter().product::<usize>(), shapes[index][0].max(1));
                let (side, (elements, flops)) = (rows.min(numel / rows), by_owner.entry(owner).or_default());
                *elements += numel;
                *flops += 5.0 * side as f64 * (4 * numel + 2 * side * side) as f64;
                iterates = iterates.max(3 * FP32 * numel + 2 * FP32 * side * side);
            }
            let elements = by_owner.values().map(|owned| owned.0).max().unwrap_or(0);
            // The gradient, the momentum and the master arrive in pieces, which are joined. The last two go back.
            let staged =
                if shards.ranks > 1 || optimizer_tier != Tier::Device { 6 * FP32 * elements } else { 0 };
            self.hold((staged + iterates) as f64);
            let travelling = (5 * FP32 * elements) as f64 * (1.0 - 1.0 / shards.ranks as f64);
            let transfer = self.message(Row::Update, travelling, shards.ranks);
            let flops = by_owner.values().map(|owned| owned.1).fold(0.0, f64::max);
            self.events.extend([Event::Transfer(transfer), Event::Compute(planner.rates.compute(flops))]);
        }
    }
}
