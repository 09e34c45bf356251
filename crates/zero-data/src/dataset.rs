//! Checked data files, of which only an index stays in memory.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use xxhash_rust::xxh3::{Xxh3, xxh3_64};

use crate::error::{Checked, Problem, ensure};
use crate::findings::{Findings, Flaw};
use crate::names::MASKS;
use crate::read::store::{DataFile, Spool, hash};
use crate::read::{Form, Reader};
use crate::sample::fields::Fields;
use crate::sample::record::Record;
use crate::{Additions, Encoder, Error, Options, Result, Sample, shuffle};

/// Fixed, so that runs with different seeds hold out the same samples and their losses can be compared.
const HOLD_OUT_SEED: u64 = 0x686f_6c64_206f_7574;

/// The samples of one or more files, in order. A clone shares the index.
#[derive(Clone)]
pub struct Dataset {
    shared: Arc<Shared>,
    index: Arc<Vec<Entry>>,
}

struct Shared {
    files: Vec<(DataFile, Form)>,
    /// The samples of those files that cannot be read at an offset.
    spool: Option<File>,
    options: Options,
    encoder: Encoder,
    warnings: Vec<String>,
    additions: Additions,
    has_masks: bool,
    model_files: Vec<PathBuf>,
    fingerprints: BTreeMap<String, String>,
}

/// Where a sample is.
#[derive(Clone, Copy)]
struct Entry {
    offset: u64,
    len: u32,
    line: u32,
    /// Of its bytes, so that an edit is never trained on.
    checksum: u32,
    file: u16,
    is_spooled: bool,
    learns: bool,
}

impl Dataset {
    /// Fails unless `path` is a file that can be read more than once, which a pipe is not.
    ///
    /// # Errors
    /// If it is anything else.
    pub fn check_path(path: &Path) -> Result<()> {
        if path.metadata().map_err(Error::io("read", path))?.is_file() {
            return Ok(());
        }
        Err(Error::file(path, "is not a regular file; name each file of samples"))
    }

    /// Reads the files once, so that a bad sample is reported before training starts.
    ///
    /// Files that are compressed, tables, or not UTF-8 are unpacked into an unnamed file in `TMPDIR`.
    ///
    /// # Errors
    /// If a file cannot be read or has no samples, a sample is unusable, or none has anything to learn from.
    pub fn open(paths: &[impl AsRef<Path>], options: &Options, encoder: &Encoder) -> Result<Self> {
        if !(1..=usize::from(u16::MAX)).contains(&paths.len()) {
            return Err(Error::Argument(format!("give between 1 and {} data files", u16::MAX)));
        }
        let mut check = Check::new(options, encoder);
        let (mut files, mut hasher) = (Vec::new(), Xxh3::new());
        for (number, path) in paths.iter().enumerate() {
            Self::check_path(path.as_ref())?;
            let file = DataFile::open(path.as_ref())?;
            let form = check.file(&file, number as u16)?;
            file.hash(&mut hasher)?;
            files.push((file, form));
        }

        let Check { index, spool, findings, unseen, has_masks, .. } = check;
        let first = paths[0].as_ref();
        let others = (paths.len() > 1).then(|| format!("and {} more file(s)", paths.len() - 1));
        if !index.iter().any(|entry| entry.learns) {
            let subject = others.map_or("has".to_owned(), |others| others + " have");
            let reason = "no sample has an assistant's turn, or a labelled second or later token";
            return Err(Error::file(first, format!("{subject} nothing to learn from: {reason}")));
        }
        let name = others.iter().fold(first.display().to_string(), |name, others| format!("{name} {others}"));
        let mut warnings = findings.warnings(index.len(), &name);
        warnings.extend(unseen.iter().map(|column| format!("no sample in {name} has the column `{column}`")));

        // Saved runs hold these names and values.
        let [tokenizer, settings] = encoder.sources(findings.needs)?;
        let fingerprints = [
            ("the data file", hasher.digest()),
            ("the tokenizer or its chat template", hash(&tokenizer)?),
            ("a file of the tokenizer's settings", hash(&settings)?),
        ];
        let shared = Shared {
            files,
            spool: spool.finish()?,
            options: options.clone(),
            encoder: encoder.clone(),
            warnings,
            additions: encoder.additions(&findings.ends)?,
            has_masks,
            model_files: [tokenizer, settings].concat(),
            fingerprints: fingerprints.map(|(name, hash)| (name.to_owned(), format!("{hash:016x}"))).into(),
        };
        Ok(Self { shared: Arc::new(shared), index: Arc::new(index) })
    }

    /// Splits into what is trained on and about `fraction` of the samples, each in the files' order. Which are held
    /// out depends only on the fraction and on how many there are.
    ///
    /// # Errors
    /// If `fraction` is not between 0 and 1, or either part would have nothing to learn from.
    pub fn hold_out(self, fraction: f64) -> Result<(Self, Self)> {
        if !(fraction > 0.0 && fraction < 1.0) {
            return Err(Error::Argument(format!("cannot hold out {fraction}; give a share between 0 and 1")));
        }
        let count = ((fraction * self.len() as f64).round() as usize).max(1);
        let mut order = shuffle::order(self.len(), Some(HOLD_OUT_SEED));
        let (held, kept) = order.split_at_mut(count);
        let part = |samples: &mut [u32], purpose: &str| {
            samples.sort_unstable();
            let index: Vec<_> = samples.iter().map(|&sample| self.index[sample as usize]).collect();
            if !index.iter().any(|entry| entry.learns) {
                return Err(Error::Argument(format!(
                    "holding out {count} of {} samples leaves no answer to {purpose} on; change the fraction",
                    self.len()
                )));
            }
            Ok(Self { shared: Arc::clone(&self.shared), index: Arc::new(index) })
        };
        Ok((part(kept, "train")?, part(held, "evaluate")?))
    }

