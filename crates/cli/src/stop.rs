//! Requests to stop a run early. Signals only set a flag: the ranks compare theirs between steps.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use std::{fmt, io, mem, ptr, thread};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGUSR1};
use signal_hook::flag::{register, register_conditional_default};
use signal_hook::iterator::Signals;
use zero_partition::Job;

/// `timeout` and its kind signal a process and then its group, which is not a second Ctrl-C.
const ECHO: Duration = Duration::from_millis(50);

static ASKED: OnceLock<Arc<AtomicBool>> = OnceLock::new();

/// Whether the process was started with SIGHUP ignored, as by `nohup`. Its ranks inherit that.
#[allow(unsafe_code)]
fn ignores_hangups() -> bool {
    // SAFETY: all zeros is a `sigaction`, and with no new action the call only writes the present one to it.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(SIGHUP, ptr::null(), &raw mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    }
}

/// From now on SIGUSR1, SIGTERM, SIGHUP and Ctrl-C set the [`flag`], and a second Ctrl-C ends the process.
pub fn listen() -> Result<()> {
    let listen = || {
        let (asked, interrupted) = (ASKED.get_or_init(Arc::default), Arc::default());
        register_conditional_default(SIGINT, Arc::clone(&interrupted))?;
        for signal in [SIGUSR1, SIGTERM, SIGINT].into_iter().chain((!ignores_hangups()).then_some(SIGHUP)) {
            register(signal, Arc::clone(asked))?;
        }
        let (mut interrupts, faces_user) = (Signals::new([SIGINT])?, !Job::is_launched());
        thread::Builder::new().name("zero-signals".into()).spawn(move || {
            interrupts.forever().next();
            thread::sleep(ECHO);
            interrupted.store(true, Ordering::SeqCst);
            if faces_user {
                tracing::info!("saving after this step; press Ctrl-C again to stop at once");
            }
        })?;
        io::Result::Ok(())
    };
    listen().context("cannot handle signals")
}

/// What the signals set, if this process [listens](listen) for them.
pub fn flag() -> Option<&'static AtomicBool> {
    ASKED.get().map(Arc::as_ref)
}

pub fn is_asked() -> bool {
    flag().is_some_and(|asked| asked.load(Ordering::Relaxed))
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Reason {
    Signal,
    MaxTime,
}

/// How a run ends early, on all ranks at once. It travels as an error, but is no failure.
#[derive(Debug)]
pub enum Stopped {
    BeforeTraining,
    Saved { step: u64, reason: Reason },
}

impl fmt::Display for Stopped {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self::Saved { step, reason } = self else {
            return f.write_str("stopped by a signal before training began, with nothing to save");
        };
        let cause = match reason {
            Reason::Signal => "a signal",
            Reason::MaxTime => "--max-time",
        };
        write!(f, "stopped by {cause} and saved step {step}; run the command with --resume to go on")
    }
}

impl std::error::Error for Stopped {}
