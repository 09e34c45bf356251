//! What a packed run needs to know: how large each sample is, and how rows and steps are filled.

use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::shuffle::order;
use crate::{Error, Result, Sample};

/// A sample's tokens, and the work that they take. [`Packing`] shows it in use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Size {
    pub(super) tokens: u64,
    pub(super) cost: u64,
}

impl Size {
    /// `cost` gives the work of a document of so many tokens, in any unit. Attention makes it grow faster than they do.
    pub fn of(sample: &Sample, cost: impl Fn(usize) -> u64) -> Self {
        Self { tokens: sample.ids().len() as u64, cost: sample.documents().map(cost).sum() }
    }
}

/// How a [`Dealer`](crate::Dealer) packs samples. Each of its micro-batches is then one row, with no padding.
///
/// ```
/// use zero_data::{Dataset, Dealer, Encoder, Options, Packing, Size};
///
/// # let folder = tempfile::tempdir()?;
/// # let (model, file) = (folder.path(), folder.path().join("data.jsonl"));
/// let lines = [6, 2, 4, 8].map(|len| format!("{{\"input_ids\": {:?}}}\n", vec![1; len]));
/// std::fs::write(&file, lines.concat())?;
/// let data = Dataset::open(&[file], &Options::new(), &Encoder::new(model, 10, 10))?;
/// let size = |index| Ok(Size::of(&data.sample(index)?, |len| len as u64));
/// let sizes = (0..data.len()).map(size).collect::<zero_data::Result<Vec<_>>>()?;
///
/// let mut dealer = Dealer::new(data.len(), 4, 1, None).packed(Packing::new(sizes.clone(), 10))?;
/// assert_eq!([dealer.deal(1, 0, 2), dealer.deal(1, 1, 2)], [[[3, 1]], [[0, 2]]]);
/// let by_tokens = Dealer::new(data.len(), 4, 1, None).packed(Packing::new(sizes, 10).batch_tokens(12))?;
/// assert_eq!(by_tokens.steps_per_epoch(), 2);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct Packing {
    sizes: Arc<[Size]>,
    pub(super) row_tokens: usize,
    fewest_rows: usize,
    stages: usize,
    alone_above: Option<usize>,
    batch_tokens: Option<usize>,
}

impl Packing {
    /// Rows of at most `row_tokens`, for samples with these `sizes`, in the data set's order.
    pub fn new(sizes: Vec<Size>, row_tokens: usize) -> Self {
        Self {
            sizes: sizes.into(),
            row_tokens,
            fewest_rows: 1,
            stages: 1,
            alone_above: None,
            batch_tokens: None,
        }
    }

    /// Fills each step with at most this many tokens, in place of the global batch's number of samples.
    #[must_use]
    pub fn batch_tokens(self, tokens: usize) -> Self {
        Self { batch_tokens: Some(tokens), ..self }
    }

    /// Spreads a rank's samples over at least `rows` rows, and over a multiple of `stages`, to keep a pipeline busy.
    /// A row is never empty, so too few samples give fewer.
    #[must_use]
    pub fn pipeline(self, stages: usize, rows: usize) -> Self {
        Self { stages: stages.max(1), fewest_rows: rows.max(1), ..self }
    }

    /// Gives each sample of more than this many tokens a row of its own.
    #[must_use]
    pub fn alone_above(self, tokens: Option<usize>) -> Self {
        Self { alone_above: tokens, ..self }
    }

    /// A sample's cost, and the room that it takes in a row.
    pub(super) fn size(&self, sample: u32) -> Size {
        let size = self.sizes[sample as usize];
        let is_alone = self.alone_above.is_some_and(|limit| size.tokens > limit as u64);
        Size { tokens: if is_alone { self.row_tokens as u64 } else { size.tokens }, ..size }
    }

    /// The rows that a rank gets if its samples need this many.
    pub(super) fn rows(&self, needed: usize) -> usize {
        needed.max(self.fewest_rows).next_multiple_of(self.stages)
    }

    pub(super) fn check(&self, samples: usize) -> Result<()> {
        let (given, longest) =
            (self.sizes.len(), self.sizes.iter().map(|size| size.tokens).max().unwrap_or(0));
        if given != samples {
            return Err(Error::Argument(format!("{samples} samples have {given} sizes; give one for each")));
        }
        for (what, limit) in [("row", Some(self.row_tokens)), ("step", self.batch_tokens)] {
            if let Some(limit) = limit.filter(|&limit| (limit as u64) < longest) {
                return Err(Error::Argument(format!(
                    "a {what} of {limit} tokens cannot hold the longest sample, of {longest}; allow it more tokens, or \
                     cut the samples shorter"
                )));
            }
        }
        Ok(())
    }

    /// The steps of an epoch whose samples come in this `order`, if steps are filled by tokens.
    pub(super) fn token_steps(&self, order: impl FnOnce() -> Vec<u32>) -> Option<TokenSteps> {
        let (limit, order) = (self.batch_tokens? as u64, order());
        let (mut steps, mut start, mut held) = (Vec::new(), 0, 0);
        for (at, &sample) in order.iter().enumerate() {
            let tokens = self.sizes[sample as usize].tokens;
            if held + tokens > limit {
                steps.push(start..at);
                (start, held) = (at, 0);
            }
            held += tokens;
        }
        steps.push(start..order.len());
        let mut places: Vec<_> = (0..order.len() as u32).collect();
        places.sort_by_key(|&place| self.sizes[order[place as usize] as usize].tokens);
        Some(TokenSteps { sizes: Arc::clone(&self.sizes), steps, places })
    }
}

/// Steps that are filled by tokens.
///
/// Filling each epoch afresh would give epochs of different lengths. So the first epoch fixes the lengths of each
/// step's samples. A later one shuffles the steps, and the samples of each length among their places.
#[derive(Debug)]
pub(super) struct TokenSteps {
    sizes: Arc<[Size]>,
    steps: Vec<Range<usize>>,
    /// The places in an epoch's order, from that of the shortest sample up.
    places: Vec<u32>,
}

impl TokenSteps {
    pub fn count(&self) -> usize {
        self.steps.len()
    }

    /// Moves an epoch's samples to places of their own lengths. The first epoch's stay where they are.
    pub fn place(&self, mut samples: Vec<u32>) -> Vec<u32> {
        samples.sort_by_key(|&sample| self.sizes[sample as usize].tokens);
        let mut placed = vec![0; samples.len()];
        self.places.iter().zip(samples).for_each(|(&place, sample)| placed[place as usize] = sample);
        placed
    }

    /// Each step's places, shuffled if there is a `seed`.
    pub fn steps(&self, seed: Option<u64>) -> Vec<Range<usize>> {
        order(self.count(), seed).into_iter().map(|step| self.steps[step as usize].clone()).collect()
    }
}
