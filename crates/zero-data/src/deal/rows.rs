//! Putting a step's samples into rows, so that every rank has the same work.
//!
//! Ranks meet at every gather, so it is not enough for their totals to agree. They also get the same number of rows,
//! as even as the rows' capacity allows, and each runs its costliest row first.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::{Packing, Size};

/// Bins whose costs are within one part in this many are left as they are.
const CLOSE_ENOUGH: u64 = 500;

/// Samples, by their places in the data set.
type Bin = Vec<u32>;

/// The rows that `rank`, one of `ranks`, runs of a step's `samples`.
pub fn of_rank(samples: &[u32], packing: &Packing, rank: usize, ranks: usize) -> Vec<Bin> {
    let (sizes, capacity) = (Sizes(packing), packing.row_tokens as u64);
    let shares = sizes.spread(samples, ranks, u64::MAX).unwrap_or_default();
    let needed = shares.iter().map(|share| sizes.first_fit(share, capacity).len()).max().unwrap_or(0);
    let (mine, count) = (&shares[rank], packing.rows(needed));
    let mut rows = sizes.spread(mine, count, capacity).unwrap_or_else(|| {
        let mut rows = sizes.first_fit(mine, capacity);
        rows.resize(count, Bin::new());
        sizes.even_out(&mut rows, capacity);
        rows
    });
    rows.retain(|row| !row.is_empty());
    rows.sort_by_cached_key(|row| Reverse(sizes.cost(row)));
    rows
}

#[derive(Clone, Copy)]
struct Sizes<'a>(&'a Packing);

impl Sizes<'_> {
    fn of(self, sample: u32) -> Size {
        self.0.size(sample)
    }

    fn cost(self, bin: &[u32]) -> u64 {
        bin.iter().map(|&sample| self.of(sample).cost).sum()
    }

    fn tokens(self, bin: &[u32]) -> u64 {
        bin.iter().map(|&sample| self.of(sample).tokens).sum()
    }

    /// Few bins: each sample, from the longest down, goes into the first that has room.
    fn first_fit(self, samples: &[u32], capacity: u64) -> Vec<Bin> {
        let (mut samples, mut bins) = (samples.to_vec(), Vec::<(u64, Bin)>::new());
        samples.sort_by_key(|&sample| Reverse(self.of(sample).tokens));
        for sample in samples {
            let tokens = self.of(sample).tokens;
            match bins.iter_mut().find(|(used, _)| used + tokens <= capacity) {
                Some((used, bin)) => {
                    *used += tokens;
                    bin.push(sample);
                }
                None => bins.push((tokens, vec![sample])),
            }
        }
        bins.into_iter().map(|(_, bin)| bin).collect()
    }

    /// `count` even bins: each sample, from the costliest down, goes into the cheapest. `None` if that one is full.
    fn spread(self, samples: &[u32], count: usize, capacity: u64) -> Option<Vec<Bin>> {
        let (mut samples, mut bins) = (samples.to_vec(), vec![Bin::new(); count]);
        samples.sort_by_key(|&sample| Reverse(self.of(sample).cost));
        let mut cheapest: BinaryHeap<_> = (0..count).map(|bin| Reverse((0, 0, bin))).collect();
        for sample in samples {
            let (Reverse((cost, tokens, bin)), size) = (cheapest.pop()?, self.of(sample));
            if tokens + size.tokens > capacity {
                return None;
            }
            bins[bin].push(sample);
            cheapest.push(Reverse((cost + size.cost, tokens + size.tokens, bin)));
        }
        self.even_out(&mut bins, capacity);
        Some(bins)
    }

    /// Trades samples between the costliest bin and the cheapest that can help it, for as long as one can.
    fn even_out(self, bins: &mut [Bin], capacity: u64) {
        let mut order: Vec<_> = bins.iter().enumerate().map(|(at, bin)| (self.cost(bin), at)).collect();
        for _ in 0..4 * bins.len() {
            order.sort();
            let (last, (most, from)) = (order.len() - 1, order[order.len() - 1]);
            let mut cheaper =
                order.iter().take_while(|(cost, _)| most - cost > most / CLOSE_ENOUGH).enumerate();
            let trade = cheaper.find_map(|(place, &(cost, to))| {
                Some((place, to, self.best_trade(&bins[from], &bins[to], most - cost, capacity)?))
            });
            let Some((place, to, (given, taken))) = trade else { return };
            let (given, taken) = (bins[from].remove(given), taken.map(|at| bins[to].remove(at)));
            bins[to].push(given);
            bins[from].extend(taken);
            (order[place].0, order[last].0) = (self.cost(&bins[to]), self.cost(&bins[from]));
        }
    }

    /// The sample of `from`, and perhaps one of `to` in return, that narrows the `gap` in their costs the most.
    fn best_trade(self, from: &Bin, to: &Bin, gap: u64, capacity: u64) -> Option<(usize, Option<usize>)> {
        let [room_from, room_to] = [from, to].map(|bin| capacity.saturating_sub(self.tokens(bin)));
        let returns = || (0..to.len()).map(Some).chain([None]);
        let trades = (0..from.len()).flat_map(|given| returns().map(move |taken| (given, taken)));
        let narrowed = trades.filter_map(|trade @ (given, taken)| {
            let (given, taken) = (self.of(from[given]), taken.map(|at| self.of(to[at])).unwrap_or_default());
            let fits = given.tokens.saturating_sub(taken.tokens) <= room_to
                && taken.tokens.saturating_sub(given.tokens) <= room_from;
            let left = gap.abs_diff(2 * given.cost.checked_sub(taken.cost)?);
            (fits && left < gap).then_some((left, trade))
        });
        narrowed.min().map(|(_, trade)| trade)
    }
}
