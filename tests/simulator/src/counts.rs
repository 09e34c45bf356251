//! Totals of the calls that cost time on a real GPU, for tests that bound them.
#![allow(unsafe_code)]

/// What this process has asked of the simulator so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
#[repr(C)]
pub struct Counts {
    /// Kernel launches and cuBLAS products.
    pub launches: u64,
    /// Calls that make the host wait for a GPU.
    pub host_waits: u64,
    /// Allocations of device or pinned memory.
    pub allocations: u64,
    /// NCCL groups; a call outside a group is a group of one.
    pub nccl_groups: u64,
    /// Copies and memsets, in any direction.
    pub copies: u64,
    /// Copies from pageable host memory, which may have to wait for the stream.
    pub pageable_uploads: u64,
    /// Bytes of device memory read by launches and copies. A launch counts each byte once, as if it had a perfect cache.
    pub bytes_read: u64,
    /// Bytes of device memory written by launches, copies and memsets, counted in the same way.
    pub bytes_written: u64,
    /// The most bytes that were allocated at once on one GPU.
    pub peak_bytes: u64,
    /// Bytes that NCCL's sends, all-gathers and reduce-scatters send to other ranks, the last two as a ring would.
    pub nccl_bytes: u64,
}

impl Counts {
    /// Asks the library that this process loads as `libcuda`. Bytes are known only once a task has run, so this
    /// runs the tasks that are ready; that is no host wait, and orders nothing.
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
        // SAFETY: the symbol is the library's function of this type, from the same build.
        let counts = unsafe { std::mem::transmute::<*mut libc::c_void, extern "C" fn() -> Self>(symbol) };
        counts()
    }

    /// What has been added since `earlier`, and the peak so far.
    #[must_use]
    pub fn since(self, earlier: Self) -> Self {
        Self {
            launches: self.launches - earlier.launches,
            host_waits: self.host_waits - earlier.host_waits,
            allocations: self.allocations - earlier.allocations,
            nccl_groups: self.nccl_groups - earlier.nccl_groups,
            copies: self.copies - earlier.copies,
            pageable_uploads: self.pageable_uploads - earlier.pageable_uploads,
            bytes_read: self.bytes_read - earlier.bytes_read,
            bytes_written: self.bytes_written - earlier.bytes_written,
            peak_bytes: self.peak_bytes,
            nccl_bytes: self.nccl_bytes - earlier.nccl_bytes,
        }
    }

    /// Bytes read and written.
    pub fn bytes_moved(self) -> u64 {
        self.bytes_read + self.bytes_written
    }
}
