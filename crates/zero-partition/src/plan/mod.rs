//! The memory, traffic and time of a job, worked out without its weights or its hardware.
//!
//! A [`Planner`] replays a step with the functions from which the engine takes its own decisions: what is held,
//! gathered, prefetched, released and bucketed, and what each collective sends. Only what the model computes is
//! estimated, by its [`UnitCost`]s. Times are a model, from stated [`Rates`].
//!
//! ```
//! use zero_partition::plan::{Planner, UnitCost};
//! use zero_partition::{Config, DType, ParamId, ParamSpec, UnitSpec};
//!
//! // 64 linear layers of 8,192 × 8,192, on samples of 4,096 rows.
//! let params: Vec<_> = (0..64).map(|id| ParamSpec::new(format!("w{id}"), [8192, 8192], DType::BF16)).collect();
//! let units: Vec<_> = (0..64).map(|id| UnitSpec::new(format!("layer{id}"), [ParamId::new(id)])).collect();
//! let planner = Planner::new(&Config::default(), &params, &units, 8).on_gpus(true).costs(|work| {
//!     let elements = (work.samples() * 4096 * 8192) as f64;
//!     let flops = 2.0 * elements * 8192.0;
//!     vec![UnitCost::new(2.0 * elements).tape(8.0 * elements).flops(flops, flops, flops); 64]
//! });
//!
//! let plan = planner.plan()?;
//! assert!(plan.peak_bytes() > 24 << 30 && plan.exposed_seconds() < 0.1 * plan.step_seconds());
//! let remedy = planner.remedy(24 << 30)?.expect("it can be made to fit");
//! assert_eq!(remedy.flags(), ["--recompute"]);
//! # Ok::<(), zero_partition::Error>(())
//! ```

mod costs;
mod gathering;
mod pool;
mod reducing;
mod remedy;
mod replay;
mod report;
mod state;
mod step;
mod tables;
mod time;
mod workload;

use std::fmt;
use std::rc::Rc;

pub use costs::{Rates, UnitCost, Work};
pub use remedy::Remedy;
pub use report::Plan;
pub use tables::Bytes;
use workload::Workload;
use zero_comm::Reduction;

use crate::config::Config;
use crate::engine::Pass;
use crate::error::Result;
use crate::param::{ParamId, ParamSpec, UnitSpec};
use crate::topology::Placement;

type Costs<'a> = Rc<dyn Fn(Work) -> Vec<UnitCost> + 'a>;
type Passes<'a> = Rc<dyn Fn(usize) -> Result<Vec<Vec<Pass>>> + 'a>;

