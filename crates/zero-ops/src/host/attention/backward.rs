//! Attention's gradients, with the same bits on any number of threads.
//!
//! A block of queries has its own gradient, but adds to those of all the keys and values that it sees. A group's
//! blocks are dealt into two *halves* with sums of their own, and each half adds its blocks in order. Where threads
//! outnumber halves, the blocks run in waves: first each thread finds one block's probabilities and their scores'
//! gradient, and then each adds all of the wave's blocks to one range of keys.

use std::ops::Range;

use zero_kernels::DType;

use super::group::{Group, Operand, rotate};
use super::scores::Scores;
use super::spread_over_threads;
use crate::host::elementwise::{add_to, copy};
use crate::host::gemm::Start;
use crate::host::scratch::Scratch;
use crate::host::target::{MatrixMut, Target};
use crate::host::view::Matrix;
use crate::host::{Direction, Result, threads};

/// The fewest keys that pay for packing a block's queries again.
const FEWEST_KEYS: usize = 48;

/// One group's output's gradient, and those of its inputs in fp32.
struct Gradients {
    dy: Operand,
    dq: Scratch,
    /// Those of the keys and of the values, for each half.
    sums: [[Scratch; 2]; 2],
}

/// Some of a group's blocks, each with its rows of the queries' gradient.
struct Half<'a> {
    group: &'a Group<'a>,
    dy: &'a Operand,
    blocks: Vec<(Range<usize>, MatrixMut<'a>)>,
    sums: &'a mut [Scratch; 2],
}

/// What the keys' gradient needs of a block, and what the values' does: its scores' gradient, and its probabilities.
type Factors = [Scores; 2];

/// Takes each group's output's gradient, and writes those of its queries, keys and values.
pub(super) fn run(
    groups: &[Group<'_>],
    tiles: Vec<(Matrix<'_>, [MatrixMut<'_>; 3])>,
    threads: usize,
) -> Result<()> {
    let (upstream, outputs): (Vec<_>, Vec<_>) = tiles.into_iter().unzip();
    let all = groups.iter().zip(&upstream).map(|(group, dy)| Gradients::new(group, dy.dtype()));
    let mut all = all.collect::<Result<Vec<_>>>()?;
    let one_each = threads.min(groups.len());
    threads::for_each(one_each, groups.iter().zip(&mut all).zip(upstream), |((group, gradients), dy)| {
        copy(group.cpu, dy, gradients.dy.matrix_mut(group.op.group()));
        gradients.sums.iter_mut().flatten().for_each(|sum| sum.fill(0.0));
    });
    let halves = groups.iter().zip(&mut all).flat_map(|(group, gradients)| gradients.halves(group));
    spread_over_threads(threads, halves.collect(), in_waves)?;
    threads::for_each(one_each, groups.iter().zip(&mut all).zip(outputs), |((group, gradients), outputs)| {
        gradients.write(group, outputs);
    });
    Ok(())
}

impl Gradients {
    fn new(group: &Group<'_>, upstream: DType) -> Result<Self> {
        let (heads, keys) = (group.op.group(), || group.scratch(1));
        let dy = Operand::new(group.cpu, upstream, group.op.len * heads, group.op.dim)?;
        Ok(Self { dy, dq: group.scratch(heads)?, sums: [[keys()?, keys()?], [keys()?, keys()?]] })
    }

    /// They have about equal work, although later blocks see more keys.
    fn halves<'a>(&'a mut self, group: &'a Group<'a>) -> [Half<'a>; 2] {
        let dy = &self.dy;
        let mut halves = self.sums.each_mut().map(|sums| Half { group, dy, blocks: Vec::new(), sums });
        for (index, block) in group.blocks(&mut self.dq).enumerate() {
            halves[index.div_ceil(2) % 2].blocks.push(block);
        }
        halves
    }

    fn write(&mut self, group: &Group<'_>, [dq_out, dk_out, dv_out]: [MatrixMut<'_>; 3]) {
        let (cpu, dim, [[dk, dv], [other_dk, other_dv]]) = (group.cpu, group.op.dim, &mut self.sums);
        add_to(cpu, dk, other_dk);
        add_to(cpu, dv, other_dv);
        rotate(cpu, &group.op, Direction::Back, self.dq.matrix(group.width()), dq_out);
        rotate(cpu, &group.op, Direction::Back, dk.matrix(dim), dk_out);
        copy(cpu, dv.matrix(dim), dv_out);
    }
}

