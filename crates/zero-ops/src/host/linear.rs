//! A linear layer with its bias and its adapter, as one sum of matrix products.
//!
//! The adapter's narrow activations are kept transposed, `[rank, rows]`: with the long side as columns,
//! every product fills whole vectors.
#![allow(unsafe_code, reason = "outputs are not cleared first")]

use zero_device::{Buffer, DType, Slice};

use super::elementwise::{copy, scale};
use super::error::{Error, matrix, rows_of};
use super::gemm::{self, Start};
use super::output::Output;
use super::scratch::Scratch;
use super::target::MatrixMut;
use super::view::Matrix;
use super::{Cpu, Result};
use crate::Mask;

/// The arguments of `x · weightᵀ + bias + scale · dropout(x) · aᵀ · bᵀ`.
#[derive(Clone, Copy, Debug)]
pub struct Linear<'a> {
    x: Slice<'a>,
    weight: Slice<'a>,
    inputs: usize,
    bias: Option<Slice<'a>>,
    adapter: Option<Adapter<Slice<'a>>>,
}

#[derive(Clone, Copy, Debug)]
struct Adapter<T> {
    a: T,
    b: T,
    scale: f32,
    mask: Option<Mask>,
}

impl<'a> Linear<'a> {
    /// `x` is `[rows, inputs]` and `weight` is `[outputs, inputs]`.
    pub fn new(x: Slice<'a>, weight: Slice<'a>, inputs: usize) -> Self {
        Self { x, weight, inputs, bias: None, adapter: None }
    }

    /// With a bias of `[outputs]`.
    #[must_use]
    pub fn bias(self, bias: Option<Slice<'a>>) -> Self {
        Self { bias, ..self }
    }

    /// With an adapter: `a` is `[rank, inputs]` and `b` is `[outputs, rank]`. The mask drops only its input.
    #[must_use]
    pub fn lora(self, a: Slice<'a>, b: Slice<'a>, scale: f32, mask: Option<Mask>) -> Self {
        Self { adapter: Some(Adapter { a, b, scale, mask }), ..self }
    }

    /// Checks the arguments, and returns `x`, the weight and the adapter.
    fn matrices(&self) -> Result<(Matrix<'a>, Matrix<'a>, Option<Adapter<Matrix<'a>>>)> {
        let (x, weight) = (rows_of("x", self.x, self.inputs)?, rows_of("weight", self.weight, self.inputs)?);
        self.bias.map(|bias| matrix("bias", bias, 1, weight.rows())).transpose()?;
        let Some(Adapter { a, b, scale, mask }) = self.adapter else { return Ok((x, weight, None)) };
        let a = rows_of("a", a, self.inputs)?;
        Ok((x, weight, Some(Adapter { a, b: matrix("b", b, weight.rows(), a.rows())?, scale, mask })))
    }
}

impl Cpu {
    /// The layer's output in `x`'s dtype and, with an adapter, the inner activations that backward needs.
    pub fn linear(self, op: &Linear<'_>) -> Result<(Buffer, Option<Buffer>)> {
        let (x, weight, adapter) = op.matrices()?;
        let start = op.bias.map_or(Start::Zero, |bias| Start::Matrix(Matrix::repeated(bias, x.rows())));
        // SAFETY: it is the whole output of a product on either path.
        let (base, y) = ([x, weight.t()], unsafe { Output::new(x.rows(), weight.rows(), x.dtype()) }?);
        let Some(Adapter { a, b, scale, mask }) = adapter else {
            return Ok((y.filled(|y| gemm::parallel(self, &[base], start, y))?, None));
        };
        let inner = with_dropped(self, x, mask, |dropped| scaled_product(self, a, dropped.t(), scale))?;
        let low_rank = [Matrix::new(inner.host()?, x.rows()).t(), b.t()];
        Ok((y.filled(|y| gemm::parallel(self, &[base, low_rank], start, y))?, Some(inner)))
    }

