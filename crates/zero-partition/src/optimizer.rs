//! The optimizer's contract, and parameter groups.

mod muon;
pub(crate) mod owners;
mod rules;

pub(crate) use rules::configured;
use zero_device::{Device, View, ViewMut};

use crate::error::{Error, Result};
use crate::param::{ParamId, ParamSpec};

/// The name of the master weights among a parameter's state.
pub(crate) const MASTER: &str = "master";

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

/// One parameter in a step: a range of this rank's shard, or all of it if it is [needed whole](Optimizer::needs_whole).
/// The views all have one length, and no padding.
#[derive(Debug)]
#[non_exhaustive]
pub struct Update<'a> {
    /// The parameter.
    pub id: ParamId,
    /// The whole parameter's shape.
    pub shape: &'a [usize],
    /// Where the views start in the flattened parameter.
    pub offset: usize,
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
    /// One fp32 view for each name in [`Optimizer::state_of`], zero at first.
    pub state: Vec<ViewMut<'a>>,
    /// The half-precision weights, for an optimizer that [writes them](Optimizer::writes_weights).
    pub weight: Option<ViewMut<'a>>,
}

/// An update rule over fp32 shards or whole parameters. Its state is declared, and kept for it: sharded, offloaded,
/// checkpointed and resharded. Methods that are added later will have defaults.
///
/// The config's own rule, [`UpdateRule`](crate::config::UpdateRule), implements it, so another optimizer can wrap that.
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

    /// Those of the [names](Self::state) that it keeps for this parameter: by default, all.
    fn state_of(&self, param: &ParamSpec) -> &[&str] {
        let _ = param;
        self.state()
    }

    /// Whether this parameter's update needs all its elements at once, as Muon's and LAMB's do. Each such parameter
    /// then goes whole to one of the ranks that shard it, and the results go back to the shards. Owners are balanced,
    /// and hold a bucket at a time. Which rank owns what depends on the layout, so keep nothing about it in `self`.
    ///
    /// ```
    /// use zero_partition::{Buffer, Config, DType, Device, Job, Optimizer, ParamId, ParamSpec, Setup, Update};
    ///
    /// /// Steps of one length, whatever the gradient's.
    /// struct Normalised;
    ///
    /// impl Optimizer for Normalised {
    ///     fn state(&self) -> &[&str] {
    ///         &[]
    ///     }
    ///
    ///     fn needs_whole(&self, _: &ParamSpec) -> bool {
    ///         true
    ///     }
    ///
    ///     fn update(&mut self, _: &Device, updates: Vec<Update<'_>>) -> anyhow::Result<()> {
    ///         for update in updates {
    ///             let gradient = update.gradient.typed::<f32>()?;
    ///             let norm = gradient.iter().map(|value| value * value).sum::<f32>().sqrt();
    ///             for (weight, value) in update.master.typed::<f32>()?.iter_mut().zip(gradient) {
    ///                 *weight -= update.lr as f32 * value / norm;
    ///             }
    ///         }
    ///         Ok(())
    ///     }
    /// }
    ///
    /// let config: Config = "{train_batch_size: 2, optimizer: {params: {lr: 5}}}".parse()?;
    /// let shards = Job::new().threads(2, |comm| {
    ///     let (id, weight) = (ParamId::new(0), ParamSpec::new("weight", [2], DType::F32));
    ///     let mut partition = Setup::new(&comm, &config).optimizer(Normalised).partition(vec![weight])?;
    ///     partition.reduce_scatter(vec![(id, Some(Buffer::from_vec(vec![3.0f32, 4.0])))])?;
    ///     partition.step()?;
    ///     anyhow::Ok(partition.ds_tensor(id)?.to_vec::<f32>()?)
    /// })?;
    /// assert_eq!(shards, [[-3.0], [-4.0]]);
    /// # anyhow::Ok(())
    /// ```
    fn needs_whole(&self, param: &ParamSpec) -> bool {
        let _ = param;
        false
    }

    /// Whether `update` can compute on a GPU's memory, with kernels of its own on
    /// [the views' pointers](View::as_ptr). If not, `device` is always the host, and a GPU's data is copied there
    /// and back.
    fn uses_gpu(&self) -> bool {
        false
    }

    /// Updates the master weights and the state of parameters that got a gradient.
    ///
    /// The views are on `device`. It may be called many times a step, each time with a few ranges or a bucket of whole
    /// parameters. Ranges of offloaded state are updated on the host.
    ///
    /// # Errors
    /// An error on any rank ends the job on all, and may leave some weights updated.
    fn update(&mut self, device: &Device, updates: Vec<Update<'_>>) -> anyhow::Result<()>;

    /// Whether `update` also rounds the master into [`Update::weight`]. If not, a second pass does.
    fn writes_weights(&self) -> bool {
        false
    }
}

/// Refuses names of state that a checkpoint could not tell apart.
pub(crate) fn check_state(optimizer: &dyn Optimizer, specs: &[ParamSpec]) -> Result<()> {
    let own = specs.iter().filter(|spec| spec.is_trainable()).map(|spec| optimizer.state_of(spec));
    for names in [optimizer.state()].into_iter().chain(own) {
        for (at, name) in names.iter().enumerate() {
            if *name == MASTER || names[..at].contains(name) {
                return Err(Error::Layout(format!(
                    "checkpoints would hold `{name}` twice; give the optimizer's states distinct names, other than \
                     `{MASTER}`"
                )));
            } else if !optimizer.state().contains(name) {
                return Err(Error::Layout(format!(
                    "the optimizer's `state_of` names `{name}`; list that in its `state` too"
                )));
            }
        }
    }
    Ok(())
}
