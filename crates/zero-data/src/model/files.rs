//! The files beside a model's weights that say how text becomes tokens, and where generation stops.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::{fs, io};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::{Error, Result};

pub const CONFIG: &str = "config.json";
pub const GENERATION_CONFIG: &str = "generation_config.json";
pub const TOKENIZER: &str = "tokenizer.json";
pub const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
pub const SPECIAL_TOKENS: &str = "special_tokens_map.json";
pub const ADDED_TOKENS: &str = "added_tokens.json";
pub const CHAT_TEMPLATE: &str = "chat_template.jinja";
/// A folder of `NAME.jinja` files.
pub const MORE_TEMPLATES: &str = "additional_chat_templates";
/// Only other programs read these.
const VOCABULARIES: [&str; 3] = ["tokenizer.model", "vocab.json", "merges.txt"];
const END_IDS: &str = "eos_token_id";

/// A model's folder, in which every file is optional.
#[derive(Clone, Copy)]
pub struct Folder<'a>(pub &'a Path);

impl Folder<'_> {
    /// An I/O error is not taken for absence.
    fn has(self, name: impl AsRef<Path>) -> Result<bool> {
        let path = self.0.join(name);
        path.try_exists().map_err(Error::io("read", &path))
    }

    /// The paths of those of the files that it has.
    pub fn present(self, names: impl Iterator<Item = PathBuf>) -> Result<Vec<PathBuf>> {
        names
            .filter_map(|name| self.has(&name).map(|has| has.then(|| self.0.join(name))).transpose())
            .collect()
    }

    fn bytes(self, name: impl AsRef<Path>) -> Result<Option<Vec<u8>>> {
        let path = self.0.join(name);
        match fs::read(&path) {
            // A link that leads nowhere is a file that should be there.
            Err(cause) if cause.kind() == io::ErrorKind::NotFound && !path.is_symlink() => Ok(None),
            read => read.map(Some).map_err(Error::io("read", &path)),
        }
    }

    pub fn text(self, name: impl AsRef<Path>) -> Result<Option<String>> {
        self.bytes(&name)?.map(|bytes| decode(&bytes, &self.0.join(name))).transpose()
    }

    /// The entries of a JSON file, or none if there is no file.
    pub fn object(self, name: &str) -> Result<Map<String, Value>> {
        serde_json::from_str(self.text(name)?.as_deref().unwrap_or("{}"))
            .map_err(|error| Error::file(&self.0.join(name), format!("is not a JSON object: {error}")))
    }

    /// The files in [`MORE_TEMPLATES`], relative to the folder and sorted.
    pub fn more_templates(self) -> Result<Vec<PathBuf>> {
        let folder = self.0.join(MORE_TEMPLATES);
        if !self.has(MORE_TEMPLATES)? {
            return Ok(Vec::new());
        }
        let names = |entries: fs::ReadDir| entries.map(|entry| Ok(entry?.file_name())).collect();
        let names: BTreeSet<_> = fs::read_dir(&folder).and_then(names).map_err(Error::io("read", &folder))?;
        let paths = names.into_iter().map(|name| Path::new(MORE_TEMPLATES).join(name));
        Ok(paths.filter(|path| path.extension().is_some_and(|ending| ending == "jinja")).collect())
    }

    /// What transformers generates with: `generation_config.json`, or else the tokens that `config.json` names.
    pub fn generation(self) -> Result<Map<String, Value>> {
        if self.has(GENERATION_CONFIG)? {
            return self.object(GENERATION_CONFIG);
        }
        let mut config = self.object(CONFIG)?;
        config.retain(|key, id| ["bos_token_id", END_IDS, "pad_token_id"].contains(&&**key) && !id.is_null());
        Ok(config)
    }
}

/// The text of a whole file: UTF-8, or what its byte-order mark says.
pub fn decode(bytes: &[u8], path: &Path) -> Result<String> {
    match encoding_rs::UTF_8.decode(bytes) {
        (text, _, false) => Ok(text.into_owned()),
        _ => Err(Error::file(path, "is not UTF-8 text; save it as UTF-8")),
    }
}

