//! The job's one anonymous file, and mappings of its segments.
//!
//! The file has no name in any file system, so nothing is left behind and the size of `/dev/shm` does not
//! matter. Other processes open it through `/proc`. Offsets are never reused: a freed segment becomes a hole,
//! so a peer's cached mapping can never show another segment's data.

#![allow(unsafe_code)]

use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU8};

use rustix::fs::{FallocateFlags, MemfdFlags, fallocate, memfd_create};
use rustix::io::{Errno, retry_on_intr};
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};
use zero_device::{Buffer, DType, MemoryLimit, with_element};

use crate::{Error, Result, limits};

/// A page-aligned range of the file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(super) struct Extent {
    pub offset: u64,
    pub len: u64,
}

/// A type that other processes may change at any time.
///
/// # Safety
/// It must consist of atomics alone, so that any bytes are a value and `&Self` allows writes.
pub(super) unsafe trait Shared: Sync {}

// SAFETY: it is an atomic.
unsafe impl Shared for AtomicU8 {}

/// Fails if the file may not reach `len` bytes. Trying would end the process with SIGXFSZ.
fn check_file_limit(len: u64) -> Result<()> {
    match limits::largest_file().filter(|&largest| len > largest).and_then(|_| limits::file_size()) {
        Some(limit) => Err(Error::system(format!(
            "grow the job's shared memory, which counts as a file, to {len} bytes, since {limit}"
        ))(Errno::FBIG)),
        None => Ok(()),
    }
}

/// For `map_err` on a call that takes memory.
fn memory_error(action: &str, bytes: u64) -> impl FnOnce(Errno) -> Error {
    move |errno| {
        let ran_out = matches!(errno, Errno::NOMEM | Errno::NOSPC);
        let limits = if ran_out { format!(", since {}", MemoryLimit::current()) } else { String::new() };
        Error::system(format!("{action} {bytes} bytes of shared memory{limits}"))(errno)
    }
}

pub(super) struct SharedFile {
    file: File,
    /// Set when this rank leaves: a slower peer may still be reading its segments.
    pub keep_segments: AtomicBool,
}

impl SharedFile {
    pub fn create(len: usize) -> Result<Self> {
        check_file_limit(len as u64)?;
        let action = "create the job's shared memory";
        let file = File::from(memfd_create("zero-job", MemfdFlags::CLOEXEC).map_err(Error::system(action))?);
        file.set_len(len as u64).map_err(Error::system(action))?;
        Ok(Self { file, keep_segments: false.into() })
    }

    pub fn open(path: &Path) -> Result<Self> {
        let action = format!("open the job's shared memory at {} (is its launcher running?)", path.display());
        let file = File::options().read(true).write(true).open(path).map_err(Error::system(action))?;
        Ok(Self { file, keep_segments: false.into() })
    }

    /// Where any process of this user can open the file, while `self` lives.
    pub fn path(&self) -> PathBuf {
        format!("/proc/{}/fd/{}", std::process::id(), self.file.as_raw_fd()).into()
    }

    pub fn len(&self) -> Result<u64> {
        Ok(self.file.metadata().map_err(Error::system("measure the job's shared memory"))?.len())
    }

    /// Locks byte `index` until `self` is closed, which the system does however the process ends.
    /// Returns false if someone else holds it.
    pub fn hold(&self, index: usize) -> bool {
        self.lock(libc::F_OFD_SETLK, index).is_some()
    }

    /// Whether someone else holds byte `index`. In doubt they do, which leaves the verdict to the timeout.
    pub fn is_held(&self, index: usize) -> bool {
        self.lock(libc::F_OFD_GETLK, index).is_none_or(|lock| i32::from(lock.l_type) != libc::F_UNLCK)
    }

    fn lock(&self, command: i32, index: usize) -> Option<libc::flock> {
        let (l_type, l_whence) = (libc::F_WRLCK as _, libc::SEEK_SET as _);
        let mut lock = libc::flock { l_type, l_whence, l_start: index as _, l_len: 1, l_pid: 0 };
        // SAFETY: both commands take a pointer to one `flock`, and keep it no longer than the call.
        (unsafe { libc::fcntl(self.file.as_raw_fd(), command, &raw mut lock) } == 0).then_some(lock)
    }
}

/// A segment of the file in this process's memory.
pub(super) struct Mapping {
    start: NonNull<u8>,
    pub extent: Extent,
    /// Set for a segment of this rank's, whose pages are freed with the mapping.
    owner: Option<Arc<SharedFile>>,
}

// SAFETY: the mapping belongs to no thread, and each accessor states its own rule for sharing.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Maps a segment that exists.
    pub fn open(file: &SharedFile, extent: Extent) -> Result<Self> {
        let (access, len) = (ProtFlags::READ | ProtFlags::WRITE, extent.len as usize);
        // SAFETY: the system picks an unused address.
        let start =
            unsafe { mmap(ptr::null_mut(), len, access, MapFlags::SHARED, &file.file, extent.offset) }
                .map_err(memory_error("map", extent.len))?;
        Ok(Self {
            start: NonNull::new(start.cast()).expect("mmap does not pick address 0"),
            extent,
            owner: None,
        })
    }

    /// Makes a zeroed segment. Its pages are claimed now, so that a lack of them is an error and not a signal.
    pub fn allocate(file: &Arc<SharedFile>, extent: Extent) -> Result<Self> {
        check_file_limit(extent.offset.saturating_add(extent.len))?;
        retry_on_intr(|| fallocate(&file.file, FallocateFlags::empty(), extent.offset, extent.len))
            .map_err(memory_error("allocate", extent.len))?;
        let mut mapping = Self::open(file, extent)?;
        mapping.owner = Some(file.clone());
        Ok(mapping)
    }

    pub fn address(&self) -> usize {
        self.start.as_ptr() as usize
    }

    fn place<T>(&self, at: usize, len: usize) -> NonNull<T> {
        let end = len.checked_mul(size_of::<T>()).and_then(|bytes| bytes.checked_add(at));
        assert!(end.is_some_and(|end| end <= self.extent.len as usize) && at.is_multiple_of(align_of::<T>()));
        // SAFETY: `at` is inside the mapping or at its end, as just checked.
        unsafe { self.start.add(at).cast() }
    }

    /// `len` values from byte `at`.
    pub fn atomics<T: Shared>(&self, at: usize, len: usize) -> &[T] {
        // SAFETY: `place` checked bounds and alignment, and `Shared` allows any contents and any writer.
        unsafe { std::slice::from_raw_parts(self.place(at, len).as_ptr(), len) }
    }

    /// `len` elements from byte `at`, as a buffer that keeps the mapping alive.
    ///
    /// # Safety
    /// No rank may write to the range while the buffer is read, nor read it while the buffer is written.
    pub unsafe fn buffer(self: &Arc<Self>, at: usize, dtype: DType, len: usize) -> Buffer {
        // SAFETY: `place` checked bounds and alignment, the file's pages are initialised, and the caller
        // vouches for exclusion.
        with_element!(dtype, T => unsafe { Buffer::from_raw_host(self.place::<T>(at, len), len, self.clone()) })
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: whatever points into the mapping borrows it or holds its `Arc`.
        let _ = unsafe { munmap(self.start.as_ptr().cast(), self.extent.len as usize) };
        if let Some(owner) = &self.owner
            && !owner.keep_segments.load(std::sync::atomic::Ordering::Acquire)
        {
            // If this fails, the pages are freed with the file.
            let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            let _ = fallocate(&owner.file, hole, self.extent.offset, self.extent.len);
        }
    }
}
