//! QLoRA and FP8 bases: against transformers with bitsandbytes and PEFT, on any layout, and merged.

#[path = "../support/qlora.rs"]
mod qlora;

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};

use candle_core::{DType, Device, Tensor};
use qlora::{assert_matches_peft, quantised, recorded};
use serde_json::{Value, json};

use crate::export::export;
use crate::support::*;

#[test]
fn qlora_follows_peft_on_bitsandbytes() {
    let scratch = Scratch::new();
    assert_matches_peft(&recorded(&scratch).with("--ranks 2 --quantize nf4").succeeds(), "single");
}

#[test]
fn a_model_saved_by_bitsandbytes_trains_as_it_is() {
    let scratch = Scratch::new();
    let run = recorded(&scratch).set("--model", quantised("model")).with("--ranks 2").succeeds();
    assert_matches_peft(&run, "double");
}

#[test]
fn a_quantised_run_has_the_same_bits_on_any_layout_and_across_a_resume() {
    let scratch = Scratch::new();
    let [config, offloaded] = [(); 2].map(|()| scratch.config("lora-bf16"));
    let nvme = json!({"device": "nvme", "nvme_path": scratch.fresh("offload")});
    let zero = json!({"stage": 3, "stage3_param_persistence_threshold": 0, "offload_param": nvme});
    edit_json(&offloaded, json!({"zero_optimization": zero}));
    for file in [&config, &offloaded] {
        edit_json(file, json!({"train_batch_size": 6, "train_micro_batch_size_per_gpu": 1}));
    }
    let mut losses = Vec::new();
    for quantize in ["nf4", "fp8"] {
        let train = |flags| {
            scratch
                .train()
                .set("--config", &config)
                .set("--quantize", quantize)
                .with("--lora 3 --resume")
                .with(flags)
        };
        let alone = train("--ranks 1").succeeds();
        train("--ranks 3").succeeds().assert_same_bits(&alone, "three ranks");
        train("--ranks 2 --stages 2").succeeds().assert_same_bits(&alone, "a pipeline");
        let stopped = train("--ranks 2 --steps 1").set("--config", &offloaded).succeeds();
        let resumed = || train("--ranks 3").set("--out", &stopped.out);
        resumed().without("--quantize").run().failed(2, &["quantize", quantize]);
        resumed().succeeds().assert_same_bits(&alone, "offload, and a resume");
        losses.push(alone.column("loss"));
    }
    assert_ne!(losses[0], losses[1]);
}

/// The loss of a model's first batch.
fn first_loss(scratch: &Scratch, model: &Path, adapter: Option<&Path>, flags: &'static str) -> f64 {
    let train =
        scratch.train().set("--model", model).with("--ranks 1 --steps 1 --no-shuffle --precision fp32");
    adapter
        .into_iter()
        .fold(train, |train, adapter| train.set("--adapter", adapter))
        .with(flags)
        .succeeds()
        .column("loss")[0]
}

#[test]
fn a_merge_is_the_model_that_trained_unless_the_original_base_is_asked_for() {
    let scratch = Scratch::new();
    let merge = |source: &Path, flags: &[&str]| {
        export(
            &scratch,
            source,
            &[&["--merge"], flags].concat().into_iter().map(OsStr::new).collect::<Vec<_>>(),
        )
    };
    for (model, flags) in
        [(tiny("model"), "--quantize nf4"), (tiny("model"), "--quantize fp8"), (quantised("model"), "")]
    {
        let train = scratch.train().set("--model", &model).set("--adapter", tiny("adapter"));
        let run = train.with("--ranks 2 --steps 1 --save-every 1 --precision fp32").with(flags).succeeds();
        let merged = merge(&run.out, &[]).succeeded().out;
        assert!(read_json(merged.join("config.json")).get("quantization_config").is_none());
        let trained = first_loss(&scratch, &model, Some(&run.result()), flags);
        assert_close(&[first_loss(&scratch, &merged, None, "")], &[trained], |_| 2e-5, flags);
        let weights = |run: Run| fs::read(run.succeeded().out.join("model.safetensors")).unwrap();
        assert!(
            weights(merge(&run.result(), &[])) == fs::read(merged.join("model.safetensors")).unwrap(),
            "{flags}"
        );

        let original = merge(&run.out, &["--original-base"]);
        if flags.is_empty() {
            original.failed(2, &["only quantised weights"]);
            continue;
        }
        let plain = first_loss(&scratch, &model, Some(&run.result()), "");
        assert!((plain - trained).abs() > 1e-4, "{flags} changed nothing");
        assert_close(&[first_loss(&scratch, &original.out, None, "")], &[plain], |_| 2e-5, flags);
        assert!(weights(merge(&run.result(), &["--original-base"])) == weights(original), "{flags}");
    }
}

