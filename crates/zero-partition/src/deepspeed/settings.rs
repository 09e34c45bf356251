//! The config and the parameter groups under which a run goes on as it was.

use std::path::Path;

use serde_json::{Value, json};

use super::progress::trainer_scheduler;
use super::{ZeroCheckpoint, refusal};
use crate::config::{Config, read_json};
use crate::error::Result;
use crate::lr::Schedule;

/// Parameters that trained with another rate or weight decay than the config's.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct SavedGroup {
    /// Their names.
    pub params: Vec<String>,
    /// The value for [`Group::lr`](crate::Group::lr), if it differs.
    pub lr: Option<f64>,
    /// The value for [`Group::weight_decay`](crate::Group::weight_decay), if it differs.
    pub weight_decay: Option<f64>,
}

impl ZeroCheckpoint {
    /// A config under which the run goes on as it was, on any number of ranks: the file at `original`, or else the
    /// config in the checkpoint, with what the saved state adds to it.
    ///
    /// The state gives the batch, the precision and the optimizer's settings, also if the program made the optimizer.
    /// A checkpoint of Hugging Face's Trainer gives its scheduler. What cannot be known gets a warning.
    ///
    /// # Errors
    /// If `original` cannot be read, or the run used something that a [`Config`] refuses.
    pub fn ds_config(&self, original: Option<&Path>) -> Result<Value> {
        let given = original.map(read_json).transpose()?.or(self.progress.ds_config.clone());
        if given.is_none() {
            tracing::warn!(
                "the checkpoint does not hold its config; give the original for its scheduler and clipping"
            );
        }
        let mut json = given.unwrap_or(json!({}));
        let stated = Config::from_json(json.clone())?;
        stated.check_optimizer()?;
        self.complete_batch(&mut json, &stated)?;
        let mut implied = self.progress.implied.clone();
        if json.get("bfloat16").is_some() {
            implied["bfloat16"] = implied["bf16"].take();
        }
        complete(&mut json, &implied);
        self.complete_optimizer(&mut json, &stated)?;
        if json["scheduler"].is_null() {
            match trainer_scheduler(&self.tag.path.join("..")) {
                Some(scheduler) => complete(&mut json, &json!({"scheduler": scheduler})),
                None if self.progress.has_scheduler => {
                    tracing::warn!(
                        "the run's scheduler is not in its config; add one, or the rate will be constant"
                    );
                }
                None => {}
            }
        }
        Config::from_json(json.clone())?;
        Ok(json)
    }

    /// Fixes the global batch, and leaves the accumulation to the ranks.
    fn complete_batch(&self, json: &mut Value, stated: &Config) -> Result<()> {
        let (steps, ranks) = (self.progress.steps, self.data_ranks(stated));
        let stated = stated.batch(ranks).ok();
        let counted = self.progress.samples.filter(|&samples| samples > 0 && samples.is_multiple_of(steps));
        let is_stated = json["train_batch_size"].is_number()
            || (json["train_micro_batch_size_per_gpu"].is_number()
                && json["gradient_accumulation_steps"] != "auto");
        let global = match (stated.filter(|_| is_stated), counted) {
            (Some(batch), _) => batch.global() as u64,
            (None, Some(samples)) => samples / steps,
            (None, None) => {
                return Err(refusal(self.path(), "its batch size is unknown; give a config that states it"));
            }
        };
        json["train_batch_size"] = global.into();
        json["train_micro_batch_size_per_gpu"] = stated.map_or(1, |batch| batch.micro()).into();
        json["gradient_accumulation_steps"] = "auto".into();
        Ok(())
    }

