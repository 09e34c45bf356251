//! `zero train`: what each rank does.

mod args;
mod evaluate;
mod feed;
mod inputs;
mod output;
mod progress;
mod saving;
mod start;
mod state;

use std::mem;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::Result;
use candle_core::Device;
use indicatif::HumanCount;
use zero_candle::{Chain, compute_device, compute_dtype};
use zero_partition::comm::Call;
use zero_partition::{Checkpoint, Comm, DType, ParamSpec, Reduction, Setup};
use zero_pipe::{Pipeline, Stages};

pub use self::args::Args;
use self::evaluate::Evaluator;
use self::feed::{Fed, feed};
use self::inputs::Inputs;
pub use self::output::{CHECKPOINTS, METRICS, checkpoints};
use self::output::{Metrics, Output};
use self::progress::Progress;
use self::saving::Saver;
pub use self::state::{State, changes};
use crate::report;
use crate::status::bad_input;
use crate::stop::{self, Stopped};

pub fn main(args: &Args) -> ExitCode {
    let began = Instant::now();
    match stop::listen() {
        Ok(()) => args.ranks.run(|comm| run(args, comm, began)),
        Err(error) => report::exit(Err(error)),
    }
}

fn run(args: &Args, comm: &Comm, began: Instant) -> Result<()> {
    let leads = comm.rank() == 0;
    if leads {
        output::check(args)?;
    }
    let (mut saver, checkpoint) = Saver::open(args, comm, began)?;
    let saved = checkpoint.as_ref().map(State::of).transpose()?;
    let args = &saved.as_ref().map_or_else(|| args.clone(), |saved| args.resuming(saved.inherited));
    let mut inputs = Inputs::read(args, comm)?;
    let mut state = State::new(args, comm, &inputs)?;
    if let Some((checkpoint, saved)) = checkpoint.as_ref().zip(saved) {
        state.take_up(saved, checkpoint, &inputs, leads)?;
    }
    let device = compute_device(comm.device())?;
    if leads && device.is_cpu() && !comm.device().is_host() {
        tracing::warn!("the layers compute on the CPU, which is slow; rebuild with `--features candle-cuda`");
    }
    let mut pipeline = load(args, comm, &inputs, checkpoint.as_ref(), &device)?;
    // Some ranks may still be loading, and may yet find that the input is bad.
    comm.barrier("finishing the load")?;

    let mut output = leads.then(|| Output::claim(args, pipeline.partition().steps())).transpose()?;
    if leads {
        describe(&inputs, &pipeline);
        match &checkpoint {
            Some(checkpoint) => tracing::info!("resuming from {}", checkpoint.path().display()),
            None if args.resume => tracing::info!("no checkpoint in {}; starting afresh", args.out.display()),
            None => {}
        }
    }
    let evaluator = Evaluator::start(args, &mut inputs, &mut pipeline, &device)?;
    train(&mut inputs, &mut pipeline, &device, output.as_mut(), evaluator, &mut saver, state)?;

    output.iter().try_for_each(Output::stage)?;
    inputs.llama.save(pipeline.partition(), &output::staging(&args.out), &inputs.model_name)?;
    let saved = output.map(Output::publish).transpose()?;
    comm.barrier(Call::new("publishing the result").patient())?;
    saved.inspect(|folder| tracing::info!("saved {}", folder.display()));
    Ok(())
}

/// Collective. Without `--stages`, the pipeline has one stage.
fn load(
    args: &Args,
    comm: &Comm,
    inputs: &Inputs,
    checkpoint: Option<&Checkpoint>,
    device: &Device,
) -> Result<Pipeline<Chain>> {
    let Inputs { llama, config, .. } = inputs;
    let chain = llama.chain(compute_dtype(config), device).map_err(bad_input)?;
    let setup = Setup::new(comm, config)
        .weights(llama)
        .frozen_source(&inputs.model_name)
        .seed(args.seed())
        .recompute(args.recompute || config.recompute());
    let setup = checkpoint.into_iter().fold(setup, Setup::resume);
    let setup = args.shard_ranks.into_iter().fold(setup, |setup, ranks| setup.shard_ranks(ranks.get()));
    let setup = setup.reduction(match args.reduction {
        Some(args::Reduction::Ordered) => Reduction::Ordered,
        Some(args::Reduction::Local) => Reduction::Local,
        None => comm.default_reduction(),
    });
    Ok(Pipeline::new(
        setup,
        chain,
        Stages::new(config.pipeline_stages().unwrap_or(1)).schedule(args.schedule),
    )?)
}

