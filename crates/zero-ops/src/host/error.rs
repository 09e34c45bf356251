//! What an op refuses, and the checks that its kernel then trusts.

use zero_device::Slice;

use super::view::Matrix;

/// A result with the host ops' [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why an op gave no result.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An argument's length or values do not fit the op.
    #[error("{0}")]
    Argument(String),
    /// Memory ran out, or an argument's dtype has no arithmetic.
    #[error(transparent)]
    Device(#[from] zero_device::Error),
}

/// Returns an [`Error::Argument`] unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)*) => {
        if !$condition {
            return Err($crate::host::Error::Argument(format!($($message)*)));
        }
    };
}
pub(super) use require;

/// The argument `name` as one or more rows of `cols` floats.
pub(super) fn rows_of<'a>(name: &str, values: Slice<'a>, cols: usize) -> Result<Matrix<'a>> {
    if !values.dtype().is_trainable() {
        return Err(zero_device::Error::NoArithmetic(values.dtype()).into());
    }
    let len = values.len();
    require!(
        len > 0 && len.is_multiple_of(cols),
        "`{name}` has {len} elements, but needs whole rows of {cols}"
    );
    Ok(Matrix::new(values, cols))
}

/// The argument `name` as exactly `rows` rows of `cols` floats.
pub(super) fn matrix<'a>(name: &str, values: Slice<'a>, rows: usize, cols: usize) -> Result<Matrix<'a>> {
    let len = values.len();
    require!(rows.checked_mul(cols) == Some(len), "`{name}` has {len} elements, but needs {rows} x {cols}");
    rows_of(name, values, cols)
}
