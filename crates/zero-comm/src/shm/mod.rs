//! The shared-memory transport, for the processes or threads of one machine.
//!
//! All ranks map one anonymous `file`. It starts with the `board`, and each rank adds segments of its own for
//! shards and for `letter`s. An `endpoint` posts a letter by pushing its place onto the reader's ring, and a
//! `group` builds the collectives from letters. So a gather is one copy, from the owner's shard into the output.

mod board;
mod endpoint;
mod file;
mod group;
mod letter;
mod orphans;
mod place;

use std::path::Path;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

pub(crate) use board::Board;
pub(crate) use endpoint::Endpoint;
pub(crate) use group::Group;
#[cfg(feature = "mpi")]
pub(crate) use letter::{Enclosure, Letter};
pub(crate) use orphans::release_finished_loans;
pub(crate) use place::Place;
use zero_device::Device;

use crate::Result;
use crate::transport::Transport;

/// Takes seat `rank` at the [`Board`] with this `path`, and returns the group of all its ranks.
pub(crate) fn join(
    path: &Path,
    rank: usize,
    timeout: Duration,
    device: Device,
) -> Result<Arc<dyn Transport>> {
    let place = Arc::new(Place::take(path, rank, timeout)?.with_heartbeat()?);
    let members: Vec<_> = (0..place.board.ranks()).collect();
    let crowded = thread::available_parallelism().map_or(true, |cores| cores.get() < members.len());
    let endpoint = Arc::new(Endpoint::new(place.clone(), place, members.clone(), crowded));
    Ok(Arc::new(Group::new(endpoint, device, members, 0)))
}
