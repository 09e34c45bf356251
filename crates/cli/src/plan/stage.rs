//! What a rank of each pipeline stage holds and receives.

use anyhow::Result;
use zero_partition::stage::{Direction, Pass};
use zero_partition::{DType, Model};
use zero_pipe::Schedule;

use super::formula::States;
use super::gathers;
use super::job::{Job, Tier, bytes};
use super::working::{self, kept};

const FP32: f64 = 4.0;

/// Bytes.
#[derive(Clone, Copy, Default)]
pub struct Estimate {
    // On the device, at the peak.
    pub weights: f64,
    pub gathered: f64,
    pub gradients: f64,
    pub optimizer: f64,
    pub activations: f64,
    pub buffers: f64,
    pub runtime: f64,
    // Offloaded.
    pub host: f64,
    pub disk: f64,
    /// The copy in host memory from which a checkpoint is written in the background.
    pub checkpoint: f64,
    // Received in a step.
    pub gathers: f64,
    pub reductions: f64,
    pub messages: f64,
}

/// A rank of each stage.
pub fn estimate(job: &Job) -> Result<Vec<Estimate>> {
    let (stages, micro_batches) = (job.stages, job.batch.accumulation());
    let with = |micro_batches| -> Result<Vec<_>> {
        let schedule = Schedule::training(job.schedule, stages, micro_batches)?;
        Ok((0..stages)
            .map(|stage| Stage::new(job, stage).estimate(schedule.passes(stage).collect()))
            .collect())
    };
    // Once a pipeline is full, each further round of micro-batches adds the same, so a few stand for any number.
    let few = micro_batches.min(3 * stages + micro_batches % stages);
    // A schedule that cannot use these cannot use the real number either, and should name that.
    let mut ranks = with(few).or_else(|_| with(micro_batches))?;
    if few < micro_batches {
        let rounds = ((micro_batches - few) / stages) as f64;
        for (rank, next) in ranks.iter_mut().zip(with(few + stages)?) {
            rank.activations += rounds * (next.activations - rank.activations);
            rank.gathers += rounds * (next.gathers - rank.gathers);
            rank.reductions += rounds * (next.reductions - rank.reductions);
            rank.messages += rounds * (next.messages - rank.messages);
        }
    }
    Ok(ranks)
}

struct Stage<'a> {
    job: &'a Job,
    stage: usize,
    /// By parameter: the units that use it, on this stage and on all.
    uses: Vec<(usize, usize)>,
    persistent: Vec<bool>,
    /// Whether whole gradients are kept until the step, and reduced only then.
    defers: bool,
    /// The share of a tensor that a gather brings from other ranks.
    remote: f64,
    rank: Estimate,
}

impl<'a> Stage<'a> {
    fn new(job: &'a Job, stage: usize) -> Self {
        let (specs, zero) = (job.chain.params(), job.config.zero());
        let mut uses = vec![(0, 0); specs.len()];
        job.units_of(stage).flat_map(|unit| job.params_of(unit)).for_each(|(id, _)| uses[id].0 += 1);
        job.chain.units().iter().flat_map(|unit| unit.params()).for_each(|id| uses[id.index()].1 += 1);

        let mut allowance = zero.model_persistence_threshold();
        let mut is_small = |elements: usize| {
            let fits = elements <= zero.param_persistence_threshold().min(allowance);
            allowance -= if fits { elements } else { 0 };
            fits
        };
        let persistent = specs
            .iter()
            .zip(&uses)
            .map(|(spec, uses)| uses.0 > 0 && (zero.stage() < 3 || is_small(spec.numel())));
        Self {
            job,
            stage,
            persistent: persistent.collect(),
            uses,
            defers: job.reduces_locally && zero.stage() < 2 && job.shard_ranks > 1,
            remote: 1.0 - 1.0 / job.shard_ranks as f64,
            rank: Estimate::default(),
        }
    }

    fn estimate(mut self, passes: Vec<Pass>) -> Estimate {
        self.add_states();
        self.add_passes(&passes);
        working::add(self.job, self.stage, self.defers, &mut self.rank);
        self.rank
    }

