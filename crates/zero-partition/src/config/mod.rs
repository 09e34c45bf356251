//! DeepSpeed's `ds_config.json`.
//!
//! No key is dropped silently. Each one takes effect, or is listed by [`Config::notices`], or, if ignoring it
//! would change what is trained, is refused by name.
//!
//! ```
//! use zero_partition::config::{Config, Fill};
//!
//! let config: Config = r#"{
//!     "train_batch_size": 32,
//!     "train_micro_batch_size_per_gpu": "auto",
//!     "zero_optimization": {"stage": 3, "reduce_bucket_size": "auto", "overlap_comm": true},
//! }"#
//! .parse()?;
//! let config = config.fill(&Fill::new().hidden_size(512).micro_batch(4))?;
//!
//! assert_eq!(config.batch(2)?.accumulation(), 4);
//! assert_eq!(config.zero().reduce_bucket_size(), 512 * 512);
//! assert_eq!(config.notices()[0].key(), "zero_optimization.overlap_comm");
//! # Ok::<(), zero_partition::config::ConfigError>(())
//! ```

mod batch;
mod error;
mod fill;
mod keys;
mod report;
mod resolve;
mod scheduler;
mod sections;
mod setting;
mod syntax;
#[cfg(test)]
pub(crate) mod tests;
mod unknown;
mod walk;

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use serde_json::{Value, json};
use zero_device::DType;

pub use self::batch::Batch;
pub use self::error::{ConfigError, Notice};
pub use self::fill::Fill;
use self::resolve::Resolved;
pub(crate) use self::scheduler::{AfterWarmup, Cycle, Decay, Scheduler, Warmup};
pub(crate) use self::sections::{LossScale, Offload};
pub use self::sections::{OptimizerConfig, UpdateRule, Zero};
use self::setting::Setting;
use self::walk::{Settings, Texts};

/// Real configs are a few kilobytes. The limit turns a wrong path, such as a weights file, into a quick error.
const MAX_FILE_BYTES: u64 = 1 << 20;

/// A checked DeepSpeed config. An `"auto"` that [`Config::fill`] has not replaced reads as its default.
#[derive(Clone, Debug)]
pub struct Config {
    given: Settings,
    texts: Texts,
    history: History,
    notices: Vec<Notice>,
    resolved: Resolved,
    zero: Zero,
    optimizer: OptimizerConfig,
}

/// What has been done with a config, which its keys do not show.
#[derive(Clone, Debug, Default)]
struct History {
    /// It began as [`Config::default`], whose sizes follow the model.
    preset: bool,
    /// Its `prefetch_bucket_size` began as `"auto"`.
    auto_prefetch: bool,
    /// The keys that had values from the start, which no [`Fill`] may contradict.
    written: Vec<&'static str>,
    /// [`Config::keep_batch`] has fixed the batch, so the ranks need not divide it.
    uneven_batch: bool,
    /// A share of the run's steps that waits for their number.
    warmup_ratio: Option<f64>,
    /// The program has asked this config, or a copy of it, where the monitors write.
    monitored: Arc<AtomicBool>,
    /// The `optimizer` section, if it names one that is not built in.
    foreign_optimizer: Option<Value>,
}

impl Config {
    /// Reads a JSON or Hjson file. [`str::parse`] reads the same from text.
    ///
    /// # Errors
    /// If the file cannot be read, is over 1 MiB, nests over 32 deep or has a syntax error; and as
    /// [`Config::from_json`].
    pub fn read(path: impl AsRef<Path>) -> Result<Self, ConfigError> {
        Self::from_json(read_json(path.as_ref())?)
    }

