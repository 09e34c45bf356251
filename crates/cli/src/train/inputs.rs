//! From flags to a checked model, data set and config, which are the same on every rank.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use zero_models::Llama;
use zero_models::files::TOKENIZER;
use zero_partition::config::Batch;
use zero_partition::{Comm, Config, agree};

use super::Args;
use super::start::{gather, off_the_clock, same_files};
use crate::data::{Dataset, Dealer};
use crate::hub::{self, Repository};
use crate::settings;
use crate::status::{bad_input, refuse};

/// Longer samples are rare in fine-tuning data, and one of them can exhaust the memory that all others fit in.
const LONGEST_DEFAULT_SEQUENCE: usize = 2048;

pub struct Inputs {
    pub llama: Llama,
    /// What an adapter should call its base model.
    pub model_name: String,
    pub data: Dataset,
    pub dealer: Dealer,
    pub config: Config,
    pub batch: Batch,
    pub steps: u64,
    pub seq_len: usize,
}

impl Inputs {
    /// Collective. The quick checks come first, so that a slip is not found only after a download.
    pub fn read(args: &Args, comm: &Comm) -> Result<Self> {
        let adapts = args.lora.is_some() || args.adapter.is_some();
        let (config, batch) = args.settings.read(args.config.as_deref(), args.stages, adapts, comm.size())?;
        if comm.rank() == 0 {
            settings::note_unused_keys(&config);
        }
        Dataset::check_path(&args.data).map_err(bad_input)?;

        let (folder, model_name) = find_model(args, comm)?;
        let llama = open_model(args, &folder).map_err(bad_input)?;
        let shape = llama.config().clone();
        let (path, model) = (args.data.clone(), folder.clone());
        let open = move || Dataset::open(&path, &model, shape.vocab_size()).map_err(bad_input);
        let data = off_the_clock(comm, "checking the data", open)?;

        let shape = llama.config();
        let dealer = Dealer::new(data.len(), batch, (!args.no_shuffle).then_some(args.seed()));
        let steps = args.steps.unwrap_or(dealer.steps_per_epoch());
        let default_len = shape.max_positions().clamp(2, LONGEST_DEFAULT_SEQUENCE);
        let seq_len = args.seq_len.map_or(default_len, |len| len as usize);
        if seq_len > shape.max_positions() && comm.rank() == 0 {
            tracing::warn!(
                "--seq-len is {seq_len}, but the model was made for {} tokens",
                shape.max_positions()
            );
        }
        let stored = llama.stored_dtype().filter(|_| args.config.is_none());
        let fill = args.settings.fill(stored).hidden_size(shape.hidden_size()).steps(steps);
        let config = config.fill(&fill).map_err(bad_input)?;

        let tokenizer = data.has_text().then(|| folder.join(TOKENIZER));
        let data_files = [args.data.clone()].into_iter().chain(tokenizer).collect();
        same_files(
            comm,
            vec![("the model", llama.paths().map(Path::to_owned).collect()), ("the data", data_files)],
        )?;
        let flags =
            [("--steps", steps), ("--seq-len", seq_len as u64), ("--no-shuffle", args.no_shuffle.into())];
        agree(comm, flags.map(|(flag, value)| (flag.to_owned(), value.to_string())).into())?;
        Ok(Self { llama, model_name, data, dealer, config, batch, steps, seq_len })
    }
}

/// Collective: the model's folder on this machine, and its name for others.
fn find_model(args: &Args, comm: &Comm) -> Result<(PathBuf, String)> {
    let given = &args.model;
    let id = given.to_str().filter(|name| !given.exists() && hub::is_id(name)).map(str::to_owned);
    if id.is_none() && !given.is_dir() {
        refuse!("--model {} is neither a folder nor a name on the Hub, such as owner/model", given.display());
    }
    if id.is_none() && args.revision.is_some() {
        refuse!("--revision is for models on the Hub, but {} is a folder", given.display());
    }
    agree(comm, vec![("the model".to_owned(), id.clone().unwrap_or_else(|| "a folder".to_owned()))])?;
    let Some(id) = id else {
        let name = given.canonicalize().with_context(|| format!("cannot read {}", given.display()))?;
        return Ok((given.clone(), name.display().to_string()));
    };

    // Only rank 0 asks what the revision names, so that a push to the Hub meanwhile cannot split the job.
    let (mut repository, asks) = (Repository::new(&id), comm.rank() == 0);
    let revision = args.revision.clone().unwrap_or_else(|| "main".to_owned());
    let pinned = off_the_clock(comm, "downloading the model", move || {
        asks.then(|| repository.pin(&revision)).transpose()
    })?;
    let snapshot = gather(comm, "sharing the model's revision", &pinned)?
        .swap_remove(0)
        .context("rank 0 pinned no revision")?;
    let mut repository = Repository::new(&id);
    Ok((off_the_clock(comm, "downloading the model", move || repository.fetch(&snapshot))?, id))
}

fn open_model(args: &Args, folder: &Path) -> zero_models::Result<Llama> {
    let llama = Llama::open(folder)?;
    match (&args.adapter, args.lora.and_then(|rank| NonZeroUsize::new(rank.into()))) {
        (Some(adapter), _) => llama.with_adapter(adapter),
        (None, Some(rank)) => Ok(llama.with_new_adapter(rank, args.seed())),
        (None, None) => Ok(llama),
    }
}
