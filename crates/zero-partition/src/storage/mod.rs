//! Where a rank keeps its shards and optimizer state: on the device, in pinned host memory, or in a file.
//!
//! Everything kept is an [`Array`] in a [`Tier`]. Code that works through arrays does so with [`Storage::stream`],
//! which hands over all of them at once if they are at hand, and otherwise a piece at a time. So there is one
//! load, one step and one save, whatever is offloaded.

mod array;
mod disk;
mod stream;

use std::collections::VecDeque;
use std::sync::Arc;

pub(crate) use array::Array;
use disk::Disk;
use parking_lot::Mutex;
pub(crate) use stream::{Access, PIECE, Piece, Row};
use zero_comm::Comm;
use zero_device::{DType, Device, Transfer};

use crate::config::{Config, Offload};
use crate::error::Result;

/// How far writes may run behind, in bytes. Their buffers are held that long.
const WRITE_BEHIND: usize = 16 << 20;

#[derive(Clone)]
pub(crate) enum Tier {
    Device,
    /// With the copies from the device that the compute stream has not yet been made to wait for.
    Pinned(Arc<Mutex<Behind<Transfer>>>),
    File(Arc<Disk>),
}

/// Writes in flight, oldest first, with their sizes.
pub(crate) struct Behind<T>(VecDeque<(T, usize)>);

impl<T> Default for Behind<T> {
    fn default() -> Self {
        Self(VecDeque::new())
    }
}

impl<T> Behind<T> {
    /// Adds a write, and ends older ones with `finish` until the rest are within the limit.
    pub fn push(&mut self, write: T, bytes: usize, mut finish: impl FnMut(T) -> Result<()>) -> Result<()> {
        self.0.push_back((write, bytes));
        let mut total: usize = self.0.iter().map(|write| write.1).sum();
        while (total > WRITE_BEHIND || self.0.len() > 256) && self.0.len() > 1 {
            let (oldest, bytes) = self.0.pop_front().expect("there are at least two");
            total -= bytes;
            finish(oldest)?;
        }
        Ok(())
    }
}

/// The tiers that a config asks for, and the devices that work on them.
#[derive(Clone)]
pub(crate) struct Storage {
    pub device: Device,
    /// Has a pool of its own, for pieces on their way to and from a tier.
    pub host: Device,
    pub weights: Tier,
    /// For master weights, optimizer state and gradient sums.
    pub optimizer: Tier,
}

impl Storage {
    pub fn new(config: &Config, device: &Device) -> Result<Self> {
        let tier = |offload: Offload| match offload {
            Offload::Cpu if !device.is_host() => Ok(Tier::Pinned(Arc::default())),
            Offload::None | Offload::Cpu => Ok(Tier::Device),
            Offload::Nvme { path, buffers } => {
                Disk::open(&path, buffers).map(|disk| Tier::File(Arc::new(disk)))
            }
        };
        let (weights, optimizer) = (tier(config.offload_param())?, tier(config.offload_optimizer())?);
        let files = [&weights, &optimizer].iter().any(|tier| matches!(tier, Tier::File(_)));
        let host = if files { Device::paged_host() } else { Device::host() };
        Ok(Self { device: device.clone(), host, weights, optimizer })
    }

    /// Where the optimizer computes: beside its state.
    pub fn worker(&self) -> &Device {
        if matches!(self.optimizer, Tier::Device) { &self.device } else { &self.host }
    }

    pub fn offloads(&self) -> bool {
        !matches!((&self.weights, &self.optimizer), (Tier::Device, Tier::Device))
    }

    pub fn uses_files(&self) -> bool {
        matches!(self.weights, Tier::File(_)) || matches!(self.optimizer, Tier::File(_))
    }

    /// Zeroed shards of tensors with these dtypes and whole lengths.
    pub fn shards(&self, comm: &Comm, tensors: &[(DType, usize)]) -> Result<Vec<Array>> {
        if let Tier::Device = self.weights {
            return Ok(comm
                .alloc_shards(tensors)?
                .into_iter()
                .map(|shard| Array::shared(shard, comm))
                .collect());
        }
        let shard = |&(dtype, numel)| {
            Array::zeros(self, &self.weights, dtype, zero_comm::shard_len(numel, comm.size()))
        };
        tensors.iter().map(shard).collect()
    }

    /// A zeroed fp32 array beside the optimizer.
    pub fn state(&self, len: usize) -> Result<Array> {
        Array::zeros(self, &self.optimizer, DType::F32, len)
    }

    /// Waits for all writes to files, and reports any that failed.
    pub fn flush(&self) -> Result<()> {
        [&self.weights, &self.optimizer].into_iter().try_for_each(|tier| match tier {
            Tier::File(disk) => disk.flush(),
            Tier::Device | Tier::Pinned(_) => Ok(()),
        })
    }
}
