//! The files that show a run's numbers: those that the config asks for, and the loss curve.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{io, process};

use zero_partition::{Comm, Config, DType};

use crate::csv::Tables;
use crate::curve::Curve;
use crate::scalars::Scalar;
use crate::tensorboard::Events;
use crate::{Error, Result, Scalars};

/// How stale the picture may be while the run goes on.
const REDRAW: Duration = Duration::from_secs(10);

/// What is known of a run before its next step.
#[derive(Clone, Debug)]
#[must_use]
pub struct Run {
    global_batch: u64,
    done: u64,
    history: Vec<Scalars>,
    curve: Option<(PathBuf, String)>,
}

impl Run {
    /// A new run with this many samples in a step. As in DeepSpeed, events and tables count samples, not steps.
    pub fn new(global_batch: usize) -> Self {
        Self { global_batch: global_batch as u64, done: 0, history: Vec::new(), curve: None }
    }

    /// The steps that it resumes from. The tables and events that it wrote for later steps are replaced.
    pub fn done(self, steps: u64) -> Self {
        Self { done: steps, ..self }
    }

    /// What the run has recorded so far, also past its checkpoint, if the program keeps that. The curve then starts
    /// from the first step, missing rows are restored, and tables that contradict it are kept as another run's.
    pub fn history(self, records: impl IntoIterator<Item = Scalars>) -> Self {
        Self { history: records.into_iter().collect(), ..self }
    }

    /// Draws the losses as an SVG picture at `path`, at most every 10 seconds, and when the monitor is dropped.
    pub fn curve(self, path: impl Into<PathBuf>, title: impl Into<String>) -> Self {
        Self { curve: Some((path.into(), title.into())), ..self }
    }
}

/// Writes a run's numbers where its config and its [`Run`] say. Any rank may have one; only rank 0's writes.
///
/// A file that fails after the start, as on a full disk, costs one warning and not the run. The
/// [crate's example](crate) uses one.
#[derive(Debug)]
pub struct Monitor {
    events: Sink<Events>,
    tables: Sink<Tables>,
    picture: Sink<Picture>,
    global_batch: u64,
    scales: bool,
}

impl Monitor {
    /// Creates the folders that the config names, and changes nothing in them. [`open`](Self::open) does this too;
    /// a program calls it sooner, on rank 0, to find a wrong path before it does any work.
    ///
    /// # Errors
    /// If files cannot be made there.
    pub fn check(config: &Config) -> Result<()> {
        for (section, folder) in
            [("tensorboard", config.tensorboard()), ("csv_monitor", config.csv_monitor())]
        {
            let Some(path) = folder else { continue };
            let probe = path.join(format!(".probe-{}", process::id()));
            let made = fs::create_dir_all(&path).and_then(|()| File::create(&probe));
            made.and_then(|_| fs::remove_file(&probe)).map_err(|cause| Error::Folder {
                section,
                path,
                cause,
            })?;
        }
        Ok(())
    }

    /// Starts recording `run`. It is not collective.
    ///
    /// # Errors
    /// On rank 0, as for [`check`](Self::check).
    pub fn open(comm: &Comm, config: &Config, run: Run) -> Result<Self> {
        let Run { global_batch, done, mut history, curve } = run;
        let scales = config.half_dtype() == Some(DType::F16);
        let mut this =
            Self { events: Sink(None), tables: Sink(None), picture: Sink(None), global_batch, scales };
        if comm.rank() != 0 {
            return Ok(this);
        }
        Self::check(config)?;
        history.iter_mut().for_each(|record| record.values = this.shown(record));
        let by_samples: Vec<_> =
            history.iter().map(|record| (this.samples(record.step), &record.values[..])).collect();
        let first = this.samples(done);

        this.tables = Sink::open(config.csv_monitor(), |folder| Tables::open(folder, first, &by_samples));
        this.events = Sink::open(config.tensorboard(), |folder| {
            // The checkpoint's own step is written again if it is known, because its evaluation may be new.
            let mut again = by_samples.iter().filter(|record| record.0 == first).peekable();
            let mut events = Events::create(folder, first + u64::from(done > 0 && again.peek().is_none()))?;
            again.try_for_each(|(_, values)| events.record(first, values)).map(|()| events)
        });
        let (path, title) = curve.unzip();
        this.picture = Sink::open(path, |path| {
            let mut curve = Curve::new(&title.unwrap_or_default());
            let kept = history.iter().filter(|record| record.step <= done);
            kept.for_each(|record| curve.add(record.step, &record.values));
            Ok(Picture { curve, folder: File::open(folder_of(path))?, drawn: None })
        });
        Ok(this)
    }

