//! The two DeepSpeed faults, over NCCL and through pinned memory.

#[path = "../support/mixed_dtype.rs"]
mod mixed_dtype;

use anyhow::Result;
use clap::Parser;
use zero_partition::Comm;
use zero_partition::comm::CudaTransport::{Nccl, Staged};
use zero_partition::comm::{CudaOptions, CudaTransport};
use zero_simulator::{Counts, Simulator};

use crate::support::{assert_close, read_lines};
use crate::{conv_pipe, job};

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
    for (ranks, transport) in [(4, Staged), (5, Nccl)] {
        on_gpus(ranks, transport, mixed_dtype::gathers_keep_dtypes_and_bits);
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

#[test]
fn the_example_gives_the_cpus_losses_on_gpus() {
    use conv_pipe::example::{Args, Trainer};

    let losses = |device: &str| {
        let (folder, out) = (conv_pipe::folder(), tempfile::tempdir().unwrap());
        let paths = [folder.join("fp32/ds_config.json"), out.path().to_owned(), folder];
        let [config, to, dir] = paths.each_ref().map(|path| path.to_str().unwrap());
        let flags =
            ["conv_pipeline", dir, "--config", config, "--out", to, "--steps", "2", "--device", device];
        let args = Args::parse_from(flags);
        let accuracy = job().threads(2, |comm| Trainer::new(&comm, &args)?.run(&args)).unwrap()[0];
        let lines = read_lines(out.path().join("metrics.jsonl"));
        lines.iter().map(|line| line["loss"].as_f64().unwrap()).chain([accuracy]).collect::<Vec<_>>()
    };
    Simulator::new().run(|| {
        let (before, on_gpus) = (Counts::now().launches, losses("cuda"));
        assert!(Counts::now().launches > before);
        assert_close(&on_gpus, &losses("cpu"), |_| 1e-5, "the losses and the accuracy");
    });
}
