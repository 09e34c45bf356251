//! Which parameters are gathered: prefetch and release within the config's budgets.
//!
//! Every decision follows from the *itinerary*, the units that will run next, and never from data or timing. So
//! all ranks of a stage make the same gathers in the same order.

use std::collections::VecDeque;

use zero_comm::Pending;
use zero_device::Buffer;

use super::Model;
use crate::config::Zero;
use crate::error::{Error, Result};
use crate::param::{ParamId, ParamSpec, UnitSpec};
use crate::partition::Partition;

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Sharded,
    Gathering,
    Installed,
}

struct Param {
    state: State,
    numel: usize,
    persistent: bool,
    trainable: bool,
}

pub(super) struct Residency {
    params: Vec<Param>,
    /// Each unit's parameters, and the elements of those that are not persistent.
    units: Vec<(Vec<ParamId>, usize)>,
    /// This stage's units: how the next batch will begin.
    next_batch: Vec<usize>,
    itinerary: VecDeque<usize>,
    gathers: VecDeque<(Vec<ParamId>, Pending<Vec<Buffer>>)>,
    /// Elements gathering, and gathering or installed. Persistent parameters are outside the budgets.
    gathering: usize,
    live: usize,
    largest_unit: usize,
    budgets: Zero,
}

impl Residency {
    pub fn new(partition: &Partition, units: &[UnitSpec], own_units: Vec<usize>, budgets: Zero) -> Self {
        let param = |spec: &ParamSpec| Param {
            state: State::Sharded,
            numel: spec.numel(),
            persistent: false,
            trainable: spec.is_trainable(),
        };
        let mut params: Vec<_> = partition.params().iter().map(param).collect();
        partition.persistent().iter().for_each(|id| params[id.0].persistent = true);
        let units: Vec<_> = units
            .iter()
            .map(|unit| (unit.params().to_vec(), unit.params().iter().map(|id| params[id.0].cost()).sum()))
            .collect();
        Self {
            largest_unit: own_units.iter().map(|&unit| units[unit].1).max().unwrap_or(0),
            params,
            units,
            next_batch: own_units,
            itinerary: VecDeque::new(),
            gathers: VecDeque::new(),
            gathering: 0,
            live: 0,
            budgets,
        }
    }

    /// Replaces the itinerary. A wrong one costs time or memory, never correctness.
    pub fn expect(&mut self, units: impl IntoIterator<Item = usize>) {
        self.itinerary = units.into_iter().collect();
    }

    /// Installs the unit's parameters, and starts gathering what comes after it.
    pub fn enter(&mut self, unit: usize, partition: &Partition, model: &mut impl Model) -> Result<()> {
        if self.itinerary.pop_front() != Some(unit) {
            self.itinerary.clear();
        }
        self.gather(self.sharded(unit).collect(), partition)?;
        while self.units[unit].0.iter().any(|id| self.params[id.0].state == State::Gathering) {
            self.install_oldest(partition, model)?;
        }
        self.prefetch(partition)?;
        // An offloaded shard has two journeys, so its first starts one unit before its gather.
        let mut unfetched =
            self.itinerary.iter().take(2 * self.next_batch.len()).filter(|_| partition.offloads());
        match unfetched.find(|&&unit| self.sharded(unit).next().is_some()) {
            Some(&unit) => partition.read_ahead(self.sharded(unit)),
            None => Ok(()),
        }
    }

    /// Evicts the unit's parameters, except those that are needed again soon and fit the budget.
    pub fn leave(&mut self, unit: usize, partition: &Partition, model: &mut impl Model) -> Result<()> {
        for index in 0..self.units[unit].0.len() {
            let id = self.units[unit].0[index];
            if self.params[id.0].persistent {
                continue;
            }
            let room = self.live + self.largest_unit <= self.budgets.max_live_parameters();
            if !self.needed_within(id, if room { self.budgets.max_reuse_distance() } else { 0 }) {
                self.evict(id, partition, model)?;
            }
        }
        Ok(())
    }

