//! A queued matrix product, `C = alpha op(A) op(B) + beta C`, and the checks on the memory that it uses.

use std::ops::Range;

use half::{bf16, f16};

use super::product::{self, COLUMNS, ROWS};
use crate::finding::{Result, found};
use crate::gpu::{Actor, Footprint, Memory, Use};
use crate::simd::vectorised;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Element {
    F32,
    F16,
    Bf16,
}

impl Element {
    pub fn size(self) -> usize {
        if self == Self::F32 { 4 } else { 2 }
    }

    /// Gives each of `values` the element that is next in `bytes`.
    #[inline(always)]
    fn decode<'a>(self, bytes: &[u8], values: impl Iterator<Item = &'a mut f32>) {
        let halves = bytes.as_chunks().0;
        match self {
            Self::F32 => {
                values.zip(bytes.as_chunks().0).for_each(|(to, from)| *to = f32::from_le_bytes(*from))
            }
            Self::F16 => {
                values.zip(halves).for_each(|(to, from)| *to = f16::from_le_bytes(*from).to_f32_const())
            }
            Self::Bf16 => {
                values.zip(halves).for_each(|(to, from)| *to = bf16::from_le_bytes(*from).to_f32_const())
            }
        }
    }

    fn encode(self, values: &[f32], bytes: &mut [u8]) {
        let elements = bytes.chunks_exact_mut(self.size()).zip(values);
        match self {
            Self::F32 => elements.for_each(|(to, from)| to.copy_from_slice(&from.to_le_bytes())),
            Self::F16 => {
                elements.for_each(|(to, from)| to.copy_from_slice(&f16::from_f32(*from).to_le_bytes()))
            }
            Self::Bf16 => {
                elements.for_each(|(to, from)| to.copy_from_slice(&bf16::from_f32(*from).to_le_bytes()))
            }
        }
    }
}

/// A batch of column-major matrices, with the shape that they have in memory.
#[derive(Clone, Copy)]
pub(super) struct Matrix {
    pub address: u64,
    pub element: Element,
    pub rows: usize,
    pub columns: usize,
    pub leading: usize,
    /// From one of the batch to the next, in elements.
    pub stride: i64,
    /// Whether the product takes its transpose.
    pub transposed: bool,
}

impl Matrix {
    fn of_batch(self, batch: usize) -> Self {
        let offset = self.stride.wrapping_mul((batch * self.element.size()) as i64);
        Self { address: self.address.wrapping_add_signed(offset), ..self }
    }

    /// Where a column starts, from the first.
    fn offset(&self, column: usize) -> usize {
        column * self.leading * self.element.size()
    }

    /// From its first byte through its last.
    fn span(&self) -> usize {
        self.offset(self.columns - 1) + self.rows * self.element.size()
    }

    /// Its bytes, without the gaps that a long leading dimension leaves.
    fn ranges(self) -> impl Iterator<Item = Range<u64>> {
        let dense = self.leading == self.rows;
        let (count, length) =
            if dense { (1, self.span()) } else { (self.columns, self.rows * self.element.size()) };
        (0..count)
            .map(move |column| self.address + self.offset(column) as u64)
            .map(move |at| at..at + length as u64)
    }

    /// Checks that it may be read.
    fn read(self, memory: &mut Memory, used: &mut Footprint) -> Result {
        memory.check(self.address, self.span())?;
        for range in self.ranges() {
            memory.load(range.start, (range.end - range.start) as usize)?;
            used.insert(Use::Read, &range);
        }
        Ok(())
    }

    /// Copies up to `N` of its rows (or its columns, if `across`) from `first` on, side by side.
    #[inline(always)]
    fn pack<const N: usize>(&self, bytes: &[u8], across: bool, first: usize, panel: &mut [[f32; N]]) {
        let size = self.element.size();
        if across {
            for (lane, column) in (first..self.columns).take(N).enumerate() {
                self.element
                    .decode(&bytes[self.offset(column)..], panel.iter_mut().map(|step| &mut step[lane]));
            }
        } else {
            let length = (self.rows - first).min(N) * size;
            for (column, step) in panel.iter_mut().enumerate() {
                self.element.decode(&bytes[self.offset(column) + first * size..][..length], step.iter_mut());
            }
        }
    }
}

