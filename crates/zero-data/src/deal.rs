//! Which samples each rank trains on in each step.

mod packing;
mod rows;

use std::ops::{Range, RangeInclusive};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};
use std::thread::{self, JoinHandle};

use xxhash_rust::xxh3::xxh3_64_with_seed;

use self::packing::TokenSteps;
pub use self::packing::{Packing, Size};
use crate::shuffle::order;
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
    packing: Option<Packing>,
    by_tokens: Option<Arc<TokenSteps>>,
    /// The last one that was dealt from.
    epoch: Option<Epoch>,
}

#[derive(Clone, Debug)]
struct Epoch {
    number: u64,
    order: Vec<u32>,
    /// Each step's part of the order.
    steps: Vec<Range<usize>>,
}

impl Dealer {
    /// Without a `seed`, samples come in the files' order.
    ///
    /// # Panics
    /// If a count is 0.
    pub fn new(samples: usize, global_batch: usize, micro_batch: usize, seed: Option<u64>) -> Self {
        assert!(samples > 0 && global_batch > 0 && micro_batch > 0, "samples and batches cannot be empty");
        Self { samples, global_batch, micro_batch, seed, packing: None, by_tokens: None, epoch: None }
    }

    /// Packs each step's samples into rows, which take the place of micro-batches. A step has the same samples on any
    /// number of ranks, but its rows are balanced for that number. [`Packing`] has an example.
    ///
    /// # Errors
    /// Unless there is a size for each sample, and a row and a step can each hold the longest.
    pub fn packed(self, packing: Packing) -> Result<Self> {
        packing.check(self.samples)?;
        let by_tokens = packing.token_steps(|| order(self.samples, self.seed_of(0))).map(Arc::new);
        Ok(Self { packing: Some(packing), by_tokens, epoch: None, ..self })
    }

    /// Whether the samples of a micro-batch are to be [packed](Self::packed) into one row.
    pub fn packs(&self) -> bool {
        self.packing.is_some()
    }

    /// The last of them takes what is left, which may be less than a batch.
    pub fn steps_per_epoch(&self) -> u64 {
        self.by_tokens.as_ref().map_or(self.samples.div_ceil(self.global_batch), |steps| steps.count()) as u64
    }

    /// The samples of each micro-batch that data-parallel rank `rank` of `ranks` runs in `step`, counted from 1.
    ///
    /// # Panics
    /// If `step` is 0, or `rank` is not below `ranks`.
    pub fn deal(&mut self, step: u64, rank: usize, ranks: usize) -> Vec<Vec<usize>> {
        assert!(step > 0 && rank < ranks, "there is no step {step} for rank {rank} of {ranks}");
        let (number, position) = ((step - 1) / self.steps_per_epoch(), (step - 1) % self.steps_per_epoch());
        let epoch =
            self.epoch.take().filter(|epoch| epoch.number == number).unwrap_or_else(|| self.arrange(number));
        let batch = &epoch.order[epoch.steps[position as usize].clone()];
        let mine = match &self.packing {
            Some(packing) => rows::of_rank(batch, packing, rank, ranks),
            None => batch.chunks(self.micro_batch).skip(rank).step_by(ranks).map(<[_]>::to_vec).collect(),
        };
        self.epoch = Some(epoch);
        mine.into_iter().map(|samples| samples.into_iter().map(|sample| sample as usize).collect()).collect()
    }

    fn seed_of(&self, epoch: u64) -> Option<u64> {
        self.seed.map(|seed| xxh3_64_with_seed(&epoch.to_le_bytes(), seed))
    }

    fn arrange(&self, number: u64) -> Epoch {
        let (seed, samples, global_batch) = (self.seed_of(number), self.samples, self.global_batch);
        let order = order(samples, seed);
        let (order, steps) = match &self.by_tokens {
            Some(by_tokens) => (by_tokens.place(order), by_tokens.steps(seed.filter(|_| number > 0))),
            None => {
                let step = |start: usize| start..samples.min(start.saturating_add(global_batch));
                (order, (0..samples).step_by(global_batch).map(step).collect())
            }
        };
        Epoch { number, order, steps }
    }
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
