//! Collectives and messages across machines.
//!
//! In a collective's first round every member sends something to every other, so each can check every call and
//! name who is missing. Then agents relay: gathered shards to their own machine, subtotals to other machines.
//! The last copies and sums happen in `wait`, as they do over shared memory.

use std::sync::Arc;

use zero_device::{Buffer, DType, Device, View};

use super::layout::Layout;
use super::link::Piece;
use super::operation::{Arrival, Delivery, Operation};
use super::session::{Membership, Session};
use crate::shard::{others, place, sum_job};
use crate::shm::{self, Enclosure};
use crate::tag::{Numbering, Tag};
use crate::transport::{Transport, renumber, with_own_part};
use crate::watch::Watch;
use crate::{
    Call, Error, Gradient, Message, Pending, Reduce, Reduction, Result, Shard, Traffic, shard_range,
};

pub(super) struct Group {
    membership: Arc<Membership>,
    layout: Arc<Layout>,
    rank: usize,
    numbering: Numbering,
    /// Each member's machine, even where it shares no memory with the others there.
    machines: Vec<usize>,
    /// The same group over shared memory, if all of it is on this machine.
    near: Option<shm::Group>,
}

/// One member's view of one collective.
struct Round {
    layout: Arc<Layout>,
    me: usize,
    first: Tag,
    relay: Tag,
}

impl Round {
    fn others(&self) -> impl Iterator<Item = usize> + use<> {
        others(self.layout.size(), self.me)
    }

    fn from(&self, members: impl Iterator<Item = usize>, tag: Tag) -> Vec<(usize, Tag)> {
        members.map(|member| (self.layout.ranks[member], tag)).collect()
    }

    fn ranks(&self, members: &[usize]) -> Vec<usize> {
        members.iter().map(|&member| self.layout.ranks[member]).collect()
    }

    /// The other members on this machine.
    fn neighbours(&self) -> Vec<usize> {
        self.layout.around(self.me).iter().copied().filter(|&member| member != self.me).collect()
    }

    fn range(&self, owner: usize, numel: usize) -> std::ops::Range<usize> {
        shard_range(numel, self.layout.size(), owner)
    }
}

impl Group {
    /// The group of all ranks, once each has been heard from: a network that does not connect them shows now,
    /// and a later failure's notices find their connections open.
    pub fn world(membership: Membership) -> Result<Arc<dyn Transport>> {
        let ranks = (0..membership.session.size()).collect();
        let group = Self::new(Arc::new(membership), ranks, 0);
        match group.exchange(Call::new("joining the job"), &[]) {
            // A quicker rank has joined and failed. This one's first call says so, and it prints no second cause.
            Ok(_) | Err(Error::Aborted { .. }) => Ok(Arc::new(group)),
            Err(error) => Err(error),
        }
    }

    fn new(membership: Arc<Membership>, ranks: Vec<usize>, channel: u64) -> Self {
        let session = &membership.session;
        let rank = ranks.binary_search(&session.network.rank()).expect("a rank is in its group");
        let numbering = Numbering::new(channel, ranks.len());
        let machines = renumber(ranks.iter().map(|&rank| session.leaders[rank]));
        let layout = Layout::new(ranks, |rank| session.memory_of(rank));
        let endpoint = session.endpoint.clone().filter(|_| layout.around(rank).len() == layout.size());
        let near =
            endpoint.map(|near| shm::Group::new(near, session.device.clone(), layout.ranks.clone(), channel));
        Self { membership, layout: Arc::new(layout), rank, numbering, machines, near }
    }

    fn session(&self) -> &Session {
        &self.membership.session
    }

    fn round(&self) -> Round {
        let first = self.numbering.collective();
        let relay = Tag { channel: first.channel ^ (1 << 63), ..first };
        Round { layout: self.layout.clone(), me: self.rank, first, relay }
    }
}

impl Transport for Group {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.layout.size()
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

    fn traffic(&self) -> Traffic {
        let network = self.session().network.wire().link.traffic;
        let near = self.session().endpoint.as_ref().map_or(0, |endpoint| endpoint.traffic().messages);
        Traffic { messages: network.messages + near, ..network }
    }