#[test]
fn an_adapter_of_quantised_files_merges_into_the_unquantised_model() {
    let scratch = Scratch::new();
    let train = scratch.train().set("--model", quantised("model")).set("--adapter", tiny("adapter"));
    let (adapter, model) = (train.with("--ranks 1 --steps 1").succeeds().result(), tiny("model"));
    let flags =
        ["--merge", "--model", model.to_str().unwrap(), "--original-base", "--any-base"].map(OsStr::new);
    export(&scratch, &adapter, &flags[..4]).failed(2, &["quantization_config", "--any-base"]);
    let merged = export(&scratch, &adapter, &flags).succeeded().out;
    let want = first_loss(&scratch, &model, Some(&adapter), "");
    assert_close(&[first_loss(&scratch, &merged, None, "")], &[want], |_| 2e-5, "loss");
}

/// tiny-llama with linears of random FP8 codes, and the same values in fp32. Each `tile` has a scale, and `suffixes`
/// name the weights' scales and the inputs'.
fn fp8_model(scratch: &Scratch, settings: Value, tile: [usize; 2], suffixes: [&str; 2]) -> [PathBuf; 2] {
    let (folders, mut rng) = ([(); 2].map(|()| scratch.copy("model")), fastrand::Rng::with_seed(1));
    let (mut plain, mut stored) = (load(tiny("model/model.safetensors")), HashMap::new());
    for (name, weight) in plain.iter_mut() {
        let (true, &[rows, columns]) = (name.contains("_proj"), weight.dims()) else {
            stored.insert(name.clone(), weight.clone());
            continue;
        };
        let codes: Vec<u8> = (0..rows * columns).map(|_| rng.u8(..0x7f) | rng.u8(..2) << 7).collect();
        let codes = Tensor::from_raw_buffer(&codes, DType::F8E4M3, &[rows, columns], &Device::Cpu).unwrap();
        let (down, across) = (rows.div_ceil(tile[0]), columns.div_ceil(tile[1]));
        let scales: Vec<f32> = (0..down * across).map(|_| (1.0 + rng.f32()) / 2000.0).collect();
        let scale = |at: usize| scales[at / columns / tile[0] * across + at % columns / tile[1]];
        let spread = Tensor::from_iter((0..rows * columns).map(scale), &Device::Cpu).unwrap();
        *weight = (codes.to_dtype(DType::F32).unwrap() * spread.reshape((rows, columns)).unwrap()).unwrap();

        let shape = if tile[1] == WHOLE { vec![down] } else { vec![down, across] };
        let [of_weights, of_inputs] = suffixes.map(|suffix| name.replace("weight", suffix));
        stored.insert(of_weights, Tensor::from_vec(scales, shape, &Device::Cpu).unwrap());
        stored.insert(of_inputs, Tensor::new(1f32, &Device::Cpu).unwrap());
        stored.insert(name.clone(), codes);
    }
    for (folder, weights) in folders.iter().zip([stored, plain]) {
        candle_core::safetensors::save(&weights, folder.join("model.safetensors")).unwrap();
    }
    edit_json(&folders[0].join("config.json"), json!({"quantization_config": settings}));
    folders
}

