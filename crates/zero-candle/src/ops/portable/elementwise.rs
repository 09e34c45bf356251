//! Ops in which each result depends on one element of each argument.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use candle_core::{DType, Result, Tensor};
use zero_ops::Gelu;

use super::{filled, like, wide};
use crate::ops::graph::Gradients;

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
pub fn swiglu_backward(gate: &Tensor, up: &Tensor, dy: &Tensor) -> Result<Gradients<2>> {
    let x = wide(gate)?;
    let sigmoid = sigmoid(&x)?;
    let gated = (wide(dy)? * &sigmoid)?;
    let slope = ((&x * (1.0 - sigmoid)?)? + 1.0)?;
    Ok([like(&(&gated * wide(up)? * slope)?, gate)?, like(&(gated * x)?, up)?].map(Some))
}

/// What GELU multiplies `x` by, and `x` times that factor's slope.
fn distribution(x: &Tensor, form: Gelu) -> Result<[Tensor; 2]> {
    const SLOPE: f64 = FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
    const CUBIC: f64 = 0.044_715;
    // Past this the factor is exactly 0 or 1, and stopping here keeps powers of `x` finite.
    let x = x.clamp(-20_f32, 20_f32)?;
    let square = x.sqr()?;
    if form == Gelu::Tanh {
        let linear = (&x * (2.0 * SLOPE))?;
        let p = sigmoid(&(&linear * square.affine(CUBIC, 1.0)?)?)?;
        let slope = ((&p * (1.0 - &p)?)? * linear * square.affine(3.0 * CUBIC, 1.0)?)?;
        return Ok([p, slope]);
    }
    Ok([
        (&x * FRAC_1_SQRT_2)?.erf()?.affine(0.5, 0.5)?,
        ((square * -0.5)?.exp()? * x)?.affine(SLOPE / 2.0, 0.0)?,
    ])
}

pub fn gelu(x: &Tensor, form: Gelu) -> Result<Tensor> {
    let [factor, _] = distribution(&wide(x)?, form)?;
    like(&(wide(x)? * factor)?, x)
}

pub fn gelu_backward(x: &Tensor, dy: &Tensor, form: Gelu) -> Result<Tensor> {
    let [factor, slope] = distribution(&wide(x)?, form)?;
    like(&(wide(dy)? * (factor + slope)?)?, x)
}
