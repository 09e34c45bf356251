//! The bytes that NCCL is given to send, against the [`Fabric`]. `NCCL_HOSTID` puts ranks on machines.

use zero_comm::*;
use zero_device::DType;
use zero_simulator::Counts;

use crate::{job, launch};

/// In a rank, runs `check`. In the test, starts a rank on each of `machines`.
fn on(machines: &[&str], check: impl FnOnce(&Comm) -> Result<()>) {
    if Job::is_launched() {
        return check(&job().join().unwrap().on_cuda(&CudaOptions::new()).unwrap()).unwrap();
    }
    assert_eq!(launch(machines.iter().map(|&machine| vec![("NCCL_HOSTID", machine)])).unwrap(), 0);
}

fn sent<T: 'static>(start: impl FnOnce() -> Result<Pending<T>>) -> Result<u64> {
    let before = Counts::now();
    start()?.wait()?;
    Ok(Counts::now().since(before).nccl_bytes)
}

/// Checks every operation against the fabric, and returns the bytes that a local reduction sends for an element.
fn local_bytes_per_element(comm: &Comm, ranks_per_machine: usize) -> Result<u64> {
    let (fabric, device, size) = (Fabric::nccl(comm.size(), ranks_per_machine), comm.device(), comm.size());
    let reduce = |tensors: &[(DType, usize)], order| {
        let part = |&(dtype, numel): &(DType, usize)| {
            let (gradient, sum) =
                (device.zeros(dtype, numel)?, device.zeros(DType::F32, shard_len(numel, size))?);
            Ok(Reduce { gradient: Gradient::Full(gradient), numel, sum, fresh: true })
        };
        sent(|| comm.reduce_scatter("sum", tensors.iter().map(part).collect::<Result<_>>()?, order))
    };
    for tensors in [&[(DType::BF16, 3001), (DType::F32, 77)][..], &[(DType::F32, 256 * size)]] {
        let shards = comm.alloc_shards(tensors)?;
        let gathered = sent(|| comm.all_gather("gather", &shards.iter().collect::<Vec<_>>()))?;
        assert_eq!(gathered, fabric.gather(tensors).sent(), "{tensors:?}");
        for order in [Reduction::Ordered, Reduction::Local, Reduction::Quantized] {
            assert_eq!(
                reduce(tensors, order)?,
                fabric.reduction(tensors, order).sent(),
                "{tensors:?}, {order:?}"
            );
        }
    }
    Ok(reduce(&[(DType::BF16, 256 * size)], Reduction::Local)? / (256 * (size as u64 - 1)))
}

#[test]
fn on_one_machine_gradients_travel_in_their_own_dtype() {
    on(&["a"; 3], |comm| local_bytes_per_element(comm, 3).map(|bytes| assert_eq!(bytes, 2)));
}

#[test]
fn between_machines_a_ring_of_fp32_sums_sends_less() {
    on(&["a", "a", "a", "a", "b", "b", "b", "b"], |comm| {
        local_bytes_per_element(comm, 4).map(|bytes| assert_eq!(bytes, 4))
    });
}

#[test]
fn machines_of_several_sizes_conform() {
    on(&["a", "b", "a", "c", "b"], |comm| {
        assert_eq!((0..5).map(|rank| comm.machine_of(rank)).collect::<Vec<_>>(), [0, 1, 0, 2, 1]);
        conformance::check(comm, 11)
    });
}
