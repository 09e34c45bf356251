//! Collectives and messages over NCCL.
//!
//! Each first meets its peers on the host, so NCCL never sees calls that differ. It then runs on its own
//! stream, packing and unpacking included, in a flight whose cargo is every buffer that it uses. That is what
//! makes the spans here free for the stream.

#![allow(unsafe_code)]

use std::sync::Arc;

use zero_device::cuda::{Gpu, Lane, Span, Stream};
use zero_device::{Buffer, DType, Device};

use super::binding::{Communicator, Transfer};
use super::slab::Slab;
use super::watchdog::Watchdog;
use crate::shard::others;
use crate::transport::{Transport, dtype_code, dtype_of};
use crate::{Call, Gradient, Message, Pending, Reduce, Reduction, Result, Shard, shard_range};

pub(super) struct Link {
    host: Arc<dyn Transport>,
    device: Device,
    communicator: Arc<Communicator>,
    watchdog: Arc<Watchdog>,
}

/// One operation on its stream: copies, then one NCCL group, then copies and sums.
#[derive(Default)]
struct Plan {
    pack: Vec<(Option<Span>, Span)>,
    transfers: Vec<Transfer>,
    unpack: Vec<(Option<Span>, Span)>,
    sums: Vec<(Span, bool, Vec<Span>)>,
}

impl Link {
    /// Collective.
    pub fn connect(host: Arc<dyn Transport>, device: Device, watchdog: Arc<Watchdog>) -> Result<Self> {
        Ok(Self { communicator: watchdog.connect(&*host)?, host, device, watchdog })
    }

    fn gpu(&self) -> &Arc<Gpu> {
        self.device.gpu().expect("only GPU ranks make links")
    }

    fn span(&self, buffer: &Buffer) -> Result<Span> {
        Ok(self.gpu().span(buffer.view())?)
    }

