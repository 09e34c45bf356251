//! MPI's non-blocking sends and receives, over any list of ranges of buffers.
//!
//! Each request holds an `Arc` of the memory that it uses, and a [`Transfer`] gives that memory back only
//! when it holds the last one. So dropping a transfer, for whatever reason, frees nothing under MPI.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_int, c_void};
use std::mem::{self, MaybeUninit};
use std::ops::Range;
use std::ptr;
use std::sync::Arc;

use ::mpi::ffi;
use ::mpi::topology::SimpleCommunicator;
use ::mpi::traits::{AsRaw, Communicator};
use parking_lot::{Mutex, MutexGuard};
use zero_device::{Buffer, CopyJob, Device, View};

use crate::shm::Incoming;
use crate::{Error, Result, Traffic};

/// A range of this many bytes is a message of its own. Networks and kernels move a contiguous message without
/// a copy in between, which repays its handshake from about here.
const ALONE: usize = 64 << 10;

/// Proof that no other thread of ours is inside MPI.
pub(super) struct MpiLock(#[expect(dead_code, reason = "held for its drop")] MutexGuard<'static, ()>);

pub(super) fn lock() -> MpiLock {
    static CALLS: Mutex<()> = Mutex::new(());
    MpiLock(CALLS.lock())
}

/// Elements to send, or that were received.
#[derive(Clone)]
pub(super) enum Piece {
    Owned(Arc<Buffer>, Range<usize>),
    /// One of the parts of a message in shared memory.
    Shared(Arc<Incoming>, usize),
}

impl Piece {
    pub fn whole(buffer: Buffer) -> Self {
        let len = buffer.len();
        Self::Owned(Arc::new(buffer), 0..len)
    }

    pub fn all_of(message: Incoming) -> Vec<Self> {
        let message = Arc::new(message);
        (0..message.parts().len()).map(|index| Self::Shared(message.clone(), index)).collect()
    }

    pub fn view(&self) -> View<'_> {
        match self {
            Self::Owned(buffer, range) => buffer.view().range(range.clone()),
            Self::Shared(message, index) => message.parts()[*index].view(),
        }
    }

    /// Its buffer if it is all of one and the only user, and otherwise a copy.
    pub fn into_buffer(self, device: &Device) -> Result<Buffer> {
        let piece = match self {
            Self::Owned(buffer, range) if range.len() == buffer.len() => match Arc::try_unwrap(buffer) {
                Ok(buffer) => return Ok(buffer),
                Err(buffer) => Self::Owned(buffer, range),
            },
            piece => piece,
        };
        let from = piece.view();
        let mut copy = device.zeros(from.dtype(), from.len())?;
        device.copy(vec![CopyJob { from, to: copy.view_mut() }])?;
        Ok(copy)
    }
}

/// For each piece of a message, the index of a buffer and a range of its elements.
pub(super) type Ranges = Vec<(usize, Range<usize>)>;

/// Where one message comes from or goes to, in some buffers.
pub(super) struct Region {
    /// `None` to receive from any rank.
    pub peer: Option<usize>,
    pub label: c_int,
    pub ranges: Ranges,
}

/// Memory that MPI may be using.
pub(super) struct Transfer<T>(Arc<T>);

impl<T: Default> Transfer<T> {
    /// The memory, if MPI has finished with it.
    pub fn take(&mut self) -> Option<T> {
        Arc::get_mut(&mut self.0).map(mem::take)
    }
}

/// An address and a number of bytes.
type Block = (usize, usize);

/// The messages that carry `blocks`, none longer than `largest`. Both ends cut alike, as this reads only lengths.
fn cut(blocks: impl IntoIterator<Item = Block>, largest: usize) -> Vec<Vec<Block>> {
    let (mut messages, mut bundle, mut bundled) = (Vec::new(), Vec::new(), 0);
    for (address, len) in blocks.into_iter().filter(|block| block.1 > 0) {
        if len >= ALONE.min(largest) {
            messages.extend((0..len).step_by(largest).map(|at| vec![(address + at, largest.min(len - at))]));
            continue;
        }
        if bundled + len > largest {
            messages.push(mem::take(&mut bundle));
            bundled = 0;
        }
        bundle.push((address, len));
        bundled += len;
    }
    messages.extend((bundled > 0).then_some(bundle));
    messages
}

