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
        ("--ranks 2 --lora 2 --quantize nf4", budgets(1e9, 0.0, 3e4)),
        ("--ranks 2 --precision bf16 --accumulation 2 --reduction local", json!({"stage": 1})),
        ("--ranks 4 --shard-ranks 2 --reduction local", json!({"stage": 2})),
        (ORDERED_HYBRID, json!({"stage": 2})),
        (
            "--ranks 2 --accumulation 2",
            json!({"stage": 3, "max_reuse_distance": 0, "prefetch_bucket_size": "auto"}),
        ),
        (
            "--ranks 2 --precision bf16",
            json!({"stage": 3, "param_persistence_threshold": 100, "zero_quantized_weights": true}),
        ),
        ("--ranks 4 --stages 2 --accumulation 4 --schedule zero-bubble-v", budgets(1e9, 0.0, 3e4)),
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

fn llama_3(scratch: &Scratch, billions: usize) -> PathBuf {
    let [hidden, inner, layers, heads] =
        if billions == 8 { [4096, 14336, 32, 32] } else { [8192, 28672, 80, 64] };
    let shape = json!({
        "hidden_size": hidden, "intermediate_size": inner, "num_hidden_layers": layers, "num_attention_heads": heads,
        "num_key_value_heads": 8, "head_dim": 128, "vocab_size": 128256, "tie_word_embeddings": false,
        "max_position_embeddings": 1 << 20, "dtype": "bfloat16",
    });
    model(scratch, shape)
}

fn seconds(plan: &Value, what: &str) -> f64 {
    plan["modelled_time"][format!("{what}_seconds")].as_f64().unwrap()
}

#[test]
fn a_large_job_is_planned_without_its_hardware() {
    let scratch = Scratch::new();
    let model = llama_3(&scratch, 70);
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

    // Under GPipe the last stage also keeps the head's fp32 gradient for each micro-batch.
    let last = |flags| number(&on_gpus(None, flags), "/stages/1/memory/gradients");
    let more = last("--stages 2 --schedule gpipe --accumulation 32")
        - last("--stages 2 --schedule gpipe --accumulation 4");
    assert_eq!(more, 28 * 4 * 128_256 * 8192);

    for (device, tier) in [("cpu", "host"), ("nvme", "disk")] {
        let offload = json!({"device": device, "nvme_path": scratch.fresh("nvme")});
        let offloaded = on_gpus(Some(&zero(&scratch, json!({"stage": 3, "offload_optimizer": offload}))), "");
        assert_eq!(number(&offloaded, "/stages/0/memory/optimizer"), 0);
        assert_eq!(number(&offloaded, &format!("/stages/0/offloaded/{tier}")), optimizer / 12 * 16);
    }
}

#[test]
fn nccls_reductions_are_counted_in_the_dtype_that_they_travel_in() {
    let scratch = Scratch::new();
    let model = llama_3(&scratch, 8);
    for (ranks, size) in [(8, 2), (64, 4)] {
        let plan = plan(&model, None, &format!("--device cuda --ranks {ranks}"));
        let remote = number(&plan, "/parameters") / ranks * (ranks - 1);
        assert_eq!(number(&plan, "/stages/0/traffic/reductions"), size * remote);
    }

    // ZeRO++ sends int8 weights between machines once, and int4 gradients: 1 + 0.5 bytes in place of 2 + 2 + 4.
    let network = |section| {
        let plan = plan(&model, Some(&zero(&scratch, section)), "--device cuda --ranks 64 --precision bf16");
        number(&plan, "/network_bytes_per_rank") as f64
    };
    let exact = json!({"stage": 3, "max_reuse_distance": 0});
    let lossy = json!({
        "stage": 3, "max_reuse_distance": 0,
        "zero_quantized_weights": true, "zero_quantized_gradients": true, "zero_hpz_partition_size": 8,
    });
    let share = network(lossy) / network(exact);
    assert!((0.18..0.21).contains(&share), "{share}");
}

