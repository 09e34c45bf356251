//! `zero data`: samples as they will train, and counts over all of them.

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::value_parser;
use indicatif::HumanCount;
use rayon::prelude::*;
use serde::Serialize;
use serde_json::{Value, json};
use zero_data::{Dataset, Encoder, IGNORED_LABEL, Sample};
use zero_models::LlamaConfig;

use super::Sources;
use crate::hub::{self, Repository};
use crate::status::bad_input;
use crate::train;

#[derive(clap::Args)]
pub struct Args {
    /// A folder with a Hugging Face model, or a model's name on the Hub
    #[arg(long, value_name = "HUB_ID|DIR")]
    model: PathBuf,
    /// The branch, tag or commit of a model on the Hub [default: main]
    #[arg(long, value_name = "NAME")]
    revision: Option<String>,
    #[command(flatten)]
    sources: Sources,
    /// Cut longer samples to this many tokens [default: the model's limit, at most 2048]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(2..))]
    seq_len: Option<u32>,
    /// Show this many samples from the start
    #[arg(long, value_name = "N", default_value_t = 3)]
    show: usize,
    /// Print one JSON object, with the shown samples' ids and labels
    #[arg(long)]
    json: bool,
}

/// Of samples as they train, after any cut.
#[derive(Default, Serialize)]
struct Counts {
    samples: u64,
    tokens: u64,
    learned_tokens: u64,
    longest: u64,
    cut: u64,
    nothing_to_learn: u64,
}

pub fn run(args: &Args) -> Result<()> {
    args.sources.check()?;
    let folder = match hub::id_of(&args.model, args.revision.as_deref())? {
        Some(id) => Repository::new(&id).fetch_tokenizer(args.revision.as_deref().unwrap_or("main"))?,
        None => args.model.clone(),
    };
    let model = LlamaConfig::read(&folder).map_err(bad_input)?;
    let seq_len = train::seq_len(args.seq_len, &model, true)?;
    let data = args.sources.open(&folder, model.vocab_size(), seq_len)?;
    data.warn();

    let shown = (0..args.show.min(data.train.len())).map(|index| data.train.sample(index).map_err(bad_input));
    let shown: Vec<_> = shown.collect::<Result<_>>()?;
    let (counts, held_out) = (Counts::of(&data.train)?, data.eval.as_ref().map(Counts::of).transpose()?);
    let text = if args.json {
        let shown = shown.iter().map(|sample| {
            let text = marked(sample, &data.encoder);
            json!({"input_ids": sample.ids(), "labels": sample.labels(), "cut": sample.is_cut(), "text": text})
        });
        let mut all = json!(counts);
        all["seq_len"] = seq_len.into();
        all["eval"] = json!(held_out);
        all["added_end_tokens"] = data.train.additions().end_tokens().into();
        all["warnings"] = data.warnings().cloned().collect();
        all["shown"] = shown.collect::<Value>();
        format!("{all}\n")
    } else {
        let samples = shown.iter().enumerate().map(|(at, sample)| {
            let (tokens, learned) = (sample.ids().len(), sample.predictions());
            let cut = if sample.is_cut() { ", cut" } else { "" };
            let text = printable(&marked(sample, &data.encoder));
            format!("sample {}: {tokens} tokens, {learned} «learned»{cut}\n{text}\n\n", at + 1)
        });
        let totals = [counts.line("training", seq_len)].into_iter();
        samples.chain(totals).chain(held_out.map(|counts| counts.line("evaluation", seq_len))).collect()
    };
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written.context("cannot print the samples"),
    }
}

impl Counts {
    fn of(data: &Dataset) -> Result<Self> {
        let one = |sample: Sample| Self {
            samples: 1,
            tokens: sample.ids().len() as u64,
            learned_tokens: sample.predictions() as u64,
            longest: sample.ids().len() as u64,
            cut: sample.is_cut().into(),
            nothing_to_learn: (sample.predictions() == 0).into(),
        };
        let sum = |left: Self, right: Self| {
            Ok(Self {
                samples: left.samples + right.samples,
                tokens: left.tokens + right.tokens,
                learned_tokens: left.learned_tokens + right.learned_tokens,
                longest: left.longest.max(right.longest),
                cut: left.cut + right.cut,
                nothing_to_learn: left.nothing_to_learn + right.nothing_to_learn,
            })
        };
        let each = (0..data.len()).into_par_iter().map(|index| data.sample(index).map(one));
        each.try_reduce(Self::default, sum).map_err(bad_input)
    }

    fn line(&self, purpose: &str, seq_len: usize) -> String {
        let [samples, tokens, learned, longest, cut, empty] =
            [self.samples, self.tokens, self.learned_tokens, self.longest, self.cut, self.nothing_to_learn]
                .map(HumanCount);
        format!(
            "{purpose}: {samples} samples, {tokens} tokens, {learned} learned; the longest has {longest}, {cut} cut to \
             {seq_len}, {empty} with nothing to learn\n"
        )
    }
}

/// The sample's text with the predicted tokens in «», or its ids if the model has no tokenizer.
fn marked(sample: &Sample, encoder: &Encoder) -> String {
    let ids = || sample.ids().iter().map(|id| format!("<{id}>")).collect();
    let texts = encoder.spell(sample.ids()).unwrap_or_else(|_| ids());
    let is_learned = sample.labels().iter().enumerate().map(|(at, &label)| at > 0 && label != IGNORED_LABEL);
    let tokens: Vec<_> = texts.iter().zip(is_learned).collect();
    let runs = tokens.chunk_by(|left, right| left.1 == right.1).map(|run| {
        let text: String = run.iter().map(|token| token.0.as_str()).collect();
        if run[0].1 { format!("«{text}»") } else { text }
    });
    runs.collect()
}

/// Escapes the characters that a terminal would obey.
fn printable(text: &str) -> String {
    let is_command = |one: char| one.is_control() && !matches!(one, '\n' | '\t');
    text.chars()
        .map(|one| if is_command(one) { one.escape_default().to_string() } else { one.into() })
        .collect()
}
