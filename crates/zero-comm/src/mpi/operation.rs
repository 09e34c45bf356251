//! One call's traffic: through shared memory to the ranks of this machine, and over the wire to the others.
//!
//! Its waits are futures that nothing wakes. The session polls them each time it has let MPI make progress.

use std::ffi::c_int;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;

use parking_lot::Mutex;
use zero_device::{Buffer, DType, Device};

use super::link::{Link, Piece, Ranges, Region, Transfer};
use super::network::Network;
use super::wire::{Envelope, Metadata};
use crate::shm::{Endpoint, Incoming, Payload};
use crate::tag::Tag;
use crate::transport::{dtype_code, dtype_of};
use crate::watch::{Look, Missing, Watch};
use crate::{Call, Message, Result};

/// Makes the buffers that data from other machines arrives in.
pub(super) type Allocate = fn(&Device, DType, usize) -> zero_device::Result<Buffer>;

/// What comes first of a rank's message.
enum Arrival {
    Near(Incoming),
    Far(Envelope),
}

/// All that a rank [sent](Operation::send).
pub(super) struct Delivery {
    pub metadata: Vec<u8>,
    pub pieces: Vec<Piece>,
}

impl Delivery {
    pub fn into_message(self, device: &Device) -> Result<Message> {
        let buffers =
            self.pieces.into_iter().map(|piece| piece.into_buffer(device)).collect::<Result<_>>()?;
        Ok(Message { header: self.metadata, buffers })
    }
}

/// Peers are numbered as in the group.
pub(super) struct Operation {
    network: Arc<Network>,
    endpoint: Option<Arc<Endpoint>>,
    pub device: Device,
    call: Call,
    /// Each member's rank in the job.
    ranks: Arc<[usize]>,
    /// Whom it last found itself waiting for.
    pub missing: Arc<Mutex<Missing>>,
    /// Payloads whose envelopes have been sent, each with its receiver's rank in the job and its label.
    announced: Vec<(usize, c_int, Vec<Piece>)>,
    sends: Vec<Transfer<Vec<Piece>>>,
}

/// `metadata`, followed by each piece's dtype and length and by the number of pieces.
fn describe(metadata: &[u8], pieces: &[Piece]) -> Vec<u8> {
    let table = pieces.iter().flat_map(|piece| [dtype_code(piece.view().dtype()), piece.view().len()]);
    metadata.iter().copied().chain(table.chain([pieces.len()]).flat_map(usize::to_ne_bytes)).collect()
}

/// Takes what [`describe`] added off the end of `metadata`.
fn description(metadata: &mut Vec<u8>) -> Vec<(DType, usize)> {
    let mut pop =
        || bytemuck::pod_read_unaligned::<usize>(&metadata.split_off(metadata.len() - size_of::<usize>()));
    let mut table: Vec<_> =
        (0..pop()).map(|_| (pop(), pop())).map(|(len, code)| (dtype_of(code), len)).collect();
    table.reverse();
    table
}

/// All of each of `buffers[from..]`.
fn whole(peer: usize, label: c_int, buffers: &[Buffer], from: usize) -> Region {
    Region {
        peer: Some(peer),
        label,
        ranges: (from..buffers.len()).map(|at| (at, 0..buffers[at].len())).collect(),
    }
}

impl Operation {
    pub fn new(
        network: Arc<Network>,
        endpoint: Option<Arc<Endpoint>>,
        device: Device,
        ranks: Arc<[usize]>,
        call: Call,
    ) -> Self {
        let (announced, sends) = (Vec::new(), Vec::new());
        Self { network, endpoint, device, call, ranks, missing: Arc::default(), announced, sends }
    }

    /// The endpoint, if `peer` is reached through it.
    fn near(&self, peer: usize) -> Option<&Endpoint> {
        let (_, job_ranks) = self.network.control.as_ref()?;
        self.endpoint.as_deref().filter(|_| job_ranks.binary_search(&self.ranks[peer]).is_ok())
    }

