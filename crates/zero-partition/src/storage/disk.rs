//! A scratch file, read and written by a few threads.
//!
//! The file has no name, so it goes away however the process ends. It bypasses the page cache where the file
//! system allows, which needs aligned memory, offsets and lengths. So regions are whole blocks, and what is not
//! aligned in memory passes through its thread's one fixed buffer.

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock, mpsc};
use std::thread;

use parking_lot::Mutex;
use rustix::fs::{FallocateFlags, OFlags, fallocate, fcntl_setfl};
use rustix::io::{Errno, retry_on_intr};
use zero_device::Buffer;

use super::Behind;
use crate::error::{Error, Result};

const BLOCK: usize = 4096;
const BUFFER: usize = 2 << 20;

type Request = Box<dyn FnOnce(&File, &mut [u8]) + Send>;
/// Set when a write has ended.
type Written = Arc<OnceLock<Result<(), io::ErrorKind>>>;

pub(crate) struct Disk {
    folder: PathBuf,
    file: Arc<File>,
    end: AtomicU64,
    /// The threads end when this is dropped.
    jobs: mpsc::Sender<Request>,
    behind: Mutex<Behind<(Range<u64>, Written)>>,
}

/// A read in flight.
pub(super) struct Read(mpsc::Receiver<Result<Buffer>>, Arc<Disk>);

impl Read {
    pub fn wait(self) -> Result<Buffer> {
        self.0.recv().unwrap_or_else(|_| Err(self.1.error(io::Error::other("its thread has ended"))))
    }
}

fn error(folder: &Path, cause: io::Error) -> Error {
    Error::Offload { path: folder.to_owned(), cause }
}

/// How many of the first bytes the disk can reach where they lie.
fn aligned(bytes: &[u8]) -> usize {
    if bytes.as_ptr().addr().is_multiple_of(BLOCK) { bytes.len() / BLOCK * BLOCK } else { 0 }
}

impl Disk {
    pub(super) fn open(folder: &Path, threads: usize) -> Result<Self> {
        let failed = |cause| error(folder, cause);
        let file = Arc::new(
            fs::create_dir_all(folder).and_then(|()| tempfile::tempfile_in(folder)).map_err(failed)?,
        );
        if fcntl_setfl(&file, OFlags::DIRECT).is_err() {
            tracing::warn!(
                "{} has no direct I/O, so offloaded data passes through the page cache",
                folder.display()
            );
        }
        let (jobs, queue) = mpsc::channel::<Request>();
        let queue = Arc::new(Mutex::new(queue));
        for _ in 0..threads {
            let (file, queue) = (file.clone(), queue.clone());
            let serve = move || {
                let mut memory = vec![0u8; BUFFER + BLOCK];
                let skip = memory.as_ptr().align_offset(BLOCK);
                let next = || queue.lock().recv();
                while let Ok(job) = next() {
                    job(&file, &mut memory[skip..skip + BUFFER]);
                }
            };
            thread::Builder::new().name("zero-offload".into()).spawn(serve).map_err(failed)?;
        }
        Ok(Self { folder: folder.to_owned(), file, end: AtomicU64::new(0), jobs, behind: Mutex::default() })
    }

    fn error(&self, cause: impl Into<io::Error>) -> Error {
        error(&self.folder, cause.into())
    }

    /// The offset of a new region of zeros. Its space is claimed now, so that a full disk fails at the start.
    pub(super) fn allocate(&self, bytes: usize) -> Result<u64> {
        let len = bytes.max(1).next_multiple_of(BLOCK) as u64;
        let at = self.end.fetch_add(len, Ordering::Relaxed);
        match retry_on_intr(|| fallocate(&self.file, FallocateFlags::empty(), at, len)) {
            Err(Errno::OPNOTSUPP) => self.file.set_len(at + len).map_err(|cause| self.error(cause))?,
            other => other.map_err(|cause| self.error(cause))?,
        }
        Ok(at)
    }

    /// The bytes from `at`, once no write to them is in flight.
    fn claim(&self, at: u64, bytes: usize) -> Result<Range<u64>> {
        assert!(at.is_multiple_of(BLOCK as u64), "pieces start on blocks");
        let range = at..at + bytes as u64;
        let behind = self.behind.lock();
        let mut earlier = behind.0.iter().map(|entry| &entry.0);
        earlier.try_for_each(|(other, written)| {
            match other.start < range.end && range.start < other.end {
                true => self.finish(written),
                false => Ok(()),
            }
        })?;
        Ok(range)
    }

    fn finish(&self, written: &Written) -> Result<()> {
        written.wait().map_err(|cause| self.error(cause))
    }

    fn submit(&self, job: impl FnOnce(&File, &mut [u8]) + Send + 'static) -> Result<()> {
        self.jobs.send(Box::new(job)).map_err(|_| self.error(io::Error::other("its threads have ended")))
    }

    /// Starts filling the host buffer `to` from `at`.
    pub(super) fn read(self: &Arc<Self>, at: u64, mut to: Buffer) -> Result<Read> {
        self.claim(at, to.size())?;
        let (folder, (sender, receiver)) = (self.folder.clone(), mpsc::channel());
        self.submit(move |file, buffer| {
            let read = || {
                let bytes = to.host_mut()?.bytes();
                let (direct, rest) = bytes.split_at_mut(aligned(bytes));
                file.read_exact_at(direct, at).map_err(|cause| error(&folder, cause))?;
                for (part, at) in rest.chunks_mut(BUFFER).zip((at + direct.len() as u64..).step_by(BUFFER)) {
                    let blocks = &mut buffer[..part.len().next_multiple_of(BLOCK)];
                    file.read_exact_at(blocks, at).map_err(|cause| error(&folder, cause))?;
                    part.copy_from_slice(&blocks[..part.len()]);
                }
                Ok(to)
            };
            // Nobody listens if the read was only a guess.
            drop(sender.send(read()));
        })?;
        Ok(Read(receiver, self.clone()))
    }

    /// Starts writing the host buffer `from` at `at`. The rest of its last block becomes zeros.
    pub(super) fn write(&self, at: u64, from: Buffer) -> Result<()> {
        let (bytes, written) = (from.size(), Written::default());
        let entry = (self.claim(at, bytes)?, written.clone());
        self.submit(move |file, buffer| {
            let mut write = || {
                let bytes = from.host().map_err(io::Error::other)?.bytes();
                let (direct, rest) = bytes.split_at(aligned(bytes));
                file.write_all_at(direct, at)?;
                for (part, at) in rest.chunks(BUFFER).zip((at + direct.len() as u64..).step_by(BUFFER)) {
                    let blocks = &mut buffer[..part.len().next_multiple_of(BLOCK)];
                    blocks[..part.len()].copy_from_slice(part);
                    blocks[part.len()..].fill(0);
                    file.write_all_at(blocks, at)?;
                }
                Ok(())
            };
            let outcome = write().map_err(|cause: io::Error| cause.kind());
            // Back to its pool first, so that whoever waited for this write finds it there.
            drop(from);
            written.get_or_init(|| outcome);
        })?;
        self.behind.lock().push(entry, bytes, |(_, written)| self.finish(&written))
    }

    pub(super) fn flush(&self) -> Result<()> {
        self.behind.lock().0.drain(..).try_for_each(|((_, written), _)| self.finish(&written))
    }
}
