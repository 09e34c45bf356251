//! Seeing a run: its progress, and what `zero-monitor` writes of it.

use std::fmt;
use std::path::{Path, PathBuf};

use zero_monitor::{MemoryGauge, Monitor, Progress, Run, Scalars, Trace};
use zero_partition::{Comm, Config, StepReport, Topology};

use crate::error::Result;
use crate::folder::Start;
use crate::records::{self, EVALUATIONS, Evaluation, METRICS, Metrics};

const CURVE: &str = "loss.svg";

/// Shows a run's progress, and keeps its `loss.svg`, its timeline and the config's monitors in line with its records.
///
/// Every rank has one. Only rank 0 prints and writes.
pub struct Reporter<'a> {
    comm: Comm,
    config: &'a Config,
    folder: PathBuf,
    gauge: MemoryGauge,
    trace: Option<Trace>,
    /// The steps of the run that is resumed, also those past its checkpoint.
    earlier: Vec<Scalars>,
    shown: Option<(Progress, Monitor)>,
}

impl fmt::Debug for Reporter<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reporter").field("folder", &self.folder).finish_non_exhaustive()
    }
}

impl<'a> Reporter<'a> {
    /// Collective: starts a `trace`, and checks the folders that `config` names.
    ///
    /// Call it before `folder` is [claimed](crate::RunFolder::claim). A wrong path then costs no earlier run, and a
    /// resumed run's tables are known by the steps that the claim cuts off.
    ///
    /// # Errors
    /// If one of those paths cannot be written.
    pub fn open(
        topology: &Topology,
        config: &'a Config,
        folder: &Path,
        start: Start,
        trace: Option<&Path>,
    ) -> Result<Self> {
        let (comm, mut earlier) = (topology.world().clone(), Vec::new());
        if comm.rank() == 0 {
            Monitor::check(config)?;
        }
        let trace = trace.map(|path| Trace::start(path, topology)).transpose()?;
        if comm.rank() == 0 && start.in_force() == Start::Resume {
            earlier.extend(records::read(&folder.join(METRICS)).map(|line| of_step(&line)));
        }
        let (folder, gauge) = (folder.to_owned(), MemoryGauge::default());
        Ok(Self { comm, config, folder, gauge, trace, earlier, shown: None })
    }

    /// After the claim: starts showing a run of `steps` steps of `global_batch` samples, of which `done` are done.
    pub fn begin(&mut self, title: &str, global_batch: usize, done: u64, steps: u64) {
        if self.comm.rank() != 0 {
            return;
        }
        let evaluations = records::read(&self.folder.join(EVALUATIONS)).map(|line| of_evaluation(&line));
        let run = Run::new(global_batch)
            .done(done)
            .history(self.earlier.drain(..).chain(evaluations))
            .curve(self.folder.join(CURVE), title);
        match Monitor::open(&self.comm, self.config, run) {
            Ok(monitor) => self.shown = Some((Progress::new(done, steps), monitor)),
            Err(error) => tracing::warn!("{error}"),
        }
    }

    /// Collective: shows a step.
    ///
    /// # Errors
    /// If the job has failed.
    pub fn step(&mut self, metrics: &Metrics, report: &StepReport) -> Result<()> {
        let memory = self.gauge.peak(&self.comm)?;
        if let Some((progress, monitor)) = &mut self.shown {
            monitor.record(&of_step(metrics));
            progress.show(metrics.loss.unwrap_or(f64::NAN), report, metrics.tokens, metrics.seconds, memory);
        }
        Ok(())
    }

    /// Shows an evaluation.
    pub fn evaluation(&mut self, evaluation: &Evaluation) {
        if let Some((_, monitor)) = &mut self.shown {
            monitor.record(&of_evaluation(evaluation));
            let (step, loss) = (evaluation.step, evaluation.loss.unwrap_or(f64::NAN));
            tracing::info!("step {step}: evaluation loss {loss:.4}, perplexity {:.2}", loss.exp());
        }
    }

    /// Collective: adds what has happened since the last call to the trace.
    ///
    /// # Errors
    /// If the job has failed.
    pub fn flush(&mut self) -> Result<()> {
        Ok(self.trace.iter_mut().try_for_each(Trace::flush)?)
    }

    /// Writes nothing more to the folder, which has become another run's.
    pub fn abandon(&mut self) {
        if let Some((_, monitor)) = self.shown.take() {
            monitor.abandon();
        }
    }
}

fn of_step(metrics: &Metrics) -> Scalars {
    Scalars::new(metrics.step)
        .with(Scalars::LOSS, metrics.loss)
        .with(Scalars::LR, metrics.lr)
        .with(Scalars::LOSS_SCALE, metrics.loss_scale)
        .with(Scalars::GRAD_NORM, metrics.grad_norm)
        .with("tokens_per_second", metrics.tokens as f64 / metrics.seconds)
        .with("peak_share", metrics.peak_share)
}

fn of_evaluation(evaluation: &Evaluation) -> Scalars {
    Scalars::new(evaluation.step).with(Scalars::EVAL_LOSS, evaluation.loss)
}
