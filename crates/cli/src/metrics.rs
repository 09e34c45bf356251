//! The lines of a run's `metrics.jsonl` and `eval.jsonl`.

use serde::{Deserialize, Serialize};

pub const METRICS: &str = "metrics.jsonl";
pub const EVALUATIONS: &str = "eval.jsonl";

/// A line of `metrics.jsonl`.
#[derive(Debug, Serialize, Deserialize)]
pub struct Metrics {
    pub step: u64,
    /// None if it is not finite, like the norm.
    pub loss: Option<f64>,
    pub grad_norm: Option<f64>,
    pub lr: f64,
    pub loss_scale: f64,
    pub skipped: bool,
    pub tokens: u64,
    pub seconds: f64,
}

/// A line of `eval.jsonl`.
#[derive(Serialize, Deserialize)]
pub struct Evaluation {
    pub step: u64,
    /// None if it is not finite.
    pub loss: Option<f64>,
    pub tokens: u64,
    pub seconds: f64,
}
