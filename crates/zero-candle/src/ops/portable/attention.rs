//! Causal attention, a chunk of positions at a time, so that memory grows linearly with length.
//!
//! The query heads that share a key head are stacked position by position, so keys are never repeated.

use std::ops::Range;

use candle_core::{Result, Tensor};

use super::rope::rotate_wide;
use super::softmax::{logit_gradient, probabilities};
use super::{filled, like, wide};
use crate::ops::attention::{Attention, Heads};
use crate::ops::blocks;
use crate::ops::rope::Direction;

const CHUNK: usize = 128;

/// From `[batch, len, kv * n * dim]` to `[batch * kv, len * n, dim]`.
fn stack(x: &Tensor, Heads { batch, len, kv, dim, .. }: Heads) -> Result<Tensor> {
    x.reshape((batch, len, kv, ()))?.transpose(1, 2)?.contiguous()?.reshape((batch * kv, (), dim))
}

fn unstack(x: &Tensor, Heads { batch, len, kv, .. }: Heads) -> Result<Tensor> {
    x.reshape((batch, kv, len, ()))?.transpose(1, 2)?.contiguous()?.reshape((batch, len, ()))
}

/// The stacked arguments, with queries and keys rotated and queries scaled.
struct Stacked {
    q: Tensor,
    k: Tensor,
    v: Tensor,
    group: usize,
    positions: Tensor,
}

impl Stacked {
    fn new(op: &Attention) -> Result<Self> {
        let q = (rotate_wide(&op.q, &op.rope, Direction::Forward)? * f64::from(op.heads.scale()))?;
        let k = rotate_wide(&op.k, &op.rope, Direction::Forward)?;
        Ok(Self {
            q: stack(&like(&q, &op.q)?, op.heads)?,
            k: stack(&like(&k, &op.k)?, op.heads)?,
            v: stack(&op.v, op.heads)?,
            group: op.heads.group,
            positions: Tensor::arange(0, op.heads.len as i64, op.q.device())?,
        })
    }

    /// The chunk's rows of a tensor that is stacked like the queries.
    fn rows(&self, x: &Tensor, chunk: &Range<usize>) -> Result<Tensor> {
        x.narrow(1, chunk.start * self.group, chunk.len() * self.group)?.contiguous()
    }

    /// The keys and the values that the chunk can see.
    fn visible(&self, chunk: &Range<usize>) -> Result<(Tensor, Tensor)> {
        Ok((self.k.narrow(1, 0, chunk.end)?.contiguous()?, self.v.narrow(1, 0, chunk.end)?.contiguous()?))
    }

    /// The chunk's fp32 probabilities.
    fn probabilities(&self, chunk: &Range<usize>, keys: &Tensor) -> Result<Tensor> {
        let scores = wide(&self.rows(&self.q, chunk)?.matmul(&keys.t()?)?)?;
        let queries = self.positions.narrow(0, chunk.start, chunk.len())?.reshape(((), 1, 1))?;
        let future = self.positions.narrow(0, 0, chunk.end)?.broadcast_gt(&queries)?;
        let future = future.broadcast_as((chunk.len(), self.group, chunk.end))?.reshape(((), chunk.end))?;
        probabilities(
            &future
                .broadcast_as(scores.shape())?
                .where_cond(&filled(f64::NEG_INFINITY, &scores)?, &scores)?,
        )
    }
}

pub fn forward(op: &Attention) -> Result<Tensor> {
    let stacked = Stacked::new(op)?;
    let chunks = blocks(op.heads.len, CHUNK).map(|chunk| {
        let (k, v) = stacked.visible(&chunk)?;
        stacked.probabilities(&chunk, &k)?.to_dtype(v.dtype())?.matmul(&v)
    });
    like(&unstack(&Tensor::cat(&chunks.collect::<Result<Vec<_>>>()?, 1)?, op.heads)?, &op.q)
}

/// The gradients of the queries, the keys and the values.
pub fn backward(op: &Attention, dy: &Tensor) -> Result<[Tensor; 3]> {
    let (heads, dtype, stacked, dy) = (op.heads, dy.dtype(), Stacked::new(op)?, stack(dy, op.heads)?);
    let mut dq = Vec::new();
    let mut dk = wide(&stacked.k)?.zeros_like()?;
    let mut dv = dk.clone();
    for chunk in blocks(heads.len, CHUNK) {
        let ((k, v), dy) = (stacked.visible(&chunk)?, stacked.rows(&dy, &chunk)?);
        let p = stacked.probabilities(&chunk, &k)?;
        let d_scores = logit_gradient(&p, &dy.matmul(&v.t()?)?)?.to_dtype(dtype)?;
        let padded = |part: Tensor| wide(&part)?.pad_with_zeros(1, 0, heads.len - chunk.end);
        dq.push(d_scores.matmul(&k)?);
        dk = (dk + padded(d_scores.t()?.matmul(&stacked.rows(&stacked.q, &chunk)?)?)?)?;
        dv = (dv + padded(p.to_dtype(dtype)?.t()?.matmul(&dy)?)?)?;
    }
    let turned_back = |x: &Tensor| rotate_wide(&unstack(x, heads)?, &op.rope, Direction::Back);
    Ok([
        like(&(turned_back(&Tensor::cat(&dq, 1)?)? * f64::from(heads.scale()))?, &op.q)?,
        like(&turned_back(&dk)?, &op.k)?,
        like(&unstack(&dv, heads)?, &op.v)?,
    ])
}
