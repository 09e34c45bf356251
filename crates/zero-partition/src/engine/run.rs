//! One global batch, as passes that a schedule puts in order.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use zero_device::{Buffer, DType};

use super::units::{Frame, Trail};
use super::{Engine, Loss, MicroBatch, Model, Shaped};
use crate::agreement::share;
use crate::error::{Error, Result};
use crate::partition::StepReport;
use crate::setup::Setup;

/// What a batch is run for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Mode {
    /// The loss, its gradients and a step.
    Train,
    /// The loss alone.
    Evaluate,
    /// The last unit's outputs, whatever they are.
    Predict,
}

/// Which way a pass goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Direction {
    /// From inputs to outputs.
    Forward,
    /// From the outputs' gradients to the inputs'.
    Backward,
}

/// One micro-batch through one chunk of units.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Pass {
    /// Forward or backward.
    pub direction: Direction,
    /// The chunk, as the placement numbers them.
    pub chunk: usize,
    /// The micro-batch, among this rank's.
    pub micro: usize,
}

/// What a finished [`Run`] gives.
#[derive(Debug)]
#[non_exhaustive]
pub struct Outcome<T> {
    /// The global batch's loss, except in [`Mode::Predict`].
    pub loss: Loss,
    /// The step, in [`Mode::Train`].
    pub step: Option<StepReport>,
    /// The outputs of each of this rank's micro-batches, on the last stage in [`Mode::Predict`].
    pub outputs: Vec<Vec<T>>,
}

/// What an engine's passes keep between batches.
pub(super) struct Passes {}

impl Passes {
    pub fn new(_: &Setup<'_>) -> Self {
        Self {}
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
    /// The number of micro-batches of each data rank.
    counts: Vec<usize>,
    weight: f64,
    passes: VecDeque<Pass>,
    trails: HashMap<(usize, usize), Trail<M>>,
    /// The last unit's sums, micro-batch after micro-batch. They stay on the device until the end.
    sums: Vec<Buffer>,
    outputs: Vec<Vec<M::Tensor>>,
}

impl<M: Model> Engine<M> {
    /// Collective: starts a global batch for a pipeline's executor. Plain training has
    /// [`train_batch`](Self::train_batch) instead.
    ///
    /// # Errors
    /// On every rank, if any rank's micro-batches are unusable. The engine can go on with another batch.
    #[doc(hidden)]
    pub fn begin<'a>(&'a mut self, mode: Mode, batches: &'a [MicroBatch<M::Tensor>]) -> Result<Run<'a, M>> {
        let live_handles = self.forwards > 0 && Arc::strong_count(&self.identity) > 1;
        if mode == Mode::Train && (self.backward_ran || live_handles) {
            return Err(Error::Misuse("`train_batch` cannot follow `forward`; call `step` first"));
        }
        let inputs = self.admit(mode, batches).map_err(|problem| format!("{problem:#}"));
        let weights = inputs
            .as_ref()
            .map(|_| batches.iter().map(|batch| batch.weight).collect())
            .map_err(String::clone);
        let topology = self.partition.topology();
        let all = share::<Result<Vec<f64>, String>>(
            topology.world(),
            format!("begin a batch: {mode:?}"),
            &weights,
        )?;
        let all = all
            .into_iter()
            .enumerate()
            .map(|(rank, weights)| weights.map_err(|problem| Error::Batch { rank, problem }));
        let all = all.collect::<Result<Vec<_>>>()?;

        let data_ranks = topology.data_ranks();
        if let Some(rank) = (data_ranks..all.len()).find(|rank| all[*rank] != all[rank % data_ranks]) {
            let problem = format!(
                "it differs from rank {}'s; give all stages of a pipeline the same",
                rank % data_ranks
            );
            return Err(Error::Batch { rank, problem });
        }
        let given: usize = all[..data_ranks].iter().map(Vec::len).sum();
        let most = self.batch.micro_batches();
        if mode == Mode::Train && given > most {
            let problem = format!(
                "the ranks have {given} micro-batches in all, but the global batch has {most}; \
                 deal micro-batch i to data rank i % {data_ranks}, and leave the other ranks idle"
            );
            return Err(Error::Batch { rank: most % data_ranks, problem });
        }
        self.batches += 1;
        // A loop that deals wrongly does so from the start, so ever fewer batches pay for the look.
        if topology.stages() > 1 && self.batches.is_power_of_two() {
            self.compare_labels(batches)?;
        }
        let weight: f64 = in_global_order(&all[..data_ranks], 1).flatten().sum();
        // A batch with no labels has no gradient, and must not decay the weights either.
        let empty = mode == Mode::Train && weight == 0.0;
        Ok(Run {
            counts: all[..data_ranks].iter().map(|weights| if empty { 0 } else { weights.len() }).collect(),
            engine: self,
            mode,
            batches: if empty { &[] } else { batches },
            inputs: inputs.unwrap_or_default(),
            weight,
            passes: VecDeque::new(),
            trails: HashMap::new(),
            sums: Vec::new(),
            outputs: Vec::new(),
        })
    }

