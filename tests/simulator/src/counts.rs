//! Totals of the calls that cost time on a real GPU, for tests that bound them.
#![allow(unsafe_code)]

/// What this process has asked of the simulator so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
#[repr(C)]
pub struct Counts {
    /// Kernel launches.
    pub launches: u64,
    /// Calls that make the host wait for a GPU.
    pub host_waits: u64,
    /// Allocations of device or pinned memory.
    pub allocations: u64,
    /// NCCL groups; a call outside a group is a group of one.
    pub nccl_groups: u64,
}

#[unsafe(no_mangle)]
extern "C" fn zero_simulator_counts() -> Counts {
    crate::gpu::machine().counts
}

impl Counts {
    /// Asks the library that this process loads as `libcuda`. The copy of this crate that is linked into
    /// a test has state of its own, which nothing uses.
    ///
    /// # Panics
    /// If the process does not run on the simulator.
    pub fn now() -> Self {
        // SAFETY: both names are C strings, and only a non-null handle is searched.
        let symbol = unsafe {
            let library = libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_NOW);
            assert!(!library.is_null(), "call this inside `Simulator::run`");
            libc::dlsym(library, c"zero_simulator_counts".as_ptr())
        };
        assert!(!symbol.is_null(), "this process's libcuda is not the simulator");
        // SAFETY: the symbol is the function above, from the same build.
        let counts = unsafe { std::mem::transmute::<*mut libc::c_void, extern "C" fn() -> Self>(symbol) };
        counts()
    }
}
