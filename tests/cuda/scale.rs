//! What a steady step over NCCL costs the hosts.

use std::rc::Rc;

use anyhow::Result;
use serde_json::json;
use zero_partition::comm::CudaOptions;
use zero_partition::{Buffer, Comm, Config, MicroBatch, Setup};
use zero_simulator::Simulator;

use crate::engine::Decay;
use crate::job;

/// This rank's host messages in each of the first steps of a model of so many `units`.
fn messages(comm: &Comm, stage: u8, units: usize) -> Result<Vec<u64>> {
    let config = Config::from_json(json!({
        "train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": 2, "bf16": {"enabled": true},
        "optimizer": {"type": "AdamW", "params": {"lr": 0.1}},
        "zero_optimization": {
            "stage": stage, "stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0,
            "reduce_bucket_size": 8, "allgather_bucket_size": 8,
        },
    }))?;
    let mut engine = Setup::new(comm, &config).engine(Decay::new(units, 2, comm.device()))?;
    let loss = Rc::new(comm.device().upload(Buffer::from_vec(vec![0.25f32]))?);
    let batches = [(); 2].map(|()| MicroBatch::new(1.0).exact_input("loss", loss.clone()));
    let mut step = || {
        let before = comm.traffic().messages();
        engine.train_batch(&batches)?;
        Ok(comm.traffic().messages() - before)
    };
    (0..4).map(|_| step()).collect()
}

#[test]
fn host_messages_in_a_steady_step_do_not_grow_with_the_units() {
    for stage in [1, 3] {
        let run = |units| {
            let rank = |host: Comm| messages(&host.on_cuda(&CudaOptions::new())?, stage, units);
            job().threads(3, rank).unwrap().remove(0)
        };
        Simulator::new().run(|| {
            let (shallow, deep) = (run(2), run(20));
            assert!(deep[0] > shallow[0], "the first step compares every call: {shallow:?}, {deep:?}");
            // Each of two peers is sent the micro-batches' weights, and the step's norm.
            assert_eq!([shallow[3], deep[3]], [2 * 2; 2], "stage {stage}: {shallow:?}, {deep:?}");
        });
    }
}
