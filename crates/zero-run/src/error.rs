//! Why a run cannot start or go on.

use std::path::{Path, PathBuf};
use std::{fmt, io};

use serde::{Deserialize, Serialize};
use zero_partition::{comm, device};

/// A result with this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a run cannot start or go on.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message explains its variant and fields")]
pub enum Error {
    /// All ranks end early at once, as was asked. It is no failure.
    #[error("stopped by a signal before training began, with nothing to save")]
    StoppedBeforeTraining,
    /// The same, with a checkpoint.
    #[error("stopped by {reason} and saved step {step}")]
    #[non_exhaustive]
    Stopped { step: u64, reason: StopReason },
    #[error("{} is not a folder", .0.display())]
    NotAFolder(PathBuf),
    #[error("{} already holds a run", .0.display())]
    Occupied(PathBuf),
    #[error("another run is writing to {}", .0.display())]
    Locked(PathBuf),
    #[error(
        "{} was removed, moved or taken by another run while this one was writing to it, so this one ends and \
         leaves it alone",
        .0.display()
    )]
    FolderLost(PathBuf),
    /// A path that was given cannot be used.
    #[error("{0}")]
    Unusable(String),
    #[error("cannot {action}: {cause}")]
    #[non_exhaustive]
    Io { action: String, cause: io::Error },
    #[error("panicked while {0}")]
    Panicked(&'static str),
    #[error("a step past the last was asked for")]
    PastLastStep,
    /// The machine computes wrongly.
    #[error("{0}")]
    WrongResult(String),
    #[error(transparent)]
    Partition(#[from] zero_partition::Error),
    #[error(transparent)]
    Data(#[from] zero_data::Error),
    #[error(transparent)]
    Model(#[from] zero_models::Error),
    #[error(transparent)]
    Monitor(#[from] zero_monitor::Error),
    #[error(transparent)]
    Candle(#[from] candle_core::Error),
}

/// Why a run stops before its last step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum StopReason {
    /// A rank was [asked](crate::stop::is_asked) to.
    Signal,
    /// Its [deadline](crate::Saver::deadline) has passed.
    Deadline,
}

impl fmt::Display for StopReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Signal => "a signal",
            Self::Deadline => "its deadline",
        })
    }
}

impl From<comm::Error> for Error {
    fn from(error: comm::Error) -> Self {
        Self::Partition(error.into())
    }
}

impl From<device::Error> for Error {
    fn from(error: device::Error) -> Self {
        Self::Partition(error.into())
    }
}

impl Error {
    /// What a loop returns once it has saved `step` because of a `reason` to stop.
    pub fn stopped(step: u64, reason: StopReason) -> Self {
        Self::Stopped { step, reason }
    }

    /// Whether the run ended early because it was asked to.
    pub fn is_stop(&self) -> bool {
        matches!(self, Self::StoppedBeforeTraining | Self::Stopped { .. })
    }

    /// Whether the cause lies in what was given (paths, config, data) rather than in the run.
    pub fn is_bad_input(&self) -> bool {
        match self {
            Self::NotAFolder(_) | Self::Occupied(_) | Self::Locked(_) | Self::Unusable(_) => true,
            Self::Partition(error) => error.is_bad_input(),
            // The file was sound when it was checked, so it may well be readable again.
            Self::Data(error) => !matches!(error, zero_data::Error::Io { .. }),
            Self::Monitor(error) => !matches!(error, zero_monitor::Error::Comm(_)),
            _ => false,
        }
    }

    /// For `map_err` on an attempt to do `action`.
    pub(crate) fn system(action: &'static str) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Io { action: action.to_owned(), cause }
    }

    /// For `map_err` on an attempt to do `action` to `path`.
    pub(crate) fn io(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Io { action: format!("{action} {}", path.display()), cause }
    }

    /// The same, where a failure shows that `path` was a wrong choice.
    pub(crate) fn unusable(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Unusable(Self::io(action, path)(cause).to_string())
    }
}
