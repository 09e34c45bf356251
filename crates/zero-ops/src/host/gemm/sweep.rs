//! A sweep: one packed block of the right operand times every row of a band, a few rows at a time.
#![allow(unsafe_code)]

use zero_kernels::DType;

use super::pack::Word;
use super::tile::{self, Factors, Multiply, ROWS, Singles, Tile};
use crate::host::Cpu;
#[cfg(target_arch = "x86_64")]
use crate::host::simd::Bf16Dot;
use crate::host::simd::{Simd, Vectors, vectors};
use crate::host::target::{MatrixMut, Target};
use crate::host::view::{Footprint, Prefetcher};

/// The most strips of rows that it takes to fetch a block of pairs.
const PREFETCH_STRIPS: usize = 6;

/// The columns that one sweep computes.
pub(super) fn width(cpu: Cpu) -> usize {
    match cpu.0 {
        Vectors::Plain(s) => tile::width(s),
        #[cfg(target_arch = "x86_64")]
        Vectors::Avx2(s) => tile::width(s),
        #[cfg(target_arch = "x86_64")]
        Vectors::Avx512(s, _) => tile::width(s),
    }
}

/// Whether sweeps can take [`Word::Pair`].
pub(super) fn has_pairs(cpu: Cpu) -> bool {
    match cpu.0 {
        #[cfg(target_arch = "x86_64")]
        Vectors::Avx512(_, dot) => !matches!(dot, Bf16Dot::Absent),
        _ => false,
    }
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
    pub factors: Factors<'a>,
    /// A short product of single words, such as an adapter's, that follows while the sums are in registers.
    pub low_rank: Option<Factors<'a>>,
    pub from: Sums,
    /// Whether this sweep completes the sums, and so writes the output.
    pub last: bool,
    /// The block that will be packed next. Its memory is fetched while this one is multiplied.
    pub upcoming: Footprint,
}

impl Sweep<'_> {
    /// `partial` has a row of [`width`] sums for each row of `out`.
    pub fn run(self, cpu: Cpu, word: Word, partial: &mut [f32], out: &mut MatrixMut<'_>) {
        match (cpu.0, word) {
            #[cfg(target_arch = "x86_64")]
            (Vectors::Avx512(s, Bf16Dot::Native(dot)), Word::Pair) => self.enter(s, dot, partial, out),
            #[cfg(all(test, target_arch = "x86_64"))]
            (Vectors::Avx512(s, Bf16Dot::Emulated), Word::Pair) => {
                self.enter(s, tile::EmulatedPairs, partial, out)
            }
            #[cfg(target_arch = "x86_64")]
            (Vectors::Avx512(s, _), _) => self.enter(s, Singles, partial, out),
            #[cfg(target_arch = "x86_64")]
            (Vectors::Avx2(s), _) => self.enter(s, Singles, partial, out),
            (Vectors::Plain(s), _) => self.enter(s, Singles, partial, out),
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
    fn strips<S: Simd, M: Multiply<S>>(
        self,
        s: S,
        multiply: M,
        partial: &mut [f32],
        out: &mut MatrixMut<'_>,
    ) {
        let Self { factors, low_rank, from, last, upcoming } = self;
        let (rows, cols, width) = (out.rows(), out.cols(), tile::width(s));
        assert!(factors.cover(rows, width) && low_rank.is_none_or(|low_rank| low_rank.cover(rows, width)));
        assert!(cols <= width && rows * width <= partial.len());
        let vectors = cols.div_ceil(S::LANES).next_power_of_two();
        let writes_output = last && cols == vectors * S::LANES;
        let reads_output = cols == vectors * S::LANES && out.address(0).dtype() == DType::F32;
        // With few rows to hide them behind, prefetches would only queue up ahead of the real loads.
        let worth_fetching = rows > 2 * ROWS && (M::PREFETCHES || upcoming.is_scattered());
        let lines_a_strip = if worth_fetching { upcoming.lines().div_ceil(rows.div_ceil(ROWS)) } else { 0 };
        let (mut row, mut strip) = (0, 0);
        let prefetches = M::PREFETCHES && rows >= PREFETCH_STRIPS * ROWS;
        while row < rows {
            let height = match rows - row {
                // Fewer than three rows leave the multipliers waiting, so the last strips share what is left.
                4 | 5 | 7 | 8 | 11 => 4,
                2 => 1,
                left => left.min(ROWS),
            };
            let prefetcher = if prefetches { upcoming.prefetcher(factors.depth, strip) } else { None };
            if prefetcher.is_none() {
                upcoming.fetch(strip * lines_a_strip..(strip + 1) * lines_a_strip);
            }
            strip += 1;
            if (last || from == Sums::Output) && out.footprint().is_scattered() {
                out.footprint().fetch(row + ROWS..row + 2 * ROWS);
            }
            let partial = &mut partial[row * width..][..height * width];
            if from == Sums::Output && !reads_output {
                for (index, partial) in partial.chunks_exact_mut(width).enumerate() {
                    let out = out.read_row(row + index);
                    vectors!(s, cols, |at| {
                        s.write(&mut *partial, at, s.read(out, at));
                    });
                }
            }
            let (in_partial, in_output) =
                (Target::from(&mut *partial).matrix(width).address(0), out.address(row));
            let tile = Tile {
                first: row,
                prefetcher: prefetcher.unwrap_or(Prefetcher::idle(factors.right)),
                factors: &factors,
                low_rank: low_rank.as_ref(),
                from: match from {
                    Sums::Zero => None,
                    Sums::Output if reads_output => Some(in_output),
                    Sums::Output | Sums::Partial => Some(in_partial),
                },
                to: if writes_output { in_output } else { in_partial },
            };
            // SAFETY: the assertions above cover both operands. The sums are `height` rows of `partial`,
            // which is at least `vectors` wide, or of the output, if that is exactly as wide.
            unsafe {
                match vectors {
                    1 => tile.of_height::<S, 1>(s, multiply, height),
                    4 if width == 4 * S::LANES => tile.of_height::<S, 4>(s, multiply, height),
                    _ => tile.of_height::<S, 2>(s, multiply, height),
                }
            }
            if last && !writes_output {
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
