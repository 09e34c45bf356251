//! Rows of a CSV or TSV file, under the names in its header.

use std::io::{BufRead, Chain};

use csv_core::{ReadFieldResult, ReaderBuilder};
use serde_json::{Map, Value};

use super::{MAX_SAMPLE_BYTES, NOT_UTF8};
use crate::Options;
use crate::error::{Checked, bail, ensure};
use crate::names::is_known;

/// A row that follows the file's last. The parser lets a quote run on to the end, and then this row goes missing.
const END: &str = "\n\0\n";
const UNCLOSED: &str = "a quote is not closed, or the file was cut short";

pub struct Csv<'a, R> {
    reader: Chain<R, &'static [u8]>,
    parser: csv_core::Reader,
    /// Whether a space follows each delimiter of the header, and so belongs to the delimiter.
    is_spaced: bool,
    options: &'a Options,
    /// The header as it is written, and the names that it stands for.
    header: Option<(Vec<String>, Vec<String>)>,
    line: u32,
    /// The line on which the latest row began.
    began: u32,
}

impl<'a, R: BufRead> Csv<'a, R> {
    /// The delimiter is the one that the header, in the file's `start`, has most of.
    pub fn new(reader: R, start: &[u8], options: &'a Options) -> Self {
        let header = start.trim_ascii_start().split(|byte| b"\r\n".contains(byte)).next().unwrap_or_default();
        let count = |delimiter: &u8| header.iter().filter(|&byte| byte == delimiter).count();
        let delimiter = (*b"|;\t,").into_iter().max_by_key(count).unwrap_or(b',');
        let is_spaced = header.split(|&byte| byte == delimiter).skip(1).all(|name| name.starts_with(b" "));
        let parser = ReaderBuilder::new().delimiter(delimiter).build();
        Self {
            reader: reader.chain(END.as_bytes()),
            parser,
            is_spaced,
            options,
            header: None,
            line: 1,
            began: 1,
        }
    }

    pub fn began(&self) -> u32 {
        self.began
    }

    /// Skips empty rows, and the headers that joining files leaves inside.
    pub fn next(&mut self, sample: &mut Vec<u8>) -> Checked<bool> {
        while let Some(cells) = self.row()? {
            match &self.header {
                _ if cells.iter().all(|cell| cell.trim().is_empty()) => {}
                // Excel's note of the delimiter.
                None if cells[0].starts_with("sep=") => {}
                None => self.header = Some((cells.clone(), self.names(&cells)?)),
                Some((written, _)) if cells == *written && cells.len() > 1 => {}
                Some((_, names)) => {
                    let named = names.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1);
                    ensure!(
                        cells.len() >= named && cells.iter().skip(names.len()).all(String::is_empty),
                        "has {} cells, but the header has {} ({:.200}); the first row must name the columns, and text \
                         with a delimiter needs quotes",
                        cells.len(),
                        names.len(),
                        names.join(", ")
                    );
                    let row = names.iter().cloned().zip(cells.into_iter().map(Value::String));
                    let row: Map<_, _> = row.filter(|(name, _)| !name.is_empty()).collect();
                    serde_json::to_writer(sample, &row)?;
                    return Ok(true);
                }
            }
        }
        Ok(false)
    }

    /// People type `Prompt` for `prompt`.
    fn names(&self, header: &[String]) -> Checked<Vec<String>> {
        let mut names = Vec::new();
        for written in header.iter().map(|cell| cell.trim()) {
            let lower = written.to_lowercase();
            let name =
                if is_known(&lower) && !self.options.maps(written) { lower } else { written.to_owned() };
            let is_repeated = !name.is_empty() && self.options.reads(&name) && names.contains(&name);
            ensure!(!is_repeated, "two columns are called `{name}`; rename one");
            names.push(name);
        }
        Ok(names)
    }

    fn row(&mut self) -> Checked<Option<Vec<String>>> {
        while let Some(&byte @ (b'\r' | b'\n')) = self.reader.fill_buf()?.first() {
            self.line = self.line.saturating_add(u32::from(byte == b'\n'));
            self.reader.consume(1);
        }
        self.began = self.line;
        let (mut cells, mut cell, mut piece, mut size) = (Vec::new(), Vec::new(), [0; 4096], 0);
        loop {
            let input = self.reader.fill_buf()?;
            ensure!(!input.is_empty(), "{UNCLOSED}");
            let (outcome, read, written) = self.parser.read_field(input, &mut piece);
            let line_breaks = input[..read].iter().filter(|&&byte| byte == b'\n').count();
            self.line = self.line.saturating_add(line_breaks as u32);
            self.reader.consume(read);
            cell.extend(&piece[..written]);
            size += read;
            ensure!(size <= MAX_SAMPLE_BYTES, "longer than 64 MiB, or {UNCLOSED}");
            if let ReadFieldResult::Field { record_end } = outcome {
                let Ok(text) = String::from_utf8(std::mem::take(&mut cell)) else { bail!("{NOT_UTF8}") };
                cells.push(text);
                if record_end {
                    break;
                }
                if self.is_spaced && self.reader.fill_buf()?.starts_with(b" ") {
                    self.reader.consume(1);
                }
            }
        }
        if cells == [END.trim()] && self.reader.fill_buf()?.is_empty() {
            return Ok(None);
        }
        ensure!(!cells.iter().any(|cell| cell.contains('\0')), "has a zero byte, so it is {NOT_UTF8}");
        if let Some(first) = cells[0].strip_prefix('\u{feff}') {
            cells[0] = first.to_owned();
        }
        Ok(Some(cells))
    }
}
