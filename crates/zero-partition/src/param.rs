//! Parameters as they are declared, and the units that use them.

mod encoding;
mod sizes;

use std::collections::HashSet;

pub(crate) use encoding::Layout;
pub use encoding::{Encoding, Scales};
use zero_device::DType;

use crate::error::{Error, Result};
pub(crate) use crate::param_id::ParamId;

/// How a parameter starts when no file supplies it.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the fields are the distributions' usual ones")]
pub enum Init {
    /// Every element the same.
    Constant(f64),
    /// Uniform between two bounds.
    Uniform { low: f64, high: f64 },
    /// Gaussian.
    Normal { mean: f64, std: f64 },
    /// Made by the model's own code, so that only [`Model::initialiser`](crate::Model::initialiser) can fill it.
    Custom,
}

/// The declaration of a parameter. Its dtype is fixed here, and travels with every buffer of it.
///
/// ```
/// use zero_partition::{DType, Init, ParamSpec};
///
/// let base = ParamSpec::new("q.weight", [64, 32], DType::BF16).frozen();
/// let lora = ParamSpec::new("q.lora_a", [8, 32], DType::F32).init(Init::Normal { mean: 0.0, std: 0.02 });
/// assert_eq!((base.is_trainable(), lora.numel()), (false, 256));
/// ```
#[derive(Clone, Debug, PartialEq)]
pub struct ParamSpec {
    name: String,
    shape: Vec<usize>,
    dtype: DType,
    encoding: Option<Encoding>,
    trainable: bool,
    statistic: bool,
    pub(crate) optional: bool,
    pub(crate) group: Option<String>,
    pub(crate) init: Init,
}

impl ParamSpec {
    /// A trainable parameter of zeros, in the default optimizer group.
    pub fn new(name: impl Into<String>, shape: impl Into<Vec<usize>>, dtype: DType) -> Self {
        let (name, shape, init) = (name.into(), shape.into(), Init::Constant(0.0));
        Self {
            name,
            shape,
            dtype,
            encoding: None,
            trainable: true,
            statistic: false,
            optional: false,
            group: None,
            init,
        }
    }

    /// Keeps it from training. A frozen parameter may have any dtype, and costs only its shard.
    #[must_use]
    pub fn frozen(mut self) -> Self {
        self.trainable = false;
        self
    }

    /// Has a frozen float stored, offloaded and gathered in this [`Encoding`], which has an example. Gathers still give
    /// its own dtype. It cannot be edited or unfrozen.
    #[must_use]
    pub fn encoded(mut self, encoding: Encoding) -> Self {
        self.encoding = Some(encoding);
        self
    }

    /// Makes it state that the forward pass updates itself, such as a batch norm's running mean.
    ///
    /// It gets no gradient, and an engine keeps it whole on every rank. At each step all ranks take the values of
    /// the first, as under PyTorch's `DistributedDataParallel`, and those are what checkpoints hold. If they are
    /// not finite, the values of the step before stay.
    #[must_use]
    pub fn statistic(mut self) -> Self {
        self.statistic = true;
        self.frozen()
    }

    /// Allows it to get no gradient in the engine's first step, as an expert that no token chose.
    #[must_use]
    pub fn optional(mut self) -> Self {
        self.optional = true;
        self
    }

    /// Puts it in the optimizer group that [`Setup::group`](crate::Setup::group) defines under this name.
    #[must_use]
    pub fn group(mut self, name: impl Into<String>) -> Self {
        self.group = Some(name.into());
        self
    }

    /// Sets how an [`Initialiser`](crate::Initialiser) fills it.
    #[must_use]
    pub fn init(mut self, init: Init) -> Self {
        self.init = init;
        self
    }

    /// Gives it another dtype, where an adapter has proposed one.
    ///
    /// ```
    /// use zero_partition::{DType, ParamSpec};
    ///
    /// let proposed = ParamSpec::new("q.lora_a", [8, 32], DType::BF16);
    /// assert_eq!(proposed.with_dtype(DType::F32), ParamSpec::new("q.lora_a", [8, 32], DType::F32));
    /// ```
    #[must_use]
    pub fn with_dtype(mut self, dtype: DType) -> Self {
        self.dtype = dtype;
        self
    }

