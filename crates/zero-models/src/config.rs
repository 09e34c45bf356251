//! A Llama model's `config.json`.

use std::num::NonZeroUsize;
use std::path::Path;

use serde_json::{Map, Value, json};
use zero_partition::{DType, ParamSpec};

use crate::Result;
use crate::family::Family;
use crate::files::CONFIG;
use crate::json::{self, JsonFile, is_off};
use crate::names::{EMBEDDING, HEAD};
use crate::rope::Rotary;

const DTYPES: [(DType, &str); 3] =
    [(DType::BF16, "bfloat16"), (DType::F16, "float16"), (DType::F32, "float32")];

/// The shape of a Llama, Mistral, Qwen2 or Qwen3 model. Defaults are those of transformers.
///
/// ```
/// # let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/reference/families/mistral");
/// let config = zero_models::LlamaConfig::read(folder)?;
/// assert_eq!((config.layers(), config.sliding_window()), (2, Some(24)));
/// # Ok::<(), zero_models::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct LlamaConfig {
    pub(crate) family: Family,
    pub(crate) vocab_size: usize,
    pub(crate) hidden_size: usize,
    pub(crate) intermediate_size: usize,
    pub(crate) layers: usize,
    pub(crate) heads: usize,
    pub(crate) kv_heads: usize,
    pub(crate) head_dim: usize,
    pub(crate) max_positions: usize,
    pub(crate) norm_eps: f64,
    pub(crate) rotary: Rotary,
    /// One for each layer.
    pub(crate) windows: Vec<Option<usize>>,
    /// The tokens that an MLP takes at a time. It is the caller's choice, and not in the file.
    pub(crate) mlp_tile: Option<NonZeroUsize>,
    pub(crate) tied_head: bool,
    /// The embedding row that gets no gradient from look-ups.
    pub(crate) padding_token: Option<u32>,
    unread: Vec<String>,
    /// The whole file, which is written out again beside trained weights.
    pub(crate) entries: Map<String, Value>,
}

impl LlamaConfig {
    /// Reads `config.json` from a model's folder.
    ///
    /// # Errors
    /// If it is missing or malformed, is of another architecture, or has a setting that is not implemented.
    pub fn read(folder: impl AsRef<Path>) -> Result<Self> {
        Self::parse(JsonFile::read(folder.as_ref().join(CONFIG))?)
    }

