//! From dealt samples to micro-batches, and counts of what the model was fed.

use std::ops::{Add, RangeInclusive};

use anyhow::{Result, bail};
use candle_core::{Device, Tensor};
use serde::{Deserialize, Serialize};
use zero_data::{Dataset, Dealer, Loader, Sample};
use zero_partition::{MicroBatch, Topology};

use super::start::gather;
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
        // Every stage reads the same samples, and so do ranks that share sequences, so one of each speaks for all.
        let speakers = all[..topology.stage_ranks()].iter().step_by(topology.sequence_ranks());
        let fed = speakers.map(|(fed, _)| *fed).fold(Self::default(), Add::add);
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

/// This rank's micro-batches for each step, tokenized ahead of it.
pub struct Feed {
    loader: Loader,
    packs: bool,
}

impl Feed {
    pub fn start(
        data: &Dataset,
        dealer: &Dealer,
        topology: &Topology,
        steps: RangeInclusive<u64>,
    ) -> Result<Self> {
        let loader = Loader::start(data, dealer, topology.data_rank(), topology.data_ranks(), steps)?;
        Ok(Self { loader, packs: dealer.packs() })
    }

    pub fn next(&mut self, device: &Device) -> Result<(Vec<MicroBatch<Tensor>>, Fed)> {
        let _span = tracing::debug_span!("read data").entered();
        let dealt = match self.loader.next() {
            // The file was sound when it was checked, so the same command may well work again.
            Some(Err(error @ zero_data::Error::Io { .. })) => return Err(error.into()),
            Some(dealt) => dealt.map_err(bad_input)?,
            None => bail!("a step past the last was asked for"),
        };
        let count = |sample: &Sample| Fed {
            samples: 1,
            cut: sample.is_cut().into(),
            emptied: (sample.is_cut() && sample.predictions() == 0).into(),
            tokens: sample.ids().len() as u64,
        };
        let fed = dealt.iter().flatten().map(count).fold(Fed::default(), Add::add);
        let batches = dealt.iter().map(|samples| micro_batch(samples, self.packs, device));
        Ok((batches.collect::<Result<_>>()?, fed))
    }
}

fn micro_batch(samples: &[Sample], packs: bool, device: &Device) -> Result<MicroBatch<Tensor>> {
    let rows: Vec<_> = samples.iter().map(row).collect::<Result<_>>()?;
    let rows = if packs { vec![zero_models::Sample::pack(rows)] } else { rows };
    Ok(zero_models::micro_batch(&rows, device)?)
}

fn row(sample: &Sample) -> Result<zero_models::Sample> {
    let (mut ids, mut labels) = (sample.ids().iter().map(|&id| id.into()), sample.labels().iter().copied());
    let documents = sample.documents().map(|len| {
        // The encoder has checked them against the vocabulary.
        zero_models::Sample::new(
            ids.by_ref().take(len).collect(),
            Some(labels.by_ref().take(len).collect()),
            usize::MAX,
        )
    });
    Ok(zero_models::Sample::pack(documents.collect::<Result<Vec<_>, _>>()?))
}
