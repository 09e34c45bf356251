//! The host's side of [`Gemm`](crate::gemm::Gemm).

use zero_device::{Slice, SliceMut, View, ViewMut};
use zero_kernels::{Isa, blocks, cast};

use super::gemm::{self, Start};
use super::target::Target;
use super::view::Matrix;
use super::{Cpu, Result};

/// The elements that are scaled and rounded together, within the first-level cache.
const BLOCK: usize = 2048;

/// Rows of `width` elements, or their transpose.
pub(crate) struct Factor<'a> {
    pub values: View<'a>,
    pub width: usize,
    pub transposed: bool,
}

fn matrix(factor: Factor<'_>) -> Result<Matrix<'_>> {
    let stored = Matrix::new(factor.values.host()?, factor.width);
    Ok(if factor.transposed { stored.t() } else { stored })
}

impl Cpu {
    /// `c = alpha a b + beta c`, for matrices that fit each other. `sums` is as long as `c`.
    pub(crate) fn gemm(
        self,
        alpha: f32,
        [a, b]: [Factor<'_>; 2],
        beta: f32,
        mut c: ViewMut<'_>,
        cols: usize,
        sums: &mut [f32],
    ) -> Result<()> {
        let isa = Isa::detect();
        gemm::parallel(
            self,
            &[[matrix(a)?, matrix(b)?]],
            Start::Zero,
            Target::from(&mut *sums).matrix(cols),
        )?;
        let mut old = [0f32; BLOCK];
        for block in blocks(sums.len(), BLOCK) {
            let (sums, old, c) =
                (&mut sums[block.clone()], &mut old[..block.len()], c.reborrow().range(block));
            if beta != 0.0 {
                cast(isa, c.as_view().host()?, SliceMut::new(old));
            }
            sums.iter_mut().zip(old).for_each(|(sum, old)| *sum = alpha * *sum + beta * *old);
            cast(isa, Slice::new(sums), c.host()?);
        }
        Ok(())
    }
}
