//! Hashes of the files that a run starts from, with the reading shared among the ranks.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use xxhash_rust::xxh3::{Xxh3, xxh3_64};
use zero_partition::{Comm, agree, share};

use crate::error::{Error, Result};
use crate::untimed::untimed;

/// The bytes of a file that one rank hashes at a time.
const PIECE: u64 = 16 << 20;

/// Collective: checks that the files at `paths` have the same contents on every rank.
///
/// If all ranks opened the very same files, nothing is read. Otherwise each copy is read once, by the ranks that have it.
///
/// # Errors
/// If a file cannot be read, or the copies differ. The error calls them `name`.
pub fn check_copies(comm: &Comm, name: &str, paths: Vec<PathBuf>) -> Result<()> {
    compare_copies(comm, name, paths, PIECE).map(drop)
}

/// Returns the bytes that this rank read.
fn compare_copies(comm: &Comm, name: &str, paths: Vec<PathBuf>, piece: u64) -> Result<u64> {
    let copies = share(comm, "comparing files", &identity(&paths))?;
    if copies.iter().all(|copy| *copy == copies[0]) {
        return Ok(0);
    }
    let sharers: Vec<_> = (0..comm.size()).filter(|&rank| copies[rank] == copies[comm.rank()]).collect();
    let (whole, read) = hash_among(comm, &sharers, paths, piece)?;
    agree(comm, vec![(format!("the fingerprint of {name}"), whole)])?;
    Ok(read)
}

/// Collective: the hash of the copy that `sharers` have, this rank among them, and the bytes that this rank read.
///
/// It is the sum of the pieces' hashes, each seeded by its number, so it does not depend on who reads which.
fn hash_among(comm: &Comm, sharers: &[usize], paths: Vec<PathBuf>, piece: u64) -> Result<(String, u64)> {
    let (place, count) = (sharers.partition_point(|&rank| rank < comm.rank()), sharers.len());
    let (sum, read) = untimed(comm, "fingerprinting files", move || {
        let mut pieces = Vec::new();
        for (at, path) in paths.iter().enumerate() {
            let len = reading(path, path.metadata())?.len();
            pieces.extend((0..len).step_by(piece as usize).map(|start| (at, start..len.min(start + piece))));
        }
        let (mut sum, mut read) = (0u64, 0);
        for (number, (at, range)) in pieces.into_iter().enumerate().skip(place).step_by(count) {
            read += range.end - range.start;
            sum = sum.wrapping_add(reading(&paths[at], hash(&paths[at], range, number as u64))?);
        }
        Ok::<_, Error>((sum, read))
    })?;
    let sums = share(comm, "sharing the files' fingerprints", &sum)?;
    let whole = sharers.iter().fold(0u64, |whole, &rank| whole.wrapping_add(sums[rank]));
    Ok((format!("{whole:016x}"), read))
}

/// What tells one copy of the files from another. Each machine gives a network file system a device number of its
/// own, so that counts only where the time of the last change is too coarse to tell.
fn identity(paths: &[PathBuf]) -> u64 {
    let of_file = |path: &PathBuf| {
        let file = path.metadata().ok()?;
        Some((
            file.ino(),
            file.len(),
            file.ctime(),
            file.ctime_nsec(),
            (file.ctime_nsec() == 0).then(|| file.dev()),
        ))
    };
    xxh3_64(format!("{:?}", paths.iter().map(of_file).collect::<Vec<_>>()).as_bytes())
}

/// Collective: a hash of the files' contents, of which each rank reads a share. It is the same on any
/// number of ranks and in every version, so it may be stored.
///
/// # Errors
/// If a file cannot be read.
pub fn of_files(comm: &Comm, paths: Vec<PathBuf>) -> Result<String> {
    Ok(hash_among(comm, &Vec::from_iter(0..comm.size()), paths, PIECE)?.0)
}

fn reading<T>(path: &Path, outcome: io::Result<T>) -> Result<T> {
    outcome.map_err(Error::unusable("read", path))
}

fn hash(path: &Path, range: Range<u64>, seed: u64) -> io::Result<u64> {
    let (mut file, mut hasher) = (File::open(path)?, Xxh3::with_seed(seed));
    file.seek(SeekFrom::Start(range.start))?;
    let mut reader = BufReader::with_capacity(1 << 20, file.take(range.end - range.start));
    loop {
        let chunk = reader.fill_buf()?;
        if chunk.is_empty() {
            return Ok(hasher.digest());
        }
        hasher.update(chunk);
        let read = chunk.len();
        reader.consume(read);
    }
}

#[cfg(test)]
mod tests {
    use zero_partition::Job;

    use super::*;

    /// What each rank reads, in pieces of 2 bytes, if it has the copy that `holders` gives it.
    fn compare(contents: &[&str], holders: &[usize]) -> Result<Vec<u64>> {
        let folder = tempfile::tempdir().unwrap();
        let path = |copy: usize| folder.path().join(copy.to_string());
        contents.iter().enumerate().try_for_each(|(copy, text)| std::fs::write(path(copy), text)).unwrap();
        Job::new().threads(holders.len(), |comm| {
            compare_copies(&comm, "the data", vec![path(holders[comm.rank()])], 2)
        })
    }

    #[test]
    fn each_copy_is_read_once_between_its_ranks() {
        let text = "twelve bytes";
        assert_eq!(compare(&[text], &[0; 3]).unwrap(), [0; 3]);
        assert_eq!(compare(&[text; 3], &[0, 1, 0, 1, 0, 2]).unwrap(), [4, 6, 4, 6, 4, 12]);
    }

    #[test]
    fn a_changed_moved_or_added_byte_is_found() {
        for other in ["abcdeg", "cdabef", "abcdef\0"] {
            let error = compare(&["abcdef", other], &[0, 0, 1, 1]).unwrap_err().to_string();
            assert!(error.contains("the fingerprint of the data") && error.contains("rank 2"), "{error}");
        }
    }

    #[test]
    fn the_recorded_fingerprint_keeps_its_form_on_any_ranks() {
        let (file, bytes) = (tempfile::NamedTempFile::new().unwrap(), vec![7; (16 << 20) + 3]);
        std::fs::write(&file, &bytes).unwrap();
        let wanted = xxh3_64(&bytes[3..]).wrapping_add(xxhash_rust::xxh3::xxh3_64_with_seed(&[7; 3], 1));
        for ranks in [1, 3] {
            let found = Job::new().threads(ranks, |comm| of_files(&comm, vec![file.path().to_owned()]));
            assert_eq!(found.unwrap(), vec![format!("{wanted:016x}"); ranks]);
        }
    }
}
