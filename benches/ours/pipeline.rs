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
const ROUNDS: usize = 5;
const RUNS: usize = 9;
/// A sample's multiplications and additions. The first layer's input needs no gradient.
const OPERATIONS: usize = 2 * WIDTH * WIDTH * (3 * DEPTH - 1);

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

/// One schedule's steps: the seconds of each, and the share of it in which the stages computed nothing.
struct Steps {
    name: &'static str,
    pipeline: Pipeline<Chain>,
    seconds: Vec<f64>,
    idle: Vec<f64>,
}

impl Steps {
    fn run(&mut self, comm: &Comm, batches: &[MicroBatch<Tensor>]) -> Result<()> {
        let (mut busy, mut elapsed) = (Vec::new(), Vec::new());
        let step = |pipeline: &mut Pipeline<Chain>, ()| {
            ensure!(!pipeline.train_batch(batches)?.1.skipped(), "a step was skipped");
            busy.push(pipeline.timing().busy().as_secs_f64());
            elapsed.push(pipeline.timing().elapsed().as_secs_f64());
            Ok(())
        };
        self.seconds.extend(measure(comm, RUNS, &mut self.pipeline, |_| Ok(()), step)?);
        let busy = across_ranks(comm, &busy[WARM_UP..], |sum, busy| sum + busy)?;
        let elapsed = across_ranks(comm, &elapsed[WARM_UP..], f64::max)?;
        self.idle.extend(busy.iter().zip(elapsed).map(|(busy, all)| 1.0 - busy / (all * comm.size() as f64)));
        Ok(())
    }
}

/// `zero-bubble-v`, then 1F1B and `zero-bubble`. They alternate, so that drift favours none.
fn schedules(comm: &Comm, rows: usize, micro_batches: usize) -> Result<Vec<Figure>> {
    let (batches, samples) = (batches(rows, micro_batches)?, (rows * micro_batches) as f64);
    let start = |name: &'static str| {
        let pipeline = pipeline(comm, name.parse()?, rows, micro_batches)?;
        Ok(Steps { name, pipeline, seconds: Vec::new(), idle: Vec::new() })
    };
    let mut all =
        ["zero-bubble-v", "1f1b", "zero-bubble"].into_iter().map(start).collect::<Result<Vec<_>>>()?;
    for _ in 0..ROUNDS {
        all.iter_mut().try_for_each(|steps| steps.run(comm, &batches))?;
    }
    let speed = |steps: &Steps| Figure::rate(steps.name, "samples/s", samples, &steps.seconds);
    let idle = |Steps { name, pipeline, idle, .. }: &Steps| {
        let name =
            format!("{name}: idle time, for a bubble of {:.1}%", pipeline.schedule().idle_share() * 100.0);
        Figure::new(name, "%", idle.iter().map(|share| share * 100.0))
    };
    let operations = samples * OPERATIONS as f64 / 1e9;
    let products = Figure::rate("zero-bubble-v: its matrix products", "GFLOP/s", operations, &all[0].seconds);
    Ok(all.iter().map(speed).chain([products]).chain(all.iter().map(idle)).collect())
}

pub fn train(comm: &Comm) -> Result<Vec<Figure>> {
    schedules(comm, 64, 8)
}

pub fn zero_bubble(comm: &Comm) -> Result<Vec<Figure>> {
    schedules(comm, 256, 4)
}
