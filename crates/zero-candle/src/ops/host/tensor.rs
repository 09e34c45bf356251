//! From candle's tensors to the kernels' slices, and back.
#![allow(unsafe_code)]

use std::ops::Range;

use bytemuck::{Pod, zeroed_vec};
use candle_core::backend::BackendStorage;
use candle_core::op::BackpropOp;
use candle_core::{CpuStorage, DType, Result, Shape, Storage, StorageRef, Tensor, bail};

use super::view::{Matrix, MatrixMut, Slice, SliceMut};

/// A tensor's elements in row-major order, copied only if the tensor is not contiguous.
pub(super) struct Input<'a> {
    storage: StorageRef<'a>,
    gathered: Option<CpuStorage>,
    range: Range<usize>,
    cols: usize,
}

impl<'a> Input<'a> {
    /// Reads a CPU tensor that is not empty and whose dtype is fp32, bf16 or fp16.
    pub fn new(tensor: &'a Tensor) -> Result<Self> {
        let (storage, layout) = tensor.storage_and_layout();
        let values = match &*storage {
            Storage::Cpu(values) if values.dtype() == tensor.dtype() => values,
            _ => bail!(
                "a weight of shape {:?} was used while it is not gathered; use it only in its own unit's forward",
                tensor.dims()
            ),
        };
        let (gathered, range) = match layout.contiguous_offsets() {
            Some((start, end)) => (None, start..end),
            None => (Some(values.to_dtype(layout, tensor.dtype())?), 0..tensor.elem_count()),
        };
        Ok(Self { storage, gathered, range, cols: tensor.dims().last().copied().unwrap_or(1) })
    }

    pub fn flat(&self) -> Slice<'_> {
        let ((Some(values), _) | (None, Storage::Cpu(values))) = (&self.gathered, &*self.storage) else {
            unreachable!("`new` saw CPU storage")
        };
        match values {
            CpuStorage::F32(values) => Slice::F32(values),
            CpuStorage::BF16(values) => Slice::Bf16(values),
            CpuStorage::F16(values) => Slice::F16(values),
            _ => unreachable!("ops check their arguments' dtypes"),
        }
        .range(self.range.clone())
    }

    /// With the last dimension as columns, and all the others as rows.
    pub fn matrix(&self) -> Matrix<'_> {
        self.flat().matrix(self.cols)
    }
}

/// A tensor being written.
pub(super) struct Output {
    values: CpuStorage,
    shape: Shape,
}

/// Clearing memory that is about to be written would cost a twentieth of a block's time. With debug
/// assertions it is filled with NaN instead, so that tests catch an element that a kernel misses.
#[expect(clippy::uninit_vec, reason = "every element is written before it is read")]
fn allocate<T: Pod>(len: usize, zeroed: bool) -> Vec<T> {
    if zeroed {
        return zeroed_vec(len);
    }
    let mut values = Vec::<T>::with_capacity(len);
    // SAFETY: the capacity is there, any bits are a valid `T`, and the callers of `Output::new` write
    // every element before anything reads it.
    unsafe {
        values.set_len(len);
        if cfg!(debug_assertions) {
            values.as_mut_ptr().write_bytes(0xff, len);
        }
    }
    values
}

impl Output {
    /// The caller must write every element, and read none before that.
    pub fn new(shape: impl Into<Shape>, dtype: DType) -> Self {
        Self::allocate(shape.into(), dtype, false)
    }

    /// As [`Output::new`], with the shape and dtype of `tensor`.
    pub fn like(tensor: &Tensor) -> Self {
        Self::new(tensor.shape(), tensor.dtype())
    }

    pub fn zeros_like(tensor: &Tensor) -> Self {
        Self::allocate(tensor.shape().clone(), tensor.dtype(), true)
    }

    fn allocate(shape: Shape, dtype: DType, zeroed: bool) -> Self {
        let values = match dtype {
            DType::BF16 => CpuStorage::BF16(allocate(shape.elem_count(), zeroed)),
            DType::F16 => CpuStorage::F16(allocate(shape.elem_count(), zeroed)),
            _ => CpuStorage::F32(allocate(shape.elem_count(), zeroed)),
        };
        Self { values, shape }
    }

    pub fn flat(&mut self) -> SliceMut<'_> {
        match &mut self.values {
            CpuStorage::F32(values) => SliceMut::F32(values),
            CpuStorage::BF16(values) => SliceMut::Bf16(values),
            CpuStorage::F16(values) => SliceMut::F16(values),
            _ => unreachable!("`new` makes no other dtype"),
        }
    }

    /// With the last dimension as columns, and all the others as rows.
    pub fn matrix(&mut self) -> MatrixMut<'_> {
        let cols = self.shape.dims().last().copied().unwrap_or(1);
        self.flat().matrix(cols)
    }

    /// Lets `write` fill the matrix, and finishes.
    pub fn filled(mut self, write: impl FnOnce(MatrixMut<'_>)) -> Tensor {
        write(self.matrix());
        self.finish()
    }

    pub fn finish(self) -> Tensor {
        Tensor::from_storage(Storage::Cpu(self.values), self.shape, BackpropOp::none(), false)
    }
}
