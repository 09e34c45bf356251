//! The head and its cross-entropy, a tile of the vocabulary at a time.
//!
//! Forward reads the head once. For each row it keeps the largest logit so far and, relative to that, the sum
//! of the wrong classes' exponentials and of their weight rows times those exponentials; both are rescaled
//! when the largest grows. That gives the loss and the input's gradient with no logits kept. Leaving the
//! label out of the sums avoids cancellation when its probability is near one.
//!
//! The head's gradient needs every row's final sum, so backward makes it, tile by tile.
#![allow(unsafe_code, reason = "outputs are not cleared first")]

use std::ops::Range;

use zero_device::{Buffer, DType, Slice};

use super::elementwise::scale;
use super::embedding::select;
use super::error::{matrix, require, rows_of};
use super::gemm::{self, Start};
use super::output::Output;
use super::scratch::Scratch;
use super::simd::{Simd, vectorised, vectors, write_tail};
use super::softmax::{exponentials, largest};
use super::target::{MatrixMut, Target};
use super::view::Matrix;
use super::{Cpu, Result, threads};
use zero_kernels::blocks;

/// The classes in a tile, and the most rows: together, logits that stay in the second-level cache.
const TILE: usize = 384;
const BAND: usize = 256;

/// The arguments of the summed cross-entropy of the logits `x · headᵀ`.
#[derive(Clone, Copy, Debug)]
pub struct CrossEntropy<'a> {
    x: Slice<'a>,
    head: Slice<'a>,
    width: usize,
    labels: &'a [i64],
}

impl<'a> CrossEntropy<'a> {
    /// `x` is `[rows, width]` and the head `[classes, width]`. Each row has a class, or a negative label if it adds
    /// nothing to the loss.
    pub fn new(x: Slice<'a>, head: Slice<'a>, width: usize, labels: &'a [i64]) -> Self {
        Self { x, head, width, labels }
    }

    /// Checks the arguments, and returns `x` and the head.
    fn matrices(&self) -> Result<[Matrix<'a>; 2]> {
        let head = rows_of("head", self.head, self.width)?;
        let (classes, last) = (head.rows(), self.labels.iter().copied().max().unwrap_or(0));
        require!(last < classes as i64, "a label is {last}, but the head has {classes} classes");
        Ok([matrix("x", self.x, self.labels.len(), self.width)?, head])
    }
}

#[derive(Clone, Copy)]
struct Row {
    label: usize,
    label_logit: f32,
    largest: f32,
    /// The sum of `e^(logit - largest)` over all classes but the label.
    others: f32,
}

impl Row {
    fn total(self) -> f64 {
        f64::from(self.others) + self.label_offset().exp()
    }

    fn label_offset(self) -> f64 {
        f64::from(self.label_logit) - f64::from(self.largest)
    }

    /// The label's place in `tile`, if it is there.
    fn label_in(self, tile: &Range<usize>) -> Option<usize> {
        tile.contains(&self.label).then(|| self.label - tile.start)
    }
}

/// What [`Cpu::cross_entropy`] leaves for backward, for the rows that have a label.
pub struct Pass {
    /// The rows of the input, its width and the classes.
    dims: [usize; 3],
    wanted: [bool; 2],
    dtype: DType,
    positions: Vec<usize>,
    rows: Vec<Row>,
    /// The rows of the input, in its dtype.
    x: Scratch,
    /// The weighted sums of the wrong classes' rows.
    weighted: Option<Scratch>,
    /// Kept only while they are smaller than the head's gradient in fp32. Longer inputs compute them again.
    logits: Option<Scratch>,
}

/// The dtype in which exponentials are multiplied. fp16 would lose the small ones, and is no faster.
fn operand(head: Matrix<'_>) -> DType {
    if head.dtype() == DType::BF16 { DType::BF16 } else { DType::F32 }
}

impl Pass {
    /// The loss.
    pub fn loss(&self) -> f32 {
        self.rows.iter().fold(0.0, |sum, row| sum + row.total().ln() - row.label_offset()) as f32
    }

