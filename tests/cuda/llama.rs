//! `zero train --device cuda` with the layers on the device.

use candle_core::{DType, Device, Tensor};
use serde_json::json;
use zero_models::LlamaConfig;
use zero_partition::Model;
use zero_simulator::Simulator;

use crate::support::*;
use crate::train::{assert_matches_pytorch, on_gpus, recorded};

fn matches_pytorch(name: &str) {
    let scratch = Scratch::new();
    let train = recorded(&scratch, name).with("--ranks 2");
    assert_matches_pytorch(&on_gpus(Simulator::new(), &train, train.command()).succeeded(), name);
}

#[test]
fn full_fp32_matches_pytorch() {
    matches_pytorch("full-fp32");
}

#[test]
fn lora_fp32_matches_pytorch() {
    matches_pytorch("lora-fp32");
}

/// Three steps of LoRA with dropout, on a random bf16 model of two blocks whose heads run on tensor cores.
fn wide_heads(scratch: &Scratch) -> Train {
    let model = scratch.copy("model");
    let shape = json!({
        "hidden_size": 40, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64,
        "intermediate_size": 56, "num_hidden_layers": 2, "dtype": "bfloat16", "pad_token_id": 0,
    });
    edit_json(&model.join("config.json"), shape);
    let chain = LlamaConfig::read(&model).unwrap().chain(None, DType::BF16, &Device::Cpu).unwrap();
    let mut rng = fastrand::Rng::with_seed(7);
    let weights = chain.params().iter().map(|spec| {
        let mean = if spec.shape().len() == 1 { 1.0 } else { 0.0 };
        let values = (0..spec.numel()).map(|_| mean + 0.4 * (rng.f32() - 0.5)).collect();
        let weight = Tensor::from_vec(values, spec.shape(), &Device::Cpu).unwrap();
        (spec.name().to_owned(), weight.to_dtype(DType::BF16).unwrap())
    });
    candle_core::safetensors::save(&weights.collect::<Weights>(), model.join("model.safetensors")).unwrap();
    let train = scratch.train().set("--model", model).set("--data", scratch.data(&uneven_lines(12)));
    train.with(
        "--lora 4 --lora-dropout 0.1 --precision bf16 --batch-size 4 --lr 0.01 --steps 3 --reduction ordered",
    )
}

/// Within the limits that `tests/reference/README.md` gives for bf16.
fn assert_like_the_cpus(run: &Run, train: &Train) {
    // This build needs CUDA's libraries even to start.
    let cpu = train.run_as(Simulator::new().apply(&mut train.command())).succeeded();
    assert_close(&run.column("loss"), &cpu.column("loss"), |_| 5e-3, "loss");
    assert_close(&run.column("grad_norm"), &cpu.column("grad_norm"), |norm| 1e-2 * norm, "gradient norm");
}

#[cfg(feature = "mpi")]
#[test]
fn two_stages_of_two_ranks_under_mpirun_train_like_the_cpu_and_repeat_bit_for_bit() {
    let scratch = Scratch::new();
    let run = |seed| {
        let (train, files) = (wide_heads(&scratch).with("--stages 2"), tempfile::tempdir().unwrap());
        on_gpus(Simulator::new().seed(seed), &train, crate::train::under_mpirun(4, &train, files.path()))
            .succeeded()
    };
    // The simulator's seed reorders streams, blocks and threads.
    let (first, second) = (run(1), run(2));
    assert!(!first.log.contains("through host memory"), "{}", first.log);
    assert_like_the_cpus(&first, &wide_heads(&scratch));
    assert_eq!(
        (first.column("loss"), first.column("grad_norm")),
        (second.column("loss"), second.column("grad_norm"))
    );
    assert!(std::fs::read(first.weights_file()).unwrap() == std::fs::read(second.weights_file()).unwrap());
}

#[test]
fn portable_kernels_train_like_the_cpu() {
    let scratch = Scratch::new();
    let short = || wide_heads(&scratch).with("--batch-size 1 --steps 2");
    let [portable, fused] = ["portable", "fused"].map(|kernels| {
        let train = short().set("--kernels", kernels);
        on_gpus(Simulator::new(), &train, train.command()).succeeded()
    });
    assert_like_the_cpus(&portable, &short());
    assert_ne!(portable.column("loss"), fused.column("loss"));
}

/// Our own kernels load on CUDA 12.1, but the nvcc that built candle's is newer.
#[test]
fn a_driver_too_old_for_candle_is_found_before_any_weight_loads() {
    let scratch = Scratch::new();
    for kernels in ["fused", "portable"] {
        let train = scratch.train().set("--kernels", kernels);
        let run = on_gpus(Simulator::new().driver_version(12_010), &train, train.command());
        run.failed(2, &["older than the nvcc", "update the driver"]);
        assert!(!train.out().join("metrics.jsonl").exists());
    }
}