#[test]
fn the_time_model_follows_the_rates_and_the_prefetch() {
    let scratch = Scratch::new();
    let model = llama_3(&scratch, 8);
    let with = |config: Option<&Path>, flags: &str| {
        plan(&model, config, &format!("--device cuda --precision bf16 --seq-len 8192 {flags}"))
    };
    let fast = with(None, "--ranks 128");
    // Six operations for each token and weight outside the embedding, and an eighth more in attention.
    let compute = 6.0 * 7.5e9 * 8191.0 * 1.167 / 400e12;
    assert!((seconds(&fast, "compute") / compute - 1.0).abs() < 0.01, "{fast}");
    assert!(seconds(&fast, "exposed") < 0.05 * seconds(&fast, "step"), "{fast}");

    // With nothing prefetched every gather is exposed, and on a slow link a step takes as long as its bytes.
    let late = zero(&scratch, json!({"stage": 3, "max_reuse_distance": 0, "prefetch_bucket_size": 0}));
    let late = with(Some(&late), "--ranks 128 --machine-ranks 1");
    assert!(seconds(&late, "exposed") > number(&late, "/stages/0/traffic/gathers") as f64 / 50e9);
    let slow = with(None, "--ranks 128 --link-gbits 1");
    let wire = number(&slow, "/network_bytes_per_rank") as f64 / 125e6;
    assert!((1.0..1.01).contains(&(seconds(&slow, "step") / wire)), "{slow}");

    let many = with(None, "--ranks 128 --accumulation 1000");
    assert!((0.95..1.0).contains(&(seconds(&many, "step") / (1000.0 * seconds(&fast, "step")))));
    let bubble = |schedule| {
        seconds(
            &with(None, &format!("--ranks 4 --stages 4 --accumulation 8 --schedule {schedule}")),
            "bubble",
        )
    };
    assert!(bubble("zero-bubble") < 0.7 * bubble("1f1b"));
    // Tiles keep the backward pass whole.
    assert!(bubble("zero-bubble --mlp-tile 8192") >= 0.99 * bubble("1f1b"));

    assert!(plan(&model, None, "")["modelled_time"].is_null());
    let table = String::from_utf8(run(&model, None, "--tflops 1 --ranks 2").stdout).unwrap();
    assert!(table.contains("a model, at 1 TFLOP/s") && table.contains("exposed communication"), "{table}");
}

#[test]
fn llama_3_on_h100s_exposes_at_most_a_twentieth_of_a_step() {
    let scratch = Scratch::new();
    for (billions, flags) in [(8, "--ranks 8"), (8, "--ranks 128"), (70, "--ranks 1024 --recompute")] {
        let flags = format!("{flags} --seq-len 8192 --gpu-memory 80");
        let plan = plan(&llama_3(&scratch, billions), None, &flags);
        assert!(plan["fits"] == true && seconds(&plan, "exposed") <= 0.05 * seconds(&plan, "step"), "{plan}");
    }
}

#[test]
fn qlora_fits_70_billion_on_four_small_gpus_and_on_two_with_offload() {
    let scratch = Scratch::new();
    let model = llama_3(&scratch, 70);
    let with = |config: Option<&Path>, flags| {
        plan(&model, config, &format!("--lora 16 --seq-len 2048 --recompute --gpu-memory 24 {flags}"))
    };
    let [plain, four, two] =
        ["--ranks 4", "--ranks 4 --quantize nf4", "--ranks 2 --quantize nf4"].map(|flags| with(None, flags));
    assert!(plain["fits"] == false && four["fits"] == true && two["fits"] == false, "{four}");
    // The blocks' linears shrink from 16 bits an element to 4.5.
    let linears = 80 * 8192 * (2 * (8192 + 1024) + 3 * 28672);
    let weights = |plan| number(plan, "/stages/0/memory/weights");
    assert_eq!(weights(&plain) - weights(&four), linears * 23 / 16 / 4);

    let offload = &two["remedy"]["config"];
    assert!(two["remedy"]["flags"] == json!([]) && offload["zero_optimization"]["offload_param"].is_object());
    let config = scratch.file("offload.json", offload.to_string());
    let offloaded = with(Some(&config), "--ranks 2 --quantize nf4");
    assert!(offloaded["fits"] == true && offloaded["dtype"] == "bf16", "{offloaded}");

    // A model that is stored quantised needs no flag.
    let settings = json!({"quant_method": "bitsandbytes", "bnb_4bit_quant_type": "nf4"});
    edit_json(&model.join("config.json"), json!({"quantization_config": settings}));
    assert_eq!(with(None, "--ranks 4"), four);
}