    /// Collective: checks that the stages of each pipeline have the same labels, where they have any. The first pairs
    /// its inputs with the last one's.
    fn compare_labels(&self, batches: &[MicroBatch<M::Tensor>]) -> Result<()> {
        let labels: Vec<_> = batches.iter().flat_map(|batch| batch.labels.clone()).collect();
        // Side data need not be of a kind that the adapter can export.
        let mine = self.hash(&labels).ok().map(|hash| (labels.len(), hash));
        let topology = self.partition.topology();
        let all = share(topology.world(), "compare the stages' labels", &mine)?;
        let first = |rank: usize| rank % topology.data_ranks();
        let differs = |rank: &usize| {
            all[*rank].zip(all[first(*rank)]).is_some_and(|(own, first)| own.0 == first.0 && own.1 != first.1)
        };
        (0..all.len()).find(differs).map_or(Ok(()), |rank| {
            let problem = format!(
                "its labels differ from rank {}'s, which feeds its pipeline; choose micro-batches by \
                 `Topology::data_rank` and `data_ranks`, not by the job's rank and size",
                first(rank)
            );
            Err(Error::Batch { rank, problem })
        })
    }

    fn admit(&self, mode: Mode, batches: &[MicroBatch<M::Tensor>]) -> anyhow::Result<Vec<Vec<M::Tensor>>> {
        let (given, most) = (batches.len(), self.batch.accumulation());
        anyhow::ensure!(
            mode != Mode::Train || given <= most,
            "it has {given} micro-batches, but gradient_accumulation_steps is {most}; pass at most that many"
        );
        if let Some(batch) = batches.iter().find(|batch| !(batch.weight.is_finite() && batch.weight >= 0.0)) {
            anyhow::bail!(
                "a micro-batch has weight {}; give its number of labelled tokens or rows",
                batch.weight
            );
        }
        let entering = batches.iter().filter(|_| self.partition.topology().stage() == 0);
        entering.map(|batch| batch.admit(&self.model, self.partition.device(), self.half)).collect()
    }
}

/// Micro-batches' records of `width` values each, from ranks' lists into the order of the global batch.
fn in_global_order<T>(ranks: &[Vec<T>], width: usize) -> impl Iterator<Item = &[T]> {
    let longest = ranks.iter().map(Vec::len).max().unwrap_or(0);
    (0..longest)
        .step_by(width.max(1))
        .flat_map(move |at| ranks.iter().filter_map(move |rank| rank.get(at..at + width)))
}

impl<M: Model> Run<'_, M> {
    /// The most micro-batches that any rank has. Every rank must run at least this many; beyond its own, a pass
    /// only joins the collectives.
    pub fn micro_batches(&self) -> usize {
        self.counts.iter().copied().max().unwrap_or(0)
    }

