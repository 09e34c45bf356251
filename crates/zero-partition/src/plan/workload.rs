//! A planner's job with every default resolved, and the plan of all its stages.

use zero_comm::{Fabric, Reduction, Volume};

use super::costs::{DISK, GPU_MEMORY, HOST_MEMORY, UnitCost, Work};
use super::pool::Key;
use super::replay::Replay;
use super::report::{Plan, Row, Summary};
use super::{Planner, state, time};
use crate::config::{Config, Offload};
use crate::engine::{Direction, Pass};
use crate::error::{Error, Result};
use crate::layout::{self, Layout};
use crate::optimizer::Optimizer;
use crate::param::{self, ParamId, ParamSpec};
use crate::topology::{GroupSizes, Placement};

/// Far above any real job, and low enough that no count of bytes overflows.
const MOST_PARAMETERS: f64 = 1e15;
pub(super) const MOST_RANKS: usize = 1 << 20;

/// Where state is kept between uses.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Tier {
    Device,
    /// Beside a GPU.
    Host,
    Disk,
}

impl Tier {
    /// The time that it takes to fetch or store this many bytes.
    pub fn seconds(self, bytes: f64) -> f64 {
        match self {
            Self::Device => 0.0,
            Self::Host => bytes / HOST_MEMORY,
            Self::Disk => bytes / DISK,
        }
    }
}

/// Some of the ranks, and what connects them.
#[derive(Clone, Copy)]
pub(super) struct Group {
    pub ranks: usize,
    fabric: Fabric,
    /// Whether the padding of shards travels too.
    pads: bool,
}

/// The bytes of a collective: those that a rank receives from its own machine and from others, and its buffers.
pub(super) struct Traffic {
    pub within: f64,
    pub between: f64,
    pub buffers: usize,
}

impl Group {
    pub fn gather(self, tensors: &[Key]) -> Traffic {
        self.traffic(self.fabric.gather(tensors), tensors)
    }

    pub fn reduction(self, tensors: &[Key], order: Reduction) -> Traffic {
        self.traffic(self.fabric.reduction(tensors, order), tensors)
    }

    fn traffic(self, volume: Volume, tensors: &[Key]) -> Traffic {
        let bytes = |ranks| {
            tensors.iter().map(|&(dtype, len)| dtype.size() * len.next_multiple_of(ranks)).sum::<usize>()
        };
        let (whole, padded) = if self.pads { (1, 1) } else { (bytes(1), bytes(self.ranks).max(1)) };
        let [within, between] = [volume.within_machine(), volume.between_machines()]
            .map(|sent| sent as f64 * whole as f64 / padded as f64);
        Traffic { within, between, buffers: volume.gpu_buffers() as usize }
    }
}

pub(super) struct Workload<'a> {
    pub planner: &'a Planner<'a>,
    pub specs: Vec<ParamSpec>,
    pub placement: Placement,
    pub costs: Vec<UnitCost>,
    pub first_trainable: usize,
    pub micro: usize,
    pub accumulation: usize,
    pub stage_ranks: usize,
    pub machine_ranks: usize,
    /// As in a [`Topology`](crate::Topology).
    pub shards: Group,
    pub replicas: Group,
    pub reducers: Group,
    /// The ranks that keep a second copy between them, under `zero_hpz_partition_size`.
    pub secondary: Option<Group>,
    pub reduction: Reduction,
    pub defers: bool,
    pub recomputes: bool,
    pub weight_tier: Tier,
    pub optimizer_tier: Tier,
}

