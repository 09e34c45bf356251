//! The ops on a CPU: vector kernels, and a packed matrix product, chosen at run time.
//!
//! Every kernel widens to fp32, computes, and rounds once. Threads share out results and never a sum, and
//! no order of operations depends on an address, so neither changes a bit.

pub(super) mod attention;
pub(super) mod cross_entropy;
pub(super) mod dropout;
pub(super) mod elementwise;
pub(super) mod embedding;
pub(super) mod gemm;
pub(super) mod linear;
pub(super) mod norm;
pub(super) mod rope;
mod scratch;
mod simd;
pub(super) mod softmax;
pub(super) mod squared_error;
mod tensor;
mod threads;
mod view;

pub(super) use simd::Cpu;
