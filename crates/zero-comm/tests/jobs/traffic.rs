//! What jobs put on the network, and when.

use zero_comm::HostTransport::{Auto, Mpi};
use zero_comm::{Comm, Fabric, Gradient, Reduce, Reduction, Result, shard_len};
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

/// The case is the ranks that share memory on each machine.
#[test]
fn the_fabric_gives_the_bytes_that_are_sent() {
    if let Some((case, job)) = role() {
        play(job, |comm| {
            let fabric = Fabric::host(comm.size(), case.parse().unwrap());
            let tensors = [(DType::BF16, comm.size() << 16), (DType::F32, comm.size() << 13)];
            let mut sent = comm.traffic().bytes_between_machines();
            let mut check = |what: &str, planned: u64| {
                let found = comm.traffic().bytes_between_machines() - sent;
                sent += found;
                // Headers add a little.
                assert!((planned..planned * 101 / 100).contains(&found), "{what}: {found}, not {planned}");
            };
            let shards = comm.alloc_shards(&tensors)?;
            comm.all_gather("gather", &[&shards[0], &shards[1]])?.wait()?;
            check("gather", fabric.gather(&tensors).between_machines());
            for order in [Reduction::Ordered, Reduction::Local, Reduction::Quantized] {
                let part = |(dtype, numel)| {
                    let gradient = Gradient::Full(comm.device().zeros(dtype, numel)?);
                    let sum = comm.device().zeros(DType::F32, shard_len(numel, comm.size()))?;
                    Ok(Reduce { gradient, numel, sum, fresh: true })
                };
                comm.reduce_scatter("sum", tensors.into_iter().map(part).collect::<Result<_>>()?, order)?
                    .wait()?;
                check(&format!("{order:?}"), fabric.reduction(&tensors, order).between_machines());
            }
            Ok(())
        });
    }
    succeeds(Start::Mpirun(11, Mpi), "1");
    succeeds(Start::Hosts(&[2, 2, 2], Auto), "2");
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
