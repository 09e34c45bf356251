//! Turning a wait that cannot end into an error, the same way on every transport.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use crate::error::list;
use crate::limits::OomKills;
use crate::stopwatch::POLL_INTERVAL;
use crate::{Call, Error, Result};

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
pub(crate) enum Departure {
    Left,
    /// With the kernel's count of out-of-memory kills from before it did.
    Died(OomKills),
}

impl Departure {
    /// The error of `rank`, which waited for `peer` in `call`.
    pub fn error(self, rank: usize, peer: usize, call: &Call) -> Error {
        let call = call.text.clone();
        match self {
            Self::Left => Error::Left { rank, peer, call },
            Self::Died(kills) => Error::Died { rank, peer, call, advice: kills.explain_death() },
        }
    }
}

/// The ranks that a wait is still for.
#[derive(Clone, Default)]
pub(crate) struct Missing {
    pub ranks: Vec<usize>,
    /// They have made the call already, and finish their part of it even if they then leave.
    pub committed: bool,
    /// The whole group, if `ranks` may only be forwarding for its other members.
    pub group: Option<Arc<[usize]>>,
}

/// What a wait finds when it looks.
pub(crate) enum Look<T> {
    Ready(T),
    Missing(Missing),
}

impl Look<()> {
    /// Ready if there are no `ranks`.
    pub fn awaiting(ranks: Vec<usize>, committed: bool) -> Self {
        if ranks.is_empty() {
            Self::Ready(())
        } else {
            Self::Missing(Missing { ranks, committed, group: None })
        }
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
    /// Makes sure that [`departure`](Self::departure) will show when one of `ranks` has left.
    fn follow(&self, _ranks: &[usize]) {}
    fn departure(&self, peer: usize) -> Option<Departure>;
    /// Says that this rank is waiting in `call`.
    fn announce_wait(&self, call: &str);
    /// By rank, a count that rises from one call to a later one if its process runs. `None` where no heartbeat is due.
    /// It has those of `awaited`, and any others that cost no message.
    fn heartbeats(&self, awaited: &[usize]) -> Vec<Option<u64>>;
    /// Every other rank that has not left, with the call it is waiting in.
    fn waits(&self) -> Vec<(usize, Option<String>)>;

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
    /// several polls, and one that is to blame has been silent for about the whole timeout.
    fn recent(&self) -> Duration {
        (self.timeout() / 2).clamp(POLL_INTERVAL, Duration::from_secs(5))
    }
}

/// What each rank of the job waits in, asked after a timeout.
pub(crate) struct Waits {
    rank: usize,
    /// Of the other ranks that have not left.
    calls: BTreeMap<usize, Option<String>>,
}

impl Waits {
    /// The most ranks whose calls an error shows.
    const SHOWN: usize = 8;

    pub fn ask(watch: &dyn Watch) -> Self {
        Self { rank: watch.rank(), calls: watch.waits().into_iter().collect() }
    }

    fn of(&self, rank: usize) -> Option<&str> {
        self.calls.get(&rank)?.as_deref()
    }

    /// The others among `ranks` that do not wait in `call`. A long text comes back cut short.
    ///
    /// If some wait in nothing, only those: a GPU's host runs ahead, and may wait for them in a later call.
    pub fn absent(&self, call: &Call, ranks: &[usize]) -> Vec<usize> {
        let is_there =
            |rank| rank == self.rank || self.of(rank).is_some_and(|text| call.text.starts_with(text));
        let absent = ranks.iter().copied().filter(|&rank| !is_there(rank));
        let (idle, elsewhere): (Vec<_>, Vec<_>) = absent.partition(|&rank| self.of(rank).is_none());
        if idle.is_empty() { elsewhere } else { idle }
    }

    /// The end of an error: what the `missing` wait in, and the ranks that wait in nothing, which are the cause.
    pub fn describe(&self, missing: &[usize]) -> String {
        let waiting =
            missing.iter().filter_map(|&peer| Some(format!("; rank {peer} waits in {}", self.of(peer)?)));
        let stalled: Vec<_> = self.calls.keys().copied().filter(|&peer| self.of(peer).is_none()).collect();
        let stalled = (!stalled.is_empty()).then(|| format!("; busy or stopped: {}", list(&stalled)));
        waiting.take(Self::SHOWN).chain(stalled).collect()
    }
}
