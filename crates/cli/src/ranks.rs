//! Starting a command's ranks, or joining the job that a launcher started, and ending it with one message.

use std::num::NonZeroUsize;
use std::process::{Command, ExitCode};
use std::time::Duration;
use std::{env, thread};

use anyhow::{Context, Result};
use clap::ValueEnum;
use zero_partition::comm::{self, Comm, CudaOptions, CudaTransport, HostTransport, Job};
use zero_run::{limits, restart};

use crate::report;
use crate::status::{self, bad_input, refuse};

/// The flags that say where a command runs.
#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Ranks")]
pub struct Ranks {
    /// Processes to start on this machine; under mpirun or srun, leave it out [default: 1]
    #[arg(long, value_name = "N")]
    ranks: Option<NonZeroUsize>,
    /// Threads of each rank [default: its share of the cores that it may use]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=4096))]
    threads: Option<u16>,
    /// Where the ranks compute
    #[arg(long, value_enum, default_value_t = Device::Cpu)]
    device: Device,
    /// Let several ranks use one GPU, which is slower than one rank
    #[arg(long)]
    share_gpus: bool,
    /// What carries the ranks' traffic [default: nccl between GPUs; else shm in a machine, mpi between them]
    #[arg(long, value_enum)]
    transport: Option<Transport>,
    /// How long a rank waits for the others before it ends the job
    #[arg(long, value_name = "SECONDS", default_value = "1800", value_parser = seconds)]
    timeout: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Device {
    Cpu,
    Cuda,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Transport {
    Shm,
    Mpi,
    Nccl,
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (0.001..=1e9).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("give a number of seconds from 0.001 to 1e9")
}

impl Ranks {
    /// Runs `rank` on every rank. Only the first error of the job is printed, and it decides the exit status.
    pub fn run(&self, rank: impl FnOnce(&Comm) -> Result<()>) -> ExitCode {
        self.run_restarting(0, rank)
    }

    /// The same, for a command that listens for signals and can go on after losing a rank.
    pub fn run_restarting(&self, restarts: u32, rank: impl FnOnce(&Comm) -> Result<()>) -> ExitCode {
        let outcome = self.job().and_then(|job| match self.ranks.map_or(1, NonZeroUsize::get) {
            ranks if (ranks > 1 || restarts > 0) && !Job::is_launched() => self.launch(ranks, restarts),
            _ => {
                let comm = job.join().map_err(unusable)?;
                let _membership = limits::Membership::of(&comm);
                match self.prepare(&comm, restarts).and_then(|comm| rank(&comm)).map_err(status::explain) {
                    Ok(()) => Ok(0),
                    Err(error) if status::of(&error) == Job::STOPPED => {
                        (comm.rank() == 0).then(|| tracing::info!("{error}"));
                        Ok(Job::STOPPED)
                    }
                    Err(error) if comm.abort(&error) => Err(error),
                    Err(error) => Ok(status::of(&error)),
                }
            }
        });
        report::exit(outcome)
    }

    pub fn job(&self) -> Result<Job> {
        if self.device == Device::Cpu && self.transport == Some(Transport::Nccl) {
            refuse!("NCCL connects GPUs; add --device cuda, or use --transport shm or mpi");
        }
        Ok(Job::new().timeout(self.timeout).transport(self.host_transport()))
    }

    pub fn host_transport(&self) -> HostTransport {
        match self.transport {
            Some(Transport::Shm) => HostTransport::Shm,
            Some(Transport::Mpi) => HostTransport::Mpi,
            _ => HostTransport::Auto,
        }
    }

    /// Runs this same command line `ranks` times.
    fn launch(&self, ranks: usize, restarts: u32) -> Result<u8> {
        if self.transport == Some(Transport::Mpi) {
            refuse!(
                "--transport mpi needs ranks that mpirun or srun started; use `mpirun -n {ranks}` in place of --ranks"
            );
        }
        let program = env::current_exe().context("cannot find this program's file")?;
        let threads = self.threads(ranks).to_string();
        let command = || {
            let mut command = Command::new(&program);
            command
                .args(env::args_os().skip(1))
                .env("RAYON_NUM_THREADS", &threads)
                .env("CANDLE_NUM_THREADS", &threads);
            command
        };
        restart::launch(ranks, restarts, command).map_err(|error| match error {
            zero_run::Error::Partition(zero_partition::Error::Comm(error)) => unusable(error),
            _ => error.into(),
        })
    }

    /// Collective: starts the rank's threads, and moves it to its device.
    fn prepare(&self, comm: &Comm, restarts: u32) -> Result<Comm> {
        if let Some(ranks) = self.ranks.filter(|ranks| ranks.get() != comm.size()) {
            refuse!("--ranks is {ranks}, but the launcher started {} ranks; leave --ranks out", comm.size());
        }
        if restarts > 0 && !restart::is_possible() {
            refuse!(
                "--restarts cannot replace ranks that mpirun or srun started; leave it out, and run the launcher in \
                 a loop with --resume, as docs/launching.md shows"
            );
        }
        let pool =
            rayon::ThreadPoolBuilder::new().num_threads(self.threads.map_or(comm.cores(), usize::from));
        pool.build_global().context("cannot start the rank's threads")?;
        if self.device == Device::Cpu {
            return Ok(comm.clone());
        }
        let between_gpus = match self.transport {
            None => CudaTransport::Auto,
            Some(Transport::Nccl) => CudaTransport::Nccl,
            Some(Transport::Shm | Transport::Mpi) => CudaTransport::Staged,
        };
        let options = CudaOptions::new().transport(between_gpus).share_gpus(self.share_gpus);
        comm.on_cuda(&options).map_err(unusable)
    }

    fn threads(&self, local_ranks: usize) -> usize {
        let share = || thread::available_parallelism().map_or(1, |cores| (cores.get() / local_ranks).max(1));
        self.threads.map_or_else(share, usize::from)
    }
}

/// Marks the errors that say a job cannot be had as it was asked for.
fn unusable(error: comm::Error) -> anyhow::Error {
    use comm::Error::{Device, Join, NoNccl, RankCount, SharedGpu};
    match error {
        RankCount { .. } | Join(_) | SharedGpu { .. } | NoNccl { .. } | Device(_) => bad_input(error),
        _ => error.into(),
    }
}
