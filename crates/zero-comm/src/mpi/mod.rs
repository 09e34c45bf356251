//! Jobs that MPI started: shared memory within each machine, and MPI between machines.
//!
//! From the bottom up:
//!
//! - The `link` starts and tests MPI's non-blocking sends and receives, and owns their memory meanwhile.
//! - The `wire` sends a small envelope that names a call, followed by its payload.
//! - The `network` is the job's [`Watch`](crate::watch::Watch): it spreads failures, and agrees on the first.
//! - An `operation` sends to and receives from any rank, through shared memory or the wire.
//! - `gather` and `scatter` write the collectives as `async` blocks, along the routes of [`tree`](crate::tree).
//! - The `session` runs those blocks: on a thread that waits for one, or else on its communication thread.
//!
//! Plain MPI is the case in which every rank counts as a machine of its own.
//!
//! The collectives are trees of our own, because MPI's are undefined when ranks disagree, add in an order of their
//! choosing, and need a communicator for each group, which a dead rank would leave half made.

mod adopted;
mod closing;
mod collective;
mod gather;
mod group;
mod handshake;
mod link;
mod network;
mod operation;
mod reduce;
mod runtime;
mod scatter;
mod session;
mod wire;

use std::sync::Arc;

use ::mpi::Threading;
use ::mpi::environment::{is_finalized, is_initialized, threading_support};
use ::mpi::topology::SimpleCommunicator;
use ::mpi::traits::Communicator;

use self::group::Group;
use self::session::Membership;
use crate::origin::Launched;
use crate::transport::Transport;
use crate::{Error, Job, Result};

fn finalised() -> Error {
    Error::Join("this program has finalised MPI; join before that".into())
}

/// Joins MPI's world, which must be of the size that a launcher gave.
pub(crate) fn join(job: &Job, launched: Option<Launched>) -> Result<Arc<dyn Transport>> {
    if is_finalized() {
        return Err(finalised());
    }
    if !runtime::is_ours() && is_initialized() {
        return adopt(job, &SimpleCommunicator::world());
    }
    let job = job.clone();
    let session = runtime::open(job.timeout, move |world| {
        launched.iter().try_for_each(|launched| launched.check(world.size() as usize))?;
        handshake::handshake(&job, world)
    })?;
    Group::world(Membership::until_exit(session))
}

pub(crate) fn adopt(job: &Job, communicator: &impl Communicator) -> Result<Arc<dyn Transport>> {
    let session = adopted::open(|| match threading_support() {
        Threading::Multiple => handshake::handshake(job, communicator),
        threading => Err(Error::Join(format!(
            "MPI was initialised with threading level {threading:?}; initialise it with `MPI_THREAD_MULTIPLE`, \
             as `mpi::initialize_with_threading(Threading::Multiple)` does"
        ))),
    })?;
    Group::world(Membership::until_dropped(session))
}
