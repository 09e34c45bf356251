//! Many tensors' shards as one buffer, so that NCCL moves them in one call.
//!
//! A slab has a slot for each rank, and a slot has a place for that rank's shard of each tensor. Places start
//! on 16 bytes, which suits any dtype and the kernels' widest access.

use zero_device::cuda::Span;
use zero_device::{Buffer, DType, Device};

use crate::fabric::SLAB_ALIGN;
use crate::{Result, shard_len, shard_range};

pub(super) struct Slab {
    bytes: Span,
    ranks: usize,
    /// Each tensor's dtype here, and its whole length.
    tensors: Vec<(DType, usize)>,
    /// Where each place starts in a slot, and then where the slot ends.
    starts: Vec<usize>,
}

impl Slab {
    /// The layout, and the pooled buffer that must outlive its use.
    pub fn new(device: &Device, ranks: usize, tensors: Vec<(DType, usize)>) -> Result<(Self, Buffer)> {
        let mut starts = vec![0];
        for (index, &(dtype, numel)) in tensors.iter().enumerate() {
            starts
                .push(starts[index] + (shard_len(numel, ranks) * dtype.size()).next_multiple_of(SLAB_ALIGN));
        }
        let buffer = device.scratch(DType::U8, starts[tensors.len()] * ranks)?;
        let bytes = device.gpu().expect("only GPU ranks make slabs").span(buffer.view())?;
        Ok((Self { bytes, ranks, tensors, starts }, buffer))
    }

    pub fn whole(&self) -> Span {
        self.bytes
    }

    pub fn slot(&self, rank: usize) -> Span {
        let size = self.starts[self.tensors.len()];
        self.bytes.range(rank * size..(rank + 1) * size)
    }

    /// `owner`'s elements of tensor `index`, without padding, in the slot of rank `slot`.
    pub fn place(&self, slot: usize, index: usize, owner: usize) -> Span {
        let (dtype, numel) = self.tensors[index];
        self.slot(slot).carve(self.starts[index], dtype, shard_range(numel, self.ranks, owner).len())
    }

    /// The copies that fill `owner`'s place for tensor `index`: with `elements`, and then with zeros.
    pub fn fill(&self, owner: usize, index: usize, elements: Option<Span>) -> [(Option<Span>, Span); 2] {
        let place = self.place(owner, index, owner);
        let padding = self.slot(owner).range(self.starts[index] + place.size()..self.starts[index + 1]);
        [(elements, place), (None, padding)]
    }
}
