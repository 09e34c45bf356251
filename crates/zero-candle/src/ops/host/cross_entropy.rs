//! The head and its cross-entropy, a tile of the vocabulary at a time.
//!
//! Forward reads the head once. For each row it keeps the largest logit so far and, relative to that, the sum
//! of the wrong classes' exponentials and of their weight rows times those exponentials; both are rescaled
//! when the largest grows. That gives the loss and the input's gradient with no logits kept. Leaving the
//! label out of the sums avoids cancellation when its probability is near one.
//!
//! The head's gradient needs every row's final sum, so backward makes it, tile by tile.

use std::ops::Range;

use candle_core::{DType, Result, Tensor};

use super::elementwise::scale;
use super::embedding::select;
use super::gemm::{self, Start};
use super::scratch::Scratch;
use super::simd::{Simd, vectorised, vectors, write_tail};
use super::softmax::{exponentials, largest};
use super::tensor::{Input, Output};
use super::view::{Matrix, MatrixMut, Slice, SliceMut};
use super::{Cpu, threads};
use crate::ops::blocks;
use crate::ops::cross_entropy::CrossEntropy;
use crate::ops::graph::Gradients;

/// The classes in a tile, and the most rows: together, logits that stay in the second-level cache.
const TILE: usize = 384;
const BAND: usize = 256;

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

/// What a pass over the head leaves, for the rows that have a label.
pub struct Pass {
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
    if head.values().dtype() == DType::BF16 { DType::BF16 } else { DType::F32 }
}

