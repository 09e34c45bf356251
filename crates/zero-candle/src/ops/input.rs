//! A tensor's elements, as the kernels read them.

use std::ops::Range;

use candle_core::backend::BackendStorage;
use candle_core::{Result, Storage, StorageRef, Tensor, bail};

/// A tensor's elements in row-major order, copied only if the tensor is not contiguous.
pub(super) struct Input<'a> {
    storage: StorageRef<'a>,
    gathered: Option<Storage>,
    range: Range<usize>,
}

impl<'a> Input<'a> {
    /// Reads a tensor that is not empty.
    pub fn new(tensor: &'a Tensor) -> Result<Self> {
        let ((storage, layout), dtype) = (tensor.storage_and_layout(), tensor.dtype());
        if storage.dtype() != dtype {
            bail!(
                "a weight of shape {:?} was used while it is not gathered; use it only in its own unit's forward",
                tensor.dims()
            );
        }
        if let Some((start, end)) = layout.contiguous_offsets() {
            return Ok(Self { storage, gathered: None, range: start..end });
        }
        let gathered = match &*storage {
            Storage::Cpu(values) => Storage::Cpu(values.to_dtype(layout, dtype)?),
            Storage::Cuda(values) => Storage::Cuda(values.to_dtype(layout, dtype)?),
            Storage::Metal(values) => Storage::Metal(values.to_dtype(layout, dtype)?),
        };
        Ok(Self { storage, gathered: Some(gathered), range: 0..tensor.elem_count() })
    }

    /// The storage, and where in it the elements are.
    pub fn elements(&self) -> (&Storage, Range<usize>) {
        (self.gathered.as_ref().unwrap_or(&self.storage), self.range.clone())
    }
}

/// Rebinds each name, a `&Tensor` or an `Option` of one, to what the method `$view` makes of its [`Input`].
macro_rules! read {
    ($view:ident: $($name:ident),* $(; $($optional:ident),*)?) => {
        $(
            let $name = $crate::ops::input::Input::new($name)?;
            let $name = $name.$view();
        )*
        $($(
            let $optional = $optional.map($crate::ops::input::Input::new).transpose()?;
            let $optional = $optional.as_ref().map($crate::ops::input::Input::$view);
        )*)?
    };
}
pub(super) use read;