/// A config's `eos_token_id`, which is one id or a list.
pub fn end_ids(config: &Map<String, Value>) -> Vec<u32> {
    let ids = match config.get(END_IDS) {
        Some(Value::Array(ids)) => ids.iter().collect(),
        id => Vec::from_iter(id),
    };
    ids.into_iter().filter_map(|id| id.as_u64()?.try_into().ok()).collect()
}

/// How a trained model's [`TokenizerFiles`] differ from its base's. It can be saved with a checkpoint.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Additions {
    pub(crate) chat_template: Option<String>,
    pub(crate) end_tokens: Vec<u32>,
}

impl Additions {
    /// The chat template that was trained with in place of the model's.
    pub fn chat_template(&self) -> Option<&str> {
        self.chat_template.as_deref()
    }

    /// The tokens in which answers end, but at which the base model does not stop.
    pub fn end_tokens(&self) -> &[u32] {
        &self.end_tokens
    }
}

/// The tokenizer, chat templates and generation settings that a trained model needs beside its weights.
///
/// They are held in memory, so read them before training: the base's folder may then move or go.
#[derive(Clone)]
pub struct TokenizerFiles(BTreeMap<PathBuf, Vec<u8>>);

impl TokenizerFiles {
    /// Those that the `model`'s folder has, with the `additions` made.
    ///
    /// # Errors
    /// If one cannot be read, or one that needs changing is not JSON.
    pub fn read(model: &Path, additions: &Additions) -> Result<Self> {
        let folder = Folder(model);
        let names =
            [TOKENIZER, TOKENIZER_CONFIG, SPECIAL_TOKENS, ADDED_TOKENS, CHAT_TEMPLATE, GENERATION_CONFIG];
        let mut files = BTreeMap::new();
        for name in names.iter().chain(&VOCABULARIES).map(PathBuf::from).chain(folder.more_templates()?) {
            files.extend(folder.bytes(&name)?.map(|bytes| (name, bytes)));
        }
        let json = |object: Map<String, Value>| format!("{:#}\n", Value::from(object)).into_bytes();
        if let Some(template) = &additions.chat_template {
            files.retain(|name, _| !name.starts_with(MORE_TEMPLATES));
            files.insert(CHAT_TEMPLATE.into(), template.clone().into_bytes());
            let mut config = folder.object(TOKENIZER_CONFIG)?;
            if config.shift_remove("chat_template").is_some() {
                files.insert(TOKENIZER_CONFIG.into(), json(config));
            }
        }
        if !additions.end_tokens.is_empty() {
            let mut generation = folder.generation()?;
            let mut ids = end_ids(&generation);
            ids.retain(|id| !additions.end_tokens.contains(id));
            generation.insert(END_IDS.to_owned(), [ids, additions.end_tokens.clone()].concat().into());
            // It would let `config.json`'s tokens win.
            generation.shift_remove("_from_model_config");
            files.insert(GENERATION_CONFIG.into(), json(generation));
        }
        Ok(Self(files))
    }

    /// Writes them into `folder`, in place of any such files and further templates that it has.
    ///
    /// # Errors
    /// If one cannot be written.
    pub fn write(&self, folder: &Path) -> Result<()> {
        for stale in Folder(folder).more_templates()?.iter().map(|name| folder.join(name)) {
            fs::remove_file(&stale).map_err(Error::io("remove", &stale))?;
        }
        for (name, bytes) in &self.0 {
            let path = folder.join(name);
            let written =
                fs::create_dir_all(path.parent().unwrap_or(folder)).and_then(|()| fs::write(&path, bytes));
            written.map_err(Error::io("write", &path))?;
        }
        Ok(())
    }
}

impl std::fmt::Debug for TokenizerFiles {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_list().entries(self.0.keys()).finish()
    }
}
