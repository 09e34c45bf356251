//! One repository's folder in the cache, laid out as `huggingface_hub` lays it out.
//!
//! `blobs/ETAG` holds a file's content, `snapshots/COMMIT/NAME` links to it, and `refs/REVISION` names a commit.
//! None of that says which files a commit has, so `.zero/COMMIT.json` does. Everything appears by a rename, and a
//! blob only once it is verified: locks save work, and nothing depends on them.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use serde::Deserialize;
use tempfile::NamedTempFile;

use super::blob::Blob;
use super::settings::Settings;

/// Files up to this size are hashed at each use. Larger ones are hashed as they arrive, and then known by size.
const ALWAYS_HASHED: u64 = 64 << 20;
/// How long to wait for a process that holds a blob's lock and adds nothing to the blob.
const IDLE_HOLDER: Duration = Duration::from_secs(120);

/// Every file of a commit, with its content where that is known.
pub type Listing = BTreeMap<String, Option<Blob>>;

pub struct Cache {
    folder: PathBuf,
    locks: PathBuf,
    symlinks: bool,
}

impl Cache {
    pub fn new(settings: &Settings, id: &str) -> Self {
        let name = format!("models--{}", id.replace('/', "--"));
        let (folder, locks) = (settings.cache.join(&name), settings.cache.join(".locks").join(&name));
        Self { folder, locks, symlinks: settings.symlinks }
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    /// The commit that `revision` named when it was last looked up, or else `revision` itself.
    pub fn commit_of(&self, revision: &str) -> String {
        let named = fs::read_to_string(self.folder.join("refs").join(revision));
        named.as_deref().unwrap_or(revision).trim().to_owned()
    }

    /// Records what `revision` names, for runs that cannot ask the Hub.
    pub fn set_commit(&self, revision: &str, commit: &str) -> io::Result<()> {
        if self.commit_of(revision) == commit {
            return Ok(());
        }
        replace(&self.folder.join("refs").join(revision), commit.as_bytes())
    }

    /// The commit's files, if we or `hf download` have listed them.
    pub fn listing(&self, commit: &str) -> Option<Listing> {
        #[derive(Deserialize)]
        struct Tree {
            files: BTreeMap<String, Entry>,
        }
        #[derive(Deserialize)]
        struct Entry {
            size: u64,
            blob_id: String,
            lfs_sha256: Option<String>,
        }
        let read = |folder| fs::read(self.folder.join(folder).join(format!("{commit}.json"))).ok();
        read(".zero").and_then(|ours| serde_json::from_slice(&ours).ok()).or_else(|| {
            let Tree { files } = serde_json::from_slice(&read("trees")?).ok()?;
            let blob = |file: Entry| Blob { etag: file.lfs_sha256.unwrap_or(file.blob_id), size: file.size };
            Some(files.into_iter().map(|(name, file)| (name, Some(blob(file)))).collect())
        })
    }

    pub fn set_listing(&self, commit: &str, listing: &Listing) -> io::Result<()> {
        replace(&self.folder.join(format!(".zero/{commit}.json")), &serde_json::to_vec(listing)?)
    }

    /// Whether transformers has noted that the commit has no such file.
    pub fn is_noted_absent(&self, commit: &str, name: &str) -> bool {
        self.folder.join(".no_exist").join(commit).join(name).exists()
    }

    /// Whether the snapshot has this file, with the content `known`, or else with the one that its link names.
    pub fn holds(&self, commit: &str, name: &str, known: Option<&Blob>) -> bool {
        let path = self.snapshot(commit).join(name);
        let linked = || {
            let etag = fs::read_link(&path).ok()?.file_name()?.to_str()?.to_owned();
            Some(Blob { etag, size: fs::metadata(&path).ok()?.len() })
        };
        known.cloned().or_else(linked).map_or(path.is_file(), |blob| is_intact(&path, &blob))
    }

    /// Puts `blob` in the snapshot as `name`. If the cache lacks it, `complete` is given a file to finish and verify.
    pub fn add<E: From<io::Error>>(
        &self,
        commit: &str,
        name: &str,
        blob: &Blob,
        complete: impl FnOnce(&Path) -> Result<(), E>,
    ) -> Result<(), E> {
        let (stored, named) = (self.folder.join("blobs").join(&blob.etag), self.snapshot(commit).join(name));
        let shared = stored.with_added_extension("incomplete");
        let lock = self.lock(blob, &shared);
        if is_intact(&named, blob) {
            return Ok(());
        }
        // Without the lock, the part that an earlier run left may be another's download in progress.
        fs::create_dir_all(self.folder.join("blobs"))?;
        let own = lock.is_none().then(|| temporary(&stored)).transpose()?.map(NamedTempFile::into_temp_path);
        let partial = own.as_deref().unwrap_or(&shared);
        let is_new = !is_intact(&stored, blob);
        if is_new {
            complete(partial)?;
        }

        let link = temporary(&named)?.into_temp_path();
        fs::remove_file(&link)?;
        let target = format!("{}blobs/{}", "../".repeat(name.split('/').count() + 1), blob.etag);
        match (self.symlinks && symlink(target, &link).is_ok(), is_new) {
            (true, true) => fs::rename(partial, &stored)?,
            (true, false) => {}
            (false, true) => fs::rename(partial, &link)?,
            (false, false) => drop(fs::copy(&stored, &link)?),
        }
        Ok(fs::rename(&link, &named)?)
    }

    /// The lock that Python takes for this blob, unless the file system has none or its holder has stalled.
    fn lock(&self, blob: &Blob, partial: &Path) -> Option<File> {
        fs::create_dir_all(&self.locks).ok()?;
        let file = File::create(self.locks.join(format!("{}.lock", blob.etag))).ok()?;
        let size = || fs::metadata(partial).map(|file| file.len()).ok();
        let (mut seen, mut since) = (size(), Instant::now());
        while since.elapsed() < IDLE_HOLDER {
            match file.try_lock() {
                Ok(()) => return Some(file),
                Err(TryLockError::WouldBlock) => thread::sleep(Duration::from_millis(50)),
                Err(TryLockError::Error(_)) => return None,
            }
            if size() != seen {
                (seen, since) = (size(), Instant::now());
            }
        }
        None
    }
}

fn is_intact(path: &Path, blob: &Blob) -> bool {
    fs::metadata(path).is_ok_and(|file| file.len() == blob.size)
        && (blob.size > ALWAYS_HASHED || blob.has_hash_of(path).unwrap_or(false))
}

/// A new file beside `path`, which whoever shares the cache may read.
fn temporary(path: &Path) -> io::Result<NamedTempFile> {
    let folder = path.parent().unwrap_or(path);
    fs::create_dir_all(folder)?;
    tempfile::Builder::new()
        .suffix(".incomplete")
        .permissions(Permissions::from_mode(0o666))
        .tempfile_in(folder)
}

fn replace(path: &Path, content: &[u8]) -> io::Result<()> {
    let mut file = temporary(path)?;
    file.write_all(content)?;
    file.persist(path)?;
    Ok(())
}
