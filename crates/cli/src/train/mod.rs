//! `zero train`: what each rank does.

mod args;
mod groups;
mod inputs;
mod resume;
mod steps;
mod trainer;

use std::num::NonZeroU64;
use std::path::Path;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Result, ensure};
use candle_core::Device;
use indicatif::HumanCount;
use zero_candle::{Chain, compute_device, compute_dtype, ops, out_of_memory};
use zero_data::TokenizerFiles;
use zero_monitor::{Trace, peak_flops};
use zero_partition::comm::Call;
use zero_partition::{Checkpoint, Comm, DType, ParamSpec, Partition, Setup, share};
use zero_pipe::{Pipeline, Stages};
use zero_run::{Error, Reporter, RunFolder, Saver, restart, stop};

pub use self::args::Args;
use self::args::Kernels;
use self::inputs::Inputs;
use self::steps::Steps;
pub use self::trainer::translate;
use crate::report;
use crate::state::State;
use crate::status::bad_input;

/// Where the result goes when the run's last step casts doubt on it.
const SUSPECT: &str = "suspect";

/// `inert` is the flags that [`translate`] dropped.
pub fn main(args: &Args, inert: &[String]) -> ExitCode {
    if let Err(error) = stop::listen() {
        return report::exit(Err(error.into()));
    }
    let began = restart::began();
    let mut args = args.clone();
    args.resume |= restart::resumes();
    args.ranks.run_restarting(args.restarts, |comm| {
        if comm.rank() == 0 && !inert.is_empty() {
            tracing::info!("no effect from {}", inert.join(", "));
        }
        run(&args, comm, began)
    })
}

fn run(args: &Args, comm: &Comm, began: Instant) -> Result<()> {
    let leads = comm.rank() == 0;
    if leads {
        RunFolder::check(&args.out, args.start())?;
        args.trace.as_deref().map_or(Ok(()), Trace::check).map_err(Error::from)?;
    }
    let (saver, checkpoint) = Saver::open(comm, &args.out, args.start())?;
    let saved = checkpoint.as_ref().map(State::of).transpose()?;
    let args = &saved.as_ref().map_or_else(|| args.clone(), |saved| args.resuming(saved));
    let inputs = Inputs::read(args, comm, saved.as_ref().zip(checkpoint.as_ref()))?;
    let mut state = inputs.state(args, comm)?;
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
    ops::set_kernels(match args.kernels {
        Kernels::Fused => ops::Kernels::Fused,
        Kernels::Portable => ops::Kernels::Portable,
    });
    if let Err(error) = ops::check_kernels(&device, compute_dtype(&inputs.config)) {
        return Err(out_of_memory(comm.device(), &error).map_or_else(|| bad_input(error), Into::into));
    }
    let mut pipeline = load(args, comm, &inputs, checkpoint.as_ref(), &device)?;
    // Some ranks may still be loading, and may yet find that the input is bad. It is also the last moment at which
    // Ctrl-C spares a run that --overwrite would replace.
    if share(comm, "finishing the load", &stop::is_asked())?.contains(&true) {
        return Err(Error::StoppedBeforeTraining.into());
    }

    let (topology, done) = (pipeline.partition().topology(), pipeline.partition().steps());
    let mut reporter =
        Reporter::open(topology, &inputs.config, &args.out, args.start(), args.trace.as_deref())?;
    let folder = leads.then(|| RunFolder::claim(&args.out, args.start(), done)).transpose()?;
    if let Some(recorded) = folder.as_ref().map(RunFolder::last_recorded) {
        describe(&inputs, pipeline.partition());
        match &checkpoint {
            Some(checkpoint) => tracing::info!("resuming from {}", checkpoint.path().display()),
            None if args.resume => tracing::info!("no checkpoint in {}; starting afresh", args.out.display()),
            None => {}
        }
        warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        if recorded < done && (recorded > 0 || state.imported.is_none()) {
            let (path, first) = (args.out.join(RunFolder::METRICS), recorded + 1);
            tracing::warn!(
                "{} lacks steps {first} to {done}, which the checkpoint has taken",
                path.display()
            );
        }
    }
    comm.barrier(Call::new("claiming the output folder").patient())?;
    reporter.begin(&inputs.model_name, inputs.samples_a_step(args), done, inputs.steps);
    let listed =
        peak_flops(comm, inputs.config.half_dtype().unwrap_or(DType::F32))?.filter(|_| !device.is_cpu());
    let steps = Steps {
        args,
        inputs: &inputs,
        pipeline: &mut pipeline,
        device: &device,
        state: &mut state,
        saver: configured(saver, args, &inputs, began),
        reporter,
        folder: folder.as_ref(),
        peak: args.peak_tflops.map(|tflops| tflops * 1e12 * comm.size() as f64).or(listed),
        has_evaluated: false,
    };
    steps.run()?;
    if leads {
        sum_up(&inputs, &state);
    }

    let (partition, lead) = (pipeline.partition(), folder.as_ref().zip(tokenizer.as_ref()));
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
    publish(&args.out, RunFolder::FINAL, &inputs, partition, &state, lead)?;
    leads.then(|| tracing::info!("saved {}", args.out.join(RunFolder::FINAL).display()));
    Ok(())
}

fn configured(saver: Saver, args: &Args, inputs: &Inputs, began: Instant) -> Saver {
    let mut saver = saver.keep(args.keep).keep_best(args.keep_best);
    if let Some(steps) =
        args.save_every.and_then(|every| NonZeroU64::new(every.steps(inputs.dealer.steps_per_epoch())))
    {
        saver = saver.every(steps);
    }
    if let Some(time) = args.max_time {
        saver = saver.deadline(began + time);
    }
    saver
}

/// Collective: writes the weights and what goes with them to `out/name`. Rank 0 is the `lead`.
fn publish(
    out: &Path,
    name: &str,
    inputs: &Inputs,
    partition: &Partition,
    state: &State,
    lead: Option<(&RunFolder, &TokenizerFiles)>,
) -> Result<()> {
    let (world, staging) = (partition.topology().world(), RunFolder::staging(out));
    let staged = lead.map(|(folder, _)| folder.stage()).transpose()?;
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
        .offload_inputs(args.layout.offload_inputs)
        .uneven_batches(args.sequences.pack)
        .recompute(args.layout.recompute || config.recompute());
    let setup = inputs.groups.iter().fold(setup, |setup, (name, group)| setup.group(name, *group));
    let setup = checkpoint.into_iter().fold(setup, Setup::resume);
    let setup =
        args.layout.shard_ranks.into_iter().fold(setup, |setup, ranks| setup.shard_ranks(ranks.get()));
    let setup = setup.reduction(args.layout.reduction().unwrap_or(comm.default_reduction()));
    Ok(Pipeline::new(
        setup,
        chain,
        Stages::new(config.pipeline_stages().unwrap_or(1)).schedule(args.layout.schedule),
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
    steps::warn_of_cuts(state.fed, "samples", inputs.seq_len);
    if state.skipped > 0 {
        tracing::warn!(
            "{} of {} steps changed nothing: their gradients were not finite, or they had no labels",
            state.skipped,
            inputs.steps
        );
    }
}
