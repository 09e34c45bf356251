//! From the settings that were given to the ones in force: defaults, and the rules that span several keys.

use super::keys::*;
use super::setting::Setting;
use super::walk::Settings;
use super::{ConfigError, Notice};

/// The Hugging Face Trainer's learning rate, for an `"auto"` that the caller does not fill.
const AUTO_LR: f64 = 5e-5;

/// Whether the scheduler in `given`, if `key` is a scheduler's parameter, reads it.
pub(super) fn is_read(given: &Settings, key: &str) -> bool {
    let reads = |&(name, params): &(&'static str, &[&str])| {
        given.get(SCHEDULER) == Some(&Setting::Word(name)) && params.contains(&key)
    };
    !key.starts_with("scheduler.params.") || SCHEDULER_PARAMS.iter().any(reads)
}

/// Settles what a file's sections imply by being there or not, before the caller fills anything.
pub(super) fn complete_sections(given: &mut Settings, notices: &mut Vec<Notice>) -> Result<(), ConfigError> {
    let has = |section: &str| given.keys().any(|key| key.starts_with(section));
    if has("scheduler.") && !matches!(given.get(SCHEDULER), Some(Setting::Word(_))) {
        return Err(ConfigError::Missing { key: SCHEDULER, advice: "name a scheduler, such as WarmupLR" });
    }
    if !has("optimizer.") {
        given.insert(LR, Setting::Auto);
    }
    let unread = given.keys().filter(|key| !is_read(given, key));
    notices.extend(
        unread.map(|key| Notice { key: (*key).to_owned(), reason: "this scheduler does not read it" }),
    );
    Ok(())
}

/// The value of every key that is in force.
#[derive(Clone, Debug)]
pub(super) struct Resolved(pub(super) Settings);

impl Resolved {
    pub(super) fn new(given: &Settings) -> Result<Self, ConfigError> {
        let stated = |key| given.get(key).copied().filter(|setting| *setting != Setting::Auto);
        let is_auto = |key| given.get(key) == Some(&Setting::Auto);
        let rows = HONOURED.iter().filter(|row| is_read(given, row.0));
        let mut all =
            Self(rows.filter_map(|&(key, _, default)| Some((key, stated(key).or(default)?))).collect());

        if is_auto(LR) {
            all.0.insert(LR, Setting::Number(AUTO_LR));
        }
        if is_auto(WARMUP_STEPS) {
            all.0.insert(WARMUP_STEPS, Setting::Count(1));
        }
        if is_read(given, MAX_LR) && stated(MAX_LR).is_none() {
            // Left out, WarmupDecayLR's peak is a constant in DeepSpeed, whatever the optimizer's rate.
            let constant = all.word(SCHEDULER) == Some("WarmupDecayLR") && !is_auto(MAX_LR);
            all.0.insert(MAX_LR, Setting::Number(if constant { 1e-3 } else { all.number(LR) }));
        }
        if all.word(OPTIMIZER) == Some("AdamW") {
            all.0.insert(ADAM_W_MODE, Setting::Flag(true));
        }
        if all.flag(TORCH_ADAM) && all.flag(ADAM_W_MODE) && !given.contains_key(WEIGHT_DECAY) {
            // The key selects PyTorch's AdamW, and with it that class's default.
            all.0.insert(WEIGHT_DECAY, Setting::Number(0.01));
        }
        if stated(GLOBAL_BATCH).or(stated(MICRO_BATCH)).is_none()
            && (is_auto(GLOBAL_BATCH) || is_auto(MICRO_BATCH))
        {
            all.0.insert(MICRO_BATCH, Setting::Count(1));
        }
        for [device, path, _] in [OFFLOAD_PARAM, OFFLOAD_OPTIMIZER] {
            if all.word(device) == Some("nvme") && stated(path).is_none() {
                return Err(ConfigError::Missing { key: path, advice: "name a folder on a fast local disk" });
            }
        }
        all.check_precision()?;
        Ok(all)
    }

    fn check_precision(&mut self) -> Result<(), ConfigError> {
        if !self.flag(FP16) {
            self.0.retain(|key, _| *key == FP16 || !key.starts_with("fp16."));
        } else if self.flag(BF16) {
            return Err(ConfigError::Conflict { first: FP16.to_owned(), second: BF16.to_owned() });
        } else if self.number(LOSS_SCALE) == 0.0
            && let Some(key) = [SCALE_WINDOW, MIN_SCALE].into_iter().find(|key| self.count(key) == 0)
        {
            let expected = "1 or more when the loss scale is dynamic".to_owned();
            return Err(ConfigError::Invalid { key: key.to_owned(), found: "0".to_owned(), expected });
        }
        Ok(())
    }

    pub(super) fn flag(&self, key: &str) -> bool {
        self.0.get(key) == Some(&Setting::Flag(true))
    }

    pub(super) fn word(&self, key: &str) -> Option<&'static str> {
        if let Some(Setting::Word(word)) = self.0.get(key) { Some(word) } else { None }
    }

    pub(super) fn optional_count(&self, key: &str) -> Option<usize> {
        if let Some(Setting::Count(count)) = self.0.get(key) { Some(*count) } else { None }
    }

    pub(super) fn count(&self, key: &str) -> usize {
        self.optional_count(key).expect("the table gives this key a default count")
    }

    pub(super) fn number(&self, key: &str) -> f64 {
        let Some(Setting::Number(number)) = self.0.get(key) else {
            unreachable!("`{key}` has a default number")
        };
        *number
    }

    pub(super) fn pair(&self, key: &str) -> (f64, f64) {
        let Some(&Setting::Pair(first, second)) = self.0.get(key) else {
            unreachable!("`{key}` has a default pair")
        };
        (first, second)
    }
}
