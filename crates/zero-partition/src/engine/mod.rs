//! Level 2: drives a model's units over a [`Partition`].

mod access;
mod batch;
mod building;
mod model;
mod residency;
mod resident;
mod run;
mod snapshot;
pub mod stage;
mod trainer;
mod units;

use std::fmt;
use std::sync::Arc;

pub use batch::{Loss, MicroBatch};
pub use model::{Context, Deferred, GradSink, Model, Shaped};
use residency::Residency;
pub use resident::Resident;
pub use run::{Direction, Mode, Outcome, Pass, Run};
pub(crate) use snapshot::Snapshot;
pub use trainer::Trainer;
use units::{Activations, Frame};
use zero_device::{DType, View};

use crate::config::Batch;
use crate::error::{Error, Result};
use crate::param::{ParamId, ParamSpec};
use crate::partition::{Gathered, Partition, StepReport};
use crate::topology::Placement;

/// Trains a [`Model`] whose parameters are sharded over the ranks. [`Setup::engine`](crate::Setup::engine) builds one.
///
/// Every method that takes `&mut self` is collective. If the model or a collective fails in the middle of a
/// batch, the job is ended on all ranks.
///
/// ```
/// use zero_partition::{Comm, Config, MicroBatch, Model, Result, Setup};
///
/// fn train<M: Model>(comm: &Comm, config: &Config, model: M, load: impl Fn(usize) -> MicroBatch<M::Tensor>) -> Result<()> {
///     let mut engine = Setup::new(comm, config).engine(model)?;
///     let (topology, count) = (engine.partition().topology().clone(), engine.batch().micro_batches());
///     for step in 0..100 {
///         let mine = (topology.data_rank()..count).step_by(topology.data_ranks());
///         let batches: Vec<_> = mine.map(|index| load(step * count + index)).collect();
///         let (loss, report) = engine.train_batch(&batches)?;
///         println!("step {}: loss {:.4}", report.step(), loss.mean());
///     }
///     Ok(())
/// }
/// ```
pub struct Engine<M: Model> {
    model: M,
    partition: Partition,
    residency: Residency,
    placement: Placement,
    passes: run::Passes,
    batch: Batch,
    half: Option<DType>,
    recompute: bool,
    /// The first unit with a trainable parameter, or the number of units.
    first_trainable: usize,
    replay_checked: Vec<bool>,
    /// Whether a step has shown that gradients reach every parameter.
    gradients_checked: bool,
    /// The shape, all ones, in which the model returns its loss.
    loss_shape: Vec<usize>,
    /// Calls of `forward` since the last step.
    forwards: usize,
    /// Whether `backward` has added gradients since the last step.
    backward_ran: bool,
    /// Global batches begun so far.
    batches: u64,
    /// Shared with its handles, so that another engine's is recognised.
    identity: Arc<()>,
}

/// What [`Engine::forward`] leaves for [`Engine::backward`]. Dropping it frees the tapes.
///
/// One forward pass has one backward pass:
///
/// ```compile_fail,E0382
/// # use zero_partition::{Engine, Handle, Model, Result};
/// # fn twice<M: Model>(engine: &mut Engine<M>, handle: Handle<M>) -> Result<()> {
/// engine.backward(handle, Vec::new())?;
/// engine.backward(handle, Vec::new())
/// # }
/// ```
#[must_use = "pass it to `backward`"]
pub struct Handle<M: Model> {
    activations: Activations<M>,
    engine: Arc<()>,
    version: (u64, u64),
}

impl<M: Model> Engine<M> {
    /// The model. Its parameters are sure to be installed only while their units run.
    pub fn model(&self) -> &M {
        &self.model
    }

    /// The shards, to inspect, read or save.
    pub fn partition(&self) -> &Partition {
        &self.partition
    }

    /// The config's batch sizes on these ranks.
    pub fn batch(&self) -> &Batch {
        &self.batch
    }

