//! Embedding tables.

use candle_core::{Result, Tensor, bail};

use super::check::Check;
use super::graph::{Term, record_empty, record_terms};
use super::route::{Route, on};

/// The rows of `table`, `[count, width]`, at `ids`, u32 or i64 of any shape. The result is `[..ids, width]`.
///
/// The gradients of a repeated id are summed in fp32.
///
/// # Errors
/// If the table is not a float matrix, or an id is outside it. Ids that are already on a GPU are not read.
pub fn embedding(table: &Tensor, ids: &Tensor) -> Result<Tensor> {
    embedding_with_padding(table, ids, None)
}

/// Like [`embedding`], but the row `padding` gets no gradient, as with PyTorch's `padding_idx`.
///
/// # Errors
/// As for [`embedding`].
pub fn embedding_with_padding(table: &Tensor, ids: &Tensor, padding: Option<u32>) -> Result<Tensor> {
    let check = Check::new("embedding", "table", table)?;
    let &[count @ (1..), width @ (1..)] = table.dims() else {
        bail!("embedding: `table` has shape {:?}, but must be [count, width] and not empty", table.dims());
    };
    let dims = [ids.dims(), &[width]].concat();
    let (arguments, ids) = ([Some(table)], check.indices("ids", ids, count, None)?);
    if ids.elem_count() == 0 {
        return record_empty("embedding", arguments, Tensor::zeros(dims, table.dtype(), table.device())?);
    }
    let (route, table) = (Route::of(table)?, table.detach());
    let y = on!(route, embedding(&table, &ids, &dims))?;
    record_terms("embedding", &arguments, y, move |dy| {
        // Only the table's shape and dtype are read.
        let (route, table) = (route.clone(), table.clone());
        let dense = move |[ids, dy]: &[Tensor; 2]| on!(route, embedding_backward(&table, ids, dy, padding));
        Ok(vec![Some(Term::later([&ids, dy], dense))])
    })
}
