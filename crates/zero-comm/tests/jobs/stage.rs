//! Tests that are their own ranks: each starts this binary again to run only itself, with a case to run.

use std::io::Write;
use std::process::{Command, ExitStatus, exit};
use std::time::Duration;
use std::{env, fs, thread};

use tempfile::TempDir;
use zero_comm::{Comm, Error, HostTransport, Job};

use crate::cluster::{Hosts, Running, mpirun};

pub const CASE: &str = "ZERO_TEST_CASE";
const PLAIN: &str = "ZERO_TEST_PLAIN_MPI";
const LAUNCH: &str = "ZERO_TEST_LAUNCH";

/// How a job's ranks are started.
#[derive(Clone, Copy, Debug)]
pub enum Start {
    Launcher(usize),
    Mpirun(usize, HostTransport),
    /// The ranks on each host.
    Hosts(&'static [usize], HostTransport),
}

/// One line in one write, so that those of several ranks do not mix.
pub fn say(line: impl std::fmt::Display) {
    // A rank whose launcher was killed has nowhere to write.
    let _ = std::io::stderr().write_all(format!("{line}\n").as_bytes());
}

/// In a rank, its case and its job. In a launcher, runs the ranks and exits. In the test itself, `None`.
pub fn role() -> Option<(String, Job)> {
    let case = env::var(CASE).ok()?;
    if let Some(ranks) = env::var(LAUNCH).ok().filter(|_| !Job::is_launched()) {
        let rank = || {
            let mut command = Command::new(env::current_exe().unwrap());
            command.args(env::args().skip(1));
            command
        };
        let status = Job::launch(ranks.parse().unwrap(), rank);
        exit(status.inspect_err(|error| say(format!("error: {error}"))).unwrap_or(1).into());
    }
    say(format!("pid {}", std::process::id()));
    let transport = if env::var_os(PLAIN).is_some() { HostTransport::Mpi } else { HostTransport::Auto };
    Some((case, Job::new().timeout(Duration::from_secs(60)).transport(transport)))
}

/// Joins, runs `body` and exits as a program would: 2 for bad input, which `Error::InFlight` stands for.
pub fn play(job: Job, body: impl FnOnce(&Comm) -> Result<(), Error>) -> ! {
    let comm = job.join().unwrap_or_else(|error| {
        say(format!("error: {error}"));
        exit(2)
    });
    let Err(error) = body(&comm) else { exit(0) };
    if !comm.abort(&error) {
        exit(1);
    }
    // The job's status must be this rank's even if it is the last to exit.
    thread::sleep(Duration::from_millis(200));
    say(format!("error: {error}"));
    exit(if matches!(error, Error::InFlight) { 2 } else { 1 })
}

/// A started job.
pub struct TestJob {
    pub running: Running,
    pub start: Start,
    scratch: TempDir,
    _hosts: Option<Hosts>,
}

impl TestJob {
    /// Starts the calling test on `case`. `None` if this build or this machine cannot start jobs that way.
    pub fn start(start: Start, case: &str) -> Option<Self> {
        let (scratch, program) = (TempDir::new().unwrap(), env::current_exe().unwrap());
        let (mut command, transport, hosts) = match start {
            Start::Launcher(_) => (Command::new(&program), HostTransport::Auto, None),
            _ if !cfg!(feature = "mpi") => return None,
            Start::Mpirun(ranks, transport) => (mpirun(ranks, scratch.path()), transport, None),
            Start::Hosts(ranks, transport) => {
                let hosts = Hosts::new(ranks)?;
                (hosts.mpirun(scratch.path()), transport, Some(hosts))
            }
        };
        match start {
            Start::Launcher(ranks) => command.env(LAUNCH, ranks.to_string()),
            _ => command.arg(program),
        };
        command
            .args(this_test())
            .env(CASE, case)
            .envs((transport == HostTransport::Mpi).then_some((PLAIN, "1")));
        let run = if matches!(start, Start::Mpirun(32.., _)) { Running::start_alone } else { Running::start };
        Some(Self { running: run(&mut command), start, scratch, _hosts: hosts })
    }

    /// Waits for the launcher, and for every rank to be gone.
    pub fn end(&mut self) -> (ExitStatus, String) {
        let (status, output) = self.running.finish();
        let alive = |pid: &str| {
            fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
        };
        let pids: Vec<_> = output.lines().filter_map(|line| Some(line.rsplit_once("pid ")?.1)).collect();
        assert!(!pids.is_empty(), "{:?} started no rank:\n{output}", self.start);
        self.running.until(|_| !pids.iter().any(|pid| alive(pid)));
        (status, self.running.output())
    }

    /// The same, and that no file is left.
    pub fn finish(mut self) -> (ExitStatus, String) {
        let (status, output) = self.end();
        let scratch = self.scratch.path();
        self.running.until(|_| fs::read_dir(scratch).unwrap().next().is_none());
        (status, format!("{:?} ended with {status}:\n{output}", self.start))
    }
}

/// The arguments with which this binary runs only the calling test.
pub fn this_test() -> [String; 4] {
    ["--exact", thread::current().name().unwrap(), "--nocapture", "--quiet"].map(String::from)
}

/// Runs the calling test's ranks, which must all succeed.
pub fn succeeds(start: Start, case: &str) {
    if let Some((status, output)) = TestJob::start(start, case).map(TestJob::finish) {
        assert!(status.success(), "{output}");
    }
}
