//! Python's string methods, where minijinja's `pycompat` lacks them or answers otherwise.

use minijinja::value::{Kwargs, Tuple, from_args};
use minijinja::{Error, ErrorKind, Value};

/// Keeps a template from asking for any amount of memory in one call.
pub const MAX_PADDING: i64 = 1 << 16;

/// None for a method that is left to `pycompat`.
pub fn call(text: &str, method: &str, args: &[Value]) -> Result<Option<Value>, Error> {
    Ok(Some(match method {
        "strip" | "lstrip" | "rstrip" => {
            let [chars] = arguments(args, ["chars"])?;
            strip(text, chars.as_ref().and_then(Value::as_str), method).into()
        }
        "split" | "rsplit" => {
            let [separator, limit] = arguments(args, ["sep", "maxsplit"])?;
            let limit = limit.and_then(|limit| limit.as_usize()).unwrap_or(usize::MAX);
            let pieces = split(text, separator.as_ref().and_then(Value::as_str), limit, method == "rsplit")?;
            pieces.into_iter().map(Value::from).collect()
        }
        "splitlines" => {
            let [keeps_ends] = arguments(args, ["keepends"])?;
            lines(text, keeps_ends.is_some_and(|value| value.is_true()))
                .into_iter()
                .map(Value::from)
                .collect()
        }
        "partition" | "rpartition" => {
            let (separator,): (&str,) = from_args(args)?;
            let (found, otherwise) = match method {
                "partition" => (text.split_once(separator), [text, "", ""]),
                _ => (text.rsplit_once(separator), ["", "", text]),
            };
            Tuple::from(
                found.map_or(otherwise, |(before, after)| [before, separator, after]).map(Value::from),
            )
            .into()
        }
        "removeprefix" => text.strip_prefix(from_args::<(&str,)>(args)?.0).unwrap_or(text).into(),
        "removesuffix" => text.strip_suffix(from_args::<(&str,)>(args)?.0).unwrap_or(text).into(),
        "find" | "rfind" | "index" | "rindex" | "count" | "startswith" | "endswith" => {
            search(text, method, args)?
        }
        "ljust" | "rjust" | "center" | "zfill" => pad(text, method, args)?.into(),
        "title" => title(text).into(),
        "istitle" => (text.chars().any(is_cased) && title(text) == text).into(),
        "swapcase" => {
            let swap = |one: char| {
                if one.is_uppercase() {
                    one.to_lowercase().to_string()
                } else {
                    one.to_uppercase().to_string()
                }
            };
            text.chars().map(swap).collect::<String>().into()
        }
        "casefold" => {
            text.chars().flat_map(char::to_uppercase).flat_map(char::to_lowercase).collect::<String>().into()
        }
        "isspace" => (!text.is_empty() && text.chars().all(is_space)).into(),
        "isdigit" | "isdecimal" => (!text.is_empty() && text.chars().all(|one| is_digit(one, method))).into(),
        "expandtabs" => {
            let [size] = arguments(args, ["tabsize"])?;
            expand_tabs(text, size.and_then(|size| size.as_i64()).unwrap_or(8).clamp(0, MAX_PADDING) as usize)
                .into()
        }
        _ => return Ok(None),
    }))
}

/// A call's arguments, given by position or by name. None for one that is missing or `None`.
pub fn arguments<const N: usize>(args: &[Value], names: [&str; N]) -> Result<[Option<Value>; N], Error> {
    let (positional, named): (&[Value], Kwargs) = from_args(args)?;
    if positional.len() > N {
        return Err(failure(format!("{} arguments were given, but at most {N} are taken", positional.len())));
    }
    let mut all = [const { None }; N];
    for (at, name) in names.into_iter().enumerate() {
        let value = positional.get(at).cloned().or(named.get::<Option<Value>>(name)?);
        all[at] = value.filter(|value| !value.is_none());
    }
    named.assert_all_used()?;
    Ok(all)
}

/// Python also counts the four ASCII separators.
fn is_space(one: char) -> bool {
    one.is_whitespace() || ('\x1c'..='\x1f').contains(&one)
}

fn is_cased(one: char) -> bool {
    one.is_lowercase() || one.is_uppercase()
}

/// Rust knows only whether a character is numeric, so this takes out the blocks of fractions and other numerals.
fn is_digit(one: char, method: &str) -> bool {
    match one {
        '²' | '³' | '¹' | '⁰' | '⁴'..='⁹' | '₀'..='₉' | '①'..='⑨' => method == "isdigit",
        '¼'..='¾' | '\u{2150}'..='\u{33ff}' => false,
        _ => one.is_numeric(),
    }
}

/// `method` is `strip`, `lstrip` or `rstrip`.
pub fn strip<'a>(text: &'a str, chars: Option<&str>, method: &str) -> &'a str {
    let is_stripped = |one: char| chars.map_or(is_space(one), |chars| chars.contains(one));
    match method {
        "lstrip" => text.trim_start_matches(is_stripped),
        "rstrip" => text.trim_end_matches(is_stripped),
        _ => text.trim_matches(is_stripped),
    }
}

