//! What can go wrong, and where.

use std::fmt::Display;
use std::io;
use std::path::{Path, PathBuf};

/// The result of this crate's functions.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why data cannot be trained on.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A file or folder cannot be read or written.
    #[error("cannot {action} {}: {cause}", path.display())]
    #[non_exhaustive]
    Io {
        /// What was tried.
        action: &'static str,
        /// The file or folder.
        path: PathBuf,
        /// The system's answer.
        cause: io::Error,
    },
    /// A data file, or one of the model's, is unusable as a whole.
    #[error("{} {problem}", path.display())]
    #[non_exhaustive]
    File {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        problem: String,
    },
    /// One sample is unusable.
    #[error("{}, {place}: {problem}", path.display())]
    #[non_exhaustive]
    Sample {
        /// The data file.
        path: PathBuf,
        /// The sample's line or row.
        place: String,
        /// What is wrong with it.
        problem: String,
    },
    /// A data file no longer holds what was checked.
    #[error("{} has changed since training began; put it back as it was, or start a new run", .0.display())]
    Changed(PathBuf),
    /// An argument makes no sense.
    #[error("{0}")]
    Argument(String),
    /// The system refused the thread that tokenizes ahead.
    #[error("cannot start a thread to read data: {0}")]
    Thread(io::Error),
}

impl Error {
    pub(crate) fn io(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Io { action, path: path.to_owned(), cause }
    }

    pub(crate) fn file(path: &Path, problem: impl Display) -> Self {
        Self::File { path: path.to_owned(), problem: problem.to_string() }
    }
}

/// What is wrong with a sample, before its file and line are known.
#[derive(Debug)]
pub(crate) struct Problem(pub String);

pub(crate) type Checked<T> = Result<T, Problem>;

impl<E: std::error::Error> From<E> for Problem {
    fn from(error: E) -> Self {
        Self(error.to_string())
    }
}

/// Says which part of a sample a problem is in.
pub(crate) fn within<E: Into<Problem>>(part: impl Display) -> impl FnOnce(E) -> Problem {
    move |problem| Problem(format!("{part}: {}", problem.into().0))
}

macro_rules! bail {
    ($($message:tt)*) => {
        return Err($crate::error::Problem(format!($($message)*)))
    };
}

macro_rules! ensure {
    ($condition:expr, $($message:tt)*) => {
        if !$condition {
            $crate::error::bail!($($message)*);
        }
    };
}

pub(crate) use {bail, ensure};
