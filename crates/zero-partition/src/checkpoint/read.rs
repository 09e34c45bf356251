//! A checkpoint, opened: what it says of itself, and whether it fits a model.

use std::collections::HashMap;
use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use serde_json::Value;
use zero_device::{DType, Device, SliceMut};

use super::data::failed_read;
use super::fingerprint::fingerprint_of;
use super::identify;
use super::manifest::{self, Checksum, Fault, MASTER, Manifest, Param, WEIGHT};
use super::table::Table;
use crate::error::{Error, Result};
use crate::param::ParamSpec;
use crate::source::{Source, fill_converted};

/// Far above that of any real model, and small enough to read.
const MOST_MANIFEST_BYTES: u64 = 1 << 30;

/// A saved training state. It can be [resumed](crate::Setup::resume) on any layout, and is a [`Source`] of the
/// weights that it holds.
#[derive(Debug)]
pub struct Checkpoint {
    path: PathBuf,
    pub(crate) manifest: Manifest,
    specs: Vec<ParamSpec>,
    pub(super) by_name: HashMap<String, usize>,
    /// By rank.
    pub(super) tables: Vec<OnceLock<Table>>,
}

impl Checkpoint {
    /// Opens a checkpoint's folder, and checks its manifest and its files' sizes. Data is checked as it is read.
    ///
    /// # Errors
    /// [`Error::Damaged`] if a file is missing, has another size or fails its checksum, and [`Error::Unreadable`] for
    /// any other I/O error. [`Error::NotACheckpoint`] says what the path is instead. Also if the format is newer than
    /// this version reads.
    pub fn open(path: impl Into<PathBuf>) -> Result<Self> {
        let checkpoint = Self::open_manifest(path.into())?;
        checkpoint.manifest.files.keys().try_for_each(|name| checkpoint.check_size(name))?;
        Ok(checkpoint)
    }

    /// Looks at no other file, for ranks that then [share that work](Self::verify_share).
    pub(crate) fn open_manifest(path: PathBuf) -> Result<Self> {
        let damaged = |problem| Error::Damaged { path: path.clone(), problem };
        // A manifest that is missing or makes no sense may be that of no checkpoint.
        let or_other_kind = |error: Error| match identify::other_kind(&path) {
            Ok(Some(found)) => Error::NotACheckpoint { path: path.clone(), found },
            Ok(None) => error,
            Err(cause) => Error::Unreadable { path: path.clone(), cause },
        };
        let file = path.join(manifest::FILE);
        let bytes = match size_of_file(&file) {
            Ok(size) if size > MOST_MANIFEST_BYTES => {
                return Err(damaged(format!("{} is over 1 GiB", manifest::FILE)));
            }
            size => size.and_then(|_| fs::read(&file)),
        };
        let bytes = bytes.map_err(|cause| match cause.kind() {
            ErrorKind::NotFound | ErrorKind::NotADirectory => {
                or_other_kind(failed_read(&path, manifest::FILE, cause))
            }
            _ => failed_read(&path, manifest::FILE, cause),
        })?;
        let (manifest, specs) = Manifest::parse(&bytes).map_err(|fault| match fault {
            Fault::Newer(version) => {
                Error::NewerFormat { path: path.clone(), version, known: manifest::VERSION }
            }
            Fault::Damaged(problem) if bytes.starts_with(manifest::OPENING.as_bytes()) => damaged(problem),
            Fault::Damaged(problem) => or_other_kind(damaged(problem)),
        })?;
        let by_name = specs.iter().enumerate().map(|(index, spec)| (spec.name().to_owned(), index)).collect();
        let tables = manifest.files.iter().map(|_| OnceLock::new()).collect();
        Ok(Self { path, manifest, specs, by_name, tables })
    }

    /// `name` is one of the manifest's files.
    pub(super) fn check_size(&self, name: &str) -> Result<()> {
        let size =
            size_of_file(&self.path.join(name)).map_err(|cause| failed_read(&self.path, name, cause))?;
        let written = self.manifest.files[name].size;
        if size == written {
            return Ok(());
        }
        let how = if size < written { "truncated" } else { "too long" };
        let problem = format!("{name} is {how}: {size} bytes where {written} were written");
        Err(Error::Damaged { path: self.path.clone(), problem })
    }

    /// Its folder.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The number of steps that had been taken.
    pub fn step(&self) -> u64 {
        self.manifest.steps
    }

    /// The number of ranks that saved it.
    pub fn ranks(&self) -> usize {
        self.manifest.files.len()
    }

    /// The job's seed.
    pub fn seed(&self) -> u64 {
        self.manifest.seed
    }

    /// Samples in a step, if an engine saved it. A resumed engine must have the same.
    pub fn global_batch(&self) -> Option<usize> {
        self.manifest.global_batch
    }

    /// The config's [entries](crate::Config::entries) when it was saved.
    pub fn config(&self) -> impl Iterator<Item = (&str, &str)> {
        self.manifest.config.iter().map(|(key, value)| (key.as_str(), value.as_str()))
    }

    /// What the caller saved with it, such as its place in the data.
    pub fn state(&self) -> &Value {
        &self.manifest.state
    }

    /// The [name](crate::Setup::frozen_source) of the source that frozen weights were left to.
    pub fn frozen_source(&self) -> Option<&str> {
        self.manifest.frozen_source.as_deref()
    }

    /// The names, shapes, dtypes and trainability of the model's parameters.
    pub fn params(&self) -> &[ParamSpec] {
        &self.specs
    }