    /// Sets this stage's passes, from which gathers are prefetched. For the same bits on any layout, each chunk
    /// must take micro-batches in ascending order.
    pub fn plan(&mut self, passes: impl IntoIterator<Item = Pass>) {
        self.passes = passes.into_iter().collect();
        let mut itinerary = Vec::new();
        for pass in self.passes.iter().filter(|pass| pass.chunk < self.engine.placement.chunks()) {
            let units = self.engine.placement.units(pass.chunk);
            match pass.direction {
                Direction::Forward => itinerary.extend(units),
                Direction::Backward => itinerary.extend(self.engine.differentiated(units).rev()),
            }
        }
        self.engine.residency.expect(itinerary);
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
            pass.chunk < placement.chunks() && pass.chunk % placement.stages() == topology.stage()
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
        let (topology, training) = (self.engine.partition.topology(), self.mode == Mode::Train);
        let work = self.batches.get(pass.micro).map(|batch| {
            let index = pass.micro * topology.data_ranks() + topology.data_rank();
            let inputs = match pass.chunk {
                0 => std::mem::take(&mut self.inputs[pass.micro]),
                _ => received.into_iter().flatten().collect(),
            };
            (Frame { labels: batch.labels.clone(), index, training }, inputs)
        });
        let dry = work.is_none();
        let turns = self.passes.front() == Some(&Pass { direction: Direction::Backward, ..pass });
        let (outputs, trail) =
            self.engine.forward_units(self.engine.placement.units(pass.chunk), work, turns)?;
        if training {
            self.trails.insert((pass.chunk, pass.micro), trail);
        }
        match self.mode {
            _ if !self.is_last(pass) => return Ok(outputs.into_iter().map(Some).collect()),
            _ if dry => {}
            Mode::Predict => self.outputs.push(outputs),
            Mode::Train | Mode::Evaluate => self.keep_sums(&outputs, pass.micro)?,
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
        let trail = self.trails.remove(&(pass.chunk, pass.micro));
        let trail =
            trail.ok_or(Error::Misuse("the plan has a backward pass with no forward pass in training"))?;
        if self.is_last(pass) && pass.micro < self.batches.len() {
            let seed = Buffer::from_vec(vec![(self.engine.partition.loss_scale() / self.weight) as f32]);
            gradients =
                vec![Some(self.engine.import(Shaped::new(seed, self.engine.loss_shape.clone(), false))?)];
        }
        let gradients = self.engine.backward_units(trail, gradients)?;
        Ok(if pass.chunk == 0 { Vec::new() } else { gradients })
    }

    /// Collective: shares the loss with every rank and, in training, takes the step.
    ///
    /// # Errors
    /// As for [`Engine::step`], and if passes are left.
    pub fn finish(self) -> Result<Outcome<M::Tensor>> {
        let Self { engine, mode, counts, weight, sums, outputs, .. } = self;
        if !self.passes.is_empty() || !self.trails.is_empty() {
            return engine
                .end_job_on_error(Err(Error::Misuse("a batch was finished with passes left to run")));
        }
        let views: Vec<_> = sums.iter().map(Buffer::view).collect();
        let (step, all) = match mode {
            Mode::Train => engine.step_sharing(&views, weight > 0.0).map(|(step, all)| (Some(step), all))?,
            Mode::Evaluate => {
                let mine = engine.partition.device().survey(&[], &views)?.scalars;
                let all = engine
                    .partition
                    .topology()
                    .world()
                    .exchange("share the loss", bytemuck::cast_slice(&mine))?;
                (None, all.iter().map(|bytes| bytemuck::pod_collect_to_vec(bytes)).collect())
            }
            Mode::Predict => (None, vec![Vec::new(); counts.len()]),
        };
        let last_stage = &all[all.len() - counts.len()..];
        let width =
            last_stage.iter().zip(&counts).filter_map(|(sums, &count)| sums.len().checked_div(count)).min();
        let mut loss = Loss { sums: vec![0.0; width.unwrap_or(0)], weight };
        for micro_batch in in_global_order(last_stage, loss.sums.len()) {
            loss.sums.iter_mut().zip(micro_batch).for_each(|(sum, &term)| *sum += f64::from(term));
        }
        Ok(Outcome { loss, step, outputs })
    }
}
