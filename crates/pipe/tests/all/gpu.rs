//! Offload and checkpoints on simulated GPUs, which also fail a test for any race between the copies and the rest.

use anyhow::Result;
use serde_json::json;
use zero_partition::Comm;
use zero_partition::comm::CudaOptions;
use zero_simulator::Simulator;

use crate::training::{continued, fp16};

fn on_gpu(host: Comm) -> Result<Comm> {
    Ok(host.on_cuda(&CudaOptions::new())?)
}

#[test]
fn offload_and_a_change_of_device_change_no_bit() {
    let check = || {
        let folder = tempfile::tempdir()?;
        let want = continued(&folder.path().join("unbroken"), Ok, (1, 1), &fp16(8), 7)?;
        let (cpu, nvme) = (json!({"device": "cpu"}), json!({"device": "nvme", "nvme_path": folder.path()}));
        let legs = [
            ((2, 1), json!({"offload_param": cpu, "offload_optimizer": cpu})),
            ((4, 2), json!({"offload_optimizer": cpu})),
            ((2, 1), json!({"offload_param": cpu})),
            ((2, 2), json!({"offload_param": nvme, "offload_optimizer": cpu})),
            ((1, 1), json!({"offload_optimizer": nvme})),
            ((2, 1), json!({})),
        ];
        let broken = folder.path().join("broken");
        for (last, (layout, zero)) in (1..).zip(legs) {
            let mut changes = fp16(8);
            changes["zero_optimization"] = zero;
            continued(&broken, on_gpu, layout, &changes, last)?;
        }
        assert_eq!(continued(&broken, Ok, (3, 1), &fp16(8), 7)?, want);
        anyhow::Ok(())
    };
    for seed in 0..2 {
        Simulator::new().seed(seed).gpus(4).run(|| check().unwrap());
    }
}
