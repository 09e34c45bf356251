//! One micro-batch through a model with no engine, in each of the ways that an engine may drive it.

use std::collections::BTreeMap;

use zero_device::{Buffer, DType, Device};

use super::{broken, slopes};
use crate::engine::{GradSink, MicroBatch, Model, Shaped, Snapshot};
use crate::error::{Error, Result};
use crate::param::{self, ParamId, ParamSpec};
use crate::source;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Drive {
    /// All weights are installed throughout.
    Whole,
    /// Likewise, with no tapes and no backward pass.
    Untaped,
    /// A unit's weights are installed only while it runs.
    Evicting,
    /// Likewise, and each unit runs again for its tape.
    Replaying,
    /// Like `Whole`, with every tensor between units exported and imported.
    Crossing,
    /// Like `Whole`, with what each unit defers of its backward pass done last, when no weight is installed.
    Split,
    /// Like `Whole`, with a gradient of 2 for the loss.
    Doubled,
    /// Like `Untaped`, outside training.
    Evaluating,
}

/// All that a pass gives.
pub(super) struct Answer {
    pub loss: f32,
    /// Each parameter's gradient, summed over its units.
    pub gradients: BTreeMap<ParamId, Vec<f32>>,
    /// The bytes of each gradient and statistic, under its name in messages.
    bits: BTreeMap<String, Vec<u8>>,
}

impl Answer {
    /// The dot product of all its gradients and another answer's.
    pub fn dot(&self, other: &Self) -> f64 {
        let product = |(id, mine): (_, &Vec<f32>)| Some(slopes::dot(mine, other.gradients.get(id)?));
        self.gradients.iter().filter_map(product).sum()
    }

    pub fn expect(&self, other: &Self, when: &str) -> Result<()> {
        if self.loss.to_bits() != other.loss.to_bits() {
            return Err(broken(format!("the loss changes {when}")));
        }
        let mut names = self.bits.keys().chain(other.bits.keys());
        let changed = names.find(|&name| self.bits.get(name) != other.bits.get(name));
        changed.map_or(Ok(()), |name| Err(broken(format!("{name} changes {when}"))))
    }
}

pub(super) struct Rig<M: Model> {
    model: M,
    batch: MicroBatch<M::Tensor>,
    installed: Vec<bool>,
}

pub(super) fn failed(call: &str) -> impl FnOnce(anyhow::Error) -> Error {
    Error::callback(move || format!("the adapter's `{call}`"))
}

impl<M: Model> Rig<M> {
    pub fn new(mut model: M, batch: MicroBatch<M::Tensor>) -> Result<Self> {
        param::check(model.params())?;
        let mut listed = model.units().iter().flat_map(|unit| unit.params());
        if let Some(&id) = listed.find(|id| id.0 >= model.params().len()) {
            return Err(Error::UnknownParam(id));
        }
        model.attach(&Device::host()).map_err(failed("attach"))?;
        Ok(Self { installed: vec![false; model.params().len()], model, batch })
    }

    pub fn model(&self) -> &M {
        &self.model
    }

    /// Every parameter's initial values under `seed`. A trainable one that starts constant gets noise: zeros would
    /// hide the gradients before it, and a stale copy would look fresh.
    pub fn weights(&self, seed: u64) -> Result<Vec<Buffer>> {
        let initialiser = self.model.initialiser(seed);
        let initial = |spec: &ParamSpec| {
            let mut values = Device::host().zeros(spec.dtype(), spec.numel())?;
            source::fill(&*initialiser, spec, 0, values.host_mut()?)?;
            if spec.is_trainable() {
                let mut floats = Device::host().cast(&values, DType::F32)?.into_vec::<f32>()?;
                if floats.iter().all(|&value| value == floats[0]) {
                    floats
                        .iter_mut()
                        .zip(slopes::random(spec, seed)?)
                        .for_each(|(value, noise)| *value += 0.1 * noise);
                    values = Device::host().cast(&Buffer::from_vec(floats), spec.dtype())?;
                }
            }
            Ok(values)
        };
        self.model.params().iter().map(initial).collect()
    }

