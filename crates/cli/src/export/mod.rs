//! `zero export`: a checkpoint as a Hugging Face model or a PEFT adapter, or an adapter merged into its base.

use std::num::NonZeroU64;
use std::path::{Path, PathBuf};
use std::{fs, thread};

use anyhow::{Context, Result, anyhow};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use zero_data::TokenizerFiles;
use zero_models::files::{ADAPTER_CONFIG, exists, is_folder};
use zero_models::{Export, Llama, Staging};
use zero_partition::{Checkpoint, Checkpoints};
use zero_run::RunFolder;

use crate::hub;
use crate::settings::Precision;
use crate::state::{State, changes};
use crate::status::{bad_input, refuse};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A checkpoint, such as run/checkpoints/step-100; a run's folder, for its newest; or an adapter to merge
    #[arg(value_name = "RUN|CHECKPOINT|ADAPTER")]
    source: PathBuf,
    /// A new or empty folder for the result
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// Add the adapter to its base model, and write a whole model
    #[arg(long)]
    merge: bool,
    /// The model that the run started from [default: where it was then]
    #[arg(long, value_name = "HUB_ID|DIR")]
    model: Option<PathBuf>,
    /// Merge an adapter's folder into --model even if it trained on another
    #[arg(long, requires_all = ["merge", "model"])]
    any_base: bool,
    /// Merge into the base's own weights, and not into the quantised values that training saw
    #[arg(long, requires = "merge")]
    original_base: bool,
    /// The result's dtype; fp32 gives the master weights [default: as it trained, or as the base is stored]
    #[arg(long, value_enum)]
    precision: Option<Precision>,
    /// Split a larger model into files of this size, with an index [default: 5GB]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    max_shard_size: Option<NonZeroU64>,
}

pub fn run(args: &Args) -> Result<()> {
    Staging::check(&args.out).map_err(bad_input)?;
    let source = find(&args.source, args.merge)?;
    if !exists(&source.join(ADAPTER_CONFIG))? {
        export_checkpoint(args, &Checkpoint::open(source)?)
    } else if args.merge {
        merge_adapter(args, &source)
    } else {
        refuse!("{} is a PEFT adapter already; pass --merge to add it to its base model", source.display())
    }
}

/// The newest checkpoint of a run, or else its adapter if that is to be merged, or `path` itself.
fn find(path: &Path, merges: bool) -> Result<PathBuf> {
    if !is_folder(path)? {
        refuse!("{} is not a folder; name a run, a checkpoint or an adapter", path.display());
    }
    let list = |folder: &Path| {
        Checkpoints::list(folder).with_context(|| format!("cannot list {}", folder.display()))
    };
    let newest = list(&path.join(RunFolder::CHECKPOINTS))?.pop().or(list(path)?.pop());
    if newest.is_some() || !exists(&path.join(RunFolder::METRICS))? {
        return Ok(newest.unwrap_or_else(|| path.to_owned()));
    }
    let (run, result) = (path.display(), path.join("final"));
    match (exists(&result.join(ADAPTER_CONFIG))?, is_folder(&result)?) {
        (true, _) if merges => Ok(result),
        (true, _) => refuse!(
            "the run in {run} has no checkpoint; --merge would merge its adapter, {}",
            result.display()
        ),
        (_, true) => {
            refuse!("the run in {run} has no checkpoint, but {} is a whole model already", result.display())
        }
        _ => refuse!("the run in {run} has no checkpoint; train with --save-every"),
    }
}

fn export_checkpoint(args: &Args, checkpoint: &Checkpoint) -> Result<()> {
    let (state, path) = (State::of(checkpoint)?, checkpoint.path().display());
    state.check_exportable()?;
    let has_adapter = state.recipe.has_adapter();
    if args.merge && !has_adapter {
        refuse!("{path} has no adapter to merge: the model's own weights trained; leave --merge out");
    }
    if args.any_base {
        refuse!("--any-base is for an adapter's folder; export {path} without --merge first");
    }
    let lacks_weights = checkpoint.params().iter().any(|spec| !checkpoint.holds(spec.name()));
    let needs_base = args.merge || lacks_weights && !has_adapter;
    let folder = find_base(args, &state, needs_base)?;
    let checks = needs_base || args.model.is_some();
    let base = folder.as_deref().filter(|_| checks).map(|folder| open_base(folder, &state)).transpose()?;
    // An adapter names its base: by its Hub id, or else by where it is now.
    let moved = args.model.as_ref().filter(|_| hub_commit(&state).is_none());
    let name = moved.map_or_else(|| state.model_name.clone(), |folder| folder.display().to_string());

    let mut export = Export::new(checkpoint, &state.recipe);
    if let Some(base) = base.as_ref().filter(|_| needs_base) {
        export = export.merge_into(base);
    }
    if let Some(folder) = &folder {
        export = export.tokenizer_from(folder);
    }
    let tokenizer = folder.as_ref().map(|folder| TokenizerFiles::read(folder, &state.additions));
    let tokenizer = tokenizer.transpose().map_err(bad_input)?;
    let staging = write(args, export, &name)?;
    tokenizer.iter().try_for_each(|files| files.write(staging.path()))?;
    if !args.merge {
        state.write_beside(staging.path())?;
    }
    staging.publish()?;
    tracing::info!("exported step {} to {}", checkpoint.step(), args.out.display());
    Ok(())
}

