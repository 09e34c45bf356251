//! What a chat template leaves out of a conversation.
//!
//! Searching the rendered text for each part would miss a short answer that also stands elsewhere, or a call whose name
//! is in the list of tools, and would take escaping for a loss. So every part gets a number, which survives trimming,
//! escaping and changes of case, and that copy is rendered.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::error::{Checked, ensure};
use crate::sample::conversation::{Conversation, function, functions};
use crate::sample::fields::is_blank;

/// What each number starts with, so that it is in no real text.
const PREFIX: &str = "7390418265";
const DIGITS: usize = 7;
const REASONING: [&str; 5] = ["reasoning_content", "reasoning", "thinking", "thought", "tool_plan"];
/// Where a part of reasoning keeps its words.
const WORDS: [&str; 6] = ["text", "value", "content", "thinking", "reasoning", "summary"];
const END_OF_REASONING: &str = "</think>";

struct Part {
    /// What to call it in a warning.
    name: String,
    /// Its own text, to search for if the numbered copy cannot be rendered.
    text: String,
}

#[derive(Default)]
struct Parts(Vec<Part>);

/// The names of the parts that are missing from `rendered`. An answer that loses a whole tool call is refused: it
/// would teach the model to say nothing.
pub fn dropped(
    mut conversation: Conversation,
    rendered: &str,
    render: impl Fn(&Conversation) -> Option<String>,
) -> Checked<BTreeSet<String>> {
    let (mut parts, mut learned_calls) = (Parts::default(), Vec::new());
    for (at, message) in conversation.messages.iter_mut().enumerate() {
        parts.number_words(message);
        let first = parts.0.len();
        parts.number_function_calls(message);
        // Beside `tool_calls` they may be a copy, of which a template needs only one.
        let is_learned = conversation.answers.contains(&at) && message.get("tool_calls").is_none();
        learned_calls.extend(is_learned.then_some((at, first..parts.0.len())));
        for call in functions(message) {
            let first = parts.0.len();
            parts.number_call(call);
            learned_calls.extend(conversation.answers.contains(&at).then_some((at, first..parts.0.len())));
        }
    }
    if let Some(Value::String(name)) =
        conversation.variables["tools"].get_mut(0).and_then(|tool| function(tool).get_mut("name"))
    {
        *name = format!("{name}{}", parts.number("the list of `tools`", name));
    }
    if let Some(document) = conversation.variables["documents"].get_mut(0)
        && let Some(text) = longest_text(document)
    {
        *text = parts.number_ends("the `documents`", text);
    }

    let is_there: Vec<_> = match render(&conversation) {
        Some(probe) => {
            let numbers = probe.split(PREFIX).skip(1).filter_map(|rest| rest.get(..DIGITS)?.parse().ok());
            let numbers: BTreeSet<usize> = numbers.collect();
            (0..parts.0.len()).map(|number| numbers.contains(&number)).collect()
        }
        None => parts.0.iter().map(|part| rendered.contains(&part.text)).collect(),
    };
    for (at, numbers) in learned_calls {
        ensure!(
            numbers.is_empty() || is_there[numbers].contains(&true),
            "the chat template leaves out a tool call of message {}, so it would not be learned; give a template that \
             writes all `tool_calls` with --chat-template",
            at + 1
        );
    }
    Ok(parts
        .0
        .into_iter()
        .zip(is_there)
        .filter(|(_, is_there)| !is_there)
        .map(|(part, _)| part.name)
        .collect())
}

impl Parts {
    fn number(&mut self, name: &str, text: &str) -> String {
        self.0.push(Part { name: name.to_owned(), text: text.to_owned() });
        format!("{PREFIX}{:0DIGITS$}", self.0.len() - 1)
    }

    /// Numbers both ends of `text`, inside its spaces and outermost tags, for which templates may look.
    fn number_ends(&mut self, name: &str, text: &str) -> String {
        let trimmed = text.trim();
        let opened =
            trimmed.strip_prefix('<').and_then(|rest| rest.split_once('>')).map_or(trimmed, |tag| tag.1);
        let closed =
            opened.strip_suffix('>').and_then(|rest| rest.rsplit_once('<')).map_or(opened, |tag| tag.0);
        let words = closed.trim();
        if words.is_empty() {
            return text.to_owned();
        }
        let start = text.trim_end().len() - opened.len() + (closed.len() - closed.trim_start().len());
        let [first, last] = [(); 2].map(|()| self.number(name, words));
        format!("{}{first}{words}{last}{}", &text[..start], &text[start + words.len()..])
    }

    fn number_words(&mut self, message: &mut Value) {
        let role = message["role"].as_str().unwrap_or_default().to_owned();
        for key in REASONING {
            if let Some(reasoning) = message.get_mut(key) {
                self.number_texts("reasoning", reasoning);
            }
        }
        if let Some(Value::String(text)) = message.get_mut("content") {
            let thought = text.rfind(END_OF_REASONING).filter(|_| role == "assistant");
            let (thought, words) = text.split_at(thought.map_or(0, |at| at + END_OF_REASONING.len()));
            let name = format!("text of a message with the role `{role}`");
            *text = self.number_ends("reasoning", thought) + &self.number_ends(&name, words);
        }
    }

    /// Numbers a text, or each one in a list of texts or parts.
    fn number_texts(&mut self, name: &str, value: &mut Value) {
        match value {
            Value::String(text) => *text = self.number_ends(name, text),
            Value::Array(items) => items.iter_mut().for_each(|item| self.number_texts(name, item)),
            Value::Object(part) => {
                for (_, words) in part.iter_mut().filter(|(key, _)| WORDS.contains(&key.as_str())) {
                    self.number_texts(name, words);
                }
            }
            _ => {}
        }
    }

    /// OLMo's spelling of tool calls, which is usually text.
    fn number_function_calls(&mut self, message: &mut Value) {
        let Some(calls) = message.get_mut("function_calls").filter(|calls| !is_blank(calls)) else { return };
        let calls = match calls {
            Value::Array(calls) => calls.as_mut_slice(),
            one => std::slice::from_mut(one),
        };
        for call in calls {
            if call.is_object() {
                self.number_call(function(call));
            } else {
                self.number_texts("`function_calls`", call);
            }
        }
    }

    fn number_call(&mut self, call: &mut Value) {
        if let Some(Value::String(name)) = call.get_mut("name") {
            *name = format!("{name}{}", self.number("a tool call's name", name));
        }
        const ARGUMENTS: &str = "a tool call's arguments";
        let Some(arguments) = call.get_mut("arguments") else { return };
        if let Some(text) = longest_text(arguments) {
            *text += &self.number(ARGUMENTS, "");
        } else if let Some((key, value)) = arguments.as_object_mut().and_then(|all| all.iter_mut().next()) {
            *value = self.number(ARGUMENTS, key).into();
        }
    }
}

/// The value if it is text, or else the longest text among its own values.
fn longest_text(value: &mut Value) -> Option<&mut String> {
    match value {
        Value::String(text) => Some(text),
        Value::Object(entries) => {
            let texts = entries
                .values_mut()
                .filter_map(|value| if let Value::String(text) = value { Some(text) } else { None });
            texts.max_by_key(|text| text.len())
        }
        _ => None,
    }
}
