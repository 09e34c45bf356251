//! One flat array in one tier.

use std::cell::RefCell;
use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;
use zero_comm::{Comm, Shard};
use zero_device::{Buffer, CopyJob, DType, Device, Offloaded, Transfer};

use super::disk::{self, Disk};
use super::{Behind, Storage, Tier};
use crate::error::{Error, Result};

const LOST: Error = Error::Misuse("gradients were lost in an earlier failure; start the job again");

enum Place {
    /// `None` between [`Array::take`] and [`Array::put`].
    Device(Option<Buffer>),
    /// On the device, where the ranks of this group may be reading it.
    Shared(Shard, Comm),
    Pinned(Offloaded, Arc<Mutex<Behind<Transfer>>>),
    File(Arc<Disk>, u64),
}

pub(crate) struct Array {
    dtype: DType,
    len: usize,
    place: Place,
    /// A read of the whole array, started before it was asked for.
    ahead: RefCell<Option<Reading>>,
}

/// A copy of some elements, on its way.
pub(super) struct Reading(Source);

enum Source {
    Done(Buffer),
    Pinned(Transfer),
    File(disk::Read),
}

impl Reading {
    pub fn done(buffer: Buffer) -> Self {
        Self(Source::Done(buffer))
    }

    pub fn wait(self, to: &Device) -> Result<Buffer> {
        Ok(to.upload(match self.0 {
            Source::Done(buffer) => buffer,
            Source::Pinned(transfer) => transfer.wait()?,
            Source::File(read) => tracing::debug_span!("wait for disk").in_scope(|| read.wait())?,
        })?)
    }
}

impl Array {
    pub(super) fn zeros(storage: &Storage, tier: &Tier, dtype: DType, len: usize) -> Result<Self> {
        let place = match tier {
            Tier::Device => Place::Device(Some(storage.device.zeros(dtype, len)?)),
            Tier::Pinned(behind) => Place::Pinned(storage.device.offloaded(dtype, len)?, behind.clone()),
            Tier::File(disk) => Place::File(disk.clone(), disk.allocate(len * dtype.size())?),
        };
        Ok(Self { dtype, len, place, ahead: RefCell::default() })
    }

    pub(super) fn shared(shard: Shard, comm: &Comm) -> Self {
        let (dtype, len) = (shard.buffer().dtype(), shard.buffer().len());
        Self { dtype, len, place: Place::Shared(shard, comm.clone()), ahead: RefCell::default() }
    }

    pub fn dtype(&self) -> DType {
        self.dtype
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// The array as a gather takes it, unless it is offloaded.
    pub fn shard(&self) -> Option<&Shard> {
        if let Place::Shared(shard, _) = &self.place { Some(shard) } else { None }
    }

    /// Whether `worker` can compute on it where it lies.
    pub(super) fn is_at_hand(&self, storage: &Storage, worker: &Device) -> bool {
        match self.place {
            Place::Device(_) | Place::Shared(..) => worker.is_host() == storage.device.is_host(),
            Place::Pinned(..) => worker.is_host(),
            Place::File(..) => false,
        }
    }

    /// The memory of an array that is not in a file.
    pub(super) fn buffer(&self) -> Result<&Buffer> {
        match &self.place {
            Place::Device(Some(buffer)) => Ok(buffer),
            Place::Shared(shard, _) => Ok(shard.buffer()),
            Place::Pinned(offloaded, _) => Ok(offloaded.buffer()?),
            Place::Device(None) | Place::File(..) => Err(LOST),
        }
    }

    pub(super) fn buffer_mut(&mut self) -> Result<&mut Buffer> {
        self.ahead.take();
        match &mut self.place {
            Place::Device(Some(buffer)) => Ok(buffer),
            Place::Shared(shard, comm) => Ok(comm.edit(shard)?),
            Place::Pinned(offloaded, _) => Ok(offloaded.buffer_mut()?),
            Place::Device(None) | Place::File(..) => Err(LOST),
        }
    }

    /// Waits until no peer reads the array, and fails if a gather of it is still in flight here.
    pub fn reclaim(&mut self) -> Result<()> {
        if self.shard().is_some() { self.buffer_mut().map(drop) } else { Ok(()) }
    }

    pub(super) fn start_read(&self, storage: &Storage, range: Range<usize>, to: &Device) -> Result<Reading> {
        Ok(Reading(match &self.place {
            Place::File(disk, at) => {
                let at = at + (range.start * self.dtype.size()) as u64;
                Source::File(disk.read(at, storage.host.scratch(self.dtype, range.len())?)?)
            }
            Place::Pinned(offloaded, _) if !to.is_host() => Source::Pinned(offloaded.fetch(range)?),
            _ => {
                let mut copy = to.scratch(self.dtype, range.len())?;
                storage
                    .device
                    .copy(vec![CopyJob { from: self.buffer()?.view().range(range), to: copy.view_mut() }])?;
                Source::Done(copy)
            }
        }))
    }

    /// Writes `from` at `start`, behind the caller where the tier can.
    pub(super) fn write(&mut self, storage: &Storage, start: usize, from: Buffer) -> Result<()> {
        self.ahead.take();
        match &mut self.place {
            Place::File(disk, at) => {
                disk.write(*at + (start * self.dtype.size()) as u64, storage.device.download(from)?)
            }
            Place::Pinned(offloaded, behind) if !from.is_on_host() => {
                let bytes = from.size();
                behind
                    .lock()
                    .push(offloaded.store(start, from)?, bytes, |store| Ok(store.wait().map(drop)?))
            }
            _ => {
                let to = self.buffer_mut()?.view_mut().range(start..start + from.len());
                Ok(storage.device.copy(vec![CopyJob { from: from.view(), to }])?)
            }
        }
    }

    /// Starts bringing an offloaded array to the device, for a [`copy`](Self::copy) or [`take`](Self::take) to come.
    pub fn read_ahead(&self, storage: &Storage) -> Result<()> {
        if matches!(self.place, Place::Pinned(..) | Place::File(..)) && self.ahead.borrow().is_none() {
            self.ahead.replace(Some(self.start_read(storage, 0..self.len, &storage.device)?));
        }
        Ok(())
    }

    /// A copy on the device.
    pub fn copy(&self, storage: &Storage) -> Result<Buffer> {
        let reading =
            self.ahead.take().map_or_else(|| self.start_read(storage, 0..self.len, &storage.device), Ok)?;
        reading.wait(&storage.device)
    }

    /// The array as a buffer on the device, to change and [`put`](Self::put) back.
    /// With `stale`, only its padding matters, which is zero.
    pub fn take(&mut self, storage: &Storage, stale: bool) -> Result<Buffer> {
        match &mut self.place {
            Place::Device(buffer) => buffer.take().ok_or(LOST),
            _ if stale => Ok(storage.device.zeros(self.dtype, self.len)?),
            _ => self.copy(storage),
        }
    }

    /// Replaces all the elements by those of a buffer on the device.
    pub fn put(&mut self, storage: &Storage, values: Buffer) -> Result<()> {
        match &mut self.place {
            Place::Device(buffer) => *buffer = Some(values),
            _ => self.write(storage, 0, values)?,
        }
        Ok(())
    }
}
