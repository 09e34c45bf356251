//! When parameters are gathered and released: prefetch and reuse within the config's budgets.
//!
//! Every decision follows from the *itinerary*, the units that will run next, and never from data or timing. So
//! all ranks of a stage make the same gathers in the same order.

use std::collections::VecDeque;

use super::Layout;
use crate::buckets::buckets;
use crate::config::{Config, Zero};
use crate::param::{ParamId, ParamSpec, UnitSpec};

/// One thing for the engine to do.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Action {
    /// Start one collective.
    Gather(Vec<ParamId>),
    /// Wait for the oldest gather, which is of these, and give the result to the model.
    Install(Vec<ParamId>),
    Evict(ParamId),
}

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
}

impl Param {
    /// What it takes of the budgets.
    fn cost(&self) -> usize {
        if self.persistent { 0 } else { self.numel }
    }
}

/// The state of a stage's parameters. Its methods decide, and queue [`actions`](Self::actions).
pub(crate) struct Gathers {
    params: Vec<Param>,
    held: Vec<ParamId>,
    /// Each unit's parameters, and the elements of those that are not persistent.
    units: Vec<(Vec<ParamId>, usize)>,
    /// This stage's units: how the next batch will begin.
    next_batch: Vec<usize>,
    itinerary: VecDeque<usize>,
    in_flight: VecDeque<Vec<ParamId>>,
    /// Elements gathering, and gathering or installed. Persistent parameters are outside the budgets.
    gathering: usize,
    live: usize,
    largest_unit: usize,
    budgets: Zero,
    /// Whether prefetch follows the model's units, and the budgets only add to that.
    follows_units: bool,
    actions: Vec<Action>,
}

impl Gathers {
    pub fn new(config: &Config, specs: &[ParamSpec], units: &[UnitSpec], layout: &Layout) -> Self {
        let param =
            |spec: &ParamSpec| Param { state: State::Sharded, numel: spec.numel(), persistent: false };
        let mut params: Vec<_> = specs.iter().map(param).collect();
        layout.persistent.iter().for_each(|id| params[id.0].persistent = true);
        let units: Vec<_> = units
            .iter()
            .map(|unit| (unit.params().to_vec(), unit.params().iter().map(|id| params[id.0].cost()).sum()))
            .collect();
        Self {
            largest_unit: layout.units.iter().map(|&unit| units[unit].1).max().unwrap_or(0),
            params,
            held: layout.held.clone(),
            units,
            next_batch: layout.units.clone(),
            itinerary: VecDeque::new(),
            in_flight: VecDeque::new(),
            gathering: 0,
            live: 0,
            budgets: config.zero().clone(),
            follows_units: config.prefetches_whole_units(),
            actions: Vec::new(),
        }
    }

    /// What has been decided since the last call, in order.
    pub fn actions(&mut self) -> Vec<Action> {
        std::mem::take(&mut self.actions)
    }

    /// Replaces the itinerary. A wrong one costs time or memory, never correctness.
    pub fn expect(&mut self, units: impl IntoIterator<Item = usize>) {
        self.itinerary = units.into_iter().collect();
    }

    /// Installs the unit's parameters, and starts gathering what comes after it.
    pub fn enter(&mut self, unit: usize) {
        if self.itinerary.pop_front() != Some(unit) {
            self.itinerary.clear();
        }
        self.gather(self.sharded(unit).collect());
        while self.units[unit].0.iter().any(|id| self.params[id.0].state == State::Gathering) {
            self.install_oldest();
        }
        self.prefetch();
    }

    /// The parameters of the next gather that has not started.
    pub fn upcoming(&self) -> impl Iterator<Item = ParamId> {
        let unit = self.window().find(|&unit| self.sharded(unit).next().is_some());
        unit.into_iter().flat_map(|unit| self.sharded(unit))
    }

    /// Evicts the unit's parameters, except those that are needed again soon and fit the budget.
    pub fn leave(&mut self, unit: usize, is_trainable: impl Fn(ParamId) -> bool) {
        for index in 0..self.units[unit].0.len() {
            let id = self.units[unit].0[index];
            let room = self.live + self.largest_unit <= self.budgets.max_live_parameters();
            let distance = if room { self.budgets.max_reuse_distance() } else { 0 };
            if !self.params[id.0].persistent && !self.needed_within(id, distance, is_trainable(id)) {
                self.evict(id);
            }
        }
    }

    /// Ends all gathers, and evicts the parameters that `changing` picks.
    pub fn forget(&mut self, changing: impl Fn(ParamId) -> bool) {
        while !self.in_flight.is_empty() {
            self.install_oldest();
        }
        (0..self.params.len()).map(ParamId).filter(|&id| changing(id)).for_each(|id| self.evict(id));
    }

    /// Installs the persistent parameters that are not.
    pub fn restore_persistent(&mut self) {
        self.install_missing(|param| param.persistent);
    }

    /// Installs all the stage's parameters, whatever the budgets, and returns those that had to be gathered.
    pub fn install_all(&mut self) -> Vec<ParamId> {
        self.install_missing(|_| true)
    }

    /// A bucket at a time, because a transport may need as much again as it gathers.
    fn install_missing(&mut self, wanted: impl Fn(&Param) -> bool) -> Vec<ParamId> {
        let is_missing =
            |id: &ParamId| wanted(&self.params[id.0]) && self.params[id.0].state == State::Sharded;
        let missing: Vec<_> = self.held.iter().copied().filter(is_missing).collect();
        self.forget(|_| false);
        let size = self.budgets.allgather_bucket_size();
        for bucket in buckets(missing.iter().copied(), size, |id| self.params[id.0].numel) {
            self.gather(bucket);
            self.install_oldest();
        }
        missing
    }

