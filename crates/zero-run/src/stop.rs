//! Requests to stop a run early. Signals only set a flag: the ranks compare theirs between steps.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use std::{io, mem, ptr, thread};

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGUSR1};
use signal_hook::flag::{register, register_conditional_default};
use signal_hook::iterator::Signals;
use zero_partition::Job;

use crate::error::{Error, Result};

/// `timeout` and its kind signal a process and then its group, which is not a second Ctrl-C.
const REPEAT_WINDOW: Duration = Duration::from_millis(50);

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

/// From now on SIGUSR1, SIGTERM, SIGHUP and Ctrl-C [ask](is_asked) for a stop, and a second Ctrl-C ends the process.
///
/// # Errors
/// If the handlers cannot be installed.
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
            thread::sleep(REPEAT_WINDOW);
            interrupted.store(true, Ordering::SeqCst);
            if faces_user {
                tracing::info!("saving after this step; press Ctrl-C again to stop at once");
            }
        })?;
        io::Result::Ok(())
    };
    listen().map_err(Error::system("handle signals"))
}

/// What the signals set, if this process [listens](listen) for them.
pub(crate) fn flag() -> Option<&'static AtomicBool> {
    ASKED.get().map(Arc::as_ref)
}

/// Whether this process has had such a signal.
pub fn is_asked() -> bool {
    flag().is_some_and(|asked| asked.load(Ordering::Relaxed))
}
