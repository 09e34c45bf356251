//! Vectors as arrays, for any CPU. The compiler maps them to the target's baseline instructions.

use std::array::from_fn;
use std::ops::{Add, Div, Mul, Sub};

use half::{bf16, f16};

use super::{MAX_LANES, Simd};

const LANES: usize = 4;

#[derive(Clone, Copy, Debug)]
pub struct Plain;

#[derive(Clone, Copy)]
pub struct Lanes([f32; LANES]);

impl Lanes {
    #[inline(always)]
    fn zip(self, other: Self, f: impl Fn(f32, f32) -> f32) -> Self {
        Self(from_fn(|lane| f(self.0[lane], other.0[lane])))
    }

    #[inline(always)]
    fn map_bits(self, f: impl Fn(u32) -> u32) -> Self {
        Self(self.0.map(|x| f32::from_bits(f(x.to_bits()))))
    }
}

macro_rules! operators {
    ($($operator:ident $method:ident),*) => {$(
        impl $operator for Lanes {
            type Output = Self;
            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                self.zip(other, f32::$method)
            }
        }
    )*};
}
operators!(Add add, Sub sub, Mul mul, Div div);

macro_rules! memory {
    ($($element:ty: $load:ident $widen:expr, $store:ident $narrow:expr;)*) => {$(
        #[inline(always)]
        unsafe fn $load(self, from: *const $element) -> Lanes {
            // SAFETY: the caller vouches for `LANES` elements.
            Lanes(unsafe { from.cast::<[$element; LANES]>().read_unaligned() }.map($widen))
        }

        #[inline(always)]
        unsafe fn $store(self, to: *mut $element, v: Lanes) {
            // SAFETY: the caller vouches for `LANES` elements.
            unsafe { to.cast::<[$element; LANES]>().write_unaligned(v.0.map($narrow)) }
        }
    )*};
}

impl Simd for Plain {
    type V = Lanes;
    const LANES: usize = LANES;

    #[inline(never)]
    fn enter<R>(self, f: impl FnOnce() -> R) -> R {
        f()
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Lanes {
        Lanes([value; LANES])
    }

    #[inline(always)]
    fn mul_add(self, a: Lanes, b: Lanes, c: Lanes) -> Lanes {
        // Where the baseline has no fused instruction, `f32::mul_add` is a slow library call.
        if cfg!(target_arch = "aarch64") {
            Lanes(from_fn(|lane| a.0[lane].mul_add(b.0[lane], c.0[lane])))
        } else {
            a * b + c
        }
    }

    #[inline(always)]
    fn max(self, a: Lanes, b: Lanes) -> Lanes {
        a.zip(b, |a, b| if a > b { a } else { b })
    }

    #[inline(always)]
    fn min(self, a: Lanes, b: Lanes) -> Lanes {
        a.zip(b, |a, b| if a < b { a } else { b })
    }

    #[inline(always)]
    fn where_positive(self, test: Lanes, value: Lanes) -> Lanes {
        test.zip(value, |test, value| if test <= 0.0 { 0.0 } else { value })
    }

    #[inline(always)]
    fn sum_lanes(self, v: Lanes) -> f32 {
        v.0.iter().sum()
    }

    #[inline(always)]
    fn max_lane(self, v: Lanes) -> f32 {
        v.0.into_iter().fold(f32::NEG_INFINITY, f32::max)
    }

    #[inline(always)]
    fn low_bits_as_exponent(self, v: Lanes) -> Lanes {
        v.map_bits(|bits| bits << 23)
    }

    #[inline(always)]
    fn pair(self, first: Lanes, second: Lanes) -> Lanes {
        first.zip(second, |first, second| f32::from_bits(first.to_bits() >> 16 | second.to_bits()))
    }

    #[inline(always)]
    fn unpair(self, pairs: Lanes) -> [Lanes; 2] {
        let halves = [pairs.map_bits(|bits| bits << 16), pairs.map_bits(|bits| bits & 0xffff_0000)];
        if cfg!(target_endian = "little") { halves } else { [halves[1], halves[0]] }
    }

    #[inline(always)]
    fn transpose(self, rows: &mut [Lanes; MAX_LANES]) {
        let columns: [Lanes; LANES] = from_fn(|column| Lanes(from_fn(|row| rows[row].0[column])));
        rows[..LANES].copy_from_slice(&columns);
    }

    memory! {
        f32: load_f32 f32::from, store_f32 f32::from;
        bf16: load_bf16 |x| f32::from_bits(u32::from(x.to_bits()) << 16), store_bf16 bf16::from_f32;
        f16: load_f16 f16::to_f32, store_f16 f16::from_f32;
    }
}
