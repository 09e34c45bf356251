//! The ops on a CPU: vector kernels, and a packed matrix product, chosen at run time. They are methods of [`Cpu`].
//!
//! Every kernel widens to fp32, computes, and rounds once, so its arguments may be any mix of fp32, bf16 and fp16.
//! Threads share out results and never a sum, and no order of operations depends on an address, so neither changes
//! a bit. Rayon's current pool says how many threads there may be.
//!
//! Every op fails with an [`Error`] if an argument is empty or does not fit the others, or if memory runs out.

mod attention;
mod cross_entropy;
mod dropout;
mod elementwise;
mod embedding;
mod error;
mod gelu;
mod gemm;
mod linear;
mod norm;
mod output;
mod product;
mod rope;
mod scratch;
mod simd;
mod softmax;
mod squared_error;
mod target;
mod threads;
mod view;

pub use attention::Attention;
pub use cross_entropy::{CrossEntropy, Pass};
pub use error::{Error, Result};
pub use linear::Linear;
pub use norm::Norm;
pub(crate) use product::Factor;
pub use rope::{Angles, Direction};
pub use simd::Cpu;
