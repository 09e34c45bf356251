//! One rank's post office: sends and collects letters. It takes the ranks of the job, and finds their seats.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;
use std::{hint, thread};

use parking_lot::Mutex;
use zero_device::{Buffer, DType};

use super::board::Board;
use super::file::Extent;
use super::letter::{Desk, Enclosure, Letter, Sent};
use super::orphans;
use super::place::Place;
use crate::tag::Tag;
use crate::watch::{Look, PATROL, Vigil, Watch};
use crate::{Call, Error, Result, Traffic};

/// How long a rank with a core to itself spins before it offers the core to other threads.
const SPIN: Duration = Duration::from_micros(100);
/// How long it then stays awake. A virtual CPU that sleeps can take a millisecond to get its core back.
const AWAKE: Duration = Duration::from_millis(4);

struct Mail {
    desk: Desk,
    sent: Vec<Sent>,
    /// By the sender's seat. Every wait moves the rings' envelopes here, so a full ring cannot deadlock.
    arrived: HashMap<(usize, Tag), Extent>,
    /// Letters of dropped operations, to be receipted on arrival.
    unwanted: HashSet<(usize, Tag)>,
}

pub(crate) struct Endpoint {
    place: Arc<Place>,
    watch: Arc<dyn Watch>,
    /// The job's rank in each seat, ascending.
    seated: Vec<usize>,
    awake: Duration,
    mail: Mutex<Mail>,
    /// Messages sent, each once for every reader.
    messages: AtomicU64,
}

impl Endpoint {
    /// `crowded` says that the machine has more ranks than cores.
    pub fn new(place: Arc<Place>, watch: Arc<dyn Watch>, seated: Vec<usize>, crowded: bool) -> Self {
        let desk = Desk::new(place.board.clone());
        let mail = Mail { desk, sent: Vec::new(), arrived: HashMap::new(), unwanted: HashSet::new() };
        // A spinning rank would take the core from the peer that it waits for.
        Self {
            place,
            watch,
            seated,
            awake: if crowded { Duration::ZERO } else { AWAKE },
            mail: mail.into(),
            messages: 0.into(),
        }
    }

    pub fn watch(&self) -> &dyn Watch {
        &*self.watch
    }

    /// This rank's seat, and the number of seats.
    pub fn local(&self) -> (usize, usize) {
        (self.place.seat, self.seated.len())
    }

    pub fn traffic(&self) -> Traffic {
        Traffic { messages: self.messages.load(Ordering::Relaxed), ..Traffic::default() }
    }

    fn board(&self) -> &Board {
        &self.place.board
    }

    fn seat(&self, rank: usize) -> usize {
        self.seated.binary_search(&rank).expect("letters pass between the ranks of one machine")
    }

    fn ranks(&self, seats: impl Iterator<Item = usize>) -> Vec<usize> {
        seats.map(|seat| self.seated[seat]).collect()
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
        self.watch.check()?;
        if readers.is_empty() {
            return Ok(());
        }
        self.messages.fetch_add(readers.len() as u64, Ordering::Relaxed);
        let mut unserved: Vec<_> = readers.iter().map(|&reader| self.seat(reader)).collect();
        let written = {
            let mut mail = self.mail.lock();
            self.tidy(&mut mail);
            mail.desk.write(&unserved, call, note, parts).map(|sent| mail.sent.push_mut(sent).extent())
        };
        let extent = written.map_err(|error| self.watch.fail(error))?;
        let envelope = [tag.channel, tag.sequence, extent.offset, extent.len];
        self.wait(call, |_| {
            unserved.retain(|&reader| !self.board().push(self.place.seat, reader, envelope));
            Ok(Look::awaiting(self.ranks(unserved.iter().copied()), false))
        })
    }

    /// The letter with `tag` from `sender` if it has arrived, checked to belong to `call`.
    fn open(&self, mail: &mut Mail, sender: usize, tag: Tag, call: &Call) -> Result<Option<Letter>> {
        let seat = self.seat(sender);
        let Some(extent) = mail.arrived.remove(&(seat, tag)) else { return Ok(None) };
        let letter = mail.desk.read(seat, self.place.seat, extent)?;
        tag.compare(self.watch.rank(), call, sender, (letter.fingerprint, &letter.text))?;
        Ok(Some(letter))
    }

