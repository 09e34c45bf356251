//! Hugging Face and PEFT folders, in and out.

use std::fs;
use std::path::Path;

use candle_core::DType;
use candle_core::safetensors::save;
use serde_json::{Map, json};

use crate::support::*;

const EMBEDDING: &str = "model.embed_tokens.weight";

fn edit_weights(file: &Path, edit: impl FnOnce(&mut Weights)) {
    let mut weights = load(file);
    edit(&mut weights);
    save(&weights, file).unwrap();
}

#[test]
fn a_result_continues_where_its_run_stopped() {
    let scratch = Scratch::new();
    let data = scratch.data(&uneven_lines(1));
    let train = || scratch.train().set("--data", &data).with("--lr 0.01 --steps 1");
    for (mode, flag) in [("", "--model"), ("--lora 2", "--adapter")] {
        let two_steps = train().with(mode).with("--steps 2").succeeds().column("loss");
        let result = train().with(mode).succeeds().result();
        assert_eq!(train().set(flag, result).succeeds().column("loss"), [two_steps[1]], "{flag}");
    }
}

#[test]
fn a_new_adapter_starts_as_the_base_and_is_saved_as_peft_saves_it() {
    let scratch = Scratch::new();
    let run = scratch.train().with("--lora 5").succeeds();
    assert_eq!(run.column("loss")[0], scratch.train().succeeds().column("loss")[0]);

    let (ours, theirs) = (load(run.weights_file()), load(tiny("adapter/adapter_model.safetensors")));
    assert!(distance(&ours, &theirs) > 0.0);
    let config = read_json(run.result().join("adapter_config.json"));
    assert_eq!([&config["r"], &config["lora_alpha"]], [5, 10]);
    assert_eq!(config["target_modules"], read_json(tiny("adapter/adapter_config.json"))["target_modules"]);
    assert_eq!(config["base_model_name_or_path"], tiny("model").canonicalize().unwrap().to_str().unwrap());
}

#[test]
fn flags_set_a_new_adapters_targets_alpha_and_dropout() {
    let scratch = Scratch::new();
    let run = |flags| scratch.train().with("--lora 4 --lora-targets v_proj,up_proj").with(flags).succeeds();
    let (plain, scaled, dropped) = (run(""), run("--lora-alpha 16"), run("--lora-dropout 0.25"));
    // B starts at zero, so only it has a gradient at first, and that grows with alpha.
    let norm = |run: &Run| run.column("grad_norm")[0];
    assert_close(&[norm(&scaled)], &[2.0 * norm(&plain)], |norm| norm * 1e-6, "norm");
    assert_ne!(norm(&dropped), norm(&plain));

    let saved = |run: &Run, key| read_json(run.result().join("adapter_config.json"))[key].take();
    assert_eq!([saved(&scaled, "lora_alpha"), saved(&dropped, "lora_dropout")], [json!(16), json!(0.25)]);
    assert_eq!(saved(&plain, "target_modules"), json!(["v_proj", "up_proj"]));
    let weights = load(plain.weights_file());
    assert!(
        weights.len() == 12 && weights.keys().all(|name| name.contains("v_proj") || name.contains("up_proj"))
    );
}

#[test]
fn each_family_trains_as_in_transformers_and_loads_again() {
    let scratch = Scratch::new();
    for family in ["qwen2", "qwen3", "mistral", "llama3"] {
        let model = tiny("../families").join(family);
        let ids = load(model.join("answers.safetensors"))["input_ids"].to_vec2::<i64>().unwrap();
        let data = scratch.data(&Vec::from_iter(ids.iter().map(|ids| json!({"input_ids": ids}))));
        let train = |model: &Path| {
            scratch
                .train()
                .set("--model", model)
                .set("--data", &data)
                .with("--batch-size 2 --lr 0.01 --no-shuffle")
        };
        let (run, want) =
            (train(&model).with("--ranks 2 --stages 2").succeeds(), read_json(model.join("results.json")));
        for field in ["loss", "grad_norm"] {
            assert_close(
                &run.column(field)[..1],
                &[want[field].as_f64().unwrap()],
                |want| want * 1e-5,
                family,
            );
        }
        let one_step = train(&model).with("--steps 1").succeeds().result();
        assert_eq!(
            train(&one_step).with("--lora 2").succeeds().column("loss")[0],
            run.column("loss")[1],
            "{family}"
        );
    }
}

