//! One transport, on any device: the conformance suite, and then its latency and bandwidth.

use zero_partition::comm::{Gradient, Message, Reduce, conformance, shard_len};
use zero_partition::{DType, Reduction};

use super::report::{Report, gigabytes_a_second, seconds};
use crate::error::Result;

/// Elements of a bf16 tensor about as large as a block of a small model.
pub const ELEMENTS: usize = 8 << 20;
const LATENCY_RUNS: usize = 101;
const BANDWIDTH_RUNS: usize = 7;

/// Collective. Bandwidth is timed on a bf16 tensor of `numel` elements.
pub fn check(report: Report<'_>, name: &str, numel: usize) -> Result<()> {
    let (comm, bytes) = (report.comm, numel * DType::BF16.size());
    let row = |what: &str, value: String| report.line(format!("  {what:<30} {value}"));
    report.line(format!("\ntransport: {name}"));
    conformance::check(comm, 0)?;
    row("every operation", "  right".into());

    let (device, rank, size) = (comm.device(), comm.rank(), comm.size());
    let shards = comm.alloc_shards(&[(DType::F32, size), (DType::BF16, numel)])?;
    let gather = |shard| Result::<_>::Ok(comm.all_gather("doctor", &[shard])?.wait()?.remove(0));
    let latency = seconds(comm, LATENCY_RUNS, || gather(&shards[0]).map(drop))?;
    row("latency of a gather", format!("{:7.1} µs", latency * 1e6));
    let bandwidth = |what: &str, work: &mut dyn FnMut() -> Result<()>| {
        row(
            &format!("{what}, {} MiB", bytes >> 20),
            gigabytes_a_second(bytes, seconds(comm, BANDWIDTH_RUNS, work)?),
        );
        Result::<_>::Ok(())
    };
    bandwidth("gather", &mut || gather(&shards[1]).map(drop))?;

    // What the pool hands out here is the gather's zeros, in pages that have been written to.
    let tensor = || device.scratch(DType::BF16, numel);
    for (what, order) in [("ordered reduction", Reduction::Ordered), ("local reduction", Reduction::Local)] {
        bandwidth(what, &mut || {
            let sum = device.scratch(DType::F32, shard_len(numel, size))?;
            let part = Reduce { gradient: Gradient::Full(tensor()?), numel, sum, fresh: true };
            comm.reduce_scatter("doctor", vec![part], order)?.wait()?;
            Ok(())
        })?;
    }
    if size > 1 {
        bandwidth("message to the next", &mut || {
            let send = (
                (rank + 1) % size,
                "doctor".into(),
                Message { header: Vec::new(), buffers: vec![tensor()?] },
            );
            comm.send_receive(vec![send], vec![((rank + size - 1) % size, "doctor".into())])?.wait()?;
            Ok(())
        })?;
    }
    Ok(())
}
