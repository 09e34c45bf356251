//! A model's chat templates, and which of them a conversation gets.

use std::collections::BTreeMap;
use std::sync::OnceLock;

use serde_json::Value;

use super::ChatTemplate;
use crate::Result;
use crate::error::{Checked, bail, within};
use crate::model::files::{CHAT_TEMPLATE, Folder, TOKENIZER_CONFIG};
use crate::model::once;
use crate::model::tokenizer::Tokenizer;

const DEFAULT: &str = "default";
const TOOL_USE: &str = "tool_use";

/// By name. Each is compiled when it is first used, so that a model is not refused for the others.
pub struct Templates(BTreeMap<String, (String, OnceLock<ChatTemplate>)>);

impl Templates {
    /// As in transformers, any template in a file of its own hides all those in the tokenizer's settings.
    pub fn read(folder: Folder<'_>) -> Result<Self> {
        let mut all = Vec::from_iter(folder.text(CHAT_TEMPLATE)?.map(|source| (DEFAULT.to_owned(), source)));
        for path in folder.more_templates()? {
            let name = path.file_stem().unwrap_or_default().to_string_lossy().into_owned();
            all.extend(folder.text(&path)?.map(|source| (name, source)));
        }
        if all.is_empty() {
            let entry = |name: &str, source: &Value| Some((name.to_owned(), source.as_str()?.to_owned()));
            all = match &folder.object(TOKENIZER_CONFIG)?.remove("chat_template").unwrap_or_default() {
                Value::Array(all) => {
                    all.iter().filter_map(|one| entry(one["name"].as_str()?, &one["template"])).collect()
                }
                Value::Object(all) => all.iter().filter_map(|(name, source)| entry(name, source)).collect(),
                one => entry(DEFAULT, one).into_iter().collect(),
            };
        }
        Ok(Self(all.into_iter().map(|(name, source)| (name, (source, OnceLock::new()))).collect()))
    }

    pub fn only(source: &str) -> Self {
        Self([(DEFAULT.to_owned(), (source.to_owned(), OnceLock::new()))].into())
    }

    /// None if the model has no template at all.
    pub fn choose(&self, has_tools: bool, tokenizer: &Tokenizer) -> Checked<Option<&ChatTemplate>> {
        match self.0.get(TOOL_USE).filter(|_| has_tools).or(self.0.get(DEFAULT)) {
            Some((source, compiled)) => once(compiled, || ChatTemplate::new(source, tokenizer))
                .map(Some)
                .map_err(within("cannot use the model's chat template")),
            None if self.0.is_empty() => Ok(None),
            None => {
                let names = Vec::from_iter(self.0.keys().map(String::as_str)).join(", ");
                bail!("the model has chat templates ({names}) but no default; give one with --chat-template")
            }
        }
    }
}
