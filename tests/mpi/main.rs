//! Training under `mpirun`: on this machine, and on two test hosts of two ranks each.

#[path = "../../crates/zero-comm/tests/jobs/cluster.rs"]
#[allow(dead_code, reason = "the transports' own tests use the rest")]
mod cluster;
mod commands;
#[path = "../support/conv_pipe.rs"]
mod conv_pipe;
#[path = "../support/mixed_dtype.rs"]
mod mixed_dtype;
#[path = "../support/rounding.rs"]
mod rounding;
mod scale;
mod sequences;
#[path = "../../crates/zero-comm/tests/jobs/stage.rs"]
#[allow(dead_code, reason = "the transports' own tests use the rest")]
mod stage;
#[path = "../cli/support.rs"]
#[allow(dead_code, reason = "the command line's own tests use the rest")]
mod support;
mod zeropp;

use anyhow::Result;
use stage::{Start, play, role, succeeds};
use zero_comm::Comm;
use zero_comm::HostTransport::{Auto, Mpi};

fn passes(ranks: usize, check: fn(&Comm) -> Result<()>) {
    if let Some((_, job)) = role() {
        play(job, |comm| {
            check(comm).unwrap();
            Ok(())
        });
    }
    for start in [Start::Mpirun(ranks, Mpi), Start::Mpirun(ranks, Auto), Start::Hosts(&[2, 2], Auto)] {
        succeeds(start, "");
    }
}

#[test]
fn mixed_dtypes_gather_and_train() {
    passes(3, |comm| {
        mixed_dtype::gathers_keep_dtypes_and_bits(comm)?;
        mixed_dtype::adapters_stay_fp32(comm)?;
        mixed_dtype::three_dtypes_train_in_one_unit(comm)
    });
}

#[test]
fn an_fp16_pipeline_trains_on_fp32_images() {
    passes(2, conv_pipe::fp16_trains_on_fp32_images);
}