    /// Starts `plan`. The result is `output`, and `held` lives until then.
    ///
    /// # Safety
    /// `output` and `held` must own all the plan's spans, its destinations must overlap nothing else, and the
    /// peers must have met this rank in `call`.
    unsafe fn start<T: Send + 'static>(
        &self,
        lane: Lane,
        call: Call,
        plan: Plan,
        output: T,
        held: impl Send + 'static,
    ) -> Result<Pending<T>> {
        // SAFETY: the flight owns what the caller vouches for.
        let run = |stream: Stream<'_>| unsafe {
            stream.copy(plan.pack)?;
            let issue = || self.communicator.issue(stream, &plan.transfers);
            self.watchdog.enqueue(call, &self.communicator, stream, issue)?;
            stream.copy(plan.unpack)?;
            Ok(stream.accumulate(plan.sums)?)
        };
        // The guard is inside, so that NCCL has let go of the buffers before a failure frees them.
        let flight = self.gpu().fork(lane, (output, held), |stream| self.watchdog.guard(|| run(stream)))?;
        Ok(Pending::new(move || Ok(flight.land()?.0)))
    }

    pub fn all_gather(&self, call: Call, shards: Vec<Shard>) -> Result<Pending<Vec<Buffer>>> {
        let (rank, size) = (self.host.rank(), self.host.size());
        let tensors: Vec<_> = shards.iter().map(|shard| (shard.buffer.dtype(), shard.numel)).collect();
        let outputs = tensors.iter().map(|&(dtype, numel)| self.device.scratch(dtype, numel));
        let outputs = outputs.collect::<Result<Vec<_>, _>>()?;

        let (mut plan, mut memory) = (Plan::default(), None);
        if let ([shard], [output]) = (&shards[..], &outputs[..])
            && shard.numel.is_multiple_of(size)
        {
            // A lone tensor, such as an embedding, is often the largest gather, and needs no slab.
            plan.transfers
                .push(Transfer::AllGather { part: self.span(&shard.buffer)?, whole: self.span(output)? });
        } else {
            let (slab, buffer) = Slab::new(&self.device, size, tensors)?;
            memory = Some(buffer);
            plan.transfers.push(Transfer::AllGather { part: slab.slot(rank), whole: slab.whole() });
            for (index, (shard, output)) in shards.iter().zip(&outputs).enumerate() {
                let (range, output) = (|owner| shard_range(shard.numel, size, owner), self.span(output)?);
                plan.pack.extend(slab.fill(
                    rank,
                    index,
                    Some(self.span(&shard.buffer)?.range(0..range(rank).len())),
                ));
                let piece = |owner| (Some(slab.place(owner, index, owner)), output.range(range(owner)));
                plan.unpack.extend((0..size).map(piece));
            }
        }
        self.host.exchange(call.clone(), &[])?;
        // SAFETY: the spans are of the shards, which are only read, and of the new outputs and slab.
        unsafe { self.start(Lane::Gather, call, plan, outputs, (shards, memory)) }
    }

    /// A local reduction widens the gradients and has NCCL add them. An ordered one sends each shard to its
    /// owner as it is, and the owner adds them in rank order.
    pub fn reduce_scatter(
        &self,
        call: Call,
        parts: Vec<Reduce>,
        order: Reduction,
    ) -> Result<Pending<Vec<Buffer>>> {
        let (rank, size) = (self.host.rank(), self.host.size());
        let machines = (0..size).map(|member| self.host.machine_of(member) + 1).max().unwrap_or(1);
        let tensors: Vec<_> = parts.iter().map(|part| (part.gradient.dtype(), part.numel)).collect();
        let ordered = crate::Fabric::nccl(size, size.div_ceil(machines)).sends_terms(&tensors, order);
        let travel = |part: &Reduce| (if ordered { part.gradient.dtype() } else { DType::F32 }, part.numel);
        let new_slab = || Slab::new(&self.device, size, parts.iter().map(travel).collect());
        let (outgoing, incoming) = (new_slab()?, ordered.then(new_slab).transpose()?);

        let (mut plan, mut present) = (Plan::default(), Vec::with_capacity(parts.len()));
        for (index, part) in parts.iter().enumerate() {
            let full = match &part.gradient {
                Gradient::Full(full) => Some(self.span(full)?),
                Gradient::Zeros(_) => None,
            };
            present.push(u8::from(full.is_some()));
            for owner in 0..size {
                let term = full.map(|full| full.range(shard_range(part.numel, size, owner)));
                plan.pack.extend(outgoing.0.fill(owner, index, term));
            }
            let sum = self.span(&part.sum)?.range(0..shard_range(part.numel, size, rank).len());
            plan.sums.push((sum, part.fresh, Vec::new()));
        }
        let present = self.host.exchange(call.clone(), &present)?;

        let mine = |index| outgoing.0.place(rank, index, rank);
        if let Some((incoming, _)) = &incoming {
            for peer in (0..size).filter(|&peer| peer != rank) {
                plan.transfers.push(Transfer::Send(peer, outgoing.0.slot(peer)));
                plan.transfers.push(Transfer::Receive(peer, incoming.slot(peer)));
            }
            for (index, (_, _, terms)) in plan.sums.iter_mut().enumerate() {
                let term = |peer| if peer == rank { mine(index) } else { incoming.place(peer, index, rank) };
                terms.extend((0..size).filter(|&peer| present[peer][index] != 0).map(term));
            }
        } else {
            plan.transfers
                .push(Transfer::ReduceScatter { whole: outgoing.0.whole(), part: outgoing.0.slot(rank) });
            plan.sums.iter_mut().enumerate().for_each(|(index, (_, _, terms))| terms.push(mine(index)));
        }
        let (sums, gradients): (Vec<_>, Vec<_>) =
            parts.into_iter().map(|part| (part.sum, part.gradient)).unzip();
        // SAFETY: the spans are of the parts, which are ours, and of the new slabs.
        unsafe { self.start(Lane::Reduce, call, plan, sums, (gradients, outgoing, incoming)) }
    }

    /// Each part's dtype and length go by the host, and the parts follow with no copy.
    pub fn all_to_all(&self, call: Call, mut parts: Vec<Buffer>) -> Result<Pending<Vec<Buffer>>> {
        let headers = parts.iter().map(|part| Buffer::from_vec(header(part).to_vec())).collect();
        let headers = self.host.all_to_all(call.clone(), headers)?.wait()?;
        let (mut plan, mut sent) = (Plan::default(), Vec::new());
        self.watchdog.guard(|| {
            for peer in others(self.host.size(), self.host.rank()) {
                let received = self.allocate(headers[peer].as_slice::<i64>()?.as_chunks().0[0])?;
                plan.transfers.push(Transfer::Send(peer, self.span(&parts[peer])?));
                plan.transfers.push(Transfer::Receive(peer, self.span(&received)?));
                sent.push(std::mem::replace(&mut parts[peer], received));
            }
            Ok(())
        })?;
        // SAFETY: the spans are of the parts to send, which are ours, and of new ones whose lengths the senders gave.
        unsafe { self.start(Lane::Message, call, plan, parts, sent) }
    }

    /// A buffer like the one with this [`header`]. Not from the pool, because a framework keeps what it receives.
    fn allocate(&self, [code, len]: [i64; 2]) -> Result<Buffer> {
        Ok(self.device.zeros(dtype_of(code as usize), len as usize)?)
    }

    /// Headers go by the host, with each buffer's dtype and length, and the buffers follow with no copy.
    pub fn send_receive(
        &self,
        sends: Vec<(usize, Call, Message)>,
        receives: Vec<(usize, Call)>,
    ) -> Result<Pending<Vec<Message>>> {
        let call = describe(&sends, &receives);
        let (mut plan, mut sent, mut notices) = (Plan::default(), Vec::new(), Vec::new());
        for (peer, call, Message { header, buffers }) in sends {
            let mut contents = Vec::new();
            for buffer in buffers {
                let buffer = self.device.upload(buffer)?;
                contents.extend(self::header(&buffer));
                plan.transfers.push(Transfer::Send(peer, self.span(&buffer)?));
                sent.push(buffer);
            }
            notices.push((peer, call, Message { header, buffers: vec![Buffer::from_vec(contents)] }));
        }

        let senders: Vec<_> = receives.iter().map(|receive| receive.0).collect();
        let mut messages = self.host.send_receive(notices, receives)?.wait()?;
        self.watchdog.guard(|| {
            for (peer, message) in senders.into_iter().zip(&mut messages) {
                let contents = message.buffers.remove(0).into_vec::<i64>()?;
                for &header in contents.as_chunks().0 {
                    let buffer = self.allocate(header)?;
                    plan.transfers.push(Transfer::Receive(peer, self.span(&buffer)?));
                    message.buffers.push(buffer);
                }
            }
            Ok(())
        })?;
        // SAFETY: the spans are of the buffers to send, which are ours, and of new ones whose lengths the
        // senders gave. A receiver compares calls before it takes up a send.
        unsafe { self.start(Lane::Message, call, plan, messages, sent) }
    }
}

/// A buffer's dtype and length, for its receiver.
fn header(buffer: &Buffer) -> [i64; 2] {
    [dtype_code(buffer.dtype()) as i64, buffer.len() as i64]
}

/// A group of messages, in words for an error.
fn describe(sends: &[(usize, Call, Message)], receives: &[(usize, Call)]) -> Call {
    let sends = sends.iter().map(|(peer, call, _)| (call, "to", peer));
    let all: Vec<_> = sends.chain(receives.iter().map(|(peer, call)| (call, "from", peer))).collect();
    let texts: Vec<_> =
        all.iter().map(|(call, way, peer)| format!("{call} {way} rank {peer} of its group")).collect();
    Call { patient: all.iter().any(|(call, ..)| call.patient), ..Call::new(texts.join(" and ")) }
}
