//! What can be wrong with a model's or an adapter's files.

use std::io;
use std::path::{Path, PathBuf};

/// A result with this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a model, an adapter or a sample cannot be used.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message explains its variant and fields")]
pub enum Error {
    #[error("cannot {action} {}: {cause}", path.display())]
    #[non_exhaustive]
    Io { action: &'static str, path: PathBuf, cause: io::Error },
    #[error("{}: {problem}", path.display())]
    #[non_exhaustive]
    Invalid { path: PathBuf, problem: String },
    #[error("{}: `{key}` is {found}, which is not supported; {supported}", path.display())]
    #[non_exhaustive]
    Unsupported { path: PathBuf, key: String, found: String, supported: &'static str },
    #[error("{0}")]
    Sample(String),
    #[error("{0}")]
    Lora(String),
    #[error(transparent)]
    Partition(#[from] zero_partition::Error),
    #[error(transparent)]
    Candle(#[from] candle_core::Error),
}

impl From<zero_partition::comm::Error> for Error {
    fn from(error: zero_partition::comm::Error) -> Self {
        Self::Partition(error.into())
    }
}

impl Error {
    /// For `map_err` on an attempt to do `action` to `path`.
    pub(crate) fn io(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Io { action, path: path.to_owned(), cause }
    }

    pub(crate) fn invalid(path: &Path, problem: impl Into<String>) -> Self {
        Self::Invalid { path: path.to_owned(), problem: problem.into() }
    }
}
