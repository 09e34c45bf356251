//! Encoded weights and ZeRO++ on simulated GPUs.

#[path = "../support/qlora.rs"]
mod qlora;

use serde_json::json;
use zero_simulator::Simulator;

use crate::support::*;
use crate::train::on_gpus;

fn run(train: Train) -> Run {
    on_gpus(Simulator::new().seed(2), &train, train.command()).succeeded()
}

#[test]
fn qlora_over_nccl_follows_peft_on_bitsandbytes() {
    let scratch = Scratch::new();
    qlora::assert_matches_peft(
        &run(qlora::recorded(&scratch).with("--ranks 2 --transport nccl --quantize nf4")),
        "single",
    );
}

fn config(scratch: &Scratch, zero: serde_json::Value) -> std::path::PathBuf {
    let mut section =
        json!({"stage": 3, "stage3_param_persistence_threshold": 100, "stage3_max_reuse_distance": 0});
    section.as_object_mut().unwrap().extend(zero.as_object().unwrap().clone());
    let config =
        json!({"train_batch_size": 6, "train_micro_batch_size_per_gpu": 1, "zero_optimization": section});
    scratch.file("config.json", config.to_string())
}

#[test]
fn a_quantised_run_has_the_same_bits_on_any_layout_and_across_a_resume() {
    let scratch = Scratch::new();
    let train = |zero, flags| {
        let train = scratch.train().set("--config", config(&scratch, zero));
        train.with("--lora 2 --quantize fp8 --seq-len 6 --reduction ordered --resume").with(flags)
    };
    let alone = run(train(json!({}), "--ranks 1"));
    let stopped = run(train(json!({"offload_param": {"device": "cpu"}}), "--ranks 3 --steps 1"));
    run(train(json!({}), "--ranks 2 --stages 2").set("--out", stopped.out))
        .assert_same_bits(&alone, "resumed");
}

#[test]
fn secondary_shards_keep_the_bits_of_quantised_gathers() {
    let scratch = Scratch::new();
    let train = |weights: bool, size: usize| {
        let zero = json!({"zero_quantized_weights": weights, "zero_hpz_partition_size": size});
        run(scratch
            .train()
            .set("--config", config(&scratch, zero))
            .with("--ranks 3 --transport nccl --seq-len 6"))
    };
    let (exact, rounded) = (train(false, 1), train(true, 1));
    assert_ne!(rounded.column("loss"), exact.column("loss"));
    assert_close(&rounded.column("loss"), &exact.column("loss"), |loss| 0.02 * loss, "loss");
    train(true, 2).assert_same_bits(&rounded, "secondary shards");
}
