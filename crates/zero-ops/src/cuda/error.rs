//! What can go wrong in an op on a GPU.

use cudarc::driver::DriverError;

/// A result with this module's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Arguments that do not fit each other, or a failure of the GPU.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message explains its variant and fields")]
pub enum Error {
    #[error("{op}: {problem}")]
    #[non_exhaustive]
    Argument { op: &'static str, problem: String },
    #[error(
        "GPU {ordinal} is out of memory: an op needs {:.1} MiB more; use more GPUs, recompute activations, or lower \
         the micro-batch size or the sequence length",
        *bytes as f64 / f64::from(1 << 20)
    )]
    #[non_exhaustive]
    OutOfMemory { ordinal: usize, bytes: usize },
    #[error(
        "cannot load cuBLAS: {cause}; put the folder of libcublas.so.12 or a later one on LD_LIBRARY_PATH"
    )]
    #[non_exhaustive]
    NoCublas { cause: String },
    #[error("cannot {action}: {cause}")]
    #[non_exhaustive]
    Cuda { action: String, cause: String },
}

impl Error {
    pub(super) fn driver(action: impl Into<String>, error: DriverError) -> Self {
        let text = error.error_string().map_or("unknown error".into(), |text| text.to_string_lossy());
        Self::Cuda { action: action.into(), cause: format!("{text} (CUDA error {})", error.0 as u32) }
    }
}
