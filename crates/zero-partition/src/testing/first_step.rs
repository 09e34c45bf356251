//! Checking a real model's backward pass on a real micro-batch, a unit at a time.

use std::ops::Range;

use zero_device::{Buffer, DType, Device};

use super::by_hand::failed;
use super::differences::{self, Fault, Function, Point};
use crate::engine::{GradSink, MicroBatch, Model, Shaped};
use crate::error::{Error, Result};
use crate::param::{self, ParamId};
use crate::setup::Setup;
use crate::source;

impl Setup<'_> {
    /// Checks the backward pass of `model` against finite differences, with the [weights](Self::weights) and in the
    /// precision that it will train in, on a micro-batch of its data.
    ///
    /// It finds what no error can: a gradient that is there but wrong, as when attention's queries and keys come from
    /// one matrix with its values, and pass through an op that has no backward. A path that is detached on purpose is
    /// reported too. A fault that rounding hides is not: in half precision, one below about a tenth of a unit's effect.
    ///
    /// It is not collective, and holds one unit's weights at a time. For each trainable parameter and each input it
    /// runs the unit about ten times, so give it a short micro-batch, and run it once, on one rank. That
    /// may outlast the job's timeout, so the other ranks wait at a patient barrier.
    ///
    /// ```
    /// use zero_partition::comm::Call;
    /// use zero_partition::{Engine, MicroBatch, Model, Result, Setup};
    ///
    /// fn start<M: Model>(setup: Setup<'_>, build: impl Fn() -> M, first: &MicroBatch<M::Tensor>) -> Result<Engine<M>> {
    ///     if setup.comm().rank() == 0 {
    ///         setup.check_backward(build(), first)?;
    ///     }
    ///     setup.comm().barrier(Call::new("check the gradients").patient())?;
    ///     setup.engine(build())
    /// }
    /// ```
    ///
    /// # Errors
    /// [`Error::WrongGradient`], which lists every parameter and input whose gradient is wrong or could not be
    /// checked. Also if the weights cannot be loaded, or the model fails.
    pub fn check_backward<M: Model>(&self, mut model: M, batch: &MicroBatch<M::Tensor>) -> Result<()> {
        param::check(model.params())?;
        let device = self.comm.device();
        model.attach(device).map_err(failed("attach"))?;
        let initialiser = model.initialiser(self.job_seed());
        let source = self.source.unwrap_or(&*initialiser);
        let mut inputs = batch.admit(&model, device, self.config.half_dtype()).map_err(failed("export"))?;
        let mut faults = Vec::new();
        for index in 0..model.units().len() {
            let load = |&id: &ParamId| {
                let spec = model.params().get(id.0).ok_or(Error::UnknownParam(id))?;
                let mut values = Device::host().zeros(spec.dtype(), spec.numel())?;
                source::fill(source, spec, 0, values.host_mut()?)?;
                Ok((id, values))
            };
            let weights = model.units()[index].params().iter().map(load).collect::<Result<_>>()?;
            let mut unit =
                Unit { model: &mut model, index, batch, device, weights, inputs, outputs: Vec::new() };
            inputs = unit.check(&mut faults)?;
        }
        if faults.is_empty() { Ok(()) } else { Err(Error::WrongGradient { faults }) }
    }
}

/// A unit under test.
struct Unit<'a, M: Model> {
    model: &'a mut M,
    index: usize,
    batch: &'a MicroBatch<M::Tensor>,
    device: &'a Device,
    weights: Vec<(ParamId, Buffer)>,
    inputs: Vec<M::Tensor>,
    /// The outputs that are compared.
    outputs: Vec<Output>,
}

struct Output {
    index: usize,
    dtype: DType,
    shape: Vec<usize>,
    /// Its place among the elements of all of them.
    range: Range<usize>,
}

/// What is moved: one of [`Unit::weights`] or of [`Unit::inputs`].
#[derive(Clone, Copy)]
enum Argument {
    Weight(usize),
    Input(usize),
}

fn floats(values: &Buffer) -> Result<Vec<f32>> {
    Ok(Device::host().cast(values, DType::F32)?.into_vec()?)
}

fn rounded(values: &[f32], dtype: DType) -> Result<Buffer> {
    Ok(Device::host().cast(&Buffer::from_vec(values.to_vec()), dtype)?)
}

