//! Users' DeepSpeed configs: what `zero config` says of them, and training with them.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};

use crate::job::machine;
use crate::support::*;

/// Runs `zero config`, and returns its standard output too.
fn zero_config(file: &Path, flags: &str) -> (Run, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_zero"));
    let output = command.env_clear().arg("config").arg(file).args(flags.split_whitespace()).output().unwrap();
    let [text, log] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    (Run { out: PathBuf::new(), status: output.status.code(), log }, text)
}

#[track_caller]
fn resolved(file: &Path, flags: &str) -> Value {
    let (run, text) = zero_config(file, &format!("--json {flags}"));
    run.succeeded();
    serde_json::from_str(&text).unwrap()
}

const OPEN: &str = r#"{
    "train_batch_size": 24, "train_micro_batch_size_per_gpu": 3, "gradient_accumulation_steps": "auto",
    "bf16": {"enabled": "auto"}, "gradient_clipping": "auto", "my_epochs": 3,
    "optimizer": {"type": "adamw", "params": {"lr": "auto"}},
    "scheduler": {"type": "WarmupDecayLR", "params": {"total_num_steps": "auto", "warmup_max_lr": "auto"}},
    "zero_optimization": {"stage": 3, "stage3_prefetch_bucket_size": "auto", "max_live_parameters": 1e3,
                          "overlap_comm": true, "reduce_bucket": 5}
}"#;

#[test]
fn json_has_deepspeeds_names_with_sizes_and_auto_resolved() {
    let scratch = Scratch::new();
    let file = scratch.file("ds.json", OPEN);
    let json = resolved(&file, "--ranks 2 --lr 0.5 --precision bf16");
    for (path, want) in [
        ("/train_batch_size", json!(24)),
        ("/gradient_accumulation_steps", json!(4)),
        ("/gradient_clipping", json!(1.0)),
        ("/bf16/enabled", json!(true)),
        ("/optimizer/type", json!("AdamW")),
        ("/scheduler/params/warmup_max_lr", json!(0.5)),
        ("/scheduler/params/total_num_steps", Value::Null),
        ("/zero_optimization/stage3_max_live_parameters", json!(1000)),
        ("/zero_optimization/stage3_prefetch_bucket_size", Value::Null),
        ("/_left_to_the_run/scheduler.params.total_num_steps", json!("the run's number of steps")),
        ("/_no_effect/my_epochs", json!("unknown key")),
    ] {
        assert_eq!(json.pointer(path), Some(&want), "{path}");
    }
    assert!(!json.to_string().contains("\"auto\""));
    assert_eq!(resolved(&file, "--ranks 8 --stages 2")["gradient_accumulation_steps"], 2);

    let empty = resolved(&scratch.file("ds.json", "{}"), "");
    assert_eq!(empty["_left_to_the_run"]["train_batch_size"], "the run's batch size");
}

#[test]
fn the_automatic_rate_is_the_one_that_training_uses() {
    let scratch = Scratch::new();
    let file = scratch.file("ds.json", "{optimizer: {params: {lr: 'auto'}}}");
    for (flags, want) in [("", 5e-5), ("--lora 2", 2e-4)] {
        assert_eq!(resolved(&file, flags)["optimizer"]["params"]["lr"], want);
        let run = scratch.train().set("--config", &file).with("--steps 1 --seq-len 8").with(flags).succeeds();
        assert_eq!(run.column("lr"), [want]);
    }
}

#[test]
fn saved_json_reads_back_with_defaults_where_the_run_would_have_filled() {
    let scratch = Scratch::new();
    let saved = resolved(&scratch.file("ds.json", OPEN), "");
    let again = resolved(&scratch.file("saved.json", saved.to_string()), "");
    let prefetch = |json: &Value| json["zero_optimization"]["stage3_prefetch_bucket_size"].as_u64();
    assert_eq!([&saved, &again].map(prefetch), [None, Some(50_000_000)]);
}

#[test]
fn the_table_shows_values_what_is_open_and_what_is_ignored() {
    let scratch = Scratch::new();
    let (run, text) = zero_config(&scratch.file("ds.json", OPEN), "--ranks 4");
    let words = text.split_whitespace().collect::<Vec<_>>().join(" ");
    for want in [
        "gradient_accumulation_steps 2 ",
        "stage3_prefetch_bucket_size (follows the model's hidden size)",
        "zero_optimization.overlap_comm it tunes",
        "did you mean `zero_optimization.reduce_",
    ] {
        assert!(words.contains(want), "{want} in {text}");
    }
    assert_eq!(run.succeeded().log.lines().filter(|line| line.starts_with("warning")).count(), 2);
}

#[test]
fn a_run_says_what_is_left_out_and_what_is_ignored_in_few_lines() {
    let scratch = Scratch::new();
    let config = "{wandb: {}, aio: {}, optimizer: {params: {torch_adam: 'torch_impl'}}}";
    let run = scratch
        .train()
        .set("--config", scratch.file("ds.json", config))
        .with("--steps 1 --seq-len 8")
        .succeeds();
    let notes: Vec<_> = run.log.lines().filter(|line| line.starts_with("config: ")).collect();
    let wanted =
        ["no effect from aio, wandb", "ZeRO stage 0", "fp32", "is \"torch_impl\", which is read as true"];
    assert!(
        notes.len() == 4 && notes.iter().zip(wanted).all(|(note, words)| note.contains(words)),
        "{notes:?}"
    );
}

