//! A run's folder: who may write to it, and its line for each step and evaluation.
//!
//! A lock on `metrics.jsonl` keeps a second job out. That fails where the folder was removed, or the file system has
//! no locks, so a job also leaves its name in [`OWNER`], and reads it again before each write.

mod result;

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};
use std::time::SystemTime;
use std::{io, process};

use zero_partition::{Checkpoints, sync_folder, sync_tree};

use self::result::{FINAL, exists, if_found, remove};
use crate::error::{Error, Result};
use crate::records::{EVALUATIONS, Evaluation, METRICS, Metrics, append, cut_back};
use crate::restart;

const CHECKPOINTS: &str = "checkpoints";
/// A link to the checkpoint with the lowest evaluation loss.
const BEST: &str = "best";
const OWNER: &str = ".owner";

/// What to do with a run that a folder already holds.
///
/// After a [restart](crate::restart) of a job that had claimed the folder, each of these means `Resume`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Start {
    /// Fail, and leave it alone.
    New,
    /// Replace it, and remove its checkpoints.
    Overwrite,
    /// Go on from its newest checkpoint, or start afresh if it has none.
    Resume,
}

impl Start {
    pub(crate) fn in_force(self) -> Self {
        if restart::resumes() { Self::Resume } else { self }
    }
}

/// A folder that this run has claimed. Only rank 0 has one.
#[derive(Debug)]
pub struct RunFolder {
    folder: PathBuf,
    /// What [`OWNER`] holds.
    owner: String,
    /// Locked for as long as the run lasts.
    metrics: File,
    /// The last step in `metrics.jsonl` when the run began, or 0.
    recorded: u64,
    /// The lines of `eval.jsonl` when the run began.
    evaluations: Vec<Evaluation>,
}

fn check_vacant(folder: &Path, start: Start) -> Result<()> {
    if start.in_force() == Start::New && look_for_a_run(folder).map_err(Error::unusable("read", folder))? {
        return Err(Error::Occupied(folder.to_owned()));
    }
    Ok(())
}

/// A run that ended before its first step left nothing to lose, and does not count.
fn look_for_a_run(folder: &Path) -> io::Result<bool> {
    let has_steps = if_found(folder.join(METRICS).metadata())?.is_some_and(|file| file.len() > 0);
    Ok(has_steps || exists(&folder.join(FINAL))? || !Checkpoints::list(folder.join(CHECKPOINTS))?.is_empty())
}

fn lock(metrics: &File, folder: &Path) -> Result<()> {
    // Any other error is a file system without locks, where training is still possible.
    if let Err(TryLockError::WouldBlock) = metrics.try_lock() {
        return Err(Error::Locked(folder.to_owned()));
    }
    Ok(())
}

impl RunFolder {
    /// The file with a line of [`Metrics`] for each step.
    pub const METRICS: &str = METRICS;
    /// The folder of [`Checkpoints`].
    pub const CHECKPOINTS: &str = CHECKPOINTS;
    /// The folder of the result.
    pub const FINAL: &str = FINAL;

    /// Says early whether a [claim](Self::claim) would be refused. It changes nothing.
    ///
    /// # Errors
    /// If `folder` holds a run that is still going, or that `start` neither replaces nor resumes.
    pub fn check(folder: &Path, start: Start) -> Result<()> {
        if folder.exists() && !folder.is_dir() {
            return Err(Error::NotAFolder(folder.to_owned()));
        }
        File::open(folder.join(METRICS)).iter().try_for_each(|metrics| lock(metrics, folder))?;
        check_vacant(folder, start)
    }

    /// Whether `folder` holds a run, or cannot be read and so may.
    pub fn holds_a_run(folder: &Path) -> bool {
        look_for_a_run(folder).unwrap_or(true)
    }

    /// Where every rank writes its part of a [staged](Self::stage) result.
    pub fn staging(folder: &Path) -> PathBuf {
        result::staging(folder)
    }

