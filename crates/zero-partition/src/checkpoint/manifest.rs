//! `manifest.json`: what a checkpoint holds and where. `docs/checkpoints.md` states the format.
//!
//! These types are that format. Every later version must go on reading what they write today.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::path::{Component, Path};

use serde::{Deserialize, Serialize};
use serde_json::Value;
use xxhash_rust::xxh3::xxh3_64;
use zero_device::DType;

use super::table::file_name;
pub(crate) use crate::optimizer::MASTER;
use crate::param::{self, ParamSpec};
use crate::scaler::{MOST_STEPS, ScalerState};
use crate::trouble::Trouble;

pub(super) const FILE: &str = "manifest.json";
pub(crate) const VERSION: u64 = 2;
/// The file starts with this and 16 hexadecimal digits: the checksum of all that follows them.
pub(super) const OPENING: &str = "{\"checksum\":\"";
/// Elements under one checksum, so that a rank can check its own range without reading the rest.
pub(crate) const BLOCK: usize = 1 << 18;

/// The field that holds a frozen parameter, in its own dtype. All others are fp32.
pub(crate) const WEIGHT: &str = "weight";

/// An XXH3 hash, as hexadecimal text because JSON readers round large numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub(crate) struct Checksum(pub u64);

impl Checksum {
    pub(super) fn of(bytes: &[u8]) -> Self {
        Self(xxh3_64(bytes))
    }
}

impl From<Checksum> for String {
    fn from(checksum: Checksum) -> Self {
        format!("{:016x}", checksum.0)
    }
}

impl TryFrom<String> for Checksum {
    type Error = std::num::ParseIntError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        u64::from_str_radix(&text, 16).map(Self)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Manifest {
    pub version: u64,
    pub steps: u64,
    pub updates: u64,
    pub seed: u64,
    pub global_batch: Option<usize>,
    pub loss_scaler: Option<ScalerState>,
    /// Optional: no bit of a resumed run depends on it.
    #[serde(default)]
    pub trouble: Trouble,
    #[serde(default)]
    pub overrides: Overrides,
    pub optimizer_state: Vec<String>,
    pub config: BTreeMap<String, String>,
    pub frozen_source: Option<String>,
    pub state: Value,
    pub files: BTreeMap<String, FileEntry>,
    pub params: Vec<Param>,
}

/// What the caller changed during the run.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Overrides {
    /// A group, or `None` for the default one, with its fixed rate, or `None` for the caller's schedule.
    pub rates: Vec<(Option<String>, Option<f64>)>,
    /// Whether a parameter trains, by name, where that differs from its declaration.
    pub trainable: BTreeMap<String, bool>,
    /// Those that have master weights and optimizer state, but do not train.
    pub frozen: BTreeSet<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct FileEntry {
    pub size: u64,
    pub header_size: u64,
    pub header_checksum: Checksum,
    /// Of the chunks' checksums, which end the file. Version 1 keeps those in the manifest.
    pub table_checksum: Option<Checksum>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rank_state: Option<RankState>,
}

/// The bytes that one rank saved for itself.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct RankState {
    pub size: u64,
    pub checksum: Checksum,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Param {
    pub name: String,
    pub shape: Vec<usize>,
    pub dtype: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub encoding: Option<String>,
    pub trainable: bool,
    pub updates: u64,
    /// Set for a frozen parameter that is left to its source, and has no fields.
    pub fingerprint: Option<Checksum>,
    pub fields: BTreeMap<String, Field>,
}

/// Where the elements of a field are.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(untagged)]
pub(crate) enum Field {
    /// Version 1 lists the chunks, which cover the flattened parameter in order.
    Chunks(Vec<Chunk>),
    Shards(Shards),
}

/// Equal shards in the files of consecutive ranks. The last may be shorter.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Shards {
    pub first_rank: usize,
    pub shard_len: usize,
}