    pub fn run(&mut self, weights: &[Buffer], drive: Drive) -> Result<Answer> {
        let units = self.model.units().len();
        let mut values = self.batch.admit(&self.model, &Device::host(), None).map_err(failed("export"))?;
        let mut kept = Vec::new();
        for unit in 0..units {
            self.enter(weights, unit, drive)?;
            let statistics = Snapshot::of_unit(&self.model, unit)?;
            let (outputs, tape) = self.forward(unit, &values, drive, false)?;
            let outputs =
                outputs.into_iter().map(|output| self.cross(output, drive)).collect::<Result<_>>()?;
            kept.push((
                std::mem::replace(&mut values, outputs),
                statistics,
                tape.filter(|_| drive.records()),
            ));
            self.leave(drive)?;
        }
        let loss =
            values.first().map(|loss| self.model.export(loss)).transpose().map_err(failed("export"))?;
        let Some(loss) = loss.filter(|loss| (loss.buffer.dtype(), loss.buffer.len()) == (DType::F32, 1))
        else {
            return Err(broken("the last unit's first output is no loss; return one fp32 sum"));
        };
        let mut answer =
            Answer { loss: loss.buffer.as_slice()?[0], gradients: BTreeMap::new(), bits: BTreeMap::new() };

        let factor = if drive == Drive::Doubled { 2f32 } else { 1.0 };
        let seed = Shaped::new(Buffer::from_vec(vec![factor]), loss.shape, false);
        let mut gradients = vec![Some(self.model.import(seed).map_err(failed("import"))?)];
        let mut deferred = Vec::new();
        for (unit, (inputs, statistics, mut tape)) in kept.into_iter().enumerate().rev() {
            self.enter(weights, unit, drive)?;
            let present =
                (drive == Drive::Replaying).then(|| Snapshot::of_unit(&self.model, unit)).transpose()?;
            if present.is_some() {
                statistics.restore(&mut self.model)?;
                tape = self.forward(unit, &inputs, drive, true)?.1;
            }
            let (upstream, mut sink) = (std::mem::take(&mut gradients), GradSink(Vec::new()));
            if let Some(tape) = tape.filter(|_| upstream.iter().any(Option::is_some)) {
                let (of_inputs, work) = match drive {
                    Drive::Split => self
                        .model
                        .backward_inputs(tape, upstream, &mut sink)
                        .map_err(failed("backward_inputs"))?,
                    _ => (self.model.backward(tape, upstream, &mut sink).map_err(failed("backward"))?, None),
                };
                deferred.extend(work.map(|work| (unit, work)));
                for gradient in of_inputs {
                    gradients.push(gradient.map(|gradient| self.cross(gradient, drive)).transpose()?);
                }
            }
            present.map(|statistics| statistics.restore(&mut self.model)).transpose()?;
            sink.0.into_iter().try_for_each(|(id, gradient)| self.note(&mut answer, unit, id, &gradient))?;
            self.leave(drive)?;
        }
        for id in (0..weights.len()).map(ParamId) {
            if self.installed[id.0] && self.model.params()[id.0].is_statistic() {
                let values = self.model.statistic(id).map_err(failed("statistic"))?;
                let name = format!("the statistic `{}`", self.model.params()[id.0].name());
                answer.bits.insert(name, values.host()?.bytes().to_vec());
            }
            self.evict(id)?;
        }
        for (unit, work) in deferred {
            let mut sink = GradSink(Vec::new());
            work.run(&mut sink)
                .map_err(Error::callback(|| "deferred work, with no weight installed,".into()))?;
            sink.0.into_iter().try_for_each(|(id, gradient)| self.note(&mut answer, unit, id, &gradient))?;
        }
        Ok(answer)
    }

