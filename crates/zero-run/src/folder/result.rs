//! A run's `final/`, which appears only when it is whole, and is never paired with another run's records.
//!
//! Every change is a series of renames, and [`recover`] finishes one that a kill interrupted.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use zero_partition::{sync_folder, sync_tree};

use crate::records::{EVALUATIONS, METRICS};

pub const FINAL: &str = "final";
/// Where a result is written, and where the one that it replaces goes for a moment.
const PARTIAL: &str = ".final.partial";
const REPLACED: &str = ".final.replaced";
/// The records that belong to `final/`, while those beside it are of a run that is to replace it.
const RECORDS: &str = "final.records";

/// Where every rank's part of the result is sent.
pub fn staging(folder: &Path) -> PathBuf {
    folder.join(PARTIAL)
}

/// Renames the [`staging`] folder to `name`.
pub fn publish(folder: &Path, name: &str) -> io::Result<()> {
    let target = folder.join(name);
    if name != FINAL {
        remove(&target)?;
    } else {
        if exists(&target)? {
            fs::rename(&target, folder.join(REPLACED))?;
        }
        remove(&folder.join(RECORDS))?;
    }
    fs::rename(staging(folder), &target)?;
    sync_folder(folder)
}

/// Finishes a change that was interrupted, and removes what is then left over.
pub fn recover(folder: &Path) -> io::Result<()> {
    let [target, staging, replaced, records] =
        [FINAL, PARTIAL, REPLACED, RECORDS].map(|name| folder.join(name));
    if exists(&records.join(FINAL))? {
        number_records(folder)?;
    }
    if exists(&replaced)? && !exists(&target)? {
        // The old result makes way only for one that is whole.
        if exists(&staging)? {
            remove(&records)?;
            fs::rename(&staging, target)?;
        } else {
            fs::rename(&replaced, target)?;
        }
    }
    remove(&staging).and_then(|()| remove(&replaced))
}

/// Copies the records of `final/` before another run's take their place, unless that has already happened.
pub fn keep_records(folder: &Path) -> io::Result<()> {
    if !exists(&folder.join(FINAL))? || exists(&folder.join(RECORDS))? {
        return Ok(());
    }
    let staging = staging(folder);
    fs::create_dir(&staging)?;
    // Copies, since the lock is on the file that stays.
    for name in [METRICS, EVALUATIONS] {
        if_found(fs::copy(folder.join(name), staging.join(name)))?;
    }
    sync_tree(&staging)?;
    fs::rename(staging, folder.join(RECORDS))
}

/// Keeps a finished run's result and records in a new folder inside its own, and returns that.
pub fn set_aside(folder: &Path) -> io::Result<PathBuf> {
    keep_records(folder)?;
    fs::rename(folder.join(FINAL), folder.join(RECORDS).join(FINAL))?;
    number_records(folder)
}

fn number_records(folder: &Path) -> io::Result<PathBuf> {
    let kept = (1u64..).map(|copy| folder.join(format!("earlier-{copy}"))).find(|path| !path.exists());
    let kept = kept.unwrap_or_default();
    fs::rename(folder.join(RECORDS), &kept).map(|()| kept)
}

pub fn remove(path: &Path) -> io::Result<()> {
    match if_found(path.symlink_metadata())? {
        Some(entry) if entry.is_dir() => fs::remove_dir_all(path),
        Some(_) => fs::remove_file(path),
        None => Ok(()),
    }
}

/// None if the file is not there. A fault of the file system stays an error, or a run would be taken for none.
pub fn if_found<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => Ok(None),
        outcome => outcome.map(Some),
    }
}

pub fn exists(path: &Path) -> io::Result<bool> {
    Ok(if_found(path.symlink_metadata())?.is_some())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each file holds the name of its run. Whatever a kill left, a result ends up beside its own records.
    #[test]
    fn every_interrupted_change_is_finished() {
        let new_records = ("metrics.jsonl", "new");
        let old_records = ("final.records/metrics.jsonl", "old");
        for (left, kept) in [
            (
                &[("final/w", "old"), ("metrics.jsonl", "old"), (".final.partial/metrics.jsonl", "o")][..],
                "old",
            ),
            (&[("final/w", "old"), old_records, new_records, (".final.partial/w", "ne")], "old"),
            (&[(".final.replaced/w", "old"), old_records, new_records, (".final.partial/w", "new")], "new"),
            (&[(".final.replaced/w", "old"), new_records, (".final.partial/w", "new")], "new"),
            (&[(".final.replaced/w", "old"), new_records, ("final/w", "new")], "new"),
            (&[("final.records/final/w", "old"), old_records, new_records], "old"),
        ] {
            let folder = tempfile::tempdir().unwrap();
            let folder = folder.path();
            for (name, run) in left {
                fs::create_dir_all(folder.join(name).parent().unwrap()).unwrap();
                fs::write(folder.join(name), run).unwrap();
            }
            recover(folder).unwrap();
            if folder.join(FINAL).exists() {
                set_aside(folder).unwrap();
            }
            for name in ["earlier-1/final/w", "earlier-1/metrics.jsonl"] {
                assert_eq!(fs::read_to_string(folder.join(name)).unwrap(), kept, "{name} after {left:?}");
            }
            assert_eq!(fs::read_dir(folder).unwrap().count(), 2, "{left:?}");
        }
    }
}
