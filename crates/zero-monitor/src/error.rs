//! What can keep a monitor or a trace from starting.

use std::io;
use std::path::PathBuf;

/// A result with this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A path that cannot be written, or a failure of the job.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message explains its variant and fields")]
pub enum Error {
    #[error(
        "cannot write to {}: {cause}; change `{section}.output_path` in the config, or set `{section}.enabled` to \
         false",
        path.display()
    )]
    #[non_exhaustive]
    Folder { section: &'static str, path: PathBuf, cause: io::Error },
    #[error("cannot write the trace {}: {cause}; name another file", path.display())]
    #[non_exhaustive]
    Trace { path: PathBuf, cause: io::Error },
    #[error(transparent)]
    Comm(#[from] zero_partition::comm::Error),
}
