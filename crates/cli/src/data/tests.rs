//! The tokens and labels of each format. Those of conversations are checked against transformers'.

use std::fs;

use serde_json::{Value, json};
use tempfile::TempDir;
use tokenizers::Tokenizer;
use zero_models::Sample;

use super::*;

pub fn recorded(name: &str) -> String {
    fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/reference/chat").join(name)).unwrap()
}

/// A model's folder with the recorded tokenizer, and this `chat_template` in its settings.
pub fn model(template: Value) -> TempDir {
    let folder = TempDir::new().unwrap();
    let settings = json!({"bos_token": {"content": "<s>"}, "eos_token": "</s>", "chat_template": template});
    fs::write(folder.path().join("tokenizer_config.json"), settings.to_string()).unwrap();
    fs::write(folder.path().join("tokenizer.json"), recorded("tokenizer.json")).unwrap();
    folder
}

fn samples(model: &TempDir, array: &Value) -> Result<Vec<Sample>> {
    let path = model.path().join("data.json");
    fs::write(&path, array.to_string())?;
    let data = Dataset::open(&path, Arc::new(Encoder::new(model.path(), 1000, 2048)))?;
    (0..data.len()).map(|index| Ok(data.sample(index)?.sample)).collect()
}

/// The template with its `generation` tags turned into blocks that do nothing.
pub fn unmarked(name: &str) -> Value {
    recorded(&format!("{name}.jinja"))
        .replace(" endgeneration ", " endif ")
        .replace(" generation ", " if true ")
        .into()
}

/// The sample's text, with what is learned in «».
fn shown(sample: &Sample) -> String {
    let tokenizer = Tokenizer::from_bytes(recorded("tokenizer.json")).unwrap();
    let tokens: Vec<_> =
        sample.ids().iter().zip(sample.labels()).map(|(&id, &label)| (id, label >= 0)).collect();
    let runs = tokens.chunk_by(|left, right| left.1 == right.1).map(|run| {
        let text: String = run.iter().map(|token| tokenizer.id_to_token(token.0).unwrap()).collect();
        if run[0].1 { format!("«{text}»") } else { text }
    });
    runs.collect::<String>().replace('Ġ', " ").replace('Ċ', "\n")
}

#[test]
fn conversations_get_transformers_tokens_and_mask_with_or_without_generation_tags() {
    let reference: Value = serde_json::from_str(&recorded("answers.json")).unwrap();
    for name in ["smollm2", "qwen3", "llama3", "mistral"] {
        let in_file = model("the file wins over this".into());
        let source = recorded(&format!("{name}.jinja")).replace('\n', "\r\n");
        fs::write(in_file.path().join("chat_template.jinja"), format!("\u{feff}{source}")).unwrap();
        let want = samples(&in_file, &reference["answers"][name]).unwrap();
        let listed =
            json!([{"name": "rag", "template": ""}, {"name": "default", "template": unmarked(name)}]);
        for model in [in_file, model(unmarked(name)), model(listed)] {
            let got = samples(&model, &reference["conversations"]).unwrap();
            assert!(
                got == want,
                "{name}: {:#?}",
                [&got, &want].map(|all| Vec::from_iter(all.iter().map(shown)))
            );
        }
    }
}

#[test]
fn each_format_learns_its_answers_only() {
    let turn = conversation::message;
    let (earlier, last) =
        ([turn("user", "q"), turn("assistant", "x"), turn("user", "r")], turn("assistant", "y"));
    let unweighted = json!({"role": "assistant", "content": "x", "weight": 0});
    let alpaca = json!({"instruction": "q", "input": "i", "output": 42, "system": "s", "text": "unused"});
    let (chat, base) = (model(recorded("mistral.jinja").into()), model(Value::Null));
    let (with_system, own) =
        ("<s>[INST] s\n\nq[/INST] «y</s>»", json!({"role": null, "from": " System", "value": "s"}));
    let second_only = "<s>[INST] q[/INST] x</s>[INST] r[/INST] «y</s>»";
    for (model, record, want) in [
        (&base, json!({"prompt": "q:", "completion": " x"}), "<s>q:« x</s>»"),
        (&chat, json!({"prompt": "q:", "completion": "x</s>"}), "<s>q:«x</s>»"),
        (&chat, json!({"prompt": earlier, "completion": [last]}), second_only),
        (&chat, json!({"messages": [earlier[0], unweighted, earlier[2], last]}), second_only),
        (&chat, json!({"system": "s", "prompt": [earlier[0]], "completion": "y"}), with_system),
        (&chat, json!({"system": "t", "prompt": [own, earlier[0]], "completion": [last]}), with_system),
        (&chat, json!({"system": "t", "messages": [turn("SYSTEM", "s"), earlier[0], last]}), with_system),
        (&chat, alpaca.clone(), "<s>[INST] s\n\nq\n\ni[/INST] «42</s>»"),
        (&base, alpaca, "<s>s\n\n### Instruction:\nq\n\ni\n\n### Response:\n«42</s>»"),
        (
            &chat,
            json!({"conversations": [{"from": "Human", "value": [{"type": "text", "text": "q"}]},
                                     {"from": "gpt", "value": "x", "tool_calls": null}]}),
            "<s>[INST] q[/INST] «x</s>»",
        ),
    ] {
        assert_eq!(shown(&samples(model, &json!([record])).unwrap()[0]), want, "{record}");
    }
}

#[test]
fn pythons_nan_is_a_gap_but_stays_a_word_in_text() {
    let line = r#"{"é": -Infinity, "text": "\\\" NaN", "input_ids": NaN, "labels": 1}"#;
    let record = Record::parse(line.as_bytes(), Form::Objects, 1000).unwrap();
    assert!(matches!(record, Record::Text(text) if text == r#"\" NaN"#));
}

#[test]
fn a_conversation_that_cannot_be_used_is_named() {
    let (mistral, answer) = (|| unmarked("mistral"), json!({"role": "assistant", "content": "x"}));
    let endless = "{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}";
    for (template, messages, word) in [
        (Value::Null, json!([answer]), "need a chat template"),
        ("{% if".into(), json!([answer]), "syntax"),
        ("nothing".into(), json!([answer]), "leaves out message 1"),
        (endless.into(), json!([answer]), "fuel"),
        (mistral(), json!([answer]), "the user speaks first"),
        (mistral(), json!([{"role": "asistant", "content": "x"}]), "message 1: \"asistant\" is not a role"),
        (mistral(), json!([{"role": "user", "content": [{"type": "image"}]}]), "only text"),
        (mistral(), json!([{"role": "user"}]), "no `content`"),
        (mistral(), json!(vec![&answer; 2049]), "more than 2048 messages"),
    ] {
        let error = samples(&model(template), &json!([{"text": "a"}, {"messages": messages}])).unwrap_err();
        let error = format!("{error:#}");
        assert!(error.contains("line 1, sample 2") && error.contains(word), "{error}");
    }
}

#[test]
fn a_long_text_is_cut_as_if_all_of_it_were_tokenized() {
    let (model, tokenizer) = (model(Value::Null), Tokenizer::from_bytes(recorded("tokenizer.json")).unwrap());
    let encoder = Encoder::new(model.path(), 1000, 50);
    // The second has so few tokens for its bytes that the first try gets too few.
    for text in ["梯度 Yes🦀".repeat(2000), "<|start_header_id|>".repeat(2000)] {
        let Encoded { sample, cut } = encoder.encode(Record::Text(text.clone())).unwrap();
        assert!(cut && sample.ids() == &tokenizer.encode(text, true).unwrap().get_ids()[..50]);
    }
}
