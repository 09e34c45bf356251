//! From blocks to values, or to their sum.

use bytemuck::cast_slice_mut;
use half::{bf16, f16};

use super::{Code, Codec, split};
use crate::blocks::STRIP;
use crate::cast::{narrow, widen};
use crate::isa::{Kernel, Lanes};
use crate::{DType, Element, Isa, SliceMut};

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
        match (code.bits(), self.terms, self.fresh, self.to.dtype()) {
            (4, [term], true, DType::BF16) => return self.rounded_tables::<bf16>(lanes, code, term),
            (4, [term], true, DType::F16) => return self.rounded_tables::<f16>(lanes, code, term),
            _ => {}
        }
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

    /// Decodes four bits to the 16 of `T`, as a gather of NF4 does. A block has only 16 values, so each is rounded once.
    #[inline(always)]
    fn rounded_tables<T: Element>(self, lanes: impl Lanes, code: Code, term: &[u8]) {
        let to = cast_slice_mut::<u8, u16>(self.to.bytes());
        for (range, block) in self.codec.ranges(to.len()).zip(term.chunks_exact(self.codec.block_bytes())) {
            let ((codes, scale), mut table) = (split(block), [0u16; 16]);
            narrow(lanes, &scaled_table(code, scale), SliceMut::new(cast_slice_mut::<u16, T>(&mut table)));
            let (whole, tail) = to[range].as_chunks_mut();
            for (to, pairs) in whole.iter_mut().zip(codes.as_chunks().0) {
                *to = lanes.look_up_narrow(&table, *pairs);
            }
            for (to, index) in tail.iter_mut().zip(whole.as_flattened().len()..) {
                *to = table[usize::from(code.unpack(codes, index))];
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

#[inline(always)]
fn scaled_table(code: Code, scale: f32) -> [f32; 16] {
    let mut table = *code.table();
    table.iter_mut().for_each(|level| *level *= scale);
    table
}

/// The `len` values of a block from `first` on, and arbitrary ones after them.
#[inline(always)]
fn values(lanes: impl Lanes, code: Code, block: &[u8], first: usize, len: usize) -> [f32; STRIP] {
    let ((codes, scale), bytes) = (split(block), (len * code.bits()).div_ceil(8));
    let (mut packed, mut values) = ([0; STRIP], [0.0; STRIP]);
    packed[..bytes].copy_from_slice(&codes[first * code.bits() / 8..][..bytes]);
    if code.bits() == 4 {
        let table = scaled_table(code, scale);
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
