//! A run's life: its output folder, and how it ends when something goes wrong.

mod launchers;
mod limits;
#[cfg(not(feature = "mpi"))]
#[path = "../../crates/zero-comm/tests/jobs/machine.rs"]
#[allow(dead_code, reason = "other tests use the rest")]
pub mod machine;
mod restarts;

use std::fs;

use rustix::process::{Signal, kill_process};
use serde_json::json;

#[cfg(feature = "mpi")]
#[allow(unused_imports, reason = "for the tests that can skip")]
pub use crate::cluster::machine;
use crate::endless::Endless;
use crate::support::*;

#[test]
fn a_killed_rank_ends_the_job_and_is_named() {
    let scratch = Scratch::new();
    for rank in [0, 1] {
        let train = scratch.train().with("--ranks 2 --steps 1000000");
        let job = Endless::start(&train);
        kill_process(job.ranks()[rank], Signal::KILL).unwrap();
        let run = job.ended(&train);
        run.failed(1, &[&format!("rank {rank} "), "memory", " MiB"]);
        assert!(!run.result().exists());
    }
}

#[test]
fn a_finished_run_is_replaced_only_when_asked() {
    let scratch = Scratch::new();
    let train = scratch.train().with("--ranks 2");
    let first = train.succeeds();
    let contents =
        || [first.out.join("metrics.jsonl"), first.weights_file()].map(|path| fs::read(path).unwrap());
    let before = contents();
    train.run().failed(2, &["already holds a run", "--overwrite"]);
    let train = train.with("--overwrite --steps 1 --lora 2");
    let broken =
        scratch.train().set("--out", &first.out).with("--overwrite").set("--data", scratch.fresh("absent"));
    broken.run().failed(2, &["absent"]);
    assert!(contents() == before);

    fs::write(first.out.join("notes.txt"), "mine").unwrap();
    let second = train.succeeds();
    assert_eq!(second.column("step"), [1.0]);
    assert!(!second.result().join("model.safetensors").exists());
    let mut left: Vec<_> =
        fs::read_dir(&first.out).unwrap().map(|entry| entry.unwrap().file_name()).collect();
    left.sort();
    assert_eq!(left, ["final", "loss.svg", "metrics.jsonl", "notes.txt"]);
}

#[test]
fn a_live_run_is_never_replaced() {
    let scratch = Scratch::new();
    let train = scratch.train().with("--steps 1000000");
    let _job = Endless::start(&train);
    scratch.train().set("--out", train.out()).with("--overwrite").run().failed(2, &["another run"]);
}

#[test]
fn an_out_path_that_cannot_be_a_folder_is_refused() {
    let scratch = Scratch::new();
    let file = scratch.file("file", "mine");
    scratch.train().set("--out", &file).run().failed(2, &["not a folder"]);
    scratch.train().set("--out", file.join("out")).is_refused(&["cannot write"]);
}

#[test]
fn overflows_are_recorded_and_a_scale_stuck_at_its_minimum_ends_the_run() {
    let scratch = Scratch::new();
    let fp16 =
        json!({"enabled": true, "initial_scale_power": 41, "min_loss_scale": 1u64 << 40, "hysteresis": 1});
    let config = scratch.file("ds.json", json!({"train_batch_size": 2, "fp16": fp16}).to_string());
    for layout in ["--ranks 2", "--ranks 2 --stages 2"] {
        let run = scratch.train().set("--config", &config).with(layout).run();
        run.failed(1, &["minimum", "model.embed_tokens.weight"]);
        let step = &read_lines(run.out.join("metrics.jsonl"))[0];
        assert_eq!([&step["skipped"], &step["grad_norm"]], [&json!(true), &json!(null)]);
        assert_eq!(step["loss_scale"], 2f64.powi(41));
    }
}
