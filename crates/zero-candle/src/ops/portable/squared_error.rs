//! The sum of squared differences.

use candle_core::{Result, Tensor};

use super::{like, wide};

pub fn forward(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    (wide(a)? - wide(b)?)?.sqr()?.sum_all()
}

/// The gradient of `a`.
pub fn backward(a: &Tensor, b: &Tensor, upstream: &Tensor) -> Result<Tensor> {
    like(&(wide(a)? - wide(b)?)?.broadcast_mul(&(upstream * 2.0)?)?, a)
}
