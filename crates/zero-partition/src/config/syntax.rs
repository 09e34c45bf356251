//! Text to JSON, in DeepSpeed's dialect: [Hjson](https://hjson.github.io/syntax.html) with no duplicate keys.
//!
//! Hjson reads anything it does not recognise as text up to the end of the line, which hides slips. So Python's
//! `True`, `False`, `None` and `.5` count as what they mean, and bare text that would swallow a key is an error.

use serde_json::{Map, Number, Value};

use super::ConfigError;

/// Real configs nest six deep. The limit keeps a stray file from overflowing the stack.
const MAX_DEPTH: usize = 32;
const PUNCTUATION: [char; 6] = ['{', '}', '[', ']', ',', ':'];
const LINE_ENDS: [char; 2] = ['\n', '\r'];

type Result<T> = std::result::Result<T, ConfigError>;

/// A file's text: UTF-8, or the UTF-16 with a byte-order mark that Windows PowerShell writes.
pub(super) fn decode(bytes: &[u8]) -> Result<String> {
    let unit = match bytes {
        [0xff, 0xfe, ..] => u16::from_le_bytes,
        [0xfe, 0xff, ..] => u16::from_be_bytes,
        _ => {
            let valid = bytes.utf8_chunks().next().map_or("", |chunk| chunk.valid());
            if valid.len() < bytes.len() {
                return Err(error_after(valid, "this is not UTF-8 text; save the file as UTF-8".to_owned()));
            }
            return Ok(valid.to_owned());
        }
    };
    Ok(String::from_utf16_lossy(&bytes.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>()))
}

pub(super) fn parse(text: &str) -> Result<Value> {
    let text = text.trim_start_matches('\u{feff}');
    let mut parser = Parser { text, rest: text };
    let root = match parser.peek()? {
        None => return parser.fail("the config is empty; write `{}` to take every default"),
        Some('{' | '[') => parser.value(0)?,
        Some(_) => parser.members(None, 1)?,
    };
    match parser.peek()? {
        None => Ok(root),
        Some(_) => parser.fail("the config has already ended; look for a stray `}` above"),
    }
}

fn error_after(before: &str, problem: String) -> ConfigError {
    let column = before.chars().rev().take_while(|&c| c != '\n').count() + 1;
    ConfigError::Syntax { line: before.split('\n').count(), column, problem }
}

/// A place in `text`, which is where `rest` starts.
#[derive(Clone, Copy)]
struct Parser<'a> {
    text: &'a str,
    rest: &'a str,
}

