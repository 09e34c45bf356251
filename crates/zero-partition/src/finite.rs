//! Finding the first infinity or NaN among weights.

use zero_device::{DType, Slice};

/// The smallest fp32 magnitude that is infinite once rounded to `dtype`.
pub(crate) fn overflow_threshold(dtype: DType) -> f32 {
    match dtype {
        DType::F16 => 65520.0,
        DType::BF16 => f32::from_bits(0x7f7f_8000),
        _ => f32::INFINITY,
    }
}

/// The position of the first of `values` that is not finite as a `dtype`, which is their own or, for fp32 master
/// weights, the one that they are rounded to.
pub(crate) fn first_non_finite(values: Slice<'_>, dtype: DType) -> Option<usize> {
    first_in_bytes(values.bytes(), values.dtype(), dtype)
}

/// Likewise, for the bytes of elements that are `stored` in some dtype.
pub(crate) fn first_in_bytes(bytes: &[u8], stored: DType, dtype: DType) -> Option<usize> {
    // Without their signs, floats order as their bits do, and NaNs come last.
    match stored {
        DType::F16 => first(bytes, |bits| u16::from_le_bytes(bits) & 0x7fff >= 0x7c00),
        DType::BF16 => first(bytes, |bits| u16::from_le_bytes(bits) & 0x7fff >= 0x7f80),
        DType::F32 => {
            let threshold = overflow_threshold(dtype).to_bits();
            first(bytes, |bits| u32::from_le_bytes(bits) & 0x7fff_ffff >= threshold)
        }
        DType::F64 => first(bytes, |bits| !f64::from_le_bytes(bits).is_finite()),
        _ => None,
    }
}

fn first<const SIZE: usize>(bytes: &[u8], is_bad: impl Fn([u8; SIZE]) -> bool) -> Option<usize> {
    let elements = bytes.as_chunks::<SIZE>().0;
    // The first look has no early exit, so that it vectorises.
    let any = elements.iter().fold(false, |found, &element| found | is_bad(element));
    if any { elements.iter().position(|&element| is_bad(element)) } else { None }
}

#[cfg(test)]
mod tests {
    use super::*;
    use zero_device::{bf16, f16};

    #[test]
    fn the_verdict_is_that_of_the_rounded_value() {
        for bits in 0..=u16::MAX {
            let (half, brain) = (f16::from_bits(bits), bf16::from_bits(bits));
            assert_eq!(first_non_finite(Slice::new(&[half]), DType::F16).is_none(), half.is_finite());
            assert_eq!(first_non_finite(Slice::new(&[brain]), DType::BF16).is_none(), brain.is_finite());
            for low in [0, 0x7fff, 0x8000, 0xefff, 0xf000, 0xffff] {
                let single = f32::from_bits(u32::from(bits) << 16 | low);
                let passes = |dtype| first_non_finite(Slice::new(&[single]), dtype).is_none();
                assert_eq!(passes(DType::F32), single.is_finite());
                assert_eq!(passes(DType::F16), f16::from_f32(single).is_finite(), "{single}");
                assert_eq!(passes(DType::BF16), bf16::from_f32(single).is_finite(), "{single}");
            }
        }
        assert_eq!(first_non_finite(Slice::new(&[1.0, f64::MAX, f64::NAN, f64::NAN]), DType::F64), Some(2));
        assert_eq!(first_non_finite(Slice::new(&[-1i32]), DType::I32), None);
    }
}
