//! `zero export` gives what the run itself would have published, and merges as PEFT does.

use std::ffi::OsStr;
use std::fs;
use std::path::Path;
use std::process::Command;

use candle_core::DType;
use serde_json::json;

use crate::damage::flip_last_byte;
use crate::resume::{names, short};
use crate::support::*;

pub fn export(scratch: &Scratch, checkpoint: &Path, flags: &[&OsStr]) -> Run {
    let train = scratch.train();
    let mut command = Command::new(env!("CARGO_BIN_EXE_zero"));
    train.run_as(command.env_clear().arg("export").arg(checkpoint).arg("--out").arg(train.out()).args(flags))
}

#[test]
fn an_export_is_the_result_of_a_run_that_ended_there() {
    let scratch = Scratch::new();
    for flags in ["--ranks 3", "--ranks 2 --stages 2 --precision bf16", "--ranks 2 --lora 3 --precision bf16"]
    {
        let run = short(&scratch).with("--save-every 1").with(flags).succeeds();
        for checkpoint in ["checkpoints/step-2", "checkpoints", ""] {
            let out = export(&scratch, &run.out.join(checkpoint), &[]).succeeded().out;
            assert_eq!(names(&out), names(run.result()));
            for name in names(&out) {
                assert!(
                    fs::read(out.join(&name)).unwrap() == fs::read(run.result().join(&name)).unwrap(),
                    "{flags}: {name}"
                );
            }
        }
    }
}

#[test]
fn fp32_gives_the_master_weights() {
    let scratch = Scratch::new();
    let run = short(&scratch).with("--precision bf16 --resume").succeeds();
    let out = export(&scratch, &run.out, &["--precision", "fp32"].map(OsStr::new)).succeeded().out;
    assert_eq!(read_json(out.join("config.json"))["dtype"], "float32");
    let (masters, weights) = (load(out.join("model.safetensors")), load(run.weights_file()));
    let rounded = masters.iter().map(|(name, master)| (name.clone(), master.to_dtype(DType::BF16).unwrap()));
    assert!(distance(&masters, &weights) > 0.0 && distance(&rounded.collect(), &weights) == 0.0);
}

#[test]
fn a_merged_model_computes_what_the_adapted_one_does() {
    let scratch = Scratch::new();
    let train = || short(&scratch).with("--precision fp32 --no-shuffle --batch-size 4 --steps 1");
    let run = train().set("--adapter", tiny("adapter")).with("--ranks 2 --lr 0.01 --resume").succeeds();
    let merged = export(&scratch, &run.out, &["--merge".as_ref()]).succeeded().out;
    assert_eq!(names(&merged), names(tiny("model")));

    let settings = read_json(run.result().join("adapter_config.json"));
    let scale = settings["lora_alpha"].as_f64().unwrap() / settings["r"].as_f64().unwrap();
    let (adapter, got) = (load(run.weights_file()), load(merged.join("model.safetensors")));
    for (name, base) in load(tiny("model/model.safetensors")) {
        let factor = |factor| adapter.get(&format!("base_model.model.{}", name.replace("weight", factor)));
        let mut want = values(&base);
        if let Some((a, b)) = factor("lora_A.weight").zip(factor("lora_B.weight")) {
            want.iter_mut()
                .zip(values(&b.matmul(a).unwrap()))
                .for_each(|(want, change)| *want += scale * change);
        }
        // Two roundings in fp32, of terms below 2.
        assert_close(&values(&got[&name]), &want, |_| 3e-7, &name);
    }
    let [adapted, merged] = [train().set("--adapter", run.result()), train().set("--model", merged)];
    assert_close(&merged.succeeds().column("loss"), &adapted.succeeds().column("loss"), |_| 1e-5, "loss");
}

