//! A language model's head with its loss, a band of rows at a time.
//!
//! A band's logits are made in fp32 and overwritten by their gradient, which is multiplied out at once: the head's
//! gradient accumulates in place, in fp32. So no product is made twice, and one band of logits is all that ever exists.

use zero_kernels::DType;
use zero_kernels::cuda::Operand;

use super::blas::{Matrix, Onto};
use super::check::Indices;
use super::kernels::{Grid, launch};
use super::{Array, Kernels, Result, View};

/// The logits in a band by default: 512 MiB. Each band reads the head twice, and reads and writes its gradient.
const LOGITS: usize = 1 << 27;
/// Probabilities are multiplied by this before they are rounded to fp16, which would lose the small ones.
const FP16_GAIN: f32 = 16384.0;

/// The summed cross-entropy of the logits `x · headᵀ`.
#[derive(Clone, Copy, Debug)]
pub struct CrossEntropy<'a> {
    x: View<'a>,
    head: View<'a>,
    width: usize,
    labels: View<'a>,
    logits: usize,
}

impl<'a> CrossEntropy<'a> {
    /// `x` is `[rows, width]` and `head` is `[classes, width]`, in one dtype. `labels`, u32 or i64, has a class for
    /// each row, or -100 for a row that adds nothing.
    pub fn new(x: View<'a>, head: View<'a>, width: usize, labels: View<'a>) -> Self {
        Self { x, head, width, labels, logits: LOGITS }
    }

    /// Holds at most this many logits at once, or one row's.
    #[must_use]
    pub fn most_logits(self, logits: usize) -> Self {
        Self { logits, ..self }
    }
}

impl Kernels {
    /// The loss, as one fp32 element, and its fp32 gradients for `x` and the head where they are `wanted`. Backward
    /// only has to [`scale`](Self::scale) those.
    ///
    /// # Errors
    /// If lengths or dtypes do not fit, or the GPU fails.
    pub fn cross_entropy(
        &self,
        op: &CrossEntropy<'_>,
        wanted: [bool; 2],
    ) -> Result<(Array, [Option<Array>; 2])> {
        let (check, width, dtype) = (self.check("cross_entropy"), op.width, op.x.dtype());
        let (rows, classes) = (check.indices("labels", op.labels)?, check.rows("head", op.head, &[width])?);
        check.shaped("x", op.x, &[rows, width])?;
        check.exactly("head", op.head, dtype, &[classes, width])?;
        // Rows start on 16 bytes, as tensor cores need, and the bands are even.
        let stride = classes.next_multiple_of(4);
        let band = rows.div_ceil(rows.div_ceil((op.logits / stride).max(1)));

        let dx = wanted[0].then(|| self.unwritten(DType::F32, &[rows, width])).transpose()?;
        let d_head = wanted[1].then(|| self.unwritten(DType::F32, &[classes, width])).transpose()?;
        let (losses, scratch) =
            (self.unwritten(DType::F32, &[rows])?, self.unwritten(DType::F32, &[band, stride])?);
        let (head, address) = (Matrix::new(op.head, width), scratch.address());
        let gain = if dtype == DType::F16 { FP16_GAIN } else { 1.0 };
        let gradient = if wanted.contains(&true) { Operand::new(address, dtype) } else { Operand::NONE };
        for first in (0..rows).step_by(band) {
            let end = rows.min(first + band);
            let band_of = |all: View<'_>| Matrix::new(all.range(first * width..end * width), width);
            let logits = Matrix { rows: end - first, cols: classes, ..Matrix::new(scratch.view(), stride) };
            let d_logits = Matrix { dtype, stride: stride * size_of::<f32>() / dtype.size(), ..logits };
            let (labels, losses) =
                (Indices::of(op.labels.range(first..end)), losses.view().range(first..end).address);
            let (x, grid) = (band_of(op.x), Grid::rows(end - first, classes));
            // SAFETY: the matrices are checked views, or arrays made for them. There is a label, a loss and a row of
            // logits for each block.
            unsafe {
                self.blas.product(1.0, x, head.t(), Onto::Nothing, logits)?;
                launch!(
                    self,
                    "cross_entropy",
                    grid,
                    address,
                    classes,
                    stride,
                    labels,
                    losses,
                    gradient,
                    gain
                )?;
                if let Some(dx) = &dx {
                    self.blas.product(gain.recip(), d_logits, head, Onto::Nothing, band_of(dx.view()))?;
                }
                if let Some(d_head) = &d_head {
                    let onto = if first == 0 { Onto::Nothing } else { Onto::Output };
                    self.blas.product(
                        gain.recip(),
                        d_logits.t(),
                        x,
                        onto,
                        Matrix::new(d_head.view(), width),
                    )?;
                }
            }
        }
        Ok((self.column_sums(losses.view(), 1, None, DType::F32)?, [dx, d_head]))
    }
}
