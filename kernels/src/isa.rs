//! Run-time choice of the instruction set.
//!
//! A kernel is written once, as loops over blocks that the compiler vectorises, and is compiled once per
//! instruction set by inlining it into a function with that set's features. Only fp16 conversion, table
//! look-ups, prefetching and streaming stores, which the compiler cannot derive, are written with intrinsics.

#![allow(unsafe_code)]

use std::sync::OnceLock;

use half::f16;

/// An instruction set that the kernels have a version for, from least to most capable.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Isa {
    /// What every CPU of the target has.
    Scalar,
    /// AVX2 with FMA and F16C.
    Avx2,
    /// AVX-512 F, BW, DQ and VL.
    Avx512,
}

impl Isa {
    /// The best set that this CPU has, or a lesser one if `ZERO_ISA` is `scalar` or `avx2`.
    pub fn detect() -> Self {
        static CHOSEN: OnceLock<Isa> = OnceLock::new();
        *CHOSEN.get_or_init(|| {
            let limit = match std::env::var("ZERO_ISA").map(|name| name.to_ascii_lowercase()).as_deref() {
                Ok("scalar") => Self::Scalar,
                Ok("avx2") => Self::Avx2,
                _ => Self::Avx512,
            };
            limit.min(Self::best())
        })
    }

    /// Every set that this CPU has.
    pub fn supported() -> impl Iterator<Item = Self> {
        [Self::Scalar, Self::Avx2, Self::Avx512].into_iter().filter(|isa| isa.is_supported())
    }

    /// Whether this CPU has the set.
    pub fn is_supported(self) -> bool {
        self <= Self::best()
    }

    /// Whether this CPU has AVX-512 with `vdpbf16ps`.
    #[cfg(target_arch = "x86_64")]
    pub fn has_bf16_dot() -> bool {
        Self::Avx512.is_supported() && is_x86_feature_detected!("avx512bf16")
    }

    /// Whether `vdpbf16ps` beats widening. With it, AMD's cores do twice the products a cycle that they do in fp32.
    /// Intel's recent ones do half.
    #[cfg(target_arch = "x86_64")]
    pub fn prefers_bf16_dot() -> bool {
        // Kept, because `cpuid` leaves a virtual machine. The vendor's name starts in `ebx`.
        static AMD: OnceLock<bool> = OnceLock::new();
        *AMD.get_or_init(|| std::arch::x86_64::__cpuid(0).ebx.to_le_bytes() == *b"Auth")
    }

    fn best() -> Self {
        #[cfg(target_arch = "x86_64")]
        {
            macro_rules! has {
                ($($feature:tt),*) => { $(is_x86_feature_detected!($feature))&&* };
            }
            if has!("avx2", "fma", "f16c") {
                let wide = has!("avx512f", "avx512bw", "avx512dq", "avx512vl");
                return if wide { Self::Avx512 } else { Self::Avx2 };
            }
        }
        Self::Scalar
    }

    /// Runs this set's version of `kernel`, or the best one that the CPU has if that is less.
    pub(crate) fn run<K: Kernel>(self, kernel: K) -> K::Output {
        match self.min(Self::best()) {
            // SAFETY: `best` found every feature that the function enables.
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => unsafe { x86::avx512(kernel) },
            // SAFETY: as above.
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => unsafe { x86::avx2(kernel) },
            _ => kernel.run(Portable),
        }
    }
}

/// Asks for the cache line at `address`, which need not be valid, to be brought to the first level (`NEAR`) or the
/// second.
#[inline(always)]
pub fn prefetch<const NEAR: bool>(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    {
        use std::arch::x86_64::{_MM_HINT_T0, _MM_HINT_T1, _mm_prefetch};
        let line = std::ptr::without_provenance(address.addr());
        // SAFETY: every x86-64 CPU has SSE, and a prefetch never faults.
        unsafe { if NEAR { _mm_prefetch::<_MM_HINT_T0>(line) } else { _mm_prefetch::<_MM_HINT_T1>(line) } }
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// Memory that a kernel fills in order and does not read. If there is much of it, the stores bypass the cache, which
/// would first fetch each line that they overwrite.
pub(crate) struct Output<'a> {
    rest: &'a mut [u8],
    streams: bool,
}

impl<'a> Output<'a> {
    /// Less than this is better left in the cache, for whoever reads it next.
    const LEAST_STREAMED: usize = 128 << 10;

    #[inline(always)]
    pub fn new(bytes: &'a mut [u8]) -> Self {
        Self { streams: bytes.len() >= Self::LEAST_STREAMED, rest: bytes }
    }

    #[inline(always)]
    pub fn append(&mut self, from: &[u8]) {
        let to = self.rest.split_off_mut(..from.len()).expect("the kernel checked the lengths");
        match self.streams && to.as_ptr().addr().is_multiple_of(16) && to.len().is_multiple_of(16) {
            #[cfg(target_arch = "x86_64")]
            true => {
                for (to, from) in to.as_chunks_mut::<16>().0.iter_mut().zip(from.as_chunks::<16>().0) {
                    // SAFETY: every x86-64 CPU has SSE2, and `to` is aligned. Nothing touches it again before the
                    // fence in `drop`, since it stays borrowed until then.
                    unsafe {
                        std::arch::x86_64::_mm_stream_si128(to.as_mut_ptr().cast(), bytemuck::cast(*from))
                    }
                }
            }
            _ => to.copy_from_slice(from),
        }
    }
}

impl Drop for Output<'_> {
    fn drop(&mut self) {
        #[cfg(target_arch = "x86_64")]
        if self.streams {
            // SAFETY: every x86-64 CPU has SSE.
            unsafe { std::arch::x86_64::_mm_sfence() }
        }
    }
}

