//! Transposing matrices, and summing their columns.

use zero_kernels::DType;
use zero_kernels::cuda::Operand;

use super::kernels::{Grid, WARP, WARP_COLUMNS, launch};
use super::{Array, Kernels, Result, View};

/// The most rows whose columns one launch adds up. Taller matrices take two.
pub(super) const SHORT: usize = 64;
/// Enough bands to fill a GPU, and few enough for the second launch to be quick.
const MOST_BANDS: usize = 512;

impl Kernels {
    /// The transpose of each `rows` by `cols` matrix in `x`.
    ///
    /// # Errors
    /// If `x` is not made of such matrices, or the GPU fails.
    pub fn transpose(&self, x: View<'_>, rows: usize, cols: usize) -> Result<Array> {
        self.transpose_to(x, rows, cols, x.dtype())
    }

    pub(super) fn transpose_to(&self, x: View<'_>, rows: usize, cols: usize, dtype: DType) -> Result<Array> {
        let count = self.check("transpose").rows("x", x, &[rows, cols])?;
        let y = self.unwritten(dtype, &[x.len()])?;
        let grid = Grid::of(count * rows.div_ceil(WARP) * cols.div_ceil(WARP));
        // SAFETY: both operands are `count` matrices, and there is a block for each of their squares.
        unsafe { launch!(self, "transpose", grid, x.operand(), y.operand(), rows, cols) }?;
        Ok(y)
    }

    /// The sum of each column. With `normalised`, a matrix and a mean and a scale for each of its rows, each value is
    /// first multiplied by that matrix's normalised element.
    pub(super) fn column_sums(
        &self,
        values: View<'_>,
        cols: usize,
        normalised: Option<[View<'_>; 2]>,
        dtype: DType,
    ) -> Result<Array> {
        let rows = self.check("column_sums").rows("values", values, &[cols])?;
        if rows <= SHORT {
            return self.band_sums(values, cols, normalised, rows, dtype);
        }
        let bands =
            self.band_sums(values, cols, normalised, rows.div_ceil(MOST_BANDS).max(SHORT), DType::F32)?;
        self.band_sums(bands.view(), cols, None, bands.len() / cols, dtype)
    }

    /// A row of sums for each `band` rows.
    fn band_sums(
        &self,
        values: View<'_>,
        cols: usize,
        normalised: Option<[View<'_>; 2]>,
        band: usize,
        dtype: DType,
    ) -> Result<Array> {
        let (check, rows) = (self.check("column_sums"), values.len() / cols);
        let (mut x, mut moments) = (Operand::NONE, 0);
        if let Some([input, of_rows]) = normalised {
            check.shaped("x", input, &[rows, cols])?;
            check.exactly("moments", of_rows, DType::F32, &[rows, 2])?;
            (x, moments) = (input.operand(), of_rows.address);
        }
        let sums = self.unwritten(dtype, &[rows.div_ceil(band), cols])?;
        let grid = Grid::matrix(cols.div_ceil(WARP_COLUMNS), rows.div_ceil(band));
        // SAFETY: the inputs have `rows` rows, and the sums one for each row of the grid.
        unsafe {
            launch!(self, "column_sums", grid, values.operand(), x, moments, sums.operand(), rows, cols, band)
        }?;
        Ok(sums)
    }
}
