//! A sample's messages, checked and brought into the one spelling that chat templates read.

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value, json};

/// Above the longest agent traces. Finding the answers takes time that grows with the square of this.
const MAX_MESSAGES: usize = 2048;

pub struct Conversation {
    pub messages: Vec<Value>,
    pub tools: Value,
    /// The messages to learn from: the assistant's, but for those with a `weight` of 0 or in a prompt.
    pub answers: Vec<usize>,
}

impl Conversation {
    /// The first `prompt` messages are context only.
    pub fn new(given: Vec<Value>, prompt: usize, tools: Option<Value>) -> Result<Self> {
        ensure!(!given.is_empty(), "has no messages");
        ensure!(given.len() <= MAX_MESSAGES, "has more than {MAX_MESSAGES} messages; split the conversation");
        let tidied = |(at, message)| tidy(message).with_context(|| format!("message {}", at + 1));
        let messages: Vec<_> = given.into_iter().enumerate().map(tidied).collect::<Result<_>>()?;
        let is_answer = |&at: &usize| messages[at]["role"] == "assistant" && messages[at]["weight"] != 0.0;
        let answers = (prompt..messages.len()).filter(is_answer).collect();
        let tools = match tools {
            // Tables keep lists of mixed objects as text.
            Some(Value::String(text)) if text.is_empty() => Value::Null,
            Some(Value::String(text)) => serde_json::from_str(&text).context("`tools` is not JSON")?,
            tools => tools.unwrap_or_default(),
        };
        Ok(Self { messages, tools, answers })
    }
}

pub fn message(role: &str, content: &str) -> Value {
    json!({"role": role, "content": content})
}

/// Whether a message, as a file spells it, is the system's.
pub fn is_system(message: &Value) -> bool {
    message.as_object().is_some_and(|fields| role(fields).is_ok_and(|role| role == "system"))
}

fn tidy(message: Value) -> Result<Value> {
    let Value::Object(mut fields) = message else { bail!("not an object with `role` and `content`") };
    // Tables give every message all keys, and templates ask only whether a key is there.
    fields.retain(|_, value| !value.is_null() && *value != json!([]));
    let is_switch = |weight: &Value| *weight == 0.0 || *weight == 1.0;
    ensure!(fields.get("weight").is_none_or(is_switch), "`weight` must be 0 or 1");
    let (role, content) = (role(&fields)?, content(&fields)?);
    fields.extend([("role".to_owned(), role.into()), ("content".to_owned(), content.into())]);
    Ok(fields.into())
}

/// A misspelt role is refused, because its turn would silently not be learned.
fn role(fields: &Map<String, Value>) -> Result<String> {
    let given = ["role", "from"].iter().find_map(|key| fields.get(*key).filter(|value| !value.is_null()));
    let given = given.and_then(Value::as_str).context("has no `role`")?;
    Ok(match given.trim().to_lowercase().as_str() {
        "human" => "user",
        "gpt" | "model" => "assistant",
        role @ ("system" | "developer" | "user" | "assistant" | "tool" | "ipython" | "function") => role,
        _ => bail!("{given:?} is not a role; use system, user, assistant or tool"),
    }
    .to_owned())
}

fn content(fields: &Map<String, Value>) -> Result<String> {
    match fields.get("content").or(fields.get("value")) {
        Some(Value::String(text)) => Ok(text.clone()),
        Some(Value::Array(parts)) => {
            let text: Option<_> = parts.iter().map(|part| part["text"].as_str()).collect();
            text.context("has a part without `text`; only text can be trained on")
        }
        Some(_) => bail!("`content` is not text; put it in quotes"),
        None if fields.contains_key("tool_calls") => Ok(String::new()),
        None => bail!("has no `content`"),
    }
}
