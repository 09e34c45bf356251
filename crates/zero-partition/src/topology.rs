//! Which rank holds what.

use std::collections::BTreeSet;
use std::ops::Range;

use zero_comm::{Comm, Reduction};

use crate::error::{Error, Result};

/// How a model's units are dealt to pipeline stages: cut into *chunks*, with a table of the stage that runs each.
///
/// ```
/// use zero_partition::stage::Placement;
///
/// // A V: the first stage has both ends of the model.
/// let placement = Placement::with_stages(vec![0, 1, 3, 5, 6], vec![0, 1, 1, 0])?;
/// assert_eq!((placement.stages(), placement.chunks()), (2, 4));
/// assert_eq!((placement.units(2), placement.stage_of_chunk(2), placement.stage_of(5)), (3..5, 1, 0));
/// # Ok::<(), zero_partition::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Placement {
    bounds: Vec<usize>,
    /// By chunk.
    table: Vec<usize>,
    stages: usize,
}

impl Placement {
    /// Chunk `c` is the units `bounds[c]..bounds[c + 1]`, and the stages take chunks in turn.
    ///
    /// # Errors
    /// Unless the bounds rise from 0, and every stage gets the same number of chunks.
    pub fn new(bounds: Vec<usize>, stages: usize) -> Result<Self> {
        let chunks = bounds.len().saturating_sub(1);
        if !chunks.is_multiple_of(stages) {
            return Err(Error::Layout(format!(
                "bounds {bounds:?} make {chunks} parts, which {stages} stages cannot share"
            )));
        }
        Self::with_stages(bounds, (0..stages).cycle().take(chunks).collect())
    }

    /// Chunk `c` is the units `bounds[c]..bounds[c + 1]`, and runs on stage `table[c]`.
    ///
    /// # Errors
    /// Unless the bounds rise from 0, the table has an entry for each chunk, and no stage is left without one.
    pub fn with_stages(bounds: Vec<usize>, table: Vec<usize>) -> Result<Self> {
        let chunks = bounds.len().saturating_sub(1);
        if chunks == 0 || bounds[0] != 0 || !bounds.is_sorted_by(|a, b| a < b) {
            return Err(Error::Layout(format!(
                "stage bounds {bounds:?} must rise from 0, with a unit between each two"
            )));
        }
        let stages = table.iter().collect::<BTreeSet<_>>().len();
        if table.len() != chunks || table.iter().any(|&stage| stage >= stages) {
            return Err(Error::Layout(format!(
                "the table {table:?} must give a stage to each of {chunks} chunks, and number the stages from 0 \
                 without a gap"
            )));
        }
        Ok(Self { bounds, table, stages })
    }

    /// The first unit of each chunk, then the number of units.
    pub fn bounds(&self) -> &[usize] {
        &self.bounds
    }

    /// The number of stages.
    pub fn stages(&self) -> usize {
        self.stages
    }

    /// The number of chunks, over all stages.
    pub fn chunks(&self) -> usize {
        self.table.len()
    }

    /// The units of a chunk.
    ///
    /// # Panics
    /// If there is no such chunk.
    pub fn units(&self, chunk: usize) -> Range<usize> {
        self.bounds[chunk]..self.bounds[chunk + 1]
    }

    /// The stage that runs a chunk.
    ///
    /// # Panics
    /// If there is no such chunk.
    pub fn stage_of_chunk(&self, chunk: usize) -> usize {
        self.table[chunk]
    }

    /// The stage that runs a unit.
    ///
    /// # Panics
    /// If there is no such unit.
    pub fn stage_of(&self, unit: usize) -> usize {
        self.stage_of_chunk(self.bounds.partition_point(|&bound| bound <= unit) - 1)
    }
}

/// A way in which ranks share the computation of one micro-batch inside a unit.
///
/// ```
/// use zero_partition::{Axis, Context};
///
/// /// The positions of a sample that this rank computes.
/// fn own<T>(context: &Context<T>, len: usize) -> std::ops::Range<usize> {
///     let (rank, ranks) = context.group(Axis::Sequence).map_or((0, 1), |group| (group.rank(), group.size()));
///     len * rank / ranks..len * (rank + 1) / ranks
/// }
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Axis {
    /// Each rank takes some of every sample's positions. See [`Setup::sequence_ranks`](crate::Setup::sequence_ranks).
    Sequence,
}

/// How many of a job's `ranks` see different data.
pub(crate) fn data_ranks(ranks: usize, stages: usize, sequence_ranks: usize) -> Result<usize> {
    if stages == 0 || !ranks.is_multiple_of(stages) {
        return Err(Error::Layout(format!(
            "{ranks} rank(s) cannot be divided among {stages} stages; use a multiple of {stages} ranks"
        )));
    }
    let stage_ranks = ranks / stages;
    if !stage_ranks.is_multiple_of(sequence_ranks) {
        return Err(Error::Layout(format!(
            "a stage's {stage_ranks} rank(s) cannot be divided into groups of {sequence_ranks} that share a sequence; \
             make the sequence ranks a divisor of {stage_ranks}"
        )));
    }
    Ok(stage_ranks / sequence_ranks)
}