/// Cuts at most `limit` times, starting from the end if `backwards`.
fn split<'a>(
    text: &'a str,
    separator: Option<&str>,
    limit: usize,
    backwards: bool,
) -> Result<Vec<&'a str>, Error> {
    let mut pieces = Vec::new();
    match separator {
        Some("") => return Err(failure("empty separator")),
        Some(separator) if backwards => pieces.extend(text.rsplitn(limit.saturating_add(1), separator)),
        Some(separator) => pieces.extend(text.splitn(limit.saturating_add(1), separator)),
        None => {
            let side = if backwards { "rstrip" } else { "lstrip" };
            let mut rest = strip(text, None, side);
            while !rest.is_empty() {
                let cut = match backwards {
                    true => rest.rsplit_once(is_space).map(|(rest, piece)| (piece, rest)),
                    false => rest.split_once(is_space),
                };
                let (piece, left) = cut.filter(|_| pieces.len() < limit).unwrap_or((rest, ""));
                pieces.push(piece);
                rest = strip(left, None, side);
            }
        }
    }
    if backwards {
        pieces.reverse();
    }
    Ok(pieces)
}

fn lines(mut text: &str, keeps_ends: bool) -> Vec<&str> {
    let is_break =
        |one: char| matches!(one, '\n'..='\r' | '\x1c'..='\x1e' | '\u{85}' | '\u{2028}' | '\u{2029}');
    let mut lines = Vec::new();
    while !text.is_empty() {
        let (end, found) = text.match_indices(is_break).next().unwrap_or((text.len(), ""));
        let next = end + if text[end..].starts_with("\r\n") { 2 } else { found.len() };
        lines.push(&text[..if keeps_ends { next } else { end }]);
        text = &text[next..];
    }
    lines
}

/// The methods that look for something between an optional start and end, which count characters.
fn search(text: &str, method: &str, args: &[Value]) -> Result<Value, Error> {
    let (sought, start, end): (&Value, Option<i64>, Option<i64>) = from_args(args)?;
    let count = if start.or(end).is_some() { text.chars().count() as i64 } else { i64::MAX };
    let from_start = |at: i64| if at < 0 { (at + count).max(0) } else { at };
    let (start, end) = (start.map_or(0, from_start), end.map(|end| from_start(end).min(count)));
    let byte = |at: i64| text.char_indices().nth(at as usize).map_or(text.len(), |(byte, _)| byte);
    let part = (start <= end.unwrap_or(count)).then(|| &text[byte(start)..end.map_or(text.len(), byte)]);

    let not_text = || failure(format!("`{method}` needs a string"));
    if method.ends_with("with") {
        let choices =
            if sought.as_str().is_some() { vec![sought.clone()] } else { sought.try_iter()?.collect() };
        let choices: Vec<_> =
            choices.iter().map(Value::as_str).collect::<Option<_>>().ok_or_else(not_text)?;
        let matches = |part: &str, one: &str| {
            if method == "startswith" { part.starts_with(one) } else { part.ends_with(one) }
        };
        return Ok(part.is_some_and(|part| choices.iter().any(|one| matches(part, one))).into());
    }
    let sought = sought.as_str().ok_or_else(not_text)?;
    if method == "count" {
        return Ok(part.map_or(0, |part| part.matches(sought).count()).into());
    }
    let found = part.and_then(|part| {
        let at = if method.starts_with('r') { part.rfind(sought) } else { part.find(sought) }?;
        Some(start + part[..at].chars().count() as i64)
    });
    found
        .or(method.ends_with("find").then_some(-1))
        .map(Value::from)
        .ok_or_else(|| failure("substring not found"))
}

fn pad(text: &str, method: &str, args: &[Value]) -> Result<String, Error> {
    let (width, fill): (i64, Option<&str>) = from_args(args)?;
    if width > MAX_PADDING {
        return Err(failure(format!("`{method}` pads to at most {MAX_PADDING} characters")));
    }
    let width = width.max(0) as usize;
    let missing = width.saturating_sub(text.chars().count());
    let left = match method {
        "zfill" => {
            let (sign, digits) = text.split_at(text.starts_with(['+', '-']).into());
            return Ok([sign, &"0".repeat(missing), digits].concat());
        }
        "ljust" => 0,
        "rjust" => missing,
        // An odd one out goes to the left if the width is odd too.
        _ => missing / 2 + (missing & width & 1),
    };
    let fill = fill.unwrap_or(" ");
    Ok([&*fill.repeat(left), text, &fill.repeat(missing - left)].concat())
}

/// A word starts after any character that has no case, such as an apostrophe or a digit.
fn title(text: &str) -> String {
    let mut titled = String::new();
    for word in text.split_inclusive(|one| !is_cased(one)) {
        let first = word.chars().next().unwrap_or_default();
        let mut upper = first.to_uppercase();
        titled.extend(upper.next().into_iter().chain(upper.flat_map(char::to_lowercase)));
        titled.extend(word.to_lowercase().chars().skip(first.to_lowercase().count()));
    }
    titled
}

fn expand_tabs(text: &str, size: usize) -> String {
    let (mut expanded, mut column) = (String::new(), 0);
    for one in text.chars() {
        let (one, count) = if one == '\t' { (' ', size - column % size.max(1)) } else { (one, 1) };
        expanded.extend(std::iter::repeat_n(one, count));
        column = if matches!(one, '\n' | '\r') { 0 } else { column + count };
    }
    expanded
}

pub fn failure(message: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.to_string())
}
