//! Ops in which each result depends on one element of each argument.

use candle_core::{DType, Result, Tensor};

use super::{filled, like, wide};

pub fn cast(x: &Tensor, dtype: DType) -> Result<Tensor> {
    // Not every GPU converts between the two half types directly.
    wide(x)?.to_dtype(dtype)
}

pub fn add(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    a + b
}

/// `value` where `test` is positive or NaN, and zero elsewhere.
pub fn where_positive(test: &Tensor, value: &Tensor) -> Result<Tensor> {
    let zero = filled(0.0, value)?;
    test.le(&zero)?.where_cond(&zero, value)
}

fn sigmoid(x: &Tensor) -> Result<Tensor> {
    (x.neg()?.exp()? + 1.0)?.recip()
}

pub fn swiglu(gate: &Tensor, up: &Tensor) -> Result<Tensor> {
    like(&(wide(gate)?.silu()? * wide(up)?)?, gate)
}

/// The gradients of `gate` and `up`.
pub fn swiglu_backward(gate: &Tensor, up: &Tensor, dy: &Tensor) -> Result<[Tensor; 2]> {
    let x = wide(gate)?;
    let sigmoid = sigmoid(&x)?;
    let gated = (wide(dy)? * &sigmoid)?;
    let slope = ((&x * (1.0 - sigmoid)?)? + 1.0)?;
    Ok([like(&(&gated * wide(up)? * slope)?, gate)?, like(&(gated * x)?, up)?])
}