/// The ranks in each of a [`Topology`]'s groups.
pub(crate) struct GroupSizes {
    pub stage: usize,
    pub shards: usize,
    pub reducers: usize,
}

impl GroupSizes {
    pub fn new(
        ranks: usize,
        stages: usize,
        sequence_ranks: usize,
        shard_ranks: Option<usize>,
        reduction: Reduction,
    ) -> Result<Self> {
        let stage = data_ranks(ranks, stages, sequence_ranks)? * sequence_ranks;
        let shards = shard_ranks.unwrap_or(stage);
        if !stage.is_multiple_of(shards) {
            return Err(Error::Layout(format!(
                "{stage} data-parallel rank(s) cannot be divided into groups of {shards} that shard the model; use \
                 a divisor of {stage} as the shard ranks"
            )));
        }
        Ok(Self { stage, shards, reducers: if reduction == Reduction::Ordered { stage } else { shards } })
    }
}

/// A rank's place in the job.
///
/// As in DeepSpeed, rank = (stage × data ranks + data rank) × sequence ranks + sequence rank. All ranks with one data
/// rank see the same micro-batches. A stage's parameters are sharded over all its ranks, or, under hybrid sharding,
/// over each run of consecutive ones.
#[derive(Clone, Debug)]
pub struct Topology {
    pub(crate) world: Comm,
    /// The ranks that hold one copy of the stage between them.
    pub(crate) shards: Comm,
    /// The ranks that hold the same shard as this one.
    pub(crate) replicas: Comm,
    /// The ranks that reduce each micro-batch's gradients together: the stage's, unless each copy sums its own.
    pub(crate) reducers: Comm,
    /// The ranks that share each sample, if there are several.
    sequence: Option<Comm>,
    stages: usize,
}

impl Topology {
    /// Collective.
    pub(crate) fn new(
        world: &Comm,
        placement: &Placement,
        sequence_ranks: usize,
        shard_ranks: Option<usize>,
        reduction: Reduction,
    ) -> Result<Self> {
        let (rank, stages) = (world.rank(), placement.stages);
        let GroupSizes { stage: stage_ranks, shards: shard_ranks, reducers } =
            GroupSizes::new(world.size(), stages, sequence_ranks, shard_ranks, reduction)?;
        let shards = world.split("shard groups", rank / shard_ranks)?;
        let replicas =
            world.split("replica groups", rank / stage_ranks * shard_ranks + rank % shard_ranks)?;
        let reducers = if reducers > shard_ranks {
            world.split("stage groups", rank / reducers)?
        } else {
            shards.clone()
        };
        let sequence = (sequence_ranks > 1).then(|| world.split("sequence groups", rank / sequence_ranks));
        Ok(Self { world: world.clone(), shards, replicas, reducers, sequence: sequence.transpose()?, stages })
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
        self.world.rank() / self.stage_ranks()
    }

    /// The number of ranks that run each stage. Stage `s` begins at rank `s × stage_ranks`.
    pub fn stage_ranks(&self) -> usize {
        self.world.size() / self.stages
    }

    /// The number of ranks that see different data.
    pub fn data_ranks(&self) -> usize {
        self.stage_ranks() / self.sequence_ranks()
    }

    /// Which of them this rank is. In micro-step `m` it takes micro-batch `m × data_ranks + data_rank`.
    pub fn data_rank(&self) -> usize {
        self.data_rank_of(self.world.rank())
    }

    pub(crate) fn data_rank_of(&self, rank: usize) -> usize {
        rank % self.stage_ranks() / self.sequence_ranks()
    }

    /// The number of ranks that share each sample: 1 without sequence parallelism.
    pub fn sequence_ranks(&self) -> usize {
        self.sequence.as_ref().map_or(1, Comm::size)
    }

    /// Which of them this rank is.
    pub fn sequence_rank(&self) -> usize {
        self.sequence.as_ref().map_or(0, Comm::rank)
    }

    /// The ranks whose place differs from this one's only along `axis`, or `None` if it is alone.
    pub fn group(&self, axis: Axis) -> Option<&Comm> {
        match axis {
            Axis::Sequence => self.sequence.as_ref(),
        }
    }

    /// The rank of this rank's pipeline that runs `stage`.
    pub fn rank_at(&self, stage: usize) -> usize {
        stage * self.stage_ranks() + self.world.rank() % self.stage_ranks()
    }
}
