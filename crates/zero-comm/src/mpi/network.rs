//! The job's health, kept by notices between ranks.
//!
//! While all is well, a rank sends notices only to ranks that it waits for or that wait for it, so they need no
//! connection beyond those of the collectives. Only after a timeout or a failure does it address every rank.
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

use super::closing::Barriers;
use super::link::Link;
use super::wire::{Notice, Wire};
use crate::Result;
use crate::shard::others;
use crate::shm::Attachment;
use crate::stopwatch::Stopwatch;
use crate::watch::{Departure, Party, Watch};

/// How long a rank has to answer a notice before it is taken for stopped. Its communication thread answers
/// within a hundredth of this, whatever the rank is computing, unless the machine is overloaded.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(3);
/// How much later than the rank before it a rank asks the others after a timeout, which all reach together.
const STAGGER: Duration = Duration::from_millis(3);
/// How long the rank that failed first has to wait out a stopped peer, print the cause and free its memory.
const REPORT_TIME: Duration = Duration::from_secs(15);
/// How long the last notices have to go. After a failure, some messages are never received.
const FLUSH: Duration = Duration::from_millis(150);
/// How long a process that has closed has to exit, and its launcher to see that.
const EXIT: Duration = Duration::from_secs(2);

#[derive(Clone, Default)]
struct Peer {
    /// It has claimed, or never will.
    spoken: bool,
    left: bool,
    closed: bool,
    /// It has been asked to say when it leaves.
    followed: bool,
    /// It is to be told when this rank leaves.
    follows: bool,
    answer: Option<String>,
    /// Pings sent to it, and heartbeats received.
    pings: u64,
    heartbeats: u64,
}

struct State {
    wire: Wire,
    /// By rank, this one included.
    peers: Vec<Peer>,
    claims: BTreeMap<usize, String>,
    barriers: Barriers,
    /// The call that this rank last waited in, and when.
    wait: (String, Instant),
    /// A rank has asked what this one waits in, so it has timed out and is about to claim.
    asked: bool,
}

impl State {
    /// A rank that cannot be told is one that does not answer.
    fn tell(&mut self, notice: Notice, text: &str, whom: impl Fn(&Peer) -> bool) {
        for peer in others(self.peers.len(), self.wire.link.rank).filter(|&peer| whom(&self.peers[peer])) {
            let _ = self.wire.notify(peer, notice, text);
        }
    }

    fn add_follower(&mut self, peer: usize) {
        let left = self.peers[self.wire.link.rank].left;
        if !std::mem::replace(&mut self.peers[peer].follows, true) && left {
            let _ = self.wire.notify(peer, Notice::Left, "");
        }
    }
}

pub(super) struct Network {
    rank: usize,
    size: usize,
    timeout: Duration,
    /// This rank's attachment to its machine's control block, and the job's ranks on that machine.
    pub control: Option<(Arc<Attachment>, Vec<usize>)>,
    state: Mutex<State>,
    failed: AtomicBool,
    /// Whether the job's failure is this rank's, once that has been asked.
    verdict: Mutex<Option<bool>>,
}

impl Network {
    pub fn new(
        link: Link,
        timeout: Duration,
        control: Option<(Arc<Attachment>, Vec<usize>)>,
    ) -> Result<Self> {
        let (rank, size, wait) = (link.rank, link.size, (String::new(), Instant::now()));
        let (peers, barriers) = (vec![Peer::default(); size], Barriers::default());
        let state =
            State { wire: Wire::new(link)?, peers, claims: BTreeMap::new(), barriers, wait, asked: false }
                .into();
        Ok(Self { rank, size, timeout, control, state, failed: false.into(), verdict: None.into() })
    }

