//! Checkpoints that resume on any layout.
//!
//! A save has three phases. Each rank *snapshots* its state, which is all that training waits for. A thread on
//! each rank *writes* it to a staging folder. When a collective finds that all have, a thread on rank 0 *commits*:
//! it adds the manifest and renames the folder.

mod fingerprint;
mod folder;
pub(crate) mod manifest;
mod read;
mod write;

use std::fs;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::thread::{self, JoinHandle};

pub(crate) use fingerprint::fingerprint;
use manifest::Manifest;
pub use read::Checkpoint;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use write::Written;
pub(crate) use write::{Item, Sink};
use zero_comm::Call;

use crate::agreement::share;
use crate::{Buffer, Comm, Error, Partition, Result};

/// The folder of a run's checkpoints: saves them in the background, prunes them, and finds the one to resume.
///
/// Every method is collective. Call [`poll`](Self::poll) after each step, and [`wait`](Self::wait) at the end:
/// a save is committed only by one of those, or by the next save.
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
    keep: usize,
    phase: Phase,
    /// The last snapshot's memory. Fresh pages would cost more than the copy into them.
    spare: Vec<Buffer>,
}

#[derive(Debug, Default)]
enum Phase {
    #[default]
    Idle,
    Writing(Box<Manifest>, JoinHandle<(Result<Written>, Vec<Buffer>)>),
    /// The thread is rank 0's.
    Committing(Option<JoinHandle<Result<()>>>),
}

fn unwritable(path: &Path) -> impl FnOnce(std::io::Error) -> Error {
    |cause| Error::Save { path: path.to_owned(), cause }
}

