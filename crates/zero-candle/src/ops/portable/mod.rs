//! The ops as plain candle ops, for any device. They are the host kernels' twins.
//!
//! Matrix products run in the arguments' dtype, so that a GPU uses its half-precision units, which sum in
//! fp32. Everything else is widened to fp32 first, because candle's own half-precision sums are not. Nothing
//! here reads a value back from the device. Arguments arrive detached, so no graph is built.

pub(super) mod attention;
pub(super) mod cross_entropy;
pub(super) mod dropout;
pub(super) mod elementwise;
pub(super) mod embedding;
pub(super) mod linear;
pub(super) mod norm;
pub(super) mod rope;
pub(super) mod softmax;
pub(super) mod squared_error;

use candle_core::{D, DType, Result, Tensor};

fn wide(x: &Tensor) -> Result<Tensor> {
    x.to_dtype(DType::F32)
}

/// As a contiguous matrix with the last dimension as columns.
fn rows(x: &Tensor) -> Result<Tensor> {
    x.contiguous()?.reshape(((), x.dim(D::Minus1)?))
}

/// With the shape and dtype of `other`.
fn like(x: &Tensor, other: &Tensor) -> Result<Tensor> {
    x.to_dtype(other.dtype())?.reshape(other.shape())
}

/// `value` at every index of `other`, without the memory.
fn filled(value: f64, other: &Tensor) -> Result<Tensor> {
    Tensor::zeros((), other.dtype(), other.device())?.affine(1.0, value)?.broadcast_as(other.shape())
}
