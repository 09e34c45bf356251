//! Softmax over the last dimension.

use candle_core::{D, Result, Tensor};

use super::{like, wide};

/// The softmax, in fp32.
pub(super) fn probabilities(x: &Tensor) -> Result<Tensor> {
    let x = wide(x)?.contiguous()?;
    let powers = x.broadcast_sub(&x.max_keepdim(D::Minus1)?)?.exp()?;
    powers.broadcast_div(&powers.sum_keepdim(D::Minus1)?)
}

/// The fp32 gradient of the logits whose softmax is `p`, given the gradient `dp`.
pub(super) fn logit_gradient(p: &Tensor, dp: &Tensor) -> Result<Tensor> {
    let dp = wide(dp)?;
    p * dp.broadcast_sub(&(p * &dp)?.sum_keepdim(D::Minus1)?)?
}

pub fn forward(x: &Tensor) -> Result<Tensor> {
    like(&probabilities(x)?, x)
}

pub fn backward(x: &Tensor, dy: &Tensor) -> Result<Tensor> {
    like(&logit_gradient(&probabilities(x)?, dy)?, x)
}