impl Shards {
    /// Which of the field's `len` elements `rank` holds.
    pub(super) fn range(self, len: usize, rank: usize) -> Range<usize> {
        let bound = |shard: usize| shard.saturating_mul(self.shard_len).min(len);
        rank.checked_sub(self.first_rank).map_or(0..0, |shard| bound(shard)..bound(shard + 1))
    }

    /// The ranks that hold any of these elements.
    pub(super) fn ranks(self, elements: &Range<usize>) -> Range<usize> {
        if elements.is_empty() {
            return 0..0;
        }
        let rank = |element: usize| self.first_rank.saturating_add(element / self.shard_len.max(1));
        rank(elements.start)..rank(elements.end - 1).saturating_add(1)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Chunk {
    pub offset: usize,
    pub len: usize,
    pub file: String,
    /// Of its first byte in the file.
    pub position: u64,
    pub checksums: Vec<Checksum>,
}

/// Why a manifest cannot be used.
pub(super) enum Fault {
    Newer(u64),
    Damaged(String),
}

impl Manifest {
    pub(super) fn to_bytes(&self) -> Vec<u8> {
        let object = serde_json::to_string(self).expect("all keys are strings");
        let rest = format!("\",{}\n", &object[1..]);
        format!("{OPENING}{}{rest}", String::from(Checksum::of(rest.as_bytes()))).into_bytes()
    }

    /// Reads and checks a manifest, and returns its parameters' declarations too.
    pub(super) fn parse(bytes: &[u8]) -> Result<(Self, Vec<ParamSpec>), Fault> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u64,
        }
        let read = || {
            let garbled = |cause| Fault::Damaged(format!("{FILE} is garbled ({cause})"));
            let Versioned { version } = serde_json::from_slice(bytes).map_err(garbled)?;
            if version > VERSION {
                return Err(Fault::Newer(version));
            }
            let manifest: Self = serde_json::from_slice(bytes).map_err(garbled)?;
            let specs = manifest.check().map_err(Fault::Damaged)?;
            Ok((manifest, specs))
        };
        let sealed = bytes.strip_prefix(OPENING.as_bytes()).and_then(|rest| rest.split_at_checked(16));
        let intact =
            sealed.is_some_and(|(stated, rest)| stated == String::from(Checksum::of(rest)).as_bytes());
        let altered = format!("{FILE} does not match its checksum");
        match read() {
            Ok(_) if !intact => Err(Fault::Damaged(altered)),
            // One flipped bit can raise the version, and must not hide the older checkpoints.
            Err(Fault::Newer(version)) if !intact => Err(Fault::Damaged(format!(
                "{altered}, and claims format version {version}, newer than this build's {VERSION}"
            ))),
            outcome => outcome,
        }
    }

    /// The parameters' declarations, if the manifest is consistent.
    pub(super) fn check(&self) -> Result<Vec<ParamSpec>, String> {
        self.check_parts().map_err(|problem| format!("{FILE} {problem}"))
    }

