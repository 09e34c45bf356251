//! A model's own folder: its settings and its weights, without any adapter.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use xxhash_rust::xxh3::Xxh3;
use zero_partition::device::SliceMut;
use zero_partition::{Encoding, ParamSpec, Source};

use crate::files::{self, ADAPTER_BASE, CONFIG};
use crate::json::{self, JsonFile};
use crate::names::{EMBEDDING, HEAD, is_table};
use crate::quantize::Encodings;
use crate::stored::Stored;
use crate::{Error, LlamaConfig, Quantize, Result};

/// Keys that say who wrote a file, or how weights are stored, and not what the model computes.
const INCIDENTAL: &[&str] = &[
    "_name_or_path",
    "base_model_name_or_path",
    "dtype",
    "inference_mode",
    "peft_version",
    "revision",
    "torch_dtype",
    "transformers_version",
    "use_cache",
];

#[derive(Debug)]
pub(crate) struct Base {
    pub(crate) config: LlamaConfig,
    pub(crate) stored: Stored,
    pub(crate) quantize: Option<Quantize>,
}

impl Base {
    pub(crate) fn open(folder: &Path) -> Result<Self> {
        let config = LlamaConfig::read(folder)?;
        let mut stored = Stored::open(folder, CONFIG, &files::weight_names(folder)?)?;
        stored.apply_quantization(&config)?;
        // Checked now, so that a wrong count of layers is not built first.
        let last = format!("model.layers.{}.input_layernorm.weight", config.layers - 1);
        stored.expect(&last, &[config.hidden_size])?;
        Ok(Self { config, stored, quantize: None })
    }

    /// What the files call a parameter. A tied table may be stored under either of its names.
    pub(crate) fn stored_name<'n>(&self, param: &'n str) -> &'n str {
        match self.config.tied_head && is_table(param) {
            true if !self.stored.has(EMBEDDING) && self.stored.has(HEAD) => HEAD,
            true => EMBEDDING,
            false => param,
        }
    }

    /// Checks that the files hold these parameters and nothing else.
    pub(crate) fn check<'p>(&self, params: impl Iterator<Item = &'p ParamSpec>) -> Result<()> {
        let mut wanted = HashSet::from([HEAD]);
        for spec in params {
            self.stored.expect(self.stored_name(spec.name()), spec.shape())?;
            wanted.insert(spec.name());
        }
        // Older files hold rotary frequencies, which follow from the config.
        self.stored.holds_only(|name| wanted.contains(name) || name.ends_with(".rotary_emb.inv_freq"))?;

        let has_both = self.stored.has(EMBEDDING) && self.stored.has(HEAD);
        if self.config.tied_head && has_both && !self.stored.equals(HEAD, &self.stored, EMBEDDING)? {
            let problem = format!(
                "`tie_word_embeddings` is true, but the files hold a different `{HEAD}`; set it to false"
            );
            return Err(Error::invalid(&self.stored.settings, problem));
        }
        Ok(())
    }

    /// What is quantised as it loads: nothing, if the files have made that choice.
    pub(crate) fn quantizes(&self) -> Option<Quantize> {
        self.quantize.filter(|_| self.stored.quantised.is_empty())
    }

    /// Gives a frozen parameter its encoding.
    pub(crate) fn encoder(&self) -> impl Fn(ParamSpec) -> ParamSpec + use<> {
        let (quantize, stored) = (self.quantizes(), self.stored.quantised.clone());
        move |spec| match (stored.get(spec.name()).and_then(ParamSpec::encoding), quantize) {
            (Some(encoding), _) if !spec.is_trainable() => spec.encoded(encoding),
            (_, Some(quantize)) => quantize.declare(spec),
            _ => spec,
        }
    }

    /// Refuses to quantise twice, and to train weights that are, or were to be, quantised.
    pub(crate) fn check_quantised(&self, params: &[ParamSpec], has_adapter: bool) -> Result<()> {
        let stored = self.stored.quantised.values().find_map(ParamSpec::encoding).map(Encoding::code);
        let trains =
            |spec: &ParamSpec| spec.is_trainable() && self.stored.quantised.contains_key(spec.name());
        let problem = match (stored, self.quantize) {
            (Some(code), Some(wanted)) if code != wanted.encoding().code() => format!(
                "its weights are {} already, and are not quantised again to {wanted}; train on them as they are, or \
                 use the unquantised model",
                code.name()
            ),
            (Some(code), _) if !has_adapter && params.iter().any(trains) => {
                format!(
                    "its weights are {}, which cannot train; add an adapter, or use the unquantised model",
                    code.name()
                )
            }
            (None, Some(wanted)) if params.iter().all(|spec| spec.encoding().is_none()) => {
                format!("all its linears train, so none can be {wanted}; add an adapter")
            }
            _ => return Ok(()),
        };
        Err(Error::invalid(self.stored.folder(), problem))
    }

    pub(crate) fn identity(&self) -> Identity {
        let folder = self.stored.folder();
        // In the Hub's cache, a model's folder is named after its commit.
        let commit =
            folder.file_name().filter(|_| folder.parent().is_some_and(|all| all.ends_with("snapshots")));
        Identity {
            commit: commit.and_then(|commit| commit.to_str()).map(str::to_owned),
            weights: self.sample_hash().ok(),
            config: self.config.entries.clone(),
            encodings: Encodings::default(),
        }
    }

    /// A hash of the first, middle and last values of every weight. Training changes a weight throughout, so this
    /// tells two models apart without reading them, and however their files are split.
    fn sample_hash(&self) -> Result<String> {
        const SAMPLE: usize = 256;
        let names = self.stored.names().filter(|name| !is_table(name) && !name.ends_with(".inv_freq"));
        let mut hash = Xxh3::new();
        for name in names.chain([EMBEDDING, HEAD].map(|table| self.stored_name(table))) {
            let len: usize = self.stored.shape(name).unwrap_or_default().iter().product();
            for start in [0, len / 2, len.saturating_sub(SAMPLE)] {
                self.stored
                    .read(name, start, SAMPLE)?
                    .iter()
                    .for_each(|value| hash.update(&value.to_le_bytes()));
            }
        }
        Ok(format!("{:016x}", hash.digest()))
    }
}

