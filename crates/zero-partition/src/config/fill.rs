//! What only the caller knows: the values that `"auto"` stands for, and settings that the file leaves out.

use serde_json::Value;
use zero_device::DType;

use super::keys::*;
use super::resolve::why_unread;
use super::setting::Setting;
use super::walk::{self, Settings};
use super::{Config, ConfigError};

/// Values for [`Config::fill`]. Each applies where the config says `"auto"` or nothing; unless its method says
/// otherwise, one that differs from the config's own is an error.
///
/// ```
/// use zero_partition::config::{Config, Fill};
///
/// let config: Config = "{train_batch_size: 8}".parse()?;
/// let filled = config.fill(&Fill::new().optimizer("Lion").lr(1e-4).scheduler("WarmupCosineLR").steps(500))?;
/// assert_eq!(filled.optimizer().lr(), 1e-4);
///
/// let error = config.fill(&Fill::new().global_batch(16)).unwrap_err();
/// assert!(error.to_string().contains("is 8 in the config, but 16 was asked for"));
/// # Ok::<(), zero_partition::config::ConfigError>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Fill {
    values: Vec<(&'static str, Value, Rule)>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Rule {
    /// Sets the key, which must be open or agree.
    Insist,
    /// As `Insist`, but the key may be one that the scheduler does not read.
    IfRead,
    /// Sets the key if it is `"auto"` or missing.
    IfOpen,
    /// Sets the key if it is `"auto"`.
    IfAuto,
    /// Sets the key in [`Config::default`] only.
    IfPreset,
}

impl Fill {
    /// Fills nothing yet.
    pub fn new() -> Self {
        Self::default()
    }

    fn with(mut self, key: &'static str, value: impl Into<Value>, rule: Rule) -> Self {
        self.values.push((key, value.into(), rule));
        self
    }

    /// The model's hidden size, from which `"auto"` sizes follow as in Hugging Face's Trainer. Sizes that the
    /// config states are kept.
    pub fn hidden_size(self, hidden: usize) -> Self {
        let square = hidden.saturating_mul(hidden);
        // A transformer block holds about twelve hidden x hidden matrices.
        let block = square.saturating_mul(12);
        self.with(REDUCE_BUCKET, square, Rule::IfAuto)
            .with(PREFETCH, (0.9 * square as f64) as usize, Rule::IfAuto)
            .with(PARAM_PERSISTENCE, hidden.saturating_mul(10), Rule::IfAuto)
            .with(REDUCE_BUCKET, block, Rule::IfPreset)
            .with(PREFETCH, block, Rule::IfPreset)
    }

    /// The run's number of steps, over which a schedule decays or cycles. A length that the config states is kept, since
    /// a run may cover part of a schedule.
    pub fn steps(self, steps: u64) -> Self {
        self.with(TOTAL_STEPS, steps, Rule::IfOpen).with(
            CYCLE_FIRST_STEPS,
            steps.div_ceil(2).max(1),
            Rule::IfAuto,
        )
    }

    /// The optimizer, by its name in a config: `Adam`, `AdamW`, `SGD` or `Lion`.
    pub fn optimizer(self, name: &str) -> Self {
        self.with(OPTIMIZER, name, Rule::Insist)
    }

    /// The scheduler, by its name in a config, such as `WarmupCosineLR`. If the config names none, the parameters
    /// that it leaves out count as `"auto"`.
    pub fn scheduler(self, name: &str) -> Self {
        self.with(SCHEDULER, name, Rule::Insist)
    }

    /// Insists on a number. It goes as text, so that NaN and infinity reach the check instead of becoming null.
    fn number(self, key: &'static str, value: f64) -> Self {
        self.with(key, value.to_string(), Rule::Insist)
    }

    /// The learning rate, which is also the peak of a warm-up or a cycle, and the start of a range test.
    pub fn lr(self, lr: f64) -> Self {
        let scheduled = SCHEDULED_LRS.into_iter();
        scheduled.fold(self.number(LR, lr), |fill, key| fill.with(key, lr.to_string(), Rule::IfRead))
    }

    /// The steps of a warm-up.
    pub fn warmup_steps(self, steps: u64) -> Self {
        self.with(WARMUP_STEPS, steps, Rule::Insist)
    }

    /// The weight decay.
    pub fn weight_decay(self, decay: f64) -> Self {
        self.number(WEIGHT_DECAY, decay)
    }

    /// The betas of Adam or Lion.
    pub fn betas(self, (first, second): (f64, f64)) -> Self {
        self.with(BETAS, vec![first.to_string(), second.to_string()], Rule::Insist)
    }

