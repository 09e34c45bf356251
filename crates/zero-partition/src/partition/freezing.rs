//! Freezing and unfreezing parameters after their declaration.
//!
//! A parameter that has ever been trainable keeps its master weights and its optimizer state, and so stays declared
//! trainable: loading, checkpoints and exports treat it as any other. Freezing takes away only its gradient.

use zero_device::CopyJob;

use super::{Partition, Training};
use crate::agreement::{agree, together};
use crate::checkpoint::Checkpoint;
use crate::checkpoint::manifest::Overrides;
use crate::error::{Error, Result, warn};
use crate::param::{self, ParamId, ParamSpec};
use crate::storage::{Access, Row};

/// Whether a parameter trains.
pub(super) struct Role {
    declared: bool,
    now: bool,
    /// Whether a step has shown that gradients reach it.
    reached: bool,
}

/// The role of each parameter, and its declaration as the checkpoint has it. That is how it is loaded, before
/// [`Partition::restore_overrides`] gives it the role that it should have.
pub(super) fn as_saved(
    specs: Vec<ParamSpec>,
    checkpoint: Option<&Checkpoint>,
) -> (Vec<Role>, Vec<ParamSpec>) {
    let as_saved = |spec: ParamSpec| {
        let declared = spec.is_trainable();
        let saved = checkpoint.and_then(|checkpoint| checkpoint.param(spec.name()));
        let now = saved.filter(|_| can_train(&spec).is_ok()).map_or(declared, |saved| saved.trainable);
        let reached = now && saved.is_some_and(|saved| saved.updates > 0);
        (Role { declared, now, reached }, spec.with_trainable(now))
    };
    specs.into_iter().map(as_saved).unzip()
}

fn can_train(spec: &ParamSpec) -> Result<()> {
    param::check(&[spec.clone().with_trainable(true)])
}

impl Partition {
    /// Whether steps update the parameter now. [`set_trainable`](Self::set_trainable) has an example.
    pub fn is_trainable(&self, id: ParamId) -> bool {
        self.roles.get(id.0).is_some_and(|role| role.now)
    }

    /// Collective: freezes or unfreezes parameters, on whichever stages hold them.
    ///
    /// A frozen parameter has no gradient, so it leaves the norm, and no decay. As in PyTorch it keeps its master
    /// weights and its optimizer state, and goes on from them when it is unfrozen; for that reason
    /// [`params`](Self::params) still declares it trainable. One that never trained starts from its weights, with a
    /// state of zeros. Checkpoints hold these choices.
    ///
    /// An engine can unfreeze only what its model declared trainable, since frameworks decide that as they make a weight.
    ///
    /// ```
    /// # use zero_partition::{Buffer, Config, DType, Job, ParamId, ParamSpec, Setup};
    /// # let (comm, config) = (Job::new().join()?, Config::default());
    /// let specs = vec![ParamSpec::new("base", [1], DType::F32).frozen(), ParamSpec::new("head", [1], DType::F32)];
    /// let (mut partition, base, head) = (Setup::new(&comm, &config).partition(specs)?, ParamId::new(0), ParamId::new(1));
    /// partition.set_trainable(&[base], true)?;
    /// partition.set_trainable(&[head], false)?;
    /// assert!(partition.is_trainable(base) && !partition.is_trainable(head));
    /// partition.reduce_scatter(vec![(base, Some(Buffer::from_vec(vec![2f32])))])?;
    /// assert_eq!(partition.step()?.grad_norm(), Some(2.0));
    /// # anyhow::Ok(())
    /// ```
    ///
    /// # Errors
    /// On every rank, with nothing changed: if the ranks ask for different things, or a parameter to unfreeze cannot
    /// train, does not fit in memory, or would have missed the gradients that wait for the step.
    #[doc(alias = "requires_grad", alias = "freeze", alias = "unfreeze")]
    pub fn set_trainable(&mut self, ids: &[ParamId], trainable: bool) -> Result<()> {
        let mut ids = ids.to_vec();
        ids.sort_unstable();
        ids.dedup();
        let wish = if trainable { "trainable" } else { "frozen" };
        let fact = |&id: &ParamId| {
            let name = self.spec(id).map_or(format!("{id:?}"), |spec| format!("`{}`", spec.name()));
            (format!("the change to {name}"), wish.to_owned())
        };
        agree(&self.topology.world, ids.iter().map(fact).collect())?;
        ids.iter().try_for_each(|&id| self.spec(id).map(drop))?;
        ids.retain(|&id| self.is_trainable(id) != trainable);
        if trainable && !ids.is_empty() {
            // Otherwise stages would start their master weights from different values.
            self.share_tied_edits()?;
            let trainings = self.allocate_trainings(&ids);
            for (id, training) in together(&self.topology.world, "unfreeze parameters", trainings)? {
                let held = self.held[id.0].as_mut().expect("only those held were allocated");
                held.training = Some(training);
                held.fingerprint.set(None);
            }
        }
        for id in ids {
            let (spec, sums) = (&mut self.specs[id.0], self.gradients.sums());
            let changed = if trainable {
                (*spec, self.from_source[id.0]) = (spec.clone().with_trainable(true), false);
                sums.insert(id, spec.numel(), &self.sites[id.0])
            } else {
                sums.remove(id)
            };
            self.end_job_on_error(changed)?;
            self.roles[id.0].now = trainable;
            self.changes.unfroze |= trainable;
            self.note_change(id);
        }
        Ok(())
    }

