//! The files that show a run's numbers: the loss curve, and those that the config asks for.
//!
//! They only repeat `metrics.jsonl` and `eval.jsonl`, so a resumed run rebuilds them from those, and one that
//! cannot be written costs a warning and not the run.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process;
use std::time::{Duration, Instant};

use anyhow::Result;
use serde::de::DeserializeOwned;
use zero_partition::{Config, DType};

use super::csv::Tables;
use super::curve::Curve;
use super::series::{self, Scalar, Series};
use super::tensorboard::Events;
use crate::status::refuse;
use crate::train::{EVALUATIONS, Evaluation, METRICS, Metrics};

const PICTURE: &str = "loss.svg";
/// How stale the picture may be while the run goes on.
const REDRAW: Duration = Duration::from_secs(10);

/// What is known of a run before its next step.
pub struct Run<'a> {
    pub out: &'a Path,
    pub title: &'a str,
    pub config: &'a Config,
    pub global_batch: u64,
    pub done: u64,
    pub steps: u64,
}

/// Creates the folders that the config names, and fails unless files can be made there.
pub fn prepare(config: &Config) -> Result<()> {
    for (section, folder) in [("tensorboard", config.tensorboard()), ("csv_monitor", config.csv_monitor())] {
        let Some(folder) = folder else { continue };
        let probe = folder.join(format!(".probe-{}", process::id()));
        let made = fs::create_dir_all(&folder).and_then(|()| File::create(&probe));
        if let Err(error) = made.and_then(|_| fs::remove_file(&probe)) {
            refuse!(
                "cannot write to {}: {error}; change `{section}.output_path` in the config, or set \
                 `{section}.enabled` to false",
                folder.display()
            );
        }
    }
    Ok(())
}

/// Something that is written to `path` until that fails.
struct Sink<T> {
    path: PathBuf,
    writer: Option<T>,
}

impl<T> Sink<T> {
    fn open(path: Option<PathBuf>, open: impl FnOnce(&Path) -> io::Result<T>) -> Self {
        let writer =
            path.as_deref().and_then(|path| open(path).inspect_err(|error| give_up(path, error)).ok());
        Self { path: path.unwrap_or_default(), writer }
    }

    fn write(&mut self, write: impl FnOnce(&mut T, &Path) -> io::Result<()>) {
        if let Some(Err(error)) = self.writer.as_mut().map(|writer| write(writer, &self.path)) {
            give_up(&self.path, &error);
            self.writer = None;
        }
    }
}

fn give_up(path: &Path, error: &io::Error) {
    tracing::warn!("cannot write to {}, so training goes on without it: {error}", path.display());
}

pub struct Records {
    curve: Sink<Curve>,
    drawn: Option<Instant>,
    events: Sink<Events>,
    tables: Sink<Tables>,
    /// As in DeepSpeed, events and tables count samples where one would expect steps.
    global_batch: u64,
    scales: bool,
}

impl Records {
    pub fn open(run: &Run<'_>) -> Self {
        let scales = run.config.half_dtype() == Some(DType::F16);
        let steps =
            lines::<Metrics>(&run.out.join(METRICS)).map(|line| (line.step, series::of_step(&line, scales)));
        let evaluations = lines::<Evaluation>(&run.out.join(EVALUATIONS))
            .filter_map(|line| Some((line.step, vec![(Series::EvaluationLoss, line.loss?)])));
        let mut history: Vec<_> = steps.chain(evaluations).collect();

        let mut curve = Curve::new(run.title);
        for (step, scalars) in &mut history {
            curve.add(*step, scalars);
            *step *= run.global_batch;
        }
        // The checkpoint's own step is written again, because its evaluation may be new.
        let first = run.done * run.global_batch;
        let events = Sink::open(run.config.tensorboard(), |folder| {
            let mut events = Events::create(folder, first)?;
            let mut again = history.iter().filter(|record| record.0 == first);
            again.try_for_each(|(_, scalars)| events.record(first, scalars)).map(|()| events)
        });
        Self {
            curve: Sink::open(Some(run.out.join(PICTURE)), |_| Ok(curve)),
            drawn: None,
            events,
            tables: Sink::open(run.config.csv_monitor(), |folder| Tables::open(folder, &history)),
            global_batch: run.global_batch,
            scales,
        }
    }

    pub fn step(&mut self, metrics: &Metrics) {
        self.add(metrics.step, &series::of_step(metrics, self.scales));
    }

    pub fn evaluation(&mut self, step: u64, loss: f64) {
        if loss.is_finite() {
            self.add(step, &[(Series::EvaluationLoss, loss)]);
        }
    }

    fn add(&mut self, step: u64, scalars: &[Scalar]) {
        let samples = step * self.global_batch;
        self.events.write(|events, _| events.record(samples, scalars));
        self.tables.write(|tables, _| tables.record(samples, scalars));
        self.curve.writer.iter_mut().for_each(|curve| curve.add(step, scalars));
        if self.drawn.is_none_or(|drawn| drawn.elapsed() >= REDRAW) {
            self.draw();
        }
    }

    /// Replaces the picture in one move, so that a viewer never sees half of it.
    fn draw(&mut self) {
        self.curve.write(|curve, path| {
            let partial = path.with_file_name(format!(".{PICTURE}.partial"));
            let drawn = fs::write(&partial, curve.to_string()).and_then(|()| fs::rename(&partial, path));
            drawn.inspect_err(|_| drop(fs::remove_file(&partial)))
        });
        self.drawn = Some(Instant::now());
    }
}

/// However the run ends, the picture has its last step.
impl Drop for Records {
    fn drop(&mut self) {
        self.draw();
    }
}

/// The records of a JSON Lines file, if it is there.
fn lines<T: DeserializeOwned>(path: &Path) -> impl Iterator<Item = T> + use<T> {
    let lines = File::open(path).into_iter().flat_map(|file| BufReader::new(file).lines());
    lines.map_while(|line| serde_json::from_str(&line.ok()?).ok())
}
