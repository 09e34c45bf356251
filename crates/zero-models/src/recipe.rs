//! What a checkpoint records of the model that it belongs to.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::Llama;
use crate::base::Identity;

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

/// The settings of a model and of its adapter, which a checkpoint needs beside its weights. [`Llama::recipe`]
/// gives it, and [`Export`](crate::Export) shows it in use.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Recipe {
    pub(crate) config: Map<String, Value>,
    pub(crate) adapter: Option<Adapter>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Adapter {
    pub(crate) config: Map<String, Value>,
    /// The first release did not save this.
    #[serde(default)]
    pub(crate) base: Option<Identity>,
    /// How the base was quantised as it loaded.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    quantize: Option<String>,
}

impl Llama {
    /// Its settings, to be saved with each checkpoint.
    pub fn recipe(&self) -> Recipe {
        let quantize = self.base().quantizes().map(|quantize| quantize.to_string());
        let adapter = self.adapter_entries().map(|config| Adapter {
            config,
            base: Some(self.base().identity()),
            quantize,
        });
        Recipe { config: self.config().entries.clone(), adapter }
    }
}

impl Recipe {
    /// Whether an adapter trains, and not the model.
    pub fn has_adapter(&self) -> bool {
        self.adapter.is_some()
    }

    /// The model's recipe, without the adapter.
    #[must_use]
    pub fn base(&self) -> Self {
        Self { config: self.config.clone(), adapter: None }
    }

    /// The settings that decide what the weights mean, each under a name for messages.
    pub fn settings(&self) -> BTreeMap<String, String> {
        let mut settings = BTreeMap::new();
        let adapter = self.adapter.as_ref().map(|adapter| ("adapter", &adapter.config));
        for (owner, entries) in [("model", &self.config)].into_iter().chain(adapter) {
            for (key, value) in entries.iter().filter(|(key, _)| !INCIDENTAL.contains(&key.as_str())) {
                let mut value = value.clone();
                value.sort_all_objects();
                settings.extend(
                    (!value.is_null()).then(|| (format!("the {owner}'s `{key}`"), value.to_string())),
                );
            }
        }
        let quantize = self.adapter.as_ref().and_then(|adapter| adapter.quantize.clone());
        settings.extend(quantize.map(|quantize| ("`quantize`".to_owned(), quantize)));
        settings
    }
}
