//! Flat, typed memory on a device, and borrowed ranges of it.

use std::any::Any;
use std::ffi::c_void;
use std::fmt;
use std::ops::Range;

use crate::memory::HostMemory;
use crate::pool::Lease;
use crate::{DType, Element, Error, Result, Slice, SliceMut};

pub(crate) enum Memory {
    Host(Box<dyn HostMemory>),
    #[cfg(feature = "cuda")]
    Cuda(crate::cuda::Allocation),
}

/// A flat array of one dtype. One that came from a device's pool goes back there when dropped.
///
/// ```
/// use zero_device::{Buffer, DType};
///
/// let mut buffer = Buffer::from_vec(vec![1.0f32, 2.0, 3.0]);
/// buffer.as_mut_slice::<f32>()?[0] = 7.0;
/// assert_eq!((buffer.dtype(), buffer.len(), buffer.size()), (DType::F32, 3, 12));
/// assert!(buffer.to_vec::<i64>().is_err()); // nothing converts unasked
/// assert_eq!(buffer.into_vec::<f32>()?, [7.0, 2.0, 3.0]);
/// # Ok::<(), zero_device::Error>(())
/// ```
pub struct Buffer {
    pub(crate) dtype: DType,
    pub(crate) len: usize,
    pub(crate) memory: Memory,
    pub(crate) lease: Option<Lease>,
}

impl Buffer {
    pub(crate) fn new(dtype: DType, len: usize, memory: Memory) -> Self {
        Self { dtype, len, memory, lease: None }
    }

    pub(crate) fn on_host(memory: Box<dyn HostMemory>) -> Self {
        Self::new(memory.slice().dtype(), memory.slice().len(), Memory::Host(memory))
    }

    /// Adopts a `Vec`, without a copy.
    pub fn from_vec<T: Element>(elements: Vec<T>) -> Self {
        Self::on_host(Box::new(elements))
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The size in bytes.
    pub fn size(&self) -> usize {
        self.len * self.dtype.size()
    }

    /// Whether the elements are in host memory.
    pub fn is_on_host(&self) -> bool {
        matches!(self.memory, Memory::Host(_))
    }

    /// The elements in host memory.
    ///
    /// # Errors
    /// If the buffer is on another device.
    pub fn host(&self) -> Result<Slice<'_>> {
        match &self.memory {
            Memory::Host(memory) => Ok(memory.slice()),
            #[cfg(feature = "cuda")]
            Memory::Cuda(allocation) => Err(allocation.not_on_host()),
        }
    }

    /// The elements in host memory, to write to.
    ///
    /// # Errors
    /// If the buffer is on another device.
    pub fn host_mut(&mut self) -> Result<SliceMut<'_>> {
        match &mut self.memory {
            Memory::Host(memory) => Ok(memory.slice_mut()),
            #[cfg(feature = "cuda")]
            Memory::Cuda(allocation) => Err(allocation.not_on_host()),
        }
    }

    /// The elements of a host buffer.
    ///
    /// # Errors
    /// If they are not of type `T`, or not on the host.
    pub fn as_slice<T: Element>(&self) -> Result<&[T]> {
        self.view().typed()
    }

    /// The elements of a host buffer, to write to.
    ///
    /// # Errors
    /// If they are not of type `T`, or not on the host.
    pub fn as_mut_slice<T: Element>(&mut self) -> Result<&mut [T]> {
        self.view_mut().typed()
    }

    /// A copy of the elements. For a buffer on a GPU, the host waits.
    ///
    /// # Errors
    /// If they are not of type `T`.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        match self.fetch()? {
            Some(copy) => copy.into_vec(),
            None => Ok(self.as_slice()?.to_vec()),
        }
    }

    /// A copy in host memory, unless that is where the buffer is.
    pub(crate) fn fetch(&self) -> Result<Option<Self>> {
        match &self.memory {
            Memory::Host(_) => Ok(None),
            #[cfg(feature = "cuda")]
            Memory::Cuda(allocation) => {
                let mut copy = Self::on_host(crate::memory::zeroed(self.dtype, self.len)?);
                let job = crate::CopyJob { from: self.view(), to: copy.view_mut() };
                crate::cuda::jobs::copy(&allocation.gpu, vec![job]).map(|()| Some(copy))
            }
        }
    }

    /// The elements, without a copy if a `Vec` holds them. To return a pooled buffer's memory afterwards,
    /// wrap it again and call [`Device::recycle`](crate::Device::recycle).
    ///
    /// # Errors
    /// If they are not of type `T`.
    pub fn into_vec<T: Element>(mut self) -> Result<Vec<T>> {
        let elements = match &mut self.memory {
            Memory::Host(memory) => (memory.as_mut() as &mut dyn Any).downcast_mut::<Vec<T>>(),
            #[cfg(feature = "cuda")]
            Memory::Cuda(_) => None,
        };
        match elements {
            Some(elements) => {
                self.lease = None;
                Ok(std::mem::take(elements))
            }
            None => self.to_vec(),
        }
    }

    /// All the elements, as the input of a job.
    pub fn view(&self) -> View<'_> {
        View { buffer: self, start: 0, len: self.len }
    }

    /// All the elements, as the output of a job.
    pub fn view_mut(&mut self) -> ViewMut<'_> {
        ViewMut { start: 0, len: self.len, buffer: self }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if let Some(lease) = self.lease.take() {
            lease.give_back(std::mem::replace(self, Self::from_vec(Vec::<u8>::new())));
        }
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} × {})", self.len, self.dtype)
    }
}