impl<M: Model> Unit<'_, M> {
    /// Adds to `faults`, and returns the unit's outputs.
    fn check(&mut self, faults: &mut Vec<String>) -> Result<Vec<M::Tensor>> {
        for (id, values) in &self.weights {
            let copy = self.device.upload(Device::host().cast(values, values.dtype())?)?;
            self.model.install(*id, copy).map_err(failed("install"))?;
        }
        let outputs = self.run(&self.inputs.clone(), true)?.0;
        self.choose(&outputs)?;
        let name = self.model.units()[self.index].name().to_owned();
        let mut arguments = Vec::new();
        for (at, (id, _)) in self.weights.iter().enumerate() {
            let spec = &self.model.params()[id.0];
            if spec.is_trainable() {
                arguments.push((Argument::Weight(at), format!("`{}` in unit `{name}`", spec.name())));
            }
        }
        let mut dtypes: Vec<_> = self.weights.iter().map(|weight| weight.1.dtype()).collect();
        for (at, input) in self.inputs.iter().enumerate() {
            let input = self.export(input)?;
            dtypes.push(input.buffer.dtype());
            if input.differentiable && input.buffer.dtype().is_trainable() {
                arguments.push((Argument::Input(at), format!("input {at} of unit `{name}`")));
            }
        }
        dtypes.extend(self.outputs.iter().map(|output| output.dtype));
        let half = dtypes.iter().any(|dtype| matches!(dtype, DType::F16 | DType::BF16));
        for (argument, name) in arguments {
            faults.extend(self.fault(argument, half)?.map(|fault| format!("{name} {fault}")));
        }
        for (id, _) in &self.weights {
            self.model.evict(*id).map_err(failed("evict"))?;
        }
        Ok(outputs)
    }

    /// Chooses the loss, or the differentiable outputs, or else all that could have been.
    fn choose(&mut self, outputs: &[M::Tensor]) -> Result<()> {
        let count = if self.index + 1 == self.model.units().len() { 1 } else { outputs.len() };
        let outputs =
            outputs.iter().take(count).map(|output| self.export(output)).collect::<Result<Vec<_>>>()?;
        let (any, mut end) = (outputs.iter().any(|output| output.differentiable), 0);
        for (index, Shaped { buffer, shape, differentiable }) in outputs.into_iter().enumerate() {
            if differentiable == any && buffer.dtype().is_trainable() && !buffer.is_empty() {
                if differentiable && floats(&buffer)?.iter().any(|value| value.is_nan()) {
                    let unit = self.model.units()[self.index].name();
                    return Err(Error::Layout(format!(
                        "output {index} of unit `{unit}` holds NaN; check the micro-batch, or use a wider dtype there"
                    )));
                }
                end += buffer.len();
                self.outputs.push(Output {
                    index,
                    dtype: buffer.dtype(),
                    shape,
                    range: end - buffer.len()..end,
                });
            }
        }
        Ok(())
    }

    fn fault(&mut self, argument: Argument, half: bool) -> Result<Option<Fault>> {
        let (x, dtype, shape) = match argument {
            Argument::Weight(at) => (floats(&self.weights[at].1)?, self.weights[at].1.dtype(), None),
            Argument::Input(at) => {
                let Shaped { buffer, shape, .. } = self.export(&self.inputs[at])?;
                (floats(&buffer)?, buffer.dtype(), Some(shape))
            }
        };
        if x.is_empty() || self.outputs.is_empty() {
            return Ok(None);
        }
        let alike = self.outputs.iter().find(|output| Some(&output.shape) == shape.as_ref());
        let residual = alike.map(|output| output.range.clone());
        let point = Point { x: &x, dtype, half };
        let mut function = Partial { unit: self, argument, point: &point, shape, residual: None };
        let mut fault = differences::fault(&mut function, &point)?;
        if fault.is_none() && residual.is_some() {
            fault = differences::fault(&mut Partial { residual, ..function }, &point)?;
        }
        if let Argument::Weight(at) = argument {
            self.replace(self.weights[at].0, rounded(&x, dtype)?)?;
        }
        Ok(fault)
    }

    fn replace(&mut self, id: ParamId, values: Buffer) -> Result<()> {
        self.model.evict(id).map_err(failed("evict"))?;
        self.model.install(id, self.device.upload(values)?).map_err(failed("install"))
    }

    #[allow(clippy::type_complexity, reason = "it is that of `Model::forward`")]
    fn run(&mut self, inputs: &[M::Tensor], records: bool) -> Result<(Vec<M::Tensor>, Option<M::Tape>)> {
        for at in 0..self.weights.len() {
            let (id, values) = &self.weights[at];
            if self.model.params()[id.0].is_statistic() {
                self.replace(*id, Device::host().cast(values, values.dtype())?)?;
            }
        }
        let context = self.batch.context(true, records, false, 1 + self.index as u64);
        let result = self.model.forward(self.index, inputs, &context);
        result.map_err(self.failed("forward"))
    }

    fn failed(&self, pass: &str) -> impl FnOnce(anyhow::Error) -> Error {
        Error::callback(move || {
            format!("the {pass} pass of unit `{}`", self.model.units()[self.index].name())
        })
    }

    /// A copy on the host.
    fn export(&self, tensor: &M::Tensor) -> Result<Shaped> {
        let exported = self.model.export(tensor).map_err(failed("export"))?;
        Ok(Shaped { buffer: self.device.download(exported.buffer)?, ..exported })
    }

    fn import(&self, values: Buffer, shape: &[usize], differentiable: bool) -> Result<M::Tensor> {
        self.model.import(Shaped::new(values, shape, differentiable)).map_err(failed("import"))
    }
}

