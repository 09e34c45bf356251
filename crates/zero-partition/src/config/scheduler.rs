//! The `scheduler` section.

use super::ConfigError;
use super::keys::*;
use super::resolve::Resolved;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Scheduler {
    Constant,
    Warmup(Warmup),
    OneCycle(Cycle),
    RangeTest {
        min_lr: f64,
        step_size: u64,
        step_rate: f64,
        staircase: bool,
    },
    /// One of transformers': a linear warm-up from 0, and then a decay to 0.
    Transformers {
        warmup: usize,
        decay: Decay,
    },
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Decay {
    None,
    Linear { total: usize },
    Cosine { total: usize },
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Warmup {
    pub(crate) steps: usize,
    pub(crate) linear: bool,
    pub(crate) then: AfterWarmup,
}

/// The three warm-up schedulers. The first two state rates, the third shares of the optimizer's rate.
#[derive(Clone, Copy, Debug)]
pub(crate) enum AfterWarmup {
    Hold { min_lr: f64, max_lr: f64 },
    Decay { min_lr: f64, max_lr: f64, total: usize },
    Cosine { first_ratio: f64, last_ratio: f64, total: usize },
}

/// Up and down once, then a decay. Pairs are for the way up and the way down, or the lowest and the highest.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Cycle {
    pub(crate) steps: [f64; 2],
    pub(crate) stairs: [f64; 2],
    pub(crate) decay_steps: f64,
    pub(crate) lr: [f64; 2],
    pub(crate) lr_decay: f64,
    /// The range of the first beta, if it cycles too.
    pub(crate) momentum: Option<[f64; 2]>,
    pub(crate) momentum_decay: f64,
}

impl Scheduler {
    pub(super) fn new(all: &Resolved) -> Result<Self, ConfigError> {
        let advice = "state how many steps the schedule lasts, in the config or with `Fill::steps`";
        let total = all.optional_count(TOTAL_STEPS).ok_or(ConfigError::Missing { key: TOTAL_STEPS, advice });
        let transformers = |decay| Ok(Self::Transformers { warmup: all.count(WARMUP_STEPS), decay });
        let then = match all.word(SCHEDULER) {
            None => return Ok(Self::Constant),
            Some("OneCycle") => return Ok(Self::OneCycle(Cycle::new(all))),
            Some("constant_with_warmup") => return transformers(Decay::None),
            Some("linear") => return transformers(Decay::Linear { total: total? }),
            Some("cosine") => return transformers(Decay::Cosine { total: total? }),
            Some("LRRangeTest") => {
                return Ok(Self::RangeTest {
                    min_lr: all.number(RANGE_MIN_LR),
                    step_size: all.count(RANGE_STEP_SIZE) as u64,
                    step_rate: all.number(RANGE_STEP_RATE),
                    staircase: all.flag(RANGE_STAIRCASE),
                });
            }
            Some("WarmupLR") => AfterWarmup::Hold { min_lr: all.number(MIN_LR), max_lr: all.number(MAX_LR) },
            Some("WarmupDecayLR") => {
                AfterWarmup::Decay { min_lr: all.number(MIN_LR), max_lr: all.number(MAX_LR), total: total? }
            }
            Some(_) => AfterWarmup::Cosine {
                first_ratio: all.number(MIN_RATIO),
                last_ratio: all.number(COS_MIN_RATIO),
                total: total?,
            },
        };
        let (steps, linear) = (all.count(WARMUP_STEPS), all.word(WARMUP_TYPE) == Some("linear"));
        Ok(Self::Warmup(Warmup { steps, linear, then }))
    }
}

impl Cycle {
    fn new(all: &Resolved) -> Self {
        // The way down mirrors the way up unless it is stated.
        let halves =
            |up, down| [all.count(up), all.optional_count(down).unwrap_or(all.count(up))].map(|n| n as f64);
        let momentum =
            all.flag(CYCLE_MOMENTUM).then(|| [CYCLE_MIN_MOM, CYCLE_MAX_MOM].map(|key| all.number(key)));
        Self {
            steps: halves(CYCLE_FIRST_STEPS, CYCLE_SECOND_STEPS),
            stairs: halves(CYCLE_FIRST_STAIRS, CYCLE_SECOND_STAIRS),
            decay_steps: all.count(DECAY_STEPS) as f64,
            lr: [CYCLE_MIN_LR, CYCLE_MAX_LR].map(|key| all.number(key)),
            lr_decay: all.number(DECAY_LR_RATE),
            momentum,
            momentum_decay: momentum.map_or(0.0, |_| all.number(DECAY_MOM_RATE)),
        }
    }
}
