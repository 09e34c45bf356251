//! One group's attention, a block of queries at a time, so that memory grows linearly with length.
//!
//! A *group* is one sequence's key and value head with the query heads that share it. Its queries are
//! stacked position by position, so that all its heads multiply the keys in one product. A block multiplies only
//! the keys that one of its queries sees. Backward computes the probabilities again, and forward keeps nothing.

use std::ops::Range;

use zero_kernels::{Slice, blocks};

use super::Attention;
use crate::host::elementwise::{add_to, copy};
use crate::host::gemm::{self, Start};
use crate::host::rope::rotate_rows;
use crate::host::scratch::Scratch;
use crate::host::simd::{MAX_LANES, Simd, vectorised, vectors};
use crate::host::softmax::{logit_gradient, probabilities};
use crate::host::target::{MatrixMut, Target};
use crate::host::view::Matrix;
use crate::host::{Cpu, Direction, Result, threads};

/// The stacked queries in a block: enough to pay for packing the keys, and few, since half of the square
/// that a causal block shares with its own keys is masked.
const BLOCK_ROWS: usize = 96;

/// One group in fp32, with its queries and keys rotated and its queries scaled.
pub(super) struct Group<'a> {
    cpu: Cpu,
    op: Attention<'a>,
    q: Scratch,
    k: Scratch,
    v: Scratch,
    /// The positions in a block.
    block: usize,
    /// The row stride of scores: whole vectors, and an odd number of them, which spreads rows over the cache.
    stride: usize,
}

/// Rotates one sequence's rows if there is a rope, and scales them if they are queries.
fn turn(
    cpu: Cpu,
    op: &Attention<'_>,
    direction: Direction,
    queries: bool,
    from: Matrix<'_>,
    mut to: MatrixMut<'_>,
) {
    let scale = if queries { (op.dim as f32).sqrt().recip() } else { 1.0 };
    if let Some(angles) = op.angles {
        return rotate_rows(cpu, angles, op.documents, direction, scale, from, to);
    }
    vectorised!(cpu, |s| for row in 0..from.rows() {
        let (from, mut to) = (from.row(row), to.row(row));
        vectors!(s, from.len(), |at| {
            s.write(&mut to, at, s.read(from, at) * s.splat(scale));
        });
    });
}

