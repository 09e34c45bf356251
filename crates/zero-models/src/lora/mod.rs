//! LoRA adapters: the settings of a new one, and PEFT's files.

mod config;
mod folder;
mod select;

use std::num::NonZeroUsize;
use std::path::Path;

use serde_json::{Map, Value, json};
use zero_partition::device::SliceMut;
use zero_partition::{ParamSpec, Safetensors, Source};

pub(crate) use self::config::{Adaptation, LoraConfig, write as write_settings};
pub(crate) use self::folder::Folder;
pub use self::folder::base_of;
use self::select::ends_with;
use crate::files::ADAPTER_CONFIG;
use crate::json::JsonFile;
use crate::names::{EMBEDDING, HEAD, LINEARS, PEFT_PREFIX};
use crate::{Error, LlamaConfig, Result};

const TARGETS: &str = "list some of q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj and down_proj";

/// The settings of a new LoRA adapter.
///
/// ```
/// let lora = zero_models::Lora::new(8.try_into()?).alpha(32.0)?.dropout(0.05)?.targets(&["q_proj", "v_proj"])?;
/// let lora = lora.layers(&[0, 1]).modules_to_save(&["embed_tokens", "lm_head"]);
/// assert!(lora.targets(&["lm_head"]).is_err());
/// # Ok::<(), anyhow::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
pub struct Lora {
    /// The keys of `adapter_config.json`, which always parse.
    entries: Map<String, Value>,
}

impl Lora {
    /// Adapters of this rank on all of each block's linears, with alpha twice the rank and no dropout.
    pub fn new(rank: NonZeroUsize) -> Self {
        let settings = [
            ("peft_type", json!("LORA")),
            ("task_type", json!("CAUSAL_LM")),
            ("r", json!(rank)),
            ("lora_alpha", number(2.0 * rank.get() as f64)),
            ("lora_dropout", json!(0.0)),
            ("bias", json!("none")),
            ("target_modules", json!(LINEARS.map(last_component))),
            ("inference_mode", json!(true)),
        ];
        Self { entries: settings.into_iter().map(|(key, value)| (key.to_owned(), value)).collect() }
    }

    /// The settings in a file like PEFT's `adapter_config.json`. Keys that it leaves out have PEFT's defaults.
    ///
    /// # Errors
    /// If it is missing or malformed, or has a setting that is not implemented.
    pub fn read(file: impl AsRef<Path>) -> Result<Self> {
        let config = LoraConfig::parse(JsonFile::read(file.as_ref().to_owned())?)?;
        config.file().require(
            "init_lora_weights",
            |_| matches!(config.init.as_deref(), None | Some("gaussian")),
            "a new adapter starts as with true or \"gaussian\". Have PEFT save any other start, and go on from that",
        )?;
        let lora = Self { entries: config.entries().clone() };
        Ok(lora.set("peft_type", "LORA").set("task_type", "CAUSAL_LM"))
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
        Ok(self.set("lora_alpha", number(alpha)))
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
        Ok(self.set("lora_dropout", dropout))
    }

    /// Adapts only these linears of each block, such as `q_proj`. `all-linear` names all seven, and a longer name
    /// such as `3.mlp.up_proj` fewer.
    ///
    /// # Errors
    /// If there are none, or a name does not end in that of a block's linear.
    pub fn targets(self, names: &[impl AsRef<str>]) -> Result<Self> {
        let names: Vec<&str> = names.iter().map(|name| name.as_ref().trim()).collect();
        let linears = LINEARS.map(last_component);
        let is_known =
            |name: &str| name == "all-linear" || linears.iter().any(|linear| ends_with(name, linear));
        if let Some(name) = names.iter().find(|name| !is_known(name)).or(names.is_empty().then_some(&"")) {
            return Err(Error::Lora(format!("{name:?} cannot be a LoRA target; {TARGETS}")));
        }
        let plain =
            linears.into_iter().filter(|linear| names.contains(linear) || names.contains(&"all-linear"));
        let longer = names.iter().copied().filter(|name| name.contains('.'));
        Ok(self.set("target_modules", Vec::from_iter(plain.chain(longer))))
    }