    /// The number of samples, which is never 0.
    #[expect(clippy::len_without_is_empty)]
    pub fn len(&self) -> usize {
        self.index.len()
    }

    /// Reads a sample again, tokenizes it, and cuts it to the sequence length.
    ///
    /// # Errors
    /// If the file cannot be read, or the sample is no longer what was checked.
    ///
    /// # Panics
    /// If `index` is not below [`len`](Self::len).
    pub fn sample(&self, index: usize) -> Result<Sample> {
        let (Shared { files, spool, options, encoder, .. }, entry) = (&*self.shared, self.index[index]);
        let (file, form) = &files[usize::from(entry.file)];
        let bytes = file.read(spool.as_ref().filter(|_| entry.is_spooled), entry.offset, entry.len)?;
        if xxh3_64(&bytes) as u32 != entry.checksum {
            return Err(Error::Changed(file.path().to_owned()));
        }
        let encode = || encoder.encode(Record::new(Fields::parse(&bytes, *form, options)?)?);
        encode().map_err(|problem| Error::Sample {
            path: file.path().to_owned(),
            place: form.place(entry.line, None),
            problem: problem.0,
        })
    }

    /// What the files' samples train without, in sentences that give a count and the first line.
    pub fn warnings(&self) -> &[String] {
        &self.shared.warnings
    }

    /// What a model that is trained on these samples needs beyond its base's [files](crate::TokenizerFiles).
    pub fn additions(&self) -> &Additions {
        &self.shared.additions
    }

    /// Whether a sample says by a mask, such as `completion_mask`, which of its tokens are learned.
    pub fn has_masks(&self) -> bool {
        self.shared.has_masks
    }

    /// The model's files on which the tokens depend. Samples that are tokens already need none.
    pub fn model_files(&self) -> &[PathBuf] {
        &self.shared.model_files
    }

    /// Hashes of the data files and of the [model's](Self::model_files), by what they are. Save them with a
    /// checkpoint: while they and the [`Options`] are the same, so are the samples.
    pub fn fingerprints(&self) -> &BTreeMap<String, String> {
        &self.shared.fingerprints
    }

    /// The files that have been written to, replaced or removed since they were checked.
    pub fn changed_files(&self) -> impl Iterator<Item = &Path> {
        self.shared.files.iter().filter(|(file, _)| file.has_changed()).map(|(file, _)| file.path())
    }
}

impl fmt::Debug for Dataset {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Dataset").field("len", &self.len()).finish_non_exhaustive()
    }
}

/// The one pass over the files.
struct Check<'a> {
    options: &'a Options,
    encoder: &'a Encoder,
    index: Vec<Entry>,
    spool: Spool,
    findings: Findings,
    /// The mapped columns that no sample has had so far.
    unseen: BTreeSet<&'a str>,
    has_masks: bool,
}

impl<'a> Check<'a> {
    fn new(options: &'a Options, encoder: &'a Encoder) -> Self {
        let columns = options.columns.iter().map(|(_, column)| column.as_str());
        let (index, spool, findings) = Default::default();
        let unseen = columns.filter(|column| !column.is_empty()).collect();
        Self { options, encoder, index, spool, findings, unseen, has_masks: false }
    }

    fn file(&mut self, file: &DataFile, number: u16) -> Result<Form> {
        let (path, first) = (file.path(), self.index.len());
        let mut reader = Reader::open(file, self.options)?;
        let (form, mut bytes) = (reader.form(), Vec::new());
        loop {
            let found = reader.next(&mut bytes);
            let (line, item) = (reader.line(), self.index.len() - first);
            let place = || form.place(line, Some(item));
            let refuse = |problem: Problem| Error::Sample {
                path: path.to_owned(),
                place: place(),
                problem: problem.0,
            };
            if !found.map_err(refuse)? {
                return if item == 0 { Err(Error::file(path, "has no samples")) } else { Ok(form) };
            }
            let learns = self.sample(&bytes, form, || format!("{}, {}", path.display(), place()));
            self.index.push(Entry {
                learns: learns.map_err(refuse)?,
                offset: reader.offset().map_or_else(|| self.spool.append(&bytes), Ok)?,
                len: bytes.len() as u32,
                line,
                checksum: xxh3_64(&bytes) as u32,
                file: number,
                is_spooled: reader.offset().is_none(),
            });
        }
    }

    /// Whether it has anything to learn from.
    fn sample(&mut self, bytes: &[u8], form: Form, place: impl Fn() -> String) -> Checked<bool> {
        ensure!(self.index.len() < u32::MAX as usize, "a data set may hold at most {} samples", u32::MAX);
        let fields = Fields::parse(bytes, form, self.options)?;
        self.unseen.retain(|column| !fields.had(column));
        self.has_masks |= MASKS.iter().any(|mask| fields.has(mask));
        let verdict = self.encoder.check(Record::new(fields)?)?;
        let learns = !verdict.flaws.contains(&Flaw::NothingToLearn);
        self.findings.add(verdict, place);
        Ok(learns)
    }
}
