//! Backward passes in which the gradients of variables bypass candle too.

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering};

use candle_core::backprop::GradStore;
use candle_core::{DType, Result, Storage, Tensor, TensorId, bail};

use super::node::is_whole;
use super::step::{Edge, in_order, sum};
use super::{outputs, record_any};

struct Collected {
    gradient: Tensor,
    /// Whether another tensor may use its storage.
    shared: bool,
}

struct Pass {
    id: usize,
    /// The gradients of variables. `None` under candle's own `backward`, which wants them itself.
    collected: Option<HashMap<TensorId, Collected>>,
}

impl Pass {
    fn new(collected: Option<HashMap<TensorId, Collected>>) -> Self {
        static NEXT: AtomicUsize = AtomicUsize::new(0);
        Self { id: NEXT.fetch_add(1, Ordering::Relaxed), collected }
    }
}

thread_local! {
    static PASS: RefCell<Pass> = RefCell::new(Pass::new(None));
}

/// Identifies the pass that this thread is in. Those that candle starts share one number on each thread.
pub(super) fn current() -> usize {
    PASS.with_borrow(|pass| pass.id)
}

/// Keeps a variable's gradient, made from `dy`, or returns it if candle started the pass.
pub(super) fn collect(variable: &Tensor, gradient: Tensor, dy: &Tensor) -> Result<Option<Tensor>> {
    let earlier = PASS.with_borrow_mut(|pass| pass.collected.as_mut().map(|all| all.remove(&variable.id())));
    let Some(earlier) = earlier else { return Ok(Some(gradient)) };
    let gradient = sum(earlier.as_ref().map(|earlier| &earlier.gradient), gradient)?;
    let address = |tensor: &Tensor| std::ptr::from_ref::<Storage>(&tensor.storage_and_layout().0);
    let total = Collected { shared: !is_whole(&gradient) || address(&gradient) == address(dy), gradient };
    PASS.with_borrow_mut(|pass| pass.collected.as_mut().map(|all| all.insert(variable.id(), total)));
    Ok(None)
}

/// Runs a pass, and adds the gradients that it collects to those that `run` returns.
fn collecting(run: impl FnOnce() -> Result<GradStore>) -> Result<GradStore> {
    struct Restore(Pass);
    impl Drop for Restore {
        fn drop(&mut self) {
            PASS.with_borrow_mut(|pass| std::mem::swap(pass, &mut self.0));
        }
    }
    let _restore = Restore(PASS.replace(Pass::new(Some(HashMap::new()))));
    let mut gradients = run()?;
    let collected = PASS.with_borrow_mut(|pass| pass.collected.take());
    for (id, Collected { gradient, shared }) in collected.into_iter().flatten() {
        let total = match gradients.get_id(id) {
            // Callers may take a gradient's storage, so each must have its own, as candle's do.
            None if shared => gradient.force_contiguous()?,
            earlier => sum(earlier, gradient)?,
        };
        gradients.insert_id(id, total);
    }
    Ok(gradients)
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
    collecting(|| output.backward())
}

/// Like [`backward`], from pairs of an output and its gradient.
///
/// # Errors
/// If a gradient's shape or dtype is not its output's, or an op's backward fails.
pub fn backward_from(seeds: &[(&Tensor, &Tensor)]) -> Result<GradStore> {
    for (index, &(output, gradient)) in seeds.iter().enumerate() {
        if (output.shape(), output.dtype()) != (gradient.shape(), gradient.dtype()) {
            bail!("backward_from: output {index} is {output:?}, but its gradient is {gradient:?}");
        }
    }
    let outputs: Vec<_> = seeds.iter().map(|&(output, _)| Some(output)).collect();
    let edges = Edge::all(&outputs);
    let Some(steps) = in_order(&edges) else { return through_candle(seeds, &outputs) };
    collecting(|| {
        for (edge, (_, gradient)) in edges.iter().zip(seeds) {
            edge.as_ref().map(|edge| edge.send(gradient.detach(), gradient)).transpose()?;
        }
        steps.into_iter().try_for_each(|step| step.run().map(drop))?;
        Ok(GradStore::default())
    })
}

/// Has candle run the pass, from one root that hands each output its gradient.
fn through_candle(seeds: &[(&Tensor, &Tensor)], outputs: &[Option<&Tensor>]) -> Result<GradStore> {
    let own = |&(output, gradient): &(&Tensor, &Tensor)| {
        if output.is_variable() { gradient.detach().force_contiguous() } else { Ok(gradient.detach()) }
            .map(Some)
    };
    let gradients = seeds.iter().map(own).collect::<Result<Vec<_>>>()?;
    let root = Tensor::zeros((), DType::F32, seeds[0].0.device())?;
    let root = record_any("backward_from", outputs, root, Box::new(move |_| Ok(gradients.clone())))?;
    collecting(|| root.backward())
}
