//! Backward passes in which the gradients of variables bypass candle too.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::sync::atomic::{AtomicUsize, Ordering};

use candle_core::backprop::GradStore;
use candle_core::{DType, Result, Tensor, TensorId, bail};

use super::step::{Edge, in_order};
use super::term::{Sum, Term, address};
use super::{outputs, record_all};

/// The weights whose gradients may wait until a pass is over, by which time they may all be evicted.
#[derive(Default)]
pub(crate) struct Weights {
    ids: HashSet<TensorId>,
    storages: HashSet<usize>,
}

impl Weights {
    pub fn new<'a>(weights: impl IntoIterator<Item = &'a Tensor>) -> Self {
        let (ids, storages) = weights.into_iter().map(|weight| (weight.id(), address(weight))).unzip();
        Self { ids, storages }
    }

    fn can_defer(&self, variable: &Tensor, term: &Term) -> bool {
        let is_weight = |operand: &Tensor| self.storages.contains(&address(operand));
        self.ids.contains(&variable.id())
            && matches!(term, Term::Later(operands, _) if !operands.iter().any(is_weight))
    }
}

/// The gradients that a pass has made, and those that wait, each with its variable.
type Split = (GradStore, Vec<(TensorId, Sum)>);

struct Pass {
    id: usize,
    /// The gradients of variables. `None` under candle's own `backward`, which wants them itself.
    collected: Option<HashMap<TensorId, (Tensor, Sum)>>,
    deferring: Weights,
}

impl Pass {
    fn new(collects: bool, deferring: Weights) -> Self {
        static NEXT: AtomicUsize = AtomicUsize::new(0);
        Self { id: NEXT.fetch_add(1, Ordering::Relaxed), collected: collects.then(HashMap::new), deferring }
    }
}

thread_local! {
    static PASS: RefCell<Pass> = RefCell::new(Pass::new(false, Weights::default()));
}

/// Identifies the pass that this thread is in. Those that candle starts share one number on each thread.
pub(super) fn current() -> usize {
    PASS.with_borrow(|pass| pass.id)
}

/// Keeps a term of a variable's gradient, made from `dy`, or returns it if candle started the pass.
pub(super) fn collect(variable: &Tensor, term: Term, dy: &Tensor) -> Result<Option<Tensor>> {
    let earlier = PASS.with_borrow_mut(|pass| pass.collected.as_mut().map(|all| all.remove(&variable.id())));
    let Some(earlier) = earlier else { return term.compute().map(Some) };
    let mut entry = earlier.unwrap_or_else(|| (variable.clone(), Sum::default()));
    if PASS.with_borrow(|pass| pass.deferring.can_defer(variable, &term)) {
        entry.1.defer(term);
    } else {
        entry.1.add(term.compute()?, dy)?;
    }
    PASS.with_borrow_mut(|pass| pass.collected.as_mut().map(|all| all.insert(variable.id(), entry)));
    Ok(None)
}

/// Runs a pass, and adds the gradients that it collects to those that `run` returns.
fn collecting(deferring: Weights, run: impl FnOnce() -> Result<GradStore>) -> Result<Split> {
    struct Restore(Pass);
    impl Drop for Restore {
        fn drop(&mut self) {
            PASS.with_borrow_mut(|pass| std::mem::swap(pass, &mut self.0));
        }
    }
    let _restore = Restore(PASS.replace(Pass::new(true, deferring)));
    let (mut gradients, mut waiting) = (run()?, Vec::new());
    let collected = PASS.with_borrow_mut(|pass| pass.collected.take());
    for (id, (variable, mut sum)) in collected.into_iter().flatten() {
        sum.from_candle = gradients.remove(&variable).as_ref().map(Tensor::detach);
        if sum.waits() {
            waiting.push((id, sum));
        } else if let Some(total) = sum.finish()? {
            gradients.insert_id(id, total);
        }
    }
    Ok((gradients, waiting))
}

/// Like [`Tensor::backward`], and much quicker when half-precision weights train.
///
/// candle adds each gradient to a new tensor of zeros. Here the gradients that this module's ops make for
/// variables go into the result as they are.
///
/// # Errors
/// If an op's backward fails, for instance because a weight is not gathered.
pub fn backward(output: &Tensor) -> Result<GradStore> {
    if outputs::find(output).is_some() && output.elem_count() > 0 {
        return backward_from(&[(output, &output.ones_like()?)]);
    }
    Ok(collecting(Weights::default(), || output.backward())?.0)
}

/// Like [`backward`], from pairs of an output and its gradient.
///
/// # Errors
/// If a gradient's shape or dtype is not its output's, or an op's backward fails.
pub fn backward_from(seeds: &[(&Tensor, &Tensor)]) -> Result<GradStore> {
    Ok(backward_deferring(seeds, Weights::default())?.0)
}

/// Like [`backward_from`], but leaves for later whatever can wait of the gradients of `weights`.
pub(crate) fn backward_deferring(seeds: &[(&Tensor, &Tensor)], weights: Weights) -> Result<Split> {
    for (index, &(output, gradient)) in seeds.iter().enumerate() {
        if (output.shape(), output.dtype()) != (gradient.shape(), gradient.dtype()) {
            bail!("backward_from: output {index} is {output:?}, but its gradient is {gradient:?}");
        }
    }
    let outputs: Vec<_> = seeds.iter().map(|&(output, _)| Some(output)).collect();
    let edges = Edge::all(&outputs);
    let Some(steps) = in_order(&edges) else { return through_candle(seeds, &outputs, weights) };
    collecting(weights, || {
        for (edge, (_, gradient)) in edges.iter().zip(seeds) {
            edge.as_ref().map(|edge| edge.send(Term::Ready(gradient.detach()), gradient)).transpose()?;
        }
        steps.into_iter().try_for_each(|step| step.run().map(drop))?;
        Ok(GradStore::default())
    })
}

/// Has candle run the pass, from one root that hands each output its gradient.
fn through_candle(
    seeds: &[(&Tensor, &Tensor)],
    outputs: &[Option<&Tensor>],
    weights: Weights,
) -> Result<Split> {
    let own = |&(output, gradient): &(&Tensor, &Tensor)| {
        if output.is_variable() { gradient.detach().force_contiguous() } else { Ok(gradient.detach()) }
            .map(Some)
    };
    let gradients = seeds.iter().map(own).collect::<Result<Vec<_>>>()?;
    let root = Tensor::zeros((), DType::F32, seeds[0].0.device())?;
    let root = record_all("backward_from", outputs, root, move |_| Ok(gradients.clone()))?;
    collecting(weights, || root.backward())
}
