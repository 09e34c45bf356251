//! One sample, checked, in whichever format it has. A field that would change what is learned is honoured or refused.

use std::ops::Range;

use serde_json::Value;

use super::conversation::Conversation;
use super::fields::{Fields, is_blank, numbers, token};
use super::message::{Message, message, role_of, switch};
use super::{IGNORED_LABEL, documents};
use crate::error::{Checked, Problem, bail, ensure, within};
use crate::names::{MASKS, MEDIA, NEAR_LABELS, PACKING, PREFERENCES, RATINGS, SWITCHES, WEIGHTS};

/// What a sample holds.
pub enum Record {
    Tokens {
        ids: Vec<i64>,
        labels: Vec<i64>,
        /// Where each document but the first starts.
        starts: Vec<usize>,
    },
    Text(String),
    Completion {
        prompt: String,
        completion: String,
    },
    /// Alpaca's fields: the conversation that they stand for, whose last message is the output.
    Instruction(Conversation),
    Chat(Conversation),
}

impl Record {
    pub fn new(mut fields: Fields) -> Checked<Self> {
        refuse_other_tasks(&fields)?;
        // A table of mixed formats has empty text where a row has another format.
        let is_given = |name: &str| fields.get(name).is_some_and(|value| value != "");
        let has_both = |names: [&str; 2]| names.iter().all(|name| fields.get(name).is_some());
        let [pair, alpaca] = [["prompt", "completion"], ["instruction", "output"]];
        let [fills_pair, fills_alpaca] =
            [pair, alpaca].map(|names| has_both(names) && names.into_iter().any(is_given));
        if is_given("input_ids") {
            return tokens(fields);
        }
        if let Some(mask) = MASKS.iter().find(|mask| fields.has(mask)) {
            bail!("has `{mask}` but no `input_ids`; a mask can only go with the tokens that it was made for");
        }
        if let Some(name) = PACKING.iter().find(|name| fields.has(name)) {
            bail!(
                "has `{name}` but no `input_ids`; the bounds of packed samples can only go with the tokens that they \
                 were made for"
            );
        }
        let turns = ["messages", "conversations"].into_iter().find(|name| is_given(name));
        if turns.is_some() || fills_pair || fills_alpaca {
            // Beside plain text, a `label` of 0 is a class.
            refuse_bad_answer(&fields, |rating| switch(rating) == Some(false))?;
        }
        if let Some(name) = turns {
            let turns = messages(name, fields.take_structured(name)?.unwrap_or_default())?;
            chat(turns, fields)
        } else if fills_pair || has_both(pair) && !fills_alpaca && !is_given("text") {
            completion(fields)
        } else if fills_alpaca || has_both(alpaca) && !is_given("text") {
            instruction(fields)
        } else if fields.get("labels").is_some_and(Value::is_array) {
            bail!("has `labels` but no `input_ids`")
        } else if fields.get("text").is_some() {
            text("text", &mut fields).map(Self::Text)
        } else {
            Err(fields.unknown_format())
        }
    }
}