    pub(crate) fn parse(file: JsonFile) -> Result<Self> {
        let family = Family::read(&file)?;
        refuse_unsupported(&file, family)?;
        let is_on = |key: &&str| file.value(key).is_some_and(|value| !is_off(value));
        let mut unread: Vec<_> = family.unread_keys().filter(is_on).map(str::to_owned).collect();

        let hidden_size = file.size("hidden_size", None)?;
        let heads = file.size("num_attention_heads", None)?;
        let usual = family.kv_heads().filter(|_| !file.entries.contains_key("num_key_value_heads"));
        let kv_heads = file.size("num_key_value_heads", usual.or(Some(heads)))?;
        let head_dim =
            file.size("head_dim", Some(if family == Family::Qwen3 { 128 } else { hidden_size / heads }))?;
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
        let layers = file.size("num_hidden_layers", None)?;
        let max_positions = file.optional("max_position_embeddings")?.unwrap_or(family.max_positions());
        // PyTorch counts a negative row from the end.
        let padding_row = |id: i64| u32::try_from(if id < 0 { id + vocab_size as i64 } else { id }).ok();
        Ok(Self {
            family,
            vocab_size,
            hidden_size,
            intermediate_size: file.size("intermediate_size", None)?,
            layers,
            heads,
            kv_heads,
            head_dim,
            max_positions,
            norm_eps: file.positive("rms_norm_eps")?.unwrap_or(1e-6),
            rotary: Rotary::read(&file, head_dim, max_positions, &mut unread)?,
            windows: family.windows(&file, layers)?,
            mlp_tile: None,
            tied_head: file.optional("tie_word_embeddings")?.unwrap_or(false),
            padding_token: file.optional("pad_token_id")?.and_then(padding_row),
            unread,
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

    /// The number of blocks.
    pub fn layers(&self) -> usize {
        self.layers
    }

    /// How far back attention reaches in those layers that limit it, if any does.
    pub fn sliding_window(&self) -> Option<usize> {
        self.windows.iter().find_map(|window| *window)
    }

    /// Under dynamic rope scaling, the most tokens that a sample can have without changing the rope of its whole
    /// micro-batch. A longer one must not be packed with others.
    ///
    /// ```
    /// # let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/reference/families/dynamic-rope");
    /// assert_eq!(zero_models::LlamaConfig::read(folder)?.longest_packable(), Some(10));
    /// # Ok::<(), zero_models::Error>(())
    /// ```
    pub fn longest_packable(&self) -> Option<usize> {
        self.rotary.dynamic_from()
    }

    /// Keys that are set and look as if they changed the model, but that transformers does not read for this
    /// architecture. They have no effect here either.
    pub fn unread_keys(&self) -> &[String] {
        &self.unread
    }

    /// The dtype that the file says the weights have.
    pub fn dtype(&self) -> Option<DType> {
        let name = ["dtype", "torch_dtype"].iter().find_map(|key| self.entries.get(*key)?.as_str())?;
        DTYPES.into_iter().find(|known| known.1 == name).map(|known| known.0)
    }

    /// The elements that a block keeps for each token, from its forward pass until its backward pass.
    pub(crate) fn block_activations(&self) -> usize {
        let (queries, keys) = (self.heads * self.head_dim, self.kv_heads * self.head_dim);
        let head_norms = if self.family == Family::Qwen3 { queries + keys } else { 0 };
        4 * self.hidden_size + 2 * (queries + keys) + head_norms + 3 * self.intermediate_size
    }

    /// Writes `config.json` into `folder` as it was read, but for these weights: their dtype, their vocabulary, and
    /// a head that training has taken apart from the embedding.
    pub(crate) fn write(&self, folder: &Path, weights: &[ParamSpec]) -> Result<()> {
        let find = |name| weights.iter().find(|spec| spec.name() == name);
        let dtype = find(EMBEDDING).map_or(DType::F32, ParamSpec::dtype);
        let name = DTYPES.into_iter().find(|known| known.0 == dtype).map_or("float32", |known| known.1);
        let mut entries = self.entries.clone();
        // What is written is never quantised.
        entries.remove("quantization_config");
        // The key was renamed in transformers 5; readers of either age find theirs.
        entries.extend(["dtype", "torch_dtype"].map(|key| (key.to_owned(), json!(name))));
        entries.extend(find(EMBEDDING).map(|table| ("vocab_size".to_owned(), json!(table.shape()[0]))));
        if self.tied_head && find(HEAD).is_some() {
            entries.insert("tie_word_embeddings".to_owned(), json!(false));
        }
        json::write(&folder.join(CONFIG), &entries)
    }
}

fn refuse_unsupported(file: &JsonFile, family: Family) -> Result<()> {
    const BIASES: &str = "the only biases that are implemented are Qwen2's";
    file.require("hidden_act", |name| name == "silu" || name == "swish", "only silu is implemented")?;
    file.require("is_causal", |causal| causal == true, "only causal attention is implemented")?;
    let is_known = |settings: &Value| is_off(settings) || settings["quant_method"].is_string();
    file.require("quantization_config", is_known, "use the model's unquantised weights")?;
    [
        ("attention_bias", BIASES),
        ("mlp_bias", BIASES),
        ("attention_dropout", "set it to 0 to train without dropout"),
        ("per_layer_config", "every layer must have the same settings"),
    ]
    .into_iter()
    .filter(|(key, _)| family.unread_keys().all(|unread| unread != *key))
    .try_for_each(|(key, supported)| file.require(key, is_off, supported))
}
