//! What a stream's task does when it runs.

use std::sync::{Arc, OnceLock};
use std::time::Instant;

use super::clock::Actor;
use super::history::Use;
use super::memory::{Contents, Memory};
use crate::cublas::Gemm;
use crate::finding::Result;
use crate::nccl::Network;
use crate::ptx::Launch;

pub(crate) enum Work {
    /// Between device or pinned buffers.
    Copy {
        to: u64,
        from: u64,
        length: usize,
    },
    /// From pageable memory, which the call copied to a staging buffer; or a memset.
    Upload {
        to: u64,
        staged: Contents,
    },
    /// To pageable memory, for which the caller is waiting.
    Download {
        staged: Arc<OnceLock<Vec<u8>>>,
        from: u64,
        length: usize,
    },
    Kernel(Launch),
    Gemm(Gemm),
    /// The point from which a stream-ordered allocation may be used.
    Allocate {
        address: u64,
        length: usize,
    },
    Free {
        address: u64,
    },
    Timestamp(Arc<OnceLock<Instant>>),
    /// An NCCL group, by its number.
    Exchange(u64),
}

impl Work {
    /// Returns whether the task is finished; only an exchange may have to wait.
    pub(super) fn run(&self, actor: &Actor, memory: &mut Memory, network: &mut Network) -> Result<bool> {
        match *self {
            Self::Copy { to, from, length } => {
                let read = if Memory::is_device(to) { Memory::read } else { Memory::read_written };
                let contents = read(memory, from, length, actor)?;
                memory.write(to, &contents, actor)?;
                memory.count_copy(Some(to), Some(from), length);
            }
            Self::Upload { to, ref staged } => {
                memory.write(to, staged, actor)?;
                memory.count_copy(Some(to), None, staged.bytes.len());
            }
            Self::Download { ref staged, from, length } => {
                let bytes = memory.read_written(from, length, actor)?.bytes;
                staged.get_or_init(|| bytes);
                memory.count_copy(None, Some(from), length);
            }
            Self::Kernel(ref launch) => {
                let used = launch.run(memory)?;
                memory.record_launch(&used, actor)?;
            }
            Self::Gemm(ref gemm) => {
                let used = gemm.run(actor, memory)?;
                memory.record_launch(&used, actor)?;
            }
            Self::Allocate { address, length } => {
                memory.check(address, length)?;
                memory.record(address..address + length as u64, Use::Write, actor)?;
            }
            Self::Free { address } => memory.free(address, &actor.clock)?,
            Self::Timestamp(ref time) => {
                time.get_or_init(Instant::now);
            }
            Self::Exchange(group) => return network.advance(group, actor, memory),
        }
        Ok(true)
    }
}
