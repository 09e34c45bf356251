//! What a stage holds, keeps gathered, prefetches and releases, as pure functions of the model and the config.
//!
//! The engine carries these decisions out, and [`plan`](crate::plan) adds up what they cost.

mod gathers;

pub(crate) use gathers::{Action, Gathers};
use zero_comm::Reduction;
use zero_device::DType;

use crate::config::Config;
use crate::error::{Error, Result};
use crate::param::{ParamId, ParamSpec, UnitSpec};
use crate::topology::Placement;

/// One use of a parameter.
#[derive(Clone, Copy)]
pub(crate) struct Site {
    pub unit: usize,
    pub stage: usize,
}

/// One stage's part of a model.
pub(crate) struct Layout {
    /// Each parameter's uses on all stages, in unit order.
    pub sites: Vec<Vec<Site>>,
    pub stage: usize,
    /// The stage's units.
    pub units: Vec<usize>,
    /// The parameters that it has shards of.
    pub held: Vec<ParamId>,
    /// Those among them that stay gathered between steps.
    pub persistent: Vec<ParamId>,
}

impl Layout {
    pub fn new(
        config: &Config,
        specs: &[ParamSpec],
        units: &[UnitSpec],
        placement: &Placement,
        stage: usize,
    ) -> Result<Self> {
        let sites = sites(specs.len(), units, placement)?;
        let is_held = |id: &ParamId| sites[id.0].iter().any(|site| site.stage == stage);
        let held: Vec<_> = (0..specs.len()).map(ParamId).filter(is_held).collect();
        Ok(Self {
            units: (0..units.len()).filter(|&unit| placement.stage_of(unit) == stage).collect(),
            persistent: persistent(config, specs, &held),
            sites,
            stage,
            held,
        })
    }
}

/// How gradients are summed, if `chosen` was asked for. Ordered reduction promises exact bits, so it is never quantised.
pub(crate) fn reduction(config: &Config, chosen: Reduction) -> Reduction {
    match chosen {
        Reduction::Local if config.zero().quantized_gradients() => Reduction::Quantized,
        chosen => chosen,
    }
}

/// Whether whole gradients are kept until the step, and reduced only then. Below stage 2 a rank has room for them.
pub(crate) fn defers(config: &Config, reduction: Reduction, shard_ranks: usize) -> bool {
    reduction != Reduction::Ordered && config.zero().stage() < 2 && shard_ranks > 1
}

/// Whether a trainable parameter has an fp32 master beside its weight.
pub(crate) fn has_own_master(spec: &ParamSpec, offloads: bool) -> bool {
    spec.dtype() != DType::F32 || offloads
}

/// What the ranks of one secondary group have in common, under `zero_hpz_partition_size`. The group is a run of the
/// `ranks` that shard the model, and ends where its machine does.
pub(crate) fn secondary_group(config: &Config, rank: usize, ranks: usize, machine: usize) -> usize {
    rank / config.zero().hpz_partition_size() * ranks + machine
}

/// The first unit with a parameter that `trains`, or else the number of units. Those before it have no backward pass.
pub(crate) fn first_trainable(units: &[UnitSpec], trains: impl Fn(ParamId) -> bool) -> usize {
    units.iter().position(|unit| unit.params().iter().any(|&id| trains(id))).unwrap_or(units.len())
}

fn sites(params: usize, units: &[UnitSpec], placement: &Placement) -> Result<Vec<Vec<Site>>> {
    let mut sites = vec![Vec::new(); params];
    for (unit, spec) in units.iter().enumerate() {
        let site = Site { unit, stage: placement.stage_of(unit) };
        for &id in spec.params() {
            sites.get_mut(id.0).ok_or(Error::UnknownParam(id))?.push(site);
        }
    }
    // A parameter that no unit lists still needs a home, to be loaded and saved.
    for sites in sites.iter_mut().filter(|sites| sites.is_empty()) {
        sites.push(Site { unit: units.len(), stage: 0 });
    }
    Ok(sites)
}

/// DeepSpeed's rule: parameters up to a size, in order, until the model's allowance is spent. Below stage 3 it is all
/// of them, except that an encoded one would save nothing if it stayed gathered.
fn persistent(config: &Config, specs: &[ParamSpec], ids: &[ParamId]) -> Vec<ParamId> {
    let zero = config.zero();
    let mut allowance = zero.model_persistence_threshold();
    let mut small = |numel: usize| {
        let fits = numel <= zero.param_persistence_threshold().min(allowance);
        allowance -= if fits { numel } else { 0 };
        fits
    };
    let mut stays = |spec: &ParamSpec| {
        (zero.stage() < 3 && spec.encoding().is_none()) || spec.is_statistic() || small(spec.numel())
    };
    ids.iter().copied().filter(|id| stays(&specs[id.0])).collect()
}