#[test]
fn samples_may_pass_a_sliding_window() {
    let scratch = Scratch::new();
    let data = scratch.data(&[json!({"input_ids": vec![1; 30]})]);
    let run = scratch.train().set("--model", tiny("../families/mistral")).set("--data", &data).succeeds();
    assert_eq!(run.column("tokens"), [30.0; 2]);
}

/// The first release cut samples at the window unless it was told otherwise.
#[test]
fn a_run_that_cut_samples_at_the_window_resumes_with_the_same_bits() {
    let scratch = Scratch::new();
    let data = scratch.data(&[json!({"input_ids": Vec::from_iter((0..30).map(|at| at % 23))})]);
    let train =
        || scratch.train().set("--model", tiny("../families/mistral")).set("--data", &data).with("--resume");
    let unbroken = train().with("--seq-len 24 --steps 2").succeeds();
    let stopped = train().with("--seq-len 24 --steps 1 --save-every 1").succeeds();
    train().with("--steps 2").set("--out", &stopped.out).succeeds().assert_same_bits(&unbroken, "resumed");
}

#[test]
fn an_adapter_may_cover_some_linears_and_be_rank_stabilised() {
    let scratch = Scratch::new();
    let (partial, zeroed) = (scratch.copy("adapter"), scratch.copy("adapter"));
    let is_kept = |name: &str| name.contains("v_proj") || name.contains("layers.1.mlp.up_proj");
    edit_weights(&partial.join("adapter_model.safetensors"), |weights| {
        weights.retain(|name, _| is_kept(name))
    });
    edit_weights(&zeroed.join("adapter_model.safetensors"), |weights| {
        weights
            .iter_mut()
            .filter(|(name, _)| !is_kept(name))
            .for_each(|(_, weight)| *weight = weight.zeros_like().unwrap());
    });
    let config = read_json(partial.join("adapter_config.json"));
    let alpha = config["lora_alpha"].as_f64().unwrap() / config["r"].as_f64().unwrap().sqrt();
    let changes =
        json!({"target_modules": ["v_proj", "1.mlp.up_proj"], "use_rslora": true, "lora_alpha": alpha});
    edit_json(&partial.join("adapter_config.json"), changes);

    let loss =
        |adapter| scratch.train().set("--adapter", adapter).with("--steps 1").succeeds().column("loss");
    assert_close(&loss(partial), &loss(zeroed), |_| 2e-6, "loss");
}

#[test]
fn adapter_dropout_applies_and_is_the_same_on_any_layout() {
    let scratch = Scratch::new();
    let adapter = scratch.copy("adapter");
    let run = |flags| {
        scratch
            .train()
            .set("--adapter", &adapter)
            .with("--batch-size 2 --micro-batch 1")
            .with(flags)
            .succeeds()
    };
    let without = run("").column("loss");
    edit_json(&adapter.join("adapter_config.json"), json!({"lora_dropout": 0.3}));
    let with = run("");
    assert_ne!(with.column("loss")[0], without[0]);
    run("--ranks 2 --recompute").assert_same_bits(&with, "dropout");
}

#[test]
fn weights_may_be_split_over_several_files() {
    let scratch = Scratch::new();
    let model = scratch.copy("model");
    let (mut parts, mut places) = ([Weights::new(), Weights::new()], Map::new());
    for (at, (name, weight)) in load(model.join("model.safetensors")).into_iter().enumerate() {
        places.insert(name.clone(), json!(format!("part-{}.safetensors", at % 2)));
        parts[at % 2].insert(name, weight);
    }
    (0..2).for_each(|at| save(&parts[at], model.join(format!("part-{at}.safetensors"))).unwrap());
    fs::remove_file(model.join("model.safetensors")).unwrap();
    fs::write(model.join("model.safetensors.index.json"), json!({"weight_map": places}).to_string()).unwrap();

    let train = || scratch.train().with("--ranks 2");
    train().set("--model", &model).succeeds().assert_same_bits(&train().succeeds(), "split");
    fs::remove_file(model.join("part-1.safetensors")).unwrap();
    train().set("--model", &model).is_refused(&["part-1.safetensors"]);
}