impl<'a> Group<'a> {
    pub fn new(cpu: Cpu, op: &Attention<'a>, inputs: [Matrix<'_>; 3], index: usize) -> Result<Self> {
        let (len, dim, group, sequence, head) = (op.len, op.dim, op.group(), index / op.kv, index % op.kv);
        let part = |input: usize, width: usize| {
            inputs[input].block(sequence * len..(sequence + 1) * len, head * width..(head + 1) * width)
        };
        let (op, scratch) = (op.sequence(sequence), |heads: usize| Scratch::new(len * heads * dim));
        let (mut q, mut k, mut v) = (scratch(group)?, scratch(1)?, scratch(1)?);
        turn(cpu, &op, Direction::Forward, true, part(0, group * dim), q.matrix_mut(group * dim));
        turn(cpu, &op, Direction::Forward, false, part(1, dim), k.matrix_mut(dim));
        copy(cpu, part(2, dim), v.matrix_mut(dim));
        let block = BLOCK_ROWS.div_ceil(group).next_multiple_of(MAX_LANES).min(64);
        Ok(Self { cpu, op, q, k, v, block, stride: (len.div_ceil(MAX_LANES) | 1) * MAX_LANES })
    }

    fn scores(&self) -> Result<Scratch> {
        Scratch::new(self.block * self.op.group() * self.stride)
    }

    /// The stacked rows of these positions.
    fn rows(&self, positions: &Range<usize>) -> Range<usize> {
        positions.start * self.op.group()..positions.end * self.op.group()
    }

    /// The keys that any of these positions sees.
    fn keys(&self, positions: &Range<usize>) -> Range<usize> {
        self.op.visible(positions.start).start..self.op.visible(positions.end - 1).end
    }

    /// The blocks of positions, each with its rows of `out`, dealt into two halves of about equal work.
    fn halves<'o>(&self, out: &'o mut Scratch) -> [Vec<(Range<usize>, MatrixMut<'o>)>; 2] {
        let bands = out.matrix_mut(self.op.dim).bands(self.block * self.op.group());
        let mut halves = [Vec::new(), Vec::new()];
        for (index, (positions, (_, band))) in blocks(self.op.len, self.block).zip(bands).enumerate() {
            halves[index.div_ceil(2) % 2].push((positions, band));
        }
        halves
    }

    /// Writes the product into the first rows and columns of `out`.
    fn product(&self, a: Matrix<'_>, b: Matrix<'_>, start: Start<'_>, mut out: MatrixMut<'_>) -> Result<()> {
        gemm::serial(self.cpu, &[[a, b]], start, out.block(0..a.rows(), 0..b.cols()))
    }

    /// Fills `p` with each query's probabilities for the block's keys, and zeros for those that it does not see.
    /// `scores` is working memory.
    fn probabilities<'p>(
        &self,
        positions: &Range<usize>,
        scores: &mut Scratch,
        p: &'p mut Scratch,
    ) -> Result<Matrix<'p>> {
        let (dim, group, stride) = (self.op.dim, self.op.group(), self.stride);
        let (rows, keys) = (self.rows(positions), self.keys(positions));
        let (q, k) = (self.q.matrix(dim).row_block(rows.clone()), self.k.matrix(dim).row_block(keys.clone()));
        self.product(q, k.t(), Start::Zero, scores.matrix_mut(stride))?;
        let lines = rows.clone().zip(scores.chunks_exact_mut(stride).zip(p.chunks_exact_mut(stride)));
        let (first, count) = (keys.start, keys.len());
        vectorised!(self.cpu, |s| for (row, (scores, p)) in lines {
            let visible = self.op.visible(row / group);
            let (start, end) = (visible.start - first, visible.end - first);
            let padded = start - start % MAX_LANES..end.next_multiple_of(MAX_LANES);
            scores[padded.start..start].fill(f32::NEG_INFINITY);
            scores[end..padded.end].fill(f32::NEG_INFINITY);
            probabilities(s, Slice::new(&scores[padded.clone()]), &mut p[padded.clone()]);
            p[..padded.start].fill(0.0);
            p[padded.end..count.max(padded.end)].fill(0.0);
        });
        Ok(p.matrix(stride).block(0..rows.len(), 0..count))
    }

    pub fn forward(&self, out: MatrixMut<'_>, threads: usize) -> Result<()> {
        let (dim, mut y) = (self.op.dim, Scratch::new(self.q.len())?);
        threads::try_for_each(threads, self.halves(&mut y).into_iter(), |half| {
            let (mut scores, mut p) = (self.scores()?, self.scores()?);
            for (positions, y) in half {
                let p = self.probabilities(&positions, &mut scores, &mut p)?;
                self.product(p, self.v.matrix(dim).row_block(self.keys(&positions)), Start::Zero, y)?;
            }
            Ok(())
        })?;
        copy(self.cpu, y.matrix(self.op.group() * dim), out);
        Ok(())
    }

    /// Each half has sums of its own on any number of threads, so that threads change no bit.
    pub fn backward(
        &self,
        gradient: Matrix<'_>,
        [dq_out, dk_out, dv_out]: [MatrixMut<'_>; 3],
        threads: usize,
    ) -> Result<()> {
        let (cpu, dim, width) = (self.cpu, self.op.dim, self.op.group() * self.op.dim);
        let (mut dy, mut dq) = (Scratch::new(self.q.len())?, Scratch::new(self.q.len())?);
        let zeros = || Scratch::zeros(self.k.len());
        let mut sums = [[zeros()?, zeros()?], [zeros()?, zeros()?]];
        copy(cpu, gradient, dy.matrix_mut(width));
        threads::try_for_each(threads, self.halves(&mut dq).into_iter().zip(&mut sums), |(half, sums)| {
            self.backward_half(half, dy.matrix(dim), sums)
        })?;
        let [[mut dk, mut dv], [other_dk, other_dv]] = sums;
        add_to(cpu, &mut dk, &other_dk);
        add_to(cpu, &mut dv, &other_dv);
        turn(cpu, &self.op, Direction::Back, true, dq.matrix(width), dq_out);
        turn(cpu, &self.op, Direction::Back, false, dk.matrix(dim), dk_out);
        copy(cpu, dv.matrix(dim), dv_out);
        Ok(())
    }

    fn backward_half(
        &self,
        half: Vec<(Range<usize>, MatrixMut<'_>)>,
        dy: Matrix<'_>,
        [dk, dv]: &mut [Scratch; 2],
    ) -> Result<()> {
        let (stride, dim) = (self.stride, self.op.dim);
        let (mut scores, mut p, mut dp) = (self.scores()?, self.scores()?, self.scores()?);
        for (positions, dq) in half {
            let (rows, keys) = (self.rows(&positions), self.keys(&positions));
            let (q, dy) = (self.q.matrix(dim).row_block(rows.clone()), dy.row_block(rows.clone()));
            let [k, v] = [&self.k, &self.v].map(|all| all.matrix(dim).row_block(keys.clone()));
            let [dk, dv] =
                [&mut *dk, &mut *dv].map(|all| Target::from(&mut all[keys.start * dim..]).matrix(dim));
            let probabilities = self.probabilities(&positions, &mut scores, &mut p)?;
            self.product(probabilities.t(), dy, Start::Output, dv)?;
            self.product(dy, v.t(), Start::Zero, dp.matrix_mut(stride))?;
            let lines =
                scores.chunks_exact_mut(stride).zip(p.chunks_exact(stride).zip(dp.chunks_exact(stride)));
            let (lines, count) = (lines.take(rows.len()), keys.len());
            vectorised!(self.cpu, |s| for (d_scores, (p, dp)) in lines {
                logit_gradient(
                    s,
                    &p[..count],
                    Slice::new(&dp[..count]),
                    Target::from(&mut d_scores[..count]),
                );
            });
            let d_scores = scores.matrix(stride).block(0..rows.len(), 0..count);
            self.product(d_scores, k, Start::Zero, dq)?;
            self.product(d_scores.t(), q, Start::Output, dk)?;
        }
        Ok(())
    }
}
