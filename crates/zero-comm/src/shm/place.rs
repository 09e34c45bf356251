//! One rank's place at the board, from which it watches the ranks of its machine.

use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use super::board::{Board, Presence};
use super::file::SharedFile;
use super::orphans::release_finished_loans;
use crate::limits::OomKills;
use crate::watch::{Fate, PANICKED, PATROL, Party, Watch};
use crate::{Error, Result};

/// As a [`Watch`], it is that of a job whose ranks are the board's seats.
pub(crate) struct Place {
    pub(super) board: Arc<Board>,
    /// Holds this rank's lock, by which peers know that it lives.
    life: SharedFile,
    pub(super) seat: usize,
    timeout: Duration,
    oom_kills: OomKills,
    /// The thread that gives heartbeats. It ends when the sender is dropped.
    heartbeat: Option<(mpsc::Sender<()>, JoinHandle<()>)>,
}

impl Place {
    /// Takes a seat at the board with this `path`.
    pub fn take(path: &Path, seat: usize, timeout: Duration) -> Result<Self> {
        let board = Arc::new(Board::open(path)?);
        let life = SharedFile::open(path)?;
        if seat >= board.ranks() || !life.hold(seat) || board.presence(seat) != Presence::Expected {
            let ranks = board.ranks();
            return Err(Error::Join(format!(
                "rank {seat} of {ranks} is not free; join once and clone the `Comm`"
            )));
        }
        board.enter(seat, timeout);
        Ok(Self { board, life, seat, timeout, oom_kills: OomKills::now(), heartbeat: None })
    }

    /// Starts giving heartbeats at the board, if there is a peer to see them.
    pub(super) fn with_heartbeat(mut self) -> Result<Self> {
        if self.board.ranks() > 1 {
            let ((stop, stopped), board, seat) = (mpsc::channel(), self.board.clone(), self.seat);
            let beat = move || {
                while stopped.recv_timeout(PATROL) == Err(RecvTimeoutError::Timeout) {
                    board.beat(seat);
                }
            };
            let thread = thread::Builder::new().name("zero-heartbeat".into()).spawn(beat);
            self.heartbeat = Some((stop, thread.map_err(Error::system("start the heartbeat's thread"))?));
        }
        Ok(self)
    }

    /// Read this before looking for news, and pass it to [`sleep`](Self::sleep) if there was none.
    pub fn bell(&self) -> u32 {
        self.board.bell(self.seat)
    }

    /// Sleeps until there is news for this rank, for `most` at the longest.
    pub fn sleep(&self, bell: u32, most: Duration) {
        self.board.sleep(self.seat, bell, most);
    }

    /// Wakes this rank's sleeping threads, for news that did not come through the board.
    #[cfg(feature = "mpi")]
    pub fn wake(&self) {
        self.board.ring_bell(self.seat);
    }
}

impl Watch for Place {
    fn rank(&self) -> usize {
        self.seat
    }

    fn timeout(&self) -> Duration {
        self.timeout
    }

    fn failure(&self) -> Option<(Party, String)> {
        self.board.failure()
    }

    fn abort(&self, cause: &str) -> bool {
        self.board.fail(Party::Rank(self.seat), cause)
    }

    fn fate(&self, peer: usize) -> Option<Fate> {
        let dead = self.board.presence(peer) == Presence::Joined && !self.life.is_held(peer);
        match self.board.presence(peer) {
            Presence::Left => Some(Fate::Left),
            _ => dead.then_some(Fate::Died(self.oom_kills)),
        }
    }

    fn announce_wait(&self, call: &str) {
        self.board.announce_wait(self.seat, call);
    }

    /// A rank that has not joined, or has left, is the launcher's to watch.
    fn heartbeats(&self) -> Vec<Option<u64>> {
        let is_due = |peer| peer != self.seat && self.board.has_joined(peer) && self.fate(peer).is_none();
        (0..self.board.ranks()).map(|peer| is_due(peer).then(|| self.board.heartbeats(peer))).collect()
    }

    fn roll_call(&self) -> Vec<(usize, Option<String>)> {
        (0..self.board.ranks())
            .filter(|&peer| peer != self.seat && self.board.presence(peer) != Presence::Left)
            .map(|peer| (peer, self.board.waiting_in(peer, self.recent())))
            .collect()
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        if thread::panicking() {
            self.abort(PANICKED);
        }
        self.board.leave(self.seat);
        if let Some((stop, thread)) = self.heartbeat.take() {
            drop(stop);
            // It has nothing to panic about, and holds the job's memory until it ends.
            let _ = thread.join();
        }
        release_finished_loans();
    }
}
