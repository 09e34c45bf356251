//! Looking up rows, and summing their gradients.

use candle_core::{DType, Result, Tensor};

use super::Cpu;
use super::elementwise::copy;
use super::scratch::Scratch;
use super::simd::{Simd, vectorised, vectors};
use super::tensor::{Input, Output};
use super::view::{Matrix, MatrixMut};

fn rows_of(ids: &Tensor) -> Result<Vec<usize>> {
    Ok(ids.to_dtype(DType::U32)?.to_vec1::<u32>()?.into_iter().map(|id| id as usize).collect())
}

/// Copies the given rows of `from`, in order.
pub(super) fn select(cpu: Cpu, from: Matrix<'_>, rows: &[usize], mut to: MatrixMut<'_>) {
    for (index, &row) in rows.iter().enumerate() {
        copy(cpu, from.row_block(row..row + 1), to.block(index..index + 1, 0..from.cols()));
    }
}

pub fn forward(cpu: Cpu, table: &Tensor, ids: &Tensor, dims: &[usize]) -> Result<Tensor> {
    let (rows, from) = (rows_of(ids)?, Input::new(table)?);
    Ok(Output::new(dims, table.dtype()).filled(|out| select(cpu, from.matrix(), &rows, out)))
}

pub fn backward(cpu: Cpu, table: &Tensor, ids: &Tensor, dy: &Tensor) -> Result<Tensor> {
    let mut uses: Vec<(usize, usize)> = rows_of(ids)?.into_iter().zip(0..).collect();
    uses.sort_unstable();
    let dy = Input::new(dy)?;
    let dy = dy.matrix();
    let sum = &mut *Scratch::new(dy.cols());
    Ok(Output::zeros_like(table).filled(|mut out| {
        vectorised!(cpu, |s| for uses in uses.chunk_by(|a, b| a.0 == b.0) {
            sum.fill(0.0);
            for &(_, position) in uses {
                let dy = dy.row(position);
                vectors!(s, dy.len(), |at| {
                    let total = s.read(&*sum, at) + s.read(dy, at);
                    s.write(&mut *sum, at, total);
                });
            }
            let mut out = out.row(uses[0].0);
            vectors!(s, sum.len(), |at| {
                s.write(&mut out, at, s.read(&*sum, at));
            });
        });
    }))
}
