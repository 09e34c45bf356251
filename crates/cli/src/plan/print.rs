//! The plan as JSON, and as tables.

use std::fmt::{self, Display, Formatter};

use anyhow::Result;
use indicatif::HumanCount;
use serde_json::{Value, json};
use zero_partition::plan::Remedy;
use zero_partition::{DType, Model, ParamSpec};

use super::Args;
use super::workload::Workload;
use crate::ranks::Device;
use crate::report::Bytes;

/// Each figure's key in JSON, and its name in a table.
const MEMORY: &[[&str; 2]] = &[
    ["weights", "weight shards"],
    ["gathered_weights", "gathered weights"],
    ["gradients", "gradients"],
    ["optimizer", "optimizer"],
    ["activations", "activations"],
    ["buffers", "working buffers"],
    ["runtime", "the program"],
];
const OFFLOADED: &[[&str; 2]] = &[["host", "in host memory"], ["disk", "on disk"]];
const TRAFFIC: &[[&str; 2]] = &[
    ["gathers", "gathers"],
    ["reductions", "reductions"],
    ["pipeline", "between stages"],
    ["sequence", "within a sequence"],
    ["optimizer", "whole matrices"],
];
const TIME: [[&str; 2]; 4] = [
    ["compute_seconds", "compute"],
    ["bubble_seconds", "pipeline bubble"],
    ["exposed_seconds", "exposed communication"],
    ["step_seconds", "total"],
];

pub struct Report<'a> {
    args: &'a Args,
    json: Value,
}

fn count(value: &Value) -> u64 {
    value.as_u64().unwrap_or(0)
}

impl<'a> Report<'a> {
    pub fn new(args: &'a Args, workload: &Workload) -> Result<Self> {
        let Workload { chain, config, batch, seq_len, .. } = workload;
        let (planner, on_gpus) = (workload.planner(args)?, args.device == Device::Cuda);
        let plan = planner.plan()?;
        let trainable = chain.params().iter().filter(|spec| spec.is_trainable());
        let mut json = plan.to_json();
        for (key, value) in [
            ("model", json!(args.model.display().to_string())),
            ("parameters", json!(chain.params().iter().map(ParamSpec::numel).sum::<usize>())),
            ("trainable_parameters", json!(trainable.map(ParamSpec::numel).sum::<usize>())),
            ("dtype", json!(config.half_dtype().unwrap_or(DType::F32).to_string())),
            ("device", json!(if on_gpus { "cuda" } else { "cpu" })),
            ("ranks", json!(args.ranks)),
            ("zero_stage", json!(config.zero().stage())),
            ("seq_len", json!(seq_len)),
            ("micro_batch", json!(batch.0)),
            ("accumulation", json!(batch.1)),
        ] {
            json[key] = value;
        }
        if !on_gpus && args.tflops.is_none() {
            json["modelled_time"] = Value::Null;
        }
        if let Some(bytes) = args.gpu_memory.map(|gib| (gib * f64::from(1 << 30)) as u64) {
            let fits = plan.peak_bytes() <= bytes;
            let remedy = if fits { None } else { planner.remedy(bytes)? };
            let describe = |remedy: Remedy| json!({"flags": remedy.flags(), "config": remedy.config(), "plan": remedy.plan().to_json()});
            (json["fits"], json["remedy"]) = (json!(fits), json!(remedy.map(describe)));
        }
        Ok(Self { args, json })
    }

    pub fn json(&self) -> &Value {
        &self.json
    }

    /// A column for each stage. Rows of zeros are left out, and so is a table of them.
    fn table(&self, f: &mut Formatter<'_>, title: &str, section: &str, rows: &[[&str; 2]]) -> fmt::Result {
        let stages = self.json["stages"].as_array().map_or(&[][..], Vec::as_slice);
        let figures = |key| stages.iter().map(move |stage| count(&stage[section][key]));
        let mut rows: Vec<_> = rows.iter().filter(|row| figures(row[0]).any(|bytes| bytes > 0)).collect();
        match rows.len() {
            0 => return Ok(()),
            1 => {}
            _ => rows.push(&["total"; 2]),
        }
        let columns = (0..stages.len()).filter(|_| stages.len() > 1);
        let headings: String = columns.map(|stage| format!("{:>11}", format!("stage {stage}"))).collect();
        writeln!(f, "\n{}", format!("{title:26}{headings}").trim_end())?;
        rows.into_iter().try_for_each(|&[key, name]| {
            let cells: String = figures(key).map(|bytes| format!("{:>11}", Bytes(bytes))).collect();
            writeln!(f, "  {name:24}{cells}")
        })
    }

