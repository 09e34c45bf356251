//! From a sample's words to tokens and labels, with the model's tokenizer and chat template.

use std::collections::BTreeSet;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::{fmt, fs};

use crate::chat::templates::Templates;
use crate::chat::{Marked, jinja};
use crate::error::{Checked, bail};
use crate::findings::{Flaw, Needs, Verdict};
use crate::model::files::{
    self, ADDED_TOKENS, CHAT_TEMPLATE, Folder, SPECIAL_TOKENS, TOKENIZER, TOKENIZER_CONFIG,
};
use crate::model::once;
use crate::model::tokenizer::{NO_END_TOKEN, Tokenizer};
use crate::sample::conversation::Conversation;
use crate::sample::record::Record;
use crate::{Additions, Error, IGNORED_LABEL, Result, Sample};

/// A long text is tokenized only this many tokens past the cut, which is too far for the rest to change any before it.
const MARGIN: usize = 1024;

/// A model's tokenizer and chat templates. A clone shares them.
///
/// Each of the model's files is read when a sample first needs it, so that a model is not refused for the others.
#[derive(Clone)]
pub struct Encoder {
    model: PathBuf,
    vocab_size: usize,
    seq_len: usize,
    /// The template that replaces the model's.
    chat_template: Option<String>,
    loaded: Arc<Loaded>,
}

#[derive(Default)]
struct Loaded {
    tokenizer: OnceLock<Tokenizer>,
    templates: OnceLock<Templates>,
    id_limit: OnceLock<usize>,
}

/// A sample that lacks only tokenizing.
enum Prepared {
    Tokens {
        ids: Vec<i64>,
        labels: Vec<i64>,
        starts: Vec<usize>,
    },
    Text(String),
    /// Each is a prompt and its answer, which the end-of-text token is to follow.
    Completions(Vec<Marked>),
    /// Has its special tokens already.
    Chat(Marked),
}

impl Encoder {
    /// For the model in the folder `model`, which has `vocab_size` embeddings. Samples keep their first `seq_len` tokens.
    pub fn new(model: impl Into<PathBuf>, vocab_size: usize, seq_len: usize) -> Self {
        Self { model: model.into(), vocab_size, seq_len, chat_template: None, loaded: Arc::default() }
    }

    /// Uses the Jinja template in `file` in place of all the model's own.
    ///
    /// # Errors
    /// If the file cannot be read, or is not a template of `messages`.
    pub fn chat_template(self, file: &Path) -> Result<Self> {
        let source = files::decode(&fs::read(file).map_err(Error::io("read", file))?, file)?;
        let problem = match jinja::compile(&source) {
            Err(error) => error.to_string(),
            Ok(jinja) if !jinja.reads("messages") => "it never reads `messages`".to_owned(),
            Ok(_) => return Ok(Self { chat_template: Some(source), loaded: Arc::default(), ..self }),
        };
        Err(Error::file(file, format!("is not a chat template: {problem}")))
    }

    /// Each token's text, for showing a sample. A character that spans tokens goes to the last of them.
    ///
    /// # Errors
    /// If the model has no usable tokenizer.
    pub fn spell(&self, ids: &[u32]) -> Result<Vec<String>> {
        Ok(self.tokenizer()?.spell(ids))
    }

    /// Fails where `encode` would. It skips the slow tokenizing, unless that can give a token that the model lacks.
    pub(crate) fn check(&self, record: Record) -> Checked<Verdict> {
        let mut verdict = Verdict::default();
        let prepared = self.prepare(record, Some(&mut verdict))?;
        let learns = |marked: &Marked| marked.learned.iter().any(|range| !range.is_empty());
        let (needs, learns) = match &prepared {
            Prepared::Tokens { labels, .. } => {
                (Needs::Nothing, labels.iter().skip(1).any(|&id| id != IGNORED_LABEL))
            }
            Prepared::Text(text) => (Needs::Tokenizer, !text.is_empty()),
            Prepared::Chat(marked) => (Needs::Layout, learns(marked)),
            Prepared::Completions(all) => {
                let end = self.tokenizer()?.end();
                verdict.ends.extend(end.map(|(_, id)| id));
                verdict.flaws.extend(end.is_none().then_some(Flaw::NoEnd(NO_END_TOKEN)));
                (Needs::Layout, end.is_some() || all.iter().any(learns))
            }
        };
        if needs == Needs::Nothing
            || *once(&self.loaded.id_limit, || self.tokenizer()?.id_limit())? > self.vocab_size
        {
            self.finish(prepared)?;
        }
        verdict.flaws.extend((!learns).then_some(Flaw::NothingToLearn));
        Ok(Verdict { needs, ..verdict })
    }

