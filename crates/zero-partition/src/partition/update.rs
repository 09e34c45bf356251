//! One pass over each shard, which hands it to the optimizer.

mod whole;

use zero_device::{CopyJob, Device, ViewMut};

use super::{Held, Partition};
use crate::error::{Error, Result};
use crate::optimizer::{Optimizer, Update};
use crate::param::{ParamId, ParamSpec};
use crate::storage::{Access, Array, Piece, Row};

/// A parameter that is to be updated, and all that its [`Update`] holds besides the views.
#[derive(Clone, Copy)]
struct Due {
    id: ParamId,
    count: u64,
    lr: f64,
    betas: Option<(f64, f64)>,
    weight_decay: f64,
    gradient_scale: f64,
    /// The number of arrays of state.
    states: usize,
}

impl Partition {
    /// Collective, if the optimizer needs any parameter whole.
    pub(super) fn update(&mut self, used: &[bool], gradient_scale: f64) -> Result<()> {
        let (betas, mut due) = (self.schedule.betas(self.updates), Vec::new());
        for (id, held) in self.held.iter_mut().enumerate().filter(|(id, _)| used[*id]) {
            let (id, training) = (ParamId(id), held.as_mut().and_then(|held| held.training.as_mut()));
            let Some(training) = training.filter(|_| self.gradients.total(id).is_some()) else { continue };
            training.updates += 1;
            let (spec, settings) = (&self.specs[id.0], self.config.optimizer());
            let group = spec.group.as_deref();
            // As in DeepSpeed, a group's own rate wins over `muon_lr` and `adam_lr`.
            let share = if self.rates.is_own(group) {
                1.0
            } else {
                settings.lr_share(self.optimizer.needs_whole(spec))
            };
            let lr = share * self.rates.of(group);
            let (count, weight_decay, states) =
                (training.updates, training.weight_decay, training.state.len());
            due.push(Due { id, count, lr, betas, weight_decay, gradient_scale, states });
        }
        // A lone rank's shards are whole parameters, unless they have to be streamed.
        let in_place = self.topology.shards.size() == 1
            && !self.storage.offloads()
            && (self.device().is_host() || self.optimizer.uses_gpu());
        let (whole, sharded): (Vec<_>, Vec<_>) = due.into_iter().partition(|due| {
            let spec = &self.specs[due.id.0];
            !in_place && spec.numel() > 0 && self.optimizer.needs_whole(spec)
        });
        self.update_shards(&sharded)?;
        self.update_whole(&whole)
    }

    /// `due` is in the order of the ids.
    fn update_shards(&mut self, due: &[Due]) -> Result<()> {
        let ranges: Vec<_> = due.iter().map(|due| self.range(due.id)).collect();
        let (mut helds, mut rows) = (self.held.iter_mut().enumerate(), Vec::new());
        for (due, range) in due.iter().zip(ranges) {
            let held = helds.find(|(id, _)| *id == due.id.0).and_then(|(_, held)| held.as_mut());
            let mut arrays = vec![Access::Read(self.gradients.total(due.id).expect("it is due"))];
            arrays.extend(outputs(held.expect("it is due"), Access::Update));
            rows.push(Row { tag: (*due, range.start), len: range.len(), arrays });
        }
        let worker = if self.optimizer.uses_gpu() { self.storage.worker() } else { &self.storage.host };
        self.storage.stream(worker, rows, |pieces| apply(&mut *self.optimizer, worker, &self.specs, pieces))
    }
}

/// What an update writes: the state and the master, each with this `access`, and the weights if they are another array.
fn outputs<'a>(held: &'a mut Held, access: fn(&'a mut Array) -> Access<'a>) -> Vec<Access<'a>> {
    let training = held.training.as_mut().expect("only what trains is due");
    let mut arrays: Vec<_> = training.state.iter_mut().map(access).collect();
    match &mut training.master {
        Some(master) => arrays.extend([access(master), Access::Write(&mut held.weight)]),
        None => arrays.push(access(&mut held.weight)),
    }
    arrays
}

/// Has the optimizer update `pieces`. Each has the gradient as its input, then [`outputs`], and is tagged with the place
/// of its row in the parameter.
fn apply(
    optimizer: &mut dyn Optimizer,
    worker: &Device,
    specs: &[ParamSpec],
    mut pieces: Vec<Piece<'_, (Due, usize)>>,
) -> Result<()> {
    if pieces.is_empty() {
        return Ok(());
    }
    let fused = optimizer.writes_weights();
    let updates = pieces.iter_mut().map(|piece| {
        let &(Due { id, count, lr, betas, weight_decay, gradient_scale, states }, first) = piece.tag;
        let mut outputs = piece.outputs.iter_mut().map(ViewMut::reborrow);
        Update {
            id,
            shape: specs[id.0].shape(),
            offset: first + piece.start,
            count,
            lr,
            betas,
            weight_decay,
            gradient_scale,
            gradient: piece.inputs[0],
            state: outputs.by_ref().take(states).collect(),
            master: outputs.next().expect("the master follows the state"),
            weight: outputs.next().filter(|_| fused),
        }
    });
    optimizer.update(worker, updates.collect()).map_err(Error::callback(|| "the optimizer".into()))?;

    let casts = pieces.iter_mut().filter_map(|piece| match &mut piece.outputs[piece.tag.0.states..] {
        [master, weight] if !fused => Some(CopyJob { from: master.as_view(), to: weight.reborrow() }),
        _ => None,
    });
    Ok(worker.copy(casts.collect())?)
}
