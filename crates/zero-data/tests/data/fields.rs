//! A field that changes what is learned is honoured or refused.

use serde_json::{Value, json};
use zero_data::{Dataset, Options};

use crate::support::*;

fn with(mut object: Value, more: Value) -> Value {
    object.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    object
}

#[test]
fn each_format_learns_its_answers_only() {
    let (earlier, last) =
        ([turn("user", "q"), turn("assistant", "x"), turn("user", "r")], turn("assistant", "y"));
    let alpaca = json!({"instruction": "q", "input": "i", "output": 42, "system": "s", "text": "unused"});
    let (chat, base) = (Model::new(recorded("mistral.jinja")), Model::new(Value::Null));
    let (with_system, own) =
        ("<s>[INST] s\n\nq[/INST] «y</s>»", json!({"role": null, "from": " System", "value": "s"}));
    let parts = json!([{"type": "text", "text": "q"}, {"type": "text", "value": "r"}, "s"]);
    for (model, sample, want) in [
        (&base, json!({"prompt": "q:", "completion": " x"}), "<s>q:« x</s>»"),
        (&chat, json!({"prompt": "q:", "completion": "x</s>"}), "<s>q:«x</s>»"),
        (
            &chat,
            json!({"prompt": earlier, "completion": [last]}),
            "<s>[INST] q[/INST] x</s>[INST] r[/INST] «y</s>»",
        ),
        (&chat, json!({"system": "s", "prompt": [earlier[0]], "completion": "y"}), with_system),
        (&chat, json!({"system": "t", "prompt": [own, earlier[0]], "completion": [last]}), with_system),
        (&chat, json!({"system": "t", "messages": [turn("SYSTEM", "s"), earlier[0], last]}), with_system),
        (&chat, alpaca.clone(), "<s>[INST] s\n\nq\n\ni[/INST] «42</s>»"),
        (&base, alpaca, "<s>s\n\n### Instruction:\nq\n\ni\n\n### Response:\n«42</s>»"),
        (
            &chat,
            json!({"conversations": [{"from": "Human", "value": parts}, {"from": "gpt", "value": "x", "tool_calls": null}]}),
            "<s>[INST] qrs[/INST] «x</s>»",
        ),
    ] {
        model.trains(&sample, want);
    }
}

#[test]
fn masks_over_tokens_are_honoured_together() {
    let model = Model::new(Value::Null);
    let ids = json!({"input_ids": [9, 5, 6, 7, 8], "attention_mask": [0, 1, 1, 1, 1]});
    for (more, want) in [
        (json!({"assistant_masks": [0, 0, 1, 0, 1]}), [-100, 6, -100, 8]),
        (json!({"assistant_mask": [0, 0, 1, 0, 1]}), [-100, 6, -100, 8]),
        (json!({"loss_weights": [0.0, 0.0, 1.0, 0.0, 1.0]}), [-100, 6, -100, 8]),
        (json!({"completion_mask": [true, false, false, true, true]}), [-100, -100, 7, 8]),
        (
            json!({"assistant_masks": [0, 0, 1, 0, 1], "completion_mask": [0, 0, 0, 1, 1]}),
            [-100, -100, -100, 8],
        ),
        (json!({"labels": [1, 2, 3, 4, -100], "loss_mask": [1, 0, 1, 1, 1]}), [-100, 3, 4, -100]),
    ] {
        let data = model.open(&with(ids.clone(), more)).unwrap();
        assert!(data.has_masks() && samples(&data)[0].labels() == want, "{:?}", samples(&data));
    }
    model.refuses(&with(ids.clone(), json!({"completion_mask": [1]})), "`completion_mask` has 1 entries");
    model.refuses(&with(ids, json!({"assistant_masks": [0, 0.5, 1, 1, 1]})), "0.5 is not 0 or 1");
    model.refuses(&json!({"text": "a", "assistant_masks": [1]}), "`assistant_masks` but no `input_ids`");
}

