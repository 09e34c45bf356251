//! Forward and backward through a range of units, with their gathers, reductions and recomputation.

use std::ops::Range;

use tracing::debug_span;
use xxhash_rust::xxh3::{Xxh3Default, xxh3_64};

use super::batch::SideData;
use super::model::Groups;
use super::{Context, Deferred, Engine, GradSink, MicroBatch, Model, Shaped, Snapshot};
use crate::error::{Error, Result};

/// What all units of one micro-batch share.
pub(super) struct Frame<M: Model> {
    side: SideData<M::Tensor>,
    /// The micro-batch's place in the global batch.
    index: usize,
    training: bool,
    /// Whether no other rank runs these units with this one.
    alone: bool,
}

impl<M: Model> Frame<M> {
    pub fn new(batch: &MicroBatch<M::Tensor>, index: usize, training: bool) -> Self {
        Self { side: batch.side.clone(), index, training, alone: false }
    }
}

/// What flows between units.
type Values<M> = Vec<<M as Model>::Tensor>;

/// What a unit's forward pass leaves for its backward pass.
enum Kept<M: Model> {
    Tape(Option<M::Tape>),
    /// To recompute from, with the hash of the outputs if the replay is to be checked.
    Inputs(Stored<M>, Snapshot, Option<u64>),
}

/// Where a unit's inputs wait for its replay.
enum Stored<M: Model> {
    InPlace(Values<M>),
    OnHost(Vec<Shaped>),
}

/// A unit whose backward pass has given its inputs' gradients, and whose parameters' are yet to be reduced.
pub(super) struct Unreduced {
    unit: usize,
    sink: GradSink,
    /// With the micro-batch's place in the global batch.
    deferred: Option<(Deferred, usize)>,
}

/// A forward pass through some units, awaiting its backward pass.
pub(super) struct Activations<M: Model> {
    /// The units that a backward pass visits.
    pub units: Range<usize>,
    /// `None` on a rank that is idle, which only joins the collectives.
    work: Option<(Frame<M>, Vec<Kept<M>>)>,
}

/// Before the first trainable unit, nothing needs a gradient.
pub(super) fn differentiated(units: Range<usize>, first_trainable: usize) -> Range<usize> {
    units.start.max(first_trainable).min(units.end)..units.end
}

impl<M: Model> Engine<M> {
    /// Those of `units` that a backward pass visits.
    pub(super) fn differentiated(&self, units: Range<usize>) -> Range<usize> {
        differentiated(units, self.first_trainable)
    }

    fn recomputes(&self) -> bool {
        self.recompute || self.passes.offloads_inputs
    }

    /// Deferred work keeps the activations of all a chunk's units, which is what recomputation is there to avoid.
    pub(super) fn splits_backward(&self) -> bool {
        self.model.splits_backward() && !self.recomputes()
    }

    /// The last unit's outputs, with no collective. All parameters must be installed.
    pub(super) fn infer(&mut self, batch: &MicroBatch<M::Tensor>) -> Result<Values<M>> {
        let rank = self.partition.topology().world().rank();
        let inputs = batch.admit(&self.model, self.partition.device(), self.half);
        let inputs = inputs.map_err(|cause| Error::Batch { rank, problem: format!("{cause:#}") })?;
        let frame = Frame { alone: true, ..Frame::new(batch, 0, false) };
        (0..self.model.units().len())
            .try_fold(inputs, |values, unit| Ok(self.run_unit(unit, &values, &frame, false, false)?.0))
    }

