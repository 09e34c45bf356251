//! Becoming a rank: of a launched job, of a set of threads, or alone.

use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::path::Path;
use std::thread;
use std::time::Duration;

use zero_device::Device;

use crate::origin::{Launched, Origin};
use crate::watch::PANICKED;
use crate::{Comm, Error, Result, shm};

/// What carries data between ranks' host memories. GPUs add a [`CudaTransport`](crate::CudaTransport).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum HostTransport {
    /// Shared memory within each machine, and MPI between machines.
    #[default]
    Auto,
    /// Shared memory alone. A job on several machines is refused.
    Shm,
    /// MPI alone, also within a machine. The job must be started by `mpirun` or `srun`, or have one rank.
    Mpi,
}

/// How to start or join a job.
///
/// This program is four ranks if started by itself, and as many as `mpirun` or `srun` started otherwise:
///
/// ```no_run
/// use std::process::{Command, ExitCode};
/// use zero_comm::{Error, Job};
///
/// fn main() -> Result<ExitCode, Error> {
///     if !Job::is_launched() {
///         let program = std::env::current_exe().expect("the program has a file");
///         return Job::launch(4, || Command::new(&program)).map(ExitCode::from);
///     }
///     let comm = Job::new().join()?;
///     println!("rank {} of {}", comm.rank(), comm.size());
///     Ok(ExitCode::SUCCESS)
/// }
/// ```
#[derive(Clone, Debug)]
pub struct Job {
    pub(crate) timeout: Duration,
    pub(crate) transport: HostTransport,
    pub(crate) largest_message: usize,
}

impl Default for Job {
    fn default() -> Self {
        Self { timeout: Duration::from_secs(1800), transport: HostTransport::Auto, largest_message: 1 << 30 }
    }
}

impl Job {
    /// A job on the CPU, with a timeout of 30 minutes.
    pub fn new() -> Self {
        Self::default()
    }

    /// How long a rank waits for its peers in one call. Time during which it is suspended does not count.
    #[must_use]
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// The transport that [`join`](Self::join) uses.
    #[must_use]
    pub fn transport(mut self, transport: HostTransport) -> Self {
        self.transport = transport;
        self
    }

    /// The most bytes in one MPI message, 1 GiB unless set. More are sent in pieces.
    ///
    /// It is held between 1 and what MPI can count, and the smallest value among the ranks applies.
    ///
    /// ```
    /// let comm = zero_comm::Job::new().largest_message(64 << 20).join()?;
    /// # Ok::<(), zero_comm::Error>(())
    /// ```
    #[must_use]
    pub fn largest_message(mut self, bytes: usize) -> Self {
        self.largest_message = bytes.clamp(1, i32::MAX as usize);
        self
    }

    /// Whether a launcher such as `mpirun`, `srun` or [`launch`](Self::launch) started this process as a rank, so
    /// that it should [`join`](Self::join) and not launch. The shell of `srun --pty` is no launcher.
    pub fn is_launched() -> bool {
        !matches!(Origin::detect(), Ok(Origin::Alone))
    }

    /// Joins the job that this process was started in, or makes a job of one rank.
    ///
    /// Under [`launch`](Self::launch), call it once. Under MPI it is a collective, and each call gives a job of
    /// its own. MPI is initialised if it has not been, and is then finalised when the process exits.
    ///
    /// # Errors
    /// If the launcher's job cannot be reached, if the [transport](Self::transport) cannot serve it, or if it
    /// needs MPI and this build lacks the `mpi` feature. The processes of `torchrun` and `deepspeed` cannot reach
    /// each other, and are refused.
    pub fn join(&self) -> Result<Comm> {
        match (Origin::detect()?, self.transport) {
            (Origin::Launcher { .. }, HostTransport::Mpi) => Err(Error::Join(
                "the MPI transport needs ranks that MPI started; start them with `mpirun -n N` or `srun`"
                    .into(),
            )),
            (Origin::Launcher { control, rank }, _) => self.attach(&control, rank),
            (Origin::Mpi(launched), _) => self.join_mpi(Some(launched)),
            (Origin::Alone, HostTransport::Mpi) => self.join_mpi(None),
            (Origin::Alone, _) => self.attach(&shm::ControlBlock::create(1)?.path(), 0),
        }
    }

    #[cfg(feature = "mpi")]
    fn join_mpi(&self, launched: Option<Launched>) -> Result<Comm> {
        Ok(Comm::new(crate::mpi::join(self, launched)?, self.timeout))
    }

    #[cfg(not(feature = "mpi"))]
    fn join_mpi(&self, launched: Option<Launched>) -> Result<Comm> {
        let why = "this build has no MPI; rebuild it with `--features mpi`";
        let asked = || Error::Join(format!("the MPI transport was asked for, but {why}"));
        Err(launched.map_or_else(asked, |launched| launched.refusal(why)))
    }

    /// Collective: makes a job of the ranks of `communicator`, in a program that initialised MPI itself.
    ///
    /// The job works on a duplicate, so the program's own traffic is unaffected. A rank leaves it when its last
    /// handle is dropped or MPI is finalised, whichever comes first, and waits there for the others to leave too.
    ///
    /// ```no_run
    /// let (universe, _) = mpi::initialize_with_threading(mpi::Threading::Multiple).unwrap();
    /// let comm = zero_comm::Job::new().adopt(&universe.world())?;
    /// comm.barrier("hello")?;
    /// # Ok::<(), zero_comm::Error>(())
    /// ```
    ///
    /// # Errors
    /// If MPI was not initialised with `MPI_THREAD_MULTIPLE`, which the communication thread needs, if it has
    /// been finalised, or if the [transport](Self::transport) cannot serve the job.
    #[cfg(feature = "mpi")]
    pub fn adopt(&self, communicator: &impl mpi::traits::Communicator) -> Result<Comm> {
        Ok(Comm::new(crate::mpi::adopt(self, communicator)?, self.timeout))
    }

    fn attach(&self, path: &Path, rank: usize) -> Result<Comm> {
        Ok(Comm::new(shm::join(path, rank, self.timeout, Device::host())?, self.timeout))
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
        let control = shm::ControlBlock::create(ranks)?;
        let comms = (0..ranks).map(|rank| self.attach(&control.path(), rank)).collect::<Result<Vec<_>>>()?;
        let run = |comm: Comm| {
            let outcome = catch_unwind(AssertUnwindSafe(|| rank(comm.clone())));
            let first = match &outcome {
                Ok(Ok(_)) => false,
                Ok(Err(error)) => comm.abort(error),
                Err(_) => comm.abort(PANICKED),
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
