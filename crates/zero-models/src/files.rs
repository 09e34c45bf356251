//! The files of a Hugging Face model folder and of a PEFT adapter folder.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use crate::json::JsonFile;
use crate::{Error, Result};

/// A model's settings.
pub const CONFIG: &str = "config.json";
/// A model's weights, when they are in one file.
pub const WEIGHTS: &str = "model.safetensors";
/// Says which file holds each weight, when there are several.
pub const WEIGHT_INDEX: &str = "model.safetensors.index.json";
/// The tokenizer.
pub const TOKENIZER: &str = "tokenizer.json";
/// The tokenizer's settings, which name its special tokens and may hold the chat template.
pub const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
/// Where older models name their special tokens.
pub const SPECIAL_TOKENS: &str = "special_tokens_map.json";
/// The chat template, where it has a file of its own.
pub const CHAT_TEMPLATE: &str = "chat_template.jinja";
/// An adapter's settings.
pub const ADAPTER_CONFIG: &str = "adapter_config.json";
/// An adapter's weights.
pub const ADAPTER_WEIGHTS: &str = "adapter_model.safetensors";
/// The files that training leaves as they are, and that a trained model needs beside it. Each is optional.
pub const COMPANIONS: &[&str] = &[
    TOKENIZER,
    TOKENIZER_CONFIG,
    "tokenizer.model",
    SPECIAL_TOKENS,
    "added_tokens.json",
    CHAT_TEMPLATE,
    "generation_config.json",
];

/// The names of the files in which the model in `folder` keeps its weights.
///
/// # Errors
/// If the folder has neither [`WEIGHTS`] nor a valid [`WEIGHT_INDEX`].
pub fn weight_names(folder: &Path) -> Result<Vec<String>> {
    if folder.join(WEIGHTS).exists() {
        return Ok(vec![WEIGHTS.to_owned()]);
    }
    if !folder.join(WEIGHT_INDEX).exists() {
        let problem =
            format!("has neither {WEIGHTS} nor {WEIGHT_INDEX}; weights must be in the safetensors format");
        return Err(Error::invalid(folder, problem));
    }
    let index = JsonFile::read(folder.join(WEIGHT_INDEX))?;
    let places: BTreeMap<String, String> = index.optional("weight_map")?.unwrap_or_default();
    let names: BTreeSet<_> = places.into_values().collect();
    match names.iter().find(|name| Path::new(name).file_name() != Some(name.as_ref())) {
        Some(name) => Err(index.invalid(format!("{name:?} is not the name of a file in the model's folder"))),
        None if names.is_empty() => Err(index.invalid("`weight_map` is missing or empty")),
        None => Ok(names.into_iter().collect()),
    }
}

/// Copies those of the [`COMPANIONS`] that the model's folder has into `folder`.
pub(crate) fn copy_companions(model: &Path, folder: &Path) -> Result<()> {
    for companion in COMPANIONS {
        let (from, to) = (model.join(companion), folder.join(companion));
        if from.exists() {
            // Not `fs::copy`, which would carry a read-only cache's permissions over.
            fs::write(&to, fs::read(&from).map_err(Error::io("read", &from))?)
                .map_err(Error::io("write", &to))?;
        }
    }
    Ok(())
}
