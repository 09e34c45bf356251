//! Bad input ends a job of several ranks with status 2 and one message, and leaves nothing behind.

use std::fs;

use serde_json::json;

use crate::support::*;

fn train(scratch: &Scratch) -> Train {
    scratch.train().with("--ranks 2")
}

#[test]
fn missing_and_damaged_model_files() {
    let scratch = Scratch::new();
    train(&scratch).set("--model", scratch.fresh("absent")).is_refused(&["absent", "folder"]);
    for name in ["model.safetensors", "config.json", "tokenizer.json"] {
        let (model, data) = (scratch.copy("model"), scratch.data(&[json!({"text": "abc"})]));
        let train = train(&scratch).set("--model", &model).set("--data", data);
        let bytes = fs::read(model.join(name)).unwrap();
        for kept in [bytes.len() - 4, 100, 0] {
            fs::write(model.join(name), &bytes[..kept]).unwrap();
            train.is_refused(&[name]);
        }
        fs::remove_file(model.join(name)).unwrap();
        train.is_refused(&[name]);
    }
}

#[test]
fn unsupported_and_wrong_model_settings() {
    let scratch = Scratch::new();
    for (changes, word) in [
        (json!({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}), "gpt2"),
        (json!({"architectures": ["LlamaForSequenceClassification"]}), "LlamaForSequenceClassification"),
        (json!({"rope_scaling": {"rope_type": "llama3", "factor": 8.0}}), "rope_scaling"),
        (json!({"rope_parameters": {"rope_type": "longrope", "rope_theta": 1e4}}), "longrope"),
        (json!({"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4}}), "rope_parameters.factor"),
        (json!({"rope_parameters": {"rope_type": "default", "mrope_section": [2, 2]}}), "mrope_section"),
        (
            json!({"partial_rotary_factor": 0.5, "rope_scaling": {"type": "linear", "factor": 2.0}}),
            "partial_rotary_factor",
        ),
        (json!({"layer_types": ["linear_attention"]}), "linear_attention"),
        (json!({"model_type": "qwen3_moe"}), "qwen3_moe"),
        (json!({"model_type": "qwen2", "architectures": null}), "q_proj.bias"),
        (json!({"quantization_config": {"bits": 4}}), "quantization_config"),
        (json!({"attention_bias": true}), "attention_bias"),
        (json!({"attention_dropout": 0.1}), "attention_dropout"),
        (json!({"hidden_act": "gelu"}), "hidden_act"),
        (json!({"num_attention_heads": 0}), "num_attention_heads"),
        (json!({"hidden_size": "wide"}), "hidden_size"),
        (json!({"intermediate_size": 2_000_000}), "mlp.gate_proj.weight"),
        (json!({"num_hidden_layers": 2_000_000}), "model.layers."),
        (json!({"tie_word_embeddings": false}), "lm_head.weight"),
    ] {
        let model = scratch.copy("model");
        edit_json(&model.join("config.json"), changes);
        train(&scratch).set("--model", model).is_refused(&[word]);
    }
}

#[test]
fn unsupported_and_wrong_adapter_settings() {
    let scratch = Scratch::new();
    for (changes, word) in [
        (json!({"use_dora": true}), "use_dora"),
        (json!({"peft_type": "IA3"}), "IA3"),
        (json!({"modules_to_save": ["lm_head"]}), "modules_to_save"),
        (json!({"target_modules": ["q_proj", "lm_head"]}), "target_modules"),
        (json!({"init_lora_weights": "pissa"}), "pissa"),
        (json!({"a_later_invention": {"size": 1}}), "a_later_invention"),
        (json!({"r": 64}), "lora_A"),
    ] {
        let adapter = scratch.copy("adapter");
        edit_json(&adapter.join("adapter_config.json"), changes);
        train(&scratch).set("--adapter", adapter).is_refused(&[word]);
    }
}

#[test]
fn a_bad_data_line_is_named_even_if_no_step_would_reach_it() {
    let scratch = Scratch::new();
    let good = "{\"input_ids\": [1, 2]}\n".repeat(7) + "\n";
    for (line, word) in [
        (&br#"{"input_ids": [1, 2"#[..], "column"),
        (br#"{"input_ids": [1, 100000]}"#, "token 100000 is outside"),
        (br#"{"input_ids": [1, -1]}"#, "token -1 is outside"),
        (br#"{"input_ids": [1, 2.5]}"#, "2.5"),
        (br#"{"input_ids": [1, 2], "labels": [1, -1]}"#, "label -1"),
        (br#"{"input_ids": [1, 2], "labels": [1]}"#, "`labels` has 1"),
        (br#"{"input_ids": [1, 2, 3], "attention_mask": [1, 0, 1]}"#, "attention_mask"),
        (br#"{"input_ids": [1, "2"]}"#, "\"2\" is not a token"),
        (br#"{"input_ids": [1, 2], "labels": [NaN, 2]}"#, "`labels`: null is not a token"),
        (br#"{"txet": "a"}"#, "neither `text` nor `input_ids`"),
        (br#"{"messages": [{"role": "user", "content": "a"}]}"#, "need a chat template"),
        (br#"{"prompt": "a", "completion": ["b"]}"#, "not an object with `role`"),
        (&[&br#"{"a": "#[..], &[b'['; 100_000]].concat(), "nested more than 64"),
        (br#"["a"]"#, "not a JSON object"),
        (b"{\"text\": \"caf\xe9\"}", "UTF-8"),
    ] {
        let data = scratch.file("data.jsonl", [good.as_bytes(), line].concat());
        train(&scratch).set("--data", data).with("--no-shuffle").is_refused(&["line 9", word]);
    }
}

#[test]
fn data_with_nothing_to_train_on() {
    let scratch = Scratch::new();
    train(&scratch).set("--data", scratch.fresh("absent")).is_refused(&["absent"]);
    train(&scratch).set("--eval-data", scratch.file("held-out", "{}")).is_refused(&["held-out, line 1"]);
    train(&scratch).set("--data", tiny("model")).is_refused(&["not a regular file"]);
    train(&scratch).set("--data", scratch.file("blank", "\n \n")).is_refused(&["no samples"]);
    train(&scratch)
        .set("--data", scratch.data(&[json!({"input_ids": [1]})]))
        .is_refused(&["nothing to learn"]);
}

#[test]
fn bad_configs_and_flags() {
    let scratch = Scratch::new();
    let config = |text| train(&scratch).set("--config", scratch.file("ds.json", text));
    config("{\n\"fp16\": {").is_refused(&["ds.json", "line 2"]);
    config(r#"{"optimizer": {"type": "Lamb"}}"#).is_refused(&["Lamb"]);
    config(r#"{"optimizer": {"params": {"lr": 0.5}}}"#).with("--lr 0.25").is_refused(&["0.5", "0.25"]);
    train(&scratch).with("--lora 2").set("--adapter", tiny("adapter")).is_refused(&["--lora", "--adapter"]);
    train(&scratch).with("--lora-dropout 0.1").set("--adapter", tiny("adapter")).is_refused(&["--adapter"]);
    train(&scratch).without("--steps").with("--epochs 0").is_refused(&["--epochs"]);
    for flags in [
        "--ranks 0",
        "--ranks 100000",
        "--lora 0",
        "--lora 99999999999",
        "--lora 2 --lora-alpha nan",
        "--lora 2 --lora-dropout 1",
        "--lora 2 --lora-targets q_proj,lm_head",
        "--lora-alpha 8",
        "--eval-every 1",
        "--epochs 1 --steps 1",
        "--steps 0",
        "--seq-len 1",
        "--lr nan",
        "--timeout 0",
    ] {
        train(&scratch).with(flags).is_refused(&[]);
    }
}

#[test]
fn devices_and_transports_that_cannot_be_had() {
    let scratch = Scratch::new();
    train(&scratch).with("--transport nccl").is_refused(&["--device cuda"]);
    train(&scratch).with("--transport mpi").is_refused(&["mpirun"]);
    if cfg!(not(feature = "cuda")) {
        train(&scratch).with("--device cuda").is_refused(&["--features cuda"]);
    }
}

#[test]
fn keys_without_effect_are_noted_once() {
    let scratch = Scratch::new();
    let config =
        scratch.file("ds.json", r#"{"train_batch_size": 2, "zero_optimization": {"overlap_comm": true}}"#);
    let run = train(&scratch).set("--config", config).succeeds();
    assert_eq!(run.log.matches("zero_optimization.overlap_comm").count(), 1, "{}", run.log);
}
