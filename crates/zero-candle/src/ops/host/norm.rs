//! RMSNorm and LayerNorm.

use candle_core::{Result, Tensor};

use super::scratch::Scratch;
use super::simd::{Simd, vectorised, vectors};
use super::tensor::{Input, Output};
use super::view::Slice;
use super::{Cpu, gemm, threads};
use crate::ops::graph::Gradients;
use crate::ops::norm::Norm;

/// The rows that share a partial sum of the weight's gradient. Fixed, so that threads change no bit.
const GROUP: usize = 32;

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

pub fn forward(cpu: Cpu, op: &Norm) -> Result<Tensor> {
    let (x, weight) = (Input::new(&op.x)?, Input::new(&op.weight)?);
    let bias = op.bias.as_deref().map(Input::new).transpose()?;
    let (x, weight, bias) = (x.matrix(), weight.flat(), bias.as_ref().map(Input::flat));
    Ok(Output::like(&op.x).filled(|out| {
        threads::for_bands(out, |rows, mut out| {
            let deviations = &mut *Scratch::new(x.cols());
            vectorised!(cpu, |s| for (index, row) in rows.enumerate() {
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
        });
    }))
}

/// The gradients of `x`, the weight and the bias.
pub fn backward(cpu: Cpu, op: &Norm, dy: &Tensor) -> Result<Gradients<3>> {
    let (x, weight, dy) = (Input::new(&op.x)?, Input::new(&op.weight)?, Input::new(dy)?);
    let (x, weight, dy) = (x.matrix(), weight.flat(), dy.matrix());
    let (width, weight_trains) = (x.cols(), op.weight.wanted());
    let mut dx = Output::like(&op.x);
    let mut partial_sums = Scratch::zeros(x.rows().div_ceil(GROUP) * width);
    let groups = dx.matrix().bands(GROUP).zip(partial_sums.chunks_mut(width));
    threads::for_each(
        threads::count(x.rows() * width * threads::ELEMENT),
        groups,
        |((rows, mut dx), d_weight)| {
            let deviations = &mut *Scratch::new(width);
            vectorised!(cpu, |s| for (index, row) in rows.enumerate() {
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
                    s.write(&mut dx, at, (d_normal - mean - s.read(&*deviations, at) * projection) * scale);
                });
            });
        },
    );
    let sums = |of: &Tensor, rows| Output::like(of).filled(|out| gemm::column_sums(cpu, rows, out));
    Ok([
        Some(dx.finish()),
        weight_trains.then(|| sums(&op.weight, partial_sums.matrix(width))),
        op.bias.as_ref().filter(|bias| bias.wanted()).map(|bias| sums(bias, dy)),
    ])
}