#[test]
fn a_merge_needs_the_very_base_that_trained() {
    let scratch = Scratch::new();
    let (model, moved) = (scratch.copy("model"), scratch.fresh("moved"));
    let run = short(&scratch).set("--model", &model).with("--lora 2 --resume").succeeds();
    fs::rename(model, &moved).unwrap();
    export(&scratch, &run.out, &[]).succeeded().said("no tokenizer is copied");
    export(&scratch, &run.out, &["--merge".as_ref()]).failed(2, &["no longer in", "--model"]);

    let merge =
        |base: &Path| export(&scratch, &run.out, &["--merge".as_ref(), "--model".as_ref(), base.as_ref()]);
    merge(&moved).succeeded();
    let adapter = || export(&scratch, &run.out, &["--model".as_ref(), moved.as_ref()]);
    let settings = read_json(adapter().succeeded().out.join("adapter_config.json"));
    assert_eq!(settings["base_model_name_or_path"], json!(moved));
    flip_last_byte(&moved.join("model.safetensors"));
    let refused = merge(&moved);
    refused.failed(2, &["has other values"]);
    assert!(!refused.out.exists());
    edit_json(&moved.join("config.json"), json!({"rms_norm_eps": 0.5}));
    merge(&moved).failed(2, &["`rms_norm_eps` was"]);
    adapter().failed(2, &["`rms_norm_eps` was"]);
}

#[test]
fn what_cannot_be_exported_is_refused() {
    let scratch = Scratch::new();
    let (saved, unsaved) = (short(&scratch).with("--resume").succeeds(), short(&scratch).succeeds());
    export(&scratch, &saved.out, &["--merge".as_ref()]).failed(2, &["no adapter to merge"]);
    export(&scratch, &unsaved.out, &[]).failed(2, &["has no checkpoint"]);
    export(&scratch, &tiny("adapter"), &[]).failed(2, &["is a PEFT adapter", "--merge"]);
    let model = export(&scratch, &tiny("model"), &["--merge".as_ref()]);
    model.failed(2, &["model"]);
    assert!(!model.log.contains("damaged"), "{}", model.log);
    export(&scratch, &scratch.fresh("absent"), &[]).failed(2, &["not a folder"]);
    let library =
        Path::new(env!("CARGO_MANIFEST_DIR")).join("crates/zero-partition/tests/fixtures/checkpoint-v1");
    export(&scratch, &library, &[]).failed(2, &["not saved by `zero train`"]);

    let mut command = Command::new(env!("CARGO_BIN_EXE_zero"));
    command.arg("export").arg(&saved.out).arg("--out").arg(unsaved.result());
    scratch.train().run_as(&mut command).failed(2, &["not an empty folder"]);
    assert!(unsaved.weights_file().exists());
}

fn merge_into(scratch: &Scratch, adapter: &Path, base: &Path, flags: &[&str]) -> Run {
    let flags = flags.iter().map(OsStr::new);
    export(
        scratch,
        adapter,
        &Vec::from_iter(["--merge".as_ref(), "--model".as_ref(), base.as_ref()].into_iter().chain(flags)),
    )
}

#[test]
fn a_run_without_checkpoints_merges_from_its_adapter_and_only_into_its_own_base() {
    let scratch = Scratch::new();
    let train = || short(&scratch).with("--lora 2 --lr 0.01");
    let (plain, saved) = (train().succeeds(), train().with("--resume").succeeds());
    let merge = |source: &Path| export(&scratch, source, &["--merge".as_ref()]).succeeded().out;
    let want = fs::read(merge(&saved.out).join("model.safetensors")).unwrap();
    for source in [plain.out.clone(), plain.result()] {
        let merged = merge(&source);
        assert_eq!(names(&merged), names(tiny("model")));
        assert!(fs::read(merged.join("model.safetensors")).unwrap() == want);
    }

    let other = merge(&plain.out);
    merge_into(&scratch, &plain.result(), &other, &[]).failed(2, &["other weights", "--any-base"]);
    merge_into(&scratch, &plain.result(), &other, &["--any-base"]).succeeded();
    let same = scratch.copy("model");
    assert!(!merge_into(&scratch, &plain.result(), &same, &[]).succeeded().log.contains("warning"));
    edit_json(&same.join("config.json"), json!({"rms_norm_eps": 0.5}));
    merge_into(&scratch, &plain.result(), &same, &[]).failed(2, &["`rms_norm_eps` was"]);
    merge_into(&scratch, &tiny("adapter"), &other, &[]).succeeded().said("does not record enough");
}

