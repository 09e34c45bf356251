//! New buffers, which kernels write without their being cleared first.
#![allow(unsafe_code)]

use half::{bf16, f16};
use zero_device::{Buffer, DType, Element, Slice};

use super::Result;
use super::target::{MatrixMut, Target};
use super::view::Matrix;

/// A buffer being written.
///
/// Clearing memory that is about to be written would cost a twentieth of a block's time. So until
/// [`finish`](Self::finish) the elements are a `Vec`'s spare capacity, reached only through a [`Target`], which
/// cannot read.
pub(super) struct Output {
    values: Values,
    len: usize,
    cols: usize,
}

enum Values {
    F32(Vec<f32>),
    Bf16(Vec<bf16>),
    F16(Vec<f16>),
}

macro_rules! with_vec {
    ($values:expr, |$vec:ident| $body:expr) => {
        match $values {
            Values::F32($vec) => $body,
            Values::Bf16($vec) => $body,
            Values::F16($vec) => $body,
        }
    };
}

/// `len` zeros, or an empty `Vec` with room for as many.
fn reserve<T: Element>(len: usize, zeroed: bool) -> Result<Vec<T>> {
    let mut values = Vec::new();
    let reserved = if zeroed {
        bytemuck::try_zeroed_vec(len).map(|zeros| values = zeros).is_ok()
    } else {
        values.try_reserve_exact(len).is_ok()
    };
    if reserved { Ok(values) } else { Err(zero_device::Error::host_memory(T::DTYPE, len).into()) }
}

impl Output {
    /// # Safety
    /// Every element must be written before the output is finished. Dropping it needs none.
    pub unsafe fn new(rows: usize, cols: usize, dtype: DType) -> Result<Self> {
        Self::allocate(rows.saturating_mul(cols), cols, dtype, false)
    }

    /// With the size and dtype of `matrix`.
    ///
    /// # Safety
    /// As for [`Output::new`].
    pub unsafe fn like(matrix: Matrix<'_>) -> Result<Self> {
        Self::allocate(matrix.rows() * matrix.cols(), matrix.cols(), matrix.dtype(), false)
    }

    /// One row with the length and dtype of `values`.
    ///
    /// # Safety
    /// As for [`Output::new`].
    pub unsafe fn row_like(values: Slice<'_>) -> Result<Self> {
        Self::allocate(values.len(), values.len(), values.dtype(), false)
    }

    /// An output of which any part may be left unwritten.
    pub fn zeros(rows: usize, cols: usize, dtype: DType) -> Result<Self> {
        Self::allocate(rows.saturating_mul(cols), cols, dtype, true)
    }

    fn allocate(len: usize, cols: usize, dtype: DType, zeroed: bool) -> Result<Self> {
        let values = match dtype {
            DType::F32 => Values::F32(reserve(len, zeroed)?),
            DType::BF16 => Values::Bf16(reserve(len, zeroed)?),
            DType::F16 => Values::F16(reserve(len, zeroed)?),
            other => return Err(zero_device::Error::NoArithmetic(other).into()),
        };
        Ok(Self { values, len, cols })
    }

    pub fn flat(&mut self) -> Target<'_> {
        with_vec!(&mut self.values, |values| if values.is_empty() {
            Target::unwritten(&mut values.spare_capacity_mut()[..self.len])
        } else {
            Target::from(&mut values[..])
        })
    }

    pub fn matrix(&mut self) -> MatrixMut<'_> {
        let cols = self.cols;
        self.flat().matrix(cols)
    }

    /// Lets `write` fill the matrix, and finishes.
    pub fn filled(mut self, write: impl FnOnce(MatrixMut<'_>) -> Result<()>) -> Result<Buffer> {
        write(self.matrix())?;
        Ok(self.finish())
    }

    pub fn finish(mut self) -> Buffer {
        // SAFETY: the capacity is there, and the elements are zeros, or the output's maker vouched for writing them.
        // The ops' tests hold each kernel to that, under an allocator whose new memory is NaN.
        with_vec!(&mut self.values, |values| unsafe { values.set_len(self.len) });
        with_vec!(self.values, |values| Buffer::from_vec(values))
    }
}
