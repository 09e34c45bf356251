//! Dropout whose mask follows from a seed, so that a recomputed forward repeats it on any device.

use candle_core::{Result, Tensor, bail};
use zero_ops::Mask;

use super::check::Check;
use super::graph::record;
use super::route::{Route, on};

/// `None` if nothing is dropped.
pub(super) fn mask(p: f64, seed: u64) -> Result<Option<Mask>> {
    let Some(mask) = Mask::new(p, seed) else {
        bail!("dropout: the probability is {p}, but must be from 0 to 1")
    };
    Ok((p > 0.0).then_some(mask))
}

/// Zeroes each element with probability `p`, and divides the others by `1 - p`.
///
/// The mask depends only on `seed` and on each element's place. Give each use its own seed.
///
/// # Errors
/// If `p` is not from 0 to 1, or `x` is not a float tensor.
pub fn dropout(x: &Tensor, p: impl Into<f64>, seed: u64) -> Result<Tensor> {
    Check::new("dropout", "x", x)?;
    let Some(mask) = mask(p.into(), seed)?.filter(|_| x.elem_count() > 0) else { return Ok(x.clone()) };
    let route = Route::of(x)?;
    let apply = move |x: &Tensor| on!(route, dropout(x, mask));
    record("dropout", [Some(x)], apply(&x.detach())?, move |dy| Ok([Some(apply(dy)?)]))
}
