//! From flags to a checked model, data set and config, which are the same on every rank.

use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::json;
use zero_data::Dealer;
use zero_models::Llama;
use zero_models::files::{self, ADAPTER_WEIGHTS};
use zero_partition::config::Batch;
use zero_partition::{Checkpoint, Comm, Config, Group, ParamSpec, agree};
use zero_run::{RunFolder, fingerprint, untimed};

use super::args::Args;
use super::groups;
use crate::data::{Data, seq_len};
use crate::hub;
use crate::sequences::Dealing;
use crate::state::{IMPORTED_ADAPTER, Inherited, State};
use crate::status::{bad_input, refuse};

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
    /// Collective. The quick checks come first, so that a slip is not found only after a download. `resumed` is
    /// the checkpoint that the run goes on from, with its state.
    pub fn read(args: &Args, comm: &Comm, resumed: Option<(&State, &Checkpoint)>) -> Result<Self> {
        let leads = comm.rank() == 0;
        let imported = resumed.and_then(|(saved, checkpoint)| Some((saved.imported.as_ref()?, checkpoint)));
        let imported_adapter = resumed
            .filter(|_| !args.adapter.adapts())
            .and_then(|(saved, _)| saved.imported_file(&args.out, IMPORTED_ADAPTER));
        let adapts = args.adapter.adapts() || imported_adapter.is_some();
        let (config, batch) =
            args.settings.read(args.config.as_deref(), args.layout.stages, adapts, comm.size())?;
        args.adapter.lora()?;
        let quantize = args.adapter.quantize(adapts)?;
        args.data.check()?;

        let (folder, model_name) = hub::shared_folder(comm, &args.model, args.revision.as_deref())?;
        if adapts
            && folder.canonicalize().is_ok_and(|model| {
                args.out.join(RunFolder::FINAL).canonicalize().is_ok_and(|result| model == result)
            })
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
        let seq_len = seq_len(args.seq_len, shape, leads);
        agree(comm, args.data.flags())?;
        let (sources, vocab_size) = (args.data.clone(), shape.vocab_size());
        let data = untimed(comm, "checking the data", move || sources.open(&folder, vocab_size, seq_len))?;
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
        fingerprint::check_copies(comm, "the model", llama.paths().map(Path::to_owned).collect())?;
        fingerprint::check_copies(comm, "the data", data.paths())?;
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

    /// On average, where steps are filled by tokens.
    pub fn samples_a_step(&self, args: &Args) -> usize {
        let mean = self.data.train.len().div_ceil(self.dealer.steps_per_epoch() as usize);
        args.sequences.batch_tokens.map_or(self.batch.global(), |_| mean)
    }

    /// Collective: the state of a run before its first step.
    pub fn state(&self, args: &Args, comm: &Comm) -> Result<State> {
        let batch = self.batch;
        let inherited = Inherited {
            global_batch: batch.global(),
            micro_batch: batch.micro(),
            seed: args.seed(),
            keep_best: args.keep_best,
        };
        let mut token_layout = vec![("--sequence-ranks", self.config.sequence_ranks())];
        if args.sequences.pack {
            token_layout.push(("the number of ranks that --pack fills rows for", batch.ranks()));
            token_layout.push(("--stages, under --pack,", self.config.pipeline_stages().unwrap_or(1)));
        }
        Ok(State {
            token_layout: Some(
                token_layout.iter().map(|&(name, value)| (name.into(), value.to_string())).collect(),
            ),
            files: self.data.fingerprints(),
            shuffled: !args.no_shuffle,
            seq_len: self.seq_len,
            sequences: args.sequences,
            first_weights: Some(fingerprint::of_files(comm, self.first_weights.clone())?),
            no_decay: self.no_decay.clone(),
            additions: self.data.additions(),
            settings: json!({
                "version": env!("CARGO_PKG_VERSION"),
                "revision": args.revision,
                "files": Vec::from_iter(self.data.paths().iter().map(|path| path.to_string_lossy())),
                "data": self.data.fingerprints(),
                "samples": self.data.train.len(),
                "last_step": self.steps,
                "ranks": comm.size(),
                "config": self.config.to_json(batch.ranks())?,
            }),
            ..State::of_model(&self.llama, &self.model_name, inherited)?
        })
    }
}

fn open_model(args: &Args, folder: &Path, imported_adapter: Option<&Path>) -> Result<Llama> {
    let llama = args.revision.as_deref().into_iter().fold(Llama::open(folder)?, Llama::with_revision);
    let llama = args.sequences.apply(llama);
    match imported_adapter {
        Some(adapter) => Ok(llama.with_adapter(adapter)?),
        None => args.adapter.apply(llama, args.seed()),
    }
}
