//! Collectives and messages over NCCL.
//!
//! A collective is compared on the host unless it repeats a [`Sequence`], so NCCL never sees calls that differ. It
//! then runs on its own stream, packing and unpacking included, in a `Flight` that owns every buffer it uses. That is
//! what makes the spans here free for the stream.

#![allow(unsafe_code)]

use std::sync::Arc;

use parking_lot::Mutex;
use zero_device::cuda::{Gpu, Lane, Span, Stream};
use zero_device::{Buffer, DType, Device};

use super::binding::{Communicator, Transfer};
use super::reduce;
use super::sequence::Sequence;
use super::slab::Slab;
use super::step::Step;
use super::watchdog::Watchdog;
use super::watched::{Agreement, Watched};
use crate::shard::others;
use crate::transport::{Transport, dtype_code, dtype_of};
use crate::tree::Layout;
use crate::{Call, Message, Pending, Reduce, Reduction, Result, Shard, shard_range};

pub(super) struct Link {
    host: Arc<dyn Transport>,
    device: Device,
    /// The machines as NCCL sees them.
    pub layout: Layout,
    /// Calls on one communicator run one after another, so gathers and reductions have one each. Messages use this
    /// one, where no collective is made of sends and receives that could be matched with theirs.
    gathers: Arc<Communicator>,
    /// Also for the all-to-all.
    reductions: Arc<Communicator>,
    sequence: Mutex<Sequence>,
    watchdog: Arc<Watchdog>,
}

impl Link {
    /// Collective.
    pub fn connect(host: Arc<dyn Transport>, device: Device, watchdog: Arc<Watchdog>) -> Result<Self> {
        let id = std::env::var_os("NCCL_HOSTID").unwrap_or_default();
        let ids = host.exchange(Call::new("find the GPUs' machines"), id.as_encoded_bytes())?;
        let layout =
            Layout::new(ids.into_iter().enumerate().map(|(member, id)| (host.machine_of(member), id)));
        let (gathers, reductions) = (watchdog.connect(&*host)?, watchdog.connect(&*host)?);
        Ok(Self { host, device, layout, gathers, reductions, sequence: Mutex::default(), watchdog })
    }

    fn gpu(&self) -> &Arc<Gpu> {
        self.device.gpu().expect("only GPU ranks make links")
    }

    fn span(&self, buffer: &Buffer) -> Result<Span> {
        Ok(self.gpu().span(buffer.view())?)
    }

    fn collective(&self, call: Call, agreement: Agreement) -> Watched {
        Watched { call, host: self.host.clone(), peers: self.host.host().sources(), agreement }
    }

    /// Makes sure that no peer gives NCCL another collective in place of `call`. One that `is_sparse` does not wait for
    /// every peer on the GPU, so it is always compared.
    fn agree(&self, call: Call, is_sparse: bool) -> Result<Watched> {
        let host = self.host.host();
        if !is_sparse && self.sequence.lock().record(call.fingerprint) {
            host.watch().check()?;
            return Ok(self.collective(call, Agreement::Skipped(host.skip())));
        }
        host.exchange(call.clone(), &[])?;
        Ok(self.collective(call, Agreement::Compared))
    }