#[derive(Clone, Copy)]
enum Direction {
    Send,
    Receive,
}

struct Use {
    peer: Option<usize>,
    memory: Arc<dyn Send + Sync>,
}

/// One rank's end of a communicator that nobody else uses.
pub(super) struct Link {
    /// Never freed: a message still on its way would turn up in the next communicator to be given its number.
    communicator: ffi::MPI_Comm,
    pub rank: usize,
    pub size: usize,
    /// The highest label, which is what MPI calls a tag.
    pub last_label: c_int,
    largest: usize,
    requests: Vec<ffi::MPI_Request>,
    /// One for each request.
    uses: Vec<Use>,
    closed: bool,
    pub traffic: Traffic,
    /// By rank, whether anything has been sent to it.
    contacted: Vec<bool>,
}

// SAFETY: MPI's handles are valid on every thread, and each call holds the `MpiLock`.
unsafe impl Send for Link {}

impl Link {
    pub fn new(owned: SimpleCommunicator, largest: usize, _: &MpiLock) -> Self {
        let (communicator, rank, size) = (owned.as_raw(), owned.rank() as usize, owned.size() as usize);
        mem::forget(owned);
        let (mut bound, mut found) = (ptr::null::<c_int>(), 0);
        // SAFETY: the communicator is live. This attribute's value is a pointer to an `int` that MPI keeps.
        let last_label = unsafe {
            ffi::MPI_Comm_set_errhandler(communicator, ffi::RSMPI_ERRORS_RETURN);
            let key = ffi::MPI_TAG_UB as c_int;
            ffi::MPI_Comm_get_attr(ffi::RSMPI_COMM_WORLD, key, (&raw mut bound).cast(), &raw mut found);
            bound.as_ref().copied().unwrap_or(i16::MAX.into())
        };
        let (requests, uses) = (Vec::new(), Vec::new());
        Self {
            communicator,
            rank,
            size,
            last_label,
            largest,
            requests,
            uses,
            closed: false,
            traffic: Traffic::default(),
            contacted: vec![false; size],
        }
    }

    fn error(&self, peer: Option<usize>, cause: impl Into<String>) -> Error {
        Error::Mpi { rank: self.rank, peer, cause: cause.into() }
    }

    fn check(&self, code: c_int, peer: Option<usize>) -> Result<()> {
        if code == 0 {
            return Ok(());
        }
        let (mut text, mut len) = ([0u8; ffi::MPI_MAX_ERROR_STRING as usize + 1], 0);
        // SAFETY: MPI writes at most `MPI_MAX_ERROR_STRING` bytes.
        unsafe { ffi::MPI_Error_string(code, text.as_mut_ptr().cast(), &raw mut len) };
        Err(self.error(peer, CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy()))
    }

    fn lock(&self) -> Result<MpiLock> {
        let lock = lock();
        if self.closed || ::mpi::environment::is_finalized() {
            return Err(self.error(None, "the job was used after MPI was finalised; finalise it last"));
        }
        Ok(lock)
    }

