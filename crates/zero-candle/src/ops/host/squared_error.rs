//! The sum of squared differences.

use candle_core::{Result, Tensor};

use super::Cpu;
use super::simd::{Simd, vectorised, vectors};
use super::tensor::{Input, Output};
use crate::ops::blocks;

/// The elements that are summed in fp32. Those sums are added in fp64.
const RUN: usize = 1024;

pub fn forward(cpu: Cpu, a: &Tensor, b: &Tensor) -> Result<Tensor> {
    let (first, second) = (Input::new(a)?, Input::new(b)?);
    let sums = blocks(a.elem_count(), RUN).map(|run| {
        let (a, b) = (first.flat().range(run.clone()), second.flat().range(run));
        vectorised!(cpu, |s| {
            let mut sum = s.splat(0.0);
            vectors!(s, a.len(), |at| {
                let difference = s.read(a, at) - s.read(b, at);
                sum = s.mul_add(difference, difference, sum);
            });
            f64::from(s.sum_lanes(sum))
        })
    });
    Tensor::new(sums.sum::<f64>() as f32, a.device())
}

/// The gradient of `a`.
pub fn backward(cpu: Cpu, a: &Tensor, b: &Tensor, upstream: &Tensor) -> Result<Tensor> {
    let (factor, mut gradient) = (2.0 * upstream.to_scalar::<f32>()?, Output::like(a));
    let (a, b) = (Input::new(a)?, Input::new(b)?);
    let (a, b, mut out) = (a.flat(), b.flat(), gradient.flat());
    vectorised!(cpu, |s| vectors!(s, a.len(), |at| {
        s.write(&mut out, at, (s.read(a, at) - s.read(b, at)) * s.splat(factor));
    }));
    Ok(gradient.finish())
}
