//! The innermost loop: a few rows of sums that stay in registers from their start to their rounding.
#![allow(unsafe_code)]

use zero_kernels::{DType, prefetch};

use crate::host::simd::Simd;
#[cfg(target_arch = "x86_64")]
use crate::host::simd::{Avx512, Avx512Bf16};
use crate::host::target::Address;
use crate::host::view::Prefetcher;

/// The rows of sums that stay in registers: 6 x 4 vectors of AVX-512's 32, or 6 x 2 of the others' 16.
pub(super) const ROWS: usize = 6;

/// The columns of a whole tile.
#[inline(always)]
pub(super) fn width<S: Simd>(_: S) -> usize {
    if S::LANES == 16 { 4 * S::LANES } else { 2 * S::LANES }
}

/// The one instruction that a product is made of.
pub(super) trait Multiply<S: Simd>: Copy {
    /// Whether tiles fetch the next block as they go. Those of single words are too short for that.
    const PREFETCHES: bool = false;

    /// Runs `f` in a function that is compiled for the instruction.
    #[inline(always)]
    fn enter(self, s: S, f: impl FnOnce()) {
        s.enter(f);
    }

    /// `sum` plus the product of each lane's words.
    fn add(self, s: S, a: S::V, b: S::V, sum: S::V) -> S::V;
}

#[derive(Clone, Copy)]
pub(super) struct Singles;

impl<S: Simd> Multiply<S> for Singles {
    #[inline(always)]
    fn add(self, s: S, a: S::V, b: S::V, sum: S::V) -> S::V {
        s.mul_add(a, b, sum)
    }
}

#[cfg(target_arch = "x86_64")]
impl Multiply<Avx512> for Avx512Bf16 {
    const PREFETCHES: bool = true;

    #[inline(always)]
    fn enter(self, _: Avx512, f: impl FnOnce()) {
        self.run(f);
    }

    #[inline(always)]
    fn add(self, _: Avx512, a: Vector, b: Vector, sum: Vector) -> Vector {
        self.dot(a, b, sum)
    }
}

#[cfg(target_arch = "x86_64")]
type Vector = <Avx512 as Simd>::V;

/// `vdpbf16ps` as two multiply-adds, the second element's first. The real one also flushes subnormals.
#[cfg(all(test, target_arch = "x86_64"))]
#[derive(Clone, Copy)]
pub(super) struct EmulatedPairs;

#[cfg(all(test, target_arch = "x86_64"))]
impl<S: Simd> Multiply<S> for EmulatedPairs {
    #[inline(always)]
    fn add(self, s: S, a: S::V, b: S::V, sum: S::V) -> S::V {
        let ([a0, a1], [b0, b1]) = (s.unpair(a), s.unpair(b));
        s.mul_add(a0, b0, s.mul_add(a1, b1, sum))
    }
}

/// The left operand's words, which need no alignment: `row` apart from row to row, and `step` apart along the sum.
#[derive(Clone, Copy)]
pub(super) struct Words<'a> {
    pub values: &'a [[u8; 4]],
    pub row: usize,
    pub step: usize,
}

/// `depth` words of each operand along the sum. Those of the right one are rows of [`width`] words.
#[derive(Clone, Copy)]
pub(super) struct Factors<'a> {
    pub left: Words<'a>,
    pub right: &'a [f32],
    pub depth: usize,
}

