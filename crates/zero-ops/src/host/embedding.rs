//! Looking up rows, and summing their gradients.
#![allow(unsafe_code, reason = "outputs are not cleared first")]

use zero_device::{Buffer, Slice};

use super::elementwise::copy;
use super::error::{matrix, require, rows_of};
use super::output::Output;
use super::scratch::Scratch;
use super::simd::{Simd, vectorised, vectors};
use super::target::MatrixMut;
use super::view::Matrix;
use super::{Cpu, Result};

/// The rows that `ids` name in a table of `count`.
fn places(ids: &[i64], count: usize) -> Result<Vec<usize>> {
    let place = |&id: &i64| {
        require!((0..count as i64).contains(&id), "there is no row {id} in a table of {count}");
        Ok(id as usize)
    };
    require!(!ids.is_empty(), "`ids` is empty");
    ids.iter().map(place).collect()
}

/// Copies the given rows of `from`, in order.
pub(super) fn select(cpu: Cpu, from: Matrix<'_>, rows: &[usize], mut to: MatrixMut<'_>) {
    for (index, &row) in rows.iter().enumerate() {
        copy(cpu, from.row_block(row..row + 1), to.block(index..index + 1, 0..from.cols()));
    }
}

impl Cpu {
    /// The rows of `table`, each of `width` elements, at `ids`.
    pub fn embedding(self, table: Slice<'_>, width: usize, ids: &[i64]) -> Result<Buffer> {
        let table = rows_of("table", table, width)?;
        // SAFETY: `select` copies a row for each id.
        let (rows, mut out) =
            (places(ids, table.rows())?, unsafe { Output::new(ids.len(), width, table.dtype()) }?);
        select(self, table, &rows, out.matrix());
        Ok(out.finish())
    }

    /// The gradient of a table of `count` rows, in `dy`'s dtype. The row `padding` gets none.
    pub fn embedding_backward(
        self,
        count: usize,
        width: usize,
        ids: &[i64],
        dy: Slice<'_>,
        padding: Option<usize>,
    ) -> Result<Buffer> {
        let mut uses: Vec<_> =
            places(ids, count)?.into_iter().zip(0..).filter(|&(row, _)| Some(row) != padding).collect();
        uses.sort_unstable();
        let dy = matrix("dy", dy, ids.len(), width)?;
        let sum = &mut *Scratch::new(width)?;
        Output::zeros(count, width, dy.dtype())?.filled(|mut out| {
            vectorised!(self, |s| for uses in uses.chunk_by(|a, b| a.0 == b.0) {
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
            Ok(())
        })
    }
}