    /// Checks a config that is already JSON.
    ///
    /// ```
    /// use serde_json::json;
    /// use zero_partition::{Config, DType};
    ///
    /// let config = Config::from_json(json!({"bf16": {"enabled": true}}))?;
    /// assert_eq!((config.half_dtype(), config.gradient_clipping()), (Some(DType::BF16), Some(1.0)));
    ///
    /// let error = Config::from_json(json!({"zero_optimisation": {"stage": 3}})).unwrap_err();
    /// assert!(error.to_string().ends_with("did you mean `zero_optimization`?"));
    /// # Ok::<(), zero_partition::config::ConfigError>(())
    /// ```
    ///
    /// # Errors
    /// If a value is out of range, two keys conflict, a key is misspelt, a feature is not supported, or there
    /// are over 2,000 keys. [`ConfigError::Several`] lists the faults of more than one key.
    pub fn from_json(json: Value) -> Result<Self, ConfigError> {
        let (mut given, texts, notices) = walk::read(&json)?;
        resolve::complete_sections(&mut given)?;
        let auto_prefetch = given.get(keys::PREFETCH) == Some(&Setting::Auto);
        let written = given.iter().filter(|entry| *entry.1 != Setting::Auto).map(|entry| *entry.0).collect();
        let is_foreign = given.get(keys::OPTIMIZER) == Some(&Setting::Word(keys::OTHER_OPTIMIZER));
        let foreign_optimizer = is_foreign.then(|| json["optimizer"].clone());
        Self::assemble(
            given,
            texts,
            History { auto_prefetch, written, foreign_optimizer, ..History::default() },
            notices,
        )
    }

    fn assemble(
        given: Settings,
        texts: Texts,
        history: History,
        mut notices: Vec<Notice>,
    ) -> Result<Self, ConfigError> {
        let resolved = Resolved::new(&given)?;
        // Which parameters are read can change when the caller names the optimizer or the scheduler.
        notices.retain(|notice| !given.contains_key(notice.key()) || !notice.key().contains(".params."));
        notices.extend(
            given.keys().filter_map(|&key| Some(Notice::new(key, resolve::why_unread(&given, key)?))),
        );
        notices.sort_by(|left, right| left.key.cmp(&right.key));
        let (zero, optimizer) = (Zero::new(&resolved), OptimizerConfig::new(&resolved));
        Ok(Self { given, texts, history, notices, resolved, zero, optimizer })
    }

    /// This config with the caller's values in place of `"auto"` and missing ones. It can be filled again.
    ///
    /// # Errors
    /// If a value is out of range, contradicts one that the config states, or would have no effect.
    pub fn fill(&self, fill: &Fill) -> Result<Self, ConfigError> {
        let (fill, warmup_ratio) = fill.with_warmup_steps(self.history.warmup_ratio)?;
        let (given, texts) = fill.apply(self)?;
        Self::assemble(given, texts, History { warmup_ratio, ..self.history.clone() }, self.notices.clone())
    }

    /// This config for a job of `ranks` ranks. If they cannot be shared out among its `pipeline.stages`, that key
    /// becomes a [notice](Self::notices): DeepSpeed never reads it, so real files carry stale values.
    #[must_use]
    pub fn on_ranks(mut self, ranks: usize) -> Self {
        if let Some(stages) = self.pipeline_stages().filter(|&stages| !ranks.is_multiple_of(stages)) {
            self.given.remove(keys::STAGES);
            self.resolved.0.remove(keys::STAGES);
            let at = self.notices.partition_point(|notice| notice.key() < keys::STAGES);
            let reason = format!("{stages} stages cannot share {ranks} rank(s)");
            self.notices.insert(at, Notice::new(keys::STAGES, reason));
        }
        self
    }

    /// The dtype of the enabled `fp16` or `bf16` section.
    pub fn half_dtype(&self) -> Option<DType> {
        let sections = [(keys::FP16, DType::F16), (keys::BF16, DType::BF16)];
        sections.into_iter().find_map(|(key, dtype)| self.resolved.flag(key).then_some(dtype))
    }

    /// The batch sizes on `data_ranks` data-parallel ranks. Any two of the three keys give the third.
    ///
    /// # Errors
    /// If neither the global nor the micro size is set, or the sizes do not multiply out.
    pub fn batch(&self, data_ranks: usize) -> Result<Batch, ConfigError> {
        Batch::new(&self.resolved, data_ranks, self.history.uneven_batch)
    }

