//! Pinned host memory: the only kind that the GPU can copy from without the host waiting for it.

use std::collections::{HashMap, VecDeque};
use std::ptr::NonNull;
use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaEvent, result};
use parking_lot::Mutex;

use super::driver::Doing;
use super::{Gpu, Span, Stream};
use crate::{Buffer, DType, Result, with_element};

/// The most bytes that a transfer moves at once.
pub(super) const CHUNK: usize = 8 << 20;
const SMALLEST_BLOCK: usize = 4 << 10;
/// Pinning is slow, so small blocks are cut from slabs of this size.
const SLAB: usize = 1 << 20;
/// With this many bytes of one size in flight, the host is far enough ahead to wait for the oldest.
const MOST_IN_FLIGHT: usize = 4 * CHUNK;

struct Slab {
    start: NonNull<u8>,
    context: Arc<CudaContext>,
}

// SAFETY: a slab is plain memory, reached only through its blocks.
unsafe impl Send for Slab {}
// SAFETY: as above.
unsafe impl Sync for Slab {}

impl Slab {
    fn new(context: &Arc<CudaContext>, bytes: usize) -> Result<Self> {
        // SAFETY: the memory is cleared before anything refers to it. With no flags it is cached, not
        // write-combined, which the CPU could only read slowly.
        let start = unsafe {
            let start = result::malloc_host(bytes, 0).doing("allocate pinned host memory")?.cast::<u8>();
            start.write_bytes(0, bytes);
            NonNull::new_unchecked(start)
        };
        Ok(Self { start, context: context.clone() })
    }
}

impl Drop for Slab {
    fn drop(&mut self) {
        // A context that fails here is lost, and its memory with it.
        if self.context.synchronize().is_ok() {
            // SAFETY: no block is left, and no copy is running.
            let _ = unsafe { result::free_host(self.start.as_ptr().cast()) };
        }
    }
}

impl Gpu {
    /// A zeroed host buffer in pinned memory of its own.
    pub(crate) fn pin(&self, dtype: DType, len: usize) -> Result<Buffer> {
        self.bind()?;
        let slab = Arc::new(Slab::new(&self.context, len.saturating_mul(dtype.size()).max(1))?);
        // SAFETY: the slab is cleared, aligned to a page and large enough, and only this buffer refers to it.
        Ok(with_element!(dtype, T => unsafe { Buffer::from_raw_host(slab.start.cast::<T>(), len, slab) }))
    }
}

struct Block {
    slab: Arc<Slab>,
    at: usize,
    size: usize,
    /// The end of the last copy from it.
    copied: Option<CudaEvent>,
}

impl Block {
    fn bytes(&mut self, len: usize) -> &mut [u8] {
        // SAFETY: a slab's blocks are disjoint, and `Pinned::take` saw the block's last copy end.
        let all = unsafe { std::slice::from_raw_parts_mut(self.slab.start.add(self.at).as_ptr(), self.size) };
        &mut all[..len]
    }
}

/// Blocks by their size, a power of two. The first of each is the likeliest to be free.
#[derive(Default)]
pub(super) struct Pinned(Mutex<HashMap<usize, VecDeque<Block>>>);

impl Pinned {
    fn take(&self, context: &Arc<CudaContext>, bytes: usize) -> Result<Block> {
        let size = bytes.next_power_of_two().max(SMALLEST_BLOCK);
        let mut shelves = self.0.lock();
        let shelf = shelves.entry(size).or_default();
        let busy = shelf.front().and_then(|block| block.copied.as_ref());
        let busy = busy.filter(|copied| !copied.is_complete());
        match busy {
            Some(copied) if shelf.len() * size >= MOST_IN_FLIGHT => {
                copied.synchronize().doing("wait for the GPU")?
            }
            None if !shelf.is_empty() => {}
            _ => {
                let slab = Arc::new(Slab::new(context, size.max(SLAB))?);
                for at in (0..size.max(SLAB)).step_by(size) {
                    shelf.push_front(Block { slab: slab.clone(), at, size, copied: None });
                }
            }
        }
        Ok(shelf.pop_front().expect("each case leaves a free block first"))
    }

    fn put(&self, block: Block) {
        let mut shelves = self.0.lock();
        let shelf = shelves.entry(block.size).or_default();
        if block.copied.is_some() { shelf.push_back(block) } else { shelf.push_front(block) }
    }
}

impl Stream<'_> {
    /// Starts a copy of the `bytes` that `fill` writes, and returns without waiting for it.
    ///
    /// # Safety
    /// This stream must be free to write that many bytes at `to`.
    pub(super) unsafe fn upload(&self, to: u64, bytes: usize, fill: impl FnOnce(&mut [u8])) -> Result<()> {
        self.gpu.bind()?;
        let mut block = self.gpu.pinned.take(&self.gpu.context, bytes)?;
        fill(block.bytes(bytes));
        // SAFETY: the caller vouches for `to`, and the block is not touched again until the event below.
        unsafe { result::memcpy_htod_async(to, block.bytes(bytes), self.raw().cu_stream()) }
            .doing("copy to the GPU")?;
        block.copied = Some(self.raw().record_event(None).doing("copy to the GPU")?);
        self.gpu.pinned.put(block);
        Ok(())
    }

    /// Waits for this stream, and shows `from`'s bytes to `read`.
    ///
    /// # Safety
    /// This stream must be free to read `from`.
    pub(super) unsafe fn download<T>(&self, from: Span, read: impl FnOnce(&[u8]) -> T) -> Result<T> {
        self.gpu.bind()?;
        let mut block = self.gpu.pinned.take(&self.gpu.context, from.size())?;
        block.copied = None;
        // SAFETY: the caller vouches for `from`, and the block is not touched again until the copy is over.
        unsafe {
            result::memcpy_dtoh_async(block.bytes(from.size()), from.address(), self.raw().cu_stream())
        }
        .and_then(|()| self.raw().synchronize())
        .doing("copy from the GPU")?;
        let value = self.gpu.check().map(|()| read(block.bytes(from.size())));
        self.gpu.pinned.put(block);
        value
    }
}