impl<'a> Workload<'a> {
    pub fn new(planner: &'a Planner<'a>) -> Result<Self> {
        let Planner { config, units, ranks, on_gpus, sequence_ranks, .. } = planner;
        planner.rates.check()?;
        let elements = |spec: &ParamSpec| spec.shape().iter().map(|&len| len as f64).product::<f64>();
        let parameters: f64 = planner.specs.iter().map(elements).sum();
        if parameters > MOST_PARAMETERS {
            return Err(Error::Layout(format!(
                "the model has {parameters:.1e} parameters, but a plan covers at most {MOST_PARAMETERS:e}"
            )));
        }
        param::check(&planner.specs)?;
        let placement = match &planner.pipeline {
            Some((placement, _)) => placement.clone(),
            None => Placement::new(vec![0, units.len()], 1)?,
        };
        if !(1..=MOST_RANKS).contains(ranks) {
            return Err(Error::Layout(format!("a plan covers 1 to {MOST_RANKS} ranks, not {ranks}")));
        }
        let machine_ranks = planner.rates.machine_ranks.unwrap_or(if *on_gpus { 8 } else { *ranks });
        let is_local = *on_gpus || *ranks > machine_ranks;
        let default = if is_local { Reduction::Local } else { Reduction::Ordered };
        let reduction = layout::reduction(config, planner.reduction.unwrap_or(default));
        let GroupSizes { stage: stage_ranks, shards: shard_ranks, reducers } =
            GroupSizes::new(*ranks, placement.stages(), *sequence_ranks, planner.shard_ranks, reduction)?;
        let (micro, accumulation) = match planner.batch {
            Some(batch) => batch,
            None => config
                .batch(stage_ranks / sequence_ranks)
                .map(|batch| (batch.micro(), batch.accumulation()))?,
        };
        if micro == 0 || accumulation == 0 {
            return Err(Error::Misuse("a plan needs at least one sample and one micro-batch"));
        }
        let costs =
            (planner.costs)(Work { samples: micro, sequence_ranks: *sequence_ranks, on_gpus: *on_gpus });
        if costs.len() != units.len() || placement.bounds().last() != Some(&units.len()) {
            return Err(Error::Misuse("a plan's costs and its placement must cover each unit of the model"));
        }

        let fabric = if *on_gpus { Fabric::nccl } else { Fabric::host };
        let group = |ranks, stride: usize| Group {
            ranks,
            fabric: fabric(ranks, machine_ranks / stride),
            pads: *on_gpus,
        };
        let tier = |offload| match offload {
            Offload::Cpu if *on_gpus => Tier::Host,
            Offload::None | Offload::Cpu => Tier::Device,
            Offload::Nvme { .. } => Tier::Disk,
        };
        let trains = |id: ParamId| planner.specs.get(id.0).is_some_and(ParamSpec::is_trainable);
        Ok(Self {
            specs: planner.specs.iter().map(|spec| spec.clone().under(config)).collect(),
            first_trainable: layout::first_trainable(units, trains),
            shards: group(shard_ranks, 1),
            replicas: group(stage_ranks / shard_ranks, shard_ranks),
            reducers: group(reducers, 1),
            secondary: secondary_ranks(config, *ranks, shard_ranks, machine_ranks)
                .map(|ranks| group(ranks, 1)),
            defers: layout::defers(config, reduction, shard_ranks),
            recomputes: planner.recompute || planner.offload_inputs,
            weight_tier: tier(config.offload_param()),
            optimizer_tier: tier(config.offload_optimizer()),
            planner,
            placement,
            costs,
            micro,
            accumulation,
            stage_ranks,
            machine_ranks,
            reduction,
        })
    }

    /// Once a pipeline is full, each further round of micro-batches adds the same, so a few stand for any number.
    pub fn plan(&self) -> Result<Plan> {
        let (stages, count) = (self.placement.stages(), self.accumulation);
        let few = count.min(3 * stages + count % stages);
        // A schedule that cannot use these cannot use the real number either, and should name that.
        let mut plan = self.plan_of(few).or_else(|_| self.plan_of(count))?;
        if few < count {
            plan.extrapolate(&self.plan_of(few + stages)?, ((count - few) / stages) as f64);
        }
        Ok(plan)
    }

    fn plan_of(&self, micro_batches: usize) -> Result<Plan> {
        let Planner { config, units, on_gpus, overhead, .. } = self.planner;
        let (mut stages, mut timelines) = (Vec::new(), Vec::new());
        for (stage, passes) in self.passes(micro_batches)?.into_iter().enumerate() {
            let layout = Layout::new(config, &self.specs, units, &self.placement, stage)?;
            let (mut figures, timeline) = Replay::run(self, &layout, &passes);
            state::add(self, &layout, &mut figures);
            figures[Row::Runtime] = overhead.unwrap_or(u64::from(*on_gpus) << 30) as f64;
            stages.push(figures);
            timelines.push(timeline);
        }
        let [step, without_traffic] = [1.0, 0.0].map(|scale| time::step(&timelines, scale));
        Ok(Plan {
            summary: self.summary(),
            stages,
            step: step?,
            without_traffic: without_traffic?,
            compute: timelines.iter().map(time::Timeline::compute).fold(0.0, f64::max),
        })
    }

