//! Training data: a file of samples, of which only an index stays in memory.

mod chat;
mod conversation;
mod deal;
mod encoder;
#[cfg(test)]
mod fuzz;
mod jinja;
mod record;
mod scan;
mod show;
mod sources;
#[cfg(test)]
mod tests;

use std::fs::File;
use std::io::BufReader;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};

pub use self::deal::Dealer;
pub use self::encoder::{Encoded, Encoder};
use self::record::Record;
use self::scan::{Form, Place, Scanner};
pub use self::show::{Args, run};
pub use self::sources::{Data, Sources, change};

/// A checked data file.
pub struct Dataset {
    path: PathBuf,
    file: File,
    form: Form,
    index: Vec<Place>,
    unlabelled: usize,
    sources: Vec<PathBuf>,
    encoder: Arc<Encoder>,
}

impl Dataset {
    /// Fails unless `path` is a file that can be read more than once, which a pipe is not.
    pub fn check_path(path: &Path) -> Result<()> {
        let is_file = path.metadata().with_context(|| format!("cannot read {}", path.display()))?.is_file();
        ensure!(is_file, "{} is not a regular file; give the samples in one file", path.display());
        Ok(())
    }

    /// Reads the whole file once, so that a bad sample is reported before training starts.
    pub fn open(path: &Path, encoder: Arc<Encoder>) -> Result<Self> {
        let unreadable = || format!("cannot read {}", path.display());
        let file = File::open(path).with_context(unreadable)?;
        let mut scanner =
            Scanner::new(BufReader::with_capacity(1 << 16, &file), path).with_context(unreadable)?;
        let (form, mut index, mut bytes) = (scanner.form(), Vec::new(), Vec::new());
        let mut unlabelled = 0;
        let mut read_all = || -> Result<()> {
            while let Some(place) = scanner.next(&mut bytes)? {
                ensure!(index.len() < u32::MAX as usize, "a file may hold at most {} samples", u32::MAX);
                let record = Record::parse(&bytes, form, encoder.vocab_size())?;
                unlabelled += usize::from(!encoder.check(record)?);
                index.push(place);
            }
            Ok(())
        };
        read_all().with_context(|| at(path, form, scanner.began(), index.len()))?;
        ensure!(!index.is_empty(), "{} has no samples", path.display());
        ensure!(
            unlabelled < index.len(),
            "{} has nothing to learn from: no sample has an assistant's turn, or a labelled second or later token",
            path.display()
        );
        let sources = encoder.paths().collect();
        Ok(Self { path: path.to_owned(), file, form, index, unlabelled, sources, encoder })
    }

    /// The number of samples.
    pub fn len(&self) -> usize {
        self.index.len()
    }

    /// How many samples have nothing to predict.
    pub fn unlabelled(&self) -> usize {
        self.unlabelled
    }

    /// The model's files that were read for this file and for those opened before it. Tokens need none.
    pub fn sources(&self) -> &[PathBuf] {
        &self.sources
    }

    /// Reads a sample again, tokenizes it, and cuts it to the sequence length.
    pub fn sample(&self, index: usize) -> Result<Encoded> {
        let place = &self.index[index];
        let read = || {
            const CHANGED: &str = "the file has changed since training began";
            let mut bytes = vec![0; place.len as usize];
            self.file.read_exact_at(&mut bytes, place.offset).context(CHANGED)?;
            self.encoder.encode(Record::parse(&bytes, self.form, self.encoder.vocab_size()).context(CHANGED)?)
        };
        read().with_context(|| at(&self.path, self.form, place.line, index))
    }
}

fn at(path: &Path, form: Form, line: u32, index: usize) -> String {
    // An array is often all on one line.
    let item = if form == Form::Array { format!(", sample {}", index + 1) } else { String::new() };
    format!("{}, line {line}{item}", path.display())
}
