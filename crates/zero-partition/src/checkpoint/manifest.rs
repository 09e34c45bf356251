//! `manifest.json`: what a checkpoint holds and where. `docs/checkpoints.md` states the format.
//!
//! These types are that format. Every later version must go on reading what they write today.

use std::collections::{BTreeMap, HashSet};
use std::path::{Component, Path};

use serde::{Deserialize, Serialize};
use serde_json::Value;
use xxhash_rust::xxh3::xxh3_64;
use zero_device::DType;

pub(crate) use crate::optimizer::MASTER;
use crate::param::{self, ParamSpec};
use crate::scaler::{MOST_STEPS, ScalerState};
use crate::trouble::Trouble;

pub(super) const FILE: &str = "manifest.json";
pub(crate) const VERSION: u64 = 1;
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
    /// Optional within version 1: no bit of a resumed run depends on it.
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
pub(crate) struct Overrides {
    /// A group, or `None` for the default one, with its fixed rate, or `None` for the caller's schedule.
    pub rates: Vec<(Option<String>, Option<f64>)>,
    /// Whether a parameter trains, by name, where that differs from its declaration.
    pub trainable: BTreeMap<String, bool>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct FileEntry {
    pub size: u64,
    pub header_size: u64,
    pub header_checksum: Checksum,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Param {
    pub name: String,
    pub shape: Vec<usize>,
    pub dtype: String,
    pub trainable: bool,
    pub updates: u64,
    /// Set for a frozen parameter that is left to its source, and has no fields.
    pub fingerprint: Option<Checksum>,
    /// Each field's chunks, which cover the flattened parameter in order.
    pub fields: BTreeMap<String, Vec<Chunk>>,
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
        let chunks = self.params.iter().flat_map(|param| param.fields.values().flatten());
        for name in self.files.keys().chain(chunks.map(|chunk| &chunk.file)) {
            if !Path::new(name).components().eq([Component::Normal(name.as_ref())]) {
                return Err(format!("points outside its folder, to `{name}`"));
            }
        }
        if let Some((name, _)) = self.files.iter().find(|(_, file)| file.header_size > file.size.min(1 << 27))
        {
            return Err(format!("gives `{name}` an impossible header"));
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
            let wanted: HashSet<&str> = match (param.trainable, param.fingerprint) {
                (true, _) => self.optimizer_state.iter().map(String::as_str).chain([MASTER]).collect(),
                (false, None) => [WEIGHT].into(),
                (false, Some(_)) => HashSet::new(),
            };
            let whole = |chunks: &Vec<Chunk>| self.covers(chunks, spec.numel(), param.field_dtype(spec));
            if param.fields.keys().map(String::as_str).collect::<HashSet<_>>() != wanted
                || !param.fields.values().all(whole)
            {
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
    /// The entry of `spec`, with no chunks in its `fields` yet.
    pub(crate) fn new(
        spec: &ParamSpec,
        updates: u64,
        fingerprint: Option<Checksum>,
        fields: &[&str],
    ) -> Self {
        Self {
            name: spec.name().to_owned(),
            shape: spec.shape().to_vec(),
            dtype: spec.dtype().name().to_owned(),
            trainable: spec.is_trainable(),
            updates: if spec.is_trainable() { updates } else { 0 },
            fingerprint,
            fields: fields.iter().map(|&field| (field.to_owned(), Vec::new())).collect(),
        }
    }

    fn spec(&self) -> Result<ParamSpec, String> {
        let dtype = DType::ALL.iter().find(|dtype| dtype.name() == self.dtype);
        let spec = ParamSpec::new(
            &self.name,
            &*self.shape,
            *dtype.ok_or(format!("has the unknown dtype `{}`", self.dtype))?,
        );
        Ok(if self.trainable { spec } else { spec.frozen() })
    }

    pub(super) fn field_dtype(&self, spec: &ParamSpec) -> DType {
        if self.trainable { DType::F32 } else { spec.dtype() }
    }
}
