//! Flat, typed memory on a device, and borrowed ranges of it.

use std::any::Any;
use std::fmt;
use std::ops::Range;

use crate::memory::HostMemory;
use crate::pool::Lease;
use crate::{DType, Element, Error, Result, Slice, SliceMut};

/// A flat array of one dtype. One that came from a device's pool goes back there when dropped.
pub struct Buffer {
    dtype: DType,
    len: usize,
    memory: Box<dyn HostMemory>,
    pub(crate) lease: Option<Lease>,
}

impl Buffer {
    pub(crate) fn on_host(memory: Box<dyn HostMemory>) -> Self {
        Self { dtype: memory.slice().dtype(), len: memory.slice().len(), memory, lease: None }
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

    /// The elements in host memory.
    ///
    /// # Errors
    /// If the buffer is on another device.
    pub fn host(&self) -> Result<Slice<'_>> {
        Ok(self.memory.slice())
    }

    /// The elements in host memory, to write to.
    ///
    /// # Errors
    /// If the buffer is on another device.
    pub fn host_mut(&mut self) -> Result<SliceMut<'_>> {
        Ok(self.memory.slice_mut())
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

    /// A copy of the elements.
    ///
    /// # Errors
    /// If they are not of type `T`.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        Ok(self.as_slice()?.to_vec())
    }

    /// The elements, without a copy if a `Vec` holds them. To return a pooled buffer's memory afterwards,
    /// wrap it again and call [`Device::recycle`](crate::Device::recycle).
    ///
    /// # Errors
    /// If they are not of type `T`.
    pub fn into_vec<T: Element>(mut self) -> Result<Vec<T>> {
        match (self.memory.as_mut() as &mut dyn Any).downcast_mut::<Vec<T>>() {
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
#[derive(Clone, Copy, Debug)]
pub struct View<'a> {
    buffer: &'a Buffer,
    start: usize,
    len: usize,
}

/// A range of a buffer, to write.
#[derive(Debug)]
pub struct ViewMut<'a> {
    buffer: &'a mut Buffer,
    start: usize,
    len: usize,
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
