//! How time and memory grow with the steps, the model, the samples and the ranks.

use anyhow::Result;
use serde_json::json;

use crate::figure::Figure;
use crate::models::{SMOL, Shape};
use crate::run::Mode::{Full, Lora};
use crate::run::{Run, TOKENS, Trace};

/// The second step is the first that finds its memory in place.
fn two_steps() -> Run {
    Run { weigh: true, ..Run::new(Lora, 2) }
}

fn time_and_memory(name: &str, trace: &Trace) -> [Figure; 2] {
    [
        Figure::one(format!("{name}: a step"), "s", trace.seconds[1]),
        Figure::one(format!("{name}: peak PSS a rank"), "MiB", trace.peak_mib(None)),
    ]
}

/// SmolLM2, and then a random model of this shape.
fn beside_smol(shape: Shape, run: Run) -> Result<Vec<Figure>> {
    let name = |shape: Shape| {
        format!("{:.0}M parameters, {} tensors", shape.parameters() as f64 / 1e6, shape.params(true).len())
    };
    let smol = time_and_memory(&name(SMOL), &run.trace()?);
    Ok(smol.into_iter().chain(time_and_memory(&name(shape), &run.on_random_model(shape)?)).collect())
}

pub fn parameters() -> Result<Vec<Figure>> {
    beside_smol(Shape { hidden: 2048, inner: 8192, layers: 21, kv_heads: 8, ..SMOL }, two_steps())
}

pub fn tensors() -> Result<Vec<Figure>> {
    let mut run = two_steps();
    // Or all of the narrow model's matrices would stay gathered.
    run.config["zero_optimization"]["stage3_param_persistence_threshold"] = json!(12_288 - 1);
    beside_smol(Shape { hidden: 192, inner: 512, layers: 300, kv_heads: 1, ..SMOL }, run)
}

pub fn tokens() -> Result<Vec<Figure>> {
    let mut figures = Vec::new();
    for (mode, name) in [(Lora, "LoRA"), (Full, "every weight")] {
        for tokens in [TOKENS, 5 * TOKENS, 10 * TOKENS] {
            let trace = Run { mode, tokens: tokens..=tokens, ..two_steps() }.trace()?;
            figures.extend(time_and_memory(&format!("{name}, {tokens} tokens"), &trace));
        }
    }
    Ok(figures)
}

/// Every weight trains, on samples so short that nearly all memory is the model's state.
pub fn ranks() -> Result<Vec<Figure>> {
    let weigh = |ranks| {
        let trace = Run { ranks, tokens: 8..=8, weigh: true, ..Run::new(Full, 2) }.trace()?;
        Ok(Figure::one(format!("{ranks} ranks: peak PSS a rank"), "MiB", trace.peak_mib(None)))
    };
    [1, 2, 4, 8].into_iter().map(weigh).collect()
}

pub fn steps() -> Result<Vec<Figure>> {
    let shape = Shape { vocabulary: 2048, hidden: 128, inner: 384, layers: 4, kv_heads: 1 };
    let trace = Run { tokens: 8..=TOKENS, weigh: true, ..Run::new(Full, 1000) }.on_random_model(shape)?;
    let peak =
        |steps| Figure::one(format!("peak PSS a rank in {steps} steps"), "MiB", trace.peak_mib(Some(steps)));
    let faults =
        Figure::one("page faults of a rank in a step, after 250", "faults", trace.faults_a_step(250)?);
    Ok([1000, 500, 250, 100].map(peak).into_iter().chain([faults]).collect())
}
