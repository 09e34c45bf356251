//! One rank's file of a checkpoint.

use std::path::Path;

use serde::{Deserialize, Serialize};
use zero_device::Slice;

use super::manifest::{BLOCK, Checksum, Chunk, FileEntry};
use crate::files::Writer;
use crate::storage::PIECE;
use crate::{DType, Result};

const _: () = assert!(PIECE.is_multiple_of(BLOCK), "a piece must not split a checksum's block");

/// A range of a parameter's field that this rank saves.
pub(crate) struct Item {
    pub param: usize,
    pub name: String,
    pub field: String,
    pub dtype: DType,
    pub offset: usize,
    pub len: usize,
}

/// What a rank wrote, for the manifest: its file, and each chunk with its parameter and field.
#[derive(Serialize, Deserialize)]
pub(super) struct Written {
    pub file: (String, FileEntry),
    pub chunks: Vec<(usize, String, Chunk)>,
}

/// Takes the number of an item and its next elements. Items come in order.
pub(crate) type Sink<'a> = &'a mut dyn FnMut(usize, Slice<'_>) -> Result<()>;

/// Writes `items` durably, with the elements that `feed` hands over.
pub(super) fn write(
    folder: &Path,
    rank: usize,
    items: &[Item],
    feed: impl FnOnce(Sink<'_>) -> Result<()>,
) -> Result<Written> {
    let file = format!("rank-{rank:05}.safetensors");
    let keys: Vec<_> =
        items.iter().map(|item| format!("{}/{}@{}", item.name, item.field, item.offset)).collect();
    let tensors = items
        .iter()
        .zip(&keys)
        .map(|(item, key)| (key.as_str(), item.dtype, std::slice::from_ref(&item.len)));
    let mut writer = Writer::create(&folder.join(&file), &tensors.collect::<Vec<_>>())?;

    let header_size = writer.header().len() as u64;
    let mut entry =
        FileEntry { size: header_size, header_size, header_checksum: Checksum::of(writer.header()) };
    let mut chunks = Vec::new();
    for item in items {
        let chunk = Chunk {
            offset: item.offset,
            len: item.len,
            file: file.clone(),
            position: entry.size,
            checksums: Vec::new(),
        };
        chunks.push((item.param, item.field.clone(), chunk));
        entry.size += (item.len * item.dtype.size()) as u64;
    }
    feed(&mut |index, elements| {
        elements.bytes().chunks(BLOCK * elements.dtype().size()).try_for_each(|block| {
            chunks[index].2.checksums.push(Checksum::of(block));
            writer.append(block)
        })
    })?;
    writer.commit()?;
    Ok(Written { file: (file, entry), chunks })
}
