//! The shared-memory transport, for the processes or threads of one machine.
//!
//! All ranks map one anonymous `file`. It starts with the `control` block, and each rank adds segments of its own for
//! shards and for `message`s. An `endpoint` posts a message by pushing its descriptor onto the reader's ring, and a
//! `group` builds the collectives from messages. So a gather is one copy, from the owner's shard into the output.

mod attachment;
mod control;
mod endpoint;
mod file;
mod group;
mod message;
mod orphans;

use std::path::Path;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

pub(crate) use attachment::Attachment;
pub(crate) use control::ControlBlock;
pub(crate) use endpoint::Endpoint;
pub(crate) use group::Group;
#[cfg(feature = "mpi")]
pub(crate) use message::{Incoming, Payload};
pub(crate) use orphans::release_finished_loans;
use zero_device::Device;

use crate::Result;
use crate::transport::Transport;

/// Attaches as `rank` to the [`ControlBlock`] at `path`, and returns the group of all its ranks.
pub(crate) fn join(
    path: &Path,
    rank: usize,
    timeout: Duration,
    device: Device,
) -> Result<Arc<dyn Transport>> {
    let attachment = Arc::new(Attachment::new(path, rank, timeout)?.with_heartbeat()?);
    let members: Vec<_> = (0..attachment.control.ranks()).collect();
    let crowded = thread::available_parallelism().map_or(true, |cores| cores.get() < members.len());
    let endpoint = Arc::new(Endpoint::new(attachment.clone(), attachment, members.clone(), crowded));
    Ok(Arc::new(Group::new(endpoint, device, members, 0)))
}