fn refuse_other_tasks(fields: &Fields) -> Checked<()> {
    let find = |names: &[&'static str]| names.iter().copied().find(|name| fields.has(name));
    if let Some(name) = find(&PREFERENCES) {
        bail!(
            "has `{name}`, so it is preference data, which needs a loss such as DPO's; to learn the good answers \
             alone, map them, as in --columns completion=chosen,rejected=; --columns {name}= ignores the field"
        );
    }
    if let Some(name) = find(&MEDIA) {
        bail!(
            "has `{name}`, but only text can be trained on, not pictures or sound; to train without it, pass \
             --columns {name}="
        );
    }
    let is_scaled =
        |name: &&str| fields.get(name).is_some_and(|value| !is_blank(value) && switch(value) != Some(true));
    if let Some(name) = WEIGHTS.into_iter().find(is_scaled) {
        bail!(
            "has a `{name}` other than 1, but all samples weigh the same; to accept that, pass --columns {name}="
        );
    }
    if let Some(name) = SWITCHES.into_iter().find(|name| fields.get(name).and_then(switch) == Some(false)) {
        bail!(
            "has a `{name}` of 0 or false, but every sample is learned; remove such samples, or pass --columns {name}= \
             if the field means something else"
        );
    }
    refuse_bad_answer(fields, |rating| rating == false)
}

fn refuse_bad_answer(fields: &Fields, is_bad: impl Fn(&Value) -> bool) -> Checked<()> {
    if let Some(name) = RATINGS.iter().find(|name| fields.get(name).is_some_and(&is_bad)) {
        bail!(
            "has a false `{name}`, so it is preference data and its answer is one to avoid; remove such samples, or \
             pass --columns {name}= if the field means something else"
        );
    }
    Ok(())
}

/// Messages that end unanswered are the prompt of a `completion` or `output` beside them.
fn chat(turns: Vec<Value>, mut fields: Fields) -> Checked<Record> {
    let answer = match turns.last().and_then(role_of).as_deref() {
        None | Some("assistant") => None,
        Some("user") => ["completion", "output"].into_iter().find(|name| fields.has(name)),
        Some(_) => fields.has("completion").then_some("completion"),
    };
    let Some(name) = answer else { return Conversation::new(Vec::new(), turns, fields).map(Record::Chat) };
    let answer = Side::take(name, &mut fields)?.into_turns("assistant");
    answered(turns, answer, fields)
}

/// A prompt or a completion.
enum Side {
    Text(String),
    Turns(Vec<Value>),
}

impl Side {
    fn take(name: &str, fields: &mut Fields) -> Checked<Self> {
        if fields.get(name).is_some_and(Value::is_array) {
            return messages(name, fields.take(name).unwrap_or_default()).map(Self::Turns);
        }
        let text = text(name, fields)?;
        let is_repr = text.starts_with("[{'")
            && ["'role': 'user'", "'role': 'assistant'"].iter().any(|role| text.contains(role));
        ensure!(!is_repr, "`{name}` holds messages as Python prints them; write them with `json.dumps`");
        // Any other JSON is an answer's own text.
        let is_turn = |turn: &Value| {
            role_of(turn).is_some()
                && ["content", "value", "tool_calls"].iter().any(|key| turn.get(*key).is_some())
        };
        Ok(match serde_json::from_str::<Vec<Value>>(&text) {
            Ok(turns) if turns.iter().any(is_turn) => Self::Turns(turns),
            _ => Self::Text(text),
        })
    }

    fn into_turns(self, role: &str) -> Vec<Value> {
        match self {
            Self::Text(text) => vec![message(role, &text)],
            Self::Turns(turns) => turns,
        }
    }
}

fn completion(mut fields: Fields) -> Checked<Record> {
    match (Side::take("prompt", &mut fields)?, Side::take("completion", &mut fields)?) {
        (Side::Text(prompt), Side::Text(completion)) => {
            let names = ["system", "history", "tools", "documents", "input"];
            if let Some(name) = names.into_iter().find(|name| is_lost(&fields, name, &prompt)) {
                bail!(
                    "has `{name}`, for which a `prompt` and `completion` of plain text have no place; write it into the \
                     prompt, give the sample as `messages`, or pass --columns {name}= to train without it"
                );
            }
            Ok(Record::Completion { prompt, completion })
        }
        (prompt, completion) => {
            let prompt = prompt.into_turns("user");
            ensure!(
                prompt.iter().any(|turn| !is_lost(
                    &fields,
                    "input",
                    turn["content"].as_str().unwrap_or_default()
                )) || !fields.has("input"),
                "has `input`, which only goes with `instruction` and `output`; write it into the prompt, or pass \
                 --columns input= to train without it"
            );
            answered(prompt, completion.into_turns("assistant"), fields)
        }
    }
}

/// Whether a field says something that the `prompt` does not hold already.
fn is_lost(fields: &Fields, name: &str, prompt: &str) -> bool {
    fields.has(name)
        && !fields.get(name).and_then(Value::as_str).is_some_and(|text| prompt.contains(text.trim()))
}

/// A completion may be the whole conversation, as UltraFeedback's are. Its copy of the prompt then serves as the prompt.
fn answered(mut prompt: Vec<Value>, mut completion: Vec<Value>, fields: Fields) -> Checked<Record> {
    if let Some(end) = end_of_repeat(&prompt, &completion) {
        prompt = completion.drain(..end).collect();
    }
    Conversation::new(prompt, completion, fields).map(Record::Chat)
}

/// Where the prompt's turns end in a completion that repeats them and goes on.
fn end_of_repeat(prompt: &[Value], completion: &[Value]) -> Option<usize> {
    if prompt.is_empty() || completion.len() <= prompt.len() {
        return None;
    }
    let said = |turn: &Value| {
        let turn = Message::new(turn.clone()).ok()?;
        let content = &turn.fields["content"];
        let words = content.as_str().map_or_else(|| content.to_string(), |text| text.trim().to_owned());
        Some((turn.role().to_owned(), words))
    };
    let prompt: Vec<_> = prompt.iter().map(said).collect::<Option<_>>()?;
    let turns: Vec<_> = completion[..completion.len() - 1].iter().map(said).collect::<Option<_>>()?;
    let start = turns.windows(prompt.len()).position(|window| window == prompt.as_slice())?;
    // One that opens with an answer is a continuation, in which the user may well say the same again.
    (start == 0 || turns[0].0 != "assistant").then_some(start + prompt.len())
}

fn instruction(mut fields: Fields) -> Checked<Record> {
    let history = fields.take_structured("history")?.map(serde_json::from_value).transpose();
    let mut pairs: Vec<(String, String)> =
        history.map_err(within("`history` must be a list of [question, answer] pairs"))?.unwrap_or_default();
    let (mut question, input) = (text("instruction", &mut fields)?, text("input", &mut fields)?);
    if !input.is_empty() {
        question = format!("{question}\n\n{input}");
    }
    pairs.push((question, text("output", &mut fields)?));
    let turns = pairs.iter().flat_map(|pair| [message("user", &pair.0), message("assistant", &pair.1)]);
    Conversation::new(Vec::new(), turns.collect(), fields).map(Record::Instruction)
}

/// A whole number counts, because a table turns the answer "42" into one.
fn text(name: &str, fields: &mut Fields) -> Checked<String> {
    match fields.take(name) {
        None => Ok(String::new()),
        Some(Value::String(text)) => Ok(text),
        Some(Value::Number(number)) if !number.is_f64() => Ok(number.to_string()),
        _ => bail!("`{name}` is not text; put it in quotes"),
    }
}

fn messages(name: &str, value: Value) -> Checked<Vec<Value>> {
    let Value::Array(turns) = value else {
        bail!("`{name}` is not a list of objects with `role` and `content`")
    };
    Ok(turns)
}

fn tokens(mut fields: Fields) -> Checked<Record> {
    let is_list =
        |value: &Value| value.is_array() || value.as_str().is_some_and(|text| text.starts_with('['));
    let is_near = |name: &&str| fields.has(name) && fields.get(name).is_some_and(is_list);
    if let Some(name) = NEAR_LABELS.into_iter().find(is_near).filter(|_| !fields.has("labels")) {
        bail!(
            "has a list in `{name}` but no `labels`; pass --columns labels={name} if it holds the tokens to learn, or \
             --columns {name}= to learn every token"
        );
    }
    let ids = numbers(&mut fields, "input_ids", token)?.unwrap_or_default();
    let mut beside_ids = |name: &str, number| {
        let list = numbers(&mut fields, name, number)?;
        let found = list.as_ref().map_or(ids.len(), Vec::len);
        ensure!(found == ids.len(), "`{name}` has {found} entries, but `input_ids` has {}", ids.len());
        Ok(list)
    };
    let mut labels = beside_ids("labels", token)?.unwrap_or_else(|| ids.clone());
    for name in MASKS {
        for (label, learns) in labels.iter_mut().zip(beside_ids(name, bit)?.unwrap_or_default()) {
            if learns == 0 {
                *label = IGNORED_LABEL;
            }
        }
    }
    let kept = beside_ids("attention_mask", bit)?.map_or(Ok(0..ids.len()), |mask| unpadded(&mask))?;
    let starts = documents::starts(&mut fields, ids.len(), &kept)?;
    starts.iter().for_each(|start| labels[kept.start + start] = IGNORED_LABEL);
    Ok(Record::Tokens { ids: ids[kept.clone()].to_vec(), labels: labels[kept].to_vec(), starts })
}

fn bit(value: &Value) -> Checked<i64> {
    switch(value).map(i64::from).ok_or_else(|| Problem(format!("{:.40} is not 0 or 1", value.to_string())))
}

/// Where the real tokens are in a line that was padded in advance.
fn unpadded(mask: &[i64]) -> Checked<Range<usize>> {
    let start = mask.iter().take_while(|&&keep| keep == 0).count();
    let end = start + mask[start..].iter().take_while(|&&keep| keep == 1).count();
    ensure!(
        !mask[end..].contains(&1),
        "`attention_mask` must be one run of ones, with zeros before or after it"
    );
    Ok(start..end)
}