#[test]
fn a_turns_mark_is_honoured_or_refused() {
    let marked = |role, mark: &Value| with(turn(role, "x"), mark.clone());
    let chat = |role, mark: &Value| json!({"messages": [turn("user", "q"), marked(role, mark), turn("user", "r"), turn("assistant", "y")]});
    for model in [Model::new(recorded("mistral.jinja")), Model::new(unmarked("mistral"))] {
        for (name, off, on) in [
            ("weight", json!(0), json!(1)),
            ("loss", json!(false), json!(true)),
            ("train", json!("False"), json!(null)),
            ("training", json!(false), json!(1)),
            ("loss_weight", json!(0.0), json!(1.0)),
            ("loss_mask", json!(0), json!(1)),
            ("masked", json!(true), json!(false)),
        ] {
            model.trains(
                &chat("assistant", &json!({name: off})),
                "<s>[INST] q[/INST] x</s>[INST] r[/INST] «y</s>»",
            );
            model.trains(
                &chat("assistant", &json!({name: on})),
                "<s>[INST] q[/INST] «x</s>»[INST] r[/INST] «y</s>»",
            );
        }
    }
    let model = Model::new(PLAIN);
    model.trains(&chat("user", &json!({"masked": true, "weight": 1})), "u:q</s>u:x</s>u:r</s>a:«y</s>»");
    for (role, mark, words) in [
        ("assistant", json!({"loss_weight": 0.5}), "`loss_weight` must be 0 or 1"),
        ("assistant", json!({"loss": true, "masked": true}), "`loss` and `masked` disagree"),
        ("assistant", json!({"train_detail": [{"begin_offset": 0}]}), "`train_detail`"),
        (
            "assistant",
            json!({"content": [{"type": "text", "text": "x", "train": false}]}),
            "a part has `train`",
        ),
        ("assistant", json!({"mask": false}), "has `mask`"),
        ("user", json!({"content": [{"image": "x.png", "text": "q"}]}), "with `image`"),
        ("user", json!({"train": true}), "`train` asks to learn"),
        ("user", json!({"content": [{"type": "image_url", "value": "a.png"}]}), "image_url"),
        ("user", json!({"images": ["a.png"]}), "`images`"),
    ] {
        model.refuses(&chat(role, &mark), words);
    }
}

#[test]
fn data_for_another_task_is_refused_by_name() {
    let (model, pair) = (Model::new(PLAIN), json!({"prompt": "q", "completion": "x"}));
    for (more, words) in [
        (json!({"chosen": "x", "rejected": "y"}), "`chosen`, so it is preference data"),
        (json!({"rejected_response": "y"}), "`rejected_response`, so it is preference data"),
        (json!({"label": false}), "false `label`, so it is preference data"),
        (json!({"label": 0}), "false `label`"),
        (json!({"kto_tag": "False"}), "false `kto_tag`"),
        (json!({"image": {"path": "a.png"}}), "`image`"),
        (json!({"videos": ["a.mp4"]}), "`videos`"),
        (json!({"input_ids": [1, 2], "position_ids": [0, 2]}), "`position_ids` has 2 for token 2"),
        (json!({"input_ids": [1, 2], "position_ids": [0]}), "`position_ids` has 1 entries"),
        (json!({"input_ids": [1, 2], "seq_lengths": [1, 2]}), "`seq_lengths` accounts for 3"),
        (json!({"input_ids": [1, 2], "seq_lengths": [3, -1]}), "-1 tokens"),
        (json!({"input_ids": [1, 2], "cu_seqlens": [1, 2]}), "start with 0"),
        (json!({"input_ids": [1, 2], "position_ids": [0, 1], "seq_lengths": [1, 1]}), "disagree"),
        (json!({"text": "a", "seq_lengths": [1]}), "`seq_lengths` but no `input_ids`"),
        (json!({"input_ids": [1, 2], "cu_seqlens": [0, 1, 3]}), "`cu_seqlens`"),
        (json!({"input_ids": [1, 2], "label_ids": [-100, 2]}), "--columns labels=label_ids"),
        (json!({"input_ids": [1, 2], "label": "[-100, 2]"}), "--columns labels=label "),
        (
            json!({"chosen_input_ids": [1], "rejected_input_ids": [2]}),
            "`chosen_input_ids`, so it is preference",
        ),
        (json!({"weight": 0}), "--columns weight="),
        (json!({"train": false}), "--columns train="),
        (json!({"loss_weight": 2}), "`loss_weight`"),
    ] {
        model.refuses(&with(pair.clone(), more), words);
    }
    let gaps = json!({"label": true, "images": [], "image": null, "chosen": "", "loss_weight": 1});
    model.trains(&with(pair.clone(), json!({"weight": 72.5, "train": "ICE 4"})), "<s>q«x</s>»");
    model.trains(&with(pair, gaps), "<s>q«x</s>»");
    model.trains(&json!({"text": "a class", "label": 0}), "«<s>a class»");
    model.refuses(&json!({"instruction": "q", "response": "x"}), "its fields are `instruction`, `response`;");
}