    /// Starts one message.
    ///
    /// # Safety
    /// `blocks` must lie in `usage.memory`, and nothing else may write to them, nor read them during a receive.
    unsafe fn start(
        &mut self,
        direction: Direction,
        label: c_int,
        blocks: &[Block],
        usage: Use,
        _: &MpiLock,
    ) -> Result<()> {
        let (first, len) = blocks[0];
        let base = ptr::with_exposed_provenance_mut::<c_void>(first);
        // SAFETY: `cut` keeps lengths within an `int`, and the arrays have the length given. A datatype may be
        // freed once its message has started. `self.uses` keeps the memory until the request has finished.
        unsafe {
            let (mut datatype, mut count, mut request) =
                (ffi::RSMPI_UINT8_T, len as c_int, ffi::RSMPI_REQUEST_NULL);
            if blocks.len() > 1 {
                let (offsets, lens): (Vec<_>, Vec<_>) = blocks
                    .iter()
                    .map(|&(at, len)| (at.wrapping_sub(first) as ffi::MPI_Aint, len as c_int))
                    .unzip();
                let (parts, bytes) = (lens.len() as c_int, datatype);
                let code = ffi::MPI_Type_create_hindexed(
                    parts,
                    lens.as_ptr(),
                    offsets.as_ptr(),
                    bytes,
                    &raw mut datatype,
                );
                self.check(code, usage.peer)?;
                self.check(ffi::MPI_Type_commit(&raw mut datatype), usage.peer)?;
                count = 1;
            }
            let (peer, comm) =
                (usage.peer.map_or(ffi::RSMPI_ANY_SOURCE, |peer| peer as c_int), self.communicator);
            let code = match direction {
                Direction::Send => ffi::MPI_Isend(base, count, datatype, peer, label, comm, &raw mut request),
                Direction::Receive => {
                    ffi::MPI_Irecv(base, count, datatype, peer, label, comm, &raw mut request)
                }
            };
            if blocks.len() > 1 {
                ffi::MPI_Type_free(&raw mut datatype);
            }
            self.check(code, usage.peer)?;
            self.requests.push(request);
        }
        if let (Direction::Send, Some(peer)) = (direction, usage.peer) {
            self.traffic.messages += 1;
            self.traffic.bytes_between_machines += blocks.iter().map(|block| block.1 as u64).sum::<u64>();
            self.traffic.peers += usize::from(!mem::replace(&mut self.contacted[peer], true));
        }
        self.uses.push(usage);
        Ok(())
    }

    /// Label 0 is for messages that are received without knowing their length, so those are never cut.
    fn messages(&self, label: c_int, blocks: Vec<Block>) -> Vec<Vec<Block>> {
        if label == 0 { vec![blocks] } else { cut(blocks, self.largest) }
    }

    /// Starts sending `pieces` to a [`Region`] with the same label and the same lengths in bytes.
    pub fn send(&mut self, peer: usize, label: c_int, pieces: Vec<Piece>) -> Result<Transfer<Vec<Piece>>> {
        let block = |piece: &Piece| {
            let bytes = piece.view().host()?.bytes();
            Ok((bytes.as_ptr().expose_provenance(), bytes.len()))
        };
        let blocks = pieces.iter().map(block).collect::<Result<_>>()?;
        let (memory, lock) = (Arc::new(pieces), self.lock()?);
        for message in self.messages(label, blocks) {
            let usage = Use { peer: Some(peer), memory: memory.clone() };
            // SAFETY: the blocks are the pieces' elements, which cannot be written while it holds them.
            unsafe { self.start(Direction::Send, label, &message, usage, &lock)? };
        }
        Ok(Transfer(memory))
    }

    /// Starts sending from and receiving into `buffers`. A range that is received must overlap no other.
    pub fn transfer(
        &mut self,
        mut buffers: Vec<Buffer>,
        sends: &[Region],
        receives: &[Region],
    ) -> Result<Transfer<Vec<Buffer>>> {
        let start = |buffer: &mut Buffer| Ok(buffer.host_mut()?.bytes().as_mut_ptr().expose_provenance());
        let starts = buffers.iter_mut().map(start).collect::<Result<Vec<_>>>()?;
        let (memory, lock) = (Arc::new(buffers), self.lock()?);
        let sends = sends.iter().map(|region| (Direction::Send, region));
        let receives = receives.iter().map(|region| (Direction::Receive, region));
        for (direction, Region { peer, label, ranges }) in sends.chain(receives) {
            let block = |(index, range): &(usize, Range<usize>)| {
                let (buffer, size) = (&memory[*index], memory[*index].dtype().size());
                assert!(
                    range.start <= range.end && range.end <= buffer.len(),
                    "{range:?} is outside {buffer:?}"
                );
                (starts[*index] + range.start * size, range.len() * size)
            };
            for message in self.messages(*label, ranges.iter().map(block).collect()) {
                let usage = Use { peer: *peer, memory: memory.clone() };
                // SAFETY: the blocks are inside the buffers, as just checked, whose elements do not move. The
                // `Transfer` shows them to nobody until every request has finished.
                unsafe { self.start(direction, *label, &message, usage, &lock)? };
            }
        }
        Ok(Transfer(memory))
    }

