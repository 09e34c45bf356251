//! One call's traffic: letters to the ranks of this machine, and postcards and parcels to the others.
//!
//! Its waits are futures that nothing wakes. The session polls them after each turn that it gives MPI.

use std::ffi::c_int;
use std::future::poll_fn;
use std::ops::Range;
use std::sync::Arc;
use std::task::Poll;

use parking_lot::Mutex;
use zero_device::{Buffer, DType, Device};

use super::link::{Landing, Link, Piece, Transfer};
use super::network::Network;
use super::wire::{Note, Postcard};
use crate::shm::{Enclosure, Endpoint, Letter};
use crate::tag::Tag;
use crate::transport::{dtype_code, dtype_of};
use crate::watch::{Look, Missing, Watch};
use crate::{Call, Message, Result};

/// The first word from a rank in a call.
pub(super) enum Arrival {
    Near(Letter),
    Far(usize, Postcard),
}

/// All that a rank [sent](Operation::send).
pub(super) enum Delivery {
    Near(Letter),
    Far(Message),
}

impl Delivery {
    pub fn parts(&self) -> &[Buffer] {
        match self {
            Self::Near(letter) => letter.parts(),
            Self::Far(message) => &message.buffers,
        }
    }

    pub fn into_message(self, device: &Device) -> Result<Message> {
        match self {
            Self::Near(letter) => letter.into_message(device),
            Self::Far(message) => Ok(message),
        }
    }
}

/// Ranks are numbered as in the whole job.
pub(super) struct Operation {
    network: Arc<Network>,
    endpoint: Option<Arc<Endpoint>>,
    pub device: Device,
    call: Call,
    /// Whom it last found itself waiting for.
    pub missing: Arc<Mutex<Missing>>,
    /// Parcels that have been announced, each with its reader and label.
    held: Vec<(usize, c_int, Vec<Piece>)>,
    sends: Vec<Transfer<Vec<Piece>>>,
}

/// A note, followed by each piece's dtype and length and by the number of pieces.
fn describe(note: &[u8], pieces: &[Piece]) -> Vec<u8> {
    let table = pieces.iter().flat_map(|piece| [dtype_code(piece.buffer.dtype()), piece.range.len()]);
    note.iter().copied().chain(table.chain([pieces.len()]).flat_map(usize::to_ne_bytes)).collect()
}

/// Takes what [`describe`] added off the end of `note`.
fn description(note: &mut Vec<u8>) -> Vec<(DType, usize)> {
    let mut pop = || bytemuck::pod_read_unaligned::<usize>(&note.split_off(note.len() - size_of::<usize>()));
    let mut table: Vec<_> =
        (0..pop()).map(|_| (pop(), pop())).map(|(len, code)| (dtype_of(code), len)).collect();
    table.reverse();
    table
}

/// A landing for all of each of `buffers[from..]`.
fn whole(peer: usize, label: c_int, buffers: &[Buffer], from: usize) -> Landing {
    Landing {
        peer: Some(peer),
        label,
        places: (from..buffers.len()).map(|at| (at, 0..buffers[at].len())).collect(),
    }
}

impl Operation {
    pub fn new(network: Arc<Network>, endpoint: Option<Arc<Endpoint>>, device: Device, call: Call) -> Self {
        Self { network, endpoint, device, call, missing: Arc::default(), held: Vec::new(), sends: Vec::new() }
    }

    /// The endpoint, if `peer` is reached through it.
    fn near(&self, peer: usize) -> Option<&Endpoint> {
        let (_, seated) = self.network.board.as_ref()?;
        self.endpoint.as_deref().filter(|_| seated.binary_search(&peer).is_ok())
    }

