//! A sample's fields under the names that this crate knows, with the column mapping applied.

use std::fmt;

use serde::Deserializer;
use serde::de::{self, IgnoredAny, MapAccess, Visitor};
use serde_json::{Map, Value};

use crate::Options;
use crate::error::{Checked, Problem, bail, ensure};
use crate::read::scan::non_finite_as_null;
use crate::read::{Form, NOT_UTF8};

/// The fields that make each format, in the order in which formats are tried.
pub const FORMATS: [&[&str]; 5] = [
    &["input_ids"],
    &["messages", "conversations"],
    &["prompt", "completion"],
    &["instruction", "output"],
    &["text"],
];
/// Each says which of `input_ids` are learned.
pub const MASKS: [&str; 9] = [
    "assistant_masks",
    "assistant_mask",
    "assistant_tokens_mask",
    "completion_mask",
    "completion_masks",
    "response_mask",
    "loss_mask",
    "loss_masks",
    "loss_weights",
];
/// As a list beside `input_ids`, each may be the labels or a classifier's targets.
pub const NEAR_LABELS: [&str; 2] = ["label_ids", "label"];
pub const PREFERENCES: [&str; 10] = [
    "chosen",
    "rejected",
    "chosen_response",
    "rejected_response",
    "chosen_messages",
    "rejected_messages",
    "chosen_input_ids",
    "rejected_input_ids",
    "chosen_ids",
    "rejected_ids",
];
/// Each says whether the answer is a good one.
pub const RATINGS: [&str; 2] = ["label", "kto_tag"];
pub const MEDIA: [&str; 10] = [
    "image",
    "images",
    "image_url",
    "image_path",
    "pixel_values",
    "video",
    "videos",
    "audio",
    "audios",
    "input_features",
];
/// Each says where the documents of a row that was packed in advance start.
pub const PACKING: [&str; 6] =
    ["position_ids", "seq_lengths", "seq_lens", "cu_seqlens", "cu_seq_lens", "cu_seq_lens_q"];
/// Each would scale a whole sample's loss.
pub const WEIGHTS: [&str; 3] = ["loss_weight", "loss_scale", "sample_weight"];
/// As 0 or false, each asks not to learn the sample. With any other value it is an ordinary column.
pub const SWITCHES: [&str; 3] = ["weight", "train", "training"];
const OTHERS: [&str; 9] = [
    "labels",
    "attention_mask",
    "input",
    "system",
    "history",
    "tools",
    "functions",
    "documents",
    "chat_template_kwargs",
];

/// Whether a field can change what a sample trains, or have it refused.
pub fn is_known(name: &str) -> bool {
    let others: [&[&str]; 9] =
        [&OTHERS, &MASKS, &NEAR_LABELS, &SWITCHES, &PREFERENCES, &RATINGS, &MEDIA, &PACKING, &WEIGHTS];
    FORMATS.iter().chain(&others).any(|names| names.contains(&name))
}

/// What is wrong with a sample whose fields, called `names`, make no format.
pub fn unknown_format(names: &[String]) -> String {
    let names: Vec<_> = names.iter().map(|name| format!("`{}`", name.escape_debug())).collect();
    format!(
        "has neither `text` nor `input_ids`, `messages`, `prompt` with `completion`, or `instruction` with `output`; \
         its fields are {:.400}; name those to use, as in --columns prompt=question,completion=answer",
        if names.is_empty() { "none".to_owned() } else { names.join(", ") }
    )
}

/// Whether a value stands for a gap in a table.
pub fn is_blank(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::String(text) => ["", "[]", "{}"].contains(&text.trim()),
        Value::Array(items) => items.is_empty(),
        Value::Object(entries) => entries.is_empty(),
        _ => false,
    }
}

/// A list or object, which a table may keep as JSON text. None for a gap.
pub fn structured(name: &str, value: Value) -> Checked<Option<Value>> {
    let value = match value {
        Value::String(text) if text.trim().is_empty() => Value::Null,
        Value::String(text) => match serde_json::from_str(&text) {
            Ok(value) => value,
            Err(error) => bail!("`{name}` is not a list or an object, nor the JSON text of one ({error})"),
        },
        value => value,
    };
    Ok(Some(value).filter(|value| !value.is_null()))
}

