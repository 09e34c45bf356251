//! What a planner is told of the model's compute and of the hardware.

use std::fmt;

use crate::error::{Error, Result};

/// The micro-batch that [costs](super::Planner::costs) are asked for, as in the [module's example](super).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Work {
    pub(super) samples: usize,
    pub(super) sequence_ranks: usize,
    pub(super) on_gpus: bool,
}

impl Work {
    /// The samples in it.
    pub fn samples(&self) -> usize {
        self.samples
    }

    /// The ranks that share each sample. Costs are those of one of them.
    pub fn sequence_ranks(&self) -> usize {
        self.sequence_ranks
    }

    /// Whether a GPU computes it.
    pub fn on_gpus(&self) -> bool {
        self.on_gpus
    }
}

/// What a unit costs one rank for one micro-batch, beside its weights and their gradients.
///
/// ```
/// // A linear layer of 1,024 × 1,024 on 512 rows, in fp32. Its tape is its input.
/// let (bytes, flops) = (4.0 * 512.0 * 1024.0, 2.0 * 512.0 * 1024.0 * 1024.0);
/// let cost = zero_partition::plan::UnitCost::new(bytes).tape(bytes).scratch(0.0, bytes).flops(flops, flops, flops);
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[must_use]
pub struct UnitCost {
    pub(super) output: f64,
    pub(super) tape: f64,
    pub(super) taped_gradients: f64,
    /// In the forward pass, and in the backward pass.
    pub(super) scratch: [f64; 2],
    pub(super) exchanged: f64,
    pub(super) forward: f64,
    pub(super) inputs: f64,
    pub(super) weights: f64,
    pub(super) whole_backward: bool,
}

impl UnitCost {
    /// A unit that passes this many bytes to the next.
    pub fn new(output: f64) -> Self {
        Self { output, ..Self::default() }
    }

    /// The bytes that it keeps from its forward pass to its backward pass, unless it is recomputed.
    pub fn tape(self, bytes: f64) -> Self {
        Self { tape: bytes, ..self }
    }

    /// The bytes of weights' gradients that its forward pass makes and keeps beside the tape, as a fused loss does.
    pub fn taped_gradients(self, bytes: f64) -> Self {
        Self { taped_gradients: bytes, ..self }
    }

    /// The most bytes that each of its passes needs beside the tape.
    pub fn scratch(self, forward: f64, backward: f64) -> Self {
        Self { scratch: [forward, backward], ..self }
    }

    /// The bytes that it receives from the other ranks of its sequence, in each pass.
    pub fn exchanged(self, bytes: f64) -> Self {
        Self { exchanged: bytes, ..self }
    }

    /// Whether it keeps the model from [splitting](crate::Model::splits_backward) its backward passes, as zero-bubble
    /// schedules would.
    pub fn whole_backward(self, whole_backward: bool) -> Self {
        Self { whole_backward, ..self }
    }

    /// The floating-point operations of its forward pass, of its inputs' gradients, and of its weights' gradients.
    pub fn flops(self, forward: f64, inputs: f64, weights: f64) -> Self {
        Self { forward, inputs, weights, ..self }
    }
}

/// The hardware that a step's time is modelled for. The default is machines of 8 H100s: 400 TFLOP/s sustained,
/// 3,600 Gbit/s of NVLink, and a 400 Gbit/s network card for each.
///
/// ```
/// // One rank a machine, on slow Ethernet.
/// let rates = zero_partition::plan::Rates::default().tflops(0.1).machine_ranks(1).link_gbits(1.0);
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Rates {
    tflops: Option<f64>,
    link_gbits: f64,
    machine_gbits: f64,
    pub(super) machine_ranks: Option<usize>,
}

const H100_TFLOPS: f64 = 400.0;
/// What each rank of a ring adds to a collective, in seconds.
pub(super) const HOP: f64 = 2e-6;
/// Bytes a second that a rank moves in its GPU's memory, in or to host memory, and to or from disk.
pub(super) const GPU_MEMORY: f64 = 2.5e12;
pub(super) const HOST_MEMORY: f64 = 25e9;
pub(super) const DISK: f64 = 3e9;

impl Default for Rates {
    fn default() -> Self {
        Self { tflops: None, link_gbits: 400.0, machine_gbits: 3600.0, machine_ranks: None }
    }
}

impl Rates {
    /// What a rank sustains while it computes, in 10¹² floating-point operations a second. A plan of CPU ranks
    /// reports its times only if this is stated.
    pub fn tflops(self, tflops: f64) -> Self {
        Self { tflops: Some(tflops), ..self }
    }

    /// Each rank's link to other machines, in Gbit/s each way.
    pub fn link_gbits(self, link_gbits: f64) -> Self {
        Self { link_gbits, ..self }
    }

    /// Each rank's link to the others of its machine, in Gbit/s each way.
    pub fn machine_gbits(self, machine_gbits: f64) -> Self {
        Self { machine_gbits, ..self }
    }

    /// The ranks of one machine. The default is 8 GPUs, or all CPU ranks.
    pub fn machine_ranks(self, ranks: usize) -> Self {
        Self { machine_ranks: Some(ranks), ..self }
    }

    pub(super) fn check(&self) -> Result<()> {
        let rates = [self.sustained(), self.link_gbits, self.machine_gbits];
        match rates.iter().all(|rate| rate.is_finite() && *rate > 0.0) && self.machine_ranks != Some(0) {
            true => Ok(()),
            false => Err(Error::Layout(format!(
                "a plan's rates must be finite and above 0, and its machines not empty, but they are {self:?}"
            ))),
        }
    }

    pub(super) fn states_compute(&self) -> bool {
        self.tflops.is_some()
    }

    fn sustained(&self) -> f64 {
        self.tflops.unwrap_or(H100_TFLOPS)
    }

    pub(super) fn compute(&self, flops: f64) -> f64 {
        flops / (self.sustained() * 1e12)
    }

    /// The seconds of a transfer that uses both links at once.
    pub(super) fn transfer(&self, within: f64, between: f64) -> f64 {
        8e-9 * (within / self.machine_gbits).max(between / self.link_gbits)
    }
}

impl fmt::Display for Rates {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { link_gbits, machine_gbits, .. } = self;
        write!(
            f,
            "{} TFLOP/s, {link_gbits} Gbit/s between machines and {machine_gbits} within",
            self.sustained()
        )
    }
}
