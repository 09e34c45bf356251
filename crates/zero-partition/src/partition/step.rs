//! The optimizer step: one verdict for all ranks and stages, then one pass over each shard.

use serde::{Deserialize, Serialize};
use zero_comm::shard_range;
use zero_device::{CopyJob, SquareSum, View};

use super::{Held, Partition};
use crate::agreement::share;
use crate::{Error, ParamId, Result, Update};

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
    /// If gradients overflow at the minimum loss scale, or a gather of a trainable parameter is in flight.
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
        // First, so that a gather in flight refuses the step before any gradient is spent.
        for held in self.held.iter_mut().flatten().filter(|held| held.training.is_some()) {
            self.topology.shards.edit(&mut held.shard)?;
        }
        let used = self.gradients.settle(&self.specs, self.config.zero().reduce_bucket_size())?;
        let counted: Vec<_> = self.counted().map(|(_, gradient)| gradient).collect();
        let survey = self.device().survey(&counted, scalars)?;
        let findings = Findings {
            squares: survey.squares.to_bytes().into(),
            used: used
                .chunks(64)
                .map(|bits| bits.iter().rfold(0, |word, &bit| word << 1 | u64::from(bit)))
                .collect(),
            scalars: survey.scalars.iter().map(|scalar| scalar.to_bits()).collect(),
        };
        let all = share(&self.topology.world, "optimizer step", &findings)?;

        let squares =
            all.iter().flat_map(|rank| rank.squares.as_chunks().0).map(|bytes| SquareSum::from_bytes(*bytes));
        let used: Vec<bool> = (0..used.len())
            .map(|id| all.iter().any(|rank| rank.used[id / 64] >> (id % 64) & 1 == 1))
            .collect();
        let scalars =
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
            return Err(Error::ScaleAtMinimum { param: self.first_non_finite()?, scale: stuck.scale });
        }
        let applied = grad_norm.filter(|_| any_used);
        if let Some(norm) = applied {
            let excess =
                self.config.gradient_clipping().map_or(1.0, |limit| ((norm + 1e-6) / limit).max(1.0));
            self.update(&used, 1.0 / (loss_scale * excess))?;
            self.updates += 1;
        }
        self.steps += 1;
        Ok((StepReport { step: self.steps, grad_norm, lr, loss_scale, skipped: applied.is_none() }, scalars))
    }

    /// The gradient shards that this rank adds to the norm, so that each element counts once in the job.
    fn counted(&self) -> impl Iterator<Item = (ParamId, View<'_>)> {
        let first_copy =
            |id: &ParamId| self.topology.replicas.rank() == 0 && self.homes[id.0] == self.topology.stage();
        (0..self.specs.len())
            .map(ParamId)
            .filter(first_copy)
            .filter_map(|id| Some((id, self.gradients.total(id)?.view())))
    }

    /// Collective: the name of the first parameter with a gradient that is not finite.
    fn first_non_finite(&self) -> Result<String> {
        let mut first = None;
        for (id, gradient) in self.counted() {
            if self.device().survey(&[gradient], &[])?.squares.norm().is_none() {
                first = Some(id.0);
                break;
            }
        }
        let first = share(&self.topology.world, "find the overflow", &first)?.into_iter().flatten().min();
        Ok(first.map(|id| self.specs[id].name().to_owned()).unwrap_or_default())
    }

    fn update(&mut self, used: &[bool], gradient_scale: f64) -> Result<()> {
        let (comm, device) = (&self.topology.shards, self.topology.world.device());
        let fused = self.optimizer.writes_weights();
        let mut shards = Vec::new();
        for (id, held) in self.held.iter_mut().enumerate().filter(|(id, _)| used[*id]) {
            if let (Some(Held { shard, training: Some(training) }), Some(gradient)) =
                (held, self.gradients.total(ParamId(id)))
            {
                let valid = 0..shard_range(shard.numel(), comm.size(), comm.rank()).len();
                shards.push((ParamId(id), comm.edit(shard)?, training, gradient, valid));
            }
        }

        let updates = shards.iter_mut().map(|(id, weight, training, gradient, valid)| {
            training.updates += 1;
            let weight = weight.view_mut().range(valid.clone());
            let (master, weight) = match &mut training.master {
                Some(master) => (master.view_mut().range(valid.clone()), fused.then_some(weight)),
                None => (weight, None),
            };
            Update {
                id: *id,
                count: training.updates,
                lr: self.schedule.lr(training.lr, self.updates),
                weight_decay: training.weight_decay,
                gradient_scale,
                gradient: gradient.view().range(valid.clone()),
                master,
                state: training.state.iter_mut().map(|state| state.view_mut().range(valid.clone())).collect(),
                weight,
            }
        });
        self.optimizer
            .update(device, updates.collect())
            .map_err(Error::callback(|| "the optimizer".into()))?;

        if !fused {
            let casts = shards.iter_mut().filter_map(|(_, weight, training, ..)| {
                Some(CopyJob { from: training.master.as_ref()?.view(), to: weight.view_mut() })
            });
            device.copy(casts.collect())?;
        }
        Ok(())
    }
}