/// One call of a kernel. `run` and all that it calls must be `#[inline(always)]`.
pub(crate) trait Kernel {
    type Output;
    fn run(self, lanes: impl Lanes) -> Self::Output;
}

/// What differs between instruction sets. Both slices of a call have the same length.
pub(crate) trait Lanes: Copy {
    fn widen_f16(self, from: &[f16], to: &mut [f32]);
    fn narrow_f16(self, from: &[f32], to: &mut [f16]);
    /// The entry of `table` for each half of a byte, the high half first.
    fn look_up(self, table: &[f32; 16], pairs: [u8; 8]) -> [f32; 16];
    /// The same for entries of 16 bits.
    fn look_up_narrow(self, table: &[u16; 16], pairs: [u8; 16]) -> [u16; 32];
}

#[derive(Clone, Copy)]
struct Portable;

impl Lanes for Portable {
    fn widen_f16(self, from: &[f16], to: &mut [f32]) {
        to.iter_mut().zip(from).for_each(|(to, from)| *to = from.to_f32());
    }

    fn narrow_f16(self, from: &[f32], to: &mut [f16]) {
        to.iter_mut().zip(from).for_each(|(to, from)| *to = f16::from_f32(*from));
    }

    #[inline(always)]
    fn look_up(self, table: &[f32; 16], pairs: [u8; 8]) -> [f32; 16] {
        std::array::from_fn(|index| table[usize::from(pairs[index / 2] >> (4 - index % 2 * 4) & 15)])
    }

