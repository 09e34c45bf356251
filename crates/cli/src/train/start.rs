//! Getting ranks to one starting point: slow work that the timeout should not count, and checks that they were
//! given the same things.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde::Serialize;
use serde::de::DeserializeOwned;
use xxhash_rust::xxh3::{Xxh3, xxh3_64};
use zero_partition::{Comm, agree};

use crate::status::bad_input;
use crate::stop::{self, Stopped};

/// How often a busy rank tells the others that it is alive.
const HEARTBEAT: Duration = Duration::from_millis(50);

/// Collective: every rank's `value`, in rank order.
pub fn gather<T: Serialize + DeserializeOwned>(comm: &Comm, call: &'static str, value: &T) -> Result<Vec<T>> {
    let all = comm.exchange(call, &serde_json::to_vec(value)?)?;
    all.iter().map(|bytes| Ok(serde_json::from_slice(bytes)?)).collect()
}

/// Collective: runs `work` on each rank, for however long it takes. The ranks keep meeting meanwhile, so no call
/// reaches the timeout, and one that dies is still noticed at once. So is a request to stop.
pub fn off_the_clock<T: Send + 'static>(
    comm: &Comm,
    call: &'static str,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let (finish, finished) = mpsc::channel();
    // Not scoped: when the job fails, the process must end without waiting for the work.
    thread::spawn(move || finish.send(work()).is_ok());
    let mut result = None;
    loop {
        if result.is_none() {
            match finished.recv_timeout(HEARTBEAT) {
                Ok(outcome) => result = Some(outcome?),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => bail!("panicked while {call}"),
            }
        }
        let (done, asked): (Vec<_>, Vec<_>) =
            gather(comm, call, &(result.is_some(), stop::is_asked()))?.into_iter().unzip();
        let all_done = !done.contains(&false);
        if !all_done && asked.contains(&true) {
            return Err(Stopped::BeforeTraining.into());
        }
        if let Some(value) = result.take_if(|_| all_done) {
            return Ok(value);
        }
    }
}

/// Collective: fails unless the contents of each named list of files are the same on every rank.
///
/// Ranks that opened the very same files, as they do on one machine, skip the reading.
pub fn same_files(comm: &Comm, lists: Vec<(&'static str, Vec<PathBuf>)>) -> Result<()> {
    let identity = |path: &PathBuf| {
        let file = path.metadata().ok()?;
        Some((file.dev(), file.ino(), file.len(), file.ctime(), file.ctime_nsec()))
    };
    let identities: Vec<Vec<_>> =
        lists.iter().map(|(_, paths)| paths.iter().map(identity).collect()).collect();
    let all = gather(comm, "comparing files", &identities)?;
    let copies: Vec<_> = (lists.into_iter().enumerate())
        .filter_map(|(at, list)| all.iter().any(|theirs| theirs[at] != identities[at]).then_some(list))
        .collect();
    if copies.is_empty() {
        return Ok(());
    }
    let fingerprints = off_the_clock(comm, "fingerprinting files", move || {
        let named = |(name, paths): (&str, Vec<PathBuf>)| {
            Ok((format!("the fingerprint of {name}"), fingerprint(&paths)?))
        };
        copies.into_iter().map(named).collect()
    })?;
    Ok(agree(comm, fingerprints)?)
}

/// Collective: a hash of the files' contents, of which each rank reads a share.
pub fn shared_fingerprint(comm: &Comm, paths: Vec<PathBuf>) -> Result<String> {
    let mine: Vec<_> = paths.into_iter().enumerate().skip(comm.rank()).step_by(comm.size()).collect();
    let mine: Vec<_> = off_the_clock(comm, "fingerprinting the weights", move || {
        mine.into_iter().map(|(at, path)| Ok((at, fingerprint(&[path])?))).collect()
    })?;
    let mut all = gather(comm, "sharing the weights' fingerprints", &mine)?.concat();
    all.sort();
    Ok(format!("{:016x}", xxh3_64(&serde_json::to_vec(&all)?)))
}

/// A hash of the files' contents.
fn fingerprint(paths: &[PathBuf]) -> Result<String> {
    let mut hasher = Xxh3::new();
    for path in paths {
        hash(path, &mut hasher)
            .with_context(|| format!("cannot read {}", path.display()))
            .map_err(bad_input)?;
    }
    Ok(format!("{:016x}", hasher.digest()))
}

fn hash(path: &Path, hasher: &mut Xxh3) -> io::Result<()> {
    let mut reader = BufReader::with_capacity(1 << 20, File::open(path)?);
    loop {
        let chunk = reader.fill_buf()?;
        if chunk.is_empty() {
            return Ok(());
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

    #[test]
    fn slow_work_on_one_rank_outlasts_the_timeout() {
        let timeout = Duration::from_secs(4);
        let ranks = Job::new().timeout(timeout).threads(2, |comm| {
            let rank = comm.rank() as u32;
            off_the_clock(&comm, "working", move || {
                thread::sleep(timeout * 5 / 4 * rank);
                Ok(rank)
            })
        });
        assert_eq!(ranks.unwrap(), [0, 1]);
    }

    #[test]
    fn copies_of_a_file_agree_until_a_byte_differs() {
        let folder = tempfile::tempdir().unwrap();
        let compare = |contents: [&str; 3]| {
            Job::new().threads(3, |comm| {
                let path = folder.path().join(comm.rank().to_string());
                std::fs::write(&path, contents[comm.rank()])?;
                same_files(&comm, vec![("the data", vec![path])])
            })
        };
        compare(["abc"; 3]).unwrap();
        let error = compare(["abc", "abc", "abd"]).unwrap_err().to_string();
        assert!(error.contains("the fingerprint of the data") && error.contains("rank 2"), "{error}");
    }
}