    /// Posts one letter to `peers`, who are all on this machine.
    pub fn post(&self, peers: &[usize], tag: Tag, parts: &[Enclosure<'_>]) -> Result<()> {
        self.endpoint.as_ref().map_or(Ok(()), |endpoint| endpoint.post(peers, tag, &self.call, &[], parts))
    }

    /// Announces `pieces` to a rank on another machine, which knows their sizes and will [land](Self::land) them.
    /// They go when this rank next receives, or on [`release`](Self::release).
    pub fn ship(&mut self, peer: usize, tag: Tag, note: &[u8], pieces: Vec<Piece>) -> Result<()> {
        let label = self.network.wire().post(peer, tag, &self.call, note)?;
        self.held.push((peer, label, pieces));
        Ok(())
    }

    /// Starts sending all that has been announced.
    pub fn release(&mut self, link: &mut Link) -> Result<()> {
        for (peer, label, pieces) in self.held.drain(..) {
            self.sends.push(link.send(peer, label, pieces)?);
        }
        Ok(())
    }

    /// Sends a note and `pieces` to any rank, which will [receive](Self::receive) them.
    pub fn send(&mut self, peer: usize, tag: Tag, note: &[u8], pieces: Vec<Piece>) -> Result<()> {
        let Some(endpoint) = self.near(peer) else {
            return self.ship(peer, tag, &describe(note, &pieces), pieces);
        };
        let parts: Vec<_> = pieces.iter().map(|piece| Enclosure::Copy(piece.view())).collect();
        endpoint.post(&[peer], tag, &self.call, note, &parts)
    }

    async fn until<T>(&self, mut look: impl FnMut() -> Result<Look<T>>) -> Result<T> {
        poll_fn(|_| match look()? {
            Look::Ready(value) => Poll::Ready(Ok(value)),
            Look::Missing(missing) => {
                *self.missing.lock() = missing;
                Poll::Pending
            }
        })
        .await
    }

    /// The first word from each of `senders`, checked to belong to this call.
    pub async fn arrivals(&self, senders: &[(usize, Tag)], committed: bool) -> Result<Vec<Arrival>> {
        let mut arrivals: Vec<Option<Arrival>> = senders.iter().map(|_| None).collect();
        self.until(|| {
            let mut missing = Vec::new();
            for (&(peer, tag), slot) in senders.iter().zip(&mut arrivals).filter(|(_, slot)| slot.is_none()) {
                if let Some(endpoint) = self.near(peer) {
                    *slot = endpoint.try_collect(peer, tag, &self.call)?.map(Arrival::Near);
                } else if let Some(card) = self.network.wire().take(peer, tag) {
                    tag.compare(self.network.rank(), &self.call, peer, (card.fingerprint, &card.text))?;
                    *slot = Some(Arrival::Far(peer, card));
                }
                missing.extend(slot.is_none().then_some(peer));
            }
            Ok(Look::awaiting(missing, committed))
        })
        .await?;
        Ok(arrivals.into_iter().flatten().collect())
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
            Ok(Look::Missing(Missing { ranks, committed: true }))
        })
        .await
    }

    /// Receives into `buffers`, and sends what was announced.
    ///
    /// MPI sends a long message when its reader asks for it. Were a rank's data to leave before it had asked for
    /// its peer's, the request would queue behind that data, and the link would carry one direction at a time.
    /// So sends and receives start together, with no turn for MPI in between.
    async fn swap(&mut self, buffers: Vec<Buffer>, landings: &[Landing]) -> Result<Vec<Buffer>> {
        let transfer = {
            let network = self.network.clone();
            let link = &mut network.wire().link;
            self.release(link)?;
            link.receive(buffers, landings)?
        };
        Ok(self.finish(&mut [transfer]).await?.remove(0))
    }

    /// Receives each shipment straight into `buffers`, a piece into each at the range that `range` gives for
    /// the shipment's key and the buffer's length.
    pub async fn land(
        &mut self,
        buffers: Vec<Buffer>,
        shipments: Vec<(usize, &Arrival)>,
        range: impl Fn(usize, usize) -> Range<usize>,
    ) -> Result<Vec<Buffer>> {
        let landing = |(key, arrival): (usize, &Arrival)| {
            let Arrival::Far(peer, card) = arrival else { return None };
            let places = buffers.iter().map(|buffer| range(key, buffer.len())).enumerate().collect();
            Some(Landing { peer: Some(*peer), label: card.label, places })
        };
        let landings: Vec<_> = shipments.into_iter().filter_map(landing).collect();
        self.swap(buffers, &landings).await
    }

    /// What each of `senders` sent. Data from other machines arrives in buffers from `allocate`.
    pub async fn receive(
        &mut self,
        senders: &[(usize, Tag)],
        committed: bool,
        allocate: fn(&Device, DType, usize) -> zero_device::Result<Buffer>,
    ) -> Result<Vec<Delivery>> {
        let arrivals = self.arrivals(senders, committed).await?;
        let (mut notes, mut landings) = (Vec::new(), Vec::new());
        for arrival in &arrivals {
            if let Arrival::Far(peer, Postcard { note: Note::Follows(len), label, .. }) = arrival {
                notes.push(self.device.zeros(DType::U8, *len)?);
                landings.push(whole(*peer, *label, &notes, notes.len() - 1));
            }
        }
        let notes = self.network.wire().link.receive(notes, &landings)?;
        let mut notes = self.finish(&mut [notes]).await?.remove(0).into_iter();

        let (mut deliveries, mut counts) = (Vec::new(), Vec::new());
        let (mut buffers, mut landings) = (Vec::new(), Vec::new());
        for arrival in arrivals {
            let from = buffers.len();
            deliveries.push(match arrival {
                Arrival::Near(letter) => Delivery::Near(letter),
                Arrival::Far(peer, Postcard { note, label, .. }) => {
                    let mut header = match note {
                        Note::Here(note) => note,
                        Note::Follows(_) => notes.next().expect("each long note was received").into_vec()?,
                    };
                    for (dtype, len) in description(&mut header) {
                        buffers.push(allocate(&self.device, dtype, len)?);
                    }
                    landings.push(whole(peer, label, &buffers, from));
                    Delivery::Far(Message { header, buffers: Vec::new() })
                }
            });
            counts.push(buffers.len() - from);
        }
        let mut buffers = self.swap(buffers, &landings).await?.into_iter();
        for (delivery, count) in deliveries.iter_mut().zip(counts) {
            if let Delivery::Far(message) = delivery {
                message.buffers.extend(buffers.by_ref().take(count));
            }
        }
        Ok(deliveries)
    }

    /// Waits until all that was shipped has gone. Its readers must have made the call.
    pub async fn flush(&mut self) -> Result<()> {
        let mut sends = std::mem::take(&mut self.sends);
        self.finish(&mut sends).await.map(drop)
    }
}
