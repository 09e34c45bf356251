//! What can be wrong with a config, and what is worth telling its author.

use std::borrow::Cow;
use std::fmt;
use std::path::PathBuf;

use super::walk::MAX_KEYS;

/// Why a config cannot be used.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message shows what its fields hold")]
pub enum ConfigError {
    #[error("cannot read {}: {cause}", path.display())]
    #[non_exhaustive]
    Read { path: PathBuf, cause: std::io::Error },
    #[error("line {line}, column {column}: {problem}")]
    #[non_exhaustive]
    Syntax { line: usize, column: usize, problem: String },
    #[error("a config must be an object of settings, such as {{\"train_batch_size\": 8}}")]
    NotAnObject,
    #[error(
        "the config has over {MAX_KEYS} keys; move the application's own data into one section, or another file"
    )]
    TooManyKeys,
    #[error("`{key}` is {found}, but must be {expected}")]
    #[non_exhaustive]
    Invalid { key: String, found: String, expected: String },
    #[error("unknown key `{key}`; {advice}")]
    #[non_exhaustive]
    Unknown { key: String, advice: String },
    #[error("`{key}` is {found}, which is not supported: {advice}")]
    #[non_exhaustive]
    Unsupported { key: String, found: String, advice: String },
    #[error("`{first}` and `{second}` cannot be used together; keep one")]
    #[non_exhaustive]
    Conflict { first: String, second: String },
    #[error(
        "`{key}` is {in_config} in the config, but {asked} was asked for; set it to \"auto\" or drop one of them"
    )]
    #[non_exhaustive]
    Contradiction { key: &'static str, in_config: String, asked: String },
    #[error("`{key}` is not set; {advice}")]
    #[non_exhaustive]
    Missing { key: &'static str, advice: &'static str },
    #[error(
        "`train_batch_size` is {global}, which is not `train_micro_batch_size_per_gpu` ({micro}) x \
         `gradient_accumulation_steps` ({accumulation}) x data-parallel ranks ({ranks}); change one of them, or \
         leave one out to have it worked out"
    )]
    #[non_exhaustive]
    Batch { global: usize, micro: usize, accumulation: usize, ranks: usize },
    #[error("`{key}` was asked for, but {why}; drop it, or choose an optimizer or scheduler that reads it")]
    #[non_exhaustive]
    Unread { key: &'static str, why: String },
    #[error("{}", list(.0))]
    Several(Vec<ConfigError>),
}

fn list(errors: &[ConfigError]) -> String {
    const SHOWN: usize = 8;
    let shown = errors.iter().take(SHOWN).zip(1..).map(|(error, number)| format!(" ({number}) {error}"));
    let more = if errors.len() > SHOWN { " ..." } else { "" };
    format!("{} problems:{}{more}", errors.len(), shown.collect::<String>())
}

/// A key that was read and has no effect here.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Notice {
    pub(super) key: String,
    pub(super) reason: Cow<'static, str>,
    pub(super) unknown: bool,
}

impl Notice {
    pub(super) fn new(key: impl Into<String>, reason: impl Into<Cow<'static, str>>) -> Self {
        Self { key: key.into(), reason: reason.into(), unknown: false }
    }

    /// The key's dotted path, as the file spells it.
    pub fn key(&self) -> &str {
        &self.key
    }

    /// Why it has no effect. Keys that are ignored for the same reason share the text.
    pub fn reason(&self) -> &str {
        &self.reason
    }

    /// Whether the key is not one of DeepSpeed's at all, and so may be a slip that deserves a warning.
    pub fn is_unknown(&self) -> bool {
        self.unknown
    }
}

impl fmt::Display for Notice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "`{}` has no effect: {}", self.key, self.reason)
    }
}
