//! Looking up rows of a table, and summing their gradients.

use cudarc::driver::result;

use super::check::Indices;
use super::kernels::{Grid, launch};
use super::{Array, Error, Kernels, Result, View};

/// Each of these fails if lengths or dtypes do not fit, or the GPU does.
impl Kernels {
    /// The rows of `table`, `[count, width]`, at `ids`, u32 or i64. An id outside the table gives a row of NaN.
    pub fn embedding(&self, table: View<'_>, width: usize, ids: View<'_>) -> Result<Array> {
        let check = self.check("embedding");
        let (count, tokens) = (check.rows("table", table, &[width])?, check.indices("ids", ids)?);
        let (y, grid) = (self.unwritten(table.dtype(), &[tokens, width])?, Grid::rows(tokens, width));
        // SAFETY: there is an id and a row of `y` for each block, and the kernel compares each id with `count`.
        unsafe {
            launch!(self, "embedding", grid, table.operand(), Indices::of(ids), y.operand(), count, width)
        }?;
        Ok(y)
    }

    /// The table's gradient, in `dy`'s dtype. Row `padding` gets none.
    pub fn embedding_backward(
        &self,
        count: usize,
        width: usize,
        ids: View<'_>,
        dy: View<'_>,
        padding: Option<u32>,
    ) -> Result<Array> {
        let check = self.check("embedding_backward");
        let tokens = check.indices("ids", ids)?;
        check.shaped("dy", dy, &[tokens, width])?;
        check.that(count > 0, || "the table is empty".into())?;
        let gradient = self.unwritten(dy.dtype(), &[count, width])?;
        let bytes = gradient.len() * gradient.dtype().size();
        // SAFETY: this stream has just allocated those bytes.
        unsafe { result::memset_d8_async(gradient.address(), 0, bytes, self.stream().cu_stream()) }
            .map_err(|error| Error::driver("clear a gradient", error))?;
        let (grid, ids, padding) =
            (Grid::rows(tokens, width), Indices::of(ids), padding.map_or(u64::MAX, u64::from));
        // SAFETY: there is an id and a row of `dy` for each block, and the kernel compares each id with `count`.
        unsafe {
            launch!(
                self,
                "embedding_backward",
                grid,
                dy.operand(),
                ids,
                gradient.operand(),
                count,
                width,
                padding
            )
        }?;
        Ok(gradient)
    }
}
