//! Looking up rows, and summing their gradients.

use candle_core::{DType, Result, Tensor};

use super::{like, rows, wide};

pub fn forward(table: &Tensor, ids: &Tensor, dims: &[usize]) -> Result<Tensor> {
    table.contiguous()?.index_select(ids, 0)?.reshape(dims)
}

pub fn backward(table: &Tensor, ids: &Tensor, dy: &Tensor) -> Result<Tensor> {
    let zeros = Tensor::zeros(table.shape(), DType::F32, table.device())?;
    like(&zeros.index_add(ids, &wide(&rows(dy)?)?, 0)?, table)
}