    /// With `backward_follows`, the caller promises that the backward pass of these units comes next.
    pub(super) fn forward_units(
        &mut self,
        units: Range<usize>,
        mut work: Option<(Frame<M>, Values<M>)>,
        backward_follows: bool,
    ) -> Result<(Values<M>, Activations<M>)> {
        let differentiated = self.differentiated(units.clone());
        let mut kept = Vec::new();
        for unit in units.clone() {
            self.residency.enter(unit, &self.partition, &mut self.model)?;
            if let Some((frame, values)) = &mut work {
                let keeps = frame.training && differentiated.contains(&unit);
                // The last unit then keeps its weights, so recomputing it would save nothing.
                let recomputes = keeps && self.recomputes() && !(backward_follows && unit + 1 == units.end);
                let statistics = recomputes.then(|| Snapshot::of_unit(&self.model, unit)).transpose()?;
                let (outputs, tape) = self.run_unit(unit, values, frame, keeps && !recomputes, false)?;
                let inputs = std::mem::replace(values, outputs);
                if let Some(statistics) = statistics {
                    let first = !std::mem::replace(&mut self.replay_checked[unit], true);
                    kept.push(Kept::Inputs(
                        self.store(inputs)?,
                        statistics,
                        first.then(|| self.hash(values)).transpose()?,
                    ));
                } else if keeps {
                    kept.push(Kept::Tape(tape));
                }
            }
            self.residency.leave(unit, &self.partition, &mut self.model)?;
        }
        let (frame, outputs) = work.unzip();
        Ok((
            outputs.unwrap_or_default(),
            Activations { units: differentiated, work: frame.map(|frame| (frame, kept)) },
        ))
    }

    fn store(&self, inputs: Values<M>) -> Result<Stored<M>> {
        if !self.passes.offloads_inputs {
            return Ok(Stored::InPlace(inputs));
        }
        inputs.iter().map(|input| self.download(input)).collect::<Result<_>>().map(Stored::OnHost)
    }

    fn fetch(&self, stored: Stored<M>) -> Result<Values<M>> {
        match stored {
            Stored::InPlace(inputs) => Ok(inputs),
            Stored::OnHost(inputs) => inputs.into_iter().map(|input| self.import(input)).collect(),
        }
    }

    /// Takes the gradients of the units' outputs, and returns those of their inputs.
    ///
    /// With a list for `later`, the parameters' gradients are left there for [`weight_gradients`](Self::weight_gradients).
    pub(super) fn backward_units(
        &mut self,
        mut activations: Activations<M>,
        mut gradients: Vec<Option<M::Tensor>>,
        mut later: Option<&mut Vec<Unreduced>>,
    ) -> Result<Vec<Option<M::Tensor>>> {
        for unit in activations.units.rev() {
            self.residency.enter(unit, &self.partition, &mut self.model)?;
            if later.is_none() {
                self.partition.expect_gradients(unit, self.model.units()[unit].params())?;
            }
            let (mut sink, mut deferred) = (GradSink(Vec::new()), None);
            let upstream = std::mem::take(&mut gradients);
            if let Some((frame, kept)) = &mut activations.work
                && let Some(kept) = kept.pop()
                && upstream.iter().any(Option::is_some)
            {
                let (tape, present) = self.tape(unit, kept, frame)?;
                if let Some(tape) = tape {
                    let name = self.model.units()[unit].name();
                    let _span = debug_span!("backward", unit = name, micro_batch = frame.index).entered();
                    let result = match later {
                        Some(_) => self.model.backward_inputs(tape, upstream, &mut sink),
                        None => self.model.backward(tape, upstream, &mut sink).map(|inputs| (inputs, None)),
                    };
                    let (of_inputs, work) = result.map_err(self.unit_failed("backward", unit))?;
                    (gradients, deferred) = (of_inputs, work.map(|work| (work, frame.index)));
                }
                present.map(|statistics| statistics.restore(&mut self.model)).transpose()?;
            }
            self.residency.leave(unit, &self.partition, &mut self.model)?;
            match &mut later {
                Some(later) => later.push(Unreduced { unit, sink, deferred }),
                None => self.reduce(unit, sink)?,
            }
        }
        Ok(gradients)
    }

