//! Gradients that need not be computed yet, and their sums.
//!
//! Ops return their weights' gradients as [`Term::Later`] in every pass. A whole pass computes each at once, and a
//! split one after it is over. Both add the same terms in the same order, so they give the same bits.

use candle_core::{Result, Storage, Tensor};

use super::node::is_whole;
use super::step::sum;

type Compute = Box<dyn FnOnce(&[Tensor; 2]) -> Result<Tensor>>;

/// One use's part of a gradient.
pub(in crate::ops) enum Term {
    Ready(Tensor),
    /// A function of these two tensors, whose result shares no storage.
    Later([Tensor; 2], Compute),
}

impl Term {
    /// `compute` must read the values of nothing but `operands`.
    pub fn later(
        operands: [&Tensor; 2],
        compute: impl FnOnce(&[Tensor; 2]) -> Result<Tensor> + 'static,
    ) -> Self {
        Self::Later(operands.map(Tensor::detach), Box::new(compute))
    }

    pub fn compute(self) -> Result<Tensor> {
        match self {
            Self::Ready(gradient) => Ok(gradient),
            Self::Later(operands, compute) => compute(&operands),
        }
    }
}

/// What a tensor has in common with its views.
pub(super) fn address(tensor: &Tensor) -> usize {
    std::ptr::from_ref::<Storage>(&tensor.storage_and_layout().0).addr()
}

/// A variable's gradient.
#[derive(Default)]
pub(crate) struct Sum {
    /// The sum of the first terms.
    total: Option<Tensor>,
    /// Whether another tensor may use the total's storage.
    shared: bool,
    /// The first term that waits, and all after it.
    waiting: Vec<Term>,
    /// What candle's own ops gave, which is added last.
    pub(super) from_candle: Option<Tensor>,
}

impl Sum {
    /// Adds a term that was made from `dy`.
    pub(super) fn add(&mut self, gradient: Tensor, dy: &Tensor) -> Result<()> {
        if self.waits() {
            self.waiting.push(Term::Ready(gradient));
            return Ok(());
        }
        let total = sum(self.total.as_ref(), gradient)?;
        self.shared = !is_whole(&total) || address(&total) == address(dy);
        self.total = Some(total);
        Ok(())
    }

    pub(super) fn defer(&mut self, term: Term) {
        self.waiting.push(term);
    }

    pub(super) fn waits(&self) -> bool {
        !self.waiting.is_empty()
    }

    /// Computes the terms that wait. Callers may take the result's storage, so it has its own, as candle's do.
    pub fn finish(mut self) -> Result<Option<Tensor>> {
        for term in self.waiting {
            (self.total, self.shared) = (Some(sum(self.total.as_ref(), term.compute()?)?), false);
        }
        let finish = |total: Tensor| match &self.from_candle {
            None if self.shared => total.force_contiguous(),
            earlier => sum(earlier.as_ref(), total),
        };
        self.total.map(finish).transpose()
    }
}
