//! How a resumed run is compared with the one that was saved.

use std::collections::BTreeMap;

use anyhow::Result;
use zero_partition::Checkpoint;

use super::inputs::Inputs;
use crate::data;
use crate::state::{State, changes};
use crate::status::refuse;

/// Config keys that change what the remaining steps do.
const TRAINING_KEYS: [&str; 4] = ["optimizer.", "scheduler.", "gradient_clipping", "fp16."];

impl State {
    /// Goes on counting from `saved`, unless this run is not its continuation. Returns a warning for each change that
    /// is allowed.
    pub(super) fn take_up(
        &mut self,
        saved: Self,
        checkpoint: &Checkpoint,
        inputs: &Inputs,
    ) -> Result<Vec<String>> {
        let (path, step) = (checkpoint.path().display(), checkpoint.step());
        if let Some(change) = self.model_change(&saved).or_else(|| self.data_change(&saved)) {
            refuse!("cannot resume from {path}: {change}; undo that, or start a new run in another --out");
        }
        if step > inputs.steps {
            refuse!("{path} is past this run's last step, {}; pass --steps {step} or more", inputs.steps);
        }

        let mut before = training_keys(checkpoint.config().map(|(key, value)| (key.into(), value.into())));
        let mut now = training_keys(inputs.config.entries());
        if !saved.is_new_import() {
            before.extend(saved.flags());
            now.extend(self.flags());
        }
        if let Some(layout) = &saved.token_layout {
            // Without --pack on both sides, that flag's own warning is enough.
            for (name, value) in
                self.token_layout.iter().flatten().filter(|(name, _)| layout.contains_key(*name))
            {
                before.insert(name.clone(), layout[name].clone());
                now.insert(name.clone(), value.clone());
            }
        }
        let mut changes = changes(&before, &now);
        let is_first_release = saved.is_first_release();
        if is_first_release && inputs.data.may_differ_from_release() && step < inputs.steps {
            changes.push(
                "an earlier version saved this run, and may have made other tokens or labels of the same samples \
                 (`zero data` shows today's)"
                    .into(),
            );
        }
        let mut warnings: Vec<_> = changes
            .iter()
            .map(|change| format!("{change}, so the run will differ from an unbroken one"))
            .collect();

        if self.may_start_elsewhere(&saved) {
            let flag = if self.recipe.has_adapter() { "the adapter" } else { "--model" };
            let has = if is_first_release { "may not have" } else { "does not have" };
            warnings.push(format!(
                "{flag} {has} the weights that this run started from; its weights are ignored, and those of {path} \
                 train on. To train it instead, start a new run in another --out"
            ));
            self.first_weights = saved.first_weights.or(self.first_weights.take());
            if !self.recipe.has_adapter() {
                self.model_name = saved.model_name;
            }
        }
        (self.step, self.fed, self.skipped, self.imported) = (step, saved.fed, saved.skipped, saved.imported);
        self.is_suspect = saved.is_suspect;
        Ok(warnings)
    }

    fn is_first_release(&self) -> bool {
        self.first_weights.is_none() && self.imported.is_none()
    }

    fn model_change(&self, saved: &Self) -> Option<String> {
        if !saved.knows_adapter() {
            return match self.recipe.has_adapter() {
                true => changes(&saved.recipe.base().settings(), &self.recipe.base().settings())
                    .into_iter()
                    .next(),
                false => {
                    Some("it trained an adapter, but neither --lora nor --adapter gives its settings".into())
                }
            };
        }
        if self.recipe.has_adapter() != saved.recipe.has_adapter() {
            let [before, now] = [saved, self]
                .map(|state| if state.recipe.has_adapter() { "an adapter" } else { "every weight" });
            return Some(format!("it trained {before}, but this run trains {now}"));
        }
        changes(&saved.recipe.settings(), &self.recipe.settings()).into_iter().next()
    }

    fn data_change(&self, saved: &Self) -> Option<String> {
        if saved.is_new_import() {
            let by_tokens = self.sequences.batch_tokens;
            return by_tokens
                .map(|_| "its steps had a number of samples, but --batch-tokens is given".into());
        }
        let order = |state: &Self| {
            // Steps that are filled by tokens depend on where samples are cut.
            let [_, batch_tokens, _] = state.sequences.named();
            let cut = state.sequences.batch_tokens.map_or(0, |_| state.seq_len);
            named([
                batch_tokens,
                ("--seq-len", cut.to_string()),
                ("--seed", state.inherited.seed.to_string()),
                ("--no-shuffle", (!state.shuffled).to_string()),
            ])
        };
        // The first release ignored fields that must now be dropped by name, so dropping them changes nothing.
        let only_drops = |columns: &str| columns.split(',').all(|pair| pair.ends_with('='));
        let mut files = self.files.clone();
        files.retain(|name, value| !(saved.is_first_release() && name == "--columns" && only_drops(value)));
        data::change(&saved.files, &files).or(changes(&order(saved), &order(self)).into_iter().next())
    }

    /// Whether the weights that train were given other first values than in the `saved` run. Frozen ones are the
    /// checkpoint's to compare.
    fn may_start_elsewhere(&self, saved: &Self) -> bool {
        match &saved.first_weights {
            Some(_) => saved.first_weights != self.first_weights,
            None => {
                saved.imported.is_none() && !self.recipe.has_adapter() && saved.model_name != self.model_name
            }
        }
    }

    fn flags(&self) -> BTreeMap<String, String> {
        let no_decay = if self.no_decay.is_empty() { "not set".into() } else { self.no_decay.join(",") };
        let [pack, _, mlp_tile] = self.sequences.named();
        named([
            pack,
            mlp_tile,
            ("--seq-len", self.seq_len.to_string()),
            ("the micro-batch", self.inherited.micro_batch.to_string()),
            ("--no-decay", no_decay),
        ])
    }
}

fn named<const N: usize>(settings: [(&str, String); N]) -> BTreeMap<String, String> {
    settings.map(|(name, value)| (name.to_owned(), value)).into()
}

fn training_keys(config: impl IntoIterator<Item = (String, String)>) -> BTreeMap<String, String> {
    let keys = config.into_iter().filter(|(key, _)| TRAINING_KEYS.iter().any(|start| key.starts_with(start)));
    keys.map(|(key, value)| (format!("`{key}`"), value)).collect()
}
