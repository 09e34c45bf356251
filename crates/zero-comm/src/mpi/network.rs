//! The job's health, kept by notices between all ranks.
//!
//! No rank arbitrates, since any may be the one that is dead. A rank that fails and knows of no failure sends a
//! claim to all. Each answers that it has heard, after which it claims nothing. Notices keep their order, so once
//! a claimant has word from every rank it has every claim, and all claimants agree that the lowest rank's stands.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};

use super::link::Link;
use super::wire::{Notice, Wire};
use crate::Result;
use crate::shard::others;
use crate::shm::Place;
use crate::stopwatch::Stopwatch;
use crate::watch::{Fate, Party, Watch};

/// How long a rank has to answer a notice before it is taken for stopped. Its communication thread answers
/// within a hundredth of this, whatever the rank is computing, unless the machine is overloaded.
const PATIENCE: Duration = Duration::from_secs(3);
/// How long the rank that failed first has to wait out a stopped peer, print the cause and free its memory.
const LAST_WORDS: Duration = Duration::from_secs(15);
/// How long the last notices have to go. After a failure, some messages are never received.
const FLUSH: Duration = Duration::from_millis(150);
/// How long a process that has closed has to exit, and its launcher to see that.
const EXIT: Duration = Duration::from_secs(2);

#[derive(Clone, Default)]
struct Peer {
    /// It has claimed, or never will.
    spoken: bool,
    /// How far it is in leaving.
    stage: Option<Notice>,
    answer: Option<String>,
    /// Pings sent to it, and heartbeats received.
    pings: u64,
    heartbeats: u64,
}

impl Peer {
    fn has(&self, stage: Notice) -> bool {
        self.stage >= Some(stage)
    }
}

struct State {
    wire: Wire,
    peers: Vec<Peer>,
    claims: BTreeMap<usize, String>,
    /// The call that this rank last waited in, and when.
    wait: (String, Instant),
}

impl State {
    /// A rank that cannot be told is one that does not answer.
    fn tell_all(&mut self, notice: Notice, text: &str) {
        for peer in others(self.wire.link.size, self.wire.link.rank) {
            let _ = self.wire.notify(peer, notice, text);
        }
    }
}

pub(super) struct Network {
    rank: usize,
    size: usize,
    timeout: Duration,
    /// This rank's place at its machine's board, and the ranks seated there.
    pub board: Option<(Arc<Place>, Vec<usize>)>,
    state: Mutex<State>,
    failed: AtomicBool,
    /// Whether the job's failure is this rank's, once that has been asked.
    verdict: Mutex<Option<bool>>,
}

impl Network {
    pub fn new(link: Link, timeout: Duration, board: Option<(Arc<Place>, Vec<usize>)>) -> Result<Self> {
        let (rank, size, wait) = (link.rank, link.size, (String::new(), Instant::now()));
        let peers = vec![Peer::default(); size];
        let state = State { wire: Wire::new(link)?, peers, claims: BTreeMap::new(), wait }.into();
        Ok(Self { rank, size, timeout, board, state, failed: false.into(), verdict: None.into() })
    }

