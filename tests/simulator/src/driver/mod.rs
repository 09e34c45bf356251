//! The exported CUDA driver API. Its callers are bound by the contracts in `cuda.h`.
#![allow(unsafe_code, non_snake_case)]

mod device;
mod linked;
mod memory;
mod module;
mod status;
mod stream;

use std::cell::RefCell;
use std::collections::HashMap;
use std::mem::{ManuallyDrop, MaybeUninit};
use std::sync::MutexGuard;

use crate::Counts;
use crate::finding::{self, Fault, Result, found};
use crate::gpu::{self, Machine, StreamKind};

/// An opaque pointer of the C API. Ours are numbers, never reused, whose high bits tell their kind.
pub(crate) type Handle = usize;
/// A pointer to a result.
pub(crate) type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

const CONTEXTS: Handle = 1 << 40;
const STREAMS: Handle = 2 << 40;
const POOLS: Handle = 3 << 40;
const OTHERS: Handle = 4 << 40;

/// What the driver's handles stand for.
#[derive(Default)]
pub(crate) struct Objects {
    /// The visible GPUs by ordinal, from `cuInit` on.
    devices: Vec<device::Device>,
    events: HashMap<Handle, stream::Event>,
    modules: HashMap<Handle, module::Module>,
    functions: HashMap<Handle, module::Function>,
    pub blas: HashMap<Handle, crate::cublas::Blas>,
    handles: usize,
}

impl Objects {
    pub fn new_handle(&mut self) -> Handle {
        self.handles += 1;
        OTHERS + self.handles
    }
}

thread_local! {
    /// The GPUs whose primary contexts are on this thread's stack. It has no destructor, because the
    /// program's own thread-locals may call the driver from theirs.
    static CURRENT: RefCell<ManuallyDrop<Vec<usize>>> = const { RefCell::new(ManuallyDrop::new(Vec::new())) };
}

impl Machine {
    /// The GPU of the calling thread's context.
    pub fn current(&self) -> Result<usize> {
        match CURRENT.with_borrow(|stack| stack.last().copied()) {
            Some(gpu) if self.objects.devices[gpu].retained > 0 => Ok(gpu),
            Some(gpu) => Err(found!(Misuse, "this thread's context, on GPU {gpu}, has been released")),
            None => Err(found!(Misuse, "this thread has no current context")),
        }
    }

    pub fn stream(&mut self, handle: Handle) -> Result<usize> {
        let kind = match handle {
            0 | 1 => StreamKind::Legacy,
            2 => StreamKind::PerThread(std::thread::current().id()),
            _ => {
                let stream = handle.checked_sub(STREAMS).filter(|&stream| self.streams.is_live(stream));
                return stream.ok_or_else(|| stale("stream", handle));
            }
        };
        Ok(self.streams.implicit(self.current()?, kind))
    }
}

pub(crate) fn stale(kind: &str, handle: Handle) -> Fault {
    found!(Misuse, "{handle:#x} is not a live {kind}")
}

pub(crate) fn put<T>(out: Out<'_, T>, value: T) -> Result {
    out.ok_or_else(|| found!(Misuse, "the pointer for the result is null"))?.write(value);
    Ok(())
}

/// The machine, if the driver can still be used.
fn driver() -> Result<MutexGuard<'static, Machine>> {
    let machine = gpu::machine();
    finding::none_so_far()?;
    if machine.objects.devices.is_empty() {
        Err(Fault::Refused(status::NOT_INITIALIZED))
    } else {
        Ok(machine)
    }
}

/// Runs a call that takes the lock itself, perhaps because it has to wait.
fn entry(name: &str, body: impl FnOnce() -> Result) -> i32 {
    match body().map_err(|fault| fault.within(name)).inspect_err(Fault::publish) {
        Ok(()) => status::SUCCESS,
        Err(Fault::Refused(code)) => code,
        Err(Fault::Found(kind, _)) => status::of(kind),
    }
}

/// Runs a call that never waits.
fn call(name: &str, body: impl FnOnce(&mut Machine) -> Result) -> i32 {
    entry(name, || body(&mut *driver()?))
}

/// What [`Counts::now`] calls.
#[unsafe(no_mangle)]
extern "C" fn zero_simulator_counts() -> Counts {
    let mut machine = gpu::machine();
    machine.step_all();
    Counts {
        bytes_read: machine.memory.bytes_read,
        bytes_written: machine.memory.bytes_written,
        ..machine.counts
    }
}
