//! A message's `content` in the shape that a template reads: text, a list of parts, or a tool's result as data.

use std::borrow::Cow;

use serde_json::{Value, json};

use super::PLACEHOLDER;
use crate::sample::conversation::message;

/// The roles whose words a template writes only if they come as parts, as many multimodal models' do.
pub fn roles_needing_parts(render: impl Fn(&[Value]) -> String) -> Vec<&'static str> {
    let call = json!({"id": "abcdefghi", "type": "function", "function": {"name": "f", "arguments": {}}});
    let call = json!({"role": "assistant", "content": "", "tool_calls": [call]});
    let result = json!({"role": "tool", "content": PLACEHOLDER, "tool_call_id": "abcdefghi"});
    let (question, answer) = (message("user", "?"), message("assistant", "!"));
    let probes = [
        ("system", vec![message("system", PLACEHOLDER), question.clone(), answer.clone()]),
        ("user", vec![message("user", PLACEHOLDER), answer]),
        ("assistant", vec![question.clone(), message("assistant", PLACEHOLDER)]),
        ("tool", vec![question, call, result]),
    ];
    let all = ["system", "user", "assistant", "tool"];
    let mut needing = Vec::new();
    for (role, messages) in probes {
        let shows = |roles: &[&str]| render(&with_parts(&messages, roles)).contains(PLACEHOLDER);
        let others: Vec<_> = all.into_iter().filter(|other| *other != role).collect();
        if !shows(&[]) && !shows(&others) && (shows(&[role]) || shows(&all)) {
            needing.push(role);
        }
    }
    needing
}

/// The messages, with the text of those that have one of the `roles` as a single part.
pub fn with_parts<'a>(messages: &'a [Value], roles: &[&str]) -> Cow<'a, [Value]> {
    if roles.is_empty() {
        return Cow::Borrowed(messages);
    }
    let mut messages = messages.to_vec();
    for message in &mut messages {
        if message["content"].is_string() && roles.iter().any(|role| message["role"] == *role) {
            let text = message["content"].take();
            message["content"] = json!([{"type": "text", "text": text}]);
        }
    }
    Cow::Owned(messages)
}

/// Replaces the tools' results that are objects or lists by their JSON text, unless the template writes them all.
pub fn fit_results(messages: &mut [Value], render: impl Fn(&[Value]) -> Option<String>) {
    let results: Vec<_> = (0..messages.len()).filter(|&at| !messages[at]["content"].is_string()).collect();
    if results.is_empty() {
        return;
    }
    let mut probe = messages.to_vec();
    for &at in &results {
        let object = json!({"key": PLACEHOLDER});
        probe[at]["content"] = if messages[at]["content"].is_array() { json!([object]) } else { object };
    }
    let writes_all = render(&probe).is_some_and(|text| text.matches(PLACEHOLDER).count() >= results.len());
    if !writes_all || render(messages).is_none() {
        for at in results {
            messages[at]["content"] = super::json::text(&messages[at]["content"]).into();
        }
    }
}
