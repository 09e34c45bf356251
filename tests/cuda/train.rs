//! `zero train --device cuda`, as a user starts it.

use std::process::Command;

use rustix::process::{Signal, kill_process};
use serde_json::json;
use zero_simulator::Simulator;

use crate::LAYERS_ON_GPU;
use crate::endless::Endless;
use crate::support::*;

/// The recorded run of this name, with its number of steps.
pub fn recorded(scratch: &Scratch, name: &str) -> Train {
    let steps = read_json(tiny(name).join("results.json"))["torch"]["loss"].as_array().unwrap().len();
    let train = scratch.train().set("--config", tiny(name).join("ds_config.json")).with("--no-shuffle");
    let train = train.set("--steps", steps.to_string());
    if name.starts_with("lora") { train.set("--adapter", tiny("adapter")) } else { train }
}

fn lora_bf16(scratch: &Scratch) -> Train {
    recorded(scratch, "lora-bf16")
}

pub fn on_gpus(simulator: Simulator, train: &Train, mut command: Command) -> Run {
    train.run_as(simulator.apply(command.args(["--device", "cuda"])))
}

/// Within the limits of `tests/reference/README.md`.
pub fn assert_matches_pytorch(run: &Run, name: &str) {
    let [loss, norm, update] = if name.ends_with("bf16") { [5e-3, 1e-2, 3e-2] } else { [2e-5, 2e-5, 1e-4] };
    let want = &read_json(tiny(name).join("results.json"))["torch"];
    let column = |field: &str| serde_json::from_value::<Vec<f64>>(want[field].clone()).unwrap();
    assert_close(&run.column("loss"), &column("loss"), |_| loss, "loss");
    assert_close(&run.column("grad_norm"), &column("grad_norm"), |size| norm * size, "gradient norm");
    let start = if name.starts_with("lora") {
        "adapter/adapter_model.safetensors"
    } else {
        "model/model.safetensors"
    };
    let theirs = load(tiny(name).join("final_torch.safetensors"));
    let gap = distance(&load(run.weights_file()), &theirs) / distance(&load(tiny(start)), &theirs);
    assert!(gap <= update, "the update is off by {gap}");
}

/// A run of one rank whose layers compute where those of a GPU run do: the same bits are expected of both.
pub fn on_one_rank(train: &Train) -> Run {
    if LAYERS_ON_GPU {
        on_gpus(Simulator::new(), train, train.command()).succeeded()
    } else {
        train.succeeds()
    }
}

#[cfg(feature = "mpi")]
pub fn under_mpirun(ranks: usize, train: &Train, files: &std::path::Path) -> Command {
    let (zero, mut mpirun) = (train.command(), crate::cluster::mpirun(ranks, files));
    mpirun.arg(zero.get_program()).args(zero.get_args());
    mpirun.envs(zero.get_envs().filter_map(|(name, value)| Some((name, value?))));
    mpirun
}

#[test]
fn lora_bf16_over_nccl_matches_pytorch() {
    let scratch = Scratch::new();
    let train = lora_bf16(&scratch).with("--ranks 2 --transport nccl");
    assert_matches_pytorch(
        &on_gpus(Simulator::new().seed(1), &train, train.command()).succeeded(),
        "lora-bf16",
    );
}

// With the layers on the device, `llama` has the run under `mpirun`.
#[cfg(all(feature = "mpi", not(feature = "candle-cuda")))]
#[test]
fn lora_bf16_under_mpirun_matches_pytorch() {
    let scratch = Scratch::new();
    let (train, files) = (lora_bf16(&scratch), tempfile::tempdir().unwrap());
    let run = on_gpus(Simulator::new().seed(2), &train, under_mpirun(2, &train, files.path())).succeeded();
    assert!(!run.log.contains("through host memory"), "{}", run.log);
    assert_matches_pytorch(&run, "lora-bf16");
}

