//! Sharing independent results out over threads.

use std::ops::Range;
use std::sync::OnceLock;

use zero_device::threads::available;
pub(super) use zero_device::threads::for_each;

use super::Result;
use super::target::MatrixMut;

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

/// Like [`for_each`], for work that may fail. Items that have not begun by then are skipped.
pub(super) fn try_for_each<T>(
    threads: usize,
    items: impl Iterator<Item = T> + Send,
    f: impl Fn(T) -> Result<()> + Sync,
) -> Result<()> {
    let failure = OnceLock::new();
    for_each(threads, items.take_while(|_| failure.get().is_none()), |item| {
        if let Err(error) = f(item) {
            failure.get_or_init(|| error);
        }
    });
    failure.into_inner().map_or(Ok(()), Err)
}

/// Calls `f` on a band of rows of `out` for each thread that an element-wise kernel can keep busy.
pub(super) fn for_bands(
    out: MatrixMut<'_>,
    f: impl Fn(Range<usize>, MatrixMut<'_>) -> Result<()> + Sync,
) -> Result<()> {
    let (rows, threads) = (out.rows(), count(out.rows() * out.cols() * ELEMENT));
    try_for_each(threads, out.bands(rows.div_ceil(threads)), |(rows, band)| f(rows, band))
}
