//! The optimizer step: one verdict for all ranks and stages, then the update.

use zero_device::{SquareSum, View};

use super::Partition;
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

    /// The learning rate that the default group had in this step. [`Partition::last_lr`] has those of the others.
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

/// What the ranks have found in their gradients, put together.
pub(super) struct Verdict {
    /// Unscaled, or `None` if a gradient is not finite.
    pub norm: Option<f64>,
    /// Which parameters got a gradient on any rank.
    used: Vec<bool>,
    /// Whether some stage has yet to share its edit of a tied weight.
    tied_edits: bool,
    /// Whether all ranks have the same learning rates.
    same_rates: bool,
    /// Each rank's.
    scalars: Vec<Vec<f32>>,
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
    /// on all. It is refused while a gather of a trainable parameter is in flight, if the ranks' learning rates differ,
    /// and on the partition of an engine, which has [its own](crate::Engine::step).
    pub fn step(&mut self) -> Result<StepReport> {
        if self.global_batch.is_some() {
            return Err(Error::Misuse(
                "this partition is an engine's; call `step` on the engine or the pipeline",
            ));
        }
        Ok(self.step_sharing(&[], false)?.0)
    }

    /// A step that also returns every rank's `scalars`, which share its one read and its one exchange.
    /// With `strict`, a parameter that has never had a gradient is an error, unless it is optional.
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
        if self.gradients.is_spent() {
            self.open_gradients()?;
        }
        let rates = self.next_rates();
        let Verdict { norm: grad_norm, used, tied_edits, same_rates, scalars } =
            self.verdict("optimizer step", rates.fingerprint(), scalars)?;
        self.adopt_rates(rates, same_rates)?;
        if tied_edits {
            self.share_tied_edits()?;
        }
        self.gradients.spend(self.scaler.scale());
        self.note_used(&used, strict)?;

        let (loss_scale, lr) = (self.scaler.scale(), self.rates.of(None));
        let any_used = used.contains(&true);
        if any_used {
            self.move_scale(grad_norm.is_none())?;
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
            self.note_overflow(self.steps, self.scaler.is_dynamic() && forward_is_finite)?;
        }
        Ok((StepReport { step: self.steps, grad_norm, lr, loss_scale, skipped: applied.is_none() }, scalars))
    }

    /// Collective: completes the gradients, and compares what the ranks find in them, in one exchange.
    pub(super) fn verdict(&self, call: &str, rates: u64, scalars: &[View<'_>]) -> Result<Verdict> {
        let used = &self.settled()?.used;
        let (squares, scalars) =
            self.end_job_on_error(self.survey(self.first_copies().map(|(id, _)| id), scalars))?;
        let flags = [used, &[self.has_tied_edits()][..]].concat();
        let bits: Vec<u8> = flags
            .chunks(8)
            .map(|bits| bits.iter().rfold(0, |byte, &bit| byte << 1 | u8::from(bit)))
            .collect();
        let (rates, mut any) = (rates.to_le_bytes(), vec![0; bits.len()]);
        let mine = [&squares.to_bytes()[..], &rates, &bits, bytemuck::cast_slice(&scalars)].concat();

        let (mut squares, mut same_rates, mut scalars) = (SquareSum::default(), true, Vec::new());
        for findings in self.topology.world.exchange(call, &mine)? {
            let (theirs, rest) = findings.split_first_chunk().expect("ranks make the same call");
            let (their_rates, rest) = rest.split_at(rates.len());
            let (bits, rest) = rest.split_at(any.len());
            squares = squares.merge(SquareSum::from_bytes(*theirs));
            same_rates &= their_rates == rates;
            any.iter_mut().zip(bits).for_each(|(any, bits)| *any |= bits);
            scalars.push(bytemuck::pod_collect_to_vec(rest));
        }
        let flag = |index: usize| any[index / 8] >> (index % 8) & 1 == 1;
        Ok(Verdict {
            norm: squares.norm().map(|norm| norm / self.scaler.scale()),
            used: (0..used.len()).map(flag).collect(),
            tied_edits: flag(used.len()),
            same_rates,
            scalars,
        })
    }

    /// Collective: gives the loss scale a verdict.
    pub(super) fn move_scale(&mut self, overflow: bool) -> Result<()> {
        let Err(stuck) = self.scaler.update(overflow) else { return Ok(()) };
        Err(Error::ScaleAtMinimum { param: self.first_non_finite_gradient()?, scale: stuck.scale })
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
