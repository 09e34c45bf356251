//! Open MPI jobs on this machine: over loopback, or on hosts that are network namespaces with no way out.

#[path = "machine.rs"]
pub mod machine;

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use tempfile::TempDir;

const SUBNET: &str = "10.77.0";
/// A job that takes this long has hung.
const HUNG: Duration = Duration::from_secs(90);

/// `mpirun` with its traffic held to `interface`, and its files to `scratch`.
fn configure(mpirun: &mut Command, scratch: &Path, interface: &str, settings: &[(&str, &str)]) {
    mpirun.args(["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]).env("TMPDIR", scratch);
    let pinned = [("pml", "ob1"), ("btl_tcp_if_include", interface), ("oob_tcp_if_include", interface)];
    for (name, value) in pinned.iter().chain(settings) {
        mpirun.args(["--mca", name, value]);
    }
    mpirun.args(["--mca", "btl_vader_backing_directory"]).arg(scratch);
}

/// The `mpirun` of `ranks` ranks on this machine. Add the program and its arguments.
pub fn mpirun(ranks: usize, scratch: &Path) -> Command {
    let mut mpirun = Command::new("mpirun");
    configure(&mut mpirun, scratch, "lo", &[("plm", "isolated"), ("btl", "self,vader")]);
    mpirun.args(["-n", &ranks.to_string()]);
    mpirun
}

/// Hosts on a bridge in the first of them. Each lasts as long as a `cat` that reads from this process.
pub struct Hosts {
    keepers: Vec<Child>,
    ranks: Vec<usize>,
    folder: TempDir,
}

impl Hosts {
    /// A host for each of `ranks`, or `None`, with the skip reported, where the kernel gives no such namespaces.
    pub fn new(ranks: &[usize]) -> Option<Self> {
        let devices = "ip link add name a type bridge && ip link add name b type veth peer name c";
        machine::can_unshare(&["--net", "--uts"], devices).then_some(())?;
        let mut hosts = Self { keepers: Vec::new(), ranks: ranks.to_vec(), folder: TempDir::new().unwrap() };
        let skip = |why| machine::not_set_up(format_args!("cannot make the hosts: {why}"));
        hosts.build().map_err(skip).ok().map(|()| hosts)
    }

    fn build(&mut self) -> Result<(), String> {
        let mut agent = String::from("#!/bin/sh\nhost=$1; shift\ncase $host in\n");
        for host in 0..self.ranks.len() {
            let mut unshare = if host == 0 { Command::new("unshare") } else { self.enter(0, "unshare") };
            unshare.args((host == 0).then_some("--map-root-user")).args(["--net", "--uts", "cat"]);
            let keeper = unshare.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
            let keeper = self.keepers.push_mut(keeper.map_err(|error| format!("unshare: {error}"))?);
            let echo = keeper.stdin.as_mut().unwrap().write_all(b"?");
            echo.and_then(|()| keeper.stdout.as_mut().unwrap().read_exact(&mut [0]))
                .map_err(|_| "unshare was refused")?;

            let (pid, address) = (keeper.id(), format!("{SUBNET}.{}", host + 1));
            if host == 0 {
                self.shell(0, "ip link add name eth0 type bridge")?;
            } else {
                let pair = format!("ip link add name to{host} type veth peer name eth0 netns {pid}");
                self.shell(0, &format!("{pair} && ip link set to{host} master eth0 up"))?;
            }
            let up = format!("ip addr add {address}/24 dev eth0 && ip link set eth0 up && ip link set lo up");
            self.shell(host, &format!("{up} && hostname host{host}"))?;
            agent += &format!("{address}) exec nsenter --target {pid} --net --uts sh -c \"$*\";;\n");
        }
        let path = self.folder.path().join("agent");
        fs::write(&path, agent + "esac\nexit 1\n").map_err(|error| error.to_string())?;
        fs::set_permissions(&path, fs::Permissions::from_mode(0o700)).map_err(|error| error.to_string())
    }

    fn enter(&self, host: usize, program: &str) -> Command {
        let mut nsenter = Command::new("nsenter");
        nsenter.args(["--target", &self.keepers[host].id().to_string()]);
        nsenter.args(["--user", "--preserve-credentials", "--net", "--uts", program]);
        nsenter
    }

    /// Runs `script` on one host.
    pub fn shell(&self, host: usize, script: &str) -> Result<(), String> {
        let output =
            self.enter(host, "sh").args(["-c", &format!("PATH=$PATH:/usr/sbin:/sbin; {script}")]).output();
        let output = output.map_err(|error| format!("nsenter: {error}"))?;
        let complaint = || format!("{script}: {}", String::from_utf8_lossy(&output.stderr).trim());
        output.status.success().then_some(()).ok_or_else(complaint)
    }

    /// The `mpirun` of all these hosts' ranks, over TCP. Add the program and its arguments.
    pub fn mpirun(&self, scratch: &Path) -> Command {
        let mut mpirun = self.enter(0, "mpirun");
        let agent = self.folder.path().join("agent");
        let settings = [
            ("plm", "rsh"),
            ("plm_rsh_agent", agent.to_str().unwrap()),
            ("plm_rsh_no_tree_spawn", "1"),
            ("btl", "self,tcp"),
            // Hosts that are really one machine would otherwise race for one address to map its topology at.
            ("rtc", "^hwloc"),
        ];
        configure(&mut mpirun, scratch, &format!("{SUBNET}.0/24"), &settings);
        let slots =
            self.ranks.iter().enumerate().map(|(host, ranks)| format!("{SUBNET}.{}:{ranks}", host + 1));
        let ranks: usize = self.ranks.iter().sum();
        mpirun.args(["--host", &slots.collect::<Vec<_>>().join(","), "-n", &ranks.to_string()]);
        mpirun
    }
}

impl Drop for Hosts {
    fn drop(&mut self) {
        // `wait` closes the keeper's input.
        self.keepers.iter_mut().for_each(|keeper| drop(keeper.wait()));
    }
}

/// On one of the [`Hosts`], the bytes that have come in from the others.
#[cfg(feature = "mpi")]
pub fn bytes_received() -> Option<f64> {
    let table = fs::read_to_string("/proc/self/net/dev").ok()?;
    table.lines().find_map(|line| line.trim().strip_prefix("eth0:"))?.split_whitespace().next()?.parse().ok()
}

/// A job's launcher, with its output going to a file.
pub struct Running {
    pub launcher: Child,
    log: tempfile::NamedTempFile,
    hung: Duration,
    /// This test program, which each of its jobs locks.
    _program: File,
}

impl Running {
    pub fn start(command: &mut Command) -> Self {
        Self::spawn(command, File::lock_shared, HUNG)
    }

    /// For a job of so many ranks that it would starve this program's others: it runs between them.
    pub fn start_alone(command: &mut Command) -> Self {
        Self::spawn(command, File::lock, 10 * HUNG)
    }

    fn spawn(command: &mut Command, lock: fn(&File) -> std::io::Result<()>, hung: Duration) -> Self {
        let program = File::open(std::env::current_exe().unwrap()).unwrap();
        lock(&program).unwrap();
        let log = tempfile::NamedTempFile::new().unwrap();
        let append = || File::options().append(true).open(log.path()).unwrap();
        let launcher = command.stdin(Stdio::null()).stdout(append()).stderr(append()).spawn();
        let launcher = launcher.unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
        Self { launcher, log, hung, _program: program }
    }

    /// Standard output and error so far.
    pub fn output(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.log.path()).unwrap()).into_owned()
    }

    /// Waits until `done`, and panics if the job seems to hang.
    pub fn until(&mut self, mut done: impl FnMut(&mut Self) -> bool) {
        let start = Instant::now();
        while !done(self) {
            assert!(start.elapsed() < self.hung, "the job hangs:\n{}", self.output());
            thread::sleep(Duration::from_millis(5));
        }
    }

    /// The launcher's status, and the job's output.
    pub fn finish(&mut self) -> (ExitStatus, String) {
        self.until(|job| job.launcher.try_wait().unwrap().is_some());
        (self.launcher.wait().unwrap(), self.output())
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        // A launcher that is still here belongs to a failed test. Unlike `kill`, this lets it end its ranks.
        if let Ok(None) = self.launcher.try_wait() {
            let pid = rustix::process::Pid::from_child(&self.launcher);
            let _ = rustix::process::kill_process(pid, rustix::process::Signal::TERM);
            thread::sleep(Duration::from_secs(3));
            let _ = self.launcher.kill().and_then(|()| self.launcher.wait());
        }
    }
}
