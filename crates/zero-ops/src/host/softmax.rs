//! Softmax over rows, and the row kernels that cross-entropy shares with it.
#![allow(unsafe_code, reason = "outputs are not cleared first")]

use zero_device::{Buffer, Slice};

use super::error::{matrix, rows_of};
use super::output::Output;
use super::scratch::Scratch;
use super::simd::{Simd, vectorised, vectors};
use super::target::Target;
use super::{Cpu, Result, threads};

/// The largest element, and at least `floor`.
#[inline(always)]
pub(super) fn largest<S: Simd>(s: S, row: Slice<'_>, floor: f32) -> f32 {
    let mut largest = s.splat(floor);
    vectors!(s, row.len(), |at| {
        largest = s.max(s.read_or(row, at, floor), largest);
    });
    s.max_lane(largest)
}

/// Writes `e^(x - shift)` for each element, and returns the sum of the unrounded results.
#[inline(always)]
pub(super) fn exponentials<S: Simd>(s: S, row: Slice<'_>, shift: f32, mut out: Target<'_>) -> f32 {
    let mut sum = s.splat(0.0);
    vectors!(s, row.len(), |at| {
        let power = s.exp(s.read_or(row, at, f32::NEG_INFINITY) - s.splat(shift));
        s.write(&mut out, at, power);
        sum = sum + power;
    });
    s.sum_lanes(sum)
}

/// Writes the softmax of `row`.
#[inline(always)]
fn probabilities<S: Simd>(s: S, row: Slice<'_>, out: &mut [f32]) {
    let sum = exponentials(s, row, largest(s, row, f32::MIN), Target::from(&mut *out));
    vectors!(s, row.len(), |at| {
        let probability = s.read(&*out, at) * s.splat(sum.recip());
        s.write(&mut *out, at, probability);
    });
}

/// Writes the gradient of the logits whose softmax is `p`, given the gradient `dp`.
#[inline(always)]
fn logit_gradient<S: Simd>(s: S, p: &[f32], dp: Slice<'_>, mut out: Target<'_>) {
    let mut mean = s.splat(0.0);
    vectors!(s, p.len(), |at| {
        mean = s.mul_add(s.read(p, at), s.read(dp, at), mean);
    });
    let mean = s.splat(s.sum_lanes(mean));
    vectors!(s, p.len(), |at| {
        s.write(&mut out, at, s.read(p, at) * (s.read(dp, at) - mean));
    });
}

impl Cpu {
    /// The softmax of each row of `width` elements.
    pub fn softmax(self, x: Slice<'_>, width: usize) -> Result<Buffer> {
        by_rows(self, x, None, width)
    }

    /// The gradient of `x`.
    pub fn softmax_backward(self, x: Slice<'_>, dy: Slice<'_>, width: usize) -> Result<Buffer> {
        by_rows(self, x, Some(dy), width)
    }
}

/// The softmax of `x` or, given its gradient, that of `x`.
fn by_rows(cpu: Cpu, x: Slice<'_>, dy: Option<Slice<'_>>, width: usize) -> Result<Buffer> {
    let x = rows_of("x", x, width)?;
    // SAFETY: the bands cover it, and every vector of each row is written.
    let (dy, mut out) =
        (dy.map(|dy| matrix("dy", dy, x.rows(), width)).transpose()?, unsafe { Output::like(x) }?);
    threads::for_bands(out.matrix(), |rows, mut out| {
        let p = &mut *Scratch::new(x.cols())?;
        vectorised!(cpu, |s| for (index, row) in rows.enumerate() {
            let mut out = out.row(index);
            probabilities(s, x.row(row), p);
            if let Some(dy) = dy {
                logit_gradient(s, p, dy.row(row), out);
            } else {
                vectors!(s, p.len(), |at| {
                    s.write(&mut out, at, s.read(&*p, at));
                });
            }
        });
        Ok(())
    })?;
    Ok(out.finish())
}
