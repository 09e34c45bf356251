//! Checks on arguments. Kernels trust what has passed them.

use candle_core::{DType, Device, Result, Tensor, bail};

pub(super) fn is_supported(dtype: DType) -> bool {
    matches!(dtype, DType::F32 | DType::BF16 | DType::F16)
}

/// Checks the arguments of the op with this name.
#[derive(Clone, Copy)]
pub(super) struct Check<'a> {
    op: &'static str,
    name: &'static str,
    first: &'a Tensor,
}

impl<'a> Check<'a> {
    /// Checks the first argument, with which the others are compared.
    pub fn new(op: &'static str, name: &'static str, first: &'a Tensor) -> Result<Self> {
        let check = Self { op, name, first };
        check.float(name, first)?;
        Ok(check)
    }

    /// Any supported dtype, on the first argument's device.
    pub fn float(self, name: &str, tensor: &Tensor) -> Result<()> {
        let Self { op, name: first_name, first } = self;
        if !is_supported(tensor.dtype()) {
            bail!("{op}: `{name}` is {}; cast it to f32, bf16 or f16", tensor.dtype().as_str());
        }
        if !tensor.device().same_device(first.device()) {
            let (here, there) = (tensor.device().location(), first.device().location());
            bail!(
                "{op}: `{name}` is on {here:?} but `{first_name}` is on {there:?}; move them to one device"
            );
        }
        Ok(())
    }

    /// The first argument's dtype and device.
    pub fn alike(self, name: &str, tensor: &Tensor) -> Result<()> {
        self.float(name, tensor)?;
        let (op, first_name, dtype, first) = (self.op, self.name, tensor.dtype(), self.first.dtype());
        if dtype != first {
            let (dtype, first) = (dtype.as_str(), first.as_str());
            bail!("{op}: `{first_name}` is {first} but `{name}` is {dtype}; convert one with `ops::cast`");
        }
        Ok(())
    }

    /// A supported dtype and exactly these dimensions.
    pub fn shaped(self, name: &str, tensor: &Tensor, dims: &[usize]) -> Result<()> {
        self.float(name, tensor)?;
        if tensor.dims() != dims {
            bail!(
                "{}: `{name}` has shape {:?}, but the other arguments need {dims:?}",
                self.op,
                tensor.dims()
            );
        }
        Ok(())
    }

    /// The first argument's last dimension, which may not be empty.
    pub fn width(self) -> Result<usize> {
        match self.first.dims() {
            [.., width] if *width > 0 => Ok(*width),
            dims => bail!(
                "{}: `{}` has shape {dims:?}, but needs a last dimension of at least 1",
                self.op,
                self.name
            ),
        }
    }

    /// The rows of a matrix whose columns match the first argument's last dimension.
    pub fn rows(self, name: &str, matrix: &Tensor) -> Result<usize> {
        self.float(name, matrix)?;
        let width = self.width()?;
        match *matrix.dims() {
            [rows, cols] if rows > 0 && cols == width => Ok(rows),
            _ => bail!(
                "{}: `{name}` has shape {:?}, but `{}` of shape {:?} needs [n, {width}] with n at least 1",
                self.op,
                matrix.dims(),
                self.name,
                self.first.dims()
            ),
        }
    }

    /// Flattens indices below `count` onto the first argument's device.
    ///
    /// Their values are checked unless they are on a GPU and stay there: reading them back would stall it.
    pub fn indices(self, name: &str, indices: &Tensor, count: usize, ignored: Option<i64>) -> Result<Tensor> {
        let op = self.op;
        if !matches!(indices.dtype(), DType::U32 | DType::I64) {
            bail!("{op}: `{name}` is {}; cast it to i64 or u32", indices.dtype().as_str());
        }
        if indices.elem_count() == 0 {
            return Tensor::zeros(0, DType::I64, self.first.device());
        }
        let flat = indices.detach().flatten_all()?.contiguous()?;
        if flat.device().is_cpu() || self.first.device().is_cpu() {
            let allowed =
                |&index: &i64| Some(index) == ignored || usize::try_from(index).is_ok_and(|i| i < count);
            if let Some((at, index)) = flat
                .to_device(&Device::Cpu)?
                .to_dtype(DType::I64)?
                .to_vec1::<i64>()?
                .iter()
                .enumerate()
                .find(|(_, index)| !allowed(index))
            {
                let or = ignored.map(|ignored| format!(", or {ignored} to ignore it")).unwrap_or_default();
                bail!("{op}: element {at} of `{name}` is {index}, but must be from 0 to {}{or}", count - 1);
            }
        }
        flat.to_device(self.first.device())
    }
}