#[test]
fn ordered_reduction_gives_one_ranks_bits_on_any_layout() {
    let scratch = Scratch::new();
    let train =
        || lora_bf16(&scratch).set("--config", scratch.config("lora-bf16")).with("--steps 2 --seq-len 8");
    let alone = on_one_rank(&train());
    for (simulator, flags, warning) in [
        (Simulator::new(), "--ranks 1", None),
        (Simulator::new(), "--ranks 4 --stages 2 --recompute", None),
        (Simulator::new(), "--ranks 2 --stages 2 --schedule interleaved", None),
        (Simulator::new().gpus(1), "--ranks 2 --share-gpus", Some("ranks share a GPU")),
        (Simulator::new().without_nccl(), "--ranks 2", Some("cannot load NCCL")),
    ] {
        let train = train().with(flags).with("--reduction ordered");
        let run = on_gpus(simulator, &train, train.command()).succeeded();
        run.assert_same_bits(&alone, flags);
        assert_eq!(run.log.contains("through host memory"), warning.is_some(), "{}", run.log);
        assert!(warning.is_none_or(|warning| run.log.contains(warning)), "{}", run.log);
    }
}

/// Returns once the first step is recorded.
fn endless_on_gpus(train: &Train) -> Endless {
    Endless::start_as(train, Simulator::new().seed(3).apply(train.command().args(["--device", "cuda"])))
}

#[test]
fn a_signal_saves_an_offloaded_run_that_goes_on_with_one_ranks_bits() {
    let scratch = Scratch::new();
    let (plain, offloaded) = (scratch.config("lora-bf16"), scratch.config("lora-bf16"));
    let cpu = json!({"device": "cpu"});
    let zero = json!({"stage": 3, "offload_param": cpu, "offload_optimizer": cpu});
    edit_json(&offloaded, json!({"zero_optimization": zero}));
    let train = |config| lora_bf16(&scratch).set("--config", config).with("--seq-len 8 --reduction ordered");

    let first = train(&offloaded).with("--ranks 2 --steps 1000000");
    let job = endless_on_gpus(&first);
    kill_process(job.launcher(), Signal::USR1).unwrap();
    let stopped = job.ended(&first);
    assert_eq!(stopped.status, Some(75), "{}", stopped.log);

    let last = (stopped.column("step").len() + 1).to_string();
    let second = first.set("--steps", &last).with("--resume");
    let resumed = on_gpus(Simulator::new().seed(4), &second, second.command()).succeeded();
    assert!(resumed.log.contains("resuming from"), "{}", resumed.log);
    resumed.assert_same_bits(&on_one_rank(&train(&plain).set("--steps", &last)), "resumed");
}

#[test]
fn a_rank_that_is_killed_between_nccl_calls_or_in_one_is_named() {
    let scratch = Scratch::new();
    for rank in [0, 1] {
        let train = lora_bf16(&scratch).with("--ranks 2 --transport nccl --seq-len 8 --steps 1000000");
        let job = endless_on_gpus(&train);
        kill_process(job.ranks()[rank], Signal::KILL).unwrap();
        job.ended(&train).failed(1, &[&format!("rank {rank} "), "if it was killed"]);
    }
}

#[test]
fn a_machine_that_will_not_do_gives_one_clear_error() {
    let scratch = Scratch::new();
    for (simulator, flags, status, words) in [
        (Simulator::new().without_driver(), "", 2, "no usable NVIDIA driver"),
        (Simulator::new().driver_version(12_000), "", 2, "update the driver"),
        (Simulator::new().gpus(1), "", 2, "would share one GPU"),
        (Simulator::new().without_nccl(), "--transport nccl", 2, "libnccl.so.2"),
        (Simulator::new().memory(200_000), "", 1, "`train_micro_batch_size_per_gpu`"),
    ] {
        // A program with candle's CUDA back end links to the driver, and does not start without one.
        if LAYERS_ON_GPU && words.contains("no usable") {
            continue;
        }
        let train = lora_bf16(&scratch).with("--ranks 2").with(flags);
        on_gpus(simulator, &train, train.command()).failed(status, &[words]);
    }
}
