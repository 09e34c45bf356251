//! A JSON settings file, with errors that name the file and the key.

use std::fs;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::{Error, Result};

/// The largest dimension: products of three do not overflow.
pub(crate) const LARGEST_SIZE: usize = 1 << 21;

#[derive(Clone, Debug)]
pub(crate) struct JsonFile {
    path: PathBuf,
    pub(crate) entries: Map<String, Value>,
}

impl JsonFile {
    /// Settings that are in no file yet. Errors call them `name`.
    pub(crate) fn new(name: impl Into<PathBuf>, entries: Map<String, Value>) -> Self {
        Self { path: name.into(), entries }
    }

    pub(crate) fn read(path: PathBuf) -> Result<Self> {
        let text = fs::read_to_string(&path).map_err(Error::io("read", &path))?;
        match serde_json::from_str(text.trim_start_matches('\u{feff}')) {
            Ok(entries) => Ok(Self { path, entries }),
            Err(error) => Err(Error::invalid(&path, format!("not a JSON object: {error}"))),
        }
    }

    /// The value at a dotted path, unless it is absent or null.
    pub(crate) fn value(&self, key: &str) -> Option<&Value> {
        let mut names = key.split('.');
        let top = self.entries.get(names.next()?)?;
        names.try_fold(top, |value, name| value.get(name)).filter(|value| !value.is_null())
    }

    pub(crate) fn optional<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let convert =
            |value| T::deserialize(value).map_err(|error| self.invalid(format!("`{key}`: {error}")));
        self.value(key).map(convert).transpose()
    }

    /// A dimension: `default` if absent.
    pub(crate) fn size(&self, key: &str, default: Option<usize>) -> Result<usize> {
        match self.optional(key)?.or(default) {
            Some(size @ 1..=LARGEST_SIZE) => Ok(size),
            Some(size) => {
                Err(self.invalid(format!("`{key}` is {size}, but must be from 1 to {LARGEST_SIZE}")))
            }
            None => Err(self.invalid(format!("`{key}` is missing"))),
        }
    }

    pub(crate) fn positive(&self, key: &str) -> Result<Option<f64>> {
        match self.optional(key)? {
            Some(number) if number <= 0.0 => {
                Err(self.invalid(format!("`{key}` is {number}, but must be above 0")))
            }
            number => Ok(number),
        }
    }

    /// Refuses `key` if it is set to anything that `allowed` rejects.
    pub(crate) fn require(
        &self,
        key: &str,
        allowed: impl Fn(&Value) -> bool,
        supported: &'static str,
    ) -> Result<()> {
        match self.value(key) {
            Some(value) if !allowed(value) => Err(Error::Unsupported {
                path: self.path.clone(),
                key: key.to_owned(),
                found: value.to_string(),
                supported,
            }),
            _ => Ok(()),
        }
    }

    pub(crate) fn invalid(&self, problem: impl Into<String>) -> Error {
        Error::invalid(&self.path, problem)
    }
}

/// Whether a setting asks for nothing: false, zero or empty.
pub(crate) fn is_off(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::Bool(on) => !on,
        Value::Number(_) => value.as_f64() == Some(0.0),
        Value::String(text) => text.is_empty(),
        Value::Array(items) => items.is_empty(),
        Value::Object(entries) => entries.is_empty(),
    }
}

pub(crate) fn write(path: &Path, entries: &Map<String, Value>) -> Result<()> {
    let text = format!("{:#}\n", Value::Object(entries.clone()));
    fs::write(path, text).map_err(Error::io("write", path))
}
