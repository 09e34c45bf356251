//! How a flat tensor is cut among ranks: DeepSpeed's layout.

use std::ops::Range;
use std::sync::Arc;

use zero_device::{Buffer, CopyJob, Device, SumJob, View};

use crate::Result;

/// Elements that each rank holds, padding included.
///
/// ```
/// assert_eq!(zero_comm::shard_len(10, 4), 3); // the last rank holds two padding slots
/// ```
pub fn shard_len(numel: usize, ranks: usize) -> usize {
    numel.div_ceil(ranks)
}

/// The elements of the whole tensor that `rank` holds: empty if it holds only padding.
///
/// ```
/// assert_eq!(zero_comm::shard_range(10, 4, 3), 9..10);
/// assert!(zero_comm::shard_range(2, 4, 3).is_empty());
/// ```
pub fn shard_range(numel: usize, ranks: usize, rank: usize) -> Range<usize> {
    let len = shard_len(numel, ranks);
    (rank * len).min(numel)..((rank + 1) * len).min(numel)
}

/// The ranks of a group of `size` other than `rank`, ascending.
pub(crate) fn others(size: usize, rank: usize) -> impl Iterator<Item = usize> + Clone {
    (0..size).filter(move |&other| other != rank)
}

/// Copies `owner`'s `shards`, less their padding, into the whole tensors.
pub(crate) fn place<'a>(
    device: &Device,
    wholes: &mut [Buffer],
    ranks: usize,
    owner: usize,
    shards: impl IntoIterator<Item = View<'a>>,
) -> Result<()> {
    let jobs = wholes.iter_mut().zip(shards).map(|(whole, shard)| {
        let range = shard_range(whole.len(), ranks, owner);
        CopyJob { from: shard.range(0..range.len()), to: whole.view_mut().range(range) }
    });
    Ok(device.copy(jobs.collect())?)
}

/// Adds `terms` to the first `len` elements of `sum`. An empty term stands for zeros.
pub(crate) fn sum_job<'a>(
    sum: &'a mut Buffer,
    len: usize,
    fresh: bool,
    terms: impl Iterator<Item = View<'a>>,
) -> SumJob<'a> {
    SumJob {
        sum: sum.view_mut().range(0..len),
        fresh,
        terms: terms.filter(|term| !term.is_empty()).collect(),
    }
}

/// One rank's part of a flat tensor. Write to it through [`Comm::edit`](crate::Comm::edit).
#[derive(Debug)]
pub struct Shard {
    /// A gather holds a clone for as long as any rank may read the buffer.
    pub(crate) buffer: Arc<Buffer>,
    pub(crate) numel: usize,
}

impl Shard {
    /// Wraps [`shard_len`] elements of a tensor that has `numel` in all.
    ///
    /// Shards from [`Comm::alloc_shards`](crate::Comm::alloc_shards) gather faster.
    pub fn new(buffer: Buffer, numel: usize) -> Self {
        Self { buffer: Arc::new(buffer), numel }
    }

    /// This rank's elements, then padding.
    pub fn buffer(&self) -> &Buffer {
        &self.buffer
    }

    /// Elements in the whole tensor.
    pub fn numel(&self) -> usize {
        self.numel
    }

    pub(crate) fn lend(&self) -> Self {
        Self { buffer: self.buffer.clone(), numel: self.numel }
    }
}
