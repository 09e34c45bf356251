//! Turning a wait that cannot end into an error, the same way on every transport.

use std::fmt;
use std::time::{Duration, Instant};

use crate::error::list;
use crate::heartbeat::Heartbeats;
use crate::limits::OomKills;
use crate::stopwatch::Stopwatch;
use crate::{Call, Error, Result};

/// How often a waiting rank checks that its peers live.
pub(crate) const PATROL: Duration = Duration::from_millis(100);
/// The cause given for a rank that drops its last handle while unwinding.
pub(crate) const PANICKED: &str = "it panicked";

/// Someone who can end a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Party {
    Rank(usize),
    Launcher,
}

impl fmt::Display for Party {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Rank(rank) => write!(f, "rank {rank}"),
            Self::Launcher => f.write_str("its launcher"),
        }
    }
}

/// Why a rank will make no more calls.
#[derive(Clone, Copy)]
pub(crate) enum Fate {
    Left,
    /// With the count from before it did.
    Died(OomKills),
}

/// The ranks that a wait is still for.
#[derive(Clone, Default)]
pub(crate) struct Missing {
    pub ranks: Vec<usize>,
    /// They have made the call already, and finish their part of it even if they then leave.
    pub committed: bool,
}

/// What a wait finds when it looks.
pub(crate) enum Look<T> {
    Ready(T),
    Missing(Missing),
}

impl Look<()> {
    /// Ready if there are no `ranks`.
    pub fn awaiting(ranks: Vec<usize>, committed: bool) -> Self {
        if ranks.is_empty() { Self::Ready(()) } else { Self::Missing(Missing { ranks, committed }) }
    }
}

/// One rank's knowledge of its job's health. Ranks are numbered as in the whole job.
pub(crate) trait Watch: Send + Sync {
    fn rank(&self) -> usize;
    fn timeout(&self) -> Duration;
    /// The job's first failure.
    fn failure(&self) -> Option<(Party, String)>;
    /// Records a failure unless there is one, and returns whether the job's failure is this rank's.
    fn abort(&self, cause: &str) -> bool;
    fn fate(&self, peer: usize) -> Option<Fate>;
    /// Says that this rank is waiting in `call`.
    fn announce_wait(&self, call: &str);
    /// By rank, a count that rises from one call to a later one if its process runs. `None` where no heartbeat is due.
    fn heartbeats(&self) -> Vec<Option<u64>>;
    /// Every other rank that has not left, with the call it is waiting in.
    fn roll_call(&self) -> Vec<(usize, Option<String>)>;

    fn check(&self) -> Result<()> {
        self.failure().map_or(Ok(()), |(by, cause)| Err(Error::Aborted { by: by.to_string(), cause }))
    }

    /// Ends the job with `error`, and returns it unless another failure came first.
    fn fail(&self, error: Error) -> Error {
        let earlier = self.check();
        if earlier.is_ok() && self.abort(&error.to_string()) {
            error
        } else {
            self.check().err().unwrap_or(error)
        }
    }

    /// How old an announcement may be while its rank still counts as waiting. A loaded machine can keep a rank from
    /// several patrols, and one that is to blame has been silent for about the whole timeout.
    fn recent(&self) -> Duration {
        (self.timeout() / 2).clamp(PATROL, Duration::from_secs(5))
    }
}

/// One wait, from its start.
pub(crate) struct Vigil<'a> {
    watch: &'a dyn Watch,
    call: &'a Call,
    start: Instant,
    waited: Stopwatch,
    /// Only a patient call looks at them.
    heartbeats: Option<Heartbeats>,
    lost: Option<(usize, Fate)>,
}

impl<'a> Vigil<'a> {
    pub fn new(watch: &'a dyn Watch, call: &'a Call) -> Self {
        let heartbeats = call.patient.then(Heartbeats::new);
        Self { watch, call, start: Instant::now(), waited: Stopwatch::start(), heartbeats, lost: None }
    }

    /// Wall time, by which a wait chooses between spinning and sleeping.
    pub fn elapsed(&self) -> Duration {
        self.start.elapsed()
    }

    /// Called after a look that failed. Returns whether the caller may sleep before the next one.
    ///
    /// # Errors
    /// If a missing rank has gone, the time is up or a heartbeat has stopped, which ends the job.
    pub fn judge(&mut self, missing: Missing) -> Result<bool> {
        let (rank, call) = (self.watch.rank(), || self.call.text.clone());
        // A peer may have posted just before it went, so it is blamed only after one more look.
        if let Some((peer, fate)) = self.lost.take().filter(|&(peer, fate)| missing.blames(peer, fate)) {
            return Err(self.watch.fail(match fate {
                Fate::Left => Error::Left { rank, peer, call: call() },
                Fate::Died(kills) => Error::Died { rank, peer, call: call(), advice: kills.explain_death() },
            }));
        }
        let mut fates = missing.ranks.iter().filter_map(|&peer| Some((peer, self.watch.fate(peer)?)));
        self.lost = fates.find(|&(peer, fate)| missing.blames(peer, fate));
        self.watch.announce_wait(&self.call.text);
        if let Some(heartbeats) = &mut self.heartbeats {
            heartbeats.check(self.watch, self.call).map_err(|error| self.watch.fail(error))?;
        } else if self.waited.elapsed() >= self.watch.timeout() {
            return Err(self.watch.fail(self.timed_out(missing.ranks)));
        }
        Ok(self.lost.is_none())
    }

    /// A missing rank may itself be waiting, so this also names the ranks that are not.
    fn timed_out(&self, missing: Vec<usize>) -> Error {
        let (mut detail, mut stalled) = (String::new(), Vec::new());
        for (peer, waiting_in) in self.watch.roll_call() {
            match waiting_in {
                Some(theirs) if missing.contains(&peer) => {
                    detail += &format!("; rank {peer} waits in {theirs}")
                }
                Some(_) => {}
                None => stalled.push(peer),
            }
        }
        if !stalled.is_empty() {
            detail += &format!("; busy or stopped: {}", list(&stalled));
        }
        let (rank, timeout) = (self.watch.rank(), self.watch.timeout());
        Error::Timeout { rank, timeout, call: self.call.text.clone(), missing, detail }
    }
}

impl Missing {
    fn blames(&self, peer: usize, fate: Fate) -> bool {
        self.ranks.contains(&peer) && (matches!(fate, Fate::Died(_)) || !self.committed)
    }
}
