//! Exit statuses: which errors are the input's fault, and which flags would help.

use std::fmt;

use zero_models::hub;
use zero_partition::Job;
use zero_run::StopReason;

const FAILED_RUN: u8 = 1;
const BAD_INPUT: u8 = 2;

/// An error with the status that it ends the program with.
#[derive(Debug)]
struct Classified(u8, anyhow::Error);

impl fmt::Display for Classified {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#}", self.1)
    }
}

impl std::error::Error for Classified {}

/// Marks `error` as one that the same command would meet again until a flag or a file is changed.
pub fn bad_input(error: impl Into<anyhow::Error>) -> anyhow::Error {
    Classified(BAD_INPUT, error.into()).into()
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
    if let Some(Classified(status, _)) = error.downcast_ref() {
        return *status;
    }
    let in_model = |error: &_| matches!(error, zero_models::Error::Partition(error) if error.is_bad_input());
    let is_bad_input = error.downcast_ref().is_some_and(in_model)
        || error.downcast_ref().is_some_and(zero_partition::Error::is_bad_input)
        || error.downcast_ref().is_some_and(zero_run::Error::is_bad_input)
        || error.downcast_ref().is_some_and(hub::Error::is_bad_input);
    match error.downcast_ref().is_some_and(zero_run::Error::is_stop) {
        true => Job::STOPPED,
        false if is_bad_input => BAD_INPUT,
        false => FAILED_RUN,
    }
}

/// A run's `error`, in terms of the flags.
pub fn explain(error: anyhow::Error) -> anyhow::Error {
    use zero_run::Error::{Locked, Monitor, NotAFolder, Occupied, Stopped};
    let text = match error.downcast_ref() {
        Some(Stopped { step, reason, .. }) => {
            let cause = if *reason == StopReason::Deadline { "--max-time" } else { "a signal" };
            format!("stopped by {cause} and saved step {step}; run the command with --resume to go on")
        }
        Some(NotAFolder(_)) => format!("--out {error}"),
        Some(Locked(_)) => format!("{error}; choose another --out"),
        Some(Occupied(_)) => format!(
            "{error}; pass --resume to go on with it or --overwrite to replace it, or choose another --out"
        ),
        Some(Monitor(zero_monitor::Error::Trace { path, cause, .. })) => {
            format!("cannot write --trace {}: {cause}; name another file", path.display())
        }
        _ => return error,
    };
    Classified(of(&error), anyhow::Error::msg(text)).into()
}
