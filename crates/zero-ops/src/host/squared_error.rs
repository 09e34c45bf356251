//! The sum of squared differences.

use zero_device::{Buffer, Slice};

use super::elementwise::{alike, map, map_parts};
use super::simd::{Simd, vectorised, vectors};
use super::{Cpu, Result};
use zero_kernels::blocks;

/// The elements that are summed in fp32. Those sums are added in fp64.
const RUN: usize = 1024;

impl Cpu {
    /// The sum of `(x - target)²`.
    pub fn squared_error(self, x: Slice<'_>, target: Slice<'_>) -> Result<f32> {
        alike(["x", "target"], [x, target])?;
        let sums = blocks(x.len(), RUN).map(|run| {
            let (x, target) = (x.range(run.clone()), target.range(run));
            vectorised!(self, |s| {
                let mut sum = s.splat(0.0);
                vectors!(s, x.len(), |at| {
                    let difference = s.read(x, at) - s.read(target, at);
                    sum = s.mul_add(difference, difference, sum);
                });
                f64::from(s.sum_lanes(sum))
            })
        });
        Ok(sums.sum::<f64>() as f32)
    }

    /// The gradient of `x`, given the sum's.
    pub fn squared_error_backward(self, x: Slice<'_>, target: Slice<'_>, upstream: f32) -> Result<Buffer> {
        map!(self, x.dtype(), |s, x, target| (x - target) * s.splat(2.0 * upstream))
    }
}
