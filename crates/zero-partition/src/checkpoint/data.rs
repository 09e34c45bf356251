//! Reading a checkpoint's files: any range of any field, checked as it is read.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use zero_device::SliceMut;

use super::Checkpoint;
use super::manifest::{self, BLOCK, Checksum, Chunk, Field};
use super::table::{Table, file_name};
use crate::error::{Error, Result};

impl Checkpoint {
    /// The bytes that `rank` gave to [`Checkpoints::save_with`](crate::Checkpoints::save_with), in a job of `ranks`.
    ///
    /// Only the caller knows how to share them among another number of ranks, so that is refused. To do so, read all
    /// [`ranks`](Self::ranks) of them.
    ///
    /// # Errors
    /// If another number of ranks saved the checkpoint, that rank saved no state, or its file is damaged.
    pub fn rank_state(&self, rank: usize, ranks: usize) -> Result<Vec<u8>> {
        let name = file_name(rank);
        let saved = self.manifest.files.get(&name).and_then(|entry| entry.rank_state.as_ref());
        if ranks != self.ranks() {
            return Err(self.misfit(format!(
                "it was saved by {} rank(s), not {ranks}; resume on as many, or share out each one's own state anew",
                self.ranks()
            )));
        }
        let saved = saved.ok_or_else(|| self.misfit(format!("rank {rank} saved no state of its own")))?;
        self.read_range(&name, self.table(rank)?.rank_state.clone(), saved.checksum)
    }

    /// The chunks of a rank's file, which are loaded once.
    fn table(&self, rank: usize) -> Result<&Table> {
        if let Some(table) = self.tables.get(rank).and_then(|table| table.get()) {
            return Ok(table);
        }
        let (name, items) = (file_name(rank), self.manifest.items(self.params(), rank));
        let entry = self.manifest.files.get(&name).filter(|_| rank < self.tables.len());
        let layout =
            entry.and_then(|entry| Some((entry.header_size, entry.tail(&items)?, entry.table_checksum?)));
        let Some((start, [rank_state, checksums], checksum)) = layout else {
            let problem = format!("{} does not account for all of {name}", manifest::FILE);
            return Err(Error::Damaged { path: self.path().to_owned(), problem });
        };
        self.check_size(&name)?;
        let checksums = self.read_range(&name, checksums, checksum)?;
        Ok(self.tables[rank].get_or_init(|| Table::new(rank, items, start, rank_state, &checksums)))
    }

    /// Verifies the `index`th of `count` shares, so that `count` ranks read the data once between them.
    pub(crate) fn verify_share(&self, index: usize, count: usize) -> Result<()> {
        let (params, ranks) = (&self.manifest.params, self.ranks());
        for (name, entry) in self.manifest.files.iter().skip(index).step_by(count) {
            self.check_size(name)?;
            self.read_range(name, 0..entry.header_size, entry.header_checksum)?;
        }
        let listed =
            params.iter().enumerate().flat_map(|(at, param)| param.listed().map(move |chunk| (at, chunk)));
        let mut chunks: Vec<_> = listed.skip(index).step_by(count).collect();
        chunks.iter().try_for_each(|(_, chunk)| self.check_size(&chunk.file))?;
        // Each takes whole files, unless there are too few to go round.
        let groups = ranks.clamp(1, count);
        let (group, members) = (index % groups, (count - index % groups).div_ceil(groups));
        for rank in (group..ranks).step_by(groups).filter(|_| self.manifest.version > 1) {
            let mut own: Vec<_> =
                self.table(rank)?.chunks.iter().map(|(key, chunk)| (key.0, chunk)).collect();
            own.sort_unstable_by_key(|(_, chunk)| chunk.position);
            chunks.extend(own.into_iter().skip(index / groups).step_by(members));
            if index == group && self.manifest.files[&file_name(rank)].rank_state.is_some() {
                self.rank_state(rank, ranks)?;
            }
        }
        let mut bytes = Vec::new();
        for (at, chunk) in chunks {
            let size = params[at].stored(&self.params()[at]).0.size();
            for (block, elements) in blocks(chunk) {
                bytes.resize(elements.len() * size, 0);
                self.read_block(chunk, block, size, &mut bytes)?;
            }
        }
        Ok(())
    }

