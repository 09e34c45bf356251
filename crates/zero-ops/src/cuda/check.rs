//! Checking an op's arguments. Kernels trust their lengths, so every view passes through here first.

use bytemuck::{Pod, Zeroable};
use zero_kernels::DType;

use super::{Error, Kernels, Result, View};

/// Ids or labels, as `rows.cuh` reads them.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Indices {
    address: u64,
    is_wide: u64,
}

impl Indices {
    pub fn of(view: View<'_>) -> Self {
        Self { address: view.address, is_wide: u64::from(view.dtype() == DType::I64) }
    }
}

/// The sequences' length and their documents, as `documents.cuh` reads them.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Documents {
    bounds: u64,
    len: u64,
}

#[derive(Clone, Copy)]
pub(super) struct Check<'a> {
    kernels: &'a Kernels,
    op: &'static str,
}

impl Kernels {
    pub(super) fn check(&self, op: &'static str) -> Check<'_> {
        Check { kernels: self, op }
    }
}

impl Check<'_> {
    pub fn that(self, holds: bool, problem: impl FnOnce() -> String) -> Result<()> {
        if holds { Ok(()) } else { Err(Error::Argument { op: self.op, problem: problem() }) }
    }

    fn holds(self, name: &str, view: View<'_>, dtypes: &[DType]) -> Result<usize> {
        self.that(view.stream == self.kernels.stream(), || format!("`{name}` belongs to another stream"))?;
        self.that(dtypes.contains(&view.dtype()), || {
            let names: Vec<_> = dtypes.iter().map(|dtype| dtype.name()).collect();
            format!("`{name}` holds {}, but must hold {}", view.dtype(), names.join(" or "))
        })?;
        self.that(!view.is_empty(), || format!("`{name}` is empty"))?;
        Ok(view.len())
    }

    /// The number of elements in a view of floats.
    pub fn floats(self, name: &str, view: View<'_>) -> Result<usize> {
        self.holds(name, view, &[DType::F32, DType::BF16, DType::F16])
    }

    pub fn float_dtype(self, dtype: DType) -> Result<DType> {
        self.that(dtype.is_trainable(), || format!("the result cannot be {dtype}; use fp32, bf16 or fp16"))?;
        Ok(dtype)
    }

    /// The number of rows of shape `dims` that a view of floats is made of.
    pub fn rows(self, name: &str, view: View<'_>, dims: &[usize]) -> Result<usize> {
        let len = self.floats(name, view)?;
        self.that(len.is_multiple_of(product(dims)), || {
            format!("`{name}` has {len} elements, which are not whole rows of {dims:?}")
        })?;
        Ok(len / product(dims))
    }

    /// Floats of any dtype in the shape `dims`.
    pub fn shaped(self, name: &str, view: View<'_>, dims: &[usize]) -> Result<()> {
        self.floats(name, view)?;
        self.exactly(name, view, view.dtype(), dims)
    }

    /// Elements of `dtype` in the shape `dims`.
    pub fn exactly(self, name: &str, view: View<'_>, dtype: DType, dims: &[usize]) -> Result<()> {
        let len = self.holds(name, view, &[dtype])?;
        self.that(len == product(dims), || format!("`{name}` has {len} elements, but must be {dims:?}"))
    }

    /// The number of ids or labels.
    pub fn indices(self, name: &str, view: View<'_>) -> Result<usize> {
        self.holds(name, view, &[DType::U32, DType::I64])
    }

    pub fn documents(self, bounds: Option<View<'_>>, batch: usize, len: usize) -> Result<Documents> {
        self.narrow("the number of positions", batch * len)?;
        bounds.map(|bounds| self.exactly("documents", bounds, DType::U32, &[batch, len, 2])).transpose()?;
        Ok(Documents { bounds: bounds.map_or(0, |bounds| bounds.address), len: len as u64 })
    }

    /// A count that a kernel keeps in 32 bits, signed or not.
    pub fn narrow(self, what: &str, count: usize) -> Result<u32> {
        self.that(i32::try_from(count).is_ok(), || format!("{what} is {count}, but must be below 2^31"))?;
        Ok(count as u32)
    }
}

/// No view is as long as a product that saturates.
fn product(dims: &[usize]) -> usize {
    dims.iter().fold(1, |product, &dim| product.saturating_mul(dim))
}
