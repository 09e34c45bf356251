//! The folder in which an export is written, so that its destination never holds a part of one.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use zero_partition::{sync_folder, sync_tree};

use crate::files::{ADAPTER_WEIGHTS, WEIGHT_INDEX, WEIGHTS};
use crate::{Error, Result};

const PARTIAL: &str = ".export.partial";

/// A hidden folder whose files become a model's or an adapter's folder once they are all on disk.
///
/// Dropping it unpublished removes it. What a killed process leaves, the next one for that destination removes.
///
/// ```
/// use zero_models::{Export, Llama, Staging};
///
/// # let tiny = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/reference/tiny-llama");
/// # let parent = tempfile::tempdir()?;
/// # let (base, adapter, out) = (tiny.join("model"), tiny.join("adapter"), parent.path().join("merged"));
/// let llama = Llama::open(base)?.with_adapter(adapter)?;
/// let staging = Staging::create(&out)?;
/// Export::merged(&llama).write(staging.path(), "")?;
/// assert!(!out.exists());
/// staging.publish()?;
/// assert!(out.join("model.safetensors").exists() && Staging::check(&out).is_err());
/// # Ok::<(), anyhow::Error>(())
/// ```
#[derive(Debug)]
#[must_use = "it is removed unless it is published"]
pub struct Staging {
    folder: PathBuf,
    out: PathBuf,
    /// Tells another export that the folder is in use.
    _lock: File,
}

impl Staging {
    /// Checks a destination, before work that may take long.
    ///
    /// # Errors
    /// If `out` exists and is not an empty folder.
    pub fn check(out: &Path) -> Result<()> {
        let is_empty = |mut entries: fs::ReadDir| {
            entries.all(|entry| entry.is_ok_and(|entry| entry.file_name() == PARTIAL))
        };
        if out.symlink_metadata().is_ok() && !fs::read_dir(out).is_ok_and(is_empty) {
            return Err(Error::invalid(out, "not an empty folder; export to a new one"));
        }
        Ok(())
    }

    /// Makes the folder, on the file system of `out`.
    ///
    /// # Errors
    /// As for [`check`](Self::check), if another export is writing to `out`, or if it cannot be created.
    pub fn create(out: &Path) -> Result<Self> {
        Self::check(out)?;
        // An `out` that exists may be a mount point or the current folder, which cannot be replaced.
        let folder = match out.file_name().filter(|_| !out.exists()) {
            Some(name) => out.with_file_name(format!(".{}{PARTIAL}", name.display())),
            None => out.join(PARTIAL),
        };
        let lock = fs::create_dir_all(&folder).and_then(|()| File::open(&folder));
        let lock = lock.map_err(Error::io("create", out))?;
        if let Err(TryLockError::WouldBlock) = lock.try_lock() {
            return Err(Error::invalid(out, "another export is writing to it; export to a new folder"));
        }
        let staging = Self { folder, out: out.to_owned(), _lock: lock };
        empty(&staging.folder).map_err(Error::io("create", out))?;
        Ok(staging)
    }

    /// Where to write.
    pub fn path(&self) -> &Path {
        &self.folder
    }

    /// Syncs the files, and moves them to the destination.
    ///
    /// # Errors
    /// If the file system fails.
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
        publish().map_err(Error::io("move the export to", &self.out))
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

fn empty(folder: &Path) -> io::Result<()> {
    let remove =
        |path: &PathBuf| if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) };
    entries(folder)?.iter().try_for_each(remove)
}