#[test]
fn columns_are_mapped_to_fields() {
    let model = Model::new(PLAIN);
    let options = |pairs: &[(&str, &str)]| {
        pairs.iter().try_fold(Options::new(), |all, pair| all.column(pair.0, pair.1))
    };
    let chat = [turn("assistant", "other")];
    for (pairs, sample) in [
        (&[("prompt", "Q"), ("completion", "A")][..], json!({"Q": "q", "A": "x", "messages": chat})),
        (&[("prompt", "completion"), ("completion", "prompt")], json!({"prompt": "x", "completion": "q"})),
        (
            &[("completion", "chosen"), ("rejected", "")],
            json!({"prompt": "q", "chosen": "x", "rejected": "y"}),
        ),
    ] {
        let data = model.open_with(&sample, &options(pairs).unwrap()).unwrap();
        assert_eq!((model.shown(&data), data.warnings()), (vec!["<s>q«x</s>»".to_owned()], &[][..]));
    }
    let misspelt = options(&[("input", "contxt")]).unwrap();
    let data =
        model.open_with(&json!({"instruction": "q", "context": "c", "output": "x"}), &misspelt).unwrap();
    assert!(data.warnings()[0].contains("has the column `contxt`"));
    assert!(options(&[("response", "output")]).unwrap_err().to_string().contains("as in output=response"));
    assert!(options(&[("text", "a"), ("text", "b")]).is_err());
}

#[test]
fn a_prompt_that_the_completion_repeats_is_trained_once() {
    let model = Model::new(PLAIN);
    let options = Options::new().column("completion", "chosen").unwrap().column("rejected", "").unwrap();
    let (q, a, s) = (turn("user", "q"), turn("assistant", "a"), turn("system", "s"));
    for (prompt, chosen, want) in [
        (json!("q"), json!([q, a]), "u:q</s>a:«a</s>»"),
        (json!("q"), json!([s, q, a]), "s:s</s>u:q</s>a:«a</s>»"),
        (json!([q, a, q]), json!([q, a, q, a]), "u:q</s>a:a</s>u:q</s>a:«a</s>»"),
        (json!("q"), json!([a, q, a]), "u:q</s>a:«a</s>»u:q</s>a:«a</s>»"),
    ] {
        let sample = json!({"prompt": prompt, "chosen": chosen, "rejected": [q]});
        assert_eq!(model.shown(&model.open_with(&sample, &options).unwrap()), [want]);
    }
}

#[test]
fn a_prompt_and_completion_may_be_messages_in_json_text() {
    let model = Model::new(PLAIN);
    let cell = |turn: Value| json!([turn]).to_string().replace('"', "\"\"");
    let table =
        format!("prompt,completion\n\"{}\",\"{}\"\n", cell(turn("user", "q")), cell(turn("assistant", "a")));
    let data = Dataset::open(&[model.file("a.csv", table)], &Options::new(), &model.encoder()).unwrap();
    assert_eq!(model.shown(&data), ["u:q</s>a:«a</s>»"]);
    model.trains(
        &json!({"prompt": "q", "completion": r#"[{"role":"cook"}]"#}),
        r#"<s>q«[{"role":"cook"}]</s>»"#,
    );
    model.refuses(&json!({"prompt": "[{'role': 'user', 'content': 'q'}]", "completion": "a"}), "json.dumps");
}

#[test]
fn context_beside_a_format_is_honoured_or_refused() {
    let (model, pair) = (Model::new(PLAIN), json!({"prompt": "q", "completion": "x"}));
    for name in ["system", "history", "tools", "documents", "input"] {
        let sample = with(pair.clone(), json!({name: "more"}));
        model.refuses(&sample, &format!("--columns {name}="));
        let data = model.open_with(&sample, &Options::new().column(name, "").unwrap()).unwrap();
        assert_eq!(model.shown(&data), ["<s>q«x</s>»"]);
    }
    let gaps = json!({"system": " ", "history": [], "tools": "[]", "documents": null, "input": "q"});
    model.trains(&with(pair, gaps), "<s>q«x</s>»");

    let (q, a) = (turn("user", "q"), turn("assistant", "a"));
    model.refuses(&json!({"messages": [q, a], "history": [["b", "c"]]}), "--columns history=");
    model.refuses(&json!({"prompt": [q], "completion": [a], "input": "more"}), "--columns input=");
    model.refuses(&json!({"messages": [q, a], "system": {"a": 1}}), "--columns system=");
    for sample in [
        json!({"messages": [q, a], "system": [{"type": "text", "text": "s"}], "history": "[]"}),
        json!({"messages": [turn("system", ""), q, a], "system": "s"}),
        json!({"messages": [q], "system": "s", "completion": "a"}),
        json!({"messages": [q], "system": "s", "output": "a"}),
        json!({"messages": [q, a], "system": "s", "completion": "a"}),
    ] {
        model.trains(&sample, "s:s</s>u:q</s>a:«a</s>»");
    }
}

#[test]
fn pythons_nan_is_a_gap_but_stays_a_word_in_text() {
    let model = Model::new(Value::Null);
    let line = r#"{"é": -Infinity, "text": "\\\" NaN", "input_ids": NaN, "labels": 1, "note": "\ud800"}"#;
    let data = Dataset::open(&[model.file("a.jsonl", line)], &Options::new(), &model.encoder()).unwrap();
    assert_eq!(model.shown(&data), [r#"«<s>\" NaN»"#]);
}
