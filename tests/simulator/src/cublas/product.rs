//! The inner loop of a matrix product: one tile, whose sums fill the registers of AVX2.

use crate::simd::vectorised;

pub(super) const ROWS: usize = 16;
pub(super) const COLUMNS: usize = 6;

/// The columns of the sum of `left[k] right[k]ᵀ`, in order of `k`.
pub(super) fn tile(left: &[[f32; ROWS]], right: &[[f32; COLUMNS]]) -> [[f32; ROWS]; COLUMNS] {
    vectorised(
        #[inline(always)]
        || {
            let mut sums = [[0f32; ROWS]; COLUMNS];
            for (left, right) in left.iter().zip(right) {
                let [a, b, c, d, e, f] = &mut sums;
                let add = |sums: &mut [f32; ROWS], factor: f32| {
                    for row in 0..ROWS {
                        sums[row] = left[row].mul_add(factor, sums[row]);
                    }
                };
                // Written out, because a loop would keep the sums in memory.
                add(a, right[0]);
                add(b, right[1]);
                add(c, right[2]);
                add(d, right[3]);
                add(e, right[4]);
                add(f, right[5]);
            }
            sums
        },
    )
}
