//! The learning rate of each step, as DeepSpeed's schedulers give it inside an engine.

use std::f64::consts::PI;

use crate::config::{AfterWarmup, Config, ConfigError, Cycle, Decay, Scheduler, Warmup};

/// OneCycle's second beta, whatever the optimizer's.
const CYCLE_BETA2: f64 = 0.99;
/// OneCycle's decay raises the first beta without bound, and at 1 Adam would divide by zero.
const LARGEST_BETA1: f64 = 0.9999;

/// A pure function of the number of updates, so a skipped step does not advance it and it has no state to save.
#[derive(Clone, Debug)]
pub(crate) struct Schedule {
    scheduler: Scheduler,
    optimizer_lr: f64,
}

impl Schedule {
    /// Fails if the schedule decays and its length is not known.
    pub(crate) fn new(config: &Config) -> Result<Self, ConfigError> {
        Ok(Self { scheduler: config.scheduler()?, optimizer_lr: config.optimizer().lr() })
    }

    /// The rate for the next update of a parameter group whose own rate is `base_lr`.
    pub(crate) fn lr(&self, base_lr: f64, updates_done: u64) -> f64 {
        // Stated rates are those of the optimizer's own group; other groups keep their ratio to it.
        let group = if self.optimizer_lr > 0.0 { base_lr / self.optimizer_lr } else { 1.0 };
        match self.scheduler {
            Scheduler::Constant => base_lr,
            Scheduler::Warmup(warmup) => warmup.lr(base_lr, group, updates_done),
            Scheduler::OneCycle(cycle) => {
                let [low, high] = cycle.lr;
                group
                    * match cycle.phase(updates_done) {
                        Phase::Height(height) => between(low, high, height),
                        Phase::Decay(intervals) => low / (1.0 + cycle.lr_decay * intervals),
                    }
            }
            Scheduler::RangeTest { min_lr, step_size, step_rate, staircase } => {
                let intervals = updates_done as f64 / step_size as f64;
                group * min_lr * (1.0 + step_rate * if staircase { intervals.floor() } else { intervals })
            }
            Scheduler::Transformers { warmup, decay } => {
                let (at, warmup) = (updates_done as f64, warmup as f64);
                let progress = |total: usize| ((at - warmup) / (total as f64 - warmup).max(1.0)).min(1.0);
                base_lr
                    * match decay {
                        _ if at < warmup => at / warmup,
                        Decay::None => 1.0,
                        Decay::Linear { total } if at >= total as f64 => 0.0,
                        Decay::Linear { total } => 1.0 - progress(total),
                        Decay::Cosine { total } => (1.0 + (PI * progress(total)).cos()) / 2.0,
                    }
            }
        }
    }

    /// The betas for the next update, if the schedule sets them in place of the optimizer's.
    pub(crate) fn betas(&self, updates_done: u64) -> Option<(f64, f64)> {
        let Scheduler::OneCycle(cycle) = self.scheduler else { return None };
        let [low, high] = cycle.momentum?;
        let beta1 = match cycle.phase(updates_done) {
            // DeepSpeed starts from the wrong end for one step.
            _ if updates_done == 0 => low,
            Phase::Height(height) => between(high, low, height),
            Phase::Decay(intervals) => {
                (high * (1.0 + cycle.momentum_decay * intervals)).min(LARGEST_BETA1.max(high))
            }
        };
        Some((beta1, CYCLE_BETA2))
    }
}

fn between(from: f64, to: f64, share: f64) -> f64 {
    from + (to - from) * share
}

enum Phase {
    /// In the cycle: 0 at its ends and 1 at its peak.
    Height(f64),
    /// After it, by this many of `decay_step_size`.
    Decay(f64),
}

impl Cycle {
    fn phase(&self, updates_done: u64) -> Phase {
        let (at, [up, down]) = (updates_done as f64, self.steps);
        let past = at - (up + down);
        if past >= 0.0 {
            return Phase::Decay(if self.decay_steps > 0.0 { past / self.decay_steps } else { 0.0 });
        }
        let (climbed, steps, stairs) =
            if at <= up { (at, up, self.stairs[0]) } else { (-past, down, self.stairs[1]) };
        Phase::Height(if stairs > 0.0 {
            (climbed * stairs / steps).floor() / stairs
        } else {
            climbed / steps
        })
    }
}

impl Warmup {
    fn lr(self, base_lr: f64, group: f64, updates_done: u64) -> f64 {
        let Self { steps, linear, then } = self;
        // DeepSpeed's counter starts at -1 and advances after the optimizer, so the first rate is used twice.
        let at = updates_done.saturating_sub(1) as f64;
        let steps = steps.max(2) as f64;
        let rising = (at < steps).then(|| if linear { at / steps } else { (at + 1.0).ln() / steps.ln() });
        let decay_steps = |total: usize| (total as f64 - steps).max(1.0);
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
    fn schedules_match_deepspeed_and_groups_keep_their_ratio() {
        for case in cases("lr.json") {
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
                let (first, second) = schedule.betas(done).unwrap_or((0.9, 0.999));
                for (got, name, unscheduled) in [(first, "beta1", 0.9), (second, "beta2", 0.999)] {
                    let want = case[name][done as usize].as_f64().unwrap_or(unscheduled);
                    assert!((got - want).abs() <= 1e-12, "{}: {name} {done}: {got}", case["scheduler"]);
                }
            }
        }
    }

