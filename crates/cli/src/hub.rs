//! What `--model` and `--revision` name: a folder, or a model on the Hub.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use zero_models::files;
use zero_models::hub::Repository;
pub use zero_models::hub::{Part, is_id};
use zero_partition::{Comm, agree, share};
use zero_run::untimed;

use crate::status::{bad_input, refuse};

const DEFAULT_REVISION: &str = "main";

/// The Hub's name for `model`, or `None` if that is a folder.
fn id_of<'a>(model: &'a Path, revision: Option<&str>) -> Result<Option<&'a str>> {
    let exists = files::exists(model).map_err(bad_input)?;
    let id = model.to_str().filter(|name| !exists && is_id(name));
    if id.is_none() && !files::is_folder(model)? {
        refuse!("--model {} is neither a folder nor a name on the Hub, such as owner/model", model.display());
    }
    if id.is_none() && revision.is_some() {
        refuse!("--revision is for models on the Hub, but {} is a folder", model.display());
    }
    Ok(id)
}

/// A folder with `part` of the model, downloaded if need be.
pub fn folder_with(part: Part, model: &Path, revision: Option<&str>) -> Result<PathBuf> {
    match id_of(model, revision)? {
        Some(id) => Ok(Repository::new(id)?.fetch_part(revision.unwrap_or(DEFAULT_REVISION), part)?),
        None => Ok(model.to_owned()),
    }
}

/// For a process on its own: the whole model's folder, and its name for others.
pub fn folder(model: &Path, revision: Option<&str>) -> Result<(PathBuf, String)> {
    let name = match id_of(model, revision)? {
        Some(id) => id.into(),
        None => model.canonicalize().with_context(|| format!("cannot read {}", model.display()))?,
    };
    Ok((folder_with(Part::Whole, model, revision)?, name.display().to_string()))
}

/// Collective: as [`folder`], with the same commit on every machine.
pub fn shared_folder(comm: &Comm, model: &Path, revision: Option<&str>) -> Result<(PathBuf, String)> {
    let id = id_of(model, revision)?;
    agree(comm, vec![("the model".to_owned(), id.unwrap_or("a folder").to_owned())])?;
    let Some(id) = id else { return folder(model, revision) };

    // Only rank 0 asks what the revision names, so that a push to the Hub meanwhile cannot split the job.
    let (repository, asks) = (Repository::new(id)?, comm.rank() == 0);
    let revision = revision.unwrap_or(DEFAULT_REVISION).to_owned();
    let (pinned, repository) = untimed(comm, "downloading the model", move || {
        anyhow::Ok((asks.then(|| repository.pin(&revision)).transpose()?, repository))
    })?;
    let snapshot = share(comm, "sharing the model's revision", &pinned)?.swap_remove(0);
    let snapshot = snapshot.context("rank 0 pinned no revision")?;
    let folder = untimed(comm, "downloading the model", move || anyhow::Ok(repository.fetch(&snapshot)?))?;
    Ok((folder, id.to_owned()))
}