impl Source for Base {
    fn fill(&self, spec: &ParamSpec, start: usize, out: SliceMut<'_>) -> anyhow::Result<()> {
        self.stored.fill(self.stored_name(spec.name()), spec, start, out)
    }

    fn fill_encoded(&self, spec: &ParamSpec, first: usize, out: &mut [u8]) -> anyhow::Result<bool> {
        self.stored.tensors.fill_encoded(spec, first, out)
    }
}

/// What an adapter records of the base that it trained on.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Identity {
    pub(crate) commit: Option<String>,
    /// Nothing if the weights could not be read, which loading them reports.
    weights: Option<String>,
    config: Map<String, Value>,
    #[serde(default, skip_serializing_if = "Encodings::is_empty")]
    pub(crate) encodings: Encodings,
}

impl Identity {
    /// The record in an adapter's folder. Only adapters that were trained here have one.
    pub(crate) fn read(adapter: &Path) -> Result<Option<Self>> {
        let path = adapter.join(ADAPTER_BASE);
        let read = || {
            let file = JsonFile::read(path.clone())?;
            Self::deserialize(&file.entries).map_err(|error| file.invalid(error.to_string()))
        };
        files::exists(&path)?.then(read).transpose()
    }

    /// The record of an adapter that trained among `params`.
    pub(crate) fn among(&self, params: &[ParamSpec]) -> Self {
        Self { encodings: Encodings::of(params), ..self.clone() }
    }

    pub(crate) fn write(&self, adapter: &Path) -> Result<()> {
        json::write(&adapter.join(ADAPTER_BASE), json!(self).as_object().unwrap_or(&Map::new()))
    }

    /// Refuses another base than this.
    pub(crate) fn check(&self, base: &Base) -> Result<()> {
        let [before, now] = [&self.config, &base.config.entries].map(|config| settings_of("model", config));
        let changed = before.keys().chain(now.keys()).find(|name| before.get(*name) != now.get(*name));
        let difference = match changed {
            Some(name) => {
                let [before, now] =
                    [&before, &now].map(|all| all.get(name).map_or("not set", String::as_str));
                format!("{name} was {before} and is now {now}")
            }
            None if self.weights.is_some() && self.weights != Some(base.sample_hash()?) => {
                "it has other weights".to_owned()
            }
            None => return Ok(()),
        };
        Err(Error::invalid(
            base.stored.folder(),
            format!("not the model that the adapter trained on: {difference}"),
        ))
    }
}

/// The entries of `owner`'s config that decide what the weights mean, each under a name for messages.
pub(crate) fn settings_of(owner: &str, entries: &Map<String, Value>) -> BTreeMap<String, String> {
    let setting = |(key, value): (&String, &Value)| {
        let mut value = value.clone();
        value.sort_all_objects();
        (format!("the {owner}'s `{key}`"), value.to_string())
    };
    entries
        .iter()
        .filter(|(key, value)| !INCIDENTAL.contains(&key.as_str()) && !value.is_null())
        .map(setting)
        .collect()
}
