//! A rank's handle on a group: checks each call, then hands it to the transport.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;
use std::{fmt, thread};

use tracing::debug_span;
use zero_device::{Buffer, DType, Device};

use crate::transport::{Transport, dtype_code};
use crate::{Call, Error, Gradient, Message, Pending, Reduce, Reduction, Result, Shard, Traffic, shard_len};

/// One rank's handle on a group of ranks. Clones are the same rank, and share one order of calls.
///
/// A method marked *collective* must be called by every rank of the group, in the same order. It fails if a
/// peer makes another call, dies or times out, or if the job was aborted.
///
/// ```
/// use zero_comm::{Error, Job};
///
/// let partners = Job::new().threads(4, |comm| {
///     let pair = comm.split("pairs", comm.rank() / 2)?;
///     let ranks = pair.exchange("introductions", &[comm.rank() as u8])?;
///     Ok::<_, Error>(ranks[1 - pair.rank()][0])
/// })?;
/// assert_eq!(partners, [1, 0, 3, 2]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone)]
pub struct Comm {
    pub(crate) transport: Arc<dyn Transport>,
    /// The job's.
    pub(crate) timeout: Duration,
    collectives: Arc<AtomicU64>,
}

impl Comm {
    pub(crate) fn new(transport: Arc<dyn Transport>, timeout: Duration) -> Self {
        Self { transport, timeout, collectives: Arc::default() }
    }

    /// This rank's number in the group, from 0.
    pub fn rank(&self) -> usize {
        self.transport.rank()
    }

    /// The number of ranks in the group.
    pub fn size(&self) -> usize {
        self.transport.size()
    }

    /// This rank's number among the job's ranks on its machine.
    pub fn local_rank(&self) -> usize {
        self.transport.local().0
    }

    /// The number of the job's ranks on this machine.
    pub fn local_size(&self) -> usize {
        self.transport.local().1
    }

    /// The machine of a rank of this group. They are numbered from 0, in the order of their first ranks.
    ///
    /// ```
    /// let comm = zero_comm::Job::new().join()?;
    /// let this_machine = comm.split("by machine", comm.machine_of(comm.rank()))?;
    /// assert_eq!(this_machine.size(), comm.local_size());
    /// # Ok::<(), zero_comm::Error>(())
    /// ```
    ///
    /// # Panics
    /// If `rank` is not in the group.
    pub fn machine_of(&self, rank: usize) -> usize {
        assert!(rank < self.size(), "rank {rank} is not in this group of {}", self.size());
        self.transport.machine_of(rank)
    }

    /// This rank's share of the cores that it may use, at least 1: the number of threads to compute with.
    ///
    /// A rank that `mpirun` or `srun` bound to cores of its own has them all.
    pub fn cores(&self) -> usize {
        thread::available_parallelism()
            .map_or(1, |cores| (cores.get() / self.transport.core_sharers()).max(1))
    }

    /// The device that this rank's buffers live on.
    pub fn device(&self) -> &Device {
        self.transport.device()
    }

    /// Ordered for CPU ranks on one machine, where it costs nothing, and local elsewhere.
    pub fn default_reduction(&self) -> Reduction {
        self.transport.default_reduction()
    }

    /// How many collectives this rank has started on the group.
    pub fn collectives(&self) -> u64 {
        self.collectives.load(Ordering::Relaxed)
    }

    /// What this rank's host has sent so far. Subtract two readings for the cost of what lies between them.
    ///
    /// ```
    /// let messages = zero_comm::Job::new().threads(3, |comm| {
    ///     let before = comm.traffic();
    ///     comm.barrier("count")?;
    ///     Ok::<_, zero_comm::Error>(comm.traffic().messages() - before.messages())
    /// })?;
    /// assert_eq!(messages, [2; 3]);
    /// # Ok::<(), zero_comm::Error>(())
    /// ```
    pub fn traffic(&self) -> Traffic {
        self.transport.host().traffic()
    }

    pub(crate) fn collective(
        &self,
        call: impl Into<Call>,
        operation: &str,
        sizes: impl std::hash::Hash,
    ) -> Call {
        self.collectives.fetch_add(1, Ordering::Relaxed);
        call.into().of(operation, sizes)
    }

    /// Zeroed shards of tensors with the given dtypes and whole lengths, placed where gathers are fastest.
    ///
    /// # Errors
    /// If memory runs out.
    pub fn alloc_shards(&self, tensors: &[(DType, usize)]) -> Result<Vec<Shard>> {
        let shards: Vec<_> =
            tensors.iter().map(|&(dtype, numel)| (dtype, shard_len(numel, self.size()))).collect();
        let buffers = self.transport.alloc_shards(&shards)?;
        Ok(buffers.into_iter().zip(tensors).map(|(buffer, &(_, numel))| Shard::new(buffer, numel)).collect())
    }

