//! Seeing a run: its progress, and what `zero-monitor` writes of it.

mod gauge;
mod progress;

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::Path;

use anyhow::{Result, anyhow};
use serde::de::DeserializeOwned;
pub use zero_monitor::layer;
use zero_monitor::{Error, Scalars};
use zero_partition::{Comm, Config, Topology};

use self::gauge::Gauge;
use self::progress::Progress;
use crate::metrics::{EVALUATIONS, Evaluation, METRICS, Metrics};
use crate::status::bad_input;

const PICTURE: &str = "loss.svg";

/// What is known of a run before its next step.
pub struct Run<'a> {
    pub out: &'a Path,
    pub title: &'a str,
    pub config: &'a Config,
    pub global_batch: u64,
    pub done: u64,
    pub steps: u64,
}

/// Every rank has one. Only rank 0 prints and writes.
pub struct Monitor {
    comm: Comm,
    gauge: Gauge,
    trace: Option<zero_monitor::Trace>,
    /// The steps of the run that is resumed, also those past its checkpoint.
    earlier: Option<Vec<Scalars>>,
    shown: Option<(Progress, zero_monitor::Monitor)>,
}

pub struct Trace;

impl Trace {
    /// Fails if a trace at `path` would replace anything but another. Changes nothing.
    pub fn check(path: &Path) -> Result<()> {
        zero_monitor::Trace::check(path).map_err(explain)
    }
}

/// A monitor's error, in the command's terms.
fn explain(error: Error) -> anyhow::Error {
    match error {
        Error::Trace { path, cause, .. } => {
            bad_input(anyhow!("cannot write --trace {}: {cause}; name another file", path.display()))
        }
        Error::Comm(cause) => cause.into(),
        _ => bad_input(error),
    }
}

impl Monitor {
    /// Collective: starts the `trace`, and checks the folders that `config` names. It comes before `--out` is
    /// claimed, so that a wrong path costs no earlier run.
    pub fn open(trace: Option<&Path>, config: &Config, topology: &Topology) -> Result<Self> {
        let comm = topology.world().clone();
        if comm.rank() == 0 {
            zero_monitor::Monitor::check(config).map_err(explain)?;
        }
        let trace =
            trace.map(|path| zero_monitor::Trace::start(path, topology)).transpose().map_err(explain)?;
        Ok(Self { comm, gauge: Gauge::default(), trace, earlier: None, shown: None })
    }

    /// Reads the steps of the run in `out` before they are cut back to its checkpoint. Its tables are known by
    /// them, even if it has no checkpoint.
    pub fn recall(&mut self, out: &Path) {
        self.earlier = (self.comm.rank() == 0).then(|| steps_in(out));
    }

    /// Starts showing `run`, whose folder has been cut back to the steps that are done.
    pub fn begin(&mut self, run: &Run<'_>) {
        if self.comm.rank() != 0 {
            return;
        }
        let steps = self.earlier.take().unwrap_or_else(|| steps_in(run.out));
        let evaluations =
            lines::<Evaluation>(&run.out.join(EVALUATIONS)).map(|line| of_evaluation(line.step, line.loss));
        let records = zero_monitor::Run::new(run.global_batch as usize)
            .done(run.done)
            .history(steps.into_iter().chain(evaluations))
            .curve(run.out.join(PICTURE), run.title);
        match zero_monitor::Monitor::open(&self.comm, run.config, records) {
            Ok(records) => self.shown = Some((Progress::new(run.done, run.steps), records)),
            Err(error) => tracing::warn!("{error}"),
        }
    }

    /// Collective.
    pub fn step(&mut self, metrics: &Metrics) -> Result<()> {
        let memory = self.gauge.share(&self.comm)?;
        if let Some((progress, records)) = &mut self.shown {
            records.record(&of_step(metrics));
            progress.show(metrics, memory);
        }
        Ok(())
    }

    pub fn evaluation(&mut self, step: u64, loss: f64) {
        if let Some((_, records)) = &mut self.shown {
            records.record(&of_evaluation(step, Some(loss)));
        }
    }

    /// Writes nothing more to `--out`, which has become another run's.
    pub fn abandon(&mut self) {
        self.shown.take().into_iter().for_each(|(_, records)| records.abandon());
    }

    /// Collective: adds what has happened since the last call to the trace.
    pub fn flush(&mut self) -> Result<()> {
        self.trace.iter_mut().try_for_each(zero_monitor::Trace::flush).map_err(explain)
    }
}

fn of_step(metrics: &Metrics) -> Scalars {
    Scalars::new(metrics.step)
        .with(Scalars::LOSS, metrics.loss)
        .with(Scalars::LR, metrics.lr)
        .with(Scalars::LOSS_SCALE, metrics.loss_scale)
        .with(Scalars::GRAD_NORM, metrics.grad_norm)
        .with("tokens_per_second", metrics.tokens as f64 / metrics.seconds)
}

fn of_evaluation(step: u64, loss: Option<f64>) -> Scalars {
    Scalars::new(step).with(Scalars::EVAL_LOSS, loss)
}

fn steps_in(out: &Path) -> Vec<Scalars> {
    lines(&out.join(METRICS)).map(|line| of_step(&line)).collect()
}

/// The records of a JSON Lines file, if it is there.
fn lines<T: DeserializeOwned>(path: &Path) -> impl Iterator<Item = T> + use<T> {
    let lines = File::open(path).into_iter().flat_map(|file| BufReader::new(file).lines());
    lines.map_while(|line| serde_json::from_str(&line.ok()?).ok())
}
