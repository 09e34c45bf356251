//! Many tensors' shards as one buffer, so that NCCL moves them in one call.
//!
//! A slab is a row of equal slots, and a slot has room for one shard of each tensor. Shards start on 16 bytes,
//! which suits any dtype and the kernels' widest access.

use std::ops::Range;

use zero_device::cuda::Span;
use zero_device::{Buffer, DType, Device};

use crate::Result;
use crate::fabric::SLAB_ALIGN;

pub(super) struct Slab {
    bytes: Span,
    /// Where each shard starts in a slot, and then where the slot ends.
    starts: Vec<usize>,
}

impl Slab {
    /// `sizes` are the bytes of each tensor's longest shard. The pooled buffer goes into `memory`, which must outlive
    /// the slab's use.
    pub fn new(
        device: &Device,
        slots: usize,
        sizes: impl Iterator<Item = usize>,
        memory: &mut Vec<Buffer>,
    ) -> Result<Self> {
        let mut starts = vec![0];
        for (index, size) in sizes.enumerate() {
            starts.push(starts[index] + size.next_multiple_of(SLAB_ALIGN));
        }
        let buffer = memory.push_mut(device.scratch(DType::U8, starts[starts.len() - 1] * slots)?);
        Ok(Self { bytes: device.gpu().expect("only GPU ranks make slabs").span(buffer.view())?, starts })
    }

    pub fn whole(&self) -> Span {
        self.bytes
    }

    pub fn slots(&self, slots: Range<usize>) -> Span {
        let size = self.starts[self.starts.len() - 1];
        self.bytes.range(slots.start * size..slots.end * size)
    }

    pub fn slot(&self, slot: usize) -> Span {
        self.slots(slot..slot + 1)
    }

    /// The first `len` elements of the room for tensor `index` in `slot`.
    pub fn shard(&self, slot: usize, index: usize, dtype: DType, len: usize) -> Span {
        self.slot(slot).range(self.starts[index]..self.starts[index + 1]).carve(0, dtype, len)
    }

    /// The copies that fill the room for tensor `index` in `slot`: with `elements` as `dtype`, and then with zeros.
    pub fn fill(
        &self,
        slot: usize,
        index: usize,
        dtype: DType,
        elements: Option<Span>,
    ) -> [(Option<Span>, Span); 2] {
        let shard = self.shard(slot, index, dtype, elements.map_or(0, Span::len));
        let padding = self.slot(slot).range(self.starts[index] + shard.size()..self.starts[index + 1]);
        [(elements, shard), (None, padding)]
    }
}