fn describe(inputs: &Inputs, pipeline: &Pipeline<Chain>) {
    let (params, topology) = (pipeline.partition().params(), pipeline.partition().topology());
    let count = |keep: fn(&ParamSpec) -> bool| {
        HumanCount(params.iter().filter(|spec| keep(spec)).map(|spec| spec.numel() as u64).sum())
    };
    let (name, dtype) = (&inputs.model_name, inputs.config.half_dtype().unwrap_or(DType::F32));
    tracing::info!(
        "{name} in {dtype}: {} of {} parameters train",
        count(ParamSpec::is_trainable),
        count(|_| true)
    );
    tracing::info!(
        "samples: {}, batch: {}, steps: {}, ranks: {}, pipeline stages: {}, ZeRO stage: {}",
        inputs.data.len(),
        inputs.batch.global(),
        inputs.steps,
        topology.world().size(),
        topology.stages(),
        inputs.config.zero().stage(),
    );
}

/// Collective: runs the steps that are left, or fails with [`Stopped`]. The rank that has the `output` reports them.
fn train(
    inputs: &mut Inputs,
    pipeline: &mut Pipeline<Chain>,
    device: &Device,
    output: Option<&mut Output>,
    mut evaluator: Option<Evaluator>,
    saver: &mut Saver,
    mut state: State,
) -> Result<()> {
    let topology = pipeline.partition().topology().clone();
    let done = pipeline.partition().steps();
    let mut reporter = output.map(|output| (output, Progress::new(done, inputs.steps)));
    // A step begins where the last one's line was written, so that a wait for a save is counted too.
    let mut began = Instant::now();
    for step in done + 1..=inputs.steps {
        let (batches, fed) = feed(&inputs.data, inputs.dealer.deal(step, topology.data_rank()), device)?;
        let (loss, report) = pipeline.train_batch(&batches)?;
        let (fed, reason) = fed.share(&topology, saver.reason_to_stop())?;
        if reporter.is_some() && state.fed.cut == 0 && fed.cut > 0 && step < inputs.steps {
            tracing::warn!(
                "step {step} is the first to cut a sample to {} tokens (--seq-len)",
                inputs.seq_len
            );
        }
        state.fed = state.fed + fed;
        state.skipped += u64::from(report.skipped());

        if let Some((output, progress)) = &mut reporter {
            let metrics = Metrics {
                step,
                loss: Some(loss.mean()).filter(|loss| loss.is_finite()),
                grad_norm: report.grad_norm(),
                lr: report.lr(),
                loss_scale: report.loss_scale(),
                skipped: report.skipped(),
                tokens: fed.tokens,
                seconds: mem::replace(&mut began, Instant::now()).elapsed().as_secs_f64(),
            };
            output.record(&metrics)?;
            progress.show(&metrics);
        }

        let is_last = step == inputs.steps;
        let reason = match (reason.filter(|_| !is_last), &mut evaluator) {
            (None, Some(evaluator)) => evaluator.after(step, pipeline, || saver.reason_to_stop())?,
            (reason, _) => reason,
        };
        if reason.is_some() || saver.is_due(step, is_last) {
            reporter.iter().try_for_each(|(output, _)| output.prepare_save())?;
            saver.checkpoints.save(pipeline.partition(), serde_json::to_value(&state)?)?;
        }
        if reason.is_some() || is_last {
            saver.checkpoints.wait()?;
        }
        saver.checkpoints.poll()?;
        if let Some(reason) = reason {
            return Err(Stopped::Saved { step, reason }.into());
        }
    }

    // Taking the reporter ends its bar, which must not be drawn over the warnings.
    let State { fed: total, skipped, .. } = state;
    let reports = reporter.take().is_some();
    if reports {
        total.warn_of_cuts("samples", inputs.seq_len);
    }
    if reports && skipped > 0 {
        tracing::warn!(
            "{skipped} of {} steps changed nothing: their gradients were not finite, or they had no labels",
            inputs.steps
        );
    }
    Ok(())
}
