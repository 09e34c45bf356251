//! Reuse of buffers, because fresh memory costs more in page faults than any copy into it.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use crate::{Buffer, DType, Result};

/// Idle buffers by dtype and length: training asks for the same ones every step.
///
/// Idle and lent bytes together stay within twice the most that was ever lent at once. Without that bound,
/// a model whose units all differ in size would collect here whole.
#[derive(Default)]
pub(crate) struct Pool(Arc<Mutex<Shelves>>);

#[derive(Default)]
struct Shelves {
    /// Each with the time it came back; a shelf's oldest is first.
    idle: BTreeMap<(u8, usize), Vec<(u64, Buffer)>>,
    clock: u64,
    idle_bytes: usize,
    lent_bytes: usize,
    most_lent: usize,
}

/// A pooled buffer's way home.
pub(crate) struct Lease(Weak<Mutex<Shelves>>);

impl Lease {
    pub(crate) fn give_back(self, buffer: Buffer) {
        if let Some(shelves) = self.0.upgrade() {
            Pool(shelves).put(buffer);
        }
    }
}

impl Pool {
    /// An idle buffer of this kind, or a new one from `allocate`.
    pub(crate) fn take(
        &self,
        dtype: DType,
        len: usize,
        allocate: impl FnOnce() -> Result<Buffer>,
    ) -> Result<Buffer> {
        let mut shelves = self.0.lock();
        let mut buffer = match shelves.idle.get_mut(&(dtype as u8, len)).and_then(Vec::pop) {
            Some((_, buffer)) => {
                shelves.idle_bytes -= buffer.size();
                buffer
            }
            None => {
                shelves.make_room(len.saturating_mul(dtype.size()));
                allocate()?
            }
        };
        shelves.lent_bytes += buffer.size();
        shelves.most_lent = shelves.most_lent.max(shelves.lent_bytes);
        buffer.lease = Some(Lease(Arc::downgrade(&self.0)));
        Ok(buffer)
    }

    pub(crate) fn put(&self, mut buffer: Buffer) {
        buffer.lease = None;
        let mut shelves = self.0.lock();
        shelves.lent_bytes = shelves.lent_bytes.saturating_sub(buffer.size());
        shelves.idle_bytes += buffer.size();
        shelves.clock += 1;
        let now = shelves.clock;
        shelves.idle.entry((buffer.dtype() as u8, buffer.len())).or_default().push((now, buffer));
        shelves.make_room(0);
    }

    /// Frees every idle buffer, and forgets the most that was lent.
    pub(crate) fn trim(&self) {
        let mut shelves = self.0.lock();
        shelves.idle.clear();
        shelves.idle_bytes = 0;
        shelves.most_lent = shelves.lent_bytes;
    }

    pub(crate) fn idle_bytes(&self) -> usize {
        self.0.lock().idle_bytes
    }
}

impl Shelves {
    /// Frees the buffers that have been idle longest, until `bytes` more can be lent within the bound.
    fn make_room(&mut self, bytes: usize) {
        let lent = self.lent_bytes.saturating_add(bytes);
        let allowed = self.most_lent.max(lent).saturating_mul(2) - lent;
        while self.idle_bytes > allowed {
            self.idle.retain(|_, shelf| !shelf.is_empty());
            let Some(oldest) = self.idle.values_mut().min_by_key(|shelf| shelf[0].0) else { return };
            self.idle_bytes -= oldest.remove(0).1.size();
        }
    }
}
