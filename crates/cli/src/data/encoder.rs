//! From a sample's words to tokens and labels, with the model's tokenizer and chat template.

use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result, anyhow};
use serde_json::{Map, Value};
use tokenizers::{Encoding, Tokenizer};
use zero_candle::ops::IGNORED_LABEL;
use zero_models::Sample;
use zero_models::files::{CHAT_TEMPLATE, CONFIG, SPECIAL_TOKENS, TOKENIZER, TOKENIZER_CONFIG};

use super::chat::{ChatTemplate, Marked};
use super::conversation::Conversation;
use super::record::Record;

/// A long text is tokenized only this many tokens past the cut, which is too far for the rest to change any before it.
const MARGIN: usize = 1024;
/// What settings and templates call the end-of-text token.
const END: &str = "eos_token";

/// Reads each of the model's files when a sample first needs it, so that a model is not refused for the others.
pub struct Encoder {
    model: PathBuf,
    vocab_size: usize,
    seq_len: usize,
    tokenizer: OnceLock<Tokenizer>,
    settings: OnceLock<Map<String, Value>>,
    template: OnceLock<Option<ChatTemplate>>,
    spare_tokens: OnceLock<bool>,
    missed_end: AtomicBool,
}

pub struct Encoded {
    pub sample: Sample,
    /// Whether it was longer than the sequence length.
    pub cut: bool,
}

/// A sample that lacks only tokenizing.
enum Prepared {
    Tokens(Sample),
    Text(String),
    Completion(Marked),
    /// Has its special tokens already.
    Chat(Marked),
}

impl Encoder {
    pub fn new(model: &Path, vocab_size: usize, seq_len: usize) -> Self {
        let (tokenizer, settings, template, spare_tokens, missed_end) = Default::default();
        Self {
            model: model.to_owned(),
            vocab_size,
            seq_len,
            tokenizer,
            settings,
            template,
            spare_tokens,
            missed_end,
        }
    }

    pub fn vocab_size(&self) -> usize {
        self.vocab_size
    }

    /// The model's files that the samples so far depend on.
    pub fn paths(&self) -> impl Iterator<Item = PathBuf> {
        let settings = self.settings.get().map(|_| [TOKENIZER_CONFIG, SPECIAL_TOKENS, CHAT_TEMPLATE]);
        let names = self.tokenizer.get().map(|_| TOKENIZER).into_iter().chain(settings.into_iter().flatten());
        names.map(|name| self.model.join(name)).filter(|path| path.exists())
    }

    /// Whether a sample so far needed an end-of-text token that the model does not name.
    pub fn missed_the_end_token(&self) -> bool {
        self.missed_end.load(Ordering::Relaxed)
    }

    /// Whether the record has anything to learn from. It fails where `encode` would, and skips the slow tokenizing
    /// unless that can give a token that the model lacks.
    pub fn check(&self, record: Record) -> Result<bool> {
        let prepared = self.prepare(record)?;
        let learns = match &prepared {
            Prepared::Tokens(sample) => return Ok(sample.predictions() > 0),
            Prepared::Text(text) => !text.is_empty(),
            Prepared::Completion(marked) | Prepared::Chat(marked) => {
                marked.learned.iter().any(|range| !range.is_empty())
            }
        };
        if self.has_spare_tokens()? {
            self.finish(prepared)?;
        }
        Ok(learns)
    }

    pub fn encode(&self, record: Record) -> Result<Encoded> {
        let mut sample = self.finish(self.prepare(record)?)?;
        let cut = sample.ids().len() > self.seq_len;
        sample.truncate(self.seq_len);
        Ok(Encoded { sample, cut })
    }

    fn finish(&self, prepared: Prepared) -> Result<Sample> {
        match prepared {
            Prepared::Tokens(sample) => Ok(sample),
            Prepared::Text(text) => self.label(&self.tokenize(&text, true)?, None),
            Prepared::Completion(marked) => {
                self.label(&self.tokenize(&marked.text, true)?, Some(&marked.learned))
            }
            Prepared::Chat(marked) => self.label(&self.tokenize(&marked.text, false)?, Some(&marked.learned)),
        }
    }

