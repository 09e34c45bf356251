//! The order of samples under a seed.

use xxhash_rust::xxh3::xxh3_64_with_seed;

/// Sorts by a fixed hash, since a library's shuffle may change between its versions and saved runs depend on this.
pub fn order(samples: usize, seed: Option<u64>) -> Vec<u32> {
    let mut order: Vec<_> = (0..samples as u32).collect();
    if let Some(seed) = seed {
        order.sort_by_cached_key(|sample| xxh3_64_with_seed(&sample.to_le_bytes(), seed));
    }
    order
}
