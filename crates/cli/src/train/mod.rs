//! `zero train`: what each rank does.

mod args;
mod evaluate;
mod feed;
mod fingerprints;
mod groups;
mod inputs;
mod output;
mod result;
mod resume;
mod saving;
mod sequences;
mod start;
mod state;
mod steps;
mod trainer;

use std::path::Path;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Result, ensure};
use candle_core::Device;
use indicatif::HumanCount;
use zero_candle::{Chain, compute_device, compute_dtype};
use zero_data::TokenizerFiles;
use zero_partition::comm::Call;
use zero_partition::{Checkpoint, Comm, DType, ParamSpec, Partition, Setup};
use zero_pipe::{Pipeline, Stages};

pub use self::args::{Args, Reduction};
use self::evaluate::Evaluator;
use self::feed::Fed;
use self::inputs::Inputs;
pub use self::inputs::seq_len;
use self::output::Output;
pub use self::output::{CHECKPOINTS, holds_a_run, list_checkpoints};
use self::result::{FINAL, SUSPECT, Staged};
pub use self::resume::changes;
use self::saving::Saver;
pub use self::sequences::Sequences;
pub use self::state::{IMPORTED_ADAPTER, IMPORTED_CONFIG, Imported, ParamGroup, State};
use self::steps::Steps;
pub use self::trainer::translate;
pub use crate::metrics::METRICS;
use crate::monitor::{self, Monitor, Trace};
use crate::ranks::restart;
use crate::report;
use crate::status::bad_input;
use crate::stop::{self, Stopped};

/// `inert` is the flags that [`translate`] dropped.
pub fn main(args: &Args, inert: &[String]) -> ExitCode {
    if let Err(error) = stop::listen() {
        return report::exit(Err(error));
    }
    let began = restart::began();
    let mut args = args.clone();
    if restart::resumes() {
        (args.resume, args.overwrite) = (true, false);
    }
    args.ranks.run_restarting(&args.restarts, |comm| {
        if comm.rank() == 0 && !inert.is_empty() {
            tracing::info!("no effect from {}", inert.join(", "));
        }
        run(&args, comm, began)
    })
}

