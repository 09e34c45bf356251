//! The `--out` folder: who may write to it, and its line for each step and evaluation. Only rank 0 touches it.
//!
//! A lock on `metrics.jsonl` keeps a second job out. That fails where the folder was removed, or the file system has
//! no locks, so a job also leaves its name in [`OWNER`], and reads it again before each write.

use std::collections::BTreeMap;
use std::fs::{self, File, TryLockError};
use std::io::{self, BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process;
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use serde::de::DeserializeOwned;
use zero_partition::sync_folder;

use super::Args;
use super::result::{self, FINAL, exists, if_found, remove};
use crate::metrics::{EVALUATIONS, Evaluation, METRICS, Metrics};
use crate::status::{bad_input, refuse};

pub const CHECKPOINTS: &str = "checkpoints";
/// A link to the checkpoint with the lowest evaluation loss.
const BEST: &str = "best";
const OWNER: &str = ".owner";

/// A folder that this run has claimed.
pub struct Output {
    folder: PathBuf,
    /// What [`OWNER`] holds.
    owner: String,
    /// Locked for as long as the run lasts.
    metrics: File,
    /// The last step in `metrics.jsonl` when the run began, or 0.
    pub recorded: u64,
    /// The lines of `eval.jsonl` when the run began.
    pub evaluations: Vec<Evaluation>,
}

/// Fails if `--out` holds a run that may be neither replaced nor resumed, or that is still going. Changes nothing.
pub fn check(args: &Args) -> Result<()> {
    if args.out.exists() && !args.out.is_dir() {
        refuse!("--out {} is not a folder", args.out.display());
    }
    File::open(args.out.join(METRICS)).iter().try_for_each(|metrics| lock(metrics, &args.out))?;
    check_vacant(args)
}

fn check_vacant(args: &Args) -> Result<()> {
    if !args.overwrite
        && !args.resume
        && look_for_a_run(&args.out).with_context(|| unreadable(&args.out)).map_err(bad_input)?
    {
        refuse!(
            "{} already holds a run; pass --resume to go on with it or --overwrite to replace it, or choose \
             another --out",
            args.out.display()
        );
    }
    Ok(())
}

/// Whether `folder` holds a run, or cannot be read and so may.
pub fn holds_a_run(folder: &Path) -> bool {
    look_for_a_run(folder).unwrap_or(true)
}

/// A run that ended before its first step left nothing to lose, and does not count.
fn look_for_a_run(folder: &Path) -> io::Result<bool> {
    let has_steps = if_found(folder.join(METRICS).metadata())?.is_some_and(|file| file.len() > 0);
    Ok(has_steps || exists(&folder.join(FINAL))? || !list_checkpoints(&folder.join(CHECKPOINTS))?.is_empty())
}

fn lock(metrics: &File, folder: &Path) -> Result<()> {
    // Any other error is a file system without locks, where training is still possible.
    if let Err(TryLockError::WouldBlock) = metrics.try_lock() {
        refuse!("another run is writing to {}; choose another --out", folder.display());
    }
    Ok(())
}

/// The checkpoints in a folder of them, oldest first.
pub fn list_checkpoints(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let numbered = |entry: &fs::DirEntry| {
        Some((entry.file_name().to_str()?.strip_prefix("step-")?.parse::<u64>().ok()?, entry.path()))
    };
    let entries: Vec<_> = if_found(fs::read_dir(folder))?.into_iter().flatten().collect::<io::Result<_>>()?;
    Ok(entries.iter().filter_map(numbered).collect::<BTreeMap<_, _>>().into_values().collect())
}

impl Output {
    /// Creates the folder, and cuts its records back to the `done` steps that the run starts with: a killed run has
    /// lines past its checkpoint. An earlier `final/` stays until its successor is whole.
    pub fn claim(args: &Args, done: u64) -> Result<Self> {
        let folder = &args.out;
        let open = || {
            fs::create_dir_all(folder)?;
            File::options().create(true).read(true).append(true).open(folder.join(METRICS))
        };
        let metrics = open().with_context(|| unwritable(folder)).map_err(bad_input)?;
        lock(&metrics, folder)?;
        check_vacant(args)?;
        let owner = format!("process {} at {:?}\n", process::id(), SystemTime::now());
        let mut output =
            Self { folder: folder.clone(), owner, metrics, recorded: 0, evaluations: Vec::new() };
        output.clear(args.overwrite, done).with_context(|| unwritable(folder))?;
        Ok(output)
    }

    fn clear(&mut self, overwrite: bool, done: u64) -> io::Result<()> {
        let folder = &self.folder;
        fs::write(folder.join(OWNER), &self.owner)?;
        result::recover(folder)?;
        if done == 0 && overwrite {
            result::keep_records(folder)?;
            discard(&list_checkpoints(&folder.join(CHECKPOINTS))?)?;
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

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// Whether the folder is still this run's. A passing fault of the file system is no sign that it is not.
    pub fn is_ours(&self) -> bool {
        let owner = self.folder.join(METRICS).metadata().and_then(|_| fs::read(self.folder.join(OWNER)));
        if_found(owner).map_or(true, |owner| owner.is_some_and(|owner| owner == self.owner.as_bytes()))
    }

    /// Fails unless the folder [is still this run's](Self::is_ours).
    pub fn confirm(&self) -> Result<()> {
        ensure!(
            self.is_ours(),
            "{} was removed, moved or taken by another run while this one was writing to it, so this one ends \
             and leaves it alone",
            self.folder.display()
        );
        Ok(())
    }

    /// Readies the folder for a checkpoint, which must not outlast the lines of its steps in a power cut.
    pub fn prepare_save(&self) -> Result<()> {
        self.confirm()?;
        let prepare = || {
            fs::create_dir_all(self.folder.join(CHECKPOINTS))?;
            self.metrics.sync_data()?;
            sync_folder(&self.folder)
        };
        prepare().with_context(|| unwritable(&self.folder))
    }

    pub fn record(&self, metrics: &Metrics) -> Result<()> {
        self.confirm()?;
        append(&self.metrics, metrics).with_context(|| unwritable(&self.folder.join(METRICS)))
    }

    /// Waits for the disk, because a checkpoint may follow, and must not outlast this line in a power cut.
    pub fn record_evaluation(&self, evaluation: &Evaluation) -> Result<()> {
        self.confirm()?;
        let path = self.folder.join(EVALUATIONS);
        let file = File::options().create(true).append(true).open(&path);
        file.and_then(|file| append(&file, evaluation).and_then(|()| file.sync_data()))
            .with_context(|| unwritable(&path))
    }

    /// The step with a checkpoint that had the lowest evaluation loss when the run began, and that loss.
    pub fn best(&self) -> Result<Option<(u64, f64)>> {
        let saved =
            list_checkpoints(&self.folder.join(CHECKPOINTS)).with_context(|| unreadable(&self.folder))?;
        let lines =
            self.evaluations.iter().filter(|line| saved.contains(&self.folder.join(checkpoint(line.step))));
        Ok(lines.filter_map(|line| Some((line.step, line.loss?))).min_by(|a, b| a.1.total_cmp(&b.1)))
    }

    /// Points `best` at the checkpoint of `step`, or removes it. Anything but a link of that name is the user's.
    pub fn link_best(&self, step: Option<u64>) {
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

impl Drop for Output {
    fn drop(&mut self) {
        // A name that stays behind does no harm.
        let _ = self.is_ours().then(|| fs::remove_file(self.folder.join(OWNER)));
    }
}

fn checkpoint(step: u64) -> PathBuf {
    Path::new(CHECKPOINTS).join(format!("step-{step}"))
}

fn unreadable(path: &Path) -> String {
    format!("cannot read {}", path.display())
}

fn unwritable(path: &Path) -> String {
    format!("cannot write to {}", path.display())
}

/// Appends a line in one write, so that a reader never sees half of one.
fn append(mut file: &File, line: &impl Serialize) -> io::Result<()> {
    file.write_all((serde_json::to_string(line)? + "\n").as_bytes())
}

/// Ends `file` after the whole lines at its start that are to be kept, and returns those.
fn cut_back<T: DeserializeOwned>(file: &File, keep: impl Fn(&T) -> bool) -> io::Result<Vec<T>> {
    let (mut reader, mut line, mut kept, mut len) = (BufReader::new(file), Vec::new(), Vec::new(), 0);
    loop {
        line.clear();
        reader.read_until(b'\n', &mut line)?;
        match serde_json::from_slice(&line) {
            Ok(record) if keep(&record) && line.ends_with(b"\n") => kept.push(record),
            _ => return file.set_len(len).map(|()| kept),
        }
        len += line.len() as u64;
    }
}

/// Removes a replaced run's checkpoints, which a later --resume would take. None is ever half there under its name.
fn discard(checkpoints: &[PathBuf]) -> io::Result<()> {
    let doomed: Vec<_> = checkpoints.iter().map(|path| path.with_extension("partial")).collect();
    checkpoints
        .iter()
        .zip(&doomed)
        .try_for_each(|(from, to)| remove(to).and_then(|()| fs::rename(from, to)))?;
    doomed.iter().try_for_each(|path| remove(path))
}
