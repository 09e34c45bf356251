//! Working memory that each thread reuses, so that a steady step neither allocates nor faults pages in.

use std::cell::RefCell;
use std::ops::{Deref, DerefMut};

use bytemuck::{cast_slice, cast_slice_mut};
use half::{bf16, f16};
use zero_kernels::{DType, Slice};

use super::Result;
use super::target::{MatrixMut, Target};
use super::view::Matrix;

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
    pub fn new(len: usize) -> Result<Self> {
        // Few sizes keep memory flat when lengths vary. Pages that nobody touches cost nothing.
        let size = len.max(1024).next_power_of_two() + LINE;
        let kept = FREE.with_borrow_mut(|free| {
            free.iter().rposition(|buffer| buffer.len() == size).map(|index| free.remove(index))
        });
        let buffer = kept.map_or_else(|| bytemuck::try_zeroed_vec(size), Ok);
        let buffer = buffer.map_err(|()| zero_device::Error::host_memory(DType::F32, size))?;
        let start = (buffer.as_ptr().addr() / size_of::<f32>()).wrapping_neg() % LINE;
        Ok(Self { buffer, start, len })
    }

    pub fn zeros(len: usize) -> Result<Self> {
        let mut scratch = Self::new(len)?;
        scratch.fill(0.0);
        Ok(scratch)
    }

    pub fn matrix(&self, cols: usize) -> Matrix<'_> {
        Matrix::new(&**self, cols)
    }

    pub fn matrix_mut(&mut self, cols: usize) -> MatrixMut<'_> {
        Target::from(&mut **self).matrix(cols)
    }

    /// One element of `dtype` for each word, as rows of `cols`.
    pub fn typed(&self, dtype: DType, cols: usize) -> Matrix<'_> {
        let values = match dtype {
            DType::BF16 => Slice::new(&cast_slice::<_, bf16>(self)[..self.len]),
            DType::F16 => Slice::new(&cast_slice::<_, f16>(self)[..self.len]),
            _ => Slice::new(self),
        };
        Matrix::new(values, cols)
    }

    pub fn typed_mut(&mut self, dtype: DType, cols: usize) -> MatrixMut<'_> {
        let len = self.len;
        let values = match dtype {
            DType::BF16 => Target::from(&mut cast_slice_mut::<_, bf16>(self)[..len]),
            DType::F16 => Target::from(&mut cast_slice_mut::<_, f16>(self)[..len]),
            _ => Target::from(&mut **self),
        };
        values.matrix(cols)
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
