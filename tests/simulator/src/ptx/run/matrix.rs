//! The tensor cores' instructions.
//!
//! They work on 8×8 matrices of 16-bit elements, each in one register: lane `4r + i` holds columns `2i` (in
//! its low half) and `2i + 1` of row `r`. An accumulator has the same layout, with a register for each half.

use half::f16;
use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};

use super::Surroundings;
use super::shared::{Stamp, Touch};
use super::warp::Warp;
use crate::finding::{Result, found};
use crate::ptx::lanes::{Lanes, Mask};
use crate::ptx::syntax::Type;
use crate::ptx::{Matrix, Op, Space, WARP};
use crate::simd::vectorised;

/// An 8×8 matrix, row by row.
type Tile<T> = [T; 64];

#[inline(always)]
fn halves(register: &Lanes) -> Tile<u16> {
    let mut tile = [0; 64];
    for lane in 0..WARP {
        (tile[2 * lane], tile[2 * lane + 1]) = (register[lane] as u16, (register[lane] >> 16) as u16);
    }
    tile
}

#[inline(always)]
fn transposed(tile: &Tile<u16>) -> Tile<u16> {
    let mut result = [0; 64];
    for row in 0..8 {
        for column in 0..8 {
            result[8 * column + row] = tile[8 * row + column];
        }
    }
    result
}

#[inline(always)]
fn widened(tile: &Tile<u16>, ty: Type) -> Tile<f32> {
    let mut wide = [0.0; 64];
    if ty == Type::F16 {
        tile.reinterpret_cast::<f16>().convert_to_f32_slice(&mut wide);
    } else {
        for (wide, &bits) in wide.iter_mut().zip(tile) {
            *wide = f32::from_bits(u32::from(bits) << 16);
        }
    }
    wide
}

impl Warp {
    pub(super) fn matrix(
        &mut self,
        op: &Op,
        matrix: Matrix,
        pc: usize,
        around: &mut Surroundings<'_>,
    ) -> Result {
        vectorised(
            #[inline(always)]
            || {
                match matrix {
                    Matrix::Multiply(ty) => self.multiply(op, ty),
                    Matrix::Load { space, offset, count } => {
                        return self.load_matrices(op, space, offset, count.into(), pc, around);
                    }
                    Matrix::Transpose { count } => {
                        for index in 0..count.into() {
                            let tile = transposed(&halves(self.get(op.from[index])));
                            let pair =
                                |lane: usize| u64::from(tile[2 * lane + 1]) << 16 | u64::from(tile[2 * lane]);
                            self.set(op.to[index], Mask::MAX, &Lanes::from_fn(pair));
                        }
                    }
                }
                Ok(())
            },
        )
    }

    /// A's tiles go down its 16 rows first, then along `k`. B's go along `k`, with its columns as their rows.
    /// Products are exact, and each sum rounds to nearest; the hardware's order and rounding are unspecified.
    #[inline(always)]
    fn multiply(&mut self, op: &Op, ty: Type) {
        let (mut a, mut b, mut sums) = ([[0.0; 64]; 4], [[0.0; 64]; 2], [[0f32; 64]; 2]);
        for (tile, &from) in a.iter_mut().zip(&op.from[..4]) {
            *tile = widened(&halves(self.get(from)), ty);
        }
        for (tile, &from) in b.iter_mut().zip(&op.from[4..6]) {
            *tile = widened(&transposed(&halves(self.get(from))), ty);
        }
        for (half, sum) in sums.iter_mut().enumerate() {
            let (even, odd) = (self.get(op.from[6 + 2 * half]), self.get(op.from[7 + 2 * half]));
            for lane in 0..WARP {
                (sum[2 * lane], sum[2 * lane + 1]) =
                    (f32::from_bits(even[lane] as u32), f32::from_bits(odd[lane] as u32));
            }
            accumulate(sum, &a[half], &b[0]);
            accumulate(sum, &a[half + 2], &b[1]);
        }
        for (index, &to) in op.to.iter().enumerate() {
            let sum = &sums[index / 2];
            self.set(to, Mask::MAX, &Lanes::from_fn(|lane| sum[2 * lane + index % 2].to_bits().into()));
        }
    }

    /// Lane `8m + r` gives the address of row `r` of matrix `m`.
    #[inline(always)]
    fn load_matrices(
        &mut self,
        op: &Op,
        space: Space,
        offset: i32,
        count: usize,
        pc: usize,
        around: &mut Surroundings<'_>,
    ) -> Result {
        let mut words = [[0u32; WARP]; 4];
        let stamp = Stamp::new(around.times, pc, self.first_thread).of_several();
        for lane in 0..8 * count {
            let address = self.get(op.from[0])[lane].wrapping_add_signed(offset.into());
            if space == Space::Generic && Space::of_generic(address) != Space::Shared {
                return Err(
                    self.blame(lane, found!(Misuse, "ldmatrix of {address:#x}, which is not shared memory"))
                );
            }
            let row = around.shared.touch::<16>(address, Touch::Read, stamp, around.times);
            let row = row.map_err(|fault| self.blame(lane, fault))?;
            for (word, bytes) in words[lane / 8][lane % 8 * 4..][..4].iter_mut().zip(row.as_chunks().0) {
                *word = u32::from_le_bytes(*bytes);
            }
        }
        for (&to, words) in op.to.iter().zip(&words).take(count) {
            self.set(to, Mask::MAX, &Lanes::from_fn(|lane| words[lane].into()));
        }
        Ok(())
    }
}

#[inline(always)]
fn accumulate(sum: &mut Tile<f32>, a: &Tile<f32>, b: &Tile<f32>) {
    for (sum, a) in sum.as_chunks_mut::<8>().0.iter_mut().zip(a.as_chunks::<8>().0) {
        let mut row = *sum;
        for (a, b) in a.iter().zip(b.as_chunks::<8>().0) {
            for column in 0..8 {
                row[column] += a * b[column];
            }
        }
        *sum = row;
    }
}