/// Runs all of the halves' blocks. A wave takes the next few of each half, so that there is one for every thread.
fn in_waves(mut halves: Vec<Half<'_>>, threads: usize) -> Result<()> {
    let depth = threads.div_ceil(halves.len());
    let room = |half: &Half<'_>| {
        let slots = 0..depth.min(half.blocks.len());
        slots.map(|_| Ok([half.group.scores()?, half.group.scores()?])).collect::<Result<Vec<Factors>>>()
    };
    let mut scores = halves.iter().map(room).collect::<Result<Vec<_>>>()?;
    let longest = halves.iter().map(|half| half.blocks.len()).max().unwrap_or(0);
    for first in (0..longest).step_by(depth) {
        let blocks = halves.iter_mut().zip(&mut scores).flat_map(|(half, scores)| {
            let (group, dy) = (half.group, half.dy);
            half.blocks
                .iter_mut()
                .skip(first)
                .zip(scores)
                .map(move |(block, scores)| (group, dy, block, scores))
        });
        threads::try_for_each(threads, blocks, |(group, dy, (queries, dq), scores)| {
            for_queries(group, dy, queries, dq, scores)
        })?;
        let mut ranges = Vec::new();
        for (half, scores) in halves.iter_mut().zip(&scores) {
            ranges.extend(half.key_ranges(first, scores, depth));
        }
        threads::try_for_each(threads.min(ranges.len()), ranges.into_iter(), KeyRange::add)?;
    }
    Ok(())
}

/// Fills a block's scores, and writes its queries' gradient.
fn for_queries(
    group: &Group<'_>,
    dy: &Operand,
    queries: &Range<usize>,
    dq: &mut MatrixMut<'_>,
    [d_scores, p]: &mut Factors,
) -> Result<()> {
    group.probabilities(queries, p)?;
    group.dot_products(queries, [dy, &group.v], d_scores)?;
    d_scores.softmax_backward(group.cpu, p, group.op.score_scale());
    let dq = dq.block(0..queries.len(), 0..group.op.dim);
    group.product(d_scores.matrix().t(), group.k.rows(group.keys(queries)), Start::Zero, dq)
}

/// Some rows of one sum, and the blocks of a wave that are to be added to them.
struct KeyRange<'a> {
    group: &'a Group<'a>,
    first_key: usize,
    sum: &'a mut [f32],
    /// The queries for the keys' gradient, and the output's gradient for the values'.
    factor: &'a Operand,
    /// Each block's queries, and its scores.
    blocks: Vec<(Range<usize>, &'a Scores)>,
}

impl Half<'_> {
    /// Cuts the keys that the blocks from `first` on see into at most `parts` ranges, for each of the two sums.
    fn key_ranges<'a>(&'a mut self, first: usize, scores: &'a [Factors], parts: usize) -> Vec<KeyRange<'a>> {
        let (group, dim) = (self.group, self.group.op.dim);
        let wave: Vec<_> = self.blocks.iter().skip(first).map(|block| block.0.clone()).zip(scores).collect();
        let Some((start, end)) = wave.first().zip(wave.last()) else { return Vec::new() };
        let keys = group.keys(&(start.0.start..end.0.end));
        let (size, mut ranges) = (keys.len().div_ceil(parts).next_multiple_of(FEWEST_KEYS), Vec::new());
        for (which, (sum, factor)) in self.sums.iter_mut().zip([&group.q, self.dy]).enumerate() {
            let sums = sum[keys.start * dim..keys.end * dim].chunks_mut(size * dim);
            ranges.extend(keys.clone().step_by(size).zip(sums).map(|(first_key, sum)| {
                let blocks = wave.iter().map(|(queries, scores)| (queries.clone(), &scores[which]));
                KeyRange { group, first_key, sum, factor, blocks: blocks.collect() }
            }));
        }
        ranges
    }
}

impl KeyRange<'_> {
    /// Each element is one chain of multiply-adds over the blocks' rows, however the keys were cut.
    fn add(self) -> Result<()> {
        let Self { group, first_key, sum, factor, blocks } = self;
        let dim = group.op.dim;
        for (queries, scores) in blocks {
            let seen = group.keys(&queries);
            let (start, end) = (seen.start.max(first_key), seen.end.min(first_key + sum.len() / dim));
            if start < end {
                let scores = scores.matrix().row_block(start - seen.start..end - seen.start);
                let sum = Target::from(&mut sum[(start - first_key) * dim..]).matrix(dim);
                group.product(scores, factor.rows(queries), Start::Output, sum)?;
            }
        }
        Ok(())
    }
}