    pub fn wire(&self) -> MappedMutexGuard<'_, Wire> {
        MutexGuard::map(self.state.lock(), |state| &mut state.wire)
    }

    pub fn attachment(&self) -> Option<&Attachment> {
        self.control.as_ref().map(|(attachment, _)| &**attachment)
    }

    /// Lets MPI work and attends to notices. Returns whether any message finished.
    pub fn poll(&self) -> Result<bool> {
        let (state, mut notices) = (&mut *self.state.lock(), Vec::new());
        let moved = state.wire.poll(&mut notices);
        for (peer, notice, text) in notices {
            match notice {
                Notice::Claim => {
                    state.peers[peer].spoken = true;
                    self.record(state, peer, text);
                    let _ = state.wire.notify(peer, Notice::Heard, "");
                }
                Notice::Heard => state.peers[peer].spoken = true,
                Notice::Question => {
                    state.add_follower(peer);
                    state.asked = true;
                    let (call, when) = &state.wait;
                    let call = if when.elapsed() <= self.recent() { &call[..] } else { "" };
                    let _ = state.wire.notify(peer, Notice::Answer, call);
                }
                Notice::Answer => state.peers[peer].answer = Some(text),
                Notice::Ping => _ = state.wire.notify(peer, Notice::Heartbeat, ""),
                Notice::Heartbeat => state.peers[peer].heartbeats += 1,
                Notice::Follow => state.add_follower(peer),
                Notice::Left => state.peers[peer].left = true,
                Notice::Closed => state.peers[peer].closed = true,
                Notice::Report => state.barriers.on_report(&mut state.wire, peer),
                Notice::Release => state.barriers.on_release(&mut state.wire),
            }
        }
        moved
    }

    fn record(&self, state: &mut State, claimant: usize, cause: String) {
        state.claims.insert(claimant, cause);
        self.failed.store(true, Ordering::Release);
        self.attachment().inspect(|attachment| attachment.wake());
    }

    /// Only the ranks of this machine can be seen to die. The launcher ends the job for the others.
    fn death(&self, peer: usize) -> Option<Departure> {
        let (attachment, job_ranks) = self.control.as_ref()?;
        let departure = attachment.departure(job_ranks.binary_search(&peer).ok()?);
        departure.filter(|departure| matches!(departure, Departure::Died(_)))
    }

    fn is_dead(&self, peer: usize) -> bool {
        self.death(peer).is_some()
    }

    /// Polls until `done`, for `most` at the longest.
    fn poll_until(&self, most: Duration, done: impl Fn(&mut State) -> bool) {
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

    /// Tells the ranks that wait for this one, now or later, that it has sent all that it will.
    pub fn leave(&self) {
        let mut state = self.state.lock();
        if !std::mem::replace(&mut state.peers[self.rank].left, true) {
            state.tell(Notice::Left, "", |peer| peer.follows);
        }
    }

    /// Enters the next of the barriers that end the job.
    pub fn enter_barrier(&self) {
        let state = &mut *self.state.lock();
        state.barriers.enter(&mut state.wire);
    }

    /// The ranks that this one waits for in that barrier.
    pub fn awaited_in_barrier(&self) -> Vec<usize> {
        let state = self.state.lock();
        state.barriers.awaited(&state.wire)
    }

    /// Says that this rank has printed the cause of its failure, if its claim stands. One whose claim has lost says
    /// nothing, or a rank that has heard only that claim would go before the cause was printed.
    pub fn begin_closing(&self) {
        let mut state = self.state.lock();
        if state.claims.keys().next() == Some(&self.rank) {
            state.tell(Notice::Closed, "", |_| true);
        }
    }

    /// Stops using MPI, after the last notices have had time to go. After another rank's failure it first
    /// waits for that rank to close, which it does once it has printed the cause.
    pub fn finish_closing(&self) {
        match self.failure() {
            Some((Party::Rank(first), _)) if first != self.rank => {
                // A lower rank's claim may still be on its way.
                self.poll_until(REPORT_TIME, |state| {
                    state
                        .claims
                        .keys()
                        .next()
                        .is_some_and(|&first| state.peers[first].closed || self.is_dead(first))
                });
            }
            // It may have failed while it was closing.
            _ => self.begin_closing(),
        }
        self.poll_until(FLUSH, |state| !state.wire.link.is_busy());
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
                state.tell(Notice::Claim, cause, |_| true);
            }
            let lowest = |state: &State| state.claims.keys().next() == Some(&self.rank);
            self.poll_until(ANSWER_TIMEOUT, |state| {
                !lowest(state) || self.all_living(state, |peer| peer.spoken)
            });
            lowest(&self.state.lock())
        })
    }

    fn follow(&self, ranks: &[usize]) {
        let State { wire, peers, .. } = &mut *self.state.lock();
        for &rank in ranks {
            peers[rank].followed = peers[rank].followed || wire.notify(rank, Notice::Follow, "").is_ok();
        }
    }

    fn departure(&self, peer: usize) -> Option<Departure> {
        self.death(peer).or_else(|| self.state.lock().peers[peer].left.then_some(Departure::Left))
    }

    fn announce_wait(&self, call: &str) {
        let wait = &mut self.state.lock().wait;
        call.clone_into(&mut wait.0);
        wait.1 = Instant::now();
    }

    /// Pings each of `awaited` that has answered the last ping. One that has left answers until the job ends.
    fn heartbeats(&self, awaited: &[usize]) -> Vec<Option<u64>> {
        let State { wire, peers, .. } = &mut *self.state.lock();
        let mut counts = vec![None; self.size];
        for &rank in awaited {
            let peer = &mut peers[rank];
            // A rank that cannot be pinged is one that does not answer.
            if peer.pings == peer.heartbeats && wire.notify(rank, Notice::Ping, "").is_ok() {
                peer.pings += 1;
            }
            counts[rank] = Some(peer.heartbeats);
        }
        counts
    }

    /// Asks every rank, unless another has asked first and goes on to end the job. This one counts as waiting meanwhile.
    fn waits(&self) -> Vec<(usize, Option<String>)> {
        let has_failed = |state: &mut State| {
            state.wait.1 = Instant::now();
            !state.claims.is_empty()
        };
        self.poll_until(STAGGER * self.rank as u32, has_failed);
        if self.state.lock().asked {
            self.poll_until(3 * ANSWER_TIMEOUT, has_failed);
        }
        {
            let mut state = self.state.lock();
            if has_failed(&mut state) {
                return Vec::new();
            }
            state.peers.iter_mut().for_each(|peer| peer.answer = None);
            state.tell(Notice::Question, "", |_| true);
        }
        // Most answers need a new connection, so the time starts again with each.
        let answers = |state: &State| state.peers.iter().filter(|peer| peer.answer.is_some()).count();
        let is_over =
            |state: &mut State| has_failed(state) || self.all_living(state, |peer| peer.answer.is_some());
        loop {
            let heard = answers(&self.state.lock());
            self.poll_until(ANSWER_TIMEOUT, |state| is_over(state) || answers(state) > heard);
            if answers(&self.state.lock()) == heard {
                break;
            }
        }
        let peers = &self.state.lock().peers;
        let present = others(self.size, self.rank).filter(|&rank| !peers[rank].left);
        present.map(|rank| (rank, peers[rank].answer.clone().filter(|call| !call.is_empty()))).collect()
    }
}
