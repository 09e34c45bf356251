//! What a rank has sent, as its host transport counts it.

/// One rank's host traffic since it joined its job, in all of its groups. What NCCL carries is not counted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    pub(crate) messages: u64,
    pub(crate) bytes_between_machines: u64,
    pub(crate) peers: usize,
}

impl Traffic {
    /// Messages sent over MPI or shared memory, each once for every rank that it went to.
    pub fn messages(&self) -> u64 {
        self.messages
    }

    /// Bytes given to MPI, headers included. Under [`HostTransport::Mpi`](crate::HostTransport::Mpi) that is all.
    pub fn bytes_between_machines(&self) -> u64 {
        self.bytes_between_machines
    }

    /// The ranks that this one has sent to over MPI, each of which takes a connection.
    pub fn peers(&self) -> usize {
        self.peers
    }
}
