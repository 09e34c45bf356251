//! When a run saves, when it stops early, and which checkpoint it starts from.

use std::fs;
use std::time::Instant;

use anyhow::Result;
use zero_partition::{Checkpoint, Checkpoints, Comm, Error};

use super::{Args, CHECKPOINTS};
use crate::status::bad_input;
use crate::stop::{self, Reason};

pub struct Saver {
    pub checkpoints: Checkpoints,
    every: Option<u64>,
    /// A run that was set up for checkpoints also saves its last step, so that it can be extended.
    saves_last: bool,
    deadline: Option<Instant>,
}

impl Saver {
    /// Collective: checks that all ranks see one `--out`, since a signal can make any run save, and finds the
    /// checkpoint that `--resume` asks for.
    pub fn open(args: &Args, comm: &Comm, began: Instant) -> Result<(Self, Option<Checkpoint>)> {
        let folder = args.out.join(CHECKPOINTS);
        let new: Vec<_> =
            [&folder, &args.out].into_iter().filter(|path| comm.rank() == 0 && !path.exists()).collect();
        let opened = Checkpoints::open(comm, &folder).and_then(|mut checkpoints| {
            let newest = if args.resume { checkpoints.newest()? } else { None };
            Ok((checkpoints.keep(args.keep), newest))
        });
        // The run may yet be refused, and should then leave nothing. Only an empty folder can be removed.
        new.into_iter().for_each(|path| drop(fs::remove_dir(path)));
        let (checkpoints, newest) = opened.map_err(|error| match error {
            Error::Checkpointing { cause, .. } => bad_input(anyhow::Error::msg(cause)),
            _ => error.into(),
        })?;
        let saver = Self {
            checkpoints,
            every: args.save_every,
            saves_last: args.save_every.is_some() || args.resume || args.max_time.is_some(),
            deadline: args.max_time.and_then(|time| began.checked_add(time)),
        };
        Ok((saver, newest))
    }

    pub fn is_due(&self, step: u64, is_last: bool) -> bool {
        (is_last && self.saves_last) || self.every.is_some_and(|every| step.is_multiple_of(every))
    }

    /// Why this rank wants the run to stop, if it does.
    pub fn reason_to_stop(&self) -> Option<Reason> {
        let is_late = self.deadline.is_some_and(|deadline| Instant::now() >= deadline);
        stop::is_asked().then_some(Reason::Signal).or(is_late.then_some(Reason::MaxTime))
    }
}
