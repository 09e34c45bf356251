//! The weights that blocks have asked for: a declaration and an empty tensor for each.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use candle_core::{DType, Device, Result, Shape, Tensor, TensorId, bail};
use candle_nn::init::NormalOrUniform;
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, VarBuilder};
use parking_lot::Mutex;
use zero_partition::{self as zero, Declarations, ParamId, ParamSpec};

use crate::storage::{Bridge, our_dtype};

#[derive(Default)]
pub(super) struct Slots {
    pub declarations: Declarations,
    /// The names that the weights' files hold, if the user has said.
    pub stored: Option<HashSet<String>>,
    specs: Vec<ParamSpec>,
    tensors: Vec<Tensor>,
    by_name: HashMap<String, ParamId>,
    /// The weights that were declared trainable, and those of them that have been frozen since.
    variables: HashMap<TensorId, ParamId>,
    frozen: Arc<HashSet<TensorId>>,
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
        self.variables.get(&tensor).copied().filter(|id| self.specs[id.index()].is_trainable())
    }

    pub fn tensors(&self) -> &[Tensor] {
        &self.tensors
    }

    pub fn frozen(&self) -> &Arc<HashSet<TensorId>> {
        &self.frozen
    }

    pub fn set_trainable(&mut self, id: ParamId, trainable: bool) -> anyhow::Result<()> {
        let (tensor, spec) = (self.tensor(id)?.id(), &mut self.specs[id.index()]);
        if spec.is_trainable() == trainable {
            return Ok(());
        }
        anyhow::ensure!(
            self.variables.contains_key(&tensor),
            "`{}` was declared frozen, and candle cannot make a variable of it now; \
             declare it trainable, and freeze it before the first step",
            spec.name()
        );
        *spec = spec.clone().with_trainable(trainable);
        let frozen = Arc::make_mut(&mut self.frozen);
        if trainable {
            frozen.remove(&tensor)
        } else {
            frozen.insert(tensor)
        };
        Ok(())
    }

    /// Runs `build` on a `VarBuilder` of slots, and also returns the weights that it asked for. If it fails, those that
    /// were new are forgotten.
    pub fn record<T>(
        &mut self,
        dtype: DType,
        bridge: &Bridge,
        build: impl FnOnce(VarBuilder<'_>) -> Result<T>,
    ) -> Result<(T, Vec<ParamId>)> {
        let before = self.specs.len();
        let state = Mutex::new(Recording { slots: self, asked: Vec::new(), unanswered: None });
        let recorder = Recorder { state: &state, bridge };
        let mut built = build(VarBuilder::from_backend(Box::new(recorder), dtype, bridge.candle().clone()));
        let Recording { asked, unanswered, .. } = state.into_inner();
        if let Some(name) = unanswered {
            built = Err(candle_core::Error::Msg(format!(
                "`contains_tensor` asked for `{name}`, but the chain does not know what the weights' files hold; \
                 first call `Chain::stored(files.names())`, with no names if there are no files"
            )));
        }
        if built.is_err() {
            self.specs.truncate(before);
            self.tensors.truncate(before);
            self.by_name.retain(|_, id| id.index() < before);
            self.variables.retain(|_, id| id.index() < before);
        }
        Ok((built?, asked))
    }

    fn add(&mut self, asked: ParamSpec, dtype: DType, bridge: &Bridge) -> Result<ParamId> {
        let spec = self.declarations.apply(asked.clone()).map_err(candle_core::Error::msg)?;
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

struct Recording<'a> {
    slots: &'a mut Slots,
    asked: Vec<ParamId>,
    /// The first name for which `contains_tensor`, which cannot fail, had to guess.
    unanswered: Option<String>,
}

struct Recorder<'a, 'b> {
    state: &'a Mutex<Recording<'b>>,
    bridge: &'a Bridge,
}

impl SimpleBackend for Recorder<'_, '_> {
    fn get(&self, shape: Shape, name: &str, init: Init, dtype: DType, _: &Device) -> Result<Tensor> {
        let Recording { slots, asked, .. } = &mut *self.state.lock();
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
        let Recording { slots, unanswered, .. } = &mut *self.state.lock();
        let name = name.trim_start_matches('.');
        let declared = slots.by_name.contains_key(name);
        if !declared && slots.stored.is_none() {
            unanswered.get_or_insert_with(|| name.to_owned());
        }
        declared || slots.stored.as_ref().is_some_and(|stored| stored.contains(name))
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
