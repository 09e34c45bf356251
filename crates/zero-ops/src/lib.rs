//! Matrix products and training ops on plain views, for the host and CUDA.
//!
//! The ops know no framework and keep no graph. Each takes contiguous, row-major elements with their dtype, and
//! returns new ones; each has a backward function beside it. [`host::Cpu`] runs them on a CPU, and with the
//! feature `cuda`, `cuda::Kernels` runs them on a GPU.
//!
//! ```
//! use zero_ops::Slice;
//! use zero_ops::host::{Cpu, Linear};
//!
//! let (x, weight) = ([1f32, 2.0], [3f32, 4.0, 5.0, 6.0]);
//! let (cpu, layer) = (Cpu::detect(), Linear::new(Slice::new(&x), Slice::new(&weight), 2));
//! let (y, _) = cpu.linear(&layer)?;
//! assert_eq!(y.as_slice::<f32>()?, [11.0, 17.0]);
//!
//! let only_x = [true, false, false, false, false];
//! let [dx, ..] = cpu.linear_backward(&layer, None, Slice::new(&[1f32, 1.0]), only_x)?;
//! assert_eq!(dx.expect("it was asked for").as_slice::<f32>()?, [8.0, 10.0]);
//! # Ok::<(), zero_ops::host::Error>(())
//! ```

#[cfg(feature = "cuda")]
pub mod cuda;
pub mod gemm;
pub mod host;
mod mask;

pub use mask::Mask;
pub use zero_device::{Buffer, DType, Slice};

/// The two forms of GELU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Gelu {
    /// `x Φ(x)`, with the normal distribution's `Φ`. PyTorch's default.
    Erf,
    /// `x (1 + tanh(√(2/π) (x + 0.044715 x³))) / 2`. PyTorch's `approximate="tanh"`.
    Tanh,
}
