//! One message, from the spellings of OpenAI, ShareGPT, LLaMA-Factory and ms-swift to the one that templates read.

use serde_json::{Map, Value, json};

use super::fields::{is_blank, structured};
use crate::error::{Checked, bail, ensure};
use crate::names::MEDIA;

/// The keys that say whether a turn is learned, and the value with which each says that it is.
const MARKS: [(&str, bool); 8] = [
    ("weight", true),
    ("loss", true),
    ("train", true),
    ("training", true),
    ("loss_weight", true),
    ("loss_scale", true),
    ("loss_mask", true),
    ("masked", false),
];
/// The types of the parts that hold a message's own words.
const TEXT_PARTS: [&str; 3] = ["text", "input_text", "output_text"];
/// The roles of a tool's result.
const RESULTS: [&str; 4] = ["tool", "ipython", "function", "environment"];

pub struct Message {
    /// With `role` and `content` as text, but for a tool's result that is an object or a list.
    pub fields: Map<String, Value>,
    pub is_learned: bool,
    /// Whether the file gave it a role for tool calls, and so may have split one turn into several.
    pub is_call: bool,
}

pub fn message(role: &str, content: &str) -> Value {
    json!({"role": role, "content": content})
}

/// True or false, however a file spells them.
pub fn switch(value: &Value) -> Option<bool> {
    let number = match value {
        Value::Bool(value) => return Some(*value),
        Value::String(text) => match text.trim().to_lowercase().parse() {
            Ok(value) => return Some(value),
            Err(_) => text.trim().parse().ok()?,
        },
        value => value.as_f64()?,
    };
    (number == 0.0 || number == 1.0).then_some(number == 1.0)
}

impl Message {
    pub fn new(given: Value) -> Checked<Self> {
        let Value::Object(mut fields) = given else { bail!("not an object with `role` and `content`") };
        let is_empty_list = fields.get("content").and_then(Value::as_array).is_some_and(Vec::is_empty);
        // Tables give every message all keys, and templates ask only whether a key is there.
        fields.retain(|_, value| !value.is_null() && *value != json!([]));
        let has = |name: &&str| fields.get(*name).is_some_and(|value| !is_blank(value));
        if let Some(name) = MEDIA.into_iter().find(has) {
            bail!("has `{name}`, but only text can be trained on, not pictures or sound");
        }
        if let Some(name) = ["train_detail", "training_detail"].into_iter().find(has) {
            bail!("has `{name}`, but a turn is learned whole or not at all; give `input_ids` and `labels`");
        }
        ensure!(
            !has(&"mask"),
            "has `mask`, which means to learn a turn in some files and to skip it in others; rename it to `train` or \
             `masked`"
        );
        let has_function_calls = has(&"function_calls");

        let (role, is_call) = role(&fields)?;
        let is_result = RESULTS.contains(&role.as_str());
        let mut calls = match fields.get("tool_calls").cloned() {
            Some(calls) => match structured("tool_calls", calls)? {
                Some(Value::Array(calls)) => calls,
                one => one.into_iter().collect(),
            },
            None => Vec::new(),
        };
        if let Some(call) = fields.get("function_call").filter(|call| calls.is_empty() && !is_blank(call)) {
            calls = parse_calls(call.clone())?;
        }
        let content: Value = match fields.get("content").or(fields.get("value")).cloned() {
            Some(Value::String(text)) if is_call => {
                let (thought, rest) =
                    text.split_at(text.find("</think>").map_or(0, |at| at + "</think>".len()));
                calls.extend(parse_calls(rest.into())?);
                thought.into()
            }
            Some(text @ Value::String(_)) => text,
            Some(call) if is_call => {
                calls.extend(parse_calls(call)?);
                "".into()
            }
            Some(Value::Array(parts)) if !is_result || parts.iter().any(is_part) => {
                join_parts(&parts, &mut fields, &mut calls)?.into()
            }
            Some(data @ (Value::Array(_) | Value::Object(_))) if is_result => data,
            Some(scalar) if is_result => scalar.to_string().into(),
            Some(_) => bail!("`content` is not text; put it in quotes"),
            None if is_result && is_empty_list => json!([]),
            None if !calls.is_empty() || has_function_calls => "".into(),
            None => bail!("has no `content`"),
        };
        ensure!(calls.iter().all(Value::is_object), "`tool_calls` is not a list of objects");
        let is_learned = is_learned(&fields, role == "assistant")?;
        fields.extend([("role".to_owned(), role.into()), ("content".to_owned(), content)]);
        if calls.is_empty() {
            fields.shift_remove("tool_calls");
        } else {
            fields.insert("tool_calls".to_owned(), calls.into());
        }
        Ok(Self { fields, is_learned, is_call })
    }

    pub fn role(&self) -> &str {
        self.fields["role"].as_str().unwrap_or_default()
    }
}

/// The role of a message as the file gives it, if it has one that is known.
pub fn role_of(given: &Value) -> Option<String> {
    role(given.as_object()?).ok().map(|(role, _)| role)
}