    /// Drops the gathered copies of the parameters that `changing` picks, before their shards change.
    pub fn forget(
        &mut self,
        changing: impl Fn(ParamId) -> bool,
        partition: &Partition,
        model: &mut impl Model,
    ) -> Result<()> {
        while !self.gathers.is_empty() {
            self.install_oldest(partition, model)?;
        }
        (0..self.params.len())
            .map(ParamId)
            .filter(|&id| changing(id))
            .try_for_each(|id| self.evict(id, partition, model))
    }

    /// Installs the persistent parameters that are not, in one gather.
    pub fn restore_persistent(&mut self, partition: &Partition, model: &mut impl Model) -> Result<()> {
        let missing =
            partition.persistent().iter().copied().filter(|id| self.params[id.0].state == State::Sharded);
        self.gather(missing.collect(), partition)?;
        self.forget(|_| false, partition, model)
    }

    fn sharded(&self, unit: usize) -> impl Iterator<Item = ParamId> {
        self.units[unit].0.iter().copied().filter(|id| self.params[id.0].state == State::Sharded)
    }

    /// Whether at most `distance` other elements are used before the parameter is.
    fn needed_within(&self, id: ParamId, distance: usize) -> bool {
        // A frozen parameter's copy stays right through the step, and into the next batch.
        let beyond = self.next_batch.iter().filter(|_| !self.params[id.0].trainable);
        let mut between = 0;
        for &unit in self.itinerary.iter().chain(beyond) {
            let (params, elements) = &self.units[unit];
            if params.binary_search(&id).is_ok() {
                return true;
            }
            between += elements;
            if between > distance {
                break;
            }
        }
        false
    }

    /// Whole units while they fit, and part of one only if nothing else would be in flight.
    fn prefetch(&mut self, partition: &Partition) -> Result<()> {
        for ahead in 0..self.itinerary.len().min(2 * self.next_batch.len()) {
            let mut room = (self.budgets.prefetch_bucket_size().saturating_sub(self.gathering))
                .min(self.budgets.max_live_parameters().saturating_sub(self.live));
            let mut ids: Vec<_> = self.sharded(self.itinerary[ahead]).collect();
            let wanted = ids.len();
            ids.retain(|id| room.checked_sub(self.params[id.0].cost()).map(|left| room = left).is_some());
            let whole = ids.len() == wanted;
            if whole || self.gathers.is_empty() {
                self.gather(ids, partition)?;
            }
            if !whole {
                break;
            }
        }
        Ok(())
    }

    fn gather(&mut self, ids: Vec<ParamId>, partition: &Partition) -> Result<()> {
        if !ids.is_empty() {
            let pending = partition.allgather_params_coalesced(&ids)?;
            for id in &ids {
                let param = &mut self.params[id.0];
                param.state = State::Gathering;
                self.gathering += param.cost();
                self.live += param.cost();
            }
            self.gathers.push_back((ids, pending));
        }
        Ok(())
    }

    fn install_oldest(&mut self, partition: &Partition, model: &mut impl Model) -> Result<()> {
        let lost = Error::Misuse("weights were lost in an earlier failure; start the job again");
        let (ids, pending) = self.gathers.pop_front().ok_or(lost)?;
        for (id, full) in ids.into_iter().zip(pending.wait()?) {
            let name = partition.params()[id.0].name();
            model.install(id, full).map_err(Error::callback(|| format!("installing `{name}`")))?;
            self.params[id.0].state = State::Installed;
            self.gathering -= self.params[id.0].cost();
        }
        Ok(())
    }

    fn evict(&mut self, id: ParamId, partition: &Partition, model: &mut impl Model) -> Result<()> {
        let param = &mut self.params[id.0];
        if param.state == State::Installed {
            param.state = State::Sharded;
            self.live -= param.cost();
            let name = partition.params()[id.0].name();
            if let Some(buffer) = model.evict(id).map_err(Error::callback(|| format!("evicting `{name}`")))? {
                partition.device().recycle(buffer);
            }
        }
        Ok(())
    }
}

impl Param {
    /// What it takes of the budgets.
    fn cost(&self) -> usize {
        if self.persistent { 0 } else { self.numel }
    }
}
