//! AVX2 and AVX-512.

use std::arch::x86_64::*;
use std::mem::transmute;
use std::ops::{Add, Div, Mul, Sub};

use half::{bf16, f16};
use zero_kernels::Isa;

use super::{MAX_LANES, Simd};

/// Defines a proof that the CPU has some features, and `run`, which compiles a closure for them.
macro_rules! proof {
    ($name:ident: $($feature:tt),* if $present:expr) => {
        #[derive(Clone, Copy, Debug)]
        pub struct $name(());

        impl $name {
            pub(super) fn detect() -> Option<Self> {
                $present.then_some(Self(()))
            }

            #[inline(always)]
            pub(in crate::host) fn run<R>(self, f: impl FnOnce() -> R) -> R {
                #[inline(never)]
                $(#[target_feature(enable = $feature)])*
                fn enabled<R>(f: impl FnOnce() -> R) -> R {
                    f()
                }
                // SAFETY: `detect`, the only constructor, found the features.
                unsafe { enabled(f) }
            }
        }
    };
}
proof!(Avx2: "avx2", "fma", "f16c" if Isa::Avx2.is_supported());
proof!(Avx512: "avx512f" if Isa::Avx512.is_supported());
proof!(Avx512Bf16: "avx512f", "avx512bf16" if Isa::has_bf16_dot());

/// Defines methods whose bodies are intrinsics.
macro_rules! intrinsics {
    ($($(#[$doc:meta])* $($word:ident)+ ($($argument:tt)*) $(-> $result:ty)? $body:block)*) => {$(
        $(#[$doc])*
        #[inline(always)]
        $($word)+ ($($argument)*) $(-> $result)? {
            // SAFETY: `self` is a proof, or a vector that only a proof can make, so the CPU has the
            // instructions. The callers of loads and stores vouch for a vector's elements.
            unsafe { $body }
        }
    )*};
}

macro_rules! vector {
    ($name:ident($register:ty): $($operator:ident $method:ident $intrinsic:ident),*) => {
        #[derive(Clone, Copy)]
        pub struct $name($register);

        $(impl $operator for $name {
            type Output = Self;
            intrinsics! {
                fn $method(self, other: Self) -> Self { Self($intrinsic(self.0, other.0)) }
            }
        })*
    };
}
vector!(Ymm(__m256): Add add _mm256_add_ps, Sub sub _mm256_sub_ps, Mul mul _mm256_mul_ps, Div div _mm256_div_ps);
vector!(Zmm(__m512): Add add _mm512_add_ps, Sub sub _mm512_sub_ps, Mul mul _mm512_mul_ps, Div div _mm512_div_ps);

impl Avx512Bf16 {
    intrinsics! {
        /// Adds to each lane of `sum` the dot product of the bf16 pairs in `a` and `b`.
        pub fn dot(self, a: Zmm, b: Zmm, sum: Zmm) -> Zmm {
            Zmm(_mm512_dpbf16_ps(sum.0, transmute::<__m512, __m512bh>(a.0), transmute::<__m512, __m512bh>(b.0)))
        }
    }
}

impl Simd for Avx512 {
    type V = Zmm;
    const LANES: usize = 16;

    #[inline(always)]
    fn enter<R>(self, f: impl FnOnce() -> R) -> R {
        self.run(f)
    }

    intrinsics! {
        fn splat(self, value: f32) -> Zmm { Zmm(_mm512_set1_ps(value)) }
        fn mul_add(self, a: Zmm, b: Zmm, c: Zmm) -> Zmm { Zmm(_mm512_fmadd_ps(a.0, b.0, c.0)) }
        fn max(self, a: Zmm, b: Zmm) -> Zmm { Zmm(_mm512_max_ps(a.0, b.0)) }
        fn min(self, a: Zmm, b: Zmm) -> Zmm { Zmm(_mm512_min_ps(a.0, b.0)) }
        fn sum_lanes(self, v: Zmm) -> f32 { _mm512_reduce_add_ps(v.0) }
        fn max_lane(self, v: Zmm) -> f32 { _mm512_reduce_max_ps(v.0) }

        fn where_positive(self, test: Zmm, value: Zmm) -> Zmm {
            Zmm(_mm512_maskz_mov_ps(_mm512_cmp_ps_mask::<_CMP_NLE_UQ>(test.0, _mm512_setzero_ps()), value.0))
        }

        fn low_bits_as_exponent(self, v: Zmm) -> Zmm {
            Zmm(_mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_castps_si512(v.0))))
        }

        fn pair(self, first: Zmm, second: Zmm) -> Zmm {
            let low = _mm512_srli_epi32::<16>(_mm512_castps_si512(first.0));
            Zmm(_mm512_castsi512_ps(_mm512_or_si512(low, _mm512_castps_si512(second.0))))
        }

        fn unpair(self, pairs: Zmm) -> [Zmm; 2] {
            let bits = _mm512_castps_si512(pairs.0);
            let second = _mm512_and_si512(bits, _mm512_set1_epi32(-0x1_0000));
            [Zmm(_mm512_castsi512_ps(_mm512_slli_epi32::<16>(bits))), Zmm(_mm512_castsi512_ps(second))]
        }

        fn transpose(self, rows: &mut [Zmm; MAX_LANES]) {
            // First the 4 x 4 blocks within each 128-bit quarter, then the quarters.
            let mut t = *rows;
            for i in [0, 4, 8, 12] {
                let (a, b, c, d) = (rows[i].0, rows[i + 1].0, rows[i + 2].0, rows[i + 3].0);
                let (ab, cd) = (_mm512_unpacklo_ps(a, b), _mm512_unpacklo_ps(c, d));
                t[i].0 = _mm512_shuffle_ps::<0x44>(ab, cd);
                t[i + 1].0 = _mm512_shuffle_ps::<0xee>(ab, cd);
                let (ab, cd) = (_mm512_unpackhi_ps(a, b), _mm512_unpackhi_ps(c, d));
                t[i + 2].0 = _mm512_shuffle_ps::<0x44>(ab, cd);
                t[i + 3].0 = _mm512_shuffle_ps::<0xee>(ab, cd);
            }
            for i in 0..4 {
                let (a, b, c, d) = (t[i].0, t[i + 4].0, t[i + 8].0, t[i + 12].0);
                let (ab, cd) = (_mm512_shuffle_f32x4::<0x88>(a, b), _mm512_shuffle_f32x4::<0x88>(c, d));
                rows[i].0 = _mm512_shuffle_f32x4::<0x88>(ab, cd);
                rows[i + 8].0 = _mm512_shuffle_f32x4::<0xdd>(ab, cd);
                let (ab, cd) = (_mm512_shuffle_f32x4::<0xdd>(a, b), _mm512_shuffle_f32x4::<0xdd>(c, d));
                rows[i + 4].0 = _mm512_shuffle_f32x4::<0x88>(ab, cd);
                rows[i + 12].0 = _mm512_shuffle_f32x4::<0xdd>(ab, cd);
            }
        }

        unsafe fn load_f32(self, from: *const f32) -> Zmm { Zmm(_mm512_loadu_ps(from)) }
        unsafe fn load_f16(self, from: *const f16) -> Zmm { Zmm(_mm512_cvtph_ps(_mm256_loadu_si256(from.cast()))) }
        unsafe fn store_f32(self, to: *mut f32, v: Zmm) { _mm512_storeu_ps(to, v.0) }

        unsafe fn load_bf16(self, from: *const bf16) -> Zmm {
            let bits = _mm512_cvtepu16_epi32(_mm256_loadu_si256(from.cast()));
            Zmm(_mm512_castsi512_ps(_mm512_slli_epi32::<16>(bits)))
        }

        unsafe fn store_f16(self, to: *mut f16, v: Zmm) {
            _mm256_storeu_si256(to.cast(), _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(v.0))
        }

        unsafe fn store_bf16(self, to: *mut bf16, v: Zmm) {
            let bits = _mm512_castps_si512(v.0);
            let odd = _mm512_and_si512(_mm512_srli_epi32::<16>(bits), _mm512_set1_epi32(1));
            let rounded = _mm512_add_epi32(_mm512_add_epi32(bits, _mm512_set1_epi32(0x7fff)), odd);
            // Rounding could carry a NaN's payload into the exponent, so NaNs are only made quiet.
            let nan = _mm512_cmp_ps_mask::<_CMP_UNORD_Q>(v.0, v.0);
            let bits = _mm512_mask_or_epi32(rounded, nan, bits, _mm512_set1_epi32(0x40_0000));
            _mm256_storeu_si256(to.cast(), _mm512_cvtepi32_epi16(_mm512_srli_epi32::<16>(bits)))
        }
    }
}

impl Simd for Avx2 {
    type V = Ymm;
    const LANES: usize = 8;

    #[inline(always)]
    fn enter<R>(self, f: impl FnOnce() -> R) -> R {
        self.run(f)
    }

    intrinsics! {
        fn splat(self, value: f32) -> Ymm { Ymm(_mm256_set1_ps(value)) }
        fn mul_add(self, a: Ymm, b: Ymm, c: Ymm) -> Ymm { Ymm(_mm256_fmadd_ps(a.0, b.0, c.0)) }
        fn max(self, a: Ymm, b: Ymm) -> Ymm { Ymm(_mm256_max_ps(a.0, b.0)) }
        fn min(self, a: Ymm, b: Ymm) -> Ymm { Ymm(_mm256_min_ps(a.0, b.0)) }

        fn sum_lanes(self, v: Ymm) -> f32 {
            let four = _mm_add_ps(_mm256_castps256_ps128(v.0), _mm256_extractf128_ps::<1>(v.0));
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        }

        fn max_lane(self, v: Ymm) -> f32 {
            let four = _mm_max_ps(_mm256_castps256_ps128(v.0), _mm256_extractf128_ps::<1>(v.0));
            let two = _mm_max_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)))
        }

        fn where_positive(self, test: Ymm, value: Ymm) -> Ymm {
            Ymm(_mm256_and_ps(_mm256_cmp_ps::<_CMP_NLE_UQ>(test.0, _mm256_setzero_ps()), value.0))
        }

        fn low_bits_as_exponent(self, v: Ymm) -> Ymm {
            Ymm(_mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_castps_si256(v.0))))
        }

        fn pair(self, first: Ymm, second: Ymm) -> Ymm {
            let low = _mm256_castsi256_ps(_mm256_srli_epi32::<16>(_mm256_castps_si256(first.0)));
            Ymm(_mm256_or_ps(low, second.0))
        }

        fn unpair(self, pairs: Ymm) -> [Ymm; 2] {
            let first = _mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_castps_si256(pairs.0)));
            [Ymm(first), Ymm(_mm256_and_ps(pairs.0, _mm256_castsi256_ps(_mm256_set1_epi32(-0x1_0000))))]
        }

        fn transpose(self, rows: &mut [Ymm; MAX_LANES]) {
            let mut t = *rows;
            for i in [0, 4] {
                let (a, b, c, d) = (rows[i].0, rows[i + 1].0, rows[i + 2].0, rows[i + 3].0);
                let (ab, cd) = (_mm256_unpacklo_ps(a, b), _mm256_unpacklo_ps(c, d));
                t[i].0 = _mm256_shuffle_ps::<0x44>(ab, cd);
                t[i + 1].0 = _mm256_shuffle_ps::<0xee>(ab, cd);
                let (ab, cd) = (_mm256_unpackhi_ps(a, b), _mm256_unpackhi_ps(c, d));
                t[i + 2].0 = _mm256_shuffle_ps::<0x44>(ab, cd);
                t[i + 3].0 = _mm256_shuffle_ps::<0xee>(ab, cd);
            }
            for i in 0..4 {
                rows[i].0 = _mm256_permute2f128_ps::<0x20>(t[i].0, t[i + 4].0);
                rows[i + 4].0 = _mm256_permute2f128_ps::<0x31>(t[i].0, t[i + 4].0);
            }
        }

        unsafe fn load_f32(self, from: *const f32) -> Ymm { Ymm(_mm256_loadu_ps(from)) }
        unsafe fn load_f16(self, from: *const f16) -> Ymm { Ymm(_mm256_cvtph_ps(_mm_loadu_si128(from.cast()))) }
        unsafe fn store_f32(self, to: *mut f32, v: Ymm) { _mm256_storeu_ps(to, v.0) }

        unsafe fn load_bf16(self, from: *const bf16) -> Ymm {
            let bits = _mm256_cvtepu16_epi32(_mm_loadu_si128(from.cast()));
            Ymm(_mm256_castsi256_ps(_mm256_slli_epi32::<16>(bits)))
        }

        unsafe fn store_f16(self, to: *mut f16, v: Ymm) {
            _mm_storeu_si128(to.cast(), _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(v.0))
        }

        unsafe fn store_bf16(self, to: *mut bf16, v: Ymm) {
            let bits = _mm256_castps_si256(v.0);
            let odd = _mm256_and_si256(_mm256_srli_epi32::<16>(bits), _mm256_set1_epi32(1));
            let rounded = _mm256_add_epi32(_mm256_add_epi32(bits, _mm256_set1_epi32(0x7fff)), odd);
            let nan = _mm256_castps_si256(_mm256_cmp_ps::<_CMP_UNORD_Q>(v.0, v.0));
            let quiet = _mm256_or_si256(bits, _mm256_set1_epi32(0x40_0000));
            let high = _mm256_srli_epi32::<16>(_mm256_blendv_epi8(rounded, quiet, nan));
            let packed = _mm_packus_epi32(_mm256_castsi256_si128(high), _mm256_extracti128_si256::<1>(high));
            _mm_storeu_si128(to.cast(), packed)
        }
    }
}
