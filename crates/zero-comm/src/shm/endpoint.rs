//! One rank's end of shared memory, which sends and collects messages. Its methods take ranks of the job.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;
use std::{hint, thread};

use parking_lot::Mutex;
use zero_device::{Buffer, DType};

use super::attachment::Attachment;
use super::control::ControlBlock;
use super::file::Extent;
use super::message::{Incoming, Outgoing, Payload, Segments};
use super::orphans;
use crate::stopwatch::POLL_INTERVAL;
use crate::tag::Tag;
use crate::wait::Wait;
use crate::watch::{Look, Watch};
use crate::{Call, Error, Result, Traffic};

/// How long a rank with a core to itself spins before it offers the core to other threads.
const SPIN: Duration = Duration::from_micros(100);
/// How long it then stays awake. A virtual CPU that sleeps can take a millisecond to get its core back.
const AWAKE: Duration = Duration::from_millis(4);

struct Queues {
    segments: Segments,
    sent: Vec<Outgoing>,
    /// By the sender's local rank. Every wait moves the rings' descriptors here, so a full ring cannot deadlock.
    arrived: HashMap<(usize, Tag), Extent>,
    /// Messages of dropped operations, to be acknowledged on arrival.
    unwanted: HashSet<(usize, Tag)>,
}

pub(crate) struct Endpoint {
    attachment: Arc<Attachment>,
    watch: Arc<dyn Watch>,
    /// Each local rank's rank in the job, ascending.
    job_ranks: Vec<usize>,
    awake: Duration,
    queues: Mutex<Queues>,
    /// Messages sent, each once for every reader.
    messages: AtomicU64,
}

impl Endpoint {
    /// `crowded` says that the machine has more ranks than cores.
    pub fn new(
        attachment: Arc<Attachment>,
        watch: Arc<dyn Watch>,
        job_ranks: Vec<usize>,
        crowded: bool,
    ) -> Self {
        let segments = Segments::new(attachment.control.clone());
        let queues = Queues { segments, sent: Vec::new(), arrived: HashMap::new(), unwanted: HashSet::new() };
        // A spinning rank would take the core from the peer that it waits for.
        Self {
            attachment,
            watch,
            job_ranks,
            awake: if crowded { Duration::ZERO } else { AWAKE },
            queues: queues.into(),
            messages: 0.into(),
        }
    }

    pub fn watch(&self) -> &dyn Watch {
        &*self.watch
    }

    /// This rank's number on its machine, and the machine's number of ranks.
    pub fn local(&self) -> (usize, usize) {
        (self.attachment.local_rank, self.job_ranks.len())
    }

    pub fn traffic(&self) -> Traffic {
        Traffic { messages: self.messages.load(Ordering::Relaxed), ..Traffic::default() }
    }

    fn control(&self) -> &ControlBlock {
        &self.attachment.control
    }

    fn local_rank(&self, rank: usize) -> usize {
        self.job_ranks.binary_search(&rank).expect("messages pass between the ranks of one machine")
    }

    fn ranks(&self, local_ranks: impl Iterator<Item = usize>) -> Vec<usize> {
        local_ranks.map(|local_rank| self.job_ranks[local_rank]).collect()
    }

    pub fn alloc(&self, buffers: &[(DType, usize)]) -> Result<Vec<Buffer>> {
        self.queues.lock().segments.alloc(buffers)
    }

