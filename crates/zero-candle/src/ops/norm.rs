//! Normalising the last dimension.

use candle_core::{Result, Tensor, bail};

use super::check::Check;
use super::graph::{Argument, record, record_empty};
use super::route::{Route, on};

pub(super) struct Norm {
    pub x: Argument,
    pub weight: Argument,
    pub bias: Option<Argument>,
    /// Whether the mean is subtracted.
    pub centred: bool,
    pub eps: f32,
}

impl Norm {
    /// Those of `x`, the weight and the bias that need a gradient.
    pub fn wanted(&self) -> [Option<&Tensor>; 3] {
        Argument::all_wanted([Some(&self.x), Some(&self.weight), self.bias.as_ref()])
    }
}

/// `x / sqrt(mean(x²) + eps) * weight` over the last dimension. The weight may have another dtype than `x`.
///
/// # Errors
/// If the weight is not as long as that dimension, a dtype is not a float, or `eps` is negative.
pub fn rms_norm(x: &Tensor, weight: &Tensor, eps: impl Into<f64>) -> Result<Tensor> {
    norm("rms_norm", x, weight, None, false, eps.into())
}

/// `(x - mean) / sqrt(variance + eps) * weight + bias` over the last dimension. The weight and the bias may
/// have other dtypes than `x`.
///
/// # Errors
/// If the weight or the bias is not as long as that dimension, a dtype is not a float, or `eps` is negative.
pub fn layer_norm(x: &Tensor, weight: &Tensor, bias: Option<&Tensor>, eps: impl Into<f64>) -> Result<Tensor> {
    norm("layer_norm", x, weight, bias, true, eps.into())
}

fn norm(
    name: &'static str,
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    centred: bool,
    eps: f64,
) -> Result<Tensor> {
    let check = Check::new(name, "x", x)?;
    let width = [check.width()?];
    check.shaped("weight", weight, &width)?;
    bias.map(|bias| check.shaped("bias", bias, &width)).transpose()?;
    if !(0.0..f64::INFINITY).contains(&eps) {
        bail!("{name}: `eps` is {eps}, but must be finite and not negative");
    }
    let arguments = [Some(x), Some(weight), bias];
    if x.elem_count() == 0 {
        return record_empty(name, arguments, x.zeros_like()?);
    }
    let (route, bias) = (Route::of(x)?, bias.map(Argument::new));
    let op = Norm { x: Argument::new(x), weight: Argument::new(weight), bias, centred, eps: eps as f32 };
    let y = on!(route, norm(&op))?;
    record(name, arguments, y, move |dy| on!(route, norm_backward(&op, dy)))
}
