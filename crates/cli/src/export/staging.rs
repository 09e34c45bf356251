//! The folder in which an export is written, so that `--out` never holds a part of one.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};
use std::{io, thread};

use anyhow::{Context, Result};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use zero_models::files::{ADAPTER_WEIGHTS, WEIGHT_INDEX, WEIGHTS};
use zero_partition::sync_folder;

use crate::status::{bad_input, refuse};

const PARTIAL: &str = ".export.partial";

/// It is removed unless it is published, on a signal too. What a kill leaves, the next export to `--out` removes.
pub struct Staging {
    folder: PathBuf,
    out: PathBuf,
    /// Tells another export that the folder is in use.
    _lock: File,
}

impl Staging {
    /// Refuses an `out` that holds anything, before work that may take long.
    pub fn check(out: &Path) -> Result<()> {
        let is_empty = |mut entries: fs::ReadDir| {
            entries.all(|entry| entry.is_ok_and(|entry| entry.file_name() == PARTIAL))
        };
        if out.symlink_metadata().is_ok() && !fs::read_dir(out).is_ok_and(is_empty) {
            refuse!("--out {} is not an empty folder; choose a new one", out.display());
        }
        Ok(())
    }

    pub fn create(out: &Path) -> Result<Self> {
        // An `out` that exists may be a mount point or the current folder, which cannot be replaced.
        let folder = match out.file_name().filter(|_| !out.exists()) {
            Some(name) => out.with_file_name(format!(".{}{PARTIAL}", name.display())),
            None => out.join(PARTIAL),
        };
        let cannot = || format!("cannot create {}", out.display());
        let lock = fs::create_dir_all(&folder).and_then(|()| File::open(&folder));
        let lock = lock.with_context(cannot).map_err(bad_input)?;
        if let Err(TryLockError::WouldBlock) = lock.try_lock() {
            refuse!("another export is writing to {}; choose a new --out", out.display());
        }
        let staging = Self { folder: folder.clone(), out: out.to_owned(), _lock: lock };
        for left in entries(&folder).with_context(cannot)? {
            if left.is_dir() { fs::remove_dir_all(left) } else { fs::remove_file(left) }
                .with_context(cannot)?;
        }

        let mut signals = Signals::new([SIGINT, SIGTERM])?;
        thread::spawn(move || {
            if let Some(signal) = signals.forever().next() {
                let _ = fs::remove_dir_all(folder);
                let _ = signal_hook::low_level::emulate_default_handler(signal);
            }
        });
        Ok(staging)
    }

    pub fn path(&self) -> &Path {
        &self.folder
    }

    pub fn publish(self) -> Result<()> {
        let publish = || {
            sync_tree(&self.folder)?;
            if !self.folder.ends_with(PARTIAL) {
                fs::rename(&self.folder, &self.out)?;
                return sync_folder(&self.out.join(".."));
            }
            // The file that makes the folder a model or an adapter goes last.
            let mut files = entries(&self.folder)?;
            files.sort_by_key(|file| {
                [WEIGHTS, WEIGHT_INDEX, ADAPTER_WEIGHTS].iter().any(|last| file.ends_with(last))
            });
            for file in files {
                fs::rename(&file, self.out.join(file.file_name().unwrap_or_default()))?;
            }
            sync_folder(&self.out)
        };
        publish().with_context(|| format!("cannot move the export to {}", self.out.display()))
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        // The export's own error is the one to report.
        let _ = fs::remove_dir_all(&self.folder);
    }
}

fn entries(folder: &Path) -> io::Result<Vec<PathBuf>> {
    fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect()
}

fn sync_tree(folder: &Path) -> io::Result<()> {
    for path in entries(folder)? {
        if path.is_dir() { sync_tree(&path)? } else { File::open(path)?.sync_all()? }
    }
    sync_folder(folder)
}