/// A range of a buffer, to read.
///
/// ```
/// use zero_device::{Buffer, CopyJob, DType, Device};
///
/// let device = Device::host();
/// let (from, mut to) = (Buffer::from_vec(vec![1u8, 2, 3]), device.zeros(DType::U8, 4)?);
/// device.copy(vec![CopyJob { from: from.view().range(1..3), to: to.view_mut().range(0..2) }])?;
/// assert_eq!(to.to_vec::<u8>()?, [2, 3, 0, 0]);
/// # Ok::<(), zero_device::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct View<'a> {
    pub(crate) buffer: &'a Buffer,
    pub(crate) start: usize,
    len: usize,
}

/// A range of a buffer, to write.
#[derive(Debug)]
pub struct ViewMut<'a> {
    pub(crate) buffer: &'a mut Buffer,
    start: usize,
    len: usize,
}

impl View<'_> {
    /// The address of the first element, for another library to read: in host memory, or on the buffer's GPU.
    ///
    /// It is valid while the buffer lives. On a GPU, the elements are ready, and may be used, only in the order of the
    /// compute stream, whose handle `Gpu::stream_ptr` gives.
    ///
    /// ```
    /// let buffer = zero_device::Buffer::from_vec(vec![1.0f32, 2.0]);
    /// assert_eq!(buffer.view().range(1..2).as_ptr(), buffer.as_slice::<f32>()?[1..].as_ptr().cast());
    /// # Ok::<(), zero_device::Error>(())
    /// ```
    pub fn as_ptr(&self) -> *const c_void {
        let first = match &self.buffer.memory {
            Memory::Host(memory) => memory.slice().bytes().as_ptr().cast(),
            #[cfg(feature = "cuda")]
            Memory::Cuda(allocation) => allocation.as_ptr().cast_const(),
        };
        <*const c_void>::wrapping_byte_add(first, self.start * self.dtype().size())
    }
}

impl ViewMut<'_> {
    /// As [`View::as_ptr`], for another library to write.
    pub fn as_mut_ptr(&mut self) -> *mut c_void {
        let first = match &mut self.buffer.memory {
            Memory::Host(memory) => memory.slice_mut().bytes().as_mut_ptr().cast(),
            #[cfg(feature = "cuda")]
            Memory::Cuda(allocation) => allocation.as_ptr(),
        };
        <*mut c_void>::wrapping_byte_add(first, self.start * self.dtype().size())
    }

    /// The same elements under a shorter borrow, for calls that consume the view.
    pub fn reborrow(&mut self) -> ViewMut<'_> {
        ViewMut { buffer: self.buffer, start: self.start, len: self.len }
    }

    /// The same elements, to read.
    pub fn as_view(&self) -> View<'_> {
        View { buffer: self.buffer, start: self.start, len: self.len }
    }
}

macro_rules! view {
    ($view:ident, $slice:ident, $host:ident, $typed:ty) => {
        impl<'a> $view<'a> {
            /// The type of the elements.
            pub fn dtype(&self) -> DType {
                self.buffer.dtype
            }

            /// The number of elements.
            pub fn len(&self) -> usize {
                self.len
            }

            /// Whether there are no elements.
            pub fn is_empty(&self) -> bool {
                self.len == 0
            }

            /// The elements in `range`.
            ///
            /// # Panics
            /// If the range is out of bounds.
            pub fn range(self, range: Range<usize>) -> Self {
                assert!(range.start <= range.end && range.end <= self.len, "{range:?} is outside {self:?}");
                Self { buffer: self.buffer, start: self.start + range.start, len: range.len() }
            }

            /// The elements in host memory.
            ///
            /// # Errors
            /// If the buffer is on another device.
            pub fn host(self) -> Result<$slice<'a>> {
                Ok(self.buffer.$host()?.range(self.start..self.start + self.len))
            }

            /// The elements in host memory.
            ///
            /// # Errors
            /// If they are not of type `T`, or not on the host.
            pub fn typed<T: Element>(self) -> Result<$typed> {
                let found = self.dtype();
                self.host()?.typed().ok_or(Error::WrongDType { wanted: T::DTYPE, found })
            }
        }
    };
}

view!(View, Slice, host, &'a [T]);
view!(ViewMut, SliceMut, host_mut, &'a mut [T]);
