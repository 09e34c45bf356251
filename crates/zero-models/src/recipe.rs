//! What a checkpoint records of the model that it belongs to.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::Llama;
use crate::base::{Identity, settings_of};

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
        let mut settings = settings_of("model", &self.config);
        if let Some(adapter) = &self.adapter {
            settings.extend(settings_of("adapter", &adapter.config));
        }
        let quantize = self.adapter.as_ref().and_then(|adapter| adapter.quantize.clone());
        settings.extend(quantize.map(|quantize| ("`quantize`".to_owned(), quantize)));
        settings
    }
}
