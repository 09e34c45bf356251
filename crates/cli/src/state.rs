//! What `zero train` saves beside the engine's state.
//!
//! The place in the data is not here: it follows from the step, the global batch, the seed and the files.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use zero_data::Additions;
use zero_models::{Llama, Recipe};
use zero_partition::Checkpoint;
use zero_run::Fed;

use crate::sequences::Sequences;
use crate::status::refuse;

/// In `final/`: how it was trained.
const SETTINGS: &str = "training_settings.json";
/// In the folder of a run from `zero import`: its config and its adapter, which stand in for missing flags.
pub const IMPORTED_CONFIG: &str = "ds_config.json";
pub const IMPORTED_ADAPTER: &str = "adapter";

/// The fields with a default are those that the first release did not save.
#[derive(Serialize, Deserialize)]
pub struct State {
    pub recipe: Recipe,
    /// The model's name on the Hub, or its folder.
    pub model_name: String,
    pub model_folder: String,
    pub inherited: Inherited,
    /// The fingerprints of the files that samples are made from, by what they are.
    pub files: BTreeMap<String, String>,
    pub shuffled: bool,
    pub seq_len: usize,
    #[serde(default)]
    pub sequences: Sequences,
    /// What decides the order of the sums over tokens, where the ranks do.
    #[serde(default)]
    pub token_layout: Option<BTreeMap<String, String>>,
    pub fed: Fed,
    pub skipped: u64,
    /// The last step that `zero train` took.
    #[serde(default)]
    pub step: u64,
    /// Whether the last step, or the evaluation after it, showed signs of divergence.
    #[serde(default)]
    pub is_suspect: bool,
    /// The fingerprint of the files from which the weights that train were first read.
    #[serde(default)]
    pub first_weights: Option<String>,
    #[serde(default)]
    pub no_decay: Vec<String>,
    #[serde(default)]
    pub additions: Additions,
    #[serde(default)]
    pub imported: Option<Imported>,
    /// The rest of [`SETTINGS`], for people to read.
    #[serde(default)]
    pub settings: Value,
}

/// What a resumed run takes from its checkpoint where the flags and the config leave it open.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Inherited {
    pub global_batch: usize,
    pub micro_batch: usize,
    pub seed: u64,
    #[serde(default)]
    pub keep_best: bool,
}

/// What `zero import` knows of the run that DeepSpeed saved.
#[derive(Clone, Serialize, Deserialize)]
pub struct Imported {
    pub global_batch: usize,
    pub micro_batch: usize,
    pub skipped: u64,
    /// False if it trained an adapter whose settings, which DeepSpeed does not save, were not given.
    pub knows_adapter: bool,
    pub groups: Vec<ParamGroup>,
}

/// Parameters that DeepSpeed's optimizer treated otherwise than the config says.
#[derive(Clone, Serialize, Deserialize)]
pub struct ParamGroup {
    pub params: Vec<String>,
    pub lr: Option<f64>,
    pub weight_decay: Option<f64>,
}

impl State {
    /// The state of a run that DeepSpeed saved. The first resume tells it the data.
    pub fn imported(llama: &Llama, model_name: &str, imported: Imported) -> Result<Self> {
        let Imported { global_batch, micro_batch, skipped, .. } = imported;
        let inherited = Inherited { global_batch, micro_batch, seed: 0, keep_best: false };
        Ok(Self { skipped, imported: Some(imported), ..Self::of_model(llama, model_name, inherited)? })
    }

    /// The state of a run before its first step, with nothing yet of its data.
    pub fn of_model(llama: &Llama, model_name: &str, inherited: Inherited) -> Result<Self> {
        Ok(Self {
            recipe: llama.recipe(),
            model_name: model_name.to_owned(),
            model_folder: std::path::absolute(llama.folder())?.display().to_string(),
            inherited,
            files: BTreeMap::new(),
            shuffled: true,
            seq_len: 0,
            sequences: Sequences::default(),
            token_layout: None,
            fed: Fed::default(),
            skipped: 0,
            step: 0,
            is_suspect: false,
            first_weights: None,
            no_decay: Vec::new(),
            additions: Additions::default(),
            imported: None,
            settings: Value::Null,
        })
    }

    /// The state that `checkpoint` was saved with.
    pub fn of(checkpoint: &Checkpoint) -> Result<Self> {
        match Self::deserialize(checkpoint.state()) {
            Ok(state) => Ok(state),
            Err(cause) => refuse!("{} was not saved by `zero train`: {cause}", checkpoint.path().display()),
        }
    }

    /// What `zero import` left as `name` in the run's folder, `out`. If that cannot be told, reading it will say why.
    pub fn imported_file(&self, out: &Path, name: &str) -> Option<PathBuf> {
        Some(out.join(name)).filter(|path| self.imported.is_some() && path.try_exists().unwrap_or(true))
    }

    /// Whether `zero import` wrote it, and no step has been taken since.
    pub fn is_new_import(&self) -> bool {
        self.imported.is_some() && self.step == 0
    }

    /// Whether the recipe is all there.
    pub fn knows_adapter(&self) -> bool {
        !self.is_new_import() || self.imported.as_ref().is_some_and(|imported| imported.knows_adapter)
    }

    /// Fails if the checkpoint does not say what its weights mean.
    pub fn check_exportable(&self) -> Result<()> {
        if !self.knows_adapter() {
            refuse!(
                "DeepSpeed did not save the adapter's settings; give them to `zero import`, or resume the run with \
                 them for a step"
            );
        }
        Ok(())
    }

    /// Records how the weights in `folder` were trained, if that is known.
    pub fn write_beside(&self, folder: &Path) -> Result<()> {
        let Some(settings) = self.settings.as_object() else { return Ok(()) };
        let mut record = json!({
            "model": self.model_name,
            "step": self.step,
            "skipped_steps": self.skipped,
            "tokens": self.fed.tokens(),
            "seed": self.inherited.seed,
            "shuffle": self.shuffled,
            "seq_len": self.seq_len,
            "pack": self.sequences.pack,
            "batch_tokens": self.sequences.batch_tokens,
            "no_decay": self.no_decay,
        });
        settings.iter().for_each(|(key, value)| record[key] = value.clone());
        let path = folder.join(SETTINGS);
        fs::write(&path, format!("{record:#}\n")).with_context(|| format!("cannot write {}", path.display()))
    }
}

/// The settings that differ, in words.
pub fn changes(before: &BTreeMap<String, String>, now: &BTreeMap<String, String>) -> Vec<String> {
    let change = |name: &String| {
        let [before, now] = [before, now].map(|all| all.get(name).map_or("not set", String::as_str));
        (before != now).then(|| format!("{name} was {before} and is now {now}"))
    };
    before.keys().chain(now.keys()).collect::<BTreeSet<_>>().into_iter().filter_map(change).collect()
}
