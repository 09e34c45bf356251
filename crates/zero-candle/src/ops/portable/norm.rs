//! RMSNorm and LayerNorm.

use candle_core::{Result, Tensor};

use super::{like, rows, wide};
use crate::ops::graph::Gradients;
use crate::ops::norm::Norm;

fn centre(op: &Norm, x: Tensor) -> Result<Tensor> {
    if op.centred { x.broadcast_sub(&x.mean_keepdim(1)?) } else { Ok(x) }
}

/// The normalised rows, and what each was multiplied by.
fn normalise(op: &Norm) -> Result<(Tensor, Tensor)> {
    let deviations = centre(op, wide(&rows(&op.x)?)?)?;
    let scale = (deviations.sqr()?.mean_keepdim(1)? + f64::from(op.eps))?.sqrt()?.recip()?;
    Ok((deviations.broadcast_mul(&scale)?, scale))
}

pub fn forward(op: &Norm) -> Result<Tensor> {
    let mut y = normalise(op)?.0.broadcast_mul(&wide(&op.weight)?)?;
    if let Some(bias) = &op.bias {
        y = y.broadcast_add(&wide(bias)?)?;
    }
    like(&y, &op.x)
}

/// The gradients of `x`, the weight and the bias.
pub fn backward(op: &Norm, dy: &Tensor) -> Result<Gradients<3>> {
    let ((normal, scale), dy) = (normalise(op)?, wide(&rows(dy)?)?);
    let dx = op.x.gradient(|| {
        let d_normal = dy.broadcast_mul(&wide(&op.weight)?)?;
        let projection = normal.broadcast_mul(&(&d_normal * &normal)?.mean_keepdim(1)?)?;
        like(&(centre(op, d_normal)? - projection)?.broadcast_mul(&scale)?, &op.x)
    })?;
    let d_weight = op.weight.gradient(|| like(&(&dy * &normal)?.sum(0)?, &op.weight))?;
    let d_bias = op.bias.as_ref().filter(|bias| bias.wanted()).map(|bias| like(&dy.sum(0)?, bias));
    Ok([dx, d_weight, d_bias.transpose()?])
}
