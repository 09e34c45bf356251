//! Finding where each sample is in JSON or plain text.

use std::io::BufRead;

use super::{BYTE_ORDER_MARK, Form, MAX_SAMPLE_BYTES, NOT_UTF8};
use crate::error::{Checked, bail, ensure};

const MAX_DEPTH: usize = 64;

pub struct Scanner<R> {
    reader: R,
    form: Form,
    offset: u64,
    line: u32,
    began: (u64, u32),
    in_array: bool,
}

impl<R: BufRead> Scanner<R> {
    pub fn new(reader: R, form: Form) -> Self {
        Self { reader, form, offset: 0, line: 1, began: (0, 1), in_array: false }
    }

    /// The offset and first line of the sample that was read last. The line is also that of one that failed.
    pub fn began(&self) -> (u64, u32) {
        self.began
    }

    /// Reads the next sample, if there is one, into the empty `sample`.
    pub fn next(&mut self, sample: &mut Vec<u8>) -> Checked<bool> {
        let offset =
            if self.form == Form::Text { self.next_line(sample)? } else { self.next_object(sample)? };
        self.began.0 = offset.unwrap_or(self.offset);
        Ok(offset.is_some())
    }

    /// Skips blank lines. A line may end in LF, CRLF or CR.
    fn next_line(&mut self, sample: &mut Vec<u8>) -> Checked<Option<u64>> {
        loop {
            self.began.1 = self.line;
            let offset = self.offset;
            self.read_through(sample, |byte| b"\r\n".contains(&byte))?;
            ensure!(sample.len() <= MAX_SAMPLE_BYTES, "longer than 64 MiB; give one sample a line");
            if sample.is_empty() {
                return Ok(None);
            }
            let ending = sample.pop_if(|byte| b"\r\n".contains(byte));
            if ending == Some(b'\n') || self.reader.fill_buf()?.first() != Some(&b'\n') {
                self.line = self.line.saturating_add(1);
            }
            let mark = if sample.starts_with(BYTE_ORDER_MARK) { BYTE_ORDER_MARK.len() } else { 0 };
            sample.drain(..mark);
            if !sample.trim_ascii().is_empty() {
                return Ok(Some(offset + mark as u64));
            }
            sample.clear();
        }
    }

    /// Reads to the byte that `is_last`, to the file's end, or to just past the limit on a sample's size.
    fn read_through(&mut self, sample: &mut Vec<u8>, mut is_last: impl FnMut(u8) -> bool) -> Checked<()> {
        loop {
            let chunk = self.reader.fill_buf()?;
            let last = chunk.iter().position(|&byte| is_last(byte));
            let taken = last.map_or(chunk.len(), |last| last + 1);
            sample.extend(&chunk[..taken]);
            self.reader.consume(taken);
            self.offset += taken as u64;
            if last.is_some() || taken == 0 || sample.len() > MAX_SAMPLE_BYTES {
                return Ok(());
            }
        }
    }

    /// Follows only brackets and strings. The parser judges what is between them.
    fn next_object(&mut self, sample: &mut Vec<u8>) -> Checked<Option<u64>> {
        if !self.skip_to_object()? {
            return Ok(None);
        }
        let (offset, mut nesting) = (self.offset, Nesting::default());
        self.read_through(sample, |byte| nesting.ends_at(byte))?;
        ensure!(nesting.depth <= MAX_DEPTH, "nested more than {MAX_DEPTH} deep, or a bracket is not closed");
        ensure!(sample.len() <= MAX_SAMPLE_BYTES, "longer than 64 MiB, or a bracket is not closed");
        self.line = self.line.saturating_add(nesting.line_breaks);
        Ok(Some(offset))
    }

    /// Whether there is another object.
    fn skip_to_object(&mut self) -> Checked<bool> {
        loop {
            self.began.1 = self.line;
            match self.reader.fill_buf()?.first().copied() {
                None if self.in_array => bail!("the array is not closed; the file may have been cut short"),
                None => return Ok(false),
                Some(b'{') => return Ok(true),
                Some(b'\n') => self.line = self.line.saturating_add(1),
                Some(b'[') if self.form == Form::Array && !self.in_array => self.in_array = true,
                Some(b']') if self.in_array => self.in_array = false,
                // A mark may be anywhere, because joining files leaves theirs inside.
                Some(byte) if b" \t\r,".contains(&byte) || BYTE_ORDER_MARK.contains(&byte) => {}
                Some(0 | 0x1f | 0xfe | 0xff) => bail!("{NOT_UTF8}"),
                Some(_) => bail!(
                    "not a JSON object; give samples such as {{\"text\": \"...\"}}, Parquet, a table in a file named .csv, \
                     or plain text in one named .txt"
                ),
            }
            self.reader.consume(1);
            self.offset += 1;
        }
    }
}

