//! Where samples' bytes stay between the check and their step: in their own file, or unpacked in a temporary one.

use std::env;
use std::fs::{File, Metadata};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use xxhash_rust::xxh3::Xxh3;

use crate::{Error, Result};

/// A data file, held open so that replacing or removing it does not disturb a run.
pub struct DataFile {
    path: PathBuf,
    file: File,
    opened: Stamp,
}

/// A file's inode, length and time of writing.
type Stamp = (u64, u64, i64, i64);

fn stamp(file: Metadata) -> Stamp {
    (file.ino(), file.len(), file.mtime(), file.mtime_nsec())
}

impl DataFile {
    pub fn open(path: &Path) -> Result<Self> {
        let file = File::open(path).map_err(Error::io("read", path))?;
        let opened = file.metadata().map(stamp).map_err(Error::io("read", path))?;
        Ok(Self { path: path.to_owned(), file, opened })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn handle(&self) -> io::Result<File> {
        self.file.try_clone()
    }

    pub fn has_changed(&self) -> bool {
        self.path.metadata().map(stamp).ok() != Some(self.opened)
    }

    /// Fails if what it hashed may not be what has been read so far.
    pub fn hash(&self, hasher: &mut Xxh3) -> Result<()> {
        let now = update(hasher, &self.file).and_then(|()| self.file.metadata());
        if stamp(now.map_err(Error::io("read", &self.path))?) != self.opened {
            return Err(Error::file(&self.path, "changed while it was read; wait until it is whole"));
        }
        Ok(())
    }

    /// Bytes of this file, or of its samples in `spool`.
    pub fn read(&self, spool: Option<&File>, offset: u64, len: u32) -> Result<Vec<u8>> {
        let mut bytes = vec![0; len as usize];
        match spool.unwrap_or(&self.file).read_exact_at(&mut bytes, offset) {
            Ok(()) => Ok(bytes),
            Err(cause) if cause.kind() == io::ErrorKind::UnexpectedEof => {
                Err(Error::Changed(self.path.clone()))
            }
            Err(cause) => Err(Error::io("read", &self.path)(cause)),
        }
    }
}

/// A hash of the files' contents, one after another.
pub fn hash(paths: &[PathBuf]) -> Result<u64> {
    let mut hasher = Xxh3::new();
    for path in paths {
        File::open(path).and_then(|file| update(&mut hasher, &file)).map_err(Error::io("read", path))?;
    }
    Ok(hasher.digest())
}

fn update(hasher: &mut Xxh3, file: &File) -> io::Result<()> {
    let (mut chunk, mut offset) = (vec![0; 1 << 18], 0);
    loop {
        match file.read_at(&mut chunk, offset) {
            Ok(0) => return Ok(()),
            Ok(read) => {
                hasher.update(&chunk[..read]);
                offset += read as u64;
            }
            Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
            Err(cause) => return Err(cause),
        }
    }
}

/// A temporary file, made on first use. It has no name, so nothing is left behind however the process ends.
#[derive(Default)]
pub struct Spool {
    writer: Option<BufWriter<File>>,
    len: u64,
}

impl Spool {
    /// Returns the offset of `bytes`.
    pub fn append(&mut self, bytes: &[u8]) -> Result<u64> {
        let writer = match &mut self.writer {
            Some(writer) => writer,
            none => none.insert(BufWriter::new(tempfile::tempfile().map_err(unwritable)?)),
        };
        writer.write_all(bytes).map_err(unwritable)?;
        self.len += bytes.len() as u64;
        Ok(self.len - bytes.len() as u64)
    }

    pub fn finish(self) -> Result<Option<File>> {
        self.writer.map(BufWriter::into_inner).transpose().map_err(|error| unwritable(error.into_error()))
    }
}

fn unwritable(cause: io::Error) -> Error {
    Error::io("unpack the samples into TMPDIR, which is", &env::temp_dir())(cause)
}
