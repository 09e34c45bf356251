//! One rank's attachment to the control block, from which it watches the ranks of its machine.

use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use super::control::{ControlBlock, Presence};
use super::file::SharedFile;
use super::orphans::release_finished_loans;
use crate::limits::OomKills;
use crate::stopwatch::POLL_INTERVAL;
use crate::watch::{Departure, PANICKED, Party, Watch};
use crate::{Error, Result};

/// As a [`Watch`], it is that of a job that has only this machine's ranks.
pub(crate) struct Attachment {
    pub(super) control: Arc<ControlBlock>,
    /// Holds this rank's lock, by which peers know that it lives.
    life: SharedFile,
    pub(super) local_rank: usize,
    timeout: Duration,
    oom_kills: OomKills,
    /// The thread that gives heartbeats. It ends when the sender is dropped.
    heartbeat: Option<(mpsc::Sender<()>, JoinHandle<()>)>,
}

impl Attachment {
    /// Attaches to the control block at `path`.
    pub fn new(path: &Path, local_rank: usize, timeout: Duration) -> Result<Self> {
        let control = Arc::new(ControlBlock::open(path)?);
        let life = SharedFile::open(path)?;
        if local_rank >= control.ranks()
            || !life.hold(local_rank)
            || control.presence(local_rank) != Presence::Expected
        {
            let ranks = control.ranks();
            return Err(Error::Join(format!(
                "rank {local_rank} of {ranks} is not free; join once and clone the `Comm`"
            )));
        }
        control.enter(local_rank, timeout);
        Ok(Self { control, life, local_rank, timeout, oom_kills: OomKills::now(), heartbeat: None })
    }

    /// Starts giving heartbeats in the control block, if there is a peer to see them.
    pub(super) fn with_heartbeat(mut self) -> Result<Self> {
        if self.control.ranks() > 1 {
            let ((stop, stopped), control, local_rank) =
                (mpsc::channel(), self.control.clone(), self.local_rank);
            let beat = move || {
                while stopped.recv_timeout(POLL_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                    control.beat(local_rank);
                }
            };
            let thread = thread::Builder::new().name("zero-heartbeat".into()).spawn(beat);
            self.heartbeat = Some((stop, thread.map_err(Error::system("start the heartbeat's thread"))?));
        }
        Ok(self)
    }

    /// A count that rises with each event for this rank. Read it before looking for one, and pass it to
    /// [`sleep`](Self::sleep) if there was none.
    pub fn wakeups(&self) -> u32 {
        self.control.wakeups(self.local_rank)
    }

    /// Sleeps until there is an event for this rank, for `most` at the longest.
    pub fn sleep(&self, wakeups: u32, most: Duration) {
        self.control.sleep(self.local_rank, wakeups, most);
    }

    /// Wakes this rank's sleeping threads, for an event that did not come through the control block.
    #[cfg(feature = "mpi")]
    pub fn wake(&self) {
        self.control.wake(self.local_rank);
    }
}

impl Watch for Attachment {
    fn rank(&self) -> usize {
        self.local_rank
    }

    fn timeout(&self) -> Duration {
        self.timeout
    }

    fn failure(&self) -> Option<(Party, String)> {
        self.control.failure()
    }

    fn abort(&self, cause: &str) -> bool {
        self.control.fail(Party::Rank(self.local_rank), cause)
    }

    fn departure(&self, peer: usize) -> Option<Departure> {
        let dead = self.control.presence(peer) == Presence::Joined && !self.life.is_held(peer);
        match self.control.presence(peer) {
            Presence::Left => Some(Departure::Left),
            _ => dead.then_some(Departure::Died(self.oom_kills)),
        }
    }

    fn announce_wait(&self, call: &str) {
        self.control.announce_wait(self.local_rank, call);
    }

    /// A rank that has not joined, or has left, is the launcher's to watch.
    fn heartbeats(&self, _: &[usize]) -> Vec<Option<u64>> {
        let is_due =
            |peer| peer != self.local_rank && self.control.has_joined(peer) && self.departure(peer).is_none();
        (0..self.control.ranks()).map(|peer| is_due(peer).then(|| self.control.heartbeats(peer))).collect()
    }

    fn waits(&self) -> Vec<(usize, Option<String>)> {
        (0..self.control.ranks())
            .filter(|&peer| peer != self.local_rank && self.control.presence(peer) != Presence::Left)
            .map(|peer| (peer, self.control.waiting_in(peer, self.recent())))
            .collect()
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        if thread::panicking() {
            self.abort(PANICKED);
        }
        self.control.leave(self.local_rank);
        if let Some((stop, thread)) = self.heartbeat.take() {
            drop(stop);
            // It has nothing to panic about, and holds the job's memory until it ends.
            let _ = thread.join();
        }
        release_finished_loans();
    }
}