    #[inline(always)]
    fn look_up_narrow(self, table: &[u16; 16], pairs: [u8; 16]) -> [u16; 32] {
        std::array::from_fn(|index| table[usize::from(pairs[index / 2] >> (4 - index % 2 * 4) & 15)])
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::{_MM_FROUND_TO_NEAREST_INT as NEAREST, *};
    use std::mem::transmute;

    use half::f16;

    use super::{Kernel, Lanes, Portable};

    impl Avx2 {
        #[inline(always)]
        fn permute(self, table: &[f32; 16], pairs: [u8; 8]) -> [f32; 16] {
            // SAFETY: `self` proves that the CPU has the instructions, and any bits are numbers.
            unsafe {
                let [low, high] = transmute::<[f32; 16], [__m256; 2]>(*table);
                let mut values = [low; 2];
                for (to, word) in values.iter_mut().zip(transmute::<[u8; 8], [i32; 2]>(pairs)) {
                    let shifts = _mm256_setr_epi32(4, 0, 12, 8, 20, 16, 28, 24);
                    let codes = _mm256_srlv_epi32(_mm256_set1_epi32(word), shifts);
                    let is_high = _mm256_castsi256_ps(_mm256_slli_epi32::<28>(codes));
                    let (low, high) =
                        (_mm256_permutevar8x32_ps(low, codes), _mm256_permutevar8x32_ps(high, codes));
                    *to = _mm256_blendv_ps(low, high, is_high);
                }
                transmute::<[__m256; 2], [f32; 16]>(values)
            }
        }

        #[inline(always)]
        fn permute_narrow(self, table: &[u16; 16], pairs: [u8; 16]) -> [u16; 32] {
            // SAFETY: `self` proves that the CPU has the instructions, and any bits are numbers.
            unsafe {
                // A shuffle looks up bytes, so each byte of the entries has a table of its own.
                let [first, second] = transmute::<[u16; 16], [__m128i; 2]>(*table);
                let (byte, nibble) = (_mm_set1_epi16(0xff), _mm_set1_epi8(15));
                let lows = _mm_packus_epi16(_mm_and_si128(first, byte), _mm_and_si128(second, byte));
                let highs = _mm_packus_epi16(_mm_srli_epi16::<8>(first), _mm_srli_epi16::<8>(second));
                let pairs = transmute::<[u8; 16], __m128i>(pairs);
                let (even, odd) =
                    (_mm_and_si128(_mm_srli_epi16::<4>(pairs), nibble), _mm_and_si128(pairs, nibble));
                let mut values = [[lows; 2]; 2];
                for (to, codes) in
                    values.iter_mut().zip([_mm_unpacklo_epi8(even, odd), _mm_unpackhi_epi8(even, odd)])
                {
                    let (low, high) = (_mm_shuffle_epi8(lows, codes), _mm_shuffle_epi8(highs, codes));
                    *to = [_mm_unpacklo_epi8(low, high), _mm_unpackhi_epi8(low, high)];
                }
                transmute::<[[__m128i; 2]; 2], [u16; 32]>(values)
            }
        }
    }

    impl Avx512 {
        #[inline(always)]
        fn permute(self, table: &[f32; 16], pairs: [u8; 8]) -> [f32; 16] {
            // SAFETY: `self` proves that the CPU has the instructions, and any bits are numbers.
            unsafe {
                let pairs = _mm_cvtsi64_si128(i64::from_le_bytes(pairs));
                // A permutation reads only the low four bits of an index.
                let codes = _mm512_cvtepu8_epi32(_mm_unpacklo_epi8(_mm_srli_epi16::<4>(pairs), pairs));
                transmute::<__m512, [f32; 16]>(_mm512_permutexvar_ps(
                    codes,
                    transmute::<[f32; 16], __m512>(*table),
                ))
            }
        }

        #[inline(always)]
        fn permute_narrow(self, table: &[u16; 16], pairs: [u8; 16]) -> [u16; 32] {
            // SAFETY: `self` proves that the CPU has the instructions, and any bits are numbers.
            unsafe {
                let pairs = _mm512_cvtepu8_epi32(transmute::<[u8; 16], __m128i>(pairs));
                let codes = _mm512_or_si512(_mm512_srli_epi32::<4>(pairs), _mm512_slli_epi32::<16>(pairs));
                // This permutation reads five bits of an index, so the table is there twice.
                let table = _mm512_broadcast_i64x4(transmute::<[u16; 16], __m256i>(*table));
                transmute::<__m512i, [u16; 32]>(_mm512_permutexvar_epi16(codes, table))
            }
        }
    }

    macro_rules! instruction_set {
        ($entry:ident, $lanes:ident, $features:literal, $width:literal, $half:ty, $wide:ty, $widen:ident, $narrow:ident) => {
            /// Made only by the function below, so a value proves that the CPU has the features.
            #[derive(Clone, Copy)]
            struct $lanes;

            #[target_feature(enable = $features)]
            pub(super) fn $entry<K: Kernel>(kernel: K) -> K::Output {
                kernel.run($lanes)
            }

            impl Lanes for $lanes {
                #[inline(always)]
                fn widen_f16(self, from: &[f16], to: &mut [f32]) {
                    let (from, from_tail) = from.as_chunks::<$width>();
                    let (to, to_tail) = to.as_chunks_mut::<$width>();
                    for (to, from) in to.iter_mut().zip(from) {
                        // SAFETY: `self` proves that the CPU has the instruction, and any bits are numbers.
                        unsafe {
                            let lanes = transmute::<[f16; $width], $half>(*from);
                            *to = transmute::<$wide, [f32; $width]>($widen(lanes));
                        }
                    }
                    Portable.widen_f16(from_tail, to_tail);
                }

                #[inline(always)]
                fn narrow_f16(self, from: &[f32], to: &mut [f16]) {
                    let (from, from_tail) = from.as_chunks::<$width>();
                    let (to, to_tail) = to.as_chunks_mut::<$width>();
                    for (to, from) in to.iter_mut().zip(from) {
                        // SAFETY: `self` proves that the CPU has the instruction, and any bits are numbers.
                        unsafe {
                            let lanes = transmute::<[f32; $width], $wide>(*from);
                            *to = transmute::<$half, [f16; $width]>($narrow::<NEAREST>(lanes));
                        }
                    }
                    Portable.narrow_f16(from_tail, to_tail);
                }

                #[inline(always)]
                fn look_up(self, table: &[f32; 16], pairs: [u8; 8]) -> [f32; 16] {
                    self.permute(table, pairs)
                }

                #[inline(always)]
                fn look_up_narrow(self, table: &[u16; 16], pairs: [u8; 16]) -> [u16; 32] {
                    self.permute_narrow(table, pairs)
                }
            }
        };
    }

    instruction_set!(avx2, Avx2, "avx2,fma,f16c", 8, __m128i, __m256, _mm256_cvtph_ps, _mm256_cvtps_ph);
    instruction_set!(
        avx512,
        Avx512,
        "avx512f,avx512bw,avx512dq,avx512vl",
        16,
        __m256i,
        __m512,
        _mm512_cvtph_ps,
        _mm512_cvtps_ph
    );
}
