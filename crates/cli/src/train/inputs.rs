//! From flags to a checked model, data set and config, which are the same on every rank.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use zero_data::Dealer;
use zero_models::files::{self, ADAPTER_WEIGHTS};
use zero_models::{Llama, LlamaConfig};
use zero_partition::config::Batch;
use zero_partition::{Checkpoint, Comm, Config, Group, ParamSpec, agree};

use super::fingerprints::same_files;
use super::result::{FINAL, may_exist};
use super::sequences::Dealing;
use super::start::{gather, off_the_clock};
use super::state::{IMPORTED_ADAPTER, Imported};
use super::{Args, groups};
use crate::data::Data;
use crate::hub::{self, Repository};
use crate::status::{bad_input, refuse};

/// Longer samples are rare in fine-tuning data, and one of them can exhaust the memory that all others fit in.
const LONGEST_DEFAULT_SEQUENCE: usize = 2048;

pub struct Inputs {
    pub llama: Llama,
    /// What an adapter should call its base model.
    pub model_name: String,
    /// The files that hold the first values of the weights that train.
    pub first_weights: Vec<PathBuf>,
    pub no_decay: Vec<String>,
    pub groups: Vec<(String, Group)>,
    pub data: Data,
    pub dealer: Dealer,
    pub eval_dealer: Option<Dealer>,
    pub config: Config,
    pub batch: Batch,
    pub steps: u64,
    pub seq_len: usize,
}

impl Inputs {
    /// Collective. The quick checks come first, so that a slip is not found only after a download. `imported` is
    /// for a run that began in DeepSpeed, with the checkpoint that it goes on from.
    pub fn read(args: &Args, comm: &Comm, imported: Option<(&Imported, &Checkpoint)>) -> Result<Self> {
        let leads = comm.rank() == 0;
        let imported_adapter = Some(args.out.join(IMPORTED_ADAPTER))
            .filter(|folder| imported.is_some() && !args.adapter.adapts() && may_exist(folder));
        let adapts = args.adapter.adapts() || imported_adapter.is_some();
        let (config, batch) = args.settings.read(args.config.as_deref(), args.stages, adapts, comm.size())?;
        args.adapter.lora()?;
        let quantize = args.adapter.quantize(adapts)?;
        args.data.check()?;

        let (folder, model_name) = find_model(args, comm)?;
        if adapts
            && folder
                .canonicalize()
                .is_ok_and(|model| args.out.join(FINAL).canonicalize().is_ok_and(|result| model == result))
        {
            refuse!(
                "the adapter would replace its own base model, {}; choose another --out",
                folder.display()
            );
        }
        let mut llama = open_model(args, &folder, imported_adapter.as_deref()).map_err(bad_input)?;
        if let Some(quantize) = quantize {
            llama = llama.with_quantize(quantize);
        }
        let first_weights = match args.adapter.folder().or(imported_adapter.as_deref()) {
            Some(adapter) => vec![adapter.join(ADAPTER_WEIGHTS)],
            None if adapts => Vec::new(),
            None => files::weight_names(&folder)?.iter().map(|name| folder.join(name)).collect(),
        };
        let llama = match imported {
            Some((_, checkpoint)) if !adapts => {
                let frozen = checkpoint.params().iter().filter(|spec| !spec.is_trainable());
                llama.with_frozen(frozen.map(ParamSpec::name))
            }
            _ => llama,
        };
        let no_decay = groups::exempt_words(args.no_decay.as_deref());
        let (llama, groups) = groups::assign(llama, &no_decay, imported.map_or(&[], |(run, _)| &run.groups));

        let shape = llama.config();
        let seq_len = seq_len(args.seq_len, shape, leads)?;
        agree(comm, args.data.flags())?;
        let (sources, vocab_size) = (args.data.clone(), shape.vocab_size());
        let data =
            off_the_clock(comm, "checking the data", move || sources.open(&folder, vocab_size, seq_len))?;
        let seed = (!args.no_shuffle).then_some(args.seed());
        let dealing = Dealing { comm, model: shape, config: &config, batch, seq_len };
        let dealer = args.sequences.dealer(&dealing, &data.train, seed)?;
        let eval_dealer =
            data.eval.as_ref().map(|data| args.sequences.dealer(&dealing, data, None)).transpose()?;
        let steps = args.last_step(dealer.steps_per_epoch());
        let flags = [
            ("--steps", steps.to_string()),
            ("--seq-len", seq_len.to_string()),
            ("--no-shuffle", args.no_shuffle.to_string()),
            ("--eval-every", format!("{:?}", args.eval_every)),
            ("--eval-on-start", args.eval_on_start.to_string()),
            ("--save-every", format!("{:?}", args.save_every)),
            ("--keep-best", args.keep_best.to_string()),
            ("--max-time", format!("{:?}", args.max_time)),
        ];
        let flags = flags.map(|(flag, value)| (flag.to_owned(), value));
        agree(comm, flags.into_iter().chain(llama.recipe().settings()).collect())?;

        let stored = llama.stored_dtype().filter(|_| args.config.is_none());
        let fill = args.settings.model_fill(stored, shape.hidden_size()).steps(steps);
        let config = config.fill(&fill).map_err(bad_input)?;
        if leads {
            crate::config::note(&config);
            crate::adapter::note_unread_keys(&llama);
            data.warn();
            args.sequences.note(seq_len);
        }
        same_files(
            comm,
            vec![("the model", llama.paths().map(Path::to_owned).collect()), ("the data", data.paths())],
        )?;
        Ok(Self {
            llama,
            model_name,
            first_weights,
            no_decay,
            groups,
            data,
            dealer,
            eval_dealer,
            config,
            batch,
            steps,
            seq_len,
        })
    }
}

pub fn seq_len(given: Option<u32>, model: &LlamaConfig, warns: bool) -> Result<usize> {
    let positions = model.max_positions();
    let Some(len) = given.map(|len| len as usize) else {
        return Ok(positions.clamp(2, LONGEST_DEFAULT_SEQUENCE));
    };
    if len > positions && warns {
        tracing::warn!("--seq-len is {len}, but the model was made for {positions} tokens");
    }
    Ok(len)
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

fn open_model(args: &Args, folder: &Path, imported_adapter: Option<&Path>) -> Result<Llama> {
    let llama = args.revision.as_deref().into_iter().fold(Llama::open(folder)?, Llama::with_revision);
    let llama = args.sequences.apply(llama);
    match imported_adapter {
        Some(adapter) => Ok(llama.with_adapter(adapter)?),
        None => args.adapter.apply(llama, args.seed()),
    }
}
