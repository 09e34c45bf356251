//! The training ops that candle lacks: fused, differentiable, and right in half precision.
//!
//! - Every op takes fp32, bf16 and fp16, with any leading dimensions and any layout. Sums are made in fp32. A
//!   result too large for fp16 becomes infinite, which is how a loss scaler sees it.
//! - Only tensors that lead back to a variable get a gradient, in their own dtype.
//! - [`custom_op`] adds one of your own.
//! - No op keeps a copy of a weight, so a weight may be freed between forward and backward.
//! - [`Tensor::backward`](candle_core::Tensor::backward) works on them, but [`backward`] and [`backward_from`]
//!   spare every variable's gradient a slow addition.
//! - The arithmetic is `zero-ops`': vector kernels on a CPU, whose results do not depend on the number of threads,
//!   and fused kernels on a GPU with the feature `candle-cuda`. On other devices, and under
//!   [`Kernels::Portable`], the ops are made of plain candle ops.
//!
//! ```
//! use candle_core::{DType, Device, Tensor, Var};
//! use zero_candle::ops::{self, Lora};
//!
//! let cpu = Device::Cpu;
//! let x = Tensor::ones((1, 5, 16), DType::BF16, &cpu)?;
//! let frozen = Tensor::ones((32, 16), DType::BF16, &cpu)?;
//! let (a, b) = (Var::ones((4, 16), DType::F32, &cpu)?, Var::zeros((32, 4), DType::F32, &cpu)?);
//!
//! let y = ops::linear(&x, &frozen, None, Some(Lora::new(&a, &b, 2.0)))?;
//! let gradients = ops::backward(&y)?;
//! assert_eq!(y.dtype(), DType::BF16);
//! assert_eq!(gradients.get(&b).map(Tensor::dtype), Some(DType::F32));
//! assert!(gradients.get(&frozen).is_none());
//! # Ok::<(), candle_core::Error>(())
//! ```

mod attention;
mod check;
mod conv;
mod cross_entropy;
#[cfg(feature = "candle-cuda")]
mod cuda;
mod custom;
mod dropout;
mod elementwise;
mod embedding;
mod graph;
mod heap;
mod host;
mod input;
mod linear;
mod norm;
mod portable;
mod rope;
mod route;
mod self_check;
mod softmax;
mod squared_error;
#[cfg(test)]
mod tests;
mod tiles;

pub use attention::{Attention, attention, causal_attention, document_bounds, sequence_share};
pub use conv::conv2d;
pub use cross_entropy::{IGNORED_LABEL, cross_entropy};
pub use custom::custom_op;
pub use dropout::dropout;
pub use elementwise::{add, cast, gelu, relu, swiglu};
pub use embedding::{embedding, embedding_with_padding};
pub(crate) use graph::{Weights, backward_deferring, with_frozen};
pub use graph::{backward, backward_from, reshape};
pub use heap::keep_freed_memory;
pub use linear::{Lora, linear};
pub use norm::{layer_norm, rms_norm};
pub use rope::{Rope, rope};
pub use route::{Kernels, set_kernels, with_portable};
pub use self_check::check_kernels;
pub use softmax::softmax;
pub use squared_error::squared_error;
pub use tiles::in_tiles;
pub use zero_ops::Gelu;
