//! Training on the simulator, with candle's arithmetic on the host and everything else on the device.

// The simulator has no cuBLAS.
#![cfg(not(feature = "candle-cuda"))]

#[cfg(feature = "mpi")]
#[path = "../../crates/zero-comm/tests/jobs/cluster.rs"]
#[allow(dead_code, reason = "only `mpirun` is needed")]
mod cluster;
mod doctor;
#[path = "../cli/endless.rs"]
#[allow(dead_code, reason = "it serves all of the command's tests")]
mod endless;
mod engine;
mod optimizers;
mod regressions;
#[path = "../cli/support.rs"]
#[allow(dead_code, reason = "it serves all of the command's tests")]
mod support;
mod train;

use std::time::Duration;

use zero_partition::Job;

fn job() -> Job {
    Job::new().timeout(Duration::from_secs(120))
}
