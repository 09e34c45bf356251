//! Where a rank's file keeps each of its chunks.
//!
//! The manifest does not list chunks, since there is one for every field on every rank. Their places follow from it, and
//! their checksums end the file, so a reader loads the tables of only those files that it needs.

use std::collections::HashMap;
use std::ops::Range;

use zero_device::DType;

use super::manifest::{BLOCK, Checksum, Chunk, Field, FileEntry, MASTER, Manifest};
use crate::files::widest_first;
use crate::param::ParamSpec;

/// A range of a parameter's field that one rank saves.
pub(crate) struct Item {
    pub param: usize,
    pub name: String,
    pub field: String,
    pub dtype: DType,
    pub offset: usize,
    pub len: usize,
    /// For weights, the dtype in which they must be finite.
    pub(super) finite_as: Option<DType>,
}

impl Item {
    fn size(&self) -> u64 {
        self.len as u64 * self.dtype.size() as u64
    }
}

pub(super) fn file_name(rank: usize) -> String {
    format!("rank-{rank:05}.safetensors")
}

/// The bytes of the checksums of `items`.
pub(super) fn checksums_size(items: &[Item]) -> usize {
    items.iter().map(|item| item.len.div_ceil(BLOCK) * size_of::<u64>()).sum()
}

impl Manifest {
    /// The ranges that `rank` saves, in the order of its file. `specs` are the declarations of its parameters.
    pub(crate) fn items(&self, specs: &[ParamSpec], rank: usize) -> Vec<Item> {
        let mut items = Vec::new();
        for (index, (param, spec)) in self.params.iter().zip(specs).enumerate() {
            let (dtype, len) = param.stored(spec);
            for (field, place) in &param.fields {
                let Field::Shards(shards) = place else { continue };
                let range = shards.range(len, rank);
                let is_weight = field == MASTER || !spec.is_trainable() && spec.encoding().is_none();
                items.extend((!range.is_empty()).then(|| Item {
                    param: index,
                    name: param.name.clone(),
                    field: field.clone(),
                    dtype,
                    offset: range.start,
                    len: range.len(),
                    finite_as: is_weight.then_some(spec.dtype()),
                }));
            }
        }
        items.sort_by_key(|item| widest_first(item.dtype));
        items
    }
}

impl FileEntry {
    /// The bytes that hold the rank's own state, and those of the checksums, if the file has the size that `items` need.
    pub(super) fn tail(&self, items: &[Item]) -> Option<[Range<u64>; 2]> {
        let start = items.iter().try_fold(self.header_size, |end, item| end.checked_add(item.size()))?;
        let middle = start.checked_add(self.rank_state.as_ref().map_or(0, |state| state.size))?;
        let size = self.size.checked_sub(middle).filter(|_| start <= self.size)?;
        (size == checksums_size(items) as u64).then_some([start..middle, middle..self.size])
    }
}

/// The chunks of one file.
#[derive(Debug)]
pub(super) struct Table {
    /// By parameter and field.
    pub chunks: HashMap<(usize, String), Chunk>,
    pub rank_state: Range<u64>,
}

impl Table {
    /// Of the file of `rank`, which holds `items` from byte `position` on.
    pub fn new(
        rank: usize,
        items: Vec<Item>,
        mut position: u64,
        rank_state: Range<u64>,
        checksums: &[u8],
    ) -> Self {
        let mut checksums = checksums.as_chunks().0.iter().map(|bytes| Checksum(u64::from_le_bytes(*bytes)));
        let chunks = items.into_iter().map(|item| {
            let checksums = checksums.by_ref().take(item.len.div_ceil(BLOCK)).collect();
            let chunk =
                Chunk { offset: item.offset, len: item.len, file: file_name(rank), position, checksums };
            position += item.size();
            ((item.param, item.field), chunk)
        });
        Self { chunks: chunks.collect(), rank_state }
    }
}
