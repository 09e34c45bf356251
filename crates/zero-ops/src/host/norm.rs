//! RMSNorm and LayerNorm.
#![allow(unsafe_code, reason = "outputs are not cleared first")]

use zero_device::{Buffer, Slice};

use super::error::{matrix, rows_of};
use super::output::Output;
use super::scratch::Scratch;
use super::simd::{Simd, vectorised, vectors};
use super::view::Matrix;
use super::{Cpu, Result, gemm, threads};

/// The rows that share a partial sum of the weight's gradient. Fixed, so that threads change no bit.
const GROUP: usize = 32;

/// The arguments of a norm over rows as long as its weight.
#[derive(Clone, Copy, Debug)]
pub struct Norm<'a> {
    x: Slice<'a>,
    weight: Slice<'a>,
    bias: Option<Slice<'a>>,
    /// Whether the mean is subtracted.
    centred: bool,
    eps: f32,
}

impl<'a> Norm<'a> {
    /// `x / sqrt(mean(x²) + eps) * weight`
    pub fn rms(x: Slice<'a>, weight: Slice<'a>, eps: f32) -> Self {
        Self { x, weight, bias: None, centred: false, eps }
    }

    /// `(x - mean) / sqrt(variance + eps) * weight + bias`
    pub fn layer(x: Slice<'a>, weight: Slice<'a>, bias: Option<Slice<'a>>, eps: f32) -> Self {
        Self { x, weight, bias, centred: true, eps }
    }

    /// Checks the arguments, and returns `x`.
    fn rows(&self) -> Result<Matrix<'a>> {
        let width = rows_of("weight", self.weight, 1)?.rows();
        self.bias.map(|bias| matrix("bias", bias, 1, width)).transpose()?;
        rows_of("x", self.x, width)
    }
}

/// Writes the row, less its mean if `centred`, and returns what to multiply that by to normalise it.
#[inline(always)]
fn centre<S: Simd>(s: S, x: Slice<'_>, centred: bool, eps: f32, out: &mut [f32]) -> f32 {
    let (mut sum, mut squares) = (s.splat(0.0), s.splat(0.0));
    if centred {
        vectors!(s, x.len(), |at| {
            sum = sum + s.read(x, at);
        });
    }
    let mean = s.sum_lanes(sum) / x.len() as f32;
    vectors!(s, x.len(), |at| {
        let deviation = s.read_or(x, at, mean) - s.splat(mean);
        s.write(&mut *out, at, deviation);
        squares = s.mul_add(deviation, deviation, squares);
    });
    (s.sum_lanes(squares) / x.len() as f32 + eps).sqrt().recip()
}

impl Cpu {
    /// The normalised rows, in `x`'s dtype.
    pub fn norm(self, op: &Norm<'_>) -> Result<Buffer> {
        let (x, weight, bias) = (op.rows()?, op.weight, op.bias);
        // SAFETY: the bands cover it, and every vector of each row is written.
        unsafe { Output::like(x) }?.filled(|out| {
            threads::for_bands(out, |rows, mut out| {
                let deviations = &mut *Scratch::new(x.cols())?;
                vectorised!(self, |s| for (index, row) in rows.enumerate() {
                    let scale = s.splat(centre(s, x.row(row), op.centred, op.eps, deviations));
                    let mut out = out.row(index);
                    vectors!(s, x.cols(), |at| {
                        let mut y = s.read(&*deviations, at) * scale * s.read(weight, at);
                        if let Some(bias) = bias {
                            y = y + s.read(bias, at);
                        }
                        s.write(&mut out, at, y);
                    });
                });
                Ok(())
            })
        })
    }

    /// The gradients of `x`, the weight and the bias, as far as they are `wanted`.
    pub fn norm_backward(
        self,
        op: &Norm<'_>,
        dy: Slice<'_>,
        wanted: [bool; 3],
    ) -> Result<[Option<Buffer>; 3]> {
        let (x, weight, [x_trains, weight_trains, bias_trains]) = (op.rows()?, op.weight, wanted);
        let (width, dy) = (x.cols(), matrix("dy", dy, x.rows(), x.cols())?);
        // SAFETY: the groups cover it, and every vector of each row is written.
        let mut dx = unsafe { Output::like(x) }?;
        let mut partial_sums = Scratch::zeros(x.rows().div_ceil(GROUP) * width)?;
        let groups = dx.matrix().bands(GROUP).zip(partial_sums.chunks_mut(width));
        threads::try_for_each(
            threads::count(x.rows() * width * threads::ELEMENT),
            groups,
            |((rows, mut dx), d_weight)| {
                let deviations = &mut *Scratch::new(width)?;
                vectorised!(self, |s| for (index, row) in rows.enumerate() {
                    let scale = s.splat(centre(s, x.row(row), op.centred, op.eps, deviations));
                    let (dy, mut dx) = (dy.row(row), dx.row(index));
                    let (mut sum, mut dot) = (s.splat(0.0), s.splat(0.0));
                    vectors!(s, width, |at| {
                        let (normal, dy) = (s.read(&*deviations, at) * scale, s.read(dy, at));
                        let d_normal = dy * s.read(weight, at);
                        (sum, dot) = (sum + d_normal, s.mul_add(d_normal, normal, dot));
                        if weight_trains {
                            let total = s.mul_add(dy, normal, s.read(&*d_weight, at));
                            s.write(&mut *d_weight, at, total);
                        }
                    });
                    let mean = s.splat(if op.centred { s.sum_lanes(sum) / width as f32 } else { 0.0 });
                    let projection = s.splat(s.sum_lanes(dot) / width as f32) * scale;
                    vectors!(s, width, |at| {
                        let d_normal = s.read(dy, at) * s.read(weight, at);
                        s.write(
                            &mut dx,
                            at,
                            (d_normal - mean - s.read(&*deviations, at) * projection) * scale,
                        );
                    });
                });
                Ok(())
            },
        )?;
        // SAFETY: it is the whole output of a product.
        let sums =
            |of, rows| unsafe { Output::row_like(of) }?.filled(|out| gemm::column_sums(self, rows, out));
        Ok([
            x_trains.then(|| dx.finish()),
            weight_trains.then(|| sums(weight, partial_sums.matrix(width))).transpose()?,
            op.bias.filter(|_| bias_trains).map(|bias| sums(bias, dy)).transpose()?,
        ])
    }
}
