//! Backward passes in which the gradients of variables bypass candle too.

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering};

use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Result, Storage, Tensor, TensorId, bail};

use super::node::is_whole;
use super::{record_any, sum};

struct Pass {
    id: usize,
    /// The gradients of variables. `None` under candle's own `backward`, which wants them itself.
    collected: Option<HashMap<TensorId, Tensor>>,
}

impl Pass {
    fn new(collected: Option<HashMap<TensorId, Tensor>>) -> Self {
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
    let total = sum(earlier.as_ref(), gradient)?;
    // Callers may take a gradient's storage, so each must have its own, as candle's do.
    let address = |tensor: &Tensor| std::ptr::from_ref::<Storage>(&tensor.storage_and_layout().0);
    let total =
        if is_whole(&total) && address(&total) != address(dy) { total } else { total.force_contiguous()? };
    PASS.with_borrow_mut(|pass| pass.collected.as_mut().map(|all| all.insert(variable.id(), total)));
    Ok(None)
}

/// Like [`Tensor::backward`], and much quicker when half-precision weights train.
///
/// candle adds each gradient to a new tensor of zeros. Here the gradients that this module's ops make for
/// variables go into the result as they are.
///
/// # Errors
/// If an op's backward fails, for instance because a weight is not gathered.
pub fn backward(output: &Tensor) -> Result<GradStore> {
    struct Restore(Pass);
    impl Drop for Restore {
        fn drop(&mut self) {
            PASS.with_borrow_mut(|pass| std::mem::swap(pass, &mut self.0));
        }
    }
    let _restore = Restore(PASS.replace(Pass::new(Some(HashMap::new()))));
    let mut gradients = output.backward()?;
    for (id, gradient) in PASS.with_borrow_mut(|pass| pass.collected.take()).into_iter().flatten() {
        gradients.insert_id(id, sum(gradients.get_id(id), gradient)?);
    }
    Ok(gradients)
}

/// Like [`backward`], from pairs of an output and its gradient.
///
/// # Errors
/// If a gradient's shape or dtype is not its output's, or an op's backward fails.
pub fn backward_from(seeds: &[(&Tensor, &Tensor)]) -> Result<GradStore> {
    let mut gradients = Vec::new();
    for (index, &(output, gradient)) in seeds.iter().enumerate() {
        if (output.shape(), output.dtype()) != (gradient.shape(), gradient.dtype()) {
            bail!("backward_from: output {index} is {output:?}, but its gradient is {gradient:?}");
        }
        let gradient = gradient.detach();
        gradients.push(Some(if output.is_variable() { gradient.force_contiguous()? } else { gradient }));
    }
    let outputs: Vec<_> = seeds.iter().map(|&(output, _)| Some(output)).collect();
    let root =
        Tensor::zeros((), DType::F32, seeds.first().map_or(&Device::Cpu, |(output, _)| output.device()))?;
    backward(&record_any("backward_from", &outputs, root, Box::new(move |_| Ok(gradients.clone())))?)
}
