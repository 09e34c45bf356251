//! Jobs that MPI started: shared memory within each machine, and MPI between machines.
//!
//! From the bottom up:
//!
//! - The `link` starts and tests MPI's non-blocking sends and receives, and owns their memory meanwhile.
//! - The `wire` sends a small postcard that names a call, followed by a parcel of data.
//! - The `network` is the job's [`Watch`](crate::watch::Watch): it spreads failures, and agrees on the first.
//! - An `operation` sends to and hears from any rank, by letter or by wire.
//! - The `group` writes each collective as an `async` block over an operation, along the routes of its `layout`.
//! - The `session` runs those blocks: on a thread that waits for one, or else on its communication thread.
//!
//! Plain MPI is the case in which every rank counts as a machine of its own.
//!
//! A collective is one round of messages between all members, and not one of MPI's own collectives. Those
//! cannot say which rank is missing, are undefined when ranks disagree, and need a communicator for each group,
//! which a dead rank would leave half made.

mod adopted;
mod group;
mod layout;
mod link;
mod meeting;
mod network;
mod operation;
mod runtime;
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
        meeting::meet(&job, world)
    })?;
    Group::world(Membership::until_exit(session))
}

pub(crate) fn adopt(job: &Job, communicator: &impl Communicator) -> Result<Arc<dyn Transport>> {
    let session = adopted::open(|| match threading_support() {
        Threading::Multiple => meeting::meet(job, communicator),
        threading => Err(Error::Join(format!(
            "MPI was initialised with threading level {threading:?}; initialise it with `MPI_THREAD_MULTIPLE`, \
             as `mpi::initialize_with_threading(Threading::Multiple)` does"
        ))),
    })?;
    Group::world(Membership::until_dropped(session))
}
