//! Slices and matrices whose dtype is known at run time, so that one kernel serves any mix of dtypes.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ops::Range;
use std::slice::from_raw_parts_mut;

use candle_core::DType;
use half::{bf16, f16};

use super::simd::prefetch;
use crate::ops::blocks;

#[derive(Clone, Copy)]
pub(super) enum Slice<'a> {
    F32(&'a [f32]),
    Bf16(&'a [bf16]),
    F16(&'a [f16]),
}

pub(super) enum SliceMut<'a> {
    F32(&'a mut [f32]),
    Bf16(&'a mut [bf16]),
    F16(&'a mut [f16]),
}

/// Maps a slice of any dtype to another of the same dtype.
macro_rules! map_slice {
    ($value:expr, $from:ident($inner:ident) => $to:ident($result:expr)) => {
        match $value {
            $from::F32($inner) => $to::F32($result),
            $from::Bf16($inner) => $to::Bf16($result),
            $from::F16($inner) => $to::F16($result),
        }
    };
}

impl<'a> Slice<'a> {
    /// The address, the length and the dtype.
    #[inline(always)]
    fn parts(self) -> (*const u8, usize, DType) {
        match self {
            Self::F32(values) => (values.as_ptr().cast(), values.len(), DType::F32),
            Self::Bf16(values) => (values.as_ptr().cast(), values.len(), DType::BF16),
            Self::F16(values) => (values.as_ptr().cast(), values.len(), DType::F16),
        }
    }

    #[inline(always)]
    pub fn len(self) -> usize {
        self.parts().1
    }

    #[inline(always)]
    pub fn dtype(self) -> DType {
        self.parts().2
    }

    #[inline(always)]
    pub fn range(self, range: Range<usize>) -> Self {
        map_slice!(self, Slice(values) => Slice(&values[range]))
    }

    /// As rows of `cols` elements.
    pub fn matrix(self, cols: usize) -> Matrix<'a> {
        Matrix { values: self, lines: self.len() / cols, len: cols, stride: cols, transposed: false }
    }

    /// As a matrix that repeats this row.
    pub fn repeated(self, rows: usize) -> Matrix<'a> {
        Matrix { values: self, lines: rows, len: self.len(), stride: 0, transposed: false }
    }
}

impl<'a> SliceMut<'a> {
    #[inline(always)]
    pub fn as_slice(&self) -> Slice<'_> {
        map_slice!(self, SliceMut(values) => Slice(values))
    }

    #[inline(always)]
    pub fn range(&mut self, range: Range<usize>) -> SliceMut<'_> {
        map_slice!(self, SliceMut(values) => SliceMut(&mut values[range]))
    }

    /// As rows of `cols` elements.
    #[inline(always)]
    pub fn matrix(self, cols: usize) -> MatrixMut<'a> {
        let (_, len, dtype) = self.as_slice().parts();
        let start = match self {
            Self::F32(values) => values.as_mut_ptr().cast(),
            Self::Bf16(values) => values.as_mut_ptr().cast(),
            Self::F16(values) => values.as_mut_ptr().cast(),
        };
        MatrixMut { start, dtype, rows: len / cols, cols, stride: cols, borrow: PhantomData }
    }
}

impl<'a> From<&'a [f32]> for Slice<'a> {
    #[inline(always)]
    fn from(values: &'a [f32]) -> Self {
        Self::F32(values)
    }
}

impl<'a> From<&'a mut [f32]> for SliceMut<'a> {
    #[inline(always)]
    fn from(values: &'a mut [f32]) -> Self {
        Self::F32(values)
    }
}

impl<'a> From<&'a mut SliceMut<'_>> for SliceMut<'a> {
    #[inline(always)]
    fn from(slice: &'a mut SliceMut<'_>) -> Self {
        map_slice!(slice, SliceMut(values) => SliceMut(values))
    }
}

/// A matrix stored as lines of adjacent elements: its rows or, if it is transposed, its columns.
#[derive(Clone, Copy)]
pub(super) struct Matrix<'a> {
    values: Slice<'a>,
    lines: usize,
    len: usize,
    stride: usize,
    transposed: bool,
}

impl<'a> Matrix<'a> {
    #[inline(always)]
    pub fn rows(self) -> usize {
        if self.transposed { self.len } else { self.lines }
    }

    #[inline(always)]
    pub fn cols(self) -> usize {
        self.t().rows()
    }

    #[inline(always)]
    pub fn t(self) -> Self {
        Self { transposed: !self.transposed, ..self }
    }

    pub fn is_transposed(self) -> bool {
        self.transposed
    }

    /// The matrix as it is stored, with its lines as rows.
    pub fn stored(self) -> Self {
        Self { transposed: false, ..self }
    }

    /// The elements from one line's start to the next's.
    pub fn stride(self) -> usize {
        self.stride
    }

    /// The memory from the first element on. It holds every line.
    pub fn values(self) -> Slice<'a> {
        self.values
    }

    pub fn block(self, rows: Range<usize>, cols: Range<usize>) -> Self {
        let (lines, within) = if self.transposed { (cols, rows) } else { (rows, cols) };
        assert!(lines.end <= self.lines && within.end <= self.len);
        let start = (lines.start * self.stride + within.start).min(self.values.len());
        let values = self.values.range(start..self.values.len());
        Self { values, lines: lines.len(), len: within.len(), ..self }
    }

    #[inline(always)]
    pub fn footprint(self) -> Footprint {
        let (start, _, dtype) = self.values.parts();
        Footprint::new(start, dtype, self.lines, self.len, self.stride)
    }

    pub fn row_block(self, rows: Range<usize>) -> Self {
        self.block(rows, 0..self.cols())
    }

    #[inline(always)]
    pub fn row(self, row: usize) -> Slice<'a> {
        assert!(!self.transposed && row < self.lines);
        self.values.range(row * self.stride..row * self.stride + self.len)
    }
}

