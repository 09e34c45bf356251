//! The flags that give a model a LoRA adapter.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::{ArgGroup, value_parser};
use zero_models::{Llama, Lora, Quantize};

use crate::status::{bad_input, refuse};

#[derive(Clone, Debug, clap::Args)]
#[group(id = "adapter-flags")]
#[command(group = ArgGroup::new("new-adapter").multiple(true).requires("lora").conflicts_with_all(["adapter", "lora_config"]))]
pub struct Args {
    /// Train a new LoRA adapter of this rank, and freeze the model
    #[arg(long, alias = "lora-r", value_name = "RANK", group = "new-adapter", help_heading = "Adapter")]
    #[arg(value_parser = value_parser!(u16).range(1..=4096))]
    lora: Option<u16>,
    /// Scale the new adapter's output by this over its rank [default: twice the rank]
    #[arg(long, value_name = "ALPHA", group = "new-adapter", help_heading = "Adapter")]
    lora_alpha: Option<f64>,
    /// The share of the new adapter's inputs that training drops [default: 0]
    #[arg(long, value_name = "SHARE", group = "new-adapter", help_heading = "Adapter")]
    lora_dropout: Option<f64>,
    /// The linears that it covers, such as q_proj,v_proj, or a pattern of their full names [default: all-linear]
    #[arg(
        long,
        alias = "lora-target-modules",
        value_name = "NAMES",
        group = "new-adapter",
        help_heading = "Adapter"
    )]
    #[arg(value_delimiter = ',', num_args = 1..)]
    lora_targets: Option<Vec<String>>,
    /// The blocks that it covers, such as 0,1,2 [default: all]
    #[arg(
        long,
        alias = "layers-to-transform",
        value_name = "NUMBERS",
        group = "new-adapter",
        help_heading = "Adapter"
    )]
    #[arg(value_delimiter = ',', num_args = 1..)]
    lora_layers: Option<Vec<u32>>,
    /// Modules that train whole beside it, such as embed_tokens,lm_head for new tokens
    #[arg(
        long,
        alias = "lora-modules-to-save",
        value_name = "NAMES",
        group = "new-adapter",
        help_heading = "Adapter"
    )]
    #[arg(value_delimiter = ',', num_args = 1..)]
    modules_to_save: Option<Vec<String>>,
    /// Divide alpha by the square root of the rank
    #[arg(long, group = "new-adapter", help_heading = "Adapter")]
    use_rslora: bool,
    /// Train a new adapter with the settings in a PEFT adapter_config.json
    #[arg(long, value_name = "FILE", conflicts_with = "adapter", help_heading = "Adapter")]
    lora_config: Option<PathBuf>,
    /// Go on training the PEFT adapter in this folder, and freeze the model
    #[arg(long, value_name = "DIR", help_heading = "Adapter")]
    adapter: Option<PathBuf>,
    /// Keep the blocks' frozen linears in 4 or 8 bits, as QLoRA does
    #[arg(long, value_name = "nf4|fp8", help_heading = "Adapter")]
    quantize: Option<Quantize>,
}

impl Args {
    /// Whether the flags ask for an adapter, new or stored.
    pub fn adapts(&self) -> bool {
        self.lora.is_some() || self.lora_config.is_some() || self.adapter.is_some()
    }

    /// The stored adapter's folder.
    pub fn folder(&self) -> Option<&Path> {
        self.adapter.as_deref()
    }

    /// How the base is to be quantised, in a run that `adapts` or not.
    pub fn quantize(&self, adapts: bool) -> Result<Option<Quantize>> {
        if self.quantize.is_some() && !adapts {
            refuse!(
                "--quantize freezes the blocks' linears, so it needs an adapter; add --lora or --adapter"
            );
        }
        Ok(self.quantize)
    }

    /// The settings of the new adapter, if the flags ask for one.
    pub fn lora(&self) -> Result<Option<Lora>> {
        let lora = match self.lora.and_then(|rank| NonZeroUsize::new(rank.into())) {
            Some(rank) => Some(self.of_rank(rank)),
            None => self.lora_config.as_ref().map(|file| Ok(Lora::read(file)?)),
        };
        lora.transpose().map_err(bad_input)
    }

    /// `llama` with the adapter that the flags ask for, if they do. `seed` draws a new one's first weights.
    pub fn apply(&self, llama: Llama, seed: u64) -> Result<Llama> {
        match (self.folder(), self.lora()?) {
            (Some(folder), _) => llama.with_adapter(folder).map_err(bad_input),
            (None, Some(lora)) => Ok(llama.with_lora(&lora, seed)),
            (None, None) => Ok(llama),
        }
    }

    fn of_rank(&self, rank: NonZeroUsize) -> Result<Lora> {
        let mut lora = Lora::new(rank);
        if let Some(alpha) = self.lora_alpha {
            lora = lora.alpha(alpha)?;
        }
        if let Some(dropout) = self.lora_dropout {
            lora = lora.dropout(dropout)?;
        }
        if let Some(names) = &self.lora_targets {
            let given = names.join(",");
            let is_pattern = given.contains(['*', '+', '|', '(', '[', '\\']);
            lora = if is_pattern { lora.target_pattern(&given)? } else { lora.targets(names)? };
            if is_pattern && self.lora_layers.is_some() {
                refuse!(
                    "--lora-layers does not narrow a pattern, in PEFT either; put the layers in the pattern"
                );
            }
        }
        if let Some(numbers) = &self.lora_layers {
            lora = lora.layers(numbers);
        }
        if let Some(names) = &self.modules_to_save {
            lora = lora.modules_to_save(names);
        }
        Ok(if self.use_rslora { lora.rank_stabilised() } else { lora })
    }
}

/// Names the keys of the model's config that have no effect, in one line.
pub fn note_unread_keys(llama: &Llama) {
    if let keys @ [_, ..] = llama.config().unread_keys() {
        let keys = keys.join("`, `");
        tracing::warn!(
            "the model's config sets `{keys}`, which its architecture does not read, here or in transformers"
        );
    }
}
