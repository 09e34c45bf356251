//! A stage's passes, unit by unit: what they hold, send and compute.

use std::collections::{HashSet, VecDeque};

use zero_device::DType;

use super::costs::HOP;
use super::pool::{Key, Pool};
use super::reducing::Reductions;
use super::report::{Figures, Row};
use super::time::{Event, Timeline};
use super::workload::{Group, Tier, Traffic, Workload, bytes};
use crate::engine::{Direction, Pass};
use crate::layout::{Gathers, Layout};
use crate::param::{ParamId, ParamSpec};

/// Bytes that are not in the pool, and not state.
#[derive(Clone, Copy, Default)]
pub(super) struct Live {
    activations: f64,
    /// Activations in host memory.
    offloaded: f64,
    /// The part of `gradients` that is kept beside tapes.
    taped: f64,
    /// Whole gradients, until their reduction ends.
    pub gradients: f64,
    scratch: f64,
}

pub(super) struct Replay<'a> {
    pub work: &'a Workload<'a>,
    pub layout: &'a Layout,
    pub figures: Figures,
    pub events: Vec<Event>,
    pub pool: Pool,
    pub gathers: Gathers,
    /// The buffers of each gather in flight, beside its outputs, for its collectives among near ranks and among all.
    pub gathering: VecDeque<[Key; 2]>,
    /// The parameters whose secondary shards are up to date.
    pub nearby: HashSet<ParamId>,
    pub reductions: Reductions,
    /// The units and micro-batches that have a tape. Others have kept their inputs.
    taped: HashSet<(usize, usize)>,
    pub live: Live,
    /// The most that each part has been, that the pool has held for weights, and that all have been together.
    most: Live,
    most_gathered: usize,
    peak: f64,
}

impl<'a> Replay<'a> {
    /// The figures of a step that follows another: the first also gathers the frozen weights that are then kept.
    pub fn run(work: &'a Workload<'a>, layout: &'a Layout, passes: &[Pass]) -> (Figures, Timeline) {
        let mut replay = Self {
            work,
            layout,
            figures: Figures::default(),
            events: Vec::new(),
            pool: Pool::default(),
            gathers: Gathers::new(&work.planner.config, &work.specs, work.planner.units, layout),
            gathering: VecDeque::new(),
            nearby: HashSet::new(),
            reductions: Reductions::default(),
            taped: HashSet::new(),
            live: Live::default(),
            most: Live::default(),
            most_gathered: 0,
            peak: 0.0,
        };
        replay.gathers.restore_persistent();
        replay.act();
        replay.deferred().iter().for_each(|&key| replay.pool.take(key, false));
        replay.step(passes);
        (replay.figures, replay.events) = (Figures::default(), Vec::new());
        let timeline = replay.step(passes);
        replay.add_memory();
        (replay.figures, timeline)
    }

    fn step(&mut self, passes: &[Pass]) -> Timeline {
        let work = self.work;
        let units = |pass: Pass| pass.units(&work.placement, work.first_trainable).into_iter();
        let splits = !work.recomputes
            && !work.costs.iter().any(|cost| cost.whole_backward)
            && passes.iter().any(|pass| pass.direction == Direction::Weights);
        self.gathers.expect(passes.iter().flat_map(|&pass| units(pass)));
        for (at, &pass) in passes.iter().enumerate() {
            let backward = Pass { direction: Direction::Backward, ..pass };
            self.receive(pass);
            match pass.direction {
                Direction::Forward => {
                    let last = work.placement.units(pass.chunk).end - 1;
                    let kept = (passes.get(at + 1) == Some(&backward)).then_some(last);
                    units(pass).for_each(|unit| self.forward(unit, pass.micro, kept == Some(unit)));
                }
                Direction::Backward => units(pass).for_each(|unit| self.backward(unit, pass.micro, splits)),
                Direction::Weights if splits => units(backward).for_each(|unit| self.weight_gradients(unit)),
                Direction::Weights => {}
            }
            self.events.push(Event::Send(pass));
        }
        self.gathers.forget(|id| work.specs[id.0].is_trainable());
        self.act();
        self.settle();
        self.reductions.begun.clear();
        let gradients = std::mem::take(&mut self.events);
        self.update();
        self.nearby.retain(|id| work.specs[id.0].is_constant());
        self.gathers.restore_persistent();
        self.act();
        Timeline { gradients, update: std::mem::take(&mut self.events) }
    }

