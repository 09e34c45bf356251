//! One rank's place at the board, from which it watches the ranks of its machine.

use std::path::Path;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use super::board::{Board, Presence};
use super::file::SharedFile;
use crate::watch::{Fate, PANICKED, Party, Watch};
use crate::{Error, Result};

/// As a [`Watch`], it is that of a job whose ranks are the board's seats.
pub(crate) struct Place {
    pub(super) board: Arc<Board>,
    /// Holds this rank's lock, by which peers know that it lives.
    life: SharedFile,
    pub(super) seat: usize,
    timeout: Duration,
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
        board.enter(seat);
        Ok(Self { board, life, seat, timeout })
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
            _ => dead.then_some(Fate::Died),
        }
    }

    fn beat(&self, call: &str) {
        self.board.beat(self.seat, call);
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
    }
}
