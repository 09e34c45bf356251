//! The words in which a schedule is written.

use crate::engine::units::differentiated;
use crate::topology::Placement;

/// What a batch is run for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Mode {
    /// The loss, its gradients and a step.
    Train,
    /// The loss and its gradients, which wait for [`Engine::step`](crate::Engine::step).
    Backward,
    /// The loss alone.
    Evaluate,
    /// The last unit's outputs, whatever they are.
    Predict,
}

impl Mode {
    /// Whether it has backward passes.
    pub fn trains(self) -> bool {
        matches!(self, Self::Train | Self::Backward)
    }
}

/// What a pass computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Direction {
    /// From inputs to outputs.
    Forward,
    /// From the outputs' gradients to the inputs', and to the parameters' unless a `Weights` pass is planned for that.
    Backward,
    /// The parameters' gradients that a backward pass left, and their reduction. It takes no gather and no message.
    Weights,
}

/// One micro-batch through one chunk of units.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Pass {
    /// What it computes.
    pub direction: Direction,
    /// The chunk, as the placement numbers them.
    pub chunk: usize,
    /// The micro-batch, among this rank's.
    pub micro: usize,
}

impl Pass {
    /// The units whose parameters it needs gathered, in order.
    pub(crate) fn units(self, placement: &Placement, first_trainable: usize) -> Vec<usize> {
        let units = placement.units(self.chunk);
        match self.direction {
            Direction::Forward => units.collect(),
            Direction::Backward => differentiated(units, first_trainable).rev().collect(),
            Direction::Weights => Vec::new(),
        }
    }
}
