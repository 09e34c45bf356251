//! `zero doctor`: checks and times the kernels and transports that a job here would use.

#[cfg(feature = "cuda")]
mod cuda;
mod kernels;
mod transports;

use std::io::{self, Write};
use std::time::Instant;

use anyhow::Result;
use zero_partition::comm::{self, HostTransport};
use zero_partition::{Comm, Job};

use crate::ranks::Ranks;

#[derive(Debug, clap::Args)]
#[command(mut_arg("ranks", two_by_default))]
pub struct Args {
    #[command(flatten)]
    pub ranks: Ranks,
}

/// One rank would have nobody to talk to. On a GPU, which may be the only one, it starts a pair of its own.
fn two_by_default(ranks: clap::Arg) -> clap::Arg {
    let ranks = ranks.help("Processes to start on this machine; under mpirun or srun, leave it out");
    if Job::is_launched() { ranks } else { ranks.default_value("2").default_value_if("device", "cuda", "1") }
}

/// Collective.
pub fn run(args: &Args, comm: &Comm) -> Result<()> {
    let machines = comm.exchange("count machines", &[(comm.local_rank() == 0).into()])?.concat();
    let machines = machines.into_iter().filter(|&first| first == 1).count();
    say(comm, format!("ranks: {}, machines: {machines}", comm.size()));
    match comm.device() {
        #[cfg(feature = "cuda")]
        device if !device.is_host() => cuda::check(comm)?,
        _ => check_cpus(args, comm, machines)?,
    }
    say(comm, "\nall results are right");
    Ok(())
}

fn check_cpus(args: &Args, comm: &Comm, machines: usize) -> Result<()> {
    kernels::check(comm)?;

    let (job, transport) = (args.ranks.job()?, args.ranks.host_transport());
    let name = match (transport, machines) {
        (HostTransport::Mpi, _) => "MPI",
        (_, 1) => "shared memory",
        _ => "shared memory within machines, MPI between them",
    };
    transports::check(comm, name, transports::ELEMENTS)?;
    if transport == HostTransport::Auto && comm.size() > 1 {
        match job.transport(HostTransport::Mpi).join() {
            Ok(plain) => transports::check(&plain, "MPI", transports::ELEMENTS)
                .inspect_err(|error| _ = plain.abort(error))?,
            // Under our own launcher every rank is refused alike, at once.
            Err(comm::Error::Join(why)) if machines == 1 => {
                say(comm, format!("\ntransport: MPI\n  not checked: {why}"))
            }
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}

/// Prints a line of the report, once for the job.
fn say(comm: &Comm, line: impl std::fmt::Display) {
    if comm.rank() == 0 {
        // A closed pipe is no fault of the machine's.
        let _ = writeln!(io::stdout(), "{line}");
    }
}

/// Collective: the seconds that `work` takes while all ranks do it: the median of `runs`, on the slowest rank.
fn seconds(comm: &Comm, runs: usize, mut work: impl FnMut() -> Result<()>) -> Result<f64> {
    let time = |_| {
        comm.barrier("time")?;
        let start = Instant::now();
        work()?;
        comm.device().synchronize()?;
        Ok(start.elapsed().as_secs_f64())
    };
    // The first run finds memory and makes connections.
    let mut times = (0..=runs).map(time).collect::<Result<Vec<_>>>()?.split_off(1);
    times.sort_by(f64::total_cmp);
    let medians = comm.exchange("compare times", &times[runs / 2].to_le_bytes())?.concat();
    Ok(medians.as_chunks().0.iter().map(|&median| f64::from_le_bytes(median)).fold(0.0, f64::max))
}

fn gigabytes_a_second(bytes: usize, seconds: f64) -> String {
    format!("{:7.2} GB/s", bytes as f64 / seconds / 1e9)
}
