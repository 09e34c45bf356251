//! Keeping the allocator from handing a step's memory back to the system.
#![allow(unsafe_code)]

/// Has glibc's `malloc` keep what is freed, for the rest of the process. Call it first in `main`.
///
/// Activations and gradients are candle tensors, and so come from `malloc`. By default glibc unmaps the large ones
/// and trims its heap, and every step then faults the same pages in again. After this call the process stays at its
/// peak size, and a steady step on the main thread makes no system call for memory.
///
/// It does nothing under another C library, and does not affect another global allocator.
///
/// ```
/// zero_candle::ops::keep_freed_memory();
/// ```
pub fn keep_freed_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: `mallopt` takes the allocator's lock, and both settings only steer later calls. A threshold of -1
    // is its documented way to switch trimming off.
    unsafe {
        libc::mallopt(libc::M_MMAP_MAX, 0);
        libc::mallopt(libc::M_TRIM_THRESHOLD, -1);
    }
}