/// Rows to write to. Unlike a slice, it can be split by columns and shared out among threads.
pub(super) struct MatrixMut<'a> {
    start: *mut u8,
    dtype: DType,
    rows: usize,
    cols: usize,
    stride: usize,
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
        let start = self.start.wrapping_add(row * self.stride * size_of_element(self.dtype));
        Address { start, dtype: self.dtype, stride: self.stride }
    }

    #[inline(always)]
    pub fn row(&mut self, row: usize) -> SliceMut<'_> {
        assert!(row < self.rows);
        // SAFETY: that is one row.
        unsafe { self.elements(row * self.stride, self.cols) }
    }

    /// All the elements of a matrix that has no gaps between its rows.
    pub fn flat(&mut self) -> SliceMut<'_> {
        assert_eq!(self.cols, self.stride);
        // SAFETY: there are no gaps.
        unsafe { self.elements(0, self.rows * self.cols) }
    }

    /// # Safety
    /// The elements must all be in this matrix's rows.
    #[inline(always)]
    unsafe fn elements(&mut self, at: usize, len: usize) -> SliceMut<'_> {
        // SAFETY: the rows lie within the slice of this dtype that the matrix was made from, and the
        // matrices that `tiles` makes do not overlap.
        unsafe {
            match self.dtype {
                DType::BF16 => SliceMut::Bf16(from_raw_parts_mut(self.start.cast::<bf16>().add(at), len)),
                DType::F16 => SliceMut::F16(from_raw_parts_mut(self.start.cast::<f16>().add(at), len)),
                _ => SliceMut::F32(from_raw_parts_mut(self.start.cast::<f32>().add(at), len)),
            }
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
        let start =
            self.start.wrapping_add((rows.start * self.stride + cols.start) * self.dtype.size_in_bytes());
        Self { start, rows: rows.len(), cols: cols.len(), ..*self }
    }
}

/// Like [`DType::size_in_bytes`], which is a call into another crate.
#[inline(always)]
fn size_of_element(dtype: DType) -> usize {
    if matches!(dtype, DType::F32) { 4 } else { 2 }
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

/// Where a matrix's lines lie, to fetch them early: the CPU does not foresee short, scattered lines.
#[derive(Clone, Copy)]
pub(super) struct Footprint {
    start: *const u8,
    lines: usize,
    bytes: usize,
    stride: usize,
}

impl Footprint {
    const CACHE_LINE: usize = 64;

    #[inline(always)]
    fn new(start: *const u8, dtype: DType, lines: usize, len: usize, stride: usize) -> Self {
        let size = size_of_element(dtype);
        Self { start, lines, bytes: len * size, stride: stride * size }
    }

    pub fn lines(self) -> usize {
        self.lines
    }

    /// Fetches those of the lines that exist into the second-level cache.
    #[inline(always)]
    pub fn fetch(self, lines: Range<usize>) {
        for line in lines.start..lines.end.min(self.lines) {
            let start = self.start.wrapping_add(line * self.stride);
            for part in 0..(start.addr() % Self::CACHE_LINE + self.bytes).div_ceil(Self::CACHE_LINE) {
                prefetch::<false>(start.wrapping_add(part * Self::CACHE_LINE));
            }
        }
    }

    /// The `index`th of the walks of `steps` steps that cover it, if its shape suits them. Those past the last
    /// stay in place.
    #[inline(always)]
    pub fn walk(self, steps: usize, index: usize) -> Option<Walk> {
        let (at, stride, end) = if self.bytes == self.stride {
            (index * steps * Self::CACHE_LINE, Self::CACHE_LINE, self.lines * self.bytes)
        } else if (1..=2 * Self::CACHE_LINE).contains(&self.bytes) {
            // Three walks go down the lines, since they may straddle three cache lines.
            let within = (index % 3 * Self::CACHE_LINE).min(self.bytes - 1);
            (index / 3 * steps * self.stride + within, self.stride, self.lines * self.stride)
        } else {
            return None;
        };
        let (at, stride) = if at < end { (at, stride) } else { (0, 0) };
        Some(Walk { next: self.start.wrapping_add(at), stride })
    }

    /// For a loop over the lines that has reached `line`.
    #[inline(always)]
    pub fn fetch_ahead_of(self, line: usize) {
        if self.bytes < self.stride {
            self.fetch(line + 8..line + 9);
        }
    }
}

/// Fetches a cache line in each turn of a loop, which hides a wait that a burst of fetches would not.
#[derive(Clone, Copy)]
pub(super) struct Walk {
    next: *const u8,
    stride: usize,
}

impl Walk {
    /// Stays on memory that is in cache already.
    #[inline(always)]
    pub fn idle(cached: &[f32]) -> Self {
        Self { next: cached.as_ptr().cast(), stride: 0 }
    }

    #[inline(always)]
    pub fn step(&mut self) {
        prefetch::<false>(self.next);
        self.next = self.next.wrapping_add(self.stride);
    }
}
