//! Which of an op's two implementations runs.

use std::cell::Cell;

use candle_core::Tensor;

use super::host::Cpu;

/// Chosen in forward and kept for backward, which may run on another thread or outside the scope.
#[derive(Clone, Copy, Debug)]
pub(super) enum Route {
    Host(Cpu),
    Portable,
}

thread_local! {
    static FORCED: Cell<Option<Route>> = const { Cell::new(None) };
}

impl Route {
    pub fn of(tensor: &Tensor) -> Self {
        if !tensor.device().is_cpu() {
            return Self::Portable;
        }
        FORCED.get().unwrap_or_else(|| Self::Host(Cpu::detect()))
    }

    /// Runs `f` with this thread's CPU ops on this route.
    pub fn force<T>(self, f: impl FnOnce() -> T) -> T {
        struct Restore(Option<Route>);
        impl Drop for Restore {
            fn drop(&mut self) {
                FORCED.set(self.0);
            }
        }
        let _restore = Restore(FORCED.replace(Some(self)));
        f()
    }
}

/// Runs `f` with this thread's ops made of plain candle ops, as they are on a GPU, even on CPU tensors.
///
/// An op's backward follows its forward, wherever it is called. This is slow, and meant for testing.
pub fn with_portable<T>(f: impl FnOnce() -> T) -> T {
    Route::Portable.force(f)
}

/// Calls the function of this name in `host` or in `portable`.
macro_rules! on {
    ($route:expr, $module:ident::$function:ident($($argument:expr),*)) => {
        match $route {
            $crate::ops::route::Route::Host(cpu) => $crate::ops::host::$module::$function(cpu, $($argument),*),
            $crate::ops::route::Route::Portable => $crate::ops::portable::$module::$function($($argument),*),
        }
    };
}
pub(super) use on;
