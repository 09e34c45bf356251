//! Python's `json.dumps`, whose spaces and numbers the model was trained on. Jinja's own `tojson` also escapes HTML.

use minijinja::Error;
use minijinja::value::{Rest, ValueOrKwargs};
use serde_json::Value;

use super::strings::{MAX_PADDING, arguments, failure};

pub fn dumps(value: &minijinja::Value, args: Rest<ValueOrKwargs>) -> Result<String, Error> {
    let [ensure_ascii, indent, separators, sort_keys] =
        arguments(&args.into_values(), ["ensure_ascii", "indent", "separators", "sort_keys"])?;
    let mut value = serde_json::to_value(value).map_err(failure)?;
    if sort_keys.is_some_and(|value| value.is_true()) {
        value.sort_all_objects();
    }
    let indent = indent.map(|indent| match indent.as_i64() {
        Some(width) => " ".repeat(width.clamp(0, MAX_PADDING) as usize),
        None => indent.to_string(),
    });
    let separators =
        separators.map(|pair| pair.try_iter().map(|all| all.map(|one| one.to_string()).collect::<Vec<_>>()));
    let separators = separators.transpose()?;
    let (comma, colon) = match separators.as_deref() {
        Some([comma, colon]) => (comma.as_str(), colon.as_str()),
        Some(_) => return Err(failure("`separators` must be a pair")),
        None => (if indent.is_some() { "," } else { ", " }, ": "),
    };
    let text = Style { indent, comma, colon }.write(&value, 0);
    let escape =
        |unit: u16| if unit < 0x7f { char::from(unit as u8).to_string() } else { format!("\\u{unit:04x}") };
    let is_ascii = ensure_ascii.is_some_and(|value| value.is_true());
    Ok(if is_ascii { text.encode_utf16().map(escape).collect() } else { text })
}

/// `json.dumps` with its own separators, and without escapes for letters.
pub fn text(value: &Value) -> String {
    Style { indent: None, comma: ", ", colon: ": " }.write(value, 0)
}

/// Python's `repr`. Rust has the same digits and thresholds, but no sign or second digit in an exponent.
pub fn float(number: f64) -> String {
    let text = format!("{number:?}");
    match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text.to_lowercase(),
    }
}

struct Style<'a> {
    indent: Option<String>,
    comma: &'a str,
    colon: &'a str,
}

impl Style<'_> {
    fn write(&self, value: &Value, depth: usize) -> String {
        let entry = |(key, value): (&String, _)| {
            format!("{}{}{}", Value::from(key.as_str()), self.colon, self.write(value, depth + 1))
        };
        let (open, items, close): (_, Vec<_>, _) = match value {
            Value::Array(items) if !items.is_empty() => {
                ('[', items.iter().map(|item| self.write(item, depth + 1)).collect(), ']')
            }
            Value::Object(entries) if !entries.is_empty() => ('{', entries.iter().map(entry).collect(), '}'),
            Value::Number(number) if number.is_f64() => return float(number.as_f64().unwrap_or_default()),
            plain => return plain.to_string(),
        };
        let line = |depth| {
            self.indent.as_ref().map_or(String::new(), |indent| format!("\n{}", indent.repeat(depth)))
        };
        let items = items.join(&(self.comma.to_owned() + &line(depth + 1)));
        format!("{open}{}{items}{}{close}", line(depth + 1), line(depth))
    }
}
