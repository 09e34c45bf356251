//! Collectives and messages across machines.
//!
//! Every collective begins alike: a member sends to its neighbours, and once it has heard from them, to its peers of
//! the first round. Each message carries the call's fingerprint. So if calls differ, some rank sees both, and no rank
//! finishes, since a collective ends only when word from every member has come through.

use std::sync::Arc;

use zero_device::{Buffer, DType, Device};

use super::collective::Collective;
use super::gather::{self, Gathered};
use super::link::Piece;
use super::operation::{Delivery, Operation};
use super::reduce;
use super::scatter::{Merge, Term, scatter};
use super::session::{Membership, Session};
use crate::tag::{Numbering, Tag};
use crate::transport::{HostGroup, Transport};
use crate::tree::{Layout, renumber};
use crate::watch::Watch;
use crate::{Call, Error, Message, Pending, Reduce, Reduction, Result, Shard, Traffic, shm};

pub(super) struct Group {
    membership: Arc<Membership>,
    /// Each member's rank in the job, ascending.
    ranks: Arc<[usize]>,
    /// By who shares memory.
    layout: Arc<Layout>,
    rank: usize,
    numbering: Numbering,
    /// Each member's machine, even where it shares no memory with the others there.
    machines: Vec<usize>,
    /// The same group over shared memory, if all of it is on this machine.
    near: Option<shm::Group>,
}

impl Group {
    /// The group of all ranks, once each has been heard from, so that a network which does not connect them shows now.
    pub fn world(membership: Membership) -> Result<Arc<dyn Transport>> {
        let ranks = (0..membership.session.size()).collect();
        let group = Self::new(Arc::new(membership), ranks, 0);
        match group.exchange(Call::new("joining the job"), &[]) {
            // A quicker rank has joined and failed. This one's first call says so, and it prints no second cause.
            Ok(_) | Err(Error::Aborted { .. }) => Ok(Arc::new(group)),
            Err(error) => Err(error),
        }
    }

    fn new(membership: Arc<Membership>, ranks: Arc<[usize]>, channel: u64) -> Self {
        let session = &membership.session;
        let rank = ranks.binary_search(&session.network.rank()).expect("a rank is in its group");
        let numbering = Numbering::new(channel, ranks.len());
        let machines = renumber(ranks.iter().map(|&rank| session.leaders[rank]));
        let layout = Arc::new(Layout::new(ranks.iter().map(|&rank| session.memory_of(rank))));
        let endpoint = session.endpoint.clone().filter(|_| layout.machines() == 1);
        let near =
            endpoint.map(|near| shm::Group::new(near, session.device.clone(), ranks.to_vec(), channel));
        Self { membership, ranks, layout, rank, numbering, machines, near }
    }

    fn session(&self) -> &Session {
        &self.membership.session
    }

    /// Numbers and starts a collective. `start` runs now, its future as a task, and `finish` in the handle's `wait`.
    fn collective<F, T: Send + 'static, R: 'static>(
        &self,
        call: Call,
        start: impl FnOnce(Operation, Collective) -> Result<F>,
        finish: impl FnOnce(T, &Device) -> Result<R> + Send + 'static,
    ) -> Result<Pending<R>>
    where
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let collective =
            Collective { layout: self.layout.clone(), me: self.rank, tag: self.numbering.collective() };
        let device = self.device().clone();
        let pending =
            self.membership.start(call, &self.ranks, true, |operation| start(operation, collective))?;
        Ok(pending.and_then(move |value| finish(value, &device)))
    }
}

