//! Rotary position embedding.

use bytemuck::{Pod, Zeroable};

use super::kernels::{Grid, launch};
use super::{Array, Kernels, Result, View};

/// The pairs of a head that one launch rotates.
const PAIRS: usize = 128;

/// `Frequencies` in `rope.cu`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Frequencies {
    first: u32,
    count: u32,
    values: [f32; PAIRS],
}

/// Rotates element `i` of a head with element `i + head_dim / 2`, by the position times frequency `i`.
#[derive(Clone, Copy, Debug)]
pub struct Rotation<'a> {
    frequencies: &'a [f32],
    len: usize,
    heads: usize,
    documents: Option<View<'a>>,
    back: bool,
}

impl<'a> Rotation<'a> {
    /// For values of `[batch, len, heads, head_dim]`, with a frequency for each pair of a head.
    pub fn new(frequencies: &'a [f32], len: usize, heads: usize) -> Self {
        Self { frequencies, len, heads, documents: None, back: false }
    }

    /// Counts positions from the start of each [document](super::Attention::documents).
    #[must_use]
    pub fn documents(self, documents: Option<View<'a>>) -> Self {
        Self { documents, ..self }
    }

    /// Whether it rotates the other way, as gradients do.
    #[must_use]
    pub fn back(self, back: bool) -> Self {
        Self { back, ..self }
    }
}

impl Kernels {
    /// `x`, rotated.
    ///
    /// # Errors
    /// If the lengths do not fit, or the GPU fails.
    pub fn rope(&self, x: View<'_>, op: &Rotation<'_>) -> Result<Array> {
        let (check, half) = (self.check("rope"), op.frequencies.len());
        let batch = check.rows("x", x, &[op.len, op.heads, 2 * half])?;
        let documents = check.documents(op.documents, batch, op.len)?;
        check.narrow("a position's width", op.heads * 2 * half)?;
        let y = self.unwritten(x.dtype(), &[x.len()])?;
        let (grid, heads, sign) =
            (Grid::of(batch * op.len), op.heads as u32, if op.back { -1f32 } else { 1.0 });
        for (index, some) in op.frequencies.chunks(PAIRS).enumerate() {
            let mut pairs =
                Frequencies { first: (index * PAIRS) as u32, count: some.len() as u32, values: [0.0; PAIRS] };
            pairs.values[..some.len()].copy_from_slice(some);
            // SAFETY: `x`, `y` and the documents have a position for each block, and these pairs lie inside a head.
            unsafe {
                launch!(
                    self,
                    "rope",
                    grid,
                    x.operand(),
                    y.operand(),
                    heads,
                    half as u32,
                    sign,
                    documents,
                    pairs
                )
            }?;
        }
        Ok(y)
    }
}
