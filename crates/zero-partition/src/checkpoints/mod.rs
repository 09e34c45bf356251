//! Saving a run's checkpoints in the background, and finding the one to resume.
//!
//! A save has three phases. Each rank *snapshots* its state, which is all that training waits for. A thread on
//! each rank *writes* it to a staging folder. When a collective finds that all have, a thread on rank 0 *commits*:
//! it adds the manifest and renames the folder.

mod task;
mod unattended;

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::{fs, io};

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use task::Task;
use zero_comm::{Call, Comm};
use zero_device::{Buffer, Device};

use crate::agreement::{conclude, share, together};
use crate::checkpoint::folder::{self, Retention};
use crate::checkpoint::manifest::{FileEntry, Manifest};
use crate::checkpoint::{Checkpoint, Item, Sink, write};
use crate::error::{Error, Result, unreadable, unwritable, warn};
use crate::partition::Partition;

/// The folder of a run's checkpoints: saves them in the background, prunes them, and finds the one to resume.
///
/// Its methods are collective unless they say otherwise. Call [`poll`](Self::poll) after each step, and [`wait`](Self::wait) at the end:
/// those and the next save commit a save, and report its failure. Dropping it on all ranks finishes a save too, but can
/// only log a failure.
///
/// ```
/// use serde_json::json;
/// use zero_partition::{Checkpoints, Config, DType, Error, Job, ParamSpec, Setup};
///
/// # let folder = tempfile::tempdir().unwrap();
/// let (config, specs) = (Config::default(), vec![ParamSpec::new("w", [10], DType::BF16)]);
/// Job::new().threads(2, |comm| {
///     let mut checkpoints = Checkpoints::open(&comm, folder.path())?;
///     let partition = Setup::new(&comm, &config).partition(specs.clone())?;
///     checkpoints.save(&partition, json!({"epoch": 3}))?;
///     checkpoints.wait()
/// })?;
/// Job::new().threads(3, |comm| {
///     let newest = Checkpoints::open(&comm, folder.path())?.newest()?.unwrap();
///     assert_eq!(newest.state()["epoch"], 3);
///     Setup::new(&comm, &config).resume(&newest).partition(specs.clone()).map(drop)
/// })?;
/// # Ok::<(), Error>(())
/// ```
#[derive(Debug)]
pub struct Checkpoints {
    comm: Comm,
    folder: PathBuf,
    keep: Retention,
    phase: Phase,
    /// The last snapshot's memory. Fresh pages would cost more than the copy into them.
    spare: Task<Vec<Buffer>>,
}

#[derive(Debug, Default)]
enum Phase {
    #[default]
    Idle,
    Writing(Box<Manifest>, Task<(Result<FileEntry>, Vec<Buffer>)>),
    /// Only rank 0 has work to do.
    Committing(Task<Result<()>>),
}

impl Checkpoints {
    /// Creates `folder` if need be. The two newest checkpoints in it are kept.
    ///
    /// # Errors
    /// If it cannot be written, or some rank does not see the same folder as rank 0.
    pub fn open(comm: &Comm, folder: impl Into<PathBuf>) -> Result<Self> {
        let this = Self {
            comm: comm.clone(),
            folder: folder.into(),
            keep: Retention { newest: 2, pinned: None, up_to: None },
            phase: Phase::Idle,
            spare: Task::Done(Vec::new()),
        };
        let create = || {
            fs::create_dir_all(&this.folder)
                .and_then(|()| folder::recover(&this.folder))
                .and_then(|()| tempfile::NamedTempFile::with_prefix_in(".probe-", &this.folder))
        };
        let mut probe = None;
        let name = this.on_rank_0("open the checkpoints", || {
            let path = probe.insert(create().map_err(unwritable(&this.folder))?).path();
            Ok(path.file_name().map(|name| name.to_string_lossy().into_owned()))
        })?;
        let seen = name.map_or(Ok(false), |name| this.folder.join(name).try_exists());
        let seen = together(comm, "look for rank 0's folder", seen.map_err(unreadable(&this.folder)))?;
        let seen = share(comm, "compare the folders", &seen)?;
        match seen.iter().position(|seen| !seen) {
            Some(rank) => Err(Error::FolderNotShared { rank, path: this.folder.clone() }),
            None => Ok(this),
        }
    }