    fn summary(&self) -> Summary {
        let Planner { config, ranks, on_gpus, rates, .. } = self.planner;
        Summary {
            parameters: self.specs.iter().map(ParamSpec::numel).sum(),
            trainable: self.specs.iter().filter(|spec| spec.is_trainable()).map(ParamSpec::numel).sum(),
            on_gpus: *on_gpus,
            ranks: *ranks,
            zero_stage: config.zero().stage(),
            micro: self.micro,
            accumulation: self.accumulation,
            rates: Some(*rates).filter(|rates| *on_gpus || rates.states_compute()),
        }
    }

    /// Each stage's.
    fn passes(&self, micro_batches: usize) -> Result<Vec<Vec<Pass>>> {
        let Some((placement, passes)) = &self.planner.pipeline else {
            let both = |micro| {
                [Direction::Forward, Direction::Backward].map(|direction| Pass { direction, chunk: 0, micro })
            };
            return Ok(vec![(0..micro_batches).flat_map(both).collect()]);
        };
        let all = passes(micro_batches)?;
        let is_own = |stage, pass: &Pass| {
            pass.chunk < placement.chunks() && placement.stage_of_chunk(pass.chunk) == stage
        };
        let fit = all.iter().enumerate().all(|(stage, passes)| passes.iter().all(|pass| is_own(stage, pass)));
        match fit && all.len() == placement.stages() {
            true => Ok(all),
            false => {
                Err(Error::Misuse("a plan needs a list of passes for each stage, through its own chunks"))
            }
        }
    }

    /// The unit's trainable parameters.
    pub fn trainable(&self, unit: usize) -> impl Iterator<Item = &ParamSpec> {
        let ids = self.planner.units[unit].params().iter();
        ids.map(|id| &self.specs[id.0]).filter(|spec| spec.is_trainable())
    }

    /// The fp32 arrays that the optimizer keeps for a trainable parameter.
    pub fn state_arrays(&self, spec: &ParamSpec) -> usize {
        self.planner.config.optimizer().rule().state_of(spec).len()
    }

    /// The bytes of a rank's shard, as it is stored.
    pub fn shard_bytes(&self, spec: &ParamSpec) -> f64 {
        spec.shard_bytes(self.shards.ranks) as f64
    }

    /// The dtype and length in which a whole parameter is gathered.
    pub fn travelling(&self, spec: &ParamSpec) -> Key {
        spec.travelling(&self.planner.config, self.shards.ranks)
    }

    pub fn has_secondary(&self, layout: &Layout, id: ParamId) -> bool {
        self.secondary.is_some() && layout.persistent.binary_search(&id).is_err()
    }

    /// The bytes a second that a rank moves in the memory that it computes from.
    pub fn memory_rate(&self) -> f64 {
        if self.planner.on_gpus { GPU_MEMORY } else { HOST_MEMORY }
    }
}

/// The size of the smallest secondary group, whose ranks hold most. There is none if it would be all `shard_ranks`.
fn secondary_ranks(config: &Config, ranks: usize, shard_ranks: usize, machine_ranks: usize) -> Option<usize> {
    if config.zero().stage() < 3 || config.zero().hpz_partition_size() < 2 {
        return None;
    }
    let group = |rank: usize| {
        let (copy, member) = (rank / shard_ranks, rank % shard_ranks);
        let machine = rank / machine_ranks - copy * shard_ranks / machine_ranks;
        (copy, layout::secondary_group(config, member, shard_ranks, machine))
    };
    let groups: Vec<_> = (0..ranks).map(group).collect();
    groups.chunk_by(PartialEq::eq).map(<[_]>::len).min().filter(|&size| size < shard_ranks)
}

/// The bytes of a whole parameter, in the dtype that it is computed in.
pub(super) fn bytes(spec: &ParamSpec) -> f64 {
    (spec.numel() * spec.dtype().size()) as f64
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn secondary_groups_end_with_their_machines() {
        let config =
            Config::from_json(json!({"zero_optimization": {"stage": 3, "zero_hpz_partition_size": 8}}));
        let smallest =
            |ranks, machine_ranks| secondary_ranks(config.as_ref().unwrap(), ranks, ranks, machine_ranks);
        // On machines of 6 they have 6, 2, 4, 4, 2 and 6 ranks.
        assert_eq!([smallest(24, 8), smallest(24, 6), smallest(8, 8)], [Some(8), Some(2), None]);
    }
}
