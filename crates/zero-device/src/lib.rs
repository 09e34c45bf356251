//! Typed buffers, their pool, and the devices that compute on them.
//!
//! A [`Buffer`] is flat and carries its dtype. A [`Device`] allocates buffers and runs kernels on them.
//!
//! ```
//! use zero_device::{Buffer, DType, Device, bf16};
//!
//! let device = Device::host();
//! let half = device.cast(&Buffer::from_vec(vec![1.5f32, -2.0]), DType::BF16)?;
//! assert_eq!(half.to_vec::<bf16>()?, [bf16::from_f32(1.5), bf16::from_f32(-2.0)]);
//! # Ok::<(), zero_device::Error>(())
//! ```

mod buffer;
mod codec;
pub mod conformance;
#[cfg(feature = "cuda")]
pub mod cuda;
mod device;
mod error;
mod host;
mod jobs;
mod limit;
mod memory;
mod offloaded;
mod pool;
pub mod threads;

pub use buffer::{Buffer, View, ViewMut};
pub use codec::{DecodeJob, EncodeJob};
pub use device::Device;
pub use error::{Error, Result};
pub use zero_kernels::{Bool, Code, Codec, DType, Element, Slice, SliceMut, bf16, f16};
// The step's own kernels and offload.
pub use {
    jobs::{AdamJob, CopyJob, MomentumJob, SumJob, Survey},
    limit::MemoryLimit,
    offloaded::{Offloaded, Transfer},
    zero_kernels::{AdamStep, MomentumStep, SquareSum, with_element},
};
