//! Starts programs, and bodies of tests, on the simulator.

use std::cell::Cell;
use std::env::{self, consts};
use std::io::ErrorKind;
use std::path::PathBuf;
use std::process::{self, Command, Output};
use std::time::Duration;
use std::{fs, thread};

use crate::settings::Settings;
use crate::{EXIT_STATUS, Finding};

/// Tells a child which of its test's closures to run, and as which rank.
const ROLE: &str = "ZERO_SIM_ROLE";
/// Printed by a child, so that one that never reached its closure does not count as a pass.
const STARTED: &str = "[on the simulator]";

/// A simulated machine. By default it has eight GPUs of 16 GiB, a CUDA 13.0 driver and NCCL 2.30.
///
/// The loader reads its search path once, so only a new process can use the simulator. The methods
/// that take a closure therefore run the current `#[test]` again in a child, which executes that one
/// closure and exits. Call them on the test's own thread, as often as you like; code around them runs
/// in the parent and again in the children.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Simulator {
    settings: Settings,
    no_driver: bool,
    no_nccl: bool,
    no_cublas: bool,
}

impl Simulator {
    /// The default machine.
    pub fn new() -> Self {
        Self::default()
    }

    /// Seeds the order of streams, blocks and threads.
    pub fn seed(mut self, seed: u64) -> Self {
        self.settings.seed = seed;
        self
    }

    /// Sets the number of GPUs.
    pub fn gpus(mut self, count: usize) -> Self {
        self.settings.gpus = count as u64;
        self
    }

    /// Sets the bytes that a process can allocate on each GPU.
    pub fn memory(mut self, bytes: u64) -> Self {
        self.settings.memory = bytes;
        self
    }

    /// Sets the driver's CUDA version: 11040 is 11.4.
    pub fn driver_version(mut self, version: u32) -> Self {
        self.settings.driver_version = version.into();
        self
    }

    /// Sets NCCL's version: 22703 is 2.27.3.
    pub fn nccl_version(mut self, version: u32) -> Self {
        self.settings.nccl_version = version.into();
        self
    }

    /// Sets how long NCCL waits for a peer before it reports a deadlock. Ranks that wait for each
    /// other inside NCCL are reported at once.
    pub fn patience(mut self, patience: Duration) -> Self {
        self.settings.patience_ms = patience.as_millis() as u64;
        self
    }

    /// Makes loading `libcuda` fail.
    pub fn without_driver(mut self) -> Self {
        self.no_driver = true;
        self
    }

    /// Makes loading `libnccl` fail.
    pub fn without_nccl(mut self) -> Self {
        self.no_nccl = true;
        self
    }

    /// Makes loading `libcublas` fail.
    pub fn without_cublas(mut self) -> Self {
        self.no_cublas = true;
        self
    }