#[derive(Default)]
pub struct Fields {
    /// The known fields that are not null.
    values: Map<String, Value>,
    /// Every field's name, as the file has it.
    names: Vec<String>,
    is_csv: bool,
}

impl Fields {
    pub fn parse(bytes: &[u8], form: Form, options: &Options) -> Checked<Self> {
        let Ok(sample) = str::from_utf8(bytes) else { bail!("{NOT_UTF8}") };
        ensure!(!sample.contains('\0'), "has a zero byte, so it is {NOT_UTF8}");
        if form == Form::Text {
            return Ok(Self { values: Map::from_iter([("text".into(), sample.into())]), ..Self::default() });
        }
        let parse = |json: &str| serde_json::Deserializer::from_str(json).deserialize_map(Select(options));
        let mut fields = parse(sample).or_else(|_| parse(&non_finite_as_null(sample))).map_err(|error| {
            // The parser saw this sample alone, so it counts from the sample's start.
            let message = error.to_string();
            let problem = message.rsplit_once(" at line ").map_or(message.as_str(), |(problem, _)| problem);
            Problem(match error.line().saturating_sub(1) {
                0 => format!("{problem} at column {} of the sample", error.column()),
                later => format!("{problem} at column {}, {later} line(s) further on", error.column()),
            })
        })?;
        fields.is_csv = form == Form::Csv;
        fields.rename(&options.columns);
        fields.values.retain(|_, value| !value.is_null());
        Ok(fields)
    }

    /// A sample without a mapped column keeps its own field, so that files with different names can be mixed.
    fn rename(&mut self, columns: &[(String, String)]) {
        let mut moved = Vec::new();
        for (field, column) in columns {
            match self.values.get(column) {
                _ if column.is_empty() => moved.push((field, column, Value::Null)),
                Some(value) => moved.push((field, column, value.clone())),
                None => {}
            }
        }
        // The format that the mapping asks for wins over any other that the sample has.
        let is_asked = |format: &[&str]| {
            moved.iter().any(|(field, _, value)| format.contains(&field.as_str()) && !value.is_null())
        };
        if FORMATS.into_iter().any(is_asked) {
            let others: Vec<_> = FORMATS.into_iter().filter(|format| !is_asked(format)).flatten().collect();
            self.values.retain(|name, _| !others.contains(&&name.as_str()));
        }
        self.values.retain(|name, _| moved.iter().all(|(_, column, _)| *column != name));
        self.values.extend(moved.into_iter().map(|(field, _, value)| (field.clone(), value)));
    }

    /// Whether the file gave the sample this column, under that name.
    pub fn had(&self, column: &str) -> bool {
        self.names.iter().any(|name| name == column)
    }

    pub fn get(&self, name: &str) -> Option<&Value> {
        self.values.get(name)
    }

    /// Whether the field is there, and is more than a gap.
    pub fn has(&self, name: &str) -> bool {
        self.get(name).is_some_and(|value| !is_blank(value))
    }

    pub fn take(&mut self, name: &str) -> Option<Value> {
        self.values.swap_remove(name)
    }

    /// Takes a list or an object.
    pub fn take_structured(&mut self, name: &str) -> Checked<Option<Value>> {
        structured(name, self.take(name).unwrap_or_default())
    }

    pub fn unknown_format(&self) -> Problem {
        let is_null = |name: &&String| FORMATS.concat().contains(&name.as_str()) && self.get(name).is_none();
        let null = self.names.iter().find(is_null).map(|name| format!(" (`{name}` has no value here)"));
        let header =
            if self.is_csv { "; the first row must name the columns, with no title above it" } else { "" };
        Problem(unknown_format(&self.names) + &null.unwrap_or_default() + header)
    }
}

/// Keeps the fields that can matter. The others may hold anything that has JSON's shape.
struct Select<'a>(&'a Options);

impl<'de> Visitor<'de> for Select<'_> {
    type Value = Fields;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut object: A) -> Result<Fields, A::Error> {
        let mut fields = Fields::default();
        while let Some(name) = object.next_key::<String>()? {
            if !self.0.reads(&name) {
                object.next_value::<IgnoredAny>()?;
            } else if fields.values.insert(name.clone(), object.next_value()?).is_some() {
                return Err(de::Error::custom(format!("duplicate field `{name}`")));
            }
            fields.names.push(name);
        }
        Ok(fields)
    }
}
