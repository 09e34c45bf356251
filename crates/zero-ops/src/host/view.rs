//! Matrices whose dtype is known at run time, so that one kernel serves any mix of dtypes.

use std::ops::Range;

use zero_kernels::{DType, Slice, prefetch};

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
    /// `values` as rows of `cols` elements.
    pub fn new(values: impl Into<Slice<'a>>, cols: usize) -> Self {
        let values = values.into();
        Self { values, lines: values.len() / cols, len: cols, stride: cols, transposed: false }
    }

    /// A matrix that repeats `row`.
    pub fn repeated(row: Slice<'a>, rows: usize) -> Self {
        Self { values: row, lines: rows, len: row.len(), stride: 0, transposed: false }
    }

    pub fn dtype(self) -> DType {
        self.values.dtype()
    }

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
        Footprint::new(self.values.bytes().as_ptr(), self.values.dtype(), self.lines, self.len, self.stride)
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
    pub fn new(start: *const u8, dtype: DType, lines: usize, len: usize, stride: usize) -> Self {
        let size = dtype.size();
        Self { start, lines, bytes: len * size, stride: stride * size }
    }

    pub fn lines(self) -> usize {
        self.lines
    }

    /// Whether there are gaps between the lines. If not, the CPU foresees them by itself.
    #[inline(always)]
    pub fn is_scattered(self) -> bool {
        self.bytes < self.stride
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

    /// The `index`th of the prefetchers of `steps` steps that cover it, if its shape suits them. Those past the last
    /// stay in place.
    #[inline(always)]
    pub fn prefetcher(self, steps: usize, index: usize) -> Option<Prefetcher> {
        let (at, stride, end) = if self.bytes == self.stride {
            (index * steps * Self::CACHE_LINE, Self::CACHE_LINE, self.lines * self.bytes)
        } else if (1..=2 * Self::CACHE_LINE).contains(&self.bytes) {
            // Three prefetchers go down the lines, since they may straddle three cache lines.
            let within = (index % 3 * Self::CACHE_LINE).min(self.bytes - 1);
            (index / 3 * steps * self.stride + within, self.stride, self.lines * self.stride)
        } else {
            return None;
        };
        let (at, stride) = if at < end { (at, stride) } else { (0, 0) };
        Some(Prefetcher { next: self.start.wrapping_add(at), stride })
    }

    /// For a loop over the lines that has reached `line`.
    #[inline(always)]
    pub fn fetch_ahead_of(self, line: usize) {
        if self.is_scattered() {
            self.fetch(line + 8..line + 9);
        }
    }
}

/// Fetches a cache line in each iteration of a loop, which hides a wait that a burst of fetches would not.
#[derive(Clone, Copy)]
pub(super) struct Prefetcher {
    next: *const u8,
    stride: usize,
}

impl Prefetcher {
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