    fn device(&self) -> &Device {
        &self.session().device
    }

    fn default_reduction(&self) -> Reduction {
        if self.local().1 == self.session().size() { Reduction::Ordered } else { Reduction::Local }
    }

    fn alloc_shards(&self, shards: &[(DType, usize)]) -> Result<Vec<Buffer>> {
        match &self.session().endpoint {
            Some(endpoint) if self.layout.around(self.rank).len() > 1 => endpoint.alloc(shards),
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
        let round = self.round();
        let peers = round.from(round.others(), round.first);
        let start = |mut operation: Operation| {
            peers.iter().try_for_each(|&(peer, tag)| operation.send(peer, tag, bytes, Vec::new()))?;
            Ok(async move { operation.receive(&peers, false, Device::zeros).await })
        };
        let deliveries = self.membership.start(call, Vec::new(), start, Ok)?.wait()?;
        let note = |delivery: Delivery| Ok(delivery.into_message(self.device())?.header);
        let mut notes = deliveries.into_iter().map(note).collect::<Result<Vec<_>>>()?;
        notes.insert(self.rank, bytes.to_vec());
        Ok(notes)
    }

    fn all_gather(&self, call: Call, shards: Vec<Shard>) -> Result<Pending<Vec<Buffer>>> {
        if let Some(near) = &self.near {
            return near.all_gather(call, shards);
        }
        let (round, shards) = (self.round(), Arc::new(shards));
        let loans = shards.iter().map(|shard| shard.buffer.clone()).collect();
        let (device, size, rank, own) = (self.device().clone(), self.size(), self.rank, shards.clone());
        let finish = move |(mut outputs, letters): Gathered| {
            place(&device, &mut outputs, size, rank, own.iter().map(Shard::buffer))?;
            for (owners, delivery) in letters {
                for (&owner, parts) in owners.iter().zip(delivery.parts().chunks(own.len().max(1))) {
                    place(&device, &mut outputs, size, owner, parts)?;
                }
            }
            Ok(outputs)
        };
        self.membership.start(call, loans, |operation| gather(operation, round, &shards), finish)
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
        let take = |part: &mut Reduce| {
            let absent = Gradient::Zeros(part.gradient.dtype());
            let full = match std::mem::replace(&mut part.gradient, absent) {
                Gradient::Full(full) => full,
                Gradient::Zeros(_) => Buffer::from_vec(Vec::<f32>::new()),
            };
            Arc::new(full)
        };
        let (round, gradients) = (self.round(), parts.iter_mut().map(take).collect());
        let (device, size, rank) = (self.device().clone(), self.size(), self.rank);
        let finish = move |terms: Terms| {
            let sources = terms.of(rank);
            let jobs = parts.iter_mut().enumerate().map(|(index, part)| {
                let len = shard_range(part.numel, size, rank).len();
                sum_job(&mut part.sum, len, part.fresh, sources.iter().map(|source| source[index]))
            });
            device.accumulate(jobs.collect())?;
            Ok(parts.into_iter().map(|part| part.sum).collect())
        };
        self.membership.start(
            call,
            Vec::new(),
            |operation| reduce(operation, round, order, gradients),
            finish,
        )
    }

    fn all_to_all(&self, call: Call, mut parts: Vec<Buffer>) -> Result<Pending<Vec<Buffer>>> {
        if let Some(near) = &self.near {
            return near.all_to_all(call, parts);
        }
        let (round, device, rank, own) =
            (self.round(), self.device().clone(), self.rank, parts.remove(self.rank));
        let peers = round.from(round.others(), round.first);
        let start = |mut operation: Operation| {
            for (&(peer, tag), part) in peers.iter().zip(parts) {
                operation.send(peer, tag, &[], vec![Piece::whole(part)])?;
            }
            Ok(async move {
                let deliveries = operation.receive(&peers, false, Device::zeros).await?;
                operation.flush().await.map(|()| deliveries)
            })
        };
        let finish = move |deliveries: Vec<Delivery>| {
            with_own_part(deliveries.into_iter().map(|delivery| delivery.into_message(&device)), rank, own)
        };
        self.membership.start(call, Vec::new(), start, finish)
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
            self.session().begin(call, |mut operation| {
                operation.send(self.layout.ranks[peer], tag, &header, pieces)?;
                operation.release(&mut self.session().network.wire().link)
            })?;
        }
        let expect = |(peer, call): (usize, Call)| {
            let (sender, device) =
                ([(self.layout.ranks[peer], self.numbering.receive(peer))], self.device().clone());
            let start = |mut operation: Operation| {
                Ok(async move { operation.receive(&sender, false, Device::zeros).await })
            };
            let finish = move |mut deliveries: Vec<Delivery>| deliveries.remove(0).into_message(&device);
            self.membership.start(call, Vec::new(), start, finish)
        };
        let expected = receives.into_iter().map(expect).collect::<Result<Vec<_>>>()?;
        self.session().rouse();
        Ok(Pending::new(move || expected.into_iter().map(Pending::wait).collect()))
    }

