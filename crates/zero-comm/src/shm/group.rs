//! Collectives and messages as letters: each is posted when it starts, and read when it is waited for.
//!
//! The copies happen in `wait`, on the caller's thread. CPU ranks have no idle core for another thread to use,
//! a prefetched gather needs no memory until then, and its output is still in cache when it is used.

use std::sync::Arc;

use zero_device::{Buffer, DType, Device, View};

use super::endpoint::Endpoint;
use super::letter::{Enclosure, Letter};
use crate::shard::{others, place, sum_job};
use crate::tag::{Numbering, Tag};
use crate::transport::{Transport, with_own_part};
use crate::watch::Watch;
use crate::{Call, Gradient, Message, Pending, Reduce, Reduction, Result, Shard, Traffic, shard_range};

pub(crate) struct Group {
    endpoint: Arc<Endpoint>,
    device: Device,
    rank: usize,
    /// Each member's rank in the job.
    members: Vec<usize>,
    numbering: Numbering,
}

/// Letters on their way to this rank, discarded if this is dropped first.
struct Expected {
    endpoint: Arc<Endpoint>,
    senders: Vec<usize>,
    tag: Tag,
    call: Call,
}

impl Expected {
    /// `self` must outlive the letters: its endpoint is what tells peers that this rank may still be reading.
    fn collect(&mut self) -> Result<Vec<Letter>> {
        self.endpoint.collect(&std::mem::take(&mut self.senders), self.tag, &self.call)
    }
}

impl Drop for Expected {
    fn drop(&mut self) {
        if !self.senders.is_empty() {
            self.endpoint.discard(&self.senders, self.tag);
        }
    }
}

/// The part of a gradient that `rank` sums: `None` if it adds nothing.
fn term(gradient: &Gradient, size: usize, rank: usize) -> Option<View<'_>> {
    let Gradient::Full(full) = gradient else { return None };
    Some(full.view().range(shard_range(full.len(), size, rank)))
}

impl Group {
    pub fn new(endpoint: Arc<Endpoint>, device: Device, members: Vec<usize>, channel: u64) -> Self {
        let rank = members.binary_search(&endpoint.watch().rank()).expect("a rank is in its group");
        Self { endpoint, device, rank, numbering: Numbering::new(channel, members.len()), members }
    }

    /// Numbers a collective, in which every other member sends this rank one letter.
    fn begin(&self, call: Call) -> Expected {
        let tag = self.numbering.collective();
        let senders = others(self.size(), self.rank).map(|other| self.members[other]).collect();
        Expected { endpoint: self.endpoint.clone(), senders, tag, call }
    }

    /// Begins a collective in which all get the same letter.
    fn broadcast(&self, call: Call, note: &[u8], parts: &[Enclosure<'_>]) -> Result<Expected> {
        let expected = self.begin(call);
        self.endpoint.post(&expected.senders, expected.tag, &expected.call, note, parts)?;
        Ok(expected)
    }
}

impl Transport for Group {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.members.len()
    }

    fn local(&self) -> (usize, usize) {
        self.endpoint.local()
    }

    fn machine_of(&self, _: usize) -> usize {
        0
    }

    fn traffic(&self) -> Traffic {
        self.endpoint.traffic()
    }

    fn device(&self) -> &Device {
        &self.device
    }

    fn default_reduction(&self) -> Reduction {
        Reduction::Ordered
    }

    fn alloc_shards(&self, shards: &[(DType, usize)]) -> Result<Vec<Buffer>> {
        if self.size() > 1 {
            return self.endpoint.alloc(shards);
        }
        shards.iter().map(|&(dtype, len)| Ok(self.device.zeros(dtype, len)?)).collect()
    }

    fn reclaim(&self, shard: &Arc<Buffer>) -> Result<()> {
        self.endpoint.reclaim(shard)
    }

    fn exchange(&self, call: Call, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        let letters = self.broadcast(call, bytes, &[])?.collect()?;
        let mut notes: Vec<_> =
            letters.into_iter().map(|mut letter| std::mem::take(&mut letter.note)).collect();
        notes.insert(self.rank, bytes.to_vec());
        Ok(notes)
    }

