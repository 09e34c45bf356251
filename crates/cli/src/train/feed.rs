//! From dealt samples to micro-batches, and counts of what the model was fed.

use std::ops::Add;

use anyhow::Result;
use candle_core::{Device, Tensor};
use serde::{Deserialize, Serialize};
use zero_partition::{MicroBatch, Topology};

use super::start::gather;
use crate::data::{Dataset, Encoded};
use crate::status::bad_input;
use crate::stop::Reason;

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Fed {
    pub samples: u64,
    pub cut: u64,
    /// Those of the cut samples that have nothing left to predict.
    pub emptied: u64,
    pub tokens: u64,
}

impl Add for Fed {
    type Output = Self;

    fn add(self, more: Self) -> Self {
        Self {
            samples: self.samples + more.samples,
            cut: self.cut + more.cut,
            emptied: self.emptied + more.emptied,
            tokens: self.tokens + more.tokens,
        }
    }
}

impl Fed {
    /// Collective: the sum over the ranks, and a reason to stop if any rank has one.
    pub fn share(self, topology: &Topology, reason: Option<Reason>) -> Result<(Self, Option<Reason>)> {
        let all = gather(topology.world(), "ending a step", &(self, reason))?;
        // Every stage reads the same samples, so the first stage's ranks speak for all.
        let fed = all[..topology.data_ranks()].iter().map(|(fed, _)| *fed).fold(Self::default(), Add::add);
        Ok((fed, all.iter().find_map(|(_, reason)| *reason)))
    }

    /// Warns if any of these samples, called `what`, were cut.
    pub fn warn_of_cuts(self, what: &str, seq_len: usize) {
        let Self { samples, cut, emptied, .. } = self;
        let loss = if emptied > 0 {
            format!(", which left {emptied} with nothing to predict")
        } else {
            String::new()
        };
        if cut > 0 {
            tracing::warn!(
                "{cut} of {samples} {what} were cut to {seq_len} tokens{loss}; raise --seq-len to keep more"
            );
        }
    }
}

/// A micro-batch for each list of samples that this rank was `dealt`.
pub fn feed(
    data: &Dataset,
    dealt: Vec<Vec<usize>>,
    device: &Device,
) -> Result<(Vec<MicroBatch<Tensor>>, Fed)> {
    let _span = tracing::debug_span!("read data").entered();
    let (mut batches, mut fed) = (Vec::new(), Fed::default());
    for indices in dealt {
        let mut samples = Vec::new();
        for index in indices {
            let Encoded { sample, cut } = data.sample(index).map_err(bad_input)?;
            let emptied = (cut && sample.predictions() == 0).into();
            fed = fed + Fed { samples: 1, cut: cut.into(), emptied, tokens: sample.ids().len() as u64 };
            samples.push(sample);
        }
        batches.push(zero_models::micro_batch(&samples, device)?);
    }
    Ok((batches, fed))
}
