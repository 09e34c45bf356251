//! Host memory that the GPU may use at any time.
#![allow(unsafe_code)]

use std::ops::Range;

const PAGE: usize = 4096;

pub(crate) struct Pinned {
    address: usize,
    length: usize,
    /// Whether we mapped it; if not, the program registered memory of its own.
    owned: bool,
}

impl Pinned {
    /// New memory, full of NaNs because the driver does not clear it.
    pub fn allocate(length: usize) -> Option<Self> {
        let (protection, flags) =
            (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // The spare page keeps the end of one allocation from being the start of another.
        let mapped = length.checked_add(PAGE)?;
        // SAFETY: a new anonymous mapping overlaps nothing.
        let start = unsafe { libc::mmap(std::ptr::null_mut(), mapped, protection, flags, -1, 0) };
        (start != libc::MAP_FAILED).then(|| {
            let mut pinned = Self { address: start as usize, length, owned: true };
            pinned.bytes(0..length).fill(0xFF);
            pinned
        })
    }

    /// # Safety
    /// The bytes must stay valid until this value is dropped.
    pub unsafe fn register(address: usize, length: usize) -> Self {
        Self { address, length, owned: false }
    }

    pub fn addresses(&self) -> Range<u64> {
        self.address as u64..(self.address + self.length) as u64
    }

    pub fn is_owned(&self) -> bool {
        self.owned
    }

    pub fn bytes(&mut self, range: Range<usize>) -> &mut [u8] {
        assert!(range.end <= self.length);
        // SAFETY: the range is inside the live memory. The program must leave it alone while a task uses it.
        unsafe { std::slice::from_raw_parts_mut((self.address + range.start) as *mut u8, range.len()) }
    }
}

impl Drop for Pinned {
    /// Gives the pages back but keeps the addresses, so that a stale pointer can reach nothing else.
    fn drop(&mut self) {
        if self.owned {
            let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED | libc::MAP_NORESERVE;
            // SAFETY: this replaces exactly the mapping that `allocate` made.
            unsafe { libc::mmap(self.address as *mut _, self.length + PAGE, libc::PROT_NONE, flags, -1, 0) };
        }
    }
}