    /// The global norm to which gradients are clipped. As in DeepSpeed, it is 1 unless set, and 0 turns it off.
    pub fn gradient_clipping(&self) -> Option<f64> {
        Some(self.resolved.number(keys::CLIPPING)).filter(|norm| *norm > 0.0)
    }

    /// The `zero_optimization` section.
    pub fn zero(&self) -> &Zero {
        &self.zero
    }

    /// The `optimizer` section; AdamW if there is none.
    pub fn optimizer(&self) -> &OptimizerConfig {
        &self.optimizer
    }

    /// The `optimizer` section as it was written, if it names an optimizer that is not built in. The program must
    /// [supply that](crate::Setup::optimizer), and read all its parameters but `lr` and `weight_decay`.
    ///
    /// ```
    /// let config: zero_partition::Config = "{optimizer: {type: 'Lamb', params: {max_coeff: 0.3}}}".parse()?;
    /// assert_eq!(config.foreign_optimizer().unwrap()["params"]["max_coeff"], 0.3);
    /// assert!(config.check_optimizer().unwrap_err().to_string().contains("the nearest is AdamW"));
    /// # Ok::<(), zero_partition::config::ConfigError>(())
    /// ```
    pub fn foreign_optimizer(&self) -> Option<&Value> {
        self.history.foreign_optimizer.as_ref()
    }

    /// The check that a [`Setup`](crate::Setup) makes unless it is given an optimizer.
    ///
    /// # Errors
    /// If the optimizer is [not built in](Self::foreign_optimizer), naming the nearest that is.
    pub fn check_optimizer(&self) -> Result<(), ConfigError> {
        let check =
            |section: &Value| walk::convert(keys::OPTIMIZER, keys::OPTIMIZER, &section["type"]).map(drop);
        self.foreign_optimizer().map_or(Ok(()), check)
    }

    /// Whether activations are recomputed: `pipeline.activation_checkpoint_interval` is above 0.
    pub fn recompute(&self) -> bool {
        self.resolved.count(keys::CHECKPOINT_INTERVAL) > 0
    }

    /// The ranks that share each sample: `sequence_parallel_size`, or 1 if that is missing or 0.
    pub fn sequence_ranks(&self) -> usize {
        self.resolved.optional_count(keys::SEQUENCE_RANKS).unwrap_or(1).max(1)
    }

    /// `pipeline.stages`, if it is set.
    pub fn pipeline_stages(&self) -> Option<usize> {
        self.resolved.optional_count(keys::STAGES)
    }

    /// Where an enabled `tensorboard` section wants its files: `output_path/job_name`.
    ///
    /// The `zero-monitor` crate writes them. A program that trains without asking this gets a warning.
    pub fn tensorboard(&self) -> Option<PathBuf> {
        self.monitor(keys::TENSORBOARD)
    }

    /// Where an enabled `csv_monitor` section wants its files: `output_path/job_name`.
    pub fn csv_monitor(&self) -> Option<PathBuf> {
        self.monitor(keys::CSV_MONITOR)
    }

    fn monitor(&self, [enabled, output_path, job_name]: keys::MonitorKeys) -> Option<PathBuf> {
        self.history.monitored.store(true, Ordering::Relaxed);
        let text = |key, default| self.texts.get(key).map_or(default, String::as_str);
        let folder = Path::new(text(output_path, "")).join(text(job_name, "DeepSpeedJobName"));
        // Both may be empty, which DeepSpeed takes for the working folder.
        self.resolved.flag(enabled).then(|| if folder.as_os_str().is_empty() { ".".into() } else { folder })
    }

    /// Warns, once, if a monitor is enabled and the program has not asked where it writes.
    pub(crate) fn warn_of_unused_monitors(&self) {
        if !self.history.monitored.swap(true, Ordering::Relaxed) {
            for [key, ..] in [keys::TENSORBOARD, keys::CSV_MONITOR] {
                if self.resolved.flag(key) {
                    tracing::warn!(
                        "`{key}` has no effect unless the program opens a `zero_monitor::Monitor`"
                    );
                }
            }
        }
    }