impl<'a> Parser<'a> {
    fn before(&self) -> &'a str {
        &self.text[..self.text.len() - self.rest.len()]
    }

    fn fail<T>(&self, problem: impl Into<String>) -> Result<T> {
        Err(error_after(self.before(), problem.into()))
    }

    /// Takes `len` bytes, or all that are left.
    fn take(&mut self, len: Option<usize>) -> &'a str {
        let taken;
        (taken, self.rest) = self.rest.split_at(len.unwrap_or(self.rest.len()));
        taken
    }

    /// Skips blanks and comments, and shows the character after them.
    fn peek(&mut self) -> Result<Option<char>> {
        loop {
            self.rest = self.rest.trim_start();
            match self.rest.as_bytes() {
                [b'#', ..] | [b'/', b'/', ..] => self.take(self.rest.find(LINE_ENDS)),
                [b'/', b'*', ..] => self.enclosed("/*", "*/")?,
                _ => return Ok(self.rest.chars().next()),
            };
        }
    }

    /// Takes `mark` if it comes next.
    fn eat(&mut self, mark: char) -> Result<bool> {
        let found = self.peek()? == Some(mark);
        self.take(Some(if found { mark.len_utf8() } else { 0 }));
        Ok(found)
    }

    /// What lies between the `open` that comes next and the first `close` after it.
    fn enclosed(&mut self, open: &str, close: &str) -> Result<&'a str> {
        let Some((inside, rest)) = self.rest[open.len()..].split_once(close) else {
            return self.fail(format!("this `{open}` has no closing `{close}`"));
        };
        self.rest = rest;
        Ok(inside)
    }

    /// Takes the `close` of the object or list that began at `start`, if it comes next.
    fn closes(&mut self, start: Self, close: char) -> Result<bool> {
        if self.peek()?.is_none() {
            let line = start.before().split('\n').count();
            return self.fail(format!("a `{close}` is missing: what opens on line {line} is never closed"));
        }
        self.eat(close)
    }

    fn value(&mut self, depth: usize) -> Result<Value> {
        let (first, start) = (self.peek()?, *self);
        match first {
            Some('{' | '[') if depth == MAX_DEPTH => {
                self.fail(format!("values are nested more than {MAX_DEPTH} deep"))
            }
            Some('{') => {
                self.eat('{')?;
                self.members(Some(start), depth + 1)
            }
            Some('[') => {
                self.eat('[')?;
                let mut items = Vec::new();
                while !self.closes(start, ']')? {
                    items.push(self.value(depth + 1)?);
                    self.eat(',')?;
                }
                Ok(items.into())
            }
            Some('\'') if self.rest.starts_with("'''") => self.block().map(Value::from),
            Some(quote @ ('"' | '\'')) => self.quoted(quote).map(Value::from),
            Some(mark) if PUNCTUATION.contains(&mark) => self.fail(format!("expected a value, not `{mark}`")),
            Some(_) => self.bare(),
            None => self.fail("the text ends where a value should be"),
        }
    }

    /// The members of an object that opened at `start`, or of a whole file that has no outer braces.
    fn members(&mut self, start: Option<Self>, depth: usize) -> Result<Value> {
        let mut members = Map::new();
        while !match start {
            Some(start) => self.closes(start, '}')?,
            None => self.peek()?.is_none(),
        } {
            let (at, key) = (*self, self.key()?);
            if members.contains_key(&key) {
                return at.fail(format!("the key `{}` appears twice; keep one", key.escape_debug()));
            } else if !self.eat(':')? {
                return at.fail("expected a key and then `:`");
            }
            members.insert(key, self.value(depth)?);
            self.eat(',')?;
        }
        Ok(members.into())
    }

    fn key(&mut self) -> Result<String> {
        match self.peek()? {
            Some(quote @ ('"' | '\'')) => self.quoted(quote),
            Some('“' | '”' | '„' | '‘' | '’') => {
                self.fail("this quote is typographic; use plain `\"`")
            }
            Some('`') if self.rest.starts_with("```") => {
                self.fail("this is a Markdown fence; remove its line")
            }
            Some(mark) if PUNCTUATION.contains(&mark) => self.fail(format!("expected a key, not `{mark}`")),
            _ => {
                Ok(self.take(self.rest.find(|c: char| c.is_whitespace() || PUNCTUATION.contains(&c))).into())
            }
        }
    }

    fn quoted(&mut self, quote: char) -> Result<String> {
        let (start, mut units) = (*self, Vec::new());
        self.eat(quote)?;
        loop {
            // UTF-16, because escapes spell a large character as two of its units.
            units.extend(self.take(self.rest.find([quote, '\\', '\n', '\r'])).encode_utf16());
            if self.rest.starts_with('\\') {
                units.push(self.escape()?);
            } else if let Some(rest) = self.rest.strip_prefix(quote) {
                self.rest = rest;
                return Ok(String::from_utf16_lossy(&units));
            } else {
                return start.fail(format!("this `{quote}` is not closed on its line"));
            }
        }
    }

    fn escape(&mut self) -> Result<u16> {
        let hex = |digits: &str| u16::from_str_radix(digits, 16).ok();
        let (unit, len) = match self.rest.as_bytes().get(1) {
            Some(b'u') => (self.rest.get(2..6).and_then(hex), 6),
            Some(letter) => {
                let at = br#""'\/bfnrt"#.iter().position(|known| known == letter);
                (at.map(|at| b"\"'\\/\x08\x0c\n\r\t"[at].into()), 2)
            }
            None => (None, 1),
        };
        let Some(unit) = unit else { return self.fail(r"unknown escape; write a backslash as `\\`") };
        self.take(Some(len));
        Ok(unit)
    }

    /// Text in triple quotes, less the blank lines beside them and the indentation of the first.
    fn block(&mut self) -> Result<String> {
        let (before, inside) = (self.before(), self.enclosed("'''", "'''")?.trim_start_matches([' ', '\t']));
        let Some((first, others)) = inside.split_once('\n') else { return Ok(inside.to_owned()) };
        let indent = before.chars().rev().take_while(|&c| c != '\n').count();
        let dedented =
            |line: &'a str| &line[line.bytes().take(indent).take_while(|b| b" \t".contains(b)).count()..];
        let first = Some(first).filter(|line| !line.trim().is_empty());
        let lines: Vec<_> = first.into_iter().chain(others.split('\n').map(dedented)).collect();
        let text = lines.join("\n").replace('\r', "");
        Ok(text.strip_suffix('\n').unwrap_or(&text).to_owned())
    }

    /// A number or a keyword, if that is all there is before a delimiter; else the rest of the line as text.
    fn bare(&mut self) -> Result<Value> {
        let start = *self;
        let word = self.take(self.rest.find([',', '}', ']', '#', '/', '\n', '\r'])).trim_end();
        let delimited = !self.rest.starts_with('/') || matches!(self.rest.get(..2), Some("//" | "/*"));
        if let Some(value) = literal(word).filter(|_| delimited) {
            return Ok(value);
        }
        *self = start;
        let line = self.take(self.rest.find(LINE_ENDS)).trim_end();
        if line.contains("\":") || line.contains("':") {
            return start.fail("this value runs into the next key; put text in quotes, and a comma after it");
        }
        Ok(line.into())
    }
}

fn literal(word: &str) -> Option<Value> {
    match word {
        "true" | "True" => Some(true.into()),
        "false" | "False" => Some(false.into()),
        "null" | "None" => Some(Value::Null),
        _ if word.contains('.') => word.parse().ok().and_then(Number::from_f64).map(Value::Number),
        _ => word.parse().ok().map(Value::Number),
    }
}
