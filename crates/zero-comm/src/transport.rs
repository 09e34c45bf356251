//! What a transport must do, and the values that pass through it.

use std::fmt;
use std::sync::Arc;

use tracing::Span;
use zero_device::{Buffer, Code, Codec, DType, Device};

use crate::tag::Tag;
use crate::watch::Watch;
use crate::{Call, Result, Shard, Traffic};

/// An operation in flight, which owns its memory. Dropping it discards the result; peers are unaffected.
#[must_use = "call `wait` to get the result"]
pub struct Pending<T>(Box<dyn FnOnce() -> Result<T> + Send>);

impl<T: 'static> Pending<T> {
    pub(crate) fn new(finish: impl FnOnce() -> Result<T> + Send + 'static) -> Self {
        Self(Box::new(finish))
    }

    /// Keeps `flight` open until the result is in, and does the waiting inside the span that `waiting` makes.
    pub(crate) fn traced(self, flight: Span, waiting: fn() -> Span) -> Self {
        if flight.is_disabled() {
            return self;
        }
        Self::new(move || {
            let _flight = flight;
            waiting().in_scope(self.0)
        })
    }

    /// Has [`wait`](Self::wait) pass the result through `next`.
    ///
    /// ```
    /// let comm = zero_comm::Job::new().join()?;
    /// let shards = comm.alloc_shards(&[(zero_device::DType::F32, 3)])?;
    /// let len = comm.all_gather("weight", &[&shards[0]])?.and_then(|full| Ok(full[0].len()));
    /// assert_eq!(len.wait()?, 3);
    /// # Ok::<(), zero_comm::Error>(())
    /// ```
    pub fn and_then<U: 'static>(self, next: impl FnOnce(T) -> Result<U> + Send + 'static) -> Pending<U> {
        Pending::new(move || next(self.wait()?))
    }

    /// Returns the result, ready for the device's next call.
    ///
    /// # Errors
    /// If a peer made another call, died or timed out, or if the job was aborted.
    pub fn wait(self) -> Result<T> {
        (self.0)()
    }
}

impl<T> fmt::Debug for Pending<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Pending")
    }
}

/// The order in which gradients are summed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Reduction {
    /// Each rank's gradient is added to the sum in rank order, so any number of ranks gives the same bits.
    Ordered,
    /// Whatever order moves the fewest bytes. It repeats exactly on one layout.
    Local,
    /// As `Local` within a machine. Each machine's fp32 subtotal is then quantised once, to blocks of 128 four-bit
    /// values, and its owner adds those in fp32: ZeRO++'s quantised gradients. A subtotal is off by at most 1/14 of the
    /// largest magnitude in its block, and one that is not finite stays so. Ranks that share memory, or a machine under NCCL, quantise
    /// nothing between them.
    Quantized,
}

/// What [`Reduction::Quantized`] sends between machines.
pub(crate) const GRADIENT_CODEC: Codec = Codec::new(Code::Int4, 128);

/// What one rank adds to a reduction.
#[derive(Debug)]
#[non_exhaustive]
pub enum Gradient {
    /// A value for every element of the tensor.
    Full(Buffer),
    /// Nothing. The dtype is the one that the other ranks send.
    Zeros(DType),
}

impl Gradient {
    /// The type in which the gradient travels.
    pub fn dtype(&self) -> DType {
        match self {
            Self::Full(buffer) => buffer.dtype(),
            Self::Zeros(dtype) => *dtype,
        }
    }
}

/// One tensor of a reduce-scatter.
#[derive(Debug)]
pub struct Reduce {
    /// This rank's term.
    pub gradient: Gradient,
    /// Elements in the whole tensor.
    pub numel: usize,
    /// This rank's fp32 shard of the sum, [`shard_len`](crate::shard_len) long. Padding is left alone.
    pub sum: Buffer,
    /// Whether the sum starts from zero, whatever it holds.
    pub fresh: bool,
}