    /// The keys that were read and have no effect, sorted by key.
    pub fn notices(&self) -> &[Notice] {
        &self.notices
    }

    /// Every key that bears on training with its value, sorted by key. Configs with equal entries train alike.
    pub fn entries(&self) -> Vec<(String, String)> {
        let bears = |(key, _): &(&&str, &Setting)| match key.split_once('.') {
            Some(("fp16", _)) => **key == keys::FP16 || self.resolved.flag(keys::FP16),
            Some(("tensorboard" | "csv_monitor", _)) => false,
            _ => true,
        };
        self.resolved
            .0
            .iter()
            .filter(bears)
            .map(|(key, value)| match self.foreign_optimizer() {
                Some(section) if *key == keys::OPTIMIZER => ((*key).to_owned(), section.to_string()),
                _ => ((*key).to_owned(), value.to_string()),
            })
            .collect()
    }

    /// Whether the next whole unit is in flight even if `prefetch_bucket_size` is smaller: nobody chose that size.
    pub(crate) fn prefetches_whole_units(&self) -> bool {
        self.history.preset || self.history.auto_prefetch
    }

    /// Whether the config itself gave `key` its value, so that it cannot be filled with another.
    pub(crate) fn is_written(&self, key: &str) -> bool {
        self.history.written.contains(&key)
    }

    /// This config with a key of `zero_optimization` set, whatever it said.
    pub(crate) fn with_zero(&self, key: &str, value: impl Into<Value>) -> Result<Self, ConfigError> {
        let is_it = |name: &&str| name.strip_prefix("zero_optimization.") == Some(key);
        let key = keys::HONOURED.iter().map(|row| row.0).find(is_it).expect("the key takes effect");
        let mut given = self.given.clone();
        given.insert(key, walk::convert(key, key, &value.into())?);
        Self::assemble(given, self.texts.clone(), self.history.clone(), self.notices.clone())
    }

    pub(crate) fn offload_param(&self) -> Offload {
        Offload::new(&self.resolved, &self.texts, keys::OFFLOAD_PARAM)
    }

    pub(crate) fn offload_optimizer(&self) -> Offload {
        Offload::new(&self.resolved, &self.texts, keys::OFFLOAD_OPTIMIZER)
    }

    pub(crate) fn scheduler(&self) -> Result<Scheduler, ConfigError> {
        Scheduler::new(&self.resolved)
    }

    pub(crate) fn loss_scale(&self) -> LossScale {
        LossScale::new(&self.resolved)
    }
}

/// A JSON or Hjson file, with its keys unchecked.
pub(crate) fn read_json(path: &Path) -> Result<Value, ConfigError> {
    let read = || {
        let mut bytes = Vec::new();
        File::open(path)?.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
        if bytes.len() as u64 > MAX_FILE_BYTES {
            return Err(io::Error::other("it is over 1 MiB, too large for a config"));
        }
        Ok(bytes)
    };
    syntax::parse(&syntax::decode(
        &read().map_err(|cause| ConfigError::Read { path: path.to_owned(), cause })?,
    )?)
}

impl FromStr for Config {
    type Err = ConfigError;

    fn from_str(text: &str) -> Result<Self, ConfigError> {
        Self::from_json(syntax::parse(text)?)
    }
}

/// Stage 3 in fp32 with AdamW and one sample a rank. Each unit's weights are freed after use, and the next
/// whole unit is always being gathered.
impl Default for Config {
    fn default() -> Self {
        let json = json!({
            "train_micro_batch_size_per_gpu": "auto",
            "zero_optimization": {
                "stage": 3,
                "max_reuse_distance": 0,
                "prefetch_bucket_size": 5_000_000,
                "reduce_bucket_size": 5_000_000,
            },
        });
        let history = History { preset: true, ..History::default() };
        Self { history, ..Self::from_json(json).expect("the default config is valid") }
    }
}
