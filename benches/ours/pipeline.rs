//! The model of `peers/pipeline.py`: an MLP in 2 stages and 8 micro-batches, in bf16.

use anyhow::{Result, ensure};
use candle_core::{DType, Device, Module, Tensor};
use serde_json::json;
use zero_candle::layers::Linear;
use zero_candle::{Chain, Context, ops};
use zero_partition::{Comm, Config, MicroBatch, Setup};
use zero_pipe::{Pipeline, Stages};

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

pub fn train(comm: &Comm) -> Result<Vec<Figure>> {
    let mut config = models::config(ROWS);
    config["gradient_accumulation_steps"] = json!(MICRO_BATCHES);
    config["gradient_clipping"] = json!(0.0);
    config["zero_optimization"] = json!({"stage": 3});
    let config = Config::from_json(config)?;
    let mut pipeline = Pipeline::new(Setup::new(comm, &config), mlp()?, Stages::new(comm.size()))?;

    let random = || Tensor::randn(0f32, 1.0, (ROWS, WIDTH), &Device::Cpu);
    let (x, target) = (random()?.to_dtype(DType::BF16)?, random()?);
    let batch = || MicroBatch::new(ROWS as f64).input("x", x.clone()).label(target.clone());
    let batches: Vec<_> = (0..MICRO_BATCHES).map(|_| batch()).collect();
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
