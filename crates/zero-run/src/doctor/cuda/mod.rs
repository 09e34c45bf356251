//! The kernels, the transports and a short training run on the job's GPUs.

mod layers;
mod speed;
mod training;

use std::sync::Arc;

use candle_core::DType;
use layers::Work;
use zero_candle::{compute_device, ops};
use zero_partition::comm::{self, CudaOptions, CudaTransport};
use zero_partition::device::cuda::{Gpu, gpu_count};
use zero_partition::{Comm, Job, device, share};

use super::report::{Report, gigabytes_a_second};
use super::transports;
use crate::error::Result;

/// The share of a copy's speed that each kernel should reach.
const TARGET: f64 = 0.85;
/// Elements in a timed buffer if memory allows: far more than any cache holds.
const ELEMENTS: usize = 1 << 27;
/// The kernels' buffers take 18 bytes an element, which is then about a quarter of the free memory.
const FREE_BYTES_PER_ELEMENT: usize = 64;

/// Collective.
pub fn check(report: Report<'_>, gpu: &Arc<Gpu>) -> Result<()> {
    let comm = report.comm;
    let (free, total) = gpu.memory()?;
    let mine = format!("{gpu:?}, {}, {} of {} MiB free", gpu.name(), free >> 20, total >> 20);
    for (rank, theirs) in comm.exchange("list GPUs", mine.as_bytes())?.iter().enumerate() {
        report.line(format!("rank {rank}: {}", String::from_utf8_lossy(theirs)));
    }
    if let (1, count @ 2..) = (comm.size(), gpu_count()?) {
        report.line(format!("add --ranks {count} to check every GPU, and NCCL between them"));
    }

    let elements = timed_elements(comm, gpu, free)?;
    let copy = kernels(report, gpu, elements)?;
    fused_ops(report, elements, copy)?;
    transports::check(report, "between GPUs", elements)?;
    let [first, last] = training::check(comm)?;
    report.line(format!("\ntraining: as on the CPU, with a loss from {first:.3} to {last:.3}"));

    if comm.rank() == 0 {
        let options = CudaOptions::new().gpu(gpu.ordinal()).share_gpus(true).transport(CudaTransport::Staged);
        Job::new().threads(2, |host| {
            let pair = host.on_cuda(&options)?;
            comm::conformance::check(&pair, 1)?;
            training::check(&pair)
        })?;
        report.line(format!(
            "two ranks on {gpu:?}, through pinned memory: every operation and training are right"
        ));
    }
    Ok(comm.barrier("check two ranks on one GPU")?)
}

/// Collective: a length for timed buffers that fits every rank's GPU, and whoever shares it.
fn timed_elements(comm: &Comm, gpu: &Gpu, free: usize) -> Result<usize> {
    let sharers =
        comm.exchange("count sharers", &gpu.uuid())?.iter().filter(|uuid| **uuid == gpu.uuid()).count();
    let fitting = (free / sharers / FREE_BYTES_PER_ELEMENT).clamp(1, ELEMENTS);
    let powers = comm.exchange("size the buffers", &[fitting.ilog2() as u8])?.concat();
    Ok(1 << powers.into_iter().min().unwrap_or_default())
}

/// Collective: checks every rank's kernels, and prints the speeds of the rank that is furthest behind its copy.
/// Returns the speed of this rank's copy.
fn kernels(report: Report<'_>, gpu: &Arc<Gpu>, elements: usize) -> Result<f64> {
    let comm = report.comm;
    device::conformance::check(comm.device(), comm.rank() as u64)?;
    comm.barrier("time")?;
    let mine = speed::measure(comm.device(), gpu, elements)?;
    let all = share(comm, "compare speeds", &mine)?;
    let worst = all.iter().enumerate().min_by(|a, b| a.1.least_share().total_cmp(&b.1.least_share()));
    let (rank, speeds) = worst.expect("a job has a rank");

    report.line(format!(
        "\nkernels: right on every GPU; speeds on rank {rank}, where they are furthest from a copy's"
    ));
    let rate = |rate: f64| gigabytes_a_second(rate as usize, 1.0);
    report.line(format!("  {:<24} {}", "device-to-device copy", rate(speeds.copy)));
    for (name, kernel) in &speeds.kernels {
        let share = kernel / speeds.copy;
        let note = if share < TARGET {
            format!(", under the target of {:.0}%", TARGET * 100.0)
        } else {
            String::new()
        };
        report.line(format!("  {name:<24} {} {:4.0}% of the copy{note}", rate(*kernel), share * 100.0));
    }
    Ok(mine.copy)
}

/// Collective: checks every rank's fused ops, and prints their speeds on the first.
fn fused_ops(report: Report<'_>, elements: usize, copy: f64) -> Result<()> {
    let comm = report.comm;
    let device = compute_device(comm.device())?;
    if device.is_cpu() {
        report.line("\nfused ops: not checked, since this build lacks the feature `candle-cuda`");
        return Ok(());
    }
    [DType::BF16, DType::F16, DType::F32]
        .into_iter()
        .try_for_each(|dtype| ops::check_kernels(&device, dtype))?;
    comm.barrier("check the fused ops")?;
    report.line("\nfused ops: like the portable ones on every GPU; speeds on rank 0, in bf16");
    if comm.rank() == 0 {
        for (name, speed) in layers::measure(comm.device(), &device, elements)? {
            let speed = match speed {
                Work::Bytes(rate) => format!(
                    "{} {:4.0}% of the copy",
                    gigabytes_a_second(rate as usize, 1.0),
                    100.0 * rate / copy
                ),
                Work::Operations(rate) => format!("{:7.2} TFLOP/s", rate / 1e12),
            };
            report.line(format!("  {name:<28} {speed}"));
        }
    }
    Ok(comm.barrier("time the fused ops")?)
}
