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
#[non_exhaustive]
pub struct Metrics {
    /// Counted from 1.
    pub step: u64,
    /// None if it is not finite.
    pub loss: Option<f64>,
    /// Before clipping. None if it is not finite.
    pub grad_norm: Option<f64>,
    /// The step's learning rate.
    pub lr: f64,
    /// It is 1 unless the run is in fp16.
    pub loss_scale: f64,
    /// Whether the step changed no weight.
    pub skipped: bool,
    /// The input tokens of all ranks, without padding.
    pub tokens: u64,
    /// Since the step before.
    pub seconds: f64,
    /// The model's operations a second over the devices' peak, if that is known.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub peak_share: Option<f64>,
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
}

/// A line of `eval.jsonl`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Evaluation {
    /// The step that it followed, or 0.
    pub step: u64,
    /// None if there was nothing to predict. In the file, also if it is not finite.
    pub loss: Option<f64>,
    /// The input tokens of all ranks, without padding.
    pub tokens: u64,
    /// How long it took.
    pub seconds: f64,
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
