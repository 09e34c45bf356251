//! What identifies a file's content on the Hub.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::path::Path;

use ring::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY as SHA1, SHA256};
use serde::{Deserialize, Serialize};

/// A file's size and its tag, which is also its name among the cache's blobs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Blob {
    pub etag: String,
    pub size: u64,
}

impl Blob {
    /// Whether the file at `path` has the hash that the tag spells, if the tag is a hash. The Hub gives a large
    /// file's SHA-256 and a small one's name in Git. A mirror may give a plain SHA-1.
    pub fn has_hash_of(&self, path: &Path) -> io::Result<bool> {
        let is_hex = self.etag.bytes().all(|digit| digit.is_ascii_hexdigit());
        let git_header = format!("blob {}\0", self.size);
        let matches = |algorithm, header: &str| {
            let mut hash = Context::new(algorithm);
            hash.update(header.as_bytes());
            let mut file = BufReader::with_capacity(1 << 20, File::open(path)?);
            while let piece @ [_, ..] = file.fill_buf()? {
                hash.update(piece);
                let read = piece.len();
                file.consume(read);
            }
            let hex: String = hash.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
            io::Result::Ok(hex.eq_ignore_ascii_case(&self.etag))
        };
        match self.etag.len() {
            64 if is_hex => matches(&SHA256, ""),
            40 if is_hex => Ok(matches(&SHA1, &git_header)? || matches(&SHA1, "")?),
            _ => Ok(true),
        }
    }
}
