//! The size of a device's pool of buffers, as they are taken and given back.

use std::collections::VecDeque;

use zero_device::DType;

/// A buffer's dtype and length.
pub(super) type Key = (DType, usize);

/// A buffer is reused only for the same dtype and length. Those that have been idle longest are freed once the pool
/// holds twice the most that it ever lent.
#[derive(Default)]
pub(super) struct Pool {
    /// Oldest first, each with whether it held a gathered weight.
    idle: VecDeque<(Key, bool)>,
    lent: usize,
    most_lent: usize,
    /// Idle and lent bytes, and those of them that are for gathered weights.
    pub bytes: usize,
    pub weights: usize,
}

pub(super) fn size((dtype, len): Key) -> usize {
    dtype.size() * len
}

impl Pool {
    pub fn take(&mut self, key: Key, is_weight: bool) {
        if size(key) == 0 {
            return;
        }
        self.lent += size(key);
        self.most_lent = self.most_lent.max(self.lent);
        if let Some(at) = self.idle.iter().rposition(|idle| idle.0 == key) {
            self.free(at);
        }
        self.bytes += size(key);
        self.weights += if is_weight { size(key) } else { 0 };
        while self.bytes > 2 * self.most_lent {
            self.free(0);
        }
    }

    pub fn put(&mut self, key: Key, is_weight: bool) {
        if size(key) > 0 {
            self.lent -= size(key);
            self.idle.push_back((key, is_weight));
        }
    }

    fn free(&mut self, at: usize) {
        let (key, is_weight) = self.idle.remove(at).expect("whatever is not lent is idle");
        self.bytes -= size(key);
        self.weights -= if is_weight { size(key) } else { 0 };
    }
}

#[cfg(test)]
mod tests {
    use zero_device::Device;

    use super::*;

    #[test]
    fn it_is_as_large_as_a_devices() {
        let (device, mut pool, mut lent) = (Device::host(), Pool::default(), Vec::new());
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            if lent.len() < rng.usize(1..6) {
                let key = ([DType::F32, DType::BF16][rng.usize(..2)], 16 * rng.usize(1..12));
                pool.take(key, rng.bool());
                lent.push(device.scratch(key.0, key.1).unwrap());
            } else {
                let buffer = lent.swap_remove(rng.usize(..lent.len()));
                pool.put((buffer.dtype(), buffer.len()), false);
            }
            assert_eq!(pool.bytes - pool.lent, device.idle_bytes());
        }
    }
}
