//! PTX's tokens, operands, types and variable declarations.

use super::Parsed;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Type {
    /// Also untyped bits, and predicates.
    Unsigned(u32),
    Signed(u32),
    F16,
    Bf16,
    F32,
    F64,
}

impl Type {
    pub fn named(name: &str) -> Option<Self> {
        let bits = || name.get(1..)?.parse().ok().filter(|bits| [8, 16, 32, 64].contains(bits));
        Some(match name {
            "pred" => Self::Unsigned(8),
            "f16" => Self::F16,
            "bf16" => Self::Bf16,
            "f32" => Self::F32,
            "f64" => Self::F64,
            _ if name.starts_with('s') => Self::Signed(bits()?),
            _ if name.starts_with(['u', 'b']) => Self::Unsigned(bits()?),
            _ => return None,
        })
    }

    pub fn bits(self) -> u32 {
        match self {
            Self::Unsigned(bits) | Self::Signed(bits) => bits,
            Self::F16 | Self::Bf16 => 16,
            Self::F32 => 32,
            Self::F64 => 64,
        }
    }

    pub fn is_integer(self) -> bool {
        matches!(self, Self::Unsigned(_) | Self::Signed(_))
    }
}

#[derive(Debug)]
pub(super) enum Operand<'a> {
    Name(&'a str),
    Number(u64),
    /// `!p`
    Not(&'a str),
    /// `d|p`
    Pair(&'a str, &'a str),
    /// `{a, b}`
    Vector(Vec<Operand<'a>>),
    /// `(a, b)`, in a call.
    List(Vec<Operand<'a>>),
    /// `[base+offset]`
    Address(Box<Operand<'a>>, i64),
}

/// A declaration such as `.align 4 .b8 name[16] = {1, 2}`.
pub(super) struct Variable {
    pub name: String,
    pub alignment: usize,
    /// The initial value, padded with zeros to the variable's size.
    pub bytes: Vec<u8>,
}

/// A place in a module's text, as a byte offset and a line from 1.
#[derive(Clone, Copy)]
pub(super) struct Position {
    offset: usize,
    line: u32,
}

impl Position {
    pub const START: Self = Self { offset: 0, line: 1 };
}

/// Dots belong to words, so `ld.global.f32` and `%tid.x` are single tokens.
pub(super) struct Tokens<'a> {
    text: &'a str,
    /// Where the next token starts.
    next: Position,
    /// The line of the token that was taken last.
    line: u32,
}

impl<'a> Tokens<'a> {
    pub fn new(text: &'a str, start: Position) -> Self {
        let mut tokens = Self { text, next: start, line: start.line };
        tokens.advance(0);
        tokens
    }

    /// The length of what starts with `skip` bytes and runs through `end`.
    fn through(&self, skip: usize, end: &str) -> usize {
        let rest = &self.text[self.next.offset..];
        rest[skip..].find(end).map_or(rest.len(), |at| skip + at + end.len())
    }

    /// Moves on by `length` bytes, and then past spaces and comments.
    fn advance(&mut self, mut length: usize) {
        loop {
            let (passed, rest) = self.text.as_bytes()[self.next.offset..].split_at(length);
            self.next.line += passed.iter().filter(|&&byte| byte == b'\n').count() as u32;
            self.next.offset += length;
            length = match rest {
                [b'/', b'/', ..] => self.through(2, "\n"),
                [b'/', b'*', ..] => self.through(2, "*/"),
                [byte, ..] if byte.is_ascii_whitespace() => 1,
                _ => return,
            };
        }
    }

    pub fn position(&self) -> Position {
        self.next
    }

    pub fn line(&self) -> u32 {
        self.line
    }

    pub fn peek(&self) -> Option<&'a str> {
        let rest = &self.text[self.next.offset..];
        let length = match rest.chars().next()? {
            '"' => self.through(1, "\""),
            first => word_length(rest).max(first.len_utf8()),
        };
        Some(&rest[..length])
    }

    pub fn take(&mut self) -> Parsed<&'a str> {
        let token = self.peek().ok_or("the module ends early")?;
        self.line = self.next.line;
        self.advance(token.len());
        Ok(token)
    }

    pub fn accept(&mut self, token: &str) -> bool {
        self.peek() == Some(token) && self.take().is_ok()
    }

    pub fn expect(&mut self, token: &str) -> Parsed {
        let found = self.take()?;
        if found == token { Ok(()) } else { Err(format!("expected `{token}`, found `{found}`")) }
    }

    pub fn skip_line(&mut self) {
        while self.next.line == self.line && self.take().is_ok() {}
    }

    /// Skips a declaration through its `;`, or a definition through its closing brace.
    pub fn skip_definition(&mut self) -> Parsed {
        let mut depth = 0;
        loop {
            match self.take()? {
                "{" => depth += 1,
                "}" if depth > 1 => depth -= 1,
                "}" => return Ok(()),
                ";" if depth == 0 => return Ok(()),
                _ => {}
            }
        }
    }

    /// An integer, or the bits of a float written in hexadecimal.
    pub fn number(&mut self) -> Parsed<u64> {
        let negative = self.accept("-");
        let token = self.take()?;
        let digits = token.trim_end_matches('U');
        let value = match digits.split_at_checked(2) {
            Some(("0x" | "0X", hex)) => u64::from_str_radix(hex, 16),
            Some(("0f" | "0F" | "0d" | "0D", hex)) if !negative => u64::from_str_radix(hex, 16),
            _ => u64::from_str_radix(digits, if digits.starts_with('0') { 8 } else { 10 }),
        };
        let value = value.map_err(|_| format!("`{token}` is not a number"))?;
        Ok(if negative { value.wrapping_neg() } else { value })
    }

    /// Items separated by commas, up to and including `close`.
    pub fn list<T>(&mut self, close: &str, mut item: impl FnMut(&mut Self) -> Parsed<T>) -> Parsed<Vec<T>> {
        let mut items = Vec::new();
        while !self.accept(close) {
            if !items.is_empty() {
                self.expect(",")?;
            }
            items.push(item(self)?);
        }
        Ok(items)
    }

    pub fn operand(&mut self) -> Parsed<Operand<'a>> {
        if self.peek().is_some_and(|token| token.starts_with(|c: char| c == '-' || c.is_ascii_digit())) {
            return self.number().map(Operand::Number);
        }
        Ok(match self.take()? {
            "!" => Operand::Not(self.take()?),
            "{" => Operand::Vector(self.list("}", Self::operand)?),
            "(" => Operand::List(self.list(")", Self::operand)?),
            "[" => {
                let base = self.operand()?;
                let offset = if self.accept("+") { self.number()? } else { 0 };
                self.expect("]")?;
                Operand::Address(Box::new(base), offset as i64)
            }
            name if self.accept("|") => Operand::Pair(name, self.take()?),
            name => Operand::Name(name),
        })
    }

    pub fn type_name(&mut self) -> Parsed<Type> {
        let token = self.take()?;
        let name = if token == ".f16x2" { Some("b32") } else { token.strip_prefix('.') };
        name.and_then(Type::named).ok_or_else(|| format!("unknown type `{token}`"))
    }

    /// What follows a state space in a declaration.
    pub fn variable(&mut self) -> Parsed<Variable> {
        let alignment = if self.accept(".align") { self.number()? as usize } else { 1 };
        let width = self.type_name()?.bits() as usize / 8;
        // What a pointer points to is a hint.
        if self.accept(".ptr") {
            self.accept(".global");
            if self.accept(".align") {
                self.number()?;
            }
        }
        let name = self.take()?;
        let count = if self.accept("[") { self.list("]", Self::number)?.iter().sum() } else { 1 };
        let values = match self.accept("=") {
            true if self.accept("{") => self.list("}", Self::number)?,
            true => vec![self.number()?],
            false => Vec::new(),
        };
        let mut bytes: Vec<u8> =
            values.iter().flat_map(|value| value.to_le_bytes().into_iter().take(width)).collect();
        bytes.resize(count as usize * width, 0);
        Ok(Variable { name: name.into(), alignment: alignment.max(width), bytes })
    }
}

fn word_length(text: &str) -> usize {
    let mut length = 0;
    loop {
        match text.as_bytes()[length..] {
            [b':', b':', ..] => length += 2,
            [byte, ..] if byte.is_ascii_alphanumeric() || b"_$%.".contains(&byte) => length += 1,
            _ => return length,
        }
    }
}
