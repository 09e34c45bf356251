//! One group's attention, a block of queries at a time, so that memory grows linearly with length.
//!
//! A *group* is one sequence's key and value head with the query heads that share it. Its queries are
//! stacked position by position, so that all its heads multiply the keys in one product. A block multiplies only
//! the keys that one of its queries sees. Backward computes the probabilities again, and forward keeps nothing.

use std::cmp::Reverse;
use std::ops::Range;

use zero_kernels::{Slice, blocks};

use super::Attention;
use crate::host::elementwise::copy;
use crate::host::gemm::{self, Start};
use crate::host::rope::rotate_rows;
use crate::host::scratch::Scratch;
use crate::host::simd::{MAX_LANES, Simd, vectorised, vectors};
use crate::host::softmax::probabilities;
use crate::host::target::MatrixMut;
use crate::host::view::Matrix;
use crate::host::{Cpu, Direction, Result, threads};

/// The stacked queries in a block: enough to pay for packing the keys, and few, since half of the square
/// that a causal block shares with its own keys is masked.
const BLOCK_ROWS: usize = 96;

/// One group in fp32, with its queries and keys rotated and its queries scaled.
pub(super) struct Group<'a> {
    pub cpu: Cpu,
    pub op: Attention<'a>,
    pub q: Scratch,
    pub k: Scratch,
    pub v: Scratch,
    /// The positions in a block.
    block: usize,
    /// The row stride of scores: whole vectors, and an odd number of them, which spreads rows over the cache.
    pub stride: usize,
}

/// Rotates one sequence's rows if there is a rope, and scales them if they are queries.
pub(super) fn turn(
    cpu: Cpu,
    op: &Attention<'_>,
    direction: Direction,
    queries: bool,
    from: Matrix<'_>,
    mut to: MatrixMut<'_>,
) {
    let scale = if queries { op.score_scale() } else { 1.0 };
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

/// The groups with these `indices`, which count key heads sequence by sequence.
pub(super) fn load<'a>(
    cpu: Cpu,
    op: &Attention<'a>,
    inputs: [Matrix<'_>; 3],
    indices: &[usize],
    threads: usize,
) -> Result<Vec<Group<'a>>> {
    // Scratch returns to the thread that drops it, so this thread takes all of it.
    let groups = indices.iter().map(|index| Group::new(cpu, op.sequence(index / op.kv)));
    let mut groups = groups.collect::<Result<Vec<_>>>()?;
    threads::for_each(threads.min(indices.len()), groups.iter_mut().zip(indices), |(group, index)| {
        let (len, dim, width, sequence, head) = (op.len, op.dim, group.width(), index / op.kv, index % op.kv);
        let part = |input: usize, width: usize| {
            inputs[input].block(sequence * len..(sequence + 1) * len, head * width..(head + 1) * width)
        };
        turn(cpu, &group.op, Direction::Forward, true, part(0, width), group.q.matrix_mut(width));
        turn(cpu, &group.op, Direction::Forward, false, part(1, dim), group.k.matrix_mut(dim));
        copy(cpu, part(2, dim), group.v.matrix_mut(dim));
    });
    Ok(groups)
}

impl<'a> Group<'a> {
    /// For the one sequence of `op`, with its values yet to be written.
    fn new(cpu: Cpu, op: Attention<'a>) -> Result<Self> {
        let scratch = |heads: usize| Scratch::new(op.len * heads * op.dim);
        let (q, k, v) = (scratch(op.group())?, scratch(1)?, scratch(1)?);
        let block = BLOCK_ROWS.div_ceil(op.group()).next_multiple_of(MAX_LANES).min(64);
        let group = Self { cpu, op, q, k, v, block, stride: 0 };
        let most_keys = blocks(op.len, block).map(|positions| group.keys(&positions).len()).max();
        Ok(Self { stride: (most_keys.unwrap_or(0).div_ceil(MAX_LANES) | 1) * MAX_LANES, ..group })
    }

    /// The elements of a position's queries.
    pub fn width(&self) -> usize {
        self.op.group() * self.op.dim
    }

    /// Room for a block's scores.
    pub fn scores(&self) -> Result<Scratch> {
        Scratch::new(self.block * self.op.group() * self.stride)
    }

    /// The stacked rows of these positions.
    pub fn rows(&self, positions: &Range<usize>) -> Range<usize> {
        positions.start * self.op.group()..positions.end * self.op.group()
    }

    /// The keys that any of these positions sees.
    pub fn keys(&self, positions: &Range<usize>) -> Range<usize> {
        self.op.visible(positions.start).start..self.op.visible(positions.end - 1).end
    }

    /// The blocks of positions, each with its rows of `out`, which is stacked like the queries.
    pub fn blocks<'o>(
        &self,
        out: &'o mut Scratch,
    ) -> impl Iterator<Item = (Range<usize>, MatrixMut<'o>)> + use<'o> {
        let bands = out.matrix_mut(self.op.dim).bands(self.block * self.op.group());
        blocks(self.op.len, self.block).zip(bands.map(|band| band.1))
    }

    /// Writes the product into the first rows and columns of `out`.
    pub fn product(
        &self,
        a: Matrix<'_>,
        b: Matrix<'_>,
        start: Start<'_>,
        mut out: MatrixMut<'_>,
    ) -> Result<()> {
        gemm::serial(self.cpu, &[[a, b]], start, out.block(0..a.rows(), 0..b.cols()))
    }

    /// Fills `p` with each query's probabilities for the block's keys, and zeros for those that it does not see.
    /// `scores` is working memory.
    pub fn probabilities<'p>(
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
}

/// Writes each group's result to its matrix of `outputs`. Blocks are independent, so any thread may take any.
pub(super) fn forward(groups: &[Group<'_>], outputs: Vec<MatrixMut<'_>>, threads: usize) -> Result<()> {
    let mut results = groups.iter().map(|group| Scratch::new(group.q.len())).collect::<Result<Vec<_>>>()?;
    let mut work = Vec::new();
    for (group, y) in groups.iter().zip(&mut results) {
        work.extend(group.blocks(y).map(|(positions, y)| (group, positions, y)));
    }
    if threads > 1 {
        // So that the threads end together.
        work.sort_by_key(|(group, positions, _)| Reverse(group.keys(positions).len()));
    }
    threads::try_for_each(threads.min(work.len()), work.into_iter(), |(group, positions, y)| {
        let (mut scores, mut p) = (group.scores()?, group.scores()?);
        let p = group.probabilities(&positions, &mut scores, &mut p)?;
        group.product(p, group.v.matrix(group.op.dim).row_block(group.keys(&positions)), Start::Zero, y)
    })?;
    let results = groups.iter().zip(&results).zip(outputs);
    threads::for_each(threads.min(groups.len()), results, |((group, y), out)| {
        copy(group.cpu, y.matrix(group.width()), out);
    });
    Ok(())
}
