//! The short runs that kernels work in, and asking for memory before a run needs it.

use std::ops::Range;

use crate::isa::prefetch;

/// Elements for a kernel that passes over them twice: few enough that memory is not left idle meanwhile.
pub(crate) const BLOCK: usize = 256;
/// Those for a kernel that streams several arrays, whose prefetches would queue up in anything longer. They
/// fit in registers.
pub(crate) const STRIP: usize = 64;

const CACHE_LINE: usize = 64;
/// How many runs ahead memory is asked for.
const LEAD: usize = 4;

/// Cuts `0..len` into runs of `size`, and a last one that may be shorter.
#[inline(always)]
pub fn blocks(len: usize, size: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    let size = size.max(1);
    (0..len.div_ceil(size)).map(move |block| block * size..len.min((block + 1) * size))
}

/// Asks for a later run of `size` elements than the one at `start`. The processor's own prefetcher stops at every
/// page, and while a kernel computes.
#[inline(always)]
pub(crate) fn fetch_ahead<T>(values: &[T], start: usize, size: usize) {
    let run = values.as_ptr().wrapping_add(start + LEAD * size);
    for line in 0..size * size_of::<T>() / CACHE_LINE {
        prefetch::<true>(run.wrapping_byte_add(line * CACHE_LINE).cast());
    }
}