    /// Creates the folder, and cuts its records back to the `done` steps that the run starts with: a killed run has
    /// lines past its checkpoint. An earlier `final/` stays until its successor is whole.
    ///
    /// # Errors
    /// As [`check`](Self::check), or if the folder cannot be written.
    pub fn claim(folder: &Path, start: Start, done: u64) -> Result<Self> {
        let open = || {
            fs::create_dir_all(folder)?;
            File::options().create(true).read(true).append(true).open(folder.join(METRICS))
        };
        let metrics = open().map_err(Error::unusable("write to", folder))?;
        lock(&metrics, folder)?;
        check_vacant(folder, start)?;
        let owner = format!("process {} at {:?}\n", process::id(), SystemTime::now());
        let mut claimed =
            Self { folder: folder.to_owned(), owner, metrics, recorded: 0, evaluations: Vec::new() };
        claimed.clear(start.in_force() == Start::Overwrite, done).map_err(Error::io("write to", folder))?;
        restart::mark_claimed()?;
        Ok(claimed)
    }

    fn clear(&mut self, overwrite: bool, done: u64) -> io::Result<()> {
        let folder = &self.folder;
        fs::write(folder.join(OWNER), &self.owner)?;
        result::recover(folder)?;
        if done == 0 && overwrite {
            result::keep_records(folder)?;
            discard(&Checkpoints::list(folder.join(CHECKPOINTS))?)?;
        } else if done == 0 && exists(&folder.join(FINAL))? {
            let kept = result::set_aside(folder)?;
            tracing::warn!(
                "the finished run left no checkpoint to go on from; it is now in {}",
                kept.display()
            );
        }

        let steps = cut_back(&self.metrics, |line: &Metrics| line.step <= done)?;
        self.recorded = steps.last().map_or(0, |line| line.step);
        let path = folder.join(EVALUATIONS);
        if let Some(file) = if_found(File::options().read(true).write(true).open(&path))? {
            self.evaluations = cut_back(&file, |line: &Evaluation| line.step <= done && done > 0)?;
            if self.evaluations.is_empty() {
                fs::remove_file(path)?;
            }
        }
        Ok(())
    }

    /// The last step that had a line when the folder was claimed, or 0.
    pub fn last_recorded(&self) -> u64 {
        self.recorded
    }

    /// The last step that had an evaluation when the folder was claimed.
    pub(crate) fn last_evaluated(&self) -> Option<u64> {
        self.evaluations.last().map(|line| line.step)
    }

    /// Whether the folder is still this run's. A passing fault of the file system is no sign that it is not.
    pub fn is_ours(&self) -> bool {
        let owner = self.folder.join(METRICS).metadata().and_then(|_| fs::read(self.folder.join(OWNER)));
        if_found(owner).map_or(true, |owner| owner.is_some_and(|owner| owner == self.owner.as_bytes()))
    }

    /// Fails unless the folder [is still this run's](Self::is_ours).
    fn confirm(&self) -> Result<()> {
        if self.is_ours() { Ok(()) } else { Err(Error::FolderLost(self.folder.clone())) }
    }

    /// Readies the folder for a checkpoint, which must not outlast the lines of its steps in a power cut.
    pub(crate) fn prepare_save(&self) -> Result<()> {
        self.confirm()?;
        let prepare = || {
            fs::create_dir_all(self.folder.join(CHECKPOINTS))?;
            self.metrics.sync_data()?;
            sync_folder(&self.folder)
        };
        prepare().map_err(Error::io("write to", &self.folder))
    }

    /// Appends a step's line.
    ///
    /// # Errors
    /// If the folder is no longer this run's, or cannot be written.
    pub fn record(&self, metrics: &Metrics) -> Result<()> {
        self.confirm()?;
        append(&self.metrics, metrics).map_err(Error::io("write to", &self.folder.join(METRICS)))
    }

