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
    export(&scratch, &scratch.fresh("absent"), &[]).failed(2, &["not a folder"]);
    let library =
        Path::new(env!("CARGO_MANIFEST_DIR")).join("crates/zero-partition/tests/fixtures/checkpoint-v1");
    export(&scratch, &library, &[]).failed(2, &["not saved by `zero train`"]);

    let mut command = Command::new(env!("CARGO_BIN_EXE_zero"));
    command.arg("export").arg(&saved.out).arg("--out").arg(unsaved.result());
    scratch.train().run_as(&mut command).failed(2, &["not an empty folder"]);
    assert!(unsaved.weights_file().exists());
}