    /// What lasts from step to step, and what travels once a step.
    fn add_states(&mut self) {
        let (job, rank) = (self.job, &mut self.rank);
        let offloads = (job.weight_tier, job.optimizer_tier) != (Tier::Device, Tier::Device);
        let moments = job.config.optimizer().rule().state().len() as f64;
        let replicas = (job.ranks / job.stages / job.shard_ranks) as f64;
        for (id, spec) in job.chain.params().iter().enumerate().filter(|param| self.uses[param.0].0 > 0) {
            let trains = f64::from(spec.is_trainable());
            let master = f64::from(spec.dtype() != DType::F32 || offloads);
            let each = States {
                weights: spec.dtype().size() as f64,
                gradients: trains * FP32,
                optimizer: trains * FP32 * (master + moments),
            };
            // Here a rank has its shards at every ZeRO stage. A lower one only keeps whole copies beside them.
            let shard = each.on_rank(spec.numel(), job.shard_ranks, 3);
            let whole = each.on_rank(spec.numel(), job.shard_ranks, 1);
            // A tied weight has a sum for each unit that uses it, even on another stage.
            let (here, everywhere) = (self.uses[id].0 as f64, self.uses[id].1 as f64);
            // Sums that are spread over the replicas too are collected into a total, once a step.
            let (sum, spread) =
                (each.on_rank(spec.numel(), job.reducers(), 3).gradients, job.reducers() > job.shard_ranks);
            let total = if spread { shard.gradients } else { 0.0 };
            let kept = [
                (job.weight_tier, &mut rank.weights, shard.weights),
                (job.optimizer_tier, &mut rank.gradients, sum * everywhere + total),
                (job.optimizer_tier, &mut rank.optimizer, shard.optimizer),
            ];
            for (tier, on_device, bytes) in kept {
                *match tier {
                    Tier::Device => on_device,
                    Tier::Host => &mut rank.host,
                    Tier::Disk => &mut rank.disk,
                } += bytes;
            }
            if ![job.weight_tier, job.optimizer_tier].contains(&Tier::Disk) {
                rank.checkpoint += shard.gradients * (1.0 + moments);
            }
            if self.persistent[id] {
                rank.gathered += whole.weights;
                rank.gathers += trains * whole.weights * self.remote;
            }
            if self.defers {
                rank.gradients += whole.gradients * here;
                rank.reductions += whole.gradients * here * self.remote;
            }
            rank.reductions += if spread { total } else { 2.0 * shard.gradients * (1.0 - 1.0 / replicas) };
            rank.messages += sum * (everywhere - here);
        }
    }

    /// What follows from the order of the passes.
    fn add_passes(&mut self, passes: &[Pass]) {
        let (job, rank) = (self.job, &mut self.rank);
        let (mut itinerary, mut activations) = (Vec::new(), 0.0);
        for pass in passes {
            let differentiated = job.differentiated(pass.chunk);
            let tapes: f64 = differentiated.clone().map(|unit| kept(job, unit)).sum();
            if pass.direction == Direction::Forward {
                itinerary.extend(job.chunks[pass.chunk].clone());
                activations += tapes;
                rank.activations = rank.activations.max(activations);
            } else {
                itinerary.extend(differentiated.clone().rev());
                activations -= tapes;
                let params = differentiated.clone().flat_map(|unit| job.params_of(unit));
                let reduced = params.filter(|param| param.1.is_trainable() && !self.defers);
                rank.reductions +=
                    (1.0 - 1.0 / job.reducers() as f64) * reduced.map(|param| bytes(param.1)).sum::<f64>();
            }
            let receives = match pass.direction {
                Direction::Forward => pass.chunk > 0,
                _ => pass.chunk + 1 < job.chunks.len() && !differentiated.is_empty(),
            };
            if receives && job.stages > 1 {
                rank.messages += working::hidden_states(job);
            }
        }
        let gathers = gathers::replay(job, self.stage, &itinerary, &self.persistent);
        rank.gathers += gathers.moved * self.remote;
        // The pool frees idle buffers once it holds twice the most that was ever in use.
        rank.gathered += gathers.pooled.min(2.0 * gathers.in_use + rank.gathered);
    }
}
