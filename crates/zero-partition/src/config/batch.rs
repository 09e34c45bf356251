//! The three batch sizes, and how they follow from one another.

use std::ops::Range;

use super::keys::{ACCUMULATION, GLOBAL_BATCH, MICRO_BATCH};
use super::resolve::Resolved;
use super::setting::Setting;
use super::{Config, ConfigError, Fill};

/// How a step's samples are divided: `global = micro x accumulation x data-parallel ranks`.
///
/// After [`Config::keep_batch`] on ranks that do not divide the batch, the product is larger, and some ranks are
/// idle for the last micro-batch. [`samples`](Self::samples) covers both cases.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Batch {
    global: usize,
    micro: usize,
    accumulation: usize,
    ranks: usize,
}

impl Batch {
    pub(super) fn new(all: &Resolved, ranks: usize, uneven: bool) -> Result<Self, ConfigError> {
        let [global, micro, accumulation] =
            [GLOBAL_BATCH, MICRO_BATCH, ACCUMULATION].map(|key| all.optional_count(key));
        let over_ranks = |size: usize| size.saturating_mul(ranks).max(1);
        let share = |total: usize, other: usize| (total / over_ranks(other)).max(1);
        let uneven = uneven && accumulation.is_none() && ranks > 0;
        let (micro, accumulation) = match (global, micro, accumulation) {
            (Some(global), Some(micro), None) if uneven => (micro, global.div_ceil(over_ranks(micro))),
            (Some(global), Some(micro), None) => (micro, share(global, micro)),
            (_, Some(micro), accumulation) => (micro, accumulation.unwrap_or(1)),
            (Some(global), None, accumulation) => {
                (share(global, accumulation.unwrap_or(1)), accumulation.unwrap_or(1))
            }
            (None, None, _) => {
                return Err(ConfigError::Missing {
                    key: MICRO_BATCH,
                    advice: "give it or `train_batch_size`",
                });
            }
        };
        let product = micro.saturating_mul(accumulation).saturating_mul(ranks);
        let global = global.unwrap_or(product);
        if global == 0 || (global != product && !uneven) {
            Err(ConfigError::Batch { global, micro, accumulation, ranks })
        } else {
            Ok(Self { global, micro, accumulation, ranks })
        }
    }

    /// Samples in a step, over all ranks.
    pub fn global(&self) -> usize {
        self.global
    }

    /// Samples in one rank's micro-batch.
    pub fn micro(&self) -> usize {
        self.micro
    }

    /// Micro-batches that each rank runs in a step, unless it is idle for the last.
    pub fn accumulation(&self) -> usize {
        self.accumulation
    }

    /// Micro-batches in a step, over all ranks.
    pub fn micro_batches(&self) -> usize {
        self.global.div_ceil(self.micro)
    }

    /// The data-parallel ranks.
    pub fn ranks(&self) -> usize {
        self.ranks
    }

    /// The micro-batches of a data-parallel rank, as positions in the step's global batch. Ranks take turns, so
    /// any number of them sees the same micro-batches.
    ///
    /// ```
    /// let batch = zero_partition::Config::default().keep_batch(8, 2, 3)?.batch(3)?;
    /// assert!(batch.samples(0).eq([0..2, 6..8]));
    /// assert_eq!(batch.samples(2).count(), 1);
    /// # Ok::<(), zero_partition::config::ConfigError>(())
    /// ```
    pub fn samples(&self, rank: usize) -> impl Iterator<Item = Range<usize>> + use<> {
        let Self { global, micro, ranks, .. } = *self;
        let starts = (0..global).step_by(micro).skip(rank).step_by(ranks);
        starts.map(move |start| start..global.min(start + micro))
    }
}

impl Config {
    /// This config for resuming, on `data_ranks` ranks, a run whose steps had `global` samples in micro-batches
    /// of `micro`. Sizes that it leaves open become the run's, and the accumulation follows the ranks. If they do
    /// not divide the batch, some are [idle](Batch::samples) for a step's last micro-batch. The micro-batch, on
    /// which the bits depend, changes only if the ranks have equal shares that are smaller than it.
    ///
    /// A config that states another global batch, or implies one by its accumulation, comes back unchanged.
    ///
    /// # Errors
    /// If a size is zero.
    pub fn keep_batch(&self, global: usize, micro: usize, data_ranks: usize) -> Result<Self, ConfigError> {
        let share = global / data_ranks.max(1);
        let micro = match self.stated_batch() {
            [Some(other), ..] if other != global => return Ok(self.clone()),
            [None, _, Some(_)] => return Ok(self.clone()),
            [_, Some(stated), _] => stated,
            _ if global.is_multiple_of(data_ranks) => micro.min(share),
            _ => micro,
        };
        let mut open = self.clone();
        open.given.remove(ACCUMULATION);
        open.history.uneven_batch = true;
        open.fill(&Fill::new().global_batch(global).micro_batch(micro))
    }

    /// The global batch, the micro-batch and the accumulation, where they are given as numbers.
    pub(crate) fn stated_batch(&self) -> [Option<usize>; 3] {
        [GLOBAL_BATCH, MICRO_BATCH, ACCUMULATION].map(|key| match self.given.get(key) {
            Some(Setting::Count(size)) => Some(*size),
            _ => None,
        })
    }
}
