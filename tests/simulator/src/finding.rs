//! What can go wrong in a call, and how it is reported.

use std::fmt;
use std::io::Write;
use std::sync::OnceLock;

/// The exit status of a process in which the simulator found a fault.
pub const EXIT_STATUS: i32 = 70;

/// A kind of fault in the program under test.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Finding {
    /// Two streams use the same bytes, one of them writing, and nothing orders them.
    StreamRace,
    /// The host changed pinned memory before it had waited for a copy that uses it.
    HostRace,
    /// Two threads of a kernel use the same bytes, one of them writing, and nothing orders them.
    ThreadRace,
    /// Memory was used after it was freed, or freed while it might be in use.
    UseAfterFree,
    /// An access is not inside one allocation or variable.
    Overrun,
    /// An address is not a multiple of the size of its access.
    Misaligned,
    /// Memory was read before anything wrote it.
    Unwritten,
    /// A module is malformed, or has an instruction that the simulator does not know.
    InvalidPtx,
    /// A kernel executed `trap`.
    Trap,
    /// A call breaks the documented rules of its API.
    Misuse,
    /// Ranks disagree about an NCCL call.
    Mismatch,
    /// Ranks, or threads of a block, wait for something that cannot come.
    Deadlock,
    /// A process that shares a communicator with this one has a finding.
    InPeer,
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::StreamRace => "race between streams",
            Self::HostRace => "race with the host",
            Self::ThreadRace => "race between threads",
            Self::UseAfterFree => "use after free",
            Self::Overrun => "overrun",
            Self::Misaligned => "misaligned access",
            Self::Unwritten => "read of unwritten memory",
            Self::InvalidPtx => "invalid PTX",
            Self::Trap => "trap",
            Self::Misuse => "API misuse",
            Self::Mismatch => "mismatched NCCL calls",
            Self::Deadlock => "deadlock",
            Self::InPeer => "fault in another rank",
        })
    }
}

impl Finding {
    /// How a report of this kind begins.
    pub(crate) fn heading(self) -> String {
        format!("zero-simulator: {self}: ")
    }
}

/// Why a call failed.
#[derive(Debug)]
pub(crate) enum Fault {
    /// An error code that a correct program may get, such as out of memory.
    Refused(i32),
    /// A fault in the program.
    Found(Finding, String),
}

pub(crate) type Result<T = ()> = std::result::Result<T, Fault>;

/// A [`Fault::Found`] with a formatted description.
macro_rules! found {
    ($kind:ident, $($text:tt)*) => {
        $crate::finding::Fault::Found($crate::finding::Finding::$kind, format!($($text)*))
    };
}
pub(crate) use found;

static FIRST: OnceLock<(Finding, String)> = OnceLock::new();

impl Fault {
    /// Says in which call or task the fault happened.
    pub(crate) fn within(self, place: impl fmt::Display) -> Self {
        match self {
            Self::Found(kind, text) => Self::Found(kind, format!("{place}: {text}")),
            refused => refused,
        }
    }

    /// Prints the process's first finding. Later ones are usually its consequences.
    pub(crate) fn publish(&self) {
        if let Self::Found(kind, text) = self
            && FIRST.set((*kind, text.clone())).is_ok()
        {
            let report = format!("{}{text} [process {}]\n", kind.heading(), std::process::id());
            // One write, so that ranks do not interleave. If it fails, the exit status still tells.
            let _ = std::io::stderr().write_all(report.as_bytes());
        }
    }
}

/// Fails from the first finding on, as a CUDA context does after an illegal access.
pub(crate) fn none_so_far() -> Result {
    FIRST.get().map_or(Ok(()), |(kind, text)| Err(Fault::Found(*kind, text.clone())))
}
