//! When a run saves, when it stops early, and which checkpoint it starts from.

use std::num::{NonZeroU64, NonZeroUsize};
use std::path::Path;
use std::time::Instant;
use std::{fs, mem};

use serde_json::Value;
use zero_partition::comm::Call;
use zero_partition::{Checkpoint, Checkpoints, Comm, Partition, share};

use crate::error::{Error, Result, StopReason};
use crate::folder::{RunFolder, Start};
use crate::stop;

/// Keeps a run's [`Checkpoints`]. Every rank has one, with the same settings; a [`RunFolder`] is rank 0's.
///
/// A run that resumes, saves [regularly](Self::every) or has a [deadline](Self::deadline) also saves its last step, so
/// that it can be extended.
#[derive(Debug)]
#[must_use]
pub struct Saver {
    checkpoints: Checkpoints,
    every: Option<u64>,
    last_step: u64,
    saves_last: bool,
    /// Whether a save is waiting for a sound step.
    is_owed: bool,
    keeps_best: bool,
    /// The step with the lowest evaluation loss, and that loss.
    best: Option<(u64, f64)>,
    deadline: Option<Instant>,
}

impl Saver {
    /// Collective: for the run in `folder`, with the newest whole checkpoint if it is to be resumed.
    ///
    /// # Errors
    /// If the ranks do not all see one folder that they can write to, since a signal can make any run save.
    pub fn open(comm: &Comm, folder: &Path, start: Start) -> Result<(Self, Option<Checkpoint>)> {
        let (inner, resumes) = (folder.join(RunFolder::CHECKPOINTS), start.in_force() == Start::Resume);
        let new: Vec<_> =
            [&inner, folder].into_iter().filter(|path| comm.rank() == 0 && !path.exists()).collect();
        let opened = Checkpoints::open(comm, &inner).and_then(|mut checkpoints| {
            let newest = if resumes { checkpoints.newest()? } else { None };
            Ok((checkpoints, newest))
        });
        // The run may yet be refused, and should then leave nothing. Only an empty folder can be removed.
        new.into_iter().for_each(|path| drop(fs::remove_dir(path)));
        let (checkpoints, newest) = opened.map_err(|error| match error {
            zero_partition::Error::Checkpointing { cause, .. } => Error::Unusable(cause),
            _ => error.into(),
        })?;
        let saver = Self {
            checkpoints,
            every: None,
            last_step: u64::MAX,
            saves_last: resumes,
            is_owed: false,
            keeps_best: false,
            best: None,
            deadline: None,
        };
        Ok((saver, newest))
    }

    /// How many of the newest checkpoints to [keep](Checkpoints::keep).
    pub fn keep(self, count: NonZeroUsize) -> Self {
        Self { checkpoints: self.checkpoints.keep(count), ..self }
    }

    /// Saves after each step that is a multiple of `steps`.
    pub fn every(self, steps: NonZeroU64) -> Self {
        Self { every: Some(steps.get()), saves_last: true, ..self }
    }

    /// Whether to save and keep the step with the lowest [evaluation loss](Self::consider), and link it as `best`.
    pub fn keep_best(self, keeps_best: bool) -> Self {
        Self { keeps_best, ..self }
    }

    /// Makes this time a [reason to stop](Self::reason_to_stop).
    pub fn deadline(self, deadline: Instant) -> Self {
        Self { deadline: Some(deadline), saves_last: true, ..self }
    }

    /// Collective, before the first of the steps up to `last_step`: readies the memory of the first save, and finds the
    /// best checkpoint so far. Returns the last step that the folder has an evaluation of.
    ///
    /// # Errors
    /// If the folder cannot be read, or the job has failed.
    pub fn begin(
        &mut self,
        partition: &Partition,
        folder: Option<&RunFolder>,
        last_step: u64,
    ) -> Result<Option<u64>> {
        self.last_step = last_step;
        if self.every.is_some() || self.keeps_best {
            self.checkpoints.reserve(partition)?;
        }
        let found = match folder {
            Some(folder) => (folder.last_evaluated(), folder.best()?),
            None => (None, None),
        };
        let (evaluated, best) =
            share(partition.topology().world(), "finding the last evaluation", &found)?[0];
        if let Some((step, loss)) = best {
            self.consider(step, loss);
        }
        self.link_best(folder);
        Ok(evaluated)
    }

    /// Notes the evaluation `loss` of `step`, which is the current step.
    pub fn consider(&mut self, step: u64, loss: f64) {
        if self.keeps_best && self.best.is_none_or(|(_, best)| loss < best) {
            self.best = Some((step, loss));
            self.checkpoints.pin(Some(step));
        }
    }

    /// Points the folder's `best` at the best checkpoint. Call it after [considering](Self::consider) a step that was
    /// saved earlier; [`after_step`](Self::after_step) does it for the others.
    pub fn link_best(&self, folder: Option<&RunFolder>) {
        if let Some(folder) = folder.filter(|folder| folder.is_ours()) {
            folder.link_best(self.best.map(|(step, _)| step));
        }
    }

    /// Why this rank wants the run to stop, if it does. The ranks must [agree](crate::Feed::end_step) before they act.
    pub fn reason_to_stop(&self) -> Option<StopReason> {
        let is_late = self.deadline.is_some_and(|deadline| Instant::now() >= deadline);
        stop::is_asked().then_some(StopReason::Signal).or(is_late.then_some(StopReason::Deadline))
    }

    /// Collective: saves the step with `state` if that is due or the run is to `stop`, and moves an earlier save on. Returns
    /// whether it began a save.
    ///
    /// Unless the step `is_sound`, a regular save waits for one that is, so that a run that is diverging resumes from
    /// before the trouble.
    ///
    /// # Errors
    /// If a save fails, or the folder is no longer this run's.
    pub fn after_step(
        &mut self,
        partition: &Partition,
        folder: Option<&RunFolder>,
        is_sound: bool,
        stop: Option<StopReason>,
        state: impl FnOnce() -> Value,
    ) -> Result<bool> {
        let (step, stops) = (partition.steps(), stop.is_some());
        let (is_last, is_best) = (step == self.last_step, self.best.is_some_and(|(best, _)| best == step));
        self.is_owed |=
            self.every.is_some_and(|every| step.is_multiple_of(every)) || is_last && self.saves_last;
        let saves = is_sound && mem::take(&mut self.is_owed) || stops || is_best;
        if saves {
            folder.map_or(Ok(()), RunFolder::prepare_save)?;
            // Rank 0's disk may take longer than an ordinary call waits.
            partition.topology().world().barrier(Call::new("preparing a save").patient())?;
            self.checkpoints.save(partition, state())?;
        }
        if stops || is_best || is_last {
            self.checkpoints.wait()?;
        }
        self.checkpoints.poll()?;
        if is_best {
            self.link_best(folder);
        }
        Ok(saves)
    }
}