#[test]
fn a_job_that_does_not_fit_is_told_a_change_under_which_it_does() {
    let scratch = Scratch::new();
    let model = llama_3(&scratch, 8);
    let stage_1 = json!({"zero_optimization": {"stage": 1}});
    let batched = |global, micro| json!({"train_batch_size": global, "train_micro_batch_size_per_gpu": micro, "zero_optimization": {"stage": 3}});
    for (mut settings, kept, changed, gib, wanted) in [
        (None, "--seq-len 8192", "--ranks 8 --micro-batch 4", 80, "--micro-batch 1"),
        (None, "--seq-len 8192 --lora 8", "--ranks 1", 24, "--recompute"),
        (None, "--seq-len 2048", "--ranks 1", 40, "offload_optimizer"),
        (None, "--seq-len 65536", "--ranks 8", 80, "--sequence-ranks"),
        (Some(stage_1), "--seq-len 2048", "--ranks 8", 48, r#""stage":3"#),
        (None, "--seq-len 1048576", "--ranks 1", 80, "--ranks"),
        (None, "--seq-len 2048 --optimizer muon", "--ranks 2", 32, "offload_optimizer"),
        (Some(batched(32, 4)), "--seq-len 8192", "--ranks 8", 80, r#""train_micro_batch_size_per_gpu":1"#),
        (Some(batched(1, 1)), "--seq-len 1048576", "--ranks 1", 80, "--ranks"),
    ] {
        let write = |settings: &Value| scratch.file("config.json", settings.to_string());
        let config = settings.as_ref().map(write);
        let kept = format!("{kept} --precision bf16 --gpu-memory {gib}");
        let before = plan(&model, config.as_deref(), &format!("{kept} {changed}"));
        let remedy = &before["remedy"];
        let said = format!("{} {}", remedy["flags"], remedy["config"]);
        assert!(before["fits"] == false && said.contains(wanted), "{kept} {changed}: {said}");

        let new: Vec<_> = remedy["flags"].as_array().unwrap().iter().flat_map(Value::as_str).collect();
        let words: Vec<_> = changed.split(' ').collect();
        let old = words.chunks(2).filter(|old| !new.iter().any(|new| new.starts_with(old[0]))).flatten();
        let flags = old.chain(&new).fold(kept.clone(), |all, flag| format!("{all} {flag}"));
        for (key, value) in remedy["config"].as_object().into_iter().flatten() {
            let setting = &mut settings.get_or_insert_default()[key];
            match value.as_object() {
                Some(section) => section.iter().for_each(|(key, value)| setting[key] = value.clone()),
                None => *setting = value.clone(),
            }
        }
        let config = settings.as_ref().map(write);
        let after = plan(&model, config.as_deref(), &flags);
        assert!(after["fits"] == true && after["remedy"].is_null(), "{flags}");
        assert_eq!(after["peak_bytes_per_rank"], remedy["plan"]["peak_bytes_per_rank"], "{flags}");
    }
    for (gib, words) in
        [(80, "It fits in 80 GiB"), (40, "The cheapest change"), (1, "even with every saving")]
    {
        let output = run(&model, None, &format!("--ranks 8 --seq-len 8192 --gpu-memory {gib}"));
        assert!(String::from_utf8(output.stdout).unwrap().contains(words), "{words}");
    }
}

#[test]
fn half_a_million_tokens_fit_eight_gpus_that_share_them() {
    let scratch = Scratch::new();
    let model = llama_3(&scratch, 8);
    let with = |flags| {
        plan(&model, None, &format!("--ranks 8 --seq-len 524288 --gpu-memory 80 --recompute {flags}"))
    };
    let [alone, shared, tiled, offloaded] = [
        "",
        "--sequence-ranks 8",
        "--sequence-ranks 8 --mlp-tile 4096",
        "--sequence-ranks 8 --offload-inputs",
    ]
    .map(with);
    assert!(alone["fits"] == false && shared["fits"] == true);
    let activations = |plan| number(plan, "/stages/0/memory/activations");
    assert!(activations(&shared) < activations(&alone) / 7);
    assert!(number(&tiled, "/peak_bytes_per_rank") < number(&shared, "/peak_bytes_per_rank") - (8 << 30));
    // The inputs of 32 blocks, each 65,536 tokens of 4,096 elements.
    assert_eq!(number(&offloaded, "/stages/0/offloaded/host"), 32 * 65536 * 4096 * 2);
    assert!(activations(&offloaded) < activations(&shared) - (15 << 30));
    // Queries, keys, values and outputs change ranks in each block's three passes.
    assert_eq!(
        number(&shared, "/stages/0/traffic/sequence"),
        3 * 32 * 524_287 * 2 * (4096 + 1024) / 8 * 2 * 7 / 8
    );

    let packed = plan(&model, None, "--ranks 2 --seq-len 1000 --micro-batch 8 --pack --batch-tokens 5000");
    assert_eq!([number(&packed, "/micro_batch"), number(&packed, "/accumulation")], [1, 3]);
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
        (json!({}), "--ranks 4 --shard-ranks 3", "a divisor of 4"),
        (json!({}), "--ranks 2 --stages 2 --schedule interleaved --accumulation 101", "101"),
        (json!({}), "--ranks 3 --batch-size 4", "batch"),
        (json!({}), "--lora 2 --lora-targets lm_head", "lm_head"),
        (json!({}), "--quantize nf4", "--lora"),
        (json!({"quantization_config": {"quant_method": "fp8"}}), "", "cannot train"),
        (json!({"quantization_config": {"quant_method": "fp8"}}), "--lora 2 --quantize nf4", "fp8 already"),
        (json!({}), "--ranks 18446744073709551615", "1048576 ranks"),
        (json!({}), "--ranks 0", "--ranks"),
        (json!({}), "--ranks 4 --sequence-ranks 3", "--sequence-ranks"),
        (json!({}), "--gpu-memory 24 --device cpu", "--device cuda"),
        (json!({}), "--gpu-memory nan", "--gpu-memory"),
        (json!({}), "--link-gbits 0", "--link-gbits"),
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
