//! A conversation through a chat template, and where the assistant's words are in the result.
//!
//! A template may mark them with `{% generation %}`. Most do not, and rendering the conversation turn by turn
//! would not find them: Qwen3 drops earlier turns' thinking, and Mistral moves the system's message. So the
//! whole conversation is rendered again with a placeholder for one answer, and the answer is what differs.

mod audit;
mod content;
pub mod jinja;
mod json;
mod strings;
pub mod templates;

use std::ops::Range;

use serde_json::{Map, Value, json};

use self::jinja::{GENERATION_MARK, Jinja};
use crate::error::{Checked, bail, within};
use crate::findings::{Flaw, Verdict};
use crate::model::tokenizer::{END, NO_END_TOKEN, Tokenizer};
use crate::sample::conversation::{Conversation, message};

/// Digits survive escaping and changes of case.
const PLACEHOLDER: &str = "58201746390517284463";
const UNCLOSED: &str = "the chat template gives an answer no end token that is learned; write `eos_token` after it, \
                        inside any generation tags";
const SPELLED_OUT: &str =
    "the tokenizer splits the token that ends an answer into pieces; set its `normalized` to false";

/// Text, and the byte ranges of it that are learned.
pub struct Marked {
    pub text: String,
    pub learned: Vec<Range<usize>>,
}

pub struct ChatTemplate {
    jinja: Jinja,
    /// The tokens that may end a turn, with their ids.
    closers: Vec<(String, u32)>,
    /// What it writes between a plain answer and the token that ends the turn. Usually nothing.
    before_closer: String,
    /// The closers whose text the tokenizer does not recognise after a word.
    spelled_out: Vec<u32>,
    /// Whether it writes an end-of-text token that the model does not name.
    lacks_end_token: bool,
    /// Whether it prints tool arguments as they come, and so needs JSON text to stay text.
    takes_text_arguments: bool,
    /// The roles whose text it reads only from a list of parts.
    part_roles: Vec<&'static str>,
}

