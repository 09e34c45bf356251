//! A language model's head, fused with its loss.

use candle_core::{DType, Result, Tensor, bail};

use super::check::Check;
use super::graph::{Argument, record, record_empty};
use super::route::Route;
use super::{host, portable};

/// The label of a position that adds nothing to the loss.
pub const IGNORED_LABEL: i64 = -100;

pub(super) struct CrossEntropy {
    pub x: Argument,
    pub head: Argument,
    /// Flat, and u32 or i64.
    pub labels: Tensor,
    pub expects_backward: bool,
}

/// The summed cross-entropy of the logits `x · head_weightᵀ`, as an fp32 scalar.
///
/// `x` is `[.., width]` and the head `[classes, width]`. `labels` has one class for each row of `x`, already
/// shifted, or [`IGNORED_LABEL`]. The logits of a long input never exist all at once.
///
/// With `expects_backward`, which a unit takes from its context's `records`, forward does much of backward's work
/// while it has the logits. Backward is right either way.
///
/// # Errors
/// If shapes, dtypes or devices do not match, or a label is no class. Labels that are already on a GPU are not
/// read; there a bad one makes the loss NaN.
pub fn cross_entropy(
    x: &Tensor,
    head_weight: &Tensor,
    labels: &Tensor,
    expects_backward: bool,
) -> Result<Tensor> {
    const NAME: &str = "cross_entropy";
    let check = Check::new(NAME, "x", x)?;
    let classes = check.rows("head_weight", head_weight)?;
    check.alike("head_weight", head_weight)?;
    let rows = &x.dims()[..x.rank() - 1];
    if labels.dims() != rows && labels.dims() != [rows.iter().product::<usize>()] {
        bail!(
            "{NAME}: `labels` has shape {:?}, but `x` of shape {:?} needs {rows:?}",
            labels.dims(),
            x.dims()
        );
    }
    let labels = check.indices("labels", labels, classes, Some(IGNORED_LABEL))?;
    let arguments = [Some(x), Some(head_weight)];
    if x.elem_count() == 0 {
        return record_empty(NAME, arguments, Tensor::zeros((), DType::F32, x.device())?);
    }
    let (x, head) = (Argument::new(x), Argument::new(head_weight));
    let expects_backward = expects_backward && (x.wanted() || head.wanted());
    let op = CrossEntropy { x, head, labels, expects_backward };
    match Route::of(&op.x)? {
        Route::Host(cpu) => {
            let pass = host::cross_entropy(cpu, &op, expects_backward)?;
            let (loss, pass) = (Tensor::new(pass.loss(), op.x.device())?, expects_backward.then_some(pass));
            record(NAME, arguments, loss, move |dy| host::cross_entropy_backward(cpu, &op, pass.as_ref(), dy))
        }
        #[cfg(feature = "candle-cuda")]
        Route::Cuda(gpu) => {
            let (loss, units) = gpu.cross_entropy(&op, expects_backward)?;
            record(NAME, arguments, loss, move |dy| gpu.cross_entropy_backward(&op, &units, dy))
        }
        Route::Portable => {
            let (loss, unit) = portable::cross_entropy(&op)?;
            record(NAME, arguments, loss, move |dy| portable::cross_entropy_backward(&op, unit.as_ref(), dy))
        }
    }
}
