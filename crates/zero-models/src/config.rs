//! A Llama model's `config.json`.

use std::path::Path;

use serde_json::{Map, Value, json};
use zero_partition::DType;

use crate::Result;
use crate::files::CONFIG;
use crate::json::{self, JsonFile, is_off};

/// The shape of a Llama model. Defaults are those of transformers.
#[derive(Clone, Debug)]
pub struct LlamaConfig {
    pub(crate) vocab_size: usize,
    pub(crate) hidden_size: usize,
    pub(crate) intermediate_size: usize,
    pub(crate) layers: usize,
    pub(crate) heads: usize,
    pub(crate) kv_heads: usize,
    pub(crate) head_dim: usize,
    pub(crate) max_positions: usize,
    pub(crate) norm_eps: f64,
    pub(crate) rope_theta: f64,
    pub(crate) tied_head: bool,
    /// The embedding row that gets no gradient from look-ups.
    pub(crate) padding_token: Option<u32>,
    /// The whole file, which is written out again beside trained weights.
    pub(crate) entries: Map<String, Value>,
}

impl LlamaConfig {
    /// Reads `config.json` from a model's folder.
    ///
    /// # Errors
    /// If it is missing or malformed, is of another architecture, or has a setting that is not implemented.
    pub fn read(folder: &Path) -> Result<Self> {
        let file = JsonFile::read(folder.join(CONFIG))?;
        refuse_unsupported(&file)?;

        let hidden_size = file.size("hidden_size", None)?;
        let heads = file.size("num_attention_heads", None)?;
        let kv_heads = file.size("num_key_value_heads", Some(heads))?;
        let head_dim = file.size("head_dim", Some(hidden_size / heads))?;
        if !heads.is_multiple_of(kv_heads) {
            let problem = format!(
                "`num_attention_heads` ({heads}) is not a multiple of `num_key_value_heads` ({kv_heads})"
            );
            return Err(file.invalid(problem));
        }
        if !head_dim.is_multiple_of(2) {
            return Err(
                file.invalid(format!("`head_dim` is {head_dim}, but rotary embeddings need an even number"))
            );
        }
        let vocab_size = file.size("vocab_size", None)?;
        // PyTorch counts a negative row from the end.
        let padding_row = |id: i64| u32::try_from(if id < 0 { id + vocab_size as i64 } else { id }).ok();
        Ok(Self {
            vocab_size,
            hidden_size,
            intermediate_size: file.size("intermediate_size", None)?,
            layers: file.size("num_hidden_layers", None)?,
            heads,
            kv_heads,
            head_dim,
            max_positions: file.optional("max_position_embeddings")?.unwrap_or(2048),
            norm_eps: file.positive("rms_norm_eps")?.unwrap_or(1e-6),
            rope_theta: file
                .positive("rope_parameters.rope_theta")?
                .or(file.positive("rope_theta")?)
                .unwrap_or(1e4),
            tied_head: file.optional("tie_word_embeddings")?.unwrap_or(false),
            padding_token: file.optional("pad_token_id")?.and_then(padding_row),
            entries: file.entries,
        })
    }

    /// The number of tokens that the model knows.
    pub fn vocab_size(&self) -> usize {
        self.vocab_size
    }

    /// The width of the activations between blocks.
    pub fn hidden_size(&self) -> usize {
        self.hidden_size
    }

    /// The longest sequence that the model was made for.
    pub fn max_positions(&self) -> usize {
        self.max_positions
    }

    /// Writes `config.json` into `folder` as it was read, but for weights of `dtype`.
    pub(crate) fn write(&self, folder: &Path, dtype: DType) -> Result<()> {
        let name = match dtype {
            DType::BF16 => "bfloat16",
            DType::F16 => "float16",
            _ => "float32",
        };
        let mut entries = self.entries.clone();
        // The key was renamed in transformers 5; readers of either age find theirs.
        entries.extend(["dtype", "torch_dtype"].map(|key| (key.to_owned(), json!(name))));
        json::write(&folder.join(CONFIG), &entries)
    }
}

fn refuse_unsupported(file: &JsonFile) -> Result<()> {
    const ARCHITECTURE: &str = "only Llama models (LlamaForCausalLM) can be trained";
    if file.value("model_type").is_none() {
        return Err(file.invalid(format!("`model_type` is missing; {ARCHITECTURE}")));
    }
    file.require("model_type", |name| name == "llama", ARCHITECTURE)?;
    let is_llama =
        |name: &Value| name.as_str().is_some_and(|name| name.eq_ignore_ascii_case("LlamaForCausalLM"));
    file.require(
        "architectures",
        |names| names.as_array().is_some_and(|names| names.iter().all(is_llama)),
        ARCHITECTURE,
    )?;
    file.require("hidden_act", |name| name == "silu" || name == "swish", "only silu is implemented")?;

    const ROPE: &str = "only plain rotary embeddings over the whole head are implemented";
    let is_plain = |(key, value): (&String, &Value)| match key.as_str() {
        "rope_type" | "type" => value == "default",
        "partial_rotary_factor" => value.as_f64() == Some(1.0),
        "rope_theta" => true,
        _ => value.is_null(),
    };
    file.require(
        "rope_parameters",
        |rope| rope.as_object().is_some_and(|rope| rope.iter().all(is_plain)),
        ROPE,
    )?;
    file.require("rope_scaling", |rope| is_off(rope) || *rope == json!({"rope_type": "default"}), ROPE)?;
    file.require("partial_rotary_factor", |share| share.as_f64() == Some(1.0), ROPE)?;

    [
        ("rope_interleaved", ROPE),
        ("attention_bias", "only linears without a bias are implemented"),
        ("mlp_bias", "only linears without a bias are implemented"),
        ("attention_dropout", "set it to 0 to train without dropout"),
        ("sliding_window", "only full causal attention is implemented"),
        ("quantization_config", "use the model's unquantised weights"),
    ]
    .into_iter()
    .try_for_each(|(key, supported)| file.require(key, is_off, supported))
}