    fn split(&self, members: &[usize]) -> Result<Arc<dyn Transport>> {
        let ranks = members.iter().map(|&member| self.layout.ranks[member]).collect();
        Ok(Arc::new(Self::new(self.membership.clone(), ranks, self.numbering.split())))
    }

    fn watch(&self) -> &dyn Watch {
        &*self.session().network
    }
}

/// The outputs with this rank's clients' shards in place, and letters with the shards of the owners named.
type Gathered = (Vec<Buffer>, Vec<(Vec<usize>, Delivery)>);

/// Lends the shards to this machine and ships them to one agent on each other. What this rank is the agent for
/// lands in its outputs, and its neighbours get a copy.
fn gather(
    mut operation: Operation,
    round: Round,
    shards: &[Shard],
) -> Result<impl Future<Output = Result<Gathered>> + use<>> {
    let (layout, me, neighbours) = (round.layout.clone(), round.me, round.neighbours());
    let piece =
        |shard: &Shard| Piece { buffer: shard.buffer.clone(), range: 0..round.range(me, shard.numel).len() };
    // Starting after itself, so that the members do not all send to the same one at once.
    for peer in (me..layout.size()).chain(0..me).filter(|&peer| !layout.together(me, peer)) {
        let pieces =
            if layout.agent(peer, me) == peer { shards.iter().map(piece).collect() } else { Vec::new() };
        operation.ship(layout.ranks[peer], round.first, &[], pieces)?;
    }
    let loans: Vec<_> = shards.iter().map(|shard| Enclosure::Loan(&shard.buffer)).collect();
    operation.post(&round.ranks(&neighbours), round.first, &loans)?;
    let outputs = shards.iter().map(|shard| operation.device.scratch(shard.buffer.dtype(), shard.numel));
    let outputs = outputs.collect::<Result<Vec<_>, _>>()?;

    Ok(async move {
        let arrivals = operation.arrivals(&round.from(round.others(), round.first), false).await?;
        let clients: Vec<_> = layout.clients(me).collect();
        let shipments = clients.iter().map(|&owner| (owner, &arrivals[owner - usize::from(owner > me)]));
        let outputs =
            operation.land(outputs, shipments.collect(), |owner, len| round.range(owner, len)).await?;
        if !neighbours.is_empty() {
            let mut copies = Vec::new();
            for &owner in &clients {
                copies.extend(
                    outputs
                        .iter()
                        .map(|all| Enclosure::Copy(all.view().range(round.range(owner, all.len())))),
                );
            }
            operation.post(&round.ranks(&neighbours), round.relay, &copies)?;
        }
        let relayed = round.from(neighbours.iter().copied(), round.relay);
        let relayed = operation.receive(&relayed, true, Device::scratch).await?;
        operation.flush().await?;

        let lent = round.others().zip(arrivals).filter_map(|(owner, arrival)| match arrival {
            Arrival::Near(letter) => Some((vec![owner], Delivery::Near(letter))),
            Arrival::Far(..) => None,
        });
        let relayed = neighbours.iter().map(|&agent| layout.clients(agent).collect()).zip(relayed);
        Ok((outputs, lent.chain(relayed).collect()))
    })
}

