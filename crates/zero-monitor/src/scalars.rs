//! The numbers of one step.

use zero_partition::StepReport;

/// Named values at one step. Each name is a series: the tag `Train/Samples/NAME`, and a table.
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Scalars {
    pub(crate) step: u64,
    /// All finite.
    pub(crate) values: Vec<(&'static str, f64)>,
}

impl Scalars {
    /// The training loss, under DeepSpeed's name. The curve draws it.
    pub const LOSS: &str = "train_loss";
    /// The loss on held-out data. The curve draws it.
    pub const EVAL_LOSS: &str = "eval_loss";
    /// The learning rate, under DeepSpeed's name.
    pub const LR: &str = "lr";
    /// The loss scale, under DeepSpeed's name. It is recorded only in fp16.
    pub const LOSS_SCALE: &str = "loss_scale";
    /// The gradients' norm before clipping.
    pub const GRAD_NORM: &str = "grad_norm";

    /// No values yet, after `step` steps.
    pub fn new(step: u64) -> Self {
        Self { step, values: Vec::new() }
    }

    /// A training step's loss, rate, loss scale and gradient norm.
    pub fn of_step(loss: f64, report: &StepReport) -> Self {
        Self::new(report.step())
            .with(Self::LOSS, loss)
            .with(Self::LR, report.lr())
            .with(Self::LOSS_SCALE, report.loss_scale())
            .with(Self::GRAD_NORM, report.grad_norm())
    }

    /// Adds a value, unless it is missing or not finite.
    pub fn with(mut self, name: &'static str, value: impl Into<Option<f64>>) -> Self {
        self.values.extend(value.into().filter(|value| value.is_finite()).map(|value| (name, value)));
        self
    }
}

/// A series' name and a finite value.
pub(crate) type Scalar = (&'static str, f64);
