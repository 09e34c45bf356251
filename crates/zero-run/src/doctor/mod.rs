//! Checking and timing the kernels and transports that a job here would use.

#[cfg(feature = "cuda")]
mod cuda;
mod kernels;
mod report;
mod transports;

use std::fmt;

use zero_partition::comm::{self, HostTransport};
use zero_partition::{Comm, Job};

use self::report::Report;
use crate::error::Result;

/// Checks a machine before a run: each kernel against its scalar twin, each transport against the conformance suite
/// and, on GPUs, a short training run against the CPU's. It reports their speeds as it goes.
///
/// ```no_run
/// use zero_partition::Job;
/// use zero_partition::comm::HostTransport;
///
/// let comm = Job::new().join()?;
/// zero_run::Doctor::new(&comm, &|line| println!("{line}")).check(Job::new(), HostTransport::Auto)?;
/// # Ok::<(), zero_run::Error>(())
/// ```
pub struct Doctor<'a>(Report<'a>);

impl fmt::Debug for Doctor<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Doctor").finish_non_exhaustive()
    }
}

impl<'a> Doctor<'a> {
    /// Rank 0 gives each line of the report to `print`.
    pub fn new(comm: &'a Comm, print: &'a dyn Fn(&str)) -> Self {
        Self(Report { comm, print })
    }

    /// Collective: checks the ranks' device. They joined `job` over `transport`; if that is `Auto`, CPU ranks join it
    /// again to check plain MPI too.
    ///
    /// # Errors
    /// [`Error::WrongResult`](crate::Error::WrongResult), or the failure of the device or the transport.
    pub fn check(&self, job: Job, transport: HostTransport) -> Result<()> {
        let (report, comm) = (self.0, self.0.comm);
        let machines = comm.exchange("count machines", &[(comm.local_rank() == 0).into()])?.concat();
        let machines = machines.into_iter().filter(|&first| first == 1).count();
        report.line(format!("ranks: {}, machines: {machines}", comm.size()));
        #[cfg(feature = "cuda")]
        if let Some(gpu) = comm.device().gpu() {
            cuda::check(report, gpu)?;
        }
        if comm.device().is_host() {
            check_cpus(report, job, transport, machines)?;
        }
        report.line("\nall results are right");
        Ok(())
    }
}

fn check_cpus(report: Report<'_>, job: Job, transport: HostTransport, machines: usize) -> Result<()> {
    kernels::check(report)?;

    let name = match (transport, machines) {
        (HostTransport::Mpi, _) => "MPI",
        (_, 1) => "shared memory",
        _ => "shared memory within machines, MPI between them",
    };
    transports::check(report, name, transports::ELEMENTS)?;
    if transport == HostTransport::Auto && report.comm.size() > 1 {
        match job.transport(HostTransport::Mpi).join() {
            Ok(plain) => transports::check(Report { comm: &plain, ..report }, "MPI", transports::ELEMENTS)
                .inspect_err(|error| _ = plain.abort(error))?,
            // Under our own launcher every rank is refused alike, at once.
            Err(comm::Error::Join(why)) if machines == 1 => {
                report.line(format!("\ntransport: MPI\n  not checked: {why}"));
            }
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}