    /// Posts one message to `peers`, who are all on this machine.
    pub fn post(&self, peers: &[usize], tag: Tag, metadata: &[u8], parts: &[Payload<'_>]) -> Result<()> {
        let peers: Vec<_> = peers.iter().map(|&peer| self.ranks[peer]).collect();
        self.endpoint
            .as_ref()
            .map_or(Ok(()), |endpoint| endpoint.post(&peers, tag, &self.call, metadata, parts))
    }

    /// Sends to any member, which will [receive](Self::receive) it. To another machine, the pieces go when this rank
    /// next receives, or on [`release`](Self::release).
    pub fn send(&mut self, peer: usize, tag: Tag, metadata: &[u8], pieces: Vec<Piece>) -> Result<()> {
        if self.near(peer).is_some() {
            let parts: Vec<_> = pieces.iter().map(|piece| Payload::Copy(piece.view())).collect();
            return self.post(&[peer], tag, metadata, &parts);
        }
        let label =
            self.network.wire().post(self.ranks[peer], tag, &self.call, &describe(metadata, &pieces))?;
        self.announced.push((self.ranks[peer], label, pieces));
        Ok(())
    }

    /// Starts sending the payloads that have been announced.
    pub fn release(&mut self, link: &mut Link) -> Result<()> {
        for (peer, label, pieces) in self.announced.drain(..) {
            self.sends.push(link.send(peer, label, pieces)?);
        }
        Ok(())
    }

    async fn until<T>(&self, mut look: impl FnMut() -> Result<Look<T>>) -> Result<T> {
        poll_fn(|_| match look()? {
            Look::Ready(value) => Poll::Ready(Ok(value)),
            Look::Missing(missing) => {
                *self.missing.lock() = Missing { group: Some(self.ranks.clone()), ..missing };
                Poll::Pending
            }
        })
        .await
    }

    /// The start of each of the `senders`' messages, checked to belong to this call.
    async fn arrivals(&self, senders: &[usize], tag: Tag) -> Result<Vec<Arrival>> {
        let mut arrivals: Vec<Option<Arrival>> = senders.iter().map(|_| None).collect();
        self.until(|| {
            let mut missing = Vec::new();
            for (&peer, slot) in senders.iter().zip(&mut arrivals).filter(|(_, slot)| slot.is_none()) {
                *slot = self.take(peer, tag)?;
                missing.extend(slot.is_none().then_some(self.ranks[peer]));
            }
            Ok(Look::awaiting(missing, false))
        })
        .await?;
        Ok(arrivals.into_iter().flatten().collect())
    }

    fn take(&self, peer: usize, tag: Tag) -> Result<Option<Arrival>> {
        let rank = self.ranks[peer];
        if let Some(endpoint) = self.near(peer) {
            return Ok(endpoint.try_collect(rank, tag, &self.call)?.map(Arrival::Near));
        }
        let Some(envelope) = self.network.wire().take(rank, tag) else { return Ok(None) };
        tag.compare(self.network.rank(), &self.call, rank, (envelope.fingerprint, &envelope.text))?;
        Ok(Some(Arrival::Far(envelope)))
    }

    /// Fails if one of `senders` has sent a message of another call under `tag`.
    pub fn probe(&self, senders: &[usize], tag: Tag) -> Result<()> {
        senders.iter().try_for_each(|&peer| self.take(peer, tag).map(drop))
    }

    async fn finish<T: Default>(&self, transfers: &mut [Transfer<T>]) -> Result<Vec<T>> {
        let mut done = Vec::with_capacity(transfers.len());
        self.until(|| {
            while let Some(memory) = transfers.get_mut(done.len()).and_then(Transfer::take) {
                done.push(memory);
            }
            if done.len() == transfers.len() {
                return Ok(Look::Ready(std::mem::take(&mut done)));
            }
            let wire = self.network.wire();
            let mut ranks: Vec<_> =
                transfers.iter().flat_map(|transfer| wire.link.awaited(transfer)).collect();
            ranks.sort_unstable();
            ranks.dedup();
            Ok(Look::Missing(Missing { ranks, committed: true, group: None }))
        })
        .await
    }

    /// Sends from and receives into `buffers`, and sends what was announced.
    ///
    /// MPI sends a long message when its reader asks for it. Were a rank's data to leave before it had asked for
    /// its peer's, the request would queue behind that data, and the link would carry one direction at a time.
    /// So sends and receives start together, with no progress by MPI in between.
    async fn transfer(
        &mut self,
        buffers: Vec<Buffer>,
        sends: &[Region],
        receives: &[Region],
    ) -> Result<Vec<Buffer>> {
        let transfer = {
            let network = self.network.clone();
            let link = &mut network.wire().link;
            self.release(link)?;
            link.transfer(buffers, sends, receives)?
        };
        Ok(self.finish(&mut [transfer]).await?.remove(0))
    }

    /// Sends some ranges of `buffers` to other machines, and receives others in place. Both ends know the lengths.
    pub async fn swap_ranges(
        &mut self,
        buffers: Vec<Buffer>,
        tag: Tag,
        sends: Vec<(usize, Ranges)>,
        receives: Vec<(usize, Ranges)>,
    ) -> Result<Vec<Buffer>> {
        let announce = |(peer, ranges): (usize, Ranges)| {
            let label = self.network.wire().post(self.ranks[peer], tag, &self.call, &[])?;
            Ok(Region { peer: Some(self.ranks[peer]), label, ranges })
        };
        let sends = sends.into_iter().map(announce).collect::<Result<Vec<_>>>()?;
        let senders: Vec<_> = receives.iter().map(|receive| receive.0).collect();
        let region = |((peer, ranges), arrival): ((usize, Ranges), Arrival)| match arrival {
            Arrival::Far(envelope) => Region { peer: Some(self.ranks[peer]), label: envelope.label, ranges },
            Arrival::Near(_) => unreachable!("the senders are on other machines"),
        };
        let arrivals = self.arrivals(&senders, tag).await?;
        let receives: Vec<_> = receives.into_iter().zip(arrivals).map(region).collect();
        self.transfer(buffers, &sends, &receives).await
    }

    /// What each of `senders` sent.
    pub async fn receive(
        &mut self,
        senders: &[usize],
        tag: Tag,
        allocate: Allocate,
    ) -> Result<Vec<Delivery>> {
        let arrivals = self.arrivals(senders, tag).await?;
        let (mut long, mut regions) = (Vec::new(), Vec::new());
        for (&peer, arrival) in senders.iter().zip(&arrivals) {
            if let Arrival::Far(Envelope { metadata: Metadata::Follows(len), label, .. }) = arrival {
                long.push(self.device.zeros(DType::U8, *len)?);
                regions.push(whole(self.ranks[peer], *label, &long, long.len() - 1));
            }
        }
        let long = self.network.wire().link.transfer(long, &[], &regions)?;
        let mut long = self.finish(&mut [long]).await?.remove(0).into_iter();

        let (mut deliveries, mut counts) = (Vec::new(), Vec::new());
        let (mut buffers, mut regions) = (Vec::new(), Vec::new());
        for (&peer, arrival) in senders.iter().zip(arrivals) {
            let from = buffers.len();
            deliveries.push(match arrival {
                Arrival::Near(mut message) => Delivery {
                    metadata: std::mem::take(&mut message.metadata),
                    pieces: Piece::all_of(message),
                },
                Arrival::Far(Envelope { metadata, label, .. }) => {
                    let mut metadata = match metadata {
                        Metadata::Inline(bytes) => bytes,
                        Metadata::Follows(_) => long.next().expect("it was received above").into_vec()?,
                    };
                    for (dtype, len) in description(&mut metadata) {
                        buffers.push(allocate(&self.device, dtype, len)?);
                    }
                    regions.push(whole(self.ranks[peer], label, &buffers, from));
                    Delivery { metadata, pieces: Vec::new() }
                }
            });
            counts.push(buffers.len() - from);
        }
        let mut buffers = self.transfer(buffers, &[], &regions).await?.into_iter();
        for (delivery, count) in deliveries.iter_mut().zip(counts) {
            delivery.pieces.extend(buffers.by_ref().take(count).map(Piece::whole));
        }
        Ok(deliveries)
    }

    /// Waits until all that was sent has gone. Its receivers must have made the call.
    pub async fn flush(&mut self) -> Result<()> {
        let mut sends = std::mem::take(&mut self.sends);
        self.finish(&mut sends).await.map(drop)
    }
}
