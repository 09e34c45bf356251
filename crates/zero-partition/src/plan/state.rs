//! What a rank holds from step to step: its shards, and the buffers that offload and shared memory keep.

use zero_comm::shard_len;

use super::report::{Figures, Row};
use super::workload::{Tier, Workload, bytes};
use crate::layout::{self, Layout};
use crate::param::ParamSpec;

const FP32: f64 = 4.0;
/// The pieces of offloaded state that are being read ahead, updated and written behind.
const STREAMED: f64 = (48 << 20) as f64;

pub(super) fn add(work: &Workload<'_>, layout: &Layout, figures: &mut Figures) {
    let tiers = [work.weight_tier, work.optimizer_tier];
    let mut keep = |tier, row, bytes| {
        figures[match tier {
            Tier::Device => row,
            Tier::Host => Row::Host,
            Tier::Disk => Row::Disk,
        }] += bytes;
    };
    // A rank has its shards at every ZeRO stage. A lower one only keeps whole copies beside them.
    for id in &layout.held {
        let spec = &work.specs[id.0];
        keep(work.weight_tier, Row::Weights, work.shard_bytes(spec));
        if let Some(group) = work.secondary.filter(|_| work.has_secondary(layout, *id)) {
            let (dtype, len) = work.travelling(spec);
            keep(Tier::Device, Row::Weights, (dtype.size() * shard_len(len, group.ranks)) as f64);
        }
        if !spec.is_trainable() {
            continue;
        }
        let [shard, sum] =
            [work.shards, work.reducers].map(|group| FP32 * shard_len(spec.numel(), group.ranks) as f64);
        // A tied weight has a sum for each unit that uses it, even on another stage. Sums that are spread over the
        // replicas too are collected into a total.
        let total = if work.reducers.ranks > work.shards.ranks { shard } else { 0.0 };
        keep(work.optimizer_tier, Row::Gradients, sum * layout.sites[id.0].len() as f64 + total);
        let has_master = layout::has_own_master(spec, tiers != [Tier::Device; 2]);
        let state = work.state_arrays(spec) as f64;
        keep(work.optimizer_tier, Row::Optimizer, shard * (f64::from(has_master) + state));
        if !tiers.contains(&Tier::Disk) {
            keep(Tier::Device, Row::Checkpoint, shard * (1.0 + state));
        }
    }
    figures[Row::Buffers] += in_transit(work, layout);
    if tiers.contains(&Tier::Disk) {
        figures[if work.planner.on_gpus { Row::Host } else { Row::Buffers }] += STREAMED;
    }
}

/// Buffers that follow the sizes of the stage's largest unit, and of a typical one.
fn in_transit(work: &Workload<'_>, layout: &Layout) -> f64 {
    let (planner, mut buffers) = (work.planner, 0.0);
    let sizes = |of: &dyn Fn(&ParamSpec) -> f64| {
        let unit = |&unit: &usize| planner.units[unit].params().iter().map(|id| of(&work.specs[id.0])).sum();
        let mut sizes: Vec<f64> = layout.units.iter().map(unit).collect();
        sizes.sort_by(f64::total_cmp);
        (sizes[sizes.len() - 1], sizes[(sizes.len() - 1) / 2], sizes.iter().sum::<f64>())
    };
    let (sums, typical_sums, all_sums) =
        sizes(&|spec| f64::from(spec.is_trainable()) * FP32 * spec.numel() as f64);

    if !planner.on_gpus {
        // Gradients are copied to shared memory for their owners. Room for each size is kept.
        let (largest, typical, _) = sizes(&|spec| f64::from(spec.is_trainable()) * bytes(spec));
        let bucket = FP32 * planner.config.zero().reduce_bucket_size() as f64;
        let posted =
            if work.defers { all_sums.min(sums.max(bucket) + 2.0 * bucket) } else { largest + 2.0 * typical };
        buffers += (1.0 - 1.0 / work.reducers.ranks as f64) * posted;
    }
    if work.weight_tier != Tier::Device {
        // An offloaded shard comes back whole for its gather, while the next is read ahead. Other CPU ranks read
        // it from a copy in shared memory.
        let (largest, typical, all) = sizes(&|spec| work.shard_bytes(spec));
        let ahead = match planner.config.prefetches_whole_units() {
            true => typical,
            false => {
                planner.config.zero().prefetch_bucket_size() as f64 * all
                    / sizes(&|spec| spec.numel() as f64).2.max(1.0)
            }
        };
        let copies = if planner.on_gpus || work.shards.ranks == 1 { 1.0 } else { 2.0 };
        buffers += copies * (largest + ahead.min(all));
    }
    if work.optimizer_tier == Tier::Disk {
        // One sum is written back while the next is added to.
        buffers += 2.0 * (sums + typical_sums) / work.shards.ranks as f64;
    }
    buffers
}