/// The side of a tile that spans its matrix.
const WHOLE: usize = usize::MAX;

#[test]
fn an_fp8_model_trains_and_merges_as_its_values_do() {
    let scratch = Scratch::new();
    let compressed = |key: &str, size: Value| {
        let weights = json!({"type": "float", "num_bits": 8, key: size});
        json!({"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": weights}}})
    };
    let (theirs, others) = (["weight_scale_inv", "activation_scale"], ["weight_scale", "input_scale"]);
    for (settings, tile, suffixes) in [
        (json!({"quant_method": "fp8", "weight_block_size": [12, 20]}), [12, 20], theirs),
        (json!({"quant_method": "fbgemm_fp8"}), [1, WHOLE], others),
        (compressed("strategy", json!("tensor")), [WHOLE, WHOLE], others),
        (compressed("block_structure", json!([12, 20])), [12, 20], others),
        (compressed("group_size", json!(12)), [1, 12], others),
    ] {
        let what = settings.to_string();
        // A linear that trains is decoded as it loads.
        let flags = "--lora 2 --lora-targets q_proj,up_proj --modules-to-save down_proj --ranks 2 --steps 2";
        let runs = fp8_model(&scratch, settings, tile, suffixes)
            .map(|model| scratch.train().set("--model", model).with(flags).succeeds());
        runs[0].assert_same_bits(&runs[1], &what);
        let [stored, plain] = runs.map(|run| {
            load(export(&scratch, &run.out, &["--merge".as_ref()]).succeeded().out.join("model.safetensors"))
        });
        assert_eq!(distance(&stored, &plain), 0.0, "{what}");
    }
    let [model, _] =
        fp8_model(&scratch, json!({"quant_method": "fp8", "weight_block_size": [4, 4]}), [12, 20], theirs);
    scratch.train().set("--model", model).with("--lora 2").is_refused(&["tiles of [[4, 4]]"]);
}

#[test]
fn zero_plus_plus_trains_with_open_values_and_names_each_lossy_key_once() {
    let scratch = Scratch::new();
    let keys = ["zero_quantized_weights", "zero_quantized_nontrainable_weights", "zero_quantized_gradients"];
    let mut zero =
        json!({"stage": 3, "stage3_param_persistence_threshold": "auto", "zero_hpz_partition_size": 16});
    keys.iter().for_each(|key| zero[key] = json!(true));
    let config =
        scratch.file("ds.json", json!({"train_batch_size": "auto", "zero_optimization": zero}).to_string());
    let train = || scratch.train().set("--config", &config).with("--lora 2 --reduction local --resume");
    let run = train().with("--ranks 2 --steps 1").succeeds();
    for key in keys {
        assert_eq!(run.log.matches(&format!("`{key}` is lossy")).count(), 1, "{}", run.log);
    }
    let resumed = train().set("--out", &run.out).with("--ranks 1 --steps 2").succeeds();
    assert!(resumed.log.contains("`zero_quantized_weights` has no effect"), "{}", resumed.log);
    assert!(resumed.column("loss")[1].is_finite());
}

#[test]
fn what_cannot_be_quantised_is_refused_by_name() {
    let scratch = Scratch::new();
    scratch.train().with("--quantize nf4").is_refused(&["--quantize", "--lora"]);
    let stored = || scratch.train().set("--model", quantised("model"));
    stored().is_refused(&["nf4", "add an adapter"]);
    stored().with("--lora 2 --quantize fp8").is_refused(&["nf4 already", "fp8"]);
    let gptq = scratch.copy("model");
    edit_json(&gptq.join("config.json"), json!({"quantization_config": {"quant_method": "gptq", "bits": 4}}));
    scratch.train().set("--model", gptq).with("--lora 2").is_refused(&["gptq", "NF4 or FP8"]);
}
