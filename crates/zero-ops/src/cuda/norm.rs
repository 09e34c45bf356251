//! Normalising rows: RMSNorm, LayerNorm and softmax.

use zero_kernels::DType;
use zero_kernels::cuda::Operand;

use super::check::Check;
use super::kernels::{Grid, launch};
use super::{Array, Kernels, Result, View};

/// A norm over rows that are as wide as its weight. The weight and the bias may have other dtypes than `x`.
#[derive(Clone, Copy, Debug)]
pub struct Norm<'a> {
    x: View<'a>,
    weight: View<'a>,
    bias: Option<View<'a>>,
    centred: bool,
    eps: f32,
}

impl<'a> Norm<'a> {
    /// `x / sqrt(mean(x²) + eps) * weight`.
    pub fn rms(x: View<'a>, weight: View<'a>, eps: f32) -> Self {
        Self { x, weight, bias: None, centred: false, eps }
    }

    /// `(x - mean) / sqrt(variance + eps) * weight + bias`.
    pub fn layer(x: View<'a>, weight: View<'a>, bias: Option<View<'a>>, eps: f32) -> Self {
        Self { x, weight, bias, centred: true, eps }
    }

    /// The rows and their width.
    fn shape(&self, check: Check<'_>) -> Result<[usize; 2]> {
        let width = check.floats("weight", self.weight)?;
        self.bias.map(|bias| check.shaped("bias", bias, &[width])).transpose()?;
        Ok([check.rows("x", self.x, &[width])?, width])
    }
}

/// Each of these fails if the lengths do not fit, or the GPU does.
impl Kernels {
    /// The normalised rows.
    pub fn norm(&self, op: &Norm<'_>) -> Result<Array> {
        let [rows, width] = op.shape(self.check("norm"))?;
        let (y, grid) = (self.unwritten(op.x.dtype(), &[rows, width])?, Grid::rows(rows, width));
        let (x, weight, bias) =
            (op.x.operand(), op.weight.operand(), op.bias.map_or(Operand::NONE, View::operand));
        // SAFETY: `x` and `y` have a row for each block, and the weight and the bias are one row.
        unsafe {
            launch!(
                self,
                "layer_norm",
                grid,
                x,
                weight,
                bias,
                y.operand(),
                width,
                u64::from(op.centred),
                op.eps
            )
        }?;
        Ok(y)
    }

    /// The gradients of `x`, the weight and the bias, where they are `wanted`.
    pub fn norm_backward(
        &self,
        op: &Norm<'_>,
        dy: View<'_>,
        wanted: [bool; 3],
    ) -> Result<[Option<Array>; 3]> {
        let check = self.check("norm_backward");
        let [rows, width] = op.shape(check)?;
        check.shaped("dy", dy, &[rows, width])?;
        let dx = wanted[0].then(|| self.unwritten(op.x.dtype(), &[rows, width])).transpose()?;
        let moments = wanted[1].then(|| self.unwritten(DType::F32, &[rows, 2])).transpose()?;
        if wanted[0] || wanted[1] {
            let (grid, centred) = (Grid::rows(rows, width), u64::from(op.centred));
            let [x, weight, dy] = [op.x, op.weight, dy].map(View::operand);
            let (dx, moments) = (
                dx.as_ref().map_or(Operand::NONE, Array::operand),
                moments.as_ref().map_or(0, Array::address),
            );
            // SAFETY: the weight is one row, and all the others have a row for each block.
            unsafe {
                launch!(self, "layer_norm_backward", grid, x, weight, dy, dx, moments, width, centred, op.eps)
            }?;
        }
        let d_weight = moments
            .map(|moments| self.column_sums(dy, width, Some([op.x, moments.view()]), op.weight.dtype()));
        let d_bias =
            op.bias.filter(|_| wanted[2]).map(|bias| self.column_sums(dy, width, None, bias.dtype()));
        Ok([dx, d_weight.transpose()?, d_bias.transpose()?])
    }

    /// The softmax of each row of `width`.
    pub fn softmax(&self, x: View<'_>, width: usize) -> Result<Array> {
        self.softmax_or_gradient(x, None, width)
    }

    /// The gradient of `x`.
    pub fn softmax_backward(&self, x: View<'_>, dy: View<'_>, width: usize) -> Result<Array> {
        self.softmax_or_gradient(x, Some(dy), width)
    }

    fn softmax_or_gradient(&self, x: View<'_>, dy: Option<View<'_>>, width: usize) -> Result<Array> {
        let check = self.check("softmax");
        let rows = check.rows("x", x, &[width])?;
        dy.map(|dy| check.shaped("dy", dy, &[rows, width])).transpose()?;
        let (result, dy) =
            (self.unwritten(x.dtype(), &[rows, width])?, dy.map_or(Operand::NONE, View::operand));
        // SAFETY: every operand has a row for each block.
        unsafe {
            launch!(self, "softmax", Grid::rows(rows, width), x.operand(), dy, result.operand(), width)
        }?;
        Ok(result)
    }
}
