//! Schedules as data: generate each stage's passes, add the messages, check, and only then run.

mod check;
mod generate;
mod lower;
mod timeline;

use std::fmt;
use std::str::FromStr;

use zero_partition::stage::{Direction, Pass};
use zero_partition::{Error, Result};

/// The passes of one training step, over all stages. Every rank holds their schedule, at a few hundred bytes each.
const MOST_PASSES: usize = 1 << 22;

/// The order in which stages take their micro-batches in training.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ScheduleKind {
    /// One forward, one backward: a stage holds at most as many micro-batches' activations as there are stages.
    #[default]
    OneFOneB,
    /// All forwards, then all backwards: as little idle time as 1F1B, but every micro-batch's activations at once.
    GPipe,
    /// 1F1B with this many chunks of the model on each stage, which divides the idle time and multiplies the
    /// messages. The micro-batches must be a multiple of the stages.
    Interleaved(usize),
    /// ZB-H1: 1F1B with the weights' gradients put off into its idle time, which leaves a third of it. No stage holds
    /// more micro-batches' activations than 1F1B's first.
    ZeroBubble,
    /// ZB-V: likewise, with two chunks on each stage, going down the stages and back up. Only the wait for the first
    /// forward pass is left. The first stage has the last unit.
    ZeroBubbleV,
}

impl ScheduleKind {
    /// How many chunks of the model each stage runs.
    pub fn chunks_per_stage(self) -> usize {
        match self {
            Self::OneFOneB | Self::GPipe | Self::ZeroBubble => 1,
            Self::Interleaved(chunks) => chunks,
            Self::ZeroBubbleV => 2,
        }
    }

    pub(crate) fn stage_of(self, chunk: usize, stages: usize) -> usize {
        match self {
            Self::ZeroBubbleV => chunk.min(2 * stages - 1 - chunk),
            _ => chunk % stages,
        }
    }

    /// The passes that each micro-batch makes through each chunk in training.
    fn directions(self) -> &'static [Direction] {
        match self {
            Self::ZeroBubble | Self::ZeroBubbleV => {
                &[Direction::Forward, Direction::Backward, Direction::Weights]
            }
            _ => &[Direction::Forward, Direction::Backward],
        }
    }

    pub(crate) fn check_micro_batches(self, stages: usize, micro_batches: usize) -> Result<()> {
        if matches!(self, Self::Interleaved(_)) && !micro_batches.is_multiple_of(stages) {
            return Err(Error::Layout(format!(
                "interleaving on {stages} stages cannot use {micro_batches} micro-batch(es) a step; \
                 make gradient_accumulation_steps a multiple of {stages}, or use the 1f1b schedule"
            )));
        }
        Ok(())
    }
}

/// Reads `1f1b`, `gpipe`, `interleaved` (2 chunks a stage), `interleaved:N`, `zero-bubble` or `zero-bubble-v`.
impl FromStr for ScheduleKind {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let kind = match name.to_ascii_lowercase().as_str() {
            "1f1b" => Some(Self::OneFOneB),
            "gpipe" => Some(Self::GPipe),
            "interleaved" | "interleaved-1f1b" => Some(Self::Interleaved(2)),
            "zero-bubble" => Some(Self::ZeroBubble),
            "zero-bubble-v" => Some(Self::ZeroBubbleV),
            other => other
                .strip_prefix("interleaved:")
                .and_then(|chunks| chunks.parse().ok())
                .map(Self::Interleaved),
        };
        kind.ok_or_else(|| {
            Error::Layout(format!(
                "`{name}` is not a schedule; use 1f1b, gpipe, interleaved, interleaved:N, zero-bubble or zero-bubble-v"
            ))
        })
    }
}

/// One step of a stage.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Action {
    Compute(Pass),
    /// Sends and receives started as one group. A message is named by the pass that it feeds.
    Exchange {
        sends: Vec<Pass>,
        receives: Vec<Pass>,
    },
}

/// The size of a pipeline, from which follows how passes feed each other.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Shape {
    kind: ScheduleKind,
    stages: usize,
    /// In all, over the stages.
    chunks: usize,
    micro_batches: usize,
    trains: bool,
}

impl Shape {
    pub(crate) fn stage_of(self, pass: Pass) -> usize {
        self.kind.stage_of(pass.chunk, self.stages)
    }

    fn directions(self) -> &'static [Direction] {
        if self.trains { self.kind.directions() } else { &[Direction::Forward] }
    }

    /// The pass whose result `pass` takes.
    pub(crate) fn source(self, pass: Pass) -> Option<Pass> {
        self.neighbour(pass, pass.direction == Direction::Backward)
    }

    /// The pass that takes the result of `pass`.
    pub(crate) fn target(self, pass: Pass) -> Option<Pass> {
        self.neighbour(pass, pass.direction == Direction::Forward)
    }

    fn neighbour(self, pass: Pass, later: bool) -> Option<Pass> {
        let chunk = pass.chunk.checked_add_signed(if later { 1 } else { -1 })?;
        (chunk < self.chunks && pass.direction != Direction::Weights).then_some(Pass { chunk, ..pass })
    }
}

