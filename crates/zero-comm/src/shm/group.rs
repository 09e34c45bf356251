//! Collectives and messages in shared memory: each is posted when it starts, and read when it is waited for.
//!
//! The copies happen in `wait`, on the caller's thread. CPU ranks have no idle core for another thread to use,
//! a prefetched gather needs no memory until then, and its output is still in cache when it is used.

use std::sync::Arc;

use zero_device::{Buffer, DType, Device, View};

use super::endpoint::Endpoint;
use super::message::{Incoming, Payload};
use crate::shard::{others, place, sum_job};
use crate::tag::{Numbering, Tag};
use crate::transport::{HostGroup, Transport};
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

/// Messages on their way to this rank, discarded if this is dropped first.
struct Expected {
    endpoint: Arc<Endpoint>,
    senders: Vec<usize>,
    tag: Tag,
    call: Call,
}

impl Expected {
    /// `self` must outlive the messages: its endpoint is what tells peers that this rank may still be reading.
    fn collect(&mut self) -> Result<Vec<Incoming>> {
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

    /// Numbers a collective, in which every other member sends this rank one message.
    fn begin(&self, call: Call) -> Expected {
        let tag = self.numbering.collective();
        let senders = others(self.size(), self.rank).map(|other| self.members[other]).collect();
        Expected { endpoint: self.endpoint.clone(), senders, tag, call }
    }

    /// Begins a collective in which all get the same message.
    fn broadcast(&self, call: Call, metadata: &[u8], parts: &[Payload<'_>]) -> Result<Expected> {
        let expected = self.begin(call);
        self.endpoint.post(&expected.senders, expected.tag, &expected.call, metadata, parts)?;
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

    fn host(&self) -> &dyn HostGroup {
        self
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
        let messages = self.broadcast(call, bytes, &[])?.collect()?;
        let mut all: Vec<_> =
            messages.into_iter().map(|mut message| std::mem::take(&mut message.metadata)).collect();
        all.insert(self.rank, bytes.to_vec());
        Ok(all)
    }

    fn all_gather(&self, call: Call, shards: Vec<Shard>) -> Result<Pending<Vec<Buffer>>> {
        let loans: Vec<_> = shards.iter().map(|shard| Payload::Loan(&shard.buffer)).collect();
        let mut expected = self.broadcast(call, &[], &loans)?;
        let (device, size, rank) = (self.device.clone(), self.size(), self.rank);
        Ok(Pending::new(move || {
            let outputs = shards.iter().map(|shard| device.scratch(shard.buffer.dtype(), shard.numel));
            let mut outputs = outputs.collect::<Result<Vec<_>, _>>()?;
            // This rank's own part goes first, which gives a late peer time to post.
            place(&device, &mut outputs, size, rank, shards.iter().map(|shard| shard.buffer.view()))?;
            for (owner, message) in others(size, rank).zip(expected.collect()?) {
                place(&device, &mut outputs, size, owner, message.parts().iter().map(Buffer::view))?;
            }
            Ok(outputs)
        }))
    }

    /// Rank order is also the cheapest here, and nothing leaves the machine, so it serves every kind of reduction.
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
            let terms: Vec<_> = terms.map(Payload::Copy).collect();
            self.endpoint.post(&[self.members[owner]], expected.tag, &expected.call, &[], &terms)?;
        }
        Ok(Pending::new(move || {
            let messages = expected.collect()?;
            let jobs = parts.iter_mut().enumerate().map(|(index, part)| {
                let mut terms: Vec<_> =
                    messages.iter().map(|message| Some(message.parts()[index].view())).collect();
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
            let payload = [Payload::Copy(parts[peer].view())];
            self.endpoint.post(&[self.members[peer]], expected.tag, &expected.call, &[], &payload)?;
        }
        let (device, rank, own) = (self.device.clone(), self.rank, parts.swap_remove(self.rank));
        Ok(Pending::new(move || {
            let part = |message: Incoming| Ok(message.into_message(&device)?.buffers.remove(0));
            let mut parts = expected.collect()?.into_iter().map(part).collect::<Result<Vec<_>>>()?;
            parts.insert(rank, own);
            Ok(parts)
        }))
    }

    fn send_receive(
        &self,
        sends: Vec<(usize, Call, Message)>,
        receives: Vec<(usize, Call)>,
    ) -> Result<Pending<Vec<Message>>> {
        for (peer, call, message) in sends {
            let parts: Vec<_> = message.buffers.iter().map(|buffer| Payload::Copy(buffer.view())).collect();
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

impl HostGroup for Group {
    fn job_ranks(&self) -> &[usize] {
        &self.members
    }

    fn traffic(&self) -> Traffic {
        self.endpoint.traffic()
    }

    fn sources(&self) -> Vec<usize> {
        others(self.size(), self.rank).collect()
    }

    fn skip(&self) -> Tag {
        self.numbering.collective()
    }

    fn probe(&self, tag: Tag, call: &Call) -> Result<()> {
        self.endpoint.fetch();
        let probe = |source: usize| self.endpoint.try_collect(self.members[source], tag, call).map(drop);
        self.sources().into_iter().try_for_each(probe)
    }
}