    /// A shard's buffer to write to, once no peer is reading it.
    ///
    /// ```
    /// use zero_comm::{Error, Job};
    /// use zero_device::DType;
    ///
    /// Job::new().threads(2, |comm| {
    ///     let mut shard = comm.alloc_shards(&[(DType::I64, 4)])?.remove(0);
    ///     comm.edit(&mut shard)?.as_mut_slice::<i64>()?.fill(comm.rank() as i64);
    ///     let gather = comm.all_gather("ranks", &[&shard])?;
    ///     assert!(matches!(comm.edit(&mut shard), Err(Error::InFlight)));
    ///     assert_eq!(gather.wait()?[0].to_vec::<i64>()?, [0, 0, 1, 1]);
    ///     Ok::<_, Error>(())
    /// })?;
    /// # Ok::<(), Error>(())
    /// ```
    ///
    /// # Errors
    /// If this rank has not waited for one of its own gathers of the shard, or if the ranks of another job may
    /// still be reading it.
    pub fn edit<'a>(&self, shard: &'a mut Shard) -> Result<&'a mut Buffer> {
        if Arc::strong_count(&shard.buffer) > 1 {
            crate::shm::release_finished_loans();
            self.transport.reclaim(&shard.buffer)?;
        }
        Arc::get_mut(&mut shard.buffer).ok_or(Error::InFlight)
    }

    /// Collective: waits until every rank has arrived.
    pub fn barrier(&self, call: impl Into<Call>) -> Result<()> {
        self.wait_for_all(self.collective(call, "barrier", ()), &[]).map(drop)
    }

    /// Collective: every rank's `bytes`, in rank order. They may differ in length, and never touch the device.
    pub fn exchange(&self, call: impl Into<Call>, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.wait_for_all(self.collective(call, "exchange", ()), bytes)
    }

    fn wait_for_all(&self, call: Call, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        debug_span!("wait for ranks", %call).in_scope(|| self.transport.exchange(call, bytes))
    }

    /// Collective: starts one gather of all `shards`. Each output comes from the pool, has its own shard's
    /// dtype, and holds the whole tensor without padding.
    ///
    /// # Errors
    /// If a shard is not [`shard_len`] long, if memory runs out, and as a collective does.
    pub fn all_gather(&self, call: impl Into<Call>, shards: &[&Shard]) -> Result<Pending<Vec<Buffer>>> {
        for shard in shards {
            expect_len(&shard.buffer, shard_len(shard.numel, self.size()))?;
        }
        let sizes: Vec<_> = shards.iter().map(|shard| (shard.buffer.dtype(), shard.numel)).collect();
        let call = self.collective(call, "all-gather", packed(&sizes));
        let flight = debug_span!(parent: None, "gather", %call, bytes = bytes(&sizes));
        let pending = self.transport.all_gather(call, shards.iter().map(|shard| shard.lend()).collect())?;
        Ok(pending.traced(flight, || debug_span!("wait for gather")))
    }

    /// Collective: starts adding every rank's gradients to the fp32 sums, each rank to its own shard of them.
    /// The result is the sums.
    ///
    /// ```
    /// use zero_comm::{Error, Gradient, Job, Reduce, Reduction};
    /// use zero_device::{Buffer, DType};
    ///
    /// let sums = Job::new().threads(2, |comm| {
    ///     let gradient = Gradient::Full(Buffer::from_vec(vec![1.0f32, 2.0, 3.0, 4.0]));
    ///     let part = Reduce { gradient, numel: 4, sum: comm.device().zeros(DType::F32, 2)?, fresh: true };
    ///     let sums = comm.reduce_scatter("gradients", vec![part], Reduction::Ordered)?.wait()?;
    ///     Ok::<_, Error>(sums[0].to_vec::<f32>()?)
    /// })?;
    /// assert_eq!(sums, [[2.0, 4.0], [6.0, 8.0]]);
    /// # Ok::<(), Error>(())
    /// ```
    ///
    /// # Errors
    /// If a gradient is not of a trainable dtype or a sum not fp32, if either has the wrong length, and as a
    /// collective does.
    pub fn reduce_scatter(
        &self,
        call: impl Into<Call>,
        parts: Vec<Reduce>,
        order: Reduction,
    ) -> Result<Pending<Vec<Buffer>>> {
        for part in &parts {
            if !part.gradient.dtype().is_trainable() {
                return Err(zero_device::Error::NoArithmetic(part.gradient.dtype()).into());
            }
            if part.sum.dtype() != DType::F32 {
                return Err(
                    zero_device::Error::WrongDType { wanted: DType::F32, found: part.sum.dtype() }.into()
                );
            }
            expect_len(&part.sum, shard_len(part.numel, self.size()))?;
            if let Gradient::Full(gradient) = &part.gradient {
                expect_len(gradient, part.numel)?;
            }
        }
        let sizes: Vec<_> = parts.iter().map(|part| (part.gradient.dtype(), part.numel)).collect();
        let call = self.collective(call, "reduce-scatter", (packed(&sizes), order));
        let flight = debug_span!(parent: None, "reduction", %call, bytes = bytes(&sizes));
        let pending =
            debug_span!("start reduction").in_scope(|| self.transport.reduce_scatter(call, parts, order))?;
        Ok(pending.traced(flight, || debug_span!("wait for reduction")))
    }

    /// Starts sends and receives as one group. The result is the messages received, in the order asked for.
    ///
    /// Messages between two ranks arrive in the order sent, and both ends must give the same call. On some
    /// transports a group blocks until every peer has reached its matching call: two ranks that send to each
    /// other must each group the send with the receive.
    ///
    /// ```
    /// use zero_comm::{Error, Job, Message};
    /// use zero_device::Buffer;
    ///
    /// let received = Job::new().threads(2, |comm| {
    ///     let peer = 1 - comm.rank();
    ///     let message = Message { header: Vec::new(), buffers: vec![Buffer::from_vec(vec![comm.rank() as f32])] };
    ///     let swap = comm.send_receive(vec![(peer, "swap".into(), message)], vec![(peer, "swap".into())])?;
    ///     Ok::<_, Error>(swap.wait()?[0].buffers[0].to_vec::<f32>()?)
    /// })?;
    /// assert_eq!(received, [[1.0], [0.0]]);
    /// # Ok::<(), Error>(())
    /// ```
    ///
    /// # Errors
    /// If a peer is this rank or is not in the group, and as a collective does.
    pub fn send_receive(
        &self,
        sends: Vec<(usize, Call, Message)>,
        receives: Vec<(usize, Call)>,
    ) -> Result<Pending<Vec<Message>>> {
        let mut peers = sends.iter().map(|send| send.0).chain(receives.iter().map(|receive| receive.0));
        if let Some(peer) = peers.find(|&peer| peer >= self.size() || peer == self.rank()) {
            return Err(Error::NoSuchPeer { peer, size: self.size() });
        }
        let named = |call: Call| call.of("message", ());
        let sent = || sends.iter().flat_map(|send| &send.2.buffers).map(Buffer::size).sum::<usize>();
        let flight = debug_span!(parent: None, "messages", sends = sends.len(), receives = receives.len(), bytes = sent());
        let pending = self.transport.send_receive(
            sends.into_iter().map(|(peer, call, message)| (peer, named(call), message)).collect(),
            receives.into_iter().map(|(peer, call)| (peer, named(call))).collect(),
        )?;
        Ok(pending.traced(flight, || debug_span!("wait for messages")))
    }

    /// Collective: the group of the ranks that gave the same `colour`, in their present order.
    pub fn split(&self, call: impl Into<Call>, colour: usize) -> Result<Self> {
        let colour = (colour as u64).to_le_bytes();
        let colours = self.transport.exchange(self.collective(call, "split", ()), &colour)?;
        let members: Vec<_> = (0..self.size()).filter(|&rank| colours[rank] == colour).collect();
        if members.len() == self.size() {
            // One order of calls shows a mismatch at once, where two groups would only time out.
            return Ok(self.clone());
        }
        Ok(Self::new(self.transport.split(&members)?, self.timeout))
    }

    /// Ends the job: every rank's present or next call fails with [`Error::Aborted`].
    ///
    /// Returns whether the job's first failure was on this rank. Print the cause only then, and it is printed once.
    ///
    /// ```
    /// let comm = zero_comm::Job::new().join()?;
    /// assert!(comm.abort("the disk is full"));
    /// let later = comm.barrier("save").unwrap_err();
    /// assert_eq!(later.to_string(), "the job was ended by rank 0: the disk is full");
    /// # Ok::<(), zero_comm::Error>(())
    /// ```
    pub fn abort(&self, cause: impl fmt::Display) -> bool {
        self.transport.abort(&format!("{cause:#}"))
    }
}

/// Dtypes and lengths as plain numbers, which are hashed in one pass.
fn packed(tensors: &[(DType, usize)]) -> Vec<usize> {
    tensors.iter().flat_map(|&(dtype, numel)| [dtype_code(dtype), numel]).collect()
}

/// The size of whole tensors with these dtypes and lengths.
fn bytes(tensors: &[(DType, usize)]) -> usize {
    tensors.iter().map(|(dtype, numel)| dtype.size() * numel).sum()
}

pub(crate) fn expect_len(buffer: &Buffer, wanted: usize) -> Result<()> {
    let found = buffer.len();
    if found == wanted { Ok(()) } else { Err(zero_device::Error::WrongLength { wanted, found }.into()) }
}

impl fmt::Debug for Comm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Comm(rank {} of {})", self.rank(), self.size())
    }
}
