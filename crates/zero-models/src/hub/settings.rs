//! The environment variables that Hugging Face's own clients read.

use std::env;
use std::fs;
use std::path::PathBuf;
use std::time::Duration;

pub struct Settings {
    pub endpoint: String,
    /// The folder that holds every repository's.
    pub cache: PathBuf,
    pub token: Option<String>,
    /// The variable that forbids connections, if one does.
    pub offline: Option<&'static str>,
    pub symlinks: bool,
    pub progress: bool,
    /// How long the Hub may be silent when asked about a model or a file, and when sending a file.
    pub metadata_timeout: Duration,
    pub download_timeout: Duration,
}

impl Settings {
    pub fn from_env() -> Self {
        let caches = || path(&["XDG_CACHE_HOME"]).unwrap_or_else(|| home().join(".cache"));
        let root = path(&["HF_HOME"]).unwrap_or_else(|| caches().join("huggingface"));
        let token = text(&["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"])
            .or_else(|| fs::read_to_string(path(&["HF_TOKEN_PATH"]).unwrap_or(root.join("token"))).ok())
            .map(|token| token.trim().to_owned())
            .filter(|token| !token.is_empty() && !is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN"));
        let endpoint = text(&["HF_ENDPOINT"]).unwrap_or_else(|| "https://huggingface.co".to_owned());
        Self {
            endpoint: endpoint.trim_end_matches('/').to_owned(),
            cache: path(&["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"]).unwrap_or(root.join("hub")),
            token,
            offline: ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"].into_iter().find(|name| is_on(name)),
            symlinks: !is_on("HF_HUB_DISABLE_SYMLINKS"),
            progress: !is_on("HF_HUB_DISABLE_PROGRESS_BARS"),
            metadata_timeout: seconds("HF_HUB_ETAG_TIMEOUT", 10),
            download_timeout: seconds("HF_HUB_DOWNLOAD_TIMEOUT", 30),
        }
    }
}

/// The first of these variables that is set and not empty.
fn text(names: &[&str]) -> Option<String> {
    names.iter().find_map(|name| env::var(name).ok().filter(|value| !value.is_empty()))
}

/// A leading `~` is expanded, as it is in Python: no shell reads a Dockerfile's `ENV`.
fn path(names: &[&str]) -> Option<PathBuf> {
    let given = names.iter().find_map(|name| env::var_os(name).filter(|value| !value.is_empty()))?;
    let given = PathBuf::from(given);
    Some(given.strip_prefix("~").map_or(given.clone(), |rest| home().join(rest)))
}

fn home() -> PathBuf {
    env::home_dir().unwrap_or_default()
}

fn is_on(name: &str) -> bool {
    text(&[name]).is_some_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_ascii_lowercase()))
}

fn seconds(name: &str, default: u32) -> Duration {
    let given = text(&[name]).and_then(|value| value.parse().ok()).filter(|&seconds| seconds > 0);
    Duration::from_secs(given.unwrap_or(default).into())
}
