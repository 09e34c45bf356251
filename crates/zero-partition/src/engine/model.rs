//! What a framework's adapter gives the engine.

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};

use zero_comm::Comm;
use zero_device::{Buffer, DType, Device};

use super::batch::SideData;
use crate::param::{ParamId, ParamSpec, UnitSpec};
use crate::source::{Initialiser, Source};
use crate::topology::{Axis, Topology};

/// A tensor outside any framework.
#[derive(Debug)]
#[non_exhaustive]
pub struct Shaped {
    /// The elements, row-major, on the host or on the engine's device.
    pub buffer: Buffer,
    /// The dimensions.
    pub shape: Vec<usize>,
    /// Whether a backward pass wants its gradient.
    pub differentiable: bool,
}

impl Shaped {
    /// A tensor with these elements and dimensions.
    pub fn new(buffer: Buffer, shape: impl Into<Vec<usize>>, differentiable: bool) -> Self {
        Self { buffer, shape: shape.into(), differentiable }
    }
}

/// What a unit's forward pass is told besides its inputs.
#[derive(Debug)]
pub struct Context<'a, T> {
    pub(super) side: &'a SideData<T>,
    /// `None` where the rank computes alone.
    pub(super) groups: Option<Groups<'a>>,
    pub(crate) training: bool,
    pub(crate) records: bool,
    pub(crate) replay: bool,
    pub(crate) seed: u64,
}

/// The groups that a unit may ask for, and a note that one has.
#[derive(Debug)]
pub(super) struct Groups<'a> {
    pub topology: &'a Topology,
    pub asked: &'a AtomicBool,
}

impl<T> Context<'_, T> {
    /// The micro-batch's side data, such as labels and masks, exactly as given.
    pub fn labels(&self) -> &[T] {
        &self.side.labels
    }

    /// The side data that [`MicroBatch::side`](crate::MicroBatch::side) gave this name, if it gave any.
    ///
    /// ```
    /// fn scale(x: f32, context: &zero_partition::Context<f32>) -> f32 {
    ///     context.side("temperature").map_or(x, |temperature| x / temperature)
    /// }
    /// let batch = zero_partition::MicroBatch::new(1.0).input("x", 3.0f32).side("temperature", 0.7);
    /// ```
    pub fn side(&self, name: &str) -> Option<&T> {
        self.side.named.get(name)
    }

    /// The ranks that run this unit on this micro-batch together along `axis`, or `None` if this rank is alone.
    ///
    /// They run the same passes in the same order, replays included, so a unit may make collective calls on the
    /// group. For those of its backward pass, it keeps a clone in its tape.
    pub fn group(&self, axis: Axis) -> Option<&Comm> {
        let Groups { topology, asked } = self.groups.as_ref()?;
        asked.store(true, Ordering::Relaxed);
        topology.group(axis)
    }

    /// Whether this is training, where dropout applies.
    pub fn is_training(&self) -> bool {
        self.training
    }

    /// Whether a backward pass will follow, so that a tape is wanted.
    pub fn records(&self) -> bool {
        self.records
    }

    /// Whether this repeats an earlier pass, so that it must have no effects outside the model.
    pub fn is_replay(&self) -> bool {
        self.replay
    }

    /// The only randomness that a unit may use. It depends on the job's seed, the step, the micro-batch's place
    /// in the global batch and the unit, and so not on the number of ranks. The ranks of a [group](Self::group) have
    /// the same seed, so draw by an element's place in the whole sample.
    pub fn seed(&self) -> u64 {
        self.seed
    }
}

/// Collects the parameters' gradients of one backward pass.
#[derive(Debug)]
pub struct GradSink(pub(crate) Vec<(ParamId, Buffer)>);

impl GradSink {
    /// Hands over the whole gradient of one of the unit's trainable parameters, in the parameter's dtype.
    /// Leave out a parameter that the pass did not use.
    pub fn put(&mut self, id: ParamId, gradient: Buffer) {
        self.0.push((id, gradient));
    }
}

