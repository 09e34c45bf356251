//! Telling a rank that works from one that is stopped, in waits that have no timeout.
//!
//! Each rank has a thread that gives heartbeats whatever the rank is doing: it counts up in shared memory, or
//! answers pings over MPI. So a count that stands still belongs to a process that does not run.

use std::time::Duration;

use crate::stopwatch::Stopwatch;
use crate::watch::{PATROL, Watch};
use crate::{Call, Error, Result};

/// The shortest silence that is held against a rank, however short the job's timeout.
pub(crate) const LEAST_SILENCE: Duration = Duration::from_secs(1);
/// The longest time between two looks at the counts. Over MPI, a look sends a message to every rank.
const LONGEST_INTERVAL: Duration = Duration::from_secs(10);

/// The heartbeats that one wait has seen.
pub(crate) struct Heartbeats {
    waited: Stopwatch,
    looked: Duration,
    /// By rank, its count and when that was first seen.
    seen: Vec<Option<(u64, Duration)>>,
}

impl Heartbeats {
    pub fn new() -> Self {
        Self { waited: Stopwatch::start(), looked: Duration::ZERO, seen: Vec::new() }
    }

    /// Call this or [`check`](Self::check) once a [`PATROL`].
    pub fn look(&mut self, watch: &dyn Watch) {
        let now = self.waited.elapsed();
        if now - self.looked < (watch.timeout() / 50).clamp(PATROL, LONGEST_INTERVAL) {
            return;
        }
        self.looked = now;
        let counts = watch.heartbeats();
        self.seen.resize(counts.len(), None);
        for (count, seen) in counts.into_iter().zip(&mut self.seen) {
            if count != seen.map(|(last, _)| last) {
                *seen = count.map(|count| (count, now));
            }
        }
    }

    /// The ranks that had given no heartbeat for `silence` at the last look.
    pub fn silent_for(&self, silence: Duration) -> Vec<usize> {
        let is_silent =
            |&rank: &usize| self.seen[rank].is_some_and(|(_, since)| self.looked - since >= silence);
        (0..self.seen.len()).filter(is_silent).collect()
    }

    /// Looks, for a wait in `call`.
    ///
    /// # Errors
    /// If any rank of the job has been silent for the timeout. The caller ends the job.
    pub fn check(&mut self, watch: &dyn Watch, call: &Call) -> Result<()> {
        self.look(watch);
        let timeout = watch.timeout().max(LEAST_SILENCE);
        let stopped = self.silent_for(timeout);
        if stopped.is_empty() {
            return Ok(());
        }
        Err(Error::NoHeartbeat { rank: watch.rank(), timeout, call: call.text.clone(), stopped })
    }
}
