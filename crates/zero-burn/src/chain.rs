//! burn modules as a sharded [`Model`].
//!
//! A unit keeps its module without weights. Each pass fills a clone of it, so nothing outlives the pass but its
//! tape. burn's graph holds its own handles on weights, which is why tapes cannot be kept and units are recomputed.

use std::collections::HashMap;
use std::fmt;
use std::rc::Rc;

use anyhow::{Context as _, Result, ensure};
use burn::module::{Module, ParamId as BurnId};
use burn::tensor::kind::Autodiff;
use burn::tensor::{Device, FloatDType, Tensor};
use xxhash_rust::xxh3::xxh3_64_with_seed;
use zero_partition::{self as zero, Buffer, GradSink, Model, ParamId, ParamSpec, Shaped, Source, UnitSpec};

use crate::guard::{caught, seeded};
use crate::initialiser::{FromModules, Recipe, Recipes};
use crate::slots::Slots;
use crate::storage::{into_buffer, into_value, our_dtype};
use crate::tape::{Tape, leaf};
use crate::{Error, Value, walk};

/// What a unit's forward code is told besides its inputs: labels, mode and seed.
pub type Context<'a> = zero_partition::Context<'a, Value>;

type Weights = HashMap<BurnId, Value>;

/// Runs a module with these weights. If asked, it leaves in their place what the module holds afterwards.
type Forward = Box<dyn Fn(&mut Weights, &[Value], &Context<'_>, bool) -> Result<Vec<Value>>>;

struct Block {
    params: Vec<(BurnId, ParamId)>,
    forward: Forward,
}

/// A model as a chain of burn modules, to hand to [`Setup::engine`](zero_partition::Setup::engine) or to a
/// pipeline.
///
/// Modules are built as usual, and mean what they mean in burn: they start from their own initialisers, a frozen
/// parameter stays frozen, a `RunningState` is a statistic, and clones of one `Param` are tied. Their weights have
/// memory only while their unit runs.
///
/// The [crate's example](crate) trains one.
pub struct Chain {
    dtype: FloatDType,
    /// Without autodiff.
    device: Device,
    engine: zero::Device,
    slots: Slots,
    recipes: Recipes,
    units: Vec<UnitSpec>,
    blocks: Vec<Block>,
}

impl Chain {
    /// An empty chain on `device`, whose floating-point weights have `dtype` unless [`declare`](Self::declare)
    /// gives them another. It turns autodiff on by itself.
    pub fn new(dtype: FloatDType, device: &Device) -> Self {
        Self {
            dtype,
            device: device.clone().without_autodiff(),
            engine: zero::Device::host(),
            slots: Slots::default(),
            recipes: Recipes::new(),
            units: Vec::new(),
            blocks: Vec::new(),
        }
    }

    /// Changes the dtype for later units, such as a head in fp32. burn never promotes, so they cast their inputs.
    pub fn set_dtype(&mut self, dtype: FloatDType) -> &mut Self {
        self.dtype = dtype;
        self
    }

    /// Has `declare` adjust each weight of later units: to freeze it, make it optional, put it in an optimizer
    /// group, start it otherwise than its module does, or give a floating-point one another dtype. It sees a tied
    /// weight once, under its first name.
    ///
    /// Call it before adding the units. Several calls apply in order. It is an error if a call comes after the last
    /// weight, or comes between units and would undo an earlier one.
    ///
    /// ```
    /// # use burn::{prelude::Device, tensor::FloatDType};
    /// let mut chain = zero_burn::Chain::new(FloatDType::F32, &Device::flex());
    /// chain.declare(|spec| if spec.name().contains("experts") { spec.optional() } else { spec });
    /// ```
    ///
    /// Here fp32 adapters train on a bf16 base. burn adds them to the base in their own dtype, so the layer's
    /// input and bias are fp32 too.
    ///
    /// ```
    /// # use burn::module::Lora;
    /// # use burn::nn::LinearConfig;
    /// # use burn::{prelude::*, tensor::FloatDType};
    /// # use zero_partition::{DType, Model};
    /// let mut chain = zero_burn::Chain::new(FloatDType::BF16, &Device::flex());
    /// chain.declare(|spec| if spec.name().ends_with(".weight") { spec } else { spec.with_dtype(DType::F32) });
    /// let build = |device: &Device| LinearConfig::new(8, 8).init(device).apply_lora(Lora::new(2, 4.0));
    /// chain.layer("query", build, |query, x: Tensor<2>| {
    ///     query.forward(x.cast(FloatDType::F32)).cast(FloatDType::BF16)
    /// })?;
    /// assert!(chain.params().iter().all(|spec| !spec.is_trainable() || spec.dtype() == DType::F32));
    /// # anyhow::Ok(())
    /// ```
    pub fn declare(&mut self, declare: impl Fn(ParamSpec) -> ParamSpec + Send + Sync + 'static) -> &mut Self {
        self.slots.declarations.push(self.slots.specs().len(), declare);
        self
    }

    /// Adds a unit. `build` makes its module, whose parameters are named by their paths under the prefix `name`.
    /// `forward` gets that module with its weights, and maps the previous unit's outputs to its own.
    ///
    /// `build` runs now, and again when first weights are drawn. Both closures run with burn's random generator
    /// seeded, so dropout needs no care.
    ///
    /// Values that are drawn now and kept ignore [`Setup::seed`](zero_partition::Setup::seed): their seed comes from
    /// `name` alone. That happens to a module made outside `build` if `apply_lora` or a column-major layout forces
    /// its weights, and to whatever you draw between this call and the next. So make modules inside `build`.
    ///
    /// ```
    /// use burn::nn::{Embedding, EmbeddingConfig};
    /// # use burn::{prelude::Device, tensor::FloatDType};
    /// # use zero_partition::Model;
    /// # let device = Device::flex();
    /// let mut chain = zero_burn::Chain::new(FloatDType::F32, &device);
    /// let embedding = EmbeddingConfig::new(100, 8).init(&device);
    /// let tied = embedding.weight.clone();
    /// chain.layer("embedding", move |_| embedding.clone(), Embedding::forward)?;
    /// chain.unit("head", move |_| tied.clone(), |table, x, _| {
    ///     Ok(vec![x[0].float::<3>()?.matmul(table.val().transpose().unsqueeze()).into()])
    /// })?;
    /// assert_eq!(chain.params().len(), 1);
    /// # anyhow::Ok(())
    /// ```
    ///
    /// # Errors
    /// If `build` panics, a weight is quantised, `declare` changes what it may not, or a tied weight differs from its
    /// first use in shape, dtype or whether it trains. The chain is then as it was.
    pub fn unit<M: Module + 'static>(
        &mut self,
        name: &str,
        build: impl Fn(&Device) -> M + 'static,
        forward: impl Fn(&M, &[Value], &Context<'_>) -> Result<Vec<Value>> + 'static,
    ) -> Result<&mut Self, Error> {
        let (device, prefix) = (self.device.clone().autodiff(), name.to_owned());
        let survey = move || walk::survey(build(&device), &prefix);
        let declare = || {
            let (found, blank) = survey();
            Ok((blank.valid(), self.slots.add(&found, self.dtype)?))
        };
        // Declaring can draw weights that are kept, so no two units may share a seed, even under one name.
        let namesakes = self.units.iter().filter(|unit| unit.name() == name).count();
        let key = xxh3_64_with_seed(name.as_bytes(), namesakes as u64);
        let (blank, params) = seeded(&self.device, key, declare)
            .map_err(|problem| Error::Unit { unit: name.to_owned(), problem: format!("{problem:#}") })?;

        let recipe = Rc::new(Recipe { unit: name.to_owned(), key, build: Box::new(move || survey().0) });
        for (_, id) in &params {
            self.recipes
                .entry(self.slots.specs()[id.index()].name().to_owned())
                .or_insert_with(|| recipe.clone());
        }
        let forward: Forward = Box::new(move |weights, inputs, context, read_back| {
            // Either gives the clone a `RunningState` of its own.
            let module = if context.is_training() { blank.clone().train() } else { blank.valid() };
            let module = walk::fill(module, weights)?;
            let outputs = forward(&module, inputs, context)?;
            if read_back {
                *weights = walk::read(&module);
            }
            Ok(outputs)
        });
        self.units.push(UnitSpec::new(name, params.iter().map(|param| param.1)));
        self.blocks.push(Block { params, forward });
        Ok(self)
    }

    /// Adds a unit that applies `forward`, such as `Linear::forward::<2>`, to the first tensor, and passes the
    /// others on.
    ///
    /// # Errors
    /// As for [`unit`](Self::unit).
    pub fn layer<M, const IN: usize, const OUT: usize, K, L>(
        &mut self,
        name: &str,
        build: impl Fn(&Device) -> M + 'static,
        forward: impl Fn(&M, Tensor<IN, K>) -> Tensor<OUT, L> + 'static,
    ) -> Result<&mut Self, Error>
    where
        M: Module + 'static,
        K: Autodiff + 'static,
        L: Autodiff + 'static,
    {
        self.unit(name, build, move |module, inputs, _| {
            let (first, rest) = inputs.split_first().context("a layer needs an input")?;
            Ok([&[forward(module, first.tensor()?).into()], rest].concat())
        })
    }

    fn adopt(&self, buffer: Buffer, shape: &[usize]) -> Result<Value> {
        caught(|| into_value(self.engine.download(buffer)?, shape, &self.device))
    }
}

impl Model for Chain {
    type Tensor = Value;
    type Tape = Tape;

    fn params(&self) -> &[ParamSpec] {
        self.slots.specs()
    }

    fn units(&self) -> &[UnitSpec] {
        &self.units
    }

    /// The modules' own initialisers, each under a seed that comes from its parameter's name.
    fn initialiser(&self, seed: u64) -> Box<dyn Source> {
        Box::new(FromModules::new(seed, self.device.clone(), self.recipes.clone()))
    }

    fn attach(&mut self, device: &zero::Device) -> Result<()> {
        self.slots.declarations.check(self.slots.specs().len())?;
        self.engine = device.clone();
        Ok(())
    }

    fn install(&mut self, id: ParamId, full: Buffer) -> Result<()> {
        // Loading is over, and a recipe that has captured a `Param` would keep all of it.
        self.recipes.clear();
        let spec = self.slots.spec(id)?;
        ensure!(full.dtype() == spec.dtype(), "{full:?} is not {}", spec.dtype());
        let value = self.adopt(full, spec.shape())?;
        Ok(self.slots.set(id, Some(value))?)
    }

    fn evict(&mut self, id: ParamId) -> Result<Option<Buffer>> {
        self.slots.set(id, None)?;
        // It was only lent, and finds its own way to the pool.
        Ok(None)
    }

    fn statistic(&self, id: ParamId) -> Result<Buffer> {
        into_buffer(self.slots.get(id)?.clone(), self.slots.spec(id)?.dtype())
    }

    fn set_trainable(&mut self, id: ParamId, trainable: bool) -> Result<()> {
        Ok(self.slots.set_trainable(id, trainable)?)
    }

    fn evicts_under_tape(&self) -> bool {
        false
    }

    fn forward(
        &mut self,
        unit: usize,
        inputs: &[Value],
        context: &Context<'_>,
    ) -> Result<(Vec<Value>, Option<Tape>)> {
        let Block { params, forward } = &self.blocks[unit];
        let spec = |id: ParamId| &self.slots.specs()[id.index()];
        let (training, records) = (context.is_training(), context.records());
        let enter = |value: &Value, differentiable: bool| {
            let value = if training { leaf(value, records && differentiable) } else { value.plain() };
            Value { differentiable: Some(differentiable), ..value }
        };
        let inputs: Vec<_> = inputs.iter().map(|input| enter(input, input.is_differentiable())).collect();
        let weights =
            params.iter().map(|&(_, id)| Ok((id, enter(self.slots.get(id)?, spec(id).is_trainable()))));
        let weights = weights.collect::<Result<Vec<_>>>()?;
        let moving: Vec<_> = params
            .iter()
            .filter(|param| training && !context.is_replay() && spec(param.1).is_statistic())
            .collect();

        let mut held: Weights =
            params.iter().zip(&weights).map(|(param, weight)| (param.0, weight.1.clone())).collect();
        let outputs = seeded(&self.device, context.seed(), || {
            forward(&mut held, &inputs, context, !moving.is_empty())
        })?;
        for (burn_id, id) in moving {
            self.slots.set(*id, held.remove(burn_id))?;
        }

        // With no graph to ask, any new float may depend on whatever is differentiable.
        let reached =
            inputs.iter().chain(weights.iter().map(|weight| &weight.1)).any(Value::is_differentiable);
        let cut = |output: &Value| {
            let guess = || output.differentiable.unwrap_or(reached && output.dtype().is_float());
            let differentiable = if records { output.tracked().is_some() } else { training && guess() };
            Value { differentiable: Some(differentiable), ..output.plain() }
        };
        let next: Vec<_> = outputs.iter().map(cut).collect();
        let recorded = records && next.iter().any(Value::is_differentiable);
        Ok((next, recorded.then_some(Tape { weights, inputs, outputs })))
    }

    fn backward(
        &mut self,
        tape: Tape,
        gradients: Vec<Option<Value>>,
        sink: &mut GradSink,
    ) -> Result<Vec<Option<Value>>> {
        caught(|| tape.backward(gradients, sink))
    }

    fn dtype(&self, tensor: &Value) -> Result<zero::DType> {
        our_dtype(tensor.dtype())
    }

    fn export(&self, tensor: &Value) -> Result<Shaped> {
        let buffer = into_buffer(tensor.plain(), self.dtype(tensor)?)?;
        Ok(Shaped::new(buffer, tensor.shape(), tensor.is_differentiable()))
    }

    fn import(&self, tensor: Shaped) -> Result<Value> {
        Ok(Value { differentiable: Some(tensor.differentiable), ..self.adopt(tensor.buffer, &tensor.shape)? })
    }
}

impl fmt::Debug for Chain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.units.iter().map(UnitSpec::name)).finish()
    }
}
