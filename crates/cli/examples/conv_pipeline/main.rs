//! Trains a convolutional network on fp32 images through a pipeline, in the precision that the config asks for.

pub mod digits;

use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, ExitCode};
use std::time::Instant;

use anyhow::{Context, Result};
use clap::Parser;
use digits::Digits;
use serde_json::json;
use zero_candle::Chain;
use zero_partition::comm::CudaOptions;
use zero_partition::{Comm, Config, Content, Job, Safetensors, Setup};
use zero_pipe::{Pipeline, ScheduleKind, Stages};

/// Trains a convolutional network through a pipeline.
#[derive(Parser)]
pub struct Args {
    /// A folder with model.json, init.safetensors and digits.safetensors
    dir: PathBuf,
    /// A DeepSpeed config
    #[arg(long)]
    config: PathBuf,
    /// Pipeline stages
    #[arg(long, default_value_t = 2)]
    stages: usize,
    /// Processes to start [default: one for each stage]
    #[arg(long)]
    ranks: Option<usize>,
    /// Optimizer steps
    #[arg(long, default_value_t = 600)]
    steps: usize,
    /// A new folder for metrics.jsonl, final.safetensors and eval.json
    #[arg(long)]
    out: PathBuf,
    /// 1f1b, gpipe or interleaved
    #[arg(long, default_value = "1f1b")]
    schedule: ScheduleKind,
    /// Where to train. For the layers to be on the GPUs too, build with the feature `candle-cuda`
    #[arg(long, value_enum, default_value = "cpu")]
    device: Device,
    /// Let several ranks use one GPU
    #[arg(long)]
    share_gpus: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Device {
    Cpu,
    Cuda,
}

/// One rank of the job.
pub struct Trainer {
    pipeline: Pipeline<Chain>,
    train: Digits,
    test: Digits,
    /// On rank 0.
    metrics: Option<File>,
}

impl Trainer {
    /// Reads all the input. Each rank loads only its own shards of its own stage.
    pub fn new(comm: &Comm, args: &Args) -> Result<Self> {
        let config = Config::read(&args.config)?;
        let comm = &match args.device {
            Device::Cpu => comm.clone(),
            Device::Cuda => comm.on_cuda(&CudaOptions::new().share_gpus(args.share_gpus))?,
        };
        let (dtype, device) =
            (zero_candle::compute_dtype(&config), zero_candle::compute_device(comm.device())?);
        zero_candle::ops::check_kernels(&device, dtype)?;
        let model = digits::model(&args.dir, dtype, &device)?;
        let weights = Safetensors::open([args.dir.join("init.safetensors")])?;
        let stages = Stages::new(args.stages).schedule(args.schedule);
        let pipeline = Pipeline::new(Setup::new(comm, &config).weights(&weights), model, stages)?;

        let (train, test) = (Digits::load(&args.dir, "train")?, Digits::load(&args.dir, "test")?);
        let create =
            || fs::create_dir_all(&args.out).and_then(|()| File::create_new(args.out.join("metrics.jsonl")));
        let metrics = (comm.rank() == 0).then(create).transpose();
        let metrics = metrics
            .with_context(|| format!("cannot start a run in {}; choose a new --out", args.out.display()))?;
        Ok(Self { pipeline, train, test, metrics })
    }

    /// Trains, saves the weights, and returns the accuracy on the test images.
    pub fn run(self, args: &Args) -> Result<f64> {
        let Self { mut pipeline, train, test, mut metrics } = self;
        let (topology, batch) = (pipeline.partition().topology().clone(), pipeline.engine().batch());
        let (global, micro) = (batch.global(), batch.micro());
        // Where this rank's micro-batches start among `rows` rows. All stages of a pipeline pass the same ones.
        let starts = |rows| (topology.data_rank() * micro..rows).step_by(topology.data_ranks() * micro);

        for first in (0..args.steps).map(|step| step * global) {
            let began = Instant::now();
            let batches: Vec<_> =
                starts(global).map(|at| train.micro_batch(first + at, micro)).collect::<Result<_>>()?;
            let (loss, step) = pipeline.train_batch(&batches)?;
            if let Some(metrics) = &mut metrics {
                let line = json!({
                    "step": step.step(), "loss": loss.mean(), "grad_norm": step.grad_norm(), "lr": step.lr(),
                    "loss_scale": step.loss_scale(), "skipped": step.skipped(), "tokens": global,
                    "seconds": began.elapsed().as_secs_f64(),
                });
                metrics.write_all(format!("{line}\n").as_bytes())?;
            }
        }

        let batches = starts(test.rows).map(|at| test.micro_batch(at, micro.min(test.rows - at)));
        let scores = pipeline.eval_batch(&batches.collect::<Result<Vec<_>>>()?)?;
        let accuracy = scores.metrics()[0] / scores.weight();
        pipeline
            .partition()
            .save(args.out.join("final.safetensors"), Content::Master, |spec| Some(spec.name().into()))?;
        if metrics.is_some() {
            fs::write(args.out.join("eval.json"), json!({"accuracy": accuracy}).to_string())?;
            println!("{}\naccuracy {accuracy:.4}", pipeline.schedule());
        }
        Ok(accuracy)
    }
}

fn main() -> ExitCode {
    let args = Args::parse();
    let report = |error: anyhow::Error, status: u8| {
        eprintln!("error: {error:#}");
        status
    };
    if !Job::is_launched() {
        let this_program = || {
            let mut command = Command::new("/proc/self/exe");
            command.args(std::env::args_os().skip(1));
            command
        };
        let ranks = args.ranks.unwrap_or(args.stages);
        return Job::launch(ranks, this_program)
            .unwrap_or_else(|error| report(error.into(), 1 + u8::from(ranks == 0)))
            .into();
    }
    let comm = match Job::new().join() {
        Ok(comm) => comm,
        Err(error) => return report(error.into(), 1).into(),
    };
    // One rank's failure ends them all, and only the first to fail prints.
    let fail = |error, status| if comm.abort(&error) { report(error, status) } else { status };
    match Trainer::new(&comm, &args) {
        Ok(trainer) => trainer.run(&args).map_or_else(|error| fail(error, 1), |_| 0).into(),
        Err(error) => fail(error, 2).into(),
    }
}