    /// One optimizer step on this rank's micro-batches of a global batch.
    ///
    /// The gradient is that of the summed loss over the summed weight, of all ranks. A rank that is short of data
    /// passes fewer micro-batches than the config's accumulation, or none.
    ///
    /// # Errors
    /// If a micro-batch is unusable, the model or a collective fails, and as for [`step`](Self::step).
    pub fn train_batch(&mut self, batches: &[MicroBatch<M::Tensor>]) -> Result<(Loss, StepReport)> {
        let outcome = self.run_whole(Mode::Train, batches)?;
        Ok((outcome.loss, outcome.step.expect("training takes a step")))
    }

    /// The loss of any number of micro-batches from each rank, without dropout and without a step.
    ///
    /// # Errors
    /// If a micro-batch is unusable, or the model or a collective fails.
    pub fn eval_batch(&mut self, batches: &[MicroBatch<M::Tensor>]) -> Result<Loss> {
        Ok(self.run_whole(Mode::Evaluate, batches)?.loss)
    }

    /// The last unit's outputs for each of this rank's micro-batches, without dropout and without tapes.
    ///
    /// # Errors
    /// As for [`eval_batch`](Self::eval_batch).
    pub fn predict_batch(&mut self, batches: &[MicroBatch<M::Tensor>]) -> Result<Vec<Vec<M::Tensor>>> {
        Ok(self.run_whole(Mode::Predict, batches)?.outputs)
    }

    /// The schedule of one stage: each micro-batch forward, then backward.
    fn run_whole(&mut self, mode: Mode, batches: &[MicroBatch<M::Tensor>]) -> Result<Outcome<M::Tensor>> {
        self.whole_model()?;
        let mut run = self.begin(mode, batches)?;
        let directions = &[Direction::Forward, Direction::Backward][..if mode.trains() { 2 } else { 1 }];
        let micro_batches = run.micro_batches();
        run.plan(
            (0..micro_batches).flat_map(|micro| {
                directions.iter().map(move |&direction| Pass { direction, chunk: 0, micro })
            }),
        );
        for _ in 0..micro_batches * directions.len() {
            run.advance(Vec::new())?;
        }
        run.finish()
    }

    fn whole_model(&self) -> Result<std::ops::Range<usize>> {
        match self.placement.chunks() {
            1 => Ok(self.placement.units(0)),
            _ => {
                Err(Error::Misuse("this engine is one stage of a pipeline; run batches through the pipeline"))
            }
        }
    }

    /// A training pass to the last unit's outputs, for a loss that is computed outside the model. Several
    /// handles may be live at once. The micro-batch's weight is not used.
    ///
    /// # Errors
    /// If an input is unusable, or the model or a collective fails.
    pub fn forward(&mut self, batch: &MicroBatch<M::Tensor>) -> Result<(Vec<M::Tensor>, Handle<M>)> {
        self.follow_changes()?;
        let (units, topology) = (self.whole_model()?, self.partition.topology());
        let index = self.forwards * topology.data_ranks() + topology.data_rank();
        let frame = Frame::new(batch, index, true);
        let inputs = batch.admit(&self.model, self.partition.device(), self.half);
        let inputs = inputs
            .map_err(|cause| Error::Batch { rank: topology.world().rank(), problem: format!("{cause:#}") });
        self.forwards += 1;
        self.residency.expect(units.clone().chain(self.differentiated(units.clone()).rev()));
        let result = inputs.and_then(|inputs| self.forward_units(units, Some((frame, inputs)), false));
        let (outputs, activations) = self.end_job_on_error(result)?;
        Ok((
            outputs,
            Handle { activations, engine: self.identity.clone(), version: self.partition.version() },
        ))
    }

    /// Adds the parameters' gradients of one [`forward`](Self::forward), given those of its outputs.
    ///
    /// Nothing is averaged: scale the loss by [`Partition::loss_scale`] over the weight of the global batch.
    ///
    /// # Errors
    /// If the handle is another engine's, the weights were stepped or edited since the forward pass, or the model or
    /// a collective fails.
    pub fn backward(&mut self, handle: Handle<M>, gradients: Vec<Option<M::Tensor>>) -> Result<()> {
        if !Arc::ptr_eq(&handle.engine, &self.identity) {
            return Err(Error::Misuse("this handle is another engine's; give it to the one that made it"));
        }
        if handle.version != self.partition.version() {
            return Err(Error::Misuse(
                "the weights have changed since this forward pass; call `backward` before a step or an edit",
            ));
        }
        self.backward_ran = true;
        self.residency.expect(handle.activations.units.clone().rev());
        let result = self.backward_units(handle.activations, gradients, None);
        self.end_job_on_error(result).map(drop)
    }

