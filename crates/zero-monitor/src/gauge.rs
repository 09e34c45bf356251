//! How much memory a rank holds.

use std::fs;
use std::time::Instant;

use zero_partition::{Comm, Device};

use crate::error::Result;

/// A reading walks all of the process's pages. The next comes only after this many times as long as that took.
const PAUSE_FACTOR: u32 = 500;

/// Reads a rank's memory now and then, and keeps the highest reading.
#[derive(Debug, Default)]
pub struct MemoryGauge {
    peak: Option<u64>,
    next: Option<Instant>,
}

impl MemoryGauge {
    /// Collective: the most bytes so far, as a plan counts them: the mean of CPU ranks, or the fullest GPU.
    ///
    /// # Errors
    /// If the job has failed.
    pub fn peak(&mut self, comm: &Comm) -> Result<Option<u64>> {
        let mine = self.read(comm.device()).map(u64::to_le_bytes);
        let all = comm.exchange("sharing the memory in use", mine.as_ref().map_or(&[], |bytes| bytes))?;
        let all: Option<Vec<_>> =
            all.into_iter().map(|bytes| bytes.try_into().ok().map(u64::from_le_bytes)).collect();
        Ok(match comm.device().is_host() {
            true => all.map(|all| all.iter().sum::<u64>() / all.len() as u64),
            false => all.and_then(|all| all.into_iter().max()),
        })
    }

    /// The most bytes seen in use: on the GPU if `device` is one, and otherwise this process's proportional set
    /// size, in which a page that ranks share counts once over all of them. `None` if the system does not say.
    fn read(&mut self, device: &Device) -> Option<u64> {
        let began = Instant::now();
        if self.next.is_none_or(|next| began >= next) {
            self.peak = self.peak.max(in_use(device));
            self.next = Some(began + began.elapsed() * PAUSE_FACTOR);
        }
        self.peak
    }
}

#[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
fn in_use(device: &Device) -> Option<u64> {
    #[cfg(feature = "cuda")]
    if let Some(gpu) = device.gpu() {
        return gpu.memory().ok().map(|(free, total)| total.saturating_sub(free) as u64);
    }
    let text = fs::read_to_string("/proc/self/smaps_rollup").ok()?;
    let kib = text.lines().find_map(|line| line.strip_prefix("Pss:"))?.split_whitespace().next()?;
    Some(kib.parse::<u64>().ok()? << 10)
}