    /// Posts one message to all `readers`. It waits only if one of them is a whole ring behind.
    pub fn post(
        &self,
        readers: &[usize],
        tag: Tag,
        call: &Call,
        metadata: &[u8],
        parts: &[Payload<'_>],
    ) -> Result<()> {
        self.watch.check()?;
        if readers.is_empty() {
            return Ok(());
        }
        self.messages.fetch_add(readers.len() as u64, Ordering::Relaxed);
        let mut unserved: Vec<_> = readers.iter().map(|&reader| self.local_rank(reader)).collect();
        let written = {
            let mut queues = self.queues.lock();
            self.recycle_read(&mut queues);
            queues
                .segments
                .write(&unserved, call, metadata, parts)
                .map(|sent| queues.sent.push_mut(sent).extent())
        };
        let extent = written.map_err(|error| self.watch.fail(error))?;
        let descriptor = [tag.channel, tag.sequence, extent.offset, extent.len];
        self.wait(call, |_| {
            unserved.retain(|&reader| !self.control().push(self.attachment.local_rank, reader, descriptor));
            Ok(Look::awaiting(self.ranks(unserved.iter().copied()), false))
        })
    }

    /// The message with `tag` from `sender` if it has arrived, checked to belong to `call`.
    fn open(&self, queues: &mut Queues, sender: usize, tag: Tag, call: &Call) -> Result<Option<Incoming>> {
        let local_rank = self.local_rank(sender);
        let Some(extent) = queues.arrived.remove(&(local_rank, tag)) else { return Ok(None) };
        let message = queues.segments.read(local_rank, self.attachment.local_rank, extent)?;
        tag.compare(self.watch.rank(), call, sender, (message.fingerprint, &message.text))?;
        Ok(Some(message))
    }

    /// Waits for the message with `tag` from each of `senders`.
    pub fn collect(&self, senders: &[usize], tag: Tag, call: &Call) -> Result<Vec<Incoming>> {
        let mut messages: Vec<Option<Incoming>> = senders.iter().map(|_| None).collect();
        self.wait(call, |queues| {
            let mut missing = Vec::new();
            for (&sender, slot) in senders.iter().zip(&mut messages).filter(|(_, slot)| slot.is_none()) {
                *slot = self.open(queues, sender, tag, call)?;
                missing.extend(slot.is_none().then_some(sender));
            }
            Ok(Look::awaiting(missing, false))
        })?;
        Ok(messages.into_iter().flatten().collect())
    }

    /// Empties the rings, for a caller that does its own waiting.
    pub fn fetch(&self) {
        self.drain(&mut self.queues.lock());
    }

    /// The message with `tag` from `sender`, if it has been [fetched](Self::fetch).
    pub fn try_collect(&self, sender: usize, tag: Tag, call: &Call) -> Result<Option<Incoming>> {
        self.open(&mut self.queues.lock(), sender, tag, call)
    }

    /// Gives up on messages, so that their senders can have their memory back.
    pub fn discard(&self, senders: &[usize], tag: Tag) {
        let mut queues = self.queues.lock();
        for sender in senders.iter().map(|&sender| self.local_rank(sender)) {
            match queues.arrived.remove(&(sender, tag)) {
                Some(extent) => drop(queues.segments.read(sender, self.attachment.local_rank, extent)),
                None => drop(queues.unwanted.insert((sender, tag))),
            }
        }
        self.drain(&mut queues);
    }

    /// Waits until no message lends `buffer`.
    pub fn reclaim(&self, buffer: &Arc<Buffer>) -> Result<()> {
        let in_flight = {
            let queues = self.queues.lock();
            Arc::strong_count(buffer)
                > 1 + queues.sent.iter().map(|sent| sent.loans_of(buffer)).sum::<usize>()
        };
        if in_flight {
            // Peers that mirror this rank have not waited for that gather either, and never would.
            return Err(Error::InFlight);
        }
        self.wait(&Call::reclaim(), |queues| {
            let lending = queues.sent.iter().filter(|sent| sent.loans_of(buffer) > 0);
            let readers = self.ranks(lending.flat_map(|sent| sent.awaited(self.control())));
            self.recycle_read(queues);
            Ok(Look::awaiting(readers, true))
        })
    }

    fn recycle_read(&self, queues: &mut Queues) {
        for sent in queues.sent.extract_if(.., |sent| sent.awaited(self.control()).next().is_none()) {
            queues.segments.recycle(sent);
        }
    }

    fn drain(&self, queues: &mut Queues) {
        for sender in 0..self.job_ranks.len() {
            while let Some([channel, sequence, offset, len]) =
                self.control().pop(sender, self.attachment.local_rank)
            {
                let (key, extent) = ((sender, Tag { channel, sequence }), Extent { offset, len });
                if queues.unwanted.remove(&key) {
                    drop(queues.segments.read(sender, self.attachment.local_rank, extent));
                } else {
                    queues.arrived.insert(key, extent);
                }
            }
        }
    }

    fn wait(&self, call: &Call, mut look: impl FnMut(&mut Queues) -> Result<Look<()>>) -> Result<()> {
        let mut wait = Wait::new(self.watch(), call);
        loop {
            let wakeups = self.attachment.wakeups();
            let found = {
                let mut queues = self.queues.lock();
                self.drain(&mut queues);
                look(&mut queues)
            };
            let Look::Missing(missing) = found.map_err(|error| self.watch.fail(error))? else {
                return Ok(());
            };
            self.watch.check()?;
            while wait.elapsed() < self.awake && self.attachment.wakeups() == wakeups {
                if wait.elapsed() < SPIN { hint::spin_loop() } else { thread::yield_now() }
            }
            if (self.attachment.wakeups() == wakeups || wait.elapsed() >= POLL_INTERVAL)
                && wait.check(missing)?
            {
                self.attachment.sleep(wakeups, POLL_INTERVAL);
            }
        }
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        self.control().file.keep_segments.store(true, Ordering::Release);
        orphans::keep(
            &self.attachment.control,
            self.queues.get_mut().sent.drain(..).filter(Outgoing::has_loans),
        );
    }
}