#[test]
fn an_untied_head_trains_apart_and_the_padding_row_stays_still() {
    let scratch = Scratch::new();
    let model = scratch.copy("model");
    edit_weights(&model.join("model.safetensors"), |weights| {
        weights.insert("lm_head.weight".to_owned(), weights[EMBEDDING].clone());
    });
    scratch.train().set("--model", &model).succeeds();
    edit_json(&model.join("config.json"), json!({"tie_word_embeddings": false, "pad_token_id": 2}));
    let train = || scratch.train().set("--data", scratch.data(&[json!({"input_ids": [1, 2, 3, 4]})]));
    let run = train().set("--model", &model).succeeds();
    assert_eq!(run.column("loss")[0], train().succeeds().column("loss")[0]);

    let (before, after) = (load(model.join("model.safetensors")), load(run.weights_file()));
    let moved =
        |name: &str, row| values(&before[name].get(row).unwrap()) != values(&after[name].get(row).unwrap());
    assert_eq!([1, 2, 3, 9].map(|row| moved(EMBEDDING, row)), [true, false, true, false]);
    assert!(moved("lm_head.weight", 2) && moved("lm_head.weight", 9));

    edit_json(&run.result().join("config.json"), json!({"tie_word_embeddings": true}));
    train().set("--model", run.result()).is_refused(&["tie_word_embeddings", "lm_head.weight"]);
}

#[test]
fn the_base_has_its_files_dtype_unless_a_config_says_otherwise() {
    let scratch = Scratch::new();
    let model = scratch.copy("model");
    edit_weights(&model.join("model.safetensors"), |weights| {
        weights.values_mut().for_each(|weight| *weight = weight.to_dtype(DType::BF16).unwrap());
    });
    let config = |json| scratch.file("config.json", json);
    let train = || scratch.train().set("--model", &model);
    for (train, dtype, name) in [
        (train(), DType::BF16, "bfloat16"),
        (train().set("--config", config("{}")), DType::F32, "float32"),
        (train().set("--config", config(r#"{"fp16": {"enabled": true}}"#)), DType::F16, "float16"),
        (train().with("--precision fp32"), DType::F32, "float32"),
    ] {
        let run = train.succeeds();
        assert!(load(run.weights_file()).values().all(|weight| weight.dtype() == dtype), "{name}");
        assert_eq!(read_json(run.result().join("config.json"))["dtype"], name);
        for file in ["tokenizer.json", "tokenizer_config.json", "generation_config.json"] {
            assert_eq!(fs::read(run.result().join(file)).unwrap(), fs::read(model.join(file)).unwrap());
        }
    }
}

#[test]
fn weights_that_the_settings_do_not_account_for_are_refused() {
    let scratch = Scratch::new();
    let model = scratch.copy("model");
    edit_json(&model.join("config.json"), json!({"num_hidden_layers": 1}));
    scratch.train().set("--model", model).is_refused(&["model.layers.", "config.json"]);

    let adapter = scratch.copy("adapter");
    edit_json(&adapter.join("adapter_config.json"), json!({"target_modules": ["q_proj"]}));
    scratch.train().set("--adapter", adapter).is_refused(&["lora_A", "adapter_config.json"]);
}

#[test]
fn saved_modules_train_beside_an_adapter_on_any_layout_and_are_exported_and_merged() {
    let scratch = Scratch::new();
    let train = || scratch.train().with("--seq-len 8 --lr 0.01 --batch-size 2 --no-shuffle --precision bf16");
    let adapted =
        || train().with("--lora 2 --lora-targets .*\\.[01]\\..*q_proj --modules-to-save lm_head,norm");
    let run = adapted().with("--save-every 1").succeeds();
    adapted().with("--ranks 2 --stages 2").succeeds().assert_same_bits(&run, "pipeline");
    assert_eq!(load(run.weights_file()).len(), 2 * 2 + 3);

    let export = |flags: &[&str]| {
        crate::export::export(&scratch, &run.out, &Vec::from_iter(flags.iter().map(AsRef::as_ref)))
            .succeeded()
            .out
    };
    let exported = load(export(&[]).join("adapter_model.safetensors"));
    assert_eq!(distance(&exported, &load(run.weights_file())), 0.0);
    let merged = load(export(&["--merge"]).join("model.safetensors"));
    assert_eq!(values(&merged[EMBEDDING]), values(&exported["base_model.model.lm_head.weight"]));
    assert!(!merged.contains_key("lm_head.weight"));

    let settings = scratch.file("lora.json", json!({"r": 2, "rank_pattern": {"v_proj": 3}}).to_string());
    let weights = load(train().set("--lora-config", settings).succeeds().weights_file());
    let rank = |linear| {
        weights[&format!("base_model.model.model.layers.0.self_attn.{linear}.lora_A.weight")].dims()[0]
    };
    assert_eq!([rank("q_proj"), rank("v_proj"), weights.len()], [2, 3, 12]);
    train().with("--lora 2 --modules-to-save embeddings").is_refused(&["embeddings", "modules_to_save"]);
}
