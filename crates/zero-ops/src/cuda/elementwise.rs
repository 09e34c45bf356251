//! Ops in which each result depends on one element of each argument.

use bytemuck::{Pod, Zeroable};
use zero_kernels::DType;
use zero_kernels::cuda::{Operand, TILE};

use super::kernels::{Grid, launch};
use super::{Array, Kernels, Result, View};
use crate::{Gelu, Mask};

/// `Map` in `elementwise.cu`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Map {
    from: [Operand; 3],
    to: [Operand; 2],
    scalar: Operand,
    len: usize,
}

/// `Mask` in `dropout.cuh`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Hash {
    seed: u64,
    threshold: u32,
    factor: f32,
}

impl Hash {
    pub fn of(mask: Option<Mask>) -> Self {
        match mask {
            Some(mask) => Self { seed: mask.seed(), threshold: mask.threshold(), factor: mask.factor() },
            None => Self { seed: 0, threshold: 0, factor: 1.0 },
        }
    }
}

/// Each of these fails if its arguments differ in length, or the GPU does. They may differ in dtype.
impl Kernels {
    /// `x` rounded to `dtype`.
    pub fn cast(&self, x: View<'_>, dtype: DType) -> Result<Array> {
        self.map_one("scale", &[("x", x)], None, dtype)
    }

    /// `x` times the one element of `factor`, rounded to `dtype`.
    pub fn scale(&self, x: View<'_>, factor: View<'_>, dtype: DType) -> Result<Array> {
        self.map_one("scale", &[("x", x)], Some(factor), dtype)
    }

    /// `a + b`, in `a`'s dtype.
    pub fn add(&self, a: View<'_>, b: View<'_>) -> Result<Array> {
        self.map_one("add", &[("a", a), ("b", b)], None, a.dtype())
    }

    /// `values`, with zero where `test` is zero or less: ReLU, and its gradient.
    pub fn where_positive(&self, test: View<'_>, values: View<'_>) -> Result<Array> {
        self.map_one("where_positive", &[("test", test), ("values", values)], None, values.dtype())
    }

    /// `silu(gate) * up`.
    pub fn swiglu(&self, gate: View<'_>, up: View<'_>) -> Result<Array> {
        self.map_one("swiglu", &[("gate", gate), ("up", up)], None, gate.dtype())
    }

    /// The gradients of `gate` and `up`.
    pub fn swiglu_backward(&self, gate: View<'_>, up: View<'_>, dy: View<'_>) -> Result<[Array; 2]> {
        self.map(
            "swiglu_backward",
            &[("gate", gate), ("up", up), ("dy", dy)],
            None,
            [gate.dtype(), up.dtype()],
        )
    }

    /// GELU.
    pub fn gelu(&self, x: View<'_>, form: Gelu) -> Result<Array> {
        let kernel = match form {
            Gelu::Erf => "gelu",
            Gelu::Tanh => "tanh_gelu",
        };
        self.map_one(kernel, &[("x", x)], None, x.dtype())
    }

    /// The gradient of `x`.
    pub fn gelu_backward(&self, x: View<'_>, dy: View<'_>, form: Gelu) -> Result<Array> {
        let kernel = match form {
            Gelu::Erf => "gelu_backward",
            Gelu::Tanh => "tanh_gelu_backward",
        };
        self.map_one(kernel, &[("x", x), ("dy", dy)], None, x.dtype())
    }

    /// The sum of `(x - target)²`, as one fp32 element.
    pub fn squared_error(&self, x: View<'_>, target: View<'_>) -> Result<Array> {
        let squares =
            self.map_one("squared_difference", &[("x", x), ("target", target)], None, DType::F32)?;
        self.column_sums(squares.view(), 1, None, DType::F32)
    }

    /// The gradient of `x`, where the one element of `upstream` is the sum's.
    pub fn squared_error_backward(&self, x: View<'_>, target: View<'_>, upstream: View<'_>) -> Result<Array> {
        self.map_one("squared_error_backward", &[("x", x), ("target", target)], Some(upstream), x.dtype())
    }

    /// `x` masked and rescaled, as on the host. It is its own backward.
    pub fn dropout(&self, x: View<'_>, mask: Mask) -> Result<Array> {
        let len = self.check("dropout").floats("x", x)?;
        let (y, grid) = (self.unwritten(x.dtype(), &[len])?, Grid::of(len.div_ceil(TILE)));
        // SAFETY: both operands have `len` elements.
        unsafe { launch!(self, "dropout", grid, x.operand(), y.operand(), len, Hash::of(Some(mask))) }?;
        Ok(y)
    }

    fn map_one(
        &self,
        kernel: &'static str,
        from: &[(&str, View<'_>)],
        scalar: Option<View<'_>>,
        dtype: DType,
    ) -> Result<Array> {
        self.map(kernel, from, scalar, [dtype]).map(|[y]| y)
    }

    /// `from` and `dtypes` have an entry for each of the kernel's inputs and outputs.
    fn map<const N: usize>(
        &self,
        kernel: &'static str,
        from: &[(&str, View<'_>)],
        scalar: Option<View<'_>>,
        dtypes: [DType; N],
    ) -> Result<[Array; N]> {
        let (check, len) = (self.check(kernel), from[0].1.len());
        let mut arguments = Map { len, ..Zeroable::zeroed() };
        for (operand, &(name, view)) in arguments.from.iter_mut().zip(from) {
            check.shaped(name, view, &[len])?;
            *operand = view.operand();
        }
        if let Some(scalar) = scalar {
            check.shaped("the scalar", scalar, &[1])?;
            arguments.scalar = scalar.operand();
        }
        let mut results = Vec::with_capacity(N);
        for (operand, dtype) in arguments.to.iter_mut().zip(dtypes) {
            let result = self.unwritten(check.float_dtype(dtype)?, &[len])?;
            *operand = result.operand();
            results.push(result);
        }
        // SAFETY: every operand has `len` elements, and the scalar one.
        unsafe { launch!(self, kernel, Grid::of(len.div_ceil(TILE)), arguments) }?;
        Ok(results.try_into().expect("no kernel has more than two outputs"))
    }
}
