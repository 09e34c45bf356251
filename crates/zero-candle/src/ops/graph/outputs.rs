//! Finding the op behind one of our outputs, which a tensor does not reveal.
//!
//! Each thread lists what it made, so recording takes no lock. To another thread an output is a tensor like any of
//! candle's: its gradient goes through candle, which is slower and as right.

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::{Arc, Weak};

use candle_core::{Tensor, TensorId};

use super::Step;

/// What made an output. The output's node keeps it alive.
pub(super) struct Producer {
    pub token: Tensor,
    pub step: Arc<Step>,
}

thread_local! {
    static OUTPUTS: RefCell<HashMap<TensorId, Weak<Producer>>> = RefCell::default();
}

pub(super) fn list(output: &Tensor, producer: &Arc<Producer>) {
    OUTPUTS.with_borrow_mut(|outputs| {
        if outputs.len() == outputs.capacity() {
            // Room for as many again as are alive makes this a constant cost for each entry.
            outputs.retain(|_, producer| producer.strong_count() > 0);
            outputs.reserve(outputs.len());
        }
        outputs.insert(output.id(), Arc::downgrade(producer));
    });
}

pub(super) fn find(tensor: &Tensor) -> Option<Arc<Producer>> {
    OUTPUTS.with_borrow(|outputs| outputs.get(&tensor.id())?.upgrade())
}

#[cfg(test)]
mod tests {
    use candle_core::{DType, Device, Result, Var};

    #[test]
    fn the_list_does_not_grow_with_the_steps_taken() -> Result<()> {
        let x = Var::ones(3, DType::F32, &Device::Cpu)?;
        (0..1000).try_for_each(|_| crate::ops::relu(&x).map(drop))?;
        assert!(super::OUTPUTS.with_borrow(|outputs| outputs.len()) < 16);
        Ok(())
    }
}
