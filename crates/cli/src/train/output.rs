//! The `--out` folder. Only rank 0 touches it.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::Serialize;

use crate::status::{bad_input, refuse};

const METRICS: &str = "metrics.jsonl";
const FINAL: &str = "final";
/// Where the result is written, and where the one that it replaces goes for a moment.
const PARTIAL: &str = ".final.partial";
const REPLACED: &str = ".final.replaced";

/// A line of `metrics.jsonl`.
#[derive(Debug, Serialize)]
pub struct Metrics {
    pub step: u64,
    pub loss: f64,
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

/// Fails if `folder` holds a run that may not be replaced. Changes nothing.
pub fn check(folder: &Path, overwrite: bool) -> Result<()> {
    if folder.exists() && !folder.is_dir() {
        refuse!("--out {} is not a folder", folder.display());
    }
    // A run that ended before its first step left nothing to lose.
    let has_steps = folder.join(METRICS).metadata().is_ok_and(|file| file.len() > 0);
    if !overwrite && (has_steps || [FINAL, "checkpoints"].iter().any(|name| folder.join(name).exists())) {
        refuse!(
            "{} already holds a run; choose another --out, or pass --overwrite to replace it",
            folder.display()
        );
    }
    Ok(())
}

/// Where every rank's part of the result is sent before [`Output::publish`].
pub fn staging(folder: &Path) -> PathBuf {
    folder.join(PARTIAL)
}

impl Output {
    /// Creates the folder and starts `metrics.jsonl`. An earlier `final/` stays until its successor is whole.
    pub fn claim(folder: &Path, overwrite: bool) -> Result<Self> {
        let unwritable = || format!("cannot write to {}", folder.display());
        let open = || {
            fs::create_dir_all(folder)
                .and_then(|()| File::options().create(true).append(true).open(folder.join(METRICS)))
        };
        let metrics = open().with_context(unwritable).map_err(bad_input)?;
        // Any other error is a file system without locks, where training is still possible.
        if let Err(TryLockError::WouldBlock) = metrics.try_lock() {
            refuse!("another run is writing to {}; choose another --out", folder.display());
        }
        check(folder, overwrite)?;
        metrics.set_len(0).with_context(unwritable)?;
        Ok(Self { folder: folder.to_owned(), metrics })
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

fn remove(path: &Path) -> io::Result<()> {
    match path.symlink_metadata() {
        Ok(entry) if entry.is_dir() => fs::remove_dir_all(path),
        Ok(_) => fs::remove_file(path),
        Err(_) => Ok(()),
    }
}
