//! Finishing a save that nobody waited for.
//!
//! No collective is safe then: a rank may be on its way out with an error, while the others are in a step. So each
//! rank leaves its entry of the manifest beside its file, and then looks for the others'. The last to finish finds
//! them all, and commits.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::Path;

use zero_comm::Comm;

use crate::checkpoint::folder::{self, Retention};
use crate::checkpoint::manifest::{FileEntry, Manifest};
use crate::error::{Result, unwritable};

pub(super) fn finish(
    comm: &Comm,
    folder: &Path,
    mut manifest: Manifest,
    mine: &FileEntry,
    keep: Retention,
) -> Result<()> {
    let staging = folder::staging(folder, manifest.steps);
    let entry = |rank: usize| staging.join(format!("rank-{rank:05}.json"));
    let draft = entry(comm.rank()).with_extension("draft");
    let leave =
        || fs::write(&draft, serde_json::to_vec(mine)?).and_then(|()| fs::rename(&draft, entry(comm.rank())));
    leave().map_err(unwritable(&staging))?;

    let collect = || {
        // Counted first, or each rank would read all those before it.
        let is_entry = |name: &&String| name.starts_with("rank-") && name.ends_with(".json");
        if folder::names(&staging)?.iter().filter(is_entry).count() < comm.size() {
            return Ok(None);
        }
        let read = |rank| Ok(serde_json::from_slice(&fs::read(entry(rank))?)?);
        let all = (0..comm.size()).map(read).collect::<io::Result<Vec<FileEntry>>>()?;
        // Of two ranks that found them all, only one can remove the first.
        (0..comm.size()).try_for_each(|rank| fs::remove_file(entry(rank)))?;
        Ok::<_, io::Error>(Some(all))
    };
    let all = match collect() {
        Err(error) if error.kind() == ErrorKind::NotFound => None,
        all => all.map_err(unwritable(&staging))?,
    };
    let Some(all) = all else { return Ok(()) };
    manifest.enter(all)?;
    folder::commit(folder, &manifest, keep).map_err(unwritable(folder))
}
