//! One rank's post office: sends and collects letters, and turns a wait that cannot end into an error.

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};
use std::{hint, thread};

use parking_lot::Mutex;
use zero_device::{Buffer, DType};

use super::board::{Board, Party, Presence};
use super::file::{Extent, SharedFile};
use super::letter::{Desk, Enclosure, Letter, Sent};
use crate::error::list;
use crate::{Call, Error, Result};

/// How long a rank with a core to itself spins before it sleeps: a few times the cost of being woken.
const SPIN: Duration = Duration::from_micros(300);
/// How often a sleeping rank checks that its peers live.
const PATROL: Duration = Duration::from_millis(100);

/// Which letter of which conversation.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Tag {
    pub channel: u64,
    pub sequence: u64,
}

struct Mail {
    desk: Desk,
    sent: Vec<Sent>,
    /// By sender. Every wait moves the rings' envelopes here, so a full ring cannot deadlock.
    arrived: HashMap<(usize, Tag), Extent>,
    /// Letters of dropped operations, to be receipted on arrival.
    unwanted: HashSet<(usize, Tag)>,
}

/// What a wait finds when it looks.
enum Look<T> {
    Ready(T),
    Missing(Vec<usize>),
}

pub(super) struct Endpoint {
    board: Arc<Board>,
    /// Holds this rank's lock, by which peers know that it lives.
    life: SharedFile,
    rank: usize,
    timeout: Duration,
    spin: Duration,
    mail: Mutex<Mail>,
}

impl Endpoint {
    pub fn join(path: &Path, rank: usize, timeout: Duration) -> Result<Self> {
        let board = Arc::new(Board::open(path)?);
        let life = SharedFile::open(path)?;
        if rank >= board.ranks() || !life.hold(rank) || board.presence(rank) != Presence::Expected {
            let ranks = board.ranks();
            return Err(Error::Join(format!(
                "rank {rank} of {ranks} is not free; join once and clone the `Comm`"
            )));
        }
        board.enter(rank);
        // A spinning rank would take the core from the peer that it waits for.
        let crowded = thread::available_parallelism().map_or(true, |cores| cores.get() < board.ranks());
        let desk = Desk::new(board.clone());
        let mail = Mail { desk, sent: Vec::new(), arrived: HashMap::new(), unwanted: HashSet::new() };
        Ok(Self {
            board,
            life,
            rank,
            timeout,
            spin: if crowded { Duration::ZERO } else { SPIN },
            mail: mail.into(),
        })
    }

    pub fn rank(&self) -> usize {
        self.rank
    }

    pub fn ranks(&self) -> usize {
        self.board.ranks()
    }

    pub fn alloc(&self, buffers: &[(DType, usize)]) -> Result<Vec<Buffer>> {
        self.mail.lock().desk.alloc(buffers)
    }