impl ChatTemplate {
    pub fn new(source: &str, tokenizer: &Tokenizer) -> Checked<Self> {
        let jinja = jinja::compile(source)?.with_globals(tokenizer.named());
        let variables = Map::from_iter(["tools", "documents"].map(|name| (name.to_owned(), Value::Null)));
        let render = |messages: &[Value]| jinja.render(messages, &variables, false).unwrap_or_default();
        // A part's words are under `text`.
        let part_roles =
            if source.contains("text") { content::roles_needing_parts(render) } else { Vec::new() };
        let answered =
            |answer: Value| render(&content::with_parts(&[message("user", "?"), answer], &part_roles));

        let plain = answered(message("assistant", PLACEHOLDER)).replace(GENERATION_MARK, "");
        let after = plain.split_once(PLACEHOLDER).map_or("", |(_, after)| after);
        let (mut closers, mut spelled_out) = (Vec::new(), Vec::new());
        for (&id, token) in tokenizer.added() {
            let (text, is_end) = (&token.content, tokenizer.end().is_some_and(|end| end.1 == id));
            // A token with which every answer ends need not be marked as special.
            if token.special || is_end || after.trim_end().ends_with(text) {
                closers.push((text.clone(), id));
            }
        }
        let first_closer = closers.iter().filter_map(|(text, _)| after.find(text)).min();
        let before_closer = &after[..first_closer.unwrap_or(0)];
        for (text, id) in closers.iter().filter(|(text, _)| plain.contains(text) || source.contains(text)) {
            let tokens = tokenizer.encode(&format!("a{before_closer}{text}"), false)?;
            spelled_out.extend((!tokens.get_ids().contains(id)).then_some(*id));
        }
        let before_closer = before_closer.to_owned();

        let called = |arguments: Value| {
            let call = json!({"id": "abcdefghi", "type": "function", "function": {"name": "f", "arguments": arguments}});
            answered(json!({"role": "assistant", "content": "", "tool_calls": [call]}))
        };
        let (as_text, as_object) = (called(r#"{"key": "value"}"#.into()), called(json!({"key": "value"})));
        let takes_text_arguments = as_text.contains(r#"{"key": "value"}"#)
            && (as_object.is_empty() || as_object.contains("{'key': 'value'}"));
        let lacks_end_token = source.contains(END) && tokenizer.end().is_none();
        Ok(Self {
            jinja,
            closers,
            before_closer,
            spelled_out,
            lacks_end_token,
            takes_text_arguments,
            part_roles,
        })
    }

    /// With a `verdict`, it also notes what the template leaves out, and how the answers end.
    pub fn apply(&self, mut conversation: Conversation, verdict: Option<&mut Verdict>) -> Checked<Marked> {
        let is_decoded = self.takes_text_arguments || conversation.decode_arguments();
        content::fit_results(&mut conversation.messages, |messages| {
            self.render(messages, &conversation.variables, false).ok()
        });
        let Conversation { messages, variables, answers } = &conversation;
        let marked = self.render_marked(messages, variables, false)?;
        let (mut text, mut learned) = (String::new(), Vec::new());
        for (at, piece) in marked.split(GENERATION_MARK).enumerate() {
            learned.extend((at % 2 == 1).then_some(text.len()..text.len() + piece.len()));
            text.push_str(piece);
        }
        let turns = messages.iter().filter(|message| message["role"] == "assistant").count();
        // The marks do not say which turn they belong to, so they serve only where every turn is learned.
        if learned.is_empty() || answers.len() < turns {
            learned = self.find_answers(&conversation, &text)?;
        }
        let marked = Marked { text, learned };
        if let Some(verdict) = verdict {
            let render = |probe: &Conversation| self.render(&probe.messages, &probe.variables, false).ok();
            verdict
                .flaws
                .extend(audit::dropped(conversation, &marked.text, render)?.into_iter().map(Flaw::Dropped));
            verdict.flaws.extend((!is_decoded).then_some(Flaw::UndecodedArguments));
            self.note_ends(&marked, verdict);
        }
        Ok(marked)
    }

    fn note_ends(&self, Marked { text, learned }: &Marked, verdict: &mut Verdict) {
        for (at, range) in learned.iter().enumerate() {
            // One answer may be several generation blocks.
            if learned
                .get(at + 1)
                .is_some_and(|next| next.start >= range.end && text[range.end..next.start].trim().is_empty())
            {
                continue;
            }
            let answer = text[range.clone()].trim_end();
            match self.longest_closer(|token| answer.ends_with(token)) {
                Some((_, id)) if self.spelled_out.contains(id) => {
                    verdict.flaws.insert(Flaw::NoEnd(SPELLED_OUT))
                }
                Some((_, id)) => verdict.ends.insert(*id),
                None => verdict.flaws.insert(Flaw::NoEnd(if self.lacks_end_token {
                    NO_END_TOKEN
                } else {
                    UNCLOSED
                })),
            };
        }
    }

    fn longest_closer(&self, matches: impl Fn(&str) -> bool) -> Option<&(String, u32)> {
        self.closers.iter().filter(|(token, _)| matches(token)).max_by_key(|(token, _)| token.len())
    }

    fn find_answers(&self, conversation: &Conversation, text: &str) -> Checked<Vec<Range<usize>>> {
        let Conversation { messages, variables, answers } = conversation;
        let (cue, mut messages) = (self.cue(conversation), messages.clone());
        let find = |&at: &usize| {
            // A plain answer in a call's place may take the call's result with it, or be rejected for that result. So a
            // call is sought in the conversation up to it, if that renders as the whole does.
            if messages[at].get("tool_calls").is_some()
                && let Ok(start) = self.render(&messages[..=at], variables, false)
                && let Ok(Some(call)) = self.find_answer(&mut messages[..=at], at, variables, &cue, &start)
                && text.starts_with(&start[..call.end])
            {
                return Ok(call);
            }
            match self.find_answer(&mut messages, at, variables, &cue, text)? {
                Some(answer) => Ok(answer),
                None => self.find_by_removal(conversation, at, text),
            }
        };
        answers.iter().map(find).collect()
    }

    /// Where message `at` is in `text`, which `messages` render as. None if no plain answer may take its place.
    fn find_answer(
        &self,
        messages: &mut [Value],
        at: usize,
        variables: &Map<String, Value>,
        cue: &str,
        text: &str,
    ) -> Checked<Option<Range<usize>>> {
        let answer = std::mem::replace(&mut messages[at], message("assistant", PLACEHOLDER));
        let other = self.render(messages, variables, false);
        messages[at] = answer;
        let Ok(other) = other else { return Ok(None) };
        let Some((before, after)) = other.split_once(PLACEHOLDER) else {
            bail!("the model's chat template leaves out message {}", at + 1)
        };
        let start = shared(text.chars(), before.chars());
        let end = text.len() - shared(text[start..].chars().rev(), after.chars().rev());

        // What the template writes between the cue and the answer, such as `<think>`, the model must write.
        let cued = text[..start].rfind(cue).map(|found| found + cue.len());
        let is_this_turn =
            |&cued: &usize| self.longest_closer(|token| text[cued..start].contains(token)).is_none();
        // And it must learn to end its turn.
        let rest = text[end..].strip_prefix(&self.before_closer).unwrap_or(&text[end..]).trim_start();
        let closing = self.longest_closer(|token| rest.starts_with(token));
        let end = closing.map_or(end, |(token, _)| text.len() - rest.len() + token.len());
        Ok(Some(cued.filter(is_this_turn).unwrap_or(start)..self.whole_tokens(text, end)))
    }

    /// Moves `end` out of a closing token. Texts that end in different tokens, such as `<|eom_id|>` and `<|eot_id|>`,
    /// still share their last characters.
    fn whole_tokens(&self, text: &str, end: usize) -> usize {
        let past = |(token, _): &(String, u32)| {
            let mut starts = end.saturating_sub(token.len() - 1)..end;
            starts
                .find(|&start| text.as_bytes()[start..].starts_with(token.as_bytes()))
                .map(|start| start + token.len())
        };
        self.closers.iter().filter_map(past).max().unwrap_or(end)
    }

    /// For a tool call in whose place the template allows no plain answer, as Mistral's does not.
    fn find_by_removal(&self, conversation: &Conversation, at: usize, text: &str) -> Checked<Range<usize>> {
        let mut messages = conversation.messages.clone();
        messages.remove(at);
        let other = self.render(&messages, &conversation.variables, false)?;
        let after = shared(text.chars().rev(), other.chars().rev());
        let [kept, other] = [text, &other].map(|whole| &whole[..whole.len() - after]);
        Ok(shared(kept.chars(), other.chars())..self.whole_tokens(text, kept.len()))
    }

    /// What `add_generation_prompt` appends to ask for an answer. It is empty for some templates.
    fn cue(&self, conversation: &Conversation) -> String {
        let question = &conversation.messages[..conversation.answers.first().copied().unwrap_or(0)];
        match [false, true].map(|asks| self.render(question, &conversation.variables, asks)) {
            [Ok(plain), Ok(cued)] => cued[shared(plain.chars(), cued.chars())..].to_owned(),
            _ => String::new(),
        }
    }

    fn render(&self, messages: &[Value], variables: &Map<String, Value>, asks: bool) -> Checked<String> {
        Ok(self.render_marked(messages, variables, asks)?.replace(GENERATION_MARK, ""))
    }

    fn render_marked(
        &self,
        messages: &[Value],
        variables: &Map<String, Value>,
        asks: bool,
    ) -> Checked<String> {
        let rendered = self.jinja.render(&content::with_parts(messages, &self.part_roles), variables, asks);
        rendered.map_err(within("the model's chat template rejects this conversation"))
    }
}

/// The bytes that two texts have in common before they first differ.
fn shared(left: impl Iterator<Item = char>, right: impl Iterator<Item = char>) -> usize {
    left.zip(right).take_while(|(left, right)| left == right).map(|(same, _)| same.len_utf8()).sum()
}
