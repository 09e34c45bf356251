//! One global batch, as passes that a schedule puts in order.

mod begin;
mod pass;

use std::collections::{HashMap, VecDeque};
use std::fmt;
use std::sync::atomic::AtomicBool;

pub use pass::{Direction, Mode, Pass};
use zero_device::{Buffer, DType};

use super::units::{Activations, Frame, Unreduced};
use super::{Engine, Loss, MicroBatch, Model, Shaped};
use crate::agreement::share;
use crate::error::{Error, Result};
use crate::partition::StepReport;
use crate::setup::Setup;

/// What a finished [`Run`] gives.
#[derive(Debug)]
#[non_exhaustive]
pub struct Outcome<T> {
    /// The global batch's loss, except in [`Mode::Predict`].
    pub loss: Loss,
    /// The step, in [`Mode::Train`].
    pub step: Option<StepReport>,
    /// The outputs of each of this rank's micro-batches, in [`Mode::Predict`] on the stage of the last chunk.
    pub outputs: Vec<Vec<T>>,
}

/// How an engine runs its passes, and what they keep between batches.
#[derive(Default)]
pub(super) struct Passes {
    pub offloads_inputs: bool,
    uneven_batches: bool,
    /// The sums of a batch that waits for its step, which tells by them whether an overflow began in the forward pass.
    pub sums: Vec<Buffer>,
    /// The number of batches begun after which the next is compared by content.
    next_comparison: u64,
    /// Whether a unit has asked for a group on this rank, and whether the ranks have seen that one of them did.
    pub group_asked: AtomicBool,
    group_checked: bool,
    warned_of_whole_passes: bool,
}

impl Passes {
    pub fn new(setup: &Setup<'_>) -> Self {
        Self {
            offloads_inputs: setup.offload_inputs,
            uneven_batches: setup.uneven_batches,
            ..Self::default()
        }
    }
}

/// A global batch in progress: [`plan`](Self::plan) the passes, [`advance`](Self::advance) through them, and
/// [`finish`](Self::finish). An error on the way ends the job, since peers would wait for this rank.
pub struct Run<'a, M: Model> {
    engine: &'a mut Engine<M>,
    mode: Mode,
    batches: &'a [MicroBatch<M::Tensor>],
    /// The cast inputs of each micro-batch, on the first stage.
    inputs: Vec<Vec<M::Tensor>>,
    /// The number of micro-batches of each rank of a stage.
    counts: Vec<usize>,
    weight: f64,
    passes: VecDeque<Pass>,
    activations: HashMap<(usize, usize), Activations<M>>,
    /// By chunk and micro-batch, for each planned `Weights` pass: what its backward pass has left, once that has run.
    unreduced: HashMap<(usize, usize), Option<Vec<Unreduced>>>,
    /// The last unit's sums, micro-batch after micro-batch. They stay on the device until the end.
    sums: Vec<Buffer>,
    outputs: Vec<Vec<M::Tensor>>,
}

/// Micro-batches' records of `width` values each, from ranks' lists into the order of the global batch.
fn in_global_order<T>(ranks: &[Vec<T>], width: usize) -> impl Iterator<Item = &[T]> {
    let longest = ranks.iter().map(Vec::len).max().unwrap_or(0);
    (0..longest)
        .step_by(width.max(1))
        .flat_map(move |at| ranks.iter().filter_map(move |rank| rank.get(at..at + width)))
}

impl<'a, M: Model> Run<'a, M> {
    fn new(
        engine: &'a mut Engine<M>,
        mode: Mode,
        batches: &'a [MicroBatch<M::Tensor>],
        inputs: Vec<Vec<M::Tensor>>,
        counts: Vec<usize>,
        weight: f64,
    ) -> Self {
        let (passes, activations, unreduced, sums, outputs) = Default::default();
        Self { engine, mode, batches, inputs, counts, weight, passes, activations, unreduced, sums, outputs }
    }

    /// The most micro-batches that any rank has. Every rank must run at least this many; beyond its own, a pass
    /// only joins the collectives.
    pub fn micro_batches(&self) -> usize {
        self.counts.iter().copied().max().unwrap_or(0)
    }

    /// Sets this stage's passes, from which gathers are prefetched. For the same bits on any layout, each chunk
    /// must take micro-batches in ascending order.
    pub fn plan(&mut self, passes: impl IntoIterator<Item = Pass>) {
        self.passes = passes.into_iter().collect();
        let Engine { placement, first_trainable, residency, .. } = &mut *self.engine;
        let passes = self.passes.iter().filter(|pass| pass.chunk < placement.chunks());
        residency.expect(passes.flat_map(|pass| pass.units(placement, *first_trainable)));
        for pass in self.passes.iter().filter(|pass| pass.direction == Direction::Weights) {
            self.unreduced.entry((pass.chunk, pass.micro)).or_default();
        }
        if !self.unreduced.is_empty()
            && !self.engine.splits_backward()
            && !std::mem::replace(&mut self.engine.passes.warned_of_whole_passes, true)
            && self.engine.partition.topology().world().rank() == 0
        {
            tracing::warn!(
                "the schedule cannot fill its idle time: backward passes are not split when units are recomputed \
                 or run in tiles, or by this adapter"
            );
        }
    }

