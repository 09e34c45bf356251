//! `zero train`: what each rank does.

mod args;
mod evaluate;
mod feed;
mod inputs;
mod output;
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
use zero_partition::{Checkpoint, Comm, DType, ParamSpec, Setup};
use zero_pipe::{Pipeline, Stages};

pub use self::args::{Args, Reduction};
use self::evaluate::Evaluator;
pub use self::evaluate::{EVALUATIONS, Evaluation};
use self::feed::{Fed, feed};
use self::inputs::Inputs;
pub use self::inputs::seq_len;
use self::output::Output;
pub use self::output::{CHECKPOINTS, METRICS, Metrics, checkpoints};
use self::saving::Saver;
pub use self::state::{State, changes};
use crate::monitor::{self, Monitor, Trace};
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
        args.trace.as_deref().map_or(Ok(()), Trace::check)?;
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
    // Some ranks may still be loading, and may yet find that the input is bad. It is also the last moment at which
    // Ctrl-C spares a run that --overwrite would replace.
    if start::gather(comm, "finishing the load", &stop::is_asked())?.contains(&true) {
        return Err(Stopped::BeforeTraining.into());
    }

    let mut monitor = Monitor::open(args.trace.as_deref(), &inputs.config, pipeline.partition().topology())?;
    let done = pipeline.partition().steps();
    let mut output = leads.then(|| Output::claim(args, done)).transpose()?;
    if leads {
        describe(&inputs, &pipeline);
        match &checkpoint {
            Some(checkpoint) => tracing::info!("resuming from {}", checkpoint.path().display()),
            None if args.resume => tracing::info!("no checkpoint in {}; starting afresh", args.out.display()),
            None => {}
        }
    }
    let evaluator = Evaluator::start(args, &mut inputs, &mut pipeline, &device)?;
    monitor.begin(&monitor::Run {
        out: &args.out,
        title: &inputs.model_name,
        config: &inputs.config,
        global_batch: inputs.batch.global() as u64,
        done,
        steps: inputs.steps,
    });
    let observers = Observers { output: output.as_mut(), monitor, evaluator };
    train(&mut inputs, &mut pipeline, &device, observers, &mut saver, state)?;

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
        Some(Reduction::Ordered) => zero_partition::Reduction::Ordered,
        Some(Reduction::Local) => zero_partition::Reduction::Local,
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

/// What follows each step without changing it.
struct Observers<'a> {
    output: Option<&'a mut Output>,
    monitor: Monitor,
    evaluator: Option<Evaluator>,
}

/// Collective: runs the steps that are left, or fails with [`Stopped`]. The rank that has the `output` reports them.
fn train(
    inputs: &mut Inputs,
    pipeline: &mut Pipeline<Chain>,
    device: &Device,
    Observers { mut output, mut monitor, mut evaluator }: Observers<'_>,
    saver: &mut Saver,
    mut state: State,
) -> Result<()> {
    let topology = pipeline.partition().topology().clone();
    let done = pipeline.partition().steps();
    let reports = output.is_some();
    // A step begins where the last one's line was written, so that a wait for a save is counted too. An evaluation
    // is not.
    let mut began = Instant::now();
    for step in done + 1..=inputs.steps {
        let span = tracing::debug_span!("step", step).entered();
        let (batches, fed) = feed(&inputs.data, inputs.dealer.deal(step, topology.data_rank()), device)?;
        let (loss, report) = pipeline.train_batch(&batches)?;
        let (fed, reason) = fed.share(&topology, saver.reason_to_stop())?;
        if reports && state.fed.cut == 0 && fed.cut > 0 && step < inputs.steps {
            tracing::warn!(
                "step {step} is the first to cut a sample to {} tokens (--seq-len)",
                inputs.seq_len
            );
        }
        state.fed = state.fed + fed;
        state.skipped += u64::from(report.skipped());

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
        output.iter_mut().try_for_each(|output| output.record(&metrics))?;
        monitor.step(&metrics)?;

        let is_last = step == inputs.steps;
        let paused = Instant::now();
        let reason = match (reason.filter(|_| !is_last), &mut evaluator) {
            (None, Some(evaluator)) => evaluator.after(step, pipeline, || saver.reason_to_stop())?,
            (reason, _) => reason,
        };
        began += paused.elapsed();
        if let Some(loss) = evaluator.as_ref().and_then(|evaluator| evaluator.loss_at(step)) {
            monitor.evaluation(step, loss);
        }
        if reason.is_some() || saver.is_due(step, is_last) {
            output.iter().try_for_each(|output| output.prepare_save())?;
            saver.checkpoints.save(pipeline.partition(), serde_json::to_value(&state)?)?;
        }
        if reason.is_some() || is_last {
            saver.checkpoints.wait()?;
        }
        saver.checkpoints.poll()?;
        drop(span);
        monitor.flush()?;
        if let Some(reason) = reason {
            return Err(Stopped::Saved { step, reason }.into());
        }
    }

    // The bar ends here, so that the warnings follow it.
    drop(monitor);
    let State { fed: total, skipped, .. } = state;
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
