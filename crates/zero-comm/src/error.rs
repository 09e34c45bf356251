//! What can go wrong between ranks.

use std::io;
use std::time::Duration;

/// A result with this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure to join a job or to communicate in it. Ranks are numbered as in the whole job.
///
/// The rank that finds a failure first gets its own variant, and every other gets [`Aborted`](Self::Aborted).
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message explains its variant and fields")]
pub enum Error {
    #[error("the job was ended by {by}: {cause}")]
    #[non_exhaustive]
    Aborted { by: String, cause: String },
    #[error(
        "ranks disagree at call {sequence}: rank {rank} is in {mine}, but rank {peer} is in {theirs}{}; \
         every rank must make the same calls in the same order",
        if mine == theirs { " with other parameters, dtypes or sizes" } else { "" }
    )]
    #[non_exhaustive]
    Mismatch { sequence: u64, rank: usize, mine: String, peer: usize, theirs: String },
    #[error("rank {peer} died while rank {rank} waited for it in {call}; {advice}")]
    #[non_exhaustive]
    Died { rank: usize, peer: usize, call: String, advice: String },
    #[error(
        "rank {peer} left the job while rank {rank} waited for it in {call}; \
         every rank must make the same calls in the same order"
    )]
    #[non_exhaustive]
    Left { rank: usize, peer: usize, call: String },
    #[error(
        "rank {rank} waited {timeout:?} in {call}, and {} did not arrive{detail}; \
         raise the timeout if a step can take this long",
        list(missing)
    )]
    #[non_exhaustive]
    Timeout { rank: usize, timeout: Duration, call: String, missing: Vec<usize>, detail: String },
    #[error(
        "rank {rank} waited in {call}, and a peer gave no heartbeat for {timeout:?}; stopped: {}; \
         look for a process that is suspended, or a machine that is frozen or cut off",
        list(stopped)
    )]
    #[non_exhaustive]
    NoHeartbeat { rank: usize, timeout: Duration, call: String, stopped: Vec<usize> },
    #[error(
        "the launcher waited {timeout:?} for a process that a signal has stopped: rank {rank}; \
         suspend all of a job's processes, or none"
    )]
    #[non_exhaustive]
    Suspended { rank: usize, timeout: Duration },
    #[error("rank {rank} ended with {status}; {advice}")]
    #[non_exhaustive]
    Exited { rank: usize, status: std::process::ExitStatus, advice: String },
    #[error("a job on one machine has 1 to {most} ranks, not {ranks}")]
    #[non_exhaustive]
    RankCount { ranks: usize, most: usize },
    #[error("rank {peer} is not another rank of this group of {size}")]
    #[non_exhaustive]
    NoSuchPeer { peer: usize, size: usize },
    #[error("an all-to-all was given {parts} parts in a group of {size}; give it one for each rank")]
    #[non_exhaustive]
    PartCount { parts: usize, size: usize },
    #[error("a shard cannot be written while a gather of it is in flight; wait for that gather, or drop it")]
    InFlight,
    #[error(
        "rank {rank} of a group of {size} got a wrong result in the check of {check}: {what}; \
         do not train on this transport"
    )]
    #[non_exhaustive]
    WrongResult { check: &'static str, rank: usize, size: usize, what: String },
    #[error("MPI failed on rank {rank}{}: {cause}", peer.map_or(String::new(), |peer| format!(", in traffic with rank {peer}")))]
    #[non_exhaustive]
    Mpi { rank: usize, peer: Option<usize>, cause: String },
    #[error("cannot join the job: {0}")]
    Join(String),
    #[error(
        "ranks {first} and {second} would share one GPU; start at most one rank for each GPU of a machine, \
         check CUDA_VISIBLE_DEVICES, or ask for sharing"
    )]
    #[non_exhaustive]
    SharedGpu { first: usize, second: usize },
    #[error("rank {rank} cannot load NCCL: {cause}; install it, and put libnccl.so.2 on LD_LIBRARY_PATH")]
    #[non_exhaustive]
    NoNccl { rank: usize, cause: String },
    #[error("NCCL failed on rank {rank} in {call}: {cause}; NCCL_DEBUG=WARN shows more")]
    #[non_exhaustive]
    Nccl { rank: usize, call: String, cause: String },
    #[error("cannot {action}: {cause}")]
    #[non_exhaustive]
    System { action: String, cause: io::Error },
    #[error(transparent)]
    Device(#[from] zero_device::Error),
}

impl Error {
    /// For `map_err` on a system call that was meant to do `action`.
    pub(crate) fn system<E: Into<io::Error>>(action: impl Into<String>) -> impl FnOnce(E) -> Self {
        |cause| Self::System { action: action.into(), cause: cause.into() }
    }
}

/// "rank 1" or "ranks 1, 3". A long list is cut short, since the error must fit in a message.
pub(crate) fn list(ranks: &[usize]) -> String {
    const SHOWN: usize = 16;
    let numbers: Vec<_> = ranks.iter().take(SHOWN).map(usize::to_string).collect();
    let more = if ranks.len() > SHOWN { format!(" and {} more", ranks.len() - SHOWN) } else { String::new() };
    format!("rank{} {}{more}", if ranks.len() == 1 { "" } else { "s" }, numbers.join(", "))
}
