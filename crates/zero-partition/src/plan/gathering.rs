//! Gathers in a replay: the bytes that travel, from whom, and the buffers that they pass through.

use super::pool::Key;
use super::replay::{Replay, key};
use super::report::Row;
use super::time::Event;
use super::workload::{Group, Workload, bytes};
use crate::layout::Action;
use crate::param::ParamId;

impl Replay<'_> {
    /// Carries out what has been decided.
    pub fn act(&mut self) {
        for action in self.gathers.actions() {
            match action {
                Action::Gather(ids) => self.gather(&ids),
                Action::Install(ids) => self.install(&ids),
                Action::Evict(id) => self.pool.put(key(&self.work.specs[id.0]), true),
            }
        }
    }

    /// An NCCL gather has its outputs from the start. Any other needs none until it is waited for.
    fn allocates_early(&self) -> bool {
        self.work.planner.on_gpus && self.work.shards.ranks > 1
    }

    fn travelling(&self, ids: &[ParamId]) -> Vec<Key> {
        ids.iter().map(|id| self.work.travelling(&self.work.specs[id.0])).collect()
    }

    fn gather(&mut self, ids: &[ParamId]) {
        let Workload { shards, secondary, weight_tier, ref specs, .. } = *self.work;
        if self.allocates_early() {
            self.travelling(ids).into_iter().for_each(|output| self.pool.take(output, true));
        }
        let (near, far): (Vec<_>, Vec<_>) = ids.iter().copied().partition(|id| self.nearby.contains(id));
        let mut seconds = 0.0;
        let buffers =
            [(secondary.unwrap_or(shards), &near), (shards, &far)].map(|(group, ids): (Group, _)| {
                let (taken, buffers) =
                    self.collective(Row::Gathers, group, group.gather(&self.travelling(ids)));
                seconds += if ids.is_empty() { 0.0 } else { taken };
                buffers
            });
        // An offloaded shard is read ahead, so the slower of its fetch and its gather counts.
        let fetch = weight_tier.seconds(far.iter().map(|id| self.work.shard_bytes(&specs[id.0])).sum());
        self.events.push(Event::Gather(fetch.max(seconds)));
        self.gathering.push_back(buffers);
    }

    fn install(&mut self, ids: &[ParamId]) {
        let (work, outputs) = (self.work, self.travelling(ids));
        if !self.allocates_early() {
            outputs.iter().for_each(|&output| self.pool.take(output, true));
        }
        self.note(0.0);
        let buffers = self.gathering.pop_front().expect("each install follows its gather");
        buffers.into_iter().for_each(|buffers| self.pool.put(buffers, false));
        self.nearby.extend(ids.iter().filter(|&&id| work.has_secondary(self.layout, id)));

        // What travelled as blocks is decoded into buffers of its own.
        let arrived = ids.iter().map(|id| &work.specs[id.0]).zip(outputs);
        let encoded: Vec<_> = arrived.filter(|&(spec, output)| output != key(spec)).collect();
        encoded.iter().for_each(|(spec, _)| self.pool.take(key(spec), true));
        self.note(0.0);
        encoded.iter().for_each(|&(_, blocks)| self.pool.put(blocks, true));
        let decoded: f64 = encoded.iter().map(|&(spec, blocks)| bytes(spec) + blocks.1 as f64).sum();
        self.events.extend([Event::AwaitGather, Event::Compute(decoded / work.memory_rate())]);
    }
}