    /// The saved optimizer's settings are those in force, whatever the config says.
    fn complete_optimizer(&self, json: &mut Value, stated: &Config) -> Result<()> {
        let groups = &self.progress.groups;
        let Some(first) = groups.first() else { return Ok(()) };
        if json["optimizer"]["type"].is_null() {
            json["optimizer"]["type"] = match (first["eps"].is_null(), first["betas"].is_null()) {
                (false, _) if first["decoupled_weight_decay"] == false => {
                    json["optimizer"]["params"]["adam_w_mode"] = false.into();
                    "Adam"
                }
                (false, _) => "AdamW",
                (true, false) => "Lion",
                (true, true) => "SGD",
            }
            .into();
        }
        let is_scheduled = !json["scheduler"].is_null();
        let params = &mut json["optimizer"]["params"];
        for key in
            ["betas", "eps", "bias_correction", "momentum", "dampening", "nesterov", "amsgrad", "maximize"]
        {
            if groups.iter().any(|group| group[key] != first[key]) {
                let problem =
                    format!("its parameter groups differ in `{key}`, but only the rate and the decay may");
                return Err(refusal(self.path(), problem + "; start a new run from the model's weights"));
            }
            let is_off = ["amsgrad", "maximize"].contains(&key) && first[key] == false;
            if !first[key].is_null() && !is_off {
                params[key] = first[key].clone();
            }
        }
        // The config keeps a value that some group has, so that the groups mean the same under the original.
        let mut choose = |key: &str, stated: f64, saved: Vec<f64>| {
            let is_kept = params[key].is_number() && saved.contains(&stated);
            saved.first().filter(|_| !is_kept).inspect(|&&value| params[key] = value.into());
        };
        let decays = groups.iter().filter_map(|group| group["weight_decay"].as_f64());
        choose("weight_decay", stated.optimizer().weight_decay(), decays.collect());
        let current = |group: &Value| group["lr"].as_f64().filter(|_| !is_scheduled);
        let rates = groups.iter().filter_map(|group| group["initial_lr"].as_f64().or(current(group)));
        choose("lr", stated.optimizer().lr(), rates.collect());
        Ok(())
    }

    /// The optimizer's groups that differ from `config`, to be declared with [`Setup::group`](crate::Setup::group).
    /// It warns if `config` would give the next step another rate than DeepSpeed had set.
    pub fn groups(&self, config: &Config) -> Vec<SavedGroup> {
        let (groups, optimizer) = (&self.progress.groups, config.optimizer());
        let is_near = |left: f64, right: f64| (left - right).abs() <= 1e-9 * right.abs();
        let rates = || groups.iter().filter_map(|group| group["lr"].as_f64());
        let next =
            Schedule::new(config).ok().map(|schedule| schedule.lr(optimizer.lr(), self.progress.updates));
        let agreed = next.filter(|&next| rates().any(|rate| is_near(rate, next)));
        if let (Some(next), None, Some(saved)) = (next, agreed, rates().next()) {
            tracing::warn!("DeepSpeed's next learning rate was {saved:.3e}, but this config's is {next:.3e}");
        }
        let reference = agreed.or(rates().next()).filter(|&rate| rate > 0.0);

        let differing = |group: &Value| {
            let scaled = || Some(optimizer.lr() * group["lr"].as_f64()? / reference?);
            let lr = group["initial_lr"].as_f64().or_else(scaled).filter(|&lr| !is_near(lr, optimizer.lr()));
            let weight_decay =
                group["weight_decay"].as_f64().filter(|&decay| decay != optimizer.weight_decay());
            let flat_groups = lr.or(weight_decay).and(group["params"].as_array())?;
            let members =
                self.layout.saved.iter().filter(|(_, saved)| flat_groups.contains(&saved.group.into()));
            Some(SavedGroup { params: members.map(|(name, _)| name.clone()).collect(), lr, weight_decay })
        };
        groups.iter().filter_map(differing).collect()
    }
}

/// Gives `json` the values of `more` where its own are missing or `"auto"`.
fn complete(json: &mut Value, more: &Value) {
    for (key, value) in more.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null()) {
        if value.is_object() && (json[key].is_object() || json[key].is_null()) {
            complete(&mut json[key], value);
        } else if json[key].is_null() || json[key] == "auto" {
            json[key] = value.clone();
        }
    }
}