    /// Sets `command` up to run on this machine, with every process that inherits its environment.
    ///
    /// # Panics
    /// If the simulator's library is not beside the running test, or cannot be linked to.
    pub fn apply<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        self.settings.export(command);
        // The developer's own settings describe a real machine.
        for name in [
            "CUDA_VISIBLE_DEVICES",
            "NCCL_HOSTID",
            "NCCL_LAUNCH_ORDER_IMPLICIT",
            "NCCL_MULTI_RANK_GPU_ENABLE",
        ] {
            if command.get_envs().all(|(set, _)| set != name) {
                command.env_remove(name);
            }
        }
        let mut path = vec![
            folder_of(&["libcuda.so", "libcuda.so.1"], !self.no_driver),
            folder_of(&["libnccl.so", "libnccl.so.2"], !self.no_nccl),
            folder_of(&["libcublas.so", "libcublas.so.12", "libcublas.so.13"], !self.no_cublas),
            folder_of(&["libcurand.so", "libcurand.so.10"], true),
        ];
        path.extend(env::var_os("LD_LIBRARY_PATH").iter().flat_map(env::split_paths));
        command.env("LD_LIBRARY_PATH", env::join_paths(path).expect("the target folder's path has no colon"))
    }

    /// Runs `body` on this machine.
    ///
    /// # Panics
    /// If `body` panics, or the simulator finds a fault.
    pub fn run(&self, body: impl FnOnce()) {
        self.run_ranks(1, |_| body());
    }

    /// Runs `body` in `ranks` processes at once, each with its index.
    ///
    /// # Panics
    /// As [`run`](Self::run), for any of the processes.
    pub fn run_ranks(&self, ranks: usize, body: impl FnOnce(usize)) {
        let outputs = self.rerun(ranks, body);
        assert!(outputs.iter().all(|output| output.status.success()), "{}", self.transcript(&outputs));
    }

    /// Runs `body`, which has a planted fault.
    ///
    /// # Panics
    /// Unless the simulator reports `finding`, and fails the process for it.
    pub fn expect(&self, finding: Finding, body: impl FnOnce()) {
        self.expect_of_ranks(finding, 1, |_| body());
    }

    /// Runs `body`, which has a planted fault, in `ranks` processes at once.
    ///
    /// # Panics
    /// Unless the simulator reports `finding` in one of them, and fails that process for it.
    pub fn expect_of_ranks(&self, finding: Finding, ranks: usize, body: impl FnOnce(usize)) {
        let outputs = self.rerun(ranks, body);
        let caught = |output: &Output| {
            output.status.code() == Some(EXIT_STATUS)
                && String::from_utf8_lossy(&output.stderr).contains(&finding.heading())
        };
        let in_child = outputs.is_empty();
        assert!(in_child || outputs.iter().any(caught), "expected: {finding}\n{}", self.transcript(&outputs));
    }

    /// In the parent, runs the children. In a child, runs `body` if it is the chosen one, or else nothing.
    fn rerun(&self, ranks: usize, body: impl FnOnce(usize)) -> Vec<Output> {
        thread_local!(static CALLS: Cell<usize> = const { Cell::new(0) });
        assert!(ranks > 0, "a run needs a rank");
        let call = CALLS.replace(CALLS.get() + 1);
        if let Ok(role) = env::var(ROLE) {
            if let Some(rank) = role.strip_prefix(&format!("{call} ")) {
                println!("{STARTED}");
                body(rank.parse().expect("the parent wrote a rank"));
                process::exit(0);
            }
            return Vec::new();
        }
        let test = thread::current().name().expect("call this on the test's own thread").to_owned();
        let child = |rank: usize| {
            let mut command = Command::new(env::current_exe().expect("the test has a path"));
            command.args([&test, "--exact", "--nocapture"]).env(ROLE, format!("{call} {rank}"));
            self.apply(&mut command).output().expect("the test can start itself")
        };
        let outputs: Vec<Output> = thread::scope(|scope| {
            let children: Vec<_> = (0..ranks).map(|rank| scope.spawn(move || child(rank))).collect();
            children.into_iter().map(|child| child.join().expect("the child started")).collect()
        });
        let started = |output: &Output| String::from_utf8_lossy(&output.stdout).contains(STARTED);
        assert!(outputs.iter().all(started), "the closure never ran\n{}", self.transcript(&outputs));
        outputs
    }

    fn transcript(&self, outputs: &[Output]) -> String {
        let ranks = outputs.iter().enumerate().map(|(rank, Output { status, stdout, stderr })| {
            let [stdout, stderr] = [stdout, stderr].map(|bytes| String::from_utf8_lossy(bytes));
            format!("--- seed {}, process {rank}, {status}{stdout}{stderr}", self.settings.seed)
        });
        ranks.collect()
    }
}

/// A folder in which `names` lead to the simulator. If it is not to be `present` they are empty files,
/// which stop the loader from going on to a real library.
fn folder_of(names: &[&str], present: bool) -> PathBuf {
    let file = format!("{}zero_simulator_library{}", consts::DLL_PREFIX, consts::DLL_SUFFIX);
    let library = env::current_exe().expect("the test has a path").with_file_name(&file);
    assert!(library.exists(), "{} is missing: make zero-simulator a dev-dependency", library.display());
    let folder =
        library.with_file_name(format!("{}-{}", if present { "simulator" } else { "missing" }, names[0]));
    fs::create_dir_all(&folder).expect("the target folder is writable");
    for path in names.iter().map(|name| folder.join(name)) {
        let made = if present {
            std::os::unix::fs::symlink(format!("../{file}"), &path)
        } else {
            fs::write(&path, "")
        };
        if let Err(error) = made {
            assert!(error.kind() == ErrorKind::AlreadyExists, "cannot create {}: {error}", path.display());
        }
    }
    folder
}
