//! Lending an engine's partition to the caller, and following what was changed in it.

use super::{Engine, Model};
use crate::error::{Error, Result};
use crate::partition::Partition;

impl<M: Model> Engine<M> {
    /// Lends the partition, to change gradients, rates, weights or state, or to freeze parameters. Reading needs only
    /// [`partition`](Self::partition).
    ///
    /// The model's copies of the weights that `change` writes are dropped, so its next pass sees the new ones. It is
    /// collective if `change` is, and works on a pipeline's stage too.
    ///
    /// ```
    /// use zero_partition::{MicroBatch, Model, Result, StepReport, Trainer};
    ///
    /// /// Clips to a norm of 1, and skips a batch whose norm is above 100.
    /// fn step<M: Model>(trainer: &mut impl Trainer<Model = M>, batches: &[MicroBatch<M::Tensor>]) -> Result<StepReport> {
    ///     trainer.backward_batch(batches)?;
    ///     let norm = trainer.partition().gradient_norms()?.into_iter().fold(0.0, f64::hypot);
    ///     trainer.engine_mut().with_partition(|partition| match norm {
    ///         ..=100.0 => partition.scale_gradients(|_| 1.0 / norm.max(1.0)),
    ///         _ => partition.discard_gradients(),
    ///     })?;
    ///     trainer.step()
    /// }
    /// ```
    ///
    /// # Errors
    /// The one that `change` returns. If the model cannot follow a change, the job is ended.
    pub fn with_partition<T>(&mut self, change: impl FnOnce(&mut Partition) -> Result<T>) -> Result<T> {
        self.finish_gathers()?;
        let result = change(&mut self.partition);
        let followed = self.follow_changes();
        result.and_then(|value| followed.map(|()| value))
    }

    /// No shard can be written while a gather of it is in flight.
    fn finish_gathers(&mut self) -> Result<()> {
        let finished = self.residency.forget(|_| false, &self.partition, &mut self.model);
        self.end_job_on_error(finished)
    }

    /// Collective over all stages: brings them and the model up to date, before a batch. One that `trains` starts a
    /// step's gradients.
    pub(super) fn catch_up(&mut self, trains: bool) -> Result<()> {
        if self.partition.topology().stages() > 1 {
            self.finish_gathers()?;
            self.partition.share_tied_edits()?;
        }
        self.follow_changes()?;
        if trains { self.partition.open_gradients() } else { Ok(()) }
    }

    /// Evicts the parameters that have changed, and tells the model which of them train.
    pub(super) fn follow_changes(&mut self) -> Result<()> {
        let changes = self.partition.take_changes();
        if changes.discarded {
            (self.forwards, self.backward_ran) = (0, false);
        }
        self.gradients_checked &= !changes.unfroze;
        if changes.params.is_empty() {
            return Ok(());
        }
        let Self { residency, partition, model, .. } = self;
        let followed = residency.forget(|id| changes.params.contains(&id), partition, model).and_then(|()| {
            changes.params.iter().try_for_each(|&id| {
                let (trainable, name) = (partition.is_trainable(id), partition.params()[id.0].name());
                if model.params()[id.0].is_trainable() == trainable {
                    return Ok(());
                }
                let verb = if trainable { "unfreezing" } else { "freezing" };
                model.set_trainable(id, trainable).map_err(Error::callback(|| format!("{verb} `{name}`")))
            })
        });
        self.first_trainable = crate::layout::first_trainable(model.units(), |id| partition.is_trainable(id));
        self.end_job_on_error(followed)
    }
}
