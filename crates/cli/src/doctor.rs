//! `zero doctor`: checks and times the kernels and transports that a job here would use.

use std::io::{self, Write};

use anyhow::Result;
use zero_partition::{Comm, Job};
use zero_run::Doctor;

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
    // A closed pipe is no fault of the machine's.
    let print = |line: &str| _ = writeln!(io::stdout(), "{line}");
    Ok(Doctor::new(comm, &print).check(args.ranks.job()?, args.ranks.host_transport())?)
}
