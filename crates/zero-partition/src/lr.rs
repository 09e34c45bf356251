//! The learning rate of each step, as DeepSpeed's schedulers give it inside an engine.

use std::f64::consts::PI;

use crate::config::{AfterWarmup, Config, ConfigError, Warmup};

/// A pure function of the number of updates, so a skipped step does not advance it and it has no state to save.
#[derive(Clone, Debug)]
pub(crate) struct Schedule {
    warmup: Option<Warmup>,
    optimizer_lr: f64,
}

impl Schedule {
    /// Fails if the schedule decays and its length is not known.
    pub(crate) fn new(config: &Config) -> Result<Self, ConfigError> {
        Ok(Self { warmup: config.warmup()?, optimizer_lr: config.optimizer().lr() })
    }

    /// The rate for the next update of a parameter group whose own rate is `base_lr`.
    pub(crate) fn lr(&self, base_lr: f64, updates_done: u64) -> f64 {
        let Some(Warmup { steps, linear, then }) = self.warmup else { return base_lr };
        // DeepSpeed's counter starts at -1 and advances after the optimizer, so the first rate is used twice.
        let at = updates_done.saturating_sub(1) as f64;
        let steps = steps.max(2) as f64;
        let rising = (at < steps).then(|| if linear { at / steps } else { (at + 1.0).ln() / steps.ln() });
        let decay_steps = |total: usize| (total as f64 - steps).max(1.0);
        // Stated rates are those of the optimizer's own group; other groups keep their ratio to it.
        let group = if self.optimizer_lr > 0.0 { base_lr / self.optimizer_lr } else { 1.0 };
        let between = |low: f64, high: f64, share: f64| low + (high - low) * share;
        match then {
            AfterWarmup::Hold { min_lr, max_lr } => group * between(min_lr, max_lr, rising.unwrap_or(1.0)),
            AfterWarmup::Decay { min_lr, max_lr, total } => {
                let falling = ((total as f64 - at) / decay_steps(total)).max(0.0);
                group * between(min_lr, max_lr, rising.unwrap_or(falling))
            }
            AfterWarmup::Cosine { .. } if updates_done == 0 => 0.0,
            AfterWarmup::Cosine { first_ratio, last_ratio, total } => {
                let progress = ((at - steps + 1.0) / decay_steps(total)).min(1.0);
                let falling = between(last_ratio, 1.0, (1.0 + (PI * progress).cos()) / 2.0);
                base_lr * rising.map_or(falling, |share| between(first_ratio, 1.0, share))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::config::Fill;
    use crate::config::tests::cases;

    #[test]
    fn warm_ups_match_deepspeed_and_groups_keep_their_ratio() {
        let mut checked = 0;
        for case in cases("lr.json") {
            if !case["scheduler"]["type"].as_str().unwrap().starts_with("Warmup") {
                continue;
            }
            let config =
                Config::from_json(json!({"optimizer": case["optimizer"], "scheduler": case["scheduler"]}));
            let config = config.unwrap();
            let (schedule, base) = (Schedule::new(&config).unwrap(), config.optimizer().lr());
            for (done, want) in (0..).zip(case["lr"].as_array().unwrap()) {
                let want = want.as_f64().unwrap();
                for ratio in [1.0, 0.25] {
                    let got = schedule.lr(base * ratio, done);
                    assert!(
                        (got - want * ratio).abs() <= 1e-12,
                        "{}: update {done}: {got}",
                        case["scheduler"]
                    );
                }
            }
            checked += 1;
        }
        assert!(checked >= 3);
    }

    #[test]
    fn without_a_scheduler_the_rate_is_constant() {
        assert_eq!(Schedule::new(&Config::default()).unwrap().lr(0.3, 17), 0.3);
    }

    #[test]
    fn a_decay_needs_its_length() {
        let params = json!({"total_num_steps": "auto", "warmup_max_lr": "auto", "warmup_num_steps": 2});
        let config =
            Config::from_json(json!({"scheduler": {"type": "WarmupDecayLR", "params": params}})).unwrap();
        assert!(Schedule::new(&config).unwrap_err().to_string().contains("total_num_steps"));
        let schedule = Schedule::new(&config.fill(&Fill::new().steps(10).lr(0.5)).unwrap()).unwrap();
        assert_eq!([3, 7, 11].map(|done| schedule.lr(0.5, done)), [0.5, 0.25, 0.0]);
    }
}
