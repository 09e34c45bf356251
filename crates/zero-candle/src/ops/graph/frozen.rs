//! Variables that want no gradient for now. candle cannot turn a variable into a constant, or back.

use std::cell::RefCell;
use std::collections::HashSet;
use std::sync::Arc;

use candle_core::{Tensor, TensorId};

thread_local! {
    static FROZEN: RefCell<Arc<HashSet<TensorId>>> = RefCell::default();
}

/// Runs `f` with our ops treating the `frozen` variables as constants.
pub(crate) fn with_frozen<T>(frozen: &Arc<HashSet<TensorId>>, f: impl FnOnce() -> T) -> T {
    struct Restore(Arc<HashSet<TensorId>>);
    impl Drop for Restore {
        fn drop(&mut self) {
            FROZEN.set(Arc::clone(&self.0));
        }
    }
    let _restore = Restore(FROZEN.replace(Arc::clone(frozen)));
    f()
}

pub(super) fn needs_gradient(tensor: &Tensor) -> bool {
    tensor.track_op() && !FROZEN.with_borrow(|frozen| frozen.contains(&tensor.id()))
}
