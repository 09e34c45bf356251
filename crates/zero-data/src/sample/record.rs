//! One sample, checked, in whichever format it has. A field that would change what is learned is honoured or refused.

use std::ops::Range;

use serde_json::Value;

use super::IGNORED_LABEL;
use super::conversation::Conversation;
use super::fields::{Fields, MASKS, MEDIA, PACKING, PREFERENCES, RATINGS, WEIGHTS, is_blank};
use super::message::{message, switch};
use crate::error::{Checked, Problem, bail, ensure, within};

/// What a sample holds.
pub enum Record {
    Tokens {
        ids: Vec<i64>,
        labels: Vec<i64>,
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
        let turns = ["messages", "conversations"].into_iter().find(|name| is_given(name));
        if turns.is_some() || fills_pair || fills_alpaca {
            // Beside plain text, a `label` of 0 is a class.
            refuse_bad_answer(&fields, |rating| switch(rating) == Some(false))?;
        }
        if let Some(name) = turns {
            let turns = messages(name, fields.take_structured(name)?.unwrap_or_default())?;
            Conversation::new(Vec::new(), turns, fields).map(Self::Chat)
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
             alone, map them, as in --columns completion=chosen,rejected="
        );
    }
    if let Some(name) = find(&MEDIA) {
        bail!(
            "has `{name}`, but only text can be trained on, not pictures or sound; to train without it, pass \
             --columns {name}="
        );
    }
    if let Some(name) = find(&PACKING) {
        bail!(
            "has `{name}`, as packed samples do, and attention would cross them; give the samples unpacked"
        );
    }
    let is_scaled =
        |name: &&str| fields.get(name).is_some_and(|value| !is_blank(value) && switch(value) != Some(true));
    if let Some(name) = WEIGHTS.into_iter().find(is_scaled) {
        bail!(
            "has a `{name}` other than 1, but all samples weigh the same; to accept that, pass --columns {name}="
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

fn completion(mut fields: Fields) -> Checked<Record> {
    let is_list = |name| fields.get(name).is_some_and(Value::is_array);
    if !is_list("prompt") && !is_list("completion") {
        let (prompt, completion) = (text("prompt", &mut fields)?, text("completion", &mut fields)?);
        return Ok(Record::Completion { prompt, completion });
    }
    let mut turns = |name, role| match fields.take(name).unwrap_or_default() {
        Value::String(text) => Ok(vec![message(role, &text)]),
        turns => messages(name, turns),
    };
    let (prompt, completion) = (turns("prompt", "user")?, turns("completion", "assistant")?);
    Conversation::new(prompt, completion, fields).map(Record::Chat)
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
    Ok(Record::Tokens { ids: ids[kept.clone()].to_vec(), labels: labels[kept].to_vec() })
}

fn numbers(fields: &mut Fields, name: &str, number: fn(&Value) -> Checked<i64>) -> Checked<Option<Vec<i64>>> {
    let Some(list) = fields.take_structured(name)? else { return Ok(None) };
    let Value::Array(list) = list else { bail!("`{name}` is not a list of whole numbers") };
    list.iter().map(number).collect::<Checked<_>>().map(Some).map_err(within(format_args!("`{name}`")))
}

/// A whole number, also as `7.0`, which is how data frames write a column that once held a gap.
fn token(value: &Value) -> Checked<i64> {
    let whole = value.as_f64().filter(|&number| number as i64 as f64 == number);
    let refusal = || format!("{:.40} is not a token; give a whole number without quotes", value.to_string());
    whole.map(|number| number as i64).ok_or_else(|| Problem(refusal()))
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
