//! Dropout, with the mask drawn on the device.

use candle_core::{Result, Tensor};

use super::wide;
use zero_ops::Mask;

/// Masks and rescales `x`.
pub fn dropout(x: &Tensor, mask: Mask) -> Result<Tensor> {
    let (device, rows) = (x.device(), x.elem_count().div_ceil(Mask::WIDTH));
    let column_keys = mask.column_keys();
    let sum = |key: usize| {
        let row = Tensor::from_iter((0..rows).map(|row| i64::from(mask.row_keys(row)[key])), device)?;
        let column = Tensor::from_iter(column_keys[key].iter().copied().map(i64::from), device)?;
        row.unsqueeze(1)?.broadcast_add(&column)
    };
    let (product, range) = ((sum(0)? * sum(1)?)?, Tensor::new(i64::from(Mask::RANGE), device)?);
    let draws = (&product - product.broadcast_div(&range)?.broadcast_mul(&range)?)?;
    let kept = draws.ge(i64::from(mask.threshold()))?.flatten_all()?.narrow(0, 0, x.elem_count())?;
    let factors = (wide(&kept)? * f64::from(mask.factor()))?.reshape(x.shape())?;
    (wide(x)? * factors)?.to_dtype(x.dtype())
}
