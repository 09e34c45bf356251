//! Which samples each rank trains on in each step.

use xxhash_rust::xxh3::xxh3_64_with_seed;
use zero_partition::config::Batch;

/// Deals an epoch's samples into global batches, and those into micro-batches, in turn to each rank.
///
/// The order depends on the seed and the epoch alone, so any number of ranks sees the same micro-batches.
pub struct Dealer {
    samples: usize,
    batch: Batch,
    /// Without one, samples come in the file's order.
    seed: Option<u64>,
    /// An epoch and its order.
    order: Option<(u64, Vec<u32>)>,
}

impl Dealer {
    pub fn new(samples: usize, batch: Batch, seed: Option<u64>) -> Self {
        Self { samples, batch, seed, order: None }
    }

    /// The last of them takes what is left, which may be less than a batch.
    pub fn steps_per_epoch(&self) -> u64 {
        self.samples.div_ceil(self.batch.global()) as u64
    }

    /// The samples of each micro-batch that data-parallel rank `rank` runs in `step`, counted from 1.
    pub fn deal(&mut self, step: u64, rank: usize) -> Vec<Vec<usize>> {
        let (epoch, position) = ((step - 1) / self.steps_per_epoch(), (step - 1) % self.steps_per_epoch());
        let order = match self.order.take() {
            Some((dealt, order)) if dealt == epoch => order,
            _ => self.shuffled(epoch),
        };
        let (global, micro) = (self.batch.global(), self.batch.micro());
        let ranks = global / (micro * self.batch.accumulation());
        let batch = order.chunks(global).nth(position as usize).unwrap_or_default();
        let mine = batch.chunks(micro).skip(rank).step_by(ranks);
        let mine = mine.map(|samples| samples.iter().map(|&sample| sample as usize).collect()).collect();
        self.order = Some((epoch, order));
        mine
    }

    /// Sorts by a fixed hash, since a library's shuffle may change between its versions.
    fn shuffled(&self, epoch: u64) -> Vec<u32> {
        let mut order: Vec<_> = (0..self.samples as u32).collect();
        if let Some(seed) = self.seed {
            let seed = xxh3_64_with_seed(&epoch.to_le_bytes(), seed);
            order.sort_by_cached_key(|sample| xxh3_64_with_seed(&sample.to_le_bytes(), seed));
        }
        order
    }
}

#[cfg(test)]
mod tests {
    use zero_partition::config::{Config, Fill};

    use super::*;

    fn dealer(samples: usize, ranks: usize, seed: Option<u64>) -> Dealer {
        let config = Config::default().fill(&Fill::new().global_batch(8).micro_batch(2)).unwrap();
        Dealer::new(samples, config.batch(ranks).unwrap(), seed)
    }

    #[test]
    fn micro_batches_go_to_the_ranks_in_turn_until_they_run_out() {
        let mut dealer = dealer(9, 2, None);
        assert_eq!([dealer.deal(1, 0), dealer.deal(1, 1)], [[[0, 1], [4, 5]], [[2, 3], [6, 7]]]);
        assert_eq!([dealer.deal(2, 0), dealer.deal(2, 1)], [vec![vec![8]], vec![]]);
        assert_eq!(dealer.deal(3, 0), [[0, 1], [4, 5]]);
    }

    #[test]
    fn each_epoch_and_seed_has_its_own_order_of_all_samples() {
        let epoch = |seed, first: u64| {
            let mut dealer = dealer(21, 1, Some(seed));
            (first..first + 3).flat_map(|step| dealer.deal(step, 0).concat()).collect::<Vec<_>>()
        };
        let mut order = epoch(0, 1);
        assert!(order != epoch(0, 4) && order != epoch(1, 1) && !order.is_sorted());
        order.sort();
        assert_eq!(order, Vec::from_iter(0..21));
    }
}
