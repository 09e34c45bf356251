//! The model of `peers/pipeline.py`: an MLP in 2 stages, in bf16.

use anyhow::{Result, ensure};
use candle_core::{DType, Device, Module, Tensor};
use serde_json::json;
use zero_candle::layers::Linear;
use zero_candle::{Chain, Context, ops};
use zero_partition::{Comm, Config, MicroBatch, Setup};
use zero_pipe::{Pipeline, ScheduleKind, Stages};

use crate::figure::{Figure, WARM_UP, across_ranks, measure};
use crate::models;

const WIDTH: usize = 1024;
const DEPTH: usize = 8;
const ROWS: usize = 64;
const MICRO_BATCHES: usize = 8;
const RUNS: usize = 45;

fn mlp() -> Result<Chain> {
    let mut chain = Chain::new(DType::BF16, &Device::Cpu);
    for layer in 1..=DEPTH {
        chain.unit(&layer.to_string(), |vb| {
            let linear = Linear::new(WIDTH, WIDTH, vb)?;
            Ok(move |x: &[Tensor], context: &Context| {
                let y = ops::relu(&linear.forward(&x[0])?)?;
                if layer < DEPTH {
                    return Ok(vec![y]);
                }
                Ok(vec![(ops::squared_error(&y, &context.labels()[0])? / WIDTH as f64)?])
            })
        })?;
    }
    Ok(chain)
}

fn pipeline(comm: &Comm, kind: ScheduleKind, rows: usize, micro_batches: usize) -> Result<Pipeline<Chain>> {
    let mut config = models::config(rows);
    config["gradient_accumulation_steps"] = json!(micro_batches);
    config["gradient_clipping"] = json!(0.0);
    config["zero_optimization"] = json!({"stage": 3});
    let config = Config::from_json(config)?;
    Ok(Pipeline::new(Setup::new(comm, &config), mlp()?, Stages::new(comm.size()).schedule(kind))?)
}

/// The same on every rank, as stages require.
fn batches(rows: usize, micro_batches: usize) -> Result<Vec<MicroBatch<Tensor>>> {
    let mut rng = fastrand::Rng::with_seed(0);
    let mut random = || Tensor::from_iter((0..rows * WIDTH).map(|_| 4.0 * rng.f32() - 2.0), &Device::Cpu);
    let x = random()?.reshape((rows, WIDTH))?.to_dtype(DType::BF16)?;
    let target = random()?.reshape((rows, WIDTH))?;
    Ok(vec![MicroBatch::new(rows as f64).input("x", x).label(target); micro_batches])
}

/// `zero-bubble-v`, then 1F1B and `zero-bubble`, on 4 micro-batches. They take turns, so that drift favours none.
pub fn zero_bubble(comm: &Comm) -> Result<Vec<Figure>> {
    const ROUNDS: usize = 4;
    let (rows, micro_batches) = (256, 4);
    let batches = batches(rows, micro_batches)?;
    let start =
        |name: &'static str| Ok((name, pipeline(comm, name.parse()?, rows, micro_batches)?, Vec::new()));
    let mut schedules =
        ["zero-bubble-v", "1f1b", "zero-bubble"].map(start).into_iter().collect::<Result<Vec<_>>>()?;
    let step = |pipeline: &mut Pipeline<Chain>, ()| {
        ensure!(!pipeline.train_batch(&batches)?.1.skipped(), "a step was skipped");
        Ok(())
    };
    for _ in 0..ROUNDS {
        for (_, pipeline, seconds) in &mut schedules {
            seconds.extend(measure(comm, RUNS / ROUNDS, pipeline, |_| Ok(()), step)?);
        }
    }
    let samples = (rows * micro_batches) as f64;
    Ok(schedules
        .iter()
        .map(|(name, _, seconds)| Figure::rate(*name, "samples/s", samples, seconds))
        .collect())
}

pub fn train(comm: &Comm) -> Result<Vec<Figure>> {
    let mut pipeline = pipeline(comm, ScheduleKind::OneFOneB, ROWS, MICRO_BATCHES)?;
    let batches = batches(ROWS, MICRO_BATCHES)?;
    let (mut busy, mut elapsed) = (Vec::new(), Vec::new());
    let step = |pipeline: &mut Pipeline<Chain>, ()| {
        ensure!(!pipeline.train_batch(&batches)?.1.skipped(), "a step was skipped");
        busy.push(pipeline.timing().busy().as_secs_f64());
        elapsed.push(pipeline.timing().elapsed().as_secs_f64());
        Ok(())
    };
    let seconds = measure(comm, RUNS, &mut pipeline, |_| Ok(()), step)?;

    let longer = across_ranks(comm, &busy[WARM_UP..], f64::max)?;
    let busy = across_ranks(comm, &busy[WARM_UP..], |sum, busy| sum + busy)?;
    let imbalance = busy.iter().zip(longer).map(|(both, longer)| longer / (both - longer) - 1.0);
    let elapsed = across_ranks(comm, &elapsed[WARM_UP..], f64::max)?;
    let idle = busy.iter().zip(elapsed).map(|(busy, elapsed)| 1.0 - busy / (elapsed * comm.size() as f64));
    Ok(vec![
        Figure::rate("training", "samples/s", (ROWS * MICRO_BATCHES) as f64, &seconds),
        Figure::new("idle time", "%", idle.map(|share| share * 100.0)),
        Figure::one("the schedule's bubble", "%", pipeline.schedule().idle_share() * 100.0),
        Figure::new("the busier stage's extra work", "%", imbalance.map(|share| share * 100.0)),
    ])
}
