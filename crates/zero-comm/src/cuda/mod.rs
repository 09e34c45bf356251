//! Ranks whose buffers are on GPUs.
//!
//! A `group` wraps a host transport, which stays the channel for fingerprints, headers and errors. The data
//! goes over NCCL as a `link` lays it out, or is `staged` through the host transport. NCCL has no timeout and
//! checks nothing, so ranks compare each `sequence` of calls on the host the first time that they make it, and a
//! `watchdog` ends what stalls.

#[cfg(feature = "cuda")]
mod binding;
#[cfg(feature = "cuda")]
mod group;
#[cfg(feature = "cuda")]
mod link;
#[cfg(feature = "cuda")]
mod reduce;
#[cfg(feature = "cuda")]
mod sequence;
#[cfg(feature = "cuda")]
mod setup;
#[cfg(feature = "cuda")]
mod slab;
#[cfg(feature = "cuda")]
mod staged;
#[cfg(feature = "cuda")]
mod step;
#[cfg(feature = "cuda")]
mod watchdog;
#[cfg(feature = "cuda")]
mod watched;

use std::time::Duration;

use crate::{Comm, Result};

/// With this set to 1, NCCL 2.26 and later start all communicators' calls in the program's order, and let them overlap.
pub(crate) const IMPLICIT_ORDER: &str = "NCCL_LAUNCH_ORDER_IMPLICIT";

/// What carries data between GPUs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum CudaTransport {
    /// NCCL if every rank has it and a GPU of its own, and otherwise staged, with a warning.
    #[default]
    Auto,
    /// NCCL, or an error.
    Nccl,
    /// Through pinned memory and the host transport. The host waits for the GPU in every call.
    Staged,
}

/// How ranks take their GPUs.
#[derive(Clone, Debug, Default)]
#[cfg_attr(not(feature = "cuda"), allow(dead_code))]
pub struct CudaOptions {
    transport: CudaTransport,
    gpu: Option<usize>,
    share_gpus: bool,
    timeout: Option<Duration>,
}

impl CudaOptions {
    /// A GPU for each rank, NCCL if it is there, and the job's timeout.
    pub fn new() -> Self {
        Self::default()
    }

    /// What carries data between GPUs. It must be the same on every rank.
    #[must_use]
    pub fn transport(mut self, transport: CudaTransport) -> Self {
        self.transport = transport;
        self
    }

    /// This rank's GPU. By default it is the only one visible, or the one with the rank's local number.
    #[must_use]
    pub fn gpu(mut self, ordinal: usize) -> Self {
        self.gpu = Some(ordinal);
        self
    }

    /// Whether several ranks may use one GPU, which is slower than one rank and so by default an error.
    #[must_use]
    pub fn share_gpus(mut self, share: bool) -> Self {
        self.share_gpus = share;
        self
    }

    /// How long an NCCL call may take: a collective once its ranks have made it, and a message from when it is sent. A
    /// collective that waits for them has at least the job's timeout, and connecting them has at least a minute. Time
    /// during which the rank is suspended does not count.
    #[must_use]
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }
}

impl Comm {
    /// Collective: the same ranks with their buffers on GPUs. This `Comm` stays usable, also after an error in
    /// finding them, and the two share one order of calls.
    ///
    /// Over NCCL, starting an operation never waits for a GPU. A gather or a reduction waits for its peers to start
    /// theirs, unless it repeats an earlier sequence of calls, as in every training step but the first.
    ///
    /// ```no_run
    /// use zero_comm::{CudaOptions, Job};
    ///
    /// let comm = Job::new().join()?.on_cuda(&CudaOptions::new())?;
    /// println!("rank {} computes on {:?}", comm.rank(), comm.device());
    /// # Ok::<(), zero_comm::Error>(())
    /// ```
    ///
    /// # Errors
    /// Without the `cuda` feature; if any rank lacks a recent driver or its GPU; if ranks share a GPU unasked;
    /// or if NCCL is asked for and cannot be used.
    pub fn on_cuda(&self, options: &CudaOptions) -> Result<Self> {
        #[cfg(feature = "cuda")]
        return setup::join(self.transport.clone(), options, options.timeout.unwrap_or(self.timeout))
            .map(|gpus| Self::new(gpus, self.timeout));
        #[cfg(not(feature = "cuda"))]
        {
            let _ = options;
            Err(zero_device::Error::NoCuda.into())
        }
    }
}
