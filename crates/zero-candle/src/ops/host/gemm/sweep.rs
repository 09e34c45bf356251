//! The inner loops: one packed block of the right operand times every row of a band, a few rows at a time.
#![allow(unsafe_code)]

use super::pack::Word;
use crate::ops::host::Cpu;
#[cfg(target_arch = "x86_64")]
use crate::ops::host::simd::{Avx512, Avx512Bf16, Bf16Dot};
use crate::ops::host::simd::{Simd, prefetch, vectors};
use crate::ops::host::view::{Footprint, MatrixMut};

/// The rows of sums that stay in registers: 6 x 4 vectors of AVX-512's 32, or 6 x 2 of the others' 16.
pub(super) const ROWS: usize = 6;

/// The columns that one sweep computes.
pub(super) fn width(cpu: Cpu) -> usize {
    match cpu {
        Cpu::Plain(s) => width_of(s),
        #[cfg(target_arch = "x86_64")]
        Cpu::Avx2(s) => width_of(s),
        #[cfg(target_arch = "x86_64")]
        Cpu::Avx512(s, _) => width_of(s),
    }
}

#[inline(always)]
fn width_of<S: Simd>(_: S) -> usize {
    if S::LANES == 16 { 4 * S::LANES } else { 2 * S::LANES }
}

/// Whether sweeps can take [`Word::Pair`].
pub(super) fn has_pairs(cpu: Cpu) -> bool {
    match cpu {
        #[cfg(target_arch = "x86_64")]
        Cpu::Avx512(_, dot) => !matches!(dot, Bf16Dot::Absent),
        _ => false,
    }
}

/// The one instruction that a product is made of.
trait Multiply<S: Simd>: Copy {
    /// Runs `f` in a function that is compiled for the instruction.
    #[inline(always)]
    fn enter(self, s: S, f: impl FnOnce()) {
        s.enter(f);
    }

    /// `sum` plus the product of each lane's words.
    fn add(self, s: S, a: S::V, b: S::V, sum: S::V) -> S::V;
}

#[derive(Clone, Copy)]
struct Singles;

impl<S: Simd> Multiply<S> for Singles {
    #[inline(always)]
    fn add(self, s: S, a: S::V, b: S::V, sum: S::V) -> S::V {
        s.mul_add(a, b, sum)
    }
}

#[cfg(target_arch = "x86_64")]
impl Multiply<Avx512> for Avx512Bf16 {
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
struct EmulatedPairs;

#[cfg(all(test, target_arch = "x86_64"))]
impl<S: Simd> Multiply<S> for EmulatedPairs {
    #[inline(always)]
    fn add(self, s: S, a: S::V, b: S::V, sum: S::V) -> S::V {
        let ([a0, a1], [b0, b1]) = (s.unpair(a), s.unpair(b));
        s.mul_add(a0, b0, s.mul_add(a1, b1, sum))
    }
}

/// The left operand's words: `row` apart from row to row, and `step` apart along the sum.
#[derive(Clone, Copy)]
pub(super) struct Words<'a> {
    pub values: &'a [f32],
    pub row: usize,
    pub step: usize,
}

/// Where the sums so far are.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Sums {
    Zero,
    Partial,
    Output,
}

#[derive(Clone, Copy)]
pub(super) struct Sweep<'a> {
    pub left: Words<'a>,
    /// `depth` rows of [`width`] words.
    pub right: &'a [f32],
    pub depth: usize,
    pub from: Sums,
    /// Whether this sweep completes the sums, and so writes the output.
    pub last: bool,
    /// The block that will be packed next. Its memory is fetched while this one is multiplied.
    pub upcoming: Footprint,
}

