//! From a file of any kind to each sample's bytes, one sample in memory at a time. A table's row becomes a JSON object.

mod csv;
mod parquet;
pub mod scan;
pub mod store;

use std::io::{self, BufRead, BufReader, Cursor, Read};
use std::path::Path;

use encoding_rs::{Encoding, UTF_8};
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::read::MultiGzDecoder;

use self::csv::Csv;
use self::parquet::Parquet;
use self::scan::Scanner;
use self::store::DataFile;
use crate::error::{Checked, ensure};
use crate::{Error, Options, Result};

/// Far above any real sample. The limit turns a wrong or damaged file into a quick error.
const MAX_SAMPLE_BYTES: usize = 64 << 20;
const BUFFER_BYTES: usize = 64 << 10;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();
pub const NOT_UTF8: &str = "not UTF-8 text; save the file as UTF-8, or name its encoding with --encoding";

/// How a file holds its samples.
#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    /// JSON objects one after another, usually one a line.
    Objects,
    /// One JSON array of objects.
    Array,
    /// Plain text, a sample a line.
    Text,
    Csv,
    Parquet,
}

impl Form {
    /// Only a name says that a file is plain text or CSV, so that broken JSON is never trained on as such.
    fn of(start: &[u8], path: &Path) -> Self {
        let start = start.strip_prefix(BYTE_ORDER_MARK).unwrap_or(start).trim_ascii_start();
        let inner = start.strip_prefix(b"[").map(<[u8]>::trim_ascii_start);
        let object = inner.unwrap_or(start).strip_prefix(b"{");
        let is_json = object.is_some_and(|rest| rest.trim_ascii_start().starts_with(b"\""));
        let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        let is_packing = |part: &&str| ["gz", "gzip", "zst", "zstd"].contains(part);
        match name.split('.').skip(1).filter(|part| !is_packing(part)).last() {
            Some("txt" | "text" | "md") if !is_json => Self::Text,
            Some("csv" | "tsv") if !is_json => Self::Csv,
            _ if inner.is_some() => Self::Array,
            _ => Self::Objects,
        }
    }

    /// Where a sample is, in words. `item` counts a file's samples from 0.
    pub fn place(self, line: u32, item: Option<usize>) -> String {
        match (self, item) {
            (Self::Parquet, _) => format!("row {line}"),
            // An array is often all on one line.
            (Self::Array, Some(item)) => format!("line {line}, sample {}", item + 1),
            _ => format!("line {line}"),
        }
    }
}

type Stream = Box<dyn BufRead>;

enum Source<'a> {
    Scanner(Scanner<Stream>),
    Csv(Box<Csv<'a, Stream>>),
    Parquet(Box<Parquet>),
}

pub struct Reader<'a> {
    source: Source<'a>,
    form: Form,
    /// Whether the stream's bytes are the file's own.
    is_verbatim: bool,
    /// The encoding that the options imposed.
    imposed: Option<&'static Encoding>,
}

impl<'a> Reader<'a> {
    pub fn open(file: &DataFile, options: &'a Options) -> Result<Self> {
        let open = || -> Checked<Self> {
            let (start, stream) = peek(file.handle()?)?;
            let (is_packed, (start, stream)) = match start[..] {
                [b'P', b'A', b'R', b'1', 0x15 | 0x19, ..] => {
                    let source = Source::Parquet(Box::new(Parquet::open(file.handle()?, options)?));
                    return Ok(Self { source, form: Form::Parquet, is_verbatim: false, imposed: None });
                }
                [0x1f, 0x8b, ..] => (true, peek(MultiGzDecoder::new(stream))?),
                // A frame, or the skippable one with which pzstd starts.
                [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
                    (true, peek(zstd::Decoder::with_buffer(stream)?)?)
                }
                _ => (false, (start, stream)),
            };
            let marked = Encoding::for_bom(&start).map(|(encoding, _)| encoding);
            let foreign = marked.or(options.encoding).filter(|&encoding| encoding != UTF_8);
            let (start, stream) = match foreign {
                Some(_) => peek(DecodeReaderBytesBuilder::new().encoding(foreign).build(stream))?,
                None => (start, stream),
            };
            let form = Form::of(&start, file.path());
            let source = match form {
                Form::Csv => Source::Csv(Box::new(Csv::new(stream, &start, options))),
                _ => Source::Scanner(Scanner::new(stream, form)),
            };
            let imposed = foreign.filter(|_| marked.is_none());
            Ok(Self { source, form, is_verbatim: !is_packed && foreign.is_none(), imposed })
        };
        open().map_err(|problem| Error::file(file.path(), format!("cannot be read: {}", problem.0)))
    }

    pub fn form(&self) -> Form {
        self.form
    }

    /// Reads the next sample into `sample`, if there is one.
    pub fn next(&mut self, sample: &mut Vec<u8>) -> Checked<bool> {
        sample.clear();
        let found = match &mut self.source {
            Source::Scanner(scanner) => scanner.next(sample)?,
            Source::Csv(csv) => csv.next(sample)?,
            Source::Parquet(parquet) => parquet.next(sample)?,
        };
        ensure!(sample.len() <= MAX_SAMPLE_BYTES, "longer than 64 MiB; split the sample");
        if let Some(encoding) = self.imposed {
            let is_malformed = String::from_utf8_lossy(sample).contains(char::REPLACEMENT_CHARACTER);
            ensure!(!is_malformed, "not {} text; name the file's own encoding", encoding.name());
        }
        Ok(found)
    }

    /// The first line, or the row, of the sample that was read last or that failed.
    pub fn line(&self) -> u32 {
        match &self.source {
            Source::Scanner(scanner) => scanner.began().1,
            Source::Csv(csv) => csv.began(),
            Source::Parquet(parquet) => parquet.row(),
        }
    }

    /// Where the last sample's bytes are in the file, if it holds them as they are.
    pub fn offset(&self) -> Option<u64> {
        match &self.source {
            Source::Scanner(scanner) if self.is_verbatim => Some(scanner.began().0),
            _ => None,
        }
    }
}

/// The start of a stream, and the whole of it.
fn peek(mut stream: impl Read + 'static) -> io::Result<(Vec<u8>, Stream)> {
    let mut start = Vec::new();
    stream.by_ref().take(BUFFER_BYTES as u64).read_to_end(&mut start)?;
    let whole = BufReader::with_capacity(BUFFER_BYTES, Cursor::new(start.clone()).chain(stream));
    Ok((start, Box::new(whole)))
}
