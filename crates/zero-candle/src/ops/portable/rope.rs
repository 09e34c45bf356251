//! Rotary position embedding.

use candle_core::{Result, Tensor};
use zero_ops::host::Direction;

use super::{like, wide};
use crate::ops::rope::Rope;

/// Rotates `x`, `[.., len, heads * head_dim]`, into an fp32 tensor of the same shape. `positions` has one for each
/// row, if they do not count from each sequence's start.
pub(super) fn rotate_wide(
    x: &Tensor,
    rope: &Rope,
    positions: Option<&Tensor>,
    direction: Direction,
) -> Result<Tensor> {
    let (len, dim) = (x.dim(x.rank() - 2)?, rope.head_dim());
    let [cos, sin] = rope.tables(len).on(x.device())?.map(|table| match positions {
        Some(positions) => table.index_select(positions, 0)?.reshape(((), len, 1, dim / 2)),
        None => table.narrow(0, 0, len),
    });
    let (cos, sin) = (cos?, (sin? * f64::from(direction.sign()))?);
    let heads = wide(x)?.reshape(((), len, x.dim(x.rank() - 1)? / dim, dim))?;
    let (first, second) = (heads.narrow(3, 0, dim / 2)?, heads.narrow(3, dim / 2, dim / 2)?);
    let rotated = [
        (first.broadcast_mul(&cos)? - second.broadcast_mul(&sin)?)?,
        (second.broadcast_mul(&cos)? + first.broadcast_mul(&sin)?)?,
    ];
    Tensor::cat(&rotated, 3)?.reshape(x.shape())
}

pub fn rotate(x: &Tensor, rope: &Rope, direction: Direction) -> Result<Tensor> {
    like(&rotate_wide(x, rope, None, direction)?, x)
}
