//! Which samples each rank trains on in each step.

use std::ops::RangeInclusive;
use std::sync::mpsc::{self, Receiver};
use std::thread::{self, JoinHandle};

use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::{Dataset, Error, Result, Sample};

/// Finished steps that wait for the training thread, while one more is being tokenized.
const STEPS_AHEAD: usize = 1;

/// Deals an epoch's samples into global batches, and those into micro-batches, in turn to each rank.
///
/// The order depends on the seed and the epoch alone, so any number of ranks sees the same micro-batches. Where
/// they do not divide over the ranks, the last ranks get one fewer, which may be none.
#[derive(Clone, Debug)]
pub struct Dealer {
    samples: usize,
    global_batch: usize,
    micro_batch: usize,
    seed: Option<u64>,
    /// An epoch and its order.
    order: Option<(u64, Vec<u32>)>,
}

impl Dealer {
    /// Without a `seed`, samples come in the files' order.
    ///
    /// # Panics
    /// If a count is 0.
    pub fn new(samples: usize, global_batch: usize, micro_batch: usize, seed: Option<u64>) -> Self {
        assert!(samples > 0 && global_batch > 0 && micro_batch > 0, "samples and batches cannot be empty");
        Self { samples, global_batch, micro_batch, seed, order: None }
    }

    /// The last of them takes what is left, which may be less than a batch.
    pub fn steps_per_epoch(&self) -> u64 {
        self.samples.div_ceil(self.global_batch) as u64
    }

    /// The samples of each micro-batch that data-parallel rank `rank` of `ranks` runs in `step`, counted from 1.
    ///
    /// # Panics
    /// If `step` is 0, or `rank` is not below `ranks`.
    pub fn deal(&mut self, step: u64, rank: usize, ranks: usize) -> Vec<Vec<usize>> {
        assert!(step > 0 && rank < ranks, "there is no step {step} for rank {rank} of {ranks}");
        let (epoch, position) = ((step - 1) / self.steps_per_epoch(), (step - 1) % self.steps_per_epoch());
        let order = match self.order.take() {
            Some((dealt, order)) if dealt == epoch => order,
            _ => order(self.samples, self.seed.map(|seed| xxh3_64_with_seed(&epoch.to_le_bytes(), seed))),
        };
        let batch = order.chunks(self.global_batch).nth(position as usize).unwrap_or_default();
        let mine = batch.chunks(self.micro_batch).skip(rank).step_by(ranks);
        let mine = mine.map(|samples| samples.iter().map(|&sample| sample as usize).collect()).collect();
        self.order = Some((epoch, order));
        mine
    }
}

/// Sorts by a fixed hash, since a library's shuffle may change between its versions and saved runs depend on this.
pub(crate) fn order(samples: usize, seed: Option<u64>) -> Vec<u32> {
    let mut order: Vec<_> = (0..samples as u32).collect();
    if let Some(seed) = seed {
        order.sort_by_cached_key(|sample| xxh3_64_with_seed(&sample.to_le_bytes(), seed));
    }
    order
}

/// One rank's micro-batches for each step, read and tokenized ahead on a thread that ends when this is dropped.
///
/// An error comes in the place of the step that met it.
#[derive(Debug)]
pub struct Loader {
    steps: Receiver<Result<Vec<Vec<Sample>>>>,
    thread: Option<JoinHandle<()>>,
}

impl Loader {
    /// Starts on what `dealer` gives data-parallel rank `rank` of `ranks` in `steps`, counted from 1.
    ///
    /// # Errors
    /// If the thread cannot be started.
    pub fn start(
        data: &Dataset,
        dealer: &Dealer,
        rank: usize,
        ranks: usize,
        steps: RangeInclusive<u64>,
    ) -> Result<Self> {
        let (data, mut dealer) = (data.clone(), dealer.clone());
        let (sender, receiver) = mpsc::sync_channel(STEPS_AHEAD);
        let load = move || {
            let read = |indices: Vec<usize>| indices.into_iter().map(|index| data.sample(index)).collect();
            for step in steps {
                if sender.send(dealer.deal(step, rank, ranks).into_iter().map(read).collect()).is_err() {
                    return;
                }
            }
        };
        let thread =
            thread::Builder::new().name("zero-data".to_owned()).spawn(load).map_err(Error::Thread)?;
        Ok(Self { steps: receiver, thread: Some(thread) })
    }
}

impl Iterator for Loader {
    type Item = Result<Vec<Vec<Sample>>>;

    fn next(&mut self) -> Option<Self::Item> {
        let step = self.steps.recv().ok();
        // A panic must not look like the end of the data.
        if let Some(Err(panic)) = self.thread.take_if(|_| step.is_none()).map(JoinHandle::join) {
            std::panic::resume_unwind(panic);
        }
        step
    }
}
