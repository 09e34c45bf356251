//! `zero import`: runs that DeepSpeed saved go on as they did there, within the limits of
//! `tests/reference/README.md`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

use crate::support::*;

/// The limits of the loss and of the update.
const FP32: [f64; 2] = [2e-5, 1e-4];
const HALF: [f64; 2] = [5e-3, 3e-2];

fn recorded(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/reference/deepspeed").join(path)
}

fn import(folder: &Path, model: &str, out: &Path, flags: &[&Path]) -> Run {
    let mut command = Command::new(env!("CARGO_BIN_EXE_zero"));
    command.env_clear().env("HF_HUB_OFFLINE", "1").arg("import").arg(folder).args(flags);
    let output = command.arg("--model").arg(recorded(model)).arg("--out").arg(out).output().unwrap();
    Run { out: out.to_owned(), status: output.status.code(), log: String::from_utf8(output.stderr).unwrap() }
}

/// Imports `path`, which starts with a case's name, and goes on with `flags`. Returns what the import said.
#[track_caller]
fn goes_on(path: &str, import_flags: &[&Path], flags: &'static str, limits: [f64; 2]) -> String {
    let (scratch, case) = (Scratch::new(), recorded(path.split('/').next().unwrap()));
    let results = read_json(case.join("results.json"));
    let (model, steps) = (results["model"].as_str().unwrap(), results["steps"].as_array().unwrap());
    let train = scratch.train().set("--model", recorded(model)).set("--data", recorded("batches.jsonl"));
    let imported = import(&recorded(path), model, &train.out(), import_flags).succeeded();

    // The second resume shows that what the import set up lasts. Only the fp16 runs have skipped steps to warn of.
    let train = train.with("--resume --no-shuffle --steps 8").with(flags);
    let first = train.succeeds();
    let run = train.set("--steps", steps.len().to_string()).succeeds();
    let mut warnings = first.log.lines().chain(run.log.lines()).filter(|line| line.starts_with("warning"));
    assert!(warnings.all(|line| line.contains("2 of") && path.contains("fp16")), "{}{}", first.log, run.log);

    let later = &steps[results["saved_at"].as_u64().unwrap() as usize..];
    let column = |field: &str| later.iter().map(|step| step[field].as_f64().unwrap()).collect::<Vec<_>>();
    assert_close(&run.column("loss"), &column("loss"), |_| limits[0], "loss");
    assert_close(&run.column("lr"), &column("lr"), |_| 1e-12, "learning rate");
    assert_eq!(run.column("loss_scale"), column("loss_scale"));

    let exported = scratch.fresh("exported");
    let mut export = Command::new(env!("CARGO_BIN_EXE_zero"));
    let export = export.arg("export").arg(&run.out).args(["--precision", "fp32", "--out"]).arg(&exported);
    assert!(export.output().unwrap().status.success());
    let (saved, theirs) = (load(case.join("saved.safetensors")), load(case.join("final.safetensors")));
    let mut ours = load(exported.join(run.weights_file().file_name().unwrap()));
    let original = load(recorded(model).join("model.safetensors"));
    for (name, frozen) in ours.extract_if(|name, _| !theirs.contains_key(name)) {
        assert_eq!(values(&frozen), values(&original[&name]), "{name}");
    }
    let gap = distance(&ours, &theirs) / distance(&saved, &theirs);
    eprintln!("{path}: the update is off by {gap:.1e}");
    assert!(gap <= limits[1], "the update is off by {gap}");
    imported.log
}

#[test]
fn each_stage_goes_on_with_its_frozen_weights_and_groups_on_other_ranks() {
    for (path, flags) in [
        ("zero1-fp32", "--ranks 2"),
        ("zero2-fp32/global_step6", "--ranks 5"),
        ("zero3-fp32", "--ranks 2 --stages 2"),
        ("zero2-elastic", "--micro-batch 3"),
    ] {
        let log = goes_on(path, &[], flags, FP32);
        assert!(!log.contains("warning"), "{log}");
    }
}

