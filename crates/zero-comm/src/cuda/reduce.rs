//! The steps of a reduce-scatter over NCCL. An absent gradient travels as zeros.

use zero_device::cuda::Span;
use zero_device::{Buffer, DType, Device};

use super::binding::Transfer;
use super::slab::Slab;
use super::step::Step;
use crate::shard::others;
use crate::transport::GRADIENT_CODEC;
use crate::tree::Layout;
use crate::{Fabric, Gradient, Reduce, Reduction, Result, shard_len, shard_range};

/// One tensor of a reduction.
struct Part {
    dtype: DType,
    numel: usize,
    gradient: Option<Span>,
    /// Without padding.
    sum: Span,
    fresh: bool,
}

struct Planner<'a> {
    device: &'a Device,
    layout: &'a Layout,
    rank: usize,
    parts: Vec<Part>,
    /// The slabs' buffers.
    memory: Vec<Buffer>,
}

/// The steps, and the buffers that they use beside those of `parts`.
pub(super) fn plan(
    device: &Device,
    layout: &Layout,
    rank: usize,
    parts: &[Reduce],
    order: Reduction,
) -> Result<(Vec<Step>, Vec<Buffer>)> {
    let (gpu, size) = (device.gpu().expect("only GPU ranks use NCCL"), layout.size());
    let part = |part: &Reduce| {
        let gradient = match &part.gradient {
            Gradient::Full(full) => Some(gpu.span(full.view())?),
            Gradient::Zeros(_) => None,
        };
        let sum = gpu.span(part.sum.view())?.range(0..shard_range(part.numel, size, rank).len());
        Ok(Part { dtype: part.gradient.dtype(), numel: part.numel, gradient, sum, fresh: part.fresh })
    };
    let parts = parts.iter().map(part).collect::<Result<Vec<_>>>()?;
    let tensors: Vec<_> = parts.iter().map(|part| (part.dtype, part.numel)).collect();
    let mut planner = Planner { device, layout, rank, parts, memory: Vec::new() };
    let steps = if order == Reduction::Quantized && layout.machines() > 1 {
        planner.quantized()
    } else if Fabric::nccl(size, size.div_ceil(layout.machines())).sends_terms(&tensors, order) {
        planner.all_to_all()
    } else {
        planner.ring()
    };
    Ok((steps?, planner.memory))
}

