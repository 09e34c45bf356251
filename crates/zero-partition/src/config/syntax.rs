//! Text to JSON, in DeepSpeed's dialect: Hjson, with optional outer braces and no duplicate keys.

use std::fmt;

use serde::de::{Deserialize, DeserializeSeed, Deserializer, Error, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value};

use super::ConfigError;

/// Real configs nest four deep. The limit keeps a stray file from overflowing the stack.
const MAX_DEPTH: usize = 32;
const MASK: char = '?';

pub(super) fn parse(text: &str) -> Result<Value, ConfigError> {
    let text = text.strip_prefix('\u{feff}').unwrap_or(text);
    // The JSON parser goes first because it knows escapes that the Hjson one does not (surrogate pairs).
    if let Ok(Document(value)) = serde_json::from_str(text) {
        return Ok(value);
    }
    // The Hjson parser can panic inside a multi-byte character. No setting needs one, so each is masked, one for
    // one to keep the columns.
    let mask = |c: char| match c {
        _ if c.is_ascii() => c,
        _ if c.is_whitespace() => ' ',
        _ => MASK,
    };
    let text = &text.chars().map(mask).collect::<String>();
    // It also looks two bytes ahead without checking for the end, hence the trailing spaces.
    let padded = match skip_comments(text).chars().next() {
        None => return Err(ConfigError::NotAnObject),
        Some('{' | '[') => format!("{text}  "),
        Some(_) => format!("{{{text}\n}}  "),
    };
    deser_hjson::from_str(&padded).map(|Document(value)| value).map_err(located)
}

fn skip_comments(mut text: &str) -> &str {
    loop {
        text = text.trim_start();
        let end = match text.as_bytes() {
            [b'#', ..] | [b'/', b'/', ..] => "\n",
            [b'/', b'*', ..] => "*/",
            _ => return text,
        };
        text = text.split_once(end).map_or("", |(_, rest)| rest);
    }
}

fn located(error: deser_hjson::Error) -> ConfigError {
    use deser_hjson::Error::{Serde, Syntax};
    let (line, column, problem) = match error {
        Syntax { line, col, .. } if error.is_eof() => {
            (line, col, "the text ends early; a closing brace, bracket or quote is missing".to_owned())
        }
        Syntax { line, col, code, at } => (line, col, format!("not JSON or Hjson at {at:?} ({code:?})")),
        Serde { line, col, message } => (line, col, message),
        other => (1, 1, other.to_string()),
    };
    ConfigError::Syntax { line, column, problem }
}

struct Document(Value);

impl<'de> Deserialize<'de> for Document {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        Node { depth: 0 }.deserialize(input).map(Document)
    }
}

/// Builds a [`Value`] as its own visitor would, but refuses duplicate keys and deep nesting.
#[derive(Clone, Copy)]
struct Node {
    depth: usize,
}

impl Node {
    fn child<E: Error>(self) -> Result<Node, E> {
        if self.depth == MAX_DEPTH {
            return Err(E::custom(format!("values are nested more than {MAX_DEPTH} deep")));
        }
        Ok(Node { depth: self.depth + 1 })
    }
}

impl<'de> DeserializeSeed<'de> for Node {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, input: D) -> Result<Value, D::Error> {
        input.deserialize_any(self)
    }
}

macro_rules! visit_scalars {
    ($($method:ident($type:ty)),*) => {$(
        fn $method<E>(self, value: $type) -> Result<Value, E> {
            Ok(value.into())
        }
    )*};
}

impl<'de> Visitor<'de> for Node {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a JSON value")
    }

    visit_scalars!(visit_bool(bool), visit_i64(i64), visit_u64(u64), visit_str(&str));

    fn visit_f64<E: Error>(self, value: f64) -> Result<Value, E> {
        serde_json::Number::from_f64(value)
            .map(Value::Number)
            .ok_or_else(|| E::custom("the number is too large"))
    }

    fn visit_none<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut input: A) -> Result<Value, A::Error> {
        let child = self.child()?;
        let mut items = Vec::new();
        while let Some(item) = input.next_element_seed(child)? {
            items.push(item);
        }
        Ok(Value::Array(items))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut input: A) -> Result<Value, A::Error> {
        let child = self.child()?;
        let mut entries = Map::new();
        while let Some(key) = input.next_key::<String>()? {
            if entries.contains_key(&key) && !key.contains(MASK) {
                return Err(A::Error::custom(format!("the key `{key}` appears twice; keep one")));
            }
            entries.insert(key, input.next_value_seed(child)?);
        }
        Ok(Value::Object(entries))
    }
}
