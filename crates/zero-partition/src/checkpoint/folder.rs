//! The folder of a run's checkpoints, as rank 0 changes it. `step-N` exists only while it is whole: it appears
//! and disappears by a rename. Only what ends in `.partial` is ever deleted.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, RenameFlags, renameat_with};

use super::manifest::{self, Manifest};

const PARTIAL: &str = ".partial";
/// A checkpoint that is making way for another of its step.
const REPLACED: &str = ".replaced";

pub(super) fn committed(folder: &Path, step: u64) -> PathBuf {
    folder.join(format!("step-{step}"))
}

pub(super) fn staging(folder: &Path, step: u64) -> PathBuf {
    folder.join(format!("step-{step}{PARTIAL}"))
}

fn names(folder: &Path) -> io::Result<Vec<String>> {
    fs::read_dir(folder)?.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
}

/// The steps that have a checkpoint, newest first.
pub(super) fn steps(folder: &Path) -> io::Result<Vec<u64>> {
    let step = |name: &String| {
        name.strip_prefix("step-")?.parse().ok().filter(|step| *name == format!("step-{step}"))
    };
    let mut steps: Vec<u64> = names(folder)?.iter().filter_map(step).collect();
    steps.sort_unstable_by(|a, b| b.cmp(a));
    Ok(steps)
}

/// Removes what a failed or interrupted save left.
pub(super) fn sweep(folder: &Path) -> io::Result<()> {
    let mut leftovers =
        names(folder)?.into_iter().filter(|name| name.starts_with("step-") && name.ends_with(PARTIAL));
    leftovers.try_for_each(|name| fs::remove_dir_all(folder.join(name)))
}

/// Puts back a checkpoint whose replacement was interrupted, and lets go of one whose replacement is there.
pub(super) fn recover(folder: &Path) -> io::Result<()> {
    for name in names(folder)? {
        if let Some(step) = name.strip_suffix(REPLACED).filter(|step| step.starts_with("step-")) {
            let to = if folder.join(step).exists() { format!("{name}{PARTIAL}") } else { step.to_owned() };
            fs::rename(folder.join(&name), folder.join(to))?;
        }
    }
    Ok(())
}

/// Keeps a checkpoint under a name that says `why` it is neither resumed nor counted.
pub(super) fn set_aside(folder: &Path, step: u64, why: &str) -> io::Result<()> {
    let name = |copy: u64| folder.join(format!("step-{step}.{why}-{copy}"));
    fs::rename(committed(folder, step), (1..).map(name).find(|path| !path.exists()).unwrap_or_default())
}

fn sync(folder: &Path) -> io::Result<()> {
    File::open(folder)?.sync_all()
}

/// Makes the staged files a checkpoint, durably, and only then removes all but the `keep` newest.
pub(super) fn commit(folder: &Path, manifest: &Manifest, keep: usize) -> io::Result<()> {
    let (staged, target) = (staging(folder, manifest.steps), committed(folder, manifest.steps));
    let mut file = File::create_new(staged.join(manifest::FILE))?;
    file.write_all(&manifest.to_bytes())?;
    file.sync_all()?;
    sync(&staged)?;
    if !target.exists() {
        fs::rename(&staged, &target)?;
    } else if renameat_with(CWD, &staged, CWD, &target, RenameFlags::EXCHANGE).is_err() {
        // Network file systems cannot swap two names.
        fs::rename(&target, folder.join(format!("step-{}{REPLACED}", manifest.steps)))?;
        fs::rename(&staged, &target)?;
    }
    sync(folder)?;

    // Later steps belong to a history that this run has left, and would be resumed in its place.
    let (later, earlier): (Vec<_>, Vec<_>) =
        steps(folder)?.into_iter().partition(|&step| step > manifest.steps);
    later.into_iter().try_for_each(|step| set_aside(folder, step, "superseded"))?;
    for step in earlier.into_iter().skip(keep) {
        fs::rename(committed(folder, step), staging(folder, step))?;
    }
    recover(folder).and_then(|()| sweep(folder))
}
