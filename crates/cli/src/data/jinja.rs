//! The Jinja dialect in which transformers runs chat templates.

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Environment, Error, ErrorKind};
use serde_json::Value;

/// Rendered before and after each `{% generation %}` block. Unicode keeps these characters out of real text.
pub const GENERATION_MARK: &str = "\u{fdd0}generation\u{fdd0}";
/// Instructions that one rendering may run: thousands for each message of the longest conversation.
const FUEL: u64 = 5_000_000;

/// An environment whose one template is `source`, under `name`.
pub fn compile(name: &'static str, source: &str) -> Result<Environment<'static>, Error> {
    let mut jinja = Environment::new();
    jinja.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    jinja.set_fuel(Some(FUEL));
    jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    jinja.add_filter("tojson", to_json);
    jinja.add_filter("generation", |text: String| format!("{GENERATION_MARK}{text}{GENERATION_MARK}"));
    // Python's answers, where minijinja has others.
    jinja.add_test("iterable", |value: &minijinja::Value| !value.is_none() && value.try_iter().is_ok());
    jinja.add_test("sequence", |value: &minijinja::Value| {
        matches!(value.kind(), ValueKind::Seq | ValueKind::Map | ValueKind::String | ValueKind::Undefined)
    });
    jinja.add_function("raise_exception", |message: String| Err::<String, _>(failure(message)));
    jinja.add_function("strftime_now", fixed_date);
    jinja.add_template_owned(name, generation_as_filter(&source.replace("\r\n", "\n")))?;
    Ok(jinja)
}

fn failure(message: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.to_string())
}

/// Rewrites the tag that transformers adds to Jinja, and keeps its whitespace control.
fn generation_as_filter(source: &str) -> String {
    let rewrite = |piece: &str| {
        let tag = piece.split_once("%}").map(|(tag, _)| tag.trim_matches(['-', '+']).trim());
        match tag {
            Some("generation") => piece.replacen("generation", "filter generation", 1),
            Some("endgeneration") => piece.replacen("endgeneration", "endfilter", 1),
            _ => piece.to_owned(),
        }
    };
    source.split("{%").map(rewrite).collect::<Vec<_>>().join("{%")
}

/// Always the same day, so that a run's tokens do not depend on when it is started or resumed.
fn fixed_date(format: String) -> String {
    let date = [
        ("%Y", "2024"),
        ("%y", "24"),
        ("%m", "07"),
        ("%B", "July"),
        ("%b", "Jul"),
        ("%d", "26"),
        ("%-d", "26"),
    ];
    let time = [("%A", "Friday"), ("%a", "Fri"), ("%H", "00"), ("%M", "00"), ("%S", "00")];
    date.iter().chain(&time).fold(format, |text, (code, value)| text.replace(code, value))
}

/// Python's `json.dumps`, whose spaces the model was trained on. Jinja's own filter also escapes HTML.
fn to_json(value: minijinja::Value, options: Kwargs) -> Result<String, Error> {
    let mut value = serde_json::to_value(&value).map_err(failure)?;
    if options.get::<Option<bool>>("sort_keys")? == Some(true) {
        value.sort_all_objects();
    }
    let indent = options.get::<Option<u8>>("indent")?.map(|width| " ".repeat(width.into()));
    let separators = options.get::<Option<Vec<String>>>("separators")?;
    let (comma, colon) = match separators.as_deref() {
        Some([comma, colon]) => (comma.as_str(), colon.as_str()),
        _ => (if indent.is_some() { "," } else { ", " }, ": "),
    };
    let text = Style { indent, comma, colon }.write(&value, 0);
    let ascii = options.get::<Option<bool>>("ensure_ascii")? == Some(true);
    options.assert_all_used()?;
    let escape =
        |unit: u16| if unit < 0x7f { char::from(unit as u8).to_string() } else { format!("\\u{unit:04x}") };
    Ok(if ascii { text.encode_utf16().map(escape).collect() } else { text })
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
            plain => return plain.to_string(),
        };
        let line = |depth| {
            self.indent.as_ref().map_or(String::new(), |indent| format!("\n{}", indent.repeat(depth)))
        };
        let items = items.join(&(self.comma.to_owned() + &line(depth + 1)));
        format!("{open}{}{items}{}{close}", line(depth + 1), line(depth))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn expressions_have_pythons_values() {
        for (expression, want) in [
            ("[none, 'a', [], 1] | select('iterable') | list | length", "2"),
            ("[none, 'a', [], {}] | select('sequence') | list | length", "3"),
            ("{'b': ['<é'], 'a': {}} | tojson", r#"{"b": ["<é"], "a": {}}"#),
            ("{'b': 'é', 'a': 1} | tojson(sort_keys=true, ensure_ascii=true)", r#"{"a": 1, "b": "\u00e9"}"#),
            ("strftime_now('%d %b %Y')", "26 Jul 2024"),
        ] {
            let jinja = compile("test", &format!("{{{{ {expression} }}}}")).unwrap();
            assert_eq!(jinja.get_template("test").unwrap().render(()).unwrap(), want, "{expression}");
        }
    }
}