    fn check_parts(&self) -> Result<Vec<ParamSpec>, String> {
        let chunks = self.params.iter().flat_map(Param::listed);
        for name in self.files.keys().chain(chunks.map(|chunk| &chunk.file)) {
            if !Path::new(name).components().eq([Component::Normal(name.as_ref())]) {
                return Err(format!("points outside its folder, to `{name}`"));
            }
        }
        if let Some((name, _)) = self.files.iter().find(|(_, file)| file.header_size > file.size.min(1 << 27))
        {
            return Err(format!("gives `{name}` an impossible header"));
        }
        if self.version > 1
            && let Some(name) =
                (0..self.files.len()).map(file_name).find(|name| !self.files.contains_key(name))
        {
            return Err(format!("leaves out `{name}`"));
        }
        let counts = self.params.iter().map(|param| param.updates);
        if counts.chain([self.steps, self.updates]).any(|count| count > MOST_STEPS)
            || !self.trouble.is_valid(self.steps)
        {
            return Err("has an impossible number of steps".into());
        }
        if self.loss_scaler.is_some_and(|state| !state.is_valid()) {
            return Err("has an impossible loss scale".into());
        }
        let specs = self.params.iter().map(Param::spec).collect::<Result<Vec<_>, _>>()?;
        param::check(&specs).map_err(|error| format!("is impossible: {error}"))?;
        for (param, spec) in self.params.iter().zip(&specs) {
            let is_state = |field: &String| self.optimizer_state.contains(field);
            let own: Vec<_> =
                param.fields.keys().filter(|field| !(param.trainable && is_state(field))).collect();
            let wanted: &[&str] = match (param.trainable, param.fingerprint) {
                (true, _) => &[MASTER],
                (false, None) => &[WEIGHT],
                (false, Some(_)) => &[],
            };
            let (dtype, len) = param.stored(spec);
            let is_whole = |field: &Field| match field {
                Field::Chunks(chunks) => self.covers(chunks, len, dtype),
                Field::Shards(shards) => {
                    self.version > 1
                        && (shards.shard_len > 0 || len == 0)
                        && shards.ranks(&(0..len)).end <= self.files.len()
                }
            };
            if own != wanted || !param.fields.values().all(is_whole) {
                return Err(format!("does not account for all of `{}`", param.name));
            }
        }
        Ok(specs)
    }

    /// Whether `chunks` lie inside their files and hold each of `numel` elements once.
    fn covers(&self, chunks: &[Chunk], numel: usize, dtype: DType) -> bool {
        let next = |end: usize, chunk: &Chunk| {
            let last_byte = chunk.position.checked_add(chunk.len.checked_mul(dtype.size())? as u64)?;
            let sound = chunk.offset == end && chunk.checksums.len() == chunk.len.div_ceil(BLOCK);
            end.checked_add(chunk.len)
                .filter(|_| sound && self.files.get(&chunk.file).is_some_and(|file| last_byte <= file.size))
        };
        chunks.iter().try_fold(0, next) == Some(numel)
    }
}

impl Param {
    pub(crate) fn new(
        spec: &ParamSpec,
        updates: u64,
        fingerprint: Option<Checksum>,
        fields: &[&str],
        shards: Shards,
    ) -> Self {
        Self {
            name: spec.name().to_owned(),
            shape: spec.shape().to_vec(),
            dtype: spec.dtype().name().to_owned(),
            encoding: spec.encoding().map(|encoding| encoding.to_string()),
            trainable: spec.is_trainable(),
            updates: if spec.is_trainable() { updates } else { 0 },
            fingerprint,
            fields: fields.iter().map(|&field| (field.to_owned(), Field::Shards(shards))).collect(),
        }
    }

    fn spec(&self) -> Result<ParamSpec, String> {
        let dtype = DType::ALL.iter().find(|dtype| dtype.name() == self.dtype);
        let spec = ParamSpec::new(
            &self.name,
            &*self.shape,
            *dtype.ok_or(format!("has the unknown dtype `{}`", self.dtype))?,
        );
        let spec = if self.trainable { spec } else { spec.frozen() };
        Ok(match &self.encoding {
            Some(name) => {
                spec.encoded(name.parse().map_err(|_| format!("has the unknown encoding `{name}`"))?)
            }
            None => spec,
        })
    }

    /// The dtype and the length of each of its fields.
    pub(super) fn stored(&self, spec: &ParamSpec) -> (DType, usize) {
        let stored = spec.stored();
        (if self.trainable { DType::F32 } else { stored.dtype() }, stored.numel())
    }

    /// The chunks that a manifest of version 1 lists.
    pub(super) fn listed(&self) -> impl Iterator<Item = &Chunk> {
        self.fields.values().flat_map(|field| match field {
            Field::Chunks(chunks) => &chunks[..],
            Field::Shards(_) => &[],
        })
    }
}
