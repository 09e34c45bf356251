//! Micro-batches on their way into the model, and the loss that comes out.

use std::collections::BTreeMap;

use zero_device::{Buffer, DType, Device};

use super::{Context, Model, Shaped};
use crate::finite::overflow_threshold;

#[derive(Clone, Debug)]
struct Input<T> {
    name: String,
    tensor: T,
    cast: bool,
}

/// What every unit may read of a micro-batch.
#[derive(Clone, Debug)]
pub(crate) struct SideData<T> {
    pub labels: Vec<T>,
    pub named: BTreeMap<String, T>,
}

/// What one rank computes on at a time.
///
/// ```
/// # let (images, positions, padding, classes) = ((), (), (), ());
/// let batch = zero_partition::MicroBatch::new(32.0) // 32 rows
///     .input("images", images)
///     .exact_input("positions", positions)
///     .side("padding", padding)
///     .label(classes);
/// ```
#[derive(Clone, Debug)]
pub struct MicroBatch<T> {
    pub(super) weight: f64,
    inputs: Vec<Input<T>>,
    pub(super) side: SideData<T>,
}

impl<T: Clone> MicroBatch<T> {
    /// A micro-batch whose loss is a sum over `weight` terms: its labelled tokens, or its rows.
    pub fn new(weight: f64) -> Self {
        Self { weight, inputs: Vec::new(), side: SideData { labels: Vec::new(), named: BTreeMap::new() } }
    }

    /// Adds an input of the first unit. If the config enables fp16 or bf16, a floating-point one is cast to it.
    #[must_use]
    pub fn input(mut self, name: impl Into<String>, tensor: T) -> Self {
        self.inputs.push(Input { name: name.into(), tensor, cast: true });
        self
    }

    /// Adds an input that keeps its dtype, such as positions that need all of fp32.
    #[must_use]
    pub fn exact_input(mut self, name: impl Into<String>, tensor: T) -> Self {
        self.inputs.push(Input { name: name.into(), tensor, cast: false });
        self
    }

    /// Adds side data, which every unit finds unchanged in [`Context::labels`](crate::Context::labels).
    #[must_use]
    pub fn label(mut self, tensor: T) -> Self {
        self.side.labels.push(tensor);
        self
    }

    /// Adds side data that every unit, on any stage, finds unchanged in [`Context::side`] under `name`. It replaces
    /// earlier side data of that name.
    #[must_use]
    pub fn side(mut self, name: impl Into<String>, tensor: T) -> Self {
        self.side.named.insert(name.into(), tensor);
        self
    }

    /// The context of a unit that runs on this micro-batch outside any job.
    pub(crate) fn context(&self, training: bool, records: bool, replay: bool, seed: u64) -> Context<'_, T> {
        Context { side: &self.side, groups: None, training, records, replay, seed }
    }

    /// Every tensor, with the words that name it in an error. Labels have only their places, so their number is
    /// part of their name.
    pub(super) fn tensors(&self) -> impl Iterator<Item = (String, &T)> {
        let SideData { labels, named } = &self.side;
        let inputs = self.inputs.iter().map(|input| (format!("inputs `{}`", input.name), &input.tensor));
        let named = named.iter().map(|(name, tensor)| (format!("side data `{name}`"), tensor));
        let name = if labels.len() == 1 { "labels".into() } else { format!("{} labels", labels.len()) };
        let labels = labels.iter().map(move |label| (name.clone(), label));
        labels.chain(named).chain(inputs)
    }

    /// The inputs as the first unit gets them.
    pub(crate) fn admit<M: Model<Tensor = T>>(
        &self,
        model: &M,
        device: &Device,
        half: Option<DType>,
    ) -> anyhow::Result<Vec<T>> {
        let admit = |input: &Input<T>| {
            let Some(half) = half.filter(|_| input.cast) else { return Ok(input.tensor.clone()) };
            let dtype = model.dtype(&input.tensor)?;
            if !dtype.is_float() || dtype == half {
                return Ok(input.tensor.clone());
            }
            let exported = model.export(&input.tensor)?;
            let buffer = narrow(&input.name, device.download(exported.buffer)?, half)?;
            model.import(Shaped { buffer, ..exported })
        };
        self.inputs.iter().map(admit).collect()
    }
}

/// Casts on the host. An infinity that the caller put there passes; one that the cast would make is an error.
fn narrow(name: &str, values: Buffer, half: DType) -> anyhow::Result<Buffer> {
    let host = Device::host();
    let limit = f64::from(overflow_threshold(half));
    let check = |value: f64| {
        anyhow::ensure!(
            !value.is_finite() || f64::from(value as f32).abs() < limit,
            "input `{name}` holds {value:e}, which is too large for {half}; scale it down, or pass it as an exact input"
        );
        Ok(value as f32)
    };
    let single = match values.dtype() {
        DType::F64 => {
            Buffer::from_vec(values.as_slice()?.iter().copied().map(check).collect::<Result<_, _>>()?)
        }
        DType::F32 => values,
        _ => host.cast(&values, DType::F32)?,
    };
    let single_values = single.as_slice::<f32>()?;
    // This first look has no early exit, so that it vectorises.
    if single_values.iter().fold(false, |found, value| found | (value.abs() >= limit as f32)) {
        single_values.iter().try_for_each(|&value| check(value.into()).map(drop))?;
    }
    Ok(host.cast(&single, half)?)
}

/// The loss of a global batch. It is the same on every rank.
#[derive(Clone, Debug, PartialEq)]
pub struct Loss {
    /// The loss, then the last unit's other sums.
    pub(super) sums: Vec<f64>,
    pub(super) weight: f64,
}

impl Loss {
    /// The summed loss over the summed weight: NaN if the batch had no weight.
    pub fn mean(&self) -> f64 {
        self.sums.first().map_or(f64::NAN, |sum| sum / self.weight)
    }

    /// The summed weight of all ranks' micro-batches.
    pub fn weight(&self) -> f64 {
        self.weight
    }

    /// What the last unit returned after the loss, such as a count of right answers, each summed like the loss.
    pub fn metrics(&self) -> &[f64] {
        self.sums.get(1..).unwrap_or_default()
    }
}