    /// The paths of the committed checkpoints in `folder`, oldest first: none if it does not exist. It is not
    /// collective, and opens none of them.
    ///
    /// ```
    /// use zero_partition::Checkpoints;
    ///
    /// # let folder = tempfile::tempdir()?;
    /// # let folder = folder.path();
    /// for name in ["step-10", "step-9", "step-11.partial"] {
    ///     std::fs::create_dir(folder.join(name))?;
    /// }
    /// assert_eq!(Checkpoints::list(folder)?, [9, 10].map(|step| Checkpoints::path(folder, step)));
    /// assert!(Checkpoints::list(folder.join("absent"))?.is_empty());
    /// # Ok::<(), std::io::Error>(())
    /// ```
    ///
    /// # Errors
    /// If the folder cannot be read.
    pub fn list(folder: impl AsRef<Path>) -> io::Result<Vec<PathBuf>> {
        let steps = match folder::steps(folder.as_ref()) {
            Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => {
                Vec::new()
            }
            steps => steps?,
        };
        Ok(steps.into_iter().rev().map(|step| Self::path(&folder, step)).collect())
    }

    /// Where `folder` has, or would have, the checkpoint of `step`. [`list`](Self::list) has an example.
    pub fn path(folder: impl AsRef<Path>, step: u64) -> PathBuf {
        folder::committed(folder.as_ref(), step)
    }

    /// How many checkpoints to keep. Older ones are removed after a newer one has been committed. While gradients
    /// are not finite, or their norm is a hundredfold off its usual size, or updates are very long, all from before
    /// that began are kept too.
    #[must_use]
    pub fn keep(mut self, count: NonZeroUsize) -> Self {
        self.keep.newest = count.get();
        self
    }

    /// Spares the checkpoint of `step`, such as the best so far, from the next saves' pruning, in place of any that was
    /// spared before. It does not count as [kept](Self::keep). A resumed job must pin it again.
    pub fn pin(&mut self, step: Option<u64>) {
        self.keep.pinned = step;
    }

    /// The newest checkpoint that is whole, or `None` if there is none at all. The ranks share the reading of all
    /// its data. A damaged one is passed over with a warning, and renamed so that it does not count as kept.
    ///
    /// # Errors
    /// If there are only damaged ones, or the newest has a newer format than this version reads. Any I/O error but a
    /// missing or short file is no damage: it fails on every rank, and nothing is renamed.
    pub fn newest(&mut self) -> Result<Option<Checkpoint>> {
        self.wait()?;
        let mut passed_over = Vec::new();
        let listed = if self.comm.rank() == 0 { folder::steps(&self.folder) } else { Ok(Vec::new()) };
        let listed = together(&self.comm, "list the checkpoints", listed.map_err(unreadable(&self.folder)))?;
        for step in share(&self.comm, "share the list of checkpoints", &listed)?.swap_remove(0) {
            let path = folder::committed(&self.folder, step);
            let checked = Checkpoint::open_manifest(path.clone())
                .and_then(|found| found.verify_share(self.comm.rank(), self.comm.size()).map(|()| found));
            let checked = match checked {
                Err(Error::Damaged { problem, .. }) => Ok(Err(problem)),
                other => other.map(Ok),
            };
            // A rank that cannot reach a peer's file either says so with its own error.
            let checked =
                together(&self.comm, "read a checkpoint", checked).map_err(
                    |error| match Checkpoint::open(&path) {
                        Err(own @ Error::Unreadable { .. }) => own,
                        _ => error,
                    },
                )?;
            let damage = share(&self.comm, "check a checkpoint", &checked.as_ref().err().cloned())?;
            let found = match damage.into_iter().flatten().next().map_or(checked, Err) {
                Ok(found) => found,
                Err(problem) => {
                    passed_over.push((step, problem));
                    continue;
                }
            };
            self.on_rank_0("set a damaged checkpoint aside", || {
                passed_over.iter().try_for_each(|(step, problem)| {
                    let path = folder::committed(&self.folder, *step);
                    warn(&format!("passing over the damaged checkpoint {}: {problem}", path.display()));
                    folder::set_aside(&self.folder, *step, "damaged").map_err(unwritable(&path))
                })
            })?;
            return Ok(Some(found));
        }
        passed_over.into_iter().next().map_or(Ok(None), |(step, problem)| {
            Err(Error::Damaged { path: folder::committed(&self.folder, step), problem })
        })
    }

