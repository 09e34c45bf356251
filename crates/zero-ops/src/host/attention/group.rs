//! One group's attention, a block of queries at a time, so that memory grows linearly with length.
//!
//! A *group* is one sequence's key and value head with the query heads that share it. Its queries are
//! stacked position by position, so that all its heads multiply the keys in one product. A block multiplies only
//! the keys that one of its queries sees. Backward computes the probabilities again, and forward keeps nothing.
//!
//! Nothing is rounded to bf16 on the way. So the CPU's bf16 instructions compute the products whose operands are both
//! bf16 already: the scores, if there is no rope, and the probabilities' gradient.

use std::cmp::Reverse;
use std::ops::Range;

use zero_kernels::DType;

use super::Attention;
use super::scores::{BLOCK, Scores};
use crate::host::elementwise::copy;
use crate::host::gemm::{self, Start};
use crate::host::rope::rotate_rows;
use crate::host::scratch::Scratch;
use crate::host::target::MatrixMut;
use crate::host::view::Matrix;
use crate::host::{Cpu, Direction, Result, threads};

/// A contiguous copy of some heads, in the dtype that is quickest to multiply and loses nothing.
pub(super) struct Operand {
    values: Scratch,
    dtype: DType,
    dim: usize,
}

impl Operand {
    /// Room for `rows` heads of `dim` elements, whose values fit `dtype`.
    pub fn new(cpu: Cpu, dtype: DType, rows: usize, dim: usize) -> Result<Self> {
        Ok(Self { values: Scratch::new(rows * dim)?, dtype: gemm::native_dtype(cpu, dtype), dim })
    }

    /// One head a row.
    pub fn rows(&self, rows: Range<usize>) -> Matrix<'_> {
        self.values.typed(self.dtype, self.dim).row_block(rows)
    }

    /// One position's `heads` a row.
    pub fn matrix_mut(&mut self, heads: usize) -> MatrixMut<'_> {
        self.values.typed_mut(self.dtype, heads * self.dim)
    }
}

/// One group, with its queries and keys rotated.
pub(super) struct Group<'a> {
    pub cpu: Cpu,
    pub op: Attention<'a>,
    pub q: Operand,
    pub k: Operand,
    pub v: Operand,
}

/// Copies one sequence's rows, and rotates them if there is a rope.
pub(super) fn rotate(
    cpu: Cpu,
    op: &Attention<'_>,
    direction: Direction,
    from: Matrix<'_>,
    to: MatrixMut<'_>,
) {
    match op.angles {
        Some(angles) => rotate_rows(cpu, angles, op.documents, direction, from, to),
        None => copy(cpu, from, to),
    }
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
        rotate(cpu, &group.op, Direction::Forward, part(0, width), group.q.matrix_mut(op.group()));
        rotate(cpu, &group.op, Direction::Forward, part(1, dim), group.k.matrix_mut(1));
        copy(cpu, part(2, dim), group.v.matrix_mut(1));
    });
    Ok(groups)
}

impl<'a> Group<'a> {
    /// For the one sequence of `op`, with its values yet to be written.
    fn new(cpu: Cpu, op: Attention<'a>) -> Result<Self> {
        let [q, k, v] = op.inputs.map(|input| input.dtype());
        let rotated = if op.angles.is_none() && q == k { q } else { DType::F32 };
        let operand = |dtype, heads: usize| Operand::new(cpu, dtype, op.len * heads, op.dim);
        Ok(Self { cpu, op, q: operand(rotated, op.group())?, k: operand(rotated, 1)?, v: operand(v, 1)? })
    }

    /// The elements of a position's queries.
    pub fn width(&self) -> usize {
        self.op.group() * self.op.dim
    }

    /// Room for `heads` heads at each position, in fp32.
    pub fn scratch(&self, heads: usize) -> Result<Scratch> {
        Scratch::new(self.op.len * heads * self.op.dim)
    }

    /// The keys that any of these stacked queries sees.
    pub fn keys(&self, queries: &Range<usize>) -> Range<usize> {
        let visible = |query: usize| self.op.visible(query / self.op.group());
        visible(queries.start).start..visible(queries.end - 1).end
    }

    /// The blocks of stacked queries, each with its rows of `out`, which is stacked like them.
    pub fn blocks<'o>(
        &self,
        out: &'o mut Scratch,
    ) -> impl Iterator<Item = (Range<usize>, MatrixMut<'o>)> + use<'o> {
        out.matrix_mut(self.op.dim).bands(BLOCK)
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

    /// Room for any block's scores.
    pub fn scores(&self) -> Result<Scores> {
        Scores::new(self.op.len)
    }

    /// Fills `out` with the dot products of a block's rows of `of_queries` and its keys' rows of `of_keys`.
    pub fn dot_products(
        &self,
        queries: &Range<usize>,
        [of_queries, of_keys]: [&Operand; 2],
        out: &mut Scores,
    ) -> Result<()> {
        let (keys, queries) = (of_keys.rows(self.keys(queries)), of_queries.rows(queries.clone()));
        self.product(keys, queries.t(), Start::Zero, out.reshape(keys.rows(), queries.rows()))
    }

    /// Fills `p` with each query's probabilities for the block's keys, and zeros for those that it does not see.
    pub fn probabilities(&self, queries: &Range<usize>, p: &mut Scores) -> Result<()> {
        self.dot_products(queries, [&self.q, &self.k], p)?;
        let first = self.keys(queries).start;
        let visible = queries.clone().map(|query| self.op.visible(query / self.op.group()));
        p.mask(self.cpu, visible.map(|keys| keys.start - first..keys.end - first));
        p.softmax(self.cpu, self.op.score_scale());
        Ok(())
    }
}

/// Writes each group's result to its matrix of `outputs`. Blocks are independent, so any thread may take any.
pub(super) fn forward(groups: &[Group<'_>], outputs: Vec<MatrixMut<'_>>, threads: usize) -> Result<()> {
    let results = groups.iter().map(|group| group.scratch(group.op.group()));
    let (mut results, mut work) = (results.collect::<Result<Vec<_>>>()?, Vec::new());
    for (group, y) in groups.iter().zip(&mut results) {
        work.extend(group.blocks(y).map(|(queries, y)| (group, queries, y)));
    }
    if threads > 1 {
        // So that the threads end together.
        work.sort_by_key(|(group, queries, _)| Reverse(group.keys(queries).len()));
    }
    threads::try_for_each(threads.min(work.len()), work.into_iter(), |(group, queries, y)| {
        let mut p = group.scores()?;
        group.probabilities(&queries, &mut p)?;
        group.product(p.matrix().t(), group.v.rows(group.keys(&queries)), Start::Zero, y)
    })?;
    let results = groups.iter().zip(&results).zip(outputs);
    threads::for_each(threads.min(groups.len()), results, |((group, y), out)| {
        copy(group.cpu, y.matrix(group.width()), out);
    });
    Ok(())
}
