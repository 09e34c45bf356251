//! An adapter's folder, as PEFT saves it.

use std::collections::HashMap;
use std::path::Path;

use zero_partition::ParamSpec;

use super::LoraConfig;
use crate::base::{Base, Identity};
use crate::files::{ADAPTER_CONFIG, ADAPTER_WEIGHTS};
use crate::json::JsonFile;
use crate::names::{EMBEDDING, HEAD, PEFT_PREFIX, is_factor, module_of};
use crate::stored::Stored;
use crate::{Error, Result};

/// The Hub's name or the folder of the model that the adapter in `folder` was made for, and its revision on the Hub.
///
/// # Errors
/// If the adapter's settings are missing or malformed.
pub fn base_of(folder: &Path) -> Result<(Option<String>, Option<String>)> {
    let file = JsonFile::read(folder.join(ADAPTER_CONFIG))?;
    let commit = Identity::read(folder)?.and_then(|base| base.commit);
    let name = file.optional::<String>("base_model_name_or_path")?.filter(|name| !name.is_empty());
    Ok((name, commit.or(file.optional("revision")?)))
}

/// An adapter's weights: its factors, and any of the base's weights that it replaces.
#[derive(Debug)]
pub(crate) struct Folder {
    pub(crate) stored: Stored,
    /// Whether the model's one table may be stored as the head.
    tied: bool,
}

impl Folder {
    pub(crate) fn open(folder: &Path, base: &Base) -> Result<(LoraConfig, Self)> {
        let mut config = LoraConfig::parse(JsonFile::read(folder.join(ADAPTER_CONFIG))?)?;
        config.check(&base.config)?;
        if !folder.join(ADAPTER_WEIGHTS).exists() && folder.join("adapter_model.bin").exists() {
            let problem = format!("its weights are a pickle; have PEFT save them again as {ADAPTER_WEIGHTS}");
            return Err(Error::invalid(folder, problem));
        }
        let stored = Stored::open(folder, ADAPTER_CONFIG, &[ADAPTER_WEIGHTS])?;
        config.save_also(stored.tensors.names().filter_map(|name| name.strip_prefix(PEFT_PREFIX)));
        let tied = config.ties_head(&base.config);
        Ok((config, Self { stored, tied }))
    }

    /// What the file calls a parameter, if it holds it.
    pub(crate) fn stored_name(&self, param: &str) -> Option<String> {
        let names = [param].into_iter().chain((self.tied && param == EMBEDDING).then_some(HEAD));
        names.map(|name| format!("{PEFT_PREFIX}{name}")).find(|name| self.stored.has(name))
    }

    /// Checks that the file holds those of `params` that train, and nothing that is none of them.
    pub(crate) fn check(&self, params: &[ParamSpec]) -> Result<()> {
        for spec in params {
            let name = spec.name();
            match self.stored_name(name) {
                Some(stored) => self.stored.expect(&stored, spec.shape())?,
                None if is_factor(name) => {
                    self.stored.expect(&format!("{PEFT_PREFIX}{name}"), spec.shape())?
                }
                None if spec.is_trainable() => {
                    let problem = format!("`modules_to_save` calls for `{name}`, which the weights lack");
                    return Err(self.stored.mismatch(problem));
                }
                None => {}
            }
        }
        let known: HashMap<_, _> = params.iter().map(|spec| (spec.name(), spec)).collect();
        let is_known = |name: &str| known.contains_key(name) || self.tied && name == HEAD;
        // With `save_embedding_layers`, PEFT adds the two halves of a saved table's wrapper, and reads neither.
        let is_half = |name: &str| {
            let halves = [".original_module.weight", ".modules_to_save.weight"];
            halves.iter().any(|half| name.ends_with(half))
                && is_known(&format!("{}.weight", module_of(module_of(name))))
        };
        self.stored.holds_only(|name| {
            name.strip_prefix(PEFT_PREFIX).is_some_and(|name| is_known(name) || is_half(name))
        })?;

        let [embedding, head] = [EMBEDDING, HEAD].map(|table| format!("{PEFT_PREFIX}{table}"));
        let has_both = self.stored.has(&embedding) && self.stored.has(&head);
        if self.tied && has_both && !self.stored.equals(&head, &self.stored, &embedding)? {
            let problem = format!("it ties `{HEAD}` to the embedding, but the weights hold two that differ");
            return Err(self.stored.mismatch(problem));
        }
        Ok(())
    }

    /// Refuses to replace a weight that does not train: a checkpoint leaves those to the base, and so would lose it.
    pub(crate) fn check_frozen(&self, params: &[ParamSpec], base: &Base) -> Result<()> {
        for name in params.iter().filter(|spec| !spec.is_trainable()).map(ParamSpec::name) {
            if let Some(stored) = self.stored_name(name)
                && !self.stored.equals(&stored, &base.stored, base.stored_name(name))?
            {
                let problem = format!(
                    "the adapter's `{name}` is not the model's, and does not train; add `{}` to `modules_to_save`, or \
                     merge the adapter first",
                    module_of(name)
                );
                return Err(Error::invalid(&self.stored.settings, problem));
            }
        }
        Ok(())
    }
}