    /// Adam's epsilon.
    pub fn eps(self, eps: f64) -> Self {
        self.number(EPS, eps)
    }

    /// SGD's momentum.
    pub fn momentum(self, momentum: f64) -> Self {
        self.number(MOMENTUM, momentum)
    }

    /// The global norm to which gradients are clipped; 0 turns clipping off.
    pub fn gradient_clipping(self, norm: f64) -> Self {
        self.number(CLIPPING, norm)
    }

    /// The learning rate to use if the config says `"auto"` or has no optimizer; otherwise the config's is kept.
    pub fn default_lr(self, lr: f64) -> Self {
        self.with(LR, lr.to_string(), Rule::IfAuto)
    }

    /// Samples in one rank's micro-batch.
    pub fn micro_batch(self, samples: usize) -> Self {
        self.with(MICRO_BATCH, samples, Rule::Insist)
    }

    /// Micro-batches that each rank runs in a step.
    pub fn accumulation(self, micro_batches: usize) -> Self {
        self.with(ACCUMULATION, micro_batches, Rule::Insist)
    }

    /// Samples in a step, over all ranks.
    pub fn global_batch(self, samples: usize) -> Self {
        self.with(GLOBAL_BATCH, samples, Rule::Insist)
    }

    /// The compute dtype: `F16` and `BF16` enable their sections, and any other disables both.
    pub fn precision(self, dtype: DType) -> Self {
        self.with(FP16, dtype == DType::F16, Rule::Insist).with(BF16, dtype == DType::BF16, Rule::Insist)
    }

    /// The number of pipeline stages.
    pub fn pipeline_stages(self, stages: usize) -> Self {
        self.with(STAGES, stages, Rule::Insist)
    }

    pub(super) fn apply(&self, config: &Config) -> Result<Settings, ConfigError> {
        let mut given = config.given.clone();
        // The types go first, because they decide which parameters are read.
        let (types, rest): (Vec<_>, Vec<_>) = self.values.iter().partition(|row| row.0.ends_with(".type"));
        for &(key, ref value, rule) in types.into_iter().chain(rest) {
            let asked = walk::convert(key, key, value)?;
            match why_unread(&given, key) {
                Some(why) if rule == Rule::Insist => return Err(ConfigError::Unread { key, why }),
                Some(_) => continue,
                None => {}
            }
            let applies = match (rule, given.get(key).copied()) {
                (Rule::IfPreset, _) => config.preset,
                (_, Some(Setting::Auto)) => true,
                (_, None) => rule != Rule::IfAuto,
                (Rule::Insist | Rule::IfRead, Some(stated)) if stated != asked => {
                    let (in_config, asked) = (stated.to_string(), asked.to_string());
                    return Err(ConfigError::Contradiction { key, in_config, asked });
                }
                (_, Some(_)) => false,
            };
            if applies {
                given.insert(key, asked);
                let params = PARAMS.iter().filter(|row| key == SCHEDULER && asked == Setting::Word(row.0));
                for &param in params.flat_map(|row| row.1) {
                    given.entry(param).or_insert(Setting::Auto);
                }
            }
        }
        Ok(given)
    }
}

impl Config {
    /// This config for resuming, on `data_ranks` ranks, a run whose steps had `global` samples in micro-batches
    /// of `micro`. Sizes that it leaves open become the run's, and the accumulation follows the ranks.
    ///
    /// A config that states another global batch, or implies one by its accumulation, comes back unchanged.
    ///
    /// # Errors
    /// If a size is zero.
    pub fn keep_batch(&self, global: usize, micro: usize, data_ranks: usize) -> Result<Self, ConfigError> {
        let stated =
            |key| if let Some(Setting::Count(size)) = self.given.get(key) { Some(*size) } else { None };
        let sizes = [GLOBAL_BATCH, MICRO_BATCH, ACCUMULATION].map(stated);
        let share = global / data_ranks.max(1);
        let micro = match sizes {
            [Some(other), ..] if other != global => return Ok(self.clone()),
            [None, _, Some(_)] => return Ok(self.clone()),
            [_, Some(stated), _] => stated,
            // A larger one might not fit in memory.
            _ => (1..=micro.min(share)).rfind(|size| share.is_multiple_of(*size)).unwrap_or(1),
        };
        let mut open = self.clone();
        open.given.remove(ACCUMULATION);
        open.fill(&Fill::new().global_batch(global).micro_batch(micro))
    }
}
