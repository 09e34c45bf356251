//! A plan's figures.

use std::ops::{Index, IndexMut};

use serde_json::{Value, json};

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
    /// The copy in host memory from which a checkpoint is written in the background.
    Checkpoint,
}

const MEMORY: &[(&str, Row)] = &[
    ("weights", Row::Weights),
    ("gathered_weights", Row::Gathered),
    ("gradients", Row::Gradients),
    ("optimizer", Row::Optimizer),
    ("activations", Row::Activations),
    ("buffers", Row::Buffers),
    ("runtime", Row::Runtime),
];
const OFFLOADED: &[(&str, Row)] = &[("host", Row::Host), ("disk", Row::Disk)];
const TRAFFIC: &[(&str, Row)] = &[
    ("gathers", Row::Gathers),
    ("reductions", Row::Reductions),
    ("pipeline", Row::Pipeline),
    ("sequence", Row::Sequence),
    ("optimizer", Row::Update),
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
    fn total(&self, rows: &[(&str, Row)]) -> u64 {
        rows.iter().map(|&(_, row)| self[row] as u64).fold(0, u64::saturating_add)
    }
}

/// What a step costs once the run has settled. The [module's example](super) makes one.
#[derive(Clone, Debug, PartialEq)]
pub struct Plan {
    pub(super) on_gpus: bool,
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
        match self.on_gpus {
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

    /// Every figure, with the rows of each stage, under the keys that `zero plan --json` documents.
    pub fn to_json(&self) -> Value {
        let stage = |rank: &Figures| {
            let [memory, offloaded, traffic] = [MEMORY, OFFLOADED, TRAFFIC].map(|rows| {
                let parts = rows.iter().map(|&(key, row)| (key, rank[row] as u64));
                parts.chain([("total", rank.total(rows))]).collect::<Value>()
            });
            json!({"memory": memory, "offloaded": offloaded, "traffic": traffic})
        };
        let most = |row| self.stages.iter().map(|rank| rank[row] as u64).max();
        json!({
            "peak_bytes_per_rank": self.peak_bytes(),
            "checkpoint_bytes_per_rank": most(Row::Checkpoint),
            "host_bytes_per_rank": most(Row::Host),
            "traffic_bytes_per_rank": self.stages.iter().map(|rank| rank.total(TRAFFIC)).max(),
            "network_bytes_per_rank": most(Row::BetweenMachines),
            "stages": self.stages.iter().map(stage).collect::<Value>(),
            "modelled_time": {
                "step_seconds": self.step,
                "compute_seconds": self.compute,
                "bubble_seconds": (self.without_traffic - self.compute).max(0.0),
                "exposed_seconds": self.exposed_seconds(),
            },
        })
    }

    /// Adds `rounds` times what `next` has more of.
    pub(super) fn extrapolate(&mut self, next: &Self, rounds: f64) {
        let grow = |value: &mut f64, next: f64| *value += rounds * (next - *value);
        for (rank, next) in self.stages.iter_mut().zip(&next.stages) {
            let growing = [Row::Activations, Row::Host, Row::BetweenMachines].into_iter();
            growing.chain(TRAFFIC.iter().map(|row| row.1)).for_each(|row| grow(&mut rank[row], next[row]));
        }
        grow(&mut self.step, next.step);
        grow(&mut self.without_traffic, next.without_traffic);
        grow(&mut self.compute, next.compute);
    }
}