    pub(crate) fn encode(&self, record: Record) -> Checked<Sample> {
        self.finish(self.prepare(record, None)?)
    }

    /// The model's files that samples with these `needs` depend on, in two lists that are fingerprinted apart. The
    /// first must stay as it is, because version 0.1.0 saved its fingerprint.
    pub(crate) fn sources(&self, needs: Needs) -> Result<[Vec<PathBuf>; 2]> {
        let (first, second, more): (&[_], &[_], _) = match needs {
            Needs::Nothing => (&[], &[], Vec::new()),
            Needs::Tokenizer => (&[TOKENIZER], &[TOKENIZER_CONFIG, SPECIAL_TOKENS, ADDED_TOKENS], Vec::new()),
            Needs::Layout => (
                &[TOKENIZER, TOKENIZER_CONFIG, SPECIAL_TOKENS, CHAT_TEMPLATE],
                &[ADDED_TOKENS],
                Folder(&self.model).more_templates()?,
            ),
        };
        let present = |names: &[&str], more| {
            Folder(&self.model).present(names.iter().map(PathBuf::from).chain::<Vec<_>>(more))
        };
        Ok([present(first, Vec::new())?, present(second, more)?])
    }

    /// For samples whose answers end in the tokens `ends`.
    pub(crate) fn additions(&self, ends: &BTreeSet<u32>) -> Result<Additions> {
        let known =
            if ends.is_empty() { Vec::new() } else { files::end_ids(&Folder(&self.model).generation()?) };
        let end_tokens = ends.iter().copied().filter(|id| !known.contains(id)).collect();
        Ok(Additions { chat_template: self.chat_template.clone(), end_tokens })
    }

    /// With a `verdict`, it also looks for what a template loses.
    fn prepare(&self, record: Record, verdict: Option<&mut Verdict>) -> Checked<Prepared> {
        let (conversation, is_instruction) = match record {
            Record::Tokens { ids, labels, starts } => return Ok(Prepared::Tokens { ids, labels, starts }),
            Record::Text(text) => return Ok(Prepared::Text(text)),
            Record::Completion { prompt, completion } => {
                return Ok(Prepared::Completions(vec![self.completion(prompt, &completion)?]));
            }
            Record::Instruction(conversation) => (conversation, true),
            Record::Chat(conversation) => (conversation, false),
        };
        let templates = once(&self.loaded.templates, || match &self.chat_template {
            Some(source) => Ok(Templates::only(source)),
            None => Templates::read(Folder(&self.model)),
        })?;
        match templates.choose(conversation.has_tools(), self.tokenizer()?)? {
            Some(template) => template.apply(conversation, verdict).map(Prepared::Chat),
            None if is_instruction => {
                let has =
                    |name: &&str| conversation.variables[*name].as_array().is_some_and(|all| !all.is_empty());
                if let Some(name) = ["tools", "documents"].into_iter().find(has) {
                    bail!(
                        "`{name}` need a chat template, and the model has none; give one with --chat-template"
                    );
                }
                self.with_headings(&conversation).map(Prepared::Completions)
            }
            None => bail!(
                "messages need a chat template, but {} has none in {TOKENIZER_CONFIG} or {CHAT_TEMPLATE}; use an \
                 instruction-tuned model, pass --chat-template, or give `prompt` and `completion` as text",
                self.model.display()
            ),
        }
    }

