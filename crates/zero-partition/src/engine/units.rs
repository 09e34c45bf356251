//! Forward and backward through a range of units, with their gathers, reductions and recomputation.

use std::ops::Range;

use tracing::debug_span;
use xxhash_rust::xxh3::{Xxh3Default, xxh3_64};

use super::{Context, Engine, GradSink, Model, Snapshot};
use crate::error::{Error, Result};

/// What all units of one micro-batch share.
pub(super) struct Frame<M: Model> {
    pub labels: Values<M>,
    /// The micro-batch's place in the global batch.
    pub index: usize,
    pub training: bool,
}

/// What flows between units.
type Values<M> = Vec<<M as Model>::Tensor>;

/// What a unit's forward pass leaves for its backward pass.
enum Kept<M: Model> {
    Tape(Option<M::Tape>),
    /// To recompute from, with the hash of the outputs if the replay is to be checked.
    Inputs(Values<M>, Snapshot, Option<u64>),
}

/// A forward pass through some units, awaiting its backward pass.
pub(super) struct Trail<M: Model> {
    /// The units that a backward pass visits.
    pub units: Range<usize>,
    /// `None` on a rank that ran dry, which only joins the collectives.
    work: Option<(Frame<M>, Vec<Kept<M>>)>,
}

impl<M: Model> Engine<M> {
    /// Those of `units` that a backward pass visits: before the first trainable unit, nothing needs a gradient.
    pub(super) fn differentiated(&self, units: Range<usize>) -> Range<usize> {
        units.start.max(self.first_trainable).min(units.end)..units.end
    }

    /// With `turns`, the caller promises that this trail's backward pass comes next.
    pub(super) fn forward_units(
        &mut self,
        units: Range<usize>,
        mut work: Option<(Frame<M>, Values<M>)>,
        turns: bool,
    ) -> Result<(Values<M>, Trail<M>)> {
        let differentiated = self.differentiated(units.clone());
        let mut kept = Vec::new();
        for unit in units.clone() {
            self.residency.enter(unit, &self.partition, &mut self.model)?;
            if let Some((frame, values)) = &mut work {
                let keeps = frame.training && differentiated.contains(&unit);
                // The unit at the turn keeps its weights, so recomputing it would save nothing.
                let recomputes = keeps && self.recompute && !(turns && unit + 1 == units.end);
                let statistics = recomputes.then(|| Snapshot::of_unit(&self.model, unit)).transpose()?;
                let (outputs, tape) = self.run_unit(unit, values, frame, keeps && !recomputes, false)?;
                let inputs = std::mem::replace(values, outputs);
                if let Some(statistics) = statistics {
                    let first = !std::mem::replace(&mut self.replay_checked[unit], true);
                    kept.push(Kept::Inputs(
                        inputs,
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
            Trail { units: differentiated, work: frame.map(|frame| (frame, kept)) },
        ))
    }

    /// Takes the gradients of the trail's outputs, and returns those of its inputs.
    pub(super) fn backward_units(
        &mut self,
        mut trail: Trail<M>,
        mut gradients: Vec<Option<M::Tensor>>,
    ) -> Result<Vec<Option<M::Tensor>>> {
        for unit in trail.units.rev() {
            self.residency.enter(unit, &self.partition, &mut self.model)?;
            self.partition.expect_gradients(unit, self.model.units()[unit].params())?;
            let mut sink = GradSink(Vec::new());
            let upstream = std::mem::take(&mut gradients);
            if let Some((frame, kept)) = &mut trail.work
                && let Some(kept) = kept.pop()
                && upstream.iter().any(Option::is_some)
            {
                let (tape, present) = self.tape(unit, kept, frame)?;
                if let Some(tape) = tape {
                    let name = self.model.units()[unit].name();
                    let _span = debug_span!("backward", unit = name, micro_batch = frame.index).entered();
                    let result = self.model.backward(tape, upstream, &mut sink);
                    gradients = result.map_err(self.unit_failed("backward", unit))?;
                }
                present.map(|statistics| statistics.restore(&mut self.model)).transpose()?;
            }
            self.residency.leave(unit, &self.partition, &mut self.model)?;
            self.reduce(unit, sink)?;
        }
        Ok(gradients)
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
                let (outputs, tape) = self.run_unit(unit, &inputs, frame, true, true)?;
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
        let context = Context { labels: &frame.labels, training: frame.training, records, replay, seed };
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

    pub(super) fn hash(&self, tensors: &[M::Tensor]) -> Result<u64> {
        let mut hasher = Xxh3Default::new();
        for tensor in tensors {
            hasher.update(self.partition.device().download(self.export(tensor)?.buffer)?.host()?.bytes());
        }
        Ok(hasher.digest())
    }

    fn unit_failed(&self, pass: &str, unit: usize) -> impl FnOnce(anyhow::Error) -> Error {
        Error::callback(move || format!("the {pass} pass of unit `{}`", self.model.units()[unit].name()))
    }
}
