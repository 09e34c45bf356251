//! Copying blocks of operands into rows of words: widening or pairing, and transposing, in one pass.
#![allow(unsafe_code)]

use bytemuck::{Pod, cast_slice};
use half::{bf16, f16};
use zero_kernels::{DType, prefetch};

use crate::host::Cpu;
use crate::host::simd::{MAX_LANES, Simd, vectorised};
use crate::host::view::Matrix;

/// Packing writes whole squares of vectors, so a destination's rows must be padded to a multiple of this.
pub(super) const PADDING: usize = 2 * MAX_LANES;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Word {
    /// One fp32.
    Single,
    /// Two bf16 that are adjacent along the sum. An odd one out is paired with zero.
    Pair,
}

impl Word {
    pub fn elements(self) -> usize {
        if self == Self::Pair { 2 } else { 1 }
    }

    /// The words that hold this many elements.
    pub fn count(self, elements: usize) -> usize {
        elements.div_ceil(self.elements())
    }
}

/// Packs a block of the left operand, which is summed along its rows, into rows `stride` words apart.
pub(super) fn left(cpu: Cpu, word: Word, block: Matrix<'_>, to: &mut [f32], stride: usize) {
    pack(cpu, word, block, !block.is_transposed(), to, stride);
}

/// Packs a block of the right operand, which is summed along its columns, into rows `stride` words apart.
pub(super) fn right(cpu: Cpu, word: Word, block: Matrix<'_>, to: &mut [f32], stride: usize) {
    pack(cpu, word, block, block.is_transposed(), to, stride);
}

fn pack(cpu: Cpu, word: Word, block: Matrix<'_>, sums_along_lines: bool, to: &mut [f32], stride: usize) {
    match (block.dtype(), word) {
        (DType::F32, _) => Lines::new(block).pack::<f32>(cpu, to, stride),
        (DType::F16, _) => Lines::new(block).pack::<f16>(cpu, to, stride),
        (_, Word::Single) if block.is_transposed() => Lines::new(block).pack::<Along<true>>(cpu, to, stride),
        (_, Word::Single) => Lines::new(block).pack::<bf16>(cpu, to, stride),
        (_, Word::Pair) if sums_along_lines => Lines::new(block).pack::<Along<false>>(cpu, to, stride),
        (_, Word::Pair) => Lines::new(block).pack::<Across>(cpu, to, stride),
    }
}

/// A way to read a vector of words from stored lines.
trait Reader {
    type Element: Pod;
    /// The lines that a word takes elements from.
    const LINES: usize = 1;
    /// The adjacent elements in a word.
    const ADJACENT: usize = 1;
    /// Whether each pair becomes two fp32 after transposing, which takes half the shuffles of widening first.
    const WIDEN: bool = false;

    /// # Safety
    /// `LINES` lines of `ADJACENT * LANES` elements, `stride` apart, must be valid at `from`.
    unsafe fn read<S: Simd>(s: S, from: *const Self::Element, stride: usize) -> S::V;
}

macro_rules! widening_readers {
    ($($element:ty: $load:ident),*) => {$(
        impl Reader for $element {
            type Element = Self;

            #[inline(always)]
            unsafe fn read<S: Simd>(s: S, from: *const Self, _: usize) -> S::V {
                // SAFETY: the caller vouches for a vector's elements.
                unsafe { s.$load(from) }
            }
        }
    )*};
}
widening_readers!(f32: load_f32, bf16: load_bf16, f16: load_f16);

/// Pairs neighbours within a line.
struct Along<const WIDEN: bool>;

impl<const WIDEN: bool> Reader for Along<WIDEN> {
    type Element = bf16;
    const ADJACENT: usize = 2;
    const WIDEN: bool = WIDEN;

    #[inline(always)]
    unsafe fn read<S: Simd>(s: S, from: *const bf16, _: usize) -> S::V {
        // SAFETY: the caller vouches for two bf16 a lane, and loads need no alignment.
        unsafe { s.load_f32(from.cast()) }
    }
}

/// Pairs each element with the one in the next line.
struct Across;

impl Reader for Across {
    type Element = bf16;
    const LINES: usize = 2;

    #[inline(always)]
    unsafe fn read<S: Simd>(s: S, from: *const bf16, stride: usize) -> S::V {
        // SAFETY: the caller vouches for both lines.
        unsafe { s.pair(s.load_bf16(from), s.load_bf16(from.add(stride))) }
    }
}

/// A block as it is stored.
#[derive(Clone, Copy)]
struct Lines<'a, T> {
    values: &'a [T],
    count: usize,
    len: usize,
    stride: usize,
    transposed: bool,
}