/// What every stage does for one global batch, checked to be complete and free of deadlock.
///
/// It prints as a timeline, in which a backward pass takes twice as long as a forward pass, or as long if
/// the weights' gradients are a pass of their own.
#[derive(Clone, Debug)]
pub struct Schedule {
    pub(crate) shape: Shape,
    pub(crate) actions: Vec<Vec<Action>>,
}

impl Schedule {
    /// The schedule of a training step.
    ///
    /// # Errors
    /// If there are no stages or chunks, interleaving cannot use this many micro-batches, or the step would have over
    /// 2²² passes.
    pub fn training(kind: ScheduleKind, stages: usize, micro_batches: usize) -> Result<Self> {
        Self::shape(kind, stages, micro_batches, true)?;
        kind.check_micro_batches(stages, micro_batches)?;
        Self::check_length(kind, stages, micro_batches)?;
        Self::padded(kind, stages, micro_batches)
    }

    /// Like [`training`](Self::training), with as many more micro-batches as interleaving needs. Passes beyond a
    /// rank's own compute nothing.
    pub(crate) fn padded(kind: ScheduleKind, stages: usize, micro_batches: usize) -> Result<Self> {
        let (passes, group): (fn(Shape, usize) -> Vec<Pass>, _) = match kind {
            ScheduleKind::OneFOneB => (generate::one_f_one_b, 1),
            ScheduleKind::GPipe => (generate::gpipe, 1),
            ScheduleKind::Interleaved(_) => (generate::interleaved, stages),
            ScheduleKind::ZeroBubble => (generate::zero_bubble, 1),
            ScheduleKind::ZeroBubbleV => (generate::zero_bubble_v, 1),
        };
        Self::build(Self::shape(kind, stages, micro_batches.next_multiple_of(group), true)?, passes)
    }

    pub(crate) fn check_length(kind: ScheduleKind, stages: usize, micro_batches: usize) -> Result<()> {
        let most = MOST_PASSES / kind.directions().len() / stages.saturating_mul(kind.chunks_per_stage());
        if micro_batches > most {
            return Err(Error::Layout(format!(
                "a step of {micro_batches} micro-batches is over the limit of {most} on {stages} stage(s); \
                 lower gradient_accumulation_steps, or make the micro-batches larger"
            )));
        }
        Ok(())
    }

    /// The schedule of forward passes alone, over the chunks that `kind` trains with.
    ///
    /// # Errors
    /// If there are no stages or chunks.
    pub fn inference(kind: ScheduleKind, stages: usize, micro_batches: usize) -> Result<Self> {
        Self::build(Self::shape(kind, stages, micro_batches, false)?, generate::inference)
    }

    fn shape(kind: ScheduleKind, stages: usize, micro_batches: usize, trains: bool) -> Result<Shape> {
        match stages.checked_mul(kind.chunks_per_stage()) {
            Some(chunks) if chunks > 0 => Ok(Shape { kind, stages, chunks, micro_batches, trains }),
            _ => Err(Error::Layout(format!(
                "{stages} stages under {kind:?} make no pipeline; use at least 1 of each"
            ))),
        }
    }

    fn build(shape: Shape, passes: fn(Shape, usize) -> Vec<Pass>) -> Result<Self> {
        let passes: Vec<_> = (0..shape.stages).map(|stage| passes(shape, stage)).collect();
        let schedule = Self { shape, actions: lower::add_messages(shape, &passes) };
        check::check(&schedule)
            .map_err(|problem| Error::Layout(format!("the schedule cannot run: {problem}")))?;
        Ok(schedule)
    }

    /// The passes of `stage`, in order: none if there is no such stage.
    ///
    /// ```
    /// use zero_partition::stage::Direction::{Backward, Forward, Weights};
    /// use zero_pipe::{Schedule, ScheduleKind};
    ///
    /// let schedule = Schedule::training(ScheduleKind::ZeroBubble, 2, 1)?;
    /// assert!(schedule.passes(1).map(|pass| pass.direction).eq([Forward, Backward, Weights]));
    /// # Ok::<(), zero_partition::Error>(())
    /// ```
    pub fn passes(&self, stage: usize) -> impl Iterator<Item = Pass> {
        self.actions.get(stage).into_iter().flatten().filter_map(|action| match action {
            Action::Compute(pass) => Some(*pass),
            Action::Exchange { .. } => None,
        })
    }
}

/// A pass in words, for errors and for the calls that ranks compare.
pub(crate) struct Named(pub Pass);

impl fmt::Display for Named {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Pass { direction, chunk, micro } = self.0;
        let direction = match direction {
            Direction::Forward => "forward",
            Direction::Backward => "backward",
            _ => "weight-gradient",
        };
        write!(f, "the {direction} pass of micro-batch {micro} in chunk {chunk}")
    }
}
