//! The tokenizer under its settings, and the tokens that start and end a sample.

use std::fs;

use serde_json::{Value, json};
use zero_data::{Additions, Dataset, Encoder, Options, TokenizerFiles};

use crate::support::*;

#[test]
fn text_gets_the_ids_of_auto_tokenizer() {
    let reference = recorded_json("tokenizers.json");
    let texts: Value =
        reference["texts"].as_array().unwrap().iter().map(|text| json!({"text": text})).collect();
    let mut wrong = Vec::new();
    for case in reference["cases"].as_array().unwrap() {
        for (kind, want) in case["ids"].as_object().unwrap() {
            let model = Model::new(Value::Null);
            model.file("tokenizer.json", recorded(&format!("{kind}.json")));
            for (name, content) in case["files"].as_object().unwrap() {
                model.file(name, content.to_string());
            }
            let got: Value =
                samples(&model.open(&texts).unwrap()).iter().map(|sample| json!(sample.ids())).collect();
            wrong.extend((got != *want).then(|| format!("{kind}, {}:\n{got}\n{want}", case["files"])));
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[test]
fn the_end_token_is_learned_once_where_the_tokenizer_would_spell_it_out() {
    let model = Model::new(Value::Null);
    model.file("tokenizer.json", recorded("pieces.json"));
    let ids = |sample: Value| samples(&model.open(&sample).unwrap()).remove(0);
    let words = ids(json!({"text": "Yes Yes"}));
    assert!(!ids(json!({"text": "Yes Yes</s>"})).ids().contains(&2));
    for completion in [" Yes", " Yes</s>"] {
        let sample = ids(json!({"prompt": "Yes", "completion": completion}));
        assert_eq!((sample.ids(), sample.labels().last()), (&[words.ids(), &[2]].concat()[..], Some(&2)));
    }
    let two_answers = ids(json!({"instruction": "Yes", "output": "Yes", "history": [["Yes", "Yes"]]}));
    assert_eq!(two_answers.labels().iter().filter(|&&label| label == 2).count(), 2);

    // A chat keeps transformers' ids.
    model.file("chat_template.jinja", PLAIN);
    let chat = model.open(&json!({"instruction": "Yes", "output": "Yes"})).unwrap();
    assert!(chat.warnings()[0].contains("into pieces"), "{:?}", chat.warnings());
}

#[test]
fn a_start_or_end_token_in_the_text_is_not_added_again() {
    let model = Model::new(Value::Null);
    let mut tokenizer = recorded_json("tokenizer.json");
    let processor = &mut tokenizer["post_processor"];
    processor["single"].as_array_mut().unwrap().push(json!({"SpecialToken": {"id": "</s>", "type_id": 0}}));
    processor["special_tokens"]["</s>"] = json!({"id": "</s>", "ids": [1], "tokens": ["</s>"]});
    model.file("tokenizer.json", tokenizer.to_string());
    for text in ["q", "<s>q", "q</s>", "<s>q</s>"] {
        model.trains(&json!({"text": text}), "«<s>q</s>»");
    }
    for (prompt, completion, want) in
        [("q", "x", "<s>q«x</s>»"), ("<s>q", "x</s>", "<s>q«x</s>»"), ("q", "", "<s>q«</s>»")]
    {
        model.trains(&json!({"prompt": prompt, "completion": completion}), want);
    }
}

#[test]
fn a_long_text_is_cut_as_if_all_of_it_were_tokenized() {
    let model = Model::new(Value::Null);
    let tokenizer = ::tokenizers::Tokenizer::from_bytes(recorded("tokenizer.json")).unwrap();
    // The second has so few tokens for its bytes that the first try gets too few.
    for text in ["梯度 Yes🦀".repeat(2000), "<|start_header_id|>".repeat(2000)] {
        let path = model.file("long.txt", &text);
        let data = Dataset::open(&[path], &Options::new(), &Encoder::new(model.path(), 1000, 50)).unwrap();
        let sample = data.sample(0).unwrap();
        assert!(sample.is_cut() && sample.ids() == &tokenizer.encode(text, true).unwrap().get_ids()[..50]);
    }
}

/// The files that a trained model gets, written after the base's folder has gone.
fn result(model: Model, additions: &Additions) -> tempfile::TempDir {
    let (files, out) = (TokenizerFiles::read(model.path(), additions).unwrap(), tempfile::tempdir().unwrap());
    drop(model);
    files.write(out.path()).unwrap();
    out
}

#[test]
fn the_token_that_ends_answers_becomes_an_end_token_of_the_result() {
    let chat = json!({"messages": [turn("user", "q"), turn("assistant", "x")]});
    for (file, ends, want) in [
        ("generation_config.json", json!(1), Some(json!([1, 3]))),
        ("generation_config.json", json!([3, 1]), None),
        ("config.json", json!([1]), Some(json!([1, 3]))),
        ("config.json", json!(3), None),
    ] {
        let model = Model::new(PLAIN.replace("{{ eos_token }}", "<|im_end|>\n"));
        model.file(file, json!({"eos_token_id": ends, "bos_token_id": 0}).to_string());
        let data = model.open(&chat).unwrap();
        assert_eq!((data.warnings(), data.additions().end_tokens().len()), (&[][..], want.iter().len()));
        let out = result(model, data.additions());
        if let Some(want) = want {
            let saved: Value =
                serde_json::from_slice(&fs::read(out.path().join("generation_config.json")).unwrap())
                    .unwrap();
            assert_eq!(saved, json!({"eos_token_id": want, "bos_token_id": 0}));
        }
    }

    let outside_the_tags =
        "{% for m in messages %}{% generation %}{{ m.content }}{% endgeneration %}</s>{% endfor %}";
    for template in [&PLAIN.replace("{{ eos_token }}", "\n"), outside_the_tags] {
        let data = Model::new(template).open(&chat).unwrap();
        assert!(
            data.warnings()[0].contains("will not learn to stop") && data.additions().end_tokens().is_empty()
        );
    }
}

#[test]
fn the_result_has_the_templates_that_were_trained_with() {
    let tool_use = "additional_chat_templates/tool_use.jinja";
    let base = || {
        let model = Model::new("inline");
        model.file(tool_use, "tools");
        model
    };
    let kept = result(base(), &Additions::default());
    assert_eq!(fs::read_to_string(kept.path().join(tool_use)).unwrap(), "tools");

    let model = base();
    let encoder =
        model.encoder().chat_template(&model.file("own.jinja", format!("\u{feff}{PLAIN}"))).unwrap();
    let file = model.file("a.jsonl", json!({"instruction": "q", "output": "x", "tools": []}).to_string());
    let data = Dataset::open(&[file], &Options::new(), &encoder).unwrap();
    assert_eq!(model.shown(&data), ["u:q</s>a:«x</s>»"]);
    for wrong in ["chatml", "{% for m in messages %}"] {
        let error = model.encoder().chat_template(&model.file("wrong.jinja", wrong)).unwrap_err();
        assert!(error.to_string().contains("wrong.jinja is not a chat template"), "{error}");
    }
    let replaced = result(model, data.additions());
    let read = |name| fs::read_to_string(replaced.path().join(name));
    assert_eq!(read("chat_template.jinja").unwrap(), PLAIN);
    assert!(read(tool_use).is_err() && !read("tokenizer_config.json").unwrap().contains("inline"));
}
