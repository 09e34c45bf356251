//! What a rank believes it is doing, in words for people and as a fingerprint for its peers.

use std::fmt;
use std::hash::{Hash, Hasher};

use xxhash_rust::xxh3::{Xxh3Default, xxh3_64};

/// The purpose of one collective or message. Ranks whose calls differ get an error that shows both.
///
/// Any string converts into one.
///
/// ```
/// use zero_comm::{Call, Error, Job};
///
/// let outcome = Job::new().threads(2, |comm| {
///     comm.barrier("start")?;
///     let step = 10 + comm.rank();
///     comm.barrier(Call::new("save").about(step))
/// });
/// assert!(matches!(outcome, Err(Error::Mismatch { .. })));
/// ```
#[derive(Clone, Debug)]
pub struct Call {
    pub(crate) text: String,
    pub(crate) fingerprint: u64,
    pub(crate) patient: bool,
}

impl Call {
    /// A call described by `text`, which must be the same on every rank.
    pub fn new(text: impl Into<String>) -> Self {
        let text = text.into();
        Self { fingerprint: xxh3_64(text.as_bytes()), text, patient: false }
    }

    /// Has the ranks also compare `details`, which errors do not show.
    #[must_use]
    pub fn about(mut self, details: impl Hash) -> Self {
        let mut hasher = Xxh3Default::new();
        (self.fingerprint, details).hash(&mut hasher);
        self.fingerprint = hasher.finish();
        self
    }

    /// Exempts the call from the job's timeout, to wait for work of unknown length such as a download.
    /// The wait still ends if a rank dies, or if its process is stopped for as long as the timeout.
    #[must_use]
    pub fn patient(mut self) -> Self {
        self.patient = true;
        self
    }

    /// The wait before a shard is written.
    pub(crate) fn reclaim() -> Self {
        Self::new("a write to a shard that peers are still gathering")
    }

    /// Adds what the operation itself knows: its name and the sizes that all ranks must agree on.
    pub(crate) fn of(mut self, operation: &str, sizes: impl Hash) -> Self {
        self.text = format!("{operation} ({})", self.text);
        self.about((operation, sizes))
    }
}

impl From<&str> for Call {
    fn from(text: &str) -> Self {
        Self::new(text)
    }
}

impl From<String> for Call {
    fn from(text: String) -> Self {
        Self::new(text)
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}