    fn sharded(&self, unit: usize) -> impl Iterator<Item = ParamId> {
        self.units[unit].0.iter().copied().filter(|id| self.params[id.0].state == State::Sharded)
    }

    /// The part of the itinerary that prefetch looks at. It has every unit of the stage, if the rest has.
    fn window(&self) -> impl Iterator<Item = usize> {
        self.itinerary.iter().copied().take(2 * self.next_batch.len())
    }

    /// Whether at most `distance` other elements are used before the parameter is.
    fn needed_within(&self, id: ParamId, distance: usize, trainable: bool) -> bool {
        // A frozen parameter's copy stays right through the step, and into the next batch.
        let beyond = if trainable { &[][..] } else { &self.next_batch };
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

    /// How many units of the itinerary must be in flight or installed by now: up to the next one that is not
    /// installed, and up to any that is larger than those before it together, if `max_live_parameters` allows. It
    /// takes the compute of about as many elements to hide a gather.
    fn due(&self) -> usize {
        let (mut due, mut between, mut live) = (0, 0, self.live);
        for (ahead, unit) in self.window().enumerate() {
            let wanted: usize = self.sharded(unit).map(|id| self.params[id.0].cost()).sum();
            live += wanted;
            let is_next = due == 0 && wanted > 0 && (ahead == 0 || self.in_flight.is_empty());
            if is_next || (wanted > between && live <= self.budgets.max_live_parameters()) {
                due = ahead + 1;
            }
            between += self.units[unit].1;
            if between >= self.largest_unit && (due > 0 || !self.in_flight.is_empty()) {
                break;
            }
        }
        due
    }

    /// Whole units while they are due or fit, and part of one only if nothing else would be in flight.
    fn prefetch(&mut self) {
        let due = if self.follows_units { self.due() } else { 0 };
        for ahead in 0..self.itinerary.len().min(2 * self.next_batch.len()) {
            let mut room = (self.budgets.prefetch_bucket_size().saturating_sub(self.gathering))
                .min(self.budgets.max_live_parameters().saturating_sub(self.live));
            let mut ids: Vec<_> = self.sharded(self.itinerary[ahead]).collect();
            let wanted = ids.len();
            if ahead >= due {
                ids.retain(|id| room.checked_sub(self.params[id.0].cost()).map(|left| room = left).is_some());
            }
            let whole = ids.len() == wanted;
            if whole || self.in_flight.is_empty() {
                self.gather(ids);
            }
            if !whole {
                break;
            }
        }
    }

    fn gather(&mut self, ids: Vec<ParamId>) {
        if !ids.is_empty() {
            for id in &ids {
                let param = &mut self.params[id.0];
                param.state = State::Gathering;
                self.gathering += param.cost();
                self.live += param.cost();
            }
            self.actions.push(Action::Gather(ids.clone()));
            self.in_flight.push_back(ids);
        }
    }

    fn install_oldest(&mut self) {
        let ids = self.in_flight.pop_front().expect("a parameter that is gathering has a gather");
        for id in &ids {
            self.params[id.0].state = State::Installed;
            self.gathering -= self.params[id.0].cost();
        }
        self.actions.push(Action::Install(ids));
    }

    fn evict(&mut self, id: ParamId) {
        let param = &mut self.params[id.0];
        if param.state == State::Installed {
            param.state = State::Sharded;
            self.live -= param.cost();
            self.actions.push(Action::Evict(id));
        }
    }
}

#[cfg(test)]
mod tests {
    use zero_device::DType;

    use super::*;
    use crate::topology::Placement;

    /// The unit that was entered when each gather of a forward and a backward pass started, and the gather's unit.
    fn starts(config: &Config, sizes: &[usize]) -> Vec<(usize, usize)> {
        let count = sizes.len();
        let specs: Vec<_> =
            sizes.iter().map(|&len| ParamSpec::new("w", [len, 10_000_000], DType::F32)).collect();
        let units: Vec<_> = (0..count).map(|id| UnitSpec::new("u", [ParamId(id)])).collect();
        let layout = Layout::new(config, &specs, &units, &Placement::new(vec![0, count], 1).unwrap(), 0);
        let mut gathers = Gathers::new(config, &specs, &units, &layout.unwrap());
        let (itinerary, mut starts) = ((0..count).chain((0..count).rev()), Vec::new());
        gathers.expect(itinerary.clone());
        for unit in itinerary {
            gathers.enter(unit);
            gathers.leave(unit, |_| true);
            for action in gathers.actions() {
                if let Action::Gather(ids) = action {
                    starts.push((unit, ids[0].0));
                }
            }
        }
        starts
    }

    #[test]
    fn with_no_config_the_next_unit_is_in_flight_and_a_large_one_starts_earlier() {
        let config = Config::default();
        // Each of these is all of `max_live_parameters`.
        assert_eq!(starts(&config, &[100; 3]), [(0, 0), (0, 1), (1, 2), (2, 1), (1, 0)]);
        assert_eq!(
            starts(&config, &[2, 2, 2, 2, 2, 5])[..6],
            [(0, 0), (0, 1), (1, 2), (2, 3), (2, 4), (2, 5)]
        );
        assert_eq!(starts(&config, &[20, 20, 20, 20, 20, 50])[3..6], [(2, 3), (3, 4), (3, 5)]);
    }
}
