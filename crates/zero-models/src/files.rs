//! The files of a Hugging Face model folder and of a PEFT adapter folder.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use crate::json::JsonFile;
use crate::{Error, Result};

/// A model's settings.
pub(crate) const CONFIG: &str = "config.json";
/// A model's weights, when they are in one file.
pub(crate) const WEIGHTS: &str = "model.safetensors";
/// Says which file holds each weight, when there are several.
pub(crate) const WEIGHT_INDEX: &str = "model.safetensors.index.json";
/// The tokenizer.
pub(crate) const TOKENIZER: &str = "tokenizer.json";
/// The tokenizer's settings, which name its special tokens and may hold the chat template.
pub(crate) const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
/// Where older models name their special tokens.
pub(crate) const SPECIAL_TOKENS: &str = "special_tokens_map.json";
/// The chat template, where it has a file of its own.
pub(crate) const CHAT_TEMPLATE: &str = "chat_template.jinja";
/// The folder of further chat templates, each in a file `NAME.jinja`.
pub(crate) const CHAT_TEMPLATES: &str = "additional_chat_templates";
/// How the model generates, which names the tokens that end an answer.
pub(crate) const GENERATION_CONFIG: &str = "generation_config.json";
/// An adapter's settings.
pub const ADAPTER_CONFIG: &str = "adapter_config.json";
/// An adapter's weights.
pub const ADAPTER_WEIGHTS: &str = "adapter_model.safetensors";
/// Beside an adapter that was trained here: what identifies its base.
pub(crate) const ADAPTER_BASE: &str = "base_model.json";
/// The files that training leaves as they are, and that a trained model needs beside it. Each is optional.
pub(crate) const COMPANIONS: &[&str] = &[
    TOKENIZER,
    TOKENIZER_CONFIG,
    "tokenizer.model",
    SPECIAL_TOKENS,
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    CHAT_TEMPLATE,
    "chat_template.json",
    GENERATION_CONFIG,
];

/// The names of the files in which the model in `folder` keeps its weights.
///
/// # Errors
/// If the folder has neither `model.safetensors` nor a valid index of shards.
pub fn weight_names(folder: &Path) -> Result<Vec<String>> {
    if exists(&folder.join(WEIGHTS))? {
        return Ok(vec![WEIGHTS.to_owned()]);
    }
    if !exists(&folder.join(WEIGHT_INDEX))? {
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

/// Whether `name`, a path within a model's folder, is one of the [`COMPANIONS`] or of the [`CHAT_TEMPLATES`].
pub(crate) fn is_companion(name: &str) -> bool {
    match name.split_once('/') {
        Some((folder, file)) => folder == CHAT_TEMPLATES && file.ends_with(".jinja") && !file.contains('/'),
        None => COMPANIONS.contains(&name),
    }
}

/// The files in `folder` that a trained model needs beside its weights: those of its tokenizer, chat templates and
/// generation settings. A link that leads nowhere counts: that file was lost.
///
/// # Errors
/// If the file system cannot tell.
pub fn companions(folder: &Path) -> Result<Vec<String>> {
    let (mut names, templates) = (Vec::new(), folder.join(CHAT_TEMPLATES));
    for &name in COMPANIONS {
        let path = folder.join(name);
        names.extend(unless_absent(&path, path.symlink_metadata())?.map(|_| name.to_owned()));
    }
    for file in unless_absent(&templates, fs::read_dir(&templates))?.into_iter().flatten() {
        let file = file.map_err(Error::io("read", &templates))?.file_name();
        names.extend(Some(format!("{CHAT_TEMPLATES}/{}", file.display())).filter(|name| is_companion(name)));
    }
    Ok(names)
}

/// As [`Path::exists`], which takes any I/O error for absence.
///
/// # Errors
/// If the file system cannot tell.
pub fn exists(path: &Path) -> Result<bool> {
    Ok(unless_absent(path, path.metadata())?.is_some())
}

/// As [`Path::is_dir`], which takes any I/O error for absence.
///
/// # Errors
/// If the file system cannot tell.
pub fn is_folder(path: &Path) -> Result<bool> {
    Ok(unless_absent(path, path.metadata())?.is_some_and(|found| found.is_dir()))
}

fn unless_absent<T>(path: &Path, found: io::Result<T>) -> Result<Option<T>> {
    use io::ErrorKind::{InvalidFilename, NotADirectory, NotFound};
    match found {
        Err(error) if matches!(error.kind(), NotFound | NotADirectory | InvalidFilename) => Ok(None),
        found => found.map(Some).map_err(Error::io("read", path)),
    }
}

/// A model's [`companions`], held open so that they can still be copied when its folder has moved.
#[derive(Debug)]
pub(crate) struct Companions {
    folder: PathBuf,
    files: Vec<(String, File)>,
}

impl Companions {
    pub(crate) fn open(folder: &Path) -> Result<Self> {
        let open = |name: String| {
            let path = folder.join(&name);
            // A folder opens too, and fails only when it is read.
            let readable = File::open(&path).and_then(|file| file.read_at(&mut [0], 0).map(|_| file));
            Ok((name, readable.map_err(Error::io("read", &path))?))
        };
        let files = companions(folder)?.into_iter().map(open).collect::<Result<_>>()?;
        Ok(Self { folder: folder.to_owned(), files })
    }

    pub(crate) fn copy_to(&self, folder: &Path) -> Result<()> {
        for (name, file) in &self.files {
            let read = || {
                let mut content = vec![0; file.metadata()?.len() as usize];
                file.read_exact_at(&mut content, 0).map(|()| content)
            };
            let (content, to) =
                (read().map_err(Error::io("read", &self.folder.join(name)))?, folder.join(name));
            (to.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| fs::write(&to, content)))
                .map_err(Error::io("write", &to))?;
        }
        Ok(())
    }
}
