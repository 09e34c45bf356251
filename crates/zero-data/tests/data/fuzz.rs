//! Damaged files are read or refused with their name, and never panic. `ZERO_FUZZ_ITERATIONS` tries more of them.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::{env, fs};

use fastrand::Rng;
use serde_json::{Value, json};
use zero_data::{Dataset, Encoder, Options};

use crate::support::*;

const SEQ_LEN: usize = 64;

/// A sample of each format.
fn originals() -> Vec<Value> {
    let mut all = vec![
        json!({"input_ids": [0, 5, 6.0], "labels": [-100, 5, 6], "attention_mask": [0, 1, 1]}),
        json!({"text": "naïve \"梯度\"\n", "id": {"a": [[]]}}),
        json!({"prompt": "q:", "completion": " x"}),
        json!({"prompt": [{"from": "human", "value": [{"text": "q"}]}], "completion": "x", "tools": "[]"}),
        json!({"instruction": "q", "input": "i", "output": 42, "system": "s", "history": [["a", "b"]]}),
        json!({"messages": [turn("user", "q"), turn("tool_call", r#"{"name": "f", "arguments": "{}"}"#)],
               "tools": [{"name": "f"}], "documents": [{"text": "d"}], "chat_template_kwargs": {"a": 1}}),
    ];
    let reference = recorded_json("answers.json");
    all.extend(reference["conversations"].as_array().unwrap().iter().cloned());
    all
}

/// Replaces, repeats or removes one value, so that the result is still JSON.
fn mutate_value(value: &mut Value, rng: &mut Rng) {
    let descends = rng.u8(..5) > 0;
    match value {
        Value::Object(fields) if descends && !fields.is_empty() => {
            let at = rng.usize(..fields.len());
            mutate_value(fields.values_mut().nth(at).unwrap(), rng);
        }
        Value::Array(items) if descends && !items.is_empty() => {
            let at = rng.usize(..items.len());
            match rng.u8(..6) {
                0 => drop(items.remove(at)),
                1 => items.insert(rng.usize(..=at), items[at].clone()),
                _ => mutate_value(&mut items[at], rng),
            }
        }
        _ => {
            let others = json!([
                null,
                true,
                0,
                -1,
                1e300,
                u64::MAX,
                [],
                {},
                [[]],
                [{}],
                "",
                " ",
                "\n",
                "é",
                "🦀è",
                "user",
                "assistant",
                "system",
                "tool",
                "</think>",
                "</s>",
                "<|im_start|>assistant\n",
                "\u{fdd0}generation\u{fdd0}",
                "<think>",
                "tool_call",
                "< >"
            ]);
            *value = rng.choice(others.as_array().unwrap()).unwrap().clone();
        }
    }
}

fn mutate_bytes(bytes: &mut Vec<u8>, rng: &mut Rng) {
    const PIECES: [&str; 12] = ["{", "}", "[", "]", "\"", "\\", ",", "\n", "\r", "\0", "\u{feff}", "\\ud800"];
    let start = rng.usize(..=bytes.len());
    let range = start..(start + rng.usize(..8)).min(bytes.len());
    let piece = match rng.u8(..5) {
        0 => return bytes.truncate(start),
        1 => vec![rng.u8(..)],
        2 => bytes[range.clone()].repeat(rng.usize(..100)),
        _ => rng.choice(PIECES).unwrap().into(),
    };
    bytes.splice(range, piece);
}

fn damaged(originals: &[Value], rng: &mut Rng) -> (&'static str, Vec<u8>) {
    let mut samples: Vec<_> = (0..rng.usize(1..3)).map(|_| rng.choice(originals).unwrap().clone()).collect();
    (0..rng.usize(..3)).for_each(|_| mutate_value(&mut samples[0], rng));
    let lines: String = samples.iter().map(|sample| format!("{sample}\n")).collect();
    let (name, mut bytes) = match rng.u8(..9) {
        0 => ("data.json", format!("{:#}", Value::from(samples)).into()),
        1 => ("data.txt", "one\r\n\n梯度 two\n".into()),
        2 => ("data.csv", "prompt,completion\r\n\"a,\n\"\"b\",梯度\r\nq,x".into()),
        3 => ("data.parquet", fs::read(reference("rows.parquet")).unwrap()),
        4 => ("data.jsonl.zst", zstd::encode_all(lines.as_bytes(), 1).unwrap()),
        _ => ("data.jsonl", lines.into_bytes()),
    };
    (0..rng.usize(..4).saturating_sub(1)).for_each(|_| mutate_bytes(&mut bytes, rng));
    (name, bytes)
}

/// Whether the file is accepted. If it is, no sample may fail later, in the middle of a run.
fn read(path: &Path, encoder: &Encoder) -> bool {
    match Dataset::open(&[path], &Options::new(), encoder) {
        Ok(data) => (0..data.len()).for_each(|at| assert!(data.sample(at).unwrap().ids().len() <= SEQ_LEN)),
        Err(error) => {
            assert!(error.to_string().starts_with(path.to_str().unwrap()), "{error:#}");
            return false;
        }
    }
    true
}

#[test]
fn damaged_files_are_read_or_refused() {
    let cases: u64 = env::var("ZERO_FUZZ_ITERATIONS").map_or(500, |cases| cases.parse().unwrap());
    let templates =
        [Value::Null, recorded("smollm2.jinja").into(), unmarked("qwen3").into(), unmarked("mistral").into()];
    let (models, originals) = (templates.map(Model::new), originals());
    let encoders = models.each_ref().map(|model| Encoder::new(model.path(), 1000, SEQ_LEN));
    let is_accepted = |&seed: &u64| {
        let mut rng = Rng::with_seed(seed);
        let (name, bytes) = damaged(&originals, &mut rng);
        let path = models[0].path().join(name);
        fs::write(&path, &bytes).unwrap();
        let outcome = catch_unwind(AssertUnwindSafe(|| read(&path, rng.choice(&encoders).unwrap())));
        outcome.unwrap_or_else(|_| panic!("seed {seed}, {name}: {}", bytes.escape_ascii()))
    };
    let accepted = (0..cases).filter(is_accepted).count() as u64;
    assert!((cases / 10..cases * 9 / 10).contains(&accepted), "{accepted} of {cases} were accepted");
}
