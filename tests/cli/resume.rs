//! A resumed run is the unbroken run, on any layout, or is refused with the reason.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use zero_partition::Job;

use crate::support::*;

pub fn copy_folder(from: &Path, to: &Path) {
    fs::create_dir(to).unwrap();
    for entry in fs::read_dir(from).unwrap().map(Result::unwrap) {
        match entry.path().is_dir() {
            true => copy_folder(&entry.path(), &to.join(entry.file_name())),
            false => drop(fs::copy(entry.path(), to.join(entry.file_name())).unwrap()),
        }
    }
}

/// The sorted names in a folder.
pub fn names(folder: impl AsRef<Path>) -> Vec<String> {
    let entries = fs::read_dir(folder).unwrap().map(Result::unwrap);
    let mut names: Vec<_> = entries.map(|entry| entry.file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

/// Short lines, so that steps are quick.
pub fn short(scratch: &Scratch) -> Train {
    scratch.train().with("--seq-len 8")
}

impl Run {
    /// The lines of `metrics.jsonl`, but for their times.
    pub fn steps(&self) -> Vec<Value> {
        let mut lines = read_lines(self.out.join("metrics.jsonl"));
        lines.iter_mut().for_each(|line| line["seconds"] = Value::Null);
        lines
    }

    #[track_caller]
    pub fn assert_is(&self, unbroken: &Run, what: &str) {
        assert_eq!(self.steps(), unbroken.steps(), "{what}");
        let same = fs::read(self.weights_file()).unwrap() == fs::read(unbroken.weights_file()).unwrap();
        assert!(same, "{what}: the final weights differ");
    }

    #[track_caller]
    pub fn said(self, words: &str) -> Self {
        assert_eq!(self.log.matches(words).count(), 1, "{words:?} in {}", self.log);
        self
    }

    pub fn copy(&self, scratch: &Scratch) -> PathBuf {
        let copy = scratch.fresh("out");
        copy_folder(&self.out, &copy);
        copy
    }
}

/// The recorded configs give all three batch keys, for two ranks. The shuffled epochs end in a short step.
fn same_bits(name: &str, changes: Value, flags: &'static str) -> Vec<Value> {
    let scratch = Scratch::new();
    let config = scratch.file("ds.json", fs::read(tiny(name).join("ds_config.json")).unwrap());
    edit_json(&config, changes);
    let data = scratch.data(&uneven_lines(27));
    let train = || short(&scratch).set("--config", &config).set("--data", &data).with(flags);
    let unbroken = train().with("--ranks 2 --seed 9 --steps 12").succeeds();
    let stopped = train().with("--ranks 2 --seed 9 --steps 5 --save-every 5").succeeds();
    for layout in ["--ranks 1", "--ranks 4", "--ranks 2 --stages 2"] {
        let resumed = train().set("--out", stopped.copy(&scratch)).with("--resume --steps 12").with(layout);
        let resumed = resumed.succeeds().said("resuming from");
        resumed.assert_is(&unbroken, layout);
        assert!(!resumed.log.contains("will differ"), "{}", resumed.log);
    }
    unbroken.steps()
}

#[test]
fn fp32_resumes_to_the_same_bits() {
    same_bits("full-fp32", json!({}), "");
}

#[test]
fn bf16_lora_resumes_to_the_same_bits() {
    same_bits("lora-bf16", json!({}), "--lora 3");
}

#[test]
fn fp16_resumes_to_the_same_bits_across_an_overflow() {
    let fp16 = json!({"enabled": true, "initial_scale_power": 19, "loss_scale_window": 2, "hysteresis": 2});
    let steps = same_bits("full-fp32", json!({"fp16": fp16}), "");
    for part in [&steps[..5], &steps[5..]] {
        let has = |skipped: bool| part.iter().any(|step| step["skipped"] == skipped);
        assert!(has(true) && has(false), "{steps:?}");
    }
}

pub fn nvme_config(scratch: &Scratch, folder: &Path) -> PathBuf {
    let nvme = json!({"device": "nvme", "nvme_path": folder});
    let zero = json!({"stage": 3, "offload_param": nvme, "offload_optimizer": nvme});
    scratch.file("ds.json", json!({"zero_optimization": zero}).to_string())
}

#[test]
fn nvme_offload_changes_no_bit_before_or_after_a_resume() {
    let scratch = Scratch::new();
    let folder = scratch.fresh("nvme");
    let nvme = nvme_config(&scratch, &folder);
    let train = || short(&scratch).with("--precision bf16 --batch-size 2 --micro-batch 1 --steps 6 --resume");
    let unbroken = train().succeeds();
    let first = train().set("--config", &nvme).with("--ranks 2 --steps 2").succeeds();
    train().set("--out", &first.out).with("--steps 4").succeeds();
    let last =
        train().set("--out", &first.out).set("--config", &nvme).with("--ranks 2 --stages 2").succeeds();
    last.assert_is(&unbroken, "offloaded");
    assert!(names(folder).is_empty());
}

#[test]
fn the_global_batch_is_kept_or_the_run_is_refused() {
    let scratch = Scratch::new();
    let train = || short(&scratch).with("--lora 2 --resume --steps 3");
    let unbroken = train().with("--ranks 2 --micro-batch 2").succeeds();
    let stopped = train().with("--ranks 2 --micro-batch 2 --steps 1").succeeds();
    let resume = |flags| train().set("--out", stopped.copy(&scratch)).with(flags).run();
    for flags in ["", "--ranks 3", "--micro-batch 2", "--batch-size 4 --micro-batch 2 --accumulation 1"] {
        resume(flags).succeeded().assert_is(&unbroken, flags);
    }
    let smaller = resume("--ranks 4").succeeded().said("the micro-batch was 2 and is now 1");
    assert_eq!(smaller.column("tokens"), unbroken.column("tokens"));
    resume("--batch-size 8").failed(2, &["global batch is 4", "makes it 8"]);
    resume("--micro-batch 2 --accumulation 1").failed(2, &["global batch is 4", "makes it 2"]);
    resume("--accumulation 8").failed(2, &["global batch is 4", "makes it 8"]);
}

#[test]
fn a_run_with_default_flags_goes_from_two_ranks_to_four_and_to_three() {
    let scratch = Scratch::new();
    let train = || short(&scratch).with("--resume --ranks 2 --steps 3");
    let first = train().with("--steps 1").succeeds();
    train().set("--out", &first.out).with("--ranks 4 --steps 2").succeeds();
    train()
        .set("--out", &first.out)
        .with("--ranks 3")
        .succeeds()
        .assert_is(&train().succeeds(), "with idle ranks");
}

#[test]
fn other_first_weights_are_not_ignored_in_silence() {
    let scratch = Scratch::new();
    for (flag, folder, file) in
        [("--model", "model", "model.safetensors"), ("--adapter", "adapter", "adapter_model.safetensors")]
    {
        let train = short(&scratch).set(flag, tiny(folder)).with("--resume --steps 1");
        train.succeeds();
        let copy = scratch.copy(folder);
        let train = train.set(flag, &copy).with("--steps 2 --ranks 2");
        assert!(!train.succeeds().log.contains("started from"));
        crate::damage::flip_last_byte(&copy.join(file));
        let train = train.with("--steps 3 --ranks 1");
        (0..2).for_each(|_| {
            drop(train.succeeds().said("does not have the weights that this run started from"))
        });
    }
}

#[test]
fn the_accumulation_flag_follows_the_ranks_when_the_config_has_the_global_batch() {
    let scratch = Scratch::new();
    let config = scratch.file("ds.json", "{train_batch_size: 8}");
    let train =
        || short(&scratch).set("--config", &config).with("--lora 2 --accumulation 2 --resume --ranks 2");
    let stopped = train().with("--steps 1").succeeds();
    let resumed = train().set("--out", &stopped.out).with("--ranks 1").succeeds().said("resuming from");
    resumed.assert_is(&train().succeeds(), "on one rank");
}

#[test]
fn a_change_is_named_and_costs_nothing() {
    let scratch = Scratch::new();
    let train = || short(&scratch).set("--adapter", tiny("adapter")).with("--seed 3 --resume");
    let stopped = train().succeeds();
    let before = stopped.steps();
    let resume = || train().set("--out", &stopped.out).with("--steps 3");
    let edited = |folder: &str, file: &str, changes| {
        let copy = scratch.copy(folder);
        edit_json(&copy.join(file), changes);
        copy
    };
    let retrained = scratch.copy("model");
    crate::damage::flip_last_byte(&retrained.join("model.safetensors"));
    let mut lines = read_lines(tiny("batches.jsonl"));
    lines.swap(0, 1);

    for (train, words) in [
        (resume().set("--data", scratch.data(&lines)), "the data file has changed"),
        (resume().with("--seed 4"), "--seed was 3 and is now 4"),
        (resume().with("--no-shuffle"), "--no-shuffle was false"),
        (resume().with("--steps 1"), "pass --steps 2 or more"),
        (resume().with("--precision fp16"), "fp16"),
        (resume().without("--adapter"), "it trained an adapter"),
        (resume().set("--model", retrained), "has other values"),
        (
            resume().set("--model", edited("model", "config.json", json!({"rms_norm_eps": 0.5}))),
            "model's `rms_norm_eps`",
        ),
        (
            resume().set("--adapter", edited("adapter", "adapter_config.json", json!({"lora_alpha": 77}))),
            "adapter's `lora_alpha`",
        ),
        (resume().without("--resume"), "pass --resume"),
    ] {
        train.run().failed(2, &[words]);
        assert_eq!(
            (stopped.steps(), names(stopped.out.join("checkpoints"))),
            (before.clone(), vec!["step-2".into()])
        );
    }
    let moved = resume().set("--model", scratch.copy("model")).with("--lr 0.5").succeeds();
    assert_eq!(moved.said("`optimizer.params.lr` was").column("lr")[2], 0.5);
}

#[test]
fn old_checkpoints_go_and_an_overwritten_run_leaves_none() {
    let scratch = Scratch::new();
    let train = short(&scratch).with("--lora 2 --steps 7 --save-every 2 --keep 2 --resume");
    let first = train.succeeds().said("starting afresh");
    assert_eq!(names(first.out.join("checkpoints")), ["step-6", "step-7"]);

    // As after a kill between the last checkpoint and the result.
    let (steps, weights) = (first.steps(), fs::read(first.weights_file()).unwrap());
    fs::remove_dir_all(first.result()).unwrap();
    let again = train.succeeds();
    assert!(again.steps() == steps && fs::read(again.weights_file()).unwrap() == weights);

    let replaced = train.without("--resume").with("--overwrite --steps 1").succeeds();
    assert_eq!(names(replaced.out.join("checkpoints")), ["step-1"]);
}

/// The fixture never changes: it is what users have on disk. It is a run of these flags that went on to step 5, and
/// its last three lines also pin the order of a shuffle.
#[test]
fn a_run_saved_in_format_version_1_resumes_and_exports() {
    let (scratch, fixture) = (Scratch::new(), Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/cli/run-v1"));
    let recorded = Run { out: fixture, status: None, log: String::new() };
    let flags =
        "--lora 1 --lora-targets v_proj --precision fp32 --lr 0.01 --batch-size 4 --micro-batch 2 --steps 5";
    let train = short(&scratch).set("--out", recorded.copy(&scratch)).with(flags).with("--resume --ranks 2");
    let resumed = train.succeeds().said("resuming from");
    assert!(!resumed.log.contains("will differ") && !resumed.log.contains("started from"), "{}", resumed.log);
    // Another CPU may round sums of fp32 terms differently.
    assert_close(&resumed.column("loss"), &recorded.column("loss"), |_| 1e-5, "loss");
    assert_close(&resumed.column("grad_norm"), &recorded.column("grad_norm"), |norm| 1e-4 * norm, "norm");

    let model = tiny("model");
    crate::export::export(&scratch, &recorded.out, &["--merge".as_ref(), "--model".as_ref(), model.as_ref()])
        .succeeded();
}

/// Also from the first release, which gave `--batch-size 2` a micro-batch of 2, and made tokens of text in its own way.
#[test]
fn a_run_on_text_from_the_first_release_resumes_with_a_warning() {
    let (scratch, fixture) =
        (Scratch::new(), Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/cli/run-v1-text"));
    let recorded = Run { out: fixture, status: None, log: String::new() };
    let train =
        scratch.train().set("--out", recorded.copy(&scratch)).set("--data", recorded.out.join("data.jsonl"));
    let train = train.with("--lora 1 --lora-targets v_proj --lr 0.01 --batch-size 2 --steps 3 --resume");

    let model = scratch.copy("model");
    edit_json(&model.join("tokenizer_config.json"), json!({"eos_token": "a"}));
    let train = train.set("--model", model);
    train.run().failed(2, &["tokenizer"]);
    let train = train.set("--model", tiny("model"));
    train.succeeds().said("may have made other tokens").said("micro-batch: 2");
    let resumed = train.with("--steps 4").succeeds();
    assert!(!resumed.log.contains("warning"), "{}", resumed.log);
    assert_close(&resumed.column("loss"), &recorded.column("loss"), |_| 1e-5, "loss");
}

#[test]
fn a_finished_run_with_no_checkpoint_is_kept_when_another_starts_afresh() {
    let scratch = Scratch::new();
    let train = short(&scratch).with("--lora 2");
    let first = train.succeeds();
    let (steps, weights) = (first.steps(), fs::read(first.weights_file()).unwrap());
    let second = train.with("--resume --steps 3").succeeds().said("starting afresh").said("earlier-1");
    assert_eq!(second.steps().len(), 3);
    let earlier = Run { out: second.out.join("earlier-1"), ..second };
    assert!(earlier.steps() == steps && fs::read(earlier.weights_file()).unwrap() == weights);
}

#[test]
fn ranks_that_see_different_folders_are_refused() {
    let scratch = Scratch::new();
    let (train, log) = (short(&scratch).set("--out", "run"), scratch.file("log", ""));
    let rank = || {
        let (mut command, home) = (train.command(), scratch.fresh("machine"));
        fs::create_dir(&home).unwrap();
        command.current_dir(home).stderr(fs::File::options().append(true).open(&log).unwrap());
        command
    };
    let status = Some(Job::launch(2, rank).unwrap().into());
    Run { out: train.out(), status, log: fs::read_to_string(log).unwrap() }
        .failed(2, &["rank 1 does not see"]);
}

#[test]
fn a_layout_that_changes_the_order_of_sums_over_tokens_is_warned_of() {
    for (flags, layout, change) in [
        ("--pack", "--ranks 2", "the number of ranks that --pack fills rows for was 1 and is now 2"),
        ("--pack", "--ranks 2 --stages 2", "--stages, under --pack, was 1 and is now 2"),
        ("", "--ranks 2 --sequence-ranks 2", "--sequence-ranks was 1 and is now 2"),
    ] {
        let scratch = Scratch::new();
        let train = scratch.train().with("--batch-size 2 --steps 1 --resume").with(flags);
        train.succeeds();
        train.with("--steps 2").with(layout).succeeds().said(change);
    }
}
