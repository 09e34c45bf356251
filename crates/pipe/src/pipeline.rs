//! The pipeline that users drive.

use std::fmt;
use std::sync::OnceLock;

use zero_partition::stage::{Mode, Outcome, Placement};
use zero_partition::{
    Engine, Gathered, Loss, MicroBatch, Model, ParamId, Partition, Result, Setup, StepReport, Trainer,
    UnitSpec, agree,
};

use crate::executor::execute;
use crate::{Schedule, ScheduleKind, Split, Timing};

/// Micro-batches for each stage after which forward-only stages wait for each other. No gradient holds the first
/// stage back, so its messages would otherwise pile up without bound.
const INFERENCE_WINDOW: usize = 8;

/// How to lay a model out as a pipeline.
#[derive(Clone, Debug)]
#[must_use]
pub struct Stages {
    pub(crate) count: usize,
    split: Split,
    pub(crate) kind: ScheduleKind,
}

impl Stages {
    /// This many stages, balanced by parameter count, under 1F1B. The ranks are divided equally among them.
    pub fn new(count: usize) -> Self {
        Self { count, split: Split::default(), kind: ScheduleKind::default() }
    }

    /// Where to cut the model.
    pub fn split(mut self, split: Split) -> Self {
        self.split = split;
        self
    }

    /// The schedule for training.
    pub fn schedule(mut self, kind: ScheduleKind) -> Self {
        self.kind = kind;
        self
    }

    /// Where the units of a model go, given the number of parameters' elements in each.
    ///
    /// ```
    /// use zero_pipe::{ScheduleKind, Stages};
    ///
    /// let placement = Stages::new(2).schedule(ScheduleKind::ZeroBubbleV).placement(&[5; 4])?;
    /// assert_eq!([0, 1, 2, 3].map(|unit| placement.stage_of(unit)), [0, 1, 1, 0]);
    /// # Ok::<(), zero_partition::Error>(())
    /// ```
    ///
    /// # Errors
    /// If there are more chunks than units, or given bounds do not make the chunks.
    pub fn placement(&self, elements: &[usize]) -> Result<Placement> {
        let chunks = self.count.saturating_mul(self.kind.chunks_per_stage());
        let bounds = self.split.bounds(elements, chunks)?;
        Placement::with_stages(
            bounds,
            (0..chunks).map(|chunk| self.kind.stage_of(chunk, self.count)).collect(),
        )
    }
}

/// One rank's stage of a pipelined model.
///
/// Every method that takes `&mut self` is collective over all ranks. The ranks of one pipeline, which have the
/// same [`data_rank`](zero_partition::Topology::data_rank), pass the same micro-batches: only the first stage
/// reads the inputs, and any stage may read the labels. It is a [`Trainer`], as an [`Engine`] is.
///
/// ```
/// use zero_partition::{MicroBatch, Model, Result, Setup};
/// use zero_pipe::{Pipeline, ScheduleKind, Stages};
///
/// fn train<M: Model>(setup: Setup, model: M, load: impl Fn(usize) -> MicroBatch<M::Tensor>) -> Result<f64> {
///     let mut pipeline = Pipeline::new(setup, model, Stages::new(2).schedule(ScheduleKind::OneFOneB))?;
///     let topology = pipeline.partition().topology();
///     let count = pipeline.engine().batch().micro_batches();
///     let batches: Vec<_> = (topology.data_rank()..count).step_by(topology.data_ranks()).map(load).collect();
///     Ok(pipeline.train_batch(&batches)?.0.mean())
/// }
/// ```
pub struct Pipeline<M: Model> {
    engine: Engine<M>,
    kind: ScheduleKind,
    /// The schedule of a full training batch, once it is needed: the config's accumulation may be far above what the
    /// data gives.
    schedule: OnceLock<Schedule>,
    timing: Timing,
}

