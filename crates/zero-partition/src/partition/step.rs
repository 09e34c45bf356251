//! The optimizer step: one verdict for all ranks and stages, then the update.

use serde::{Deserialize, Serialize};
use zero_device::{SquareSum, View};

use super::Partition;
use crate::agreement::share;
use crate::error::{Error, Result};
use crate::param::ParamId;
use crate::storage::{Access, Row};

/// What a step did. It is the same on every rank.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct StepReport {
    step: u64,
    grad_norm: Option<f64>,
    lr: f64,
    loss_scale: f64,
    skipped: bool,
}

impl StepReport {
    /// The step's number, from 1. Skipped steps count.
    pub fn step(&self) -> u64 {
        self.step
    }

    /// The L2 norm of all gradients, unscaled and before clipping; `None` if one was not finite.
    pub fn grad_norm(&self) -> Option<f64> {
        self.grad_norm
    }

    /// The learning rate of the default group.
    pub fn lr(&self) -> f64 {
        self.lr
    }

    /// The loss scale that the step's gradients carried.
    pub fn loss_scale(&self) -> f64 {
        self.loss_scale
    }

    /// Whether nothing was updated, because a gradient was not finite or there was none.
    pub fn skipped(&self) -> bool {
        self.skipped
    }
}

/// What each rank tells all others at a step.
#[derive(Serialize, Deserialize)]
struct Findings {
    squares: Vec<u8>,
    /// A bit for each parameter.
    used: Vec<u64>,
    /// As bits, since JSON has no NaN.
    scalars: Vec<u32>,
}

impl Partition {
    /// Collective: clips the summed gradients by their global norm, updates the shards, and moves the schedule
    /// and the loss scale.
    ///
    /// A gradient that is not finite on any rank, in any dtype, skips the update on all. A parameter that no rank
    /// used is left untouched. Gathered copies of trainable parameters are out of date afterwards.
    ///
    /// # Errors
    /// On every rank, naming a parameter: if ten steps in a row are not finite (under a dynamic loss scale, if one is
    /// not at its minimum), or the update leaves weights that are not. If the optimizer fails on any rank, the job ends
    /// on all. It is refused while a gather of a trainable parameter is in flight.
    pub fn step(&mut self) -> Result<StepReport> {
        Ok(self.step_sharing(&[], false)?.0)
    }

    /// A step that also returns every rank's `scalars`, which ride in its one read and its one exchange.
    /// With `strict`, a parameter that is neither used nor optional is an error.
    pub(crate) fn step_sharing(
        &mut self,
        scalars: &[View<'_>],
        strict: bool,
    ) -> Result<(StepReport, Vec<Vec<f32>>)> {
        let _span = tracing::debug_span!("optimizer").entered();
        if self.topology.world.rank() == 0 {
            self.config.warn_of_unused_monitors();
        }
        // First, so that a gather in flight refuses the step before any gradient is spent.
        for held in self.held.iter_mut().flatten().filter(|held| held.training.is_some()) {
            held.weight.reclaim()?;
        }
        let used = self.gradients.settle(&self.specs, self.config.zero().reduce_bucket_size());
        let used = self.end_job_on_error(used)?;
        let (squares, scalars) =
            self.end_job_on_error(self.survey(self.first_copies().map(|(id, _)| id), scalars))?;
        let findings = Findings {
            squares: squares.to_bytes().into(),
            used: used
                .chunks(64)
                .map(|bits| bits.iter().rfold(0, |word, &bit| word << 1 | u64::from(bit)))
                .collect(),
            scalars: scalars.iter().map(|scalar| scalar.to_bits()).collect(),
        };
        let all = share(&self.topology.world, "optimizer step", &findings)?;

        let squares =
            all.iter().flat_map(|rank| rank.squares.as_chunks().0).map(|bytes| SquareSum::from_bytes(*bytes));
        let used: Vec<bool> = (0..used.len())
            .map(|id| all.iter().any(|rank| rank.used[id / 64] >> (id % 64) & 1 == 1))
            .collect();
        let scalars: Vec<Vec<f32>> =
            all.iter().map(|rank| rank.scalars.iter().map(|&bits| f32::from_bits(bits)).collect()).collect();
        if strict
            && let Some((spec, _)) = (self.specs.iter().zip(&used))
                .find(|(spec, used)| spec.is_trainable() && !spec.optional && spec.numel() > 0 && !**used)
        {
            return Err(Error::NoGradient { param: spec.name().to_owned() });
        }

        let loss_scale = self.scaler.scale();
        let grad_norm =
            squares.fold(SquareSum::default(), SquareSum::merge).norm().map(|norm| norm / loss_scale);
        let lr = self.schedule.lr(self.config.optimizer().lr(), self.updates);
        let any_used = used.contains(&true);
        if any_used && let Err(stuck) = self.scaler.update(grad_norm.is_none()) {
            return Err(Error::ScaleAtMinimum {
                param: self.first_non_finite_gradient()?,
                scale: stuck.scale,
            });
        }
        let applied = grad_norm.filter(|_| any_used);
        self.steps += 1;
        if let Some(norm) = applied {
            let excess =
                self.config.gradient_clipping().map_or(1.0, |limit| ((norm + 1e-6) / limit).max(1.0));
            let updated = self.update(&used, 1.0 / (loss_scale * excess));
            self.end_job_on_error(updated)?;
            self.updates += 1;
            self.note_update(norm, excess)?;
        } else if any_used {
            // No loss scale mends a forward pass.
            let forward_is_finite = scalars.iter().flatten().all(|scalar| scalar.is_finite());
            self.note_overflow(self.scaler.is_dynamic() && forward_is_finite)?;
        }
        Ok((StepReport { step: self.steps, grad_norm, lr, loss_scale, skipped: applied.is_none() }, scalars))
    }

    /// The squares of these parameters' gradients, and `scalars`: in one read if nothing is offloaded.
    pub(super) fn survey(
        &self,
        ids: impl Iterator<Item = ParamId>,
        scalars: &[View<'_>],
    ) -> Result<(SquareSum, Vec<f32>)> {
        let totals = ids.filter_map(|id| self.gradients.total(id));
        let rows = totals.map(|total| Row { tag: (), len: total.len(), arrays: vec![Access::Read(total)] });
        let (worker, mut squares, mut values) = (self.storage.worker(), SquareSum::default(), Vec::new());
        let mut unread = scalars;
        self.storage.stream(worker, rows.collect(), |pieces| {
            let gradients: Vec<_> = pieces.iter().map(|piece| piece.inputs[0]).collect();
            let along =
                if worker.is_host() == self.device().is_host() { std::mem::take(&mut unread) } else { &[] };
            let survey = worker.survey(&gradients, along)?;
            squares = squares.merge(survey.squares);
            values.extend(survey.scalars);
            Ok(())
        })?;
        if !unread.is_empty() {
            values = self.device().survey(&[], unread)?.scalars;
        }
        Ok((squares, values))
    }
}
