//! Which rank holds what.

use std::ops::Range;

use zero_comm::{Comm, Reduction};

use crate::error::{Error, Result};

/// How a model's units are dealt to pipeline stages: cut into *chunks*, and chunk `c` on stage `c % stages`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Placement {
    bounds: Vec<usize>,
    stages: usize,
}

impl Placement {
    /// Chunk `c` is the units `bounds[c]..bounds[c + 1]`.
    ///
    /// # Errors
    /// Unless the bounds rise from 0, and every stage gets the same number of chunks.
    pub fn new(bounds: Vec<usize>, stages: usize) -> Result<Self> {
        let chunks = bounds.len().saturating_sub(1);
        if chunks == 0 || bounds[0] != 0 || !bounds.is_sorted_by(|a, b| a < b) {
            return Err(Error::Layout(format!(
                "stage bounds {bounds:?} must rise from 0, with a unit between each two"
            )));
        }
        if !chunks.is_multiple_of(stages) {
            return Err(Error::Layout(format!(
                "bounds {bounds:?} make {chunks} parts, which {stages} stages cannot share"
            )));
        }
        Ok(Self { bounds, stages })
    }

    /// The first unit of each chunk, then the number of units.
    pub fn bounds(&self) -> &[usize] {
        &self.bounds
    }

    /// The number of stages.
    pub fn stages(&self) -> usize {
        self.stages
    }

    /// How many of a job's `ranks` each stage gets.
    ///
    /// # Errors
    /// If the stages do not divide them.
    pub fn data_ranks(&self, ranks: usize) -> Result<usize> {
        let stages = self.stages;
        if !ranks.is_multiple_of(stages) {
            return Err(Error::Layout(format!(
                "{ranks} rank(s) cannot be divided among {stages} stages; use a multiple of {stages} ranks"
            )));
        }
        Ok(ranks / stages)
    }

    pub(crate) fn chunks(&self) -> usize {
        self.bounds.len() - 1
    }

    pub(crate) fn units(&self, chunk: usize) -> Range<usize> {
        self.bounds[chunk]..self.bounds[chunk + 1]
    }

    pub(crate) fn stage_of(&self, unit: usize) -> usize {
        (self.bounds.partition_point(|&bound| bound <= unit) - 1) % self.stages
    }
}

/// A rank's place in the job.
///
/// As in DeepSpeed, rank = stage × data ranks + data rank. Ranks with one data rank form a pipeline and see the
/// same micro-batches. A stage's parameters are sharded over all its ranks, or, under hybrid sharding, over
/// each run of consecutive ones.
#[derive(Clone, Debug)]
pub struct Topology {
    pub(crate) world: Comm,
    /// The ranks that hold one copy of the stage between them.
    pub(crate) shards: Comm,
    /// The ranks that hold the same shard as this one.
    pub(crate) replicas: Comm,
    /// The ranks that reduce each micro-batch's gradients together: the stage's, unless each copy sums its own.
    pub(crate) reducers: Comm,
    stages: usize,
}

impl Topology {
    /// Collective.
    pub(crate) fn new(
        world: &Comm,
        placement: &Placement,
        shard_ranks: Option<usize>,
        reduction: Reduction,
    ) -> Result<Self> {
        let (rank, size) = (world.rank(), world.size());
        let (stages, data_ranks) = (placement.stages, placement.data_ranks(size)?);
        let shard_ranks = shard_ranks.unwrap_or(data_ranks);
        if !data_ranks.is_multiple_of(shard_ranks) {
            return Err(Error::Layout(format!(
                "{data_ranks} data-parallel rank(s) cannot be divided into groups of {shard_ranks} that shard \
                 the model; use a divisor of {data_ranks}"
            )));
        }
        let shards = world.split("shard groups", rank / shard_ranks)?;
        let replicas = world.split("replica groups", rank / data_ranks * shard_ranks + rank % shard_ranks)?;
        let reducers = match reduction {
            Reduction::Ordered if replicas.size() > 1 => world.split("stage groups", rank / data_ranks)?,
            _ => shards.clone(),
        };
        Ok(Self { world: world.clone(), shards, replicas, reducers, stages })
    }

    /// All the ranks.
    pub fn world(&self) -> &Comm {
        &self.world
    }

    /// The number of pipeline stages: 1 without a pipeline.
    pub fn stages(&self) -> usize {
        self.stages
    }

    /// This rank's stage.
    pub fn stage(&self) -> usize {
        self.world.rank() / self.data_ranks()
    }

    /// The number of ranks that see different data.
    pub fn data_ranks(&self) -> usize {
        self.world.size() / self.stages
    }

    /// Which of them this rank is. In micro-step `m` it takes micro-batch `m × data_ranks + data_rank`.
    pub fn data_rank(&self) -> usize {
        self.world.rank() % self.data_ranks()
    }

    /// The rank of this rank's pipeline that runs `stage`.
    pub fn rank_at(&self, stage: usize) -> usize {
        stage * self.data_ranks() + self.data_rank()
    }
}