    /// Runs the next pass on what the neighbouring chunk gave, and returns what to give the following one.
    /// Both are empty at the ends of the model. `None` is an absent gradient.
    ///
    /// # Errors
    /// If the model or a collective fails, or the plan is not one that this stage can run.
    pub fn advance(&mut self, received: Vec<Option<Shaped>>) -> Result<Vec<Option<Shaped>>> {
        let result = self.next_pass(received);
        self.engine.end_job_on_error(result)
    }

    fn next_pass(&mut self, received: Vec<Option<Shaped>>) -> Result<Vec<Option<Shaped>>> {
        let (placement, topology) = (&self.engine.placement, self.engine.partition.topology());
        let own = |pass: &Pass| {
            pass.chunk < placement.chunks() && placement.stage_of_chunk(pass.chunk) == topology.stage()
        };
        let pass = self
            .passes
            .pop_front()
            .filter(own)
            .ok_or(Error::Misuse("the plan has no next pass for this stage"))?;
        let received =
            received.into_iter().map(|tensor| tensor.map(|tensor| self.engine.import(tensor)).transpose());
        let received = received.collect::<Result<Vec<_>>>()?;
        let results = match pass.direction {
            Direction::Forward => self.forward(pass, received)?,
            Direction::Backward => self.backward(pass, received)?,
            Direction::Weights => self.weight_gradients(pass).map(|()| Vec::new())?,
        };
        let device = self.engine.partition.device();
        let export = |tensor: M::Tensor| {
            let exported = self.engine.export(&tensor)?;
            Ok(Shaped { buffer: device.upload(exported.buffer)?, ..exported })
        };
        results.into_iter().map(|tensor| tensor.map(export).transpose()).collect()
    }

    fn is_last(&self, pass: Pass) -> bool {
        pass.chunk + 1 == self.engine.placement.chunks()
    }

    fn forward(&mut self, pass: Pass, received: Vec<Option<M::Tensor>>) -> Result<Vec<Option<M::Tensor>>> {
        let (topology, training) = (self.engine.partition.topology(), self.mode.trains());
        let work = self.batches.get(pass.micro).map(|batch| {
            let index = pass.micro * topology.data_ranks() + topology.data_rank();
            let inputs = match pass.chunk {
                0 => std::mem::take(&mut self.inputs[pass.micro]),
                _ => received.into_iter().flatten().collect(),
            };
            (Frame::new(batch, index, training), inputs)
        });
        let idle = work.is_none();
        let backward_follows = self.passes.front() == Some(&Pass { direction: Direction::Backward, ..pass });
        let (outputs, activations) =
            self.engine.forward_units(self.engine.placement.units(pass.chunk), work, backward_follows)?;
        if training {
            self.activations.insert((pass.chunk, pass.micro), activations);
        }
        match self.mode {
            _ if !self.is_last(pass) => return Ok(outputs.into_iter().map(Some).collect()),
            _ if idle => {}
            Mode::Predict => self.outputs.push(outputs),
            Mode::Train | Mode::Backward | Mode::Evaluate => self.keep_sums(&outputs, pass.micro)?,
        }
        Ok(Vec::new())
    }

    fn keep_sums(&mut self, outputs: &[M::Tensor], earlier: usize) -> Result<()> {
        let unit = self.engine.model.units().last().map_or("", |unit| unit.name());
        let not_a_loss = |found: String| Error::NotALoss { unit: unit.to_owned(), found };
        if outputs.is_empty() {
            return Err(not_a_loss("nothing".into()));
        }
        if self.sums.len() != earlier * outputs.len() {
            return Err(not_a_loss("a number of sums that changes between micro-batches".into()));
        }
        for output in outputs {
            let Shaped { buffer, shape, .. } = self.engine.export(output)?;
            if buffer.dtype() != DType::F32 || buffer.len() != 1 {
                return Err(not_a_loss(format!("{} of shape {shape:?}", buffer.dtype())));
            }
            if self.sums.is_empty() {
                self.engine.loss_shape = shape;
            }
            self.sums.push(self.engine.partition.device().upload(buffer)?);
        }
        Ok(())
    }

