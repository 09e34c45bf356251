//! Rotary position embedding.

use candle_core::{Result, Tensor};

use super::simd::{Simd, vectorised, vectors};
use super::tensor::{Input, Output};
use super::view::{Matrix, MatrixMut};
use super::{Cpu, threads};
use crate::ops::rope::{Angles, Direction, Rope};

/// Rotates every head in rows that are positions from 0 on, and multiplies them by `scale`.
pub(super) fn rotate_rows(
    cpu: Cpu,
    angles: &Angles,
    direction: Direction,
    scale: f32,
    from: Matrix<'_>,
    mut to: MatrixMut<'_>,
) {
    vectorised!(cpu, |s| for position in 0..from.rows() {
        from.footprint().fetch_ahead_of(position);
        to.footprint().fetch_ahead_of(position);
        let ((cos, sin), from, mut to) = (angles.at(position), from.row(position), to.row(position));
        let half = cos.len();
        vectors!(s, half, |at| {
            let cos = s.read(cos, at) * s.splat(scale);
            let sin = s.read(sin, at) * s.splat(scale * direction.sign());
            for head in 0..from.len() / (2 * half) {
                let [start, middle, end] = [2 * head * half, (2 * head + 1) * half, (2 * head + 2) * half];
                let (x, y) = (s.read(from.range(start..middle), at), s.read(from.range(middle..end), at));
                s.write(to.range(start..middle), at, x * cos - y * sin);
                s.write(to.range(middle..end), at, y * cos + x * sin);
            }
        });
    });
}

pub fn rotate(cpu: Cpu, x: &Tensor, rope: &Rope, direction: Direction) -> Result<Tensor> {
    let len = x.dim(x.rank() - 2)?;
    let (angles, input) = (rope.angles(len), Input::new(x)?);
    let (threads, from) = (threads::count(x.elem_count() * threads::ELEMENT), input.matrix());
    Ok(Output::like(x).filled(|out| {
        threads::for_each(threads, out.bands(len), |(rows, out)| {
            rotate_rows(cpu, &angles, direction, 1.0, from.row_block(rows), out);
        });
    }))
}
