//! A sample's messages and whatever else its chat template is given.

use serde_json::{Map, Value, json};

use super::fields::{Fields, is_blank};
pub use super::message::message;
use super::message::{Message, as_function};
use crate::error::{Checked, bail, ensure, within};

/// Above the longest agent traces. Finding the answers takes time that grows with the square of this.
const MAX_MESSAGES: usize = 2048;
/// Arguments of `apply_chat_template` that training decides.
const RESERVED: [&str; 4] = ["messages", "chat_template", "add_generation_prompt", "continue_final_message"];

#[derive(Clone)]
pub struct Conversation {
    pub messages: Vec<Value>,
    /// The messages to learn from: the assistant's, but for those in a prompt or marked otherwise.
    pub answers: Vec<usize>,
    /// `tools` and `documents`, which may be null, and the sample's `chat_template_kwargs`.
    pub variables: Map<String, Value>,
}

impl Conversation {
    /// The messages of `prompt` are context only. The rest comes from the sample's other `fields`.
    pub fn new(prompt: Vec<Value>, turns: Vec<Value>, mut fields: Fields) -> Checked<Self> {
        let (context, count) = (prompt.len(), prompt.len() + turns.len());
        ensure!(count > 0, "has no messages");
        ensure!(count <= MAX_MESSAGES, "has more than {MAX_MESSAGES} messages; split the conversation");
        ensure!(
            !fields.has("history"),
            "has `history`, which only goes with `instruction` and `output`; put its turns among the messages, or pass \
             --columns history= to train without it"
        );
        // ShareGPT's and ms-swift's spellings list tools bare, and their trainers wrap them.
        let mut wraps_tools = false;
        let mut all: Vec<Message> = Vec::new();
        for (at, given) in prompt.into_iter().chain(turns).enumerate() {
            let mut next = Message::new(given).map_err(within(format_args!("message {}", at + 1)))?;
            next.is_learned &= at >= context;
            wraps_tools |= next.is_call || next.fields.contains_key("from");
            match all.last_mut() {
                // An answer's words and its parallel calls are one turn.
                Some(last) if continues(last, &next) => {
                    let calls = last.fields.entry("tool_calls").or_insert(Value::Array(Vec::new()));
                    if let (Value::Array(calls), Value::Array(more)) =
                        (calls, next.fields["tool_calls"].take())
                    {
                        calls.extend(more);
                    }
                }
                _ => all.push(next),
            }
        }
        if let Some(system) = fields.take("system").filter(|system| !is_blank(system)) {
            add_system(&mut all, system)?;
        }
        Ok(Self {
            answers: (0..all.len()).filter(|&at| all[at].is_learned).collect(),
            messages: all.into_iter().map(|message| message.fields.into()).collect(),
            variables: variables(&mut fields, wraps_tools)?,
        })
    }

    pub fn has_tools(&self) -> bool {
        !self.variables["tools"].is_null()
    }

    /// Replaces tool arguments that are JSON text, as OpenAI writes them, by their value. Returns whether all were.
    pub fn decode_arguments(&mut self) -> bool {
        let mut all_decoded = true;
        for function in self.messages.iter_mut().flat_map(functions) {
            let Some(Value::String(text)) = function.get("arguments") else { continue };
            match serde_json::from_str(if text.trim().is_empty() { "{}" } else { text }) {
                Ok(value) => function["arguments"] = value,
                Err(_) => all_decoded = false,
            }
        }
        all_decoded
    }
}

/// The objects that hold the `name` and `arguments` of a message's tool calls.
pub fn functions(message: &mut Value) -> impl Iterator<Item = &mut Value> {
    message.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten().map(function)
}

/// The object that holds the `name` of a call or a tool, wrapped or bare.
pub fn function(call: &mut Value) -> &mut Value {
    if call["function"].is_object() { &mut call["function"] } else { call }
}

/// Makes the sample's `system` its first message, unless a system's turn has words of its own.
fn add_system(all: &mut Vec<Message>, content: Value) -> Checked<()> {
    let is_system = |one: &Message| one.role() == "system";
    if all.iter().any(|one| is_system(one) && !is_blank(&one.fields["content"])) {
        return Ok(());
    }
    let system = Message::new(json!({"role": "system", "content": content}))
        .map_err(within("`system` cannot be used (--columns system= ignores it)"))?;
    if !is_blank(&system.fields["content"]) {
        all.retain(|one| !is_system(one));
        all.insert(0, system);
    }
    Ok(())
}

fn continues(last: &Message, next: &Message) -> bool {
    next.is_call
        && next.fields["content"] == ""
        && last.role() == "assistant"
        && last.is_learned == next.is_learned
}

fn variables(fields: &mut Fields, wraps_tools: bool) -> Checked<Map<String, Value>> {
    let mut variables = match fields.take_structured("chat_template_kwargs")? {
        Some(Value::Object(variables)) => variables,
        Some(_) => bail!("`chat_template_kwargs` is not an object"),
        None => Map::new(),
    };
    variables.retain(|_, value| !value.is_null());
    if let Some(name) = RESERVED.iter().find(|name| variables.get(**name).is_some_and(|value| value != false))
    {
        bail!("`chat_template_kwargs` sets `{name}`, which training decides; remove it");
    }
    let wrapped = |tools: Value| match tools {
        Value::Array(tools) => tools.into_iter().map(as_function).collect(),
        other => other,
    };
    let tools = match fields.take_structured("tools")? {
        Some(tools) if wraps_tools => Some(wrapped(tools)),
        Some(tools) => Some(tools),
        // OpenAI's older name, which is also common for other things.
        None => fields.take("functions").filter(|tools| tools[0]["name"].is_string()).map(wrapped),
    };
    for (name, value) in [("tools", tools), ("documents", fields.take_structured("documents")?)] {
        variables.entry(name).or_insert(value.unwrap_or_default());
    }
    Ok(variables)
}