impl Factors<'_> {
    /// Whether there are words for this many rows of this width.
    #[inline(always)]
    pub fn cover(&self, rows: usize, width: usize) -> bool {
        let Self { left, right, depth } = self;
        (rows - 1) * left.row + (depth - 1) * left.step < left.values.len() && depth * width <= right.len()
    }

    /// Adds the products of the rows from `first` on.
    ///
    /// # Safety
    /// The factors must [cover](Self::cover) `first + HEIGHT` rows.
    #[inline(always)]
    unsafe fn add_to<S: Simd, M: Multiply<S>, const HEIGHT: usize, const VECTORS: usize>(
        &self,
        s: S,
        multiply: M,
        first: usize,
        mut prefetcher: Prefetcher,
        sums: &mut [[S::V; VECTORS]; HEIGHT],
    ) {
        let Words { values, row: stride, step } = self.left;
        let (mut left, mut right) = (values.as_ptr().wrapping_add(first * stride), self.right.as_ptr());
        let mut next_rows = left.wrapping_add(HEIGHT * stride);
        for _ in 0..self.depth {
            let mut b = [s.splat(0.0); VECTORS];
            for (vector, b) in b.iter_mut().enumerate() {
                // SAFETY: the caller vouches for `depth` whole rows.
                *b = unsafe { s.load_f32(right.add(vector * S::LANES)) };
            }
            for (row, sums) in sums.iter_mut().enumerate() {
                // SAFETY: the caller vouches for these rows.
                let word =
                    unsafe { left.wrapping_add(row.wrapping_mul(stride)).cast::<f32>().read_unaligned() };
                let a = s.splat(word);
                for (sum, b) in sums.iter_mut().zip(&b) {
                    *sum = multiply.add(s, a, *b, *sum);
                }
            }
            if M::PREFETCHES {
                prefetcher.step();
            }
            prefetch::<true>(next_rows.cast());
            next_rows = next_rows.wrapping_add(HEIGHT);
            (left, right) = (left.wrapping_add(step), right.wrapping_add(width(s)));
        }
    }
}

/// The rows of a sweep from `first` on.
#[derive(Clone, Copy)]
pub(super) struct Tile<'a> {
    pub first: usize,
    pub factors: &'a Factors<'a>,
    /// Single words that are added after `factors`.
    pub low_rank: Option<&'a Factors<'a>>,
    /// The fp32 sums to start from.
    pub from: Option<Address>,
    pub to: Address,
    pub prefetcher: Prefetcher,
}

impl Tile<'_> {
    /// # Safety
    /// As for [`Tile::run`], with `height` rows, which is 1, 3, 4 or [`ROWS`].
    #[inline(always)]
    pub unsafe fn of_height<S: Simd, const VECTORS: usize>(
        self,
        s: S,
        multiply: impl Multiply<S>,
        height: usize,
    ) {
        // SAFETY: passed on to the caller.
        unsafe {
            match height {
                ROWS => self.run::<S, ROWS, VECTORS>(s, multiply),
                4 => self.run::<S, 4, VECTORS>(s, multiply),
                3 => self.run::<S, 3, VECTORS>(s, multiply),
                _ => self.run::<S, 1, VECTORS>(s, multiply),
            }
        }
    }

    /// # Safety
    /// Both products' factors must [cover](Factors::cover) `first + HEIGHT` rows, and `from` and `to` must hold
    /// `HEIGHT` rows of `VECTORS` vectors.
    #[inline(always)]
    unsafe fn run<S: Simd, const HEIGHT: usize, const VECTORS: usize>(
        self,
        s: S,
        multiply: impl Multiply<S>,
    ) {
        // A function of its own keeps the sums, and the rows' addresses, in registers.
        multiply.enter(
            s,
            #[inline(always)]
            // SAFETY: every access lies within what the caller vouches for.
            move || unsafe {
                let mut sums = [[s.splat(0.0); VECTORS]; HEIGHT];
                macro_rules! each_sum {
                    ($address:expr, |$at:ident, $sum:ident| $body:expr) => {
                        for (row, sums) in sums.iter_mut().enumerate() {
                            for (vector, $sum) in sums.iter_mut().enumerate() {
                                let $at = $address.at(row, vector * S::LANES);
                                $body;
                            }
                        }
                    };
                }
                if let Some(from) = self.from {
                    each_sum!(from, |at, sum| *sum = s.load_f32(at));
                }
                self.factors.add_to(s, multiply, self.first, self.prefetcher, &mut sums);
                if let Some(low_rank) = self.low_rank {
                    low_rank.add_to(s, Singles, self.first, self.prefetcher, &mut sums);
                }
                match self.to.dtype() {
                    DType::BF16 => each_sum!(self.to, |at, sum| s.store_bf16(at, *sum)),
                    DType::F16 => each_sum!(self.to, |at, sum| s.store_f16(at, *sum)),
                    _ => each_sum!(self.to, |at, sum| s.store_f32(at, *sum)),
                }
            },
        );
    }
}
