//! Samples of tokens, and the micro-batches that the model takes.

use std::ops::Range;

use candle_core::{Device, Tensor};
use zero_candle::ops::{IGNORED_LABEL, document_bounds};
use zero_partition::MicroBatch;

use crate::{Error, Result};

/// The name of the side data that holds a packed micro-batch's document bounds.
pub(crate) const DOCUMENTS: &str = "documents";

/// Tokens with their labels. As in transformers, position `t` predicts label `t + 1`, unless that is -100.
///
/// ```
/// use zero_models::{Sample, micro_batch};
///
/// let answer = Sample::new(vec![5, 6, 7, 8], Some(vec![-100, -100, 7, 8]), 10)?;
/// let text = Sample::new(vec![1, 2], None, 10)?;
/// assert_eq!((answer.predictions(), text.predictions()), (2, 1));
/// let batch = micro_batch(&[answer, text], &candle_core::Device::Cpu)?;
/// assert!(Sample::new(vec![10], None, 10).is_err());
/// # Ok::<(), zero_models::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Sample {
    ids: Vec<u32>,
    labels: Vec<i64>,
    /// Where each document but the first starts.
    starts: Vec<usize>,
}

impl Sample {
    /// A sample of any length. Without `labels`, every token is its own.
    ///
    /// # Errors
    /// If the lengths differ, or a token or label is outside the vocabulary.
    pub fn new(ids: Vec<i64>, labels: Option<Vec<i64>>, vocab_size: usize) -> Result<Self> {
        let is_token = |id: &i64| u32::try_from(*id).is_ok_and(|id| (id as usize) < vocab_size);
        let outside = |what: &str, id: &i64, advice: &str| {
            Error::Sample(format!(
                "{what} {id} is outside the model's vocabulary of {vocab_size} tokens; {advice}"
            ))
        };
        if let Some(id) = ids.iter().find(|id| !is_token(id)) {
            return Err(outside("token", id, "use the model's own tokenizer"));
        }
        let labels = labels.unwrap_or_else(|| ids.clone());
        if labels.len() != ids.len() {
            return Err(Error::Sample(format!(
                "{} tokens have {} labels; give one for each",
                ids.len(),
                labels.len()
            )));
        }
        if let Some(label) = labels.iter().find(|label| **label != IGNORED_LABEL && !is_token(label)) {
            return Err(outside("label", label, "use -100 for a token that is not predicted"));
        }
        Ok(Self { ids: ids.into_iter().map(|id| id as u32).collect(), labels, starts: Vec::new() })
    }

    /// Joins samples into one row with no padding, which trains as they would apart: attention does not cross them,
    /// positions restart, and none predicts the next one's first token.
    ///
    /// ```
    /// use zero_models::{Sample, micro_batch};
    ///
    /// let row = Sample::pack([Sample::new(vec![5, 6, 7], None, 10)?, Sample::new(vec![1, 2], None, 10)?]);
    /// assert_eq!((row.ids().len(), row.predictions()), (5, 3));
    /// let batch = micro_batch(&[row], &candle_core::Device::Cpu)?;
    /// # Ok::<(), zero_models::Error>(())
    /// ```
    pub fn pack(samples: impl IntoIterator<Item = Self>) -> Self {
        let mut row = Self { ids: Vec::new(), labels: Vec::new(), starts: Vec::new() };
        for Self { ids, labels, starts } in samples.into_iter().filter(|sample| !sample.ids.is_empty()) {
            let first = row.ids.len();
            row.starts.extend(
                (first > 0).then_some(first).into_iter().chain(starts.iter().map(|start| first + start)),
            );
            row.ids.extend(ids);
            row.labels.extend(labels);
        }
        row
    }

    /// The tokens.
    pub fn ids(&self) -> &[u32] {
        &self.ids
    }

    /// Each token's label.
    pub fn labels(&self) -> &[i64] {
        &self.labels
    }

    /// How many tokens are predicted.
    pub fn predictions(&self) -> usize {
        self.spans().flat_map(|span| self.targets(&span)).filter(|label| **label != IGNORED_LABEL).count()
    }

    /// Keeps at most the first `len` tokens.
    pub fn truncate(&mut self, len: usize) {
        self.ids.truncate(len);
        self.labels.truncate(len);
        self.starts.retain(|&start| start < len);
    }

    /// The positions of each document that are run. Its last token predicts nothing, and so is left out.
    fn spans(&self) -> impl Iterator<Item = Range<usize>> {
        let (starts, ends) =
            (self.starts.iter().copied(), self.starts.iter().copied().chain([self.ids.len()]));
        let spans = [0].into_iter().chain(starts).zip(ends).map(|(start, end)| start..end.saturating_sub(1));
        spans.filter(|span| !span.is_empty())
    }

    /// What these positions predict.
    fn targets(&self, span: &Range<usize>) -> &[i64] {
        &self.labels[span.start + 1..=span.end]
    }
}

/// The samples as one micro-batch, a row each, padded to the longest and weighted by their predictions.
///
/// # Errors
/// If the tensors cannot be made on `device`.
pub fn micro_batch(samples: &[Sample], device: &Device) -> Result<MicroBatch<Tensor>> {
    let run = |sample: &Sample| sample.spans().map(|span| span.len()).sum::<usize>();
    let width = samples.iter().map(run).max().unwrap_or(0).max(1);
    let (mut ids, mut labels, mut lengths) = (Vec::new(), Vec::new(), Vec::new());
    for (row, sample) in samples.iter().enumerate() {
        for span in sample.spans() {
            labels.extend(sample.targets(&span));
            ids.extend(&sample.ids[span]);
        }
        // Each padded position is a document of its own, so that padding never passes for a long sample.
        let padding = std::iter::repeat_n(1, (row + 1) * width - ids.len());
        lengths.push(Vec::from_iter(sample.spans().map(|span| span.len()).chain(padding)));
        ids.resize((row + 1) * width, 0_u32);
        labels.resize((row + 1) * width, IGNORED_LABEL);
    }
    let shape = (samples.len(), width);
    let batch = MicroBatch::new(samples.iter().map(Sample::predictions).sum::<usize>() as f64)
        .input("input_ids", Tensor::from_vec(ids, shape, device)?)
        .label(Tensor::from_vec(labels, shape, device)?);
    let is_packed = samples.iter().any(|sample| sample.spans().count() > 1);
    Ok(if is_packed { batch.side(DOCUMENTS, document_bounds(&lengths, device)?) } else { batch })
}
