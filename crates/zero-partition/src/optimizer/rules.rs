//! The optimizers that a config can name, on the device's kernels.

use anyhow::ensure;
use zero_device::{AdamJob, AdamStep, Device, MomentumJob, MomentumStep};

use super::{Optimizer, Update};
use crate::config::UpdateRule;

/// The coefficients of one update, for the kernel that serves the rule.
enum Step {
    Adam(AdamStep),
    Momentum(MomentumStep),
}

impl UpdateRule {
    fn coefficients(self, update: &Update<'_>) -> Step {
        let (gradient_scale, lr) = (update.gradient_scale as f32, update.lr);
        let (l2, shrink) = match self {
            Self::Adam { decoupled: false, .. } | Self::Sgd { .. } => (update.weight_decay as f32, 1.0),
            Self::Adam { .. } | Self::Lion { .. } => (0.0, (1.0 - lr * update.weight_decay) as f32),
        };
        let scheduled = |betas| <[f64; 2]>::from(update.betas.unwrap_or(betas));
        let narrow = |pair: [f64; 2]| pair.map(|share| share as f32);
        let blend = |direction, carry, signed| {
            let (direction, carry) = (narrow(direction), narrow(carry));
            Step::Momentum(MomentumStep {
                gradient_scale,
                l2,
                shrink,
                lr: lr as f32,
                direction,
                carry,
                signed,
            })
        };
        match self {
            Self::Adam { betas, eps, bias_correction, .. } => {
                let betas = scheduled(betas);
                let [mean_correction, variance_correction] = betas
                    .map(|beta| if bias_correction { 1.0 - beta.powf(update.count as f64) } else { 1.0 });
                Step::Adam(AdamStep {
                    gradient_scale,
                    l2,
                    shrink,
                    betas: narrow(betas),
                    complements: narrow(betas.map(|beta| 1.0 - beta)),
                    step_size: (lr / mean_correction) as f32,
                    deviation_scale: variance_correction.sqrt().recip() as f32,
                    // An element that never had a gradient would otherwise become 0 / 0.
                    eps: (eps as f32).max(f32::MIN_POSITIVE),
                })
            }
            Self::Sgd { momentum, nesterov: true, .. } => {
                blend([momentum * momentum, 1.0 + momentum], [momentum, 1.0], 0)
            }
            Self::Sgd { momentum, dampening, .. } => {
                // As in PyTorch, the first gradient enters whole, and so does each if there is no momentum.
                let carry =
                    [momentum, if update.count == 1 || momentum == 0.0 { 1.0 } else { 1.0 - dampening }];
                blend(carry, carry, 0)
            }
            Self::Lion { betas } => {
                let [direction, carry] = scheduled(betas).map(|beta| [beta, 1.0 - beta]);
                blend(direction, carry, 1)
            }
        }
    }
}

impl Optimizer for UpdateRule {
    fn state(&self) -> &[&str] {
        Self::state(self)
    }

    fn update(&mut self, device: &Device, updates: Vec<Update<'_>>) -> anyhow::Result<()> {
        let (mut adam, mut momentum) = (Vec::new(), Vec::new());
        for update in updates {
            let (step, names) = (self.coefficients(&update), Self::state(self));
            ensure!(
                update.state.len() == names.len(),
                "this rule's state is {names:?}; pass exactly those views"
            );
            let Update { gradient, master, mut state, weight, .. } = update;
            match step {
                Step::Adam(step) => {
                    let [mean, variance] = state.try_into().expect("the views were counted");
                    adam.push(AdamJob { step, gradient, master, mean, variance, weight });
                }
                Step::Momentum(step) => {
                    momentum.push(MomentumJob { step, gradient, master, moment: state.pop(), weight })
                }
            }
        }
        Ok(if momentum.is_empty() { device.adam(adam) } else { device.momentum(momentum) }?)
    }

    fn writes_weights(&self) -> bool {
        true
    }

    fn uses_gpu(&self) -> bool {
        true
    }
}