#[test]
fn half_precision_goes_on_from_the_masters_and_the_loss_scale() {
    goes_on("zero1-bf16", &[], "--ranks 3", HALF);
    goes_on("zero2-fp16", &[], "", HALF);
    goes_on("zero3-fp16", &[], "--ranks 3", HALF);
}

#[test]
fn lora_goes_on_with_its_settings_from_a_folder_or_from_flags() {
    goes_on("zero3-lora-bf16", &["--adapter".as_ref(), &recorded("adapter")], "--ranks 3", HALF);
    let log = goes_on(
        "zero2-lora-fp32",
        &[],
        "--lora 3 --lora-targets down_proj,q_proj,v_proj --lora-alpha 5",
        FP32,
    );
    assert!(log.contains("--lora 3 --lora-targets down_proj,q_proj,v_proj --lora-alpha"), "{log}");
}

#[test]
fn a_trainers_run_goes_on_with_the_optimizer_and_the_scheduler_that_it_made() {
    for path in ["trainer-zero3/checkpoint-6", "trainer-zero2-lora/checkpoint-6/global_step6"] {
        let log = goes_on(path, &[], "", FP32);
        assert!(!log.contains("warning"), "{log}");
    }
}

#[test]
fn a_config_that_would_change_the_rate_gets_a_warning() {
    let scratch = Scratch::new();
    let config = scratch.file("ds.json", "{optimizer: {params: {lr: 0.004}}, scheduler: {type: 'WarmupLR'}}");
    let run = import(&recorded("zero1-fp32"), "tied", &scratch.fresh("out"), &["--config".as_ref(), &config]);
    let run = run.succeeded();
    assert!(run.log.contains("next learning rate was 3.345e-3"), "{}", run.log);
    assert_eq!(read_json(run.out.join("ds_config.json"))["train_batch_size"], Value::from(12));
}

#[test]
fn sequence_ranks_count_as_one_in_the_batch() {
    let scratch = Scratch::new();
    let config = scratch.file("ds.json", "{train_micro_batch_size_per_gpu: 2, sequence_parallel_size: 3}");
    let run = import(&recorded("zero1-fp32"), "tied", &scratch.fresh("out"), &["--config".as_ref(), &config]);
    assert_eq!(read_json(run.succeeded().out.join("ds_config.json"))["train_batch_size"], Value::from(2));
}

#[test]
fn a_refused_import_leaves_nothing_and_replaces_nothing() {
    let scratch = Scratch::new();
    let (out, adapter) = (scratch.fresh("out"), recorded("adapter"));
    for (folder, model, flags, words) in [
        ("absent", "tied", &[][..], "name a checkpoint's folder"),
        ("zero2-fp32", "tied", &[], "no place for its `lm_head.weight`"),
        ("zero3-fp32", "untied", &[], "`lm_head.weight`"),
        ("zero3-fp32", "../tiny-llama/model", &[], "use the model of that run"),
        ("zero2-lora-fp32", "untied", &[], "`lm_head.weight` is tied"),
        ("zero1-fp32", "tied", &["--adapter".as_ref(), &*adapter], "drop --adapter"),
    ] {
        import(&recorded(folder), model, &out, flags).failed(2, &[words]);
        assert!(!out.exists(), "{folder}");
    }
    fs::create_dir(&out).and_then(|()| fs::write(out.join("ds_config.json"), "mine")).unwrap();
    import(&recorded("zero1-fp32"), "tied", &out, &[]).failed(2, &["ds_config.json exists"]);
    fs::rename(out.join("ds_config.json"), out.join("mine.json")).unwrap();
    import(&recorded("zero1-fp32"), "tied", &out, &[]).succeeded();
    import(&recorded("zero1-fp32"), "tied", &out, &[]).failed(2, &["already holds a run"]);
}