    /// The second half of a split backward pass. It gathers nothing.
    pub(super) fn weight_gradients(&mut self, units: Vec<Unreduced>) -> Result<()> {
        for Unreduced { unit, mut sink, deferred } in units {
            let spec = &self.model.units()[unit];
            self.partition.expect_gradients(unit, spec.params())?;
            if let Some((work, index)) = deferred {
                let _span =
                    debug_span!("weight gradients", unit = spec.name(), micro_batch = index).entered();
                work.run(&mut sink).map_err(self.unit_failed("backward", unit))?;
            }
            self.reduce(unit, sink)?;
        }
        Ok(())
    }

    /// A replay winds the unit's statistics back, and also returns the present ones, to restore after the tape.
    fn tape(
        &mut self,
        unit: usize,
        kept: Kept<M>,
        frame: &Frame<M>,
    ) -> Result<(Option<M::Tape>, Option<Snapshot>)> {
        match kept {
            Kept::Tape(tape) => Ok((tape, None)),
            Kept::Inputs(inputs, statistics, original) => {
                let present = Snapshot::of_unit(&self.model, unit)?;
                statistics.restore(&mut self.model)?;
                let (outputs, tape) = self.run_unit(unit, &self.fetch(inputs)?, frame, true, true)?;
                if original.is_some() && original != Some(self.hash(&outputs)?) {
                    return Err(Error::NotReplayable { unit: self.model.units()[unit].name().to_owned() });
                }
                Ok((tape, Some(present)))
            }
        }
    }

    fn run_unit(
        &mut self,
        unit: usize,
        inputs: &[M::Tensor],
        frame: &Frame<M>,
        records: bool,
        replay: bool,
    ) -> Result<(Values<M>, Option<M::Tape>)> {
        let place = [self.partition.seed(), self.partition.steps(), frame.index as u64, unit as u64];
        let seed = xxh3_64(bytemuck::bytes_of(&place));
        let groups = Groups { topology: self.partition.topology(), asked: &self.passes.group_asked };
        let groups = (!frame.alone).then_some(groups);
        let context = Context { side: &frame.side, groups, training: frame.training, records, replay, seed };
        let name = || self.model.units()[unit].name();
        let _span = match replay {
            false => debug_span!("forward", unit = name(), micro_batch = frame.index).entered(),
            true => debug_span!("recompute", unit = name(), micro_batch = frame.index).entered(),
        };
        let result = self.model.forward(unit, inputs, &context);
        result.map_err(self.unit_failed("forward", unit))
    }

    /// Every rank lists all the unit's trainable parameters, so that the collective never depends on data.
    fn reduce(&mut self, unit: usize, sink: GradSink) -> Result<()> {
        let specs = self.partition.params();
        let trainable = self.model.units()[unit].params().iter().filter(|id| specs[id.0].is_trainable());
        let mut gradients: Vec<_> = trainable.map(|&id| (id, None)).collect();
        let listed = gradients.len();
        for (id, gradient) in sink.0 {
            match gradients[..listed].binary_search_by_key(&id, |entry| entry.0) {
                Ok(index) if gradients[index].1.is_none() => gradients[index].1 = Some(gradient),
                // The partition says what is wrong with it.
                _ => gradients.push((id, Some(gradient))),
            }
        }
        self.partition.reduce_unit(unit, gradients)
    }

    /// A copy of a tensor in host memory.
    pub(super) fn download(&self, tensor: &M::Tensor) -> Result<Shaped> {
        let exported = self.export(tensor)?;
        Ok(Shaped { buffer: self.partition.device().download(exported.buffer)?, ..exported })
    }

    fn hash(&self, tensors: &[M::Tensor]) -> Result<u64> {
        let mut hasher = Xxh3Default::new();
        for tensor in tensors {
            hasher.update(self.download(tensor)?.buffer.host()?.bytes());
        }
        Ok(hasher.digest())
    }

    fn unit_failed(&self, pass: &str, unit: usize) -> impl FnOnce(anyhow::Error) -> Error {
        Error::callback(move || format!("the {pass} pass of unit `{}`", self.model.units()[unit].name()))
    }
}
