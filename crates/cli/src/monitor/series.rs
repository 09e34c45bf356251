//! The numbers that TensorBoard and the tables get.

use crate::train::Metrics;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Series {
    Loss,
    Rate,
    LossScale,
    GradientNorm,
    Speed,
    EvaluationLoss,
}

/// A finite value of a series.
pub type Scalar = (Series, f64);

impl Series {
    pub const ALL: [Self; 6] =
        [Self::Loss, Self::Rate, Self::LossScale, Self::GradientNorm, Self::Speed, Self::EvaluationLoss];

    /// The first three are DeepSpeed's.
    pub fn name(self) -> &'static str {
        match self {
            Self::Loss => "train_loss",
            Self::Rate => "lr",
            Self::LossScale => "loss_scale",
            Self::GradientNorm => "grad_norm",
            Self::Speed => "tokens_per_second",
            Self::EvaluationLoss => "eval_loss",
        }
    }

    pub fn tag(self) -> String {
        format!("Train/Samples/{}", self.name())
    }
}

/// A step's values. Only a run that `scales` its loss has a loss scale to show.
pub fn of_step(metrics: &Metrics, scales: bool) -> Vec<Scalar> {
    let values = [
        (Series::Loss, metrics.loss),
        (Series::Rate, Some(metrics.lr)),
        (Series::LossScale, scales.then_some(metrics.loss_scale)),
        (Series::GradientNorm, metrics.grad_norm),
        (Series::Speed, Some(metrics.tokens as f64 / metrics.seconds)),
    ];
    values
        .into_iter()
        .filter_map(|(series, value)| Some((series, value.filter(|value| value.is_finite())?)))
        .collect()
}
