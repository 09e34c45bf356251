//! Making a folder's entries durable.

use std::fs::{self, File};
use std::io;
use std::path::Path;

use rustix::io::Errno;

/// Makes the creations and renames in `folder` survive a power cut, where its file system can.
///
/// Many network and FUSE file systems have no `fsync` for folders, and order such changes themselves. That is no error.
///
/// # Errors
/// If the folder cannot be opened, or the file system tried and failed.
pub fn sync_folder(folder: &Path) -> io::Result<()> {
    let folder = if folder.as_os_str().is_empty() { Path::new(".") } else { folder };
    File::open(folder)?.sync_all().or_else(|error| match Errno::from_io_error(&error) {
        Some(Errno::INVAL | Errno::OPNOTSUPP | Errno::NOSYS | Errno::BADF | Errno::ISDIR) => Ok(()),
        _ => Err(error),
    })
}

/// Makes `folder` and all that it holds survive a power cut.
///
/// # Errors
/// As [`sync_folder`], for any file or folder in it.
pub fn sync_tree(folder: &Path) -> io::Result<()> {
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        if path.is_dir() { sync_tree(&path)? } else { File::open(path)?.sync_all()? }
    }
    sync_folder(folder)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_system_that_cannot_sync_folders_is_no_error() {
        let unsyncable = Path::new("/proc/self");
        assert_eq!(
            File::open(unsyncable).unwrap().sync_all().unwrap_err().kind(),
            io::ErrorKind::InvalidInput
        );
        sync_folder(unsyncable).unwrap();
        assert_eq!(sync_folder(&unsyncable.join("missing")).unwrap_err().kind(), io::ErrorKind::NotFound);
    }
}
