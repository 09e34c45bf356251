//! Looking up rows, and summing their gradients.

use candle_core::{DType, Result, Tensor};

use super::{filled, like, rows, wide};

pub fn forward(table: &Tensor, ids: &Tensor, dims: &[usize]) -> Result<Tensor> {
    table.contiguous()?.index_select(ids, 0)?.reshape(dims)
}

pub fn backward(table: &Tensor, ids: &Tensor, dy: &Tensor, padding: Option<u32>) -> Result<Tensor> {
    let zeros = Tensor::zeros(table.shape(), DType::F32, table.device())?;
    let mut dy = wide(&rows(dy)?)?;
    if let Some(padding) = padding {
        let padded = ids.to_dtype(DType::I64)?.eq(i64::from(padding))?.unsqueeze(1)?;
        dy = padded.broadcast_as(dy.shape())?.where_cond(&filled(0.0, &dy)?, &dy)?;
    }
    like(&zeros.index_add(ids, &dy, 0)?, table)
}
