//! Becoming a rank: of a launched job, of a set of threads, or alone.

use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::path::Path;
use std::process::Command;
use std::time::Duration;
use std::{env, thread};

use zero_device::Device;

use crate::{Comm, Error, Result, launch, shm};

/// What carries a job's traffic between hosts' memories.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum TransportKind {
    /// Shared memory within each machine, and MPI between machines.
    #[default]
    Auto,
    /// Shared memory alone. A job on several machines is refused.
    Shm,
    /// MPI alone, also within a machine. The job must be started by `mpirun` or `srun`, or have one rank.
    Mpi,
}

/// How to start or join a job.
#[derive(Clone, Debug)]
pub struct Job {
    timeout: Duration,
    transport: TransportKind,
}

impl Default for Job {
    fn default() -> Self {
        Self { timeout: Duration::from_secs(1800), transport: TransportKind::Auto }
    }
}

impl Job {
    /// A job on the CPU, with a timeout of 30 minutes.
    pub fn new() -> Self {
        Self::default()
    }

    /// How long a rank waits for its peers in one call.
    #[must_use]
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// The transport that [`join`](Self::join) uses.
    #[must_use]
    pub fn transport(mut self, transport: TransportKind) -> Self {
        self.transport = transport;
        self
    }

    /// Whether a launcher started this process as a rank, so that it should [`join`](Self::join) and not
    /// [`launch`](Self::launch).
    pub fn is_launched() -> bool {
        env::var_os(launch::JOB_VARIABLE).is_some()
    }

    /// Joins the job that this process was started in, or makes a job of one rank. Call it once.
    ///
    /// # Errors
    /// If the launcher's job cannot be reached.
    pub fn join(&self) -> Result<Comm> {
        if self.transport == TransportKind::Mpi {
            return Err(Error::Join("this build has no MPI; rebuild it with `--features mpi`".into()));
        }
        let Some(path) = env::var_os(launch::JOB_VARIABLE) else {
            return self.seat(&shm::Board::create(1)?.path(), 0);
        };
        let rank = env::var(launch::RANK_VARIABLE).ok().and_then(|rank| rank.parse().ok());
        let unset =
            || Error::Join(format!("{} is set, but not {}", launch::JOB_VARIABLE, launch::RANK_VARIABLE));
        self.seat(Path::new(&path), rank.ok_or_else(unset)?)
    }

    fn seat(&self, path: &Path, rank: usize) -> Result<Comm> {
        shm::join(path, rank, self.timeout, Device::host()).map(Comm::new)
    }

    /// Runs `ranks` processes made by `command`, each of which should [`join`](Self::join), until all have ended.
    ///
    /// Returns the exit status of the rank that failed first and [said so](Comm::abort), or 0. After a failure
    /// the other ranks have a second to end before they are killed. They are also killed if this thread dies.
    ///
    /// # Errors
    /// If a process cannot be started, or if the first failure is a rank that ended without saying why.
    pub fn launch(ranks: usize, command: impl FnMut() -> Command) -> Result<u8> {
        launch::run(ranks, command)
    }

    /// Runs `rank` on `ranks` threads of this process, and returns their results in rank order.
    ///
    /// # Errors
    /// The error of the rank that failed first, which ends the others. A panic does too, and is resumed here.
    pub fn threads<T, E>(&self, ranks: usize, rank: impl Fn(Comm) -> Result<T, E> + Sync) -> Result<Vec<T>, E>
    where
        T: Send,
        E: Send + Display + From<Error>,
    {
        let board = shm::Board::create(ranks)?;
        let comms = (0..ranks).map(|rank| self.seat(&board.path(), rank)).collect::<Result<Vec<_>>>()?;
        let run = |comm: Comm| {
            let outcome = catch_unwind(AssertUnwindSafe(|| rank(comm.clone())));
            let first = match &outcome {
                Ok(Ok(_)) => false,
                Ok(Err(error)) => comm.abort(error),
                Err(_) => comm.abort("it panicked"),
            };
            (first, outcome)
        };
        let mut outcomes: Vec<_> = thread::scope(|scope| {
            let threads: Vec<_> = comms.into_iter().map(|comm| scope.spawn(|| run(comm))).collect();
            threads
                .into_iter()
                .map(|thread| thread.join().unwrap_or_else(|panic| resume_unwind(panic)))
                .collect()
        });
        // A stable sort: with no failure, the results stay in rank order.
        outcomes.sort_by_key(|(first, outcome)| (outcome.is_ok(), !first));
        outcomes
            .into_iter()
            .map(|(_, outcome)| outcome.unwrap_or_else(|panic| resume_unwind(panic)))
            .collect()
    }
}
