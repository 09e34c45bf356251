//! Causal attention, a block of queries at a time, so that memory grows linearly with length.
//!
//! A *group* is one sequence's key and value head with the query heads that share it. Its queries are
//! stacked position by position, so that all its heads multiply the keys in one product. Backward computes
//! the probabilities again, and forward keeps nothing.

use std::ops::Range;

use candle_core::{Result, Tensor};

use super::elementwise::copy;
use super::gemm::{self, Start};
use super::rope::rotate_rows;
use super::scratch::Scratch;
use super::simd::{MAX_LANES, Simd, vectorised};
use super::softmax::{logit_gradient, probabilities};
use super::tensor::{Input, Output};
use super::view::{Matrix, MatrixMut, Slice, SliceMut};
use super::{Cpu, threads};
use crate::ops::attention::{Attention, Heads};
use crate::ops::blocks;
use crate::ops::rope::{Angles, Direction};

/// The stacked queries in a block: enough to pay for packing the keys, and few, since half of the square
/// that a block shares with its own keys is masked.
const BLOCK_ROWS: usize = 96;

pub fn forward(cpu: Cpu, op: &Attention) -> Result<Tensor> {
    let (heads, angles) = (op.heads, op.rope.angles(op.heads.len));
    let (q, k, v) = (Input::new(&op.q)?, Input::new(&op.k)?, Input::new(&op.v)?);
    let inputs = [q.matrix(), k.matrix(), v.matrix()];
    let mut y = Output::like(&op.q);
    let outputs = y.matrix().tiles(heads.len, heads.group * heads.dim).into_iter().enumerate();
    threads::for_each(thread_count(heads), outputs, |(index, (_, _, y))| {
        Group::new(cpu, heads, &angles, inputs, index).forward(y);
    });
    Ok(y.finish())
}

/// The gradients of the queries, the keys and the values.
pub fn backward(cpu: Cpu, op: &Attention, dy: &Tensor) -> Result<[Tensor; 3]> {
    let (heads, angles) = (op.heads, op.rope.angles(op.heads.len));
    let (q, k, v, dy) = (Input::new(&op.q)?, Input::new(&op.k)?, Input::new(&op.v)?, Input::new(dy)?);
    let (inputs, dy) = ([q.matrix(), k.matrix(), v.matrix()], dy.matrix());
    let (mut dq, mut dk, mut dv) = (Output::like(&op.q), Output::like(&op.k), Output::like(&op.v));
    let outputs = (dq.matrix().tiles(heads.len, heads.group * heads.dim).into_iter())
        .zip(dk.matrix().tiles(heads.len, heads.dim))
        .zip(dv.matrix().tiles(heads.len, heads.dim))
        .enumerate();
    threads::for_each(thread_count(heads), outputs, |(index, (((rows, cols, dq), dk), dv))| {
        Group::new(cpu, heads, &angles, inputs, index).backward(dy.block(rows, cols), [dq, dk.2, dv.2]);
    });
    Ok([dq.finish(), dk.finish(), dv.finish()])
}

fn thread_count(heads: Heads) -> usize {
    let groups = heads.batch * heads.kv;
    threads::count(groups * heads.group * heads.len * heads.len * heads.dim).min(groups)
}

/// One group in fp32, with its queries and keys rotated and its queries scaled.
struct Group<'a> {
    cpu: Cpu,
    heads: Heads,
    angles: &'a Angles,
    q: Scratch,
    k: Scratch,
    v: Scratch,
    /// The positions in a block.
    block: usize,
    /// The row stride of scores: whole vectors, and an odd number of them, which spreads rows over the cache.
    stride: usize,
}

