//! Splitting a model's weights over files, as transformers does.

use std::num::NonZeroU64;
use std::path::Path;

use serde_json::{Map, json};
use zero_partition::ParamSpec;

use crate::files::{WEIGHT_INDEX, WEIGHTS};
use crate::{Result, json};

pub(crate) const USUAL_SIZE: NonZeroU64 = NonZeroU64::new(5_000_000_000).unwrap();

/// One file of weights.
pub(crate) struct Shard<'a> {
    pub(crate) name: String,
    pub(crate) params: &'a [ParamSpec],
}

fn bytes(spec: &ParamSpec) -> u64 {
    (spec.numel() * spec.dtype().size()) as u64
}

/// Files of at most `size` bytes of weights each, but for a larger weight, which has one to itself.
pub(crate) fn plan(params: &[ParamSpec], size: NonZeroU64) -> Vec<Shard<'_>> {
    let mut filled = params.first().map_or(0, bytes);
    let fits = |_: &ParamSpec, next: &ParamSpec| {
        let fits = filled + bytes(next) <= size.get();
        filled = bytes(next) + if fits { filled } else { 0 };
        fits
    };
    let groups: Vec<_> = params.chunk_by(fits).collect();
    let name = |number: usize| match groups.len() {
        1 => WEIGHTS.to_owned(),
        count => format!("model-{number:05}-of-{count:05}.safetensors"),
    };
    groups.iter().zip(1..).map(|(params, number)| Shard { name: name(number), params }).collect()
}

/// Writes the index, if there are several files. It comes last: until then the folder is not a model.
pub(crate) fn write_index(folder: &Path, shards: &[Shard<'_>]) -> Result<()> {
    if shards.len() < 2 {
        return Ok(());
    }
    let placed = || shards.iter().flat_map(|shard| shard.params.iter().map(|spec| (spec, &shard.name)));
    let places: Map<_, _> = placed().map(|(spec, file)| (spec.name().to_owned(), json!(file))).collect();
    let metadata = json!({
        "total_parameters": placed().map(|(spec, _)| spec.numel()).sum::<usize>(),
        "total_size": placed().map(|(spec, _)| bytes(spec)).sum::<u64>(),
    });
    let index = [("metadata".to_owned(), metadata), ("weight_map".to_owned(), places.into())];
    json::write(&folder.join(WEIGHT_INDEX), &index.into_iter().collect())?;
    // Readers prefer a single file, such as an earlier save into this folder left.
    match std::fs::remove_file(folder.join(WEIGHTS)) {
        Err(error) if error.kind() != std::io::ErrorKind::NotFound => {
            Err(crate::Error::io("remove", &folder.join(WEIGHTS))(error))
        }
        _ => Ok(()),
    }
}