/// What one member holds of a reduction.
struct Terms {
    round: Round,
    order: Reduction,
    /// An empty one stands for zeros.
    gradients: Vec<Arc<Buffer>>,
    /// From each other member, its terms for the owners that this one adds them for.
    given: Vec<Delivery>,
    /// From agents on other machines.
    subtotals: Vec<Delivery>,
}

impl Terms {
    fn own(&self, owner: usize) -> impl Iterator<Item = Piece> {
        let piece = move |full: &Arc<Buffer>| Piece {
            buffer: full.clone(),
            range: self.round.range(owner, full.len()),
        };
        self.gradients.iter().map(piece)
    }

    /// The terms that this member adds for `owner`, by source and then by tensor. Sources are in rank order.
    fn of(&self, owner: usize) -> Vec<Vec<View<'_>>> {
        let (Round { layout, me, .. }, tensors) = (&self.round, self.gradients.len());
        let (mut given, mut sources) = (self.given.iter(), Vec::new());
        for from in 0..layout.size() {
            let delivery = if from == *me { None } else { given.next() };
            let Ok(index) = layout.added_by(self.order, from, *me).binary_search(&owner) else { continue };
            sources.push(match delivery {
                Some(delivery) => {
                    delivery.parts()[index * tensors..][..tensors].iter().map(Buffer::view).collect()
                }
                None => self
                    .gradients
                    .iter()
                    .map(|full| full.view().range(self.round.range(owner, full.len())))
                    .collect(),
            });
        }
        sources.extend(
            self.subtotals.iter().map(|delivery| delivery.parts().iter().map(Buffer::view).collect()),
        );
        sources
    }

    /// This machine's fp32 sum of each tensor for `owner`: empty where no rank here has a gradient.
    fn subtotal(&self, device: &Device, owner: usize) -> Result<Vec<Piece>> {
        let sources = self.of(owner);
        let terms = |index: usize| sources.iter().map(move |source| source[index]);
        let len = |index| terms(index).map(|term| term.len()).max().unwrap_or(0);
        let sums = (0..self.gradients.len()).map(|index| device.scratch(DType::F32, len(index)));
        let mut sums = sums.collect::<Result<Vec<_>, _>>()?;
        let jobs =
            sums.iter_mut().enumerate().map(|(index, sum)| sum_job(sum, len(index), true, terms(index)));
        device.accumulate(jobs.collect())?;
        Ok(sums.into_iter().map(Piece::whole).collect())
    }
}

/// Gives each term to its adder. An adder that is not the owner sends the owner its machine's subtotal.
fn reduce(
    mut operation: Operation,
    round: Round,
    order: Reduction,
    gradients: Vec<Arc<Buffer>>,
) -> Result<impl Future<Output = Result<Terms>>> {
    let (layout, me, first, relay) = (round.layout.clone(), round.me, round.first, round.relay);
    let mut terms = Terms { round, order, gradients, given: Vec::new(), subtotals: Vec::new() };
    for adder in (me + 1..layout.size()).chain(0..me) {
        let pieces =
            layout.added_by(order, me, adder).into_iter().flat_map(|owner| terms.own(owner)).collect();
        operation.send(layout.ranks[adder], first, &[], pieces)?;
    }

    Ok(async move {
        let senders = terms.round.from(terms.round.others(), first);
        terms.given = operation.receive(&senders, false, Device::scratch).await?;
        for owner in layout.added_by(order, me, me).into_iter().filter(|&owner| owner != me) {
            let subtotal = terms.subtotal(&operation.device, owner)?;
            operation.send(layout.ranks[owner], relay, &[], subtotal)?;
        }
        let agents = terms.round.others().filter(|&other| layout.adder(order, other, me) == other);
        terms.subtotals = operation.receive(&terms.round.from(agents, relay), true, Device::scratch).await?;
        operation.flush().await?;
        Ok(terms)
    })
}