/// A unit's outputs as a function of one argument.
struct Partial<'a, 'b, M: Model> {
    unit: &'a mut Unit<'b, M>,
    argument: Argument,
    point: &'a Point<'a>,
    /// That of an input.
    shape: Option<Vec<usize>>,
    /// The outputs from which the input is subtracted, since a residual connection would drown the rest.
    residual: Option<Range<usize>>,
}

impl<M: Model> Partial<'_, '_, M> {
    #[allow(clippy::type_complexity, reason = "it is that of `Model::forward`")]
    fn run(&mut self, x: &[f32], records: bool) -> Result<(Vec<M::Tensor>, Option<M::Tape>)> {
        let (mut inputs, x) = (self.unit.inputs.clone(), rounded(x, self.point.dtype)?);
        match self.argument {
            Argument::Weight(at) => self.unit.replace(self.unit.weights[at].0, x)?,
            Argument::Input(at) => {
                inputs[at] = self.unit.import(x, self.shape.as_deref().unwrap_or_default(), true)?
            }
        }
        self.unit.run(&inputs, records)
    }
}

impl<M: Model> Function for Partial<'_, '_, M> {
    fn forward(&mut self, x: &[f32]) -> Result<Vec<f32>> {
        let (outputs, mut y) = (self.run(x, false)?.0, Vec::new());
        for Output { index, range, .. } in &self.unit.outputs {
            let values =
                outputs.get(*index).map(|output| floats(&self.unit.export(output)?.buffer)).transpose()?;
            // An output whose length follows the data, as after a router, may have changed it, and cannot be compared then.
            y.extend(
                values
                    .filter(|values| values.len() == range.len())
                    .unwrap_or_else(|| vec![f32::NAN; range.len()]),
            );
        }
        y[self.residual.clone().unwrap_or_default()].iter_mut().zip(x).for_each(|(y, x)| *y -= x);
        Ok(y)
    }

    fn backward(&mut self, dy: &[f32]) -> Result<Vec<f32>> {
        let (outputs, tape) = self.run(self.point.x, true)?;
        let (unit, mut gradients) = (&mut *self.unit, vec![None; outputs.len()]);
        for Output { index, dtype, shape, range } in &unit.outputs {
            gradients[*index] = Some(unit.import(rounded(&dy[range.clone()], *dtype)?, shape, false)?);
        }
        let mut sink = GradSink(Vec::new());
        let of_inputs = tape.map(|tape| unit.model.backward(tape, gradients, &mut sink)).transpose();
        let of_inputs = of_inputs.map_err(unit.failed("backward"))?.unwrap_or_default();
        let gradient = match self.argument {
            Argument::Weight(at) => {
                let found = sink.0.into_iter().find(|(id, _)| *id == unit.weights[at].0);
                found.map(|(_, gradient)| unit.device.download(gradient)).transpose()?
            }
            Argument::Input(at) => {
                let found = of_inputs.get(at).and_then(Option::as_ref);
                found.map(|gradient| unit.export(gradient)).transpose()?.map(|gradient| gradient.buffer)
            }
        };
        let mut gradient = gradient.as_ref().map_or_else(|| Ok(vec![0.0; self.point.x.len()]), floats)?;
        let passed_on = floats(&rounded(&dy[self.residual.clone().unwrap_or_default()], self.point.dtype)?)?;
        gradient.iter_mut().zip(passed_on).for_each(|(gradient, dy)| *gradient -= dy);
        Ok(gradient)
    }
}