    /// Whether it holds this parameter's values, and has not left them to their source.
    pub fn holds(&self, name: &str) -> bool {
        self.param(name).is_some_and(|param| param.fingerprint.is_none())
    }

    /// Reads all the data against its checksums.
    ///
    /// # Errors
    /// If any of it is damaged, or cannot be read.
    pub fn verify(&self) -> Result<()> {
        self.verify_share(0, 1)
    }

    /// Checks that `source` gives the frozen weights that the checkpoint left to it.
    ///
    /// # Errors
    /// If one differs or cannot be loaded.
    pub fn verify_source(&self, source: &dyn Source) -> Result<()> {
        for spec in self.specs.iter().filter(|spec| !self.holds(spec.name())) {
            self.check_fingerprint(spec.name(), fingerprint_of(source, spec)?)?;
        }
        Ok(())
    }

    pub(crate) fn check_fingerprint(&self, name: &str, found: u64) -> Result<()> {
        if self.param(name).and_then(|param| param.fingerprint) == Some(Checksum(found)) {
            return Ok(());
        }
        let source = self.frozen_source().unwrap_or_default();
        Err(self.misfit(format!(
            "the frozen `{name}` has other values than it had; load the model from `{source}` as it was"
        )))
    }

    pub(crate) fn param(&self, name: &str) -> Option<&Param> {
        Some(&self.manifest.params[*self.by_name.get(name)?])
    }

    pub(crate) fn misfit(&self, problem: String) -> Error {
        Error::Misfit { path: self.path.clone(), problem }
    }

    /// Checks that the checkpoint is of a model with these parameters, in any order, and this optimizer state.
    pub(crate) fn check_fit(&self, specs: &[ParamSpec], state: &[&str]) -> Result<()> {
        let changed = |what: String| {
            Err(self.misfit(format!("{what}; resume with the model and settings that saved it")))
        };
        let show = |spec: &ParamSpec| {
            format!(
                "{:?} {}{} and {}",
                spec.shape(),
                spec.dtype(),
                spec.encoding().map(|encoding| format!(" as {encoding}")).unwrap_or_default(),
                if spec.is_trainable() { "trainable" } else { "frozen" }
            )
        };
        for spec in specs {
            let name = spec.name();
            match self.by_name.get(name).map(|&index| show(&self.specs[index])) {
                None => return changed(format!("it has no `{name}`")),
                Some(saved) if saved != show(spec) => {
                    return changed(format!("`{name}` is {saved} there, but {} here", show(spec)));
                }
                Some(_) => {}
            }
        }
        if specs.len() != self.specs.len()
            && let Some(extra) =
                self.specs.iter().find(|saved| specs.iter().all(|spec| spec.name() != saved.name()))
        {
            return changed(format!("the model has no `{}`", extra.name()));
        }
        if self.manifest.optimizer_state != state {
            return changed(format!(
                "its optimizer keeps {:?}, but this one keeps {state:?}",
                self.manifest.optimizer_state
            ));
        }
        Ok(())
    }
}

/// Opening anything but a file, such as a pipe, might never return.
fn size_of_file(path: &Path) -> io::Result<u64> {
    let found = fs::metadata(path)?;
    if found.is_file() { Ok(found.len()) } else { Err(io::Error::other("it is not a file")) }
}

/// Gives the master weights, or a frozen parameter's own, rounded to the dtype asked for.
impl Source for Checkpoint {
    fn fill(&self, spec: &ParamSpec, start: usize, out: SliceMut<'_>) -> anyhow::Result<()> {
        let name = spec.name();
        let saved = self
            .by_name
            .get(name)
            .map(|&index| &self.specs[index])
            .filter(|saved| saved.shape() == spec.shape());
        let saved =
            saved.ok_or_else(|| self.misfit(format!("it has no `{name}` of shape {:?}", spec.shape())))?;
        anyhow::ensure!(start + out.len() <= spec.numel(), "the range asked for is outside `{name}`");
        if saved.encoding().is_some() {
            let again = || {
                self.misfit(format!(
                    "`{name}` is quantised there, and would be again; pass on `fill_encoded`"
                ))
            };
            return spec
                .encoding()
                .map_or_else(|| saved.fill_decoded(self, start, out), |_| Err(again()))
                .map_err(Into::into);
        }
        let (field, dtype) =
            if saved.is_trainable() { (MASTER, DType::F32) } else { (WEIGHT, saved.dtype()) };
        if dtype == out.dtype() {
            return Ok(self.read(name, field, start, out)?);
        }
        fill_converted(out, |offset, len| {
            let mut piece = Device::host().zeros(dtype, len)?;
            self.read(name, field, start + offset, piece.host_mut()?)?;
            Ok(piece)
        })
    }

    fn fill_encoded(&self, spec: &ParamSpec, first: usize, out: &mut [u8]) -> anyhow::Result<bool> {
        let name = spec.name();
        let saved = self.by_name.get(name).map(|&index| &self.specs[index]);
        let Some((saved, codec)) = saved.and_then(|saved| Some((saved, saved.codec()?))) else {
            return Ok(false);
        };
        if (saved.shape(), saved.encoding()) != (spec.shape(), spec.encoding()) {
            let problem =
                "has another shape or encoding, and is not quantised twice; declare it as it was saved";
            return Err(self.misfit(format!("its `{name}` {problem}")).into());
        }
        let start = first * codec.block_bytes();
        anyhow::ensure!(
            start + out.len() <= saved.stored().numel(),
            "the blocks asked for are outside `{name}`"
        );
        self.read(name, WEIGHT, start, SliceMut::new(out))?;
        Ok(true)
    }
}
