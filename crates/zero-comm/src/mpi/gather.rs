//! Collectives in which every member gets every member's data, which enters each machine once.
//!
//! A member posts its own to its neighbours. The gateways run the rounds, and relay what they got to theirs.

use zero_device::{Buffer, Device};

use super::collective::Collective;
use super::link::{Piece, Ranges};
use super::operation::{Delivery, Operation};
use crate::shard::place;
use crate::shm::Payload;
use crate::tree::Hop;
use crate::{Result, Shard, shard_range};

/// The `owners`' entries of `all`, each after its length.
fn pack(all: &[Vec<u8>], owners: impl Iterator<Item = usize>) -> Vec<u8> {
    let mut packed = Vec::new();
    for owner in owners {
        packed.extend(all[owner].len().to_ne_bytes());
        packed.extend_from_slice(&all[owner]);
    }
    packed
}

fn unpack(all: &mut [Vec<u8>], owners: impl Iterator<Item = usize>, mut packed: &[u8]) {
    for owner in owners {
        let (len, rest) = packed.split_first_chunk().expect("the sender packed the same owners");
        let (bytes, rest) = rest.split_at(usize::from_ne_bytes(*len));
        (all[owner], packed) = (bytes.to_vec(), rest);
    }
}

/// Every member's `bytes`.
pub(super) fn exchange(
    mut operation: Operation,
    collective: Collective,
    bytes: &[u8],
) -> Result<impl Future<Output = Result<Vec<Vec<u8>>>> + use<>> {
    let (layout, me, tag) = (collective.layout.clone(), collective.me, collective.tag);
    let neighbours = collective.neighbours();
    operation.post(&neighbours, tag, bytes, &[])?;
    let mut all = vec![Vec::new(); layout.size()];
    all[me] = bytes.to_vec();

    Ok(async move {
        let near = operation.receive(&neighbours, tag, Device::zeros).await?;
        neighbours.iter().zip(near).for_each(|(&owner, delivery)| all[owner] = delivery.metadata);
        for hops in layout.rounds(me) {
            for &hop in &hops {
                operation.send(hop.to, tag, &pack(&all, layout.gathered(me, hop)), Vec::new())?;
            }
            let senders: Vec<_> = hops.iter().map(|hop| hop.from).collect();
            let deliveries = operation.receive(&senders, tag, Device::zeros).await?;
            for (&hop, delivery) in hops.iter().zip(deliveries) {
                unpack(&mut all, layout.gathered(hop.from, hop), &delivery.metadata);
            }
        }
        operation.post(&collective.relayed_to(), tag.relay(), &pack(&all, layout.remote(me)), &[])?;
        let gateways = collective.gateways();
        let relayed = operation.receive(&gateways, tag.relay(), Device::zeros).await?;
        for (&gateway, delivery) in gateways.iter().zip(relayed) {
            unpack(&mut all, layout.remote(gateway), &delivery.metadata);
        }
        Ok(all)
    })
}

/// A gather that lacks only its copies from shared memory, which the rank's own thread makes when it waits.
pub(super) struct Gathered {
    outputs: Vec<Buffer>,
    ranks: usize,
    /// Messages with the shards of the owners named.
    shared: Vec<(Vec<usize>, Delivery)>,
}

impl Gathered {
    pub fn finish(mut self, device: &Device) -> Result<Vec<Buffer>> {
        for (owners, delivery) in &self.shared {
            for (&owner, shards) in owners.iter().zip(delivery.pieces.chunks(self.outputs.len().max(1))) {
                place(device, &mut self.outputs, self.ranks, owner, shards.iter().map(Piece::view))?;
            }
        }
        Ok(self.outputs)
    }
}

/// Where the `owners`' shards lie in `outputs`.
fn ranges(outputs: &[Buffer], ranks: usize, owners: impl Iterator<Item = usize>) -> Ranges {
    let shards = |owner| outputs.iter().map(move |whole| shard_range(whole.len(), ranks, owner)).enumerate();
    owners.flat_map(shards).collect()
}

/// Neighbours read the shards in place. Between machines, data goes straight from outputs to outputs.
pub(super) fn all_gather(
    mut operation: Operation,
    collective: Collective,
    shards: &[Shard],
) -> Result<impl Future<Output = Result<Gathered>> + use<>> {
    let (layout, me, tag) = (collective.layout.clone(), collective.me, collective.tag);
    let (neighbours, ranks) = (collective.neighbours(), layout.size());
    let loans: Vec<_> = shards.iter().map(|shard| Payload::Loan(&shard.buffer)).collect();
    operation.post(&neighbours, tag, &[], &loans)?;
    let outputs = shards.iter().map(|shard| operation.device.scratch(shard.buffer.dtype(), shard.numel));
    let mut outputs = outputs.collect::<Result<Vec<_>, _>>()?;
    place(&operation.device, &mut outputs, ranks, me, shards.iter().map(|shard| shard.buffer.view()))?;

    Ok(async move {
        let mut shared = Vec::new();
        let near = operation.receive(&neighbours, tag, Device::scratch).await?;
        for (&owner, delivery) in neighbours.iter().zip(near) {
            if layout.gateway(layout.machine_of(me), owner) == me {
                place(
                    &operation.device,
                    &mut outputs,
                    ranks,
                    owner,
                    delivery.pieces.iter().map(Piece::view),
                )?;
            } else {
                shared.push((vec![owner], delivery));
            }
        }
        for hops in layout.rounds(me) {
            let carried = |sender, hop: Hop| ranges(&outputs, ranks, layout.gathered(sender, hop));
            let sends = hops.iter().map(|&hop| (hop.to, carried(me, hop))).collect();
            let receives = hops.iter().map(|&hop| (hop.from, carried(hop.from, hop))).collect();
            outputs = operation.swap_ranges(outputs, tag, sends, receives).await?;
        }
        let readers = collective.relayed_to();
        if !readers.is_empty() {
            let copy = |(index, range): (usize, _)| Payload::Copy(outputs[index].view().range(range));
            let copies: Vec<_> = ranges(&outputs, ranks, layout.remote(me)).into_iter().map(copy).collect();
            operation.post(&readers, tag.relay(), &[], &copies)?;
        }
        let gateways = collective.gateways();
        let relayed = operation.receive(&gateways, tag.relay(), Device::scratch).await?;
        shared.extend(gateways.iter().map(|&gateway| layout.remote(gateway).collect()).zip(relayed));
        Ok(Gathered { outputs, ranks, shared })
    })
}
