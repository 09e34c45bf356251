//! From dealt samples to micro-batches, and counts of what the model was fed.

use std::fmt;
use std::ops::{Add, RangeInclusive};

use candle_core::{Device, Tensor};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use zero_data::{Dataset, Dealer, Loader, Sample, Size};
use zero_models::LlamaConfig;
use zero_partition::{Comm, MicroBatch, Topology, share};

use crate::error::{Error, Result, StopReason};
use crate::untimed::untimed;

/// Counts of what a model was fed.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Fed {
    pub(crate) samples: u64,
    pub(crate) cut: u64,
    pub(crate) emptied: u64,
    pub(crate) tokens: u64,
}

impl Fed {
    /// All of them.
    pub fn samples(&self) -> u64 {
        self.samples
    }

    /// Those that were cut to the sequence length.
    pub fn cut(&self) -> u64 {
        self.cut
    }

    /// Those of the cut samples that have nothing left to predict.
    pub fn emptied(&self) -> u64 {
        self.emptied
    }

    /// Without padding.
    pub fn tokens(&self) -> u64 {
        self.tokens
    }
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

/// What all ranks know once a step has [ended](Feed::end_step).
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct StepEnd {
    pub(crate) fed: Fed,
    pub(crate) operations: f64,
    pub(crate) stop: Option<StopReason>,
}

impl StepEnd {
    /// The step's samples.
    pub fn fed(&self) -> Fed {
        self.fed
    }

    /// The floating-point operations that they took, if the feed [counts](Feed::counting) those.
    pub fn operations(&self) -> f64 {
        self.operations
    }

    /// A reason to stop, if any rank has one.
    pub fn stop(&self) -> Option<StopReason> {
        self.stop
    }
}

/// This rank's micro-batches for each step, tokenized ahead of it.
pub struct Feed<'a> {
    loader: Loader,
    topology: Topology,
    packs: bool,
    operations: &'a dyn Fn(usize) -> f64,
    /// This rank's part of the step in progress.
    mine: StepEnd,
}

impl fmt::Debug for Feed<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Feed").field("packs", &self.packs).finish_non_exhaustive()
    }
}

impl<'a> Feed<'a> {
    /// Starts tokenizing the samples that `dealer` gives this rank in `steps`.
    ///
    /// # Errors
    /// As [`Loader::start`].
    pub fn start(
        data: &Dataset,
        dealer: &Dealer,
        topology: &Topology,
        steps: RangeInclusive<u64>,
    ) -> Result<Self> {
        let loader = Loader::start(data, dealer, topology.data_rank(), topology.data_ranks(), steps)?;
        let (topology, mine) = (topology.clone(), StepEnd::default());
        Ok(Self { loader, topology, packs: dealer.packs(), operations: &|_| 0.0, mine })
    }

    /// Also sums `operations`, which is given the tokens of each document.
    #[must_use]
    pub fn counting(self, operations: &'a dyn Fn(usize) -> f64) -> Self {
        Self { operations, ..self }
    }

    /// Collective: sums the step's counts over the ranks, and tells them all of this one's reason to `stop`.
    ///
    /// # Errors
    /// If the job has failed.
    pub fn end_step(&self, stop: Option<StopReason>) -> Result<StepEnd> {
        let all = share(self.topology.world(), "ending a step", &StepEnd { stop, ..self.mine })?;
        // Every stage reads the same samples, and so do ranks that share sequences, so one of each is counted.
        let counted = all[..self.topology.stage_ranks()].iter().step_by(self.topology.sequence_ranks());
        Ok(StepEnd {
            fed: counted.clone().map(|rank| rank.fed).fold(Fed::default(), Add::add),
            operations: counted.map(|rank| rank.operations).sum(),
            stop: all.iter().find_map(|rank| rank.stop),
        })
    }

    /// The next step's micro-batches, on `device`.
    ///
    /// # Errors
    /// If a file has changed or cannot be read, or there is no next step.
    pub fn next_step(&mut self, device: &Device) -> Result<Vec<MicroBatch<Tensor>>> {
        let _span = tracing::debug_span!("read data").entered();
        let dealt = self.loader.next().ok_or(Error::PastLastStep)??;
        let count = |sample: &Sample| Fed {
            samples: 1,
            cut: sample.is_cut().into(),
            emptied: (sample.is_cut() && sample.predictions() == 0).into(),
            tokens: sample.ids().len() as u64,
        };
        self.mine.fed = dealt.iter().flatten().map(count).fold(Fed::default(), Add::add);
        self.mine.operations = dealt.iter().flatten().flat_map(Sample::documents).map(self.operations).sum();
        dealt.iter().map(|samples| micro_batch(samples, self.packs, device)).collect()
    }
}

/// Collective: every sample's size, for a [`Packing`](zero_data::Packing). Each rank tokenizes a share of `data`.
///
/// # Errors
/// If a file has changed or cannot be read, or as [`untimed`].
pub fn sample_sizes(comm: &Comm, data: &Dataset, model: &LlamaConfig) -> Result<Vec<Size>> {
    let [start, end] = [comm.rank(), comm.rank() + 1].map(|rank| rank * data.len() / comm.size());
    let (data, model) = (data.clone(), model.clone());
    let mine: Vec<_> = untimed(comm, "measuring the samples", move || {
        let size = |index| Ok(Size::of(&data.sample(index)?, |len| model.work(len)));
        (start..end).into_par_iter().map(size).collect::<Result<_>>()
    })?;
    Ok(share(comm, "sharing the samples' lengths", &mine)?.concat())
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