    fn new(cpu: Cpu, op: &CrossEntropy<'_>, wanted: [bool; 2]) -> Result<Self> {
        let ([x, head], dtype) = (op.matrices()?, op.x.dtype());
        let (classes, width) = (head.rows(), head.cols());
        let labelled = op.labels.iter().enumerate().filter_map(|(position, &label)| {
            let label = usize::try_from(label).ok()?;
            Some((position, Row { label, label_logit: 0.0, largest: f32::MIN, others: 0.0 }))
        });
        let (positions, mut rows): (Vec<_>, Vec<_>) = labelled.unzip();
        let count = rows.len();
        let mut selected = Scratch::new(count * width)?;
        select(cpu, x, &positions, selected.typed_mut(dtype, width));
        let mut weighted = wanted[0].then(|| Scratch::zeros(count * width)).transpose()?;
        let mut logits = (wanted[1] && count <= width).then(|| Scratch::new(count * classes)).transpose()?;

        let threads = threads::count(count * classes * width);
        let band = count.div_ceil(count.div_ceil(BAND).next_multiple_of(threads).max(1)).max(1);
        let mut weighted_bands = weighted.as_mut().map(|all| all.chunks_mut(band * width));
        let mut logit_bands = logits.as_mut().map(|all| all.chunks_mut(band * classes));
        let bands = blocks(count, band).zip(rows.chunks_mut(band)).map(|(range, rows)| Band {
            x: selected.typed(dtype, width).row_block(range),
            rows,
            weighted: weighted_bands.as_mut().and_then(Iterator::next),
            logits: logit_bands.as_mut().and_then(Iterator::next),
        });
        threads::try_for_each(threads, bands, |band| band.scan(cpu, head))?;
        Ok(Self {
            dims: [x.rows(), width, classes],
            wanted,
            dtype,
            positions,
            rows,
            x: selected,
            weighted,
            logits,
        })
    }

    fn input_gradient(
        &self,
        cpu: Cpu,
        head: Matrix<'_>,
        weighted: &Scratch,
        upstream: f32,
        mut dx: MatrixMut<'_>,
    ) {
        let rows = self.rows.iter().zip(&self.positions).zip(weighted.chunks_exact(head.cols()));
        vectorised!(cpu, |s| for ((row, &position), weighted) in rows {
            let (right, mut dx) = (head.row(row.label), dx.row(position));
            let factor = s.splat((f64::from(upstream) / row.total()) as f32);
            vectors!(s, weighted.len(), |at| {
                s.write(
                    &mut dx,
                    at,
                    (s.read(weighted, at) - s.read(right, at) * s.splat(row.others)) * factor,
                );
            });
        });
    }

    fn head_gradient(&self, cpu: Cpu, head: Matrix<'_>, upstream: f32, d_head: MatrixMut<'_>) -> Result<()> {
        let (count, dtype) = (self.rows.len(), operand(head));
        let x = self.x.typed(self.dtype, head.cols());
        let factors: Vec<_> =
            self.rows.iter().map(|row| (f64::from(upstream) / row.total()) as f32).collect();
        threads::try_for_each(
            threads::count(count * head.rows() * head.cols()),
            d_head.bands(TILE),
            |(tile, out)| {
                let mut computed;
                let logits = if let Some(kept) = &self.logits {
                    kept.matrix(head.rows()).block(0..count, tile.clone())
                } else {
                    computed = Scratch::new(count * tile.len())?;
                    gemm::serial(
                        cpu,
                        &[[x, head.row_block(tile.clone()).t()]],
                        Start::Zero,
                        computed.matrix_mut(tile.len()),
                    )?;
                    computed.matrix(tile.len())
                };
                let mut gradient = Scratch::new(count * tile.len())?;
                let (mut d_logits, rows, tile) =
                    (gradient.typed_mut(dtype, tile.len()), self.rows.iter().zip(&factors), &tile);
                vectorised!(cpu, |s| for (index, (row, &factor)) in rows.enumerate() {
                    let (logits, mut d_logits) = (logits.row(index), d_logits.row(index));
                    vectors!(s, logits.len(), |at| {
                        s.write(
                            &mut d_logits,
                            at,
                            s.exp(s.read(logits, at) - s.splat(row.largest)) * s.splat(factor),
                        );
                    });
                    if let Some(at) = row.label_in(tile) {
                        write_tail(d_logits, at, &[-row.others * factor]);
                    }
                });
                gemm::serial(cpu, &[[gradient.typed(dtype, tile.len()).t(), x]], Start::Zero, out)
            },
        )
    }
}

