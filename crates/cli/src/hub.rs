//! Models from the Hugging Face Hub, kept in the cache that its other clients use.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::Duration;
use std::{env, thread};

use anyhow::{Context, Result, anyhow};
use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::{HFClient, HFError, HFRepositorySync, HFResult, RepoTypeModel};
use indicatif::{ProgressBar, ProgressStyle};
use serde::{Deserialize, Serialize};
use zero_models::LlamaConfig;
use zero_models::files::{self, COMPANIONS, CONFIG, TOKENIZER, WEIGHT_INDEX, WEIGHTS};

use crate::status::{bad_input, refuse};

/// How long the Hub may be silent when the cache could serve instead, and when it could not.
const PATIENCE_WITH_CACHE: Duration = Duration::from_secs(10);
const PATIENCE: Duration = Duration::from_secs(300);

/// One commit of a model, and those of its files that training uses.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Snapshot {
    commit: String,
    files: Vec<String>,
}

/// How much of a model is wanted.
#[derive(Clone, Copy, PartialEq)]
enum Part {
    Config,
    Whole,
}

/// A model's repository, and its folder in this machine's cache.
pub struct Repository {
    id: String,
    folder: PathBuf,
    offline: bool,
    client: Option<HFRepositorySync<RepoTypeModel>>,
}

/// The Hub's name for `--model`, or `None` if that is a folder.
pub fn id_of(model: &Path, revision: Option<&str>) -> Result<Option<String>> {
    let id = model.to_str().filter(|name| !model.exists() && is_id(name)).map(str::to_owned);
    if id.is_none() && !model.is_dir() {
        refuse!("--model {} is neither a folder nor a name on the Hub, such as owner/model", model.display());
    }
    if id.is_none() && revision.is_some() {
        refuse!("--revision is for models on the Hub, but {} is a folder", model.display());
    }
    Ok(id)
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
    pub fn new(id: &str) -> Self {
        let is_on = |value: String| ["1", "on", "yes", "true"].contains(&value.to_ascii_lowercase().as_str());
        let folder = hf_hub::resolve_cache_dir().join(format!("models--{}", id.replace('/', "--")));
        Self { id: id.to_owned(), folder, offline: env::var("HF_HUB_OFFLINE").is_ok_and(is_on), client: None }
    }

    /// Finds the commit that `revision` names now and fetches it. If the Hub is not to be reached, the answer
    /// is the cache's.
    pub fn pin(&mut self, revision: &str) -> Result<Snapshot> {
        self.pin_part(revision, Part::Whole)
    }

    /// A folder with the `config.json` that [`pin`](Self::pin) would find. Nothing else is downloaded.
    pub fn fetch_config(&mut self, revision: &str) -> Result<PathBuf> {
        self.pin_part(revision, Part::Config).map(|snapshot| self.snapshot_folder(&snapshot.commit))
    }

    fn pin_part(&mut self, revision: &str, part: Part) -> Result<Snapshot> {
        if !revision.split('/').all(is_word) {
            refuse!("{revision:?} is not the name of a branch, a tag or a commit");
        }
        let cached = self.cached(revision, part);
        // A commit never changes, but another client may have cached it without its tokenizer.
        let is_final = |cached: &Snapshot| {
            cached.commit == revision
                && (part == Part::Config || cached.files.iter().any(|name| name == TOKENIZER))
        };
        if let Some(cached) = cached.clone().filter(|cached| self.offline || is_final(cached)) {
            return Ok(cached);
        }
        let (client, asked) = (self.client()?, revision.to_owned());
        let patience = if cached.is_some() { PATIENCE_WITH_CACHE } else { PATIENCE };
        let info = match (request(patience, move |_| client.info().revision(asked).send()), cached) {
            (Ok(info), _) => info,
            (Err(error), None) => return Err(self.explain(error)),
            (Err(error), Some(cached)) => {
                tracing::warn!(
                    "using the cached copy of {}, because the Hub did not serve it: {error}",
                    self.id
                );
                return Ok(cached);
            }
        };
        let commit =
            info.sha.filter(|commit| is_word(commit)).context("the Hub named no commit for the model")?;
        let listed: Vec<_> = info.siblings.into_iter().flatten().map(|file| file.rfilename).collect();
        let is_listed = |name: &&str| listed.iter().any(|file| file == name);
        let Some(weights) =
            [WEIGHTS, WEIGHT_INDEX].into_iter().find(is_listed).filter(|_| is_listed(&CONFIG))
        else {
            refuse!("{} does not have both {CONFIG} and weights in the safetensors format", self.id);
        };

        // The settings come first, so that an unsupported model is refused before its weights are fetched.
        let mut snapshot = Snapshot { commit, files: vec![CONFIG.to_owned()] };
        let folder = self.fetch(&snapshot)?;
        LlamaConfig::read(&folder).map_err(bad_input)?;
        if part == Part::Config {
            // Offline runs must still find an older commit that is whole.
            if self.cached(revision, Part::Whole).is_none() {
                self.remember(revision, &snapshot.commit);
            }
            return Ok(snapshot);
        }
        snapshot
            .files
            .extend(COMPANIONS.iter().copied().filter(is_listed).chain([weights]).map(str::to_owned));
        self.fetch(&snapshot)?;
        snapshot.files.extend(files::weight_names(&folder).map_err(bad_input)?);
        self.fetch(&snapshot)?;
        self.remember(revision, &snapshot.commit);
        Ok(snapshot)
    }

    /// The snapshot's folder, after downloading what the cache lacks. Ranks that share a cache take turns, and
    /// all but the first find nothing left to do.
    pub fn fetch(&mut self, snapshot: &Snapshot) -> Result<PathBuf> {
        let folder = self.snapshot_folder(&snapshot.commit);
        let missing = || snapshot.files.iter().filter(|name| !folder.join(name).exists());
        // Checked before locking, so that a complete cache may be read-only.
        if missing().next().is_some() {
            let client = self.client()?;
            let _turn = lock(&self.folder)
                .with_context(|| format!("cannot write to {}; set HF_HOME", self.folder.display()))?;
            for name in missing() {
                tracing::info!("downloading {name} of {}", self.id);
                let (client, name, commit) = (client.clone(), name.clone(), snapshot.commit.clone());
                request(PATIENCE, move |watch| {
                    client.download_file().filename(name).revision(commit).progress(watch).send()
                })
                .map_err(|error| self.explain(error))?;
            }
        }
        Ok(folder)
    }

    fn snapshot_folder(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    /// What the cache holds for `revision`, if that includes all of `part`.
    fn cached(&self, revision: &str, part: Part) -> Option<Snapshot> {
        let named = fs::read_to_string(self.folder.join("refs").join(revision));
        let commit = named.as_deref().unwrap_or(revision).trim().to_owned();
        let folder = self.snapshot_folder(&commit);
        let is_there = |name: &str| folder.join(name).exists();
        let mut names = if part == Part::Whole { files::weight_names(&folder).ok()? } else { Vec::new() };
        names.push(CONFIG.to_owned());
        names.extend(
            COMPANIONS
                .iter()
                .chain([&WEIGHT_INDEX])
                .filter(|name| is_there(name))
                .map(|name| name.to_string()),
        );
        names.iter().all(|name| is_there(name)).then_some(Snapshot { commit, files: names })
    }

    /// Records what `revision` named, for runs that cannot ask the Hub.
    fn remember(&self, revision: &str, commit: &str) {
        let path = self.folder.join("refs").join(revision);
        if revision == commit || fs::read_to_string(&path).is_ok_and(|known| known == commit) {
            return;
        }
        let written =
            path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| fs::write(&path, commit));
        if let Err(error) = written {
            tracing::warn!(
                "cannot write {}, so offline runs will not find this model: {error}",
                path.display()
            );
        }
    }

    fn client(&mut self) -> Result<HFRepositorySync<RepoTypeModel>> {
        if self.offline {
            let (id, folder) = (&self.id, self.folder.display());
            refuse!(
                "{id} is neither a folder nor complete in the cache ({folder}), and HF_HUB_OFFLINE is set"
            );
        }
        let client = match self.client.take() {
            Some(client) => client,
            None => {
                let (owner, name) = hf_hub::split_id(&self.id);
                let client = HFClient::builder().retry_max_attempts(3).build_sync();
                client.context("cannot set up a connection to the Hub")?.model(owner, name)
            }
        };
        Ok(self.client.insert(client).clone())
    }

    fn explain(&self, error: HFError) -> anyhow::Error {
        let id = &self.id;
        match error {
            // The Hub does not say whether a repository is absent or private.
            HFError::RepoNotFound { .. } | HFError::AuthRequired { .. } | HFError::Forbidden { .. } => {
                bad_input(anyhow!(
                    "{id} is neither a folder nor a model that the Hub will serve ({error}); check the name and the \
                 revision, and set HF_TOKEN for a private or gated model"
                ))
            }
            HFError::RevisionNotFound { revision, .. } => bad_input(anyhow!(
                "the Hub does not have {id} at {revision}; check the name and the revision"
            )),
            HFError::EntryNotFound { .. } => bad_input(error),
            _ => anyhow!("{id} is not a folder, and cannot be downloaded from the Hub: {error}"),
        }
    }
}