    /// Has a thread make ready the memory that the first [`save`](Self::save) copies to, which would otherwise stall
    /// training for its page faults. Call it before training, if the run will save. It is not collective.
    ///
    /// ```
    /// # use zero_partition::{Checkpoints, Config, DType, Job, ParamSpec, Setup};
    /// # let (comm, config, folder) = (Job::new().join()?, Config::default(), tempfile::tempdir()?);
    /// let partition = Setup::new(&comm, &config).partition(vec![ParamSpec::new("w", [10], DType::F32)])?;
    /// let mut checkpoints = Checkpoints::open(&comm, folder.path())?;
    /// checkpoints.reserve(&partition)?;
    /// # anyhow::Ok(())
    /// ```
    ///
    /// # Errors
    /// If no thread can be started. A lack of memory is left for the save to report.
    pub fn reserve(&mut self, partition: &Partition) -> Result<()> {
        let has_none =
            matches!((&self.phase, &self.spare), (Phase::Idle, Task::Done(spare)) if spare.is_empty());
        if has_none && !partition.uses_files() {
            let items = partition.expected_items();
            self.spare = Task::start(&self.folder, move || items.iter().map_while(prefaulted).collect())?;
        }
        Ok(())
    }

    /// Starts saving `partition` as `step-N`, with rank 0's `state`. Call it between steps: gradients are not saved.
    ///
    /// It returns once this rank's state has been copied. State that is offloaded to files is written out first.
    ///
    /// # Errors
    /// If this save or the one before it failed on any rank, as one of weights that are not finite does. Earlier
    /// checkpoints are unharmed, and no partial one is left.
    pub fn save(&mut self, partition: &Partition, state: Value) -> Result<()> {
        self.start(partition, state, None)
    }

    /// As [`save`](Self::save), with bytes of each rank's own too, such as its generator's state or its place in a
    /// stream. They go into that rank's file, and [`Checkpoint::rank_state`] returns them.
    ///
    /// ```
    /// # use zero_partition::{Checkpoints, Config, Error, Job, Setup};
    /// # let (config, folder) = (Config::default(), tempfile::tempdir().unwrap());
    /// Job::new().threads(2, |comm| {
    ///     let partition = Setup::new(&comm, &config).partition(Vec::new())?;
    ///     let mut checkpoints = Checkpoints::open(&comm, folder.path())?;
    ///     checkpoints.save_with(&partition, serde_json::Value::Null, vec![comm.rank() as u8])?;
    ///
    ///     let newest = checkpoints.newest()?.unwrap();
    ///     assert_eq!(newest.rank_state(comm.rank(), comm.size())?, [comm.rank() as u8]);
    ///     assert!(newest.ranks() == 2 && newest.rank_state(comm.rank(), 3).is_err());
    ///     Ok::<_, Error>(())
    /// })?;
    /// # Ok::<(), Error>(())
    /// ```
    ///
    /// # Errors
    /// As for [`save`](Self::save).
    pub fn save_with(&mut self, partition: &Partition, state: Value, rank_state: Vec<u8>) -> Result<()> {
        self.start(partition, state, Some(rank_state))
    }