/// The part of a [`Pass`] that one thread fills at a time.
struct Band<'a> {
    x: Matrix<'a>,
    rows: &'a mut [Row],
    weighted: Option<&'a mut [f32]>,
    logits: Option<&'a mut [f32]>,
}

impl Band<'_> {
    fn scan(mut self, cpu: Cpu, head: Matrix<'_>) -> Result<()> {
        let (count, width, dtype) = (self.rows.len(), head.cols(), operand(head));
        for tile in blocks(head.rows(), TILE) {
            let weights = head.row_block(tile.clone());
            let (mut logits, mut powers) =
                (Scratch::new(count * tile.len())?, Scratch::new(count * tile.len())?);
            gemm::serial(cpu, &[[self.x, weights.t()]], Start::Zero, logits.matrix_mut(tile.len()))?;
            if let Some(kept) = &mut self.logits {
                for (kept, logits) in kept.chunks_exact_mut(head.rows()).zip(logits.chunks_exact(tile.len()))
                {
                    kept[tile.clone()].copy_from_slice(logits);
                }
            }
            self.absorb(cpu, &tile, &mut logits, powers.typed_mut(dtype, tile.len()));
            if let Some(weighted) = &mut self.weighted {
                let powers = powers.typed(dtype, tile.len());
                gemm::serial(
                    cpu,
                    &[[powers, weights]],
                    Start::Output,
                    Target::from(&mut **weighted).matrix(width),
                )?;
            }
        }
        Ok(())
    }

    /// Adds a tile to each row's sum, and writes the wrong classes' exponentials.
    fn absorb(&mut self, cpu: Cpu, tile: &Range<usize>, logits: &mut [f32], mut powers: MatrixMut<'_>) {
        let (width, mut weighted) = (self.x.cols(), self.weighted.as_deref_mut());
        let rows = self.rows.iter_mut().zip(logits.chunks_exact_mut(tile.len())).enumerate();
        vectorised!(cpu, |s| for (index, (row, logits)) in rows {
            let largest = largest(s, Slice::new(logits), row.largest);
            if largest > row.largest {
                let shrink = (row.largest - largest).exp();
                (row.largest, row.others) = (largest, row.others * shrink);
                if let Some(weighted) = &mut weighted {
                    scale(cpu, &mut weighted[index * width..][..width], shrink);
                }
            }
            if let Some(at) = row.label_in(tile) {
                row.label_logit = std::mem::replace(&mut logits[at], f32::NEG_INFINITY);
            }
            row.others += exponentials(s, Slice::new(logits), largest, powers.row(index));
        });
    }
}

impl Cpu {
    /// Computes the [loss](Pass::loss), and much of the gradients of `x` and the head if they are `wanted`.
    pub fn cross_entropy(self, op: &CrossEntropy<'_>, wanted: [bool; 2]) -> Result<Pass> {
        Pass::new(self, op, wanted)
    }

    /// The gradients that `pass` was made for, given the loss's, and its head again.
    pub fn cross_entropy_backward(
        self,
        pass: &Pass,
        head: Slice<'_>,
        upstream: f32,
    ) -> Result<[Option<Buffer>; 2]> {
        let [rows, width, classes] = pass.dims;
        let head = matrix("head", head, classes, width)?;
        let dx = pass.weighted.as_ref().map(|weighted| {
            Output::zeros(rows, width, pass.dtype)?.filled(|dx| {
                pass.input_gradient(self, head, weighted, upstream, dx);
                Ok(())
            })
        });
        let d_head = pass.wanted[1].then(|| {
            if pass.rows.is_empty() {
                return Ok(Output::zeros(classes, width, head.dtype())?.finish());
            }
            // SAFETY: the bands cover it, and each is the whole output of a product.
            unsafe { Output::like(head) }?.filled(|out| pass.head_gradient(self, head, upstream, out))
        });
        Ok([dx.transpose()?, d_head.transpose()?])
    }
}
