//! Host memory behind a buffer: a `Vec` that a framework can adopt, or a region that someone else owns.

#![allow(unsafe_code)]

use std::any::Any;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;

use crate::{Buffer, DType, Element, Error, Result, Slice, SliceMut, with_element};

const PAGE: usize = 4096;
const HUGE_PAGE: usize = 2 << 20;

/// Elements of one dtype in host memory.
pub(crate) trait HostMemory: Any + Send + Sync {
    fn slice(&self) -> Slice<'_>;
    fn slice_mut(&mut self) -> SliceMut<'_>;
}

impl<T: Element> HostMemory for Vec<T> {
    fn slice(&self) -> Slice<'_> {
        Slice::new(self)
    }

    fn slice_mut(&mut self) -> SliceMut<'_> {
        SliceMut::new(self)
    }
}

/// A zeroed `Vec` of `dtype`. The system backs its pages when they are first written.
pub(crate) fn zeroed(dtype: DType, len: usize) -> Result<Box<dyn HostMemory>> {
    let mut memory: Box<dyn HostMemory> = with_element!(dtype, T => {
        Box::new(bytemuck::try_zeroed_vec::<T>(len).map_err(|()| Error::HostMemory { dtype, len })?)
    });
    prefer_huge_pages(memory.slice_mut().bytes());
    Ok(memory)
}

/// Elements that start on a page, inside a `Vec` with room to spare.
struct Paged<T> {
    elements: Vec<T>,
    range: Range<usize>,
}

impl<T: Element> HostMemory for Paged<T> {
    fn slice(&self) -> Slice<'_> {
        Slice::new(&self.elements[self.range.clone()])
    }

    fn slice_mut(&mut self) -> SliceMut<'_> {
        SliceMut::new(&mut self.elements[self.range.clone()])
    }
}

/// Zeros of `dtype` that start on a page, and on a huge one if they fill it.
pub(crate) fn paged(dtype: DType, len: usize) -> Result<Box<dyn HostMemory>> {
    let page = if len.saturating_mul(dtype.size()) < HUGE_PAGE { PAGE } else { HUGE_PAGE };
    let mut memory: Box<dyn HostMemory> = with_element!(dtype, T => {
        let elements = bytemuck::try_zeroed_vec::<T>(len.saturating_add(page / dtype.size()));
        let elements = elements.map_err(|()| Error::HostMemory { dtype, len })?;
        let skip = elements.as_ptr().align_offset(page);
        Box::new(Paged { elements, range: skip..skip + len })
    });
    prefer_huge_pages(memory.slice_mut().bytes());
    Ok(memory)
}

/// Huge pages take a 512th of the faults and TLB entries. Only whole ones inside `bytes` are asked for.
fn prefer_huge_pages(bytes: &mut [u8]) {
    let skip = bytes.as_ptr().align_offset(HUGE_PAGE).min(bytes.len());
    let whole = &mut bytes[skip..];
    let len = whole.len() / HUGE_PAGE * HUGE_PAGE;
    if len > 0 {
        // SAFETY: the range is ours, and this advice leaves its contents alone.
        // A kernel without huge pages refuses, which is as good as not asking.
        let _ =
            unsafe { rustix::mm::madvise(whole.as_mut_ptr().cast(), len, rustix::mm::Advice::LinuxHugepage) };
    }
}

struct Region<T> {
    start: NonNull<T>,
    len: usize,
    _owner: Arc<dyn Any + Send + Sync>,
}

// SAFETY: a region is plain data that `_owner` keeps alive, from whichever thread holds it.
unsafe impl<T: Send> Send for Region<T> {}
// SAFETY: `&Region` only reads.
unsafe impl<T: Sync> Sync for Region<T> {}

impl<T: Element> HostMemory for Region<T> {
    fn slice(&self) -> Slice<'_> {
        // SAFETY: the caller of `from_raw_host` vouched for the range, and that nobody else writes to it.
        Slice::new(unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.len) })
    }

    fn slice_mut(&mut self) -> SliceMut<'_> {
        // SAFETY: as above, and that nobody else reads it while the buffer is borrowed mutably.
        SliceMut::new(unsafe { std::slice::from_raw_parts_mut(self.start.as_ptr(), self.len) })
    }
}

impl Buffer {
    /// Wraps host memory that `owner` keeps alive, such as part of a shared mapping.
    ///
    /// # Safety
    /// While `owner` lives, `start` must be aligned and point to `len` initialised elements. Nothing else
    /// may write to them while the buffer is read, nor read them while it is written.
    pub unsafe fn from_raw_host<T: Element>(
        start: NonNull<T>,
        len: usize,
        owner: Arc<dyn Any + Send + Sync>,
    ) -> Self {
        Self::on_host(Box::new(Region { start, len, _owner: owner }))
    }
}