/// The work that [`Model::backward_inputs`] leaves for later: the rest of a unit's parameters' gradients.
///
/// It runs with the unit's parameters evicted, so it owns all that it reads.
///
/// ```
/// use zero_partition::{Buffer, Deferred, ParamId};
///
/// let (x, dy) = (2.0f32, 0.5); // of y = w × x
/// let weight_gradient = Deferred::new(move |sink| {
///     sink.put(ParamId::new(0), Buffer::from_vec(vec![x * dy]));
///     Ok(())
/// });
/// ```
#[must_use = "the gradients that it would give are otherwise lost"]
pub struct Deferred(Box<DeferredWork>);

type DeferredWork = dyn FnOnce(&mut GradSink) -> anyhow::Result<()>;

impl Deferred {
    /// `work` hands over the gradients that the first half of the pass left out.
    pub fn new(work: impl FnOnce(&mut GradSink) -> anyhow::Result<()> + 'static) -> Self {
        Self(Box::new(work))
    }

    /// Does the work.
    ///
    /// # Errors
    /// If the work fails.
    pub fn run(self, sink: &mut GradSink) -> anyhow::Result<()> {
        (self.0)(sink)
    }
}

impl fmt::Debug for Deferred {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Deferred")
    }
}

/// A model as a chain of units, whose weights come and go.
///
/// The engine installs a unit's parameters before its forward and its backward pass, and may evict them in
/// between. Any number of tensors of any dtype flow from one unit to the next. For a loss, the last unit returns
/// its fp32 sum over the micro-batch, then any other fp32 sums to report.
///
/// An error from any method ends the job on all ranks, and is reported with the unit or parameter that it concerns.
///
/// This is a whole adapter, for a "framework" of one number. [`check_model`](crate::testing::check_model) holds it
/// to the contract.
///
/// ```
/// use anyhow::{Context as _, Result};
/// use zero_partition::{Buffer, Context, DType, GradSink, Init, MicroBatch, Model, ParamId, ParamSpec, Shaped, UnitSpec};
///
/// /// The loss is (w × x)².
/// struct Square {
///     params: [ParamSpec; 1],
///     units: [UnitSpec; 1],
///     w: Option<Buffer>,
/// }
///
/// impl Square {
///     fn w(&self) -> Result<f32> {
///         Ok(self.w.as_ref().context("`w` is evicted")?.as_slice::<f32>()?[0])
///     }
/// }
///
/// impl Model for Square {
///     type Tensor = f32;
///     type Tape = f32; // the input, and no copy of the weight
///
///     fn params(&self) -> &[ParamSpec] {
///         &self.params
///     }
///     fn units(&self) -> &[UnitSpec] {
///         &self.units
///     }
///     fn install(&mut self, _: ParamId, full: Buffer) -> Result<()> {
///         self.w = Some(full);
///         Ok(())
///     }
///     fn evict(&mut self, _: ParamId) -> Result<Option<Buffer>> {
///         Ok(self.w.take())
///     }
///     fn forward(&mut self, _: usize, x: &[f32], context: &Context<f32>) -> Result<(Vec<f32>, Option<f32>)> {
///         Ok((vec![(self.w()? * x[0]).powi(2)], context.records().then_some(x[0])))
///     }
///     fn backward(&mut self, x: f32, dy: Vec<Option<f32>>, sink: &mut GradSink) -> Result<Vec<Option<f32>>> {
///         let dw = dy[0].unwrap_or(0.0) * 2.0 * self.w()? * x * x;
///         sink.put(ParamId::new(0), Buffer::from_vec(vec![dw]));
///         Ok(Vec::new())
///     }
///     fn dtype(&self, _: &f32) -> Result<DType> {
///         Ok(DType::F32)
///     }
///     fn export(&self, x: &f32) -> Result<Shaped> {
///         Ok(Shaped::new(Buffer::from_vec(vec![*x]), [], false))
///     }
///     fn import(&self, x: Shaped) -> Result<f32> {
///         Ok(x.buffer.as_slice::<f32>()?[0])
///     }
/// }
///
/// let params = [ParamSpec::new("w", [1], DType::F32).init(Init::Constant(0.5))];
/// let build = || Ok(Square { params: params.clone(), units: [UnitSpec::new("square", [ParamId::new(0)])], w: None });
/// zero_partition::testing::check_model(build, |index| Ok(MicroBatch::new(1.0).input("x", 1.0 + index as f32)))?;
/// # anyhow::Ok(())
/// ```
pub trait Model {
    /// The framework's tensor, cheap to clone.
    type Tensor: Clone;
    /// What one unit keeps for its backward pass.
    type Tape;

