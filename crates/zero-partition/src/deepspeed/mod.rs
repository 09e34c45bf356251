//! DeepSpeed's own ZeRO-1, 2 and 3 checkpoints, read without Python.
//!
//! A [`ZeroCheckpoint`] is a [`Source`] of the run's fp32 master weights, and [converts](ZeroCheckpoint::convert)
//! the whole run, with its optimizer's state, into a checkpoint that resumes on any layout. Its pickles are read as
//! data: nothing in them is executed.
//!
//! ```
//! use zero_partition::deepspeed::ZeroCheckpoint;
//! use zero_partition::{Config, Error, Job, Setup};
//!
//! # let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/reference/deepspeed/zero2-fp16");
//! # let checkpoints = tempfile::tempdir().unwrap();
//! let saved = ZeroCheckpoint::open(folder)?;
//! let config = Config::from_json(saved.ds_config(None)?)?;
//! let params: Vec<_> = saved.params().cloned().collect(); // or your model's own
//! let checkpoint = saved.convert(&checkpoints, &params, &config, None, serde_json::Value::Null)?;
//!
//! Job::new().threads(2, |comm| {
//!     let resumed = Setup::new(&comm, &config).resume(&checkpoint).partition(params.clone())?;
//!     assert_eq!(resumed.steps(), saved.steps());
//!     // Or only the weights, for a new run:
//!     Setup::new(&comm, &config).weights(&saved).partition(params.clone()).map(drop)
//! })?;
//! # Ok::<(), Error>(())
//! ```

mod archive;
mod convert;
mod folder;
mod layout;
mod pickle;
mod progress;
mod settings;
#[cfg(test)]
mod tests;

use std::fmt::Display;
use std::mem;
use std::path::Path;

use zero_device::SliceMut;

use self::archive::Archive;
use self::folder::Tag;
use self::layout::{Layout, Saved, Shard};
use self::progress::Progress;
pub use self::settings::SavedGroup;
use crate::error::{Error, Result};
use crate::param::ParamSpec;
use crate::source::Source;

/// A checkpoint that DeepSpeed's `save_checkpoint` wrote. As a [`Source`] it finds parameters by name, and gives the
/// master weights of those that trained.
#[derive(Debug)]
pub struct ZeroCheckpoint {
    tag: Tag,
    layout: Layout,
    progress: Progress,
}

fn refusal(path: &Path, problem: impl Display) -> Error {
    Error::Load { path: path.to_owned(), problem: problem.to_string() }
}

impl ZeroCheckpoint {
    /// Opens a tag's folder, or the one above it with `latest`, as a Trainer's `checkpoint-N` is. No weight is read
    /// yet.
    ///
    /// # Errors
    /// If `folder` is neither, a rank's file is missing or damaged, or the model was split in other ways than ZeRO's.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self> {
        let tag = Tag::find(folder.as_ref())?;
        let optimizer = Archive::open(&tag.optimizer_file(0)?)?;
        let first = Shard::new(&optimizer)?;
        let model = Archive::open(&tag.model_file(first.is_stage_3.then_some(0))?)?;
        Ok(Self {
            layout: Layout::read(&tag, &model, &first)?,
            progress: Progress::read(&tag, &model, &first)?,
            tag,
        })
    }

    /// Gives each parameter the name that `rename` makes of PyTorch's, and forgets those that get none.
    ///
    /// # Errors
    /// If two get the same name.
    pub fn rename(mut self, rename: impl Fn(&str) -> Option<String>) -> Result<Self> {
        for (old, mut saved) in mem::take(&mut self.layout.saved) {
            let Some(name) = rename(&old) else { continue };
            let spec = ParamSpec::new(&name, saved.spec.shape(), saved.spec.dtype());
            saved.spec = if saved.spec.is_trainable() { spec } else { spec.frozen() };
            if self.layout.saved.insert(name.clone(), saved).is_some() {
                let problem =
                    format!("`{old}` and another weight would both be `{name}`; save only one of them");
                return Err(refusal(self.path(), problem));
            }
        }
        let aliases = mem::take(&mut self.layout.aliases).into_iter();
        self.layout.aliases = aliases.filter_map(|(alias, name)| rename(&alias).zip(rename(&name))).collect();
        Ok(self)
    }

    /// The tag's folder.
    pub fn path(&self) -> &Path {
        &self.tag.path
    }

    /// The ranks that saved it.
    pub fn ranks(&self) -> usize {
        self.progress.ranks
    }

    /// How many of those ranks saw different data under `config`: DeepSpeed shards over sequence ranks too.
    pub fn data_ranks(&self, config: &crate::config::Config) -> usize {
        self.ranks().div_ceil(config.sequence_ranks())
    }

    /// The steps that the run had taken.
    pub fn steps(&self) -> u64 {
        self.progress.steps
    }

    /// Those of its steps that overflowed, and changed nothing.
    pub fn skipped_steps(&self) -> u64 {
        self.progress.skipped
    }

    /// What it has values for, by name and in the saved dtype: trainable parameters, buffers, and frozen parameters
    /// unless DeepSpeed was told to leave those out. A tied weight comes once.
    pub fn params(&self) -> impl Iterator<Item = &ParamSpec> {
        self.layout.saved.values().map(|saved| &saved.spec)
    }

    /// Reads all its files, and compares them with the checksums in them.
    ///
    /// # Errors
    /// If one is damaged or cannot be read.
    pub fn verify(&self) -> Result<()> {
        self.layout.files.iter().try_for_each(|path| archive::verify(path))
    }

    fn find(&self, name: &str) -> Option<&Saved> {
        self.layout.saved.get(name).or_else(|| self.layout.saved.get(self.layout.aliases.get(name)?))
    }

    fn matching(&self, spec: &ParamSpec) -> Result<&Saved> {
        let name = spec.name();
        let problem = match self.find(name) {
            Some(saved) if saved.spec.shape() == spec.shape() => return Ok(saved),
            Some(saved) => {
                format!("`{name}` is {:?} there, but {:?} in the model", saved.spec.shape(), spec.shape())
            }
            None => format!("it has no `{name}`"),
        };
        Err(refusal(self.path(), problem + "; use the model of that run"))
    }
}

impl Source for ZeroCheckpoint {
    fn fill(&self, spec: &ParamSpec, start: usize, out: SliceMut<'_>) -> anyhow::Result<()> {
        self.matching(spec)?.weights(start, out)
    }
}
