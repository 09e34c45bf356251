//! The flags for packed and long samples, and the dealers that follow from them.

use std::num::NonZeroUsize;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use zero_data::{Dataset, Dealer, Packing};
use zero_models::{Llama, LlamaConfig};
use zero_partition::config::Batch;
use zero_partition::{Comm, Config, agree};

use crate::status::{bad_input, refuse};

#[derive(Clone, Copy, Debug, Default, clap::Args, Serialize, Deserialize)]
#[command(next_help_heading = "Packed and long samples")]
pub struct Sequences {
    /// Put each step's samples into rows of at most --seq-len tokens, with no padding and equal work for all ranks
    #[arg(long)]
    pub pack: bool,
    /// Fill each step with up to this many tokens over all ranks, in place of a number of samples
    #[arg(long, value_name = "N", requires = "pack")]
    pub batch_tokens: Option<NonZeroUsize>,
    /// Run each MLP on this many tokens at a time, and again in the backward pass, to save memory
    #[arg(long, value_name = "TOKENS")]
    pub mlp_tile: Option<NonZeroUsize>,
}

/// What decides how samples are dealt, besides the flags.
pub struct Dealing<'a> {
    pub comm: &'a Comm,
    pub model: &'a LlamaConfig,
    pub config: &'a Config,
    pub batch: Batch,
    pub seq_len: usize,
}

impl Sequences {
    /// These flags for going on with a run that had the `saved` ones. Like its batch size, its tokens a step are kept.
    pub fn resuming(self, saved: Self) -> Self {
        let batch_tokens = self.batch_tokens.or(saved.batch_tokens);
        Self { pack: self.pack || batch_tokens.is_some(), batch_tokens, ..self }
    }

    /// Each flag with its value.
    pub fn named(self) -> [(&'static str, String); 3] {
        let number =
            |given: Option<NonZeroUsize>| given.map_or("not set".into(), |number| number.to_string());
        [
            ("--pack", self.pack.to_string()),
            ("--batch-tokens", number(self.batch_tokens)),
            ("--mlp-tile", number(self.mlp_tile)),
        ]
    }

    pub fn apply(self, llama: Llama) -> Llama {
        self.mlp_tile.into_iter().fold(llama, Llama::with_mlp_tile)
    }

    /// Collective. Packing needs every sample's length, so the ranks first tokenize a share of `data` each.
    pub fn dealer(self, dealing: &Dealing<'_>, data: &Dataset, seed: Option<u64>) -> Result<Dealer> {
        let Dealing { comm, model, config, batch, seq_len } = *dealing;
        agree(comm, self.named().map(|(flag, value)| (flag.to_owned(), value)).into())?;
        let dealer = Dealer::new(data.len(), batch.global(), batch.micro(), seed);
        if !self.pack {
            return Ok(dealer);
        }
        let sizes = zero_run::sample_sizes(comm, data, model)?;
        let packing = Packing::new(sizes, seq_len).alone_above(model.longest_packable());
        let packing = match config.pipeline_stages() {
            Some(stages @ 2..) => packing.pipeline(stages, batch.accumulation()),
            _ => packing,
        };
        let Some(tokens) = self.batch_tokens else { return dealer.packed(packing).map_err(bad_input) };
        match dealer.packed(packing.batch_tokens(tokens.get())) {
            Ok(dealer) => Ok(dealer),
            Err(error) => refuse!("--batch-tokens and --seq-len: {error}"),
        }
    }

    /// Says how steps are filled, where the batch sizes no longer do.
    pub fn note(self, seq_len: usize) {
        let rows =
            format!("samples are packed into rows of at most {seq_len} tokens, in place of micro-batches");
        match self.batch_tokens {
            Some(tokens) => {
                tracing::info!("{rows}; a step has up to {tokens} tokens, whatever the batch size")
            }
            None if self.pack => tracing::info!("{rows}"),
            None => {}
        }
    }
}