fn run(args: &Args, comm: &Comm, began: Instant) -> Result<()> {
    let leads = comm.rank() == 0;
    if leads {
        output::check(args)?;
        args.trace.as_deref().map_or(Ok(()), Trace::check)?;
    }
    let (mut saver, checkpoint) = Saver::open(args, comm, began)?;
    let saved = checkpoint.as_ref().map(State::of).transpose()?;
    let args = &saved.as_ref().map_or_else(|| args.clone(), |saved| args.resuming(saved));
    saver.keeps_best = args.keep_best;
    let imported = saved.as_ref().and_then(|saved| saved.imported.as_ref());
    let inputs = Inputs::read(args, comm, imported.zip(checkpoint.as_ref()))?;
    let mut state = State::new(args, comm, &inputs)?;
    let warnings = match checkpoint.as_ref().zip(saved) {
        Some((checkpoint, saved)) => state.take_up(saved, checkpoint, &inputs)?,
        None => Vec::new(),
    };
    // Now, since the model's folder may be unreadable or gone by the end.
    let tokenizer = leads.then(|| TokenizerFiles::read(inputs.llama.folder(), &state.additions));
    let tokenizer = tokenizer.transpose().map_err(bad_input)?;
    let device = compute_device(comm.device())?;
    if leads && device.is_cpu() && !comm.device().is_host() {
        tracing::warn!("the layers compute on the CPU, which is slow; rebuild with `--features candle-cuda`");
    }
    args.kernels.start(&device, compute_dtype(&inputs.config)).map_err(bad_input)?;
    let mut pipeline = load(args, comm, &inputs, checkpoint.as_ref(), &device)?;
    // Some ranks may still be loading, and may yet find that the input is bad. It is also the last moment at which
    // Ctrl-C spares a run that --overwrite would replace.
    if start::gather(comm, "finishing the load", &stop::is_asked())?.contains(&true) {
        return Err(Stopped::BeforeTraining.into());
    }

    let mut monitor = Monitor::open(args.trace.as_deref(), &inputs.config, pipeline.partition().topology())?;
    if args.resume {
        monitor.recall(&args.out);
    }
    let done = pipeline.partition().steps();
    let output = leads.then(|| Output::claim(args, done)).transpose()?;
    if let Some(output) = &output {
        restart::mark_claimed()?;
        describe(&inputs, pipeline.partition());
        match &checkpoint {
            Some(checkpoint) => tracing::info!("resuming from {}", checkpoint.path().display()),
            None if args.resume => tracing::info!("no checkpoint in {}; starting afresh", args.out.display()),
            None => {}
        }
        warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        if output.recorded < done && (output.recorded > 0 || state.imported.is_none()) {
            let (path, first) = (args.out.join(METRICS), output.recorded + 1);
            tracing::warn!(
                "{} lacks steps {first} to {done}, which the checkpoint has taken",
                path.display()
            );
        }
    }
    comm.barrier(Call::new("claiming the output folder").patient())?;
    monitor.begin(&monitor::Run {
        out: &args.out,
        title: &inputs.model_name,
        config: &inputs.config,
        global_batch: inputs.batch.global() as u64,
        done,
        steps: inputs.steps,
    });
    saver.reserve(pipeline.partition())?;
    let steps = Steps {
        inputs: &inputs,
        pipeline: &mut pipeline,
        device: &device,
        state: &mut state,
        saver,
        evaluator: Evaluator::new(args, &inputs, leads),
        monitor,
        output: output.as_ref(),
    };
    steps.run()?;
    if leads {
        sum_up(&inputs, &state);
    }

    let (partition, lead) = (pipeline.partition(), output.as_ref().zip(tokenizer.as_ref()));
    if state.is_suspect && partition.updates() > 0 {
        // It may be one bad sample and not a divergence, so hours of training are not thrown away.
        publish(&args.out, SUSPECT, &inputs, partition, &state, lead)?;
        let suspect = args.out.join(SUSPECT);
        leads.then(|| tracing::warn!("the last weights, which may be ruined, are in {}", suspect.display()));
    }
    partition.check_progress()?;
    ensure!(
        !state.is_suspect,
        "the loss or the gradient is not finite at the run's end, or the gradient has vanished, so it may have \
         diverged; lower --lr"
    );
    publish(&args.out, FINAL, &inputs, partition, &state, lead)?;
    leads.then(|| tracing::info!("saved {}", args.out.join(FINAL).display()));
    Ok(())
}

/// Collective: writes the weights and what goes with them to `out/name`. Rank 0 is the `lead`.
fn publish(
    out: &Path,
    name: &str,
    inputs: &Inputs,
    partition: &Partition,
    state: &State,
    lead: Option<(&Output, &TokenizerFiles)>,
) -> Result<()> {
    let (world, staging) = (partition.topology().world(), result::staging(out));
    let staged = lead.map(|(output, _)| Staged::create(output)).transpose()?;
    world.barrier(Call::new("making room for the result").patient())?;
    inputs.llama.save_weights(partition, &staging, &inputs.model_name)?;
    if let Some((staged, (_, tokenizer))) = staged.zip(lead) {
        tokenizer.write(&staging)?;
        state.write_beside(&staging)?;
        staged.publish(name)?;
    }
    Ok(world.barrier(Call::new("publishing the result").patient())?)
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
        .offload_inputs(args.offload_inputs)
        .uneven_batches(args.sequences.pack)
        .recompute(args.recompute || config.recompute());
    let setup = inputs.groups.iter().fold(setup, |setup, (name, group)| setup.group(name, *group));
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

fn describe(inputs: &Inputs, partition: &Partition) {
    let (params, topology) = (partition.params(), partition.topology());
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
        "samples: {}, batch: {}, micro-batch: {}, accumulation: {}, steps: {}, ranks: {}, pipeline stages: {}, ZeRO stage: {}",
        inputs.data.train.len(),
        inputs.batch.global(),
        inputs.batch.micro(),
        inputs.batch.accumulation(),
        inputs.steps,
        topology.world().size(),
        topology.stages(),
        inputs.config.zero().stage(),
    );
    groups::warn_of_spare_words(&inputs.no_decay, params);
}

fn sum_up(inputs: &Inputs, state: &State) {
    inputs.data.warn_if_changed();
    state.fed.warn_of_cuts("samples", inputs.seq_len);
    if state.skipped > 0 {
        tracing::warn!(
            "{} of {} steps changed nothing: their gradients were not finite, or they had no labels",
            state.skipped,
            inputs.steps
        );
    }
}