/// None of `c`'s dimensions is zero.
pub(crate) struct Gemm {
    pub(super) a: Matrix,
    pub(super) b: Matrix,
    pub(super) c: Matrix,
    pub(super) alpha: f32,
    pub(super) beta: f32,
    pub(super) batches: usize,
    /// The bits after the point that fp32 operands keep.
    pub(super) precision: u32,
    pub(super) workspace: Range<u64>,
}

impl Gemm {
    /// Computes the product, and returns the memory that it used.
    pub fn run(&self, actor: &Actor, memory: &mut Memory) -> Result<Footprint> {
        let depth = if self.a.transposed { self.a.rows } else { self.a.columns };
        // As in BLAS, an operand that is multiplied by zero is not read.
        let depth = if self.alpha == 0.0 { 0 } else { depth };
        let (mut used, mut outputs) = (Footprint::default(), Vec::new());
        for batch in 0..self.batches {
            for input in [self.a, self.b].into_iter().filter(|_| depth > 0) {
                input.of_batch(batch).read(memory, &mut used)?;
            }
        }
        for c in (0..self.batches).map(|batch| self.c.of_batch(batch)) {
            memory.check(c.address, c.span())?;
            for range in c.ranges() {
                if let Some((address, _)) = used.conflict(Use::Write, &range) {
                    return Err(found!(
                        ThreadRace,
                        "at {address:#x}, C overlaps A, B or another C of the batch"
                    ));
                }
                used.insert(Use::Write, &range);
            }
            outputs.push(c);
        }
        for (batch, c) in outputs.into_iter().enumerate() {
            if self.beta != 0.0 {
                c.read(memory, &mut used)?;
            }
            let sums = self.multiply(batch, depth, memory)?;
            self.finish(c, sums, memory)?;
        }
        if !self.workspace.is_empty() {
            memory.check(self.workspace.start, (self.workspace.end - self.workspace.start) as usize)?;
            memory.record(self.workspace.clone(), Use::Write, actor)?;
        }
        Ok(used)
    }

    /// `op(A) op(B)`, column by column.
    fn multiply(&self, batch: usize, depth: usize, memory: &mut Memory) -> Result<Vec<f32>> {
        let (a, b, Matrix { rows, columns, .. }) = (self.a.of_batch(batch), self.b.of_batch(batch), self.c);
        let mut sums = vec![0.0; rows * columns];
        if depth == 0 {
            return Ok(sums);
        }
        let mut right = vec![[0.0; COLUMNS]; columns.div_ceil(COLUMNS) * depth];
        let bytes = memory.peek(b.address, b.span())?;
        for (index, panel) in right.chunks_mut(depth).enumerate() {
            vectorised(
                #[inline(always)]
                || b.pack(bytes, !b.transposed, index * COLUMNS, panel),
            );
        }
        self.round(right.as_flattened_mut());
        let (bytes, mut left) = (memory.peek(a.address, a.span())?, vec![[0.0; ROWS]; depth]);
        for top in (0..rows).step_by(ROWS) {
            vectorised(
                #[inline(always)]
                || a.pack(bytes, a.transposed, top, &mut left),
            );
            self.round(left.as_flattened_mut());
            let height = ROWS.min(rows - top);
            for (right, sums) in right.chunks(depth).zip(sums.chunks_mut(COLUMNS * rows)) {
                for (column, tile) in sums.chunks_mut(rows).zip(product::tile(&left, right)) {
                    column[top..][..height].copy_from_slice(&tile[..height]);
                }
            }
        }
        Ok(sums)
    }

    fn round(&self, values: &mut [f32]) {
        let dropped = f32::MANTISSA_DIGITS - 1 - self.precision;
        if dropped > 0 && self.a.element == Element::F32 {
            for value in values.iter_mut().filter(|value| value.is_finite()) {
                *value = f32::from_bits((value.to_bits() + (1 << (dropped - 1))) >> dropped << dropped);
            }
        }
    }

    fn finish(&self, c: Matrix, mut sums: Vec<f32>, memory: &mut Memory) -> Result {
        let mut old = vec![0.0; c.rows];
        for (column, sums) in sums.chunks_mut(c.rows).enumerate() {
            let bytes = memory.store(c.address + c.offset(column) as u64, c.rows * c.element.size())?;
            if self.beta != 0.0 {
                c.element.decode(bytes, old.iter_mut());
            }
            sums.iter_mut().zip(&old).for_each(|(sum, old)| *sum = self.alpha * *sum + self.beta * old);
            c.element.encode(sums, bytes);
        }
        Ok(())
    }
}