    /// The gradients of `x`, the weight, the bias, `a` and `b`, as far as they are `wanted`, each in its own dtype.
    pub fn linear_backward(
        self,
        op: &Linear<'_>,
        inner: Option<Slice<'_>>,
        dy: Slice<'_>,
        wanted: [bool; 5],
    ) -> Result<[Option<Buffer>; 5]> {
        let (x, weight, adapter) = op.matrices()?;
        let dy = matrix("dy", dy, x.rows(), weight.rows())?;
        let gradient = |index: usize, of: Matrix<'_>, write: &dyn Fn(MatrixMut<'_>) -> Result<()>| {
            // SAFETY: every `write` below makes it the whole output of a product or a copy.
            wanted[index].then(|| unsafe { Output::like(of) }?.filled(write)).transpose()
        };
        let d_weight = gradient(1, weight, &|out| product(self, dy.t(), x, out))?;
        let d_bias = match op.bias {
            Some(bias) => gradient(2, Matrix::repeated(bias, 1), &|out| gemm::column_sums(self, dy, out))?,
            None => None,
        };
        let Some(Adapter { a, b, scale, mask }) = adapter else {
            return Ok([
                gradient(0, x, &|out| product(self, dy, weight, out))?,
                d_weight,
                d_bias,
                None,
                None,
            ]);
        };

        let inner = inner.ok_or_else(|| Error::Argument("an adapter's backward needs `inner`".into()))?;
        let inner = matrix("inner", inner, a.rows(), x.rows())?;
        let d_inner = scaled_product(self, b.t(), dy.t(), scale)?;
        let d_inner = Matrix::new(d_inner.host()?, x.rows());
        let d_b = gradient(4, b, &|out| transposed_product(self, inner, dy, out))?;
        let dx = gradient(0, x, &|out| {
            let Some(mask) = mask else {
                return gemm::parallel(self, &[[dy, weight], [d_inner.t(), a]], Start::Zero, out);
            };
            // SAFETY: it is the whole output of a product.
            let d_dropped = unsafe { Output::new(x.rows(), x.cols(), DType::F32) }?;
            let d_dropped = d_dropped.filled(|out| product(self, d_inner.t(), a, out))?;
            with_dropped(self, Matrix::new(d_dropped.host()?, x.cols()), Some(mask), |masked| {
                gemm::parallel(self, &[[dy, weight]], Start::Matrix(masked), out)
            })
        })?;
        let d_a = gradient(3, a, &|out| with_dropped(self, x, mask, |x| product(self, d_inner, x, out)))?;
        Ok([dx, d_weight, d_bias, d_a, d_b])
    }
}

fn product(cpu: Cpu, a: Matrix<'_>, b: Matrix<'_>, out: MatrixMut<'_>) -> Result<()> {
    gemm::parallel(cpu, &[[a, b]], Start::Zero, out)
}

/// `factor * a·b`, in fp32.
fn scaled_product(cpu: Cpu, a: Matrix<'_>, b: Matrix<'_>, factor: f32) -> Result<Buffer> {
    // SAFETY: it is the whole output of a product.
    let mut result =
        unsafe { Output::new(a.rows(), b.cols(), DType::F32) }?.filled(|out| product(cpu, a, b, out))?;
    scale(cpu, result.as_mut_slice()?, factor);
    Ok(result)
}

/// Calls `f` on `x` after dropout, if there is any.
fn with_dropped<T>(
    cpu: Cpu,
    x: Matrix<'_>,
    mask: Option<Mask>,
    f: impl FnOnce(Matrix<'_>) -> Result<T>,
) -> Result<T> {
    let Some(mask) = mask else { return f(x) };
    f(Matrix::new(cpu.dropout(x.values(), mask, DType::F32)?.host()?, x.cols()))
}

/// Writes the transpose of `a·b`, which has few rows.
fn transposed_product(cpu: Cpu, a: Matrix<'_>, b: Matrix<'_>, mut out: MatrixMut<'_>) -> Result<()> {
    let (rows, cols) = (a.rows(), b.cols());
    let (mut wide, mut tall) = (Scratch::new(rows * cols)?, Scratch::new(rows * cols)?);
    product(cpu, a, b, wide.matrix_mut(cols))?;
    for (row, values) in wide.chunks_exact(cols).enumerate() {
        tall.chunks_exact_mut(rows).zip(values).for_each(|(to, value)| to[row] = *value);
    }
    copy(cpu, tall.matrix(rows * cols), out.flat().matrix(rows * cols));
    Ok(())
}