fn join<T>(thread: JoinHandle<T>) -> T {
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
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
            keep: 2,
            phase: Phase::Idle,
            spare: Vec::new(),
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
        let seen = share(
            comm,
            "look for rank 0's folder",
            &name.is_some_and(|name| this.folder.join(name).exists()),
        )?;
        match seen.iter().position(|seen| !seen) {
            Some(rank) => Err(Error::FolderNotShared { rank, path: this.folder.clone() }),
            None => Ok(this),
        }
    }

    /// How many checkpoints to keep. Older ones are removed after a newer one has been committed.
    #[must_use]
    pub fn keep(mut self, count: NonZeroUsize) -> Self {
        self.keep = count.get();
        self
    }

    /// The newest checkpoint that is whole, or `None` if there is none at all. The ranks share the reading of all
    /// its data. A damaged one is passed over with a warning, and renamed so that it does not count as kept.
    ///
    /// # Errors
    /// If there are only damaged ones, or the newest has a newer format than this version reads.
    pub fn newest(&mut self) -> Result<Option<Checkpoint>> {
        self.wait()?;
        let mut passed_over = Vec::new();
        for step in self.on_rank_0("list the checkpoints", || {
            folder::steps(&self.folder).map_err(unwritable(&self.folder))
        })? {
            let path = folder::committed(&self.folder, step);
            let checked = Checkpoint::open(&path)
                .and_then(|found| found.verify_share(self.comm.rank(), self.comm.size()).map(|()| found));
            let damage =
                if let Err(Error::Damaged { problem, .. }) = &checked { Some(problem.clone()) } else { None };
            if let Some(problem) = share(&self.comm, Call::new("check a checkpoint").patient(), &damage)?
                .into_iter()
                .flatten()
                .next()
            {
                passed_over.push((step, problem));
                continue;
            }
            let found = checked?;
            self.on_rank_0("set a damaged checkpoint aside", || {
                passed_over.iter().try_for_each(|(step, problem)| {
                    let path = folder::committed(&self.folder, *step);
                    tracing::warn!("passing over the damaged checkpoint {}: {problem}", path.display());
                    folder::set_aside(&self.folder, *step, "damaged").map_err(unwritable(&path))
                })
            })?;
            return Ok(Some(found));
        }
        passed_over.into_iter().next().map_or(Ok(None), |(step, problem)| {
            Err(Error::Damaged { path: folder::committed(&self.folder, step), problem })
        })
    }

    /// Starts saving `partition` as `step-N`, with rank 0's `state`. Call it between steps: gradients are not saved.
    ///
    /// It returns once this rank's state has been copied. State that is offloaded to files is written out first.
    ///
    /// # Errors
    /// If this save or the one before it failed on any rank. Earlier checkpoints are unharmed.
    pub fn save(&mut self, partition: &Partition, state: Value) -> Result<()> {
        let _span = tracing::debug_span!("checkpoint").entered();
        self.wait()?;
        let (staging, rank) = (folder::staging(&self.folder, partition.steps()), self.comm.rank());
        self.on_rank_0("save a checkpoint", || {
            folder::sweep(&self.folder).and_then(|()| fs::create_dir(&staging)).map_err(unwritable(&staging))
        })?;
        let (manifest, items) = (partition.manifest(state)?, partition.items());
        let writer = thread::Builder::new().name("zero-checkpoint".into());
        let thread = if partition.uses_files() {
            let written = write::write(&staging, rank, &items, |sink| partition.stream_items(&items, sink));
            writer.spawn(|| (written, Vec::new()))
        } else {
            let snapshot = partition.snapshot(&items, std::mem::take(&mut self.spare))?;
            writer.spawn(move || {
                let feed = |sink: Sink<'_>| {
                    snapshot.iter().enumerate().try_for_each(|(index, copy)| sink(index, copy.host()?))
                };
                (write::write(&staging, rank, &items, feed), snapshot)
            })
        };
        self.phase = Phase::Writing(Box::new(manifest), thread.map_err(unwritable(&self.folder))?);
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
            Phase::Writing(_, thread) => thread.is_finished(),
            Phase::Committing(thread) => thread.iter().all(JoinHandle::is_finished),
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
            Phase::Writing(mut manifest, thread) => {
                let written;
                (written, self.spare) = join(thread);
                let all = self.everywhere("write a checkpoint", written).inspect_err(|_| {
                    // A full disk needs the space back. If this fails too, the next save tries again.
                    let _ = (self.comm.rank() == 0).then(|| folder::sweep(&self.folder));
                })?;
                for Written { file, chunks } in all {
                    manifest.files.extend([file]);
                    for (param, field, chunk) in chunks {
                        manifest.params[param].fields.entry(field).or_default().push(chunk);
                    }
                }
                // What cannot be loaded must not push out what can.
                manifest.check().map_err(|problem| Error::Checkpointing {
                    rank: 0,
                    what: "commit a checkpoint".into(),
                    cause: format!(
                        "its {problem} (edit a weight on all ranks, and give optimizer states distinct names)"
                    ),
                })?;
                let (folder, keep) = (self.folder.clone(), self.keep);
                let commit = move || folder::commit(&folder, &manifest, keep).map_err(unwritable(&folder));
                let thread = (self.comm.rank() == 0).then(|| thread::Builder::new().spawn(commit));
                self.phase = Phase::Committing(thread.transpose().map_err(unwritable(&self.folder))?);
            }
            Phase::Committing(thread) => {
                drop(self.everywhere("commit a checkpoint", thread.map_or(Ok(()), join))?)
            }
        }
        Ok(())
    }

    /// Every rank's value, or on all of them the first rank's failure. Disks may take any time.
    fn everywhere<T: Serialize + DeserializeOwned>(&self, what: &str, mine: Result<T>) -> Result<Vec<T>> {
        let all = share(&self.comm, Call::new(what).patient(), &mine.map_err(|error| error.to_string()))?;
        let failed = |rank, cause| Error::Checkpointing { rank, what: what.to_owned(), cause };
        all.into_iter()
            .enumerate()
            .map(|(rank, theirs)| theirs.map_err(|cause| failed(rank, cause)))
            .collect()
    }

    fn on_rank_0<T: Default + Serialize + DeserializeOwned>(
        &self,
        what: &str,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        Ok(self
            .everywhere(what, if self.comm.rank() == 0 { work() } else { Ok(T::default()) })?
            .swap_remove(0))
    }
}

/// A commit is collective, so it cannot happen here: the other ranks may be gone.
impl Drop for Checkpoints {
    fn drop(&mut self) {
        match std::mem::take(&mut self.phase) {
            Phase::Writing(manifest, _) if self.comm.rank() == 0 => {
                tracing::warn!(
                    "step {} is not saved: the run ended before it waited for the save",
                    manifest.steps
                );
            }
            Phase::Committing(Some(thread)) => {
                if let Ok(Err(error)) = thread.join() {
                    tracing::warn!("the last checkpoint is not saved: {error}");
                }
            }
            _ => {}
        }
    }
}
