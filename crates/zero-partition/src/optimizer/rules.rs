//! The optimizers that a config can name, on the device's kernels.

use anyhow::{bail, ensure};
use zero_device::{AdamJob, AdamStep, Device, MomentumJob, MomentumStep};
use zero_ops::gemm::Gemm;

use super::{Optimizer, Update, muon};
use crate::config::{Config, UpdateRule};
use crate::error::{Error, Result};
use crate::param::ParamSpec;

/// The coefficients of one update, for the kernel that serves the rule.
enum Step {
    Adam(AdamStep),
    Momentum(MomentumStep),
}

impl UpdateRule {
    /// The rule for the parameters that are updated element by element.
    fn element_wise(self) -> Self {
        match self {
            Self::Muon { betas, eps, decoupled, .. } => {
                Self::Adam { betas, eps, decoupled, bias_correction: true }
            }
            other => other,
        }
    }

    fn coefficients(self, update: &Update<'_>) -> anyhow::Result<Step> {
        let (gradient_scale, lr) = (update.gradient_scale as f32, update.lr);
        let (l2, shrink) = match self {
            Self::Adam { decoupled: false, .. } | Self::Sgd { .. } => (update.weight_decay as f32, 1.0),
            _ => (0.0, (1.0 - lr * update.weight_decay) as f32),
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
        Ok(match self {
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
            Self::Muon { .. } | Self::Other => {
                bail!("the config's optimizer is not built in; update with your own")
            }
        })
    }

    /// `gemm` is made when Muon first needs it.
    fn apply(self, gemm: &mut Option<Gemm>, device: &Device, updates: Vec<Update<'_>>) -> anyhow::Result<()> {
        let (mut adam, mut momentum) = (Vec::new(), Vec::new());
        for update in updates {
            // The state tells a matrix apart, so an optimizer that wraps this one may split the parameters its own way.
            if let (Self::Muon { momentum, .. }, [_]) = (self, &update.state[..]) {
                let gemm = match gemm {
                    Some(gemm) => gemm,
                    None => gemm.insert(Gemm::new(device)?),
                };
                muon::update(gemm, momentum, update)?;
                continue;
            }
            let rule = self.element_wise();
            let (step, names) = (rule.coefficients(&update)?, Self::state(&rule));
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
}

impl Optimizer for UpdateRule {
    fn state(&self) -> &[&str] {
        Self::state(self)
    }

    fn state_of(&self, param: &ParamSpec) -> &[&str] {
        if self.needs_whole(param) { &Self::state(self)[..1] } else { Self::state(&self.element_wise()) }
    }

    fn needs_whole(&self, param: &ParamSpec) -> bool {
        matches!(self, Self::Muon { .. }) && muon::takes(param)
    }

    fn update(&mut self, device: &Device, updates: Vec<Update<'_>>) -> anyhow::Result<()> {
        self.apply(&mut None, device, updates)
    }

    fn writes_weights(&self) -> bool {
        true
    }

    fn uses_gpu(&self) -> bool {
        true
    }
}

/// A rule that keeps its handle on cuBLAS, which is slow to make, from one step to the next.
struct Configured {
    rule: UpdateRule,
    gemm: Option<Gemm>,
}

/// The optimizer that `config` names, for parameters on `device`.
pub(crate) fn configured(config: &Config, device: &Device) -> Result<Box<dyn Optimizer>> {
    config.check_optimizer()?;
    let rule = config.optimizer().rule();
    let gemm = matches!(rule, UpdateRule::Muon { .. }).then(|| Gemm::new(device)).transpose();
    let gemm = gemm.map_err(anyhow::Error::from).map_err(Error::callback(|| "starting Muon".into()))?;
    Ok(Box::new(Configured { rule, gemm }))
}

impl Optimizer for Configured {
    fn state(&self) -> &[&str] {
        self.rule.state()
    }

    fn state_of(&self, param: &ParamSpec) -> &[&str] {
        self.rule.state_of(param)
    }

    fn needs_whole(&self, param: &ParamSpec) -> bool {
        self.rule.needs_whole(param)
    }

    fn update(&mut self, device: &Device, updates: Vec<Update<'_>>) -> anyhow::Result<()> {
        self.rule.apply(&mut self.gemm, device, updates)
    }

    fn writes_weights(&self) -> bool {
        self.rule.writes_weights()
    }

    fn uses_gpu(&self) -> bool {
        self.rule.uses_gpu()
    }
}