    /// Lets MPI work, and returns whether a message finished.
    pub fn test(&mut self) -> Result<bool> {
        let _lock = self.lock()?;
        let len = self.requests.len();
        let (mut count, mut indices) = (0, vec![0; len]);
        let mut statuses = vec![MaybeUninit::<ffi::MPI_Status>::zeroed(); len];
        let (requests, results) = (self.requests.as_mut_ptr(), statuses.as_mut_ptr().cast());
        // SAFETY: the requests are live, and all three arrays have `len` places.
        let code = unsafe {
            ffi::MPI_Testsome(len as c_int, requests, &raw mut count, indices.as_mut_ptr(), results)
        };
        // With no requests the count is `MPI_UNDEFINED`, which is negative.
        indices.truncate(count.max(0) as usize);
        let mut outcome = Ok(!indices.is_empty());
        if code != 0 {
            // SAFETY: a status is plain integers, and these started as zeros.
            let codes = statuses.iter().map(|status| unsafe { status.assume_init_ref() }.MPI_ERROR);
            let failed = codes.zip(&indices).find(|(code, _)| *code != 0);
            let (code, peer) =
                failed.map_or((code, None), |(code, &index)| (code, self.uses[index as usize].peer));
            outcome = self.check(code, peer).and(outcome);
        }
        indices.sort_unstable();
        for index in indices.into_iter().rev() {
            self.requests.swap_remove(index as usize);
            let usage = self.uses.swap_remove(index as usize);
            if code != 0 {
                // Its transfer must never look finished.
                mem::forget(usage);
            }
        }
        outcome
    }

    /// Whether a message to or from a known rank is unfinished.
    pub fn is_busy(&self) -> bool {
        self.uses.iter().any(|usage| usage.peer.is_some())
    }

    /// The ranks whose messages of `transfer` are unfinished.
    pub fn awaited<T>(&self, transfer: &Transfer<T>) -> impl Iterator<Item = usize> {
        let uses = self.uses.iter().filter(|usage| ptr::addr_eq(&*usage.memory, Arc::as_ptr(&transfer.0)));
        uses.filter_map(|usage| usage.peer)
    }

    pub fn is_closed(&self) -> bool {
        self.closed
    }

    /// Lets go of every request, and makes no call to MPI afterwards.
    pub fn close(&mut self) {
        if let Ok(_lock) = self.lock() {
            for (request, usage) in self.requests.iter_mut().zip(&self.uses) {
                // SAFETY: the request is live, and its memory is leaked below.
                unsafe {
                    if usage.peer.is_none() {
                        ffi::MPI_Cancel(request);
                    }
                    ffi::MPI_Request_free(request);
                }
            }
        }
        self.closed = true;
        self.requests.clear();
        // A network card may write to it yet.
        mem::forget(mem::take(&mut self.uses));
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.close();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_carry_every_byte_once_and_fit_the_limit() {
        let mut rng = fastrand::Rng::with_seed(1);
        for largest in [1000, ALONE, 1 << 30, i32::MAX as usize] {
            let most = [3, largest, ALONE * 2, largest * 5];
            let blocks: Vec<_> = (0..200).map(|index| (index << 40, rng.usize(..most[index % 4]))).collect();
            let messages = cut(blocks.clone(), largest);
            let size = |message: &Vec<Block>| message.iter().map(|block| block.1).sum::<usize>();
            assert!(messages.iter().all(|message| (1..=largest).contains(&size(message))));

            let mut pieces = messages.concat();
            pieces.sort_unstable();
            let mut covered = vec![0; blocks.len()];
            for (address, len) in pieces {
                assert_eq!(address % (1 << 40), covered[address >> 40]);
                covered[address >> 40] += len;
            }
            assert!(covered.into_iter().eq(blocks.iter().map(|block| block.1)));
        }
    }
}
