//! What a data file's lines mean.

use std::path::Path;

use serde_json::{Value, json};

use crate::support::*;

fn one_epoch(scratch: &Scratch, data: &Path, flags: &'static str) -> Run {
    scratch
        .train()
        .set("--data", data)
        .without("--steps")
        .with("--no-shuffle --lr 0.01")
        .with(flags)
        .succeeds()
}

fn length(line: &Value) -> usize {
    line["input_ids"].as_array().unwrap().len()
}

#[test]
fn a_steps_loss_is_the_mean_over_its_labelled_tokens_whatever_the_padding() {
    let scratch = Scratch::new();
    let mut lines = uneven_lines(5);
    let data = scratch.data(&lines);
    let each = one_epoch(&scratch, &data, "--lr 0").column("loss");
    let predictions = |line: &Value| {
        let labels = line.get("labels").unwrap_or(&line["input_ids"]).as_array().unwrap();
        labels[1..].iter().filter(|label| **label != -100).count() as f64
    };
    let sum: f64 = lines.iter().zip(&each).map(|(line, loss)| predictions(line) * loss).sum();
    let want = sum / lines.iter().map(predictions).sum::<f64>();

    // These two have nothing to predict, and so count for nothing.
    lines.extend([json!({"input_ids": []}), json!({"input_ids": [7]})]);
    let data = scratch.data(&lines);
    let unpadded = one_epoch(&scratch, &data, "--accumulation 7");
    let padded = one_epoch(&scratch, &data, "--micro-batch 4 --ranks 3");
    for run in [&unpadded, &padded] {
        assert_close(&run.column("loss"), &[want], |_| 2e-6, "loss");
        assert_eq!(run.column("tokens"), [lines.iter().map(length).sum::<usize>() as f64]);
    }
    assert_close(&padded.column("grad_norm"), &unpadded.column("grad_norm"), |norm| norm * 2e-5, "norm");
}

#[test]
fn a_step_with_nothing_to_predict_changes_nothing() {
    let scratch = Scratch::new();
    let line = json!({"input_ids": [1, 2, 3]});
    let alone = one_epoch(&scratch, &scratch.data(std::slice::from_ref(&line)), "");
    let run =
        one_epoch(&scratch, &scratch.data(&[json!({"input_ids": [4, 5], "labels": [4, -100]}), line]), "");
    assert_eq!(read_lines(run.out.join("metrics.jsonl")).len(), 2);
    assert_eq!(distance(&load(run.weights_file()), &load(alone.weights_file())), 0.0);
}

#[test]
fn text_and_untidy_files_train_as_the_plain_tokens_do() {
    let scratch = Scratch::new();
    let cases = read_json(tiny("tokenizer_cases.json"));
    let lines =
        |line: &dyn Fn(&Value) -> Value| cases.as_array().unwrap().iter().map(line).collect::<Vec<_>>();
    let run = |data: &Path| one_epoch(&scratch, data, "--micro-batch 2");
    let plain = run(&scratch.data(&lines(&|case| json!({"input_ids": case["ids"]}))));

    let text = lines(&|case| json!({"id": {"nested": [1]}, "text": case["text"], "labels": null}));
    let untidy = text.iter().map(Value::to_string).collect::<Vec<_>>().join(" \r\n\r\n");
    run(&scratch.file("untidy.jsonl", format!("\u{feff}{untidy}"))).assert_same_bits(&plain, "text");

    let padded = lines(&|case| {
        let ids = case["ids"].as_array().unwrap();
        let pad = |inner: Vec<Value>| [vec![json!(0.0); 2], inner, vec![json!(0)]].concat();
        json!({"input_ids": pad(ids.clone()), "attention_mask": pad(vec![json!(1); ids.len()])})
    });
    run(&scratch.data(&padded)).assert_same_bits(&plain, "padded in advance");
}

#[test]
fn long_samples_are_cut_and_counted() {
    let scratch = Scratch::new();
    let data = |lengths: [i64; 4]| {
        scratch.data(&lengths.map(|length| json!({"input_ids": Vec::from_iter(0..length)})))
    };
    let cut = one_epoch(&scratch, &data([9, 30, 8, 12]), "--seq-len 8 --ranks 2");
    assert!(cut.log.contains("3 of 4 samples were cut to 8 tokens"), "{}", cut.log);
    let whole = one_epoch(&scratch, &data([8; 4]), "--seq-len 8 --ranks 2");
    assert!(!whole.log.contains("were cut"), "{}", whole.log);
    cut.assert_same_bits(&whole, "cut");
}

#[test]
fn the_seed_decides_the_order() {
    let scratch = Scratch::new();
    let losses = |flags| scratch.train().with(flags).succeeds().column("loss");
    let first = losses("--seed 1");
    assert!(first == losses("--seed 1") && first != losses("--seed 2") && first != losses("--no-shuffle"));
}

#[test]
fn the_loss_falls_on_the_shipped_text() {
    let scratch = Scratch::new();
    let data = Path::new(env!("CARGO_MANIFEST_DIR")).join("crates/cli/data/sample.jsonl");
    let run = scratch
        .train()
        .set("--data", data)
        .with("--ranks 2 --lora 4 --lr 0.01 --steps 10 --seq-len 48")
        .succeeds();
    let (losses, metrics) = (run.column("loss"), read_lines(run.out.join("metrics.jsonl")));
    assert!(losses[9] < losses[0] - 0.5, "{losses:?}");
    assert!(run.log.contains("step 1/10: loss") && run.log.contains("step 10/10: loss"), "{}", run.log);

    let fields: Vec<_> = metrics[9].as_object().unwrap().keys().collect();
    assert_eq!(fields, ["step", "loss", "grad_norm", "lr", "loss_scale", "skipped", "tokens", "seconds"]);
    let want = json!({"step": 10, "lr": 0.01, "loss_scale": 1.0, "skipped": false, "tokens": 96});
    want.as_object().unwrap().iter().for_each(|(field, value)| assert_eq!(&metrics[9][field], value));
}
