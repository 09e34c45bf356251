//! The flags that say what is trained and evaluated on, and the data that they name.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Result;
use xxhash_rust::xxh3::xxh3_64;
use zero_data::{Additions, Dataset, Encoder, Options};
use zero_models::LlamaConfig;

use crate::status::{bad_input, refuse};

/// Longer samples are rare in fine-tuning data, and one of them can exhaust the memory that all others fit in.
const LONGEST_DEFAULT_SEQUENCE: usize = 2048;

#[derive(Clone, Debug, clap::Args)]
#[command(group = clap::ArgGroup::new("evaluation").args(["eval_data", "eval_fraction"]))]
pub struct Sources {
    /// Chats, prompts with completions, Alpaca's fields, text or tokens: JSON Lines, JSON, Parquet, .csv or .txt,
    /// perhaps under gzip or zstd
    #[arg(long, alias = "train-file", value_name = "FILE", required = true, num_args = 1..)]
    data: Vec<PathBuf>,
    /// Held-out samples, whose loss goes to eval.jsonl
    #[arg(long, alias = "validation-file", value_name = "FILE", num_args = 1.., help_heading = "Data")]
    eval_data: Vec<PathBuf>,
    /// Hold out this share of --data, such as 0.05, in place of --eval-data
    #[arg(long, value_name = "SHARE", value_parser = fraction, help_heading = "Data")]
    eval_fraction: Option<f64>,
    /// Take fields from other columns, as in prompt=question,completion=answer; FIELD= ignores a field
    #[arg(long, value_name = "FIELD=COLUMN", value_parser = column, value_delimiter = ',', num_args = 1.., help_heading = "Data")]
    columns: Vec<(String, String)>,
    /// The encoding of data files without a byte-order mark, such as windows-1252 [default: UTF-8]
    #[arg(long, value_name = "NAME", help_heading = "Data")]
    encoding: Option<String>,
    /// A Jinja chat template to train with, and to save, in place of the model's
    #[arg(long, value_name = "FILE", help_heading = "Data")]
    chat_template: Option<PathBuf>,
}

/// Checked samples.
pub struct Data {
    pub train: Dataset,
    pub eval: Option<Dataset>,
    pub(super) encoder: Encoder,
    sources: Sources,
}

impl Sources {
    /// The quick checks, so that a slip is not found only after a download.
    pub fn check(&self) -> Result<()> {
        self.options()?;
        self.encoder(Path::new(""), 0, 0)?;
        self.data
            .iter()
            .chain(&self.eval_data)
            .try_for_each(|path| Dataset::check_path(path))
            .map_err(bad_input)
    }

    /// What the ranks must agree on. Paths may differ between machines, so the files' contents are compared instead.
    pub fn flags(&self) -> Vec<(String, String)> {
        let given = |is_given| if is_given { "given" } else { "not given" }.to_owned();
        let files =
            [("--eval-data", !self.eval_data.is_empty()), ("--chat-template", self.chat_template.is_some())];
        let settings = self.settings().map(|(flag, value)| (flag, value.unwrap_or_else(|| given(false))));
        let all = files.map(|(flag, is_given)| (flag, given(is_given))).into_iter().chain(settings);
        all.map(|(flag, value)| (flag.to_owned(), value)).collect()
    }

    /// Reads every file once, for the model in the folder `model`.
    pub fn open(&self, model: &Path, vocab_size: usize, seq_len: usize) -> Result<Data> {
        let (options, encoder) = (self.options()?, self.encoder(model, vocab_size, seq_len)?);
        let open = |paths: &[PathBuf]| Dataset::open(paths, &options, &encoder).map_err(bad_input);
        let all = open(&self.data)?;
        let (train, eval) = match self.eval_fraction {
            Some(fraction) => {
                all.hold_out(fraction).map(|(train, eval)| (train, Some(eval))).map_err(bad_input)?
            }
            None if self.eval_data.is_empty() => (all, None),
            None => (all, Some(open(&self.eval_data)?)),
        };
        Ok(Data { train, eval, encoder, sources: self.clone() })
    }

