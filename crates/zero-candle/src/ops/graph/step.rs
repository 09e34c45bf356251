//! One op's part of a backward pass: the gradients that it is given, and where it sends its own.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use candle_core::{Error, Result, Shape, Tensor};
use parking_lot::Mutex;

use super::{Term, frozen, outputs, pass};

/// From the output's gradient, an entry for each argument.
type Backward = Box<dyn Fn(&Tensor) -> Result<Vec<Option<Term>>> + Send + Sync>;

pub(super) struct Step {
    name: &'static str,
    /// The output's. A gradient that comes through [`reshape`](super::reshape) has another.
    shape: Shape,
    /// One for each argument that needs a gradient.
    edges: Vec<Option<Edge>>,
    backward: Backward,
    uses: AtomicUsize,
    /// The output's gradients, by backward pass and by use. So passes on several threads stay apart, and what a
    /// failed pass left behind is never counted twice.
    received: Mutex<BTreeMap<(usize, usize), Tensor>>,
}

impl Step {
    pub fn new(name: &'static str, shape: Shape, edges: Vec<Option<Edge>>, backward: Backward) -> Self {
        Self { name, shape, edges, backward, uses: AtomicUsize::new(0), received: Mutex::default() }
    }

    /// A place for one more use's gradient.
    pub fn slot(step: &Arc<Self>) -> GradSlot {
        GradSlot { step: Arc::clone(step), index: step.uses.fetch_add(1, Ordering::Relaxed) }
    }

    /// Sums this pass's gradients in the order of their uses, and sends the arguments' on. Returns what candle is
    /// to add to each parent's.
    pub fn run(&self) -> Result<Vec<Option<Tensor>>> {
        let (pass, missing) = (pass::current(), || Error::BackwardNotSupported { op: self.name });
        let parts: Vec<_> = self.received.lock().extract_if((pass, 0)..(pass + 1, 0), |_, _| true).collect();
        let add = |total: Option<_>, (_, part): (_, Tensor)| {
            let part = if part.shape() == &self.shape { part } else { part.reshape(&self.shape)? };
            sum(total.as_ref(), part).map(Some)
        };
        let dy = parts.into_iter().try_fold(None, add)?.ok_or_else(missing)?;
        let gradients = self.edges.iter().zip((self.backward)(&dy)?);
        let sent = gradients.filter_map(|(edge, gradient)| Some((edge.as_ref()?, gradient)));
        sent.map(|(edge, gradient)| edge.send(gradient.ok_or_else(missing)?, &dy)).collect()
    }
}

/// One use's place in a step's `received`.
pub(super) struct GradSlot {
    step: Arc<Step>,
    index: usize,
}

impl GradSlot {
    pub fn put(&self, gradient: Tensor) {
        self.step.received.lock().insert((pass::current(), self.index), gradient);
    }
}

/// The way from an op to one of its arguments.
pub(super) struct Edge {
    /// The argument, or its token.
    pub parent: Tensor,
    slot: Option<GradSlot>,
}

impl Edge {
    /// An edge to each argument that needs a gradient.
    pub fn all(arguments: &[Option<&Tensor>]) -> Vec<Option<Self>> {
        let to = |argument: &Tensor| match outputs::find(argument) {
            Some(producer) => Self { parent: producer.token.clone(), slot: Some(Step::slot(&producer.step)) },
            None => Self { parent: argument.clone(), slot: None },
        };
        arguments.iter().map(|argument| argument.filter(|x| frozen::needs_gradient(x)).map(to)).collect()
    }

    /// Delivers a gradient made from `dy`, and returns what candle is to add to the parent's.
    pub fn send(&self, gradient: Term, dy: &Tensor) -> Result<Option<Tensor>> {
        match &self.slot {
            Some(slot) => {
                slot.put(gradient.compute()?);
                Ok(Some(self.parent.detach()))
            }
            None if self.parent.is_variable() => pass::collect(&self.parent, gradient, dy),
            None => gradient.compute().map(Some),
        }
    }
}

/// The steps behind `edges`, each before those that made its arguments. `None` if one of candle's ops is among them.
pub(super) fn in_order(edges: &[Option<Edge>]) -> Option<Vec<&Step>> {
    fn visit<'a>(
        edges: &'a [Option<Edge>],
        seen: &mut HashSet<*const Step>,
        order: &mut Vec<&'a Step>,
    ) -> Option<()> {
        for edge in edges.iter().flatten().filter(|edge| !edge.parent.is_variable()) {
            let step = &*edge.slot.as_ref()?.step;
            if seen.insert(step) {
                visit(&step.edges, seen, order)?;
                order.push(step);
            }
        }
        Some(())
    }
    let mut order = Vec::new();
    visit(edges, &mut HashSet::new(), &mut order)?;
    order.reverse();
    Some(order)
}

pub(super) fn sum(earlier: Option<&Tensor>, gradient: Tensor) -> Result<Tensor> {
    match earlier {
        Some(earlier) if crate::ops::check::is_supported(gradient.dtype()) => {
            crate::ops::add(&earlier.detach(), &gradient)
        }
        Some(earlier) => earlier.detach() + gradient,
        None => Ok(gradient),
    }
}
