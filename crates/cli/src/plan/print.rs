//! The plan as a table, and as JSON.

use std::fmt::{self, Display, Formatter};

use indicatif::HumanCount;
use serde_json::{Value, json};
use zero_partition::{Model, ParamSpec};

use super::job::Job;
use super::stage::Estimate;
use crate::report::Bytes;

/// A figure's key in JSON, its name in the table, and where an estimate has it.
type Row = (&'static str, &'static str, fn(&Estimate) -> f64);

const MEMORY: [Row; 7] = [
    ("weights", "weight shards", |rank| rank.weights),
    ("gathered_weights", "gathered weights", |rank| rank.gathered),
    ("gradients", "gradients", |rank| rank.gradients),
    ("optimizer", "optimizer", |rank| rank.optimizer),
    ("activations", "activations", |rank| rank.activations),
    ("buffers", "working buffers", |rank| rank.buffers),
    ("runtime", "the program", |rank| rank.runtime),
];
const OFFLOADED: [Row; 2] =
    [("host", "in host memory", |rank| rank.host), ("disk", "on disk", |rank| rank.disk)];
const TRAFFIC: [Row; 3] = [
    ("gathers", "gathers", |rank| rank.gathers),
    ("reductions", "reductions", |rank| rank.reductions),
    ("pipeline", "between stages", |rank| rank.messages),
];

pub struct Plan<'a> {
    job: &'a Job,
    /// A rank of each pipeline stage.
    stages: Vec<Estimate>,
}

fn total(rows: &[Row], rank: &Estimate) -> u64 {
    rows.iter().map(|row| row.2(rank) as u64).fold(0, u64::saturating_add)
}

impl<'a> Plan<'a> {
    pub fn new(job: &'a Job, stages: Vec<Estimate>) -> Self {
        Self { job, stages }
    }

    /// CPU ranks draw on one memory, so their mean counts. Each GPU has its own, so the fullest does.
    fn peak(&self) -> u64 {
        let peaks = self.stages.iter().map(|rank| total(&MEMORY, rank));
        match self.job.on_gpus {
            true => peaks.max().unwrap_or(0),
            false => peaks.fold(0, u64::saturating_add) / self.stages.len() as u64,
        }
    }

    fn checkpoint(&self) -> u64 {
        self.stages.iter().map(|rank| rank.checkpoint as u64).max().unwrap_or(0)
    }

    /// The trainable parameters, and all of them.
    fn parameters(&self) -> [u64; 2] {
        let counted: [fn(&&ParamSpec) -> bool; 2] = [|spec| spec.is_trainable(), |_| true];
        counted
            .map(|counts| self.job.chain.params().iter().filter(counts).map(|spec| spec.numel() as u64).sum())
    }

    pub fn json(&self) -> Value {
        let (job, [trainable, parameters]) = (self.job, self.parameters());
        let stage = |rank: &Estimate| {
            let [memory, offloaded, traffic] = [&MEMORY[..], &OFFLOADED, &TRAFFIC].map(|rows| {
                let parts = rows.iter().map(|row| (row.0, row.2(rank) as u64));
                parts.chain([("total", total(rows, rank))]).collect::<Value>()
            });
            json!({"memory": memory, "offloaded": offloaded, "traffic": traffic})
        };
        json!({
            "model": job.model,
            "parameters": parameters,
            "trainable_parameters": trainable,
            "dtype": job.dtype().to_string(),
            "device": if job.on_gpus { "cuda" } else { "cpu" },
            "ranks": job.ranks,
            "zero_stage": job.config.zero().stage(),
            "seq_len": job.seq_len,
            "micro_batch": job.batch.micro(),
            "accumulation": job.batch.accumulation(),
            "peak_bytes_per_rank": self.peak(),
            "checkpoint_bytes_per_rank": self.checkpoint(),
            "traffic_bytes_per_rank": self.stages.iter().map(|rank| total(&TRAFFIC, rank)).max(),
            "stages": self.stages.iter().map(stage).collect::<Value>(),
        })
    }

    /// A column for each stage. Rows of zeros are left out, and so is a table of them.
    fn table(&self, f: &mut Formatter<'_>, title: &str, rows: &[Row]) -> fmt::Result {
        let mut lines: Vec<(&str, Vec<u64>)> = rows
            .iter()
            .map(|row| (row.1, self.stages.iter().map(|rank| row.2(rank) as u64).collect()))
            .collect();
        lines.retain(|line| line.1.iter().any(|&bytes| bytes > 0));
        match lines.len() {
            0 => return Ok(()),
            1 => {}
            _ => lines.push(("total", self.stages.iter().map(|rank| total(rows, rank)).collect())),
        }
        let columns = (0..self.stages.len()).filter(|_| self.stages.len() > 1);
        let headings: String = columns.map(|stage| format!("{:>11}", format!("stage {stage}"))).collect();
        writeln!(f, "\n{}", format!("{title:26}{headings}").trim_end())?;
        lines.into_iter().try_for_each(|(name, figures)| {
            let cells: String = figures.into_iter().map(|bytes| format!("{:>11}", Bytes(bytes))).collect();
            writeln!(f, "  {name:24}{cells}")
        })
    }
}

impl Display for Plan<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let (job, [trainable, all]) = (self.job, self.parameters().map(HumanCount));
        writeln!(f, "{} in {}: {trainable} of {all} parameters train", job.model, job.dtype())?;
        writeln!(
            f,
            "ranks: {}, ZeRO stage: {}, micro-batch: {} x {} tokens, accumulation: {}",
            job.ranks,
            job.config.zero().stage(),
            job.batch.micro(),
            job.seq_len,
            job.batch.accumulation(),
        )?;
        self.table(f, if job.on_gpus { "Memory a GPU" } else { "Memory a rank" }, &MEMORY)?;
        self.table(f, "Offloaded by a rank", &OFFLOADED)?;
        self.table(f, "Traffic to a rank, a step", &TRAFFIC)?;
        let peak = Bytes(self.peak());
        match (job.on_gpus, job.ranks as u64) {
            (true, _) => {
                writeln!(f, "\nPeak: {peak} a GPU. This formula has not been checked on a real GPU.")
            }
            (false, 1) => writeln!(f, "\nPeak: {peak}."),
            (false, ranks) => {
                writeln!(f, "\nPeak: {peak} a rank, {} in all.", Bytes(peak.0.saturating_mul(ranks)))
            }
        }?;
        match self.checkpoint() {
            0 => Ok(()),
            bytes => writeln!(f, "Saving a checkpoint takes up to {} more host memory a rank.", Bytes(bytes)),
        }
    }
}