impl<'a, T: Pod> Lines<'a, T> {
    fn new(block: Matrix<'a>) -> Self {
        let values = cast_slice(block.values().bytes());
        let (count, len, stride) = (block.stored().rows(), block.stored().cols(), block.stride());
        assert!((count - 1) * stride + len <= values.len());
        Self { values, count, len, stride, transposed: block.is_transposed() }
    }

    fn pack<R: Reader<Element = T>>(self, cpu: Cpu, to: &mut [f32], stride: usize) {
        if self.transposed {
            vectorised!(cpu, |s| self.transpose::<_, R>(s, to, stride));
        } else if !R::WIDEN {
            vectorised!(cpu, |s| self.copy::<_, R>(s, to, stride));
        }
    }

    #[inline(always)]
    fn copy<S: Simd, R: Reader<Element = T>>(self, s: S, to: &mut [f32], stride: usize) {
        let len = S::LANES * R::ADJACENT;
        let (rows, vectors) = (self.count.div_ceil(R::LINES), self.len.div_ceil(len));
        assert!((rows - 1) * stride + vectors * S::LANES <= to.len());
        for row in 0..rows {
            let line = row * R::LINES;
            let whole = if line + R::LINES <= self.count { self.len / len } else { 0 };
            // SAFETY: `new` checked the lines, in which the first `whole` vectors lie. `edge` holds
            // `R::LINES` lines of `PADDING` elements, and the assertion above covers every store.
            unsafe {
                let (from, to) =
                    (self.values.as_ptr().add(line * self.stride), to.as_mut_ptr().add(row * stride));
                for vector in 0..whole {
                    if R::LINES == 1 {
                        // The block to the right comes soon, and a thin product has no sweep long enough to fetch it.
                        prefetch::<false>(from.wrapping_add(self.len + (vector + 1) * len - 1).cast());
                    }
                    s.store_f32(to.add(vector * S::LANES), R::read(s, from.add(vector * len), self.stride));
                }
                for vector in whole..vectors {
                    let edge = self.edge::<2>(line, vector * len);
                    s.store_f32(to.add(vector * S::LANES), R::read(s, edge.as_ptr().cast(), PADDING));
                }
            }
        }
    }

    #[inline(always)]
    fn transpose<S: Simd, R: Reader<Element = T>>(self, s: S, to: &mut [f32], stride: usize) {
        let (count, len) = (S::LANES * R::LINES, S::LANES * R::ADJACENT);
        let rows = if R::WIDEN { 2 * S::LANES } else { S::LANES };
        let (down, across) = (self.len.div_ceil(len), self.count.div_ceil(count));
        assert!((down * rows - 1) * stride + across * S::LANES <= to.len());
        for column in 0..across {
            for band in 0..down {
                let (line, at) = (column * count, band * len);
                let edge;
                // What follows a line's end lands in rows that nothing reads, unless it completes a pair.
                let may_overrun = self.len.is_multiple_of(R::ADJACENT)
                    && (line + count - 1) * self.stride + at + len <= self.values.len();
                let (from, from_stride) =
                    if line + count <= self.count && (at + len <= self.len || may_overrun) {
                        (self.values.as_ptr().wrapping_add(line * self.stride + at), self.stride)
                    } else {
                        edge = self.edge::<PADDING>(line, at);
                        (edge.as_ptr().cast(), PADDING)
                    };
                let mut square = [s.splat(0.0); MAX_LANES];
                // SAFETY: the square lies within `values`, as `new` or `may_overrun` checked, or within `edge`,
                // which is as large as any square. The assertion above covers every store.
                unsafe {
                    for (index, vector) in square[..S::LANES].iter_mut().enumerate() {
                        *vector = R::read(s, from.add(index * R::LINES * from_stride), from_stride);
                    }
                    s.transpose(&mut square);
                    let to = to.as_mut_ptr().add(band * rows * stride + column * S::LANES);
                    for (index, &vector) in square[..S::LANES].iter().enumerate() {
                        if R::WIDEN {
                            let [first, second] = s.unpair(vector);
                            s.store_f32(to.add(2 * index * stride), first);
                            s.store_f32(to.add((2 * index + 1) * stride), second);
                        } else {
                            s.store_f32(to.add(index * stride), vector);
                        }
                    }
                }
            }
        }
    }

    /// `N` lines from element `at` on, with zeros wherever the block ends.
    #[inline(never)]
    fn edge<const N: usize>(&self, first: usize, at: usize) -> [[T; PADDING]; N] {
        let mut edge = [[T::zeroed(); PADDING]; N];
        let len = PADDING.min(self.len - at);
        for (line, to) in (first..self.count).zip(&mut edge) {
            to[..len].copy_from_slice(&self.values[line * self.stride + at..][..len]);
        }
        edge
    }
}
