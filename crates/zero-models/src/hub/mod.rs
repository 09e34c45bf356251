//! Models from the Hugging Face Hub, kept in the cache that its other clients use.
//!
//! The `HF_*` variables work as they do for `huggingface_hub`. The requests are made here over plain HTTPS, because
//! `hf-hub` neither checks what it receives nor resumes.
//!
//! ```no_run
//! use zero_models::Llama;
//! use zero_models::hub::{Part, Repository};
//!
//! let folder = Repository::new("HuggingFaceTB/SmolLM2-135M")?.fetch_part("main", Part::Whole)?;
//! let llama = Llama::open(folder)?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod blob;
mod cache;
mod client;
mod error;
mod settings;

use std::path::{Path, PathBuf};

use indicatif::{ProgressBar, ProgressStyle};
use serde::{Deserialize, Serialize};

use self::cache::{Cache, Listing};
use self::client::{ATTEMPTS, Client, Failure};
pub use self::error::Error;
use self::settings::Settings;
use crate::config::LlamaConfig;
use crate::files::{self, CHAT_TEMPLATE, CONFIG, TOKENIZER, TOKENIZER_CONFIG, WEIGHT_INDEX, WEIGHTS};

type Result<T, E = Error> = std::result::Result<T, E>;

/// One commit of a model, and those of its files that training uses.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Snapshot {
    commit: String,
    files: Vec<String>,
}

/// How much of a model is wanted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Part {
    /// Only `config.json`.
    Config,
    /// All but the weights.
    Tokenizer,
    /// All that training uses.
    Whole,
}

/// A model's repository, and its folder in this machine's cache.
pub struct Repository {
    id: String,
    settings: Settings,
    cache: Cache,
}

/// Whether `name` has the form `owner/model`.
pub fn is_id(name: &str) -> bool {
    name.split_once('/').is_some_and(|(owner, model)| is_word(owner) && is_word(model))
}