    /// Updates the weights by the gradients of the [`backward`](Self::backward) calls since the last step, or of
    /// [`Trainer::backward_batch`].
    ///
    /// # Errors
    /// If a trainable parameter that is not optional got no gradient in the first step, and as for
    /// [`Partition::step`].
    pub fn step(&mut self) -> Result<StepReport> {
        let sums = std::mem::take(&mut self.passes.sums);
        let sums: Vec<_> = sums.iter().map(zero_device::Buffer::view).collect();
        Ok(self.step_sharing(&sums, self.forwards > 0)?.0)
    }

    fn step_sharing(&mut self, scalars: &[View<'_>], computed: bool) -> Result<(StepReport, Vec<Vec<f32>>)> {
        self.share_statistics()?;
        let Self { residency, partition, model, .. } = self;
        (self.forwards, self.backward_ran) = (0, false);
        residency.forget(|id| partition.is_trainable(id), partition, model)?;
        let shared = partition.step_sharing(scalars, computed && !self.gradients_checked);
        // A refused step keeps its gradients, which the next batch must not add to.
        let shared = shared.inspect_err(|_| self.backward_ran = partition.awaits_step())?;
        self.gradients_checked |= computed;
        residency.restore_persistent(partition, model)?;
        Ok(shared)
    }

    /// Moves the model's statistics into their shards, and evicts them.
    fn share_statistics(&mut self) -> Result<()> {
        let Self { residency, partition, model, .. } = self;
        if !partition.params().iter().any(ParamSpec::is_statistic) {
            return Ok(());
        }
        let mut share = || {
            // An edit may have evicted one.
            residency.restore_persistent(partition, model)?;
            let mine = Snapshot::take(model, partition.statistics_of(partition.topology().world().rank()))?;
            let mine = mine.into_values().map(|values| partition.device().download(values));
            let mine = mine.collect::<Result<Vec<_>, _>>()?;
            residency.forget(|id| partition.params()[id.0].is_statistic(), partition, model)?;
            partition.share_statistics(&mine)
        };
        let shared = share();
        self.end_job_on_error(shared)
    }

    /// Gathers parameters to read or edit. The model sees the edits from its next pass on.
    ///
    /// # Errors
    /// As for [`Partition::gathered`]. In a pipeline, a running statistic is refused between a batch and its step.
    pub fn gathered(&mut self, ids: &[ParamId]) -> Result<Gathered<'_>> {
        let is_statistic =
            |id: &ParamId| self.partition.params().get(id.0).is_some_and(ParamSpec::is_statistic);
        if self.forwards > 0 && ids.iter().any(is_statistic) {
            if self.partition.topology().stages() > 1 {
                return Err(Error::Misuse(
                    "a pipeline's running statistics are shared at the step; gather them after `step`",
                ));
            }
            self.share_statistics()?;
        }
        self.residency.forget(|id| ids.contains(&id), &self.partition, &mut self.model)?;
        self.partition.gathered(ids)
    }

    fn export(&self, tensor: &M::Tensor) -> Result<Shaped> {
        self.model.export(tensor).map_err(Error::callback(|| "exporting a tensor".into()))
    }

    fn import(&self, tensor: Shaped) -> Result<M::Tensor> {
        self.model.import(tensor).map_err(Error::callback(|| "importing a tensor".into()))
    }

    fn end_job_on_error<T>(&self, result: Result<T>) -> Result<T> {
        self.partition.end_job_on_error(result)
    }
}

impl<M: Model> fmt::Debug for Handle<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Handle(units {:?})", self.activations.units)
    }
}

impl<M: Model> fmt::Debug for Engine<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Engine({} units, {:?})", self.model.units().len(), self.partition)
    }
}
