//! From flags to a checked model, data set and config, which are the same on every rank.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use zero_models::files::TOKENIZER_CONFIG;
use zero_models::{Llama, LlamaConfig, Lora};
use zero_partition::config::Batch;
use zero_partition::{Comm, Config, agree};

use super::Args;
use super::start::{gather, off_the_clock, same_files};
use crate::data::{Dataset, Dealer, Encoder};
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
    pub eval_data: Option<Dataset>,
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
        let lora = args.new_adapter().map_err(bad_input)?;
        let paths: Vec<_> = [&args.data].into_iter().chain(&args.eval_data).cloned().collect();
        paths.iter().try_for_each(|path| Dataset::check_path(path)).map_err(bad_input)?;

        let (folder, model_name) = find_model(args, comm)?;
        let llama = open_model(args, lora.as_ref(), &folder).map_err(bad_input)?;
        let shape = llama.config();
        let seq_len = seq_len(args.seq_len, shape, comm.rank() == 0)?;
        let encoder = Arc::new(Encoder::new(&folder, shape.vocab_size(), seq_len));
        let data = open_data(comm, &args.data, &encoder)?;
        let dealer = Dealer::new(data.len(), batch, (!args.no_shuffle).then_some(args.seed()));
        let steps = args.last_step(dealer.steps_per_epoch());
        let flags = [
            ("--steps", steps.to_string()),
            ("--seq-len", seq_len.to_string()),
            ("--no-shuffle", args.no_shuffle.to_string()),
            ("--eval-data", if args.eval_data.is_some() { "given" } else { "not given" }.to_owned()),
            ("--eval-every", format!("{:?}", args.eval_every)),
            ("--lora", format!("{lora:?}")),
        ];
        agree(comm, flags.map(|(flag, value)| (flag.to_owned(), value)).into())?;
        let eval_data = args.eval_data.as_ref().map(|path| open_data(comm, path, &encoder)).transpose()?;
        if encoder.missed_the_end_token() && comm.rank() == 0 {
            tracing::warn!(
                "the model names no end-of-text token, so its answers will not learn to stop; set `eos_token` in {}",
                folder.join(TOKENIZER_CONFIG).display()
            );
        }

        let stored = llama.stored_dtype().filter(|_| args.config.is_none());
        let fill = args.settings.model_fill(stored, shape.hidden_size()).steps(steps);
        let config = config.fill(&fill).map_err(bad_input)?;

        let data_files = paths.into_iter().chain(encoder.paths()).collect();
        same_files(
            comm,
            vec![("the model", llama.paths().map(Path::to_owned).collect()), ("the data", data_files)],
        )?;
        Ok(Self { llama, model_name, data, eval_data, dealer, config, batch, steps, seq_len })
    }
}

pub fn seq_len(given: Option<u32>, model: &LlamaConfig, warns: bool) -> Result<usize> {
    let (positions, window) = (model.max_positions(), model.sliding_window().unwrap_or(usize::MAX));
    let Some(len) = given.map(|len| len as usize) else {
        return Ok(positions.min(window).clamp(2, LONGEST_DEFAULT_SEQUENCE));
    };
    if len > window {
        refuse!(
            "--seq-len is {len}, but attention beyond the model's `sliding_window` is not implemented; pass \
             --seq-len {window} or less"
        );
    }
    if len > positions && warns {
        tracing::warn!("--seq-len is {len}, but the model was made for {positions} tokens");
    }
    Ok(len)
}

/// Collective.
fn open_data(comm: &Comm, path: &Path, encoder: &Arc<Encoder>) -> Result<Dataset> {
    let (owned, encoder) = (path.to_owned(), Arc::clone(encoder));
    let data =
        off_the_clock(comm, "checking the data", move || Dataset::open(&owned, encoder).map_err(bad_input))?;
    if data.unlabelled() > 0 && comm.rank() == 0 {
        tracing::warn!(
            "{} of {} samples in {} have no answer or label to predict",
            data.unlabelled(),
            data.len(),
            path.display()
        );
    }
    Ok(data)
}

/// Collective: the model's folder on this machine, and its name for others.
fn find_model(args: &Args, comm: &Comm) -> Result<(PathBuf, String)> {
    let given = &args.model;
    let id = hub::id_of(given, args.revision.as_deref())?;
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

fn open_model(args: &Args, lora: Option<&Lora>, folder: &Path) -> zero_models::Result<Llama> {
    let llama = args.revision.as_deref().into_iter().fold(Llama::open(folder)?, Llama::with_revision);
    match (&args.adapter, lora) {
        (Some(adapter), _) => llama.with_adapter(adapter),
        (None, Some(lora)) => Ok(llama.with_lora(lora, args.seed())),
        (None, None) => Ok(llama),
    }
}
