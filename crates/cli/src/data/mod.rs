//! Training data: a JSON Lines file, of which only an index stays in memory.

mod deal;
mod line;

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use tokenizers::Tokenizer;
use zero_models::Sample;
use zero_models::files::TOKENIZER;

pub use self::deal::Dealer;
use self::line::Line;

/// Far above any real sample. The limit turns a file without line breaks into a quick error.
const MAX_LINE_BYTES: usize = 64 << 20;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// Where a sample is in the file.
struct Place {
    offset: u64,
    len: u32,
    line: u32,
}

/// A checked data file.
pub struct Dataset {
    path: PathBuf,
    file: File,
    index: Vec<Place>,
    vocab_size: usize,
    /// Loaded only if some line is text.
    tokenizer: Option<Tokenizer>,
}

impl Dataset {
    /// Fails unless `path` is a file that can be read more than once, which a pipe is not.
    pub fn check_path(path: &Path) -> Result<()> {
        let is_file = path.metadata().with_context(|| format!("cannot read {}", path.display()))?.is_file();
        ensure!(is_file, "{} is not a regular file; --data takes one JSON Lines file", path.display());
        Ok(())
    }

    /// Reads the whole file once, so that a bad line is reported before training starts.
    pub fn open(path: &Path, model: &Path, vocab_size: usize) -> Result<Self> {
        let unreadable = || format!("cannot read {}", path.display());
        let file = File::open(path).with_context(unreadable)?;

        let mut reader = BufReader::with_capacity(1 << 16, &file);
        let (mut index, mut bytes, mut end) = (Vec::new(), Vec::new(), 0);
        let (mut has_text, mut has_predictions) = (false, false);
        for line in 1..u32::MAX {
            bytes.clear();
            let mut limited = reader.by_ref().take(MAX_LINE_BYTES as u64 + 1);
            end += match limited.read_until(b'\n', &mut bytes).with_context(unreadable)? {
                0 => break,
                read => read as u64,
            };
            ensure!(
                bytes.len() <= MAX_LINE_BYTES,
                "{}: longer than 64 MiB; give one sample a line",
                at(path, line)
            );
            // On any line, because joining files leaves their marks inside.
            let content = bytes.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&bytes);
            if content.trim_ascii().is_empty() {
                continue;
            }
            match Line::parse(content, vocab_size).with_context(|| at(path, line))? {
                Line::Tokens(sample) => has_predictions |= sample.predictions() > 0,
                Line::Text(text) => (has_text, has_predictions) = (true, has_predictions || !text.is_empty()),
            }
            index.push(Place { offset: end - content.len() as u64, len: content.len() as u32, line });
        }
        ensure!(!index.is_empty(), "{} has no samples", path.display());
        ensure!(
            has_predictions,
            "{} has nothing to learn from: no sample has a labelled second or later token",
            path.display()
        );
        let tokenizer = has_text.then(|| load_tokenizer(&model.join(TOKENIZER))).transpose()?;
        Ok(Self { path: path.to_owned(), file, index, vocab_size, tokenizer })
    }

    /// The number of samples.
    pub fn len(&self) -> usize {
        self.index.len()
    }

    /// Whether some line is text, so that the tokenizer matters.
    pub fn has_text(&self) -> bool {
        self.tokenizer.is_some()
    }

    /// Reads a sample again, and tokenizes it if it is text.
    pub fn sample(&self, index: usize) -> Result<Sample> {
        let place = &self.index[index];
        let read = || {
            const CHANGED: &str = "the file has changed since training began";
            let mut bytes = vec![0; place.len as usize];
            self.file.read_exact_at(&mut bytes, place.offset).context(CHANGED)?;
            match Line::parse(&bytes, self.vocab_size).context(CHANGED)? {
                Line::Tokens(sample) => Ok(sample),
                Line::Text(text) => {
                    let tokenizer = self.tokenizer.as_ref().context(CHANGED)?;
                    let tokens = tokenizer
                        .encode_fast(text, true)
                        .map_err(|error| anyhow!("cannot tokenize: {error}"))?;
                    anyhow::Ok(Sample::new(
                        tokens.get_ids().iter().map(|&id| id.into()).collect(),
                        None,
                        self.vocab_size,
                    )?)
                }
            }
        };
        read().with_context(|| at(&self.path, place.line))
    }
}

fn at(path: &Path, line: u32) -> String {
    format!("{}, line {line}", path.display())
}

fn load_tokenizer(path: &Path) -> Result<Tokenizer> {
    let load = || -> tokenizers::Result<_> {
        let mut tokenizer = Tokenizer::from_file(path)?;
        // The file may ask for both, but padding would be trained on and truncation would go uncounted.
        tokenizer.with_padding(None).with_truncation(None)?;
        Ok(tokenizer)
    };
    load().map_err(|error| anyhow!("cannot read {}, which `text` lines need: {error}", path.display()))
}
