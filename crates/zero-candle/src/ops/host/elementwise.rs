//! Kernels in which each result depends on one element of each argument.

use candle_core::{DType, Result, Tensor};

use super::simd::{Simd, vectorised, vectors};
use super::tensor::{Input, Output};
use super::view::{Matrix, MatrixMut, Slice, SliceMut};
use super::{Cpu, threads};

/// Copies rows, rounding them to `to`'s dtype.
pub(super) fn copy(cpu: Cpu, from: Matrix<'_>, mut to: MatrixMut<'_>) {
    vectorised!(cpu, |s| for row in 0..from.rows() {
        from.footprint().fetch_ahead_of(row);
        to.footprint().fetch_ahead_of(row);
        let (from, mut to) = (from.row(row), to.row(row));
        vectors!(s, from.len(), |at| {
            s.write(&mut to, at, s.read(from, at));
        });
    });
}

/// Multiplies by `factor` in place.
pub(super) fn scale(cpu: Cpu, values: &mut [f32], factor: f32) {
    vectorised!(cpu, |s| vectors!(s, values.len(), |at| {
        let scaled = s.read(&*values, at) * s.splat(factor);
        s.write(&mut *values, at, scaled);
    }));
}

/// Adds `terms` in place.
pub(super) fn add_to(cpu: Cpu, sums: &mut [f32], terms: &[f32]) {
    vectorised!(cpu, |s| vectors!(s, sums.len(), |at| {
        let sum = s.read(&*sums, at) + s.read(terms, at);
        s.write(&mut *sums, at, sum);
    }));
}

/// Runs `kernel` on matching parts of `inputs` and of a new tensor of their shape.
fn map<const N: usize>(
    inputs: [&Tensor; N],
    dtype: DType,
    kernel: impl Fn([Slice<'_>; N], SliceMut<'_>) + Sync,
) -> Result<Tensor> {
    let mut out = Output::new(inputs[0].shape(), dtype);
    let inputs = inputs.into_iter().map(Input::new).collect::<Result<Vec<_>>>()?;
    let inputs: [_; N] = std::array::from_fn(|index| inputs[index].flat());
    threads::for_bands(out.flat().matrix(1), |part, mut out| {
        kernel(inputs.map(|input| input.range(part.clone())), out.flat());
    });
    Ok(out.finish())
}

/// A new tensor of `dtype`, in which each vector is `result` of the vectors of the named tensors.
macro_rules! map {
    ($cpu:expr, $dtype:expr, |$s:ident, $($input:ident),+| $result:expr) => {
        map([$($input),+], $dtype, |[$($input),+], mut out| {
            vectorised!($cpu, |$s| vectors!($s, out.as_slice().len(), |at| {
                $(let $input = $s.read($input, at);)+
                $s.write(&mut out, at, $result);
            }))
        })
    };
}

pub fn cast(cpu: Cpu, x: &Tensor, dtype: DType) -> Result<Tensor> {
    map!(cpu, dtype, |s, x| x)
}

pub fn add(cpu: Cpu, a: &Tensor, b: &Tensor) -> Result<Tensor> {
    map!(cpu, a.dtype(), |s, a, b| a + b)
}

/// `value` where `test` is positive or NaN, and zero elsewhere.
pub fn where_positive(cpu: Cpu, test: &Tensor, value: &Tensor) -> Result<Tensor> {
    map!(cpu, value.dtype(), |s, test, value| s.where_positive(test, value))
}

#[inline(always)]
fn sigmoid<S: Simd>(s: S, x: S::V) -> S::V {
    s.splat(1.0) / (s.splat(1.0) + s.exp(s.splat(0.0) - x))
}

pub fn swiglu(cpu: Cpu, gate: &Tensor, up: &Tensor) -> Result<Tensor> {
    map!(cpu, gate.dtype(), |s, gate, up| gate * sigmoid(s, gate) * up)
}

/// The gradients of `gate` and `up`.
pub fn swiglu_backward(cpu: Cpu, gate: &Tensor, up: &Tensor, dy: &Tensor) -> Result<[Tensor; 2]> {
    let (mut d_gate, mut d_up) = (Output::like(gate), Output::like(up));
    let (gate, up, dy) = (Input::new(gate)?, Input::new(up)?, Input::new(dy)?);
    let inputs = [gate.flat(), up.flat(), dy.flat()];
    let threads = threads::count(inputs[0].len() * threads::ELEMENT);
    let part = inputs[0].len().div_ceil(threads);
    let parts = d_gate.flat().matrix(1).bands(part).zip(d_up.flat().matrix(1).bands(part));
    threads::for_each(threads, parts, |((part, mut d_gate), (_, mut d_up))| {
        let [gate, up, dy] = inputs.map(|input| input.range(part.clone()));
        let (mut d_gate, mut d_up) = (d_gate.flat(), d_up.flat());
        vectorised!(cpu, |s| vectors!(s, gate.len(), |at| {
            let (gate, up, dy) = (s.read(gate, at), s.read(up, at), s.read(dy, at));
            let (sigmoid, one) = (sigmoid(s, gate), s.splat(1.0));
            let gated = dy * sigmoid;
            s.write(&mut d_gate, at, gated * up * s.mul_add(gate, one - sigmoid, one));
            s.write(&mut d_up, at, gated * gate);
        }));
    });
    Ok([d_gate.finish(), d_up.finish()])
}
