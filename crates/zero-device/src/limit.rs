//! Which limit makes an allocation on the host fail.

use std::fmt;

use rustix::process::{Resource, getrlimit};

/// The tightest limit at which this process is refused memory. Finding and printing it allocates nothing.
///
/// A control group's limit is not among them: it refuses nothing, and has the process killed later.
#[derive(Clone, Copy, Debug)]
pub struct MemoryLimit {
    name: &'static str,
    bytes: u64,
}

impl MemoryLimit {
    /// The limit as it stands now.
    pub fn current() -> Self {
        let set = [
            (Resource::As, "the limit on address space (`ulimit -v`)"),
            (Resource::Data, "the limit on data (`ulimit -d`)"),
        ];
        let set = set.into_iter().filter_map(|(of, name)| Some(Self { name, bytes: getrlimit(of).current? }));
        set.min_by_key(|limit| limit.bytes).unwrap_or_else(Self::machine)
    }

    #[allow(clippy::unnecessary_cast, reason = "the fields are narrower on 32-bit targets")]
    fn machine() -> Self {
        let system = rustix::system::sysinfo();
        let units = system.totalram as u64 + system.totalswap as u64;
        Self { name: "this machine's memory with its swap", bytes: units * u64::from(system.mem_unit) }
    }
}

impl fmt::Display for MemoryLimit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} is {:.1} MiB", self.name, self.bytes as f64 / f64::from(1 << 20))
    }
}
