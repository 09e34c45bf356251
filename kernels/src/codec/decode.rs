//! From blocks to values, or to their sum.

use super::{Code, Codec, split};
use crate::blocks::STRIP;
use crate::cast::{narrow, widen};
use crate::isa::{Kernel, Lanes};
use crate::{Isa, SliceMut};

/// Decodes each of `terms`, adds them to `to` one after another in fp32, and rounds once. With `fresh`, the first
/// term takes the place of what `to` held: one fresh term is plain decoding, and none gives zeros. [`Codec`] has an
/// example.
///
/// # Panics
/// If a term is not [`Codec::bytes`] long, or `to` is not of a [trainable](crate::DType::is_trainable) dtype.
pub fn decode(isa: Isa, codec: Codec, terms: &[&[u8]], to: SliceMut<'_>, fresh: bool) {
    assert!(terms.iter().all(|term| term.len() == codec.bytes(to.len())), "each term has every block");
    isa.run(Decode { codec, terms, to, fresh });
}

struct Decode<'a> {
    codec: Codec,
    terms: &'a [&'a [u8]],
    to: SliceMut<'a>,
    fresh: bool,
}

impl Kernel for Decode<'_> {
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

impl Decode<'_> {
    #[inline(always)]
    fn blocks(mut self, lanes: impl Lanes, code: Code) {
        let size = self.codec.block_bytes();
        for (index, range) in self.codec.ranges(self.to.len()).enumerate() {
            let (at, mut first) = (index * size, 0);
            // Full strips apart, so that their loops have a known length.
            while first + STRIP <= range.len() {
                self.strip(lanes, code, at, first, range.start + first, STRIP);
                first += STRIP;
            }
            if first < range.len() {
                self.strip(lanes, code, at, first, range.start + first, range.len() - first);
            }
        }
    }

    /// Writes `len` elements from `start`, which are those from `first` of the block at byte `at`.
    #[inline(always)]
    fn strip(&mut self, lanes: impl Lanes, code: Code, at: usize, first: usize, start: usize, len: usize) {
        let (mut total, mut terms) = ([0.0; STRIP], self.terms.iter());
        let block = at..at + self.codec.block_bytes();
        if !self.fresh {
            widen(lanes, self.to.as_slice(), start, &mut total[..len]);
        } else if let Some(term) = terms.next() {
            total = values(lanes, code, &term[block.clone()], first, len);
        }
        for term in terms {
            for (total, value) in total.iter_mut().zip(values(lanes, code, &term[block.clone()], first, len))
            {
                *total += value;
            }
        }
        narrow(lanes, &total[..len], self.to.reborrow().range(start..start + len));
    }
}

/// The `len` values of a block from `first` on, and arbitrary ones after them.
#[inline(always)]
fn values(lanes: impl Lanes, code: Code, block: &[u8], first: usize, len: usize) -> [f32; STRIP] {
    let ((codes, scale), bytes) = (split(block), (len * code.bits()).div_ceil(8));
    let (mut packed, mut values) = ([0; STRIP], [0.0; STRIP]);
    packed[..bytes].copy_from_slice(&codes[first * code.bits() / 8..][..bytes]);
    if code.bits() == 4 {
        let mut table = *code.table();
        table.iter_mut().for_each(|level| *level *= scale);
        for (pairs, to) in packed.as_chunks().0.iter().zip(values.as_chunks_mut().0) {
            *to = lanes.look_up(&table, *pairs);
        }
    } else {
        for (to, packed) in values.iter_mut().zip(packed) {
            *to = code.level(packed) * scale;
        }
    }
    values
}
