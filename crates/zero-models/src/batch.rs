//! Samples of tokens, and the micro-batches that the model takes.

use candle_core::{Device, Tensor};
use zero_candle::ops::IGNORED_LABEL;
use zero_partition::MicroBatch;

use crate::{Error, Result};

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
        Ok(Self { ids: ids.into_iter().map(|id| id as u32).collect(), labels })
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
        self.targets().iter().filter(|label| **label != IGNORED_LABEL).count()
    }

    /// Keeps at most the first `len` tokens.
    pub fn truncate(&mut self, len: usize) {
        self.ids.truncate(len);
        self.labels.truncate(len);
    }

    /// What each position predicts. The last token predicts nothing, and so need not be run.
    fn targets(&self) -> &[i64] {
        self.labels.get(1..).unwrap_or_default()
    }
}

/// The samples as one micro-batch, padded to the longest and weighted by their predictions.
///
/// # Errors
/// If the tensors cannot be made on `device`.
pub fn micro_batch(samples: &[Sample], device: &Device) -> Result<MicroBatch<Tensor>> {
    let width = samples.iter().map(|sample| sample.targets().len()).max().unwrap_or(0).max(1);
    let shape = (samples.len(), width);
    let (mut ids, mut labels) = (vec![0; shape.0 * width], vec![IGNORED_LABEL; shape.0 * width]);
    for (row, sample) in samples.iter().enumerate() {
        let targets = sample.targets();
        ids[row * width..][..targets.len()].copy_from_slice(&sample.ids[..targets.len()]);
        labels[row * width..][..targets.len()].copy_from_slice(targets);
    }
    let batch = MicroBatch::new(samples.iter().map(Sample::predictions).sum::<usize>() as f64);
    Ok(batch
        .input("input_ids", Tensor::from_vec(ids, shape, device)?)
        .label(Tensor::from_vec(labels, shape, device)?))
}
