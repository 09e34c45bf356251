//! What a data file's lines mean.

mod sources;

use std::fs;
use std::path::Path;
use std::time::Instant;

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
fn a_cut_that_leaves_nothing_to_predict_is_counted_apart() {
    let scratch = Scratch::new();
    let data =
        scratch.data(&["a long prompt", "q", "1234567"].map(|q| json!({"prompt": q, "completion": "yes"})));
    let run = one_epoch(&scratch, &data, "--seq-len 8").said("step 1 is the first to cut");
    run.said("2 of 3 samples were cut to 8 tokens, which left 1 with nothing to predict");
}

/// A line of tokens from pieces of text, of which every second is learned. `$` is the end-of-text token.
fn tokens(pieces: &[&str]) -> Value {
    let token = |byte| if byte == b'$' { 257 } else { i64::from(byte) };
    let pairs = pieces.iter().enumerate().flat_map(|(at, piece)| {
        piece.bytes().map(token).map(move |id| (id, if at % 2 == 1 { id } else { -100 }))
    });
    let (ids, labels): (Vec<_>, Vec<_>) = pairs.unzip();
    json!({"input_ids": ids, "labels": labels})
}

#[test]
fn each_format_trains_as_the_tokens_that_it_stands_for() {
    let scratch = Scratch::new();
    let model = scratch.copy("model");
    let template = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ eos_token }}{% endfor %}";
    edit_json(&model.join("tokenizer_config.json"), json!({"chat_template": template}));
    let run = |data| {
        let train = scratch.train().set("--model", &model).set("--data", data);
        train.with("--no-shuffle --ranks 2 --lora 2").succeeds()
    };
    let turns = |turns: &[(&str, &str)]| -> Value {
        turns.iter().map(|(role, content)| json!({"role": role, "content": content})).collect()
    };
    let chat = [("system", "s"), ("user", "سؤال"), ("assistant", "答"), ("user", "?"), ("assistant", "🦀")];
    let words = json!([
        {"messages": turns(&chat), "source": {"id": 1}},
        {"prompt": "2+2=", "completion": "4"},
        {"instruction": "Add.", "input": "", "output": "5"},
        {"messages": turns(&chat[..2])},
    ]);
    let want = run(scratch.data(&[
        tokens(&["s:s$u:سؤال$a:", "答$", "u:?$a:", "🦀$"]),
        tokens(&["2+2=", "4$"]),
        tokens(&["u:Add.$a:", "5$"]),
        tokens(&["s:s$u:سؤال$"]),
    ]));
    let array = format!("\u{feff}{words:#}\n\n").replace('\n', "\r\n");
    for data in [scratch.data(words.as_array().unwrap()), scratch.file("array.json", array)] {
        run(data).said("1 of 4 samples in").assert_same_bits(&want, "words");
    }

    let want = run(scratch.data(&[tokens(&["", "[1] नमस्ते"]), tokens(&["", " {b}"])]));
    run(scratch.file("a.txt", "\u{feff}[1] नमस्ते\r\n\r\n {b}")).assert_same_bits(&want, "plain text");
}

#[test]
fn the_end_token_comes_from_the_models_config_or_is_missed_aloud() {
    const WARNING: &str = "will not learn to stop";
    let scratch = Scratch::new();
    let model = scratch.copy("model");
    let template = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ eos_token }}{% endfor %}";
    edit_json(&model.join("tokenizer_config.json"), json!({"eos_token": null, "chat_template": template}));
    let run = |line: &Value| {
        let train =
            scratch.train().set("--model", &model).set("--data", scratch.data(std::slice::from_ref(line)));
        train.with("--steps 1 --ranks 2 --lora 2").succeeds()
    };
    let lines = [json!({"prompt": "u:q", "completion": "4"}), json!({"instruction": "q", "output": "4"})];
    let wanted = [["u:q", "4$"], ["u:q$a:", "4$"]];
    for ((line, want), id) in lines.iter().zip(wanted).zip([json!(257), json!([257, 258])]) {
        edit_json(&model.join("config.json"), json!({"eos_token_id": id}));
        let got = run(line);
        got.assert_same_bits(&run(&tokens(&want)), "by id");
        assert!(!got.log.contains(WARNING), "{}", got.log);
    }

    edit_json(&model.join("config.json"), json!({"eos_token_id": null}));
    lines.iter().for_each(|line| drop(run(line).said(WARNING)));
    assert!(!run(&json!({"text": "needs none"})).log.contains(WARNING));
}

#[test]
fn a_token_that_the_model_lacks_is_found_before_training() {
    let scratch = Scratch::new();
    let model = scratch.copy("model");
    let mut added = read_json(model.join("tokenizer.json"))["added_tokens"].as_array().unwrap().clone();
    added.push(added[0].clone());
    let spare = added.last_mut().unwrap();
    (spare["id"], spare["content"]) = (json!(259), json!("<spare>"));
    edit_json(&model.join("tokenizer.json"), json!({"added_tokens": added}));
    let train = |last| {
        let data = scratch.data(&[json!({"text": "known"}), last]);
        scratch.train().set("--model", &model).set("--data", data).with("--no-shuffle --lora 2")
    };
    train(json!({"text": "known too"})).succeeds();
    for line in [json!({"text": "a <spare>"}), json!({"prompt": "<spare>", "completion": "a"})] {
        train(line).is_refused(&["line 2", "token 259 is outside"]);
    }
}

