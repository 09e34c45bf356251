//! The lines of a run's `metrics.jsonl` and `eval.jsonl`.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::path::Path;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use zero_partition::StepReport;

pub(crate) const METRICS: &str = "metrics.jsonl";
pub(crate) const EVALUATIONS: &str = "eval.jsonl";

/// A line of `metrics.jsonl`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Metrics {
    pub(crate) step: u64,
    pub(crate) loss: Option<f64>,
    pub(crate) grad_norm: Option<f64>,
    pub(crate) lr: f64,
    pub(crate) loss_scale: f64,
    pub(crate) skipped: bool,
    pub(crate) tokens: u64,
    pub(crate) seconds: f64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) peak_share: Option<f64>,
}

impl Metrics {
    /// The line of the step that gave `report`.
    pub fn new(loss: f64, report: &StepReport, tokens: u64, seconds: f64) -> Self {
        Self {
            step: report.step(),
            loss: Some(loss).filter(|loss| loss.is_finite()),
            grad_norm: report.grad_norm(),
            lr: report.lr(),
            loss_scale: report.loss_scale(),
            skipped: report.skipped(),
            tokens,
            seconds,
            peak_share: None,
        }
    }

    /// With the step's [share of the peak](Self::peak_share), if that is known.
    #[must_use]
    pub fn with_peak_share(self, peak_share: Option<f64>) -> Self {
        Self { peak_share, ..self }
    }

    /// Counted from 1.
    pub fn step(&self) -> u64 {
        self.step
    }

    /// None if it is not finite.
    pub fn loss(&self) -> Option<f64> {
        self.loss
    }

    /// Before clipping. None if it is not finite.
    pub fn grad_norm(&self) -> Option<f64> {
        self.grad_norm
    }

    /// The step's learning rate.
    pub fn lr(&self) -> f64 {
        self.lr
    }

    /// It is 1 unless the run is in fp16.
    pub fn loss_scale(&self) -> f64 {
        self.loss_scale
    }

    /// Whether the step changed no weight.
    pub fn skipped(&self) -> bool {
        self.skipped
    }

    /// The input tokens of all ranks, without padding.
    pub fn tokens(&self) -> u64 {
        self.tokens
    }

    /// Since the step before.
    pub fn seconds(&self) -> f64 {
        self.seconds
    }

    /// The model's operations a second over the devices' peak, if that is known.
    pub fn peak_share(&self) -> Option<f64> {
        self.peak_share
    }
}

/// A line of `eval.jsonl`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Evaluation {
    pub(crate) step: u64,
    pub(crate) loss: Option<f64>,
    pub(crate) tokens: u64,
    pub(crate) seconds: f64,
}

impl Evaluation {
    /// The line of an evaluation over `tokens` after `step`, for a program that does not use [`evaluate`](crate::evaluate).
    pub fn new(step: u64, loss: Option<f64>, tokens: u64, seconds: f64) -> Self {
        Self { step, loss, tokens, seconds }
    }

    /// The step that it followed, or 0.
    pub fn step(&self) -> u64 {
        self.step
    }

    /// None if there was nothing to predict. In the file, also if it is not finite.
    pub fn loss(&self) -> Option<f64> {
        self.loss
    }

    /// The input tokens of all ranks, without padding.
    pub fn tokens(&self) -> u64 {
        self.tokens
    }

    /// How long it took.
    pub fn seconds(&self) -> f64 {
        self.seconds
    }
}

/// The records of a file, if it is there.
pub(crate) fn read<T: DeserializeOwned>(path: &Path) -> impl Iterator<Item = T> + use<T> {
    let lines = File::open(path).into_iter().flat_map(|file| BufReader::new(file).lines());
    lines.map_while(|line| serde_json::from_str(&line.ok()?).ok())
}

/// Appends a line in one write, so that a reader never sees half of one.
pub(crate) fn append(mut file: &File, line: &impl Serialize) -> io::Result<()> {
    file.write_all((serde_json::to_string(line)? + "\n").as_bytes())
}

/// Ends `file` after the whole lines at its start that are to be kept, and returns those.
pub(crate) fn cut_back<T: DeserializeOwned>(file: &File, keep: impl Fn(&T) -> bool) -> io::Result<Vec<T>> {
    let (mut reader, mut line, mut kept, mut len) = (BufReader::new(file), Vec::new(), Vec::new(), 0);
    loop {
        line.clear();
        reader.read_until(b'\n', &mut line)?;
        match serde_json::from_slice(&line) {
            Ok(record) if keep(&record) && line.ends_with(b"\n") => kept.push(record),
            _ => return file.set_len(len).map(|()| kept),
        }
        len += line.len() as u64;
    }
}
