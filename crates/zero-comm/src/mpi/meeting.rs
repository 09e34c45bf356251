//! The start of a job: ranks learn who shares their machine, and those that do open one board.
//!
//! Plain MPI sends nothing through the board, but takes its seats too: they show at once that a rank has died.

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
use crate::shm::{Board, Place};
use crate::{Error, HostTransport, Job, Result};

/// Changes with anything that ranks send each other.
const PROTOCOL: u64 = u64::from_le_bytes(*b"zerompi2");

/// What each rank tells all others.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Card {
    protocol: u64,
    transport: usize,
    largest_message: usize,
    /// The lowest rank on its machine.
    leader: usize,
    /// Whether it has a seat at its machine's board.
    seated: usize,
}

/// Collective, and blocking.
pub(super) fn meet(job: &Job, communicator: &impl Communicator) -> Result<Arc<Session>> {
    let turn = link::turn();
    let world = communicator.duplicate();
    let local = world.split_shared(0);
    let (rank, seat) = (world.rank() as usize, local.rank() as usize);

    let mut leader = rank as u64;
    local.process_at_rank(0).broadcast_into(&mut leader);
    let (cores, sharers) = cores(&local);
    // The board can be opened while its maker holds it, which is until all cards are in.
    let board = (seat == 0).then(|| Board::create(local.size() as usize));
    let mut path = [0u8; 64];
    if let Some(Ok(board)) = &board {
        path.iter_mut().zip(board.path().as_os_str().as_bytes()).for_each(|(to, &byte)| *to = byte);
    }
    local.process_at_rank(0).broadcast_into(&mut path[..]);
    let path = Path::new(OsStr::from_bytes(path.split(|&byte| byte == 0).next().unwrap_or_default()));
    let place = Place::take(path, seat, job.timeout);

    let card = Card {
        protocol: PROTOCOL,
        transport: job.transport as usize,
        largest_message: job.largest_message,
        leader: leader as usize,
        seated: place.is_ok().into(),
    };
    let mut cards = vec![Card::zeroed(); world.size() as usize];
    world.all_gather_into(bytemuck::bytes_of(&card), bytemuck::cast_slice_mut::<_, u8>(&mut cards));
    drop(local);
    check(job.transport, &cards)?;

    let (all_seated, plain) =
        (cards.iter().all(|card| card.seated == 1), job.transport == HostTransport::Mpi);
    if let Some(error) = board.and_then(Result::err).as_ref().or(place.as_ref().err()).filter(|_| !plain) {
        tracing::warn!("rank {rank} cannot share memory, so the job uses MPI within machines too: {error}");
    }
    let largest = cards.iter().fold(job.largest_message, |least, card| least.min(card.largest_message));
    let link = Link::new(world, largest, &turn);
    drop(turn);
    let (leaders, place) =
        (cards.iter().map(|card| card.leader).collect(), place.ok().filter(|_| all_seated));
    Session::open(job, link, Machine { leaders, place, plain, sharers, crowded: cores < sharers })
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

/// Every rank has the same cards, so all come to the same verdict.
fn check(transport: HostTransport, cards: &[Card]) -> Result<()> {
    let refuse = |wrong: &dyn Fn(&Card) -> bool, why: &str| match cards.iter().position(wrong) {
        Some(rank) => Err(Error::Join(format!("rank {rank} {why}"))),
        None => Ok(()),
    };
    refuse(&|card| card.protocol != cards[0].protocol, "is of another version than rank 0; use one build")?;
    refuse(&|card| card.transport != cards[0].transport, "asks for another transport than rank 0 does")?;
    if transport == HostTransport::Shm {
        refuse(
            &|card| card.leader != 0,
            "is on another machine than rank 0; use a transport other than shm",
        )?;
        refuse(&|card| card.seated == 0, "cannot open rank 0's shared memory; use the MPI transport")?;
    }
    Ok(())
}