    /// Waits for the letter with `tag` from each of `senders`.
    pub fn collect(&self, senders: &[usize], tag: Tag, call: &Call) -> Result<Vec<Letter>> {
        let mut letters: Vec<Option<Letter>> = senders.iter().map(|_| None).collect();
        self.wait(call, |mail| {
            let mut missing = Vec::new();
            for (&sender, slot) in senders.iter().zip(&mut letters).filter(|(_, slot)| slot.is_none()) {
                *slot = self.open(mail, sender, tag, call)?;
                missing.extend(slot.is_none().then_some(sender));
            }
            Ok(Look::awaiting(missing, false))
        })?;
        Ok(letters.into_iter().flatten().collect())
    }

    /// Empties the rings, for a caller that does its own waiting.
    #[cfg(feature = "mpi")]
    pub fn fetch(&self) {
        self.drain(&mut self.mail.lock());
    }

    /// The letter with `tag` from `sender`, if it has been [fetched](Self::fetch).
    #[cfg(feature = "mpi")]
    pub fn try_collect(&self, sender: usize, tag: Tag, call: &Call) -> Result<Option<Letter>> {
        self.open(&mut self.mail.lock(), sender, tag, call)
    }

    /// Gives up on letters, so that their senders can have their memory back.
    pub fn discard(&self, senders: &[usize], tag: Tag) {
        let mut mail = self.mail.lock();
        for sender in senders.iter().map(|&sender| self.seat(sender)) {
            match mail.arrived.remove(&(sender, tag)) {
                Some(extent) => drop(mail.desk.read(sender, self.place.seat, extent)),
                None => drop(mail.unwanted.insert((sender, tag))),
            }
        }
        self.drain(&mut mail);
    }

    /// Waits until no letter lends `buffer`.
    pub fn reclaim(&self, buffer: &Arc<Buffer>) -> Result<()> {
        let in_flight = {
            let mail = self.mail.lock();
            Arc::strong_count(buffer) > 1 + mail.sent.iter().map(|sent| sent.loans_of(buffer)).sum::<usize>()
        };
        if in_flight {
            // Peers that mirror this rank have not waited for that gather either, and never would.
            return Err(Error::InFlight);
        }
        self.wait(&Call::reclaim(), |mail| {
            let lending = mail.sent.iter().filter(|sent| sent.loans_of(buffer) > 0);
            let readers = self.ranks(lending.flat_map(|sent| sent.awaited(self.board())));
            self.tidy(mail);
            Ok(Look::awaiting(readers, true))
        })
    }

    fn tidy(&self, mail: &mut Mail) {
        for sent in mail.sent.extract_if(.., |sent| sent.awaited(self.board()).next().is_none()) {
            mail.desk.file(sent);
        }
    }

    fn drain(&self, mail: &mut Mail) {
        for sender in 0..self.seated.len() {
            while let Some([channel, sequence, offset, len]) = self.board().pop(sender, self.place.seat) {
                let (key, extent) = ((sender, Tag { channel, sequence }), Extent { offset, len });
                if mail.unwanted.remove(&key) {
                    drop(mail.desk.read(sender, self.place.seat, extent));
                } else {
                    mail.arrived.insert(key, extent);
                }
            }
        }
    }

    fn wait(&self, call: &Call, mut look: impl FnMut(&mut Mail) -> Result<Look<()>>) -> Result<()> {
        let mut vigil = Vigil::new(self.watch(), call);
        loop {
            let bell = self.place.bell();
            let found = {
                let mut mail = self.mail.lock();
                self.drain(&mut mail);
                look(&mut mail)
            };
            let Look::Missing(missing) = found.map_err(|error| self.watch.fail(error))? else {
                return Ok(());
            };
            self.watch.check()?;
            while vigil.elapsed() < self.awake && self.place.bell() == bell {
                if vigil.elapsed() < SPIN { hint::spin_loop() } else { thread::yield_now() }
            }
            if (self.place.bell() == bell || vigil.elapsed() >= PATROL) && vigil.judge(missing)? {
                self.place.sleep(bell, PATROL);
            }
        }
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        self.board().file.keep_segments.store(true, Ordering::Release);
        orphans::keep(&self.place.board, self.mail.get_mut().sent.drain(..).filter(Sent::has_loans));
    }
}