    /// Posts one letter to all `readers`. It waits only if one of them is a whole ring behind.
    pub fn post(
        &self,
        readers: &[usize],
        tag: Tag,
        call: &Call,
        note: &[u8],
        parts: &[Enclosure<'_>],
    ) -> Result<()> {
        self.check()?;
        if readers.is_empty() {
            return Ok(());
        }
        let extent = {
            let mut mail = self.mail.lock();
            self.tidy(&mut mail);
            let sent = mail.desk.write(readers, call, note, parts).map_err(|error| self.fail(error))?;
            let extent = sent.extent();
            mail.sent.push(sent);
            extent
        };
        let envelope = [tag.channel, tag.sequence, extent.offset, extent.len];
        let mut unserved = readers.to_vec();
        self.wait(call, |_| {
            unserved.retain(|&reader| !self.board.push(self.rank, reader, envelope));
            Ok(if unserved.is_empty() { Look::Ready(()) } else { Look::Missing(unserved.clone()) })
        })
    }

    /// Waits for the letter with `tag` from each of `senders`, and checks that it belongs to `call`.
    pub fn collect(&self, senders: &[usize], tag: Tag, call: &Call) -> Result<Vec<Letter>> {
        let mut letters: Vec<Option<Letter>> = senders.iter().map(|_| None).collect();
        self.wait(call, |mail| {
            let mut missing = Vec::new();
            for (&peer, slot) in senders.iter().zip(&mut letters).filter(|(_, slot)| slot.is_none()) {
                let Some(extent) = mail.arrived.remove(&(peer, tag)) else {
                    missing.push(peer);
                    continue;
                };
                let letter = mail.desk.read(peer, self.rank, extent)?;
                if letter.fingerprint != call.fingerprint {
                    let (mine, theirs) = (call.text.clone(), letter.text.clone());
                    return Err(Error::Mismatch {
                        sequence: tag.sequence + 1,
                        rank: self.rank,
                        mine,
                        peer,
                        theirs,
                    });
                }
                *slot = Some(letter);
            }
            Ok(if missing.is_empty() { Look::Ready(()) } else { Look::Missing(missing) })
        })?;
        Ok(letters.into_iter().flatten().collect())
    }

    /// Gives up on letters, so that their senders can have their memory back.
    pub fn discard(&self, senders: &[usize], tag: Tag) {
        let mut mail = self.mail.lock();
        for &sender in senders {
            match mail.arrived.remove(&(sender, tag)) {
                Some(extent) => drop(mail.desk.read(sender, self.rank, extent)),
                None => drop(mail.unwanted.insert((sender, tag))),
            }
        }
        self.drain(&mut mail);
    }

    /// Waits until no letter lends `buffer`.
    pub fn reclaim(&self, buffer: &Arc<Buffer>) -> Result<()> {
        let loans: usize = self.mail.lock().sent.iter().map(|sent| sent.loans_of(buffer)).sum();
        if Arc::strong_count(buffer) > loans + 1 {
            // Peers that mirror this rank have not waited for that gather either, and never would.
            return Err(Error::InFlight);
        }
        self.wait(&Call::new("a write to a shard that peers are still gathering"), |mail| {
            self.tidy(mail);
            let lending = mail.sent.iter().filter(|sent| sent.loans_of(buffer) > 0);
            let lent = lending.clone().next().is_some();
            let readers = lending.flat_map(|sent| self.awaited(sent)).collect();
            Ok(if lent { Look::Missing(readers) } else { Look::Ready(()) })
        })
    }

    pub fn abort(&self, cause: &str) -> bool {
        self.board.fail(Party::Rank(self.rank), cause)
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

    fn check(&self) -> Result<()> {
        self.board.failure().map_or(Ok(()), |(by, cause)| Err(Error::Aborted { by: by.to_string(), cause }))
    }

    /// The ranks that may yet read `sent`.
    fn awaited(&self, sent: &Sent) -> impl Iterator<Item = usize> {
        sent.unread_by().filter(|&rank| self.board.presence(rank) != Presence::Left)
    }

    fn tidy(&self, mail: &mut Mail) {
        for sent in mail.sent.extract_if(.., |sent| self.awaited(sent).next().is_none()) {
            mail.desk.file(sent);
        }
    }

    fn drain(&self, mail: &mut Mail) {
        for sender in 0..self.ranks() {
            while let Some([channel, sequence, offset, len]) = self.board.pop(sender, self.rank) {
                let (key, extent) = ((sender, Tag { channel, sequence }), Extent { offset, len });
                if mail.unwanted.remove(&key) {
                    drop(mail.desk.read(sender, self.rank, extent));
                } else {
                    mail.arrived.insert(key, extent);
                }
            }
        }
    }

    fn wait<T>(&self, call: &Call, mut look: impl FnMut(&mut Mail) -> Result<Look<T>>) -> Result<T> {
        let start = Instant::now();
        let mut lost: Option<(usize, Error)> = None;
        loop {
            let bell = self.board.bell(self.rank);
            let found = {
                let mut mail = self.mail.lock();
                self.drain(&mut mail);
                look(&mut mail).map_err(|error| self.fail(error))?
            };
            let missing = match found {
                Look::Ready(value) => return Ok(value),
                Look::Missing(missing) => missing,
            };
            self.check()?;
            // A peer may have posted just before it went, so it is blamed only after one more look.
            if let Some((_, error)) = lost.take().filter(|(peer, _)| missing.contains(peer)) {
                return Err(self.fail(error));
            }
            while start.elapsed() < self.spin && self.board.bell(self.rank) == bell {
                hint::spin_loop();
            }
            if self.board.bell(self.rank) != bell && start.elapsed() < PATROL {
                continue;
            }
            lost = missing.iter().find_map(|&peer| Some((peer, self.absence(peer, call)?)));
            if !call.patient && start.elapsed() >= self.timeout {
                return Err(self.fail(self.timed_out(call, missing)));
            }
            if lost.is_none() {
                self.board.beat(self.rank, &call.text);
                self.board.sleep(self.rank, bell, PATROL);
            }
        }
    }

    /// Why `peer` will never come, if that is so.
    fn absence(&self, peer: usize, call: &Call) -> Option<Error> {
        let dead = self.board.presence(peer) == Presence::Joined && !self.life.is_held(peer);
        let (rank, call) = (self.rank, || call.text.clone());
        match self.board.presence(peer) {
            Presence::Left => Some(Error::Left { rank, peer, call: call() }),
            _ => dead.then(|| Error::Died { rank, peer, call: call() }),
        }
    }

    /// A missing rank may itself be waiting, so this also names the ranks that are not.
    fn timed_out(&self, call: &Call, missing: Vec<usize>) -> Error {
        let (mut detail, mut stalled) = (String::new(), Vec::new());
        let recent = (3 * PATROL).min(self.timeout / 2).max(PATROL);
        for peer in
            (0..self.ranks()).filter(|&peer| peer != self.rank && self.board.presence(peer) != Presence::Left)
        {
            match self.board.waiting_in(peer, recent) {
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
        Error::Timeout { rank: self.rank, timeout: self.timeout, call: call.text.clone(), missing, detail }
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        if thread::panicking() {
            self.abort("it panicked");
        }
        self.board.file.keep_segments.store(true, Ordering::Release);
        self.board.leave(self.rank);
    }
}
