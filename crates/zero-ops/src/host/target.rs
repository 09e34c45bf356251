//! Memory that kernels write to. It is held by pointer, because it may not be initialised.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::slice::from_raw_parts;

use half::{bf16, f16};
use zero_kernels::{DType, Element, Slice, blocks};

use super::view::Footprint;

/// The element types that kernels write.
pub(super) trait Float: Element {}
impl Float for f32 {}
impl Float for bf16 {}
impl Float for f16 {}

/// An exclusive borrow of adjacent elements, through which only initialised values are written.
pub(super) struct Target<'a> {
    start: *mut u8,
    dtype: DType,
    len: usize,
    initialised: bool,
    borrow: PhantomData<&'a mut [f32]>,
}

impl<'a> Target<'a> {
    pub fn unwritten<T: Float>(values: &'a mut [MaybeUninit<T>]) -> Self {
        let (start, len) = (values.as_mut_ptr().cast(), values.len());
        Self { start, dtype: T::DTYPE, len, initialised: false, borrow: PhantomData }
    }

    #[inline(always)]
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.len
    }

    #[inline(always)]
    pub fn range(&mut self, range: Range<usize>) -> Target<'_> {
        assert!(range.start <= range.end && range.end <= self.len);
        Target { start: self.start.wrapping_add(range.start * self.dtype.size()), len: range.len(), ..*self }
    }

    /// Where `count` elements from `at` on may be written, if `T` is the dtype's type.
    #[inline(always)]
    pub fn pointer<T>(&mut self, at: usize, count: usize) -> *mut T {
        assert!(at <= self.len && count <= self.len - at);
        self.start.cast::<T>().wrapping_add(at)
    }

    /// As rows of `cols` elements.
    #[inline(always)]
    pub fn matrix(self, cols: usize) -> MatrixMut<'a> {
        let Self { start, dtype, len, initialised, borrow } = self;
        MatrixMut { start, dtype, rows: len / cols, cols, stride: cols, initialised, borrow }
    }
}

impl<'a, T: Float> From<&'a mut [T]> for Target<'a> {
    #[inline(always)]
    fn from(values: &'a mut [T]) -> Self {
        let (start, len) = (values.as_mut_ptr().cast(), values.len());
        Self { start, dtype: T::DTYPE, len, initialised: true, borrow: PhantomData }
    }
}

impl<'a> From<&'a mut Target<'_>> for Target<'a> {
    #[inline(always)]
    fn from(target: &'a mut Target<'_>) -> Self {
        Self { ..*target }
    }
}

/// Rows to write to. Unlike a slice, it can be split by columns and shared out among threads.
pub(super) struct MatrixMut<'a> {
    start: *mut u8,
    dtype: DType,
    rows: usize,
    cols: usize,
    stride: usize,
    initialised: bool,
    borrow: PhantomData<&'a mut [f32]>,
}

// SAFETY: it is an exclusive borrow of the numbers in its rows.
unsafe impl Send for MatrixMut<'_> {}

impl<'a> MatrixMut<'a> {
    #[inline(always)]
    pub fn rows(&self) -> usize {
        self.rows
    }

    #[inline(always)]
    pub fn cols(&self) -> usize {
        self.cols
    }

    #[inline(always)]
    pub fn footprint(&self) -> Footprint {
        Footprint::new(self.start, self.dtype, self.rows, self.cols, self.stride)
    }

    /// Where the rows from `row` on are.
    #[inline(always)]
    pub fn address(&mut self, row: usize) -> Address {
        let start = self.start.wrapping_add(row * self.stride * self.dtype.size());
        Address { start, dtype: self.dtype, stride: self.stride }
    }

    #[inline(always)]
    pub fn row(&mut self, row: usize) -> Target<'_> {
        assert!(row < self.rows);
        self.elements(row * self.stride, self.cols)
    }

    /// Whether the matrix may be read too.
    pub fn is_initialised(&self) -> bool {
        self.initialised
    }

    /// What a row of an initialised matrix holds.
    #[inline(always)]
    pub fn read_row(&mut self, row: usize) -> Slice<'_> {
        let Target { start, dtype, len, initialised, .. } = self.row(row);
        assert!(initialised);
        // SAFETY: the row lies within the initialised slice of this dtype that the matrix was made from, and the
        // matrices that `tiles` makes do not overlap.
        unsafe {
            match dtype {
                DType::BF16 => Slice::new(from_raw_parts(start.cast::<bf16>(), len)),
                DType::F16 => Slice::new(from_raw_parts(start.cast::<f16>(), len)),
                _ => Slice::new(from_raw_parts(start.cast::<f32>(), len)),
            }
        }
    }

    /// All the elements of a matrix that has no gaps between its rows.
    pub fn flat(&mut self) -> Target<'_> {
        assert_eq!(self.cols, self.stride);
        self.elements(0, self.rows * self.cols)
    }

    /// Elements that callers have found to be in this matrix's rows.
    #[inline(always)]
    fn elements(&mut self, at: usize, len: usize) -> Target<'_> {
        let Self { dtype, initialised, .. } = *self;
        Target {
            start: self.start.wrapping_add(at * dtype.size()),
            dtype,
            len,
            initialised,
            borrow: PhantomData,
        }
    }

    pub fn block(&mut self, rows: Range<usize>, cols: Range<usize>) -> MatrixMut<'_> {
        self.alias(rows, cols)
    }

    /// Cuts the matrix into blocks of at most this size, row by row, each with the rows and columns it covers.
    pub fn tiles(self, rows: usize, cols: usize) -> Vec<(Range<usize>, Range<usize>, Self)> {
        let grid =
            blocks(self.rows, rows).flat_map(|rows| blocks(self.cols, cols).map(move |c| (rows.clone(), c)));
        grid.map(|(rows, cols)| (rows.clone(), cols.clone(), self.alias(rows, cols))).collect()
    }

    /// Cuts the matrix into blocks of at most this many rows.
    pub fn bands(self, rows: usize) -> impl Iterator<Item = (Range<usize>, Self)> + Send {
        let cols = self.cols;
        self.tiles(rows, cols).into_iter().map(|(rows, _, band)| (rows, band))
    }

    /// A second view of a block, which callers must keep from overlapping any view that stays usable.
    fn alias(&self, rows: Range<usize>, cols: Range<usize>) -> Self {
        assert!(rows.end <= self.rows && cols.end <= self.cols);
        let start = self.start.wrapping_add((rows.start * self.stride + cols.start) * self.dtype.size());
        Self { start, rows: rows.len(), cols: cols.len(), ..*self }
    }
}

/// Rows with no bounds, for loops that have checked them already.
#[derive(Clone, Copy)]
pub(super) struct Address {
    start: *mut u8,
    dtype: DType,
    stride: usize,
}

impl Address {
    #[inline(always)]
    pub fn dtype(self) -> DType {
        self.dtype
    }

    /// An element, if `T` is the dtype's type.
    #[inline(always)]
    pub fn at<T>(self, row: usize, col: usize) -> *mut T {
        self.start.cast::<T>().wrapping_add(row * self.stride + col)
    }
}