fn lock(folder: &Path) -> std::io::Result<File> {
    fs::create_dir_all(folder)?;
    let file = File::create(folder.join(".zero.lock"))?;
    file.lock()?;
    Ok(file)
}

/// Shows a download's progress, and tells [`request`] that it is alive.
struct Watch {
    bar: ProgressBar,
    alive: Sender<()>,
}

impl ProgressHandler for Watch {
    fn on_progress(&self, event: &ProgressEvent) {
        // The receiver is gone only if it gave up.
        let _ = self.alive.send(());
        match event {
            ProgressEvent::Download(DownloadEvent::Start { total_bytes, .. }) => {
                self.bar.set_length(*total_bytes)
            }
            ProgressEvent::Download(DownloadEvent::AggregateProgress { bytes_completed, .. }) => {
                self.bar.set_position(*bytes_completed);
            }
            ProgressEvent::Download(DownloadEvent::Progress { files }) => {
                files.iter().for_each(|file| self.bar.set_position(file.bytes_completed));
            }
            _ => {}
        }
    }
}

/// Runs `call`, and gives up once it has shown no progress for `patience`: the client itself would wait for ever.
fn request<T: Send + 'static>(
    patience: Duration,
    call: impl FnOnce(Watch) -> HFResult<T> + Send + 'static,
) -> HFResult<T> {
    let style = ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes}, {bytes_per_sec}, {eta} left");
    let bar = ProgressBar::no_length().with_style(style.expect("the template is valid"));
    let (alive, signs) = mpsc::channel();
    let watch = Watch { bar: bar.clone(), alive: alive.clone() };
    let worker = thread::spawn(move || {
        // Held to the end, whenever the call drops its own.
        let _alive = alive;
        call(watch)
    });
    let silence = std::iter::repeat_with(|| signs.recv_timeout(patience)).find_map(Result::err);
    bar.finish_and_clear();
    if silence == Some(RecvTimeoutError::Timeout) && !worker.is_finished() {
        return Err(HFError::Other(format!("no answer for {} seconds", patience.as_secs())));
    }
    worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
