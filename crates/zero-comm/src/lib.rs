//! Collectives and messages between the ranks of a training job.
//!
//! A [`Job`] gives each rank a [`Comm`]. All ranks of a group make the same collective calls in the same
//! order. Each call carries a sequence number and a fingerprint, so a mismatch, a dead peer or a timeout is
//! an [`Error`] that names the rank and the call, and ends the job on every rank.
//!
//! ```
//! use zero_comm::{Error, Job, Shard};
//! use zero_device::Buffer;
//!
//! let gathered = Job::new().threads(2, |comm| {
//!     // Three elements over two ranks: the last slot is padding.
//!     let mine = if comm.rank() == 0 { vec![1.0f32, 2.0] } else { vec![3.0, 0.0] };
//!     let shard = Shard::new(Buffer::from_vec(mine), 3);
//!     let full = comm.all_gather("example", &[&shard])?.wait()?;
//!     Ok::<_, Error>(full[0].to_vec::<f32>()?)
//! })?;
//! assert_eq!(gathered, [[1.0, 2.0, 3.0]; 2]);
//! # Ok::<(), Error>(())
//! ```

mod call;
mod collectives;
mod comm;
pub mod conformance;
mod cuda;
mod error;
mod fabric;
mod heartbeat;
mod job;
mod launch;
pub mod limits;
#[cfg(feature = "mpi")]
mod mpi;
mod origin;
mod shard;
mod shm;
mod stopwatch;
mod tag;
mod traffic;
mod transport;
mod tree;
mod wait;
mod watch;

pub use call::Call;
pub use comm::Comm;
pub use cuda::{CudaOptions, CudaTransport};
pub use error::{Error, Result};
pub use fabric::{Fabric, Volume};
pub use job::{HostTransport, Job};
pub use shard::{Shard, shard_len, shard_range};
pub use traffic::Traffic;
pub use transport::{Gradient, Message, Pending, Reduce, Reduction};