#[test]
fn a_large_result_is_split_with_an_index() {
    let scratch = Scratch::new();
    let merge = |flags| merge_into(&scratch, &tiny("adapter"), &tiny("model"), flags).succeeded().out;
    let (whole, split) = (load(merge(&[]).join("model.safetensors")), merge(&["--max-shard-size", "50KB"]));
    let index = read_json(split.join("model.safetensors.index.json"));
    let mut all = Weights::new();
    for file in names(&split).iter().filter(|name| name.ends_with(".safetensors")) {
        let shard = load(split.join(file));
        assert!(shard.values().map(|weight| 4 * weight.elem_count()).sum::<usize>() <= 50_000, "{file}");
        assert!(shard.keys().all(|name| index["weight_map"][name] == **file));
        all.extend(shard);
    }
    assert_eq!(distance(&all, &whole), 0.0);
    short(&scratch).set("--model", split).succeeds();
}

#[test]
fn a_failed_export_leaves_nothing_and_the_next_one_clears_what_a_kill_left() {
    let scratch = Scratch::new();
    let adapter = scratch.copy("adapter");
    let mut weights = load(adapter.join("adapter_model.safetensors"));
    let last = weights.get_mut("base_model.model.model.layers.2.mlp.down_proj.lora_B.weight").unwrap();
    *last = (&*last * 1e9).unwrap();
    candle_core::safetensors::save(&weights, adapter.join("adapter_model.safetensors")).unwrap();

    let parent = scratch.fresh("parent");
    let (new, empty) = (parent.join("new"), parent.join("empty"));
    fs::create_dir_all(&empty).unwrap();
    let merge = |out: &Path, precision| {
        let mut command = Command::new(env!("CARGO_BIN_EXE_zero"));
        command.arg("export").arg(&adapter).arg("--model").arg(tiny("model")).arg("--out").arg(out);
        scratch.train().run_as(command.args([
            "--merge",
            "--max-shard-size",
            "50KB",
            "--precision",
            precision,
        ]))
    };
    for out in [&new, &empty] {
        let overflowed = merge(out, "fp16");
        assert!(
            overflowed.status != Some(0) && overflowed.log.contains("2.mlp.down_proj"),
            "{}",
            overflowed.log
        );
        assert!(names(&parent) == ["empty"] && names(&empty).is_empty());
    }
    for (out, left) in [(&new, parent.join(".new.export.partial")), (&empty, empty.join(".export.partial"))] {
        fs::create_dir(&left).unwrap();
        fs::write(left.join("model.safetensors"), "half").unwrap();
        merge(out, "fp32").succeeded();
        assert!(!left.exists() && !out.join("model.safetensors").exists());
    }
    assert_eq!(names(&new), names(&empty));
}

#[test]
fn a_file_that_cannot_be_looked_up_is_not_taken_for_absent() {
    let scratch = Scratch::new();
    let model = scratch.copy("model");
    let run = short(&scratch).set("--model", &model).with("--lora 2 --resume").succeeds();
    for looping in [model.join("additional_chat_templates"), model.clone()] {
        let _ = fs::remove_dir_all(&looping);
        std::os::unix::fs::symlink(&looping, &looping).unwrap();
        let failed = export(&scratch, &run.out, &[]);
        assert!(failed.status != Some(0) && failed.log.contains("cannot read"), "{}", failed.log);
        assert!(!failed.out.exists());
    }
}
