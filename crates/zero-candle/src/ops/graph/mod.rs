//! Putting a finished result into candle's graph, with a backward function of any number of arguments.
//!
//! candle adds every gradient to a new tensor of zeros, and in half precision those additions take about as
//! long as a block's matrix products. So between two of our ops, gradients bypass candle:
//!
//! - An op is two nodes. Its *token* is a scalar that runs the backward function, and its output hangs on that.
//! - An op whose argument is such an output hangs on the argument's token instead, and leaves its gradient
//!   in that token's [`Inbox`]. candle then only orders the tokens and adds scalars.
//! - When candle's own ops use the output, its node passes their gradient to the same inbox.

mod node;
mod pass;

use std::collections::{BTreeMap, HashMap};
use std::ops::Deref;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock, OnceLock};

use candle_core::{DType, Error, Result, Tensor, TensorId};
use parking_lot::Mutex;
pub use pass::{backward, backward_from};

/// One entry for each argument. Those of arguments that need none are dropped.
pub(super) type Gradients<const N: usize> = [Option<Tensor>; N];

/// An argument outside the graph. It shares the tensor's storage, so it sees a weight freed and restored.
#[derive(Clone)]
pub(super) struct Argument {
    value: Tensor,
    wanted: bool,
}

impl Argument {
    pub fn new(tensor: &Tensor) -> Self {
        Self { value: tensor.detach(), wanted: tensor.track_op() }
    }

    /// Another value whose gradient is needed whenever this one's is.
    pub fn with_value(&self, value: Tensor) -> Self {
        Self { value, wanted: self.wanted }
    }

    /// Whether it needs a gradient.
    pub fn wanted(&self) -> bool {
        self.wanted
    }

    /// Computes the gradient if it is needed.
    pub fn gradient(&self, compute: impl FnOnce() -> Result<Tensor>) -> Result<Option<Tensor>> {
        self.wanted.then(compute).transpose()
    }
}

impl Deref for Argument {
    type Target = Tensor;

    fn deref(&self) -> &Tensor {
        &self.value
    }
}

/// Returns `output` as a function of `arguments`, whose gradients `backward` makes from the output's.
///
/// The output's storage is taken, so nothing may share it. A gradient may share only the one it is made from.
pub(super) fn record<const N: usize>(
    name: &'static str,
    arguments: [Option<&Tensor>; N],
    output: Tensor,
    backward: impl Fn(&Tensor) -> Result<Gradients<N>> + Send + Sync + 'static,
) -> Result<Tensor> {
    record_any(name, &arguments, output, Box::new(move |dy| backward(dy).map(Vec::from)))
}

/// The result of an op that has nothing to compute: zeros, with zeros for gradients.
pub(super) fn record_empty<const N: usize>(
    name: &'static str,
    arguments: [Option<&Tensor>; N],
    output: Tensor,
) -> Result<Tensor> {
    let kept = arguments.map(|argument| argument.map(Argument::new));
    record(name, arguments, output, move |_| {
        let mut gradients = [const { None }; N];
        for (gradient, argument) in gradients.iter_mut().zip(&kept) {
            if let Some(argument) = argument {
                *gradient = argument.gradient(|| argument.zeros_like())?;
            }
        }
        Ok(gradients)
    })
}

type Backward = Box<dyn Fn(&Tensor) -> Result<Vec<Option<Tensor>>> + Send + Sync>;

fn record_any(
    name: &'static str,
    arguments: &[Option<&Tensor>],
    output: Tensor,
    backward: Backward,
) -> Result<Tensor> {
    let edges: Vec<_> =
        arguments.iter().map(|argument| argument.filter(|x| x.track_op()).map(Edge::to)).collect();
    let parents: Vec<_> = edges.iter().flatten().map(|edge| edge.parent.clone()).collect();
    if parents.is_empty() {
        return Ok(output);
    }
    let inbox = Arc::new(Inbox::default());
    let received = Arc::clone(&inbox);
    let run = move |signal: &Tensor| {
        let dy = received.take()?.ok_or(Error::BackwardNotSupported { op: name })?;
        let gradients =
            edges.iter().zip(backward(&dy)?).filter_map(|(edge, gradient)| Some((edge.as_ref()?, gradient)));
        let send = |(edge, gradient): (&Edge, Option<_>)| {
            edge.send(gradient.ok_or(Error::BackwardNotSupported { op: name })?, &dy, signal)
        };
        gradients.map(send).collect()
    };
    let token = node::link(name, &parents, Tensor::zeros((), DType::F32, output.device())?, Box::new(run))?;

    let (outlet, listing) = (Inbox::outlet(&inbox), Arc::new(Listing::default()));
    let (kept, signal) = (Arc::clone(&listing), token.detach());
    let pass_on = move |dy: &Tensor| {
        let _listed_while_this_node_lives = &kept;
        outlet.put(dy.clone());
        Ok(vec![Some(signal.clone())])
    };
    let output = node::link(name, std::slice::from_ref(&token), output, Box::new(pass_on))?;
    OUTPUTS.lock().insert(*listing.0.get_or_init(|| output.id()), (token, inbox));
    Ok(output)
}

