//! Attention in fp32, a chunk of positions at a time, so that memory grows linearly with length.
//!
//! The query heads that share a key head are stacked position by position, so keys are never repeated.

use std::ops::Range;

use candle_core::{DType, Result, Tensor};
use zero_kernels::blocks;
use zero_ops::host::Direction;

use super::rope::rotate_wide;
use super::softmax::{logit_gradient, probabilities};
use super::{filled, like, wide};
use crate::ops::attention::{Attend, Heads};
use crate::ops::graph::Gradients;

const CHUNK: usize = 128;

/// From `[batch, len, kv * n * dim]` to `[batch * kv, len * n, dim]`.
fn stack(x: &Tensor, Heads { batch, len, kv, dim, .. }: Heads) -> Result<Tensor> {
    x.reshape((batch, len, kv, ()))?.transpose(1, 2)?.contiguous()?.reshape((batch * kv, (), dim))
}

fn unstack(x: &Tensor, Heads { batch, len, kv, .. }: Heads) -> Result<Tensor> {
    x.reshape((batch, kv, len, ()))?.transpose(1, 2)?.contiguous()?.reshape((batch, len, ()))
}

/// Each position's number, and the bounds of its document, as i64 of `[batch, len]`.
fn places(op: &Attend) -> Result<[Tensor; 3]> {
    let Heads { batch, len, .. } = op.heads;
    let numbers = Tensor::arange(0, len as i64, op.q.device())?.broadcast_as((batch, len))?.contiguous()?;
    let bounds = match &op.options.documents {
        Some(bounds) => bounds.to_dtype(DType::I64)?.reshape((batch, len, 2))?,
        None => Tensor::new(&[0, len as i64], op.q.device())?.broadcast_as((batch, len, 2))?,
    };
    Ok([numbers, bounds.get_on_dim(2, 0)?.contiguous()?, bounds.get_on_dim(2, 1)?.contiguous()?])
}

/// The stacked arguments, with queries and keys rotated and queries scaled.
struct Stacked<'a> {
    op: &'a Attend,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    /// The first and the last key that each position sees in any sequence.
    reach: [Vec<i64>; 2],
    /// The first and the last key that each position sees, as `[batch, 1, len, 1, 1]`.
    ends: [Tensor; 2],
    /// Each row's position in its document, if there are documents.
    positions: Option<Tensor>,
}

fn rotate(op: &Attend, x: &Tensor, positions: Option<&Tensor>, direction: Direction) -> Result<Tensor> {
    op.options.rope.as_ref().map_or_else(|| wide(x), |rope| rotate_wide(x, rope, positions, direction))
}

fn scale(op: &Attend) -> f64 {
    op.options.scale.map_or((op.heads.dim as f64).sqrt().recip(), f64::from)
}

impl<'a> Stacked<'a> {
    fn new(op: &'a Attend) -> Result<Self> {
        let (heads, [numbers, starts, ends]) = (op.heads, places(op)?);
        let behind = op.options.window.map_or(heads.len, |window| window.min(heads.len)) - 1;
        let ahead = if op.options.causal { 0 } else { behind };
        let shifted = |x: &Tensor, by: i64| x.broadcast_add(&Tensor::new(by, x.device())?);
        let first = shifted(&numbers, -(behind as i64))?.maximum(&starts)?;
        let last = shifted(&numbers, ahead as i64)?.minimum(&shifted(&ends, -1)?)?;
        let by_position = |x: Tensor| x.reshape((heads.batch, 1, heads.len, 1, 1));
        // Bounds on a GPU were not checked, and must not lead outside the rope's table.
        let within = |_| (&numbers - &starts)?.clamp(0_i64, heads.len as i64 - 1)?.flatten_all();
        let positions = op.options.documents.as_ref().map(within).transpose()?;
        let rotated = |x| rotate(op, x, positions.as_ref(), Direction::Forward);
        Ok(Self {
            op,
            q: stack(&(rotated(&op.q)? * scale(op))?, heads)?,
            k: stack(&rotated(&op.k)?, heads)?,
            v: stack(&wide(&op.v)?, heads)?,
            reach: [first.min(0)?.to_vec1()?, last.max(0)?.to_vec1()?],
            ends: [by_position(first)?, by_position(last)?],
            positions,
        })
    }

