//! One vector interface over AVX-512, AVX2 and plain arrays, so that each kernel is written once.
#![allow(unsafe_code)]

mod plain;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::f32::consts::LOG2_E;
use std::ops::{Add, Div, Mul, Sub};

use bytemuck::cast_slice;
use half::{bf16, f16};
pub(super) use plain::Plain;
#[cfg(target_arch = "x86_64")]
pub(super) use x86::{Avx2, Avx512, Avx512Bf16};

use zero_kernels::{DType, Slice};

use super::target::Target;

/// The lanes of the widest vector.
pub(super) const MAX_LANES: usize = 16;

/// The host's ops, on instructions that this CPU has.
#[derive(Clone, Copy, Debug)]
pub struct Cpu(pub(super) Vectors);

/// The instructions that kernels use. Each variant holds the proof that this CPU has them.
#[derive(Clone, Copy, Debug)]
pub(super) enum Vectors {
    Plain(Plain),
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2),
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512, Bf16Dot),
}

/// How products of two bf16 matrices are computed under AVX-512.
#[cfg(target_arch = "x86_64")]
#[derive(Clone, Copy, Debug)]
pub(super) enum Bf16Dot {
    /// Widened, like every other dtype.
    Absent,
    /// By `vdpbf16ps`.
    Native(Avx512Bf16),
    /// Packed and tiled for `vdpbf16ps`, with the instruction itself spelled out.
    #[cfg(test)]
    Emulated,
}

impl Cpu {
    /// The best instructions that this CPU has and `ZERO_ISA` allows.
    pub fn detect() -> Self {
        #[cfg(target_arch = "x86_64")]
        {
            use zero_kernels::Isa;
            let allowed = Isa::detect();
            if let (Isa::Avx512, Some(s)) = (allowed, Avx512::detect()) {
                let dot = Avx512Bf16::detect().filter(|_| Isa::prefers_bf16_dot());
                return Self(Vectors::Avx512(s, dot.map_or(Bf16Dot::Absent, Bf16Dot::Native)));
            }
            if let (Isa::Avx2, Some(s)) = (allowed, Avx2::detect()) {
                return Self(Vectors::Avx2(s));
            }
        }
        Self(Vectors::Plain(Plain))
    }

    /// Every choice that this CPU can run, for tests.
    pub fn all() -> Vec<Self> {
        let all = [Vectors::Plain(Plain)].into_iter();
        #[cfg(target_arch = "x86_64")]
        let all = {
            let dots = [
                Some(Bf16Dot::Absent),
                #[cfg(test)]
                Some(Bf16Dot::Emulated),
                Avx512Bf16::detect().map(Bf16Dot::Native),
            ];
            let wide = dots.into_iter().filter_map(|dot| Some(Vectors::Avx512(Avx512::detect()?, dot?)));
            all.chain(Avx2::detect().map(Vectors::Avx2)).chain(wide)
        };
        all.map(Self).collect()
    }
}

/// Compiles `body` once for each instruction set, with `s` as its [`Simd`], and runs the one for `cpu`.
///
/// The body takes what it uses by value. Whatever it calls with `s` must be `#[inline(always)]`, or that
/// code is compiled without the instructions, and runs many times slower.
macro_rules! vectorised {
    ($cpu:expr, |$s:ident| $body:expr) => {
        match $cpu.0 {
            $crate::host::simd::Vectors::Plain($s) => $s.enter(
                #[inline(always)]
                move || $body,
            ),
            #[cfg(target_arch = "x86_64")]
            $crate::host::simd::Vectors::Avx2($s) => $s.enter(
                #[inline(always)]
                move || $body,
            ),
            #[cfg(target_arch = "x86_64")]
            $crate::host::simd::Vectors::Avx512($s, _) => $s.enter(
                #[inline(always)]
                move || $body,
            ),
        }
    };
}
pub(super) use vectorised;

