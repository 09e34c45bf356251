//! A plan's figures.

use std::ops::{Index, IndexMut};

use serde_json::{Value, json};

use super::Rates;

/// Bytes of one rank.
#[derive(Clone, Copy)]
pub(super) enum Row {
    // On the device, at the peak.
    Weights,
    Gathered,
    Gradients,
    Optimizer,
    Activations,
    Buffers,
    Runtime,
    // Offloaded.
    Host,
    Disk,
    // Received in a step.
    Gathers,
    Reductions,
    Pipeline,
    Sequence,
    Update,
    /// The part of those that comes from other machines.
    BetweenMachines,
    /// The part of the gradients that grows with the micro-batches in flight.
    TapedGradients,
    /// The copy in host memory from which a checkpoint is written in the background.
    Checkpoint,
}

/// Rows, each with its key in JSON and its name in print.
pub(super) type Table = &'static [(Row, &'static str, &'static str)];

pub(super) const MEMORY: Table = &[
    (Row::Weights, "weights", "weight shards"),
    (Row::Gathered, "gathered_weights", "gathered weights"),
    (Row::Gradients, "gradients", "gradients"),
    (Row::Optimizer, "optimizer", "optimizer"),
    (Row::Activations, "activations", "activations"),
    (Row::Buffers, "buffers", "working buffers"),
    (Row::Runtime, "runtime", "the program"),
];
pub(super) const OFFLOADED: Table = &[(Row::Host, "host", "in host memory"), (Row::Disk, "disk", "on disk")];
pub(super) const TRAFFIC: Table = &[
    (Row::Gathers, "gathers", "gathers"),
    (Row::Reductions, "reductions", "reductions"),
    (Row::Pipeline, "pipeline", "between stages"),
    (Row::Sequence, "sequence", "within a sequence"),
    (Row::Update, "optimizer", "whole matrices"),
];

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Figures([f64; Row::Checkpoint as usize + 1]);

impl Index<Row> for Figures {
    type Output = f64;

    fn index(&self, row: Row) -> &f64 {
        &self.0[row as usize]
    }
}

impl IndexMut<Row> for Figures {
    fn index_mut(&mut self, row: Row) -> &mut f64 {
        &mut self.0[row as usize]
    }
}

impl Figures {
    pub fn total(&self, table: Table) -> u64 {
        table.iter().map(|&(row, ..)| self[row] as u64).fold(0, u64::saturating_add)
    }
}

/// The job, as it was resolved.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Summary {
    pub parameters: usize,
    pub trainable: usize,
    pub on_gpus: bool,
    pub ranks: usize,
    pub zero_stage: u8,
    pub micro: usize,
    pub accumulation: usize,
    /// `None` if they are no guide to these ranks.
    pub rates: Option<Rates>,
}

/// What a step costs once the run has settled. It prints as tables. The [module's example](super) makes one.
#[derive(Clone, Debug, PartialEq)]
pub struct Plan {
    pub(super) summary: Summary,
    /// A rank of each pipeline stage.
    pub(super) stages: Vec<Figures>,
    /// Seconds: of a step, of one whose transfers take no time, and of the busiest stage's compute.
    pub(super) step: f64,
    pub(super) without_traffic: f64,
    pub(super) compute: f64,
}

impl Plan {
    /// The most memory that a rank needs. Each GPU has its own, so the fullest counts. CPU ranks draw on one memory,
    /// so their mean does.
    pub fn peak_bytes(&self) -> u64 {
        let peaks = self.stages.iter().map(|rank| rank.total(MEMORY));
        match self.summary.on_gpus {
            true => peaks.max().unwrap_or(0),
            false => peaks.fold(0, u64::saturating_add) / self.stages.len() as u64,
        }
    }

    /// A step's time, by the model.
    pub fn step_seconds(&self) -> f64 {
        self.step
    }

    /// How much shorter a step would be if its transfers took no time, by the model. That includes offload's.
    pub fn exposed_seconds(&self) -> f64 {
        (self.step - self.without_traffic).max(0.0)
    }

    /// The parts of a step and then all of it: each one's key in JSON, its name in print, and its seconds.
    pub(super) fn times(&self) -> [(&'static str, &'static str, f64); 4] {
        [
            ("compute_seconds", "compute", self.compute),
            ("bubble_seconds", "pipeline bubble", (self.without_traffic - self.compute).max(0.0)),
            ("exposed_seconds", "exposed communication", self.exposed_seconds()),
            ("step_seconds", "total", self.step),
        ]
    }

    /// The most that any stage has in a row.
    pub(super) fn most(&self, row: Row) -> u64 {
        self.stages.iter().map(|rank| rank[row] as u64).max().unwrap_or(0)
    }

    /// Every figure, with the rows of each stage, under the keys that `zero plan --json` documents.
    pub fn to_json(&self) -> Value {
        let stage = |rank: &Figures| {
            let [memory, offloaded, traffic] = [MEMORY, OFFLOADED, TRAFFIC].map(|table| {
                let parts = table.iter().map(|&(row, key, _)| (key, rank[row] as u64));
                parts.chain([("total", rank.total(table))]).collect::<Value>()
            });
            json!({"memory": memory, "offloaded": offloaded, "traffic": traffic})
        };
        let (job, times) = (&self.summary, self.times().map(|(key, _, seconds)| (key, seconds)));
        json!({
            "parameters": job.parameters,
            "trainable_parameters": job.trainable,
            "device": if job.on_gpus { "cuda" } else { "cpu" },
            "ranks": job.ranks,
            "zero_stage": job.zero_stage,
            "micro_batch": job.micro,
            "accumulation": job.accumulation,
            "peak_bytes_per_rank": self.peak_bytes(),
            "checkpoint_bytes_per_rank": self.most(Row::Checkpoint),
            "host_bytes_per_rank": self.most(Row::Host),
            "traffic_bytes_per_rank": self.stages.iter().map(|rank| rank.total(TRAFFIC)).max(),
            "network_bytes_per_rank": self.most(Row::BetweenMachines),
            "stages": self.stages.iter().map(stage).collect::<Value>(),
            "modelled_time": job.rates.map(|_| Value::from_iter(times)),
        })
    }

    /// Adds `rounds` times what `next` has more of. Buffers are left alone: what they gain in a few rounds is bounded.
    pub(super) fn extrapolate(&mut self, next: &Self, rounds: f64) {
        let grow = |value: &mut f64, next: f64| *value += rounds * (next - *value);
        for (rank, next) in self.stages.iter_mut().zip(&next.stages) {
            rank[Row::Gradients] += rounds * (next[Row::TapedGradients] - rank[Row::TapedGradients]);
            let growing = [Row::Activations, Row::Host, Row::BetweenMachines].into_iter();
            growing.chain(TRAFFIC.iter().map(|row| row.0)).for_each(|row| grow(&mut rank[row], next[row]));
        }
        grow(&mut self.step, next.step);
        grow(&mut self.without_traffic, next.without_traffic);
        grow(&mut self.compute, next.compute);
    }
}
