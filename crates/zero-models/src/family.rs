//! The architectures that are Llama but for a detail, and transformers' defaults for each.

use serde_json::Value;

use crate::Result;
use crate::json::JsonFile;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Family {
    Llama,
    /// Has a sliding window.
    Mistral,
    /// Has biases on queries, keys and values.
    Qwen2,
    /// Normalises each head of the queries and the keys.
    Qwen3,
}

const NAMES: [(&str, Family); 4] = [
    ("llama", Family::Llama),
    ("mistral", Family::Mistral),
    ("qwen2", Family::Qwen2),
    ("qwen3", Family::Qwen3),
];

impl Family {
    pub(crate) fn read(file: &JsonFile) -> Result<Self> {
        const SUPPORTED: &str = "only Llama, Mistral, Qwen2 and Qwen3 causal language models can be trained";
        let find = |given: &Value| NAMES.into_iter().find(|(name, _)| given == name);
        file.require("model_type", |name| find(name).is_some(), SUPPORTED)?;
        let Some((name, family)) = file.value("model_type").and_then(find) else {
            return Err(file.invalid(format!("`model_type` is missing; {SUPPORTED}")));
        };
        let class = format!("{name}ForCausalLM");
        let is_class = |given: &Value| given.as_str().is_some_and(|given| given.eq_ignore_ascii_case(&class));
        let all_are = |names: &Value| names.as_array().is_some_and(|names| names.iter().all(is_class));
        file.require("architectures", all_are, SUPPORTED)?;
        Ok(family)
    }

    /// What a missing `num_key_value_heads` means, unless it is one for each query head.
    pub(crate) fn kv_heads(self) -> Option<usize> {
        match self {
            Self::Llama => None,
            Self::Mistral => Some(8),
            Self::Qwen2 | Self::Qwen3 => Some(32),
        }
    }

    pub(crate) fn max_positions(self) -> usize {
        match self {
            Self::Llama => 2048,
            Self::Mistral => 131_072,
            Self::Qwen2 | Self::Qwen3 => 32_768,
        }
    }

    /// Keys that mean something to other architectures or programs, but that transformers does not read for this one.
    pub(crate) fn unread_keys(self) -> impl Iterator<Item = &'static str> {
        let own: &[_] = match self {
            Self::Llama => &["sliding_window"],
            Self::Mistral | Self::Qwen2 => &["attention_bias", "mlp_bias"],
            Self::Qwen3 => &["mlp_bias"],
        };
        own.iter().copied().chain(["rope_interleaved", "dual_chunk_attention_config"])
    }

    /// Each layer's sliding window, if it has one.
    pub(crate) fn windows(self, file: &JsonFile, layers: usize) -> Result<Vec<Option<usize>>> {
        let is_known = |kind: &Value| kind == "full_attention" || kind == "sliding_attention";
        let all_known = |kinds: &Value| kinds.as_array().is_some_and(|kinds| kinds.iter().all(is_known));
        file.require("layer_types", all_known, "only full_attention and sliding_attention are known")?;
        let kinds = file.optional::<Vec<String>>("layer_types")?;
        // Without `layer_types`, the layers from this one on slide.
        let first = match self {
            Self::Mistral => 0,
            Self::Qwen2 | Self::Qwen3 if file.optional("use_sliding_window")?.unwrap_or(false) => {
                file.optional("max_window_layers")?.unwrap_or(28)
            }
            _ => return Ok(vec![None; layers]),
        };
        let slides: Vec<_> = match kinds {
            Some(kinds) => kinds.iter().map(|kind| kind == "sliding_attention").collect(),
            None => (0..layers).map(|layer| layer >= first).collect(),
        };
        // Null means no window, but a missing key means the default one.
        if file.entries.get("sliding_window").is_some_and(Value::is_null) || !slides.contains(&true) {
            return Ok(vec![None; layers]);
        }
        if slides.len() != layers {
            return Err(file.invalid(format!(
                "`layer_types` has {} entries, but `num_hidden_layers` is {layers}; give one for each layer",
                slides.len()
            )));
        }
        let window = file.size("sliding_window", Some(4096))?;
        Ok(slides.into_iter().map(|slides| slides.then_some(window)).collect())
    }
}
