//! Offload, checkpoints and schedules on simulated GPUs, which also fail a test for any race between the copies and the rest.

use anyhow::Result;
use serde_json::json;
use zero_partition::comm::CudaOptions;
use zero_partition::testing::on_ranks;
use zero_partition::{Comm, Reduction, Setup};
use zero_pipe::ScheduleKind::{OneFOneB, ZeroBubble, ZeroBubbleV};
use zero_pipe::{Pipeline, Stages};
use zero_simulator::Simulator;

use crate::toy::{Toy, config};
use crate::training::{continued, fp16, run};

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

#[test]
fn zero_bubble_and_offloaded_inputs_change_no_bit() {
    let config = config(fp16(8));
    let trace = |place: fn(Comm) -> Result<Comm>, ranks, stages: Stages, offload| {
        let traces = on_ranks(ranks, |comm| {
            let comm = place(comm)?;
            let setup = Setup::new(&comm, &config).reduction(Reduction::Ordered).offload_inputs(offload);
            run(Pipeline::new(setup, Toy::tangled(), stages.clone())?, true)
        });
        traces.unwrap().remove(0)
    };
    let want = trace(Ok, 1, Stages::new(1), false);
    Simulator::new().gpus(4).run(|| {
        for (kind, offload) in [(ZeroBubble, false), (ZeroBubbleV, false), (OneFOneB, true)] {
            assert_eq!(trace(on_gpu, 4, Stages::new(2).schedule(kind), offload), want, "{kind:?}");
        }
    });
}
