//! Work that a thread may be doing behind training.

use std::path::Path;
use std::thread::{self, JoinHandle};

use crate::error::{Result, unwritable};

/// This rank's part of a phase.
#[derive(Debug)]
pub(super) enum Task<T> {
    Running(JoinHandle<T>),
    Done(T),
}

impl<T: Send + 'static> Task<T> {
    pub fn start(folder: &Path, work: impl FnOnce() -> T + Send + 'static) -> Result<Self> {
        let thread = thread::Builder::new().name("zero-checkpoint".into()).spawn(work);
        thread.map(Self::Running).map_err(unwritable(folder))
    }

    pub fn is_finished(&self) -> bool {
        match self {
            Self::Running(thread) => thread.is_finished(),
            Self::Done(_) => true,
        }
    }

    pub fn finish(self) -> T {
        match self {
            Self::Running(thread) => thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
            Self::Done(outcome) => outcome,
        }
    }
}
