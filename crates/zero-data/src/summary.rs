//! Seeing what will train: counts over a data set, and a sample's text.

use rayon::prelude::*;
use serde::Serialize;

use crate::dataset::Dataset;
use crate::encoder::Encoder;
use crate::error::Result;
use crate::sample::{IGNORED_LABEL, Sample};

/// Counts of samples as they train, after any cut.
#[derive(Clone, Copy, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Counts {
    /// All of them.
    pub samples: u64,
    /// Their tokens.
    pub tokens: u64,
    /// The tokens that are predicted.
    pub learned_tokens: u64,
    /// The tokens of the longest.
    pub longest: u64,
    /// The samples that were cut to the sequence length.
    pub cut: u64,
    /// The samples that have no token to predict.
    pub nothing_to_learn: u64,
}

impl Counts {
    fn of(sample: &Sample) -> Self {
        Self {
            samples: 1,
            tokens: sample.ids().len() as u64,
            learned_tokens: sample.predictions() as u64,
            longest: sample.ids().len() as u64,
            cut: sample.is_cut().into(),
            nothing_to_learn: (sample.predictions() == 0).into(),
        }
    }

    fn merge(self, other: Self) -> Self {
        Self {
            samples: self.samples + other.samples,
            tokens: self.tokens + other.tokens,
            learned_tokens: self.learned_tokens + other.learned_tokens,
            longest: self.longest.max(other.longest),
            cut: self.cut + other.cut,
            nothing_to_learn: self.nothing_to_learn + other.nothing_to_learn,
        }
    }
}

impl Dataset {
    /// Tokenizes every sample, on rayon's threads, and counts them.
    ///
    /// # Errors
    /// As [`sample`](Self::sample).
    pub fn counts(&self) -> Result<Counts> {
        let each = (0..self.len()).into_par_iter().map(|index| Ok(Counts::of(&self.sample(index)?)));
        each.try_reduce(Counts::default, |left, right| Ok(left.merge(right)))
    }
}

impl Encoder {
    /// The sample's text with the predicted tokens in «», or its ids if the model has no tokenizer.
    pub fn show(&self, sample: &Sample) -> String {
        let ids = || sample.ids().iter().map(|id| format!("<{id}>")).collect();
        let texts = self.spell(sample.ids()).unwrap_or_else(|_| ids());
        let is_learned =
            sample.labels().iter().enumerate().map(|(at, &label)| at > 0 && label != IGNORED_LABEL);
        let tokens: Vec<_> = texts.iter().zip(is_learned).collect();
        let runs = tokens.chunk_by(|left, right| left.1 == right.1).map(|run| {
            let text: String = run.iter().map(|token| token.0.as_str()).collect();
            if run[0].1 { format!("«{text}»") } else { text }
        });
        runs.collect()
    }
}
