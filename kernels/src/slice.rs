//! Borrowed host memory that knows its dtype.

use std::ops::Range;

use crate::{DType, Element};

/// Elements of one dtype in host memory.
#[derive(Clone, Copy, Debug)]
pub struct Slice<'a> {
    dtype: DType,
    bytes: &'a [u8],
}

impl<'a> Slice<'a> {
    /// Borrows typed elements.
    #[inline(always)]
    pub fn new<T: Element>(elements: &'a [T]) -> Self {
        Self { dtype: T::DTYPE, bytes: bytemuck::cast_slice(elements) }
    }

    /// The type of the elements.
    #[inline(always)]
    pub fn dtype(self) -> DType {
        self.dtype
    }

    /// The number of elements.
    #[inline(always)]
    pub fn len(self) -> usize {
        // Sizes are powers of two, and kernels ask in their loops.
        self.bytes.len() >> self.dtype.size().trailing_zeros()
    }

    /// Whether there are no elements.
    pub fn is_empty(self) -> bool {
        self.bytes.is_empty()
    }

    /// The elements' bytes, in native order.
    #[inline(always)]
    pub fn bytes(self) -> &'a [u8] {
        self.bytes
    }

    /// The elements, if they are of type `T`.
    pub fn typed<T: Element>(self) -> Option<&'a [T]> {
        (self.dtype == T::DTYPE).then(|| bytemuck::cast_slice(self.bytes))
    }

    /// The elements in `range`.
    ///
    /// # Panics
    /// If the range is out of bounds.
    #[inline(always)]
    pub fn range(self, range: Range<usize>) -> Self {
        let size = self.dtype.size();
        Self { dtype: self.dtype, bytes: &self.bytes[range.start * size..range.end * size] }
    }
}

impl<'a, T: Element> From<&'a [T]> for Slice<'a> {
    #[inline(always)]
    fn from(elements: &'a [T]) -> Self {
        Self::new(elements)
    }
}

/// Writable elements of one dtype in host memory.
#[derive(Debug)]
pub struct SliceMut<'a> {
    dtype: DType,
    bytes: &'a mut [u8],
}

impl<'a> SliceMut<'a> {
    /// Borrows typed elements.
    pub fn new<T: Element>(elements: &'a mut [T]) -> Self {
        Self { dtype: T::DTYPE, bytes: bytemuck::cast_slice_mut(elements) }
    }

    /// The type of the elements.
    #[inline(always)]
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.bytes.len() / self.dtype.size()
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    /// The elements' bytes, in native order.
    #[inline(always)]
    pub fn bytes(self) -> &'a mut [u8] {
        self.bytes
    }

    /// The elements, if they are of type `T`.
    pub fn typed<T: Element>(self) -> Option<&'a mut [T]> {
        (self.dtype == T::DTYPE).then(|| bytemuck::cast_slice_mut(self.bytes))
    }

    /// The same elements, to read.
    #[inline(always)]
    pub fn as_slice(&self) -> Slice<'_> {
        Slice { dtype: self.dtype, bytes: self.bytes }
    }

    /// The same elements under a shorter borrow, for calls that consume the slice.
    #[inline(always)]
    pub fn reborrow(&mut self) -> SliceMut<'_> {
        SliceMut { dtype: self.dtype, bytes: self.bytes }
    }

    /// The elements in `range`.
    ///
    /// # Panics
    /// If the range is out of bounds.
    #[inline(always)]
    pub fn range(self, range: Range<usize>) -> Self {
        self.split_at(range.end).0.split_at(range.start).1
    }

    /// The first `mid` elements, and the rest.
    ///
    /// # Panics
    /// If `mid` is out of bounds.
    #[inline(always)]
    pub fn split_at(self, mid: usize) -> (Self, Self) {
        let (head, tail) = self.bytes.split_at_mut(mid * self.dtype.size());
        (Self { dtype: self.dtype, bytes: head }, Self { dtype: self.dtype, bytes: tail })
    }
}
