//! A conversation through the model's chat template, and where the assistant's words are in the result.
//!
//! A template may mark them with `{% generation %}`. Most do not, and rendering the conversation turn by turn
//! would not find them: Qwen3 drops earlier turns' thinking, and Mistral moves the system's message. So the
//! whole conversation is rendered again with a placeholder for one answer, and the answer is what differs.

use std::ops::Range;

use anyhow::{Context, Result, anyhow};
use minijinja::Environment;
use minijinja::value::Serde;
use serde_json::{Map, Value, json};

use super::conversation::{Conversation, message};
use super::jinja::{self, GENERATION_MARK};

const NAME: &str = "chat_template";
const PLACEHOLDER: &str = "\u{fdd0}answer\u{fdd0}";

/// Text, and the byte ranges of it that are learned.
pub struct Marked {
    pub text: String,
    pub learned: Vec<Range<usize>>,
}

pub struct ChatTemplate {
    jinja: Environment<'static>,
    /// The tokenizer's special tokens, any of which may end a turn.
    special: Vec<String>,
}

impl ChatTemplate {
    /// `named` holds the tokens that a template knows by name, such as `bos_token`.
    pub fn new(source: &str, named: &Map<String, Value>, special: Vec<String>) -> Result<Self> {
        let mut jinja = jinja::compile(NAME, source).map_err(|error| anyhow!("{error}"))?;
        named.iter().for_each(|(name, token)| jinja.add_global(name.clone(), Serde(token)));
        Ok(Self { jinja, special })
    }

    pub fn apply(&self, conversation: &Conversation) -> Result<Marked> {
        let Conversation { messages, tools, answers } = conversation;
        let marked = self.render_marked(messages, tools, false)?;
        let (mut text, mut learned) = (String::new(), Vec::new());
        for (at, piece) in marked.split(GENERATION_MARK).enumerate() {
            learned.extend((at % 2 == 1).then_some(text.len()..text.len() + piece.len()));
            text.push_str(piece);
        }
        let turns = messages.iter().filter(|message| message["role"] == "assistant").count();
        // The marks do not say which turn they belong to, so they serve only where every turn is learned.
        if learned.is_empty() || answers.len() < turns {
            learned = self.find_answers(conversation, &text)?;
        }
        Ok(Marked { text, learned })
    }

    fn find_answers(&self, conversation: &Conversation, text: &str) -> Result<Vec<Range<usize>>> {
        let Conversation { messages, tools, answers } = conversation;
        let (cue, mut messages) = (self.cue(conversation), messages.clone());
        let find = |&at: &usize| {
            let answer = std::mem::replace(&mut messages[at], message("assistant", PLACEHOLDER));
            let other = self.render(&messages, tools, false);
            messages[at] = answer;
            let Ok(other) = other else { return self.find_by_removal(conversation, at, text) };
            let (before, after) = other
                .split_once(PLACEHOLDER)
                .with_context(|| format!("the model's chat template leaves out message {}", at + 1))?;
            let start = shared(text.chars(), before.chars());
            let end = text.len() - shared(text[start..].chars().rev(), after.chars().rev());

            // What the template writes between the cue and the answer, such as `<think>`, the model must write.
            let cued = text[..start].rfind(&cue).map(|found| found + cue.len());
            let is_this_turn =
                |&cued: &usize| !self.special.iter().any(|token| text[cued..start].contains(token));
            // And it must learn to end its turn.
            let rest = text[end..].trim_start();
            let closing = self.special.iter().filter(|token| rest.starts_with(*token)).map(String::len).max();
            let end = closing.map_or(end, |len| text.len() - rest.len() + len);
            Ok(cued.filter(is_this_turn).unwrap_or(start)..end)
        };
        answers.iter().map(find).collect()
    }

    /// For a tool call in whose place the template allows no plain answer, as Mistral's does not.
    fn find_by_removal(&self, conversation: &Conversation, at: usize, text: &str) -> Result<Range<usize>> {
        let mut messages = conversation.messages.clone();
        messages.remove(at);
        let other = self.render(&messages, &conversation.tools, false)?;
        let after = shared(text.chars().rev(), other.chars().rev());
        let [text, other] = [text, &other].map(|whole| &whole[..whole.len() - after]);
        Ok(shared(text.chars(), other.chars())..text.len())
    }

    /// What `add_generation_prompt` appends to ask for an answer. It is empty for some templates.
    fn cue(&self, conversation: &Conversation) -> String {
        let question = &conversation.messages[..conversation.answers.first().copied().unwrap_or(0)];
        match [false, true].map(|asks| self.render(question, &conversation.tools, asks)) {
            [Ok(plain), Ok(cued)] => cued[shared(plain.chars(), cued.chars())..].to_owned(),
            _ => String::new(),
        }
    }

    fn render(&self, messages: &[Value], tools: &Value, asks: bool) -> Result<String> {
        Ok(self.render_marked(messages, tools, asks)?.replace(GENERATION_MARK, ""))
    }

    fn render_marked(&self, messages: &[Value], tools: &Value, asks: bool) -> Result<String> {
        let context =
            json!({"messages": messages, "tools": tools, "documents": null, "add_generation_prompt": asks});
        let rendered = self.jinja.get_template(NAME).and_then(|template| template.render(Serde(&context)));
        rendered.map_err(|error| anyhow!("the model's chat template rejects this conversation: {error}"))
    }
}

/// The bytes that two texts have in common before they first differ.
fn shared(left: impl Iterator<Item = char>, right: impl Iterator<Item = char>) -> usize {
    left.zip(right).take_while(|(left, right)| left == right).map(|(same, _)| same.len_utf8()).sum()
}
