//! Choosing each rank's GPU and what connects them, so that all ranks reach the same verdict.

use std::collections::HashMap;
use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use zero_device::Device;
use zero_device::cuda::gpu_count;

use super::binding::Nccl;
use super::group::Group;
use super::watchdog::Watchdog;
use super::{CudaOptions, CudaTransport, IMPLICIT_ORDER};
use crate::transport::Transport;
use crate::{Call, Error, Result};

pub(super) fn join(
    host: Arc<dyn Transport>,
    options: &CudaOptions,
    timeout: Duration,
) -> Result<Arc<dyn Transport>> {
    if !host.device().is_host() {
        return Err(Error::Join("these ranks are on GPUs already; call `on_cuda` once".into()));
    }
    let call = |step: &str| Call::new(step).of("move to GPUs", (options.transport, options.share_gpus));

    // With one GPU visible, as under a scheduler that gives each rank its own, this is that one.
    let opened = gpu_count().and_then(|count| Device::cuda(options.gpu.unwrap_or(host.local().0 % count)));
    let failure = first_failure(&*host, call("open them"), &opened)?;
    let device = opened?;
    if let Some((rank, cause)) = failure {
        return Err(Error::Join(format!("rank {rank} has no GPU to use: {cause}")));
    }

    let gpu = device.gpu().expect("it was opened as one");
    let sharing = first_pair(&host.exchange(call("compare them"), &gpu.uuid())?);
    if let Some((first, second)) = sharing.filter(|_| !options.share_gpus) {
        return Err(Error::SharedGpu { first, second });
    }

    let wanted = match options.transport {
        CudaTransport::Auto if sharing.is_some() => {
            warn(&*host, "ranks share a GPU, which NCCL refuses");
            false
        }
        CudaTransport::Auto => host.size() > 1,
        CudaTransport::Nccl => true,
        CudaTransport::Staged => false,
    };
    let mut watchdog = None;
    if wanted {
        let loaded = Nccl::load();
        match first_failure(&*host, call("load NCCL"), &loaded)?
            .map(|(rank, cause)| Error::NoNccl { rank, cause })
        {
            Some(error) if options.transport == CudaTransport::Nccl => return Err(error),
            Some(error) => warn(&*host, error),
            None => {
                if host.rank() == 0 && loaded.as_ref().is_ok_and(|nccl| !nccl.orders_launches) {
                    tracing::info!(
                        "gathers and reductions overlap only with NCCL 2.26 or later and {IMPLICIT_ORDER}=1"
                    );
                }
                watchdog = loaded.ok().map(|nccl| Watchdog::start(nccl, &*host, gpu, timeout)).transpose()?
            }
        }
    }
    Group::whole(host, device, watchdog)
}

/// The lowest rank whose `outcome` is an error, and its text.
fn first_failure<T>(
    host: &dyn Transport,
    call: Call,
    outcome: &Result<T, impl Display>,
) -> Result<Option<(usize, String)>> {
    let mine = outcome.as_ref().err().map(ToString::to_string).unwrap_or_default();
    let mut texts = host.exchange(call, mine.as_bytes())?.into_iter().enumerate();
    Ok(texts
        .find(|(_, text)| !text.is_empty())
        .map(|(rank, text)| (rank, String::from_utf8_lossy(&text).into())))
}

/// The first two ranks with the same UUID.
fn first_pair(uuids: &[Vec<u8>]) -> Option<(usize, usize)> {
    let mut seen = HashMap::new();
    uuids.iter().enumerate().find_map(|(rank, uuid)| Some((seen.insert(uuid, rank)?, rank)))
}

fn warn(host: &dyn Transport, reason: impl Display) {
    if host.rank() == 0 {
        tracing::warn!("data goes between GPUs through host memory, which is slow, because {reason}");
    }
}
