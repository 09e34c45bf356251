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
        let [dx, d_bias, d_inner] = self.linear_backward_inputs(op, dy, [wanted[0], wanted[2], wanted[3]])?;
        let (inputs, outputs) = (op.inputs, op.weight.len() / op.inputs);
        let d_weight =
            wanted[1].then(|| self.weight_gradient(op.x, dy, [outputs, inputs], op.weight.dtype()));
        let (mut d_a, mut d_b) = (None, None);
        if let Some(Adapter { a, b, mask, .. }) = op.adapter {
            let inner = inner.ok_or_else(|| Error::Argument("an adapter's backward needs `inner`".into()))?;
            let rank = a.len() / inputs;
            if let Some(d_inner) = d_inner {
                d_a = Some(self.lora_a_gradient(op.x, mask, d_inner.host()?, [rank, inputs], a.dtype())?);
            }
            d_b =
                wanted[4].then(|| self.lora_b_gradient(inner, dy, [outputs, rank], b.dtype())).transpose()?;
        }
        Ok([dx, d_weight.transpose()?, d_bias, d_a, d_b])
    }

    /// The part of [`linear_backward`](Self::linear_backward) that reads the layer's parameters: the gradients of `x`,
    /// the bias and the adapter's inner activations, as far as they are `wanted`.
    pub fn linear_backward_inputs(
        self,
        op: &Linear<'_>,
        dy: Slice<'_>,
        [x_wanted, bias_wanted, inner_wanted]: [bool; 3],
    ) -> Result<[Option<Buffer>; 3]> {
        let (x, weight, adapter) = op.matrices()?;
        let dy = matrix("dy", dy, x.rows(), weight.rows())?;
        let d_bias = op.bias.filter(|_| bias_wanted).map(|bias| {
            // SAFETY: it is the whole output of the sums.
            unsafe { Output::row_like(bias) }?.filled(|out| gemm::column_sums(self, dy, out))
        });
        let adapter = adapter.filter(|_| x_wanted || inner_wanted);
        let d_inner = adapter.map(|Adapter { b, scale, .. }| scaled_product(self, b.t(), dy.t(), scale));
        let d_inner = d_inner.transpose()?;
        let write_dx = |out: MatrixMut<'_>| {
            let Some((Adapter { a, mask, .. }, d_inner)) = adapter.zip(d_inner.as_ref()) else {
                return product(self, dy, weight, out);
            };
            let low_rank = [Matrix::new(d_inner.host()?, x.rows()).t(), a];
            if mask.is_none() {
                return gemm::parallel(self, &[[dy, weight], low_rank], Start::Zero, out);
            }
            let d_dropped = new_product(self, low_rank[0], low_rank[1], DType::F32)?;
            with_dropped(self, Matrix::new(d_dropped.host()?, x.cols()), mask, |masked| {
                gemm::parallel(self, &[[dy, weight]], Start::Matrix(masked), out)
            })
        };
        // SAFETY: it is the whole output of a product on every path.
        let dx = x_wanted.then(|| unsafe { Output::like(x) }?.filled(write_dx)).transpose()?;
        Ok([dx, d_bias.transpose()?, d_inner.filter(|_| inner_wanted)])
    }

    /// The gradient of a linear layer's weight, which is `[outputs, inputs]` in `dtype`. Like the two that follow, it
    /// reads no parameter, so it can wait.
    pub fn weight_gradient(
        self,
        x: Slice<'_>,
        dy: Slice<'_>,
        [outputs, inputs]: [usize; 2],
        dtype: DType,
    ) -> Result<Buffer> {
        let x = rows_of("x", x, inputs)?;
        new_product(self, matrix("dy", dy, x.rows(), outputs)?.t(), x, dtype)
    }

    /// The gradient of an adapter's `a`, from that of its inner activations.
    pub fn lora_a_gradient(
        self,
        x: Slice<'_>,
        mask: Option<Mask>,
        d_inner: Slice<'_>,
        [rank, inputs]: [usize; 2],
        dtype: DType,
    ) -> Result<Buffer> {
        let x = rows_of("x", x, inputs)?;
        let d_inner = matrix("d_inner", d_inner, rank, x.rows())?;
        with_dropped(self, x, mask, |x| new_product(self, d_inner, x, dtype))
    }

    /// The gradient of an adapter's `b`, from the inner activations that [`linear`](Self::linear) returned.
    pub fn lora_b_gradient(
        self,
        inner: Slice<'_>,
        dy: Slice<'_>,
        [outputs, rank]: [usize; 2],
        dtype: DType,
    ) -> Result<Buffer> {
        let dy = rows_of("dy", dy, outputs)?;
        let inner = matrix("inner", inner, rank, dy.rows())?;
        // SAFETY: it is the whole output of a copy.
        unsafe { Output::new(outputs, rank, dtype) }?.filled(|out| transposed_product(self, inner, dy, out))
    }
}

fn product(cpu: Cpu, a: Matrix<'_>, b: Matrix<'_>, out: MatrixMut<'_>) -> Result<()> {
    gemm::parallel(cpu, &[[a, b]], Start::Zero, out)
}

fn new_product(cpu: Cpu, a: Matrix<'_>, b: Matrix<'_>, dtype: DType) -> Result<Buffer> {
    // SAFETY: it is the whole output of a product.
    unsafe { Output::new(a.rows(), b.cols(), dtype) }?.filled(|out| product(cpu, a, b, out))
}

/// `factor * a·b`, in fp32.
fn scaled_product(cpu: Cpu, a: Matrix<'_>, b: Matrix<'_>, factor: f32) -> Result<Buffer> {
    let mut result = new_product(cpu, a, b, DType::F32)?;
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
