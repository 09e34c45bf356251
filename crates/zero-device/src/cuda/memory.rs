//! GPU memory behind a buffer, ranges of it, and its hand-over to and from a framework.

use std::ffi::c_void;
use std::ops::Range;
use std::sync::Arc;

use cudarc::driver::sys::CUresult;
use cudarc::driver::{CudaSlice, DriverError, result};
use zero_kernels::cuda::Operand;

use super::driver::Doing;
use super::{Gpu, Stream};
use crate::buffer::Memory;
use crate::{Buffer, DType, Element, Error, Result, View};

/// Memory that is freed in the order of the compute stream.
pub(crate) struct Allocation {
    pub gpu: Arc<Gpu>,
    /// `None` once a framework owns the memory.
    address: Option<u64>,
}

impl Allocation {
    pub fn not_on_host(&self) -> Error {
        Error::WrongDevice { wanted: "cpu".into(), found: format!("{:?}", self.gpu) }
    }

    pub fn as_ptr(&self) -> *mut c_void {
        std::ptr::without_provenance_mut(self.address.expect("a buffer owns its memory") as usize)
    }

    /// # Safety
    /// The memory must hold `len` values of `T`.
    unsafe fn take<T>(&mut self, len: usize) -> Option<CudaSlice<T>> {
        // SAFETY: the address came from cudarc's allocator, and the slice is now its only owner.
        self.address
            .take()
            .map(|address| unsafe { self.gpu.compute().raw().upgrade_device_ptr(address, len) })
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // A context that fails here is lost, and its memory with it.
        if self.gpu.bind().is_ok() {
            // SAFETY: any memory holds no values.
            drop(unsafe { self.take::<u8>(0) });
        }
    }
}

/// Elements in GPU memory. Unlike a view it borrows nothing, so whatever uses one is `unsafe`.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    address: u64,
    dtype: DType,
    len: usize,
}

impl Span {
    /// The address of the first element.
    pub fn address(self) -> u64 {
        self.address
    }

    /// The type of the elements.
    pub fn dtype(self) -> DType {
        self.dtype
    }

    /// The number of elements.
    pub fn len(self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    /// The size in bytes.
    pub fn size(self) -> usize {
        self.len * self.dtype.size()
    }

    /// The elements in `range`.
    ///
    /// # Panics
    /// If the range is out of bounds.
    pub fn range(self, range: Range<usize>) -> Self {
        self.carve(range.start * self.dtype.size(), self.dtype, range.len())
    }

    /// The bytes from `at`, as `len` elements of `dtype`.
    ///
    /// # Panics
    /// If they are out of bounds or misaligned.
    pub fn carve(self, at: usize, dtype: DType, len: usize) -> Self {
        let part = Self { address: self.address + at as u64, dtype, len };
        let fits = at + part.size() <= self.size() && part.address.is_multiple_of(dtype.size() as u64);
        assert!(fits, "{part:?} is not an aligned part of {self:?}");
        part
    }

    pub(super) fn operand(self) -> Operand {
        Operand::new(self.address, self.dtype)
    }
}

impl Stream<'_> {
    /// Unwritten memory, which may be used in this stream's order.
    pub(super) fn allocate(&self, bytes: usize) -> Result<CudaSlice<u8>> {
        let out_of_memory = || Err(self.gpu.out_of_memory(Some(bytes)));
        if isize::try_from(bytes).is_err() {
            return out_of_memory();
        }
        // SAFETY: any bits are bytes. An empty buffer gets one, so that each has an address to free.
        match unsafe { self.raw().alloc(bytes.max(1)) } {
            Err(DriverError(CUresult::CUDA_ERROR_OUT_OF_MEMORY)) => out_of_memory(),
            other => other.doing("allocate GPU memory"),
        }
    }
}

impl Gpu {
    fn wrap<T>(self: &Arc<Self>, memory: CudaSlice<T>, dtype: DType, len: usize) -> Buffer {
        Buffer::new(dtype, len, Memory::Cuda(Allocation { gpu: self.clone(), address: Some(memory.leak()) }))
    }

    /// The error for an allocation that failed, of `wanted` bytes if that is known.
    pub fn out_of_memory(&self, wanted: Option<usize>) -> Error {
        match self.memory() {
            Ok((free, total)) => Error::GpuMemory { ordinal: self.ordinal(), wanted, free, total },
            Err(error) => error,
        }
    }

    /// A buffer with arbitrary contents.
    pub(crate) fn allocate(self: &Arc<Self>, dtype: DType, len: usize) -> Result<Buffer> {
        Ok(self.wrap(self.compute().allocate(len.saturating_mul(dtype.size()))?, dtype, len))
    }

    pub(crate) fn cleared(&self, buffer: Buffer) -> Result<Buffer> {
        let span = self.span(buffer.view())?;
        self.bind()?;
        // SAFETY: the range is the buffer's, which is ours, and this is the compute stream.
        unsafe { result::memset_d8_async(span.address, 0, span.size(), self.compute().raw().cu_stream()) }
            .doing("clear GPU memory")?;
        Ok(buffer)
    }

    /// Where `view`'s elements are.
    ///
    /// # Errors
    /// If they are not on this GPU.
    pub fn span(&self, view: View<'_>) -> Result<Span> {
        let Buffer { memory, dtype, len, .. } = view.buffer;
        let found = match memory {
            &Memory::Cuda(Allocation { ref gpu, address: Some(address) }) if std::ptr::eq(&**gpu, self) => {
                return Ok(
                    Span { address, dtype: *dtype, len: *len }.range(view.start..view.start + view.len())
                );
            }
            Memory::Cuda(allocation) => format!("another device ({:?})", allocation.gpu),
            Memory::Host(_) => "cpu".into(),
        };
        Err(Error::WrongDevice { wanted: format!("{self:?}"), found })
    }

    /// Takes over a [framework](Self::framework)'s memory, without a copy.
    ///
    /// # Errors
    /// If the slice belongs to another stream than the compute stream.
    pub fn adopt<T: Element>(self: &Arc<Self>, slice: CudaSlice<T>) -> Result<Buffer> {
        if slice.stream() != self.compute().raw() {
            let found = format!("another stream of cuda:{}", slice.ordinal());
            return Err(Error::WrongDevice { wanted: format!("{self:?}"), found });
        }
        let len = slice.len();
        Ok(self.wrap(slice, T::DTYPE, len))
    }

    /// Gives a buffer's memory to a [framework](Self::framework), without a copy. To return a pooled buffer's
    /// memory afterwards, [`adopt`](Self::adopt) it and call [`Device::recycle`](crate::Device::recycle).
    ///
    /// # Errors
    /// If the elements are not of type `T`, or not on this GPU.
    pub fn release<T: Element>(&self, mut buffer: Buffer) -> Result<CudaSlice<T>> {
        let Span { dtype, len, .. } = self.span(buffer.view())?;
        if dtype != T::DTYPE {
            return Err(Error::WrongDType { wanted: T::DTYPE, found: dtype });
        }
        buffer.lease = None;
        let Memory::Cuda(allocation) = &mut buffer.memory else { unreachable!("it has a span") };
        // SAFETY: the dtype was just checked, and the length is the buffer's.
        Ok(unsafe { allocation.take(len) }.expect("it has a span"))
    }
}
