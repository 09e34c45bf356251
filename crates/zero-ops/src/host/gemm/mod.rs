//! Matrix products of any dtypes and layouts, summed in fp32 and rounded once.
//!
//! Both operands are packed into 32-bit *words*. A word is an fp32 or, when both are bf16 and the CPU has
//! `vdpbf16ps`, two bf16 that are adjacent along the sum. A band of the left operand is packed once, unless it
//! is made of words already. The right operand, usually a weight, is packed one block at a time, just before its
//! only use, so that the block stays in cache. A *sweep* multiplies that block with all of the band's rows.
//!
//! Each result is one chain of multiply-adds in index order, however the work is cut into blocks or threads.

mod pack;
mod sweep;
#[cfg(test)]
mod tests;
mod tile;

use std::ops::Range;

use bytemuck::cast_slice;
use pack::{PADDING, Word};
use sweep::{Sums, Sweep};
use tile::{Factors, Words};
use zero_kernels::DType;

use super::elementwise::copy;
use super::scratch::Scratch;
use super::target::MatrixMut;
use super::view::Matrix;
use super::{Cpu, Result, threads};
use zero_kernels::blocks;

/// The most rows in a band: enough to pay for packing the right operand again for each band.
const BAND: usize = 384;
/// The words in a packed block of the right operand: half of a recent first-level cache.
const BLOCK: usize = 6 * 1024;
/// Those in a block of pairs. The CPUs that multiply pairs feed them from the second-level cache at full speed, so
/// most sums are finished in one sweep.
const PAIR_BLOCK: usize = 64 * 1024;
/// The largest LoRA rank whose product is fused into the base product's last sweep.
const FUSED_RANK: usize = 32;

/// What the products are added to.
#[derive(Clone, Copy)]
pub(super) enum Start<'a> {
    Zero,
    Matrix(Matrix<'a>),
    /// What the output holds already.
    Output,
}