    /// The chunk's rows of a tensor that is stacked like the queries.
    fn rows(&self, x: &Tensor, chunk: &Range<usize>) -> Result<Tensor> {
        let group = self.op.heads.group;
        x.narrow(1, chunk.start * group, chunk.len() * group)?.contiguous()
    }

    /// The positions within the chunk's reach, with their keys and their values.
    fn visible(&self, chunk: &Range<usize>) -> Result<(Range<usize>, Tensor, Tensor)> {
        let keys = chunk.start.min(self.reach[0][chunk.start] as usize)
            ..chunk.end.max((self.reach[1][chunk.end - 1] + 1) as usize).min(self.op.heads.len);
        let [k, v] = [&self.k, &self.v].map(|all| all.narrow(1, keys.start, keys.len())?.contiguous());
        Ok((keys, k?, v?))
    }

    /// The chunk's probabilities for the keys `k`, which are at the positions `keys`.
    fn probabilities(&self, chunk: &Range<usize>, keys: &Range<usize>, k: &Tensor) -> Result<Tensor> {
        let (Heads { batch, kv, group, .. }, scores) =
            (self.op.heads, self.rows(&self.q, chunk)?.matmul(&k.t()?)?);
        let numbers = Tensor::arange(keys.start as i64, keys.end as i64, k.device())?;
        let [first, last] = self.ends.each_ref().map(|end| end.narrow(2, chunk.start, chunk.len()));
        let hidden = (numbers.broadcast_lt(&first?)? + numbers.broadcast_gt(&last?)?)?;
        let hidden =
            hidden.broadcast_as((batch, kv, chunk.len(), group, keys.len()))?.reshape(scores.shape())?;
        probabilities(&hidden.where_cond(&filled(f64::NEG_INFINITY, &scores)?, &scores)?)
    }
}

pub fn forward(op: &Attend) -> Result<Tensor> {
    let stacked = Stacked::new(op)?;
    let chunks = blocks(op.heads.len, CHUNK).map(|chunk| {
        let (keys, k, v) = stacked.visible(&chunk)?;
        stacked.probabilities(&chunk, &keys, &k)?.matmul(&v)
    });
    like(&unstack(&Tensor::cat(&chunks.collect::<Result<Vec<_>>>()?, 1)?, op.heads)?, &op.q)
}

/// The gradients of the queries, the keys and the values.
pub fn backward(op: &Attend, dy: &Tensor) -> Result<Gradients<3>> {
    let (heads, stacked, dy) = (op.heads, Stacked::new(op)?, stack(&wide(dy)?, op.heads)?);
    let mut dq = Vec::new();
    let (dk, dv) = (stacked.k.zeros_like()?, stacked.v.zeros_like()?);
    for chunk in blocks(heads.len, CHUNK) {
        let ((keys, k, v), dy) = (stacked.visible(&chunk)?, stacked.rows(&dy, &chunk)?);
        let p = stacked.probabilities(&chunk, &keys, &k)?;
        let d_scores = logit_gradient(&p, &dy.matmul(&v.t()?)?)?;
        let add_to = |sum: &Tensor, part: Tensor| {
            sum.slice_set(&(sum.narrow(1, keys.start, keys.len())? + part.detach())?, 1, keys.start)
        };
        dq.push(d_scores.matmul(&k)?);
        add_to(&dk, d_scores.t()?.matmul(&stacked.rows(&stacked.q, &chunk)?)?)?;
        add_to(&dv, p.t()?.matmul(&dy)?)?;
    }
    let rotated_back =
        |x: &Tensor| rotate(op, &unstack(x, heads)?, stacked.positions.as_ref(), Direction::Back);
    let dq = like(&(rotated_back(&Tensor::cat(&dq, 1)?)? * scale(op))?, &op.q)?;
    Ok([dq, like(&rotated_back(&dk)?, &op.k)?, like(&unstack(&dv, heads)?, &op.v)?].map(Some))
}