#[test]
fn a_bad_config_gets_one_error_and_no_output() {
    let scratch = Scratch::new();
    for (text, flags, words) in [
        (OPEN, "--ranks 5", &["24", "ranks (5)"][..]),
        (OPEN, "--micro-batch 2", &["is 3 in the config, but 2"]),
        (OPEN, "--optimizer lion", &["AdamW in the config, but Lion"]),
        (OPEN, "--momentum 0.9", &["AdamW does not read it"]),
        ("{\n  \"fp16\" {}\n}", "--json", &["ds.json", "line 2, column 3"]),
        ("{zero_optimisation: {stage: 3}}", "", &["did you mean `zero_optimization`"]),
    ] {
        let (run, output) = zero_config(&scratch.file("ds.json", text), flags);
        run.failed(2, words);
        assert_eq!(output, "");
    }
    zero_config(&scratch.fresh("absent"), "").0.failed(2, &["absent"]);
    zero_config(&scratch.file("large", vec![b' '; 2 << 20]), "").0.failed(2, &["1 MiB"]);
}

#[test]
fn flags_supply_what_a_file_could_have_said() {
    let scratch = Scratch::new();
    let data = scratch.data(&uneven_lines(6));
    let train = |config| scratch.train().set("--data", &data).with("--steps 4").set("--config", config);
    let stated = "train_batch_size: 2\r\ngradient_clipping: '0.5'\r\n\
        optimizer: {type: 'lion', params: {lr: 1e-2, betas: [0.5, 0.75], weight_decay: 0.25,}} // a remark\r\n\
        scheduler: {type: 'WarmupDecayLR', params: {warmup_max_lr: 1e-2, warmup_num_steps: 2, total_num_steps: 4}}";
    let stated = train(scratch.file("ds.json", format!("\u{feff}{stated}"))).succeeds();
    let flags = train(scratch.file("ds.json", "{}"))
        .with("--batch-size 2 --micro-batch 2 --gradient-clipping 0.5 --optimizer Lion --lr 0.01 --betas 0.5,0.75")
        .with("--weight-decay 0.25 --lr-scheduler WarmupDecayLR --warmup-steps 2");
    flags.succeeds().assert_same_bits(&stated, "flags");
    assert_eq!(stated.column("lr"), [0.0, 0.0, 0.01, 0.01]);
}

fn stages_give_the_same_bits(name: &str, flags: &'static str) {
    let scratch = Scratch::new();
    let data = scratch.data(&uneven_lines(11));
    let run = |stage: u8, ranks| {
        let config = scratch.config(name);
        let zero = json!({"stage": stage, "param_persistence_threshold": 0, "max_reuse_distance": 0});
        edit_json(
            &config,
            json!({"train_batch_size": 6, "train_micro_batch_size_per_gpu": 1, "zero_optimization": zero}),
        );
        let train = scratch.train().set("--config", config).set("--data", &data).set("--ranks", ranks);
        train.with("--steps 4 --reduction ordered").with(flags).succeeds()
    };
    let sharded = run(3, "2");
    for (stage, ranks) in [(0, "2"), (1, "3"), (2, "2")] {
        run(stage, ranks).assert_same_bits(&sharded, &format!("stage {stage}"));
    }
}

#[test]
fn zero_stages_give_the_same_bits_in_full_training() {
    stages_give_the_same_bits("full-fp32", "");
}

#[test]
fn zero_stages_give_the_same_bits_with_bf16_lora() {
    stages_give_the_same_bits("lora-bf16", "--lora 3");
}

/// Files from other projects, which are not part of this one, and why each of these is refused.
const REFUSED: [(&str, &[&str]); 5] = [
    ("dsexamples-lamb", &["Lamb", "the nearest is AdamW"]),
    ("gdgpt-comments", &["compression_training"]),
    ("gpt-neox-missing-brace", &["line ", "column ", "`}` is missing"]),
    ("gpt-neox-missing-comma", &["OneBitAdam", "the nearest is Adam"]),
    ("llamafactory-z2-autotp", &["tensor_parallel.autotp_size", "ZeRO stage 3"]),
];

#[test]
fn real_configs_train_or_are_refused_by_name() {
    let beside = Path::new(env!("CARGO_MANIFEST_DIR")).join("../shared/configs");
    let folder = std::env::var_os("ZERO_REAL_CONFIGS").map_or(beside, PathBuf::from);
    let Ok(entries) = fs::read_dir(&folder) else {
        return machine::lacks(format_args!("the real configs in {}", folder.display()));
    };
    let mut files: Vec<_> = entries.map(|entry| entry.unwrap().path()).collect();
    files.retain(|file| file.extension().is_some_and(|extension| extension == "json"));
    assert!(files.len() > REFUSED.len());
    for file in files {
        let scratch = Scratch::new();
        let train = scratch.train().set("--config", &file).set("--data", scratch.data(&uneven_lines(4)));
        let (report, _) = zero_config(&file, "");
        if let Some((_, words)) = REFUSED.iter().find(|row| file.file_stem().unwrap() == row.0) {
            report.failed(2, words);
            train.is_refused(words);
            continue;
        }
        eprintln!("{}", file.display());
        report.succeeded();
        let splits = zero_config(&file, "--ranks 2").0.status == Some(0);
        let train = train.set("--ranks", if splits { "2" } else { "1" }).with("--steps 8");
        // Some name folders for their logs.
        let run = train.run_as(train.command().current_dir(train.out().parent().unwrap())).succeeded();
        let steps = read_lines(run.out.join("metrics.jsonl"));
        assert!(steps.len() == 8 && steps.iter().all(|step| step["loss"].is_f64()), "{steps:?}");
        assert!(
            steps.iter().any(|step| step["skipped"] == false && step["lr"].as_f64() > Some(0.0)),
            "{steps:?}"
        );
        assert!(run.weights_file().exists());
    }
}
