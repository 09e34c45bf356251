//! The optimizer's contract, parameter groups, and Adam.

use zero_device::{AdamJob, AdamStep, Device, View, ViewMut};

use crate::ParamId;
use crate::config::OptimizerConfig;

/// Settings that some parameters have in place of the config's.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Group {
    pub(crate) lr: Option<f64>,
    pub(crate) weight_decay: Option<f64>,
}

impl Group {
    /// A group that follows the config.
    pub fn new() -> Self {
        Self::default()
    }

    /// The learning rate. The schedule keeps its ratio to the config's.
    #[must_use]
    pub fn lr(mut self, lr: f64) -> Self {
        self.lr = Some(lr);
        self
    }

    /// The weight decay.
    #[must_use]
    pub fn weight_decay(mut self, weight_decay: f64) -> Self {
        self.weight_decay = Some(weight_decay);
        self
    }
}

/// A range of this rank's shard of one parameter in a step. The views all have one length, and no padding.
#[derive(Debug)]
#[non_exhaustive]
pub struct Update<'a> {
    /// The parameter.
    pub id: ParamId,
    /// Which update of this parameter it is, from 1. Steps in which no rank used it do not count.
    pub count: u64,
    /// The scheduled learning rate of its group.
    pub lr: f64,
    /// The weight decay of its group.
    pub weight_decay: f64,
    /// What to multiply the gradient by, to undo the loss scale and to clip.
    pub gradient_scale: f64,
    /// The fp32 gradient, summed over ranks and micro-batches.
    pub gradient: View<'a>,
    /// The fp32 weights to update.
    pub master: ViewMut<'a>,
    /// One fp32 view for each name in [`Optimizer::state`], zero at first.
    pub state: Vec<ViewMut<'a>>,
    /// The half-precision weights, for an optimizer that [writes them](Optimizer::writes_weights).
    pub weight: Option<ViewMut<'a>>,
}

/// An element-wise update rule over fp32 shards. Its state is declared, and kept for it.
pub trait Optimizer: Send {
    /// The names of the fp32 values that it keeps for each element.
    fn state(&self) -> &[&str];

    /// Updates the master weights and the state of parameters that got a gradient.
    ///
    /// With offloaded state it is called many times a step, each time with a few ranges, and `device` is the host.
    fn update(&mut self, device: &Device, updates: Vec<Update<'_>>) -> anyhow::Result<()>;

    /// Whether `update` also rounds the master into [`Update::weight`]. If not, a second pass does.
    fn writes_weights(&self) -> bool {
        false
    }
}

/// Adam or AdamW, as PyTorch defines them.
pub(crate) struct Adam(pub OptimizerConfig);

impl Adam {
    fn coefficients(&self, update: &Update<'_>) -> AdamStep {
        let betas = <[f64; 2]>::from(self.0.betas());
        let [mean_correction, variance_correction] = betas
            .map(|beta| if self.0.bias_correction() { 1.0 - beta.powf(update.count as f64) } else { 1.0 });
        let (l2, decay) =
            if self.0.decoupled() { (0.0, update.weight_decay) } else { (update.weight_decay, 0.0) };
        AdamStep {
            gradient_scale: update.gradient_scale as f32,
            l2: l2 as f32,
            shrink: (1.0 - update.lr * decay) as f32,
            betas: betas.map(|beta| beta as f32),
            complements: betas.map(|beta| (1.0 - beta) as f32),
            step_size: (update.lr / mean_correction) as f32,
            deviation_scale: variance_correction.sqrt().recip() as f32,
            // An element that never had a gradient would otherwise become 0 / 0.
            eps: (self.0.eps() as f32).max(f32::MIN_POSITIVE),
        }
    }
}

impl Optimizer for Adam {
    fn state(&self) -> &[&str] {
        &["exp_avg", "exp_avg_sq"]
    }

    fn update(&mut self, device: &Device, updates: Vec<Update<'_>>) -> anyhow::Result<()> {
        let jobs = updates.into_iter().map(|update| {
            let step = self.coefficients(&update);
            let Update { gradient, master, state, weight, .. } = update;
            let [mean, variance] = state.try_into().expect("there is a view for each declared state");
            AdamJob { step, gradient, master, mean, variance, weight }
        });
        Ok(device.adam(jobs.collect())?)
    }

    fn writes_weights(&self) -> bool {
        true
    }
}
