//! Fine-tuning SmolLM2-135M in bf16, on one sample of 256 tokens a rank.

use std::{fs, thread};

use anyhow::{Result, anyhow, ensure};

use crate::figure::Figure;
use crate::models::SMOL;
use crate::run::{Mode, Run, TOKENS, Trace};

/// Steps that are left out, as the peers' are.
const WARM_UP: usize = 2;
const STEPS: usize = WARM_UP + 5;

pub fn speed(layout: fn(Mode, usize) -> Run, mode: Mode) -> Result<Vec<Figure>> {
    let run = layout(mode, STEPS);
    let tokens = (run.ranks * TOKENS) as f64;
    let seconds = &run.trace()?.seconds[WARM_UP..];
    let operations = SMOL.operations(mode == Mode::Lora, TOKENS) as f64 * tokens;
    Ok(vec![
        Figure::rate("training", "tokens/s", tokens, seconds),
        Figure::rate("its matrix products", "GFLOP/s", operations / 1e9, seconds),
    ])
}

pub fn memory(mode: Mode) -> Result<Vec<Figure>> {
    let trace = Run { weigh: true, ..Run::new(mode, STEPS) }.trace()?;
    Ok(vec![
        Figure::one("peak PSS a rank", "MiB", trace.peak_mib(None)),
        Figure::one("page faults of a rank in a steady step", "faults", trace.faults_a_step(STEPS - 3)?),
    ])
}

pub fn first_step() -> Result<Vec<Figure>> {
    // This one downloads the model if need be.
    let run = Run::new(Mode::Lora, 1);
    run.trace()?;
    let run = Run { offline: true, ..run };
    let seconds = (0..3).map(|_| Ok(run.trace()?.after(1)?.seconds)).collect::<Result<Vec<_>>>()?;
    Ok(vec![Figure::new("launch to the end of step 1", "s", seconds)])
}

/// With LoRA, where sharding saves next to nothing in the optimizer. The two layouts take turns, so that a drift
/// in the machine's speed falls on both.
pub fn sharding_overhead() -> Result<Vec<Figure>> {
    let (together, alone) = (Run::new(Mode::Lora, STEPS), Run::unsharded(Mode::Lora, STEPS));
    let (mut sharded, mut apart) = (Vec::new(), Vec::new());
    for _ in 0..4 {
        sharded.extend(&together.trace()?.seconds[WARM_UP..]);
        let (first, second) = thread::scope(|scope| {
            let second = scope.spawn(|| alone.trace());
            (alone.trace(), second.join())
        });
        let (first, second) = (first?, second.map_err(|_| anyhow!("a job's watcher panicked"))??);
        let total = |trace: &Trace| trace.seconds[WARM_UP..].iter().sum::<f64>();
        let slower = if total(&first) > total(&second) { first } else { second };
        apart.extend(&slower.seconds[WARM_UP..]);
    }
    Ok(vec![
        Figure::milliseconds("a stage-3 step on two ranks", &sharded),
        Figure::milliseconds("the slower of two one-rank jobs side by side", &apart),
    ])
}

/// The two counts take turns, as above.
pub fn threads() -> Result<Vec<Figure>> {
    let on = |threads| Run { ranks: 1, threads, ..Run::new(Mode::Lora, STEPS) }.trace();
    let (mut both, mut single) = (Vec::new(), Vec::new());
    for _ in 0..4 {
        let (two, one) = (on(2)?, on(1)?);
        ensure!(
            fs::read(two.adapter())? == fs::read(one.adapter())?,
            "the thread count changed the adapter's bits"
        );
        both.extend(&two.seconds[WARM_UP..]);
        single.extend(&one.seconds[WARM_UP..]);
    }
    let rate = |name, seconds: &[f64]| Figure::rate(name, "tokens/s", TOKENS as f64, seconds);
    Ok(vec![rate("two threads", &both), rate("one thread", &single)])
}