    /// The message that a pass starts from, if another stage sends one.
    fn receive(&mut self, pass: Pass) {
        let Workload { placement, costs, first_trainable, stage_ranks, .. } = self.work;
        let units = placement.units(pass.chunk);
        let (chunk, bytes) = match pass.direction {
            Direction::Forward if pass.chunk > 0 => (pass.chunk - 1, costs[units.start - 1].output),
            Direction::Backward if pass.chunk + 1 < placement.chunks() => {
                (pass.chunk + 1, if units.end > *first_trainable { costs[units.end - 1].output } else { 0.0 })
            }
            _ => return,
        };
        if placement.stage_of_chunk(chunk) != placement.stage_of_chunk(pass.chunk) {
            let seconds = self.message(Row::Pipeline, bytes, placement.stages() * stage_ranks);
            self.events.push(Event::Receive(Pass { chunk, ..pass }, seconds));
        }
    }

    /// The bytes that a recomputed unit keeps. The micro-batch has the first unit's inputs anyway.
    fn inputs(&self, unit: usize) -> f64 {
        unit.checked_sub(1).map_or(0.0, |before| self.work.costs[before].output)
    }

    /// Keeps a unit's inputs, or with a `sign` of -1 takes them back.
    fn keep_inputs(&mut self, unit: usize, sign: f64) {
        let bytes = self.inputs(unit);
        if self.work.planner.offload_inputs && self.work.planner.on_gpus {
            self.live.offloaded += sign * bytes;
            self.events.push(Event::Transfer(Tier::Host.seconds(bytes)));
        } else {
            self.live.activations += sign * bytes;
        }
    }

    /// Makes a unit's tape, or with a `sign` of -1 frees it.
    fn tape(&mut self, unit: usize, sign: f64) {
        self.live.activations += sign * self.work.costs[unit].tape;
        let gradients = sign * self.work.costs[unit].taped_gradients;
        self.live.gradients += gradients;
        self.live.taped += gradients;
    }

    fn record(&mut self, unit: usize) {
        self.compute(unit, self.work.costs[unit].forward);
        self.tape(unit, 1.0);
        self.note(self.work.costs[unit].scratch[0]);
    }

    fn forward(&mut self, unit: usize, micro: usize, backward_is_next: bool) {
        let (cost, keeps) = (self.work.costs[unit], unit >= self.work.first_trainable);
        self.enter(unit);
        if keeps && (!self.work.recomputes || backward_is_next) {
            self.taped.insert((unit, micro));
            self.record(unit);
        } else {
            self.compute(unit, cost.forward);
            self.note(cost.tape + cost.scratch[0]);
            if keeps {
                self.keep_inputs(unit, 1.0);
            }
        }
        self.leave(unit);
    }

    fn backward(&mut self, unit: usize, micro: usize, splits: bool) {
        let cost = self.work.costs[unit];
        self.enter(unit);
        if !splits {
            self.expect_gradients(unit);
        }
        if !self.taped.remove(&(unit, micro)) {
            self.keep_inputs(unit, -1.0);
            self.record(unit);
        }
        self.compute(unit, cost.inputs);
        if splits {
            self.hold(cost.scratch[1]);
            self.leave(unit);
        } else {
            self.live.scratch = cost.scratch[1];
            let gradients = self.differentiate(unit);
            self.leave(unit);
            self.reduce_unit(unit, gradients);
        }
    }

    fn weight_gradients(&mut self, unit: usize) {
        self.expect_gradients(unit);
        let gradients = self.differentiate(unit);
        self.reduce_unit(unit, gradients);
    }

