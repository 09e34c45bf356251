//! The flags that complete a `ds_config.json`, and how the two are put together.

use std::num::NonZeroUsize;
use std::path::Path;

use anyhow::Result;
use clap::ValueEnum;
use zero_partition::config::{Batch, ConfigError, Fill};
use zero_partition::{Config, DType};

use crate::status::{bad_input, refuse};

const LORA_LR: f64 = 2e-4;
const ADAM_BETAS: (f64, f64) = (0.9, 0.999);

/// `TrainingArguments`' names for our optimizers, beside those that differ only in case.
const TRAINER_OPTIMIZERS: [(&str, &str); 6] = [
    ("adamw_torch", "AdamW"),
    ("adamw_torch_fused", "AdamW"),
    ("adamw_hf", "AdamW"),
    ("adamw_apex_fused", "AdamW"),
    ("paged_adamw_32bit", "AdamW"),
    ("lion_32bit", "Lion"),
];
/// Its name for no scheduler.
const CONSTANT: &str = "constant";

// Each of these fills a key that the config leaves out or sets to "auto".
#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Settings that a config may also give")]
pub struct Settings {
    /// The learning rate [default: 2e-4 with LoRA, else 5e-5]
    #[arg(long, value_name = "RATE")]
    lr: Option<f64>,
    /// Adam, AdamW (or adamw_torch), SGD, Lion or Muon [default: AdamW]
    #[arg(long, value_name = "NAME")]
    optimizer: Option<String>,
    /// The learning rate of Muon's matrices; AdamW updates the rest [default: --lr]
    #[arg(long, value_name = "RATE")]
    muon_lr: Option<f64>,
    /// The weight decay [default: 0]
    #[arg(long, value_name = "SHARE")]
    weight_decay: Option<f64>,
    /// The betas of Adam or Lion [default: 0.9,0.999, or 0.9,0.95 beside Muon]
    #[arg(long, value_name = "B1,B2", value_parser = pair)]
    betas: Option<(f64, f64)>,
    /// One of the betas, as `TrainingArguments` gives it
    #[arg(long, hide = true, conflicts_with = "betas")]
    adam_beta1: Option<f64>,
    #[arg(long, hide = true, conflicts_with = "betas")]
    adam_beta2: Option<f64>,
    /// Adam's epsilon [default: 1e-8, or 1e-10 beside Muon]
    #[arg(long, value_name = "NUMBER")]
    eps: Option<f64>,
    /// The momentum of SGD or Muon [default: 0, or 0.95 for Muon]
    #[arg(long, value_name = "SHARE")]
    momentum: Option<f64>,
    /// Clip gradients to this global norm; 0 turns clipping off [default: 1]
    #[arg(long, value_name = "NORM")]
    gradient_clipping: Option<f64>,
    /// constant, linear, cosine, constant_with_warmup, or DeepSpeed's WarmupLR, WarmupDecayLR, WarmupCosineLR,
    /// OneCycle or LRRangeTest [default: constant]
    #[arg(long, value_name = "NAME")]
    lr_scheduler: Option<String>,
    /// The steps of the scheduler's warm-up [default: 0, or 1 for DeepSpeed's schedulers]
    #[arg(long, value_name = "N")]
    warmup_steps: Option<u64>,
    /// The warm-up as a share of the run's steps, in place of --warmup-steps
    #[arg(long, value_name = "SHARE", conflicts_with = "warmup_steps")]
    warmup_ratio: Option<f64>,
    /// Samples in one rank's micro-batch [default: 1]
    #[arg(long, value_name = "N")]
    micro_batch: Option<usize>,
    /// Micro-batches that each rank runs in a step [default: 1]
    #[arg(long, value_name = "N")]
    accumulation: Option<usize>,
    /// Samples in a step, over all ranks; given alone, it is reached by accumulating micro-batches of 1
    #[arg(long, value_name = "N")]
    batch_size: Option<usize>,
    /// Ranks that share each sample, for long ones; they count as one data-parallel rank [default: 1]
    #[arg(long, value_name = "N")]
    sequence_ranks: Option<NonZeroUsize>,
    /// The model's dtype [default: the config's; with no config, its file's]
    #[arg(long, value_enum)]
    precision: Option<Precision>,
    /// Write TensorBoard's events into this folder
    #[arg(long, value_name = "DIR")]
    tensorboard: Option<String>,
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

pub fn positive(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|number| (1e-9..=1e9).contains(number)).ok_or("give a number from 1e-9 to 1e9")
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
        let fill = self.optimizer.iter().fold(fill, |fill, name| {
            fill.optimizer(TRAINER_OPTIMIZERS.iter().find(|row| row.0 == name).map_or(name, |row| row.1))
        });
        let fill = self.muon_lr.into_iter().fold(fill, Fill::muon_lr);
        let fill = self.weight_decay.into_iter().fold(fill, Fill::weight_decay);
        let fill = self.betas().into_iter().fold(fill, Fill::betas);
        let fill = self.eps.into_iter().fold(fill, Fill::eps);
        let fill = self.momentum.into_iter().fold(fill, Fill::momentum);
        let fill = self.gradient_clipping.into_iter().fold(fill, Fill::gradient_clipping);
        let fill = self.fill_schedule(fill);
        let fill = self.micro_batch.into_iter().fold(fill, Fill::micro_batch);
        let fill = self.accumulation.into_iter().fold(fill, Fill::accumulation);
        let fill = self.batch_size.into_iter().fold(fill, Fill::global_batch);
        let fill = self.sequence_ranks.map(NonZeroUsize::get).into_iter().fold(fill, Fill::sequence_ranks);
        // A resumed run keeps its own micro-batch.
        let fill = if self.batch_size.is_some() && self.resumed.is_none() {
            fill.default_micro_batch(1)
        } else {
            fill
        };
        let fill = self.tensorboard.iter().fold(fill, Fill::tensorboard);
        self.precision.map(DType::from).into_iter().fold(fill, Fill::precision)
    }

    fn betas(&self) -> Option<(f64, f64)> {
        let betas = (self.adam_beta1.unwrap_or(ADAM_BETAS.0), self.adam_beta2.unwrap_or(ADAM_BETAS.1));
        self.betas.or(self.adam_beta1.or(self.adam_beta2).map(|_| betas))
    }

    fn is_constant(&self) -> bool {
        self.lr_scheduler.as_ref().is_some_and(|name| name.eq_ignore_ascii_case(CONSTANT))
    }

    /// Refuses flags that want a scheduler and have none, or want none and have the config's.
    fn check_schedule(&self, config: &Config) -> Result<()> {
        let stated = config.entries().into_iter().find(|entry| entry.0 == "scheduler.type");
        let warms_up = self.warmup_steps > Some(0) || self.warmup_ratio.is_some_and(|ratio| ratio != 0.0);
        match stated {
            Some((key, name)) if self.is_constant() => {
                refuse!(
                    "`{key}` is {name} in the config, but a constant rate was asked for; drop one of them"
                )
            }
            None if warms_up && self.scheduler().is_none() => refuse!(
                "a warm-up (`scheduler.params.warmup_num_steps`) was asked for, but there is no scheduler; add \
                 --lr-scheduler linear, cosine or constant_with_warmup"
            ),
            _ => Ok(()),
        }
    }

    fn scheduler(&self) -> Option<&str> {
        self.lr_scheduler.as_deref().filter(|_| !self.is_constant())
    }

    fn fill_schedule(&self, fill: Fill) -> Fill {
        let fill = self.scheduler().into_iter().fold(fill, Fill::scheduler);
        // A constant rate has no warm-up, and scripts often say so.
        let steps = self.warmup_steps.filter(|&steps| steps > 0 || !self.is_constant());
        let ratio = self.warmup_ratio.filter(|&ratio| ratio != 0.0 || !self.is_constant());
        ratio.into_iter().fold(steps.into_iter().fold(fill, Fill::warmup_steps), Fill::warmup_ratio)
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
            Some(path) => Config::read(path)
                .and_then(|config| config.check_optimizer().map(|()| config))
                .map_err(|error| match error {
                    ConfigError::Read { .. } => bad_input(error),
                    _ => bad_input(anyhow::Error::from(error).context(path.display().to_string())),
                })?,
            None => Config::default(),
        };
        let fill = stages.map(NonZeroUsize::get).into_iter().fold(self.fill(), Fill::pipeline_stages);
        let fill = if adapts { fill.default_lr(LORA_LR) } else { fill };
        self.check_schedule(&config)?;
        let config = config.fill(&fill).map_err(bad_input)?;
        if let Some(stages) = stages.filter(|stages| !ranks.is_multiple_of(stages.get())) {
            refuse!("{stages} stages cannot share {ranks} rank(s); make --ranks a multiple of {stages}");
        }
        let config = config.on_ranks(ranks);
        let (stage_ranks, sequence_ranks) =
            (ranks / config.pipeline_stages().unwrap_or(1), config.sequence_ranks());
        if !stage_ranks.is_multiple_of(sequence_ranks) {
            refuse!(
                "--sequence-ranks (`sequence_parallel_size`) is {sequence_ranks}, but a stage has {stage_ranks} \
                 rank(s); use a divisor of that, or more --ranks"
            );
        }
        Ok((config, stage_ranks / sequence_ranks))
    }
}
