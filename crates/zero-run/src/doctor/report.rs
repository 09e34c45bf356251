//! The lines of the doctor's report, and the times in them.

use std::time::Instant;

use zero_partition::{Comm, share};

use crate::error::Result;

/// The ranks that are checked, and where their lines go.
#[derive(Clone, Copy)]
pub struct Report<'a> {
    pub comm: &'a Comm,
    pub print: &'a dyn Fn(&str),
}

impl Report<'_> {
    /// Prints `line` once for the job.
    pub fn line(self, line: impl AsRef<str>) {
        if self.comm.rank() == 0 {
            (self.print)(line.as_ref());
        }
    }
}

/// Collective: the seconds that `work` takes while all ranks do it: the median of `runs`, on the slowest rank.
pub fn seconds(comm: &Comm, runs: usize, mut work: impl FnMut() -> Result<()>) -> Result<f64> {
    let time = |_| {
        comm.barrier("time")?;
        let start = Instant::now();
        work()?;
        comm.device().synchronize()?;
        Ok(start.elapsed().as_secs_f64())
    };
    // The first run finds memory and makes connections.
    let mut times = (0..=runs).map(time).collect::<Result<Vec<_>>>()?.split_off(1);
    times.sort_by(f64::total_cmp);
    Ok(share(comm, "compare times", &times[runs / 2])?.into_iter().fold(0.0, f64::max))
}

pub fn gigabytes_a_second(bytes: usize, seconds: f64) -> String {
    format!("{:7.2} GB/s", bytes as f64 / seconds / 1e9)
}