impl Planner<'_> {
    /// The elements of `part` that `owner` holds.
    fn len(&self, part: &Part, owner: usize) -> usize {
        shard_range(part.numel, self.layout.size(), owner).len()
    }

    /// A slab with room for the `bytes` of a shard of each dtype and length.
    fn slab(&mut self, slots: usize, bytes: impl Fn(DType, usize) -> usize) -> Result<Slab> {
        let sizes =
            self.parts.iter().map(|part| bytes(part.dtype, shard_len(part.numel, self.layout.size())));
        Slab::new(self.device, slots, sizes, &mut self.memory)
    }

    /// Copies this rank's terms for each of `owners` to a slot of `slab`, in the dtype that `travel` gives.
    fn pack(&self, slab: &Slab, owners: impl Iterator<Item = usize>, travel: fn(DType) -> DType) -> Step {
        let mut copies = Vec::new();
        for (slot, owner) in owners.enumerate() {
            for (index, part) in self.parts.iter().enumerate() {
                let term =
                    part.gradient.map(|full| full.range(shard_range(part.numel, self.layout.size(), owner)));
                copies.extend(slab.fill(slot, index, travel(part.dtype), term));
            }
        }
        Step::Copy(copies)
    }

    /// Each of this rank's sums, with the `terms` for its tensor's index.
    fn sums(&self, terms: impl Fn(usize, &Part) -> Vec<Span>) -> Vec<(Span, bool, Vec<Span>)> {
        self.parts
            .iter()
            .enumerate()
            .map(|(index, part)| (part.sum, part.fresh, terms(index, part)))
            .collect()
    }

    /// Widens the gradients, and has NCCL add them.
    fn ring(&mut self) -> Result<Vec<Step>> {
        let (rank, size) = (self.rank, self.layout.size());
        let slab = self.slab(size, |_, len| len * size_of::<f32>())?;
        Ok(vec![
            self.pack(&slab, 0..size, |_| DType::F32),
            Step::Nccl(vec![Transfer::ReduceScatter { whole: slab.whole(), part: slab.slot(rank) }]),
            Step::Sum(self.sums(|index, part| vec![slab.shard(rank, index, DType::F32, part.sum.len())])),
        ])
    }

    /// Sends each term to its owner as it is, and the owner adds them in rank order.
    fn all_to_all(&mut self) -> Result<Vec<Step>> {
        let (rank, size) = (self.rank, self.layout.size());
        let outgoing = self.slab(size, |dtype, len| len * dtype.size())?;
        let incoming = self.slab(size, |dtype, len| len * dtype.size())?;
        let swap =
            |peer| [Transfer::Send(peer, outgoing.slot(peer)), Transfer::Receive(peer, incoming.slot(peer))];
        let terms = |index, part: &Part| {
            let slab = |source| if source == rank { &outgoing } else { &incoming };
            (0..size).map(|source| slab(source).shard(source, index, part.dtype, part.sum.len())).collect()
        };
        Ok(vec![
            self.pack(&outgoing, 0..size, |dtype| dtype),
            Step::Nccl(others(size, rank).flat_map(swap).collect()),
            Step::Sum(self.sums(terms)),
        ])
    }

    /// An all-to-all within each machine, to its gateways. Each adds the terms for its rail's owners on other
    /// machines in fp32, and sends them those subtotals quantised.
    fn quantized(&mut self) -> Result<Vec<Step>> {
        let (layout, rank) = (self.layout, self.rank);
        let (neighbours, stop) = (layout.neighbours(rank), |owner| layout.first_stop(rank, owner));
        // The slots for each neighbour are adjacent, and start with its own.
        let mut owners: Vec<_> = (0..layout.size()).collect();
        owners.sort_by_key(|&owner| (stop(owner), stop(owner) != owner));
        let slots_of = |member| {
            owners.partition_point(|&owner| stop(owner) < member)
                ..owners.partition_point(|&owner| stop(owner) <= member)
        };
        let (mine, count) = (slots_of(rank), slots_of(rank).len());
        let remote = &owners[mine.clone()][1..];
        let machines = others(layout.machines(), layout.machine_of(rank));
        let gateways: Vec<_> = machines.map(|machine| layout.gateway(machine, rank)).collect();

        let outgoing = self.slab(layout.size(), |dtype, len| len * dtype.size())?;
        let incoming = self.slab(neighbours.len() * count, |dtype, len| len * dtype.size())?;
        let subtotals = self.slab(remote.len(), |_, len| len * size_of::<f32>())?;
        let sent = self.slab(remote.len(), |_, len| GRADIENT_CODEC.bytes(len))?;
        let received = self.slab(gateways.len(), |_, len| GRADIENT_CODEC.bytes(len))?;
        let blocks =
            |slab: &Slab, slot, index, len| slab.shard(slot, index, DType::U8, GRADIENT_CODEC.bytes(len));

        let within = neighbours.iter().enumerate().flat_map(|(at, &peer)| {
            let slots = incoming.slots(at * count..(at + 1) * count);
            [Transfer::Send(peer, outgoing.slots(slots_of(peer))), Transfer::Receive(peer, slots)]
        });
        // This machine's terms for the owner of the `nth` of this rank's slots, in rank order.
        let terms = |nth: usize, index, part: &Part| {
            let shard = |slab: &Slab, slot| {
                slab.shard(slot, index, part.dtype, self.len(part, owners[mine.start + nth]))
            };
            let mut terms: Vec<_> =
                (0..neighbours.len()).map(|at| shard(&incoming, at * count + nth)).collect();
            terms.insert(neighbours.partition_point(|&peer| peer < rank), shard(&outgoing, mine.start + nth));
            terms
        };
        let (mut sums, mut encodes) = (self.sums(|index, part| terms(0, index, part)), Vec::new());
        for (slot, &owner) in remote.iter().enumerate() {
            for (index, part) in self.parts.iter().enumerate() {
                let subtotal = subtotals.shard(slot, index, DType::F32, self.len(part, owner));
                sums.push((subtotal, true, terms(slot + 1, index, part)));
                encodes.push((GRADIENT_CODEC, subtotal, blocks(&sent, slot, index, subtotal.len())));
            }
        }
        let sends = remote.iter().enumerate().map(|(slot, &owner)| Transfer::Send(owner, sent.slot(slot)));
        let receives =
            gateways.iter().enumerate().map(|(slot, &peer)| Transfer::Receive(peer, received.slot(slot)));
        let decodes = self.parts.iter().enumerate().map(|(index, part)| {
            let terms = (0..gateways.len()).map(|slot| blocks(&received, slot, index, part.sum.len()));
            (GRADIENT_CODEC, terms.collect(), part.sum, false)
        });
        Ok(vec![
            self.pack(&outgoing, owners.iter().copied(), |dtype| dtype),
            Step::Nccl(within.collect()),
            Step::Sum(sums),
            Step::Encode(encodes),
            Step::Nccl(sends.chain(receives).collect()),
            Step::Decode(decodes.collect()),
        ])
    }
}
