//! Sharing independent results out over rayon's pool.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::view::MatrixMut;

/// Multiply-adds that take about as long as waking a thread.
const WORTH_A_THREAD: usize = 1 << 20;
/// How long a thread stays awake for the others, or for the next op.
const PATIENCE: Duration = Duration::from_micros(300);
/// What reading, computing and writing one element of an element-wise kernel costs, in multiply-adds.
pub(super) const ELEMENT: usize = 32;

/// How many threads to use for this many multiply-adds.
pub(super) fn count(work: usize) -> usize {
    match work / WORTH_A_THREAD {
        0 | 1 => 1,
        most => most.min(rayon::current_num_threads()),
    }
}

/// Calls `f` on every item, on this thread and `threads - 1` of the pool's.
pub(super) fn for_each<T>(threads: usize, items: impl Iterator<Item = T> + Send, f: impl Fn(T) + Sync) {
    let items = Mutex::new(items);
    let next = || items.lock().next();
    run_on(threads, &|| {
        while let Some(item) = next() {
            f(item);
        }
    });
}

fn run_on(threads: usize, work: &(dyn Fn() + Sync)) {
    if threads <= 1 {
        return work();
    }
    let working = AtomicUsize::new(threads - 1);
    rayon::in_place_scope(|scope| {
        for _ in 1..threads {
            scope.spawn(|_| {
                work();
                working.fetch_sub(1, Ordering::Relaxed);
                rayon::spawn(|| stay_awake(|| rayon::yield_now() == Some(rayon::Yield::Idle)));
            });
        }
        work();
        stay_awake(|| working.load(Ordering::Relaxed) > 0);
    });
}

/// Waits briefly without sleeping. An op takes under a millisecond, and a thread that sleeps between ops
/// wakes late, often on the core of the thread that woke it.
fn stay_awake(waiting: impl Fn() -> bool) {
    let start = Instant::now();
    while waiting() && start.elapsed() < PATIENCE {
        std::thread::yield_now();
    }
}

/// Calls `f` on a band of rows of `out` for each thread that an element-wise kernel can keep busy.
pub(super) fn for_bands(out: MatrixMut<'_>, f: impl Fn(Range<usize>, MatrixMut<'_>) + Sync) {
    let (rows, threads) = (out.rows(), count(out.rows() * out.cols() * ELEMENT));
    for_each(threads, out.bands(rows.div_ceil(threads)), |(rows, band)| f(rows, band));
}
