//! One wait for peers, and the error that ends it.

use std::time::{Duration, Instant};

use crate::heartbeat::Heartbeats;
use crate::stopwatch::Stopwatch;
use crate::watch::{Departure, Missing, Waits, Watch};
use crate::{Call, Error, Result};

pub(crate) struct Wait<'a> {
    watch: &'a dyn Watch,
    call: &'a Call,
    start: Instant,
    waited: Stopwatch,
    /// Only a patient call looks at them.
    heartbeats: Option<Heartbeats>,
    lost: Option<(usize, Departure)>,
}

impl<'a> Wait<'a> {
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
    pub fn check(&mut self, missing: Missing) -> Result<bool> {
        // A peer may have posted just before it went, so it is blamed only after one more look.
        if let Some((peer, departure)) =
            self.lost.take().filter(|&(peer, departure)| missing.blames(peer, departure))
        {
            return Err(self.watch.fail(departure.error(self.watch.rank(), peer, self.call)));
        }
        if !missing.committed {
            self.watch.follow(&missing.ranks);
        }
        let mut departures =
            missing.ranks.iter().filter_map(|&peer| Some((peer, self.watch.departure(peer)?)));
        self.lost = departures.find(|&(peer, departure)| missing.blames(peer, departure));
        self.watch.announce_wait(&self.call.text);
        if let Some(heartbeats) = &mut self.heartbeats {
            heartbeats
                .check(self.watch, self.call, &missing.ranks)
                .map_err(|error| self.watch.fail(error))?;
        } else if self.waited.elapsed() >= self.watch.timeout() {
            return Err(self.watch.fail(self.timed_out(missing)));
        }
        Ok(self.lost.is_none())
    }

    fn timed_out(&self, Missing { ranks, group, .. }: Missing) -> Error {
        let waits = Waits::ask(self.watch);
        let is_forwarding = waits.absent(self.call, &ranks).is_empty();
        let behind = group.filter(|_| is_forwarding).map(|group| waits.absent(self.call, &group));
        let missing = behind.filter(|absent| !absent.is_empty()).unwrap_or(ranks);
        let (rank, timeout, detail) = (self.watch.rank(), self.watch.timeout(), waits.describe(&missing));
        Error::Timeout { rank, timeout, call: self.call.text.clone(), missing, detail }
    }
}

impl Missing {
    fn blames(&self, peer: usize, departure: Departure) -> bool {
        self.ranks.contains(&peer) && (matches!(departure, Departure::Died(_)) || !self.committed)
    }
}