    /// Appends an evaluation's line. It waits for the disk, because a checkpoint may follow, and must not outlast
    /// the line in a power cut.
    ///
    /// # Errors
    /// If the folder is no longer this run's, or cannot be written.
    pub fn record_evaluation(&self, evaluation: &Evaluation) -> Result<()> {
        self.confirm()?;
        let path = self.folder.join(EVALUATIONS);
        let file = File::options().create(true).append(true).open(&path);
        file.and_then(|file| append(&file, evaluation).and_then(|()| file.sync_data()))
            .map_err(Error::io("write to", &path))
    }

    /// Makes an empty [`staging`](Self::staging) folder for a result.
    ///
    /// # Errors
    /// If the folder is no longer this run's, or cannot be written.
    pub fn stage(&self) -> Result<Staged<'_>> {
        self.confirm()?;
        let staging = result::staging(&self.folder);
        remove(&staging).and_then(|()| fs::create_dir(&staging)).map_err(Error::io("create", &staging))?;
        Ok(Staged(self))
    }

    /// The step with a checkpoint that had the lowest evaluation loss when the run began, and that loss.
    pub(crate) fn best(&self) -> Result<Option<(u64, f64)>> {
        let saved =
            Checkpoints::list(self.folder.join(CHECKPOINTS)).map_err(Error::io("read", &self.folder))?;
        let lines =
            self.evaluations.iter().filter(|line| saved.contains(&self.folder.join(checkpoint(line.step))));
        Ok(lines.filter_map(|line| Some((line.step, line.loss?))).min_by(|a, b| a.1.total_cmp(&b.1)))
    }

    /// Points `best` at the checkpoint of `step`, or removes it. Anything but a link of that name is the user's.
    pub(crate) fn link_best(&self, step: Option<u64>) {
        let link = self.folder.join(BEST);
        if link.read_link().is_ok_and(|target| target.starts_with(CHECKPOINTS)) {
            let _ = fs::remove_file(&link);
        }
        if let Some(target) = step.map(checkpoint)
            && let Err(error) = std::os::unix::fs::symlink(&target, &link)
        {
            tracing::warn!(
                "cannot link {} to the best checkpoint, {}: {error}",
                link.display(),
                target.display()
            );
        }
    }
}

impl Drop for RunFolder {
    fn drop(&mut self) {
        // A name that stays behind does no harm.
        let _ = self.is_ours().then(|| fs::remove_file(self.folder.join(OWNER)));
    }
}

/// A result that is being written. It is removed unless it is published.
#[derive(Debug)]
pub struct Staged<'a>(&'a RunFolder);

impl Staged<'_> {
    /// Renames it to `name` once its files are on disk. An earlier [`FINAL`](RunFolder::FINAL) is replaced in such a way
    /// that a kill leaves one of the two whole.
    ///
    /// # Errors
    /// If the folder is no longer this run's, or cannot be written.
    pub fn publish(self, name: &str) -> Result<()> {
        let (folder, staging) = (&self.0.folder, result::staging(&self.0.folder));
        let synced = sync_tree(&staging);
        self.0.confirm()?;
        synced.and_then(|()| result::publish(folder, name)).map_err(|cause| Error::Io {
            action: format!("move {} to {}", staging.display(), folder.join(name).display()),
            cause,
        })
    }
}

impl Drop for Staged<'_> {
    fn drop(&mut self) {
        // If this fails, the next run in the folder tries again.
        let _ = self.0.is_ours().then(|| result::recover(&self.0.folder));
    }
}

fn checkpoint(step: u64) -> PathBuf {
    Checkpoints::path(CHECKPOINTS, step)
}

/// Removes a replaced run's checkpoints, which a later resume would take. None is ever half there under its name.
fn discard(checkpoints: &[PathBuf]) -> io::Result<()> {
    let partials: Vec<_> = checkpoints.iter().map(|path| path.with_extension("partial")).collect();
    checkpoints
        .iter()
        .zip(&partials)
        .try_for_each(|(from, to)| remove(to).and_then(|()| fs::rename(from, to)))?;
    partials.iter().try_for_each(|path| remove(path))
}
