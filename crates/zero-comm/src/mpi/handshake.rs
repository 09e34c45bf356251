//! The start of a job: ranks learn who shares their machine, and those that do open one control block.
//!
//! Plain MPI sends nothing through the control block, but attaches to it too: it shows at once that a rank has died.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

use ::mpi::collective::SystemOperation;
use ::mpi::topology::SimpleCommunicator;
use ::mpi::traits::{Communicator, CommunicatorCollectives, Root};
use bytemuck::{Pod, Zeroable};
use rustix::thread::{CpuSet, sched_getaffinity};

use super::link::{self, Link};
use super::session::{Machine, Session};
use crate::shm::{Attachment, ControlBlock};
use crate::{Error, HostTransport, Job, Result};

/// Changes with anything that ranks send each other.
const PROTOCOL: u64 = u64::from_le_bytes(*b"zerompi3");

/// What each rank tells all others.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct RankInfo {
    protocol: u64,
    transport: usize,
    largest_message: usize,
    /// The lowest rank on its machine.
    leader: usize,
    /// Whether it is attached to its machine's control block.
    attached: usize,
}

/// Collective, and blocking.
pub(super) fn handshake(job: &Job, communicator: &impl Communicator) -> Result<Arc<Session>> {
    let lock = link::lock();
    let world = communicator.duplicate();
    let local = world.split_shared(0);
    let (rank, local_rank) = (world.rank() as usize, local.rank() as usize);

    let mut leader = rank as u64;
    local.process_at_rank(0).broadcast_into(&mut leader);
    let (cores, sharers) = cores(&local);
    // The control block can be opened while its maker holds it, which is until every `RankInfo` is in.
    let control = (local_rank == 0).then(|| ControlBlock::create(local.size() as usize));
    let mut path = [0u8; 64];
    if let Some(Ok(control)) = &control {
        path.iter_mut().zip(control.path().as_os_str().as_bytes()).for_each(|(to, &byte)| *to = byte);
    }
    local.process_at_rank(0).broadcast_into(&mut path[..]);
    let path = Path::new(OsStr::from_bytes(path.split(|&byte| byte == 0).next().unwrap_or_default()));
    let attachment = Attachment::new(path, local_rank, job.timeout);

    let info = RankInfo {
        protocol: PROTOCOL,
        transport: job.transport as usize,
        largest_message: job.largest_message,
        leader: leader as usize,
        attached: attachment.is_ok().into(),
    };
    let mut infos = vec![RankInfo::zeroed(); world.size() as usize];
    world.all_gather_into(bytemuck::bytes_of(&info), bytemuck::cast_slice_mut::<_, u8>(&mut infos));
    drop(local);
    check(job.transport, &infos)?;

    let (all_attached, plain) =
        (infos.iter().all(|info| info.attached == 1), job.transport == HostTransport::Mpi);
    if let Some(error) =
        control.and_then(Result::err).as_ref().or(attachment.as_ref().err()).filter(|_| !plain)
    {
        tracing::warn!("rank {rank} cannot share memory, so the job uses MPI within machines too: {error}");
    }
    let largest = infos.iter().fold(job.largest_message, |least, info| least.min(info.largest_message));
    let link = Link::new(world, largest, &lock);
    drop(lock);
    let (leaders, attachment) =
        (infos.iter().map(|info| info.leader).collect(), attachment.ok().filter(|_| all_attached));
    Session::open(job, link, Machine { leaders, attachment, plain, sharers, cores })
}

/// The cores that this rank may use, and the most ranks that may use one of them. A launcher may bind each rank
/// to a few of its own.
fn cores(local: &SimpleCommunicator) -> (usize, usize) {
    let allowed = sched_getaffinity(None).unwrap_or_default();
    let mine: Vec<u32> = (0..CpuSet::MAX_CPU).map(|core| allowed.is_set(core).into()).collect();
    let mut users = vec![0u32; mine.len()];
    local.all_reduce_into(&mine[..], &mut users[..], SystemOperation::sum());
    let most = mine.iter().zip(users).map(|(mine, users)| (mine * users) as usize).max();
    (allowed.count() as usize, most.filter(|&most| most > 0).unwrap_or(local.size() as usize))
}

/// Every rank has the same `infos`, so all come to the same verdict.
fn check(transport: HostTransport, infos: &[RankInfo]) -> Result<()> {
    let refuse = |wrong: &dyn Fn(&RankInfo) -> bool, why: &str| match infos.iter().position(wrong) {
        Some(rank) => Err(Error::Join(format!("rank {rank} {why}"))),
        None => Ok(()),
    };
    refuse(&|info| info.protocol != infos[0].protocol, "is of another version than rank 0; use one build")?;
    refuse(&|info| info.transport != infos[0].transport, "asks for another transport than rank 0 does")?;
    if transport == HostTransport::Shm {
        refuse(
            &|info| info.leader != 0,
            "is on another machine than rank 0; use a transport other than shm",
        )?;
        refuse(&|info| info.attached == 0, "cannot open rank 0's shared memory; use the MPI transport")?;
    }
    Ok(())
}
