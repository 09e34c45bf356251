//! The `--out` folder. Only rank 0 touches it.

use std::fs::{self, File, TryLockError};
use std::io::{self, BufRead, BufReader, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::Args;
use super::evaluate::EVALUATIONS;
use crate::status::{bad_input, refuse};

pub const METRICS: &str = "metrics.jsonl";
pub const CHECKPOINTS: &str = "checkpoints";
const FINAL: &str = "final";
/// Where the result is written, and where the one that it replaces goes for a moment.
const PARTIAL: &str = ".final.partial";
const REPLACED: &str = ".final.replaced";

/// A line of `metrics.jsonl`.
#[derive(Debug, Serialize, Deserialize)]
pub struct Metrics {
    pub step: u64,
    /// None if it is not finite, like the norm.
    pub loss: Option<f64>,
    pub grad_norm: Option<f64>,
    pub lr: f64,
    pub loss_scale: f64,
    pub skipped: bool,
    pub tokens: u64,
    pub seconds: f64,
}

/// A folder that this run has claimed.
pub struct Output {
    folder: PathBuf,
    /// Locked for as long as the run lasts.
    metrics: File,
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
    let folder = &args.out;
    // A run that ended before its first step left nothing to lose.
    let has_steps = folder.join(METRICS).metadata().is_ok_and(|file| file.len() > 0);
    let has_run =
        has_steps || folder.join(FINAL).exists() || !checkpoints(&folder.join(CHECKPOINTS)).is_empty();
    if has_run && !args.overwrite && !args.resume {
        refuse!(
            "{} already holds a run; pass --resume to go on with it or --overwrite to replace it, or choose \
             another --out",
            folder.display()
        );
    }
    Ok(())
}

fn lock(metrics: &File, folder: &Path) -> Result<()> {
    // Any other error is a file system without locks, where training is still possible.
    if let Err(TryLockError::WouldBlock) = metrics.try_lock() {
        refuse!("another run is writing to {}; choose another --out", folder.display());
    }
    Ok(())
}

/// The checkpoints in a folder of them, oldest first.
pub fn checkpoints(folder: &Path) -> Vec<PathBuf> {
    let numbered = |entry: fs::DirEntry| {
        Some((entry.file_name().to_str()?.strip_prefix("step-")?.parse::<u64>().ok()?, entry.path()))
    };
    let mut found: Vec<_> =
        fs::read_dir(folder).into_iter().flatten().flatten().filter_map(numbered).collect();
    found.sort();
    found.into_iter().map(|(_, path)| path).collect()
}

/// The whole lines of `metrics` up to step `last`, and their length in bytes.
fn lines_up_to(metrics: &File, last: u64) -> io::Result<(Vec<Metrics>, u64)> {
    let (mut reader, mut line, mut kept, mut len) = (BufReader::new(metrics), Vec::new(), Vec::new(), 0);
    loop {
        line.clear();
        reader.read_until(b'\n', &mut line)?;
        match serde_json::from_slice::<Metrics>(&line) {
            Ok(metrics) if metrics.step <= last && line.ends_with(b"\n") => kept.push(metrics),
            _ => return Ok((kept, len)),
        }
        len += line.len() as u64;
    }
}

/// Where every rank's part of the result is sent before [`Output::publish`].
pub fn staging(folder: &Path) -> PathBuf {
    folder.join(PARTIAL)
}

impl Output {
    /// Creates the folder, and cuts `metrics.jsonl` back to the `done` steps that the run starts with: a killed
    /// run has lines past its checkpoint. An earlier `final/` stays until its successor is whole.
    pub fn claim(args: &Args, done: u64) -> Result<Self> {
        let (folder, path) = (&args.out, args.out.join(METRICS));
        let unwritable = || format!("cannot write to {}", folder.display());
        let open = || {
            fs::create_dir_all(folder)
                .and_then(|()| File::options().create(true).read(true).append(true).open(&path))
        };
        let metrics = open().with_context(unwritable).map_err(bad_input)?;
        lock(&metrics, folder)?;
        check_vacant(args)?;
        if args.overwrite {
            discard(&checkpoints(&folder.join(CHECKPOINTS))).with_context(unwritable)?;
        } else if done == 0 && folder.join(FINAL).exists() {
            let kept = set_aside(folder).with_context(unwritable)?;
            tracing::warn!(
                "the finished run left no checkpoint to go on from; it is now in {}",
                kept.display()
            );
        }
        let (kept, len) = lines_up_to(&metrics, done).with_context(unwritable)?;
        let last = kept.last().map_or(0, |line| line.step);
        if last < done {
            tracing::warn!(
                "{} lacks steps {} to {done}, which the checkpoint has taken",
                path.display(),
                last + 1
            );
        }
        metrics.set_len(len).with_context(unwritable)?;
        Ok(Self { folder: folder.clone(), metrics })
    }

    /// Readies the folder for a checkpoint, which must not outlast the lines of its steps in a power cut.
    pub fn prepare_save(&self) -> Result<()> {
        let prepare = || {
            fs::create_dir_all(self.folder.join(CHECKPOINTS))?;
            self.metrics.sync_data()?;
            File::open(&self.folder)?.sync_all()
        };
        prepare().with_context(|| format!("cannot write to {}", self.folder.display()))
    }

    /// Appends a line in one write, so that a reader never sees half of one.
    pub fn record(&mut self, metrics: &Metrics) -> Result<()> {
        let line = serde_json::to_string(metrics)? + "\n";
        let path = || format!("cannot write {}", self.folder.join(METRICS).display());
        (&self.metrics).write_all(line.as_bytes()).with_context(path)
    }

    /// Makes [`staging`] an empty folder.
    pub fn stage(&self) -> Result<()> {
        let staging = staging(&self.folder);
        remove(&staging)
            .and_then(|()| fs::create_dir(&staging))
            .with_context(|| format!("cannot create {}", staging.display()))
    }

    /// Renames [`staging`] to `final/` once its files are on disk, and returns that path.
    pub fn publish(self) -> Result<PathBuf> {
        let (staging, target, replaced) =
            (staging(&self.folder), self.folder.join(FINAL), self.folder.join(REPLACED));
        let publish = || {
            for file in fs::read_dir(&staging)? {
                File::open(file?.path())?.sync_all()?;
            }
            File::open(&staging)?.sync_all()?;
            if target.symlink_metadata().is_ok() {
                remove(&replaced)?;
                fs::rename(&target, &replaced)?;
            }
            fs::rename(&staging, &target)?;
            File::open(&self.folder)?.sync_all()?;
            remove(&replaced)
        };
        publish().with_context(|| format!("cannot move {} to {}", staging.display(), target.display()))?;
        Ok(target)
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

/// Keeps a finished run's result and records in a new folder inside its own, and returns that.
fn set_aside(folder: &Path) -> io::Result<PathBuf> {
    let kept = (1u64..).map(|copy| folder.join(format!("earlier-{copy}"))).find(|path| !path.exists());
    let kept = kept.unwrap_or_default();
    fs::create_dir(&kept)?;
    // Copies, since the lock is on the file that stays.
    for name in [METRICS, EVALUATIONS].into_iter().filter(|name| folder.join(name).exists()) {
        fs::copy(folder.join(name), kept.join(name))?;
    }
    fs::rename(folder.join(FINAL), kept.join(FINAL))?;
    Ok(kept)
}

fn remove(path: &Path) -> io::Result<()> {
    match path.symlink_metadata() {
        Ok(entry) if entry.is_dir() => fs::remove_dir_all(path),
        Ok(_) => fs::remove_file(path),
        Err(_) => Ok(()),
    }
}