impl Sweep<'_> {
    /// `partial` has a row of [`width`] sums for each row of `out`.
    pub fn run(self, cpu: Cpu, word: Word, partial: &mut [f32], out: &mut MatrixMut<'_>) {
        match (cpu, word) {
            #[cfg(target_arch = "x86_64")]
            (Cpu::Avx512(s, Bf16Dot::Native(dot)), Word::Pair) => self.enter(s, dot, partial, out),
            #[cfg(all(test, target_arch = "x86_64"))]
            (Cpu::Avx512(s, Bf16Dot::Emulated), Word::Pair) => self.enter(s, EmulatedPairs, partial, out),
            #[cfg(target_arch = "x86_64")]
            (Cpu::Avx512(s, _), _) => self.enter(s, Singles, partial, out),
            #[cfg(target_arch = "x86_64")]
            (Cpu::Avx2(s), _) => self.enter(s, Singles, partial, out),
            (Cpu::Plain(s), _) => self.enter(s, Singles, partial, out),
        }
    }

    fn enter<S: Simd>(self, s: S, multiply: impl Multiply<S>, partial: &mut [f32], out: &mut MatrixMut<'_>) {
        multiply.enter(
            s,
            #[inline(always)]
            move || self.strips(s, multiply, partial, out),
        );
    }

    #[inline(always)]
    fn strips<S: Simd>(self, s: S, multiply: impl Multiply<S>, partial: &mut [f32], out: &mut MatrixMut<'_>) {
        let Self { left, right, depth, from, last, upcoming } = self;
        let (rows, cols, width) = (out.rows(), out.cols(), width_of(s));
        assert!((rows - 1) * left.row + (depth - 1) * left.step < left.values.len());
        assert!(cols <= width && depth * width <= right.len() && rows * width <= partial.len());
        let vectors = cols.div_ceil(S::LANES).next_power_of_two();
        let direct = cols == vectors * S::LANES && out.as_f32().is_some();
        // With few rows to hide them behind, prefetches would only queue up ahead of the real loads.
        let instalment = if rows > 2 * ROWS { upcoming.lines().div_ceil(rows.div_ceil(ROWS)) } else { 0 };
        let (mut row, mut fetched) = (0, 0);
        while row < rows {
            let height = match rows - row {
                // Eight is the usual LoRA rank, and two rows alone would leave the multipliers waiting.
                4 | 5 | 8 => 4,
                2 | 3 => 2,
                left => left.min(ROWS),
            };
            upcoming.fetch(fetched..fetched + instalment);
            fetched += instalment;
            if last {
                out.footprint().fetch(row + ROWS..row + 2 * ROWS);
            }
            let partial = &mut partial[row * width..][..height * width];
            if from == Sums::Output && !direct {
                for (index, partial) in partial.chunks_exact_mut(width).enumerate() {
                    let out = out.row(row + index);
                    vectors!(s, cols, |at| {
                        s.write(&mut *partial, at, s.read(out.as_slice(), at));
                    });
                }
            }
            let in_partial = (partial.as_mut_ptr(), width);
            let in_output = match out.as_f32() {
                Some((start, stride)) if direct => (start.wrapping_add(row * stride), stride),
                _ => in_partial,
            };
            let tile = Tile {
                left: Words { values: &left.values[row * left.row..], ..left },
                right,
                depth,
                from: match from {
                    Sums::Zero => None,
                    Sums::Partial => Some(in_partial),
                    Sums::Output => Some(in_output),
                },
                to: if last { in_output } else { in_partial },
            };
            // SAFETY: the assertions above cover both operands. The sums are `height` rows of `partial`,
            // which is at least `vectors` wide, or of the output, which is exactly that wide if `direct`.
            unsafe {
                match vectors {
                    1 => tile.of_height::<S, 1>(s, multiply, height),
                    4 if width == 4 * S::LANES => tile.of_height::<S, 4>(s, multiply, height),
                    _ => tile.of_height::<S, 2>(s, multiply, height),
                }
            }
            if last && !direct {
                for (index, partial) in partial.chunks_exact(width).enumerate() {
                    let mut out = out.row(row + index);
                    vectors!(s, cols, |at| {
                        s.write(&mut out, at, s.read(partial, at));
                    });
                }
            }
            row += height;
        }
    }
}

/// Sums that fit in registers. `from` and `to` are an address and a row stride.
#[derive(Clone, Copy)]
struct Tile<'a> {
    left: Words<'a>,
    right: &'a [f32],
    depth: usize,
    from: Option<(*mut f32, usize)>,
    to: (*mut f32, usize),
}

impl Tile<'_> {
    /// # Safety
    /// As for [`Tile::run`], with `height` rows, which is 1, 2, 4 or [`ROWS`].
    #[inline(always)]
    unsafe fn of_height<S: Simd, const VECTORS: usize>(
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
                2 => self.run::<S, 2, VECTORS>(s, multiply),
                _ => self.run::<S, 1, VECTORS>(s, multiply),
            }
        }
    }

    /// # Safety
    /// `left` must hold `HEIGHT` rows of `depth` words, `right` `depth` full rows, and `from` and `to`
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
                if let Some((from, stride)) = self.from {
                    for (row, sums) in sums.iter_mut().enumerate() {
                        for (vector, sum) in sums.iter_mut().enumerate() {
                            *sum = s.load_f32(from.add(row * stride + vector * S::LANES));
                        }
                    }
                }
                let (mut left, mut right) = (self.left.values.as_ptr(), self.right.as_ptr());
                let mut next_rows = left.wrapping_add(HEIGHT * self.left.row);
                for _ in 0..self.depth {
                    let mut b = [s.splat(0.0); VECTORS];
                    for (vector, b) in b.iter_mut().enumerate() {
                        *b = s.load_f32(right.add(vector * S::LANES));
                    }
                    for (row, sums) in sums.iter_mut().enumerate() {
                        let a = s.splat(*left.wrapping_add(row.wrapping_mul(self.left.row)));
                        for (sum, b) in sums.iter_mut().zip(&b) {
                            *sum = multiply.add(s, a, *b, *sum);
                        }
                    }
                    prefetch::<true>(next_rows.cast());
                    next_rows = next_rows.wrapping_add(HEIGHT);
                    (left, right) = (left.wrapping_add(self.left.step), right.wrapping_add(width_of(s)));
                }
                let (to, stride) = self.to;
                for (row, sums) in sums.iter().enumerate() {
                    for (vector, sum) in sums.iter().enumerate() {
                        s.store_f32(to.add(row * stride + vector * S::LANES), *sum);
                    }
                }
            },
        );
    }
}