/// Runs `body` for each vector of `len` elements, with `at` as its [`Place`].
///
/// A last, partial vector gets its own copy of the body, which keeps its calls out of the loop.
macro_rules! vectors {
    ($s:ident, $len:expr, |$at:ident| $body:expr) => {{
        let (len, lanes) = ($len, $s.lanes());
        for vector in 0..len / lanes {
            let $at = $crate::host::simd::Place::Whole(vector * lanes);
            $body;
        }
        if !len.is_multiple_of(lanes) {
            let $at = $crate::host::simd::Place::Tail(len - len % lanes);
            $body;
        }
    }};
}
pub(super) use vectors;

/// Where a vector starts in a slice, and whether the slice ends within it.
#[derive(Clone, Copy)]
pub(super) enum Place {
    Whole(usize),
    Tail(usize),
}

/// An instruction set. A value exists only on a CPU that has it, which makes the arithmetic safe.
pub(super) trait Simd: Copy {
    /// A vector of fp32 lanes.
    type V: Copy
        + Add<Output = Self::V>
        + Sub<Output = Self::V>
        + Mul<Output = Self::V>
        + Div<Output = Self::V>;
    const LANES: usize;

    /// Runs `f` in a function that is compiled for this instruction set.
    fn enter<R>(self, f: impl FnOnce() -> R) -> R;

    fn splat(self, value: f32) -> Self::V;
    /// `a * b + c`
    fn mul_add(self, a: Self::V, b: Self::V, c: Self::V) -> Self::V;
    /// The larger, or `b` if either is NaN.
    fn max(self, a: Self::V, b: Self::V) -> Self::V;
    /// The smaller, or `b` if either is NaN.
    fn min(self, a: Self::V, b: Self::V) -> Self::V;
    /// Zero where `test <= 0`, and `value` elsewhere.
    fn where_positive(self, test: Self::V, value: Self::V) -> Self::V;
    fn sum_lanes(self, v: Self::V) -> f32;
    fn max_lane(self, v: Self::V) -> f32;
    /// Moves each lane's lowest bits into the exponent field.
    fn low_bits_as_exponent(self, v: Self::V) -> Self::V;
    /// Packs two widened bf16 vectors into one of pairs.
    fn pair(self, first: Self::V, second: Self::V) -> Self::V;
    /// The inverse of [`Simd::pair`].
    fn unpair(self, pairs: Self::V) -> [Self::V; 2];
    /// Transposes the first `LANES` vectors.
    fn transpose(self, rows: &mut [Self::V; MAX_LANES]);

    /// # Safety
    /// Here and in the other loads and stores, `LANES` elements must be valid. No alignment is needed.
    unsafe fn load_f32(self, from: *const f32) -> Self::V;
    unsafe fn load_bf16(self, from: *const bf16) -> Self::V;
    unsafe fn load_f16(self, from: *const f16) -> Self::V;
    unsafe fn store_f32(self, to: *mut f32, v: Self::V);
    unsafe fn store_bf16(self, to: *mut bf16, v: Self::V);
    unsafe fn store_f16(self, to: *mut f16, v: Self::V);

    #[inline(always)]
    fn lanes(self) -> usize {
        Self::LANES
    }

