//! Which rank updates each parameter that the optimizer needs whole, and when.

use std::cmp::Reverse;

/// The most elements that an owner holds at once, unless one parameter has more: enough to hide a message's latency.
const MOST_ELEMENTS: usize = 1 << 22;

/// Grows as the multiply-adds of a product of the matrix with its own transpose do.
fn work(shape: &[usize]) -> u128 {
    let (numel, rows) = (shape.iter().product::<usize>(), shape.first().map_or(1, |&rows| rows.max(1)));
    numel as u128 * rows.min(numel / rows) as u128
}

/// The buckets of a step, in which each entry is a position in `shapes` and its owner among `ranks`.
///
/// In a bucket, an owner gets at most `limit` elements, or one parameter. The largest come first, so that those of
/// one bucket take about as long, and each goes to the rank that has had the least work.
pub(crate) fn assign(shapes: &[&[usize]], ranks: usize, limit: usize) -> Vec<Vec<(usize, usize)>> {
    let mut order: Vec<_> = (0..shapes.len()).collect();
    order.sort_by_key(|&index| Reverse(work(shapes[index])));
    let (mut buckets, mut bucket) = (Vec::new(), Vec::new());
    let (mut worked, mut held) = (vec![0; ranks], vec![0; ranks]);
    for index in order {
        let numel: usize = shapes[index].iter().product();
        let has_room = |held: usize| held == 0 || held + numel <= limit.min(MOST_ELEMENTS);
        if !held.iter().any(|&held| has_room(held)) {
            buckets.push(std::mem::take(&mut bucket));
            held.fill(0);
        }
        let owner = (0..ranks).filter(|&rank| has_room(held[rank])).min_by_key(|&rank| worked[rank]);
        let owner = owner.expect("an empty bucket has room");
        worked[owner] += work(shapes[index]);
        held[owner] += numel;
        bucket.push((index, owner));
    }
    buckets.extend((!bucket.is_empty()).then_some(bucket));
    buckets
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_parameter_has_one_owner_within_the_limit() {
        for seed in 0..200 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let shapes: Vec<Vec<_>> = (0..rng.usize(..40))
                .map(|_| (0..rng.usize(..4)).map(|_| rng.usize(1..9)).collect())
                .collect();
            let shapes: Vec<_> = shapes.iter().map(Vec::as_slice).collect();
            let (ranks, limit) = (rng.usize(1..6), rng.usize(1..300));
            let buckets = assign(&shapes, ranks, limit);
            let mut seen: Vec<_> = buckets.iter().flatten().map(|entry| entry.0).collect();
            seen.sort_unstable();
            assert!(seen.into_iter().eq(0..shapes.len()), "seed {seed}");
            for (bucket, rank) in buckets.iter().flat_map(|bucket| (0..ranks).map(move |rank| (bucket, rank)))
            {
                let owned = bucket.iter().filter(|entry| entry.1 == rank);
                let lens: Vec<usize> = owned.map(|entry| shapes[entry.0].iter().product()).collect();
                assert!(lens.len() == 1 || lens.iter().sum::<usize>() <= limit, "seed {seed}");
            }
        }
    }

    /// The ranks meet after each bucket, so a step takes the sum of its buckets' longest work.
    #[test]
    fn llama_8b_is_balanced() {
        let (square, thin, wide) = ([4096, 4096], [1024, 4096], [14336, 4096]);
        let shapes = [&square[..], &thin, &thin, &square, &wide, &wide, &wide].repeat(32);
        let total: u128 = shapes.iter().map(|shape| work(shape)).sum();
        for ranks in [2, 3, 8, 32] {
            let longest = |bucket: &Vec<(usize, usize)>| {
                let mut worked = vec![0; ranks];
                bucket.iter().for_each(|&(index, owner)| worked[owner] += work(shapes[index]));
                worked.into_iter().max().unwrap()
            };
            let taken: u128 = assign(&shapes, ranks, usize::MAX).iter().map(longest).sum();
            assert!(taken * ranks as u128 <= total + total / 100, "{ranks} ranks");
        }
    }
}
