//! A LoRA adapter's settings, in PEFT's `adapter_config.json`.

use std::num::NonZeroUsize;
use std::path::Path;

use serde_json::{Map, Value, json};

use crate::files::ADAPTER_CONFIG;
use crate::json::{self, JsonFile, is_off};
use crate::{Error, Result};

/// A block's linears, as transformers names them.
const LINEARS: [&str; 7] = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"];
const TARGETS: &str = "list some of q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj and down_proj";

/// Keys that are read, or that say nothing about how a saved adapter computes. PEFT adds keys with each release,
/// and any other must be switched off.
const UNDERSTOOD: &[&str] = &[
    "auto_mapping",
    "base_model_name_or_path",
    "bias",
    "inference_mode",
    "init_lora_weights",
    "lora_alpha",
    "lora_dropout",
    "megatron_core",
    "peft_type",
    "peft_version",
    "qalora_group_size",
    "r",
    "revision",
    "target_modules",
    "task_type",
    "use_rslora",
];

/// The settings of a new LoRA adapter.
///
/// ```
/// let lora = zero_models::Lora::new(8.try_into()?).alpha(32.0)?.dropout(0.05)?.targets(&["q_proj", "v_proj"])?;
/// assert!(lora.targets(&["lm_head"]).is_err());
/// # Ok::<(), anyhow::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
pub struct Lora {
    rank: usize,
    alpha: f64,
    dropout: f64,
    targets: Vec<&'static str>,
}

impl Lora {
    /// Adapters of this rank on all of each block's linears, with alpha twice the rank and no dropout.
    pub fn new(rank: NonZeroUsize) -> Self {
        Self { rank: rank.get(), alpha: 2.0 * rank.get() as f64, dropout: 0.0, targets: LINEARS.to_vec() }
    }

    /// Scales each adapter's output by `alpha` over the rank.
    ///
    /// # Errors
    /// Unless it is above 0 and at most a million.
    pub fn alpha(self, alpha: f64) -> Result<Self> {
        if !(alpha > 0.0 && alpha <= 1e6) {
            return Err(Error::Lora(format!(
                "LoRA's alpha is {alpha:?}, but must be above 0 and at most 1e6"
            )));
        }
        Ok(Self { alpha, ..self })
    }

    /// Drops this share of each adapter's inputs in training.
    ///
    /// # Errors
    /// Unless it is at least 0 and below 1.
    pub fn dropout(self, dropout: f64) -> Result<Self> {
        if !(0.0..1.0).contains(&dropout) {
            return Err(Error::Lora(format!(
                "LoRA's dropout is {dropout:?}, but must be at least 0 and below 1"
            )));
        }
        Ok(Self { dropout, ..self })
    }

    /// Adapts only these linears of each block, such as `q_proj`. `all-linear` names all seven.
    ///
    /// # Errors
    /// If there are none, or a name is not that of a block's linear.
    pub fn targets(self, names: &[impl AsRef<str>]) -> Result<Self> {
        let names: Vec<&str> = names.iter().map(|name| name.as_ref().trim()).collect();
        let picks = |name: &str, linear: &str| name == linear || name == "all-linear";
        let unknown = names.iter().find(|name| !LINEARS.iter().any(|linear| picks(name, linear)));
        if let Some(name) = unknown.or(names.is_empty().then_some(&"")) {
            return Err(Error::Lora(format!("{name:?} cannot be a LoRA target; {TARGETS}")));
        }
        let targets = LINEARS.into_iter().filter(|linear| names.iter().any(|name| picks(name, linear)));
        Ok(Self { targets: targets.collect(), ..self })
    }

