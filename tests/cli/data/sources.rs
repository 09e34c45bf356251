//! The flags that choose the data, `zero data`, and what the data adds to a run's result.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

use super::tokens;
use crate::support::*;

/// What `zero data` prints.
fn shown(data: &Path, flags: &str) -> String {
    let mut command = Command::new(env!("CARGO_BIN_EXE_zero"));
    command.arg("data").arg("--model").arg(tiny("model")).arg("--data").arg(data).args(flags.split(' '));
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn zero_data_shows_the_tokens_that_train_and_counts_them() {
    let scratch = Scratch::new();
    let data = scratch
        .data(&["é?", "\u{1b}[2J", "too long a one"].map(|q| json!({"prompt": q, "completion": "no"})));
    let text = shown(&data, "--seq-len 8 --show 2");
    let want = "sample 1: 6 tokens, 3 «learned»\né?«no</s>»\n\nsample 2: 7 tokens, 3 «learned»\n\\u{1b}[2J«no</s>»\n\n\
                training: 3 samples, 21 tokens, 6 learned; the longest has 8, 1 cut to 8, 1 with nothing to learn\n";
    assert_eq!(text, want);

    let report: Value = serde_json::from_str(&shown(&data, "--seq-len 8 --json")).unwrap();
    assert_eq!(report["shown"][0]["labels"], tokens(&["é?", "no$"])["labels"]);
    let run = |data| {
        scratch.train().set("--data", data).with("--lora 2 --seq-len 8 --batch-size 3 --steps 1").succeeds()
    };
    let from_words = run(data);
    from_words.assert_same_bits(&run(scratch.data(report["shown"].as_array().unwrap())), "shown");
    assert_eq!(from_words.column("tokens"), [report["tokens"].as_f64().unwrap()]);
}

#[test]
fn several_files_with_mapped_columns_and_a_held_out_fraction_resume_only_as_they_were() {
    let scratch = Scratch::new();
    let files = [
        scratch.file("a.csv", "Q,A\na,1\nbb,2\n"),
        scratch.data(&[json!({"Q": "ccc", "A": 3}), json!({"text": "dddddd"})]),
    ];
    let train =
        scratch.train().without("--data").with("--lora 2 --batch-size 3 --steps 1 --resume --ranks 1");
    let run = |flags: &str| train.run_as(train.command().arg("--data").args(&files).args(flags.split(' ')));
    run("--eval-fraction 0.25").failed(2, &["its fields are `Q`, `A`", "--columns"]);
    let first = run("--eval-fraction 0.25 --columns prompt=Q,completion=A").succeeded();
    let held_out = read_lines(first.out.join("eval.jsonl")).pop().unwrap()["tokens"].as_f64().unwrap();
    assert_eq!(first.column("tokens")[0] + held_out, f64::from(3 + 4 + 5 + 6));

    run("--eval-fraction 0.25 --columns completion=A,prompt=Q").succeeded();
    run("--eval-fraction 0.25 --columns prompt=A,completion=Q").failed(2, &["--columns has changed"]);
    run("--columns prompt=Q,completion=A").failed(2, &["--eval-fraction has changed"]);
}

#[test]
fn the_result_has_the_given_template_and_stops_where_its_answers_end() {
    let scratch = Scratch::new();
    let source = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<pad>{% endfor %}";
    let template = scratch.file("own.jinja", source);
    let train = scratch.train().set("--data", scratch.data(&[json!({"instruction": "q", "output": "x"})]));
    let train = train.set("--chat-template", &template).with("--lora 2 --steps 1 --resume");
    let run = train.succeeds().said("answers end in <pad> (258)");
    assert_eq!(run.column("tokens"), [8.0]);
    assert_eq!(fs::read_to_string(run.result().join("chat_template.jinja")).unwrap(), source);
    assert_eq!(read_json(run.result().join("generation_config.json"))["eos_token_id"], json!([257, 258]));
    fs::write(&template, source.replace(':', "=")).unwrap();
    train.run().failed(2, &["--chat-template has changed"]);
}
