//! The choices that a `ds_config.json` does not hold.

use std::collections::BTreeMap;

use zero_comm::{Comm, Reduction};

use crate::agreement::agree;
use crate::checkpoint::Checkpoint;
use crate::config::{Batch, Config, ConfigError};
use crate::error::Result;
use crate::optimizer::{Group, Optimizer};
use crate::param::{ParamSpec, UnitSpec};
use crate::source::{Source, report_unused};
use crate::topology::{self, Placement, Topology};

/// Builds a [`Partition`](crate::Partition) or an [`Engine`](crate::Engine).
///
/// Building is collective. Ranks first compare their parameters, config and these choices, and a difference is
/// an error that names it.
///
/// ```
/// use zero_partition::{Config, DType, Error, Group, Job, ParamSpec, Setup};
///
/// let (comm, config) = (Job::new().join()?, Config::default());
/// let params = vec![ParamSpec::new("weight", [4, 4], DType::BF16), ParamSpec::new("bias", [4], DType::F32).group("biases")];
/// let partition = Setup::new(&comm, &config).seed(7).group("biases", Group::new().weight_decay(0.0)).partition(params)?;
/// assert!(partition.find("bias").is_some());
/// # Ok::<(), Error>(())
/// ```
#[must_use]
pub struct Setup<'a> {
    pub(crate) comm: &'a Comm,
    pub(crate) config: &'a Config,
    pub(crate) source: Option<&'a dyn Source>,
    pub(crate) frozen_source: Option<String>,
    pub(crate) checkpoint: Option<&'a Checkpoint>,
    pub(crate) optimizer: Option<Box<dyn Optimizer>>,
    pub(crate) groups: BTreeMap<String, Group>,
    pub(crate) reduction: Reduction,
    pub(crate) shard_ranks: Option<usize>,
    pub(crate) seed: u64,
    pub(crate) recompute: bool,
    pub(crate) offload_inputs: bool,
    pub(crate) uneven_batches: bool,
    pub(crate) sequence_ranks: usize,
}

impl<'a> Setup<'a> {
    /// Training on all of `comm`'s ranks, as `config` says.
    pub fn new(comm: &'a Comm, config: &'a Config) -> Self {
        Self {
            comm,
            config,
            source: None,
            frozen_source: None,
            checkpoint: None,
            optimizer: None,
            groups: BTreeMap::new(),
            reduction: comm.default_reduction(),
            shard_ranks: None,
            seed: 0,
            recompute: config.recompute(),
            offload_inputs: false,
            uneven_batches: false,
            sequence_ranks: config.sequence_ranks(),
        }
    }

