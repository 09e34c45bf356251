//! A linear layer with its bias and its adapter, as one sum of matrix products.
//!
//! The adapter's narrow activations are kept transposed, `[rank, rows]`: with the long side as columns,
//! every product fills whole vectors.

use candle_core::{DType, Result, Tensor};

use super::elementwise::{copy, scale};
use super::gemm::{self, Start};
use super::scratch::Scratch;
use super::tensor::{Input, Output};
use super::view::{Matrix, MatrixMut, SliceMut};
use super::{Cpu, dropout};
use crate::ops::graph::Gradients;
use crate::ops::linear::{Adapter, Linear};

fn product(cpu: Cpu, a: Matrix<'_>, b: Matrix<'_>, out: MatrixMut<'_>) {
    gemm::parallel(cpu, &[[a, b]], Start::Zero, out);
}

/// `scale * a·b`, in fp32.
fn scaled_product(cpu: Cpu, a: Matrix<'_>, b: Matrix<'_>, factor: f32) -> Tensor {
    Output::new((a.rows(), b.cols()), DType::F32).filled(|mut out| {
        product(cpu, a, b, out.block(0..a.rows(), 0..b.cols()));
        if let SliceMut::F32(values) = out.flat() {
            scale(cpu, values, factor);
        }
    })
}

/// `x` after the adapter's dropout, if it has any.
fn dropped(cpu: Cpu, adapter: &Adapter, x: &Tensor) -> Result<Tensor> {
    adapter.mask.map_or_else(|| Ok(x.clone()), |mask| dropout::apply(cpu, x, mask, DType::F32))
}

/// The output, and the adapter's scaled inner activations.
pub fn forward(cpu: Cpu, op: &Linear) -> Result<(Tensor, Option<Tensor>)> {
    let (x, weight) = (Input::new(&op.x)?, Input::new(&op.weight)?);
    let bias = op.bias.as_deref().map(Input::new).transpose()?;
    let start =
        bias.as_ref().map_or(Start::Zero, |bias| Start::Matrix(bias.flat().repeated(x.matrix().rows())));
    let base = [x.matrix(), weight.matrix().t()];
    let y = Output::new(op.output_dims(), op.x.dtype());
    let Some(adapter) = &op.adapter else {
        return Ok((y.filled(|y| gemm::parallel(cpu, &[base], start, y)), None));
    };
    let (a, b, dropped) = (Input::new(&adapter.a)?, Input::new(&adapter.b)?, dropped(cpu, adapter, &op.x)?);
    let inner = scaled_product(cpu, a.matrix(), Input::new(&dropped)?.matrix().t(), adapter.scale);
    let low_rank = Input::new(&inner)?;
    let y = y.filled(|y| gemm::parallel(cpu, &[base, [low_rank.matrix().t(), b.matrix().t()]], start, y));
    Ok((y, Some(inner.clone())))
}

/// The gradients of `x`, the weight, the bias, and the adapter's `a` and `b`.
pub fn backward(cpu: Cpu, op: &Linear, inner: Option<&Tensor>, dy: &Tensor) -> Result<Gradients<5>> {
    let dy = Input::new(dy)?;
    let dy = dy.matrix();
    let d_weight = op.weight.gradient(|| {
        let x = Input::new(&op.x)?;
        Ok(Output::like(&op.weight).filled(|out| product(cpu, dy.t(), x.matrix(), out)))
    })?;
    let d_bias = op.bias.as_ref().filter(|bias| bias.wanted());
    let d_bias = d_bias.map(|bias| Output::like(bias).filled(|out| gemm::column_sums(cpu, dy, out)));
    let input_gradient = |low_rank: Option<[Matrix<'_>; 2]>, start: Start<'_>| {
        let weight = Input::new(&op.weight)?;
        let products: Vec<_> = [[dy, weight.matrix()]].into_iter().chain(low_rank).collect();
        Ok(Output::like(&op.x).filled(|out| gemm::parallel(cpu, &products, start, out)))
    };
    let (Some(adapter), Some(inner)) = (&op.adapter, inner) else {
        return Ok([op.x.gradient(|| input_gradient(None, Start::Zero))?, d_weight, d_bias, None, None]);
    };

    let (a, b, inner) = (Input::new(&adapter.a)?, Input::new(&adapter.b)?, Input::new(inner)?);
    let d_inner = scaled_product(cpu, b.matrix().t(), dy.t(), adapter.scale);
    let d_inner = Input::new(&d_inner)?;
    let d_b = adapter.b.gradient(|| {
        Ok(Output::like(&adapter.b).filled(|out| transposed_product(cpu, inner.matrix(), dy, out)))
    })?;
    let dx = op.x.gradient(|| {
        let low_rank = [d_inner.matrix().t(), a.matrix()];
        let Some(mask) = adapter.mask else { return input_gradient(Some(low_rank), Start::Zero) };
        let d_dropped =
            Output::new(op.x.shape(), DType::F32).filled(|out| product(cpu, low_rank[0], low_rank[1], out));
        let masked = dropout::apply(cpu, &d_dropped, mask, DType::F32)?;
        input_gradient(None, Start::Matrix(Input::new(&masked)?.matrix()))
    })?;
    let d_a = adapter.a.gradient(|| {
        let dropped = dropped(cpu, adapter, &op.x)?;
        let dropped = Input::new(&dropped)?;
        Ok(Output::like(&adapter.a).filled(|out| product(cpu, d_inner.matrix(), dropped.matrix(), out)))
    })?;
    Ok([dx, d_weight, d_bias, d_a, d_b])
}

/// Writes the transpose of `a·b`, which has few rows.
fn transposed_product(cpu: Cpu, a: Matrix<'_>, b: Matrix<'_>, mut out: MatrixMut<'_>) {
    let (rows, cols) = (a.rows(), b.cols());
    let (mut wide, mut tall) = (Scratch::new(rows * cols), Scratch::new(rows * cols));
    product(cpu, a, b, wide.matrix_mut(cols));
    for (row, values) in wide.chunks_exact(cols).enumerate() {
        tall.chunks_exact_mut(rows).zip(values).for_each(|(to, value)| to[row] = *value);
    }
    copy(cpu, tall.matrix(rows * cols), out.flat().matrix(rows * cols));
}