impl<'a> Group<'a> {
    fn new(cpu: Cpu, heads: Heads, angles: &'a Angles, inputs: [Matrix<'_>; 3], index: usize) -> Self {
        let Heads { len, dim, group, .. } = heads;
        let (sequence, head) = (index / heads.kv, index % heads.kv);
        let part = |input: usize, width: usize| {
            inputs[input].block(sequence * len..(sequence + 1) * len, head * width..(head + 1) * width)
        };
        let [mut q, mut k, mut v] = [group, 1, 1].map(|heads| Scratch::new(len * heads * dim));
        rotate_rows(
            cpu,
            angles,
            Direction::Forward,
            heads.scale(),
            part(0, group * dim),
            q.matrix_mut(group * dim),
        );
        rotate_rows(cpu, angles, Direction::Forward, 1.0, part(1, dim), k.matrix_mut(dim));
        copy(cpu, part(2, dim), v.matrix_mut(dim));
        let block = BLOCK_ROWS.div_ceil(group).next_multiple_of(MAX_LANES).min(64);
        Self { cpu, heads, angles, q, k, v, block, stride: (len.div_ceil(MAX_LANES) | 1) * MAX_LANES }
    }

    fn scores(&self) -> Scratch {
        Scratch::new(self.block * self.heads.group * self.stride)
    }

    /// The stacked rows of these positions.
    fn rows(&self, positions: &Range<usize>) -> Range<usize> {
        positions.start * self.heads.group..positions.end * self.heads.group
    }

    fn product(
        &self,
        a: Matrix<'_>,
        b: Matrix<'_>,
        start: Start<'_>,
        out: &mut Scratch,
        stride: usize,
        first: usize,
    ) {
        let mut out = out.matrix_mut(stride);
        gemm::serial(self.cpu, &[[a, b]], start, out.block(first..first + a.rows(), 0..b.cols()));
    }

    /// Fills `p` with each query's probabilities, and zeros for later keys. `scores` is working memory.
    fn probabilities<'p>(
        &self,
        positions: &Range<usize>,
        scores: &mut Scratch,
        p: &'p mut Scratch,
    ) -> Matrix<'p> {
        let (dim, group, stride, keys) = (self.heads.dim, self.heads.group, self.stride, positions.end);
        let rows = self.rows(positions);
        let (q, k) = (self.q.matrix(dim).row_block(rows.clone()), self.k.matrix(dim).row_block(0..keys));
        self.product(q, k.t(), Start::Zero, scores, stride, 0);
        let lines = rows.clone().zip(scores.chunks_exact_mut(stride).zip(p.chunks_exact_mut(stride)));
        vectorised!(self.cpu, |s| for (row, (scores, p)) in lines {
            let visible = row / group + 1;
            let padded = visible.next_multiple_of(MAX_LANES);
            scores[visible..padded].fill(f32::NEG_INFINITY);
            probabilities(s, Slice::F32(&scores[..padded]), &mut p[..padded]);
            p[padded..keys.max(padded)].fill(0.0);
        });
        p.matrix(stride).block(0..rows.len(), 0..keys)
    }

    fn forward(&self, out: MatrixMut<'_>) {
        let Heads { len, dim, group, .. } = self.heads;
        let (mut scores, mut p, mut y) = (self.scores(), self.scores(), Scratch::new(self.q.len()));
        for positions in blocks(len, self.block) {
            let p = self.probabilities(&positions, &mut scores, &mut p);
            let v = self.v.matrix(dim).row_block(0..positions.end);
            self.product(p, v, Start::Zero, &mut y, dim, self.rows(&positions).start);
        }
        copy(self.cpu, y.matrix(group * dim), out);
    }

    fn backward(&self, gradient: Matrix<'_>, [dq_out, dk_out, dv_out]: [MatrixMut<'_>; 3]) {
        let (cpu, stride, Heads { len, dim, group, .. }) = (self.cpu, self.stride, self.heads);
        let (mut dy, mut dq) = (Scratch::new(self.q.len()), Scratch::new(self.q.len()));
        let (mut dk, mut dv) = (Scratch::zeros(len * dim), Scratch::zeros(len * dim));
        let (mut scores, mut p, mut dp) = (self.scores(), self.scores(), self.scores());
        copy(cpu, gradient, dy.matrix_mut(group * dim));
        for positions in blocks(len, self.block) {
            let (rows, keys) = (self.rows(&positions), positions.end);
            let [q, dy] = [&self.q, &dy].map(|all| all.matrix(dim).row_block(rows.clone()));
            let [k, v] = [&self.k, &self.v].map(|all| all.matrix(dim).row_block(0..keys));
            let probabilities = self.probabilities(&positions, &mut scores, &mut p);
            self.product(probabilities.t(), dy, Start::Output, &mut dv, dim, 0);
            self.product(dy, v.t(), Start::Zero, &mut dp, stride, 0);
            let lines =
                scores.chunks_exact_mut(stride).zip(p.chunks_exact(stride).zip(dp.chunks_exact(stride)));
            let lines = lines.take(rows.len());
            vectorised!(cpu, |s| for (d_scores, (p, dp)) in lines {
                logit_gradient(s, &p[..keys], Slice::F32(&dp[..keys]), SliceMut::F32(&mut d_scores[..keys]));
            });
            let d_scores = scores.matrix(stride).block(0..rows.len(), 0..keys);
            self.product(d_scores, k, Start::Zero, &mut dq, dim, rows.start);
            self.product(d_scores.t(), q, Start::Output, &mut dk, dim, 0);
        }
        rotate_rows(cpu, self.angles, Direction::Back, self.heads.scale(), dq.matrix(group * dim), dq_out);
        rotate_rows(cpu, self.angles, Direction::Back, 1.0, dk.matrix(dim), dk_out);
        copy(cpu, dv.matrix(dim), dv_out);
    }
}
