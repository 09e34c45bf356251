//! The typed views of a config that the engine works from.

use std::path::PathBuf;

use super::keys::*;
use super::resolve::Resolved;
use super::walk::Texts;

macro_rules! getters {
    ($($(#[$doc:meta])* $name:ident: $type:ty,)*) => {$(
        $(#[$doc])*
        pub fn $name(&self) -> $type {
            self.$name
        }
    )*};
}

/// The `zero_optimization` section. Sizes count elements, not bytes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Zero {
    stage: u8,
    prefetch_bucket_size: usize,
    param_persistence_threshold: usize,
    model_persistence_threshold: usize,
    max_live_parameters: usize,
    max_reuse_distance: usize,
    reduce_bucket_size: usize,
    allgather_bucket_size: usize,
    quantized_weights: bool,
    quantized_nontrainable_weights: bool,
    quantized_gradients: bool,
    hpz_partition_size: usize,
}

impl Zero {
    pub(super) fn new(all: &Resolved) -> Self {
        Self {
            stage: all.count(STAGE) as u8,
            prefetch_bucket_size: all.count(PREFETCH),
            param_persistence_threshold: all.count(PARAM_PERSISTENCE),
            model_persistence_threshold: all.count(MODEL_PERSISTENCE),
            max_live_parameters: all.count(MAX_LIVE),
            max_reuse_distance: all.count(MAX_REUSE),
            reduce_bucket_size: all.count(REDUCE_BUCKET),
            allgather_bucket_size: all.count(ALLGATHER_BUCKET),
            quantized_weights: all.flag(QUANTIZED_WEIGHTS),
            quantized_nontrainable_weights: all.flag(QUANTIZED_FROZEN),
            quantized_gradients: all.flag(QUANTIZED_GRADIENTS),
            hpz_partition_size: all.count(HPZ),
        }
    }

    getters! {
        /// The ZeRO stage, 0 to 3.
        stage: u8,
        /// How much may be gathered ahead of its use.
        prefetch_bucket_size: usize,
        /// Parameters up to this size stay gathered.
        param_persistence_threshold: usize,
        /// The most that such persistent parameters may add up to.
        model_persistence_threshold: usize,
        /// How much may be gathered at once before nothing more is prefetched or kept.
        max_live_parameters: usize,
        /// A parameter stays gathered if it is needed again within this many elements.
        max_reuse_distance: usize,
        /// How many gradient elements may wait to be reduced together.
        reduce_bucket_size: usize,
        /// The most persistent weights that are gathered together after a step.
        allgather_bucket_size: usize,
        /// Whether weights are gathered as int8.
        quantized_weights: bool,
        /// Whether frozen weights are stored as int8.
        quantized_nontrainable_weights: bool,
        /// Whether gradients cross machines as int4.
        quantized_gradients: bool,
        /// How many ranks keep a gathered parameter between them for its later gathers: none below 2.
        hpz_partition_size: usize,
    }
}

/// Where an `offload_param` or `offload_optimizer` section keeps its data.
pub(crate) enum Offload {
    None,
    Cpu,
    Nvme { path: PathBuf, buffers: usize },
}

impl Offload {
    pub(super) fn new(all: &Resolved, texts: &Texts, [device, path, buffers]: OffloadKeys) -> Self {
        match all.word(device) {
            Some("cpu") => Self::Cpu,
            Some("nvme") => Self::Nvme { path: texts[path].clone().into(), buffers: all.count(buffers) },
            _ => Self::None,
        }
    }
}

/// The `optimizer` section.
#[derive(Clone, Debug, PartialEq)]
pub struct OptimizerConfig {
    lr: f64,
    weight_decay: f64,
    rule: UpdateRule,
    /// `adam_lr` and `muon_lr` as multiples of `lr`.
    lr_shares: [f64; 2],
}

/// An optimizer with its own parameters, which have PyTorch's meanings.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum UpdateRule {
    /// Adam or AdamW.
    #[non_exhaustive]
    Adam {
        /// The decay rates of the first and second moments.
        betas: (f64, f64),
        /// Added to the root of the second moment.
        eps: f64,
        /// Whether decay shrinks the weights (AdamW) rather than adding to the gradient.
        decoupled: bool,
        /// Whether the moments are corrected for starting at zero.
        bias_correction: bool,
    },
    /// Stochastic gradient descent. Weight decay adds to the gradient.
    #[non_exhaustive]
    Sgd {
        /// The share of the last step that the next one keeps.
        momentum: f64,
        /// The share of each gradient but the first that is left out of the momentum.
        dampening: f64,
        /// Whether the step looks ahead along the momentum.
        nesterov: bool,
    },
    /// Steps of one size, along the sign of a blend of the moment and the gradient. Decay shrinks the weights.
    #[non_exhaustive]
    Lion {
        /// The moment's share in that blend, and its decay rate.
        betas: (f64, f64),
    },
    /// Orthogonalised Nesterov momentum for hidden matrices, and Adam for the rest.
    #[non_exhaustive]
    Muon {
        /// The decay rate of a matrix's momentum.
        momentum: f64,
        /// Adam's.
        betas: (f64, f64),
        /// Adam's.
        eps: f64,
        /// Adam's. A matrix's decay always shrinks it.
        decoupled: bool,
    },
    /// One that is [not built in](super::Config::foreign_optimizer). It cannot update anything.
    Other,
}

