//! Sharing independent results out over threads.

use std::ops::Range;

use zero_partition::device::threads::available;
pub(super) use zero_partition::device::threads::for_each;

use super::view::MatrixMut;

/// Multiply-adds that take about as long as waking a thread.
const WORTH_A_THREAD: usize = 1 << 20;
/// What reading, computing and writing one element of an element-wise kernel costs, in multiply-adds.
pub(super) const ELEMENT: usize = 32;

/// How many threads to use for this many multiply-adds.
pub(super) fn count(work: usize) -> usize {
    match work / WORTH_A_THREAD {
        0 | 1 => 1,
        most => most.min(available()),
    }
}

/// Calls `f` on a band of rows of `out` for each thread that an element-wise kernel can keep busy.
pub(super) fn for_bands(out: MatrixMut<'_>, f: impl Fn(Range<usize>, MatrixMut<'_>) + Sync) {
    let (rows, threads) = (out.rows(), count(out.rows() * out.cols() * ELEMENT));
    for_each(threads, out.bands(rows.div_ceil(threads)), |(rows, band)| f(rows, band));
}