/// Whether `word` is safe as one component of a path or an address.
fn is_word(word: &str) -> bool {
    word.starts_with(|c: char| c.is_ascii_alphanumeric())
        && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

impl Repository {
    /// The repository of the model `id`. No request is made yet.
    ///
    /// # Errors
    /// Unless `id` has the form `owner/model`.
    pub fn new(id: &str) -> Result<Self> {
        if !is_id(id) {
            return Err(Error::Name(id.to_owned()));
        }
        let settings = Settings::from_env();
        Ok(Self { id: id.to_owned(), cache: Cache::new(&settings, id), settings })
    }

    /// A folder with `part` of the commit that `revision` names now. If the Hub is not to be reached, the answer is
    /// the cache's.
    ///
    /// # Errors
    /// If neither has the files, or the model is not supported.
    pub fn fetch_part(&self, revision: &str, part: Part) -> Result<PathBuf> {
        self.pin_part(revision, part).map(|snapshot| self.cache.snapshot(&snapshot.commit))
    }

    /// Fetches the whole model, and returns what other ranks need to [`fetch`](Self::fetch) the same commit.
    ///
    /// # Errors
    /// As [`fetch_part`](Self::fetch_part).
    pub fn pin(&self, revision: &str) -> Result<Snapshot> {
        self.pin_part(revision, Part::Whole)
    }

    /// The snapshot's folder, after downloading what the cache lacks. Of the ranks that share a cache, one
    /// downloads each file.
    ///
    /// # Errors
    /// If a file is neither in the cache nor to be had from the Hub.
    pub fn fetch(&self, snapshot: &Snapshot) -> Result<PathBuf> {
        let Snapshot { commit, files } = snapshot;
        let listing = self.cache.listing(commit);
        if let Some(lacking) = self.first_lacking(commit, files, listing.as_ref()) {
            let client = self.client(lacking)?;
            let mut listing = match listing {
                Some(listing) => listing,
                None => files.iter().map(|name| (name.clone(), None)).collect(),
            };
            self.download(&client, commit, files, &mut listing)?;
        }
        Ok(self.cache.snapshot(commit))
    }

    fn pin_part(&self, revision: &str, part: Part) -> Result<Snapshot> {
        if !revision.split('/').all(is_word) {
            return Err(Error::Revision(revision.to_owned()));
        }
        let cached = self.cached(revision, part);
        // A commit never changes, but only its listing shows that the cache has all of it.
        let is_final = self.cache.listing(revision).is_some();
        let client = match &cached {
            Ok(cached) if is_final || self.settings.offline.is_some() => {
                return Ok(self.rely_on(cached, part));
            }
            Ok(_) => Client::new(&self.settings, &self.id),
            Err(lacking) => self.client(lacking)?,
        };
        let (commit, names) = match (client.list(revision, if cached.is_ok() { 1 } else { ATTEMPTS }), cached)
        {
            (Ok(listed), _) => listed,
            (Err(failure), Err(_)) => return Err(self.explain(failure, &format!("revision {revision}"))),
            (Err(failure), Ok(cached)) => {
                let id = &self.id;
                tracing::warn!("using the cached copy of {id}, because the Hub did not serve it: {failure}");
                return Ok(self.rely_on(&cached, part));
            }
        };
        if !is_word(&commit) {
            return Err(Error::NoCommit(self.id.clone()));
        }
        let mut known = self.cache.listing(&commit).unwrap_or_default();
        let mut listing: Listing =
            names.into_iter().map(|name| (name.clone(), known.remove(&name).flatten())).collect();
        let is_listed = |name| listing.contains_key(name);
        if !is_listed(CONFIG) || !is_listed(WEIGHTS) && !is_listed(WEIGHT_INDEX) {
            return Err(Error::NoWeights(self.id.clone()));
        }

        // The settings come first, so that an unsupported model is refused before its weights are fetched.
        let (folder, mut files) = (self.cache.snapshot(&commit), wanted(&listing, part));
        self.download(&client, &commit, &files[..1], &mut listing)?;
        LlamaConfig::read(&folder)?;
        self.download(&client, &commit, &files[1..], &mut listing)?;
        if files.iter().any(|name| name == WEIGHT_INDEX) {
            let shards = files::weight_names(&folder)?;
            self.download(&client, &commit, &shards, &mut listing)?;
            files.extend(shards);
        }
        // After a part, offline runs must still find an older commit that is whole.
        if (part == Part::Whole || self.cached(revision, Part::Whole).is_err())
            && let Err(error) = self.cache.set_commit(revision, &commit)
        {
            let folder = self.cache.folder().display();
            tracing::warn!("cannot write to {folder}, so offline runs will not find this model: {error}");
        }
        Ok(Snapshot { commit, files })
    }

    /// What the cache holds for `revision`, or else the first file of `part` that is missing or damaged.
    fn cached(&self, revision: &str, part: Part) -> Result<Snapshot, String> {
        let commit = self.cache.commit_of(revision);
        let (folder, listing) = (self.cache.snapshot(&commit), self.cache.listing(&commit));
        let present = || {
            let companions = files::companions(&folder).map_err(|_| "a tokenizer file")?;
            let weights = [WEIGHTS, WEIGHT_INDEX].into_iter().filter(|name| folder.join(name).exists());
            let names = companions.into_iter().chain(weights.map(str::to_owned));
            Ok::<_, String>(names.map(|name| (name, None)).collect())
        };
        let mut files = wanted(&listing.clone().map_or_else(present, Ok)?, part);
        if files.iter().any(|name| name == WEIGHT_INDEX) {
            files.extend(files::weight_names(&folder).map_err(|_| WEIGHT_INDEX)?);
        }
        match self.first_lacking(&commit, &files, listing.as_ref()) {
            Some(name) => Err(name.to_owned()),
            None => Ok(Snapshot { commit, files }),
        }
    }

    fn first_lacking<'n>(
        &self,
        commit: &str,
        names: &'n [String],
        listing: Option<&Listing>,
    ) -> Option<&'n str> {
        let known = |name: &str| listing?.get(name)?.as_ref();
        names.iter().map(String::as_str).find(|name| !self.cache.holds(commit, name, known(name)))
    }

    /// Trusts the cache, and says so where that may not be all that the commit has.
    fn rely_on(&self, cached: &Snapshot, part: Part) -> Snapshot {
        let Snapshot { commit, files } = cached;
        let is_unknown =
            |name: &&str| !files.iter().any(|file| file == name) && !self.cache.is_noted_absent(commit, name);
        let unknown: Vec<_> =
            [TOKENIZER, TOKENIZER_CONFIG, CHAT_TEMPLATE].into_iter().filter(is_unknown).collect();
        if part != Part::Config && !unknown.is_empty() && self.cache.listing(commit).is_none() {
            tracing::warn!(
                "the cache has no {} for {}, and does not say whether the Hub has; one run with a connection settles it",
                unknown.join(" or "),
                self.id
            );
        }
        cached.clone()
    }

    /// Makes the cache hold these files as the Hub describes them, and adds the descriptions to `listing`.
    fn download(
        &self,
        client: &Client<'_>,
        commit: &str,
        names: &[String],
        listing: &mut Listing,
    ) -> Result<()> {
        for name in names {
            let explain = |failure| self.explain(failure, name);
            let known = listing.get(name).cloned().flatten();
            if known.is_some() && self.cache.holds(commit, name, known.as_ref()) {
                continue;
            }
            let blob = client.describe(commit, name).map_err(explain)?;
            listing.insert(name.clone(), Some(blob.clone()));
            // Before the file, so that a run that is cut short records what it did not fetch.
            let recorded = self.cache.set_listing(commit, listing);
            // A cache that is whole may be read-only.
            if self.cache.holds(commit, name, Some(&blob)) {
                continue;
            }
            recorded.map_err(|error| explain(error.into()))?;
            if self.cache.snapshot(commit).join(name).exists() {
                tracing::warn!("the cached {name} of {} is not the Hub's, and will be replaced", self.id);
            }
            let complete = |partial: &Path| {
                tracing::info!("downloading {name} of {}", self.id);
                client.download(commit, name, &blob, partial, &self.progress_bar(blob.size))
            };
            self.cache.add(commit, name, &blob, complete).map_err(explain)?;
        }
        Ok(())
    }

    fn progress_bar(&self, size: u64) -> ProgressBar {
        let style =
            ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes}, {bytes_per_sec}, {eta} left");
        let bar = if self.settings.progress { ProgressBar::new(size) } else { ProgressBar::hidden() };
        bar.with_style(style.expect("the template is valid"))
    }

    /// A client with which to fetch the file that is `lacking`.
    fn client(&self, lacking: &str) -> Result<Client<'_>> {
        if let Some(variable) = self.settings.offline {
            let (id, cache, lacking) = (self.id.clone(), self.cache.folder().to_owned(), lacking.to_owned());
            return Err(Error::Offline { id, cache, lacking, variable });
        }
        Ok(Client::new(&self.settings, &self.id))
    }

    fn explain(&self, failure: Failure, asked: &str) -> Error {
        let (id, asked) = (self.id.clone(), asked.to_owned());
        match failure {
            Failure::Refused(cause) => Error::Refused { id, asked, cause },
            Failure::Disk(cause) => Error::Cache { asked, cache: self.cache.folder().to_owned(), cause },
            _ => Error::Download { id, asked, cause: failure.to_string() },
        }
    }
}

/// The files of `part`, with the config first, but for the shards that an index names.
fn wanted(listing: &Listing, part: Part) -> Vec<String> {
    let companions = listing.keys().filter(|name| part != Part::Config && files::is_companion(name));
    let is_split = listing.contains_key(WEIGHT_INDEX) && !listing.contains_key(WEIGHTS);
    let weights = (part == Part::Whole).then_some(if is_split { WEIGHT_INDEX } else { WEIGHTS });
    [CONFIG].into_iter().chain(companions.map(String::as_str)).chain(weights).map(str::to_owned).collect()
}
