//! What only the caller knows: the values that `"auto"` stands for, and settings that the file leaves out.

use serde_json::Value;
use zero_device::DType;

use super::keys::*;
use super::resolve::why_unread;
use super::setting::Setting;
use super::walk::{self, Settings, Texts};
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
    tensorboard: Option<String>,
    warmup_ratio: Option<f64>,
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
    /// Sets the micro-batch unless the config states a batch size, or the fill says how to divide one.
    IfUndivided,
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

    /// The optimizer, by its name in a config: `Adam`, `AdamW`, `SGD`, `Lion` or `Muon`.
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

    /// The steps of a warm-up, as a share of the run's, rounded up. [`steps`](Self::steps) may come in a later fill.
    pub fn warmup_ratio(self, share: f64) -> Self {
        Self { warmup_ratio: Some(share), ..self }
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

    /// The learning rate of Muon's matrices, where it is to differ from the rest's.
    pub fn muon_lr(self, lr: f64) -> Self {
        self.number(MUON_LR, lr)
    }

    /// The momentum of SGD or Muon.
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

    /// The micro-batch to use if the config states none of the three batch sizes, and this fill has neither a
    /// micro-batch nor an accumulation. A [global batch](Self::global_batch) is then reached by accumulating, where
    /// DeepSpeed would give each rank its whole share at once.
    pub fn default_micro_batch(self, samples: usize) -> Self {
        self.with(MICRO_BATCH, samples, Rule::IfUndivided)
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

    /// The number of ranks that share each sample.
    pub fn sequence_ranks(self, ranks: usize) -> Self {
        self.with(SEQUENCE_RANKS, ranks, Rule::Insist)
    }

    /// Enables TensorBoard's events, directly in `folder`, whatever the config's `tensorboard` section says.
    pub fn tensorboard(self, folder: impl Into<String>) -> Self {
        Self { tensorboard: Some(folder.into()), ..self }
    }

    /// This fill with its own or an `earlier` warm-up ratio turned into steps, and the ratio if it has to wait.
    pub(super) fn with_warmup_steps(&self, earlier: Option<f64>) -> Result<(Self, Option<f64>), ConfigError> {
        let Some(ratio) = self.warmup_ratio.or(earlier) else { return Ok((self.clone(), None)) };
        if !(0.0..=1.0).contains(&ratio) {
            let (found, expected) = (format!("{ratio} of the run's steps"), "a share from 0 to 1".to_owned());
            return Err(ConfigError::Invalid { key: WARMUP_STEPS.to_owned(), found, expected });
        }
        Ok(match self.values.iter().find(|row| row.0 == TOTAL_STEPS).and_then(|row| row.1.as_f64()) {
            Some(steps) => (self.clone().warmup_steps((steps * ratio).ceil() as u64), None),
            None => (self.clone(), Some(ratio)),
        })
    }

    pub(super) fn apply(&self, config: &Config) -> Result<(Settings, Texts), ConfigError> {
        let (mut given, mut texts) = (config.given.clone(), config.texts.clone());
        if let Some(folder) = &self.tensorboard {
            let [enabled, output_path, job_name] = TENSORBOARD;
            given.extend([
                (enabled, Setting::Flag(true)),
                (output_path, Setting::Text),
                (job_name, Setting::Text),
            ]);
            texts.extend([(output_path, folder.clone()), (job_name, String::new())]);
        }
        let divides =
            |row: &(_, _, Rule)| [MICRO_BATCH, ACCUMULATION].contains(&row.0) && row.2 == Rule::Insist;
        let is_undivided = config.stated_batch() == [None; 3] && !self.values.iter().any(divides);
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
                (Rule::IfPreset, _) => config.history.preset,
                (Rule::IfUndivided, _) => is_undivided,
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
        Ok((given, texts))
    }
}
