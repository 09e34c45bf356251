//! The flags that say how a model is laid out over the ranks.

use std::num::NonZeroUsize;

use zero_pipe::ScheduleKind;

#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Layout")]
pub struct Layout {
    /// Pipeline stages; the ranks are shared out evenly among them [default: the config's, or 1]
    #[arg(long, value_name = "N")]
    pub stages: Option<NonZeroUsize>,
    /// The order in which a pipeline runs its micro-batches: 1f1b, gpipe, interleaved, interleaved:CHUNKS, zero-bubble
    /// or zero-bubble-v
    #[arg(long, value_name = "NAME", default_value = "1f1b")]
    pub schedule: ScheduleKind,
    /// Shard within groups of this many ranks, and replicate across the groups [default: all of a stage's ranks]
    #[arg(long, value_name = "N")]
    pub shard_ranks: Option<NonZeroUsize>,
    /// How gradients are summed over ranks [default: ordered on one machine's CPU, else local]
    #[arg(long, value_enum)]
    reduction: Option<Reduction>,
    /// Recompute each block's activations in the backward pass, to save memory
    #[arg(long)]
    pub recompute: bool,
    /// Recompute, and keep each block's inputs in host memory until its backward pass
    #[arg(long)]
    pub offload_inputs: bool,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum Reduction {
    /// In micro-batch order: the same bits on any number of ranks, without --pack
    Ordered,
    /// Within each rank and machine first: less traffic
    Local,
}

impl Layout {
    pub fn reduction(&self) -> Option<zero_partition::Reduction> {
        self.reduction.map(|reduction| match reduction {
            Reduction::Ordered => zero_partition::Reduction::Ordered,
            Reduction::Local => zero_partition::Reduction::Local,
        })
    }
}
