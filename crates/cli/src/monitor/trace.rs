//! `--trace`: one timeline of all ranks, which rank 0 extends after each step.

use std::fs::{self, File, TryLockError};
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result};
use zero_partition::comm::{Call, Message};
use zero_partition::{Comm, Topology};

use super::spans;
use crate::status::{bad_input, refuse};

/// How a trace starts, by which one is known again. Its one event lets each later one follow a comma.
const OPENING: &str = r#"{"otherData":{"program":"zero train"},"traceEvents":[
{"ph":"M","name":"process_sort_index","pid":0,"args":{"sort_index":0}}"#;
const CLOSING: &str = "\n]}\n";
/// Viewers hold a trace in a browser's memory.
const MOST_BYTES: u64 = 256 << 20;

pub struct Trace {
    comm: Comm,
    /// Rank 0's, until it is full or fails.
    file: Option<Timeline>,
}

impl Trace {
    /// Fails if a trace at `path` would replace anything but another. Changes nothing.
    pub fn check(path: &Path) -> Result<()> {
        let Ok(found) = path.metadata() else { return Ok(()) };
        let is_trace = || {
            let mut start = [0; OPENING.len()];
            File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok()
                && start == OPENING.as_bytes()
        };
        if !(found.is_file() && (found.len() == 0 || is_trace())) {
            refuse!("--trace {} exists and is not a trace; name another file", path.display());
        }
        Ok(())
    }

    /// Collective: starts recording on every rank.
    pub fn start(path: &Path, topology: &Topology) -> Result<Self> {
        let comm = topology.world().clone();
        let file = (comm.rank() == 0).then(|| Timeline::create(path)).transpose()?;
        // Time counts from rank 0's reading of the wall clock, which machines share as well as they are synchronised.
        let readings = comm.exchange("starting the trace", &serde_json::to_vec(&SystemTime::now())?)?;
        let origin: SystemTime = serde_json::from_slice(&readings[0])?;
        let name = match topology.stages() {
            1 => format!("rank {}", comm.rank()),
            _ => format!("rank {} (stage {})", comm.rank(), topology.stage()),
        };
        spans::start(comm.rank(), &name, origin.elapsed().unwrap_or_default());
        Ok(Self { comm, file })
    }

    /// Collective: adds the spans that have ended to the file. Training goes on if that cannot be written.
    pub fn flush(&mut self) -> Result<()> {
        let (call, mut events) = (Call::new("collecting the trace"), spans::take().into_bytes());
        let (sends, receives) = match self.comm.rank() {
            0 => (Vec::new(), (1..self.comm.size()).map(|rank| (rank, call.clone())).collect()),
            _ => (
                vec![(0, call, Message { header: std::mem::take(&mut events), buffers: Vec::new() })],
                Vec::new(),
            ),
        };
        if self.comm.size() > 1 {
            let messages = self.comm.send_receive(sends, receives)?.wait()?;
            events.extend(messages.into_iter().flat_map(|message| message.header));
        }
        if let Some(file) = &mut self.file
            && let Err(error) = file.append(&events)
        {
            tracing::warn!("the trace in {} ends here: {error}", file.path.display());
            self.file = None;
        }
        Ok(())
    }
}

impl Drop for Trace {
    fn drop(&mut self) {
        spans::stop();
    }
}

/// A file that is whole JSON after every addition.
struct Timeline {
    path: PathBuf,
    file: File,
    /// Where the closing starts.
    end: u64,
}

impl Timeline {
    fn create(path: &Path) -> Result<Self> {
        let unwritable = || format!("cannot write --trace {}", path.display());
        let open = || {
            path.parent().map_or(Ok(()), fs::create_dir_all)?;
            File::options().write(true).create(true).truncate(false).open(path)
        };
        let file = open().with_context(unwritable).map_err(bad_input)?;
        if let Err(TryLockError::WouldBlock) = file.try_lock() {
            refuse!("a run is writing to {}; name another file for --trace", path.display());
        }
        let mut timeline = Self { path: path.to_owned(), file, end: 0 };
        timeline
            .file
            .set_len(0)
            .and_then(|()| timeline.append(OPENING.as_bytes()))
            .with_context(unwritable)?;
        Ok(timeline)
    }

    fn append(&mut self, events: &[u8]) -> io::Result<()> {
        let end = self.end + events.len() as u64;
        if end > MOST_BYTES {
            return Err(io::Error::other("viewers cannot open much more than its 256 MiB"));
        }
        if let Err(error) = self.file.write_all_at(&[events, CLOSING.as_bytes()].concat(), self.end) {
            // A full disk still has room for what was there.
            self.file.set_len(self.end + CLOSING.len() as u64)?;
            self.file.write_all_at(CLOSING.as_bytes(), self.end)?;
            return Err(error);
        }
        self.end = end;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_trace_takes_no_more_and_stays_whole() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("trace.json");
        let mut timeline = Timeline::create(&path).unwrap();
        timeline.append(b",{}").unwrap();
        timeline.end = MOST_BYTES - 2;
        assert!(timeline.append(b",{}").unwrap_err().to_string().contains("256 MiB"));
        let trace: serde_json::Value = serde_json::from_slice(&fs::read(path).unwrap()).unwrap();
        assert_eq!(trace["traceEvents"].as_array().unwrap().len(), 2);
    }
}
