//! Training on the simulator, with candle's arithmetic on the host and everything else on the device.

// The simulator has no cuBLAS.
#![cfg(not(feature = "candle-cuda"))]

mod engine;
mod regressions;

use std::time::Duration;

use zero_partition::Job;

fn job() -> Job {
    Job::new().timeout(Duration::from_secs(120))
}
