//! Putting a finished result into candle's graph, with a backward function of any number of arguments.
//!
//! candle adds every gradient to a new tensor of zeros. In half precision those additions take about as long as a
//! block's matrix products, and on a GPU they double its launches. So between two of our ops, gradients bypass candle:
//!
//! - An op is a [`Step`] and two nodes. Its *token* is an empty tensor that runs the step, and its output hangs on
//!   that. Neither node costs memory or work on the device.
//! - An op whose argument is such an output hangs on the argument's token instead, and leaves its gradient with that
//!   token's step. candle then only orders the tokens.
//! - When candle's own ops use the output, its node passes their gradient to the same step.
//! - A graph of nothing but our ops is run without candle, in the order that candle would take.

mod frozen;
mod node;
mod outputs;
mod pass;
mod step;
mod term;

use std::ops::Deref;
use std::sync::Arc;

use candle_core::shape::ShapeWithOneHole;
use candle_core::{Result, Shape, Tensor};
pub(crate) use frozen::with_frozen;
use outputs::Producer;
pub(crate) use pass::{Weights, backward_deferring};
pub use pass::{backward, backward_from};
use step::{Edge, Step};
pub(super) use term::Term;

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
        Self { value: tensor.detach(), wanted: frozen::needs_gradient(tensor) }
    }

    /// Another value whose gradient is needed whenever this one's is.
    pub fn with_value(&self, value: Tensor) -> Self {
        Self { value, wanted: self.wanted }
    }

    /// Whether it needs a gradient.
    pub fn wanted(&self) -> bool {
        self.wanted
    }

    /// Those of `arguments` that need a gradient.
    pub fn all_wanted<const N: usize>(arguments: [Option<&Self>; N]) -> [Option<&Tensor>; N] {
        arguments.map(|argument| argument.filter(|argument| argument.wanted).map(Deref::deref))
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
    record_all(name, &arguments, output, move |dy| backward(dy).map(Vec::from))
}

/// Like [`record`], for any number of arguments.
pub(super) fn record_all(
    name: &'static str,
    arguments: &[Option<&Tensor>],
    output: Tensor,
    backward: impl Fn(&Tensor) -> Result<Vec<Option<Tensor>>> + Send + Sync + 'static,
) -> Result<Tensor> {
    record_terms(name, arguments, output, move |dy| {
        Ok(backward(dy)?.into_iter().map(|gradient| gradient.map(Term::Ready)).collect())
    })
}

/// Like [`record`], for a `backward` that takes the output too, before its gradient.
pub(super) fn record_keeping_output<const N: usize>(
    name: &'static str,
    arguments: [Option<&Tensor>; N],
    output: Tensor,
    backward: impl Fn(&Tensor, &Tensor) -> Result<Gradients<N>> + Send + Sync + 'static,
) -> Result<Tensor> {
    let place = Arc::new(std::sync::OnceLock::new());
    let kept = Arc::clone(&place);
    let output = record(name, arguments, output, move |dy| backward(kept.wait(), dy))?;
    // Detached, or the graph would hold itself.
    place.get_or_init(|| output.detach());
    Ok(output)
}

/// Makes a tensor of each of a kernel's `values`, in the shape of its argument.
pub(super) fn gradients<T, const N: usize>(
    values: [Option<T>; N],
    arguments: [Option<&Tensor>; N],
    tensor: impl Fn(T, Shape) -> Result<Tensor>,
) -> Result<Gradients<N>> {
    let mut gradients = [const { None }; N];
    for ((gradient, values), argument) in gradients.iter_mut().zip(values).zip(arguments) {
        *gradient =
            values.zip(argument).map(|(values, of)| tensor(values, of.shape().clone())).transpose()?;
    }
    Ok(gradients)
}

/// [`Tensor::reshape`], through which gradients pass from one of these ops to another at no cost.
///
/// # Errors
/// If the shape has another number of elements.
pub fn reshape(x: &Tensor, shape: impl ShapeWithOneHole) -> Result<Tensor> {
    let view = x.reshape(shape)?;
    if let Some(producer) = outputs::find(x) {
        outputs::list(&view, &producer);
    }
    Ok(view)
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

/// Like [`record_all`], for a `backward` some of whose gradients can wait.
pub(super) fn record_terms(
    name: &'static str,
    arguments: &[Option<&Tensor>],
    output: Tensor,
    backward: impl Fn(&Tensor) -> Result<Vec<Option<Term>>> + Send + Sync + 'static,
) -> Result<Tensor> {
    let edges = Edge::all(arguments);
    let parents: Vec<_> = edges.iter().flatten().map(|edge| edge.parent.clone()).collect();
    if parents.is_empty() {
        return Ok(output);
    }
    let step = Arc::new(Step::new(name, output.shape().clone(), edges, Box::new(backward)));
    let (slot, to_run) = (Step::slot(&step), Arc::clone(&step));
    let token = node::token(name, &parents, Box::new(move |_| to_run.run()))?;

    let producer = Arc::new(Producer { token, step });
    let kept = Arc::clone(&producer);
    let pass_on = move |dy: &Tensor| {
        slot.put(dy.clone());
        Ok(vec![Some(kept.token.detach())])
    };
    let output = node::output(name, &producer.token, output, Box::new(pass_on))?;
    outputs::list(&output, &producer);
    Ok(output)
}

#[cfg(test)]
mod tests {
    use candle_core::{DType, Device, Var};

    use super::*;

    #[test]
    fn a_dropped_graph_is_freed() -> Result<()> {
        let x = Var::ones(3, DType::F32, &Device::Cpu)?;
        let first = crate::ops::relu(&x)?;
        let step = Arc::downgrade(&outputs::find(&first).unwrap().step);
        let last = crate::ops::add(&crate::ops::relu(&first.neg()?)?, &first)?;
        drop(first);
        assert!(step.upgrade().is_some());
        drop(last);
        assert!(step.upgrade().is_none());
        Ok(())
    }
}
