//! The flags that complete a `ds_config.json`, and how the two are put together.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::path::Path;

use anyhow::Result;
use clap::ValueEnum;
use zero_partition::config::{Batch, ConfigError, Fill};
use zero_partition::{Config, DType};

use crate::status::{bad_input, refuse};

const LORA_LR: f64 = 2e-4;

// Each of these fills a key that the config leaves out or sets to "auto".
#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Settings that a config may also give")]
pub struct Settings {
    /// The learning rate [default: 2e-4 with LoRA, else 5e-5]
    #[arg(long, value_name = "RATE")]
    lr: Option<f64>,
    /// Adam, AdamW, SGD or Lion [default: AdamW]
    #[arg(long, value_name = "NAME")]
    optimizer: Option<String>,
    /// The weight decay [default: 0]
    #[arg(long, value_name = "SHARE")]
    weight_decay: Option<f64>,
    /// The betas of Adam or Lion [default: 0.9,0.999]
    #[arg(long, value_name = "B1,B2", value_parser = pair)]
    betas: Option<(f64, f64)>,
    /// Adam's epsilon [default: 1e-8]
    #[arg(long, value_name = "NUMBER")]
    eps: Option<f64>,
    /// SGD's momentum [default: 0]
    #[arg(long, value_name = "SHARE")]
    momentum: Option<f64>,
    /// Clip gradients to this global norm; 0 turns clipping off [default: 1]
    #[arg(long, value_name = "NORM")]
    gradient_clipping: Option<f64>,
    /// WarmupLR, WarmupDecayLR, WarmupCosineLR, OneCycle or LRRangeTest [default: a constant rate]
    #[arg(long, value_name = "NAME")]
    lr_scheduler: Option<String>,
    /// The steps of the scheduler's warm-up [default: 1]
    #[arg(long, value_name = "N")]
    warmup_steps: Option<u64>,
    /// Samples in one rank's micro-batch [default: 1]
    #[arg(long, value_name = "N")]
    micro_batch: Option<usize>,
    /// Micro-batches that each rank runs in a step [default: 1]
    #[arg(long, value_name = "N")]
    accumulation: Option<usize>,
    /// Samples in a step, over all ranks
    #[arg(long, value_name = "N")]
    batch_size: Option<usize>,
    /// The model's dtype [default: the config's; with no config, its file's]
    #[arg(long, value_enum)]
    precision: Option<Precision>,
    /// The global batch and the micro-batch of the run that is resumed.
    #[arg(skip)]
    resumed: Option<(usize, usize)>,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum Precision {
    Fp32,
    Bf16,
    Fp16,
}

impl From<Precision> for DType {
    fn from(precision: Precision) -> Self {
        match precision {
            Precision::Fp32 => Self::F32,
            Precision::Bf16 => Self::BF16,
            Precision::Fp16 => Self::F16,
        }
    }
}

fn pair(text: &str) -> Result<(f64, f64), &'static str> {
    let parse = |(first, second): (&str, &str)| first.trim().parse().ok().zip(second.trim().parse().ok());
    text.split_once(',').and_then(parse).ok_or("give two numbers with a comma between them")
}

impl Settings {
    /// These flags for going on with a run whose steps had `global` samples in micro-batches of `micro`.
    pub fn resuming(&self, global: usize, micro: usize) -> Self {
        // As in a config, it follows the number of ranks once the global batch is given.
        let accumulation = self.accumulation.filter(|_| self.batch_size.is_none());
        Self { accumulation, resumed: Some((global, micro)), ..self.clone() }
    }

    /// What the model adds to a config from [`read`](Self::read), with `stored` for a missing `--precision`. It
    /// repeats no flag, because a resumed run may have replaced the accumulation.
    pub fn model_fill(&self, stored: Option<DType>, hidden_size: usize) -> Fill {
        let stored = stored.filter(|_| self.precision.is_none());
        stored.into_iter().fold(Fill::new(), Fill::precision).hidden_size(hidden_size)
    }

