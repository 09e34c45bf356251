//! `zero plan`, against the model's files and against what real runs gather and reduce.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use serde_json::{Value, json};

use crate::monitor::{events, named};
use crate::support::*;

/// A folder with tiny-llama's `config.json`, these changes to it, and no weights.
fn model(scratch: &Scratch, changes: Value) -> PathBuf {
    let folder = scratch.fresh("model");
    fs::create_dir(&folder).unwrap();
    fs::write(folder.join("config.json"), fs::read(tiny("model/config.json")).unwrap()).unwrap();
    edit_json(&folder.join("config.json"), changes);
    folder
}

fn run(model: &Path, config: Option<&Path>, flags: &str) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_zero"));
    command.env_clear().env("HF_HUB_OFFLINE", "1").args(["plan", "--model"]).arg(model);
    command.args(config.iter().flat_map(|path| [Path::new("--config"), path]));
    command.args(flags.split_whitespace()).output().unwrap()
}

#[track_caller]
fn plan(model: &Path, config: Option<&Path>, flags: &str) -> Value {
    let output = run(model, config, &format!("{flags} --json"));
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

fn number(plan: &Value, pointer: &str) -> u64 {
    plan.pointer(pointer).and_then(Value::as_u64).unwrap_or_else(|| panic!("no {pointer} in {plan:#}"))
}

fn zero(scratch: &Scratch, section: Value) -> PathBuf {
    scratch.file("config.json", json!({"zero_optimization": section}).to_string())
}

#[test]
fn the_config_alone_gives_the_sizes_of_the_real_weights() {
    let scratch = Scratch::new();
    let model = model(&scratch, json!({}));
    let shards = |file, ranks| -> u64 {
        load(tiny(file)).values().map(|tensor| tensor.elem_count().div_ceil(ranks) as u64).sum()
    };
    let (base, adapter) = ("model/model.safetensors", "adapter/adapter_model.safetensors");

    let full = plan(&model, None, "--ranks 7 --precision bf16");
    assert_eq!(number(&full, "/parameters"), shards(base, 1));
    assert_eq!(number(&full, "/stages/0/memory/weights"), 2 * shards(base, 7));
    assert_eq!(number(&full, "/stages/0/memory/optimizer"), 12 * shards(base, 7));
    assert_eq!(number(&full, "/peak_bytes_per_rank"), number(&full, "/stages/0/memory/total"));
    assert_eq!(number(&full, "/checkpoint_bytes_per_rank"), 12 * shards(base, 7));
    let lion = plan(&model, None, "--ranks 7 --precision fp32 --optimizer lion");
    assert_eq!(number(&lion, "/stages/0/memory/optimizer"), 4 * shards(base, 7));

    let peft = read_json(tiny("adapter/adapter_config.json"));
    let targets: Vec<_> = peft["target_modules"].as_array().unwrap().iter().flat_map(Value::as_str).collect();
    let flags =
        format!("--ranks 7 --precision bf16 --lora {} --lora-targets {}", peft["r"], targets.join(","));
    let lora = plan(&model, None, &flags);
    assert_eq!(number(&lora, "/trainable_parameters"), shards(adapter, 1));
    assert_eq!(number(&lora, "/stages/0/memory/weights"), 2 * shards(base, 7) + 4 * shards(adapter, 7));
    assert_eq!(number(&lora, "/stages/0/memory/optimizer"), 8 * shards(adapter, 7));
    let stored = format!("--ranks 7 --precision bf16 --adapter {}", tiny("adapter").display());
    assert_eq!(plan(&model, None, &stored), lora);

    let table = String::from_utf8(run(&model, None, &flags).stdout).unwrap();
    for word in ["weight shards", "gradients", "optimizer", "activations", "gathers", "Peak: "] {
        assert!(table.contains(word), "{word} in {table}");
    }
}

#[test]
fn the_planned_traffic_is_what_a_run_has_in_its_trace() {
    let scratch = Scratch::new();
    let data = scratch.data(&vec![json!({"input_ids": [1, 2, 3, 4, 5, 6]}); 64]);
    let budgets = |live, reuse, prefetch| {
        json!({
            "stage": 3, "param_persistence_threshold": 100,
            "max_live_parameters": live, "max_reuse_distance": reuse, "prefetch_bucket_size": prefetch,
        })
    };
    const ORDERED_HYBRID: &str = "--ranks 4 --shard-ranks 2";
    // Two ranks share each tensor, so half of its bytes travel.
    let layouts = [
        ("--ranks 2 --precision bf16 --accumulation 5", budgets(1e9, 0.0, 3e4)),
        ("--ranks 2 --lora 2 --recompute --accumulation 2", budgets(1e9, 4e4, 1e3)),
        ("--ranks 2 --lora 2 --accumulation 2", budgets(6e4, 1e9, 1e9)),
        ("--ranks 2 --lora 2", budgets(1e9, 1e9, 1e9)),
        ("--ranks 2 --precision bf16 --accumulation 2 --reduction local", json!({"stage": 1})),
        ("--ranks 4 --shard-ranks 2 --reduction local", json!({"stage": 2})),
        (ORDERED_HYBRID, json!({"stage": 2})),
        ("--ranks 4 --stages 2 --accumulation 9", budgets(1e9, 0.0, 3e4)),
        ("--ranks 4 --stages 2 --accumulation 2 --lora 2 --schedule interleaved", budgets(1e9, 0.0, 0.0)),
    ];
    for (flags, section) in layouts {
        let (config, trace) = (zero(&scratch, section), scratch.fresh("trace.json"));
        scratch
            .train()
            .set("--data", &data)
            .set("--config", &config)
            .set("--trace", &trace)
            .with(flags)
            .succeeds();
        let events = events(&trace);
        let moved = |name| -> u64 {
            let second = |event: &&Value| {
                let step = named(&events, "step")
                    .find(|step| step["pid"] == event["pid"] && step["args"]["step"] == 2);
                event["ts"].as_f64() >= step.unwrap()["ts"].as_f64()
            };
            named(&events, name).filter(second).filter_map(|event| event["args"]["bytes"].as_u64()).sum()
        };

        let plan = plan(&tiny("model"), Some(&config), &format!("{flags} --seq-len 6"));
        let stages = plan["stages"].as_array().unwrap();
        let planned = |pointer| {
            stages.iter().map(|stage| number(stage, pointer)).sum::<u64>() * number(&plan, "/ranks")
                / stages.len() as u64
        };
        assert!(moved("reduction") > 0, "{flags}");
        if flags == ORDERED_HYBRID {
            // All four ranks reduce. The plan is that of a rank that then receives all of its total, as two do; the
            // others hold half of theirs already, give or take each parameter's padding.
            let collected = planned("/traffic/reductions") - moved("reduction") * 3 / 4;
            assert_eq!(planned("/traffic/gathers"), moved("gather") / 2);
            assert!((collected * 3 / 4).abs_diff(moved("messages")) < collected / 1000, "{collected}");
            continue;
        }
        assert_eq!(
            [planned("/traffic/gathers") + planned("/traffic/reductions"), planned("/traffic/pipeline")],
            [(moved("gather") + moved("reduction")) / 2, moved("messages")],
            "{flags}"
        );
    }
}

#[test]
fn a_large_job_is_planned_without_its_hardware() {
    let scratch = Scratch::new();
    let llama_70b = json!({
        "hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64,
        "num_key_value_heads": 8, "head_dim": 128, "vocab_size": 128256, "tie_word_embeddings": false,
    });
    let model = model(&scratch, llama_70b);
    let on_gpus = |config: Option<&Path>, flags| {
        plan(&model, config, &format!("--device cuda --ranks 512 --precision bf16 --seq-len 4096 {flags}"))
    };
    let plain = on_gpus(None, "");
    assert_eq!(number(&plain, "/parameters"), 70_553_706_496);
    let optimizer = 12 * 70_553_706_496 / 512;
    assert_eq!(number(&plain, "/stages/0/memory/optimizer"), optimizer);

    let activations = |flags| number(&on_gpus(None, flags), "/stages/0/memory/activations");
    let one = activations("--accumulation 1000000");
    assert_eq!(activations("--micro-batch 3"), 3 * one);
    assert!(activations("--recompute") < one / 10);
    let piped = activations("--stages 4 --accumulation 100");
    assert_eq!(activations("--stages 4 --accumulation 100 --schedule gpipe"), 25 * piped);

    for (device, tier) in [("cpu", "host"), ("nvme", "disk")] {
        let offload = json!({"device": device, "nvme_path": scratch.fresh("nvme")});
        let offloaded = on_gpus(Some(&zero(&scratch, json!({"stage": 3, "offload_optimizer": offload}))), "");
        assert_eq!(number(&offloaded, "/stages/0/memory/optimizer"), 0);
        assert_eq!(number(&offloaded, &format!("/stages/0/offloaded/{tier}")), optimizer / 12 * 16);
    }
}

#[test]
fn a_job_that_cannot_run_is_refused() {
    let scratch = Scratch::new();
    let huge = 7 << 18;
    let cases = [
        (json!({"model_type": "bert"}), "", "bert"),
        (json!({"num_hidden_layers": huge}), "", "num_hidden_layers"),
        (json!({"num_attention_heads": huge, "head_dim": huge, "hidden_size": huge}), "", "at most"),
        (json!({}), "--ranks 3 --stages 2", "stages"),
        (json!({}), "--ranks 64 --stages 64", "cannot be cut"),
        (json!({}), "--ranks 4 --shard-ranks 3", "--shard-ranks"),
        (json!({}), "--ranks 2 --stages 2 --schedule interleaved --accumulation 101", "101"),
        (json!({}), "--ranks 3 --batch-size 4", "batch"),
        (json!({}), "--lora 2 --lora-targets lm_head", "lm_head"),
        (json!({}), "--ranks 0", "--ranks"),
    ];
    for (changes, flags, word) in cases {
        let output = run(&model(&scratch, changes), None, flags);
        let log = String::from_utf8(output.stderr).unwrap();
        assert!(
            output.status.code() == Some(2) && log.contains(word) && output.stdout.is_empty(),
            "{flags}: {log}"
        );
    }
}