    /// The chunks of a field that hold any of the `wanted` elements.
    fn chunks(&self, name: &str, field: &str, wanted: &Range<usize>) -> Result<Vec<&Chunk>> {
        let lacking = || self.misfit(format!("it does not hold `{name}`; load that from the base model"));
        let at = *self.by_name.get(name).filter(|_| self.holds(name)).ok_or_else(lacking)?;
        match self.manifest.params[at].fields.get(field) {
            None => Err(self
                .misfit(format!("its `{name}` has no `{field}`; resume with the optimizer that saved it"))),
            Some(Field::Chunks(chunks)) => {
                let overlaps =
                    |chunk: &&Chunk| chunk.offset < wanted.end && wanted.start < chunk.offset + chunk.len;
                Ok(chunks.iter().filter(overlaps).collect())
            }
            Some(Field::Shards(shards)) => {
                let chunk = |rank| self.table(rank)?.chunks.get(&(at, field.to_owned())).ok_or_else(lacking);
                shards.ranks(wanted).map(chunk).collect()
            }
        }
    }

    /// Reads a field's elements from `start` on into `out`, which has the field's dtype.
    pub(crate) fn read(&self, name: &str, field: &str, start: usize, mut out: SliceMut<'_>) -> Result<()> {
        let (wanted, size) = (start..start + out.len(), out.dtype().size());
        let mut whole = Vec::new();
        for chunk in self.chunks(name, field, &wanted)? {
            for (block, elements) in blocks(chunk) {
                let shared = elements.start.max(wanted.start)..elements.end.min(wanted.end);
                if shared.is_empty() {
                    continue;
                }
                let to = out.reborrow().range(shared.start - start..shared.end - start).bytes();
                if shared == elements {
                    self.read_block(chunk, block, size, to)?;
                } else {
                    whole.resize(elements.len() * size, 0);
                    self.read_block(chunk, block, size, &mut whole)?;
                    to.copy_from_slice(&whole[(shared.start - elements.start) * size..][..to.len()]);
                }
            }
        }
        Ok(())
    }

    fn read_block(&self, chunk: &Chunk, block: usize, size: usize, to: &mut [u8]) -> Result<()> {
        let at = chunk.position + (block * BLOCK * size) as u64;
        self.read_checked(&chunk.file, at, to, chunk.checksums[block])
    }

    /// `range` lies within the file.
    fn read_range(&self, name: &str, range: Range<u64>, checksum: Checksum) -> Result<Vec<u8>> {
        let mut bytes = vec![0; (range.end - range.start) as usize];
        self.read_checked(name, range.start, &mut bytes, checksum).map(|()| bytes)
    }

    /// Files are opened for each read, since a large job leaves more of them than a process may keep open.
    fn read_checked(&self, name: &str, at: u64, to: &mut [u8], checksum: Checksum) -> Result<()> {
        let problem = match File::open(self.path().join(name)).and_then(|file| file.read_exact_at(to, at)) {
            Ok(()) if Checksum::of(to) == checksum => return Ok(()),
            Ok(()) => format!("bytes {at} to {} of {name} do not match their checksum", at + to.len() as u64),
            Err(cause) => return Err(failed_read(self.path(), name, cause)),
        };
        Err(Error::Damaged { path: self.path().to_owned(), problem })
    }
}

/// A missing or short file is damage. Any other error says nothing about the checkpoint, and may pass.
pub(super) fn failed_read(checkpoint: &Path, name: &str, cause: io::Error) -> Error {
    match cause.kind() {
        ErrorKind::NotFound | ErrorKind::UnexpectedEof => {
            Error::Damaged { path: checkpoint.to_owned(), problem: format!("cannot read {name}: {cause}") }
        }
        _ => Error::Unreadable { path: checkpoint.join(name), cause },
    }
}

/// A chunk's blocks, each with its elements' places in the parameter.
fn blocks(chunk: &Chunk) -> impl Iterator<Item = (usize, Range<usize>)> {
    let end = chunk.offset + chunk.len;
    (chunk.offset..end).step_by(BLOCK).map(move |start| start..end.min(start + BLOCK)).enumerate()
}