    fn backward(
        &mut self,
        pass: Pass,
        mut gradients: Vec<Option<M::Tensor>>,
    ) -> Result<Vec<Option<M::Tensor>>> {
        let activations = self.activations.remove(&(pass.chunk, pass.micro));
        let activations = activations
            .ok_or(Error::Misuse("the plan has a backward pass with no forward pass in training"))?;
        if self.is_last(pass) && pass.micro < self.batches.len() {
            let seed = Buffer::from_vec(vec![(self.engine.partition.loss_scale() / self.weight) as f32]);
            gradients =
                vec![Some(self.engine.import(Shaped::new(seed, self.engine.loss_shape.clone(), false))?)];
        }
        // No stage waits for the first chunk, so a split with nothing in between would only hold gradients longer.
        let is_pointless =
            pass.chunk == 0 && self.passes.front() == Some(&Pass { direction: Direction::Weights, ..pass });
        let later = self.unreduced.get_mut(&(pass.chunk, pass.micro)).map(|later| later.insert(Vec::new()));
        let later = later.filter(|_| self.engine.splits_backward() && !is_pointless);
        let gradients = self.engine.backward_units(activations, gradients, later)?;
        Ok(if pass.chunk == 0 { Vec::new() } else { gradients })
    }

    fn weight_gradients(&mut self, pass: Pass) -> Result<()> {
        let units = self.unreduced.remove(&(pass.chunk, pass.micro)).flatten();
        let units = units.ok_or(Error::Misuse("the plan has weight gradients before their backward pass"))?;
        self.engine.weight_gradients(units)
    }

    /// Collective, once: refuses a model that has ignored its sequence group. Each rank has then returned the whole
    /// loss, which would count once for each.
    fn check_group(&mut self) -> Result<()> {
        let has_a_loss = self.mode != Mode::Predict && self.micro_batches() > 0;
        let Engine { partition, passes, .. } = &mut *self.engine;
        let (world, ranks) = (partition.topology().world(), partition.topology().sequence_ranks());
        if ranks > 1 && has_a_loss && !passes.group_checked {
            if !share(world, "check the use of the sequence group", &*passes.group_asked.get_mut())?
                .contains(&true)
            {
                return partition.end_job_on_error(Err(Error::Layout(format!(
                    "{ranks} ranks share each sample, but no unit asked for `Context::group(Axis::Sequence)` to take \
                     its part; use a model that does, or 1 sequence rank"
                ))));
            }
            passes.group_checked = true;
        }
        Ok(())
    }

    /// Collective: shares the loss with every rank and, in [`Mode::Train`], takes the step.
    ///
    /// # Errors
    /// As for [`Engine::step`], and if passes are left.
    pub fn finish(mut self) -> Result<Outcome<M::Tensor>> {
        if !(self.passes.is_empty() && self.activations.is_empty() && self.unreduced.is_empty()) {
            let left = Error::Misuse("a batch was finished with passes left to run");
            return self.engine.end_job_on_error(Err(left));
        }
        self.check_group()?;
        if self.mode == Mode::Backward {
            (self.engine.forwards, self.engine.backward_ran) = (self.micro_batches(), true);
        }
        let Self { engine, mode, counts, weight, sums, outputs, .. } = self;
        let first_of_last = engine.placement.stage_of_chunk(engine.placement.chunks() - 1) * counts.len();
        let views: Vec<_> = sums.iter().map(Buffer::view).collect();
        let (step, all) = match mode {
            Mode::Train => engine.step_sharing(&views, weight > 0.0).map(|(step, all)| (Some(step), all))?,
            Mode::Backward | Mode::Evaluate => {
                let mine = engine.partition.device().survey(&[], &views)?.scalars;
                let all = engine
                    .partition
                    .topology()
                    .world()
                    .exchange("share the loss", bytemuck::cast_slice(&mine))?;
                (None, all.iter().map(|bytes| bytemuck::pod_collect_to_vec(bytes)).collect())
            }
            Mode::Predict => (None, vec![Vec::new(); engine.partition.topology().world().size()]),
        };
        let last_stage = &all[first_of_last..][..counts.len()];
        let width =
            last_stage.iter().zip(&counts).filter_map(|(sums, &count)| sums.len().checked_div(count)).min();
        let mut loss = Loss { sums: vec![0.0; width.unwrap_or(0)], weight };
        for micro_batch in in_global_order(last_stage, loss.sums.len()) {
            loss.sums.iter_mut().zip(micro_batch).for_each(|(sum, &term)| *sum += f64::from(term));
        }
        if mode == Mode::Backward {
            engine.passes.sums = sums;
        }
        Ok(Outcome { loss, step, outputs })
    }
}

impl<M: Model> fmt::Debug for Run<'_, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Run({:?}, {} passes left)", self.mode, self.passes.len())
    }
}