    /// The vector at `at`, with zeros past the slice's end.
    #[inline(always)]
    fn read<'a>(self, from: impl Into<Slice<'a>>, at: Place) -> Self::V {
        self.read_or(from, at, 0.0)
    }

    /// The vector at `at`, with `fill` past the slice's end.
    #[inline(always)]
    fn read_or<'a>(self, from: impl Into<Slice<'a>>, at: Place, fill: f32) -> Self::V {
        let from = from.into();
        // SAFETY: each pointer is that of the bytes of `LANES` elements, or of an array as long as any vector.
        unsafe {
            match at {
                Place::Whole(at) => {
                    let vector = |size: usize| from.bytes()[at * size..][..Self::LANES * size].as_ptr();
                    match from.dtype() {
                        DType::F32 => self.load_f32(vector(4).cast()),
                        DType::BF16 => self.load_bf16(vector(2).cast()),
                        _ => self.load_f16(vector(2).cast()),
                    }
                }
                Place::Tail(at) => self.load_f32(read_tail(from, at, fill).as_ptr()),
            }
        }
    }

    /// Rounds `v` to nearest even and stores, at `at`, the lanes that fit.
    #[inline(always)]
    fn write<'a>(self, to: impl Into<Target<'a>>, at: Place, v: Self::V) {
        let mut to = to.into();
        // SAFETY: `pointer` checks for `LANES` elements, and a target's dtype is one of these three. The array is as
        // long as any vector.
        unsafe {
            match at {
                Place::Whole(at) => match to.dtype() {
                    DType::F32 => self.store_f32(to.pointer(at, Self::LANES), v),
                    DType::BF16 => self.store_bf16(to.pointer(at, Self::LANES), v),
                    _ => self.store_f16(to.pointer(at, Self::LANES), v),
                },
                Place::Tail(at) => {
                    let mut lanes = [0.0; MAX_LANES];
                    self.store_f32(lanes.as_mut_ptr(), v);
                    write_tail(to, at, &lanes[..Self::LANES]);
                }
            }
        }
    }

    /// `e^x` within two units in the last place; zero below -87.7, infinite above 88.4, and NaN for NaN.
    #[inline(always)]
    fn exp(self, x: Self::V) -> Self::V {
        // Adding 1.5 * 2^23 rounds to an integer and leaves it in the lowest bits; 127 is the exponent's bias.
        const ROUND: f32 = 12_582_912.0 + 127.0;
        // ln 2 in two parts, the first so short that its multiples are exact.
        const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
        let x = self.min(self.splat(89.0), self.max(self.splat(-88.0), x));
        let rounded = self.mul_add(x, self.splat(LOG2_E), self.splat(ROUND));
        let n = rounded - self.splat(ROUND);
        let r = self.mul_add(n, self.splat(-LN_2[1]), self.mul_add(n, self.splat(-LN_2[0]), x));
        let mut series = self.splat(1.0 / 5040.0);
        for factorial in [720.0, 120.0, 24.0, 6.0, 2.0, 1.0, 1.0] {
            series = self.mul_add(series, r, self.splat(1.0 / factorial));
        }
        series * self.low_bits_as_exponent(rounded)
    }
}

#[inline(never)]
fn read_tail(from: Slice<'_>, at: usize, fill: f32) -> [f32; MAX_LANES] {
    let (mut lanes, tail) = ([fill; MAX_LANES], from.range(at..from.len()).bytes());
    let to = lanes.iter_mut();
    match from.dtype() {
        DType::F32 => to.zip(cast_slice::<_, f32>(tail)).for_each(|(lane, x)| *lane = *x),
        DType::BF16 => to.zip(cast_slice::<_, bf16>(tail)).for_each(|(lane, x)| *lane = x.to_f32()),
        _ => to.zip(cast_slice::<_, f16>(tail)).for_each(|(lane, x)| *lane = x.to_f32()),
    }
    lanes
}

/// Rounds and stores the values that fit from `at` on.
#[inline(never)]
pub(super) fn write_tail(mut to: Target<'_>, at: usize, lanes: &[f32]) {
    for (at, &lane) in (at..to.len()).zip(lanes) {
        // SAFETY: `pointer` checks the place, and a target's dtype is one of these three.
        unsafe {
            match to.dtype() {
                DType::F32 => to.pointer::<f32>(at, 1).write(lane),
                DType::BF16 => to.pointer::<bf16>(at, 1).write(bf16::from_f32(lane)),
                _ => to.pointer::<f16>(at, 1).write(f16::from_f32(lane)),
            }
        }
    }
}
