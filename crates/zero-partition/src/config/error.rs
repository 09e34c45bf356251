//! What can be wrong with a config, and what is worth telling its author.

use std::fmt;
use std::path::PathBuf;

/// Why a config cannot be used.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message shows what its fields hold")]
pub enum ConfigError {
    #[error("cannot read {}: {cause}", path.display())]
    Read { path: PathBuf, cause: std::io::Error },
    #[error("line {line}, column {column}: {problem}")]
    Syntax { line: usize, column: usize, problem: String },
    #[error("a config must be an object of settings, such as {{\"train_batch_size\": 8}}")]
    NotAnObject,
    #[error("`{key}` is {found}, but must be {expected}")]
    Invalid { key: String, found: String, expected: String },
    #[error("unknown key `{key}`; {advice}")]
    Unknown { key: String, advice: String },
    #[error("`{key}` is {found}, which is not supported: {advice}")]
    Unsupported { key: String, found: String, advice: String },
    #[error("`{first}` and `{second}` cannot be used together; keep one")]
    Conflict { first: String, second: String },
    #[error(
        "`{key}` is {in_config} in the config, but {asked} was asked for; set it to \"auto\" or drop one of them"
    )]
    Contradiction { key: &'static str, in_config: String, asked: String },
    #[error("`{key}` is not set; {advice}")]
    Missing { key: &'static str, advice: &'static str },
    #[error(
        "`train_batch_size` is {global}, which is not `train_micro_batch_size_per_gpu` ({micro}) x \
         `gradient_accumulation_steps` ({accumulation}) x data-parallel ranks ({ranks}); change one of them, or \
         leave one out to have it worked out"
    )]
    Batch { global: usize, micro: usize, accumulation: usize, ranks: usize },
}

/// A key that was read and has no effect here. Ignoring it does not change what is trained.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Notice {
    pub(super) key: String,
    pub(super) reason: &'static str,
}

impl Notice {
    /// The key's dotted path, as the file spells it.
    pub fn key(&self) -> &str {
        &self.key
    }

    /// Why it has no effect. Keys that are ignored for the same reason share the text.
    pub fn reason(&self) -> &'static str {
        self.reason
    }
}

impl fmt::Display for Notice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "`{}` has no effect: {}", self.key, self.reason)
    }
}
