//! One sample of a data file, checked, in whichever format it has.

use std::ops::Range;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::Deserialize;
use serde_json::Value;
use zero_models::Sample;

use super::conversation::{Conversation, is_system, message};
use super::scan::{Form, NOT_UTF8, non_finite_as_null};

/// What a sample holds.
pub enum Record {
    Tokens(Sample),
    Text(String),
    Completion {
        prompt: String,
        completion: String,
    },
    /// Alpaca's fields: the conversation that they stand for, whose last message is the output.
    Instruction(Conversation),
    Chat(Conversation),
}

/// A whole number, also as `7.0`, which is how data frames write a column that once held a gap.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "Value")]
struct Whole(i64);

impl TryFrom<Value> for Whole {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        let whole = value.as_f64().filter(|&number| number as i64 as f64 == number);
        let refusal =
            || format!("{:.40} is not a token; give a whole number without quotes", value.to_string());
        whole.map(|number| Self(number as i64)).ok_or_else(refusal)
    }
}

/// Those that are any `Value` have common names, and may mean something else beside another format's fields.
#[derive(Deserialize)]
struct Fields {
    input_ids: Option<Vec<Whole>>,
    labels: Option<Value>,
    attention_mask: Option<Vec<Whole>>,
    text: Option<Value>,
    messages: Option<Value>,
    conversations: Option<Value>,
    tools: Option<Value>,
    prompt: Option<Value>,
    completion: Option<Value>,
    instruction: Option<Value>,
    input: Option<Value>,
    output: Option<Value>,
    system: Option<Value>,
    history: Option<Value>,
}

impl Record {
    pub fn parse(bytes: &[u8], form: Form, vocab_size: usize) -> Result<Self> {
        let sample = str::from_utf8(bytes).ok().context(NOT_UTF8)?;
        ensure!(!sample.contains('\0'), "has a zero byte, so it is {NOT_UTF8}");
        if form == Form::Text {
            return Ok(Self::Text(sample.to_owned()));
        }
        let parsed =
            serde_json::from_str(sample).or_else(|_| serde_json::from_str(&non_finite_as_null(sample)));
        let fields: Fields = parsed.map_err(|error| {
            // The parser saw this sample alone, so it counts from the sample's start.
            let message = error.to_string();
            let problem = message.rsplit_once(" at line ").map_or(message.as_str(), |(problem, _)| problem);
            match error.line().saturating_sub(1) {
                0 => anyhow!("{problem} at column {} of the sample", error.column()),
                later => anyhow!("{problem} at column {}, {later} line(s) further on", error.column()),
            }
        })?;
        match fields {
            Fields { input_ids: Some(ids), labels, attention_mask, .. } => {
                let labels = labels.map(serde_json::from_value).transpose().context("`labels`")?;
                tokens(ids, labels, attention_mask, vocab_size).map(Self::Tokens)
            }
            Fields { messages: Some(turns), system, tools, .. }
            | Fields { conversations: Some(turns), system, tools, .. } => {
                Conversation::new(with_system(list("messages", turns)?, system), 0, tools).map(Self::Chat)
            }
            Fields {
                prompt: Some(Value::Array(prompt)),
                completion: Some(completion),
                system,
                tools,
                ..
            } => {
                let completion = match completion {
                    Value::String(text) => vec![message("assistant", &text)],
                    turns => list("completion", turns)?,
                };
                let prompt = with_system(prompt, system);
                let context = prompt.len();
                Conversation::new([prompt, completion].concat(), context, tools).map(Self::Chat)
            }
            Fields { prompt: Some(prompt), completion: Some(completion), .. } => Ok(Self::Completion {
                prompt: text("prompt", prompt)?,
                completion: text("completion", completion)?,
            }),
            Fields {
                instruction: Some(instruction), output: Some(output), input, system, history, ..
            } => {
                let history = history.map(serde_json::from_value).transpose();
                let mut pairs: Vec<(String, String)> = history
                    .context("`history` must be a list of [question, answer] pairs")?
                    .unwrap_or_default();
                let mut question = text("instruction", instruction)?;
                let input = input.map(|input| text("input", input)).transpose()?;
                question.extend(input.filter(|input| !input.is_empty()).map(|input| format!("\n\n{input}")));
                pairs.push((question, text("output", output)?));
                let turns =
                    pairs.iter().flat_map(|pair| [message("user", &pair.0), message("assistant", &pair.1)]);
                let turns = system_message(system).into_iter().chain(turns).collect();
                Conversation::new(turns, 0, None).map(Self::Instruction)
            }
            Fields { labels: Some(Value::Array(_)), .. } => bail!("has `labels` but no `input_ids`"),
            Fields { text: Some(given), .. } => text("text", given).map(Self::Text),
            _ => bail!(
                "has neither `text` nor `input_ids`, `messages`, `prompt` with `completion`, or `instruction` \
                 with `output`"
            ),
        }
    }
}

/// A whole number counts, because a table turns the answer "42" into one.
fn text(name: &str, value: Value) -> Result<String> {
    match value {
        Value::String(text) => Ok(text),
        Value::Number(number) if !number.is_f64() => Ok(number.to_string()),
        _ => bail!("`{name}` is not text; put it in quotes"),
    }
}

fn list(name: &str, value: Value) -> Result<Vec<Value>> {
    let Value::Array(turns) = value else {
        bail!("`{name}` is not a list of objects with `role` and `content`")
    };
    Ok(turns)
}

/// Puts a sample's `system` first, unless its messages have their own.
fn with_system(mut turns: Vec<Value>, system: Option<Value>) -> Vec<Value> {
    if !turns.iter().any(is_system) {
        turns.splice(..0, system_message(system));
    }
    turns
}

fn system_message(system: Option<Value>) -> Option<Value> {
    system?.as_str().filter(|text| !text.is_empty()).map(|text| message("system", text))
}

fn tokens(
    ids: Vec<Whole>,
    labels: Option<Vec<Whole>>,
    mask: Option<Vec<Whole>>,
    vocab_size: usize,
) -> Result<Sample> {
    for (name, given) in [("labels", &labels), ("attention_mask", &mask)] {
        let found = given.as_ref().map_or(ids.len(), Vec::len);
        ensure!(found == ids.len(), "`{name}` has {found} entries, but `input_ids` has {}", ids.len());
    }
    let kept = mask.map_or(Ok(0..ids.len()), |mask| unpadded(&mask))?;
    let keep = |all: Vec<Whole>| all[kept.clone()].iter().map(|whole| whole.0).collect();
    Ok(Sample::new(keep(ids), labels.map(keep), vocab_size)?)
}

/// Where the real tokens are in a line that was padded in advance.
fn unpadded(mask: &[Whole]) -> Result<Range<usize>> {
    let start = mask.iter().take_while(|keep| keep.0 == 0).count();
    let end = start + mask[start..].iter().take_while(|keep| keep.0 == 1).count();
    let is_padding = mask[end..].iter().all(|keep| keep.0 == 0);
    ensure!(is_padding, "`attention_mask` must be one run of ones, with zeros before or after it");
    Ok(start..end)
}
