//! The head and its cross-entropy, a chunk of rows at a time.
//!
//! Ignored rows are computed and masked: finding them would mean reading the labels back.

use candle_core::{DType, Result, Tensor};

use super::{filled, like, rows, wide};
use crate::ops::cross_entropy::{CrossEntropy, IGNORED_LABEL};
use crate::ops::graph::Gradients;
use zero_kernels::blocks;

/// The most logits, and the most rows, in a chunk.
const LOGITS: usize = 1 << 25;
const ROWS: usize = 512;

/// The loss and, given its gradient, those of the input and the head in fp32.
fn pass(op: &CrossEntropy, upstream: Option<&Tensor>) -> Result<(Tensor, Gradients<2>)> {
    let (x, head) = (rows(&op.x)?, rows(&op.head)?);
    let classes = head.dim(0)?;
    let (mut loss, mut dx, mut d_head) = (Tensor::zeros((), DType::F32, x.device())?, Vec::new(), None);
    let labels = op.labels.to_dtype(DType::I64)?.unsqueeze(1)?;
    let (ignored, clamped) = (labels.eq(IGNORED_LABEL)?, labels.clamp(0_i64, classes as i64 - 1)?);
    let invalid = clamped.ne(&labels)?;
    for chunk in blocks(x.dim(0)?, (LOGITS / classes).clamp(1, ROWS)) {
        let part = |all: &Tensor| all.narrow(0, chunk.start, chunk.len());
        let (x, labels, ignored) = (part(&x)?, part(&clamped)?, part(&ignored)?);
        // Whatever an ignored row holds, even NaN, must reach neither the loss nor a gradient.
        let masked =
            |rows: &Tensor| ignored.broadcast_as(rows.shape())?.where_cond(&filled(0.0, rows)?, rows);
        let x = masked(&x)?;
        let logits = wide(&x.matmul(&head.t()?)?)?;
        let shifted = logits.broadcast_sub(&logits.max_keepdim(1)?)?;
        let powers = shifted.exp()?;
        let total = powers.sum_keepdim(1)?;
        let losses = (total.log()? - shifted.gather(&labels, 1)?)?;
        loss = (loss
            + masked(&part(&invalid)?.where_cond(&filled(f64::NAN, &losses)?, &losses)?)?.sum_all()?)?;

        let Some(upstream) = upstream else { continue };
        let factor = masked(&upstream.broadcast_div(&total)?)?;
        let d_logits =
            powers.scatter_add(&labels, &total.neg()?, 1)?.broadcast_mul(&factor)?.to_dtype(x.dtype())?;
        dx.extend(op.x.gradient(|| wide(&d_logits.matmul(&head)?))?);
        d_head = op.head.gradient(|| {
            let part = wide(&d_logits.t()?.matmul(&x)?)?;
            d_head.as_ref().map_or(Ok(part.clone()), |sum: &Tensor| sum + &part)
        })?;
    }
    Ok((loss, [(!dx.is_empty()).then(|| Tensor::cat(&dx, 0)).transpose()?, d_head]))
}

/// The loss and, if backward is expected, the gradients for an upstream gradient of one.
pub fn forward(op: &CrossEntropy) -> Result<(Tensor, Option<Gradients<2>>)> {
    // In fp16, what overflows or vanishes depends on the real upstream gradient, so backward does the work.
    let early = op.expects_backward && op.x.dtype() != DType::F16;
    let one = early.then(|| Tensor::ones((), DType::F32, op.x.device())).transpose()?;
    let (loss, gradients) = pass(op, one.as_ref())?;
    Ok((loss, early.then_some(gradients)))
}

/// The gradients of the input and the head.
pub fn backward(op: &CrossEntropy, unit: Option<&Gradients<2>>, upstream: &Tensor) -> Result<Gradients<2>> {
    let [dx, d_head] = match unit {
        Some(unit) => unit.each_ref().map(|unit| unit.as_ref().map(|unit| unit.broadcast_mul(upstream))),
        None => pass(op, Some(upstream))?.1.map(|gradient| gradient.map(Ok)),
    };
    let finish =
        |gradient: Option<Result<Tensor>>, of: &Tensor| gradient.map(|wide| like(&wide?, of)).transpose();
    Ok([finish(dx, &op.x)?, finish(d_head, &op.head)?])
}