    /// All parameters; a [`ParamId`] is a position here.
    fn params(&self) -> &[ParamSpec];

    /// The chain, in forward order.
    fn units(&self) -> &[UnitSpec];

    /// The first weights under `seed`, unless [`Setup::weights`](crate::Setup::weights) supplies others. They must
    /// not depend on the ranges that are asked for. Only a model that declares [`Init::Custom`](crate::Init::Custom)
    /// needs its own.
    fn initialiser(&self, seed: u64) -> Box<dyn Source> {
        Box::new(Initialiser::new(seed))
    }

    /// Tells the model, before any other call, where the engine's buffers live.
    fn attach(&mut self, device: &Device) -> anyhow::Result<()> {
        let _ = device;
        Ok(())
    }

    /// Adopts or copies a whole, flattened parameter.
    fn install(&mut self, id: ParamId, full: Buffer) -> anyhow::Result<()>;

    /// Frees an installed parameter. An adopted buffer is returned, and goes back to the pool.
    fn evict(&mut self, id: ParamId) -> anyhow::Result<Option<Buffer>>;

    /// A copy of the present values of an installed [`statistic`](ParamSpec::statistic). Only a model that
    /// declares one needs this. Around a [replay](Context::is_replay) the engine installs such copies, so that it
    /// starts from the values that the first pass found, and leaves no trace.
    fn statistic(&self, id: ParamId) -> anyhow::Result<Buffer> {
        let _ = id;
        anyhow::bail!("this adapter does not support running statistics; declare the parameter frozen")
    }

    /// Tells the model, between passes, that a parameter which it declared trainable was frozen or unfrozen. The
    /// engine drops a frozen parameter's gradient anyway, so this only lets the adapter save computing it. One that
    /// does so makes [`params`](Self::params) follow.
    fn set_trainable(&mut self, id: ParamId, trainable: bool) -> anyhow::Result<()> {
        let _ = (id, trainable);
        Ok(())
    }

    /// Whether a tape survives the eviction of its unit's parameters. If not, the engine recomputes each unit.
    fn evicts_under_tape(&self) -> bool {
        true
    }

    /// Runs a unit. It returns a tape if the context [records](Context::records) and an output is differentiable.
    #[allow(clippy::type_complexity)]
    fn forward(
        &mut self,
        unit: usize,
        inputs: &[Self::Tensor],
        context: &Context<'_, Self::Tensor>,
    ) -> anyhow::Result<(Vec<Self::Tensor>, Option<Self::Tape>)>;

    /// Turns the gradients of a unit's outputs into those of its parameters and, returned, of its inputs.
    /// `None`, or the list's end, stands for no gradient.
    fn backward(
        &mut self,
        tape: Self::Tape,
        gradients: Vec<Option<Self::Tensor>>,
        sink: &mut GradSink,
    ) -> anyhow::Result<Vec<Option<Self::Tensor>>>;

    /// Whether [`backward_inputs`](Self::backward_inputs) leaves work for later. If not, a zero-bubble schedule
    /// runs whole backward passes, and gains nothing. It must be the same on all ranks.
    fn splits_backward(&self) -> bool {
        false
    }

    /// Like [`backward`](Self::backward), but leaves for later what only the parameters' gradients need, so that the
    /// stage before this one can start sooner. Each parameter's gradient is handed over once, now or later, with the
    /// bits that `backward` gives it.
    #[allow(clippy::type_complexity)]
    fn backward_inputs(
        &mut self,
        tape: Self::Tape,
        gradients: Vec<Option<Self::Tensor>>,
        sink: &mut GradSink,
    ) -> anyhow::Result<(Vec<Option<Self::Tensor>>, Option<Deferred>)> {
        Ok((self.backward(tape, gradients, sink)?, None))
    }

    /// A tensor's dtype.
    fn dtype(&self, tensor: &Self::Tensor) -> anyhow::Result<DType>;

    /// A copy of a tensor, to cast, compare or send.
    fn export(&self, tensor: &Self::Tensor) -> anyhow::Result<Shaped>;

    /// Undoes [`export`](Self::export).
    fn import(&self, tensor: Shaped) -> anyhow::Result<Self::Tensor>;
}
