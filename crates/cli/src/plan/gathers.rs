//! A dry run of the engine's rules for gathering and releasing parameters.
//!
//! Those depend on the order of units and the config's budgets, never on data, so the result is exact.
//! `tests/cli/plan.rs` holds it to the gathers in the traces of real runs.

use std::collections::{HashMap, VecDeque};

use zero_partition::config::Zero;
use zero_partition::{DType, Model, ParamSpec};

use super::job::{Job, bytes};

/// What a step costs once the run has settled, in whole parameters. Persistent ones are left out.
#[derive(Clone, Copy)]
pub struct Gathers {
    /// Bytes gathered.
    pub moved: f64,
    /// The most bytes in use at once.
    pub in_use: f64,
    /// Bytes in a pool that never frees a buffer, and reuses one only for the same dtype and length.
    pub pooled: f64,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Sharded,
    Gathering,
    Installed,
}

struct Replay<'a> {
    specs: &'a [ParamSpec],
    budgets: &'a Zero,
    /// Each unit's parameters that are not persistent, and their elements.
    units: Vec<(Vec<usize>, usize)>,
    own_units: Vec<usize>,
    largest_unit: usize,
    /// A GPU's gather has its output from the start. Between CPU ranks it needs none until it is waited for.
    allocates_early: bool,
    states: Vec<State>,
    in_flight: VecDeque<Vec<usize>>,
    /// Elements gathering, and gathering or installed.
    gathering: usize,
    live: usize,
    idle: HashMap<(DType, usize), usize>,
    lent: f64,
    found: Gathers,
}

/// The gathers of a `stage` that visits the units of `itinerary` in each step.
pub fn replay(job: &Job, stage: usize, itinerary: &[usize], persistent: &[bool]) -> Gathers {
    let specs = job.chain.params();
    let unit = |unit| {
        let ids: Vec<_> = job.params_of(unit).map(|param| param.0).filter(|&id| !persistent[id]).collect();
        let elements = ids.iter().map(|&id| specs[id].numel()).sum();
        (ids, elements)
    };
    let units: Vec<_> = (0..job.chain.units().len()).map(unit).collect();
    let mut replay = Replay {
        specs,
        budgets: job.config.zero(),
        largest_unit: job.units_of(stage).map(|unit| units[unit].1).max().unwrap_or(0),
        units,
        own_units: job.units_of(stage).collect(),
        allocates_early: job.on_gpus,
        states: vec![State::Sharded; specs.len()],
        in_flight: VecDeque::new(),
        gathering: 0,
        live: 0,
        idle: HashMap::new(),
        lent: 0.0,
        found: Gathers { moved: 0.0, in_use: 0.0, pooled: 0.0 },
    };
    // The first step also gathers the frozen parameters that are then kept.
    replay.step(itinerary);
    replay.found.moved = 0.0;
    replay.step(itinerary);
    replay.found
}

impl Replay<'_> {
    fn step(&mut self, itinerary: &[usize]) {
        for (at, &unit) in itinerary.iter().enumerate() {
            let ahead = &itinerary[at + 1..];
            self.gather(self.sharded(unit));
            while self.units[unit].0.iter().any(|&id| self.states[id] == State::Gathering) {
                self.install_oldest();
            }
            self.prefetch(ahead);
            for id in self.units[unit].0.clone() {
                let has_room = self.live + self.largest_unit <= self.budgets.max_live_parameters();
                if !self.is_needed(id, ahead, if has_room { self.budgets.max_reuse_distance() } else { 0 }) {
                    self.evict(id);
                }
            }
        }
        while !self.in_flight.is_empty() {
            self.install_oldest();
        }
        let specs = self.specs;
        (0..specs.len()).filter(|&id| specs[id].is_trainable()).for_each(|id| self.evict(id));
    }

    fn sharded(&self, unit: usize) -> Vec<usize> {
        self.units[unit].0.iter().copied().filter(|&id| self.states[id] == State::Sharded).collect()
    }

    /// Whether at most `distance` other elements are used before the parameter is.
    fn is_needed(&self, id: usize, ahead: &[usize], distance: usize) -> bool {
        let next_step = if self.specs[id].is_trainable() { &[][..] } else { &self.own_units };
        let mut between = 0;
        for (ids, elements) in ahead.iter().chain(next_step).map(|&unit| &self.units[unit]) {
            if ids.contains(&id) {
                return true;
            }
            between += elements;
            if between > distance {
                break;
            }
        }
        false
    }

    fn prefetch(&mut self, ahead: &[usize]) {
        for &unit in ahead.iter().take(2 * self.own_units.len()) {
            let mut room = (self.budgets.prefetch_bucket_size().saturating_sub(self.gathering))
                .min(self.budgets.max_live_parameters().saturating_sub(self.live));
            let mut ids = self.sharded(unit);
            let wanted = ids.len();
            ids.retain(|&id| room.checked_sub(self.specs[id].numel()).map(|left| room = left).is_some());
            let is_whole = ids.len() == wanted;
            if is_whole || self.in_flight.is_empty() {
                self.gather(ids);
            }
            if !is_whole {
                break;
            }
        }
    }

    fn gather(&mut self, ids: Vec<usize>) {
        for &id in &ids {
            let spec = &self.specs[id];
            self.states[id] = State::Gathering;
            self.gathering += spec.numel();
            self.live += spec.numel();
            self.found.moved += bytes(spec);
            if self.allocates_early {
                self.allocate(id);
            }
        }
        if !ids.is_empty() {
            self.in_flight.push_back(ids);
        }
    }

    fn install_oldest(&mut self) {
        for id in self.in_flight.pop_front().unwrap_or_default() {
            self.states[id] = State::Installed;
            self.gathering -= self.specs[id].numel();
            if !self.allocates_early {
                self.allocate(id);
            }
        }
    }

    fn allocate(&mut self, id: usize) {
        let spec = &self.specs[id];
        match self.idle.entry((spec.dtype(), spec.numel())).or_default() {
            0 => self.found.pooled += bytes(spec),
            idle => *idle -= 1,
        }
        self.lent += bytes(spec);
        self.found.in_use = self.found.in_use.max(self.lent);
    }

    fn evict(&mut self, id: usize) {
        if self.states[id] == State::Installed {
            let spec = &self.specs[id];
            self.states[id] = State::Sharded;
            self.live -= spec.numel();
            self.lent -= bytes(spec);
            *self.idle.entry((spec.dtype(), spec.numel())).or_default() += 1;
        }
    }
}
