//! `--restarts`: how the ranks of a later start learn what the earlier ones did.
//!
//! Until a start has claimed `--out`, the checkpoints there may be another run's, so a restart repeats the user's
//! flags. From then on it resumes. The ranks say so in an anonymous file that lasts as long as their launcher.

use std::env;
use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::process::{self, Command};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::fs::{MemfdFlags, memfd_create};
use zero_partition::Job;

/// The path of the file, which is empty until the claim.
const CLAIM: &str = "ZERO_CLAIM";
/// Whether an earlier start had claimed the folder when this one began, so that all its ranks agree.
const RESUMES: &str = "ZERO_RESUMES";
/// The milliseconds from the first start to this one.
const ELAPSED: &str = "ZERO_ELAPSED_MS";

/// The flag of a command that can go on from its checkpoints.
#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Ranks")]
pub struct Restarts {
    /// When a rank is killed, start the job again from its newest checkpoint, up to this many times
    #[arg(long = "restarts", value_name = "N", default_value_t = 0)]
    pub(super) most: u32,
}

/// The launcher's side.
pub(super) struct Starts {
    claim: File,
    first: Instant,
    ranks: usize,
    processes: usize,
    resumes: bool,
}

impl Starts {
    pub fn of(ranks: usize) -> Result<Self> {
        let claim = memfd_create("zero-claim", MemfdFlags::CLOEXEC).context("cannot prepare for restarts")?;
        Ok(Self { claim: claim.into(), first: Instant::now(), ranks, processes: 0, resumes: false })
    }

    /// Adds to the command of the next process what it should know.
    pub fn inform(&mut self, command: &mut Command) {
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
pub(super) fn is_possible() -> bool {
    from_launcher(CLAIM).is_some()
}

/// Tells later starts that `--out` now holds this run and no other.
pub fn mark_claimed() -> Result<()> {
    from_launcher(CLAIM)
        .map_or(Ok(()), |claim| fs::write(claim, "claimed"))
        .context("cannot reach the launcher")
}

/// Whether this rank must go on from `--out`, whatever its flags say.
pub fn resumes() -> bool {
    from_launcher(RESUMES).is_some_and(|resumes| resumes == "true")
}

/// When the command began, as seen at the start of a process. For a restart, that is when the first start was.
pub fn began() -> Instant {
    let earlier = from_launcher(ELAPSED).and_then(|text| text.parse().ok()).map(Duration::from_millis);
    let now = Instant::now();
    earlier.and_then(|earlier| now.checked_sub(earlier)).unwrap_or(now)
}
