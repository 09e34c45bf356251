//! The flags of `zero train`.

use std::num::{NonZeroU64, NonZeroUsize};
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use clap::builder::NonEmptyStringValueParser;
use clap::{ValueEnum, value_parser};
use zero_run::Start;

use crate::data::Sources;
use crate::layout::Layout;
use crate::ranks::Ranks;
use crate::sequences::Sequences;
use crate::settings::{Settings, positive};
use crate::state::{IMPORTED_CONFIG, Inherited, State};

#[derive(Clone, Debug, clap::Args)]
#[command(
    after_help = "The flags of Hugging Face's TrainingArguments, such as --learning_rate, work or point to ours."
)]
pub struct Args {
    /// A folder with a Hugging Face model, or a model's name on the Hub
    #[arg(long, value_name = "HUB_ID|DIR")]
    pub model: PathBuf,
    /// The branch, tag or commit of a model on the Hub [default: main]
    #[arg(long, value_name = "NAME")]
    pub revision: Option<String>,
    /// The folder for metrics.jsonl, checkpoints/ and final/
    #[arg(long, value_name = "DIR")]
    pub out: PathBuf,
    /// Replace the run that --out holds, and remove its checkpoints
    #[arg(long, conflicts_with = "resume")]
    pub overwrite: bool,
    /// Write a timeline of every rank's compute, gathers and waits, which ui.perfetto.dev opens
    #[arg(long, value_name = "FILE")]
    pub trace: Option<PathBuf>,
    /// A DeepSpeed ds_config.json [default: ZeRO-3 with AdamW]
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    #[command(flatten)]
    pub adapter: crate::adapter::Args,
    #[command(flatten)]
    pub data: Sources,

    /// The run's last step [default: one epoch]
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..), help_heading = "Training")]
    pub steps: Option<u64>,
    /// Passes over the data, which may be a fraction, in place of --steps
    #[arg(long, value_name = "N", value_parser = epochs, conflicts_with = "steps", help_heading = "Training")]
    epochs: Option<f64>,
    /// Evaluate every N steps, and after the last [default: epoch]
    #[arg(long, value_name = "N|epoch", requires = "evaluation", help_heading = "Training")]
    pub eval_every: Option<Interval>,
    /// Evaluate before the first step too
    #[arg(long, requires = "evaluation", help_heading = "Training")]
    pub eval_on_start: bool,
    /// Exempt from weight decay the parameters whose names contain one of these [alone: bias,norm]
    #[arg(long, value_name = "WORDS", value_delimiter = ',', num_args = 0.., value_parser = NonEmptyStringValueParser::new(), help_heading = "Training")]
    pub no_decay: Option<Vec<String>>,
    /// Cut longer samples to this many tokens [default: the model's limit, at most 2048, or the resumed run's]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(2..), help_heading = "Training")]
    pub seq_len: Option<u32>,
    /// Take the samples in the file's order
    #[arg(long, help_heading = "Training")]
    pub no_shuffle: bool,
    /// Seeds the shuffle, new adapters and dropout [default: 0, or the resumed run's]
    #[arg(long, value_name = "N", help_heading = "Training")]
    seed: Option<u64>,
    #[command(flatten)]
    pub settings: Settings,
    #[command(flatten)]
    pub sequences: Sequences,

    #[command(flatten)]
    pub layout: Layout,

    /// Save a checkpoint every N steps, or after each epoch
    #[arg(long, value_name = "N|epoch", help_heading = "Checkpoints")]
    pub save_every: Option<Interval>,
    /// How many of the newest checkpoints to keep
    #[arg(long, value_name = "N", default_value = "3", help_heading = "Checkpoints")]
    pub keep: NonZeroUsize,
    /// Also save and keep the checkpoint with the lowest evaluation loss, and link it as OUT/best
    #[arg(long, requires = "evaluation", help_heading = "Checkpoints")]
    pub keep_best: bool,
    /// Go on from the newest whole checkpoint in --out, or start afresh if there is none
    #[arg(long, help_heading = "Checkpoints")]
    pub resume: bool,
    /// Save and exit with status 75 after this long: seconds, or a time such as 90m or "3h 50m"
    #[arg(long, value_name = "TIME", value_parser = time, help_heading = "Checkpoints")]
    pub max_time: Option<Duration>,

    #[command(flatten)]
    pub ranks: Ranks,
    /// When a rank is killed, start the job again from its newest checkpoint, up to this many times
    #[arg(long, value_name = "N", default_value_t = 0, help_heading = "Ranks")]
    pub restarts: u32,
    /// What computes the layers
    #[arg(long, value_enum, default_value = "fused", value_name = "KIND", help_heading = "Ranks")]
    pub kernels: Kernels,
    /// The peak of one rank's device, or of its part of a shared one [default: known for A100, L40S, H100 and H200]
    #[arg(long, value_name = "RATE", value_parser = positive, help_heading = "Ranks")]
    pub peak_tflops: Option<f64>,
}

/// How often something is done.
#[derive(Clone, Copy, Debug)]
pub enum Interval {
    Steps(NonZeroU64),
    Epoch,
}

impl Interval {
    pub fn steps(self, steps_per_epoch: u64) -> u64 {
        match self {
            Self::Steps(steps) => steps.get(),
            Self::Epoch => steps_per_epoch,
        }
    }
}

impl FromStr for Interval {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "epoch" => Ok(Self::Epoch),
            _ => text.parse().map(Self::Steps).map_err(|_| "give a number of steps above 0, or `epoch`"),
        }
    }
}

impl Args {
    pub fn seed(&self) -> u64 {
        self.seed.unwrap_or(0)
    }

    pub fn start(&self) -> Start {
        match (self.resume, self.overwrite) {
            (true, _) => Start::Resume,
            (_, true) => Start::Overwrite,
            _ => Start::New,
        }
    }

    /// The run's last step.
    pub fn last_step(&self, steps_per_epoch: u64) -> u64 {
        // Less a hair, because 0.07 × 100 comes out just above 7.
        let steps = self.epochs.unwrap_or(1.0) * steps_per_epoch as f64 * (1.0 - 1e-15);
        self.steps.unwrap_or(steps.ceil() as u64)
    }

    /// These flags for a run that goes on from a checkpoint.
    pub fn resuming(&self, saved: &State) -> Self {
        let Inherited { global_batch, micro_batch, seed, keep_best } = saved.inherited;
        Self {
            config: self.config.clone().or(saved.imported_file(&self.out, IMPORTED_CONFIG)),
            seed: self.seed.or(Some(seed)),
            // An import has none yet.
            seq_len: self.seq_len.or(u32::try_from(saved.seq_len).ok().filter(|&len| len > 0)),
            keep_best: self.keep_best || keep_best,
            settings: self.settings.resuming(global_batch, micro_batch),
            sequences: self.sequences.resuming(saved.sequences),
            ..self.clone()
        }
    }
}

fn epochs(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|epochs| (1e-9..=1e6).contains(epochs))
        .ok_or("give a number above 0, up to a million")
}

fn time(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    seconds
        .or_else(|| humantime::parse_duration(text).ok())
        // Over a century, and still a time that the clock can name.
        .map(|time| time.min(Duration::from_secs(u32::MAX.into())))
        .ok_or("give seconds, or a time such as 90m or \"3h 50m\"")
}

#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum Kernels {
    /// Our own kernels
    Fused,
    /// Plain candle ops: several times slower, to rule the fused kernels out as a fault's cause
    Portable,
}
