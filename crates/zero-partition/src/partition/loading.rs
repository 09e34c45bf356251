//! Filling a new partition's arrays: from a source, or from a checkpoint.

mod encoded;

use std::cell::Cell;
use std::collections::BTreeMap;

use zero_device::{CopyJob, Device, ViewMut};

use super::{Held, Partition, Training};
use crate::checkpoint::Checkpoint;
use crate::checkpoint::manifest::{MASTER, WEIGHT};
use crate::error::Result;
use crate::optimizer::{Group, check_state};
use crate::param::{ParamId, ParamSpec};
use crate::setup::Setup;
use crate::source::{self, Initialiser};
use crate::storage::{Access, Piece, Row};

impl Partition {
    pub(super) fn load(&mut self, setup: &Setup<'_>, ids: &[ParamId]) -> Result<()> {
        self.specs = self.specs.drain(..).map(|spec| spec.under(&self.config)).collect();
        check_state(&*self.optimizer, &self.specs)?;
        if let Some(checkpoint) = setup.checkpoint {
            checkpoint.check_fit(&self.specs, self.optimizer.state())?;
        }
        let tensors: Vec<_> =
            ids.iter().map(|id| self.specs[id.0].padded(self.topology.shards.size())).collect();
        for (id, weight) in ids.iter().zip(self.storage.shards(&self.topology.shards, &tensors)?) {
            let spec = &self.specs[id.0];
            let training = spec
                .is_trainable()
                .then(|| self.training(&setup.groups, setup.checkpoint, spec, weight.len()))
                .transpose()?;
            self.held[id.0] = Some(Held { weight, training, fingerprint: Cell::new(None) });
        }
        self.fill(setup)
    }

    /// Collective: the part of loading that ranks do together, once each has done its own.
    pub(super) fn finish_loading(&mut self, setup: &Setup<'_>) -> Result<()> {
        self.announce_lossy_keys();
        self.load_encoded(setup)?;
        self.add_secondary_shards()
    }

    pub(super) fn training(
        &self,
        groups: &BTreeMap<String, Group>,
        checkpoint: Option<&Checkpoint>,
        spec: &ParamSpec,
        len: usize,
    ) -> Result<Training> {
        let undefined =
            |name| spec.error(format!("is in optimizer group `{name}`; define it with `Setup::group`"));
        let group = spec.group.as_ref().map(|name| groups.get(name).ok_or_else(|| undefined(name)));
        let group = group.transpose()?.copied().unwrap_or_default();
        let lr = group.lr.unwrap_or(self.config.optimizer().lr());
        let weight_decay = group.weight_decay.unwrap_or(self.config.optimizer().weight_decay());
        if ![lr, weight_decay].iter().all(|value| value.is_finite() && *value >= 0.0) {
            return Err(spec.error(format!(
                "has rate {lr} and weight decay {weight_decay}; use finite values from 0 up"
            )));
        }
        if lr > 0.0 && self.config.optimizer().lr() == 0.0 && self.schedule.lr(0.0, 2) > 0.0 {
            return Err(spec.error(format!(
                "has rate {lr}, which the scheduler takes as a multiple of the config's rate of 0; \
                 set `optimizer.params.lr`"
            )));
        }
        let own_master = crate::layout::has_own_master(spec, self.storage.offloads());
        Ok(Training {
            master: own_master.then(|| self.storage.state(len)).transpose()?,
            state: self
                .optimizer
                .state_of(spec)
                .iter()
                .map(|_| self.storage.state(len))
                .collect::<Result<_>>()?,
            updates: checkpoint
                .and_then(|checkpoint| checkpoint.param(spec.name()))
                .map_or(0, |saved| saved.updates),
            weight_decay,
        })
    }

    /// Each rank reads only its own ranges. Master weights start from the rounded weights, as in DeepSpeed.
    fn fill(&mut self, setup: &Setup<'_>) -> Result<()> {
        let ranges: Vec<_> = (0..self.specs.len()).map(|id| self.range(ParamId(id))).collect();
        let mut rows = Vec::new();
        for ((spec, range), held) in self.specs.iter().zip(ranges).zip(&mut self.held) {
            let (Some(Held { weight, training, .. }), None) = (held, spec.encoding()) else { continue };
            let saved = setup.checkpoint.filter(|checkpoint| checkpoint.holds(spec.name()));
            let (master, state) =
                training.as_mut().map(|training| (training.master.as_mut(), &mut training.state)).unzip();
            let master = master.flatten();
            let tag = (spec, range.start, saved, master.is_some());
            let state = state.filter(|_| saved.is_some()).into_iter().flatten();
            let arrays = [weight].into_iter().chain(master).chain(state).map(Access::Write).collect();
            rows.push(Row { tag, len: range.len(), arrays });
        }

        let initialiser = Initialiser::new(self.seed);
        let (source, host, optimizer) =
            (setup.source.unwrap_or(&initialiser), &self.storage.host, &self.optimizer);
        let fill = |piece: Piece<'_, (&ParamSpec, usize, Option<&Checkpoint>, bool)>| {
            let &(spec, first, saved, own_master) = piece.tag;
            let (start, mut outputs) = (first + piece.start, piece.outputs.into_iter());
            let mut weight = outputs.next().expect("every row starts with the weight");
            let mut master = own_master.then(|| outputs.next()).flatten();
            let Some(checkpoint) = saved else {
                source::fill(source, spec, start, weight.reborrow().host()?)?;
                return master.map_or(Ok(()), |master| cast(host, &weight, master));
            };
            let read = |field, out: ViewMut<'_>| checkpoint.read(spec.name(), field, start, out.host()?);
            read(
                if spec.is_trainable() { MASTER } else { WEIGHT },
                master.as_mut().map_or(weight.reborrow(), ViewMut::reborrow),
            )?;
            optimizer.state_of(spec).iter().zip(outputs).try_for_each(|(field, out)| read(field, out))?;
            master.map_or(Ok(()), |master| cast(host, &master, weight.reborrow()))?;
            source::check_finite(spec, start, weight.host()?.bytes()).map_err(|_| {
                checkpoint.misfit(format!("its `{}` is not finite; resume from an earlier one", spec.name()))
            })
        };
        self.storage.stream(host, rows, |pieces| pieces.into_iter().try_for_each(fill))?;
        self.storage.flush()
    }

    /// Collective: takes over the counters, and checks the frozen weights that came from their source.
    pub(super) fn take_up(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        let saved = &checkpoint.manifest;
        (self.steps, self.updates) = (saved.steps, saved.updates);
        self.scaler.restore(saved.loss_scaler);
        self.health.trouble = saved.trouble.clone();
        let left_out = |id: ParamId| !checkpoint.holds(self.specs[id.0].name());
        for (id, found) in self.tallies(left_out)?.into_iter().enumerate() {
            if left_out(ParamId(id)) {
                checkpoint.check_fingerprint(self.specs[id].name(), found)?;
            } else {
                self.from_source[id] = false;
            }
        }
        Ok(())
    }
}

fn cast(host: &Device, from: &ViewMut<'_>, to: ViewMut<'_>) -> Result<()> {
    Ok(host.copy(vec![CopyJob { from: from.as_view(), to }])?)
}
