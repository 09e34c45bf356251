//! A linear layer with its bias and its adapter.

use candle_core::{Result, Tensor};
use zero_ops::Mask;

use super::{dropout, like, rows, wide};
use crate::ops::graph::Gradients;
use crate::ops::linear::{Linear, Role};

/// `x` in fp32, after the adapter's dropout if it has any.
fn dropped(mask: Option<Mask>, x: &Tensor) -> Result<Tensor> {
    mask.map_or_else(|| wide(x), |mask| dropout(&wide(x)?, mask))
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
        let inner =
            (dropped(adapter.mask, &x)?.matmul(&wide_rows(&adapter.a)?.t()?)? * f64::from(adapter.scale))?;
        y = (wide(&y)? + inner.matmul(&wide_rows(&adapter.b)?.t()?)?)?;
        kept = Some(inner);
    }
    Ok((y.to_dtype(x.dtype())?.reshape(op.output_dims())?, kept))
}

/// The gradients of `x`, the bias and the adapter's inner activations.
pub fn backward_inputs(op: &Linear, dy: &Tensor) -> Result<Gradients<3>> {
    let dy = rows(dy)?;
    let mut dx = op.x.gradient(|| dy.matmul(&rows(&op.weight)?))?;
    let d_bias = op.bias.as_ref().filter(|bias| bias.wanted()).map(|bias| like(&wide(&dy)?.sum(0)?, bias));
    let mut kept = None;
    if let Some(adapter) = &op.adapter {
        let d_inner = (wide(&dy)?.matmul(&wide_rows(&adapter.b)?)? * f64::from(adapter.scale))?;
        if let Some(base) = &dx {
            dx = Some((wide(base)? + dropped(adapter.mask, &d_inner.matmul(&wide_rows(&adapter.a)?)?)?)?);
        }
        kept = adapter.a.wanted().then_some(d_inner);
    }
    Ok([dx.map(|dx| like(&dx, &op.x)).transpose()?, d_bias.transpose()?, kept])
}

/// The gradient of a matrix that was applied to `x`, from that of the product.
pub fn matrix_gradient(role: Role, matrix: &Tensor, x: &Tensor, dy: &Tensor) -> Result<Tensor> {
    let (x, dy) = match role {
        Role::Weight => (rows(x)?, rows(dy)?),
        Role::LoraA(mask) => (dropped(mask, &rows(x)?)?, dy.clone()),
        Role::LoraB => (x.clone(), wide_rows(dy)?),
    };
    like(&dy.t()?.matmul(&x)?, matrix)
}
