//! Softmax.

use candle_core::shape::Dim;
use candle_core::{Result, Tensor};

use super::check::Check;
use super::graph::record;
use super::route::{Route, on};

/// The softmax along `dim`. Unlike candle's `softmax_last_dim`, it has a gradient.
///
/// # Errors
/// If `x` is not a float tensor, or has no such dimension.
pub fn softmax(x: &Tensor, dim: impl Dim) -> Result<Tensor> {
    Check::new("softmax", "x", x)?;
    let (dim, last) = (dim.to_index(x.shape(), "softmax")?, x.rank() - 1);
    if x.elem_count() == 0 {
        return Ok(x.clone());
    }
    let (route, rows) = (Route::of(x)?, x.detach().transpose(dim, last)?);
    let y = on!(route, softmax(&rows))?.transpose(dim, last)?;
    record("softmax", [Some(x)], y, move |dy| {
        Ok([Some(on!(route, softmax_backward(&rows, &dy.transpose(dim, last)?))?.transpose(dim, last)?)])
    })
}