/// Computes `out = start + a₀·b₀ + a₁·b₁ + …` on as many threads as pay. No product may be empty.
pub(super) fn parallel(
    cpu: Cpu,
    products: &[[Matrix<'_>; 2]],
    start: Start<'_>,
    out: MatrixMut<'_>,
) -> Result<()> {
    let (rows, cols) = (out.rows(), out.cols());
    let depth: usize = products.iter().map(|[a, _]| a.cols()).sum();
    // Packing an element takes as long as several multiply-adds, which matters when the output is thin.
    let cost = |(rows, cols): (usize, usize)| rows * cols + 12 * (rows + cols);
    let threads = threads::count(cost((rows, cols)) * depth);
    if threads == 1 {
        return serial(cpu, products, start, out);
    }
    let tile = |down: usize| (rows.div_ceil(down), cols.div_ceil(threads / down).next_multiple_of(PADDING));
    let (height, width) = (1..=threads).map(tile).min_by_key(|&tile| cost(tile)).unwrap_or((rows, cols));
    threads::try_for_each(threads, out.tiles(height, width).into_iter(), |(rows, cols, out)| {
        let part = |[a, b]: &[_; 2]| [Matrix::row_block(*a, rows.clone()), b.t().row_block(cols.clone()).t()];
        let start = match start {
            Start::Matrix(matrix) => Start::Matrix(matrix.block(rows.clone(), cols.clone())),
            other => other,
        };
        serial(cpu, &products.iter().map(part).collect::<Vec<_>>(), start, out)
    })
}

/// Like [`parallel`], on this thread.
pub(super) fn serial(
    cpu: Cpu,
    products: &[[Matrix<'_>; 2]],
    start: Start<'_>,
    mut out: MatrixMut<'_>,
) -> Result<()> {
    for [a, b] in products {
        assert!(a.cols() > 0 && (a.rows(), a.cols(), b.cols()) == (out.rows(), b.rows(), out.cols()));
    }
    assert!(!matches!(start, Start::Output) || out.is_initialised());
    let width = sweep::width(cpu);
    let band = out.rows().div_ceil(out.rows().div_ceil(BAND).max(1)).next_multiple_of(tile::ROWS);
    let mut sums = Scratch::new(band * width)?;
    for rows in blocks(out.rows(), band) {
        let terms = products.iter().map(|&[a, b]| Term::new(cpu, a.row_block(rows.clone()), b));
        let terms = terms.collect::<Result<Vec<_>>>()?;
        let (terms, low_rank) = match &terms[..] {
            [rest @ .., last]
                if !rest.is_empty() && last.word == Word::Single && last.a.cols() <= FUSED_RANK =>
            {
                (rest, Some(last))
            }
            all => (all, None),
        };
        let steps: Vec<_> =
            terms.iter().flat_map(|term| term.depths().map(move |depth| (term, depth))).collect();
        let deepest = terms.iter().map(|term| term.step).max().unwrap_or(0);
        let (mut right, mut fused_right) =
            (Scratch::new(deepest * width)?, Scratch::new(FUSED_RANK * width)?);
        for cols in blocks(out.cols(), width) {
            let mut out = out.block(rows.clone(), cols.clone());
            let mut from = match start {
                Start::Zero => Sums::Zero,
                Start::Output => Sums::Output,
                Start::Matrix(matrix) => {
                    let mut sums = sums.matrix_mut(width);
                    copy(
                        cpu,
                        matrix.block(rows.clone(), cols.clone()),
                        sums.block(0..rows.len(), 0..cols.len()),
                    );
                    Sums::Partial
                }
            };
            for (index, (term, depth)) in steps.iter().enumerate() {
                let (next, next_cols, last) = match steps.get(index + 1) {
                    Some(next) => (next, cols.clone(), false),
                    None => (&steps[0], cols.end..term.b.cols().min(cols.end + width), true),
                };
                let sweep = Sweep {
                    factors: term.factors(cpu, depth.clone(), cols.clone(), &mut right),
                    low_rank: low_rank
                        .filter(|_| last)
                        .map(|term| term.factors(cpu, 0..term.a.cols(), cols.clone(), &mut fused_right)),
                    from,
                    last,
                    upcoming: next.0.b.block(next.1.clone(), next_cols).footprint(),
                };
                sweep.run(cpu, term.word, &mut sums, &mut out);
                from = Sums::Partial;
            }
        }
    }
    Ok(())
}

/// The dtype in which this CPU multiplies values of `dtype`.
pub(super) fn native_dtype(cpu: Cpu, dtype: DType) -> DType {
    if dtype == DType::BF16 && sweep::has_pairs(cpu) { dtype } else { DType::F32 }
}

/// Sums each column of `matrix` into the one row of `out`.
pub(super) fn column_sums(cpu: Cpu, matrix: Matrix<'_>, out: MatrixMut<'_>) -> Result<()> {
    let mut ones = Scratch::new(matrix.rows())?;
    ones.fill(1.0);
    parallel(cpu, &[[ones.matrix(matrix.rows()), matrix]], Start::Zero, out)
}

/// One product, with a band of its left operand made ready.
struct Term<'a> {
    a: Matrix<'a>,
    b: Matrix<'a>,
    word: Word,
    /// The words along the sum that one sweep takes.
    step: usize,
    /// For each sweep in turn, every row's words. `None` if `a` is read where it lies.
    packed: Option<Scratch>,
}

impl<'a> Term<'a> {
    fn new(cpu: Cpu, a: Matrix<'a>, b: Matrix<'a>) -> Result<Self> {
        let pairs = [a, b].iter().all(|operand| native_dtype(cpu, operand.dtype()) == DType::BF16);
        let word = if pairs { Word::Pair } else { Word::Single };
        let block = if word == Word::Pair { PAIR_BLOCK } else { BLOCK };
        let (words, most) = (word.count(a.cols()), block / sweep::width(cpu));
        let step = words.div_ceil(words.div_ceil(most)).next_multiple_of(PADDING);
        let mut term = Self { a, b, word, step, packed: None };
        let in_place = match word {
            // An fp32 operand that is read only a few times, or is tiny, is not worth copying.
            Word::Single => a.dtype() == DType::F32 && (b.cols() <= 256 || a.cols() <= 32),
            Word::Pair => !a.is_transposed() && a.cols().is_multiple_of(2) && a.stride().is_multiple_of(2),
        };
        if !in_place {
            let mut packed = Scratch::new(term.depths().count() * term.packed_len())?;
            for (depth, words) in term.depths().zip(packed.chunks_mut(term.packed_len())) {
                pack::left(cpu, word, a.block(0..a.rows(), depth), words, step);
            }
            term.packed = Some(packed);
        }
        Ok(term)
    }

    /// The elements along the sum that each sweep takes.
    fn depths(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        blocks(self.a.cols(), self.step * self.word.elements())
    }

    fn packed_len(&self) -> usize {
        self.a.rows().next_multiple_of(PADDING) * self.step
    }

    /// The words of one sweep, with those of the right operand packed into `right`.
    fn factors<'f>(
        &'f self,
        cpu: Cpu,
        depth: Range<usize>,
        cols: Range<usize>,
        right: &'f mut [f32],
    ) -> Factors<'f> {
        pack::right(cpu, self.word, self.b.block(depth.clone(), cols), right, sweep::width(cpu));
        Factors {
            left: self.left(depth.start / self.word.elements()),
            right,
            depth: self.word.count(depth.len()),
        }
    }

    /// The left operand's words from `start` on.
    fn left(&self, start: usize) -> Words<'_> {
        let stride = self.a.stride() / self.word.elements();
        let (row, step) = if self.a.is_transposed() { (1, stride) } else { (stride, 1) };
        let (bytes, skip, row, step): (&[u8], _, _, _) = match &self.packed {
            Some(packed) => (cast_slice(packed), start / self.step * self.packed_len(), self.step, 1),
            None => (self.a.values().bytes(), start * step, row, step),
        };
        Words { values: &bytes.as_chunks().0[skip..], row, step }
    }
}
