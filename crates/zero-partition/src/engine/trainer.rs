//! What a training loop needs, whether or not the model is cut into stages.

use super::{Engine, Loss, MicroBatch, Mode, Model, Outcome};
use crate::error::Result;
use crate::partition::{Partition, StepReport};

type Tensor<T> = <<T as Trainer>::Model as Model>::Tensor;

/// An [`Engine`] or a `zero_pipe::Pipeline`, so that a loop is written once.
///
/// Every method that runs a batch or steps is collective over all ranks. Ranks with the same
/// [`data_rank`](crate::Topology::data_rank) pass the same micro-batches.
///
/// ```
/// use zero_partition::{MicroBatch, Model, Result, Trainer};
///
/// fn train<M: Model>(trainer: &mut impl Trainer<Model = M>, load: impl Fn(usize) -> MicroBatch<M::Tensor>) -> Result<()> {
///     let (topology, count) = (trainer.partition().topology().clone(), trainer.engine().batch().micro_batches());
///     for step in 0..100 {
///         let mine = (topology.data_rank()..count).step_by(topology.data_ranks());
///         let batches: Vec<_> = mine.map(|index| load(step * count + index)).collect();
///         let loss = trainer.backward_batch(&batches)?;
///         // Here the gradients can be read or changed, through `trainer.engine_mut().with_partition(..)`.
///         let report = trainer.step()?;
///         println!("step {}: loss {:.4}", report.step(), loss.mean());
///     }
///     Ok(())
/// }
/// ```
pub trait Trainer {
    /// The adapter.
    type Model: Model;

    /// This rank's engine, which in a pipeline holds one stage.
    fn engine(&self) -> &Engine<Self::Model>;

    /// The engine, for all that happens between batches: [gradients, rates, weights and
    /// state](Engine::with_partition). That of a stage refuses to run a batch itself.
    fn engine_mut(&mut self) -> &mut Engine<Self::Model>;

    /// Runs all passes of a global batch. It is what a [new executor](crate::stage) supplies, and a loop calls the
    /// methods below.
    ///
    /// # Errors
    /// If a micro-batch is unusable, the model or a collective fails, and in [`Mode::Train`] as for a step.
    fn run_batch(
        &mut self,
        mode: Mode,
        batches: &[MicroBatch<Tensor<Self>>],
    ) -> Result<Outcome<Tensor<Self>>>;

    /// The shards and this rank's place. Reading and saving through it cover all stages.
    fn partition(&self) -> &Partition {
        self.engine().partition()
    }

    /// One optimizer step on this rank's micro-batches of a global batch.
    ///
    /// # Errors
    /// As for [`Engine::train_batch`].
    fn train_batch(&mut self, batches: &[MicroBatch<Tensor<Self>>]) -> Result<(Loss, StepReport)> {
        let outcome = self.run_batch(Mode::Train, batches)?;
        Ok((outcome.loss, outcome.step.expect("training takes a step")))
    }

    /// The passes of [`train_batch`](Self::train_batch), without the step. Followed by [`step`](Self::step), it
    /// gives the same bits.
    ///
    /// # Errors
    /// If the last batch's gradients still wait for their step, and as for [`eval_batch`](Self::eval_batch).
    fn backward_batch(&mut self, batches: &[MicroBatch<Tensor<Self>>]) -> Result<Loss> {
        Ok(self.run_batch(Mode::Backward, batches)?.loss)
    }

    /// Updates the weights by the gradients of [`backward_batch`](Self::backward_batch).
    ///
    /// # Errors
    /// As for [`Engine::step`].
    fn step(&mut self) -> Result<StepReport> {
        self.engine_mut().step()
    }

    /// The loss of any number of micro-batches from each rank, without dropout and without a step.
    ///
    /// # Errors
    /// As for [`Engine::eval_batch`].
    fn eval_batch(&mut self, batches: &[MicroBatch<Tensor<Self>>]) -> Result<Loss> {
        Ok(self.run_batch(Mode::Evaluate, batches)?.loss)
    }

    /// The last unit's outputs for each micro-batch on the stage that has that unit, and nothing on the others.
    ///
    /// # Errors
    /// As for [`Engine::predict_batch`].
    fn predict_batch(&mut self, batches: &[MicroBatch<Tensor<Self>>]) -> Result<Vec<Vec<Tensor<Self>>>> {
        Ok(self.run_batch(Mode::Predict, batches)?.outputs)
    }
}

impl<M: Model> Trainer for Engine<M> {
    type Model = M;

    fn engine(&self) -> &Self {
        self
    }

    fn engine_mut(&mut self) -> &mut Self {
        self
    }

    fn run_batch(&mut self, mode: Mode, batches: &[MicroBatch<M::Tensor>]) -> Result<Outcome<M::Tensor>> {
        self.run_whole(mode, batches)
    }
}
