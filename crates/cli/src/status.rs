//! Exit statuses: which errors are the input's fault.

use std::fmt;

pub const FAILED_RUN: u8 = 1;
const BAD_INPUT: u8 = 2;

/// An error that the same command would meet again until a flag or a file is changed.
#[derive(Debug)]
struct BadInput(anyhow::Error);

impl fmt::Display for BadInput {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#}", self.0)
    }
}

impl std::error::Error for BadInput {}

/// Marks `error` as the input's fault.
pub fn bad_input(error: impl Into<anyhow::Error>) -> anyhow::Error {
    BadInput(error.into()).into()
}

/// Returns an error that is the input's fault, formatted as by `anyhow!`.
macro_rules! refuse {
    ($($message:tt)*) => {
        return Err($crate::status::bad_input(anyhow::anyhow!($($message)*)))
    };
}
pub(crate) use refuse;

/// The status with which `error` ends the program.
pub fn of(error: &anyhow::Error) -> u8 {
    let from_engine = error.downcast_ref().is_some_and(zero_partition::Error::is_bad_input);
    if from_engine || error.is::<BadInput>() { BAD_INPUT } else { FAILED_RUN }
}
