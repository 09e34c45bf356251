//! Training on the simulator. With `candle-cuda`, as `tests/on-simulator --cargo test --test cuda` builds it, the
//! layers are on the device too; with `cuda` alone, their arithmetic is on the host.

#[cfg(feature = "candle-cuda")]
mod block;
#[cfg(feature = "candle-cuda")]
mod candle_kernels;
#[cfg(feature = "mpi")]
#[path = "../../crates/zero-comm/tests/jobs/cluster.rs"]
#[allow(dead_code, reason = "only `mpirun` is needed")]
mod cluster;
#[path = "../support/conv_pipe.rs"]
mod conv_pipe;
mod doctor;
#[path = "../cli/endless.rs"]
#[allow(dead_code, reason = "it serves all of the command's tests")]
mod endless;
mod engine;
#[cfg(feature = "candle-cuda")]
mod formulas;
#[cfg(feature = "candle-cuda")]
mod llama;
mod optimizers;
mod plan;
mod quantised;
mod regressions;
#[path = "../support/rounding.rs"]
mod rounding;
mod scale;
mod sequences;
#[path = "../cli/support.rs"]
#[allow(dead_code, reason = "it serves all of the command's tests")]
mod support;
mod train;

use std::time::Duration;

// The formulas that `zero-candle`'s own tests share look for it here.
#[cfg(feature = "candle-cuda")]
use zero_candle::ops;
use zero_partition::Job;

const LAYERS_ON_GPU: bool = cfg!(feature = "candle-cuda");

fn job() -> Job {
    Job::new().timeout(Duration::from_secs(120))
}
