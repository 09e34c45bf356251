//! Watching a job's processes from outside, the same way for us and for the peers.

use std::fs;
use std::process::{Child, Command};
use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};

/// Reading the PSS walks all of a process's pages, which slows it: never do it in a case that compares times.
pub const WEIGHING_PERIOD: Duration = Duration::from_millis(50);

/// Sums over a process and its descendants.
#[derive(Clone, Copy, Default)]
pub struct Usage {
    /// The proportional set size, which counts a shared page once.
    pub mib: f64,
    pub page_faults: u64,
}

impl Usage {
    pub fn of(root: u32) -> Self {
        let pids = fs::read_dir("/proc").into_iter().flatten().flatten();
        let all: Vec<_> = pids.filter_map(|entry| stat(entry.file_name().to_str()?.parse().ok()?)).collect();
        let (mut usage, mut family) = (Self::default(), vec![root]);
        while let Some(pid) = family.pop() {
            family.extend(all.iter().filter(|other| other.parent == pid).map(|child| child.pid));
            // A process that has ended meanwhile adds nothing.
            usage.mib += mib(&format!("/proc/{pid}/smaps_rollup"), "Pss:").unwrap_or_default();
            usage.page_faults += all.iter().find(|it| it.pid == pid).map_or(0, |it| it.page_faults);
        }
        usage
    }
}

struct Stat {
    pid: u32,
    parent: u32,
    page_faults: u64,
}

fn stat(pid: u32) -> Option<Stat> {
    let text = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    // The command's name comes before these fields, and may hold anything.
    let fields: Vec<_> = text.rsplit_once(')')?.1.split_whitespace().collect();
    let (minor, major): (u64, u64) = (fields.get(7)?.parse().ok()?, fields.get(9)?.parse().ok()?);
    Some(Stat { pid, parent: fields.get(1)?.parse().ok()?, page_faults: minor + major })
}

/// The most that one running process has had resident.
pub fn peak_resident_mib(pid: u32) -> Option<f64> {
    mib(&format!("/proc/{pid}/status"), "VmHWM:")
}

/// A size from a file under `/proc`.
fn mib(file: &str, field: &str) -> Option<f64> {
    let text = fs::read_to_string(file).ok()?;
    let kib = text.lines().find_map(|line| line.strip_prefix(field))?.split_whitespace().next()?;
    Some(kib.parse::<f64>().ok()? / 1024.0)
}

/// Calls `look` every `period` until the process ends, and once after that.
pub fn watch(mut child: Child, period: Duration, mut look: impl FnMut(u32)) -> Result<()> {
    loop {
        let status = child.try_wait()?;
        look(child.id());
        if let Some(status) = status {
            ensure!(status.success(), "the job failed ({status})");
            return Ok(());
        }
        thread::sleep(period);
    }
}

/// Runs a job, and returns the most memory that its processes held together.
pub fn peak_mib(command: &mut Command) -> Result<f64> {
    let mut peak = 0f64;
    watch(command.spawn()?, WEIGHING_PERIOD, |pid| peak = peak.max(Usage::of(pid).mib))?;
    Ok(peak)
}
