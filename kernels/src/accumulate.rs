//! The ordered fp32 sum of gradients.

use crate::blocks::{STRIP, fetch_ahead};
use crate::cast::widen;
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
        let (strips, tail) = self.sum.as_chunks_mut::<STRIP>();
        for (index, strip) in strips.iter_mut().enumerate() {
            add(lanes, strip, self.fresh, self.terms, index * STRIP);
        }
        add(lanes, tail, self.fresh, self.terms, strips.len() * STRIP);
    }
}

/// Adds the terms' elements from `start` on to at most one strip.
#[inline(always)]
fn add(lanes: impl Lanes, sum: &mut [f32], fresh: bool, terms: &[Slice<'_>], start: usize) {
    let (total, wide) = (&mut [0.0; STRIP][..sum.len()], &mut [0.0; STRIP][..sum.len()]);
    fetch_ahead(sum, 0, STRIP);
    if !fresh {
        total.copy_from_slice(sum);
    }
    for &term in terms {
        let size = term.dtype().size();
        fetch_ahead(term.bytes(), start * size, STRIP * size);
        widen(lanes, term, start, wide);
        total.iter_mut().zip(&*wide).for_each(|(total, term)| *total += term);
    }
    sum.copy_from_slice(total);
}
