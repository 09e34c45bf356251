//! What a sample's fields mean, and the tokens that it ends as.

pub mod conversation;
mod documents;
pub mod fields;
mod message;
pub mod record;

use crate::error::{Checked, bail};

/// The label of a token that is not predicted.
pub const IGNORED_LABEL: i64 = -100;

/// Tokens within the model's vocabulary, and a label for each. Position `t` predicts label `t + 1`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Sample {
    ids: Vec<u32>,
    labels: Vec<i64>,
    /// Where each document but the first starts.
    starts: Vec<usize>,
    is_cut: bool,
}

impl Sample {
    /// Checks all the tokens, and keeps the first `seq_len`.
    pub(crate) fn new(ids: &[i64], labels: &[i64], vocab_size: usize, seq_len: usize) -> Checked<Self> {
        let is_token = |id: i64| u32::try_from(id).is_ok_and(|id| (id as usize) < vocab_size);
        let outside = format_args!("is outside the model's vocabulary of {vocab_size} tokens");
        if let Some(id) = ids.iter().find(|&&id| !is_token(id)) {
            bail!("token {id} {outside}; use the model's own tokenizer");
        }
        if let Some(label) = labels.iter().find(|&&label| label != IGNORED_LABEL && !is_token(label)) {
            bail!("label {label} {outside}; use -100 for a token that is not predicted");
        }
        let kept = ids.len().min(seq_len);
        Ok(Self {
            ids: ids[..kept].iter().map(|&id| id as u32).collect(),
            labels: labels[..kept].to_vec(),
            starts: Vec::new(),
            is_cut: kept < ids.len(),
        })
    }

    /// The same tokens as several documents, of which all but the first start at `starts`.
    pub(crate) fn split(self, mut starts: Vec<usize>) -> Self {
        starts.retain(|&start| start < self.ids.len());
        Self { starts, ..self }
    }

    /// The lengths of its documents: one, unless the file's row was packed in advance. Attention must not cross
    /// them, and positions restart with each. No document's first token is predicted.
    pub fn documents(&self) -> impl Iterator<Item = usize> {
        let (starts, ends) =
            (self.starts.iter().copied(), self.starts.iter().copied().chain([self.ids.len()]));
        [0].into_iter().chain(starts).zip(ends).map(|(start, end)| end - start)
    }

    /// The tokens.
    pub fn ids(&self) -> &[u32] {
        &self.ids
    }

    /// Each token's label: a token, or [`IGNORED_LABEL`].
    pub fn labels(&self) -> &[i64] {
        &self.labels
    }

    /// How many tokens are predicted. The first never is.
    pub fn predictions(&self) -> usize {
        self.labels.iter().skip(1).filter(|&&label| label != IGNORED_LABEL).count()
    }

    /// Whether it was longer than the sequence length.
    pub fn is_cut(&self) -> bool {
        self.is_cut
    }
}
