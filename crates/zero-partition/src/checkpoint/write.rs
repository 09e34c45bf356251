//! One rank's file of a checkpoint: its shards, its own state, and the shards' checksums.

use std::path::Path;

use zero_device::{DType, Slice};

use super::folder;
use super::manifest::{BLOCK, Checksum, FileEntry, Manifest, RankState};
use super::table::{Item, checksums_size, file_name};
use crate::error::{Error, Result};
use crate::files::Writer;
use crate::finite::first_in_bytes;
use crate::storage::PIECE;

const _: () = assert!(PIECE.is_multiple_of(BLOCK), "a piece must not split a checksum's block");

impl Manifest {
    /// Enters what all ranks wrote, in rank order. What could not be loaded must not push out what can.
    pub(crate) fn enter(&mut self, all: Vec<FileEntry>) -> Result<()> {
        self.files = (0..).map(file_name).zip(all).collect();
        self.check().map(drop).map_err(|problem| Error::Checkpointing {
            rank: 0,
            what: "commit a checkpoint".into(),
            cause: format!("its {problem}"),
        })
    }
}

/// Takes the number of an item and its next elements. Items come in order.
pub(crate) type Sink<'a> = &'a mut dyn FnMut(usize, Slice<'_>) -> Result<()>;

/// Writes `items` durably to the staging folder of `step`, with the elements that `feed` hands over.
pub(crate) fn write(
    checkpoints: &Path,
    step: u64,
    rank: usize,
    items: &[Item],
    rank_state: Option<&[u8]>,
    feed: impl FnOnce(Sink<'_>) -> Result<()>,
) -> Result<FileEntry> {
    let key = |item: &Item| format!("{}/{}@{}", item.name, item.field, item.offset);
    let mut tensors: Vec<_> = items.iter().map(|item| (key(item), item.dtype, [item.len])).collect();
    tensors.extend(rank_state.map(|bytes| ("rank_state".to_owned(), DType::U8, [bytes.len()])));
    tensors.push(("checksums".to_owned(), DType::U8, [checksums_size(items)]));
    let listed: Vec<_> =
        tensors.iter().map(|(key, dtype, shape)| (key.as_str(), *dtype, &shape[..])).collect();
    let mut writer = Writer::create(&folder::staging(checkpoints, step).join(file_name(rank)), &listed)?;

    let mut checksums = Vec::new();
    feed(&mut |index, elements| {
        let Item { name, dtype, finite_as, .. } = &items[index];
        elements.bytes().chunks(BLOCK * dtype.size()).try_for_each(|block| {
            if finite_as.is_some_and(|rounded| first_in_bytes(block, *dtype, rounded).is_some()) {
                return Err(Error::NonFiniteWeights { param: name.clone(), step });
            }
            checksums.extend(Checksum::of(block).0.to_le_bytes());
            writer.append(block)
        })
    })?;
    assert_eq!(checksums.len(), checksums_size(items), "every item is fed whole, in whole blocks");
    writer.append(rank_state.unwrap_or_default())?;
    writer.append(&checksums)?;

    let header_size = writer.header().len() as u64;
    let entry = FileEntry {
        size: header_size + tensors.iter().map(|(_, dtype, [len])| (len * dtype.size()) as u64).sum::<u64>(),
        header_size,
        header_checksum: Checksum::of(writer.header()),
        table_checksum: Some(Checksum::of(&checksums)),
        rank_state: rank_state
            .map(|bytes| RankState { size: bytes.len() as u64, checksum: Checksum::of(bytes) }),
    };
    writer.commit().map(|()| entry)
}
