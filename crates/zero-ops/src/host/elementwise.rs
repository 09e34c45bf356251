//! Kernels in which each result depends on one element of each argument.
#![allow(unsafe_code, reason = "outputs are not cleared first")]

use zero_device::{Buffer, DType, Slice};

use super::error::matrix;
use super::output::Output;
use super::simd::{Simd, vectorised, vectors};
use super::target::{MatrixMut, Target};
use super::view::Matrix;
use super::{Cpu, Result, threads};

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

/// Checks that the named arguments are floats of one length.
pub(super) fn alike<const N: usize>(names: [&str; N], inputs: [Slice<'_>; N]) -> Result<()> {
    names
        .into_iter()
        .zip(inputs)
        .try_for_each(|(name, input)| matrix(name, input, inputs[0].len(), 1).map(drop))
}

/// Runs `kernel` on matching parts of `inputs` and of a new buffer of their length.
pub(super) fn map_parts<const N: usize>(
    names: [&str; N],
    inputs: [Slice<'_>; N],
    dtype: DType,
    kernel: impl Fn([Slice<'_>; N], Target<'_>) + Sync,
) -> Result<Buffer> {
    alike(names, inputs)?;
    // SAFETY: the bands cover it, and `map!`, the only kernel, writes every vector of each.
    unsafe { Output::new(inputs[0].len(), 1, dtype) }?.filled(|out| {
        threads::for_bands(out, |part, mut out| {
            kernel(inputs.map(|input| input.range(part.clone())), out.flat());
            Ok(())
        })
    })
}

/// A new buffer of `dtype`, in which each vector is `result` of the vectors of the named slices.
macro_rules! map {
    ($cpu:expr, $dtype:expr, |$s:ident, $($input:ident),+| $result:expr) => {
        map_parts([$(stringify!($input)),+], [$($input),+], $dtype, |[$($input),+], mut out| {
            vectorised!($cpu, |$s| vectors!($s, out.len(), |at| {
                $(let $input = $s.read($input, at);)+
                $s.write(&mut out, at, $result);
            }))
        })
    };
}
pub(super) use map;

#[inline(always)]
pub(super) fn sigmoid<S: Simd>(s: S, x: S::V) -> S::V {
    s.splat(1.0) / (s.splat(1.0) + s.exp(s.splat(0.0) - x))
}

/// Element-wise ops. Their arguments have one length.
impl Cpu {
    /// `x` rounded to nearest even in `dtype`.
    pub fn cast(self, x: Slice<'_>, dtype: DType) -> Result<Buffer> {
        map!(self, dtype, |s, x| x)
    }

    /// `a + b`, in `a`'s dtype.
    pub fn add(self, a: Slice<'_>, b: Slice<'_>) -> Result<Buffer> {
        map!(self, a.dtype(), |s, a, b| a + b)
    }

    /// `value` where `test` is positive or NaN, and zero elsewhere: ReLU and its gradient.
    pub fn where_positive(self, test: Slice<'_>, value: Slice<'_>) -> Result<Buffer> {
        map!(self, value.dtype(), |s, test, value| s.where_positive(test, value))
    }

    /// `silu(gate) * up`, in `gate`'s dtype.
    pub fn swiglu(self, gate: Slice<'_>, up: Slice<'_>) -> Result<Buffer> {
        map!(self, gate.dtype(), |s, gate, up| gate * sigmoid(s, gate) * up)
    }

    /// The gradients of `gate` and `up`.
    pub fn swiglu_backward(self, gate: Slice<'_>, up: Slice<'_>, dy: Slice<'_>) -> Result<[Buffer; 2]> {
        let inputs = [gate, up, dy];
        alike(["gate", "up", "dy"], inputs)?;
        // SAFETY: the parts cover both, and every vector of each is written.
        let (mut d_gate, mut d_up) = unsafe { (Output::row_like(gate)?, Output::row_like(up)?) };
        let threads = threads::count(gate.len() * threads::ELEMENT);
        let part = gate.len().div_ceil(threads);
        let parts = d_gate.flat().matrix(1).bands(part).zip(d_up.flat().matrix(1).bands(part));
        threads::for_each(threads, parts, |((part, mut d_gate), (_, mut d_up))| {
            let [gate, up, dy] = inputs.map(|input| input.range(part.clone()));
            let (mut d_gate, mut d_up) = (d_gate.flat(), d_up.flat());
            vectorised!(self, |s| vectors!(s, gate.len(), |at| {
                let (gate, up, dy) = (s.read(gate, at), s.read(up, at), s.read(dy, at));
                let (sigmoid, one) = (sigmoid(s, gate), s.splat(1.0));
                let gated = dy * sigmoid;
                s.write(&mut d_gate, at, gated * up * s.mul_add(gate, one - sigmoid, one));
                s.write(&mut d_up, at, gated * gate);
            }));
        });
        Ok([d_gate.finish(), d_up.finish()])
    }
}
