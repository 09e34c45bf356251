//! Seeing a run: its progress, its records for TensorBoard and spreadsheets, its loss curve and its timeline.

mod csv;
mod curve;
mod gauge;
mod progress;
mod records;
mod series;
mod spans;
mod tensorboard;
mod trace;

use std::path::Path;

use anyhow::Result;
use zero_partition::{Comm, Config, Topology};

use self::gauge::Gauge;
use self::progress::Progress;
use self::records::Records;
pub use self::records::Run;
pub use self::spans::layer;
pub use self::trace::Trace;
use crate::train::Metrics;

/// Every rank has one. Only rank 0 prints and writes.
pub struct Monitor {
    comm: Comm,
    gauge: Gauge,
    trace: Option<Trace>,
    shown: Option<(Progress, Records)>,
}

impl Monitor {
    /// Collective: starts the `trace`, and checks the folders that `config` names. It comes before `--out` is
    /// claimed, so that a wrong path costs no earlier run.
    pub fn open(trace: Option<&Path>, config: &Config, topology: &Topology) -> Result<Self> {
        let comm = topology.world().clone();
        if comm.rank() == 0 {
            records::prepare(config)?;
        }
        let trace = trace.map(|path| Trace::start(path, topology)).transpose()?;
        Ok(Self { comm, gauge: Gauge::default(), trace, shown: None })
    }

    /// Starts showing `run`, whose folder has been cut back to the steps that are done.
    pub fn begin(&mut self, run: &Run<'_>) {
        if self.comm.rank() == 0 {
            let records = Records::open(run);
            self.shown = Some((Progress::new(run.done, run.steps), records));
        }
    }

    /// Collective.
    pub fn step(&mut self, metrics: &Metrics) -> Result<()> {
        let memory = self.gauge.share(&self.comm)?;
        if let Some((progress, records)) = &mut self.shown {
            records.step(metrics);
            progress.show(metrics, memory);
        }
        Ok(())
    }

    pub fn evaluation(&mut self, step: u64, loss: f64) {
        if let Some((_, records)) = &mut self.shown {
            records.evaluation(step, loss);
        }
    }

    /// Collective: adds what has happened since the last call to the trace.
    pub fn flush(&mut self) -> Result<()> {
        self.trace.iter_mut().try_for_each(Trace::flush)
    }
}