    /// The ranks that it was made for.
    pub fn comm(&self) -> &'a Comm {
        self.comm
    }

    /// The config that it was made with.
    pub fn config(&self) -> &'a Config {
        self.config
    }

    /// Where the weights come from. The default is the [model's initialiser](crate::Model::initialiser) with the seed, or
    /// an [`Initialiser`](crate::Initialiser) where there is no model.
    pub fn weights(mut self, source: &'a dyn Source) -> Self {
        self.source = Some(source);
        self
    }

    /// Names where the frozen [`weights`](Self::weights) come from, such as a model's id. Checkpoints then hold
    /// that name and their fingerprints in place of them, unless they have been edited.
    pub fn frozen_source(mut self, name: impl Into<String>) -> Self {
        self.frozen_source = Some(name.into());
        self
    }

    /// Continues from a checkpoint of the same model, saved on any layout: its weights, optimizer state, schedule
    /// position, loss scale and seed. Frozen weights that it left to their source come from
    /// [`weights`](Self::weights), and are checked.
    ///
    /// If the config's `train_batch_size` is the checkpoint's, the ranks need not divide it: some then run fewer
    /// micro-batches, or none.
    pub fn resume(mut self, checkpoint: &'a Checkpoint) -> Self {
        self.checkpoint = Some(checkpoint);
        self
    }

    /// An optimizer in place of the config's. The learning rate, its schedule and the decay stay the config's.
    pub fn optimizer(mut self, optimizer: impl Optimizer + 'static) -> Self {
        self.optimizer = Some(Box::new(optimizer));
        self
    }

    /// Defines the optimizer group that [`ParamSpec::group`] names.
    pub fn group(mut self, name: impl Into<String>, group: Group) -> Self {
        self.groups.insert(name.into(), group);
        self
    }

    /// The order in which gradients are summed. The default is [`Comm::default_reduction`].
    pub fn reduction(mut self, reduction: Reduction) -> Self {
        self.reduction = reduction;
        self
    }

    /// Hybrid sharding: each run of this many ranks holds a whole copy, so gathers stay inside it. Under local
    /// reduction the copies sum their gradients once a step. Under ordered reduction they reduce every micro-batch
    /// together, so that no bit changes.
    pub fn shard_ranks(mut self, ranks: usize) -> Self {
        self.shard_ranks = Some(ranks);
        self
    }

    /// The seed of initial weights and of units' randomness. The default is 0.
    pub fn seed(mut self, seed: u64) -> Self {
        self.seed = seed;
        self
    }

    /// Whether an engine keeps only each unit's inputs, and runs it again for its backward pass.
    pub fn recompute(mut self, recompute: bool) -> Self {
        self.recompute = recompute;
        self
    }

    /// Whether the inputs that recomputation keeps wait in host memory, so that a device holds the activations of
    /// one unit at a time. It turns [`recompute`](Self::recompute) on, and changes no bit.
    pub fn offload_inputs(mut self, offload: bool) -> Self {
        self.offload_inputs = offload;
        self
    }

    /// Whether a training batch may have more micro-batches than the config gives it, as packed rows do. Otherwise
    /// that is taken for a loop that deals wrongly, and refused.
    pub fn uneven_batches(mut self, uneven: bool) -> Self {
        self.uneven_batches = uneven;
        self
    }

    /// What [`uneven_batches`](Self::uneven_batches) was told.
    pub fn has_uneven_batches(&self) -> bool {
        self.uneven_batches
    }

    /// Sequence parallelism: each run of this many ranks is one data rank, and shares every sample. The default is
    /// the config's `sequence_parallel_size`. Parameters are still sharded over all ranks of a stage.
    ///
    /// All of them pass the same, whole micro-batches. The model finds them with
    /// [`Context::group`](crate::Context::group), computes its rank's positions, and returns their loss. The engine
    /// adds up the ranks' losses and gradients, and refuses a model that never asks for the group.
    ///
    /// ```
    /// use zero_partition::{Config, DType, Error, Job, ParamSpec, Setup};
    ///
    /// let config = Config::default();
    /// let places = Job::new().threads(4, |comm| {
    ///     let params = vec![ParamSpec::new("weight", [8], DType::F32)];
    ///     let partition = Setup::new(&comm, &config).sequence_ranks(2).partition(params)?;
    ///     Ok::<_, Error>((partition.topology().data_rank(), partition.topology().sequence_rank()))
    /// })?;
    /// assert_eq!(places, [(0, 0), (0, 1), (1, 0), (1, 1)]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn sequence_ranks(mut self, ranks: usize) -> Self {
        self.sequence_ranks = ranks;
        self
    }

    /// How many ranks will see different data, on this many pipeline `stages`.
    ///
    /// # Errors
    /// If the stages and the sequence ranks do not divide the ranks.
    pub fn data_ranks(&self, stages: usize) -> Result<usize> {
        topology::data_ranks(self.comm.size(), stages, self.sequence_ranks)
    }

    /// The batch sizes on `data_ranks` ranks, which for a resumed run need not divide them.
    ///
    /// # Errors
    /// If the config's do not fit the ranks or the checkpoint.
    pub fn batch(&self, data_ranks: usize) -> Result<Batch> {
        let saved = self.checkpoint.and_then(|checkpoint| Some((checkpoint, checkpoint.global_batch()?)));
        let Some((checkpoint, saved)) = saved else { return Ok(self.config.batch(data_ranks)?) };
        let batch = match self.config.batch(data_ranks) {
            Err(ConfigError::Batch { global, micro, .. }) if global == saved => {
                self.config.keep_batch(saved, micro, data_ranks)?.batch(data_ranks)
            }
            batch => batch,
        }?;
        if batch.global() != saved {
            return Err(checkpoint.misfit(format!(
                "its global batch is {saved}, but this config makes it {}; set train_batch_size to {saved}",
                batch.global()
            )));
        }
        Ok(batch)
    }

    /// Whether it continues from a checkpoint.
    pub fn resumes(&self) -> bool {
        self.checkpoint.is_some()
    }

    /// The seed in force: a resumed run keeps its own.
    pub(crate) fn job_seed(&self) -> u64 {
        self.checkpoint.map_or(self.seed, Checkpoint::seed)
    }

    /// Collective: compares the ranks, and only then acts on what they were given by forming their groups.
    pub(crate) fn agree(
        &self,
        specs: &[ParamSpec],
        units: &[UnitSpec],
        placement: &Placement,
    ) -> Result<Topology> {
        let config =
            self.config.entries().into_iter().map(|(key, value)| (format!("config key `{key}`"), value));
        let params =
            specs.iter().enumerate().map(|(index, spec)| (format!("parameter {index}"), spec.describe()));
        let units =
            units.iter().enumerate().map(|(index, unit)| (format!("unit {index}"), format!("{unit:?}")));
        let choices = [
            ("the pipeline stages", format!("{placement:?}")),
            (
                "the optimizer's state",
                format!("{:?}", self.optimizer.as_ref().map(|optimizer| optimizer.state())),
            ),
            ("the optimizer groups", format!("{:?}", self.groups)),
            ("the reduction", format!("{:?}", self.reduction)),
            ("the ranks that shard a copy", format!("{:?}", self.shard_ranks)),
            ("the step to resume from", format!("{:?}", self.checkpoint.map(Checkpoint::step))),
            ("whether frozen weights have a named source", self.frozen_source.is_some().to_string()),
            ("the seed", self.seed.to_string()),
            ("recomputation", self.recompute.to_string()),
            ("whether kept inputs are offloaded", self.offload_inputs.to_string()),
            ("whether batches are uneven", self.uneven_batches.to_string()),
            ("the ranks that share a sequence", self.sequence_ranks.to_string()),
        ];
        let choices = choices.map(|(what, value)| (what.to_owned(), value));
        agree(self.comm, config.chain(params).chain(units).chain(choices).collect())?;
        if let Some(source) = self.source.filter(|_| self.comm.rank() == 0) {
            report_unused(source, specs);
        }
        Topology::new(self.comm, placement, self.sequence_ranks, self.shard_ranks, self.reduction)
    }
}
