//! Telling a rank that works from one that is stopped, in waits that have no timeout.
//!
//! Each rank has a thread that gives heartbeats whatever the rank is doing: it counts up in shared memory, or
//! answers pings over MPI. So a count that stands still belongs to a process that does not run.

use std::time::Duration;

use crate::stopwatch::{POLL_INTERVAL, Stopwatch};
use crate::watch::Watch;
use crate::{Call, Error, Result};

/// The shortest silence that is held against a rank, however short the job's timeout.
pub(crate) const LEAST_SILENCE: Duration = Duration::from_secs(1);
/// The longest time between two looks at the counts. Over MPI, a look pings each rank that is waited for.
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

    /// Call this once a [`POLL_INTERVAL`], in a wait for the `awaited` ranks in `call`.
    ///
    /// # Errors
    /// If a rank has been silent for the timeout. The caller ends the job.
    pub fn check(&mut self, watch: &dyn Watch, call: &Call, awaited: &[usize]) -> Result<()> {
        let now = self.waited.elapsed();
        if now - self.looked < (watch.timeout() / 50).clamp(POLL_INTERVAL, LONGEST_INTERVAL) {
            return Ok(());
        }
        self.looked = now;
        let counts = watch.heartbeats(awaited);
        self.seen.resize(counts.len(), None);
        for (count, seen) in counts.into_iter().zip(&mut self.seen) {
            if count != seen.map(|(last, _)| last) {
                *seen = count.map(|count| (count, now));
            }
        }
        let timeout = watch.timeout().max(LEAST_SILENCE);
        let is_silent = |&rank: &usize| self.seen[rank].is_some_and(|(_, since)| now - since >= timeout);
        let stopped: Vec<_> = (0..self.seen.len()).filter(is_silent).collect();
        if stopped.is_empty() {
            return Ok(());
        }
        Err(Error::NoHeartbeat { rank: watch.rank(), timeout, call: call.text.clone(), stopped })
    }
}
