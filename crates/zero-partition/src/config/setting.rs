//! The value of one key, and DeepSpeed's conversions into it.

use std::fmt;

use serde_json::Value;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Setting {
    /// Left for the caller to fill.
    Auto,
    Flag(bool),
    Count(usize),
    Number(f64),
    Pair(f64, f64),
    Word(&'static str),
    /// Text, such as a path, which is kept beside the settings: it may differ between ranks and runs.
    Text,
}

impl fmt::Display for Setting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => f.write_str("auto"),
            Self::Flag(flag) => flag.fmt(f),
            Self::Count(count) => count.fmt(f),
            Self::Number(number) => number.fmt(f),
            Self::Pair(first, second) => write!(f, "[{first}, {second}]"),
            Self::Word(word) => f.write_str(word),
            Self::Text => f.write_str("set"),
        }
    }
}

/// The values that a key accepts.
#[derive(Clone, Copy, Debug)]
pub(super) enum Kind {
    Flag,
    /// A whole number within inclusive bounds.
    Count(usize, usize),
    /// A finite number, zero or more.
    Number,
    /// A number in `0..1`.
    Fraction,
    /// Two decay rates, each in `0..1`.
    Betas,
    /// One of these names, in any letter case.
    Choice(&'static [&'static str]),
    Text,
}

impl Kind {
    pub(super) fn convert(self, value: &Value) -> Option<Setting> {
        if is_auto(value) {
            return Some(Setting::Auto);
        }
        match self {
            Self::Flag => flag(value).map(Setting::Flag),
            Self::Count(min, max) => count(value).filter(|n| (min..=max).contains(n)).map(Setting::Count),
            Self::Number => number(value).map(Setting::Number),
            Self::Fraction => fraction(value).map(Setting::Number),
            Self::Text => value.as_str().map(|_| Setting::Text),
            Self::Betas => {
                let [first, second] = value.as_array()?.as_slice() else { return None };
                Some(Setting::Pair(fraction(first)?, fraction(second)?))
            }
            Self::Choice(names) => {
                names.iter().find(|name| is_word(value, name)).map(|name| Setting::Word(name))
            }
        }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Flag => f.write_str("true or false"),
            Self::Count(min, usize::MAX) => write!(f, "a whole number, {min} or more"),
            Self::Count(min, max) => write!(f, "a whole number from {min} to {max}"),
            Self::Number => f.write_str("a finite number, 0 or more"),
            Self::Fraction => f.write_str("a number, at least 0 and below 1"),
            Self::Betas => f.write_str("two numbers, each at least 0 and below 1"),
            Self::Text => f.write_str("text in quotes"),
            Self::Choice(names) => write!(f, "one of {}", names.join(", ")),
        }
    }
}

pub(super) fn is_auto(value: &Value) -> bool {
    is_word(value, "auto")
}

pub(super) fn is_word(value: &Value, word: &str) -> bool {
    value.as_str().is_some_and(|text| text.trim().eq_ignore_ascii_case(word))
}

pub(super) fn flag(value: &Value) -> Option<bool> {
    match value {
        Value::Bool(flag) => Some(*flag),
        Value::String(text) => match text.trim().to_ascii_lowercase().as_str() {
            "true" | "yes" | "on" | "1" => Some(true),
            "false" | "no" | "off" | "0" => Some(false),
            _ => None,
        },
        _ => count(value).filter(|n| *n <= 1).map(|n| n == 1),
    }
}

/// Whether `value` is text or a number that spells no switch, but that Python's `if` takes as true.
pub(super) fn is_only_truthy(value: &Value) -> bool {
    let is_truthy = value.is_number() || value.as_str().is_some_and(|text| !text.is_empty());
    is_truthy && flag(value).is_none() && !is_auto(value)
}

fn count(value: &Value) -> Option<usize> {
    // Sizes such as 1e14 stand for "no limit", so saturating keeps their meaning.
    let exact = value.as_u64().map(|n| usize::try_from(n).unwrap_or(usize::MAX));
    exact.or_else(|| number(value).filter(|n| n.fract() == 0.0).map(|n| n as usize))
}

fn fraction(value: &Value) -> Option<f64> {
    number(value).filter(|share| *share < 1.0)
}

fn number(value: &Value) -> Option<f64> {
    signed(value).filter(|number| *number >= 0.0)
}

pub(super) fn signed(value: &Value) -> Option<f64> {
    value.as_f64().or_else(|| value.as_str()?.trim().parse().ok()).filter(|number| number.is_finite())
}