    fn enter(&mut self, weights: &[Buffer], unit: usize, drive: Drive) -> Result<()> {
        for (id, values) in weights.iter().enumerate() {
            let own = self.model.units()[unit].params().contains(&ParamId(id));
            if !self.installed[id] && (own || !drive.evicts()) {
                let copy = Device::host().cast(values, values.dtype())?;
                self.model.install(ParamId(id), copy).map_err(failed("install"))?;
                self.installed[id] = true;
            }
        }
        Ok(())
    }

    fn leave(&mut self, drive: Drive) -> Result<()> {
        for id in (0..self.installed.len()).filter(|_| drive.evicts()) {
            if !self.model.params()[id].is_statistic() {
                self.evict(ParamId(id))?;
            }
        }
        Ok(())
    }

    fn evict(&mut self, id: ParamId) -> Result<()> {
        if std::mem::take(&mut self.installed[id.0])
            && let Some(mut returned) = self.model.evict(id).map_err(failed("evict"))?
        {
            // The pool would give it to another parameter. These bytes are NaN in every float type.
            returned.host_mut()?.bytes().fill(0xff);
        }
        Ok(())
    }

    #[allow(clippy::type_complexity, reason = "it is that of `Model::forward`")]
    fn forward(
        &mut self,
        unit: usize,
        inputs: &[M::Tensor],
        drive: Drive,
        replay: bool,
    ) -> Result<(Vec<M::Tensor>, Option<M::Tape>)> {
        let (training, records) = (drive != Drive::Evaluating, replay || drive.records());
        let context = self.batch.context(training, records, replay, 1 + unit as u64);
        self.model.forward(unit, inputs, &context).map_err(failed("forward"))
    }

    fn cross(&self, tensor: M::Tensor, drive: Drive) -> Result<M::Tensor> {
        if drive != Drive::Crossing {
            return Ok(tensor);
        }
        let exported = self.model.export(&tensor).map_err(failed("export"))?;
        let (buffer, dtype) = (&exported.buffer, self.model.dtype(&tensor).map_err(failed("dtype"))?);
        if (buffer.dtype(), buffer.len()) != (dtype, exported.shape.iter().product()) {
            let shape = &exported.shape;
            return Err(broken(format!(
                "a {dtype} tensor of shape {shape:?} is exported as {buffer:?}; make them agree"
            )));
        }
        self.model.import(exported).map_err(failed("import"))
    }

    fn note(&self, answer: &mut Answer, unit: usize, id: ParamId, gradient: &Buffer) -> Result<()> {
        let (spec, unit) =
            (self.model.params().get(id.0).ok_or(Error::UnknownParam(id))?, &self.model.units()[unit]);
        let name = format!("the gradient of `{}` in unit `{}`", spec.name(), unit.name());
        if (gradient.dtype(), gradient.len()) != (spec.dtype(), spec.numel()) {
            return Err(broken(format!("{name} is {gradient:?}; give it the parameter's dtype and length")));
        }
        let repeated = answer.bits.insert(name.clone(), gradient.host()?.bytes().to_vec()).is_some();
        if repeated || !spec.is_trainable() || !unit.params().contains(&id) {
            return Err(broken(format!(
                "{name} is not wanted; give one for each trainable parameter of the unit"
            )));
        }
        let terms = Device::host().cast(gradient, DType::F32)?;
        let sums = answer.gradients.entry(id).or_insert_with(|| vec![0.0; spec.numel()]);
        sums.iter_mut().zip(terms.as_slice::<f32>()?).for_each(|(sum, term)| *sum += term);
        Ok(())
    }
}

impl Drive {
    fn records(self) -> bool {
        !matches!(self, Self::Untaped | Self::Replaying | Self::Evaluating)
    }

    fn evicts(self) -> bool {
        matches!(self, Self::Evicting | Self::Replaying)
    }
}