    /// Says whether it trains, for an adapter that follows a parameter's freezing and unfreezing.
    ///
    /// ```
    /// use zero_partition::{DType, ParamSpec};
    ///
    /// assert!(ParamSpec::new("w", [8], DType::F32).frozen().with_trainable(true).is_trainable());
    /// ```
    #[must_use]
    pub fn with_trainable(mut self, trainable: bool) -> Self {
        self.trainable = trainable;
        self
    }

    /// The name under which files hold it.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The shape of the whole parameter.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// How it is [stored](Self::encoded), if not in its own dtype.
    pub fn encoding(&self) -> Option<Encoding> {
        self.encoding
    }

    /// Elements in the whole parameter.
    pub fn numel(&self) -> usize {
        self.shape.iter().fold(1, |numel, &dim| numel.saturating_mul(dim))
    }

    /// Whether the optimizer updates it.
    pub fn is_trainable(&self) -> bool {
        self.trainable
    }

    /// Whether it is a [`statistic`](Self::statistic).
    pub fn is_statistic(&self) -> bool {
        self.statistic
    }

    /// Whether no step changes it.
    pub(crate) fn is_constant(&self) -> bool {
        !self.trainable && !self.statistic
    }

    pub(crate) fn error(&self, problem: impl Into<String>) -> Error {
        Error::Declaration { param: self.name.clone(), problem: problem.into() }
    }

    /// Refuses to write to a parameter that is encoded.
    pub(crate) fn check_editable(&self) -> Result<()> {
        self.encoding.map_or(Ok(()), |encoding| {
            Err(self.error(format!(
                "is stored as {encoding}, and an edit would quantise it twice; edit its source, or load it with no \
                 encoding"
            )))
        })
    }

    /// All that ranks must agree on.
    pub(crate) fn describe(&self) -> String {
        let shape: Vec<_> = self.shape.iter().map(usize::to_string).collect();
        let role = match (self.trainable, self.statistic) {
            (true, _) => "trainable",
            (_, true) => "a statistic",
            _ => "frozen",
        };
        let optional = if self.optional { ", optional" } else { "" };
        let group = self.group.as_ref().map(|group| format!(", group `{group}`")).unwrap_or_default();
        let encoding = self.encoding.map(|encoding| format!(" as {encoding}")).unwrap_or_default();
        format!("`{}` ({} {}{encoding}, {role}{optional}{group})", self.name, shape.join("×"), self.dtype)
    }
}

/// A step of the model's chain, such as an embedding, a block or a head. Its parameters are gathered together.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UnitSpec {
    name: String,
    params: Vec<ParamId>,
}

impl UnitSpec {
    /// A unit that computes with `params`. A tied weight is one id in two units.
    pub fn new(name: impl Into<String>, params: impl IntoIterator<Item = ParamId>) -> Self {
        let mut params: Vec<_> = params.into_iter().collect();
        params.sort_unstable();
        params.dedup();
        Self { name: name.into(), params }
    }

    /// The name used in messages.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its parameters, each once.
    pub fn params(&self) -> &[ParamId] {
        &self.params
    }
}

/// Far above any real model, and low enough that sums of sizes in bytes cannot overflow.
const MOST_ELEMENTS: usize = 1 << 50;

pub(crate) fn check(specs: &[ParamSpec]) -> Result<()> {
    let (mut names, mut elements) = (HashSet::new(), 0usize);
    for spec in specs {
        elements = elements.saturating_add(spec.numel());
        if elements > MOST_ELEMENTS {
            return Err(
                spec.error(format!("has shape {:?}, which no machine can hold; check the sizes", spec.shape))
            );
        }
        if !names.insert(&spec.name) {
            return Err(spec.error("is declared twice; to tie a weight, list one id in both units"));
        }
        if spec.trainable && spec.statistic {
            return Err(spec.error("is a statistic, which the forward pass updates; it cannot train too"));
        }
        if let Some(encoding) = spec.encoding {
            let problem = if !spec.is_constant() {
                Some("which only a frozen parameter can be; keep it frozen, or load it with no encoding")
            } else if !spec.dtype.is_trainable() {
                Some("which decodes only to fp32, fp16 or bf16; give it one of those")
            } else {
                encoding.problem(&spec.shape)
            };
            problem
                .map_or(Ok(()), |problem| Err(spec.error(format!("is stored as {encoding}, {problem}"))))?;
        }
        if spec.trainable && !spec.dtype.is_trainable() {
            return Err(spec.error(format!(
                "is {}, which cannot train; freeze it, or use fp32, fp16 or bf16",
                spec.dtype
            )));
        }
    }
    Ok(())
}
