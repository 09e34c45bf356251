//! Why a model cannot be had from the Hub.

use std::io;
use std::path::PathBuf;

use crate::files::CONFIG;

/// Why a model cannot be had from the Hub.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message explains its variant and fields")]
pub enum Error {
    #[error("{0:?} is not a name on the Hub, such as owner/model")]
    Name(String),
    #[error("{0:?} is not the name of a branch, a tag or a commit")]
    Revision(String),
    #[error("the Hub named no commit for {0}")]
    NoCommit(String),
    #[error("{0} does not have both {CONFIG} and weights in the safetensors format")]
    NoWeights(String),
    #[error(
        "{id} is neither a folder nor complete in the cache ({}), where {lacking} is missing or damaged, and \
         {variable} is set",
        cache.display()
    )]
    #[non_exhaustive]
    Offline { id: String, cache: PathBuf, lacking: String, variable: &'static str },
    // The Hub does not say whether a repository is absent or private.
    #[error(
        "{id} is neither a folder nor a model that the Hub will serve ({asked}: {cause}); check the name and the \
         revision, and set HF_TOKEN for a private or gated model"
    )]
    #[non_exhaustive]
    Refused { id: String, asked: String, cause: String },
    #[error("cannot write {asked} to {}: {cause}; set HF_HOME", cache.display())]
    #[non_exhaustive]
    Cache { asked: String, cache: PathBuf, cause: io::Error },
    #[error("{id} is not a folder, and cannot be downloaded from the Hub: {asked}: {cause}")]
    #[non_exhaustive]
    Download { id: String, asked: String, cause: String },
    #[error(transparent)]
    Model(#[from] crate::Error),
}

impl Error {
    /// Whether the same request would fail again, as it need not after a fault of the network or the disk.
    pub fn is_bad_input(&self) -> bool {
        !matches!(self, Self::NoCommit(_) | Self::Cache { .. } | Self::Download { .. })
    }
}