/// The object with null for each `NaN` and `Infinity`, which Python writes for a table's gaps but JSON lacks.
pub fn non_finite_as_null(mut object: &str) -> String {
    let (mut json, mut nesting) = (String::new(), Nesting::default());
    while let Some(next) = object.chars().next() {
        let word = ["NaN", "Infinity", "-Infinity"].into_iter().find(|word| object.starts_with(word));
        let word = word.filter(|_| !nesting.in_string);
        let (piece, rest) = object.split_at(word.map_or(next.len_utf8(), str::len));
        piece.bytes().for_each(|byte| _ = nesting.ends_at(byte));
        json.push_str(if word.is_some() { "null" } else { piece });
        object = rest;
    }
    json
}

#[derive(Default)]
struct Nesting {
    depth: usize,
    in_string: bool,
    escaped: bool,
    line_breaks: u32,
}

impl Nesting {
    /// Whether the value ends with `byte`, or cannot go on after it.
    fn ends_at(&mut self, byte: u8) -> bool {
        self.line_breaks += u32::from(byte == b'\n');
        match byte {
            _ if self.escaped => self.escaped = false,
            b'"' => self.in_string = !self.in_string,
            b'\\' => self.escaped = self.in_string,
            _ if self.in_string => return byte == b'\n',
            b'{' | b'[' => self.depth += 1,
            b'}' | b']' => self.depth = self.depth.saturating_sub(1),
            _ => {}
        }
        !(1..=MAX_DEPTH).contains(&self.depth)
    }
}

#[cfg(test)]
mod tests {
    use std::io::{self, BufReader};

    use super::*;

    /// Each sample's line and text, read through a buffer small enough to split them.
    fn scan(name: &str, text: &str) -> Checked<Vec<(u32, String)>> {
        let form = Form::of(text.as_bytes(), name.as_ref());
        let mut scanner = Scanner::new(BufReader::with_capacity(9, text.as_bytes()), form);
        let (mut all, mut sample) = (Vec::new(), Vec::new());
        while scanner.next(&mut sample)? {
            let (offset, line) = scanner.began();
            assert_eq!(text.as_bytes()[offset as usize..][..sample.len()], sample);
            all.push((line, String::from_utf8(std::mem::take(&mut sample))?));
        }
        Ok(all)
    }

    #[test]
    fn samples_are_found_with_their_lines() {
        let (first, second) = (r#"{"a": "}]\"\\"}"#, "{\n\"b\": [{}]\n}");
        let want = [(1, first), (3, second), (5, "{}")].map(|(line, text)| (line, text.to_owned()));
        assert_eq!(scan("a.jsonl", &format!("\u{feff}{first}\r\n\n\u{feff}{second}{{}}")).unwrap(), want);
        assert_eq!(scan("a.txt", &format!("[{first},\n\n{second}, {{}}]\n")).unwrap(), want);
        let want = [(1, "[1] 梯度 "), (3, " {b}")].map(|(line, text)| (line, text.to_owned()));
        assert_eq!(scan("a.TXT", "\u{feff}[1] 梯度 \r\n \r\n {b}").unwrap(), want);
        assert_eq!(scan("a.txt", "[1] 梯度 \r\r {b}\r").unwrap(), want);
    }

    #[test]
    fn what_is_past_a_limit_or_cut_short_is_refused() {
        let nested = |depth: usize| format!("{{\"a\": {}{}}}", "[".repeat(depth - 1), "]".repeat(depth - 1));
        assert!(scan("a", &nested(MAX_DEPTH)).is_ok());
        for (text, word) in [(&*nested(MAX_DEPTH + 1), "nested"), ("[{}, {}", "cut short"), ("a,b\n", ".txt")]
        {
            assert!(scan("a.dat", text).unwrap_err().0.contains(word), "{text}");
        }
        let mut endless = Scanner::new(BufReader::new(io::repeat(b'a')), Form::Text);
        assert!(endless.next(&mut Vec::new()).is_err_and(|error| error.0.contains("64 MiB")));
    }
}
