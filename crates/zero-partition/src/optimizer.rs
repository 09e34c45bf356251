//! The optimizer's contract, parameter groups, and the optimizers that a config can name.

use anyhow::ensure;
use zero_device::{AdamJob, AdamStep, Device, MomentumJob, MomentumStep, View, ViewMut};

use crate::config::UpdateRule;
use crate::param::ParamId;

/// Settings that some parameters have in place of the config's. [`Setup::group`](crate::Setup::group) names one.
///
/// ```
/// use zero_partition::{Config, DType, Group, Job, ParamSpec, Setup};
///
/// let (comm, config) = (Job::new().join()?, Config::default());
/// let bias = ParamSpec::new("bias", [8], DType::F32).group("no decay");
/// Setup::new(&comm, &config).group("no decay", Group::new().weight_decay(0.0)).partition(vec![bias])?;
/// # anyhow::Ok(())
/// ```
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
    /// The betas to use in place of the optimizer's own, if the schedule sets them, as `OneCycle` does.
    pub betas: Option<(f64, f64)>,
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

/// An element-wise update rule over fp32 shards. Its state is declared, and kept for it: sharded, offloaded,
/// checkpointed and resharded. Methods that are added later will have defaults.
///
/// The config's own rule, [`UpdateRule`], implements it, so another optimizer can wrap that.
///
/// ```
/// use zero_partition::{Buffer, Config, DType, Device, Job, Optimizer, ParamId, ParamSpec, Setup, Update};
///
/// struct Adagrad;
///
/// impl Optimizer for Adagrad {
///     fn state(&self) -> &[&str] {
///         &["sum"]
///     }
///
///     fn update(&mut self, _: &Device, updates: Vec<Update<'_>>) -> anyhow::Result<()> {
///         for mut update in updates {
///             let (weights, sums) = (update.master.typed::<f32>()?, update.state.remove(0).typed::<f32>()?);
///             for ((weight, sum), gradient) in weights.iter_mut().zip(sums).zip(update.gradient.typed::<f32>()?) {
///                 let gradient = gradient * update.gradient_scale as f32;
///                 *sum += gradient * gradient;
///                 *weight -= update.lr as f32 * gradient / (sum.sqrt() + 1e-10);
///             }
///         }
///         Ok(())
///     }
/// }
///
/// let (comm, id) = (Job::new().join()?, ParamId::new(0));
/// let config: Config = "{train_batch_size: 1, optimizer: {params: {lr: 0.25}}}".parse()?;
/// let weight = ParamSpec::new("weight", [1], DType::F32).init(zero_partition::Init::Constant(1.0));
/// let mut partition = Setup::new(&comm, &config).optimizer(Adagrad).partition(vec![weight])?;
/// partition.reduce_scatter(vec![(id, Some(Buffer::from_vec(vec![0.5f32])))])?;
/// partition.step()?;
/// assert_eq!(partition.ds_tensor(id)?.as_slice::<f32>()?, [0.75]);
/// # anyhow::Ok(())
/// ```
pub trait Optimizer: Send {
    /// The names of the fp32 values that it keeps for each element.
    fn state(&self) -> &[&str];

    /// Updates the master weights and the state of parameters that got a gradient.
    ///
    /// With offloaded state it is called many times a step, each time with a few ranges, and `device` is the host.
    ///
    /// # Errors
    /// An error on any rank ends the job on all, and may leave some weights updated.
    fn update(&mut self, device: &Device, updates: Vec<Update<'_>>) -> anyhow::Result<()>;

    /// Whether `update` also rounds the master into [`Update::weight`]. If not, a second pass does.
    fn writes_weights(&self) -> bool {
        false
    }
}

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
}