    /// The master weights and the state of those among `ids` that this rank holds, and that have never trained.
    fn allocate_trainings(&mut self, ids: &[ParamId]) -> Result<Vec<(ParamId, Training)>> {
        if self.gradients.is_pending() {
            return Err(Error::Misuse(
                "a parameter cannot be unfrozen between a backward pass and its step; step first",
            ));
        }
        let mut trainings = Vec::new();
        for &id in ids {
            can_train(&self.specs[id.0])?;
            if self.global_batch.is_some() && !self.roles[id.0].declared {
                return Err(self.specs[id.0].error(
                    "was declared frozen, so its model computes no gradient for it; declare it trainable and freeze \
                     it before the first step, or resume from a checkpoint with it declared trainable",
                ));
            }
            let Some(held) = self.held[id.0].as_ref().filter(|held| held.training.is_none()) else {
                continue;
            };
            let spec = self.specs[id.0].clone().with_trainable(true);
            let mut training = self.training(&self.rates.groups, None, &spec, held.weight.len())?;
            let rows = training.master.as_mut().map(|master| Row {
                tag: (),
                len: self.range(id).len(),
                arrays: vec![Access::Read(&held.weight), Access::Write(master)],
            });
            let worker = self.storage.worker();
            self.storage.stream(worker, rows.into_iter().collect(), |pieces| {
                let casts = pieces
                    .into_iter()
                    .map(|mut piece| CopyJob { from: piece.inputs[0], to: piece.outputs.remove(0) });
                Ok(worker.copy(casts.collect())?)
            })?;
            trainings.push((id, training));
        }
        Ok(trainings)
    }

    pub(super) fn check_trainable(&self, id: ParamId) -> Result<()> {
        let spec = self.spec(id)?;
        if self.is_trainable(id) { Ok(()) } else { Err(Error::Frozen { param: spec.name().to_owned() }) }
    }

    /// Takes note of the parameters that a step's gradients reached. With `strict`, those that none has reached yet
    /// are an error, unless they are optional.
    pub(super) fn note_used(&mut self, used: &[bool], strict: bool) -> Result<()> {
        self.roles.iter_mut().zip(used).for_each(|(role, used)| role.reached |= used);
        let mut missed = (self.specs.iter().zip(&self.roles))
            .filter(|(spec, role)| strict && role.now && !role.reached && !spec.optional && spec.numel() > 0)
            .map(|(spec, _)| spec.name().to_owned());
        missed.next().map_or(Ok(()), |param| Err(Error::NoGradient { param, others: missed.collect() }))
    }

    /// What the caller has changed since the declarations, for a checkpoint.
    pub(super) fn overrides(&self) -> Overrides {
        let params = || self.specs.iter().zip(&self.roles);
        let changed = params().filter(|(_, role)| role.now != role.declared);
        let frozen = params().filter(|(spec, role)| spec.is_trainable() && !role.now);
        Overrides {
            rates: self.rates.saved(),
            trainable: changed.map(|(spec, role)| (spec.name().to_owned(), role.now)).collect(),
            frozen: frozen.map(|(spec, _)| spec.name().to_owned()).collect(),
        }
    }

    /// Collective: a parameter that the saved run froze or unfroze stays so, and any other follows its declaration.
    pub(super) fn restore_overrides(&mut self, saved: &Overrides) -> Result<()> {
        let reports = self.topology.world.rank() == 0;
        self.rates.restore(&saved.rates, reports);
        // By whether they are to train.
        let (mut ids, mut redeclared) = ([Vec::new(), Vec::new()], [Vec::new(), Vec::new()]);
        for (id, (spec, role)) in self.specs.iter().zip(&self.roles).enumerate() {
            let trained = role.now && !saved.frozen.contains(spec.name());
            let trains = saved.trainable.get(spec.name()).copied().unwrap_or(role.declared);
            ids[usize::from(trains)].extend((trains != role.now).then_some(ParamId(id)));
            redeclared[usize::from(trains)].extend((trains != trained).then(|| spec.name()));
        }
        for (names, verb) in redeclared.iter().zip(["frozen", "trainable"]).filter(|_| reports) {
            if let (count, Some(name)) = (names.len(), names.first()) {
                warn(&format!(
                    "{count} parameter(s), the first `{name}`, are now {verb}, unlike in the checkpoint"
                ));
            }
        }
        for (ids, trainable) in ids.iter().zip([false, true]).filter(|(ids, _)| !ids.is_empty()) {
            self.set_trainable(ids, trainable)?;
        }
        Ok(())
    }
}
