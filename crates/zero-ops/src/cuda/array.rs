//! Elements on a GPU, with their dtype.

use std::ops::Range;
use std::sync::Arc;

use cudarc::driver::sys::CUresult;
use cudarc::driver::{CudaSlice, CudaStream, DevicePtr, DevicePtrMut, DriverError};
use zero_kernels::cuda::Operand;
use zero_kernels::{DType, Element};

use super::{Error, Result};

/// Borrowed elements on a GPU.
#[derive(Clone, Copy, Debug)]
pub struct View<'a> {
    pub(super) stream: &'a Arc<CudaStream>,
    pub(super) address: u64,
    dtype: DType,
    len: usize,
}

impl<'a> View<'a> {
    /// All of `slice`. An op refuses it unless it belongs to the op's own stream.
    pub fn new<T: Element>(slice: &'a CudaSlice<T>) -> Self {
        let stream = slice.stream();
        Self { stream, address: slice.device_ptr(stream).0, dtype: T::DTYPE, len: slice.len() }
    }

    /// Some of the elements.
    ///
    /// # Panics
    /// If the range is not inside the view.
    #[must_use]
    pub fn range(self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.len, "{range:?} is not inside 0..{}", self.len);
        Self { address: self.address + (range.start * self.dtype.size()) as u64, len: range.len(), ..self }
    }

    /// The elements' type.
    pub fn dtype(self) -> DType {
        self.dtype
    }

    /// The number of elements.
    pub fn len(self) -> usize {
        self.len
    }

    /// Whether there are none.
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    pub(super) fn operand(self) -> Operand {
        Operand::new(self.address, self.dtype)
    }

    /// Whether every row of `width` is made of whole, aligned groups of four elements.
    pub(super) fn has_whole_quads(self, width: usize) -> bool {
        width.is_multiple_of(4) && self.address.is_multiple_of(4 * self.dtype.size() as u64)
    }
}

/// An op's result. Its memory is freed in the order of its stream.
#[derive(Debug)]
pub struct Array {
    bytes: CudaSlice<u8>,
    address: u64,
    dtype: DType,
}

impl Array {
    /// Elements of the product of `dims`, which the caller is about to write.
    pub(super) fn unwritten(stream: &Arc<CudaStream>, dtype: DType, dims: &[usize]) -> Result<Self> {
        let size = dims.iter().fold(dtype.size(), |size, &dim| size.saturating_mul(dim));
        // SAFETY: any bits are a `u8`, and the host never reads these before a kernel has written them.
        let bytes = unsafe { stream.alloc::<u8>(size) }.map_err(|error| match error {
            DriverError(CUresult::CUDA_ERROR_OUT_OF_MEMORY) => {
                Error::OutOfMemory { ordinal: stream.context().ordinal(), bytes: size }
            }
            error => Error::driver("allocate GPU memory", error),
        })?;
        let address = bytes.device_ptr(stream).0;
        Ok(Self { bytes, address, dtype })
    }

    /// Its elements, as another op's argument.
    pub fn view(&self) -> View<'_> {
        View { stream: self.bytes.stream(), address: self.address, dtype: self.dtype, len: self.len() }
    }

    /// The elements' type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.bytes.len() / self.dtype.size()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    /// Hands its memory to a framework, without a copy.
    ///
    /// # Errors
    /// If the elements are not of type `T`.
    pub fn into_slice<T: Element>(self) -> Result<CudaSlice<T>> {
        if self.dtype != T::DTYPE {
            let problem = format!("the array holds {}, not {}", self.dtype, T::DTYPE);
            return Err(Error::Argument { op: "into_slice", problem });
        }
        let (stream, len) = (self.bytes.stream().clone(), self.len());
        // SAFETY: this stream allocated `len` elements of `T` there, and `leak` gives up the only other owner.
        let mut slice = unsafe { stream.upgrade_device_ptr::<T>(self.bytes.leak(), len) };
        // Where cudarc orders streams by events, this records the kernel's write.
        drop(slice.device_ptr_mut(&stream));
        Ok(slice)
    }

    pub(super) fn operand(&self) -> Operand {
        self.view().operand()
    }

    pub(super) fn address(&self) -> u64 {
        self.address
    }
}
