//! A linear layer with its bias and its adapter.

use candle_core::{Result, Tensor};

use super::{dropout, like, rows, wide};
use crate::ops::graph::Gradients;
use crate::ops::linear::{Adapter, Linear};

/// `x` in fp32, after the adapter's dropout if it has any.
fn dropped(adapter: &Adapter, x: &Tensor) -> Result<Tensor> {
    adapter.mask.map_or_else(|| wide(x), |mask| dropout(&wide(x)?, mask))
}

fn wide_rows(x: &Tensor) -> Result<Tensor> {
    wide(&rows(x)?)
}

/// The output, and the adapter's scaled inner activations.
pub fn forward(op: &Linear) -> Result<(Tensor, Option<Tensor>)> {
    let x = rows(&op.x)?;
    let mut y = x.matmul(&rows(&op.weight)?.t()?)?;
    if let Some(bias) = &op.bias {
        y = wide(&y)?.broadcast_add(&wide(bias)?)?;
    }
    let mut kept = None;
    if let Some(adapter) = &op.adapter {
        let inner = (dropped(adapter, &x)?.matmul(&wide_rows(&adapter.a)?.t()?)? * f64::from(adapter.scale))?;
        y = (wide(&y)? + inner.matmul(&wide_rows(&adapter.b)?.t()?)?)?;
        kept = Some(inner);
    }
    Ok((y.to_dtype(x.dtype())?.reshape(op.output_dims())?, kept))
}

/// The gradients of `x`, the weight, the bias, and the adapter's `a` and `b`.
pub fn backward(op: &Linear, inner: Option<&Tensor>, dy: &Tensor) -> Result<Gradients<5>> {
    let (x, dy) = (rows(&op.x)?, rows(dy)?);
    let mut dx = op.x.gradient(|| dy.matmul(&rows(&op.weight)?))?;
    let d_weight = op.weight.gradient(|| dy.t()?.matmul(&x))?;
    let d_bias = op.bias.as_ref().filter(|bias| bias.wanted()).map(|bias| like(&wide(&dy)?.sum(0)?, bias));
    let (mut d_a, mut d_b) = (None, None);
    if let (Some(adapter), Some(inner)) = (&op.adapter, inner) {
        let dy = wide(&dy)?;
        let d_inner = (dy.matmul(&wide_rows(&adapter.b)?)? * f64::from(adapter.scale))?;
        d_a = adapter.a.gradient(|| like(&d_inner.t()?.matmul(&dropped(adapter, &x)?)?, &adapter.a))?;
        d_b = adapter.b.gradient(|| like(&dy.t()?.matmul(inner)?, &adapter.b))?;
        if let Some(base) = &dx {
            dx = Some((wide(base)? + dropped(adapter, &d_inner.matmul(&wide_rows(&adapter.a)?)?)?)?);
        }
    }
    Ok([dx.map(|dx| like(&dx, &op.x)).transpose()?, d_weight, d_bias.transpose()?, d_a, d_b])
}
