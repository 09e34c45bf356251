//! One timeline of all ranks, which rank 0 extends after each step.

use std::fs::{self, File, TryLockError};
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use zero_partition::comm::{Call, Message};
use zero_partition::{Comm, Topology};

use crate::{Error, Result, spans};

/// How a trace starts. Its one event lets each later one follow a comma.
const OPENING: &str = r#"{"otherData":{"program":"zero-monitor"},"traceEvents":[
{"ph":"M","name":"process_sort_index","pid":0,"args":{"sort_index":0}}"#;
/// The part of that by which a trace of any version is known again.
const SIGNATURE: &str = r#"{"otherData":{"program":"zero"#;
const CLOSING: &str = "\n]}\n";
/// Viewers hold a trace in a browser's memory.
const MOST_BYTES: u64 = 256 << 20;

/// A file in Chrome's trace format, with the spans that [`layer`](crate::layer) records on every rank. Ranks must
/// be processes, since a process has one recording.
///
/// ```
/// use tracing_subscriber::prelude::*;
/// use zero_partition::{Config, DType, Job, ParamSpec, Setup};
///
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("trace.json");
/// tracing_subscriber::registry().with(zero_monitor::layer()).init();
/// let (comm, config) = (Job::new().join()?, Config::default());
/// let partition = Setup::new(&comm, &config).partition(vec![ParamSpec::new("w", [1], DType::F32)])?;
/// let mut trace = zero_monitor::Trace::start(&path, partition.topology())?;
/// tracing::debug_span!("my step").in_scope(|| ());
/// trace.flush()?;
/// assert!(std::fs::read_to_string(path)?.contains("my step"));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct Trace {
    comm: Comm,
    /// Rank 0's, until it is full or fails.
    file: Option<Timeline>,
}

impl Trace {
    /// Changes nothing. [`start`](Self::start) does this too; a program calls it sooner to find a wrong path early.
    ///
    /// # Errors
    /// If a trace at `path` would replace anything but another.
    pub fn check(path: &Path) -> Result<()> {
        let Ok(found) = path.metadata() else { return Ok(()) };
        let is_trace = || {
            let mut start = [0; SIGNATURE.len()];
            File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok()
                && start == SIGNATURE.as_bytes()
        };
        match found.is_file() && (found.len() == 0 || is_trace()) {
            true => Ok(()),
            false => Err(unwritable(path, io::Error::other("it exists and is not a trace"))),
        }
    }

    /// Collective: starts recording on every rank.
    ///
    /// # Errors
    /// On rank 0, as for [`check`](Self::check), and if the file cannot be written or another run is writing to it.
    pub fn start(path: &Path, topology: &Topology) -> Result<Self> {
        let comm = topology.world().clone();
        let create = || {
            Self::check(path).and_then(|()| Timeline::create(path).map_err(|cause| unwritable(path, cause)))
        };
        let file = (comm.rank() == 0).then(create).transpose()?;
        // Time counts from rank 0's reading of the wall clock, which machines share as well as they are synchronised.
        let now = || SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
        let origin = comm.exchange("starting the trace", &now().to_le_bytes())?.swap_remove(0);
        let elapsed = origin.try_into().map_or(0, |origin| now().saturating_sub(u64::from_le_bytes(origin)));
        let name = match topology.stages() {
            1 => format!("rank {}", comm.rank()),
            _ => format!("rank {} (stage {})", comm.rank(), topology.stage()),
        };
        spans::start(comm.rank(), &name, Duration::from_nanos(elapsed));
        Ok(Self { comm, file })
    }

    /// Collective: adds the spans that have ended to the file. Training goes on if that cannot be written.
    ///
    /// # Errors
    /// If the job has failed.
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

fn unwritable(path: &Path, cause: io::Error) -> Error {
    Error::Trace { path: path.to_owned(), cause }
}

impl Drop for Trace {
    fn drop(&mut self) {
        spans::stop();
    }
}

/// A file that is whole JSON after every addition.
#[derive(Debug)]
struct Timeline {
    path: PathBuf,
    file: File,
    /// Where the closing starts.
    end: u64,
}

impl Timeline {
    fn create(path: &Path) -> io::Result<Self> {
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        let file = File::options().write(true).create(true).truncate(false).open(path)?;
        if let Err(TryLockError::WouldBlock) = file.try_lock() {
            return Err(io::Error::other("a run is writing to it"));
        }
        file.set_len(0)?;
        let mut timeline = Self { path: path.to_owned(), file, end: 0 };
        timeline.append(OPENING.as_bytes()).map(|()| timeline)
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
