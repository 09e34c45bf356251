//! What can go wrong on a device.

use crate::{DType, MemoryLimit};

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
    #[error("encoded blocks start at byte {start} of their buffer; start them on a multiple of 4")]
    #[non_exhaustive]
    MisalignedBlocks { start: usize },
    #[error("there is no arithmetic on {0}; use fp32, fp16 or bf16")]
    NoArithmetic(DType),
    #[error(
        "out of memory: cannot allocate {} of host memory for {len} {dtype} elements, and {}; allow more, or use \
         more machines, a smaller micro-batch or shorter sequences",
        mib(len.saturating_mul(dtype.size())), MemoryLimit::current()
    )]
    #[non_exhaustive]
    HostMemory { dtype: DType, len: usize },
    #[error("a buffer is on {found} where {wanted} is needed; upload or download it first")]
    #[non_exhaustive]
    WrongDevice { wanted: String, found: String },
    #[error(
        "the {kernel} kernel on {device} differs from its twin: it gave {what}; do not train on this device"
    )]
    #[non_exhaustive]
    WrongResult { device: String, kernel: &'static str, what: String },
    #[error("this program was built without CUDA; rebuild it with `--features cuda`, or use the CPU")]
    NoCuda,
    #[error(
        "there is no usable NVIDIA driver: {0}; install one, pass the GPUs to the container, or use the CPU"
    )]
    NoDriver(String),
    #[error("the NVIDIA driver supports CUDA {found}, and the kernels need {needed}; update the driver")]
    #[non_exhaustive]
    OldDriver { found: String, needed: String },
    #[error("the NVIDIA driver shows no GPU; check `nvidia-smi` and CUDA_VISIBLE_DEVICES, or use the CPU")]
    NoGpu,
    #[error(
        "there is no GPU {ordinal}: this process sees {count}, numbered from 0; check CUDA_VISIBLE_DEVICES"
    )]
    #[non_exhaustive]
    NoSuchGpu { ordinal: usize, count: usize },
    #[error(
        "{name} has compute capability {}.{}, and the kernels need {}.{}; use a newer GPU, or the CPU",
        found.0, found.1, needed.0, needed.1
    )]
    #[non_exhaustive]
    OldGpu { name: String, found: (i32, i32), needed: (i32, i32) },
    #[error(
        "GPU {ordinal} is out of memory: {}more is needed, and {} of {} is free; use more GPUs, recompute \
         activations, or lower `train_micro_batch_size_per_gpu`, `stage3_max_live_parameters` or \
         `stage3_prefetch_bucket_size` under ZeRO stage 3",
        wanted.map_or(String::new(), |wanted| mib(wanted) + " "), mib(*free), mib(*total)
    )]
    #[non_exhaustive]
    GpuMemory { ordinal: usize, wanted: Option<usize>, free: usize, total: usize },
    #[error("cannot {action}: {cause}")]
    #[non_exhaustive]
    Cuda { action: &'static str, cause: String },
    #[error("the GPU's work was abandoned: {0}")]
    Abandoned(String),
    #[error("this device already computes on another framework's stream; open a device for each framework")]
    Frameworks,
    #[error(
        "the framework's stream is a default one, or another GPU's; create one in this GPU's primary context"
    )]
    ForeignStream,
}

impl Error {
    /// The error for an allocation on the host that failed.
    pub fn host_memory(dtype: DType, len: usize) -> Self {
        Self::HostMemory { dtype, len }
    }
}

fn mib(bytes: usize) -> String {
    format!("{:.1} MiB", bytes as f64 / f64::from(1 << 20))
}
