//! The ordered fp32 sum of gradients.

use crate::cast::{BLOCK, blocks, widen};
use crate::isa::{Kernel, Lanes};
use crate::{Isa, Slice};

/// Adds `terms` to `sum` in fp32, one after another, in one pass over memory.
///
/// With `fresh`, the sum starts from +0 whatever it held, which saves clearing it first.
///
/// # Panics
/// If a term's length differs from the sum's, or its dtype is not [trainable](crate::DType::is_trainable).
pub fn accumulate(isa: Isa, sum: &mut [f32], fresh: bool, terms: &[Slice<'_>]) {
    assert!(terms.iter().all(|term| term.len() == sum.len()), "each term is as long as the sum");
    isa.run(Accumulate { sum, fresh, terms });
}

struct Accumulate<'a, 'b> {
    sum: &'a mut [f32],
    fresh: bool,
    terms: &'a [Slice<'b>],
}

impl Kernel for Accumulate<'_, '_> {
    type Output = ();

    #[inline(always)]
    fn run(self, lanes: impl Lanes) {
        let mut scratch = [0.0; BLOCK];
        for block in blocks(self.sum.len()) {
            let sum = &mut self.sum[block.clone()];
            if self.fresh {
                sum.fill(0.0);
            }
            for term in self.terms {
                for (sum, term) in sum.iter_mut().zip(widen(lanes, term.range(block.clone()), &mut scratch)) {
                    *sum += term;
                }
            }
        }
    }
}