    /// The flags that decide which samples the files hold.
    fn settings(&self) -> [(&'static str, Option<String>); 3] {
        let mut columns: Vec<_> =
            self.columns.iter().map(|(field, column)| format!("{field}={column}")).collect();
        columns.sort();
        [
            ("--columns", (!columns.is_empty()).then(|| columns.join(","))),
            ("--encoding", self.encoding.clone()),
            ("--eval-fraction", self.eval_fraction.map(|fraction| fraction.to_string())),
        ]
    }

    fn options(&self) -> Result<Options> {
        let mapped =
            self.columns.iter().try_fold(Options::new(), |all, (field, column)| all.column(field, column));
        match (mapped, &self.encoding) {
            (Err(error), _) => refuse!("--columns: {error}"),
            (Ok(options), Some(label)) => options.encoding(label).map_err(bad_input),
            (Ok(options), None) => Ok(options),
        }
    }

    fn encoder(&self, model: &Path, vocab_size: usize, seq_len: usize) -> Result<Encoder> {
        let encoder = Encoder::new(model, vocab_size, seq_len);
        match &self.chat_template {
            Some(file) => encoder.chat_template(file).map_err(bad_input),
            None => Ok(encoder),
        }
    }
}

impl Data {
    /// The data sets that were opened. A held-out fraction is part of the first.
    fn opened(&self) -> impl Iterator<Item = &Dataset> {
        [&self.train].into_iter().chain(self.eval.iter().filter(|_| self.sources.eval_fraction.is_none()))
    }

    pub(super) fn warnings(&self) -> impl Iterator<Item = &String> {
        self.opened().flat_map(Dataset::warnings)
    }

    /// Logs what the check found.
    pub fn warn(&self) {
        self.warnings().for_each(|warning| tracing::warn!("{warning}"));
        let ends = self.train.additions().end_tokens();
        if let Ok(texts @ [_, ..]) = self.spelled(ends).as_deref() {
            tracing::info!(
                "answers end in {}, which the result's generation_config.json will list as an end token",
                texts.join(" or ")
            );
        }
    }

    fn spelled(&self, ids: &[u32]) -> zero_data::Result<Vec<String>> {
        ids.iter().map(|&id| Ok(format!("{} ({id})", self.encoder.spell(&[id])?.concat()))).collect()
    }

    /// Warns of training files that are no longer what was checked. The samples are still those, or reading them fails.
    pub fn warn_if_changed(&self) {
        for path in self.train.changed_files() {
            tracing::warn!(
                "{} has changed since training began; this run has used the samples as they were, and --resume needs \
                 the file as it was",
                path.display()
            );
        }
    }

    /// Every file on which the samples depend.
    pub fn paths(&self) -> Vec<PathBuf> {
        let Sources { data, eval_data, chat_template, .. } = &self.sources;
        let given = data.iter().chain(eval_data).chain(chat_template);
        given.chain(self.opened().flat_map(Dataset::model_files)).cloned().collect()
    }

    /// What decides the training samples, for [`change`].
    pub fn fingerprints(&self) -> BTreeMap<String, String> {
        let template = self.train.additions().chat_template();
        let template =
            ("--chat-template", template.map(|source| format!("{:016x}", xxh3_64(source.as_bytes()))));
        let flags = self.sources.settings().into_iter().chain([template]);
        let flags = flags.filter_map(|(flag, value)| Some((flag.to_owned(), value?)));
        self.train.fingerprints().clone().into_iter().chain(flags).collect()
    }

    pub fn additions(&self) -> Additions {
        self.train.additions().clone()
    }

    /// Whether version 0.1.0 may have made other tokens or labels from the same files.
    pub fn may_differ_from_release(&self) -> bool {
        !self.train.model_files().is_empty() || self.train.has_masks()
    }
}

/// What differs between two runs' [fingerprints](Data::fingerprints), in words.
///
/// A flag is there only if it was given. A file is left out if the earlier run took no fingerprint of it.
pub fn change(saved: &BTreeMap<String, String>, now: &BTreeMap<String, String>) -> Option<String> {
    let is_compared =
        |name: &&String| saved.contains_key(*name) || name.starts_with("--") && !saved.is_empty();
    let name =
        saved.keys().chain(now.keys()).filter(is_compared).find(|name| saved.get(*name) != now.get(*name))?;
    Some(format!("{name} has changed, so the run would not go on with the same samples"))
}

/// The length to which samples are cut, if `--seq-len` is as `given`.
pub fn seq_len(given: Option<u32>, model: &LlamaConfig, warns: bool) -> usize {
    let positions = model.max_positions();
    let Some(len) = given.map(|len| len as usize) else {
        return positions.clamp(2, LONGEST_DEFAULT_SEQUENCE);
    };
    if len > positions && warns {
        tracing::warn!("--seq-len is {len}, but the model was made for {positions} tokens");
    }
    len
}

fn fraction(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|&share| share > 0.0 && share < 1.0)
        .ok_or("give a share between 0 and 1, such as 0.05")
}

fn column(text: &str) -> Result<(String, String), &'static str> {
    let (field, column) =
        text.split_once('=').ok_or("give a field and its column, as in completion=answer")?;
    Ok((field.trim().to_owned(), column.trim().to_owned()))
}