    fn start(&mut self, partition: &Partition, state: Value, own: Option<Vec<u8>>) -> Result<()> {
        let _span = tracing::debug_span!("checkpoint").entered();
        self.wait()?;
        let manifest = partition.manifest(state)?;
        let items = partition.items(&manifest);
        let (folder, step, rank) = (self.folder.clone(), manifest.steps, self.comm.rank());
        self.on_rank_0("save a checkpoint", || {
            folder::stage(&folder, step).map_err(unwritable(&folder::staging(&folder, step)))
        })?;
        self.keep.up_to = partition.trouble_after();
        // A failure from here on is this rank's alone, and reaches the others with the result of the writing.
        let writer = if partition.uses_files() {
            let written = write(&folder, step, rank, &items, own.as_deref(), |sink| {
                partition.stream_items(&items, sink)
            });
            Task::Done((written, Vec::new()))
        } else {
            let spare = std::mem::replace(&mut self.spare, Task::Done(Vec::new()));
            let snapshot = partition.snapshot(&items, spare.finish());
            let started = snapshot.and_then(|snapshot| {
                Task::start(&self.folder, move || {
                    let feed = |sink: Sink<'_>| {
                        snapshot.iter().enumerate().try_for_each(|(index, copy)| sink(index, copy.host()?))
                    };
                    (write(&folder, step, rank, &items, own.as_deref(), feed), snapshot)
                })
            });
            started.unwrap_or_else(|error| Task::Done((Err(error), Vec::new())))
        };
        self.phase = Phase::Writing(Box::new(manifest), writer);
        if partition.uses_files() { self.wait() } else { Ok(()) }
    }

    /// Moves a save on if all ranks are ready for that, and returns whether none is left in progress. It costs
    /// nothing then, and one small exchange otherwise.
    ///
    /// # Errors
    /// If the save failed on any rank. Earlier checkpoints are unharmed.
    pub fn poll(&mut self) -> Result<bool> {
        let ready = match &self.phase {
            Phase::Idle => return Ok(true),
            Phase::Writing(_, task) => task.is_finished(),
            Phase::Committing(task) => task.is_finished(),
        };
        if !share(&self.comm, "look at a save", &ready)?.contains(&false) {
            self.advance()?;
        }
        Ok(matches!(self.phase, Phase::Idle))
    }

    /// Returns when the last save is committed and durable.
    ///
    /// # Errors
    /// As for [`poll`](Self::poll).
    pub fn wait(&mut self) -> Result<()> {
        while !matches!(self.phase, Phase::Idle) {
            self.advance()?;
        }
        Ok(())
    }

    /// Ends the present phase, waiting for it if need be.
    fn advance(&mut self) -> Result<()> {
        match std::mem::take(&mut self.phase) {
            Phase::Idle => {}
            Phase::Writing(mut manifest, writer) => {
                let ((written, spare), leads) = (writer.finish(), self.comm.rank() == 0);
                self.spare = Task::Done(spare);
                let entered = self.everywhere("write a checkpoint", written, |all| manifest.enter(all));
                if entered.is_err() && leads {
                    folder::abandon(&self.folder);
                }
                entered?;
                let (folder, keep) = (self.folder.clone(), self.keep);
                let commit = move || folder::commit(&folder, &manifest, keep).map_err(unwritable(&folder));
                let task = if leads { Task::start(&self.folder, commit) } else { Ok(Task::Done(Ok(()))) };
                self.phase = Phase::Committing(task.unwrap_or_else(|error| Task::Done(Err(error))));
            }
            Phase::Committing(task) => self.on_rank_0("commit a checkpoint", || task.finish())?,
        }
        Ok(())
    }

    /// What `then` makes, on rank 0, of every rank's value; or on all ranks the first one's failure. Disks may take
    /// any time.
    fn everywhere<T: Serialize + DeserializeOwned, R: Serialize + DeserializeOwned>(
        &self,
        what: &str,
        mine: Result<T>,
        then: impl FnOnce(Vec<T>) -> Result<R>,
    ) -> Result<R> {
        let mine = mine.map_err(|error| error.to_string());
        let outcome = conclude(&self.comm, Call::new(what).patient(), &mine, |all| {
            let all = all.into_iter().enumerate().map(|(rank, theirs)| theirs.map_err(|cause| (rank, cause)));
            then(all.collect::<Result<_, _>>()?).map_err(|error| (0, error.to_string()))
        })?;
        outcome.map_err(|(rank, cause)| Error::Checkpointing { rank, what: what.to_owned(), cause })
    }

    fn on_rank_0<T: Serialize + DeserializeOwned>(
        &self,
        what: &str,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        self.everywhere(what, Ok(()), |_| work())
    }
}

/// A buffer for `item` with every page in memory.
fn prefaulted(item: &Item) -> Option<Buffer> {
    const PAGE: usize = 4096;
    let mut buffer = Device::host().zeros(item.dtype, item.len).ok()?;
    buffer.host_mut().ok()?.bytes().iter_mut().step_by(PAGE).for_each(|byte| *byte = 1);
    Some(buffer)
}

impl Drop for Checkpoints {
    fn drop(&mut self) {
        let finished = match std::mem::take(&mut self.phase) {
            Phase::Idle => Ok(()),
            Phase::Writing(manifest, writer) => {
                let finish =
                    |written| unattended::finish(&self.comm, &self.folder, *manifest, &written, self.keep);
                writer.finish().0.and_then(finish).inspect_err(|_| folder::abandon(&self.folder))
            }
            Phase::Committing(task) => task.finish(),
        };
        if let Err(error) = finished {
            warn(&format!("the last checkpoint is not saved: {error}"));
        }
    }
}
