//! Rotary position embedding.
#![allow(unsafe_code, reason = "outputs are not cleared first")]

use zero_device::{Buffer, Slice};

use super::error::{require, rows_of};
use super::output::Output;
use super::simd::{Simd, vectorised, vectors};
use super::target::MatrixMut;
use super::view::Matrix;
use super::{Cpu, Result, threads};

/// A row of cosines and a row of sines for each position. Element `i` of a head is rotated with element
/// `i + head_dim / 2`, by the position times frequency `i`.
#[derive(Clone, Debug, Default)]
pub struct Angles {
    half: usize,
    cos: Vec<f32>,
    sin: Vec<f32>,
}

impl Angles {
    /// The angles of `len` positions, with one frequency for each pair of a head's elements.
    pub fn new(frequencies: &[f32], len: usize) -> Self {
        // The product is rounded to fp32, as it was when the models were trained.
        let row = |position: usize| frequencies.iter().map(move |frequency| position as f32 * frequency);
        let (sin, cos) = (0..len).flat_map(row).map(f32::sin_cos).unzip();
        Self { half: frequencies.len(), cos, sin }
    }

    /// The number of positions.
    pub fn positions(&self) -> usize {
        self.cos.len() / self.half.max(1)
    }

    /// The cosines and the sines, each `[positions, head_dim / 2]`.
    pub fn tables(&self) -> [&[f32]; 2] {
        [&self.cos, &self.sin]
    }

    /// Checks that they cover `len` positions of heads of `dim`.
    pub(super) fn cover(&self, len: usize, dim: usize) -> Result<()> {
        let (positions, own) = (self.positions(), 2 * self.half);
        require!(
            (1..=positions).contains(&len) && own == dim,
            "the angles are for {positions} positions of heads of {own}, but there are {len} of {dim}"
        );
        Ok(())
    }

    #[inline(always)]
    fn at(&self, position: usize) -> (&[f32], &[f32]) {
        (&self.cos[position * self.half..][..self.half], &self.sin[position * self.half..][..self.half])
    }
}

/// Which way a rope rotates.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// For values.
    Forward,
    /// For their gradients.
    Back,
}

impl Direction {
    /// What the sines are multiplied by.
    pub fn sign(self) -> f32 {
        match self {
            Self::Forward => 1.0,
            Self::Back => -1.0,
        }
    }
}

/// Rotates every head in the rows of one sequence. Positions count from each document's start.
pub(super) fn rotate_rows(
    cpu: Cpu,
    angles: &Angles,
    documents: Option<&[[u32; 2]]>,
    direction: Direction,
    from: Matrix<'_>,
    mut to: MatrixMut<'_>,
) {
    vectorised!(cpu, |s| for row in 0..from.rows() {
        from.footprint().fetch_ahead_of(row);
        to.footprint().fetch_ahead_of(row);
        let position = row - documents.map_or(0, |bounds| bounds[row][0] as usize);
        let ((cos, sin), from, mut to) = (angles.at(position), from.row(row), to.row(row));
        let half = cos.len();
        vectors!(s, half, |at| {
            let (cos, sin) = (s.read(cos, at), s.read(sin, at) * s.splat(direction.sign()));
            for head in 0..from.len() / (2 * half) {
                let [start, middle, end] = [2 * head * half, (2 * head + 1) * half, (2 * head + 2) * half];
                let (x, y) = (s.read(from.range(start..middle), at), s.read(from.range(middle..end), at));
                s.write(to.range(start..middle), at, x * cos - y * sin);
                s.write(to.range(middle..end), at, y * cos + x * sin);
            }
        });
    });
}

impl Cpu {
    /// Rotates each head of `x`, `[batch, len, heads * head_dim]`, by its position.
    pub fn rope(
        self,
        x: Slice<'_>,
        len: usize,
        heads: usize,
        angles: &Angles,
        direction: Direction,
    ) -> Result<Buffer> {
        let from = rows_of("x", x, heads.saturating_mul(2 * angles.half))?;
        angles.cover(len, 2 * angles.half)?;
        require!(
            from.rows().is_multiple_of(len),
            "`x` has {} positions, but needs sequences of {len}",
            from.rows()
        );
        // SAFETY: the bands cover it, and its rows are whole heads, of which both halves are written.
        let mut out = unsafe { Output::like(from) }?;
        threads::for_each(
            threads::count(x.len() * threads::ELEMENT),
            out.matrix().bands(len),
            |(rows, out)| {
                rotate_rows(self, angles, None, direction, from.row_block(rows), out);
            },
        );
        Ok(out.finish())
    }
}