/// Describes a job as a [`Setup`](crate::Setup) would, with the same defaults. The [module's example](self) plans one.
#[derive(Clone)]
#[must_use]
pub struct Planner<'a> {
    config: Config,
    specs: Rc<[ParamSpec]>,
    units: &'a [UnitSpec],
    ranks: usize,
    on_gpus: bool,
    shard_ranks: Option<usize>,
    reduction: Option<Reduction>,
    recompute: bool,
    offload_inputs: bool,
    sequence_ranks: usize,
    /// The micro-batch and the accumulation, if they are not the config's.
    batch: Option<(usize, usize)>,
    pipeline: Option<(Placement, Passes<'a>)>,
    costs: Costs<'a>,
    /// The model's own way to trade time for memory, and the flag that chooses it.
    leaner: Option<(String, Costs<'a>)>,
    rates: Rates,
    overhead: Option<u64>,
}

impl<'a> Planner<'a> {
    /// A [`Model`](crate::Model) with these parameters and units, on `ranks` CPU ranks.
    pub fn new(config: &Config, params: &[ParamSpec], units: &'a [UnitSpec], ranks: usize) -> Self {
        Self {
            config: config.clone(),
            specs: params.into(),
            units,
            ranks,
            on_gpus: false,
            shard_ranks: None,
            reduction: None,
            recompute: config.recompute(),
            offload_inputs: false,
            sequence_ranks: config.sequence_ranks(),
            batch: None,
            pipeline: None,
            costs: Rc::new(|_| vec![UnitCost::new(0.0); units.len()]),
            leaner: None,
            rates: Rates::default(),
            overhead: None,
        }
    }

    /// Changes each parameter's declaration, to plan the model frozen or [encoded](ParamSpec::encoded).
    pub fn declare(self, change: impl Fn(ParamSpec) -> ParamSpec) -> Self {
        Self { specs: self.specs.iter().cloned().map(change).collect(), ..self }
    }

    /// Whether each rank has a GPU, and they talk over NCCL.
    pub fn on_gpus(self, on_gpus: bool) -> Self {
        Self { on_gpus, ..self }
    }

    /// As [`Setup::shard_ranks`](crate::Setup::shard_ranks).
    pub fn shard_ranks(self, ranks: usize) -> Self {
        Self { shard_ranks: Some(ranks), ..self }
    }

    /// As [`Setup::reduction`](crate::Setup::reduction).
    pub fn reduction(self, reduction: Reduction) -> Self {
        Self { reduction: Some(reduction), ..self }
    }

    /// As [`Setup::recompute`](crate::Setup::recompute).
    pub fn recompute(self, recompute: bool) -> Self {
        Self { recompute, ..self }
    }

    /// As [`Setup::offload_inputs`](crate::Setup::offload_inputs).
    pub fn offload_inputs(self, offload_inputs: bool) -> Self {
        Self { offload_inputs, ..self }
    }

    /// This many samples in a micro-batch, and micro-batches in a rank's step, in place of the config's.
    pub fn batch(self, micro: usize, accumulation: usize) -> Self {
        Self { batch: Some((micro, accumulation)), ..self }
    }

    /// A pipeline, given its placement for the elements of each unit, and each stage's passes for a number of
    /// micro-batches. `zero_pipe::Stages::plan` calls this.
    ///
    /// # Errors
    /// If `place` fails.
    pub fn pipeline(
        self,
        place: impl FnOnce(&[usize]) -> Result<Placement>,
        passes: impl Fn(usize) -> Result<Vec<Vec<Pass>>> + 'a,
    ) -> Result<Self> {
        let numel = |id: &ParamId| self.specs.get(id.0).map_or(0, ParamSpec::numel);
        let elements = |unit: &UnitSpec| unit.params().iter().map(numel).fold(0, usize::saturating_add);
        let placement = place(&self.units.iter().map(elements).collect::<Vec<_>>())?;
        Ok(Self { pipeline: Some((placement, Rc::new(passes))), ..self })
    }

    /// What each unit costs for a micro-batch. Without this, the plan has no activations and no compute.
    pub fn costs(self, costs: impl Fn(Work) -> Vec<UnitCost> + 'a) -> Self {
        Self { costs: Rc::new(costs), ..self }
    }

    /// The costs under an option of the model that saves memory, which a [remedy](Self::remedy) may name by `flag`.
    pub fn leaner(self, flag: impl Into<String>, costs: impl Fn(Work) -> Vec<UnitCost> + 'a) -> Self {
        Self { leaner: Some((flag.into(), Rc::new(costs))), ..self }
    }

    /// The hardware that times are modelled for.
    pub fn rates(self, rates: Rates) -> Self {
        Self { rates, ..self }
    }

    /// The bytes that a rank needs before it has a model. The default is 1 GiB for a GPU's context and libraries, and
    /// nothing on the CPU.
    pub fn overhead(self, bytes: u64) -> Self {
        Self { overhead: Some(bytes), ..self }
    }

    /// Replays a step. The work grows with the units and the stages, and not with the ranks or the accumulation.
    ///
    /// # Errors
    /// If the ranks, the batch sizes or the schedule do not fit each other, a rate is not above 0, the costs are
    /// not one for each unit, or the job has over 2²⁰ ranks or 10¹⁵ parameters.
    pub fn plan(&self) -> Result<Plan> {
        Workload::new(self)?.plan()
    }
}

impl fmt::Debug for Planner<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Planner({} units, {} ranks)", self.units.len(), self.ranks)
    }
}