    /// Adapts the linears whose full names, such as `model.layers.3.mlp.up_proj`, match this regular expression.
    ///
    /// # Errors
    /// If it is not one.
    pub fn target_pattern(self, pattern: &str) -> Result<Self> {
        let lora = self.set("target_modules", pattern);
        lora.parse().map(|_| lora)
    }

    /// Adapts only the blocks with these numbers, from 0. As in PEFT, a pattern or a full name is not narrowed.
    #[must_use]
    pub fn layers(self, numbers: &[u32]) -> Self {
        self.set("layers_to_transform", numbers)
    }

    /// Divides alpha by the square root of the rank, and not by the rank.
    #[must_use]
    pub fn rank_stabilised(self) -> Self {
        self.set("use_rslora", true)
    }

    /// Trains these modules whole beside the adapter, such as `embed_tokens`, `lm_head` or `norm`. A head that is
    /// tied to the embedding stays so, and the one table trains if either is named.
    #[must_use]
    pub fn modules_to_save(self, names: &[impl AsRef<str>]) -> Self {
        let names: Vec<&str> = names.iter().map(|name| name.as_ref().trim()).collect();
        self.set("modules_to_save", names).set("ensure_weight_tying", true)
    }

    fn set(mut self, key: &str, value: impl Into<Value>) -> Self {
        self.entries.insert(key.to_owned(), value.into());
        self
    }

    fn parse(&self) -> Result<LoraConfig> {
        LoraConfig::parse(JsonFile::new(ADAPTER_CONFIG, self.entries.clone()))
    }

    /// The settings as they are saved for this model.
    pub(crate) fn config(&self, model: &LlamaConfig) -> LoraConfig {
        let parse = |lora: &Self| lora.parse().expect("each setting was checked when it was made");
        let (config, mut lora) = (parse(self), self.clone());
        if !(config.saves_a_table() && config.ties_head(model)) {
            // PEFT warns of a tie that there is nothing to keep.
            lora.entries.shift_remove("ensure_weight_tying");
        } else if let Some(Value::Array(names)) = lora.entries.get_mut("modules_to_save") {
            // With both named, a reader that does not know `ensure_weight_tying` computes the same.
            names.extend((!config.saves(EMBEDDING)).then(|| json!("embed_tokens")));
            names.extend((!config.saves(HEAD)).then(|| json!("lm_head")));
        }
        parse(&lora)
    }
}

fn last_component(name: &str) -> &str {
    name.rsplit_once('.').map_or(name, |(_, last)| last)
}

/// Some readers take only an integer.
fn number(value: f64) -> Value {
    if value.fract() == 0.0 { json!(value as u64) } else { json!(value) }
}

/// Writes the `trained` parameters as PEFT names them. It expects an embedding that is `tied` under both its names.
pub(crate) fn write_weights(
    path: &Path,
    trained: &[ParamSpec],
    tied: bool,
    source: &dyn Source,
) -> Result<()> {
    let named = |name: &str, spec: &ParamSpec| ParamSpec::new(name, spec.shape(), spec.dtype());
    let head = trained.iter().find(|spec| tied && spec.name() == EMBEDDING).map(|table| named(HEAD, table));
    let specs = trained.iter().chain(&head).map(|spec| named(&format!("{PEFT_PREFIX}{}", spec.name()), spec));
    let source = |spec: &ParamSpec, start, out: SliceMut<'_>| {
        let name = &spec.name()[PEFT_PREFIX.len()..];
        source.fill(&named(if tied && name == HEAD { EMBEDDING } else { name }, spec), start, out)
    };
    Ok(Safetensors::write(path, &specs.collect::<Vec<_>>(), &source)?)
}
