//! The search for the cheapest change that makes a job fit.

use serde_json::{Value, json};
use zero_device::DType;

use super::workload::{MOST_RANKS, Tier, Workload};
use super::{Plan, Planner, Work};
use crate::error::Result;

/// More ranks are tried up to 2 to this power times the job's.
const DOUBLINGS: u32 = 10;

/// Changes under which a job fits, and its plan then. The [module's example](super) finds one.
#[derive(Clone, Debug, PartialEq)]
pub struct Remedy {
    flags: Vec<String>,
    config: Option<Value>,
    plan: Plan,
}

impl Remedy {
    /// The choices to change, as the flags of `zero train`, such as `--micro-batch 2`.
    pub fn flags(&self) -> &[String] {
        &self.flags
    }

    /// The part of the config to change, if any. A size that the config states is changed here, and not by its flag.
    pub fn config(&self) -> Option<&Value> {
        self.config.as_ref()
    }

    /// The job's plan with the changes.
    pub fn plan(&self) -> &Plan {
        &self.plan
    }
}

/// A way to trade time for memory. None changes what is learned, beyond rounding.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Change {
    Recompute,
    OffloadInputs,
    Leaner,
    /// Divides the micro-batch by this, and multiplies the accumulation.
    SplitBatch(usize),
    /// Multiplies the ranks that share a sample by this, and the accumulation.
    SplitSequence(usize),
    /// ZeRO stage 3, with each unit's weights freed after use.
    FreeWeights,
    OffloadOptimizer,
    OffloadParams,
}

impl Change {
    /// Whether this saves at least what `other` does.
    fn covers(self, other: Self) -> bool {
        match (self, other) {
            (Self::OffloadInputs, Self::Recompute) => true,
            (Self::SplitBatch(own), Self::SplitBatch(other)) => own >= other,
            (Self::SplitSequence(own), Self::SplitSequence(other)) => own >= other,
            _ => self == other,
        }
    }
}

