//! The tokenizer class that transformers 5 picks. A model's own class takes only the vocabulary, the merges and the
//! post-processor from `tokenizer.json`, and has the rest built in.

use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};
use tokenizers::{DecoderWrapper, ModelWrapper, NormalizerWrapper, PreTokenizerWrapper, Tokenizer};

const QWEN2_WORDS: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const TEKKEN_WORDS: &str = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";

#[derive(Clone, Copy, PartialEq)]
pub enum Class {
    /// `tokenizer.json` as it is.
    Generic,
    Llama,
    CodeLlama,
    Qwen2,
    Gpt2,
}

impl Class {
    /// `AutoTokenizer`'s choice, from the tokenizer's `settings`, the model's `config` and the text of `tokenizer.json`.
    pub fn choose(settings: &Map<String, Value>, config: &Map<String, Value>, file: &str) -> Self {
        let declared = [settings, config].into_iter().find_map(|file| file.get("tokenizer_class")?.as_str());
        let model_type = config.get("model_type").and_then(Value::as_str);
        match (model_type, declared.map(|name| name.trim_end_matches("Fast"))) {
            (Some("mistral"), _) => Self::Generic,
            (Some("qwen2"), _) | (Some("qwen3"), None) | (_, Some("Qwen2Tokenizer")) => Self::Qwen2,
            (_, Some("LlamaTokenizer")) if !file.contains("\"ByteLevel\"") => Self::Llama,
            (_, Some("CodeLlamaTokenizer")) => Self::CodeLlama,
            (_, Some("GPT2Tokenizer")) => Self::Gpt2,
            _ => Self::Generic,
        }
    }

    /// The special tokens that it has where the settings are silent.
    pub fn default_tokens(self) -> &'static [(&'static str, &'static str)] {
        const END: &str = "<|endoftext|>";
        match self {
            Self::Generic => &[],
            Self::Llama | Self::CodeLlama => {
                &[("bos_token", "<s>"), ("eos_token", "</s>"), ("unk_token", "<unk>")]
            }
            Self::Qwen2 => &[("eos_token", END), ("unk_token", END), ("pad_token", END)],
            Self::Gpt2 => &[("bos_token", END), ("eos_token", END), ("unk_token", END)],
        }
    }

    /// The class's tokenizer over the vocabulary of `stored`. Unless it is generic, it has no added tokens yet.
    pub fn build(self, stored: Tokenizer, settings: &Map<String, Value>) -> tokenizers::Result<Tokenizer> {
        let switch = |name: &str| settings.get(name).and_then(Value::as_bool);
        let is_pieces = matches!(self, Self::Llama | Self::CodeLlama);
        let prefix = switch("add_prefix_space").unwrap_or(is_pieces);
        let (normalizer, pre_tokenizer) = match self {
            Self::Generic => return Ok(stored),
            Self::Llama | Self::CodeLlama => {
                let is_legacy = self == Self::Llama && switch("legacy") == Some(true);
                let scheme = match (prefix, is_legacy) {
                    (false, _) => "never",
                    (true, false) => "first",
                    (true, true) => "always",
                };
                (
                    None,
                    json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": false}),
                )
            }
            Self::Qwen2 => {
                (Some(json!({"type": "NFC"})), sequence(&[split(QWEN2_WORDS), byte_level(prefix, false)]))
            }
            Self::Gpt2 => (None, byte_level(prefix, true)),
        };
        let pieces = json!({"type": "Sequence", "decoders": [
            {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}, {"type": "ByteFallback"}, {"type": "Fuse"},
        ]});

        let ModelWrapper::BPE(mut bpe) = stored.get_model().clone() else { return Ok(stored) };
        (bpe.dropout, bpe.continuing_subword_prefix, bpe.end_of_word_suffix) = (None, None, None);
        (bpe.fuse_unk, bpe.byte_fallback, bpe.ignore_merges) = (is_pieces, is_pieces, false);
        let unknown =
            settings.get("unk_token").and_then(|token| token.as_str().or(token["content"].as_str()));
        bpe.unk_token = unknown.filter(|_| self == Self::CodeLlama).map(str::to_owned);
        let mut tokenizer = Tokenizer::new(bpe);
        tokenizer
            .with_normalizer(normalizer.as_ref().map(part::<NormalizerWrapper>).transpose()?)?
            .with_pre_tokenizer(Some(part::<PreTokenizerWrapper>(&pre_tokenizer)?))
            .with_post_processor(stored.get_post_processor().cloned())
            .with_decoder(Some(part::<DecoderWrapper>(&if is_pieces {
                pieces
            } else {
                byte_level(true, true)
            })?));
        Ok(tokenizer)
    }
}

/// Applies `fix_mistral_regex`, which corrects how the large vocabularies that transformers 4 converted split words.
pub fn fix_mistral_regex(tokenizer: &mut Tokenizer, config: &Map<String, Value>) -> tokenizers::Result<()> {
    let text = |name: &str| config.get(name).and_then(Value::as_str);
    let major =
        text("transformers_version").and_then(|version| version.split('.').next()?.parse::<u32>().ok());
    if text("model_type") != Some("mistral") || major >= Some(5) || tokenizer.get_vocab_size(true) <= 100_000
    {
        return Ok(());
    }
    let rest = match serde_json::to_value(tokenizer.get_pre_tokenizer())? {
        Value::Null => return Ok(()),
        stored if stored["type"] == "Metaspace" => vec![byte_level(false, false)],
        stored => match stored["pretokenizers"].as_array() {
            Some(all) => all.iter().skip(1).cloned().collect(),
            None => vec![stored],
        },
    };
    let fixed = sequence(&[vec![split(TEKKEN_WORDS)], rest].concat());
    tokenizer.with_pre_tokenizer(Some(part::<PreTokenizerWrapper>(&fixed)?));
    Ok(())
}

fn sequence(all: &[Value]) -> Value {
    json!({"type": "Sequence", "pretokenizers": all})
}

fn split(words: &str) -> Value {
    json!({"type": "Split", "pattern": {"Regex": words}, "behavior": "Isolated", "invert": false})
}

fn byte_level(add_prefix_space: bool, use_regex: bool) -> Value {
    json!({"type": "ByteLevel", "add_prefix_space": add_prefix_space, "trim_offsets": true, "use_regex": use_regex})
}

/// A part of a tokenizer, from the JSON in which `tokenizer.json` would have it.
fn part<T: DeserializeOwned>(json: &Value) -> serde_json::Result<T> {
    serde_json::from_str(&json.to_string())
}