    pub fn wire(&self) -> MappedMutexGuard<'_, Wire> {
        MutexGuard::map(self.state.lock(), |state| &mut state.wire)
    }

    pub fn place(&self) -> Option<&Place> {
        self.board.as_ref().map(|(place, _)| &**place)
    }

    /// Lets MPI work and attends to notices. Returns whether any message finished.
    pub fn poll(&self) -> Result<bool> {
        let (mut state, mut notices) = (self.state.lock(), Vec::new());
        let moved = state.wire.poll(&mut notices);
        for (peer, notice, text) in notices {
            match notice {
                Notice::Claim => {
                    state.peers[peer].spoken = true;
                    self.record(&mut state, peer, text);
                    let _ = state.wire.notify(peer, Notice::Heard, "");
                }
                Notice::Heard => state.peers[peer].spoken = true,
                Notice::Question => {
                    let (call, when) = state.wait.clone();
                    let call = if when.elapsed() <= self.recent() { &call[..] } else { "" };
                    let _ = state.wire.notify(peer, Notice::Answer, call);
                }
                Notice::Answer => state.peers[peer].answer = Some(text),
                Notice::Ping => _ = state.wire.notify(peer, Notice::Heartbeat, ""),
                Notice::Heartbeat => state.peers[peer].heartbeats += 1,
                Notice::Left | Notice::Closed | Notice::Done => state.peers[peer].stage = Some(notice),
            }
        }
        moved
    }

    fn record(&self, state: &mut State, claimant: usize, cause: String) {
        state.claims.insert(claimant, cause);
        self.failed.store(true, Ordering::Release);
        self.place().inspect(|place| place.wake());
    }

    /// Only the ranks of this machine can be seen to die. The launcher ends the job for the others.
    fn death(&self, peer: usize) -> Option<Fate> {
        let (place, seated) = self.board.as_ref()?;
        place.fate(seated.binary_search(&peer).ok()?).filter(|fate| matches!(fate, Fate::Died(_)))
    }

    fn is_dead(&self, peer: usize) -> bool {
        self.death(peer).is_some()
    }

    /// Polls until `done`, for `most` at the longest.
    fn linger(&self, most: Duration, done: impl Fn(&mut State) -> bool) {
        let mut waited = Stopwatch::start();
        while waited.elapsed() < most && !self.wire().link.is_closed() {
            // An error here comes of the failure that is being dealt with.
            let _ = self.poll();
            if done(&mut self.state.lock()) {
                return;
            }
            thread::sleep(Duration::from_millis(1));
        }
    }

    fn all_living(&self, state: &State, test: impl Fn(&Peer) -> bool) -> bool {
        others(self.size, self.rank).all(|peer| test(&state.peers[peer]) || self.is_dead(peer))
    }

    /// Asks every rank what it waits in. This rank counts as waiting meanwhile.
    fn ask(&self) -> Vec<(usize, Peer)> {
        {
            let mut state = self.state.lock();
            state.peers.iter_mut().for_each(|peer| peer.answer = None);
            state.tell_all(Notice::Question, "");
        }
        self.linger(PATIENCE, |state| {
            state.wait.1 = Instant::now();
            !state.claims.is_empty()
                || self.all_living(state, |peer| peer.answer.is_some() || peer.has(Notice::Done))
        });
        let state = self.state.lock();
        others(self.size, self.rank).map(|peer| (peer, state.peers[peer].clone())).collect()
    }

    /// Tells all that this rank is at `stage` of leaving, unless it has been there.
    pub fn reach(&self, stage: Notice) {
        let mut state = self.state.lock();
        if !state.peers[self.rank].has(stage) {
            state.peers[self.rank].stage = Some(stage);
            state.tell_all(stage, "");
        }
    }

    /// The ranks that are not yet at `stage` of leaving.
    pub fn before(&self, stage: Notice) -> Vec<usize> {
        let state = self.state.lock();
        others(self.size, self.rank).filter(|&peer| !state.peers[peer].has(stage)).collect()
    }

    /// Stops using MPI, after the last notices have had time to go. After another rank's failure it first
    /// waits for that rank to close, which it does once it has printed the cause.
    pub fn finish_closing(&self) {
        if let Some((Party::Rank(first), _)) = self.failure().filter(|(by, _)| *by != Party::Rank(self.rank))
        {
            self.linger(LAST_WORDS, |state| state.peers[first].has(Notice::Closed) || self.is_dead(first));
        }
        self.linger(FLUSH, |state| !state.wire.link.is_busy());
        self.wire().link.close();
    }

    /// A launcher reports the status of the first process to fail, so the others let that one exit first.
    /// If another rank has gone before it, the launcher has a status already.
    pub fn give_way(&self) {
        let Some((Party::Rank(first), _)) = self.failure() else { return };
        let too_late = others(self.size, first).any(|peer| peer != self.rank && self.is_dead(peer));
        if first != self.rank && !too_late {
            thread::sleep(EXIT);
        }
    }
}

impl Watch for Network {
    fn rank(&self) -> usize {
        self.rank
    }

    fn timeout(&self) -> Duration {
        self.timeout
    }

    fn failure(&self) -> Option<(Party, String)> {
        self.failed.load(Ordering::Acquire).then_some(())?;
        self.state.lock().claims.first_key_value().map(|(&rank, cause)| (Party::Rank(rank), cause.clone()))
    }

    fn abort(&self, cause: &str) -> bool {
        *self.verdict.lock().get_or_insert_with(|| {
            let _ = self.poll();
            {
                let mut state = self.state.lock();
                if !state.claims.is_empty() {
                    return false;
                }
                self.record(&mut state, self.rank, cause.to_owned());
                state.tell_all(Notice::Claim, cause);
            }
            let lowest = |state: &State| state.claims.keys().next() == Some(&self.rank);
            self.linger(PATIENCE, |state| !lowest(state) || self.all_living(state, |peer| peer.spoken));
            lowest(&self.state.lock())
        })
    }

    fn fate(&self, peer: usize) -> Option<Fate> {
        self.death(peer).or_else(|| self.state.lock().peers[peer].has(Notice::Left).then_some(Fate::Left))
    }

    fn announce_wait(&self, call: &str) {
        let wait = &mut self.state.lock().wait;
        call.clone_into(&mut wait.0);
        wait.1 = Instant::now();
    }

    /// Pings each rank that has answered the last ping. One that has left answers until it is done.
    fn heartbeats(&self) -> Vec<Option<u64>> {
        let State { wire, peers, .. } = &mut *self.state.lock();
        let count = |(rank, peer): (usize, &mut Peer)| {
            if rank == self.rank || peer.has(Notice::Done) {
                return None;
            }
            // A rank that cannot be pinged is one that does not answer.
            if peer.pings == peer.heartbeats && wire.notify(rank, Notice::Ping, "").is_ok() {
                peer.pings += 1;
            }
            Some(peer.heartbeats)
        };
        peers.iter_mut().enumerate().map(count).collect()
    }

    fn roll_call(&self) -> Vec<(usize, Option<String>)> {
        let present = self.ask().into_iter().filter(|(_, peer)| !peer.has(Notice::Left));
        present.map(|(rank, peer)| (rank, peer.answer.filter(|call| !call.is_empty()))).collect()
    }
}
