//! Telling a run that has gone wrong from one that met a bad batch.
//!
//! A healthy step pays nothing for this. The weights are searched for infinities only when there is a reason: a
//! gradient that is not finite, rates that could have carried them far, or an optimizer that is not ours.

use zero_device::{DType, SquareSum};

use super::Partition;
use crate::agreement::share;
use crate::error::{Error, Result};
use crate::finite::{first_non_finite, overflow_threshold};
use crate::setup::Setup;
use crate::storage::{Access, Row};
use crate::trouble::{Streak, Trouble};

/// Non-finite steps in a row that end a job.
const PATIENCE: u64 = 10;
/// How far the rates may have moved a weight before the weights are searched again. Usual rates take tens of
/// thousands of steps for that, and fp16 ends a thousand times further on.
const SEARCH_DISTANCE: f64 = 64.0;

pub(super) struct Health {
    pub trouble: Trouble,
    /// Since the last search. It is an estimate, and so saves and exports look at the weights themselves.
    distance: f64,
    /// The largest weight decay of any group, on any stage.
    weight_decay: f64,
    /// Nothing bounds the updates of the caller's own optimizer.
    own_optimizer: bool,
}

impl Health {
    pub fn new(setup: &Setup<'_>) -> Self {
        let (groups, optimizer) = (setup.groups.values(), setup.config.optimizer());
        Self {
            trouble: Trouble::default(),
            distance: 0.0,
            weight_decay: groups
                .filter_map(|group| group.weight_decay)
                .fold(optimizer.weight_decay(), f64::max),
            own_optimizer: setup.optimizer.is_some(),
        }
    }
}

impl Partition {
    /// Collective: checks that the run so far can be called a success. Call it after the last step, before the
    /// result replaces anything.
    ///
    /// ```
    /// use zero_partition::{Buffer, Config, DType, Error, Job, ParamId, ParamSpec, Setup};
    ///
    /// let (comm, config) = (Job::new().join()?, Config::default());
    /// let mut partition = Setup::new(&comm, &config).partition(vec![ParamSpec::new("w", [1], DType::F32)])?;
    /// for gradient in [1.0, f32::NAN, f32::NAN] {
    ///     partition.reduce_scatter(vec![(ParamId::new(0), Some(Buffer::from_vec(vec![gradient])))])?;
    ///     partition.step()?;
    /// }
    /// assert!(matches!(partition.check_progress(), Err(Error::Diverged { .. })));
    /// # Ok::<(), Error>(())
    /// ```
    ///
    /// # Errors
    /// On every rank: if a trainable weight is not finite, if the run ends in non-finite steps that the loss scale
    /// does not explain, or if every step was skipped.
    pub fn check_progress(&self) -> Result<()> {
        self.check_weights()?;
        // A fixed scale may overflow now and then.
        self.check_streak(
            if self.scaler.is_dynamic() || self.scaler.scale() == 1.0 { 1 } else { 2 },
            self.steps,
        )?;
        if self.steps > 0 && self.updates == 0 {
            Err(Error::NoProgress { steps: self.steps })
        } else {
            Ok(())
        }
    }

    /// The step since which the run has shown signs of diverging, if it does.
    pub(crate) fn trouble_after(&self) -> Option<u64> {
        self.health.trouble.after()
    }

    /// Collective: follows an update by gradients of this `norm`, which clipping divided by `excess`.
    pub(super) fn note_update(&mut self, norm: f64, excess: f64) -> Result<()> {
        let health = &mut self.health;
        let lr = self.rates.largest();
        let distance = lr * (1.0 + norm / excess + health.weight_decay);
        health.trouble.note_update(self.steps, norm, distance);
        health.distance += distance;
        if health.distance < SEARCH_DISTANCE && !health.own_optimizer {
            return Ok(());
        }
        self.check_weights()?;
        self.health.distance = 0.0;
        Ok(())
    }

    /// Collective: follows gradients for `step` that were not finite. With `explained`, the loss scale may be
    /// the cause.
    pub(super) fn note_overflow(&mut self, step: u64, explained: bool) -> Result<()> {
        let mut streak = match self.health.trouble.streak.take() {
            Some(streak) => streak,
            None => {
                self.check_weights()?;
                Streak { after: step - 1, unexplained: 0, param: String::new() }
            }
        };
        if !explained {
            if streak.unexplained == 0 {
                streak.param = self.first_non_finite_gradient()?;
            }
            streak.unexplained += 1;
        }
        self.health.trouble.streak = Some(streak);
        // A dynamic scale ends the job itself, at its minimum.
        if self.scaler.is_dynamic() { Ok(()) } else { self.check_streak(PATIENCE, step) }
    }

    fn check_streak(&self, patience: u64, last: u64) -> Result<()> {
        match &self.health.trouble.streak {
            Some(Streak { after, unexplained, param }) if *unexplained >= patience => {
                Err(Error::Diverged { param: param.clone(), first: after + 1, last: last.max(after + 1) })
            }
            _ => Ok(()),
        }
    }

    /// Collective: the name of the first parameter with a gradient that is not finite.
    pub(super) fn first_non_finite_gradient(&self) -> Result<String> {
        let mut first = None;
        for (id, _) in self.first_copies() {
            if self.survey([id].into_iter(), &[])?.0.norm().is_none() {
                first = Some(id.0);
                break;
            }
        }
        Ok(self.first_anywhere("find the overflow", first)?.unwrap_or_default())
    }

    /// Collective.
    fn check_weights(&self) -> Result<()> {
        let first = self.end_job_on_error(self.first_non_finite_weight())?;
        let param = self.first_anywhere("check the weights", first)?;
        param.map_or(Ok(()), |param| Err(Error::NonFiniteWeights { param, step: self.steps }))
    }

    fn first_anywhere(&self, call: &str, mine: Option<usize>) -> Result<Option<String>> {
        let first = share(&self.topology.world, call, &mine)?.into_iter().flatten().min();
        Ok(first.map(|id| self.specs[id].name().to_owned()))
    }

    fn first_non_finite_weight(&self) -> Result<Option<usize>> {
        let rows = || {
            let trainable = self.first_copies().filter(|(_, held)| held.training.is_some());
            let row =
                |(id, master)| Row { tag: id, len: self.range(id).len(), arrays: vec![Access::Read(master)] };
            trainable.map(|(id, held)| (id, held.master())).map(row).collect()
        };
        // The norm bounds every element, and is found where the weights lie.
        let (worker, mut squares) = (self.storage.worker(), SquareSum::default());
        self.storage.stream(worker, rows(), |pieces| {
            let masters: Vec<_> = pieces.iter().map(|piece| piece.inputs[0]).collect();
            squares = squares.merge(worker.survey(&masters, &[])?.squares);
            Ok(())
        })?;
        if squares.norm().is_some_and(|norm| norm < f64::from(overflow_threshold(DType::F16)) / 2.0) {
            return Ok(None);
        }
        let mut first = None;
        self.storage.stream(&self.storage.host, rows(), |pieces| {
            for piece in pieces {
                let id = piece.tag.0;
                if first.is_none()
                    && first_non_finite(piece.inputs[0].host()?, self.specs[id].dtype()).is_some()
                {
                    first = Some(id);
                }
            }
            Ok(())
        })?;
        Ok(first)
    }
}