    fn time(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let (args, time) = (self.args, &self.json["modelled_time"]);
        let Some(step) = time["step_seconds"].as_f64() else { return Ok(()) };
        writeln!(
            f,
            "\nA step's time: a model, at {} TFLOP/s, {} Gbit/s between machines and {} within",
            args.tflops.unwrap_or(400.0),
            args.link_gbits,
            args.machine_gbits
        )?;
        let rows = TIME.map(|[key, name]| (name, time[key].as_f64().unwrap_or(0.0)));
        rows.into_iter().filter(|row| row.1 > 1e-9 * step).try_for_each(|(name, seconds)| {
            writeln!(f, "  {name:24}{seconds:>9.3} s {:>6.1}%", 100.0 * seconds / step)
        })
    }

    fn verdict(&self, f: &mut Formatter<'_>, gib: f64) -> fmt::Result {
        let remedy = &self.json["remedy"];
        if self.json["fits"] == true {
            return writeln!(f, "It fits in {gib} GiB.");
        } else if remedy.is_null() {
            return writeln!(f, "It does not fit in {gib} GiB, even with every saving and many more GPUs.");
        }
        writeln!(f, "It does not fit in {gib} GiB. The cheapest change that would:")?;
        let flags: Vec<_> =
            remedy["flags"].as_array().into_iter().flatten().flat_map(Value::as_str).collect();
        if !flags.is_empty() {
            writeln!(f, "  {}", flags.join(" "))?;
        }
        if !remedy["config"].is_null() {
            writeln!(f, "  in the config: {}", remedy["config"])?;
        }
        let plan = &remedy["plan"];
        let [peak, host] = ["peak_bytes_per_rank", "host_bytes_per_rank"].map(|key| Bytes(count(&plan[key])));
        let host = if host.0 > 0 { format!(" and {host} of host memory") } else { String::new() };
        let seconds = plan["modelled_time"]["step_seconds"].as_f64().unwrap_or(0.0);
        writeln!(f, "That takes {peak} a GPU{host}, and {seconds:.3} s a step by the model.")
    }
}

impl Display for Report<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let (json, on_gpus, ranks) = (&self.json, self.args.device == Device::Cuda, self.args.ranks.get());
        let [trainable, all] =
            ["trainable_parameters", "parameters"].map(|key| HumanCount(count(&json[key])));
        let [model, dtype] = ["model", "dtype"].map(|key| json[key].as_str().unwrap_or_default());
        writeln!(f, "{model} in {dtype}: {trainable} of {all} parameters train")?;
        writeln!(
            f,
            "ranks: {ranks}, ZeRO stage: {}, micro-batch: {} x {} tokens, accumulation: {}",
            json["zero_stage"], json["micro_batch"], json["seq_len"], json["accumulation"],
        )?;
        self.table(f, if on_gpus { "Memory a GPU" } else { "Memory a rank" }, "memory", MEMORY)?;
        self.table(f, "Offloaded by a rank", "offloaded", OFFLOADED)?;
        self.table(f, "Traffic to a rank, a step", "traffic", TRAFFIC)?;
        self.time(f)?;
        let peak = Bytes(count(&json["peak_bytes_per_rank"]));
        match (on_gpus, ranks as u64) {
            (true, _) => {
                writeln!(f, "\nPeak: {peak} a GPU. This has been checked on a simulator, not on a real GPU.")
            }
            (false, 1) => writeln!(f, "\nPeak: {peak}."),
            (false, ranks) => {
                writeln!(f, "\nPeak: {peak} a rank, {} in all.", Bytes(peak.0.saturating_mul(ranks)))
            }
        }?;
        if let bytes @ 1.. = count(&json["checkpoint_bytes_per_rank"]) {
            writeln!(f, "Saving a checkpoint takes up to {} more host memory a rank.", Bytes(bytes))?;
        }
        self.args.gpu_memory.map_or(Ok(()), |gib| self.verdict(f, gib))
    }
}
