//! From values to blocks.

use super::{Code, Codec};
use crate::blocks::{STRIP, blocks, fetch_ahead};
use crate::cast::widen;
use crate::isa::{Kernel, Lanes};
use crate::{Isa, Slice};

/// Quantises `from` into `to`. Each block is scaled by its largest magnitude, or by its entry in `magnitudes` where
/// several blocks share a scale. A block with an infinity or a NaN gets an infinite scale, so none of it decodes as
/// finite. [`Codec`] has an example.
///
/// # Panics
/// If `to` is not [`Codec::bytes`] long, `magnitudes` has not one entry a block, or `from` is not of a
/// [trainable](crate::DType::is_trainable) dtype.
pub fn encode(isa: Isa, codec: Codec, from: Slice<'_>, magnitudes: Option<&[f32]>, to: &mut [u8]) {
    assert_eq!(to.len(), codec.bytes(from.len()), "the output has room for every block, and no more");
    assert!(magnitudes.is_none_or(|all| all.len() == codec.blocks(from.len())), "a block has one magnitude");
    isa.run(Encode { codec, from, magnitudes, to });
}

struct Encode<'a> {
    codec: Codec,
    from: Slice<'a>,
    magnitudes: Option<&'a [f32]>,
    to: &'a mut [u8],
}

impl Kernel for Encode<'_> {
    type Output = ();

    #[inline(always)]
    fn run(self, lanes: impl Lanes) {
        // Each arm is compiled for its own format.
        match self.codec.code {
            Code::Nf4 => self.blocks(lanes, Code::Nf4),
            Code::Fp8 => self.blocks(lanes, Code::Fp8),
            Code::Int8 => self.blocks(lanes, Code::Int8),
            Code::Int4 => self.blocks(lanes, Code::Int4),
        }
    }
}

impl Encode<'_> {
    #[inline(always)]
    fn blocks(self, lanes: impl Lanes, code: Code) {
        let encoded = self.to.chunks_exact_mut(self.codec.block_bytes());
        for (index, (range, block)) in self.codec.ranges(self.from.len()).zip(encoded).enumerate() {
            let values = self.from.range(range);
            let (factor, scale) = code.scaling(match self.magnitudes {
                Some(given) => given[index],
                None => magnitude(lanes, values),
            });
            let (codes, end) = block.split_last_chunk_mut().expect("a block ends with its scale");
            *end = scale.to_le_bytes();
            for (number, packed) in codes.chunks_mut(STRIP * code.bits() / 8).enumerate() {
                let (wide, mut strip) = (load(lanes, values, number * STRIP), [0; STRIP]);
                for (to, value) in strip.iter_mut().zip(wide) {
                    *to = code.nearest(value * factor);
                }
                if code.bits() == 4 {
                    let pairs: [u16; STRIP / 2] = bytemuck::cast(strip);
                    for (to, pair) in strip.iter_mut().zip(pairs) {
                        *to = (u16::from_le(pair) << 4 | u16::from_le(pair) >> 8) as u8;
                    }
                }
                packed.copy_from_slice(&strip[..packed.len()]);
            }
        }
    }
}

/// The strip of `values` from `start`, with zeros past their end.
#[inline(always)]
fn load(lanes: impl Lanes, values: Slice<'_>, start: usize) -> [f32; STRIP] {
    let mut wide = [0.0; STRIP];
    match values.len().saturating_sub(start) {
        0 => {}
        STRIP.. => widen(lanes, values, start, &mut wide),
        len => widen(lanes, values, start, &mut wide[..len]),
    }
    wide
}

/// The largest magnitude, which is infinite if there is a NaN.
#[inline(always)]
fn magnitude(lanes: impl Lanes, values: Slice<'_>) -> f32 {
    // Without their signs, floats order as their bits do, and NaNs come last.
    let (mut most, size) = (0, values.dtype().size());
    for strip in blocks(values.len(), STRIP) {
        fetch_ahead(values.bytes(), strip.start * size, STRIP * size);
        for value in load(lanes, values, strip.start) {
            most = most.max(value.to_bits() & 0x7fff_ffff);
        }
    }
    f32::from_bits(most.min(f32::INFINITY.to_bits()))
}
