//! The formats of one quantised value. `cuda/codec.cu` repeats this arithmetic.

/// The levels of NF4, from the QLoRA paper as bitsandbytes has them.
#[allow(clippy::excessive_precision, reason = "bitsandbytes' digits")]
const NF4: [f32; 16] = [
    -1.0,
    -0.6961928009986877,
    -0.5250730514526367,
    -0.39491748809814453,
    -0.28444138169288635,
    -0.18477343022823334,
    -0.09105003625154495,
    0.0,
    0.07958029955625534,
    0.16093020141124725,
    0.24611230194568634,
    0.33791524171829224,
    0.44070982933044434,
    0.5626170039176941,
    0.7229568362236023,
    1.0,
];
const INT4: [f32; 16] = [0., 1., 2., 3., 4., 5., 6., 7., -8., -7., -6., -5., -4., -3., -2., -1.];
/// fp32's exponent bias less E4M3's, above E4M3's three bits of mantissa.
const FP8_REBIAS: u32 = (127 - 7) << 3;

/// What a code stands for. Two codes of four bits share a byte, the earlier one in its high half.
///
/// ```
/// use zero_kernels::Code;
///
/// assert_eq!((Code::Fp8.level(0x7e), Code::Int4.level(15), Code::Nf4.bits()), (448.0, -1.0, 4));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Code {
    /// One of bitsandbytes' 16 quantiles of a normal distribution, from -1 to 1.
    Nf4,
    /// An 8-bit float with four bits of exponent: PyTorch's `float8_e4m3fn`.
    Fp8,
    /// A whole number from -127 to 127, in two's complement.
    Int8,
    /// A whole number from -7 to 7, in two's complement.
    Int4,
}

impl Code {
    /// Every format, each at the index of its discriminant.
    pub const ALL: &[Self] = &[Self::Nf4, Self::Fp8, Self::Int8, Self::Int4];

    /// Bits in one code.
    #[inline(always)]
    pub const fn bits(self) -> usize {
        if matches!(self, Self::Nf4 | Self::Int4) { 4 } else { 8 }
    }

    /// The name used in messages, such as `nf4`.
    pub const fn name(self) -> &'static str {
        ["nf4", "fp8", "int8", "int4"][self as usize]
    }

    /// The value of a code, before its block's scale.
    #[inline(always)]
    pub fn level(self, code: u8) -> f32 {
        match self {
            Self::Nf4 | Self::Int4 => self.table()[usize::from(code & 15)],
            Self::Int8 => f32::from(code as i8),
            Self::Fp8 => {
                let size = u32::from(code & 0x7f);
                let normal = if size == 0x7f { f32::NAN } else { f32::from_bits((size + FP8_REBIAS) << 20) };
                let value = if size < 8 { size as i32 as f32 / 512.0 } else { normal };
                f32::from_bits(value.to_bits() | u32::from(code & 0x80) << 24)
            }
        }
    }

    /// The levels of a format of four bits.
    #[inline(always)]
    pub(crate) fn table(self) -> &'static [f32; 16] {
        if self == Self::Nf4 { &NF4 } else { &INT4 }
    }

    #[inline(always)]
    fn largest(self) -> f32 {
        [1.0, 448.0, 127.0, 7.0][self as usize]
    }

    /// What a block with this largest magnitude is multiplied by, and its scale. The roundings are those of
    /// bitsandbytes for NF4, and of transformers for FP8.
    #[inline(always)]
    pub(crate) fn scaling(self, magnitude: f32) -> (f32, f32) {
        match self {
            Self::Nf4 => (1.0 / magnitude.max(1e-38), magnitude),
            _ if magnitude == 0.0 => (1.0, 1.0),
            _ => {
                let factor = 1.0 / magnitude.max(1e-35) * self.largest();
                (factor, 1.0 / factor)
            }
        }
    }

    /// The code whose level is nearest. A tie goes to the lower level in NF4, and else to the even code.
    #[inline(always)]
    pub(crate) fn nearest(self, scaled: f32) -> u8 {
        // Unlike `clamp`, this leaves no NaN.
        let value = if scaled > -self.largest() { scaled } else { -self.largest() };
        let value = if value < self.largest() { value } else { self.largest() };
        match self {
            Self::Nf4 => {
                let mut below = 0u32;
                for level in 0..15 {
                    below += u32::from((NF4[level] + NF4[level + 1]) / 2.0 < value);
                }
                below as u8
            }
            // Adding a number whose last place is the step rounds to it, and leaves the count in the low bits.
            Self::Int8 => (value + 12_582_912.0).to_bits() as u8,
            Self::Int4 => (value + 12_582_912.0).to_bits() as u8 & 15,
            Self::Fp8 => {
                let (size, bits) = (value.abs(), value.abs().to_bits());
                let normal = (bits.wrapping_add(0x7_ffff + (bits >> 20 & 1)) >> 20).wrapping_sub(FP8_REBIAS);
                let code = if size < 1.0 / 64.0 { (size + 16_384.0).to_bits() } else { normal };
                (code | value.to_bits() >> 24 & 0x80) as u8
            }
        }
    }

    /// The code at `index` of packed `codes`.
    #[inline(always)]
    pub(crate) fn unpack(self, codes: &[u8], index: usize) -> u8 {
        if self.bits() == 8 { codes[index] } else { codes[index / 2] >> (4 - index % 2 * 4) & 15 }
    }
}
