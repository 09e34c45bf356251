//! Ops in which each result depends on one element of each argument.

use candle_core::{DType, Result, Tensor};
use zero_ops::Gelu;

use super::check::{Check, is_supported};
use super::graph::{record, record_empty};
use super::route::{Route, on};

/// [`Tensor::to_dtype`], with vector kernels between fp32, bf16 and fp16.
///
/// # Errors
/// If candle cannot make the conversion.
pub fn cast(x: &Tensor, dtype: DType) -> Result<Tensor> {
    let (route, from) = (Route::of(x)?, x.dtype());
    if from == dtype || !is_supported(from) || !is_supported(dtype) {
        return x.to_dtype(dtype);
    }
    if x.elem_count() == 0 {
        return record_empty("cast", [Some(x)], Tensor::zeros(x.shape(), dtype, x.device())?);
    }
    let y = on!(route, cast(&x.detach(), dtype))?;
    record("cast", [Some(x)], y, move |dy| Ok([Some(on!(route, cast(dy, from))?)]))
}

/// `a + b`, for residual connections. A tensor that needs no gradient gets none.
///
/// # Errors
/// If shapes, dtypes or devices differ.
pub fn add(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    let check = Check::new("add", "a", a)?;
    check.alike("b", b)?;
    check.shaped("b", b, a.dims())?;
    if a.elem_count() == 0 {
        return record_empty("add", [Some(a), Some(b)], a.zeros_like()?);
    }
    let y = on!(Route::of(a)?, add(&a.detach(), &b.detach()))?;
    record("add", [Some(a), Some(b)], y, |dy| Ok([Some(dy.clone()), Some(dy.clone())]))
}

/// `max(x, 0)`. As in PyTorch, and unlike in candle, the gradient at zero is zero. NaN stays NaN.
///
/// # Errors
/// If `x` is not a float tensor.
pub fn relu(x: &Tensor) -> Result<Tensor> {
    Check::new("relu", "x", x)?;
    if x.elem_count() == 0 {
        return Ok(x.clone());
    }
    let (route, test) = (Route::of(x)?, x.detach());
    let y = on!(route, where_positive(&test, &test))?;
    record("relu", [Some(x)], y, move |dy| Ok([Some(on!(route, where_positive(&test, dy))?)]))
}

/// GELU in either form. Unlike candle's, its gradient stays finite in fp16.
///
/// # Errors
/// If `x` is not a float tensor.
pub fn gelu(x: &Tensor, form: Gelu) -> Result<Tensor> {
    Check::new("gelu", "x", x)?;
    if x.elem_count() == 0 {
        return Ok(x.clone());
    }
    let (route, input) = (Route::of(x)?, x.detach());
    let y = on!(route, gelu(&input, form))?;
    record("gelu", [Some(x)], y, move |dy| Ok([Some(on!(route, gelu_backward(&input, dy, form))?)]))
}

/// `silu(gate) * up`, the activation of a Llama MLP.
///
/// # Errors
/// If shapes, dtypes or devices differ.
pub fn swiglu(gate: &Tensor, up: &Tensor) -> Result<Tensor> {
    let check = Check::new("swiglu", "gate", gate)?;
    check.alike("up", up)?;
    check.shaped("up", up, gate.dims())?;
    let arguments = [Some(gate), Some(up)];
    if gate.elem_count() == 0 {
        return record_empty("swiglu", arguments, gate.zeros_like()?);
    }
    let (route, gate, up) = (Route::of(gate)?, gate.detach(), up.detach());
    let y = on!(route, swiglu(&gate, &up))?;
    record("swiglu", arguments, y, move |dy| on!(route, swiglu_backward(&gate, &up, dy)))
}
