//! One rank's file of a checkpoint.

use std::ops::Range;
use std::path::Path;

use serde::{Deserialize, Serialize};
use zero_device::{DType, Slice};

use super::folder;
use super::manifest::{BLOCK, Checksum, Chunk, FileEntry, MASTER, Manifest};
use crate::error::{Error, Result};
use crate::files::Writer;
use crate::finite::first_in_bytes;
use crate::param::ParamSpec;
use crate::storage::PIECE;

const _: () = assert!(PIECE.is_multiple_of(BLOCK), "a piece must not split a checksum's block");

/// A range of a parameter's field that this rank saves.
pub(crate) struct Item {
    pub param: usize,
    pub name: String,
    pub field: String,
    pub dtype: DType,
    pub offset: usize,
    pub len: usize,
    /// For weights, the dtype in which they must be finite.
    finite_as: Option<DType>,
}

impl Item {
    pub fn new(param: usize, spec: &ParamSpec, field: &str, dtype: DType, range: Range<usize>) -> Self {
        let finite_as = (field == MASTER || !spec.is_trainable()).then_some(spec.dtype());
        let (name, field) = (spec.name().to_owned(), field.to_owned());
        Self { param, name, field, dtype, offset: range.start, len: range.len(), finite_as }
    }
}

/// What a rank wrote, for the manifest: its file, and each chunk with its parameter and field.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Written {
    pub file: (String, FileEntry),
    pub chunks: Vec<(usize, String, Chunk)>,
}

impl Manifest {
    /// Enters what all ranks wrote, in rank order. What could not be loaded must not push out what can.
    pub(crate) fn enter(&mut self, all: Vec<Written>) -> Result<()> {
        for Written { file, chunks } in all {
            self.files.extend([file]);
            for (param, field, chunk) in chunks {
                self.params[param].fields.entry(field).or_default().push(chunk);
            }
        }
        self.check().map(drop).map_err(|problem| Error::Checkpointing {
            rank: 0,
            what: "commit a checkpoint".into(),
            cause: format!("its {problem} (edit a weight on all ranks)"),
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
    feed: impl FnOnce(Sink<'_>) -> Result<()>,
) -> Result<Written> {
    let file = format!("rank-{rank:05}.safetensors");
    let keys: Vec<_> =
        items.iter().map(|item| format!("{}/{}@{}", item.name, item.field, item.offset)).collect();
    let tensors = items
        .iter()
        .zip(&keys)
        .map(|(item, key)| (key.as_str(), item.dtype, std::slice::from_ref(&item.len)));
    let mut writer =
        Writer::create(&folder::staging(checkpoints, step).join(&file), &tensors.collect::<Vec<_>>())?;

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
        let Item { name, dtype, finite_as, .. } = &items[index];
        elements.bytes().chunks(BLOCK * dtype.size()).try_for_each(|block| {
            if finite_as.is_some_and(|rounded| first_in_bytes(block, *dtype, rounded).is_some()) {
                return Err(Error::NonFiniteWeights { param: name.clone(), step });
            }
            chunks[index].2.checksums.push(Checksum::of(block));
            writer.append(block)
        })
    })?;
    writer.commit()?;
    Ok(Written { file: (file, entry), chunks })
}
