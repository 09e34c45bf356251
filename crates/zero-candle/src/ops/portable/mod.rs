//! The ops as plain candle ops, for any device. They are the fused kernels' twins.
//!
//! A layer's matrix products run in the arguments' dtype, so that a GPU uses its half-precision units, which sum in
//! fp32. Attention is widened to fp32 first, because a score in the thousands has no fraction left in half precision.
//! So is everything else, because candle's own half-precision sums are made in half. Nothing here reads a value back
//! from the device. Arguments arrive detached, so no graph is built.

mod attention;
mod cross_entropy;
mod dropout;
mod elementwise;
mod embedding;
mod linear;
mod norm;
mod rope;
mod softmax;
mod squared_error;

pub(super) use attention::{backward as attention_backward, forward as attention};
use candle_core::{D, DType, Result, Tensor};
pub(super) use cross_entropy::{backward as cross_entropy_backward, forward as cross_entropy};
pub(super) use dropout::dropout;
pub(super) use elementwise::{add, cast, gelu, gelu_backward, swiglu, swiglu_backward, where_positive};
pub(super) use embedding::{backward as embedding_backward, forward as embedding};
pub(super) use linear::{backward_inputs as linear_backward_inputs, forward as linear, matrix_gradient};
pub(super) use norm::{backward as norm_backward, forward as norm};
pub(super) use rope::rotate as rope;
pub(super) use softmax::{backward as softmax_backward, forward as softmax};
pub(super) use squared_error::{backward as squared_error_backward, forward as squared_error};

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
