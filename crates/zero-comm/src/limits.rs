//! The system's limits on this process, in words for an error.

use std::fs;
use std::path::{Path, PathBuf};

use rustix::process::{Resource, getrlimit};

/// What bounds the size of a file, as in "`ulimit -f` allows 102400 bytes a file", if anything does.
///
/// ```
/// if let Some(limit) = zero_comm::limits::file_size() {
///     eprintln!("checkpoints may not fit: {limit}");
/// }
/// ```
pub fn file_size() -> Option<String> {
    largest_file().map(|bytes| format!("`ulimit -f` allows {bytes} bytes a file"))
}

pub(crate) fn largest_file() -> Option<u64> {
    getrlimit(Resource::Fsize).current
}

/// The limit past which the kernel kills a process.
fn memory() -> String {
    let system = rustix::system::sysinfo();
    let machine = system.totalram as u64 * u64::from(system.mem_unit);
    match Cgroup::own().and_then(|cgroup| cgroup.limit()).filter(|&limit| limit < machine) {
        Some(limit) => {
            format!("the memory limit of the cgroup (container or Slurm job) is {} MiB", limit >> 20)
        }
        None => format!("the machine has {} MiB", machine >> 20),
    }
}

/// The number after `key` in a file of such lines.
fn counter(path: &Path, key: &str) -> Option<u64> {
    fs::read_to_string(path).ok()?.lines().find_map(|line| line.strip_prefix(key)?.trim().parse().ok())
}

/// The memory controller of a cgroup, of either version.
struct Cgroup {
    /// From the process's own up to the root. In a container, only the root's folder may exist.
    folders: Vec<PathBuf>,
    limit: &'static str,
    events: &'static str,
}

impl Cgroup {
    fn own() -> Option<Self> {
        Self::find(&fs::read_to_string("/proc/self/cgroup").ok()?, Path::new("/sys/fs/cgroup"))
    }

    fn find(memberships: &str, mount: &Path) -> Option<Self> {
        let path = |controller: &str| {
            let mut entries = memberships.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
            entries.find_map(|(names, path)| names.split(',').any(|name| name == controller).then_some(path))
        };
        let (root, path, limit, events) = match path("memory") {
            Some(path) => (mount.join("memory"), path, "memory.limit_in_bytes", "memory.oom_control"),
            None => (mount.to_owned(), path("")?, "memory.max", "memory.events"),
        };
        let folders = Path::new(path.trim_start_matches('/')).ancestors().map(|at| root.join(at)).collect();
        Some(Self { folders, limit, events })
    }

    fn limit(&self) -> Option<u64> {
        self.folders.iter().filter_map(|folder| counter(&folder.join(self.limit), "")).min()
    }

    fn kills(&self) -> Option<u64> {
        self.folders.iter().find_map(|folder| counter(&folder.join(self.events), "oom_kill "))
    }
}

/// How many processes the kernel's out-of-memory killer has ended: in this cgroup, or else on this machine.
#[derive(Clone, Copy)]
pub(crate) struct OomKills(u64);

impl OomKills {
    pub fn now() -> Self {
        let on_machine = || counter(Path::new("/proc/vmstat"), "oom_kill ");
        Self(Cgroup::own().and_then(|cgroup| cgroup.kills()).or_else(on_machine).unwrap_or(0))
    }

    /// What to say of a rank of this machine that has died since this count was taken.
    pub fn explain_death(self) -> String {
        self.explain_death_at(Self::now())
    }

    fn explain_death_at(self, now: Self) -> String {
        if now.0 > self.0 {
            format!("the kernel's out-of-memory killer has ended a process here: {}", memory())
        } else {
            format!("if it was killed, look for lack of memory: {}", memory())
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cgroup(memberships: &str, files: &[(&str, &str)]) -> (Option<u64>, Option<u64>) {
        let mount = tempfile::tempdir().unwrap();
        for (name, text) in files {
            let path = mount.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, text)).unwrap();
        }
        let cgroup = Cgroup::find(memberships, mount.path()).unwrap();
        (cgroup.limit(), cgroup.kills())
    }

    #[test]
    fn the_tightest_cgroup_limit_and_the_nearest_count_of_kills_are_found() {
        let slurm = [
            ("job/memory.max", "4096\n"),
            ("job/memory.events", "oom_kill 9\n"),
            ("job/step/memory.max", "max\n"),
            ("job/step/memory.events", "oom 5\noom_kill 2\noom_group_kill 0\n"),
        ];
        assert_eq!(cgroup("0::/job/step\n", &slurm), (Some(4096), Some(2)));
        let docker = [
            ("memory/memory.limit_in_bytes", "8192\n"),
            ("memory/memory.oom_control", "oom_kill_disable 0\nunder_oom 0\noom_kill 1\n"),
        ];
        assert_eq!(cgroup("5:cpu:/\n4:memory:/docker/1f\n0::/\n", &docker), (Some(8192), Some(1)));
        assert_eq!(cgroup("0::/\n", &[]), (None, None));
    }

    #[test]
    fn only_a_new_kill_is_blamed_on_memory() {
        assert!(OomKills(3).explain_death_at(OomKills(4)).contains("out-of-memory killer has ended"));
        assert!(OomKills(3).explain_death_at(OomKills(3)).starts_with("if it was killed"));
    }
}
