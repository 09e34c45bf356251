//! Sharing independent work between the calling thread and its helpers. The adapters' kernels use them too.
//!
//! Rayon's current pool says how many threads there may be, but does not run the work. The caller is one of those
//! threads, so that pool has one too many, and would wake it for every job onto a core that is taken.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rayon::{ThreadPool, ThreadPoolBuilder, Yield};

/// How long a thread stays awake for the others, or for the next job.
const PATIENCE: Duration = Duration::from_millis(2);

/// The process shares them, and its first job sets their number. `None` if the system has no threads to give, and
/// then callers work alone.
static HELPERS: LazyLock<Option<ThreadPool>> = LazyLock::new(|| {
    let helpers = ThreadPoolBuilder::new().num_threads(available().max(2) - 1);
    helpers.thread_name(|index| format!("zero-helper-{index}")).build().ok()
});

/// The most threads that one job should use, the caller included.
pub fn available() -> usize {
    rayon::current_num_threads()
}

/// Calls `f` on every item, on this thread and up to `threads - 1` helpers.
pub fn for_each<T>(threads: usize, items: impl Iterator<Item = T> + Send, f: impl Fn(T) + Sync) {
    if threads <= 1 {
        // A lock between two copies would wait for all of the first one's stores.
        return items.for_each(f);
    }
    let items = Mutex::new(items);
    let next = || items.lock().next();
    run_on(threads, &|| {
        while let Some(item) = next() {
            f(item);
        }
    });
}

fn run_on(threads: usize, work: &(dyn Fn() + Sync)) {
    let Some(helpers) = HELPERS.as_ref() else { return work() };
    let working = AtomicUsize::new(threads - 1);
    helpers.in_place_scope(|scope| {
        for _ in 1..threads {
            scope.spawn(|_| {
                work();
                rayon::spawn(|| stay_awake(|| rayon::yield_now() == Some(Yield::Idle)));
                working.fetch_sub(1, Ordering::Relaxed);
            });
        }
        work();
        stay_awake(|| working.load(Ordering::Relaxed) > 0);
    });
}

/// Waits briefly without sleeping. A job takes under a millisecond, and a thread that sleeps between jobs
/// wakes late, often on the core of the thread that woke it.
fn stay_awake(waiting: impl Fn() -> bool) {
    let start = Instant::now();
    while waiting() && start.elapsed() < PATIENCE {
        std::thread::yield_now();
    }
}
