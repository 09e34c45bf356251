//! Rotary position embedding.

use candle_core::{Result, Tensor};

use super::{like, wide};
use crate::ops::rope::{Direction, Rope};

/// Rotates `x`, `[.., len, heads * head_dim]`, into an fp32 tensor of the same shape.
pub(super) fn rotate_wide(x: &Tensor, rope: &Rope, direction: Direction) -> Result<Tensor> {
    let (len, dim) = (x.dim(x.rank() - 2)?, rope.head_dim());
    let [cos, sin] = rope.angles(len).on(x.device())?;
    let (cos, sin) = (cos.narrow(0, 0, len)?, (sin.narrow(0, 0, len)? * f64::from(direction.sign()))?);
    let heads = wide(x)?.reshape(((), len, x.dim(x.rank() - 1)? / dim, dim))?;
    let (first, second) = (heads.narrow(3, 0, dim / 2)?, heads.narrow(3, dim / 2, dim / 2)?);
    let turned = [
        (first.broadcast_mul(&cos)? - second.broadcast_mul(&sin)?)?,
        (second.broadcast_mul(&cos)? + first.broadcast_mul(&sin)?)?,
    ];
    Tensor::cat(&turned, 3)?.reshape(x.shape())
}

pub fn rotate(x: &Tensor, rope: &Rope, direction: Direction) -> Result<Tensor> {
    like(&rotate_wide(x, rope, direction)?, x)
}