type Outputs = HashMap<TensorId, (Tensor, Arc<Inbox>)>;

/// The token and the inbox behind each of our outputs that is alive. A tensor does not reveal its op.
static OUTPUTS: LazyLock<Mutex<Outputs>> = LazyLock::new(Mutex::default);

/// Removes an output from [`OUTPUTS`] when dropped.
#[derive(Default)]
struct Listing(OnceLock<TensorId>);

impl Drop for Listing {
    fn drop(&mut self) {
        let entry = self.0.get().and_then(|id| OUTPUTS.lock().remove(id));
        // Outside the lock, since the token may be the last to hold other outputs.
        drop(entry);
    }
}

/// The way from an op to one of its arguments.
struct Edge {
    /// The argument, or its token.
    parent: Tensor,
    outlet: Option<Outlet>,
}

impl Edge {
    fn to(argument: &Tensor) -> Self {
        match OUTPUTS.lock().get(&argument.id()) {
            Some((token, inbox)) => Self { parent: token.clone(), outlet: Some(Inbox::outlet(inbox)) },
            None => Self { parent: argument.clone(), outlet: None },
        }
    }

    /// Delivers a gradient made from `dy`, and returns what candle is to add to the parent's.
    fn send(&self, gradient: Tensor, dy: &Tensor, signal: &Tensor) -> Result<Option<Tensor>> {
        match &self.outlet {
            Some(outlet) => {
                outlet.put(gradient);
                Ok(Some(signal.clone()))
            }
            None if self.parent.is_variable() => pass::collect(&self.parent, gradient, dy),
            None => Ok(Some(gradient)),
        }
    }
}

/// The gradients of one output, by backward pass and by use. So passes on several threads stay apart, and
/// what a failed pass left behind is never counted twice.
#[derive(Default)]
struct Inbox {
    uses: AtomicUsize,
    gradients: Mutex<BTreeMap<(usize, usize), Tensor>>,
}

/// One use's place in an [`Inbox`].
struct Outlet {
    inbox: Arc<Inbox>,
    index: usize,
}

impl Inbox {
    fn outlet(inbox: &Arc<Self>) -> Outlet {
        Outlet { inbox: Arc::clone(inbox), index: inbox.uses.fetch_add(1, Ordering::Relaxed) }
    }

    /// The sum of this pass's gradients, in the order of their uses.
    fn take(&self) -> Result<Option<Tensor>> {
        let pass = pass::current();
        let parts: Vec<_> = self.gradients.lock().extract_if((pass, 0)..(pass + 1, 0), |_, _| true).collect();
        parts.into_iter().try_fold(None, |total, (_, part)| sum(total.as_ref(), part).map(Some))
    }
}

impl Outlet {
    fn put(&self, gradient: Tensor) {
        self.inbox.gradients.lock().insert((pass::current(), self.index), gradient);
    }
}

fn sum(earlier: Option<&Tensor>, gradient: Tensor) -> Result<Tensor> {
    match earlier {
        Some(earlier) if super::check::is_supported(gradient.dtype()) => {
            super::add(&earlier.detach(), &gradient)
        }
        Some(earlier) => earlier.detach() + gradient,
        None => Ok(gradient),
    }
}

#[cfg(test)]
mod tests {
    use candle_core::{Device, Var};

    use super::*;

    #[test]
    fn a_dropped_graph_is_freed() -> Result<()> {
        let x = Var::ones(3, DType::F32, &Device::Cpu)?;
        let first = crate::ops::relu(&x)?;
        let inbox = Arc::downgrade(&OUTPUTS.lock()[&first.id()].1);
        let last = crate::ops::add(&crate::ops::relu(&first.neg()?)?, &first)?;
        drop(first);
        assert!(inbox.upgrade().is_some());
        drop(last);
        assert!(inbox.upgrade().is_none());
        Ok(())
    }
}
