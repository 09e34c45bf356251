//! Dropout.
#![allow(unsafe_code, reason = "outputs are not cleared first")]

use zero_device::{Buffer, DType, Slice};

use super::error::rows_of;
use super::output::Output;
use super::simd::{Simd, vectorised, vectors};
use super::{Cpu, Result, threads};
use crate::Mask;
use zero_kernels::blocks;

impl Cpu {
    /// Masks and rescales `x` into a buffer of `dtype`. Applied to a gradient, it is its own backward.
    pub fn dropout(self, x: Slice<'_>, mask: Mask, dtype: DType) -> Result<Buffer> {
        rows_of("x", x, 1)?;
        // SAFETY: the parts cover it, and every vector of each is written.
        let (mut out, column_keys) = (unsafe { Output::new(1, x.len(), dtype) }?, mask.column_keys());
        let threads = threads::count(x.len() * threads::ELEMENT);
        let parts = out.flat().matrix(1).bands(x.len().div_ceil(threads).next_multiple_of(Mask::WIDTH));
        threads::for_each(threads, parts, |(part, mut out)| {
            let (mut out, column_keys) = (out.flat(), &column_keys);
            let (threshold, factor) = (mask.threshold(), mask.factor());
            vectorised!(self, |s| for row in blocks(part.len(), Mask::WIDTH) {
                let row_keys = mask.row_keys((part.start + row.start) / Mask::WIDTH);
                let mut factors = [0.0; Mask::WIDTH];
                for (kept, (&first, &second)) in
                    factors.iter_mut().zip(column_keys[0].iter().zip(&column_keys[1]))
                {
                    *kept = if Mask::draw(row_keys, [first, second]) >= threshold { factor } else { 0.0 };
                }
                let (x, mut out) = (x.range(part.start + row.start..part.start + row.end), out.range(row));
                vectors!(s, x.len(), |at| {
                    s.write(&mut out, at, s.read(x, at) * s.read(&factors[..], at));
                });
            });
        });
        Ok(out.finish())
    }
}