impl UpdateRule {
    /// The names of the fp32 values that it keeps for each element, as PyTorch's optimizers call them. Muon
    /// keeps the first for a matrix, and the others for the rest.
    pub fn state(&self) -> &'static [&'static str] {
        match self {
            Self::Adam { .. } => &["exp_avg", "exp_avg_sq"],
            Self::Sgd { momentum, .. } if *momentum == 0.0 => &[],
            Self::Sgd { .. } => &["momentum_buffer"],
            Self::Lion { .. } => &["exp_avg"],
            Self::Muon { .. } => &["momentum_buffer", "exp_avg", "exp_avg_sq"],
            Self::Other => &[],
        }
    }
}

impl OptimizerConfig {
    pub(super) fn new(all: &Resolved) -> Self {
        let rule = match all.word(OPTIMIZER) {
            Some("SGD") => UpdateRule::Sgd {
                momentum: all.number(MOMENTUM),
                dampening: all.number(DAMPENING),
                nesterov: all.flag(NESTEROV),
            },
            Some("Lion") => UpdateRule::Lion { betas: all.pair(BETAS) },
            Some("Muon") => UpdateRule::Muon {
                momentum: all.number(MOMENTUM),
                betas: all.pair(BETAS),
                eps: all.number(EPS),
                decoupled: all.decouples_decay(),
            },
            Some(OTHER_OPTIMIZER) => UpdateRule::Other,
            _ => UpdateRule::Adam {
                betas: all.pair(BETAS),
                eps: all.number(EPS),
                decoupled: all.decouples_decay(),
                bias_correction: all.flag(BIAS_CORRECTION),
            },
        };
        let lr = all.number(LR);
        let share = |key| if lr > 0.0 && all.0.contains_key(key) { all.number(key) / lr } else { 1.0 };
        Self { lr, weight_decay: all.number(WEIGHT_DECAY), rule, lr_shares: [ADAM_LR, MUON_LR].map(share) }
    }

    /// The multiple of the default group's rate that a parameter gets, by whether it is one of Muon's matrices.
    pub(crate) fn lr_share(&self, is_matrix: bool) -> f64 {
        self.lr_shares[usize::from(is_matrix)]
    }

    getters! {
        /// The learning rate before any schedule.
        lr: f64,
        /// The weight decay.
        weight_decay: f64,
        /// Which optimizer it is.
        rule: UpdateRule,
    }
}

/// The loss scale that the `fp16` section asks for.
#[derive(Clone, Copy, Debug)]
pub(crate) enum LossScale {
    Fixed(f64),
    Dynamic { initial: f64, minimum: f64, window: u64, hysteresis: u64, consecutive: bool },
}

impl LossScale {
    pub(super) fn new(all: &Resolved) -> Self {
        if !all.flag(FP16) {
            Self::Fixed(1.0)
        } else if all.number(LOSS_SCALE) > 0.0 {
            Self::Fixed(all.number(LOSS_SCALE))
        } else {
            Self::Dynamic {
                initial: 2f64.powi(all.count(SCALE_POWER) as i32),
                minimum: all.count(MIN_SCALE) as f64,
                window: all.count(SCALE_WINDOW) as u64,
                hysteresis: all.count(HYSTERESIS) as u64,
                consecutive: all.flag(CONSECUTIVE),
            }
        }
    }
}