    /// Whether the tokenizer has ids past the model's vocabulary.
    fn has_spare_tokens(&self) -> Result<bool> {
        let find = || {
            // Those that it adds by itself need not be in its vocabulary.
            let added = self.tokenize("", true)?;
            let mut ids =
                self.tokenizer()?.get_vocab(true).into_values().chain(added.get_ids().iter().copied());
            Ok(ids.any(|id| id as usize >= self.vocab_size))
        };
        once(&self.spare_tokens, find).copied()
    }

    /// Enough of the text's tokens to cut. All of a book's would take a hundred times its size in memory.
    fn tokenize(&self, text: &str, adds_special: bool) -> Result<Encoding> {
        let enough = self.seq_len + MARGIN;
        let mut bytes = 8 * enough;
        loop {
            let tokens = self.tokenizer()?.encode(&text[..text.floor_char_boundary(bytes)], adds_special);
            let tokens = tokens.map_err(|error| anyhow!("cannot tokenize: {error}"))?;
            if bytes >= text.len() || tokens.len() >= enough {
                return Ok(tokens);
            }
            bytes *= 2;
        }
    }

    /// Labels the tokens that touch a `learned` range of bytes, or else all.
    fn label(&self, tokens: &Encoding, learned: Option<&[Range<usize>]>) -> Result<Sample> {
        let ids: Vec<i64> = tokens.get_ids().iter().map(|&id| id.into()).collect();
        let labels = learned.map(|learned| {
            let label = |(&id, &(start, end)): (&i64, &(usize, usize))| {
                if learned.iter().any(|range| start < range.end && end > range.start) {
                    id
                } else {
                    IGNORED_LABEL
                }
            };
            ids.iter().zip(tokens.get_offsets()).map(label).collect()
        });
        Ok(Sample::new(ids, labels, self.vocab_size)?)
    }

    fn prepare(&self, record: Record) -> Result<Prepared> {
        Ok(match record {
            Record::Tokens(sample) => Prepared::Tokens(sample),
            Record::Text(text) => Prepared::Text(text),
            Record::Completion { prompt, completion } => {
                self.join([(&*prompt, false), (&*completion, true)])?
            }
            Record::Instruction(conversation) if self.template()?.is_none() => {
                self.with_headings(&conversation)?
            }
            Record::Instruction(conversation) | Record::Chat(conversation) => {
                let template = self.template()?.with_context(|| {
                    format!(
                        "messages need a chat template, but {} has none in {TOKENIZER_CONFIG} or {CHAT_TEMPLATE}; \
                         use an instruction-tuned model, add that file, or give `prompt` and `completion` as text",
                        self.model.display()
                    )
                })?;
                Prepared::Chat(template.apply(&conversation)?)
            }
        })
    }

    /// Alpaca's own layout, for a model with no template.
    fn with_headings(&self, conversation: &Conversation) -> Result<Prepared> {
        let pieces = conversation.messages.iter().flat_map(|message| {
            let content = message["content"].as_str().unwrap_or_default();
            match message["role"].as_str() {
                Some("assistant") => vec![("### Response:\n", false), (content, true)],
                Some("user") => vec![("### Instruction:\n", false), (content, false), ("\n\n", false)],
                _ => vec![(content, false), ("\n\n", false)],
            }
        });
        self.join(pieces)
    }

