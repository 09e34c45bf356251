//! One run of `zero train` on random tokens.

use std::ffi::OsString;
use std::fs::{self, File};
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::RANKS;
use crate::models::{self, LORA_RANK, SMOL, Shape};
use crate::process::{Usage, WEIGHING_PERIOD, watch};

pub const TOKENS: usize = 256;
const TIMING_PERIOD: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    Lora,
    Full,
}

#[derive(Clone)]
pub struct Run {
    pub model: OsString,
    pub vocabulary: usize,
    pub config: Value,
    pub mode: Mode,
    pub ranks: usize,
    pub threads: usize,
    pub steps: usize,
    /// The lengths that samples are drawn from.
    pub tokens: RangeInclusive<usize>,
    /// Whether to follow memory and page faults.
    pub weigh: bool,
    /// Whether the model must be on disk already.
    pub offline: bool,
    /// Whether each step leaves a checkpoint.
    pub save: bool,
}

/// What was seen from outside at one moment.
pub struct Look {
    pub seconds: f64,
    pub steps_done: usize,
    pub usage: Usage,
}

pub struct Trace {
    /// Each step's wall time.
    pub seconds: Vec<f64>,
    pub looks: Vec<Look>,
    ranks: usize,
    folder: TempDir,
}

#[derive(Deserialize)]
struct Metrics {
    seconds: f64,
    skipped: bool,
}

/// A folder on the build's disk, since the system's temporary one may be in memory.
pub fn scratch() -> Result<TempDir> {
    Ok(tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?)
}

impl Run {
    /// The work of `peers/train.py`.
    pub fn new(mode: Mode, steps: usize) -> Self {
        Self {
            model: "HuggingFaceTB/SmolLM2-135M-Instruct".into(),
            vocabulary: SMOL.vocabulary,
            config: models::config(1),
            mode,
            ranks: RANKS,
            threads: 1,
            steps,
            tokens: TOKENS..=TOKENS,
            weigh: false,
            offline: false,
            save: false,
        }
    }

    /// One rank that keeps its weights whole, and so pays for no gather.
    pub fn unsharded(mode: Mode, steps: usize) -> Self {
        let mut run = Self { ranks: 1, ..Self::new(mode, steps) };
        run.config["zero_optimization"] = json!({"stage": 0});
        run
    }

    fn data(&self) -> String {
        let mut random = fastrand::Rng::with_seed(0);
        let line = |_| {
            let ids: Vec<_> =
                (0..random.usize(self.tokens.clone())).map(|_| random.usize(..self.vocabulary)).collect();
            format!("{}\n", json!({"input_ids": ids}))
        };
        (0..self.steps * self.ranks).map(line).collect()
    }

    /// Runs on a model of this shape with random weights.
    pub fn on_random_model(self, shape: Shape) -> Result<Trace> {
        let folder = scratch()?;
        shape.write(folder.path())?;
        Self { model: folder.path().into(), vocabulary: shape.vocabulary, ..self }.trace()
    }

    pub fn trace(&self) -> Result<Trace> {
        let folder = scratch()?;
        let [data, config, out, log] =
            ["data.jsonl", "config.json", "out", "log"].map(|it| folder.path().join(it));
        fs::write(&data, self.data())?;
        fs::write(&config, self.config.to_string())?;
        let mut command = Command::new(env!("CARGO_BIN_EXE_zero"));
        command.arg("train").arg("--model").arg(&self.model).stderr(File::create(&log)?);
        command.arg("--data").arg(data).arg("--config").arg(config).arg("--out").arg(&out);
        let sizes = [("ranks", self.ranks), ("threads", self.threads), ("seq-len", *self.tokens.end())];
        let lora = (self.mode == Mode::Lora).then_some(("lora", LORA_RANK));
        command.args(sizes.into_iter().chain(lora).map(|(flag, value)| format!("--{flag}={value}")));
        command.args(self.save.then_some("--save-every=1"));
        command.envs(self.offline.then_some(("HF_HUB_OFFLINE", "1")));

        let metrics = || fs::read_to_string(out.join("metrics.jsonl")).unwrap_or_default();
        let (start, mut looks) = (Instant::now(), Vec::new());
        let period = if self.weigh { WEIGHING_PERIOD } else { TIMING_PERIOD };
        watch(command.spawn()?, period, |pid| {
            let usage = if self.weigh { Usage::of(pid) } else { Usage::default() };
            looks.push(Look {
                steps_done: metrics().lines().count(),
                seconds: start.elapsed().as_secs_f64(),
                usage,
            });
        })
        .with_context(|| fs::read_to_string(&log).unwrap_or_default())?;

        let steps = metrics().lines().map(serde_json::from_str).collect::<Result<Vec<Metrics>, _>>()?;
        ensure!(
            steps.len() == self.steps && !steps.iter().any(|step| step.skipped),
            "not every step trained"
        );
        Ok(Trace {
            seconds: steps.iter().map(|step| step.seconds).collect(),
            looks,
            ranks: self.ranks,
            folder,
        })
    }
}

impl Trace {
    /// The first look after this many steps.
    pub fn after(&self, steps: usize) -> Result<&Look> {
        self.looks.iter().find(|look| look.steps_done >= steps).context("the run ended early")
    }

    /// The peak memory a rank until this many steps were done, or in the whole run.
    pub fn peak_mib(&self, steps: Option<usize>) -> f64 {
        let looks = self.looks.iter().filter(|look| steps.is_none_or(|steps| look.steps_done < steps));
        looks.map(|look| look.usage.mib).fold(0.0, f64::max) / self.ranks as f64
    }

    /// The page faults of a rank in a step, from the end of step `from` to the last look before the run's last
    /// step ended.
    pub fn faults_a_step(&self, from: usize) -> Result<f64> {
        let first = self.after(from)?;
        let last = self.looks.iter().rfind(|look| look.steps_done < self.seconds.len());
        let last =
            last.filter(|last| last.seconds > first.seconds).context("the steps were too quick to follow")?;
        let steps = last.steps_done + 1 - first.steps_done;
        Ok((last.usage.page_faults - first.usage.page_faults) as f64 / (steps * self.ranks) as f64)
    }

    pub fn checkpoint(&self, step: usize) -> PathBuf {
        self.folder.path().join(format!("out/checkpoints/step-{step}"))
    }

    pub fn adapter(&self) -> PathBuf {
        self.folder.path().join("out/final/adapter_model.safetensors")
    }
}