impl Pass {
    fn new(cpu: Cpu, op: &CrossEntropy, for_backward: bool) -> Result<Self> {
        let (x, head) = (Input::new(&op.x)?, Input::new(&op.head)?);
        let (head, dtype) = (head.matrix(), op.x.dtype());
        let (classes, width) = (head.rows(), head.cols());
        let labelled = op.labels.to_vec1::<i64>()?.into_iter().enumerate().filter_map(|(position, label)| {
            let label = usize::try_from(label).ok()?;
            Some((position, Row { label, label_logit: 0.0, largest: f32::MIN, others: 0.0 }))
        });
        let (positions, mut rows): (Vec<_>, Vec<_>) = labelled.unzip();
        let count = rows.len();
        let mut selected = Scratch::new(count * width);
        select(cpu, x.matrix(), &positions, selected.typed_mut(dtype).matrix(width));
        let mut weighted = (for_backward && op.x.wanted()).then(|| Scratch::zeros(count * width));
        let mut logits =
            (for_backward && op.head.wanted() && count <= width).then(|| Scratch::new(count * classes));

        let threads = threads::count(count * classes * width);
        let band = count.div_ceil(count.div_ceil(BAND).next_multiple_of(threads).max(1)).max(1);
        let mut weighted_bands = weighted.as_mut().map(|all| all.chunks_mut(band * width));
        let mut logit_bands = logits.as_mut().map(|all| all.chunks_mut(band * classes));
        let bands = blocks(count, band).zip(rows.chunks_mut(band)).map(|(range, rows)| Band {
            x: selected.typed(dtype).matrix(width).row_block(range),
            rows,
            weighted: weighted_bands.as_mut().and_then(Iterator::next),
            logits: logit_bands.as_mut().and_then(Iterator::next),
        });
        threads::for_each(threads, bands, |band| band.scan(cpu, head));
        Ok(Self { positions, rows, x: selected, weighted, logits })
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

    fn head_gradient(&self, cpu: Cpu, head: Matrix<'_>, upstream: f32, d_head: MatrixMut<'_>) {
        let (count, dtype) = (self.rows.len(), operand(head));
        let x = self.x.typed(head.values().dtype()).matrix(head.cols());
        let factors: Vec<_> =
            self.rows.iter().map(|row| (f64::from(upstream) / row.total()) as f32).collect();
        threads::for_each(
            threads::count(count * head.rows() * head.cols()),
            d_head.bands(TILE),
            |(tile, out)| {
                let mut computed;
                let logits = if let Some(kept) = &self.logits {
                    kept.matrix(head.rows()).block(0..count, tile.clone())
                } else {
                    computed = Scratch::new(count * tile.len());
                    gemm::serial(
                        cpu,
                        &[[x, head.row_block(tile.clone()).t()]],
                        Start::Zero,
                        computed.matrix_mut(tile.len()),
                    );
                    computed.matrix(tile.len())
                };
                let mut gradient = Scratch::new(count * tile.len());
                let (mut d_logits, rows, tile) =
                    (gradient.typed_mut(dtype).matrix(tile.len()), self.rows.iter().zip(&factors), &tile);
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
                gemm::serial(cpu, &[[gradient.typed(dtype).matrix(tile.len()).t(), x]], Start::Zero, out);
            },
        );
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
    fn scan(mut self, cpu: Cpu, head: Matrix<'_>) {
        let (count, width, dtype) = (self.rows.len(), head.cols(), operand(head));
        for tile in blocks(head.rows(), TILE) {
            let weights = head.row_block(tile.clone());
            let (mut logits, mut powers) =
                (Scratch::new(count * tile.len()), Scratch::new(count * tile.len()));
            gemm::serial(cpu, &[[self.x, weights.t()]], Start::Zero, logits.matrix_mut(tile.len()));
            if let Some(kept) = &mut self.logits {
                for (kept, logits) in kept.chunks_exact_mut(head.rows()).zip(logits.chunks_exact(tile.len()))
                {
                    kept[tile.clone()].copy_from_slice(logits);
                }
            }
            self.absorb(cpu, &tile, &mut logits, powers.typed_mut(dtype).matrix(tile.len()));
            if let Some(weighted) = &mut self.weighted {
                let powers = powers.typed(dtype).matrix(tile.len());
                gemm::serial(cpu, &[[powers, weights]], Start::Output, SliceMut::F32(weighted).matrix(width));
            }
        }
    }

    /// Adds a tile to each row's sum, and writes the wrong classes' exponentials.
    fn absorb(&mut self, cpu: Cpu, tile: &Range<usize>, logits: &mut [f32], mut powers: MatrixMut<'_>) {
        let (width, mut weighted) = (self.x.cols(), self.weighted.as_deref_mut());
        let rows = self.rows.iter_mut().zip(logits.chunks_exact_mut(tile.len())).enumerate();
        vectorised!(cpu, |s| for (index, (row, logits)) in rows {
            let largest = largest(s, Slice::F32(logits), row.largest);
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
            row.others += exponentials(s, Slice::F32(logits), largest, powers.row(index));
        });
    }
}

/// The loss, and what backward needs if it is expected.
pub fn forward(cpu: Cpu, op: &CrossEntropy) -> Result<(Tensor, Option<Pass>)> {
    let pass = Pass::new(cpu, op, op.expects_backward)?;
    let loss = pass.rows.iter().fold(0.0, |sum, row| sum + row.total().ln() - row.label_offset());
    Ok((Tensor::new(loss as f32, op.x.device())?, op.expects_backward.then_some(pass)))
}

/// The gradients of the input and the head.
pub fn backward(cpu: Cpu, op: &CrossEntropy, pass: Option<&Pass>, upstream: &Tensor) -> Result<Gradients<2>> {
    let Some(pass) = pass else { return backward(cpu, op, Some(&Pass::new(cpu, op, true)?), upstream) };
    let (upstream, head) = (upstream.to_scalar::<f32>()?, Input::new(&op.head)?);
    let dx = pass.weighted.as_ref().map(|weighted| {
        Output::zeros_like(&op.x).filled(|dx| pass.input_gradient(cpu, head.matrix(), weighted, upstream, dx))
    });
    let d_head = op.head.gradient(|| {
        if pass.rows.is_empty() {
            return op.head.zeros_like();
        }
        Ok(Output::like(&op.head).filled(|out| pass.head_gradient(cpu, head.matrix(), upstream, out)))
    })?;
    Ok([dx, d_head])
}
