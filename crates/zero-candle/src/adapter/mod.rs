//! candle blocks as a sharded [`Model`].

mod slots;

use std::fmt;

use candle_core::{DType, Device, Module, Result, Tensor, Var};
use candle_nn::VarBuilder;
use slots::Slots;
use zero_partition::{Buffer, Deferred, GradSink, Model, ParamId, ParamSpec, Shaped, UnitSpec};

use crate::ops::{Weights, backward_deferring, with_frozen};
use crate::storage::{self, Bridge};

/// What a unit's forward code is told besides its inputs: labels, mode and seed.
pub type Context<'a> = zero_partition::Context<'a, Tensor>;

type Forward = Box<dyn Fn(&[Tensor], &Context<'_>) -> Result<Vec<Tensor>>>;

/// A model as a chain of candle blocks, to hand to [`Setup::engine`](zero_partition::Setup::engine) or to a
/// pipeline.
///
/// Each block is built from a `VarBuilder`, as usual. The tensors that it hands out have their shape and dtype
/// but no memory: the engine fills them before the block runs, and frees them after. So a constructor may keep
/// a weight or a view of one, but must leave any computation with it to `forward`.
///
/// The [crate's example](crate) trains one.
pub struct Chain {
    dtype: DType,
    slots: Slots,
    bridge: Bridge,
    units: Vec<UnitSpec>,
    forwards: Vec<Forward>,
    splits_backward: bool,
}

/// One unit's part of candle's graph.
#[derive(Debug)]
pub struct Tape {
    inputs: Vec<Tensor>,
    outputs: Vec<Tensor>,
}

impl Chain {
    /// An empty chain on `device`, whose weights have `dtype` unless a block asks for another.
    pub fn new(dtype: DType, device: &Device) -> Self {
        Self {
            dtype,
            slots: Slots::default(),
            bridge: Bridge::new(device),
            units: Vec::new(),
            forwards: Vec::new(),
            splits_backward: true,
        }
    }

    /// Has `declare` adjust each weight that later blocks ask for: to freeze it, make it optional, put it in an
    /// optimizer group, or make it a running statistic, which comes as a variable to `set`. Without this, all
    /// weights train.
    ///
    /// Call it before adding the units. Several calls apply in order. It is an error if a call comes after the last
    /// weight, or comes between units and would undo an earlier one.
    ///
    /// ```
    /// # use candle_core::{DType, Device};
    /// let mut chain = zero_candle::Chain::new(DType::BF16, &Device::Cpu);
    /// chain.declare(|spec| if spec.name().contains("lora") { spec } else { spec.frozen() });
    /// ```
    pub fn declare(&mut self, declare: impl Fn(ParamSpec) -> ParamSpec + Send + Sync + 'static) -> &mut Self {
        self.slots.declarations.push(self.slots.specs().len(), declare);
        self
    }

    /// Says which tensors the weights' files hold, as [`Safetensors::names`](zero_partition::Safetensors::names) lists
    /// them, for blocks that ask `VarBuilder::contains_tensor`. Without this, such a block is refused.
    ///
    /// ```
    /// # use candle_core::{DType, Device};
    /// let mut chain = zero_candle::Chain::new(DType::BF16, &Device::Cpu);
    /// chain.stored(["lm_head.weight"]).layer("lm_head", |vb| {
    ///     let tied = !vb.contains_tensor("weight");
    ///     candle_nn::linear_no_bias(8, 100, if tied { vb.root().pp("embed_tokens") } else { vb })
    /// })?;
    /// assert_eq!(zero_partition::Model::params(&chain)[0].name(), "lm_head.weight");
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn stored<'a>(&mut self, names: impl IntoIterator<Item = &'a str>) -> &mut Self {
        self.slots.stored.get_or_insert_default().extend(names.into_iter().map(str::to_owned));
        self
    }

    /// Whether a zero-bubble schedule may split the backward pass, as it does by default. Gradients that cannot be
    /// deferred then wait unsharded, so turn it off if they are most of them, as with [`in_tiles`](crate::ops::in_tiles).
    ///
    /// ```
    /// # use candle_core::{DType, Device};
    /// let mut chain = zero_candle::Chain::new(DType::BF16, &Device::Cpu);
    /// assert!(!zero_partition::Model::splits_backward(chain.split_backward(false)));
    /// ```
    pub fn split_backward(&mut self, split: bool) -> &mut Self {
        self.splits_backward = split;
        self
    }

    /// Adds a unit. `build` makes its layers from a `VarBuilder` under the prefix `name`, and returns its forward
    /// code, which maps the previous unit's outputs to its own.
    ///
    /// A weight that two units ask for by the same full name (see `VarBuilder::root`) is tied.
    ///
    /// # Errors
    /// If `build` fails, computes with a weight, or asks for a known name with another shape or dtype. The chain is
    /// then as it was.
    pub fn unit<F>(
        &mut self,
        name: &str,
        build: impl FnOnce(VarBuilder<'_>) -> Result<F>,
    ) -> Result<&mut Self>
    where
        F: Fn(&[Tensor], &Context<'_>) -> Result<Vec<Tensor>> + 'static,
    {
        let built = self.slots.record(self.dtype, &self.bridge, |vb| build(vb.pp(name)));
        let advice =
            "its constructor computes with a weight, which is not there yet; move that into `forward`";
        let (forward, params) =
            built.map_err(|error| storage::explain_absence(error, &format!("unit `{name}`: {advice}")))?;
        self.units.push(UnitSpec::new(name, params));
        self.forwards.push(Box::new(forward));
        Ok(self)
    }

    /// Adds a unit that applies a `Module` to the first tensor, and passes the others on.
    ///
    /// # Errors
    /// As for [`unit`](Self::unit).
    pub fn layer<M>(
        &mut self,
        name: &str,
        build: impl FnOnce(VarBuilder<'_>) -> Result<M>,
    ) -> Result<&mut Self>
    where
        M: Module + 'static,
    {
        self.unit(name, |vb| {
            let module = build(vb)?;
            Ok(move |inputs: &[Tensor], _: &Context<'_>| {
                let Some((first, rest)) = inputs.split_first() else {
                    candle_core::bail!("a layer needs an input")
                };
                Ok([&[module.forward(first)?], rest].concat())
            })
        })
    }

    /// The gradients of the tape's inputs, and the work that is left of those of `deferring`.
    fn run_backward(
        &self,
        tape: Tape,
        gradients: Vec<Option<Tensor>>,
        sink: &mut GradSink,
        deferring: Weights,
    ) -> anyhow::Result<(Vec<Option<Tensor>>, Option<Deferred>)> {
        let seeds = tape.outputs.iter().zip(&gradients);
        let seeds: Vec<_> =
            seeds.filter_map(|(output, gradient)| Some((output, gradient.as_ref()?))).collect();
        let (mut store, waiting) = with_frozen(self.slots.frozen(), || backward_deferring(&seeds, deferring))
            .map_err(|error| self.bridge.explain(error))?;
        let of_inputs = tape.inputs.iter().map(|input| store.remove(input).filter(|_| input.is_variable()));
        let of_inputs = of_inputs.map(|gradient| gradient.as_ref().map(Tensor::detach)).collect();
        for &key in store.get_ids() {
            if let (Some(id), Some(gradient)) = (self.slots.trainable(key), store.get_id(key)) {
                sink.put(id, self.bridge.take(gradient)?);
            }
        }
        let waiting: Vec<_> =
            waiting.into_iter().filter_map(|(key, sum)| Some((self.slots.trainable(key)?, sum))).collect();
        if waiting.is_empty() {
            return Ok((of_inputs, None));
        }
        let bridge = self.bridge.clone();
        let deferred = Deferred::new(move |sink| {
            for (id, sum) in waiting {
                if let Some(gradient) = sum.finish().map_err(|error| bridge.explain(error))? {
                    sink.put(id, bridge.take(&gradient)?);
                }
            }
            Ok(())
        });
        Ok((of_inputs, Some(deferred)))
    }
}

/// An output as the next unit's input: outside this unit's graph, and in memory that no weight shares.
/// A variable is how a tensor says that it wants a gradient.
fn cut(output: &Tensor, inputs: &[Tensor], training: bool) -> Result<Tensor> {
    if training && output.track_op() && output.dtype().is_float() {
        Ok(Var::from_tensor(&output.detach())?.into_inner())
    } else if inputs.iter().any(|input| input.id() == output.id()) {
        Ok(output.detach())
    } else {
        output.detach().force_contiguous()
    }
}

impl Model for Chain {
    type Tensor = Tensor;
    type Tape = Tape;

    fn params(&self) -> &[ParamSpec] {
        self.slots.specs()
    }

    fn units(&self) -> &[UnitSpec] {
        &self.units
    }

    fn attach(&mut self, device: &zero_partition::Device) -> anyhow::Result<()> {
        self.slots.declarations.check(self.slots.specs().len())?;
        self.bridge.attach(device)
    }

    fn install(&mut self, id: ParamId, full: Buffer) -> anyhow::Result<()> {
        self.bridge.fill(self.slots.tensor(id)?, full)
    }

    fn evict(&mut self, id: ParamId) -> anyhow::Result<Option<Buffer>> {
        self.bridge.empty(self.slots.tensor(id)?)
    }

    fn statistic(&self, id: ParamId) -> anyhow::Result<Buffer> {
        Ok(self.export(self.slots.tensor(id)?)?.buffer)
    }

    fn forward(
        &mut self,
        unit: usize,
        inputs: &[Tensor],
        context: &Context<'_>,
    ) -> anyhow::Result<(Vec<Tensor>, Option<Tape>)> {
        let advice = "it uses a weight that is not gathered; ask this unit's own `VarBuilder` for it, and keep no copy";
        let explain = |error| self.bridge.explain(storage::explain_absence(error, advice));
        // A float input is given on the CPU in case it needs a cast, and is still there if it needed none.
        let place = |input: &Tensor| match input.dtype().is_float() && input.device().is_cpu() {
            true => input.to_device(self.bridge.candle()),
            false => Ok(input.clone()),
        };
        let placed = inputs.iter().map(place).collect::<Result<Vec<_>>>();
        let run = |placed: Vec<_>| with_frozen(self.slots.frozen(), || self.forwards[unit](&placed, context));
        let outputs = placed.and_then(run).map_err(explain)?;
        let next = outputs.iter().map(|output| cut(output, inputs, context.is_training()));
        let next = next.collect::<Result<_>>().map_err(explain)?;
        let recorded = context.records() && outputs.iter().any(Tensor::track_op);
        Ok((next, recorded.then(|| Tape { inputs: inputs.to_vec(), outputs })))
    }

    fn backward(
        &mut self,
        tape: Tape,
        gradients: Vec<Option<Tensor>>,
        sink: &mut GradSink,
    ) -> anyhow::Result<Vec<Option<Tensor>>> {
        Ok(self.run_backward(tape, gradients, sink, Weights::default())?.0)
    }

    fn splits_backward(&self) -> bool {
        self.splits_backward
    }

    /// Defers the gradients of the weights that [`ops::linear`](crate::ops::linear), its adapter and
    /// [`ops::embedding`](crate::ops::embedding) were given as they are, not as views.
    fn backward_inputs(
        &mut self,
        tape: Tape,
        gradients: Vec<Option<Tensor>>,
        sink: &mut GradSink,
    ) -> anyhow::Result<(Vec<Option<Tensor>>, Option<Deferred>)> {
        self.run_backward(tape, gradients, sink, Weights::new(self.slots.tensors()))
    }

    fn set_trainable(&mut self, id: ParamId, trainable: bool) -> anyhow::Result<()> {
        self.slots.set_trainable(id, trainable)
    }

    fn dtype(&self, tensor: &Tensor) -> anyhow::Result<zero_partition::DType> {
        Ok(storage::our_dtype(tensor.dtype())?)
    }

    fn export(&self, tensor: &Tensor) -> anyhow::Result<Shaped> {
        let copy = tensor.detach().force_contiguous()?;
        Ok(Shaped::new(self.bridge.take(&copy)?, tensor.dims(), tensor.is_variable()))
    }

    fn import(&self, tensor: Shaped) -> anyhow::Result<Tensor> {
        self.bridge.adopt(tensor)
    }
}

impl fmt::Debug for Chain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.units.iter().map(UnitSpec::name)).finish()
    }
}