impl Transport for Group {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.ranks.len()
    }

    fn local(&self) -> (usize, usize) {
        self.session().local
    }

    fn core_sharers(&self) -> usize {
        self.session().sharers
    }

    fn machine_of(&self, member: usize) -> usize {
        self.machines[member]
    }

    fn host(&self) -> &dyn HostGroup {
        self
    }

    fn device(&self) -> &Device {
        &self.session().device
    }

    fn default_reduction(&self) -> Reduction {
        if self.local().1 == self.session().size() { Reduction::Ordered } else { Reduction::Local }
    }

    fn alloc_shards(&self, shards: &[(DType, usize)]) -> Result<Vec<Buffer>> {
        match &self.session().endpoint {
            Some(endpoint) if !self.layout.neighbours(self.rank).is_empty() => endpoint.alloc(shards),
            _ => shards.iter().map(|&(dtype, len)| Ok(self.device().zeros(dtype, len)?)).collect(),
        }
    }

    fn reclaim(&self, shard: &Arc<Buffer>) -> Result<()> {
        self.session().reclaim(shard)
    }

    fn exchange(&self, call: Call, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        if let Some(near) = &self.near {
            return near.exchange(call, bytes);
        }
        let start = |operation, collective| gather::exchange(operation, collective, bytes);
        self.collective(call, start, |all, _| Ok(all))?.wait()
    }

    fn all_gather(&self, call: Call, shards: Vec<Shard>) -> Result<Pending<Vec<Buffer>>> {
        if let Some(near) = &self.near {
            return near.all_gather(call, shards);
        }
        let start = |operation, collective| gather::all_gather(operation, collective, &shards);
        let pending = self.collective(call, start, Gathered::finish)?;
        Ok(pending.and_then(move |outputs| {
            // Held so that a write to one is refused, as on every other transport.
            drop(shards);
            Ok(outputs)
        }))
    }

    fn reduce_scatter(
        &self,
        call: Call,
        mut parts: Vec<Reduce>,
        order: Reduction,
    ) -> Result<Pending<Vec<Buffer>>> {
        if let Some(near) = &self.near {
            return near.reduce_scatter(call, parts, order);
        }
        let (size, rank) = (self.size(), self.rank);
        let pieces = reduce::take_pieces(&mut parts, size);
        self.collective(
            call,
            |operation, collective| {
                scatter(operation, collective, pieces, reduce::merging(order), Device::scratch)
            },
            move |terms: Vec<Term>, device| reduce::add(device, parts, size, rank, &terms),
        )
    }

    fn all_to_all(&self, call: Call, parts: Vec<Buffer>) -> Result<Pending<Vec<Buffer>>> {
        if let Some(near) = &self.near {
            return near.all_to_all(call, parts);
        }
        let pieces = parts.into_iter().map(|part| vec![Piece::whole(part)]).collect();
        self.collective(
            call,
            |operation, collective| scatter(operation, collective, pieces, Merge::Never, Device::zeros),
            |terms: Vec<Term>, device| {
                terms
                    .into_iter()
                    .flat_map(|term| term.pieces)
                    .map(|piece| piece.into_buffer(device))
                    .collect()
            },
        )
    }

    fn send_receive(
        &self,
        sends: Vec<(usize, Call, Message)>,
        receives: Vec<(usize, Call)>,
    ) -> Result<Pending<Vec<Message>>> {
        if let Some(near) = &self.near {
            return near.send_receive(sends, receives);
        }
        for (peer, call, Message { header, buffers }) in sends {
            let (tag, pieces) = (self.numbering.send(peer), buffers.into_iter().map(Piece::whole).collect());
            self.session().begin(call, &self.ranks, |mut operation| {
                operation.send(peer, tag, &header, pieces)?;
                operation.release(&mut self.session().network.wire().link)
            })?;
        }
        let expect = |(peer, call): (usize, Call)| {
            let (tag, device) = (self.numbering.receive(peer), self.device().clone());
            let start = |mut operation: Operation| {
                Ok(async move { operation.receive(&[peer], tag, Device::zeros).await })
            };
            let finish = move |mut deliveries: Vec<Delivery>| deliveries.remove(0).into_message(&device);
            Ok(self.membership.start(call, &self.ranks, false, start)?.and_then(finish))
        };
        let expected = receives.into_iter().map(expect).collect::<Result<Vec<_>>>()?;
        self.session().wake();
        Ok(Pending::new(move || expected.into_iter().map(Pending::wait).collect()))
    }

    fn split(&self, members: &[usize]) -> Result<Arc<dyn Transport>> {
        let ranks = members.iter().map(|&member| self.ranks[member]).collect();
        Ok(Arc::new(Self::new(self.membership.clone(), ranks, self.numbering.split())))
    }

    fn watch(&self) -> &dyn Watch {
        &*self.session().network
    }
}

impl HostGroup for Group {
    fn job_ranks(&self) -> &[usize] {
        &self.ranks
    }

    fn traffic(&self) -> Traffic {
        let network = self.session().network.wire().link.traffic;
        let near = self.session().endpoint.as_ref().map_or(0, |endpoint| endpoint.traffic().messages);
        Traffic { messages: network.messages + near, ..network }
    }

    fn sources(&self) -> Vec<usize> {
        self.layout.sources(self.rank)
    }

    fn skip(&self) -> Tag {
        self.near.as_ref().map_or_else(|| self.numbering.collective(), HostGroup::skip)
    }

    fn probe(&self, tag: Tag, call: &Call) -> Result<()> {
        self.session().begin(call.clone(), &self.ranks, |operation| operation.probe(&self.sources(), tag))
    }
}
