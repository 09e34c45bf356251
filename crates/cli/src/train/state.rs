//! What `zero train` saves beside the engine's state, and how a resumed run is compared with it.
//!
//! The place in the data is not here: it follows from the step, the global batch, the seed and the file.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use zero_models::Recipe;
use zero_partition::{Checkpoint, Comm, agree};

use super::args::Inherited;
use super::start::{fingerprint, gather, off_the_clock};
use super::{Args, Fed, Inputs};
use crate::status::refuse;

/// Config keys that change what the remaining steps do.
const TRAINING_KEYS: [&str; 4] = ["optimizer.", "scheduler.", "gradient_clipping", "fp16."];

#[derive(Serialize, Deserialize)]
pub struct State {
    pub recipe: Recipe,
    /// The model's name on the Hub, or its folder.
    pub model_name: String,
    pub model_folder: String,
    pub(super) inherited: Inherited,
    /// The fingerprints of the files that samples are made from, by what they are.
    files: BTreeMap<String, String>,
    shuffled: bool,
    seq_len: usize,
    pub(super) fed: Fed,
    pub(super) skipped: u64,
}

impl State {
    /// Collective: the state of a run before its first step.
    pub(super) fn new(args: &Args, comm: &Comm, inputs: &Inputs) -> Result<Self> {
        let flags = [
            ("--save-every", format!("{:?}", args.save_every)),
            ("--max-time", format!("{:?}", args.max_time)),
        ];
        agree(comm, flags.map(|(flag, value)| (flag.to_owned(), value)).into())?;

        let folder = inputs.llama.folder();
        let paths = [
            ("the data file", vec![args.data.clone()]),
            ("the tokenizer or its chat template", inputs.data.sources().to_vec()),
        ];
        // The ranks have already found that their files are alike.
        let paths: Vec<_> = paths.into_iter().filter(|_| comm.rank() == 0).collect();
        let files: BTreeMap<_, _> = off_the_clock(comm, "fingerprinting the data", move || {
            let named = |(name, paths): (&str, Vec<PathBuf>)| Ok((name.to_owned(), fingerprint(&paths)?));
            paths.into_iter().map(named).collect()
        })?;
        Ok(Self {
            recipe: inputs.llama.recipe(),
            model_name: inputs.model_name.clone(),
            model_folder: std::path::absolute(folder)?.display().to_string(),
            inherited: Inherited {
                global_batch: inputs.batch.global(),
                micro_batch: inputs.batch.micro(),
                seed: args.seed(),
            },
            files: gather(comm, "sharing the data's fingerprint", &files)?.swap_remove(0),
            shuffled: !args.no_shuffle,
            seq_len: inputs.seq_len,
            fed: Fed::default(),
            skipped: 0,
        })
    }

    /// The state that `checkpoint` was saved with.
    pub fn of(checkpoint: &Checkpoint) -> Result<Self> {
        match Self::deserialize(checkpoint.state()) {
            Ok(state) => Ok(state),
            Err(cause) => refuse!("{} was not saved by `zero train`: {cause}", checkpoint.path().display()),
        }
    }

    /// Goes on counting from `saved`, unless this run is not its continuation. The rank that `warns` names the
    /// changes that are allowed.
    pub(super) fn take_up(
        &mut self,
        saved: Self,
        checkpoint: &Checkpoint,
        inputs: &Inputs,
        warns: bool,
    ) -> Result<()> {
        let (path, step) = (checkpoint.path().display(), checkpoint.step());
        if let Some(change) = self.forbidden_change(&saved) {
            refuse!("cannot resume from {path}: {change}; undo that, or start a new run in another --out");
        }
        if step > inputs.steps {
            refuse!("{path} is past this run's last step, {}; pass --steps {step} or more", inputs.steps);
        }
        if warns {
            let (now, before) = (inputs.config.entries(), checkpoint.config());
            let before = before.map(|(key, value)| (key.to_owned(), value.to_owned()));
            for change in changes(&saved.settings(before), &self.settings(now)) {
                tracing::warn!("{change}, so the run will differ from an unbroken one");
            }
        }
        (self.fed, self.skipped) = (saved.fed, saved.skipped);
        Ok(())
    }

    fn forbidden_change(&self, saved: &Self) -> Option<String> {
        if self.recipe.has_adapter() != saved.recipe.has_adapter() {
            let [before, now] = [saved, self]
                .map(|state| if state.recipe.has_adapter() { "an adapter" } else { "every weight" });
            return Some(format!("it trained {before}, but this run trains {now}"));
        }
        let order = |state: &Self| {
            let facts = [
                ("--seed", state.inherited.seed.to_string()),
                ("--no-shuffle", (!state.shuffled).to_string()),
            ];
            facts.map(|(flag, value)| (flag.to_owned(), value)).into()
        };
        let file = self.files.iter().find(|(name, found)| saved.files.get(*name) != Some(found));
        (changes(&saved.recipe.settings(), &self.recipe.settings()).into_iter().next())
            .or(file.map(|(name, _)| {
                format!("{name} has changed, so the run would not go on with the same samples")
            }))
            .or(changes(&order(saved), &order(self)).into_iter().next())
    }

    fn settings(&self, config: impl IntoIterator<Item = (String, String)>) -> BTreeMap<String, String> {
        let keys =
            config.into_iter().filter(|(key, _)| TRAINING_KEYS.iter().any(|start| key.starts_with(start)));
        let flags = [("--seq-len", self.seq_len), ("the micro-batch", self.inherited.micro_batch)];
        let flags = flags.map(|(name, value)| (name.to_owned(), value.to_string()));
        keys.map(|(key, value)| (format!("`{key}`"), value)).chain(flags).collect()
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
