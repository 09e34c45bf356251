//! Packing against padding, and the memory and time of long samples, on a fifth of SmolLM2-135M's blocks and vocabulary.

use std::fs::{self, File};
use std::process::Command;

use anyhow::{Context, Result};
use serde::Deserialize;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::figure::Figure;
use crate::models::{self, SMOL, Shape};
use crate::run::scratch;
use crate::{RANKS, process};

const SHAPE: Shape = Shape { layers: SMOL.layers / 5, vocabulary: SMOL.vocabulary / 5, ..SMOL };
const MICRO_BATCH: usize = 8;
const STEPS: usize = 8;
const ROW: usize = 2048;
const LONG: usize = 8192;
const WINDOW: usize = 256;

/// A model with random weights, and a folder for runs of it.
struct Bench(TempDir);

#[derive(Deserialize)]
struct Step {
    tokens: f64,
    seconds: f64,
}

impl Bench {
    fn new() -> Result<Self> {
        let folder = scratch()?;
        fs::create_dir(folder.path().join("model"))?;
        SHAPE.write(&folder.path().join("model"))?;
        Ok(Self(folder))
    }

    /// Makes the model a Mistral, whose layers all have a sliding window.
    fn slide(&self) -> Result<()> {
        let path = self.0.path().join("model/config.json");
        let mut config: Value = serde_json::from_slice(&fs::read(&path)?)?;
        config["architectures"] = json!(["MistralForCausalLM"]);
        config["model_type"] = json!("mistral");
        config["sliding_window"] = json!(WINDOW);
        Ok(fs::write(path, config.to_string())?)
    }

    /// One epoch over samples of these `lengths`, of which the first third is a prompt. Returns the peak PSS of all
    /// ranks together if it is to `weigh` them, which slows them.
    fn train(&self, lengths: &[usize], micro_batch: usize, flags: &str, weigh: bool) -> Result<f64> {
        let mut random = fastrand::Rng::with_seed(0);
        let line = |&len: &usize| {
            let ids: Vec<_> = (0..len).map(|_| random.usize(..SHAPE.vocabulary)).collect();
            let mask: Vec<_> = (0..len).map(|at| u8::from(at >= len / 3)).collect();
            format!("{}\n", json!({"input_ids": ids, "completion_mask": mask}))
        };
        let path = |name| self.0.path().join(name);
        fs::write(path("data.jsonl"), lengths.iter().map(line).collect::<String>())?;
        fs::write(path("config.json"), models::config(micro_batch).to_string())?;
        let mut command = Command::new(env!("CARGO_BIN_EXE_zero"));
        command.current_dir(self.0.path()).stderr(File::create(path("log"))?);
        command.args(
            "train --model model --data data.jsonl --config config.json --out out --overwrite".split(' '),
        );
        command.args(flags.split(' '));
        let peak = match weigh {
            true => process::peak_mib(&mut command),
            false => process::watch(command.spawn()?, process::WEIGHING_PERIOD, |_| ()).map(|()| 0.0),
        };
        peak.with_context(|| fs::read_to_string(path("log")).unwrap_or_default())
    }

    /// The last run's tokens a second, without its first step.
    fn speed(&self) -> Result<f64> {
        let lines = fs::read_to_string(self.0.path().join("out/metrics.jsonl"))?;
        let steps = lines.lines().skip(1).map(serde_json::from_str).collect::<Result<Vec<Step>, _>>()?;
        Ok(steps.iter().map(|step| step.tokens).sum::<f64>()
            / steps.iter().map(|step| step.seconds).sum::<f64>())
    }

