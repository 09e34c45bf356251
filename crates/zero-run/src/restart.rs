//! Restarts: how the ranks of a later start learn what the earlier ones did.
//!
//! Until a start has claimed the run's folder, the checkpoints there may be another run's, so a restart does as the
//! user asked. From then on it resumes. The ranks say so in an anonymous file that lasts as long as their launcher.

use std::env;
use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::process::{self, Command};
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use rustix::fs::{MemfdFlags, memfd_create};
use zero_partition::Job;

use crate::error::{Error, Result};
use crate::stop;

/// The path of the file, which is empty until the claim.
const CLAIM: &str = "ZERO_CLAIM";
/// Whether an earlier start had claimed the folder when this one began, so that all its ranks agree.
const RESUMES: &str = "ZERO_RESUMES";
/// The milliseconds from the first start to this one.
const ELAPSED: &str = "ZERO_ELAPSED_MS";

/// Runs `command` as each of `ranks` processes, and returns the job's exit status.
///
/// When a rank is killed, all are started again, up to `restarts` times. If this process [listens](stop::listen) for
/// signals, they are told of a request to stop.
///
/// # Errors
/// If the processes cannot be started.
pub fn launch(ranks: usize, restarts: u32, mut command: impl FnMut() -> Command) -> Result<u8> {
    let mut starts = Starts::of(ranks).map_err(Error::system("prepare for restarts"))?;
    let command = || {
        let mut command = command();
        starts.inform(&mut command);
        command
    };
    Ok(match stop::flag() {
        Some(stop) => Job::launch_restarting(ranks, restarts, command, stop),
        None if restarts > 0 => Job::launch_restarting(ranks, restarts, command, &AtomicBool::new(false)),
        None => Job::launch(ranks, command),
    }?)
}

/// The launcher's side.
struct Starts {
    claim: File,
    first: Instant,
    ranks: usize,
    processes: usize,
    resumes: bool,
}

impl Starts {
    fn of(ranks: usize) -> io::Result<Self> {
        let claim = memfd_create("zero-claim", MemfdFlags::CLOEXEC)?;
        Ok(Self { claim: claim.into(), first: Instant::now(), ranks, processes: 0, resumes: false })
    }

    /// Adds to the command of the next process what it should know.
    fn inform(&mut self, command: &mut Command) {
        if self.processes.is_multiple_of(self.ranks) {
            self.resumes = self.claim.metadata().is_ok_and(|claim| claim.len() > 0);
        }
        self.processes += 1;
        command
            .env(CLAIM, format!("/proc/{}/fd/{}", process::id(), self.claim.as_raw_fd()))
            .env(RESUMES, self.resumes.to_string())
            .env(ELAPSED, self.first.elapsed().as_millis().to_string());
    }
}

fn from_launcher(variable: &str) -> Option<String> {
    env::var(variable).ok().filter(|_| Job::is_launched())
}

/// Whether this rank's launcher can start it again.
pub fn is_possible() -> bool {
    from_launcher(CLAIM).is_some()
}

/// Tells later starts that the folder now holds this run and no other.
pub(crate) fn mark_claimed() -> Result<()> {
    from_launcher(CLAIM)
        .map_or(Ok(()), |claim| fs::write(claim, "claimed"))
        .map_err(Error::system("reach the launcher"))
}

/// Whether this rank must go on from the run's folder, whatever it was first asked to do.
pub fn resumes() -> bool {
    from_launcher(RESUMES).is_some_and(|resumes| resumes == "true")
}

/// When the command began, as seen at the start of a process. For a restart, that is when the first start was.
pub fn began() -> Instant {
    let earlier = from_launcher(ELAPSED).and_then(|text| text.parse().ok()).map(Duration::from_millis);
    let now = Instant::now();
    earlier.and_then(|earlier| now.checked_sub(earlier)).unwrap_or(now)
}
