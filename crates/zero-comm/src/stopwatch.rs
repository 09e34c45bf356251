//! Time that passed while this process was running.
//!
//! No clock of the system stands still while a job is suspended, by Ctrl-Z, `scontrol suspend` or a frozen cgroup.
//! But every wait here looks at its stopwatch several times a second, so a long gap between two looks is a
//! suspension, and is left out.

use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

/// How often a waiting rank checks that its peers live.
pub(crate) const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// The most that the time between two readings counts for. Waits sleep for a [`POLL_INTERVAL`] at the longest.
const LONGEST_GAP: Duration = Duration::from_millis(150);

pub(crate) struct Stopwatch {
    read: Instant,
    total: Duration,
}

impl Stopwatch {
    pub fn start() -> Self {
        Self { read: Instant::now(), total: Duration::ZERO }
    }

    /// The running time since the start. It falls behind unless this is called once a [`POLL_INTERVAL`].
    pub fn elapsed(&mut self) -> Duration {
        self.read_at(Instant::now())
    }

    fn read_at(&mut self, now: Instant) -> Duration {
        self.total += (now - std::mem::replace(&mut self.read, now)).min(LONGEST_GAP);
        self.total
    }
}

/// [`Receiver::recv_timeout`] in running time.
#[cfg_attr(not(feature = "mpi"), allow(dead_code))]
pub(crate) fn receive<T>(receiver: &Receiver<T>, timeout: Duration) -> Result<T, RecvTimeoutError> {
    let mut waited = Stopwatch::start();
    loop {
        match receiver.recv_timeout(POLL_INTERVAL) {
            Err(RecvTimeoutError::Timeout) if waited.elapsed() < timeout => {}
            outcome => return outcome,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn polls_count_in_full_and_a_suspension_does_not() {
        let mut stopwatch = Stopwatch::start();
        let start = stopwatch.read;
        assert_eq!(
            (1..=20).map(|look| stopwatch.read_at(start + POLL_INTERVAL * look)).last(),
            Some(POLL_INTERVAL * 20)
        );
        assert_eq!(stopwatch.read_at(start + Duration::from_secs(86_400)), POLL_INTERVAL * 20 + LONGEST_GAP);
    }
}