    /// Joins pieces of text, and ends each that is learned with the end-of-text token.
    fn join<'a>(&self, pieces: impl IntoIterator<Item = (&'a str, bool)>) -> Result<Prepared> {
        let end = self.end_token()?;
        let (mut text, mut learned) = (String::new(), Vec::new());
        for (piece, is_learned) in pieces {
            let start = text.len();
            text.push_str(piece);
            if is_learned {
                text.push_str(if piece.ends_with(end) { "" } else { end });
                learned.push(start..text.len());
            }
        }
        Ok(Prepared::Completion(Marked { text, learned }))
    }

    /// It is empty if the model names none.
    fn end_token(&self) -> Result<&str> {
        let end = self.settings()?.get(END).and_then(token_text).unwrap_or_default();
        self.missed_end.fetch_or(end.is_empty(), Ordering::Relaxed);
        Ok(end)
    }

    /// The first token of `config.json`'s `eos_token_id` that is an added one. Only those keep their id in any text.
    fn end_token_by_id(&self) -> Result<Option<String>> {
        let ids = match self.object(CONFIG)?.remove("eos_token_id") {
            Some(Value::Array(ids)) => ids,
            id => id.into_iter().collect(),
        };
        let mut added = self.tokenizer()?.get_added_tokens_decoder();
        Ok(ids
            .iter()
            .find_map(|id| added.remove(&u32::try_from(id.as_u64()?).ok()?))
            .map(|token| token.content))
    }

    fn tokenizer(&self) -> Result<&Tokenizer> {
        let path = self.model.join(TOKENIZER);
        let load = || -> tokenizers::Result<_> {
            let mut tokenizer = Tokenizer::from_file(&path)?;
            // The file may ask for both, but padding would be trained on and truncation would go uncounted.
            tokenizer.with_padding(None).with_truncation(None)?;
            Ok(tokenizer)
        };
        once(&self.tokenizer, || {
            load().map_err(|error| anyhow!("cannot read {}, which text needs: {error}", path.display()))
        })
    }

    fn settings(&self) -> Result<&Map<String, Value>> {
        once(&self.settings, || {
            let mut settings = Map::new();
            for name in [SPECIAL_TOKENS, TOKENIZER_CONFIG] {
                settings.extend(self.object(name)?.into_iter().filter(|(_, value)| !value.is_null()));
            }
            if settings.get(END).and_then(token_text).is_none_or(str::is_empty) {
                settings.remove(END);
                settings.extend(self.end_token_by_id()?.map(|token| (END.to_owned(), token.into())));
            }
            Ok(settings)
        })
    }

    fn template(&self) -> Result<Option<&ChatTemplate>> {
        let load = || {
            let settings = self.settings()?;
            let inline = match settings.get("chat_template") {
                Some(Value::Array(all)) => {
                    all.iter().find(|one| one["name"] == "default").map(|one| &one["template"])
                }
                one => one,
            };
            let file = self.read(CHAT_TEMPLATE)?;
            let Some(source) = file.as_deref().or(inline.and_then(Value::as_str)) else { return Ok(None) };
            self.missed_end.fetch_or(source.contains(END) && !settings.contains_key(END), Ordering::Relaxed);
            let named = settings.iter().filter(|(name, _)| name.ends_with("_token"));
            let named: Map<_, _> =
                named.filter_map(|(name, token)| Some((name.clone(), token_text(token)?.into()))).collect();
            let added = self.tokenizer()?.get_added_tokens_decoder().into_values();
            let special = added.filter(|token| token.special).map(|token| token.content);
            let special = special.chain(named.get(END).and_then(Value::as_str).map(str::to_owned)).collect();
            let unusable = || format!("cannot use the chat template of {}", self.model.display());
            ChatTemplate::new(source, &named, special).with_context(unusable).map(Some)
        };
        Ok(once(&self.template, load)?.as_ref())
    }

    /// The entries of one of the model's JSON files, or none if it lacks the file.
    fn object(&self, name: &str) -> Result<Map<String, Value>> {
        serde_json::from_str(self.read(name)?.as_deref().unwrap_or("{}"))
            .with_context(|| format!("{} is not a JSON object", self.model.join(name).display()))
    }

    /// The text of one of the model's files, if it has it.
    fn read(&self, name: &str) -> Result<Option<String>> {
        let path = self.model.join(name);
        let text = path.exists().then(|| fs::read_to_string(&path)).transpose();
        let text = text.with_context(|| format!("cannot read {}", path.display()))?;
        Ok(text.map(|text| text.trim_start_matches('\u{feff}').to_owned()))
    }
}

/// Older files give a token as an object.
fn token_text(token: &Value) -> Option<&str> {
    token.as_str().or(token["content"].as_str())
}

fn once<T>(cell: &OnceLock<T>, load: impl FnOnce() -> Result<T>) -> Result<&T> {
    match cell.get() {
        Some(value) => Ok(value),
        None => load().map(|value| cell.get_or_init(|| value)),
    }
}