fn merge_adapter(args: &Args, adapter: &Path) -> Result<()> {
    let (recorded, revision) = zero_models::base_of(adapter).map_err(bad_input)?;
    let Some(model) = args.model.clone().or(recorded.as_ref().map(PathBuf::from)) else {
        refuse!("{} does not name its base model; name it with --model", adapter.display());
    };
    let is_on_hub = !exists(&model)? && model.to_str().is_some_and(hub::is_id);
    if !is_on_hub && !is_folder(&model)? && args.model.is_none() {
        refuse!("the base model is no longer in {}; name its folder with --model", model.display());
    }
    let is_recorded = |name: &str| recorded.as_deref().is_some_and(|recorded| recorded == name);
    let revision = revision.filter(|_| is_on_hub && model.to_str().is_some_and(is_recorded));
    let (folder, name) = hub::folder(&model, revision.as_deref())?;

    let llama = Llama::open(&folder).and_then(|base| base.with_adapter(adapter)).map_err(bad_input)?;
    if !args.any_base {
        let remedy = "name the right one with --model, or add --any-base to merge into this one";
        let is_checked = llama.check_base().map_err(|error| bad_input(anyhow!("{error}; {remedy}")))?;
        let is_named = is_recorded(&name) || model.to_str().is_some_and(is_recorded);
        if let Some(recorded) = recorded.as_ref().filter(|_| !is_checked && !is_named) {
            tracing::warn!(
                "the adapter was made for {recorded}, and does not record enough to tell whether {name} is that"
            );
        }
    }

    write(args, Export::merged(&llama).tokenizer_of(&llama), &name)?.publish()?;
    tracing::info!("merged {} into {name}, as {}", adapter.display(), args.out.display());
    Ok(())
}

/// Writes the export, with the flags' options, into a folder that is yet to be published.
fn write(args: &Args, mut export: Export<'_>, name: &str) -> Result<Staging> {
    if args.original_base {
        export = export.original_base();
    }
    if let Some(precision) = args.precision {
        export = export.dtype(precision.into());
    }
    if let Some(size) = args.max_shard_size {
        export = export.shard_size(size);
    }
    let staging = Staging::create(&args.out).map_err(bad_input)?;
    remove_on_signal(staging.path().to_owned())?;
    export.write(staging.path(), name).map_err(|error| match error {
        zero_models::Error::Partition(error) => error.into(),
        zero_models::Error::Io { .. } => error.into(),
        _ => bad_input(error),
    })?;
    Ok(staging)
}

fn remove_on_signal(folder: PathBuf) -> Result<()> {
    let mut signals = Signals::new([SIGINT, SIGTERM])?;
    thread::spawn(move || {
        if let Some(signal) = signals.forever().next() {
            let _ = fs::remove_dir_all(folder);
            let _ = signal_hook::low_level::emulate_default_handler(signal);
        }
    });
    Ok(())
}

/// The commit that the run trained on, if its model came from the Hub, whose cache names folders after commits.
fn hub_commit(state: &State) -> Option<&str> {
    let (name, folder) = (&state.model_name, Path::new(&state.model_folder));
    folder.file_name()?.to_str().filter(|_| hub::is_id(name) && !folder.ends_with(name))
}

/// The base model's folder, which need not be there unless its weights are.
fn find_base(args: &Args, state: &State, needs_weights: bool) -> Result<Option<PathBuf>> {
    let (name, saved) = (Path::new(&state.model_name), Path::new(&state.model_folder));
    match (&args.model, hub_commit(state)) {
        (Some(given), commit) => {
            let commit = if given == name && !exists(given)? { commit } else { None };
            hub::folder(given, commit).map(|(folder, _)| Some(folder))
        }
        _ if is_folder(saved)? => Ok(Some(saved.to_owned())),
        (None, Some(commit)) if needs_weights => {
            hub::folder(name, Some(commit)).map(|(folder, _)| Some(folder))
        }
        _ if needs_weights => {
            refuse!("the base model is no longer in {}; name its folder with --model", saved.display())
        }
        _ => {
            tracing::warn!(
                "no tokenizer is copied: the model is no longer in {}; name it with --model",
                saved.display()
            );
            Ok(None)
        }
    }
}

fn open_base(folder: &Path, state: &State) -> Result<Llama> {
    let base = Llama::open(folder).map_err(bad_input)?;
    if let Some(change) = changes(&state.recipe.base().settings(), &base.recipe().settings()).first() {
        refuse!(
            "{} is not the run's base model: {change}; name the right folder with --model",
            folder.display()
        );
    }
    Ok(base)
}

/// A number of bytes, with a unit as in transformers' `max_shard_size`.
fn size(text: &str) -> Result<NonZeroU64, &'static str> {
    let number = text.trim_end_matches(char::is_alphabetic);
    let unit = match &*text[number.len()..].to_ascii_uppercase() {
        "" | "B" => 1,
        "KB" => 1_000,
        "MB" => 1_000_000,
        "GB" => 1_000_000_000,
        "KIB" => 1 << 10,
        "MIB" => 1 << 20,
        "GIB" => 1 << 30,
        _ => 0,
    };
    let bytes = number.trim().parse().map_or(0.0, |number: f64| number * f64::from(unit));
    NonZeroU64::new(bytes as u64).ok_or("give a size such as 500MB or 2GiB")
}
