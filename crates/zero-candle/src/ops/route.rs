//! Which of an op's implementations runs.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering};

use candle_core::{Device, Result, Tensor};
use zero_ops::host::Cpu;

/// What the ops are made of.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Kernels {
    /// Our own kernels, on a CPU and, with the feature `candle-cuda`, on an NVIDIA GPU.
    #[default]
    Fused,
    /// Plain candle ops. They are several times slower, and serve to rule our kernels out as a fault's cause.
    Portable,
}

static PORTABLE: AtomicBool = AtomicBool::new(false);

/// Chooses the kernels of every op that starts from now on, on all threads.
///
/// An op's backward follows its forward. The two kinds agree to rounding, not in every bit.
///
/// ```
/// zero_candle::ops::set_kernels(zero_candle::ops::Kernels::Portable);
/// ```
pub fn set_kernels(kernels: Kernels) {
    PORTABLE.store(kernels == Kernels::Portable, Ordering::Relaxed);
}

/// Runs `f` with this thread's ops made of plain candle ops, whatever [`set_kernels`] chose.
///
/// An op's backward follows its forward, wherever it is called. This is slow, and meant for testing.
pub fn with_portable<T>(f: impl FnOnce() -> T) -> T {
    Choice::Portable.force(f)
}

/// The kernels that a thread uses, on any device.
#[derive(Clone, Copy, Debug)]
pub(super) enum Choice {
    /// With these instructions on a CPU.
    Fused(Cpu),
    Portable,
}

thread_local! {
    static FORCED: Cell<Option<Choice>> = const { Cell::new(None) };
}

impl Choice {
    pub fn current() -> Self {
        let shared =
            || if PORTABLE.load(Ordering::Relaxed) { Self::Portable } else { Self::Fused(Cpu::detect()) };
        FORCED.get().unwrap_or_else(shared)
    }

    /// Runs `f` with this as the thread's choice.
    pub fn force<T>(self, f: impl FnOnce() -> T) -> T {
        struct Restore(Option<Choice>);
        impl Drop for Restore {
            fn drop(&mut self) {
                FORCED.set(self.0);
            }
        }
        let _restore = Restore(FORCED.replace(Some(self)));
        f()
    }
}

/// Chosen in forward and kept for backward, which may run on another thread or outside the scope.
#[derive(Clone)]
pub(super) enum Route {
    Host(Cpu),
    #[cfg(feature = "candle-cuda")]
    Cuda(std::sync::Arc<super::cuda::Gpu>),
    Portable,
}

impl Route {
    pub fn of(tensor: &Tensor) -> Result<Self> {
        Ok(match (Choice::current(), tensor.device()) {
            (Choice::Fused(cpu), Device::Cpu) => Self::Host(cpu),
            #[cfg(feature = "candle-cuda")]
            (Choice::Fused(_), Device::Cuda(device)) => Self::Cuda(super::cuda::Gpu::of(device)?),
            _ => Self::Portable,
        })
    }
}

/// Calls the function of this name in `host`, `cuda` or `portable`.
macro_rules! on {
    ($route:expr, $function:ident($($argument:expr),*)) => {
        match &$route {
            $crate::ops::route::Route::Host(cpu) => $crate::ops::host::$function(*cpu, $($argument),*),
            #[cfg(feature = "candle-cuda")]
            $crate::ops::route::Route::Cuda(gpu) => gpu.$function($($argument),*),
            $crate::ops::route::Route::Portable => $crate::ops::portable::$function($($argument),*),
        }
    };
}
pub(super) use on;
