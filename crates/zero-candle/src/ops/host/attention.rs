//! Causal attention, a block of queries at a time, so that memory grows linearly with length.
//!
//! A *group* is one sequence's key and value head with the query heads that share it. Its queries are
//! stacked position by position, so that all its heads multiply the keys in one product. Backward computes
//! the probabilities again, and forward keeps nothing.

use std::ops::Range;

use candle_core::{Result, Tensor};

use super::elementwise::{add_to, copy};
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
    for_groups(heads, outputs, |(index, (_, _, y)), threads| {
        Group::new(cpu, heads, &angles, inputs, index).forward(y, threads);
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
    for_groups(heads, outputs, |(index, (((rows, cols, dq), dk), dv)), threads| {
        Group::new(cpu, heads, &angles, inputs, index).backward(
            dy.block(rows, cols),
            [dq, dk.2, dv.2],
            threads,
        );
    });
    Ok([dq.finish(), dk.finish(), dv.finish()])
}

/// Calls `f` on each group, with the threads that it may use: two for one that would otherwise run last and alone.
fn for_groups<T>(heads: Heads, mut groups: impl Iterator<Item = T> + Send, f: impl Fn(T, usize) + Sync) {
    let count = heads.batch * heads.kv;
    let threads = threads::count(count * heads.group * heads.len * heads.len * heads.dim);
    let shared = count - usize::from(count % threads == 1);
    threads::for_each(threads.min(shared), groups.by_ref().take(shared), |group| f(group, 1));
    groups.for_each(|group| f(group, 2));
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

    /// The blocks of positions, each with its rows of `out`, dealt into two halves of about equal work.
    fn halves<'o>(&self, out: &'o mut Scratch) -> [Vec<(Range<usize>, MatrixMut<'o>)>; 2] {
        let bands = out.matrix_mut(self.heads.dim).bands(self.block * self.heads.group);
        let mut halves = [Vec::new(), Vec::new()];
        for (index, (positions, (_, band))) in blocks(self.heads.len, self.block).zip(bands).enumerate() {
            halves[index.div_ceil(2) % 2].push((positions, band));
        }
        halves
    }

    /// Writes the product into the first rows and columns of `out`.
    fn product(&self, a: Matrix<'_>, b: Matrix<'_>, start: Start<'_>, mut out: MatrixMut<'_>) {
        gemm::serial(self.cpu, &[[a, b]], start, out.block(0..a.rows(), 0..b.cols()));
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
        self.product(q, k.t(), Start::Zero, scores.matrix_mut(stride));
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

    fn forward(&self, out: MatrixMut<'_>, threads: usize) {
        let Heads { dim, group, .. } = self.heads;
        let mut y = Scratch::new(self.q.len());
        threads::for_each(threads, self.halves(&mut y).into_iter(), |half| {
            let (mut scores, mut p) = (self.scores(), self.scores());
            for (positions, y) in half {
                let p = self.probabilities(&positions, &mut scores, &mut p);
                self.product(p, self.v.matrix(dim).row_block(0..positions.end), Start::Zero, y);
            }
        });
        copy(self.cpu, y.matrix(group * dim), out);
    }

    /// Each half has sums of its own on any number of threads, so that threads change no bit.
    fn backward(&self, gradient: Matrix<'_>, [dq_out, dk_out, dv_out]: [MatrixMut<'_>; 3], threads: usize) {
        let (cpu, Heads { len, dim, group, .. }) = (self.cpu, self.heads);
        let (mut dy, mut dq) = (Scratch::new(self.q.len()), Scratch::new(self.q.len()));
        let mut sums = [(); 2].map(|()| [(); 2].map(|()| Scratch::zeros(len * dim)));
        copy(cpu, gradient, dy.matrix_mut(group * dim));
        threads::for_each(threads, self.halves(&mut dq).into_iter().zip(&mut sums), |(half, sums)| {
            self.backward_half(half, dy.matrix(dim), sums);
        });
        let [[mut dk, mut dv], [other_dk, other_dv]] = sums;
        add_to(cpu, &mut dk, &other_dk);
        add_to(cpu, &mut dv, &other_dv);
        rotate_rows(cpu, self.angles, Direction::Back, self.heads.scale(), dq.matrix(group * dim), dq_out);
        rotate_rows(cpu, self.angles, Direction::Back, 1.0, dk.matrix(dim), dk_out);
        copy(cpu, dv.matrix(dim), dv_out);
    }

    fn backward_half(
        &self,
        half: Vec<(Range<usize>, MatrixMut<'_>)>,
        dy: Matrix<'_>,
        [dk, dv]: &mut [Scratch; 2],
    ) {
        let (stride, dim) = (self.stride, self.heads.dim);
        let (mut scores, mut p, mut dp) = (self.scores(), self.scores(), self.scores());
        for (positions, dq) in half {
            let (rows, keys) = (self.rows(&positions), positions.end);
            let (q, dy) = (self.q.matrix(dim).row_block(rows.clone()), dy.row_block(rows.clone()));
            let [k, v] = [&self.k, &self.v].map(|all| all.matrix(dim).row_block(0..keys));
            let probabilities = self.probabilities(&positions, &mut scores, &mut p);
            self.product(probabilities.t(), dy, Start::Output, dv.matrix_mut(dim));
            self.product(dy, v.t(), Start::Zero, dp.matrix_mut(stride));
            let lines =
                scores.chunks_exact_mut(stride).zip(p.chunks_exact(stride).zip(dp.chunks_exact(stride)));
            let lines = lines.take(rows.len());
            vectorised!(self.cpu, |s| for (d_scores, (p, dp)) in lines {
                logit_gradient(s, &p[..keys], Slice::F32(&dp[..keys]), SliceMut::F32(&mut d_scores[..keys]));
            });
            let d_scores = scores.matrix(stride).block(0..rows.len(), 0..keys);
            self.product(d_scores, k, Start::Zero, dq);
            self.product(d_scores.t(), q, Start::Output, dk.matrix_mut(dim));
        }
    }
}