/// The role, and whether the content is a tool call. A misspelt one is refused, since it would not be learned.
fn role(fields: &Map<String, Value>) -> Checked<(String, bool)> {
    let Some(given) = fields.get("role").or(fields.get("from")).and_then(Value::as_str) else {
        bail!("has no `role`")
    };
    let role = match &*given.trim().to_lowercase().replace('-', "_") {
        "function_call" | "tool_call" | "tool_calls" => return Ok(("assistant".to_owned(), true)),
        "human" => "user",
        "gpt" | "chatgpt" | "model" => "assistant",
        "observation" | "tool_response" | "tool_result" | "function_response" => "tool",
        role @ ("system" | "developer" | "user" | "assistant" | "tool" | "ipython" | "function"
        | "environment") => role,
        _ => bail!("{given:?} is not a role; use system, user, assistant or tool"),
    }
    .to_owned();
    Ok((role, false))
}

fn is_learned(fields: &Map<String, Value>, is_assistant: bool) -> Checked<bool> {
    let mut said = None;
    for (name, learns_if) in MARKS {
        let Some(value) = fields.get(name).filter(|value| !is_blank(value)) else { continue };
        let Some(learns) = switch(value).map(|value| value == learns_if) else {
            bail!("`{name}` must be 0 or 1, or true or false, because a turn is learned whole or not at all")
        };
        // OpenAI's `weight` concerns only the assistant.
        ensure!(
            is_assistant || !learns || name == "weight",
            "`{name}` asks to learn a turn that is not the assistant's; remove it, or give the chat as `text`"
        );
        if let Some((other, _)) = said.replace((name, learns)).filter(|said| is_assistant && said.1 != learns)
        {
            bail!("`{other}` and `{name}` disagree on whether it is learned; keep one");
        }
    }
    Ok(is_assistant && said.is_none_or(|(_, learns)| learns))
}

/// Whether an item of a tool's result is a part of a message, and not the tool's own data.
fn is_part(item: &Value) -> bool {
    match item["type"].as_str() {
        Some(kind) => TEXT_PARTS.contains(&kind) || MEDIA.contains(&kind) || kind.starts_with("input_"),
        None => item.as_object().is_some_and(|item| {
            item.contains_key("text") && item.keys().all(|key| key == "text" || MEDIA.contains(&key.as_str()))
        }),
    }
}

/// The parts' text. Reasoning and tool calls go where templates look for them.
fn join_parts(parts: &[Value], fields: &mut Map<String, Value>, calls: &mut Vec<Value>) -> Checked<String> {
    let (mut content, mut reasoning) = (String::new(), String::new());
    for part in parts {
        if let Some((name, _)) =
            MARKS.iter().find(|mark| switch(&part[mark.0]) != Some(mark.1) && !part[mark.0].is_null())
        {
            bail!("a part has `{name}`, but a turn is learned whole or not at all");
        }
        ensure!(is_blank(&part["mask"]), "a part has `mask`, but a turn is learned whole or not at all");
        if let Some(name) = MEDIA.into_iter().find(|name| !is_blank(&part[*name])) {
            bail!("has a part that is not text, with `{name}`; only text can be trained on");
        }
        let kind = part["type"].as_str().unwrap_or("text");
        let text =
            part.as_str().or(["text", "value", "content", kind].iter().find_map(|key| part[key].as_str()));
        match (kind, text) {
            (_, Some(text)) if TEXT_PARTS.contains(&kind) => content.push_str(text),
            ("reasoning" | "thinking", Some(text)) => reasoning.push_str(text),
            ("tool_call" | "tool_calls", Some(text)) => calls.extend(parse_calls(text.into())?),
            _ => bail!("has a part that is not text ({:.80}); only text can be trained on", part.to_string()),
        }
    }
    if !reasoning.is_empty() {
        let earlier = fields.insert("reasoning_content".to_owned(), reasoning.into());
        ensure!(
            earlier.is_none_or(|text| is_blank(&text)),
            "has both `reasoning_content` and a part of reasoning"
        );
    }
    Ok(content)
}

/// One `{"name": …, "arguments": …}` or a list of them, perhaps as text, in OpenAI's form.
fn parse_calls(given: Value) -> Checked<Vec<Value>> {
    const ADVICE: &str = r#"a tool call must be JSON such as {"name": "add", "arguments": {"a": 1}}"#;
    let values = match given {
        Value::String(text) => {
            let pieces = text.trim().strip_prefix("<tool_call>").map(|tagged| tagged.split("<tool_call>"));
            let pieces = pieces.map_or(vec![&*text], Iterator::collect);
            let parse = |piece: &str| serde_json::from_str(piece.trim().trim_end_matches("</tool_call>"));
            let Ok(values) = pieces.into_iter().map(parse).collect() else { bail!("{ADVICE}") };
            values
        }
        value => vec![value],
    };
    let each = values.into_iter().flat_map(|value| match value {
        Value::Array(calls) => calls,
        call => vec![call],
    });
    let calls: Vec<_> = each.map(as_function).collect();
    ensure!(!calls.is_empty() && calls.iter().all(|call| call["function"]["name"].is_string()), "{ADVICE}");
    Ok(calls)
}

/// Wraps a bare call or tool as OpenAI does.
pub fn as_function(bare: Value) -> Value {
    if bare["function"].is_object() { bare } else { json!({"type": "function", "function": bare}) }
}
