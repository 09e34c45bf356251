//! The weights that blocks have asked for: a declaration and an empty tensor for each.

use std::collections::HashMap;

use candle_core::{DType, Device, Result, Shape, Tensor, TensorId, bail};
use candle_nn::init::NormalOrUniform;
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, VarBuilder};
use parking_lot::Mutex;
use zero_partition::{self as zero, ParamId, ParamSpec};

use super::storage::{Bridge, our_dtype};

#[derive(Default)]
pub(super) struct Slots {
    pub declare: Option<Box<dyn Fn(ParamSpec) -> ParamSpec + Send + Sync>>,
    specs: Vec<ParamSpec>,
    tensors: Vec<Tensor>,
    by_name: HashMap<String, ParamId>,
    variables: HashMap<TensorId, ParamId>,
}

impl Slots {
    pub fn specs(&self) -> &[ParamSpec] {
        &self.specs
    }

    pub fn tensor(&self, id: ParamId) -> zero::Result<&Tensor> {
        self.tensors.get(id.index()).ok_or(zero::Error::UnknownParam(id))
    }

    /// The trainable parameter that this tensor is, if any.
    pub fn trainable(&self, tensor: TensorId) -> Option<ParamId> {
        self.variables.get(&tensor).copied()
    }

    /// Runs `build` on a `VarBuilder` of slots, and also returns the weights that it asked for.
    pub fn record<T>(
        &mut self,
        dtype: DType,
        bridge: &Bridge,
        build: impl FnOnce(VarBuilder<'_>) -> T,
    ) -> (T, Vec<ParamId>) {
        let state = Mutex::new((self, Vec::new()));
        let recorder = Recorder { state: &state, bridge };
        let built = build(VarBuilder::from_backend(Box::new(recorder), dtype, bridge.candle().clone()));
        (built, state.into_inner().1)
    }

    fn add(&mut self, asked: ParamSpec, dtype: DType, bridge: &Bridge) -> Result<ParamId> {
        let spec = self.declare.iter().fold(asked.clone(), |spec, declare| declare(spec));
        if (spec.name(), spec.shape()) != (asked.name(), asked.shape()) {
            bail!(
                "`declare` replaced `{}`; it may only adjust the declaration that it is given",
                asked.name()
            );
        }
        if spec.dtype() != asked.dtype() {
            let (name, from, to) = (asked.name(), asked.dtype(), spec.dtype());
            bail!(
                "`declare` changed `{name}` from {from} to {to}, but a candle layer has its `VarBuilder`'s dtype; \
                 build the layer from `vb.to_dtype(..)` instead"
            );
        }
        let id = ParamId::new(self.specs.len());
        // candle's layers update their statistics through `Var::set`.
        let tensor = bridge.slot(spec.shape(), dtype, spec.is_trainable() || spec.is_statistic())?;
        if spec.is_trainable() {
            self.variables.insert(tensor.id(), id);
        }
        self.by_name.insert(spec.name().to_owned(), id);
        self.tensors.push(tensor);
        self.specs.push(spec);
        Ok(id)
    }
}

struct Recorder<'a, 'b> {
    state: &'a Mutex<(&'b mut Slots, Vec<ParamId>)>,
    bridge: &'a Bridge,
}

impl SimpleBackend for Recorder<'_, '_> {
    fn get(&self, shape: Shape, name: &str, init: Init, dtype: DType, _: &Device) -> Result<Tensor> {
        let (slots, asked) = &mut *self.state.lock();
        // An empty prefix leaves a dot in front.
        let name = name.trim_start_matches('.');
        let id = match slots.by_name.get(name) {
            Some(&id) => id,
            None => {
                let spec =
                    ParamSpec::new(name, shape.dims(), our_dtype(dtype)?).init(distribution(init, &shape));
                slots.add(spec, dtype, self.bridge)?
            }
        };
        let tensor = &slots.tensors[id.index()];
        if (tensor.shape(), tensor.dtype()) != (&shape, dtype) {
            let (first, first_dtype) = (tensor.shape(), tensor.dtype());
            bail!(
                "`{name}` was declared as {first:?} {first_dtype:?} and now as {shape:?} {dtype:?}; tied weights must match"
            );
        }
        asked.push(id);
        Ok(tensor.clone())
    }

    fn get_unchecked(&self, name: &str, _: DType, _: &Device) -> Result<Tensor> {
        bail!("`{name}` needs a shape to be sharded; ask for it with `get` or `get_with_hints`")
    }

    fn contains_tensor(&self, name: &str) -> bool {
        self.state.lock().0.by_name.contains_key(name.trim_start_matches('.'))
    }
}

fn distribution(init: Init, shape: &Shape) -> zero::Init {
    match init {
        Init::Const(value) => zero::Init::Constant(value),
        Init::Randn { mean, stdev } => zero::Init::Normal { mean, std: stdev },
        Init::Uniform { lo, up } => zero::Init::Uniform { low: lo, high: up },
        Init::Kaiming { dist, fan, non_linearity } => {
            let std = non_linearity.gain() / (fan.for_shape(shape) as f64).sqrt();
            match dist {
                NormalOrUniform::Normal => zero::Init::Normal { mean: 0.0, std },
                NormalOrUniform::Uniform => {
                    zero::Init::Uniform { low: -3f64.sqrt() * std, high: 3f64.sqrt() * std }
                }
            }
        }
    }
}