    /// The values that were given.
    fn fill(&self) -> Fill {
        let fill = self.lr.into_iter().fold(Fill::new(), Fill::lr);
        let fill = self.optimizer.as_deref().into_iter().fold(fill, Fill::optimizer);
        let fill = self.weight_decay.into_iter().fold(fill, Fill::weight_decay);
        let fill = self.betas.into_iter().fold(fill, Fill::betas);
        let fill = self.eps.into_iter().fold(fill, Fill::eps);
        let fill = self.momentum.into_iter().fold(fill, Fill::momentum);
        let fill = self.gradient_clipping.into_iter().fold(fill, Fill::gradient_clipping);
        let fill = self.lr_scheduler.as_deref().into_iter().fold(fill, Fill::scheduler);
        let fill = self.warmup_steps.into_iter().fold(fill, Fill::warmup_steps);
        let fill = self.micro_batch.into_iter().fold(fill, Fill::micro_batch);
        let fill = self.accumulation.into_iter().fold(fill, Fill::accumulation);
        let fill = self.batch_size.into_iter().fold(fill, Fill::global_batch);
        self.precision.map(DType::from).into_iter().fold(fill, Fill::precision)
    }

    /// The config at `path` with all that the flags can fill, and its batch sizes on `ranks` ranks.
    /// `adapts` says that only a LoRA adapter trains.
    pub fn read(
        &self,
        path: Option<&Path>,
        stages: Option<NonZeroUsize>,
        adapts: bool,
        ranks: usize,
    ) -> Result<(Config, Batch)> {
        let (mut config, data_ranks) = self.resolve(path, stages, adapts, ranks)?;
        if let Some((global, micro)) = self.resumed {
            config = config.keep_batch(global, micro, data_ranks).map_err(bad_input)?;
        }
        if let Err(ConfigError::Missing { .. }) = config.batch(data_ranks) {
            config = config.fill(&Fill::new().micro_batch(1))?;
        }
        let batch = config.batch(data_ranks).map_err(bad_input)?;
        Ok((config, batch))
    }

    /// As [`read`](Self::read), but a missing batch size stays missing. The number is the data-parallel ranks.
    pub fn resolve(
        &self,
        path: Option<&Path>,
        stages: Option<NonZeroUsize>,
        adapts: bool,
        ranks: usize,
    ) -> Result<(Config, usize)> {
        let config = match path {
            Some(path) => Config::read(path).map_err(|error| match error {
                ConfigError::Read { .. } => bad_input(error),
                _ => bad_input(anyhow::Error::from(error).context(path.display().to_string())),
            })?,
            None => Config::default(),
        };
        let fill = stages.map(NonZeroUsize::get).into_iter().fold(self.fill(), Fill::pipeline_stages);
        let fill = if adapts { fill.default_lr(LORA_LR) } else { fill };
        let config = config.fill(&fill).map_err(bad_input)?;
        if let Some(stages) = stages.filter(|stages| !ranks.is_multiple_of(stages.get())) {
            refuse!("{stages} stages cannot share {ranks} rank(s); make --ranks a multiple of {stages}");
        }
        let config = config.on_ranks(ranks);
        let data_ranks = ranks / config.pipeline_stages().unwrap_or(1);
        Ok((config, data_ranks))
    }
}

/// The keys that have no effect, a line for each reason: the unknown keys, or else the known ones.
pub fn unused_keys(config: &Config, unknown: bool) -> impl Iterator<Item = (&str, String)> {
    let mut by_reason = BTreeMap::<_, Vec<_>>::new();
    for notice in config.notices().iter().filter(|notice| notice.is_unknown() == unknown) {
        by_reason.entry(notice.reason()).or_default().push(notice.key());
    }
    by_reason.into_iter().map(|(reason, keys)| (reason, keys.join(", ")))
}

/// Logs the keys that have no effect.
pub fn note_unused_keys(config: &Config) {
    for (reason, keys) in unused_keys(config, false) {
        tracing::info!("config: no effect from {keys} ({reason})");
    }
    warn_of_unknown_keys(config);
}

/// Logs a warning about the keys that are not DeepSpeed's.
pub fn warn_of_unknown_keys(config: &Config) {
    for (reason, keys) in unused_keys(config, true) {
        tracing::warn!("config: no effect from {keys} ({reason})");
    }
}
