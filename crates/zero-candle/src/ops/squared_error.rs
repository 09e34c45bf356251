//! The loss of a regression.

use candle_core::{DType, Result, Tensor};

use super::check::Check;
use super::graph::{Argument, record, record_empty};
use super::route::{Route, on};

/// The sum of `(x - target)²`, as an fp32 scalar. The two may have different dtypes.
///
/// ```
/// use candle_core::{DType, Device, Tensor};
///
/// let x = Tensor::ones(2, DType::BF16, &Device::Cpu)?;
/// let target = Tensor::new(&[3f32, 0.0], &Device::Cpu)?;
/// assert_eq!(zero_candle::ops::squared_error(&x, &target)?.to_scalar::<f32>()?, 5.0);
/// # Ok::<(), candle_core::Error>(())
/// ```
///
/// # Errors
/// If shapes or devices differ, or either is not a float tensor.
pub fn squared_error(x: &Tensor, target: &Tensor) -> Result<Tensor> {
    Check::new("squared_error", "x", x)?.shaped("target", target, x.dims())?;
    let arguments = [Some(x), Some(target)];
    if x.elem_count() == 0 {
        return record_empty("squared_error", arguments, Tensor::zeros((), DType::F32, x.device())?);
    }
    let (route, x, target) = (Route::of(x)?, Argument::new(x), Argument::new(target));
    let sum = on!(route, squared_error(&x, &target))?;
    record("squared_error", arguments, sum, move |upstream| {
        let of =
            |a: &Argument, b: &Argument| a.gradient(|| on!(route, squared_error_backward(a, b, upstream)));
        Ok([of(&x, &target)?, of(&target, &x)?])
    })
}
