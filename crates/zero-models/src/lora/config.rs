//! PEFT's `adapter_config.json`, read as PEFT reads it.

use std::num::NonZeroUsize;
use std::path::Path;

use serde_json::{Map, Value, json};

use super::select::{Layers, Modules, PerModule, ends_with, parents};
use crate::family::Family;
use crate::files::ADAPTER_CONFIG;
use crate::json::{self, JsonFile, LARGEST_SIZE, is_off};
use crate::names::{EMBEDDING, HEAD, LINEARS, module_of};
use crate::{LlamaConfig, Result};

/// Keys that are read, or that say nothing about how a saved adapter computes. PEFT adds keys with each release,
/// and any other must be switched off.
const UNDERSTOOD: &[&str] = &[
    "alpha_pattern",
    "auto_mapping",
    "base_model_name_or_path",
    "bias",
    "ensure_weight_tying",
    "exclude_modules",
    "inference_mode",
    "init_lora_weights",
    "layers_pattern",
    "layers_to_transform",
    "lora_alpha",
    "lora_dropout",
    "megatron_core",
    "modules_to_save",
    "modules_to_tie",
    "peft_type",
    "peft_version",
    "qalora_group_size",
    "r",
    "rank_pattern",
    "revision",
    "runtime_config",
    "target_modules",
    "task_type",
    "use_rslora",
    // PEFT switches this off for a `Linear`.
    "fan_in_fan_out",
    // These only steer the initialisation that `init_lora_weights` names.
    "astra_config",
    "corda_config",
    "eva_config",
    "loftq_config",
    "lora_ga_config",
];

/// The initialisations that leave the base's weights as they are, beside `true` and `false`.
const KEEP_THE_BASE: [&str; 5] = ["gaussian", "eva", "orthogonal", "mica", "nora"];

/// Which linears have a low-rank adapter, and which modules train whole beside them.
#[derive(Clone, Debug)]
pub(crate) struct LoraConfig {
    targets: Modules,
    excluded: Option<Modules>,
    layers: Layers,
    ranks: PerModule<NonZeroUsize>,
    alphas: PerModule<f64>,
    stabilised: bool,
    pub(crate) dropout: f64,
    /// `init_lora_weights` in lower case, or nothing for PEFT's default.
    pub(crate) init: Option<String>,
    /// `modules_to_save`.
    saved: Vec<String>,
    keeps_tie: bool,
    file: JsonFile,
}

/// One linear's adapter: `y = base(x) + B(A(x)) * scale`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Adaptation {
    pub(crate) rank: usize,
    pub(crate) scale: f64,
}

impl LoraConfig {
    pub(crate) fn parse(file: JsonFile) -> Result<Self> {
        file.require("peft_type", |name| name == "LORA", "only LoRA adapters can be trained")?;
        file.require("task_type", |name| name == "CAUSAL_LM", "only causal language models can be trained")?;
        let init = file.value("init_lora_weights").filter(|init| **init != true);
        let init = init.map(|init| init.as_str().map_or(init.to_string(), str::to_ascii_lowercase));
        file.require(
            "init_lora_weights",
            |given| given.is_boolean() || init.as_deref().is_some_and(|init| KEEP_THE_BASE.contains(&init)),
            "it changes the base's weights. Have PEFT save the adapter with `path_initial_model_for_weight_conversion`, \
             or use the changed base and set the key to true",
        )?;
        let is_share = |share: &Value| share.as_f64().is_some_and(|share| (0.0..1.0).contains(&share));
        file.require("lora_dropout", is_share, "it must be at least 0 and below 1")?;
        for key in file.entries.keys().filter(|key| !UNDERSTOOD.contains(&key.as_str())) {
            file.require(key, is_off, "only plain LoRA is implemented")?;
        }

        let targets = match file.value("target_modules").and_then(Value::as_str) {
            Some(word) if word.eq_ignore_ascii_case("all-linear") => Modules::AllLinear,
            // Without the key, PEFT's choice for these models.
            _ => Modules::read(&file, "target_modules")?
                .unwrap_or_else(|| Modules::Names(vec!["q_proj".into(), "v_proj".into()])),
        };
        let rank = file.optional("r")?.unwrap_or(const { NonZeroUsize::new(8).unwrap() });
        Ok(Self {
            targets,
            excluded: Modules::read(&file, "exclude_modules")?,
            layers: Layers::read(&file)?,
            ranks: PerModule::read(&file, rank, "rank_pattern")?,
            alphas: PerModule::read(&file, file.optional("lora_alpha")?.unwrap_or(8.0), "alpha_pattern")?,
            stabilised: file.optional("use_rslora")?.unwrap_or(false),
            dropout: file.optional("lora_dropout")?.unwrap_or(0.0),
            init,
            saved: file.optional("modules_to_save")?.unwrap_or_default(),
            keeps_tie: file.optional("ensure_weight_tying")?.unwrap_or(false),
            file,
        })
    }