#[test]
fn a_run_does_not_resume_under_another_chat_template() {
    let scratch = Scratch::new();
    let (model, source) = (scratch.copy("model"), "{% for m in messages %}>{{ m.content }}{% endfor %}");
    let template = model.join("chat_template.jinja");
    fs::write(&template, source).unwrap();
    let data = scratch.data(&[json!({"instruction": "q", "output": "yes"})]);
    let train = scratch.train().set("--model", &model).set("--data", data).with("--lora 2 --resume");
    train.succeeds();
    fs::write(&template, source.replace('>', ":")).unwrap();
    train.run().failed(2, &["chat template has changed"]);
    fs::remove_file(&template).unwrap();
    train.run().failed(2, &["chat template has changed"]);
}

#[test]
fn epochs_set_the_last_step() {
    let scratch = Scratch::new();
    let train =
        || scratch.train().set("--data", scratch.data(&uneven_lines(5))).with("--lora 2 --batch-size 2");
    let by_epochs = train().without("--steps").with("--epochs 2.1").succeeds();
    by_epochs.assert_same_bits(&train().with("--steps 7").succeeds(), "epochs");
    let tokens = by_epochs.column("tokens");
    assert!(
        tokens[..3] != tokens[3..6] && tokens[..3].iter().sum::<f64>() == tokens[3..6].iter().sum::<f64>()
    );
}

/// Each evaluation's step, loss and tokens.
fn evaluations(run: &Run) -> Vec<[f64; 3]> {
    let fields = |line: &Value| ["step", "loss", "tokens"].map(|field| line[field].as_f64().unwrap());
    read_lines(run.out.join("eval.jsonl")).iter().map(fields).collect()
}

/// Seven steps with dropout, three to an epoch, evaluated on three batches of which one has nothing to predict.
fn evaluated(scratch: &Scratch) -> Train {
    let lines = uneven_lines(8);
    let held_out = [&[json!({"input_ids": [1]}), json!({"input_ids": []})], &lines[5..]].concat();
    let train =
        scratch.train().set("--data", scratch.data(&lines[..5])).set("--eval-data", scratch.data(&held_out));
    train.with("--lora 2 --lora-dropout 0.2 --lr 0.01 --batch-size 2 --micro-batch 1 --steps 7")
}

#[test]
fn evaluation_is_the_mean_loss_without_dropout_and_leaves_training_alone() {
    let scratch = Scratch::new();
    let run = evaluated(&scratch).succeeds().said("step 7: evaluation loss");
    let lines = evaluations(&run);
    assert_eq!(Vec::from_iter(lines.iter().map(|line| line[0])), [3.0, 6.0, 7.0]);

    edit_json(&run.result().join("adapter_config.json"), json!({"lora_dropout": 0}));
    let held_out = scratch.train().set("--data", scratch.data(&uneven_lines(8)[5..]));
    let want = held_out.set("--adapter", run.result()).with("--batch-size 3 --steps 1").succeeds();
    assert_close(&[lines[2][1]], &want.column("loss"), |_| 2e-6, "loss");
    assert_eq!(lines[2][2], want.column("tokens")[0] + 1.0);

    for layout in ["--ranks 2 --eval-every 3", "--ranks 2 --stages 2"] {
        assert_eq!(evaluations(&evaluated(&scratch).with(layout).succeeds()), lines, "{layout}");
    }
    let without = evaluated(&scratch).without("--eval-data").succeeds();
    without.assert_same_bits(&run, "without evaluation");
    evaluated(&scratch)
        .without("--eval-data")
        .set("--out", &run.out)
        .with("--overwrite --steps 1")
        .succeeds();
    assert!(!run.out.join("eval.jsonl").exists());
}

/// This holds at any speed. Evaluations are most of this run, so counting them twice would exceed its length.
#[test]
fn no_time_is_counted_both_in_a_step_and_in_an_evaluation() {
    let scratch = Scratch::new();
    let train = scratch.train().set("--eval-data", scratch.data(&uneven_lines(30)));
    let began = Instant::now();
    let run = train.with("--lora 2 --seq-len 8 --steps 6 --eval-every 1").succeeds();
    let whole = began.elapsed().as_secs_f64();
    let lines = ["metrics.jsonl", "eval.jsonl"].map(|name| read_lines(run.out.join(name))).concat();
    let counted: f64 = lines.iter().map(|line| line["seconds"].as_f64().unwrap()).sum();
    assert!(lines.len() == 12 && counted <= whole, "{counted} s of {whole} s");
}

#[test]
fn a_run_with_dropout_and_evaluation_resumes_to_the_same_bits_across_epochs() {
    let scratch = Scratch::new();
    let unbroken = evaluated(&scratch).succeeds();
    let first = evaluated(&scratch).with("--steps 2 --save-every 2").succeeds();
    let resume = |flags| evaluated(&scratch).set("--out", &first.out).with("--resume").with(flags).run();
    // As if it had been killed after evaluating a later step.
    fs::write(first.out.join("eval.jsonl"), "{\"step\":3,\"loss\":1,\"tokens\":1,\"seconds\":1}\n{").unwrap();

    // This stops at the epoch's end, and leaves the evaluation to the next job.
    assert_eq!(resume("--max-time 0 --ranks 2").status, Some(75));
    assert!(!first.out.join("eval.jsonl").exists());
    resume("--steps 6 --ranks 2 --stages 2").succeeded();
    // This stops inside the last step's evaluation.
    assert_eq!(resume("--max-time 0").status, Some(75));
    resume("--lora-dropout 0.3").failed(2, &["`lora_dropout` was 0.2 and is now 0.3"]);
    resume("--lora-alpha 5").failed(2, &["`lora_alpha`"]);
    resume("--lora-targets q_proj").failed(2, &["`target_modules`"]);
    let last = resume("").succeeded();
    last.assert_same_bits(&unbroken, "resumed");
    assert_eq!(evaluations(&last), evaluations(&unbroken));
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