    #[test]
    fn a_scheduler_that_the_caller_names_follows_the_rate_and_the_run() {
        let schedule = |name| {
            Schedule::new(&Config::default().fill(&Fill::new().lr(25.0).steps(8).scheduler(name)).unwrap())
                .unwrap()
        };
        let rates = |name| [0, 4, 6, 9].map(|done| schedule(name).lr(25.0, done));
        assert_eq!(rates("onecycle"), [1.0, 25.0, 13.0, 1.0]);
        assert_eq!(rates("WarmupLR"), [0.0, 25.0, 25.0, 25.0]);
        assert_eq!(rates("WarmupDecayLR")[2..], [12.5, 0.0]);
        assert_eq!(rates("LRRangeTest")[0], 25.0);
    }

    #[test]
    fn a_growing_beta_stays_below_one() {
        let params = json!({"cycle_min_lr": 0, "cycle_max_lr": 1, "decay_step_size": 1, "decay_mom_rate": 1});
        let config = Config::from_json(json!({"scheduler": {"type": "OneCycle", "params": params}})).unwrap();
        assert_eq!(Schedule::new(&config).unwrap().betas(5000), Some((LARGEST_BETA1, CYCLE_BETA2)));
    }

    /// The rates of the first updates, under an optimizer whose rate is 1.
    fn rates<const N: usize>(name: &str, params: serde_json::Value) -> [f64; N] {
        let json = json!({"optimizer": {"params": {"lr": 1}}, "scheduler": {"type": name, "params": params}});
        let schedule = Schedule::new(&Config::from_json(json).unwrap()).unwrap();
        std::array::from_fn(|done| schedule.lr(1.0, done as u64))
    }

    #[test]
    fn a_decay_no_longer_than_its_warm_up_ends_at_once() {
        for (total, cosine_end) in [(0, 0.25), (4, 0.25), (6, 0.625)] {
            let params = json!({"total_num_steps": total, "warmup_num_steps": 4, "warmup_type": "linear",
                                "warmup_max_lr": 1, "cos_min_ratio": 0.25});
            let rising = [0.0, 0.0, 0.25, 0.5, 0.75];
            let falling = if total == 6 { [1.0, 0.5, 0.0, 0.0] } else { [0.0; 4] };
            assert_eq!(rates::<9>("WarmupDecayLR", params.clone())[..], [&rising[..], &falling].concat());
            let falling = [cosine_end, 0.25, 0.25, 0.25];
            assert_eq!(rates::<9>("WarmupCosineLR", params)[..], [&rising[..], &falling].concat());
        }
    }

    #[test]
    fn the_schedules_of_transformers_rise_from_zero_and_start_at_once_without_a_warm_up() {
        let params = json!({"warmup_num_steps": 2, "total_num_steps": 4});
        assert_eq!(rates("linear", params.clone()), [0.0, 0.5, 1.0, 0.5, 0.0, 0.0]);
        assert_eq!(rates("cosine", params.clone()), [0.0, 0.5, 1.0, 0.5, 0.0, 0.0]);
        assert_eq!(rates("constant_with_warmup", params), [0.0, 0.5, 1.0, 1.0, 1.0, 1.0]);
        assert_eq!(rates("linear", json!({"total_num_steps": 4})), [1.0, 0.75, 0.5]);
        assert_eq!(rates("cosine", json!({"total_num_steps": 3})), [1.0, 0.75]);
    }

    #[test]
    fn a_cycle_turns_and_ends_on_the_exact_step() {
        let cycle = |down, stairs| {
            let params = json!({"cycle_min_lr": 1, "cycle_max_lr": 5, "cycle_first_step_size": 4,
                                "cycle_second_step_size": down, "cycle_first_stair_count": stairs,
                                "decay_step_size": 1, "decay_lr_rate": 1});
            rates("OneCycle", params)
        };
        assert_eq!(cycle(2, 0), [1.0, 2.0, 3.0, 4.0, 5.0, 3.0, 1.0, 0.5]);
        assert_eq!(cycle(0, 0), [1.0, 2.0, 3.0, 4.0, 1.0, 0.5, 1.0 / 3.0, 0.25]);
        assert_eq!(cycle(4, 2), [1.0, 1.0, 3.0, 3.0, 5.0, 3.0, 3.0, 1.0]);
        assert_eq!(cycle(2, 1), [1.0, 1.0, 1.0, 1.0, 5.0, 1.0, 1.0, 0.5]);
    }

    #[test]
    fn a_cycle_with_no_decay_step_stays_at_its_lowest_rate() {
        let params =
            json!({"cycle_min_lr": 1, "cycle_max_lr": 5, "cycle_first_step_size": 1, "decay_lr_rate": 1});
        assert_eq!(rates("OneCycle", params), [1.0, 5.0, 1.0, 1.0]);
    }

    #[test]
    fn stated_rates_hold_when_the_optimizers_is_zero() {
        let scheduler = json!({"type": "WarmupLR", "params": {"warmup_max_lr": 0.5, "warmup_num_steps": 2}});
        let config = Config::from_json(json!({"optimizer": {"params": {"lr": 0}}, "scheduler": scheduler}));
        assert_eq!(Schedule::new(&config.unwrap()).unwrap().lr(0.0, 9), 0.5);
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
