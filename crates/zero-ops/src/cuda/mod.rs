//! The ops on an NVIDIA GPU: our kernels, and cuBLAS for the large matrix products.
//!
//! - Every op queues its work on one stream and returns new [`Array`]s. None uploads anything or waits for the GPU.
//! - Arguments are fp32, bf16 or fp16, and not empty. Sums are made in fp32, in an order that the shapes fix, so an op
//!   repeats bit for bit.
//! - Ids, labels and document bounds are never read on the host. A bad id or label gives NaN.
//!
//! ```no_run
//! use zero_ops::cuda::{Kernels, Linear, View, cudarc};
//!
//! let stream = cudarc::driver::CudaContext::new(0)?.new_stream()?;
//! let kernels = Kernels::new(stream.clone())?;
//! let (x, weight) = (stream.clone_htod(&[1f32, 2.0])?, stream.clone_htod(&[3f32, 4.0, 5.0, 6.0])?);
//! let (y, _) = kernels.linear(&Linear::new(View::new(&x), View::new(&weight), 2))?;
//! assert_eq!(stream.clone_dtoh(&y.into_slice::<f32>()?)?, [11.0, 17.0]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![allow(unsafe_code)]

mod array;
mod attention;
pub(crate) mod blas;
mod check;
mod conv;
mod cross_entropy;
mod elementwise;
mod embedding;
mod error;
mod kernels;
mod linear;
mod matrix;
mod norm;
mod rope;

pub use array::{Array, View};
pub use attention::Attention;
pub use conv::Conv;
pub use cross_entropy::CrossEntropy;
pub use cudarc;
pub use error::{Error, Result};
pub use kernels::Kernels;
pub use linear::Linear;
pub use norm::Norm;
pub use rope::Rotation;
