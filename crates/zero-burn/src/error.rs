//! What can go wrong between burn and a chain.

use burn::tensor::DType;

/// A result with this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure to list a unit, to load a module, or to take a tensor from a [`Value`](crate::Value).
///
/// Failures in training come from the engine, as a [`zero_partition::Error`].
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message explains its variant and fields")]
pub enum Error {
    #[error("unit `{unit}`: {problem}")]
    #[non_exhaustive]
    Unit { unit: String, problem: String },
    #[error("loading `{name}`: {cause:#}")]
    #[non_exhaustive]
    Load { name: String, cause: anyhow::Error },
    #[error(
        "a `Tensor<{rank}, {kind}>` was asked for, but the value is {dtype:?} of shape {shape:?}; \
         ask for its own rank and kind"
    )]
    #[non_exhaustive]
    Mismatch { rank: usize, kind: &'static str, dtype: DType, shape: Vec<usize> },
}
