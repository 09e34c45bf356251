//! A config as it resolves, for people and programs to read.

use serde_json::{Map, Value, json};

use super::keys::*;
use super::resolve::is_read;
use super::setting::Setting;
use super::{Config, ConfigError};

impl Config {
    /// Sentences on what the config means where its author may expect otherwise: a missing ZeRO stage or precision,
    /// and a switch that is on only because Python takes its value as true.
    ///
    /// ```
    /// let config: zero_partition::Config = "{bf16: {enabled: true}}".parse()?;
    /// assert!(config.remarks()[0].contains("ZeRO stage 0"));
    /// # Ok::<(), zero_partition::config::ConfigError>(())
    /// ```
    pub fn remarks(&self) -> Vec<String> {
        let is_open =
            |key| !self.history.preset && self.given.get(key).is_none_or(|set| *set == Setting::Auto);
        let defaults = [
            (
                is_open(STAGE),
                "no `zero_optimization.stage` means ZeRO stage 0: every rank holds all the weights",
            ),
            (is_open(FP16) && is_open(BF16), "no `bf16` or `fp16` is enabled, which means fp32"),
        ];
        let defaults = defaults.into_iter().filter(|row| row.0).map(|row| row.1.to_owned());
        let switches = self.texts.iter().filter(|(key, _)| self.resolved.flag(key));
        let switches = switches
            .map(|(key, value)| format!("`{key}` is {value}, which is read as true, as in DeepSpeed"));
        defaults.chain(switches).collect()
    }

    /// The keys that still wait for a value that only a run has, each with what it waits for.
    pub fn left_to_the_run(&self) -> Vec<(&'static str, &'static str)> {
        let is_auto = |key: &&str| self.given.get(key) == Some(&Setting::Auto);
        let is_unset = |key: &&str| is_read(&self.given, key) && !self.resolved.0.contains_key(key);
        let sizes = [REDUCE_BUCKET, PREFETCH, PARAM_PERSISTENCE].into_iter().filter(is_auto);
        let cycle = [CYCLE_FIRST_STEPS].into_iter().filter(|key| is_auto(key) && is_read(&self.given, key));
        let warmup = self.history.warmup_ratio.map(|_| WARMUP_STEPS).filter(|key| is_read(&self.given, key));
        let steps = [TOTAL_STEPS].into_iter().filter(is_unset).chain(cycle).chain(warmup);
        let no_batch = [GLOBAL_BATCH, MICRO_BATCH].iter().all(is_unset);
        let batch =
            [GLOBAL_BATCH, MICRO_BATCH, ACCUMULATION].into_iter().filter(|key| no_batch && is_unset(key));
        (batch.map(|key| (key, "the run's batch size")))
            .chain(sizes.map(|key| (documented_name(key), "the model's hidden size")))
            .chain(steps.map(|key| (key, "the run's number of steps")))
            .collect()
    }

    /// Every key in force on `data_ranks` data-parallel ranks, under DeepSpeed's names, with no `"auto"` and no
    /// default left out. A key that is [left to the run](Self::left_to_the_run) is null. A null reads as left out,
    /// not as `"auto"`, so this is a report, and may train differently if it is used as a config.
    ///
    /// ```
    /// let config: zero_partition::Config = "{train_batch_size: 8, zero_optimization: true}".parse()?;
    /// let json = config.to_json(2)?;
    /// assert_eq!(json["train_micro_batch_size_per_gpu"], 4);
    /// assert_eq!(json["zero_optimization"]["stage"], 1);
    /// # Ok::<(), zero_partition::config::ConfigError>(())
    /// ```
    ///
    /// # Errors
    /// If the batch sizes do not multiply out.
    pub fn to_json(&self, data_ranks: usize) -> Result<Value, ConfigError> {
        let (mut settings, open) = (self.resolved.0.clone(), self.left_to_the_run());
        match self.batch(data_ranks) {
            Ok(batch) => {
                let sizes = [batch.global(), batch.micro(), batch.accumulation()].map(Setting::Count);
                settings.extend([GLOBAL_BATCH, MICRO_BATCH, ACCUMULATION].into_iter().zip(sizes));
            }
            Err(ConfigError::Missing { .. }) => {}
            Err(error) => return Err(error),
        }
        let mut root = Value::Object(Map::new());
        for &(key, ..) in HONOURED {
            let name = documented_name(key);
            let value = match settings.get(key) {
                _ if open.iter().any(|row| row.0 == name) => Value::Null,
                None | Some(Setting::Auto) => continue,
                Some(Setting::Flag(flag)) => json!(flag),
                Some(Setting::Count(count)) => json!(count),
                Some(Setting::Number(number)) => json!(number),
                Some(Setting::Pair(first, second)) => json!([first, second]),
                Some(Setting::Word(word)) => json!(word),
                Some(Setting::Text) => json!(self.texts[key]),
            };
            *name.split('.').fold(&mut root, |section, part| &mut section[part]) = value;
        }
        Ok(root)
    }
}
