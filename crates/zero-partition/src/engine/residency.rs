//! Carries out the gathers and releases that [`Gathers`] decides on.

use std::collections::VecDeque;

use zero_comm::Pending;
use zero_device::Buffer;

use super::Model;
use crate::config::Config;
use crate::error::{Error, Result};
use crate::layout::{Action, Gathers, Layout};
use crate::param::{ParamId, ParamSpec, UnitSpec};
use crate::partition::Partition;

pub(super) struct Residency {
    pub layout: Layout,
    /// The most elements of a collective that is not a unit's.
    pub bucket: usize,
    gathers: Gathers,
    pending: VecDeque<Pending<Vec<Buffer>>>,
    /// Whether an action failed, so that the model's weights are not what `gathers` takes them to be.
    failed: bool,
}

impl Residency {
    pub fn new(config: &Config, specs: &[ParamSpec], units: &[UnitSpec], layout: Layout) -> Self {
        Self {
            gathers: Gathers::new(config, specs, units, &layout),
            layout,
            bucket: config.zero().allgather_bucket_size(),
            pending: VecDeque::new(),
            failed: false,
        }
    }

    /// Replaces the itinerary. A wrong one costs time or memory, never correctness.
    pub fn expect(&mut self, units: impl IntoIterator<Item = usize>) {
        self.gathers.expect(units);
    }

    /// Installs the unit's parameters, and starts gathering what comes after it.
    pub fn enter(&mut self, unit: usize, partition: &Partition, model: &mut impl Model) -> Result<()> {
        self.gathers.enter(unit);
        self.act(partition, model)?;
        // An offloaded shard is read one unit before its gather.
        if partition.offloads() { partition.read_ahead(self.gathers.upcoming()) } else { Ok(()) }
    }

    /// Evicts the unit's parameters, except those that are needed again soon and fit the budget.
    pub fn leave(&mut self, unit: usize, partition: &Partition, model: &mut impl Model) -> Result<()> {
        self.gathers.leave(unit, |id| partition.is_trainable(id));
        self.act(partition, model)
    }

    /// Drops the gathered copies of the parameters that `changing` picks, before their shards change.
    pub fn forget(
        &mut self,
        changing: impl Fn(ParamId) -> bool,
        partition: &Partition,
        model: &mut impl Model,
    ) -> Result<()> {
        self.gathers.forget(changing);
        self.act(partition, model)
    }

    /// Installs the persistent parameters that are not, a bucket at a time.
    pub fn restore_persistent(&mut self, partition: &Partition, model: &mut impl Model) -> Result<()> {
        self.gathers.restore_persistent();
        self.act(partition, model)
    }

    /// Installs all the stage's parameters, and returns those that had to be gathered, in order.
    pub fn install_all(&mut self, partition: &Partition, model: &mut impl Model) -> Result<Vec<ParamId>> {
        let gathered = self.gathers.install_all();
        self.act(partition, model).map(|()| gathered)
    }

    fn act(&mut self, partition: &Partition, model: &mut impl Model) -> Result<()> {
        let actions = self.gathers.actions();
        if std::mem::replace(&mut self.failed, true) {
            return Err(Error::Misuse("weights were lost in an earlier failure; start the job again"));
        }
        for action in actions {
            match action {
                Action::Gather(ids) => self.pending.push_back(partition.allgather_params_coalesced(&ids)?),
                Action::Install(ids) => {
                    let pending = self.pending.pop_front().expect("each install follows its gather");
                    install(&ids, pending.wait()?, partition, model)?;
                }
                Action::Evict(id) => evict(id, partition, model)?,
            }
        }
        self.failed = false;
        Ok(())
    }
}

pub(super) fn install(
    ids: &[ParamId],
    buffers: Vec<Buffer>,
    partition: &Partition,
    model: &mut impl Model,
) -> Result<()> {
    ids.iter().zip(buffers).try_for_each(|(&id, full)| {
        let name = partition.params()[id.0].name();
        model.install(id, full).map_err(Error::callback(|| format!("installing `{name}`")))
    })
}

pub(super) fn evict(id: ParamId, partition: &Partition, model: &mut impl Model) -> Result<()> {
    let name = partition.params()[id.0].name();
    if let Some(buffer) = model.evict(id).map_err(Error::callback(|| format!("evicting `{name}`")))? {
        partition.device().recycle(buffer);
    }
    Ok(())
}
