//! What can go wrong in sharded training.

use std::path::{Path, PathBuf};

use zero_device::DType;

use crate::config::ConfigError;
use crate::param_id::ParamId;

/// A result with this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure to set up or to train.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message explains its variant and fields")]
pub enum Error {
    #[error(transparent)]
    Config(#[from] ConfigError),
    #[error(
        "ranks disagree on {what}: rank 0 has {first}, but rank {rank} has {other}; start all ranks alike"
    )]
    #[non_exhaustive]
    Disagreement { what: String, first: String, rank: usize, other: String },
    #[error("`{param}` {problem}")]
    #[non_exhaustive]
    Declaration { param: String, problem: String },
    #[error("{0}")]
    Layout(String),
    #[error("cannot load weights from {}: {problem}", path.display())]
    #[non_exhaustive]
    Load { path: PathBuf, problem: String },
    #[error("cannot write {}: {cause}", path.display())]
    #[non_exhaustive]
    Save { path: PathBuf, cause: std::io::Error },
    #[error("the checkpoint {} is damaged: {problem}; restore it from a copy, or remove it", path.display())]
    #[non_exhaustive]
    Damaged { path: PathBuf, problem: String },
    #[error("{} is not a checkpoint: {found}", path.display())]
    #[non_exhaustive]
    NotACheckpoint { path: PathBuf, found: String },
    #[error("cannot read {}: {cause}; nothing was changed, so try again once it can be read", path.display())]
    #[non_exhaustive]
    Unreadable { path: PathBuf, cause: std::io::Error },
    #[error(
        "the checkpoint {} has format version {version}, but this build reads up to {known}; upgrade",
        path.display()
    )]
    #[non_exhaustive]
    NewerFormat { path: PathBuf, version: u64, known: u64 },
    #[error("the checkpoint {} does not fit: {problem}", path.display())]
    #[non_exhaustive]
    Misfit { path: PathBuf, problem: String },
    #[error("rank {rank} could not {what}: {cause}; earlier checkpoints are unharmed")]
    #[non_exhaustive]
    Checkpointing { rank: usize, what: String, cause: String },
    #[error(
        "rank {rank} does not see the folder {} that rank 0 sees; put it on a file system that all ranks share",
        path.display()
    )]
    #[non_exhaustive]
    FolderNotShared { rank: usize, path: PathBuf },
    #[error("cannot offload to {}: {cause}; set `nvme_path` to a writable folder with room", path.display())]
    #[non_exhaustive]
    Offload { path: PathBuf, cause: std::io::Error },
    #[error("the shard of `{param}` is offloaded; gather or `read` the parameter instead")]
    #[non_exhaustive]
    Offloaded { param: String },
    #[error("{0:?} was never declared; an id is a position in the list of parameters")]
    UnknownParam(ParamId),
    #[error("`{param}` is held by another pipeline stage; use `read` to fetch it")]
    #[non_exhaustive]
    NotHeld { param: String },
    #[error(
        "`{param}` is frozen, so it has no gradient or optimizer state; declare it trainable, or unfreeze it"
    )]
    #[non_exhaustive]
    Frozen { param: String },
    #[error(
        "the gradient of `{param}` is {len} × {dtype}, but the parameter is {numel} × {declared}; make them match"
    )]
    #[non_exhaustive]
    GradientMismatch { param: String, len: usize, dtype: DType, numel: usize, declared: DType },
    #[error(
        "`{param}` got a gradient twice, or from a unit that does not list it; give one sum from each of its units"
    )]
    #[non_exhaustive]
    StrayGradient { param: String },
    #[error(
        "`{param}` is trainable, but got no gradient in its first step{}. Such a weight is unused, detached, or \
         behind an op with no backward: in candle, `softmax_last_dim`, `rms_norm`, `layer_norm`, their modules, \
         `rope`, `sdpa` and flash attention. Take those from `zero_candle::ops`, and freeze what should not train",
        if others.is_empty() { String::new() } else { format!(", nor did `{}`", others.join("`, `")) }
    )]
    #[non_exhaustive]
    NoGradient { param: String, others: Vec<String> },
    #[error(
        "the gradient of `{param}` is not finite even at the minimum loss scale of {scale}; \
         lower the learning rate, check the data, or train in bf16"
    )]
    #[non_exhaustive]
    ScaleAtMinimum { param: String, scale: f64 },
    #[error(
        "training has diverged: from step {first} on the gradients were not finite, first that of `{param}` \
         ({} step(s) in all); lower the learning rate or check the data, and start from an earlier checkpoint",
        last + 1 - first
    )]
    #[non_exhaustive]
    Diverged { param: String, first: u64, last: u64 },
    #[error(
        "the weights of `{param}` are not finite after step {step}; \
         lower the learning rate or the weight decay, and start from an earlier checkpoint"
    )]
    #[non_exhaustive]
    NonFiniteWeights { param: String, step: u64 },
    #[error(
        "element {index} of `{param}` is not finite in {dtype}: it is infinite, NaN or too large for that dtype; \
         use intact weights, or a dtype that holds them"
    )]
    #[non_exhaustive]
    NonFiniteSource { param: String, index: usize, dtype: DType },
    #[error(
        "none of the {steps} step(s) changed anything: their gradients were not finite, or they had no labels; \
         check the data and, in fp16, lower `initial_scale_power` or take more steps"
    )]
    #[non_exhaustive]
    NoProgress { steps: u64 },
    #[error("{cause} (on rank {rank})")]
    #[non_exhaustive]
    Peer { rank: usize, cause: String, bad_input: bool },
    #[error("rank {rank} cannot use its batch: {problem}")]
    #[non_exhaustive]
    Batch { rank: usize, problem: String },
    #[error(
        "the last unit, `{unit}`, must return an fp32 loss sum and any other fp32 sums, but returned {found}"
    )]
    #[non_exhaustive]
    NotALoss { unit: String, found: String },
    #[error(
        "unit `{unit}` gave another result when it was recomputed; \
         take randomness from the context's seed, and declare any state that it updates as a statistic"
    )]
    #[non_exhaustive]
    NotReplayable { unit: String },
    #[error(
        "gradients differ from finite differences: that of {}. Look in those units for an op with no backward or a \
         wrong one; in candle, `softmax_last_dim`, `rms_norm`, `layer_norm`, `rope`, `sdpa`, and `gelu` in fp16",
        faults.join("; that of ")
    )]
    #[non_exhaustive]
    WrongGradient { faults: Vec<String> },
    #[error("the adapter breaks the contract of `Model`: {problem}")]
    #[non_exhaustive]
    Contract { problem: String },
    #[error("{0}")]
    Misuse(&'static str),
    #[error("{during} failed: {cause:#}")]
    #[non_exhaustive]
    Callback { during: String, cause: anyhow::Error },
    #[error(transparent)]
    Comm(#[from] zero_comm::Error),
    #[error(transparent)]
    Device(#[from] zero_device::Error),
}

impl Error {
    /// Whether the cause lies in what was given (config, model, files, data) rather than in the run.
    pub fn is_bad_input(&self) -> bool {
        use Error::*;
        matches!(
            self,
            Config(_)
                | Disagreement { .. }
                | Declaration { .. }
                | Layout(_)
                | Load { .. }
                | Batch { .. }
                | Damaged { .. }
                | NotACheckpoint { .. }
                | NonFiniteSource { .. }
                | Peer { bad_input: true, .. }
                | NewerFormat { .. }
                | Misfit { .. }
                | FolderNotShared { .. }
        )
    }

    /// For `map_err` on user code. An error of ours that passed through it comes back as it was.
    pub(crate) fn callback(during: impl FnOnce() -> String) -> impl FnOnce(anyhow::Error) -> Self {
        |cause| cause.downcast().unwrap_or_else(|cause| Self::Callback { during: during(), cause })
    }
}

/// For `map_err`.
pub(crate) fn unwritable(path: &Path) -> impl FnOnce(std::io::Error) -> Error {
    |cause| Error::Save { path: path.to_owned(), cause }
}

/// For `map_err`.
pub(crate) fn unreadable(path: &Path) -> impl FnOnce(std::io::Error) -> Error {
    |cause| Error::Unreadable { path: path.to_owned(), cause }
}

/// Logs what must not go unseen. A program that has no subscriber gets it on stderr.
pub(crate) fn warn(message: &str) {
    if tracing::enabled!(tracing::Level::WARN) {
        tracing::warn!("{message}");
    } else {
        eprintln!("warning: {message}");
    }
}
