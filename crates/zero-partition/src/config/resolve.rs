//! From the settings that were given to the ones in force: defaults, and the rules that span several keys.

use super::ConfigError;
use super::keys::*;
use super::setting::Setting;
use super::walk::Settings;

/// The Hugging Face Trainer's learning rate, for an `"auto"` that the caller does not fill.
const AUTO_LR: f64 = 5e-5;
/// PyTorch's ratio of a cycle's highest rate to its first, for an `"auto"` `cycle_min_lr`.
const AUTO_CYCLE_RATIO: f64 = 25.0;

/// The optimizer or scheduler that `key` is a parameter of: `Some(None)` if `given` has no scheduler.
fn owner(given: &Settings, key: &str) -> Option<Option<&'static str>> {
    let name = |key| if let Some(&Setting::Word(name)) = given.get(key) { Some(name) } else { None };
    match key.split_once(".params.")?.0 {
        "optimizer" => Some(name(OPTIMIZER).or(Some("AdamW"))),
        _ => Some(name(SCHEDULER)),
    }
}

/// Why `key` has no effect, if it is a parameter that the optimizer or scheduler in `given` does not read.
pub(super) fn why_unread(given: &Settings, key: &str) -> Option<String> {
    let Some(name) = owner(given, key)? else { return Some("there is no scheduler".to_owned()) };
    if CYCLED_BETAS.contains(&key) && given.get(OPTIMIZER) == Some(&Setting::Word("SGD")) {
        return Some("SGD has no betas to cycle".to_owned());
    }
    let reads = PARAMS.iter().any(|row| row.0 == name && row.1.contains(&key));
    (!reads).then(|| format!("{name} does not read it"))
}

pub(super) fn is_read(given: &Settings, key: &str) -> bool {
    why_unread(given, key).is_none()
}

/// Settles what a file's sections imply by being there or not, before the caller fills anything.
pub(super) fn complete_sections(given: &mut Settings) -> Result<(), ConfigError> {
    let has = |section: &str| given.keys().any(|key| key.starts_with(section));
    if has("scheduler.") && !given.contains_key(SCHEDULER) {
        return Err(ConfigError::Missing { key: SCHEDULER, advice: "name a scheduler, such as WarmupLR" });
    }
    if !has("optimizer.") {
        given.insert(LR, Setting::Auto);
    }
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
        if all.word(OPTIMIZER) == Some("Muon") {
            all.complete_muon(given)?;
        }
        all.complete_scheduler(given)?;
        if all.flag(TORCH_ADAM) && all.decouples_decay() && !given.contains_key(WEIGHT_DECAY) {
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
        all.check_nesterov()?;
        all.check_precision()?;
        Ok(all)
    }

    /// DeepSpeed's defaults for Muon. `lr` is the rate that schedules speak of, to which the other two keep their ratios.
    fn complete_muon(&mut self, given: &Settings) -> Result<(), ConfigError> {
        let lr = given.contains_key(LR).then(|| self.number(LR));
        let defaults = [
            (MUON_LR, Setting::Number(lr.unwrap_or(0.02))),
            (ADAM_LR, Setting::Number(lr.unwrap_or(3e-4))),
            (MOMENTUM, Setting::Number(0.95)),
            (BETAS, Setting::Pair(0.9, 0.95)),
            (EPS, Setting::Number(1e-10)),
        ];
        self.0.extend(
            defaults
                .into_iter()
                .filter(|(key, _)| given.get(key).is_none_or(|&value| value == Setting::Auto)),
        );
        let highest = self.number(MUON_LR).max(self.number(ADAM_LR));
        self.0.insert(LR, Setting::Number(lr.filter(|&lr| lr > 0.0).unwrap_or(highest)));
        if self.number(MOMENTUM) >= 1.0 {
            let (found, expected) = (self.number(MOMENTUM).to_string(), "below 1 for Muon".to_owned());
            return Err(ConfigError::Invalid { key: MOMENTUM.to_owned(), found, expected });
        }
        Ok(())
    }

    /// The scheduler's parameters whose default, or whose `"auto"`, follows from others.
    fn complete_scheduler(&mut self, given: &Settings) -> Result<(), ConfigError> {
        let is_auto = |key| is_read(given, key) && given.get(key) == Some(&Setting::Auto);
        let lr = Setting::Number(self.number(LR));
        self.0.extend(SCHEDULED_LRS.into_iter().filter(|&key| is_auto(key)).map(|key| (key, lr)));
        if is_auto(WARMUP_STEPS) {
            self.0.insert(WARMUP_STEPS, Setting::Count(1));
        }
        match self.word(SCHEDULER) {
            Some("WarmupLR") => _ = self.0.entry(MAX_LR).or_insert(lr),
            // Left out, this one's peak is a constant in DeepSpeed, whatever the optimizer's rate.
            Some("WarmupDecayLR") => _ = self.0.entry(MAX_LR).or_insert(Setting::Number(1e-3)),
            Some("linear" | "cosine" | "constant_with_warmup")
                if is_auto(WARMUP_STEPS) || !given.contains_key(WARMUP_STEPS) =>
            {
                self.0.insert(WARMUP_STEPS, Setting::Count(0));
            }
            Some("OneCycle") => {
                if let Some(key) =
                    [CYCLE_MIN_LR, CYCLE_MAX_LR].into_iter().find(|key| !given.contains_key(key))
                {
                    return Err(ConfigError::Missing {
                        key,
                        advice: "OneCycle needs a rate or \"auto\" for it",
                    });
                }
                let lowest = self.number(CYCLE_MAX_LR) / AUTO_CYCLE_RATIO;
                self.0.entry(CYCLE_MIN_LR).or_insert(Setting::Number(lowest));
            }
            _ => {}
        }
        Ok(())
    }

    pub(super) fn decouples_decay(&self) -> bool {
        self.word(OPTIMIZER) == Some("AdamW") || self.flag(ADAM_W_MODE)
    }

    fn check_nesterov(&self) -> Result<(), ConfigError> {
        if self.flag(NESTEROV) && (self.number(MOMENTUM) == 0.0 || self.number(DAMPENING) > 0.0) {
            let expected = "false unless `momentum` is above 0 and `dampening` is 0".to_owned();
            return Err(ConfigError::Invalid {
                key: NESTEROV.to_owned(),
                found: "true".to_owned(),
                expected,
            });
        }
        Ok(())
    }

    fn check_precision(&self) -> Result<(), ConfigError> {
        if self.flag(FP16) && self.flag(BF16) {
            return Err(ConfigError::Conflict { first: FP16.to_owned(), second: BF16.to_owned() });
        } else if self.flag(FP16)
            && self.number(LOSS_SCALE) == 0.0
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
