//! One pass over each shard, which hands it to the optimizer.

use zero_device::{CopyJob, ViewMut};

use super::{Held, Partition};
use crate::error::{Error, Result};
use crate::optimizer::Update;
use crate::param::ParamId;
use crate::storage::{Access, Row};

impl Partition {
    pub(super) fn update(&mut self, used: &[bool], gradient_scale: f64) -> Result<()> {
        let lens: Vec<_> = (0..used.len()).map(|id| self.range(ParamId(id)).len()).collect();
        let mut rows = Vec::new();
        for (id, held) in self.held.iter_mut().enumerate().filter(|(id, _)| used[*id]) {
            let total = self.gradients.total(ParamId(id));
            let (Some(Held { weight, training: Some(training), .. }), Some(total)) = (held, total) else {
                continue;
            };
            training.updates += 1;
            let lr = match training.lr {
                // If the config's rate is 0 too, the schedule could not tell this group from the default one.
                Some(0.0) => 0.0,
                own => self.schedule.lr(own.unwrap_or(self.config.optimizer().lr()), self.updates),
            };
            let tag = (ParamId(id), training.updates, lr, training.weight_decay);
            let mut arrays = vec![Access::Read(total)];
            arrays.extend(training.state.iter_mut().map(Access::Update));
            match &mut training.master {
                Some(master) => arrays.extend([Access::Update(master), Access::Write(weight)]),
                None => arrays.push(Access::Update(weight)),
            }
            rows.push(Row { tag, len: lens[id], arrays });
        }

        let betas = self.schedule.betas(self.updates);
        let (worker, optimizer) = (self.storage.worker(), &mut self.optimizer);
        let (states, fused) = (optimizer.state().len(), optimizer.writes_weights());
        self.storage.stream(worker, rows, |mut pieces| {
            let updates = pieces.iter_mut().map(|piece| {
                let &(id, count, lr, weight_decay) = piece.tag;
                let mut outputs = piece.outputs.iter_mut().map(ViewMut::reborrow);
                let state = outputs.by_ref().take(states).collect();
                let master = outputs.next().expect("the master follows the state");
                let (gradient, weight) = (piece.inputs[0], outputs.next().filter(|_| fused));
                Update { id, count, lr, betas, weight_decay, gradient_scale, gradient, master, state, weight }
            });
            optimizer
                .update(worker, updates.collect())
                .map_err(Error::callback(|| "the optimizer".into()))?;

            let casts = pieces.iter_mut().filter_map(|piece| match &mut piece.outputs[states..] {
                [master, weight] if !fused => Some(CopyJob { from: master.as_view(), to: weight.reborrow() }),
                _ => None,
            });
            Ok(worker.copy(casts.collect())?)
        })
    }
}
