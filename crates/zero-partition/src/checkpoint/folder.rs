//! The folder of a run's checkpoints, as one rank changes it. `step-N` exists only while it is whole: it appears
//! and disappears by a rename. Only what ends in `.partial` is ever deleted.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, RenameFlags, renameat_with};

use super::manifest::{self, Manifest};
use crate::files::sync_folder;

const PREFIX: &str = "step-";
const PARTIAL: &str = ".partial";
/// A checkpoint that is making way for another of its step.
const REPLACED: &str = ".replaced";

/// Which checkpoints outlive a commit.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Retention {
    /// This many of the newest, besides the ones below.
    pub newest: usize,
    pub pinned: Option<u64>,
    /// All up to this step, since which the run has been in trouble.
    pub up_to: Option<u64>,
}

impl Retention {
    pub const ALL: Self = Self { newest: usize::MAX, pinned: None, up_to: None };
}

pub(crate) fn committed(folder: &Path, step: u64) -> PathBuf {
    folder.join(format!("{PREFIX}{step}"))
}

pub(crate) fn staging(folder: &Path, step: u64) -> PathBuf {
    folder.join(format!("{PREFIX}{step}{PARTIAL}"))
}

pub(crate) fn is_staging(name: &str) -> bool {
    name.starts_with(PREFIX) && name.ends_with(PARTIAL)
}

/// The step of the checkpoint with this name.
pub(crate) fn step_of(name: &str) -> Option<u64> {
    name.strip_prefix(PREFIX)?.parse().ok().filter(|step| name == format!("{PREFIX}{step}"))
}

pub(crate) fn names(folder: &Path) -> io::Result<Vec<String>> {
    fs::read_dir(folder)?.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
}

/// The steps that have a checkpoint, newest first.
pub(crate) fn steps(folder: &Path) -> io::Result<Vec<u64>> {
    let mut steps: Vec<u64> = names(folder)?.iter().filter_map(|name| step_of(name)).collect();
    steps.sort_unstable_by(|a, b| b.cmp(a));
    Ok(steps)
}

/// Removes what a failed or interrupted save left.
fn sweep(folder: &Path) -> io::Result<()> {
    names(folder)?
        .iter()
        .filter(|name| is_staging(name))
        .try_for_each(|name| fs::remove_dir_all(folder.join(name)))
}

/// Makes the empty folder that the files of `step` are written to.
pub(crate) fn stage(folder: &Path, step: u64) -> io::Result<()> {
    // Only this step's leftovers are in the way. Others may be held open, which NFS does not let us remove.
    if let Err(error) = sweep(folder)
        && staging(folder, step).try_exists()?
    {
        return Err(error);
    }
    fs::create_dir(staging(folder, step))
}

/// Undoes a failed save: a full disk needs the space back. If this fails too, the next save tries again.
pub(crate) fn abandon(folder: &Path) {
    let _ = recover(folder);
    let _ = sweep(folder);
}

/// Puts back a checkpoint whose replacement was interrupted, and lets go of one whose replacement is there.
pub(crate) fn recover(folder: &Path) -> io::Result<()> {
    for name in names(folder)? {
        if let Some(step) = name.strip_suffix(REPLACED).filter(|step| step.starts_with(PREFIX)) {
            let to =
                if folder.join(step).try_exists()? { format!("{name}{PARTIAL}") } else { step.to_owned() };
            fs::rename(folder.join(&name), folder.join(to))?;
        }
    }
    Ok(())
}

/// Keeps a checkpoint under a name that says `why` it is neither resumed nor counted.
pub(crate) fn set_aside(folder: &Path, step: u64, why: &str) -> io::Result<()> {
    let taken = names(folder)?;
    let free = (1u64..).map(|copy| format!("{PREFIX}{step}.{why}-{copy}")).find(|name| !taken.contains(name));
    fs::rename(committed(folder, step), folder.join(free.unwrap_or_default()))
}

/// Makes the staged files a checkpoint, durably, and only then removes those that are not to be kept.
pub(crate) fn commit(folder: &Path, manifest: &Manifest, keep: Retention) -> io::Result<()> {
    publish(folder, manifest).inspect_err(|_| abandon(folder))?;
    // Later steps belong to a history that this run has left, and would be resumed in its place.
    let (later, earlier): (Vec<_>, Vec<_>) =
        steps(folder)?.into_iter().partition(|&step| step > manifest.steps);
    later.into_iter().try_for_each(|step| set_aside(folder, step, "superseded"))?;

    let counted = earlier.into_iter().filter(|&step| Some(step) != keep.pinned && Some(step) > keep.up_to);
    let pruned = counted
        .skip(keep.newest)
        .try_for_each(|step| fs::rename(committed(folder, step), staging(folder, step)));
    if let Err(error) = pruned.and_then(|()| recover(folder)).and_then(|()| sweep(folder)) {
        tracing::warn!(
            "cannot remove old checkpoints from {}: {error}; the next save tries again",
            folder.display()
        );
    }
    Ok(())
}

fn publish(folder: &Path, manifest: &Manifest) -> io::Result<()> {
    let (staged, target) = (staging(folder, manifest.steps), committed(folder, manifest.steps));
    let mut file = File::create_new(staged.join(manifest::FILE))?;
    file.write_all(&manifest.to_bytes())?;
    file.sync_all()?;
    sync_folder(&staged)?;
    if !target.try_exists()? {
        fs::rename(&staged, &target)?;
    } else if renameat_with(CWD, &staged, CWD, &target, RenameFlags::EXCHANGE).is_err() {
        // Network file systems cannot swap two names.
        fs::rename(&target, folder.join(format!("{PREFIX}{}{REPLACED}", manifest.steps)))?;
        fs::rename(&staged, &target)?;
    }
    sync_folder(folder)
}