    pub(crate) fn config(&self) -> LoraConfig {
        let Self { rank, alpha, dropout, ref targets } = *self;
        let settings = [
            ("peft_type", json!("LORA")),
            ("task_type", json!("CAUSAL_LM")),
            ("r", json!(rank)),
            // Some readers take only an integer.
            ("lora_alpha", if alpha.fract() == 0.0 { json!(alpha as u64) } else { json!(alpha) }),
            ("lora_dropout", json!(dropout)),
            ("bias", json!("none")),
            ("target_modules", json!(targets)),
            ("inference_mode", json!(true)),
        ];
        let entries = settings.into_iter().map(|(key, value)| (key.to_owned(), value)).collect();
        let targets = targets.iter().map(|&target| target.to_owned()).collect();
        LoraConfig { rank, scale: alpha / rank as f64, dropout, targets, entries }
    }
}

/// Which linears have a low-rank adapter, and of what size: `y = base(x) + B(A(x)) * scale`.
#[derive(Clone, Debug)]
pub(crate) struct LoraConfig {
    pub(crate) rank: usize,
    pub(crate) scale: f64,
    pub(crate) dropout: f64,
    /// Names of modules, or their last components.
    targets: Vec<String>,
    pub(crate) entries: Map<String, Value>,
}

impl LoraConfig {
    /// Reads `adapter_config.json` from an adapter's folder.
    pub(crate) fn read(folder: &Path) -> Result<Self> {
        let file = JsonFile::read(folder.join(ADAPTER_CONFIG))?;
        file.require("peft_type", |name| name == "LORA", "only LoRA adapters can be trained")?;
        file.require("task_type", |name| name == "CAUSAL_LM", "only causal language models can be trained")?;
        file.require("bias", |name| name == "none", "only adapters without biases are implemented")?;
        let keeps_base = |init: &Value| {
            init.is_boolean() || ["gaussian", "eva", "orthogonal"].iter().any(|name| init == name)
        };
        file.require(
            "init_lora_weights",
            keeps_base,
            "convert the adapter to one that leaves the base weights alone",
        )?;
        let is_share = |share: &Value| share.as_f64().is_some_and(|share| (0.0..1.0).contains(&share));
        file.require("lora_dropout", is_share, "it must be at least 0 and below 1")?;
        for key in file.entries.keys().filter(|key| !UNDERSTOOD.contains(&key.as_str())) {
            file.require(key, is_off, "only plain LoRA is implemented")?;
        }

        let is_linear =
            |name: &Value| name.as_str().is_some_and(|name| LINEARS.iter().any(|linear| names(linear, name)));
        let listed = |targets: &Value| {
            targets.as_array().is_some_and(|list| !list.is_empty() && list.iter().all(is_linear))
        };
        file.require("target_modules", |targets| targets == "all-linear" || listed(targets), TARGETS)?;
        let targets = match file.value("target_modules") {
            Some(Value::String(_)) => LINEARS.map(str::to_owned).to_vec(),
            // PEFT's choice for Llama.
            _ => file
                .optional("target_modules")?
                .unwrap_or_else(|| ["q_proj", "v_proj"].map(str::to_owned).to_vec()),
        };

        let rank = file.size("r", Some(8))?;
        let stabilised = file.optional("use_rslora")?.unwrap_or(false);
        let divisor = if stabilised { (rank as f64).sqrt() } else { rank as f64 };
        let scale = file.positive("lora_alpha")?.unwrap_or(8.0) / divisor;
        let dropout = file.optional("lora_dropout")?.unwrap_or(0.0);
        Ok(Self { rank, scale, dropout, targets, entries: file.entries })
    }

    /// Whether the module with this full name has an adapter.
    pub(crate) fn adapts(&self, module: &str) -> bool {
        self.targets.iter().any(|target| names(target, module))
    }

    /// Writes `adapter_config.json` into `folder`, for the model that the Hub or the file system calls `base`.
    pub(crate) fn write(&self, folder: &Path, base: &str) -> Result<()> {
        let mut entries = self.entries.clone();
        entries.insert("base_model_name_or_path".to_owned(), json!(base));
        json::write(&folder.join(ADAPTER_CONFIG), &entries)
    }
}

/// Whether `target` is `module` or its last components.
fn names(target: &str, module: &str) -> bool {
    module.strip_suffix(target).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
}
