//! What jobs put on the network, and when.

use zero_comm::HostTransport::{Auto, Mpi};
use zero_comm::{Comm, Gradient, Reduce, Reduction, Result, shard_len};
use zero_device::{Buffer, DType};

use crate::cluster::bytes_received;
use crate::stage::{Start, play, role, succeeds};

/// The bytes that come into this host while all ranks run `work`, in units of `bytes`.
fn received(comm: &Comm, bytes: usize, work: impl FnOnce() -> Result<Vec<Buffer>>) -> Result<f64> {
    let counter = || bytes_received().unwrap();
    let before = counter();
    comm.barrier("counted")?;
    work()?;
    comm.barrier("done")?;
    let after = counter();
    comm.barrier("counted")?;
    Ok((after - before) / bytes as f64)
}

#[test]
fn a_byte_crosses_the_network_once_for_each_machine() {
    const NUMEL: usize = 1 << 20;
    if let Some((case, job)) = role() {
        play(job, |comm| {
            let shards = comm.alloc_shards(&[(DType::F32, NUMEL)])?;
            let reduce = |order| {
                let gradient = Gradient::Full(comm.device().zeros(DType::F32, NUMEL)?);
                let sum = comm.device().zeros(DType::F32, shard_len(NUMEL, comm.size()))?;
                comm.reduce_scatter("sum", vec![Reduce { gradient, numel: NUMEL, sum, fresh: true }], order)?
                    .wait()
            };
            let found = [
                received(comm, 4 * NUMEL, || comm.all_gather("gather", &[&shards[0]])?.wait())?,
                received(comm, 4 * NUMEL, || reduce(Reduction::Local))?,
                received(comm, 4 * NUMEL, || reduce(Reduction::Ordered))?,
            ];
            // Each host owns half of the tensor. Headers add a few percent.
            let least = if case == "plain" { [1.0, 1.0, 1.0] } else { [0.5, 0.5, 1.0] };
            assert!(
                found.iter().zip(least).all(|(found, least)| (least..1.2 * least).contains(found)),
                "{found:?}"
            );
            Ok(())
        });
    }
    succeeds(Start::Hosts(&[2, 2], Auto), "hierarchical");
    succeeds(Start::Hosts(&[2, 2], Mpi), "plain");
}

/// Only the communication threads can finish these: the ranks make no call between starting and finding the
/// gradient back in the pool, which it is once it has been sent.
#[test]
fn data_moves_while_no_rank_is_in_a_call() {
    if let Some((_, job)) = role() {
        play(job, |comm| {
            let (device, numel) = (comm.device(), 3 << 20);
            let (gradient, sum) = (
                device.scratch(DType::F32, numel)?,
                device.zeros(DType::F32, shard_len(numel, comm.size()))?,
            );
            let part = Reduce { gradient: Gradient::Full(gradient), numel, sum, fresh: true };
            drop(comm.reduce_scatter("unattended", vec![part], Reduction::Local)?);
            while device.idle_bytes() < 4 * numel {
                std::thread::sleep(std::time::Duration::from_millis(5));
            }
            Ok(())
        });
    }
    succeeds(Start::Mpirun(2, Mpi), "");
    succeeds(Start::Hosts(&[2, 1], Auto), "");
}