/// What one rank sends to another: buffers of any dtypes and lengths, and a few bytes that describe them.
#[derive(Debug, Default)]
pub struct Message {
    /// Bytes for the receiving host, such as shapes.
    pub header: Vec<u8>,
    /// The data, which arrives on the receiver's device.
    pub buffers: Vec<Buffer>,
}

/// A dtype as ranks send it to each other.
pub(crate) fn dtype_code(dtype: DType) -> usize {
    DType::ALL.iter().position(|&other| other == dtype).expect("`ALL` is complete")
}

/// The inverse of [`dtype_code`].
pub(crate) fn dtype_of(code: usize) -> DType {
    DType::ALL[code]
}

/// One rank's end of a group. [`Comm`](crate::Comm) documents each operation, and checks lengths, dtypes and
/// peers before it calls here. A transport numbers the calls and compares their fingerprints.
pub(crate) trait Transport: Send + Sync {
    fn rank(&self) -> usize;
    fn size(&self) -> usize;
    /// This rank's place among the job's ranks on its machine, and their number.
    fn local(&self) -> (usize, usize);
    /// The ranks that use this one's cores, itself included.
    fn core_sharers(&self) -> usize {
        self.local().1
    }
    /// A member's machine. They are numbered from 0, in the order of their first members.
    fn machine_of(&self, member: usize) -> usize;
    fn device(&self) -> &Device;
    /// The same group with its buffers on the host, which may be this.
    fn host(&self) -> &dyn HostGroup;
    fn default_reduction(&self) -> Reduction;
    /// The health of the whole job.
    fn watch(&self) -> &dyn Watch;

    /// Zeroed buffers, placed where this transport gathers fastest from.
    fn alloc_shards(&self, shards: &[(DType, usize)]) -> Result<Vec<Buffer>>;
    /// Waits for peers to finish gathers that this rank has finished, and drops its clones of `shard`.
    fn reclaim(&self, shard: &Arc<Buffer>) -> Result<()>;

    fn exchange(&self, call: Call, bytes: &[u8]) -> Result<Vec<Vec<u8>>>;
    fn all_gather(&self, call: Call, shards: Vec<Shard>) -> Result<Pending<Vec<Buffer>>>;
    fn reduce_scatter(
        &self,
        call: Call,
        parts: Vec<Reduce>,
        order: Reduction,
    ) -> Result<Pending<Vec<Buffer>>>;
    fn all_to_all(&self, call: Call, parts: Vec<Buffer>) -> Result<Pending<Vec<Buffer>>>;
    /// An all-to-all in which each part is known to be `lens[from][to]` elements of a dtype.
    fn all_to_all_sized(
        &self,
        call: Call,
        parts: Vec<Buffer>,
        _dtype: DType,
        _lens: &[Vec<usize>],
    ) -> Result<Pending<Vec<Buffer>>> {
        self.all_to_all(call, parts)
    }
    fn send_receive(
        &self,
        sends: Vec<(usize, Call, Message)>,
        receives: Vec<(usize, Call)>,
    ) -> Result<Pending<Vec<Message>>>;

    /// Called on every rank after an exchange, each with the ascending ranks of its own new group.
    fn split(&self, members: &[usize]) -> Result<Arc<dyn Transport>>;
    fn abort(&self, cause: &str) -> bool {
        self.watch().abort(cause)
    }
}

/// A group over shared memory or MPI.
#[cfg_attr(not(feature = "cuda"), allow(dead_code))]
pub(crate) trait HostGroup: Transport {
    /// Each member's rank in the job.
    fn job_ranks(&self) -> &[usize];
    fn traffic(&self) -> Traffic;
    /// The members that send to this one first in any collective. From any member, such edges lead to every other.
    fn sources(&self) -> Vec<usize>;
    /// Numbers a collective that the host takes no part in.
    fn skip(&self) -> Tag;
    /// Fails if one of the [sources](Self::sources) has started another collective in place of `call`, which this
    /// rank skipped under `tag`.
    fn probe(&self, tag: Tag, call: &Call) -> Result<()>;
}