impl<M: Model> Pipeline<M> {
    /// Collective: cuts `model` into stages, and loads this rank's shards of its own stage.
    ///
    /// # Errors
    /// If there are more stages than units, the stages do not divide the ranks, interleaving cannot use the
    /// config's micro-batches, and as for [`Setup::engine`].
    pub fn new(setup: Setup<'_>, model: M, stages: Stages) -> Result<Self> {
        agree(setup.comm(), vec![("the pipeline".into(), format!("{stages:?}"))])?;
        let Stages { count, kind, .. } = stages;
        let numel = |id: &ParamId| model.params().get(id.index()).map_or(0, |spec| spec.numel());
        let weight = |unit: &UnitSpec| unit.params().iter().map(numel).fold(0, usize::saturating_add);
        let weights: Vec<_> = model.units().iter().map(weight).collect();
        let placement = stages.placement(&weights)?;
        let batch = setup.batch(setup.data_ranks(count)?)?;
        // A resumed run cannot choose its micro-batches, nor can a packed one. They are padded with idle passes.
        if !setup.resumes() && !setup.has_uneven_batches() {
            kind.check_micro_batches(count, batch.accumulation())?;
        }
        Ok(Self {
            engine: setup.stage(model, placement)?,
            kind,
            schedule: OnceLock::new(),
            timing: Timing::default(),
        })
    }

    /// This stage's engine: its model and batch sizes.
    pub fn engine(&self) -> &Engine<M> {
        &self.engine
    }

    /// The shards and this rank's place. Reading and saving through it cover all stages.
    pub fn partition(&self) -> &Partition {
        self.engine.partition()
    }

    /// The schedule of a full training batch.
    pub fn schedule(&self) -> &Schedule {
        let (stages, full) = (self.partition().topology().stages(), self.engine.batch().accumulation());
        self.schedule
            .get_or_init(|| Schedule::padded(self.kind, stages, full).expect("the layout has been checked"))
    }

    /// How this rank spent the last batch.
    pub fn timing(&self) -> Timing {
        self.timing
    }

    /// One optimizer step, as [`Engine::train_batch`]. Every rank learns the loss.
    ///
    /// # Errors
    /// As for [`Engine::train_batch`], and if a pipeline's stages were given different batches.
    pub fn train_batch(&mut self, batches: &[MicroBatch<M::Tensor>]) -> Result<(Loss, StepReport)> {
        Trainer::train_batch(self, batches)
    }

    /// The loss of any number of micro-batches, as [`Engine::eval_batch`]. Every rank learns it.
    ///
    /// # Errors
    /// As for [`Engine::eval_batch`].
    pub fn eval_batch(&mut self, batches: &[MicroBatch<M::Tensor>]) -> Result<Loss> {
        Trainer::eval_batch(self, batches)
    }

    /// The outputs of each micro-batch on the stage that has the last unit, and nothing on the others.
    ///
    /// # Errors
    /// As for [`Engine::predict_batch`].
    pub fn predict_batch(&mut self, batches: &[MicroBatch<M::Tensor>]) -> Result<Vec<Vec<M::Tensor>>> {
        Trainer::predict_batch(self, batches)
    }

    /// Collective over this stage: gathers its parameters to read or edit. Another stage that holds a tied weight
    /// takes an edit at the next batch or step.
    ///
    /// # Errors
    /// As for [`Engine::gathered`].
    pub fn gathered(&mut self, ids: &[ParamId]) -> Result<Gathered<'_>> {
        self.engine.gathered(ids)
    }
}

impl<M: Model> Trainer for Pipeline<M> {
    type Model = M;

    fn engine(&self) -> &Engine<M> {
        &self.engine
    }

    fn engine_mut(&mut self) -> &mut Engine<M> {
        &mut self.engine
    }

    fn run_batch(&mut self, mode: Mode, batches: &[MicroBatch<M::Tensor>]) -> Result<Outcome<M::Tensor>> {
        let (topology, full) = (self.partition().topology().clone(), self.engine.batch().accumulation());
        let mut run = self.engine.begin(mode, batches)?;
        let (stages, count) = (topology.stages(), run.micro_batches());
        self.timing = Timing::default();
        if mode.trains() {
            let schedule = match self.schedule.get() {
                Some(schedule) if count == full => schedule,
                _ => {
                    Schedule::check_length(self.kind, stages, count)?;
                    let schedule = Schedule::padded(self.kind, stages, count)?;
                    if count == full { self.schedule.get_or_init(|| schedule) } else { &{ schedule } }
                }
            };
            execute(&mut run, schedule, 0, &topology, &mut self.timing)?;
        } else {
            let window = INFERENCE_WINDOW * stages;
            for first in (0..count).step_by(window) {
                if first > 0 {
                    topology.world().barrier("the next micro-batches")?;
                }
                let schedule = Schedule::inference(self.kind, stages, window.min(count - first))?;
                execute(&mut run, &schedule, first, &topology, &mut self.timing)?;
            }
        }
        run.finish()
    }
}

impl<M: Model> fmt::Debug for Pipeline<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Pipeline({:?}, {:?})", self.kind, self.engine)
    }
}
