//! Each kernel on every rank's device: its bits against its scalar twin's, and its memory traffic a second.

use zero_kernels::{AdamShard, Isa, MomentumShard, twin};
use zero_partition::device::{AdamJob, AdamStep, CopyJob, MomentumJob, MomentumStep, SumJob, conformance};
use zero_partition::{Buffer, Comm, DType, Device};

use super::report::{Report, gigabytes_a_second, seconds};
use crate::error::{Error, Result};

/// More than a core's caches hold, and not a whole number of vectors.
const ELEMENTS: usize = (1 << 22) + 13;
const RUNS: usize = 5;

pub const ADAM: AdamStep = AdamStep {
    gradient_scale: 0.5,
    l2: 0.0,
    shrink: 0.9999,
    betas: [0.9, 0.999],
    complements: [0.1, 0.001],
    step_size: 1e-3,
    deviation_scale: 3.0,
    eps: 1e-8,
};

pub const SGD: MomentumStep = MomentumStep {
    gradient_scale: 0.5,
    l2: 1e-4,
    shrink: 1.0,
    lr: 1e-3,
    direction: [0.9, 1.0],
    carry: [0.9, 1.0],
    signed: 0,
};

/// Host values of many magnitudes, which are positive if `signed` is not set.
fn values(seed: u32, signed: bool) -> Buffer {
    let sign = if signed { 1 << 31 } else { 0 };
    let value = |index: u32| {
        let noise = (index ^ seed << 24).wrapping_mul(0x9e37_79b9);
        f32::from_bits(0x3800_0000 | noise >> 5 | (noise << 16) & sign)
    };
    Buffer::from_vec((0..ELEMENTS as u32).map(value).collect())
}

/// Collective: runs `kernel` on copies of `buffers` on the device, and `twin` on the buffers themselves. They must
/// leave the same bits everywhere. The kernel reads and writes `traffic` bytes for each element.
fn compare<const N: usize>(
    report: Report<'_>,
    (name, traffic): (&str, usize),
    mut buffers: [Buffer; N],
    twin: impl FnOnce(&mut [Buffer; N]) -> Result<()>,
    kernel: impl Fn(&Device, &mut [Buffer; N]) -> Result<()>,
) -> Result<()> {
    let (comm, device) = (report.comm, report.comm.device());
    let copy = |buffer: &Buffer| device.upload(Device::host().cast(buffer, buffer.dtype())?);
    let mut copies = buffers.iter().map(copy).collect::<Result<Vec<_>, _>>()?;
    let copies: &mut [Buffer; N] = copies.as_mut_slice().try_into().expect("each buffer has a copy");
    twin(&mut buffers)?;
    kernel(device, copies)?;
    for (found, wanted) in copies.iter().zip(&buffers) {
        let found = device.download(device.cast(found, found.dtype())?)?;
        right(comm, name, found.host()?.bytes() == wanted.host()?.bytes())?;
    }
    time(report, (name, traffic), || kernel(device, copies))
}

fn right(comm: &Comm, name: &str, same: bool) -> Result<()> {
    let (rank, device) = (comm.rank(), comm.device());
    if same {
        return Ok(());
    }
    Err(Error::WrongResult(format!(
        "on rank {rank}'s {device:?}, the kernel `{name}` differs from its twin; do not train on it"
    )))
}

fn time(
    report: Report<'_>,
    (name, traffic): (&str, usize),
    kernel: impl FnMut() -> Result<()>,
) -> Result<()> {
    let rate = gigabytes_a_second(traffic * ELEMENTS, seconds(report.comm, RUNS, kernel)?);
    report.line(format!("  {name:<24} right {rate}"));
    Ok(())
}

/// Collective.
pub fn check(report: Report<'_>) -> Result<()> {
    let comm = report.comm;
    let (device, host) = (comm.device(), Device::host());
    report.line(format!("\nkernels: cpu, {:?}; all ranks at once, and the slowest", Isa::detect()));

    conformance::check(device, comm.rank() as u64)?;
    report.line(format!("  {:<24} right", "awkward lengths"));

    for half in [DType::BF16, DType::F16] {
        compare(
            report,
            (&format!("cast to {half}"), 6),
            [values(1, true), host.zeros(half, ELEMENTS)?],
            |[from, to]| {
                twin::cast(from.host()?, to.host_mut()?);
                Ok(())
            },
            |device, [from, to]| Ok(device.copy(vec![CopyJob { from: from.view(), to: to.view_mut() }])?),
        )?;
        compare(
            report,
            (&format!("accumulate {half}"), 10),
            [host.cast(&values(2, true), half)?, values(3, true)],
            |[term, sum]| {
                twin::accumulate(sum.as_mut_slice()?, false, &[term.host()?]);
                Ok(())
            },
            |device, [term, sum]| {
                Ok(device.accumulate(vec![SumJob {
                    sum: sum.view_mut(),
                    fresh: false,
                    terms: vec![term.view()],
                }])?)
            },
        )?;
    }

    let gradient = values(4, true);
    let (wanted, gradient) = (twin::square_sum(gradient.as_slice()?), device.upload(gradient)?);
    let norm = || Result::<_>::Ok(device.survey(&[gradient.view()], &[])?.squares);
    right(comm, "norm", norm()? == wanted)?;
    time(report, ("norm", 4), || norm().map(drop))?;

    compare(
        report,
        ("Adam", 30),
        [
            values(5, true),
            values(6, true),
            values(7, true),
            values(8, false),
            host.zeros(DType::BF16, ELEMENTS)?,
        ],
        |[gradient, master, mean, variance, weight]| {
            let (master, mean, variance) =
                (master.as_mut_slice()?, mean.as_mut_slice()?, variance.as_mut_slice()?);
            let (gradient, weight) = (gradient.as_slice()?, Some(weight.host_mut()?));
            twin::adam(ADAM, AdamShard { gradient, master, mean, variance, weight });
            Ok(())
        },
        |device, [gradient, written @ ..]| {
            let [master, mean, variance, weight] = written.each_mut().map(Buffer::view_mut);
            let (gradient, weight) = (gradient.view(), Some(weight));
            Ok(device.adam(vec![AdamJob { step: ADAM, gradient, master, mean, variance, weight }])?)
        },
    )?;
    compare(
        report,
        ("SGD and Lion", 22),
        [values(9, true), values(10, true), values(11, true), host.zeros(DType::BF16, ELEMENTS)?],
        |[gradient, master, moment, weight]| {
            let (master, moment) = (master.as_mut_slice()?, Some(moment.as_mut_slice()?));
            let (gradient, weight) = (gradient.as_slice()?, Some(weight.host_mut()?));
            twin::momentum(SGD, MomentumShard { gradient, master, moment, weight });
            Ok(())
        },
        |device, [gradient, written @ ..]| {
            let [master, moment, weight] = written.each_mut().map(Buffer::view_mut);
            let (gradient, moment, weight) = (gradient.view(), Some(moment), Some(weight));
            Ok(device.momentum(vec![MomentumJob { step: SGD, gradient, master, moment, weight }])?)
        },
    )
}
