//! Under ordered reduction, how a run is spread over ranks changes no bit of it.

use serde_json::json;

use crate::support::*;

/// Three shuffled steps over lines of uneven lengths. The second has two micro-batches, one of them short, so
/// it leaves ranks idle; the third starts a new epoch.
fn same_bits(name: &str, layouts: &[&'static str]) {
    let scratch = Scratch::new();
    let (config, data) = (scratch.config(name), scratch.data(&uneven_lines(11)));
    edit_json(&config, json!({"train_batch_size": 8, "train_micro_batch_size_per_gpu": 2}));
    let run = |layout| {
        let train = scratch.train().set("--config", &config).set("--data", &data).with("--steps 3 --seed 9");
        if name.starts_with("lora") { train.with("--lora 3") } else { train }.with(layout).succeeds()
    };
    let alone = run("--ranks 1");
    for layout in layouts {
        run(layout).assert_same_bits(&alone, layout);
    }
}

const DATA_PARALLEL: &[&str] = &[
    "--ranks 2",
    "--ranks 4",
    "--ranks 2 --recompute",
    "--ranks 2 --offload-inputs",
    "--ranks 1 --threads 2",
    "--ranks 4 --shard-ranks 2",
];

#[test]
fn full_training_on_any_number_of_ranks() {
    same_bits("full-fp32", DATA_PARALLEL);
}

#[test]
fn bf16_lora_on_any_number_of_ranks() {
    same_bits("lora-bf16", DATA_PARALLEL);
}

const PIPELINES: &[&str] = &[
    "--ranks 1 --stages 1 --schedule interleaved",
    "--ranks 2 --stages 2 --schedule 1f1b",
    "--ranks 4 --stages 2 --schedule 1f1b",
    "--ranks 2 --stages 2 --schedule gpipe",
    "--ranks 4 --stages 2 --schedule gpipe --shard-ranks 1",
    "--ranks 2 --stages 2 --schedule interleaved",
    "--ranks 4 --stages 2 --schedule interleaved",
    "--ranks 4 --stages 2 --schedule zero-bubble",
    "--ranks 4 --stages 2 --schedule zero-bubble-v",
];

#[test]
fn full_training_under_each_pipeline_schedule() {
    same_bits("full-fp32", PIPELINES);
}

#[test]
fn bf16_lora_under_each_pipeline_schedule() {
    same_bits("lora-bf16", PIPELINES);
}

#[test]
fn local_reduction_differs_by_rounding_only() {
    let scratch = Scratch::new();
    let run = |layout| scratch.train().set("--config", scratch.config("full-fp32")).with(layout).succeeds();
    let alone = load(run("--ranks 1").weights_file());
    let moved = distance(&alone, &load(tiny("model/model.safetensors")));
    for layout in ["--ranks 2 --reduction local", "--ranks 4 --shard-ranks 2 --reduction local"] {
        let gap = distance(&load(run(layout).weights_file()), &alone) / moved;
        assert!(gap <= 1e-4, "{layout}: the update is off by {gap}");
    }
}

#[test]
fn a_run_with_default_flags_resumes_on_ranks_that_do_not_divide_its_batch() {
    let scratch = Scratch::new();
    for (first, later) in [("--ranks 2", "--ranks 4"), ("--ranks 4", "--ranks 3")] {
        let train = || scratch.train().with("--lora 2 --resume");
        let unbroken = train().with(first).succeeds();
        let stopped = train().with(first).with("--steps 1").succeeds();
        train().set("--out", stopped.out).with(later).succeeds().assert_same_bits(&unbroken, later);
    }
}

#[test]
fn impossible_layouts_are_refused() {
    let scratch = Scratch::new();
    for (layout, words) in [
        ("--ranks 3 --stages 2", ["3 rank", "2 stages"]),
        ("--ranks 6 --stages 6", ["6 parts", "5 units"]),
        ("--ranks 2 --stages 2 --schedule interleaved --accumulation 3", ["3 micro-batch", "2 stages"]),
        ("--ranks 3 --sequence-ranks 2", ["--sequence-ranks", "3 rank"]),
        ("--ranks 3 --shard-ranks 2", ["3", "2"]),
        ("--ranks 2 --batch-size 3", ["train_batch_size", "ranks (2)"]),
    ] {
        scratch.train().with(layout).is_refused(&words);
    }
}
