//! What can go wrong on a device.

use crate::DType;

/// A result with this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure to allocate or to compute.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message explains its variant and fields")]
pub enum Error {
    #[error("a buffer holds {found} where {wanted} is needed; cast it first")]
    WrongDType { wanted: DType, found: DType },
    #[error("a buffer has {found} elements where {wanted} are needed")]
    WrongLength { wanted: usize, found: usize },
    #[error("there is no arithmetic on {0}; use fp32, fp16 or bf16")]
    NoArithmetic(DType),
    #[error(
        "cannot allocate {len} {dtype} elements in host memory; use more machines or a smaller micro-batch"
    )]
    HostMemory { dtype: DType, len: usize },
}
