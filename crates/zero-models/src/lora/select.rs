//! PEFT's ways of picking modules by their full names, such as `model.layers.3.mlp.up_proj`.

use fancy_regex::Regex;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::Result;
use crate::json::JsonFile;
use crate::names::LINEARS;

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected one value or a list of them")]
enum OneOrMany<T> {
    One(T),
    Many(Vec<T>),
}

fn list<T: DeserializeOwned>(file: &JsonFile, key: &str) -> Result<Vec<T>> {
    Ok(match file.optional(key)? {
        Some(OneOrMany::One(one)) => vec![one],
        Some(OneOrMany::Many(many)) => many,
        None => Vec::new(),
    })
}

/// A regular expression of Python's, which may look ahead and behind.
#[derive(Clone, Debug)]
pub(super) struct Pattern(Regex);

impl Pattern {
    /// The user's `given` text, from `key`, between our own `before` and `after`.
    fn new(file: &JsonFile, key: &str, before: &str, given: &str, after: &str) -> Result<Self> {
        let regex = Regex::new(given).and_then(|_| Regex::new(&format!("^{before}(?:{given}){after}")));
        regex.map(Self).map_err(|error| file.invalid(format!("`{key}`: {given:?} is not a pattern: {error}")))
    }

    fn matches(&self, module: &str) -> bool {
        // It fails only past a million steps of backtracking, and the stored weights then do not fit.
        self.0.is_match(module).unwrap_or(false)
    }
}

/// The value of `target_modules` or `exclude_modules`.
#[derive(Clone, Debug)]
pub(super) enum Modules {
    /// Full names, or their last components.
    Names(Vec<String>),
    Pattern(Pattern),
    /// Every linear but the head.
    AllLinear,
}

impl Modules {
    pub(super) fn read(file: &JsonFile, key: &str) -> Result<Option<Self>> {
        Ok(match file.optional::<OneOrMany<String>>(key)? {
            Some(OneOrMany::One(text)) => Some(Self::Pattern(Pattern::new(file, key, "", &text, "$")?)),
            Some(OneOrMany::Many(names)) => Some(Self::Names(names)),
            None => None,
        })
    }

    pub(super) fn contains(&self, module: &str) -> bool {
        match self {
            Self::Names(names) => names.iter().any(|name| ends_with(module, name)),
            Self::Pattern(pattern) => pattern.matches(module),
            Self::AllLinear => LINEARS.iter().any(|name| ends_with(module, name)),
        }
    }
}

/// `layers_to_transform`, with the `layers_pattern` that says where in a name the layer's number is.
#[derive(Clone, Debug)]
pub(super) struct Layers {
    numbers: Vec<i64>,
    containers: Vec<Pattern>,
}

impl Layers {
    pub(super) fn read(file: &JsonFile) -> Result<Self> {
        const KEY: &str = "layers_pattern";
        let names: Vec<String> = list(file, KEY)?;
        let container = |name: &String| Pattern::new(file, KEY, r"(?:.*\.)?", name, r"\.\d+\.");
        let containers =
            names.iter().filter(|name| !name.is_empty()).map(container).collect::<Result<_>>()?;
        Ok(Self { numbers: list(file, "layers_to_transform")?, containers })
    }

    pub(super) fn contain(&self, module: &str) -> bool {
        let is_found = self.containers.is_empty() || self.containers.iter().any(|name| name.matches(module));
        let number = module.split('.').find_map(|part| part.parse().ok()).filter(|_| is_found);
        self.numbers.is_empty() || number.is_some_and(|number| self.numbers.contains(&number))
    }
}

/// A setting with exceptions, as `r` has in `rank_pattern`. The first pattern that ends a module's name decides.
#[derive(Clone, Debug)]
pub(super) struct PerModule<T> {
    usual: T,
    exceptions: Vec<(Pattern, T)>,
}

impl<T: DeserializeOwned + Copy> PerModule<T> {
    pub(super) fn read(file: &JsonFile, usual: T, key: &str) -> Result<Self> {
        let exception = |(name, value): (String, Value)| {
            let value =
                T::deserialize(value).map_err(|error| file.invalid(format!("`{key}`: {name:?}: {error}")));
            Ok((Pattern::new(file, key, r"(?:.*\.)?", &name, "$")?, value?))
        };
        let given: Map<_, _> = file.optional(key)?.unwrap_or_default();
        Ok(Self { usual, exceptions: given.into_iter().map(exception).collect::<Result<_>>()? })
    }

    pub(super) fn of(&self, module: &str) -> T {
        self.exceptions
            .iter()
            .find(|(pattern, _)| pattern.matches(module))
            .map_or(self.usual, |found| found.1)
    }
}

/// Whether `name` is `module` or its last components.
pub(super) fn ends_with(module: &str, name: &str) -> bool {
    module.strip_suffix(name).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
}

/// The full names of the modules that hold `name`, a parameter or a module.
pub(super) fn parents(name: &str) -> impl Iterator<Item = &str> {
    name.match_indices('.').map(|(end, _)| &name[..end])
}