    /// Starts `steps`. The result is `output`, and `held` lives until then.
    ///
    /// # Safety
    /// `output` and `held` must own all the steps' spans, a step's destinations must overlap nothing else, and no peer
    /// may give NCCL another call in place of this one.
    unsafe fn start<T: Send + 'static>(
        &self,
        communicator: &Arc<Communicator>,
        lane: Lane,
        call: Watched,
        steps: Vec<Step>,
        output: T,
        held: impl Send + 'static,
    ) -> Result<Pending<T>> {
        // SAFETY: the flight owns what the caller vouches for.
        let run = |stream: Stream<'_>, step| unsafe {
            match step {
                Step::Copy(jobs) => Ok(stream.copy(jobs)?),
                Step::Nccl(transfers) => {
                    let issue = || communicator.issue(stream, &transfers);
                    self.watchdog.enqueue(call.clone(), communicator, stream, issue)
                }
                Step::Sum(jobs) => Ok(stream.accumulate(jobs)?),
                Step::Encode(jobs) => Ok(stream.encode(jobs)?),
                Step::Decode(jobs) => Ok(stream.decode(jobs)?),
            }
        };
        // The guard is inside, so that NCCL has let go of the buffers before a failure frees them.
        let flight = self.gpu().fork(lane, (output, held), |stream| {
            self.watchdog.guard(|| steps.into_iter().try_for_each(|step| run(stream, step)))
        });
        // Peers count this call as made, and would match theirs with this rank's next.
        let flight = flight.inspect_err(|error| _ = self.watchdog.abort(&error.to_string()))?;
        Ok(Pending::new(move || Ok(flight.land()?.0)))
    }

    pub fn all_gather(&self, call: Call, shards: Vec<Shard>) -> Result<Pending<Vec<Buffer>>> {
        let (rank, size) = (self.host.rank(), self.host.size());
        let outputs = shards.iter().map(|shard| self.device.scratch(shard.buffer.dtype(), shard.numel));
        let (outputs, mut memory) = (outputs.collect::<Result<Vec<_>, _>>()?, Vec::new());

        let steps = if let ([shard], [output]) = (&shards[..], &outputs[..])
            && shard.numel.is_multiple_of(size)
        {
            // A lone tensor, such as an embedding, is often the largest gather, and needs no slab.
            vec![Step::Nccl(vec![Transfer::AllGather {
                part: self.span(&shard.buffer)?,
                whole: self.span(output)?,
            }])]
        } else {
            let slab =
                Slab::new(&self.device, size, shards.iter().map(|shard| shard.buffer.size()), &mut memory)?;
            let (mut pack, mut unpack) = (Vec::new(), Vec::new());
            for (index, (shard, output)) in shards.iter().zip(&outputs).enumerate() {
                let (range, output) = (|owner| shard_range(shard.numel, size, owner), self.span(output)?);
                let own = self.span(&shard.buffer)?.range(0..range(rank).len());
                pack.extend(slab.fill(rank, index, own.dtype(), Some(own)));
                let gathered = |owner| slab.shard(owner, index, own.dtype(), range(owner).len());
                unpack.extend((0..size).map(|owner| (Some(gathered(owner)), output.range(range(owner)))));
            }
            let gather = Transfer::AllGather { part: slab.slot(rank), whole: slab.whole() };
            vec![Step::Copy(pack), Step::Nccl(vec![gather]), Step::Copy(unpack)]
        };
        let call = self.agree(call, outputs.iter().all(Buffer::is_empty))?;
        // SAFETY: the spans are of the shards, which are only read, and of the new outputs and slab.
        unsafe { self.start(&self.gathers, Lane::Gather, call, steps, outputs, (shards, memory)) }
    }

    pub fn reduce_scatter(
        &self,
        call: Call,
        parts: Vec<Reduce>,
        order: Reduction,
    ) -> Result<Pending<Vec<Buffer>>> {
        let (steps, memory) = reduce::plan(&self.device, &self.layout, self.host.rank(), &parts, order)?;
        let call = self.agree(call, parts.iter().all(|part| part.numel == 0))?;
        let (sums, gradients): (Vec<_>, Vec<_>) =
            parts.into_iter().map(|part| (part.sum, part.gradient)).unzip();
        // SAFETY: the spans are of the parts, which are ours, and of the new slabs.
        unsafe { self.start(&self.reductions, Lane::Reduce, call, steps, sums, (gradients, memory)) }
    }

    /// Each part's dtype and length go by the host, and the parts follow with no copy.
    pub fn all_to_all(&self, call: Call, parts: Vec<Buffer>) -> Result<Pending<Vec<Buffer>>> {
        let headers = parts.iter().map(|part| Buffer::from_vec(header(part).to_vec())).collect();
        let headers = self.host.all_to_all(call.clone(), headers)?.wait()?;
        let allocate = |peer: usize| self.allocate(headers[peer].as_slice::<i64>()?.as_chunks().0[0]);
        self.swap(self.collective(call, Agreement::Compared), parts, allocate)
    }

    /// The call's fingerprint covers `lens`, so it needs no headers.
    pub fn all_to_all_sized(
        &self,
        call: Call,
        parts: Vec<Buffer>,
        dtype: DType,
        lens: &[Vec<usize>],
    ) -> Result<Pending<Vec<Buffer>>> {
        let call = self.agree(call, lens.iter().any(|lens| lens.contains(&0)))?;
        self.swap(call, parts, |peer| Ok(self.device.zeros(dtype, lens[peer][self.host.rank()])?))
    }

    /// Sends each peer its part, and receives its reply into what `allocate` makes for it.
    fn swap(
        &self,
        call: Watched,
        mut parts: Vec<Buffer>,
        allocate: impl Fn(usize) -> Result<Buffer>,
    ) -> Result<Pending<Vec<Buffer>>> {
        let (mut transfers, mut sent) = (Vec::new(), Vec::new());
        self.watchdog.guard(|| {
            for peer in others(self.host.size(), self.host.rank()) {
                let received = allocate(peer)?;
                transfers.push(Transfer::Send(peer, self.span(&parts[peer])?));
                transfers.push(Transfer::Receive(peer, self.span(&received)?));
                sent.push(std::mem::replace(&mut parts[peer], received));
            }
            Ok(())
        })?;
        // SAFETY: the spans are of the parts to send, which are ours, and of new ones whose lengths the senders agree on.
        unsafe { self.start(&self.reductions, Lane::Message, call, vec![Step::Nccl(transfers)], parts, sent) }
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
        let peers = sends.iter().map(|send| send.0).chain(receives.iter().map(|receive| receive.0));
        let call = Watched {
            call: describe(&sends, &receives),
            host: self.host.clone(),
            peers: peers.collect(),
            agreement: Agreement::Sent(sends.iter().map(|send| send.0).collect()),
        };
        let (mut transfers, mut sent, mut headers) = (Vec::new(), Vec::new(), Vec::new());
        for (peer, call, Message { header, buffers }) in sends {
            let mut contents = Vec::new();
            for buffer in buffers {
                let buffer = self.device.upload(buffer)?;
                contents.extend(self::header(&buffer));
                transfers.push(Transfer::Send(peer, self.span(&buffer)?));
                sent.push(buffer);
            }
            headers.push((peer, call, Message { header, buffers: vec![Buffer::from_vec(contents)] }));
        }

        let senders: Vec<_> = receives.iter().map(|receive| receive.0).collect();
        let mut messages = self.host.send_receive(headers, receives)?.wait()?;
        self.watchdog.guard(|| {
            for (peer, message) in senders.into_iter().zip(&mut messages) {
                let contents = message.buffers.remove(0).into_vec::<i64>()?;
                for &header in contents.as_chunks().0 {
                    let buffer = self.allocate(header)?;
                    transfers.push(Transfer::Receive(peer, self.span(&buffer)?));
                    message.buffers.push(buffer);
                }
            }
            Ok(())
        })?;
        // SAFETY: the spans are of the buffers to send, which are ours, and of new ones whose lengths the
        // senders gave. A receiver compares calls before it takes up a send.
        unsafe { self.start(&self.gathers, Lane::Message, call, vec![Step::Nccl(transfers)], messages, sent) }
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