    /// Computes the unit's weights' gradients, which frees its tape, and returns their bytes.
    fn differentiate(&mut self, unit: usize) -> f64 {
        let (cost, gradients) = (self.work.costs[unit], self.work.trainable(unit).map(bytes).sum());
        self.events.push(Event::Compute(self.work.planner.rates.compute(cost.weights)));
        self.live.gradients += gradients;
        self.note(0.0);
        self.tape(unit, -1.0);
        self.live.scratch = 0.0;
        gradients
    }

    fn compute(&mut self, unit: usize, flops: f64) {
        let planner = self.work.planner;
        let exchange = self.message(Row::Sequence, self.work.costs[unit].exchanged, planner.sequence_ranks);
        self.events.extend([Event::Compute(planner.rates.compute(flops)), Event::Transfer(exchange)]);
    }

    fn enter(&mut self, unit: usize) {
        self.gathers.enter(unit);
        self.act();
    }

    fn leave(&mut self, unit: usize) {
        self.gathers.leave(unit, |id| self.work.specs[id.0].is_trainable());
        self.act();
    }

    /// Counts a collective's bytes in `row`. Returns its seconds, and the buffers that it has taken from the pool.
    pub fn collective(&mut self, row: Row, group: Group, traffic: Traffic) -> (f64, Key) {
        let (Traffic { within, between, buffers }, rates) = (traffic, self.work.planner.rates);
        self.figures[row] += within + between;
        self.figures[Row::BetweenMachines] += between;
        self.pool.take((DType::U8, buffers), false);
        self.note(0.0);
        (rates.transfer(within, between) + HOP * (group.ranks - 1) as f64, (DType::U8, buffers))
    }

    /// Counts in `row` a message within a run of `span` ranks, and returns its seconds.
    pub fn message(&mut self, row: Row, bytes: f64, span: usize) -> f64 {
        let (within, between) = if span <= self.work.machine_ranks { (bytes, 0.0) } else { (0.0, bytes) };
        self.figures[row] += bytes;
        self.figures[Row::BetweenMachines] += between;
        self.work.planner.rates.transfer(within, between)
    }

    /// Takes note of a moment at which the step needs this many bytes of its own.
    pub fn hold(&mut self, bytes: f64) {
        self.live.scratch = bytes;
        self.note(0.0);
        self.live.scratch = 0.0;
    }

    /// Takes note of a moment at which `passing` more bytes are in use.
    pub fn note(&mut self, passing: f64) {
        let (Live { activations, offloaded, taped, gradients, scratch }, most) = (self.live, self.most);
        self.most = Live {
            activations: most.activations.max(activations),
            offloaded: most.offloaded.max(offloaded),
            taped: most.taped.max(taped),
            gradients: most.gradients.max(gradients),
            scratch: most.scratch.max(scratch),
        };
        self.most_gathered = self.most_gathered.max(self.pool.weights);
        self.peak = self.peak.max(self.pool.bytes as f64 + activations + gradients + scratch + passing);
    }

    /// A GPU's allocator reuses what is freed, so its rows share out the fullest moment. The host's keeps what it
    /// has had for each purpose.
    fn add_memory(&mut self) {
        let deferred: usize = self.deferred().iter().map(|&(dtype, len)| dtype.size() * len).sum();
        let on_gpus = self.work.planner.on_gpus;
        let mut left = if on_gpus { self.peak } else { f64::INFINITY };
        for (row, most) in [
            (Row::Activations, self.most.activations),
            (Row::Gathered, self.most_gathered as f64),
            (Row::Gradients, self.most.gradients + deferred as f64),
            (Row::Buffers, if on_gpus { f64::INFINITY } else { self.most.scratch }),
        ] {
            let share = most.min(left);
            self.figures[row] += share;
            left -= share;
        }
        self.figures[Row::Host] += self.most.offloaded;
        self.figures[Row::TapedGradients] = self.most.taped;
    }
}

pub(super) fn key(spec: &ParamSpec) -> Key {
    (spec.dtype(), spec.numel())
}
