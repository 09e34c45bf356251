//! A sample's fields under the names that this crate knows, with the column mapping applied.

use std::fmt;

use serde::Deserializer;
use serde::de::{self, IgnoredAny, MapAccess, Visitor};
use serde_json::{Map, Value};

use crate::Options;
use crate::error::{Checked, Problem, bail, ensure, within};
use crate::names::{FORMATS, unknown_format};
use crate::read::scan::non_finite_as_null;
use crate::read::{Form, NOT_UTF8};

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

pub(super) fn numbers(
    fields: &mut Fields,
    name: &str,
    number: fn(&Value) -> Checked<i64>,
) -> Checked<Option<Vec<i64>>> {
    let Some(list) = fields.take_structured(name)? else { return Ok(None) };
    let Value::Array(list) = list else { bail!("`{name}` is not a list of whole numbers") };
    list.iter().map(number).collect::<Checked<_>>().map(Some).map_err(within(format_args!("`{name}`")))
}

/// A whole number, also as `7.0`, which is how data frames write a column that once held a gap.
pub(super) fn token(value: &Value) -> Checked<i64> {
    let whole = value.as_f64().filter(|&number| number as i64 as f64 == number);
    let refusal = || format!("{:.40} is not a token; give a whole number without quotes", value.to_string());
    whole.map(|number| number as i64).ok_or_else(|| Problem(refusal()))
}