    /// Adds values. A step may have several records, such as its own and its evaluation's.
    pub fn record(&mut self, scalars: &Scalars) {
        let (samples, values) = (self.samples(scalars.step), self.shown(scalars));
        self.events.write(|events, _| events.record(samples, &values));
        self.tables.write(|tables, _| tables.record(samples, &values));
        self.picture.write(|picture, path| {
            picture.curve.add(scalars.step, &values);
            if picture.drawn.is_none_or(|drawn| drawn.elapsed() >= REDRAW) {
                picture.draw(path)
            } else {
                Ok(())
            }
        });
    }

    /// Ends the monitor without a last drawing, as when its folder has become another run's.
    pub fn abandon(mut self) {
        self.picture = Sink(None);
    }

    fn samples(&self, step: u64) -> u64 {
        step.saturating_mul(self.global_batch)
    }

    fn shown(&self, scalars: &Scalars) -> Vec<Scalar> {
        scalars.values.iter().copied().filter(|value| self.scales || value.0 != Scalars::LOSS_SCALE).collect()
    }
}

/// However the run ends, the picture has its last step.
impl Drop for Monitor {
    fn drop(&mut self) {
        self.picture.write(Picture::draw);
    }
}

/// A writer and its path, until it fails.
#[derive(Debug)]
struct Sink<T>(Option<(T, PathBuf)>);

impl<T> Sink<T> {
    fn open(path: Option<PathBuf>, open: impl FnOnce(&Path) -> io::Result<T>) -> Self {
        Self(path.and_then(|path| Some((open(&path).inspect_err(|error| give_up(&path, error)).ok()?, path))))
    }

    fn write(&mut self, write: impl FnOnce(&mut T, &Path) -> io::Result<()>) {
        self.0
            .take_if(|(writer, path)| write(writer, path).inspect_err(|error| give_up(path, error)).is_err());
    }
}

fn give_up(path: &Path, error: &io::Error) {
    tracing::warn!("cannot write to {}, so training goes on without it: {error}", path.display());
}

#[derive(Debug)]
struct Picture {
    curve: Curve,
    /// Held open, so that no later folder of the same name can have its inode.
    folder: File,
    drawn: Option<Instant>,
}

impl Picture {
    /// Replaces the file in one move, so that a viewer never sees half of it.
    fn draw(&mut self, path: &Path) -> io::Result<()> {
        if self.folder.metadata()?.ino() != folder_of(path).metadata()?.ino() {
            return Err(io::Error::other("its folder was replaced, and may be another run's"));
        }
        self.drawn = Some(Instant::now());
        let partial =
            path.with_file_name(format!(".{}.partial", path.file_name().unwrap_or_default().display()));
        let drawn = fs::write(&partial, self.curve.to_string()).and_then(|()| fs::rename(&partial, path));
        drawn.inspect_err(|_| drop(fs::remove_file(&partial)))
    }
}

fn folder_of(path: &Path) -> PathBuf {
    path.with_file_name(".")
}

#[cfg(test)]
mod tests {
    use zero_partition::{Buffer, Job, ParamId, ParamSpec, Setup};

    use super::*;

    #[test]
    fn a_program_that_opens_no_monitor_is_told_once() {
        let scratch = tempfile::tempdir().unwrap();
        let warnings = |opens: bool| {
            let log = scratch.path().join("log");
            let _logging = tracing::subscriber::set_default(
                tracing_subscriber::fmt().with_writer(File::create(&log).unwrap()).finish(),
            );
            let json = serde_json::json!({"tensorboard": {"enabled": true, "output_path": scratch.path()}});
            let (comm, config) = (Job::new().join().unwrap(), Config::from_json(json).unwrap());
            let mut partition =
                Setup::new(&comm, &config).partition(vec![ParamSpec::new("w", [1], DType::F32)]).unwrap();
            let _monitor = opens.then(|| Monitor::open(&comm, &config, Run::new(1)).unwrap());
            for _ in 0..2 {
                partition
                    .reduce_scatter(vec![(ParamId::new(0), Some(Buffer::from_vec(vec![1f32])))])
                    .unwrap();
                assert!(!partition.step().unwrap().skipped());
            }
            fs::read_to_string(log).unwrap().matches("`tensorboard.enabled` has no effect").count()
        };
        assert_eq!([false, true].map(warnings), [1, 0]);
    }

    #[test]
    fn nothing_is_drawn_in_a_folder_that_replaced_the_runs_own() {
        let scratch = tempfile::tempdir().unwrap();
        let (folder, picture) = (scratch.path().join("out"), scratch.path().join("out/loss.svg"));
        fs::create_dir(&folder).unwrap();
        let run = Run::new(1).curve(&picture, "model");
        let mut monitor = Monitor::open(&Job::new().join().unwrap(), &Config::default(), run).unwrap();
        monitor.record(&Scalars::new(1).with(Scalars::LOSS, 2.0));
        assert!(fs::read_to_string(&picture).unwrap().contains("training loss: 2.0000 at step 1"));

        fs::remove_dir_all(&folder).and_then(|()| fs::create_dir(&folder)).unwrap();
        drop(monitor);
        assert_eq!(fs::read_dir(folder).unwrap().count(), 0);
    }
}