impl Planner<'_> {
    /// The changes that bring the [peak](Plan::peak_bytes) within `bytes` at the least modelled time for a step:
    /// recomputation, a smaller micro-batch, sequence ranks, ZeRO-3, offload to host memory, and the model's
    /// [own option](Self::leaner). They keep the global batch.
    ///
    /// Only if no combination fits are the ranks doubled, which halves the accumulation if it can, and otherwise
    /// doubles the global batch. `None` means that a thousand times the ranks would not do.
    ///
    /// # Errors
    /// As for [`plan`](Self::plan).
    pub fn remedy(&self, bytes: u64) -> Result<Option<Remedy>> {
        let work = Workload::new(self)?;
        let (mut planner, mut accumulation) = (self.clone(), work.accumulation);
        for _ in 0..=DOUBLINGS {
            planner.batch = Some((work.micro, accumulation));
            if let Some((changes, changed, plan)) = planner.cheapest(bytes)? {
                let (mut flags, mut config) = (Vec::new(), self.keys(&changes));
                for (flag, key, value) in changed.sizes(&work) {
                    match key.filter(|key| self.config.is_written(key)) {
                        Some(key) => config.get_or_insert_default()[key] = json!(value),
                        None => flags.push(format!("{flag} {value}")),
                    }
                }
                flags.extend(self.switches(&changes));
                return Ok(Some(Remedy { flags, config, plan }));
            }
            planner.ranks *= 2;
            if planner.ranks > MOST_RANKS {
                break;
            }
            let stages = work.placement.stages();
            accumulation /= if accumulation.is_multiple_of(2 * stages) { 2 } else { 1 };
        }
        Ok(None)
    }

    /// On these ranks.
    fn cheapest(&self, bytes: u64) -> Result<Option<(Vec<Change>, Self, Plan)>> {
        let combinations = self.combinations()?;
        let fitting = |changes: &[Change]| {
            // A schedule may not take the accumulation that a change leads to.
            let changed = self.changed(changes).ok()?;
            let plan = changed.plan().ok().filter(|plan| plan.peak_bytes() <= bytes)?;
            Some((changes.to_vec(), changed, plan))
        };
        // Offload has buffers of its own, so it may cost more than it saves.
        let strongest = combinations.last().expect("doing nothing is one");
        let without = |left_out: &[Change]| {
            strongest.iter().copied().filter(|change| !left_out.contains(change)).collect::<Vec<_>>()
        };
        let offloads = [Change::OffloadOptimizer, Change::OffloadParams];
        let extremes = [&offloads[..0], &offloads[..1], &offloads[1..], &offloads].map(without);
        if fitting(&[]).is_none() && extremes.iter().all(|changes| fitting(changes).is_none()) {
            return Ok(None);
        }
        let mut found: Vec<(Vec<Change>, Self, Plan)> = Vec::new();
        for changes in &combinations {
            let includes =
                |fewer: &[Change]| fewer.iter().all(|&one| changes.iter().any(|own| own.covers(one)));
            if !found.iter().any(|fit| includes(&fit.0)) {
                found.extend(fitting(changes));
            }
        }
        Ok(found.into_iter().min_by(|left, right| left.2.step_seconds().total_cmp(&right.2.step_seconds())))
    }

    /// Every choice of at most one change of each kind, each after all that it covers.
    fn combinations(&self) -> Result<Vec<Vec<Change>>> {
        use Change::*;
        let (work, zero) = (Workload::new(self)?, self.config.zero());
        let offloads = |tier| self.on_gpus && tier == Tier::Device;
        let only = |changes: &[(bool, Change)]| changes.iter().filter(|row| row.0).map(|row| row.1).collect();
        // Powers of two, and all of it.
        let divisors = |whole: usize| {
            let powers = (1..usize::BITS).map(|power| 1 << power).take_while(move |&part| part < whole);
            powers.filter(move |&part| whole.is_multiple_of(part)).chain((whole > 1).then_some(whole))
        };
        let sharers = (work.stage_ranks / self.sequence_ranks).min(work.machine_ranks / self.sequence_ranks);
        let shares = |&factor: &usize| (work.stage_ranks / self.sequence_ranks).is_multiple_of(factor);
        let can_share = self.shares_sequences();
        let kinds: [Vec<Change>; 7] = [
            only(&[(!work.recomputes, Recompute), (self.on_gpus && !self.offload_inputs, OffloadInputs)]),
            only(&[(self.leaner.is_some(), Leaner)]),
            divisors(work.micro).map(SplitBatch).collect(),
            divisors(sharers).filter(shares).filter(|_| can_share).map(SplitSequence).collect(),
            only(&[(zero.stage() < 3 || zero.max_reuse_distance() > 0, FreeWeights)]),
            only(&[(offloads(work.optimizer_tier), OffloadOptimizer)]),
            only(&[(offloads(work.weight_tier), OffloadParams)]),
        ];
        Ok(kinds.into_iter().fold(vec![Vec::new()], |earlier, kind| {
            let with = kind
                .into_iter()
                .flat_map(|change| earlier.iter().map(move |rest| [&rest[..], &[change]].concat()));
            earlier.iter().cloned().chain(with).collect()
        }))
    }

    /// Whether the model can divide a sample among ranks: only then do its costs depend on their number.
    fn shares_sequences(&self) -> bool {
        let with = |sequence_ranks| (self.costs)(Work { samples: 1, sequence_ranks, on_gpus: self.on_gpus });
        with(1) != with(2)
    }

    fn changed(&self, changes: &[Change]) -> Result<Self> {
        let (mut changed, (mut micro, mut accumulation)) =
            (self.clone(), self.batch.expect("the search sets it"));
        for &change in changes {
            match change {
                Change::Recompute => changed.recompute = true,
                Change::OffloadInputs => changed.offload_inputs = true,
                Change::Leaner => self.leaner.iter().for_each(|leaner| changed.costs = leaner.1.clone()),
                Change::SplitBatch(factor) => {
                    (micro, accumulation) = (micro / factor, accumulation.saturating_mul(factor))
                }
                Change::SplitSequence(factor) => {
                    changed.sequence_ranks *= factor;
                    accumulation = accumulation.saturating_mul(factor);
                }
                Change::FreeWeights => {
                    changed.config =
                        changed.config.with_zero("stage", 3)?.with_zero("max_reuse_distance", 0)?
                }
                Change::OffloadOptimizer => {
                    changed.config = changed.config.with_zero("offload_optimizer.device", "cpu")?
                }
                Change::OffloadParams => {
                    changed.config = changed.config.with_zero("offload_param.device", "cpu")?
                }
            }
        }
        Ok(Self { batch: Some((micro, accumulation)), ..changed })
    }

    /// The sizes in which this differs from `before`, each with its flag and its key in a config.
    fn sizes(&self, before: &Workload<'_>) -> Vec<(&'static str, Option<&'static str>, usize)> {
        let (micro, accumulation) = self.batch.expect("the search sets it");
        let rebatched = (micro, accumulation) != (before.micro, before.accumulation);
        let data_ranks = self.ranks / before.placement.stages() / self.sequence_ranks;
        let global = micro.saturating_mul(accumulation).saturating_mul(data_ranks);
        let resized = self.ranks != before.planner.ranks;
        let regrown =
            (resized || rebatched) && self.config.stated_batch()[0].is_some_and(|stated| stated != global);
        let reshared = self.sequence_ranks != before.planner.sequence_ranks;
        let sizes = [
            resized.then_some(("--ranks", None, self.ranks)),
            reshared.then_some(("--sequence-ranks", Some("sequence_parallel_size"), self.sequence_ranks)),
            rebatched.then_some(("--micro-batch", Some("train_micro_batch_size_per_gpu"), micro)),
            rebatched.then_some(("--accumulation", Some("gradient_accumulation_steps"), accumulation)),
            regrown.then_some(("--batch-size", Some("train_batch_size"), global)),
        ];
        sizes.into_iter().flatten().collect()
    }

    /// The flags that switch `changes` on.
    fn switches(&self, changes: &[Change]) -> Vec<String> {
        let switch = |change: &Change| match change {
            Change::Recompute => Some("--recompute".into()),
            Change::OffloadInputs => Some("--offload-inputs".into()),
            Change::Leaner => self.leaner.as_ref().map(|leaner| leaner.0.clone()),
            _ => None,
        };
        changes.iter().filter_map(switch).collect()
    }

    /// The config's keys that `changes` set.
    fn keys(&self, changes: &[Change]) -> Option<Value> {
        let mut section = Value::Null;
        for change in changes {
            match change {
                Change::OffloadOptimizer => section["offload_optimizer"] = json!({"device": "cpu"}),
                Change::OffloadParams => section["offload_param"] = json!({"device": "cpu"}),
                _ => {}
            }
        }
        // A job that had no config needs these in its new one, where DeepSpeed's defaults would apply.
        let zero = self.config.zero();
        let has_freed = !section.is_null() && zero.stage() == 3 && zero.max_reuse_distance() == 0;
        if has_freed || changes.contains(&Change::FreeWeights) {
            (section["stage"], section["stage3_max_reuse_distance"]) = (json!(3), json!(0));
        }
        let mut keys = (!section.is_null()).then(|| json!({"zero_optimization": section}))?;
        if has_freed && self.config.prefetches_whole_units() {
            keys["zero_optimization"]["stage3_prefetch_bucket_size"] = json!("auto");
            keys["zero_optimization"]["reduce_bucket_size"] = json!(zero.reduce_bucket_size());
            if let Some(half) = self.config.half_dtype() {
                keys[if half == DType::BF16 { "bf16" } else { "fp16" }] = json!({"enabled": true});
            }
        }
        Some(keys)
    }
}
