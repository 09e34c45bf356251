//! The two DeepSpeed faults, over NCCL and through pinned memory.

#[path = "../support/conv_pipe.rs"]
mod conv_pipe;
#[path = "../support/mixed_dtype.rs"]
mod mixed_dtype;

use anyhow::Result;
use zero_partition::Comm;
use zero_partition::comm::CudaTransport::{Nccl, Staged};
use zero_partition::comm::{CudaOptions, CudaTransport};
use zero_simulator::Simulator;

use crate::job;

fn on_gpus(ranks: usize, transport: CudaTransport, check: impl Fn(&Comm) -> Result<()> + Sync) {
    let rank = |host: Comm| check(&host.on_cuda(&CudaOptions::new().transport(transport))?);
    Simulator::new().seed(ranks as u64).run(|| drop(job().threads(ranks, rank).unwrap()));
}

#[test]
fn mixed_dtypes_are_gathered_and_trained_as_they_are() {
    for (ranks, transport) in [(1, Staged), (2, Staged), (3, Nccl)] {
        on_gpus(ranks, transport, |comm| {
            mixed_dtype::gathers_keep_dtypes_and_bits(comm)?;
            mixed_dtype::adapters_stay_fp32(comm)?;
            mixed_dtype::three_dtypes_train_in_one_unit(comm)
        });
    }
}

#[test]
fn two_fp16_pipelines_train_on_fp32_images_over_nccl() {
    on_gpus(4, Nccl, conv_pipe::fp16_trains_on_fp32_images);
}

#[test]
fn a_staged_fp16_pipeline_skips_and_rescales_as_recorded() {
    on_gpus(2, Staged, |comm| {
        let reports = conv_pipe::matches_recording(comm, "fp16-overflow", "fp32_sums")?;
        assert!(reports.iter().any(|report| report.skipped()));
        Ok(())
    });
}
