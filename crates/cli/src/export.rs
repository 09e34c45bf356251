//! `zero export`: a checkpoint as a Hugging Face model or a PEFT adapter.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use zero_models::{Export, Llama};
use zero_partition::{Checkpoint, DType};

use crate::hub::{self, Repository};
use crate::settings::Precision;
use crate::status::{bad_input, refuse};
use crate::train::{self, State};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A checkpoint, such as run/checkpoints/step-100, or a run's folder for its newest
    checkpoint: PathBuf,
    /// A new or empty folder for the result
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// Add the adapter to its base model, and write a whole model
    #[arg(long)]
    merge: bool,
    /// The folder of the model that the run started from [default: where it was then]
    #[arg(long, value_name = "DIR")]
    model: Option<PathBuf>,
    /// The result's dtype; fp32 gives the master weights [default: as it trained]
    #[arg(long, value_enum)]
    precision: Option<Precision>,
}

pub fn run(args: &Args) -> Result<()> {
    let is_new = args.out.symlink_metadata().is_err();
    if !is_new && !fs::read_dir(&args.out).is_ok_and(|mut entries| entries.next().is_none()) {
        refuse!("--out {} is not an empty folder; choose a new one", args.out.display());
    }
    let checkpoint = Checkpoint::open(find(&args.checkpoint)?)?;
    let state = State::of(&checkpoint)?;
    if args.merge && !state.recipe.has_adapter() {
        refuse!(
            "{} has no adapter to merge: every weight trained; leave --merge out",
            checkpoint.path().display()
        );
    }
    let folder = find_base(args, &state)?;
    let checks = args.merge || args.model.is_some();
    let base = folder.as_deref().filter(|_| checks).map(|folder| open_base(folder, &state)).transpose()?;
    // An adapter names its base: by its Hub id, or else by where it is now.
    let moved = args.model.as_ref().filter(|_| {
        Path::new(&state.model_folder).ends_with(&state.model_name) || !hub::is_id(&state.model_name)
    });
    let name = moved.map_or_else(|| state.model_name.clone(), |folder| folder.display().to_string());

    let export = Export::new(&checkpoint, &state.recipe);
    let export = args.precision.map(DType::from).into_iter().fold(export, Export::dtype);
    let export = folder.as_deref().into_iter().fold(export, Export::tokenizer_from);
    let export = base.iter().filter(|_| args.merge).fold(export, Export::merge_into);
    fs::create_dir_all(&args.out)
        .with_context(|| format!("cannot create {}", args.out.display()))
        .map_err(bad_input)?;
    if let Err(error) = export.write(&args.out, &name) {
        // The folder was empty, so all that it holds is ours. The export's own error is the one to report.
        fs::read_dir(&args.out)
            .into_iter()
            .flatten()
            .flatten()
            .for_each(|file| drop(fs::remove_file(file.path())));
        let _ = is_new.then(|| fs::remove_dir(&args.out));
        return Err(match error {
            zero_models::Error::Partition(error) => error.into(),
            _ => error.into(),
        });
    }
    tracing::info!("exported step {} to {}", checkpoint.step(), args.out.display());
    Ok(())
}

/// The newest checkpoint of a run, or `path` itself.
fn find(path: &Path) -> Result<PathBuf> {
    if !path.is_dir() {
        refuse!("{} is not a folder; name a checkpoint, such as run/checkpoints/step-100", path.display());
    }
    let newest =
        [path.join(train::CHECKPOINTS), path.to_owned()].iter().find_map(|all| train::checkpoints(all).pop());
    if newest.is_none() && path.join(train::METRICS).exists() {
        refuse!("the run in {} has no checkpoint; train with --save-every", path.display());
    }
    Ok(newest.unwrap_or_else(|| path.to_owned()))
}

/// The base model's folder. Only a merge cannot do without it.
fn find_base(args: &Args, state: &State) -> Result<Option<PathBuf>> {
    let (name, saved) = (&state.model_name, Path::new(&state.model_folder));
    // In the Hub's cache, a model's folder is named after its commit.
    let commit = saved.file_name().and_then(|commit| commit.to_str()).filter(|_| hub::is_id(name));
    match (&args.model, commit) {
        (Some(given), _) if given.is_dir() => Ok(Some(given.clone())),
        (Some(given), _) => refuse!("--model {} is not a folder", given.display()),
        _ if saved.is_dir() => Ok(Some(saved.to_owned())),
        (None, Some(commit)) if args.merge => {
            let mut repository = Repository::new(name);
            let snapshot = repository.pin(commit)?;
            repository.fetch(&snapshot).map(Some)
        }
        _ if args.merge => {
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
    if let Some(change) = train::changes(&state.recipe.base().settings(), &base.recipe().settings()).first() {
        refuse!(
            "{} is not the run's base model: {change}; name the right folder with --model",
            folder.display()
        );
    }
    Ok(base)
}