    /// Alpaca's own layout, for a model with no template.
    fn with_headings(&self, conversation: &Conversation) -> Checked<Vec<Marked>> {
        let (mut all, mut prompt) = (Vec::new(), String::new());
        for message in &conversation.messages {
            let content = message["content"].as_str().unwrap_or_default();
            match message["role"].as_str() {
                Some("assistant") => {
                    all.push(self.completion(std::mem::take(&mut prompt) + "### Response:\n", content)?);
                }
                Some("user") => prompt.extend(["### Instruction:\n", content, "\n\n"]),
                _ => prompt.extend([content, "\n\n"]),
            }
        }
        Ok(all)
    }

    /// Leaves out an end-of-text token that the answer has already, since one is added by its id.
    fn completion(&self, prompt: String, answer: &str) -> Checked<Marked> {
        let end = self.tokenizer()?.end().map_or("", |(text, _)| text);
        let (start, text) = (prompt.len(), prompt + answer.strip_suffix(end).unwrap_or(answer));
        Ok(Marked { learned: std::iter::once(start..text.len()).collect(), text })
    }

    fn finish(&self, prepared: Prepared) -> Checked<Sample> {
        let (ids, labels): (Vec<_>, Vec<_>) = match prepared {
            Prepared::Tokens { ids, labels, starts } => {
                return Ok(Sample::new(&ids, &labels, self.vocab_size, self.seq_len)?.split(starts));
            }
            Prepared::Text(text) => self.tokenize(&text, None, true)?.into_iter().unzip(),
            Prepared::Chat(chat) => {
                self.tokenize(&chat.text, Some(&chat.learned), false)?.into_iter().unzip()
            }
            Prepared::Completions(all) => {
                let mut tokens = Vec::new();
                for (at, Marked { text, learned }) in all.iter().enumerate() {
                    tokens.extend(self.tokenize(text, Some(learned), at == 0)?);
                    // By its id, because some tokenizers spell its text out in pieces. Others have just added it.
                    if let Some(end) = self.tokenizer()?.end().map(|(_, id)| i64::from(id)) {
                        tokens.pop_if(|last| last.0 == end);
                        tokens.push((end, end));
                    }
                }
                tokens.into_iter().unzip()
            }
        };
        Sample::new(&ids, &labels, self.vocab_size, self.seq_len)
    }

    /// Enough of the text's tokens to cut, each with its label. Those that touch a `learned` range of bytes are
    /// learned, or else all.
    fn tokenize(
        &self,
        text: &str,
        learned: Option<&[Range<usize>]>,
        adds_special: bool,
    ) -> Checked<Vec<(i64, i64)>> {
        // All of a book's tokens would take a hundred times its size in memory.
        let enough = self.seq_len.saturating_add(MARGIN);
        let mut bytes = enough.saturating_mul(8);
        let tokens = loop {
            let tokens = self.tokenizer()?.encode(&text[..text.floor_char_boundary(bytes)], adds_special)?;
            if bytes >= text.len() || tokens.len() >= enough {
                break tokens;
            }
            bytes *= 2;
        };

        // The tokenizer adds no start or end token that the text has already.
        let (ids, is_added) = (tokens.get_ids(), tokens.get_special_tokens_mask());
        let repeats = |at: usize, other: usize| ids.get(other) == Some(&ids[at]) && is_added[other] == 0;
        let is_kept =
            |&at: &usize| is_added[at] == 0 || !(repeats(at, at + 1) || repeats(at, at.wrapping_sub(1)));
        let labelled = |at: usize| {
            let (id, (start, end)) = (i64::from(ids[at]), tokens.get_offsets()[at]);
            let touches = |range: &Range<usize>| start < range.end && end > range.start;
            (id, if learned.is_none_or(|learned| learned.iter().any(touches)) { id } else { IGNORED_LABEL })
        };
        Ok((0..ids.len()).filter(is_kept).map(labelled).collect())
    }

    fn tokenizer(&self) -> Result<&Tokenizer> {
        once(&self.loaded.tokenizer, || Tokenizer::read(Folder(&self.model)))
    }
}

impl fmt::Debug for Encoder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Encoder")
            .field("model", &self.model)
            .field("seq_len", &self.seq_len)
            .finish_non_exhaustive()
    }
}