    fn all_gather(&self, call: Call, shards: Vec<Shard>) -> Result<Pending<Vec<Buffer>>> {
        let loans: Vec<_> = shards.iter().map(|shard| Enclosure::Loan(&shard.buffer)).collect();
        let mut expected = self.broadcast(call, &[], &loans)?;
        let (device, size, rank) = (self.device.clone(), self.size(), self.rank);
        Ok(Pending::new(move || {
            let outputs = shards.iter().map(|shard| device.scratch(shard.buffer.dtype(), shard.numel));
            let mut outputs = outputs.collect::<Result<Vec<_>, _>>()?;
            // This rank's own part goes first, which gives a late peer time to post.
            place(&device, &mut outputs, size, rank, shards.iter().map(Shard::buffer))?;
            for (owner, letter) in others(size, rank).zip(expected.collect()?) {
                place(&device, &mut outputs, size, owner, letter.parts())?;
            }
            Ok(outputs)
        }))
    }

    /// Rank order is also the cheapest here, so it serves both kinds of reduction.
    fn reduce_scatter(
        &self,
        call: Call,
        mut parts: Vec<Reduce>,
        _: Reduction,
    ) -> Result<Pending<Vec<Buffer>>> {
        let mut expected = self.begin(call);
        let (device, size, rank) = (self.device.clone(), self.size(), self.rank);
        let nothing = Buffer::from_vec(Vec::<f32>::new());
        for owner in others(size, rank) {
            let terms = parts.iter().map(|part| term(&part.gradient, size, owner).unwrap_or(nothing.view()));
            let terms: Vec<_> = terms.map(Enclosure::Copy).collect();
            self.endpoint.post(&[self.members[owner]], expected.tag, &expected.call, &[], &terms)?;
        }
        Ok(Pending::new(move || {
            let letters = expected.collect()?;
            let jobs = parts.iter_mut().enumerate().map(|(index, part)| {
                let mut terms: Vec<_> =
                    letters.iter().map(|letter| Some(letter.parts()[index].view())).collect();
                terms.insert(rank, term(&part.gradient, size, rank));
                let len = shard_range(part.numel, size, rank).len();
                sum_job(&mut part.sum, len, part.fresh, terms.into_iter().flatten())
            });
            device.accumulate(jobs.collect())?;
            Ok(parts.into_iter().map(|part| part.sum).collect())
        }))
    }

    fn all_to_all(&self, call: Call, mut parts: Vec<Buffer>) -> Result<Pending<Vec<Buffer>>> {
        let mut expected = self.begin(call);
        for peer in others(self.size(), self.rank) {
            let payload = [Enclosure::Copy(parts[peer].view())];
            self.endpoint.post(&[self.members[peer]], expected.tag, &expected.call, &[], &payload)?;
        }
        let (device, rank, own) = (self.device.clone(), self.rank, parts.swap_remove(self.rank));
        Ok(Pending::new(move || {
            let messages = expected.collect()?.into_iter().map(|letter| letter.into_message(&device));
            with_own_part(messages, rank, own)
        }))
    }

    fn send_receive(
        &self,
        sends: Vec<(usize, Call, Message)>,
        receives: Vec<(usize, Call)>,
    ) -> Result<Pending<Vec<Message>>> {
        for (peer, call, message) in sends {
            let parts: Vec<_> = message.buffers.iter().map(|buffer| Enclosure::Copy(buffer.view())).collect();
            let tag = self.numbering.send(peer);
            self.endpoint.post(&[self.members[peer]], tag, &call, &message.header, &parts)?;
        }
        let expect = |(peer, call): (usize, Call)| {
            let tag = self.numbering.receive(peer);
            Expected { endpoint: self.endpoint.clone(), senders: vec![self.members[peer]], tag, call }
        };
        let expected: Vec<_> = receives.into_iter().map(expect).collect();
        let device = self.device.clone();
        let receive = move |mut expected: Expected| expected.collect()?.remove(0).into_message(&device);
        Ok(Pending::new(move || expected.into_iter().map(receive).collect()))
    }

    fn split(&self, members: &[usize]) -> Result<Arc<dyn Transport>> {
        let members = members.iter().map(|&member| self.members[member]).collect();
        Ok(Arc::new(Self::new(self.endpoint.clone(), self.device.clone(), members, self.numbering.split())))
    }

    fn watch(&self) -> &dyn Watch {
        self.endpoint.watch()
    }
}
