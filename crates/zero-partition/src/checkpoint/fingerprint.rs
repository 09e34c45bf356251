//! A hash of a parameter's values that does not depend on how it is sharded.

use zero_device::Slice;

use crate::error::Result;
use crate::param::ParamSpec;
use crate::quantise::for_each_stored_piece;
use crate::source::Source;

/// The hash of a whole parameter as `source` gives it.
pub(super) fn fingerprint_of(source: &dyn Source, spec: &ParamSpec) -> Result<u64> {
    let mut sum = 0u64;
    for_each_stored_piece(source, spec, |start, piece| {
        sum = sum.wrapping_add(fingerprint(piece, start));
        Ok(())
    })?;
    Ok(sum)
}

/// The hash of the elements from `start` on. Those of a parameter's ranges add up, wrapping, to the whole's.
pub(crate) fn fingerprint(values: Slice<'_>, start: usize) -> u64 {
    match values.dtype().size() {
        1 => sum::<1>(values.bytes(), start),
        2 => sum::<2>(values.bytes(), start),
        4 => sum::<4>(values.bytes(), start),
        _ => sum::<8>(values.bytes(), start),
    }
}

fn sum<const SIZE: usize>(bytes: &[u8], start: usize) -> u64 {
    const GOLDEN: u64 = 0x9e37_79b9_7f4a_7c15;
    let mut total = 0u64;
    for (element, number) in bytes.as_chunks::<SIZE>().0.iter().zip(start as u64 + 1..) {
        let mut word = [0; 8];
        word[..SIZE].copy_from_slice(element);
        let mixed = (u64::from_le_bytes(word) ^ number.wrapping_mul(GOLDEN)).wrapping_mul(GOLDEN);
        total = total.wrapping_add(mixed ^ mixed >> 32);
    }
    total
}
