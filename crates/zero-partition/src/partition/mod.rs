//! Level 1: sharded parameters, their gradients and their optimizer, with no notion of a model.

mod access;
mod edits;
mod export;
mod freezing;
mod gathered;
mod gradients;
mod health;
mod loading;
mod rates;
mod reduce;
mod replicas;
mod saving;
mod statistics;
mod step;
mod sums;
mod update;
mod weights;

use std::cell::Cell;
use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;

use edits::Changes;
pub use export::Content;
use freezing::Role;
pub use gathered::Gathered;
use gradients::Gradients;
use health::Health;
use rates::Rates;
pub use step::StepReport;
use sums::Sums;
use xxhash_rust::xxh3::xxh3_64;
use zero_comm::Call;
use zero_device::Device;

use crate::agreement::together;
use crate::config::Config;
use crate::error::{Error, Result};
use crate::layout::{Layout, Site};
use crate::lr::Schedule;
use crate::optimizer::{Optimizer, configured};
use crate::param::{self, ParamId, ParamSpec, UnitSpec};
use crate::scaler::LossScaler;
use crate::setup::Setup;
use crate::storage::{Array, Storage};
use crate::topology::{Placement, Topology};

/// One rank's share of a set of parameters. The [crate's example](crate) shows a step.
///
/// Methods marked *collective* must be called by all ranks, in the same order and with the same parameters.
pub struct Partition {
    topology: Topology,
    config: Config,
    storage: Storage,
    specs: Vec<ParamSpec>,
    /// `None` for a parameter of another pipeline stage.
    held: Vec<Option<Held>>,
    /// The first stage that holds each parameter, which counts it in the norm and exports it.
    homes: Vec<usize>,
    /// Each parameter's uses on all stages, in unit order.
    sites: Vec<Vec<Site>>,
    roles: Vec<Role>,
    persistent: Vec<ParamId>,
    secondary: Option<weights::Secondary>,
    gradients: Gradients,
    optimizer: Box<dyn Optimizer>,
    schedule: Schedule,
    rates: Rates,
    scaler: LossScaler,
    health: Health,
    /// Steps taken, and those among them that were not skipped.
    steps: u64,
    updates: u64,
    edits: u64,
    changes: Changes,
    /// This stage's [tied edits](edits).
    tied_edits: BTreeMap<ParamId, edits::Edit>,
    seed: u64,
    /// Set by an engine, for its checkpoints.
    pub(crate) global_batch: Option<usize>,
    frozen_source: Option<String>,
    /// Which parameters a checkpoint leaves to that source.
    from_source: Vec<bool>,
}

struct Held {
    weight: Array,
    training: Option<Training>,
    /// Of a frozen shard, once it has been needed.
    fingerprint: Cell<Option<u64>>,
}

impl Held {
    /// The most precise copy of the shard.
    fn master(&self) -> &Array {
        self.training.as_ref().and_then(|training| training.master.as_ref()).unwrap_or(&self.weight)
    }
}

/// What a trainable parameter adds to its shard. The arrays are fp32, and as long as the shard.
struct Training {
    /// `None` for an fp32 parameter, whose shard is its master unless something is offloaded.
    master: Option<Array>,
    state: Vec<Array>,
    updates: u64,
    weight_decay: f64,
}

impl Setup<'_> {
    /// Collective: shards and loads `params`, for your own loop. Their ids are their positions.
    ///
    /// # Errors
    /// If ranks disagree, a declaration or the layout is impossible, or the weights cannot be loaded.
    pub fn partition(self, params: Vec<ParamSpec>) -> Result<Partition> {
        let (units, placement) =
            ([UnitSpec::new("all", (0..params.len()).map(ParamId))], Placement::new(vec![0, 1], 1)?);
        let topology = self.agree(&params, &units, &placement)?;
        Partition::new(self, topology, params, &units, &placement)
    }
}

impl Partition {
    /// Collective.
    pub(crate) fn new(
        mut setup: Setup<'_>,
        topology: Topology,
        specs: Vec<ParamSpec>,
        units: &[UnitSpec],
        placement: &Placement,
    ) -> Result<Self> {
        let loaded = Self::own_share(&mut setup, topology, specs, units, placement);
        let mut partition = together(setup.comm, "finish loading", loaded)?;
        partition.finish_loading(&setup)?;
        if let Some(checkpoint) = setup.checkpoint {
            partition.take_up(checkpoint)?;
            partition.restore_overrides(&checkpoint.manifest.overrides)?;
        }
        if partition.frozen_source.is_some() {
            // Now, so that no save has to wait for it.
            partition.tallies(|id| partition.from_source[id.0])?;
        }
        Ok(partition)
    }