    /// For each step of the last run but its first: by what percentage the busiest rank's time in forward and backward
    /// passes exceeds the idlest's.
    fn imbalance(&self) -> Result<Vec<f64>> {
        let trace: Value = serde_json::from_slice(&fs::read(self.0.path().join("trace.json"))?)?;
        let events = trace["traceEvents"].as_array().context("the trace has no events")?;
        let mut work = [[0.0; STEPS]; RANKS];
        for (rank, work) in work.iter_mut().enumerate() {
            // A span is written when it ends, so a step follows its passes.
            let mut step = 0;
            for event in events.iter().filter(|event| event["pid"] == rank && event["ph"] == "X") {
                match event["name"].as_str() {
                    Some("forward" | "backward") => work[step] += event["dur"].as_f64().unwrap_or(0.0),
                    Some("step") if event["args"]["step"].is_u64() => step += 1,
                    _ => {}
                }
            }
        }
        let gap = |step: usize| {
            let times = work.iter().map(|rank| rank[step]);
            100.0 * (times.clone().fold(0.0, f64::max) / times.fold(f64::MAX, f64::min) - 1.0)
        };
        Ok((1..STEPS).map(gap).collect())
    }
}

/// Log-normal lengths with a median of 200 tokens, of which one in twenty exceeds 750.
fn chat_lengths(count: usize) -> Vec<usize> {
    let mut random = fastrand::Rng::with_seed(1);
    let mut normal = || (0..12).map(|_| random.f64()).sum::<f64>() - 6.0;
    (0..count).map(|_| ((200.0 * (0.8 * normal()).exp()) as usize).clamp(8, ROW)).collect()
}

pub fn packing() -> Result<Vec<Figure>> {
    let (bench, lengths) = (Bench::new()?, chat_lengths(STEPS * RANKS * MICRO_BATCH));
    let run = |more: &str| {
        let flags = format!("--ranks {RANKS} --threads 1 --seq-len {ROW} --trace trace.json{more}");
        bench.train(&lengths, MICRO_BATCH, &flags, false)?;
        anyhow::Ok((bench.speed()?, bench.imbalance()?))
    };
    let (padded, packed) = (run("")?, run(" --pack")?);
    Ok(vec![
        Figure::one("packed", "tokens/s", packed.0),
        Figure::one("padded micro-batches of 8", "tokens/s", padded.0),
        Figure::new("packed: busiest rank's work over the idlest's", "%", packed.1),
        Figure::new("padded: busiest rank's work over the idlest's", "%", padded.1),
    ])
}

/// Activations are what a step on one long sample holds beyond a step on a very short one.
pub fn memory() -> Result<Vec<Figure>> {
    let bench = Bench::new()?;
    let activations = |ranks: usize, more: &str| {
        let flags = format!("--ranks {ranks} --sequence-ranks {ranks} --seq-len {LONG}{more}");
        let peak = |len| bench.train(&[len], 1, &flags, true);
        anyhow::Ok((peak(LONG)? - peak(8)?) / ranks as f64)
    };
    let (alone, shared, tiled) =
        (activations(1, "")?, activations(2, "")?, activations(2, " --mlp-tile 512")?);
    Ok(vec![
        Figure::one("2 sequence ranks: activations a rank", "MiB", shared),
        Figure::one("1 rank: activations", "MiB", alone),
        Figure::one("2 sequence ranks, with MLP tiles of 512", "MiB", tiled),
    ])
}

/// If time is linear in length, a step of one long sample is as fast as a step of the same tokens in four.
pub fn window() -> Result<Vec<Figure>> {
    let bench = Bench::new()?;
    let speed = |name: &str, len: usize| {
        let (samples, flags) = (LONG / len, format!("--ranks 1 --threads {RANKS} --seq-len {len}"));
        bench.train(&vec![len; 2 * samples], samples, &flags, false)?;
        anyhow::Ok(Figure::one(format!("{name}: samples of {len} tokens"), "tokens/s", bench.speed()?))
    };
    let whole = speed("no window", LONG)?;
    bench.slide()?;
    let name = format!("a window of {WINDOW}");
    Ok(vec![speed(&name, LONG)?, speed(&name, LONG / 4)?, whole])
}
