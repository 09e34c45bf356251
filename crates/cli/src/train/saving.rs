//! When a run saves, when it stops early, and which checkpoint it starts from.

use std::time::Instant;
use std::{fs, mem};

use anyhow::Result;
use zero_partition::{Checkpoint, Checkpoints, Comm, Error, Partition};

use super::args::Interval;
use super::{Args, CHECKPOINTS, Inputs};
use crate::status::bad_input;
use crate::stop::{self, Reason};

pub struct Saver {
    pub checkpoints: Checkpoints,
    every: Option<Interval>,
    /// Whether a save is waiting for a finite step.
    is_owed: bool,
    pub keeps_best: bool,
    /// The step with the lowest evaluation loss, and that loss.
    best: Option<(u64, f64)>,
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
            is_owed: false,
            keeps_best: args.keep_best,
            best: None,
            saves_last: args.save_every.is_some() || args.resume || args.max_time.is_some(),
            deadline: args.max_time.and_then(|time| began.checked_add(time)),
        };
        Ok((saver, newest))
    }

    /// Makes ready the memory of the first save, if the run is set up to save.
    pub fn reserve(&mut self, partition: &Partition) -> Result<()> {
        if self.every.is_some() || self.keeps_best {
            self.checkpoints.reserve(partition)?;
        }
        Ok(())
    }

    /// Whether to save after `step`. Unless that `is_sound`, the save waits for a step that is, so that a run that
    /// is diverging resumes from before the trouble.
    pub fn is_due(&mut self, step: u64, inputs: &Inputs, is_sound: bool) -> bool {
        let every = self.every.map(|every| every.steps(inputs.dealer.steps_per_epoch()));
        self.is_owed |= every.is_some_and(|every| step.is_multiple_of(every));
        self.is_owed |= step == inputs.steps && self.saves_last;
        is_sound && mem::take(&mut self.is_owed)
    }

    /// Under `--keep-best`, keeps the checkpoint of `step` if its evaluation `loss` is the lowest so far.
    pub fn consider(&mut self, step: u64, loss: f64) {
        if self.keeps_best && self.best.is_none_or(|(_, best)| loss < best) {
            self.best = Some((step, loss));
            self.checkpoints.pin(Some(step));
        }
    }

    pub fn best(&self) -> Option<u64> {
        self.best.map(|(step, _)| step)
    }

    /// Why this rank wants the run to stop, if it does.
    pub fn reason_to_stop(&self) -> Option<Reason> {
        let is_late = self.deadline.is_some_and(|deadline| Instant::now() >= deadline);
        stop::is_asked().then_some(Reason::Signal).or(is_late.then_some(Reason::MaxTime))
    }
}