    /// Allocates and loads what this rank holds, on its own.
    fn own_share(
        setup: &mut Setup<'_>,
        topology: Topology,
        specs: Vec<ParamSpec>,
        units: &[UnitSpec],
        placement: &Placement,
    ) -> Result<Self> {
        param::check(&specs)?;
        let (roles, specs) = freezing::as_saved(specs, setup.checkpoint);
        let config = setup.config.clone();
        let Layout { sites, held: mine, persistent, .. } =
            Layout::new(&config, &specs, units, placement, topology.stage())?;
        let storage = Storage::new(&config, topology.world.device())?;

        let mut partition = Self {
            held: specs.iter().map(|_| None).collect(),
            homes: sites.iter().map(|sites| sites[0].stage).collect(),
            persistent,
            gradients: Gradients::new(Sums::new(
                &topology,
                &storage,
                &config,
                setup.reduction,
                &specs,
                &sites,
            )?),
            rates: Rates::new(setup.groups.clone()),
            secondary: None,
            health: Health::new(setup),
            optimizer: setup.optimizer.take().map_or_else(|| configured(&config, &storage.device), Ok)?,
            schedule: Schedule::new(&config)?,
            scaler: LossScaler::new(&config),
            steps: 0,
            updates: 0,
            edits: 0,
            changes: Changes::default(),
            tied_edits: BTreeMap::new(),
            seed: setup.job_seed(),
            global_batch: None,
            from_source: specs
                .iter()
                .map(|spec| setup.frozen_source.is_some() && spec.is_constant())
                .collect(),
            frozen_source: setup.frozen_source.take(),
            storage,
            topology,
            config,
            specs,
            sites,
            roles,
        };
        partition.load(setup, &mine)?;
        Ok(partition)
    }

    /// The declarations, in the order of their ids. Those that have master weights and optimizer state are trainable
    /// here, even while they are [frozen](Self::set_trainable).
    pub fn params(&self) -> &[ParamSpec] {
        &self.specs
    }

    /// The id of the parameter with this name.
    pub fn find(&self, name: &str) -> Option<ParamId> {
        self.specs.iter().position(|spec| spec.name() == name).map(ParamId)
    }

    /// This rank's place in the job.
    pub fn topology(&self) -> &Topology {
        &self.topology
    }

    /// The device that holds the shards.
    pub fn device(&self) -> &Device {
        self.topology.world.device()
    }

    /// The parameters that the config asks to keep gathered between steps: the small ones at stage 3, and all
    /// below it. Gather the trainable ones again after each step.
    pub fn persistent(&self) -> &[ParamId] {
        &self.persistent
    }

    /// What to multiply the loss by before a backward pass: 1 except in fp16. The step undoes it.
    pub fn loss_scale(&self) -> f64 {
        self.scaler.scale()
    }

    /// The number of steps taken, skipped ones included.
    pub fn steps(&self) -> u64 {
        self.steps
    }

    /// The number of steps that updated the weights, in this job and in those that it resumes.
    pub fn updates(&self) -> u64 {
        self.updates
    }

    /// For a failure of this rank alone, which the others would wait for.
    pub(crate) fn end_job_on_error<T>(&self, result: Result<T>) -> Result<T> {
        result.inspect_err(|error| _ = self.topology.world.abort(error))
    }

    /// Changes whenever a weight may have.
    pub(crate) fn version(&self) -> (u64, u64) {
        (self.steps, self.edits)
    }

    pub(crate) fn seed(&self) -> u64 {
        self.seed
    }

    /// The elements of the parameter that are in this rank's shard, or its bytes if it is encoded.
    fn range(&self, id: ParamId) -> Range<usize> {
        self.specs[id.0].stored_range(self.topology.shards.size(), self.topology.shards.rank())
    }

    /// The shards that this rank answers for, in the norm and in checkpoints, so that each counts once in the job.
    fn first_copies(&self) -> impl Iterator<Item = (ParamId, &Held)> {
        let first = |id: usize| self.topology.replicas.rank() == 0 && self.homes[id] == self.topology.stage();
        self.held
            .iter()
            .enumerate()
            .filter_map(move |(id, held)| Some((ParamId(id), held.as_ref().filter(|_| first(id))?)))
    }

    fn spec(&self, id: ParamId) -> Result<&ParamSpec> {
        self.specs.get(id.0).ok_or(Error::UnknownParam(id))
    }

    fn held(&self, id: ParamId) -> Result<&Held> {
        let spec = self.spec(id)?;
        self.held[id.0].as_ref().ok_or_else(|| Error::NotHeld { param: spec.name().to_owned() })
    }
}

/// A call about `ids`, which errors name by the first of them.
fn describe(specs: &[ParamSpec], ids: &[ParamId]) -> Call {
    let text = match ids {
        [] => "no parameters".to_owned(),
        [only] => format!("`{}`", specs[only.0].name()),
        [first, rest @ ..] => {
            format!("`{}` and {} more, ids {}", specs[first.0].name(), rest.len(), list(ids))
        }
    };
    Call::new(text).about(ids)
}

/// Such as `0-2, 7`. A hash stands for the end of a long list, so that two lists that differ never read alike.
fn list(ids: &[ParamId]) -> String {
    let mut runs = ids.chunk_by(|left, right| left.0 + 1 == right.0);
    let show = |run: &[ParamId]| match run {
        [first, .., last] => format!("{}-{}", first.0, last.0),
        _ => run[0].0.to_string(),
    };
    let mut shown: Vec<_> = runs.by_ref().take(8).map(show).collect();
    let rest: Vec<u8> = runs.flatten().flat_map(|id| id.0.to_le_bytes()).collect();
    if !rest.is_empty() {
        shown.push(format!("others with hash {:08x}", xxh3_64(&rest) as u32));
    }
    shown.join(", ")
}

impl fmt::Debug for Partition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Partition({} parameters, {:?})", self.specs.len(), self.topology.world)
    }
}
