//! Working memory that each thread reuses, so that a steady step neither allocates nor faults pages in.

use std::cell::RefCell;
use std::ops::{Deref, DerefMut};

use bytemuck::{cast_slice, cast_slice_mut};
use candle_core::DType;

use super::view::{Matrix, MatrixMut, Slice, SliceMut};

/// The fp32 words in a cache line.
const LINE: usize = 16;
/// A thread that only drops what others took would otherwise hoard buffers without end.
const MOST_KEPT: usize = 64;

thread_local! {
    static FREE: RefCell<Vec<Vec<f32>>> = const { RefCell::new(Vec::new()) };
}

/// Words that start on a cache line and hold whatever their last user left.
pub(super) struct Scratch {
    buffer: Vec<f32>,
    start: usize,
    len: usize,
}

impl Scratch {
    pub fn new(len: usize) -> Self {
        // Few sizes keep memory flat when lengths vary. Pages that nobody touches cost nothing.
        let size = len.max(1024).next_power_of_two() + LINE;
        let kept = FREE.with_borrow_mut(|free| {
            free.iter().rposition(|buffer| buffer.len() == size).map(|index| free.remove(index))
        });
        let buffer = kept.unwrap_or_else(|| vec![0.0; size]);
        let start = (buffer.as_ptr().addr() / size_of::<f32>()).wrapping_neg() % LINE;
        Self { buffer, start, len }
    }

    pub fn zeros(len: usize) -> Self {
        let mut scratch = Self::new(len);
        scratch.fill(0.0);
        scratch
    }

    pub fn matrix(&self, cols: usize) -> Matrix<'_> {
        Slice::F32(self).matrix(cols)
    }

    pub fn matrix_mut(&mut self, cols: usize) -> MatrixMut<'_> {
        SliceMut::F32(self).matrix(cols)
    }

    /// One element of `dtype` for each word.
    pub fn typed(&self, dtype: DType) -> Slice<'_> {
        match dtype {
            DType::BF16 => Slice::Bf16(&cast_slice(self)[..self.len]),
            DType::F16 => Slice::F16(&cast_slice(self)[..self.len]),
            _ => Slice::F32(self),
        }
    }

    pub fn typed_mut(&mut self, dtype: DType) -> SliceMut<'_> {
        let len = self.len;
        match dtype {
            DType::BF16 => SliceMut::Bf16(&mut cast_slice_mut(self)[..len]),
            DType::F16 => SliceMut::F16(&mut cast_slice_mut(self)[..len]),
            _ => SliceMut::F32(self),
        }
    }
}

impl Deref for Scratch {
    type Target = [f32];

    #[inline(always)]
    fn deref(&self) -> &[f32] {
        &self.buffer[self.start..][..self.len]
    }
}

impl DerefMut for Scratch {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [f32] {
        &mut self.buffer[self.start..][..self.len]
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let buffer = std::mem::take(&mut self.buffer);
        // While the thread ends its list may be gone, and then the buffer is simply freed.
        let _ = FREE.try_with(|free| {
            let mut free = free.borrow_mut();
            if free.len() == MOST_KEPT {
                free.remove(0);
            }
            free.push(buffer);
        });
    }
}