    /// Refuses what cannot be done to this model.
    pub(crate) fn check(&self, model: &LlamaConfig) -> Result<()> {
        let is_inert = |bias: &Value| bias == "none" || model.family != Family::Qwen2;
        self.file.require("bias", is_inert, "biases do not train beside an adapter")?;
        self.file.require(
            "target_modules",
            |_| [EMBEDDING, HEAD].iter().all(|table| self.of(module_of(table)).is_none()),
            "only a block's linears take an adapter. `embed_tokens` and `lm_head` can train whole, as `modules_to_save`",
        )?;
        let linears =
            (0..model.layers).flat_map(|at| LINEARS.map(|name| format!("model.layers.{at}.{name}")));
        match linears.filter_map(|module| self.of(&module)).map(|adaptation| adaptation.rank).max() {
            Some(..=LARGEST_SIZE) => Ok(()),
            Some(rank) => Err(self.file.invalid(format!("`r` is {rank}, but must be at most {LARGEST_SIZE}"))),
            None => Err(self.file.invalid(format!(
                "`target_modules`, with any `exclude_modules`, `layers_to_transform` and `modules_to_save`, leaves \
                 no linear to adapt; they have names such as model.layers.0.{}",
                LINEARS[0]
            ))),
        }
    }

    /// The adapter of the module with this full name, if it has one.
    pub(crate) fn of(&self, module: &str) -> Option<Adaptation> {
        // `layers_to_transform` narrows neither a pattern nor a full name, and PEFT expands `all-linear` to those.
        let is_targeted = match &self.targets {
            Modules::Names(names) if !names.iter().any(|name| name == module) => {
                self.targets.contains(module) && self.layers.contain(module)
            }
            targets => targets.contains(module),
        };
        let is_excluded = self.excluded.as_ref().is_some_and(|excluded| excluded.contains(module));
        (is_targeted && !is_excluded && !self.saves(&format!("{module}.weight"))).then(|| {
            let rank = self.ranks.of(module).get();
            let divisor = if self.stabilised { (rank as f64).sqrt() } else { rank as f64 };
            Adaptation { rank, scale: self.alphas.of(module) / divisor }
        })
    }

    /// Whether `modules_to_save` covers this parameter of the base.
    pub(crate) fn saves(&self, param: &str) -> bool {
        parents(param).any(|module| self.saved.iter().any(|name| ends_with(module, name)))
    }

    /// The first of `modules_to_save` that covers none of these parameters.
    pub(crate) fn first_unmatched<'p>(&self, params: impl Iterator<Item = &'p str> + Clone) -> Option<&str> {
        let is_matched = |name: &str| params.clone().flat_map(parents).any(|module| ends_with(module, name));
        self.saved.iter().map(String::as_str).find(|name| !is_matched(name))
    }

    /// Older releases of PEFT took `norm` for `input_layernorm` too. Adds the modules that one of them saved so.
    pub(crate) fn save_also<'p>(&mut self, stored: impl Iterator<Item = &'p str>) {
        let is_loose = |module: &&str| self.saved.iter().any(|name| module.ends_with(name));
        let loose = stored.filter(|param| !self.saves(param)).map(module_of).filter(is_loose);
        let loose: Vec<_> = loose.map(str::to_owned).collect();
        self.saved.extend(loose);
    }

    /// Whether the head is the embedding. A copy of either that trains comes apart from the other, unless
    /// `ensure_weight_tying` is set.
    pub(crate) fn ties_head(&self, model: &LlamaConfig) -> bool {
        model.tied_head && (self.keeps_tie || !self.saves_a_table())
    }

    pub(crate) fn saves_a_table(&self) -> bool {
        self.saves(EMBEDDING) || self.saves(HEAD)
    }

    /// Whether this parameter of the base trains.
    pub(crate) fn trains(&self, param: &str, model: &LlamaConfig) -> bool {
        self.saves(param) || param == EMBEDDING && self.ties_head(model) && self.saves(HEAD)
    }

    /// Whether B stays as it starts, which is MiCA's method.
    pub(crate) fn fixes_b(&self) -> bool {
        self.init.as_deref() == Some("mica")
    }

    pub(crate) fn entries(&self) -> &Map<String, Value> {
        &self.file.entries
    }

    pub(crate) fn file(&self) -> &JsonFile {
        &self.file
    }
}

/// Writes `adapter_config.json` into `folder`, for the model that the Hub or the file system calls `base`.
pub(crate) fn write(entries: &Map<String, Value>, folder: &Path, base: &str) -> Result<()> {
    let mut entries = entries.clone();
    entries.insert("base_model_name_or_path".to_owned(), json!(base));
    json::write(&folder.join(ADAPTER_CONFIG), &entries)
}
