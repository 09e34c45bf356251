//! The Jinja dialect in which transformers runs chat templates.

use jiff::fmt::strtime::{BrokenDownTime, Config, PosixCustom};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Serde, ValueKind};
use minijinja::{Environment, Error, Value};
use serde_json::Map;

use super::json;
use super::strings::{self, failure};

/// Rendered before and after each `{% generation %}` block. Unicode keeps these characters out of real text.
pub const GENERATION_MARK: &str = "\u{fdd0}generation\u{fdd0}";
const NAME: &str = "chat_template";
/// Instructions that one rendering may run: thousands for each message of the longest conversation.
const FUEL: u64 = 5_000_000;

/// A compiled template.
pub struct Jinja(Environment<'static>);

pub fn compile(source: &str) -> Result<Jinja, Error> {
    let mut jinja = Environment::new();
    jinja.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    jinja.set_fuel(Some(FUEL));
    jinja.add_filter("generation", |text: String| format!("{GENERATION_MARK}{text}{GENERATION_MARK}"));
    jinja.add_function("raise_exception", |message: String| Err::<String, _>(failure(message)));
    jinja.add_function("strftime_now", fixed_date);

    // Python's answers, where minijinja has others or none.
    jinja.set_unknown_method_callback(|state, value, method, args| {
        match value.as_str().map(|text| strings::call(text, method, args)).transpose()?.flatten() {
            Some(result) => Ok(result),
            None => minijinja_contrib::pycompat::unknown_method_callback(state, value, method, args),
        }
    });
    jinja.set_formatter(|output, _, value| Ok(output.write_str(&text(value))?));
    jinja.add_filter("string", |value: &Value| text(value));
    jinja.add_filter("tojson", json::dumps);
    jinja.add_filter("trim", |value: &Value, chars: Option<&str>| {
        strings::strip(&text(value), chars, "strip").to_owned()
    });
    jinja.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    jinja.add_test("sequence", |value: &Value| {
        matches!(value.kind(), ValueKind::Seq | ValueKind::Map | ValueKind::String | ValueKind::Undefined)
    });
    jinja
        .add_template_owned(NAME, generation_as_filter(&source.replace("\r\n", "\n").replace('\r', "\n")))?;
    Ok(Jinja(jinja))
}

impl Jinja {
    pub fn with_globals(mut self, globals: &Map<String, serde_json::Value>) -> Self {
        globals.iter().for_each(|(name, value)| self.0.add_global(name.clone(), Serde(value)));
        self
    }

    pub fn reads(&self, variable: &str) -> bool {
        self.0.get_template(NAME).is_ok_and(|template| template.source().contains(variable))
    }

    /// `asks` is `add_generation_prompt`.
    pub fn render(
        &self,
        messages: &[serde_json::Value],
        variables: &Map<String, serde_json::Value>,
        asks: bool,
    ) -> Result<String, Error> {
        let given = variables.iter().map(|(name, value)| (name.as_str(), Value::from(Serde(value))));
        let own = [("messages", Value::from(Serde(messages))), ("add_generation_prompt", asks.into())];
        let context: std::collections::BTreeMap<_, _> =
            given.chain(own).map(|(name, value)| (name.to_owned(), value)).collect();
        self.0.get_template(NAME)?.render(context)
    }
}

/// Python's `str`.
fn text(value: &Value) -> String {
    match f64::try_from(value.clone()) {
        Ok(number) if value.kind() == ValueKind::Number && !value.is_integer() => json::float(number),
        _ => value.to_string(),
    }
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

/// Always the same moment, so that a run's tokens do not depend on when it is started or resumed.
fn fixed_date(format: &str) -> Result<String, Error> {
    // Python's time has no zone, and six digits after the second.
    let as_python = |piece: &str| piece.replace("%z", "").replace("%Z", "").replace("%f", "%6f");
    let format = format.split("%%").map(as_python).collect::<Vec<_>>().join("%%");
    let time = BrokenDownTime::from(jiff::civil::date(2024, 7, 26).at(0, 0, 0, 0));
    time.to_string_with_config(&Config::new().custom(PosixCustom::new()).lenient(true), format)
        .map_err(failure)
}
