//! Turning the system's limits into errors that name them.
//!
//! Past `ulimit -f` the kernel sends SIGXFSZ. With a handler for that, the write fails like any other.
//!
//! Most allocations, such as candle's, have no way to fail: Rust aborts when the allocator gives them nothing. An
//! allocator cannot tell those from the ones whose caller handles the failure, so ours only notes it, and the handler
//! of SIGABRT makes an error of the abort that follows.

#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, OnceLock};
use std::{fmt, panic, thread};

use signal_hook::consts::{SIGABRT, SIGALRM, SIGXFSZ};
use signal_hook::low_level::{exit, register};
use zero_partition::comm::{Comm, limits};
use zero_partition::device::MemoryLimit;

const FAILED_RUN: libc::c_int = 1;
/// Memory that is set aside for telling the other ranks.
const RESERVE: usize = 1 << 20;
/// How long that may take. The thread that ran out may hold a lock that it needs.
const SECONDS_TO_REPORT: u32 = 10;

static RESERVED: Mutex<Vec<u8>> = Mutex::new(Vec::new());
static WORLD: Mutex<Option<Comm>> = Mutex::new(None);
static ADVICE: OnceLock<&str> = OnceLock::new();
static REPORTING: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// The size of this thread's last allocation that failed.
    static REFUSED: Cell<Option<usize>> = const { Cell::new(None) };
}

/// The system's allocator, which also notes a failure for [`report_breaches`]. Make it the `#[global_allocator]`.
#[derive(Debug)]
pub struct Allocator;

fn noted(memory: *mut u8, bytes: usize) -> *mut u8 {
    if memory.is_null() {
        REFUSED.set(Some(bytes));
    }
    memory
}

// SAFETY: every call goes to the system's allocator as it is, and `noted` neither allocates nor unwinds.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the contract is the caller's.
        noted(unsafe { System.alloc(layout) }, layout.size())
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the contract is the caller's.
        noted(unsafe { System.alloc_zeroed(layout) }, layout.size())
    }

    unsafe fn realloc(&self, memory: *mut u8, layout: Layout, bytes: usize) -> *mut u8 {
        // SAFETY: the contract is the caller's.
        noted(unsafe { System.realloc(memory, layout, bytes) }, bytes)
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: the contract is the caller's.
        unsafe { System.dealloc(memory, layout) }
    }
}

/// From now on, running out of memory or past `ulimit -f` ends the process with an error and status 1, not with
/// a signal. The error for memory ends in `advice`.
pub fn report_breaches(advice: &'static str) {
    ADVICE.get_or_init(|| advice);
    RESERVED.lock().iter_mut().for_each(|reserved| _ = reserved.try_reserve_exact(RESERVE));
    let aborted = || {
        if let Some(bytes) = REFUSED.take() {
            run_out(format_args!("allocate {bytes} bytes"));
        }
    };
    // SAFETY: the first does nothing. The second acts only on an `abort` that this thread has called for a failed
    // allocation, and so interrupts nothing. Without them, the signals end the process as they did.
    let _ = unsafe { (register(SIGXFSZ, || ()), register(SIGABRT, aborted)) };

    // The standard library and rayon panic when there is no room for a thread's stack.
    let print = panic::take_hook();
    panic::set_hook(Box::new(move |panic| match panic.payload_as_str() {
        Some(text)
            if ["spawn thread", "ThreadPoolBuildError", "alternative stack"]
                .iter()
                .any(|words| text.contains(words)) =>
        {
            run_out(format_args!("start a thread (which `ulimit -u` limits too)"))
        }
        _ => print(panic),
    }));
}

/// While this lives, a rank that runs out of memory ends its job as any failure does, with one message.
pub struct Membership(());

impl Membership {
    /// For this rank of `comm`'s job.
    pub fn of(comm: &Comm) -> Self {
        WORLD.lock().iter_mut().for_each(|job| **job = Some(comm.clone()));
        Self(())
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        WORLD.lock().iter_mut().for_each(|job| **job = None);
    }
}

struct OutOfMemory<'a>(fmt::Arguments<'a>);

impl fmt::Display for OutOfMemory<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (action, limit) = (self.0, MemoryLimit::current());
        let advice = ADVICE.get().copied().unwrap_or_default();
        write!(f, "out of memory: cannot {action}, and {limit}; {advice}")
    }
}

/// Prints in one write, with no allocation and no lock.
fn print_and_exit(error: &OutOfMemory<'_>) -> ! {
    let mut line = io::Cursor::new([0; 1024]);
    let _ = writeln!(line, "error: {error}");
    // SAFETY: the cursor's position is within its array.
    unsafe { libc::write(libc::STDERR_FILENO, line.get_ref().as_ptr().cast(), line.position() as usize) };
    exit(FAILED_RUN)
}

/// Ends the job and the process, for want of the memory to do `action`.
fn run_out(action: fmt::Arguments<'_>) -> ! {
    if REPORTING.swap(true, Ordering::SeqCst) {
        // The first thread ends the process, or else its alarm does.
        loop {
            thread::sleep(std::time::Duration::MAX);
        }
    }
    drop(RESERVED.try_lock().map(|mut reserved| std::mem::take(&mut *reserved)));
    // SAFETY: the handler formats into its own stack, writes and exits, all of which a signal handler may do.
    unsafe {
        libc::signal(SIGALRM, give_up as extern "C" fn(libc::c_int) as libc::sighandler_t);
        libc::alarm(SECONDS_TO_REPORT);
    }
    let error = OutOfMemory(action);
    let job = WORLD.try_lock().ok().and_then(|mut job| job.take());
    // Borrowed, since dropping it would tell the peers that this rank has left in good order.
    if job.as_ref().is_none_or(|comm| comm.abort(&error)) {
        print_and_exit(&error);
    }
    exit(FAILED_RUN)
}

extern "C" fn give_up(_: libc::c_int) {
    print_and_exit(&OutOfMemory(format_args!("allocate")))
}

/// What to add to an error's `text` to name the limit that it ran into. It is empty for any other error.
///
/// The text decides, since an error that came from another rank has nothing else.
pub fn note(text: &str) -> String {
    let memory = MemoryLimit::current().to_string();
    let is = |code| text.contains(&io::Error::from_raw_os_error(code).to_string());
    let limit = if is(libc::EFBIG) {
        limits::file_size()
    } else {
        // Starting a thread fails with `EAGAIN` when a `ulimit` leaves no room for its stack.
        let is_thread = is(libc::EAGAIN) && memory.contains("ulimit");
        (is(libc::ENOMEM) || is_thread || text.contains(&format!(": {}", io::ErrorKind::OutOfMemory)))
            .then_some(memory)
    };
    limit.filter(|limit| !text.contains(limit)).map(|limit| format!("; {limit}")).unwrap_or_default()
}
