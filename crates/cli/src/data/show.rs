//! `zero data`: samples as they will train, and counts over all of them.

use std::path::PathBuf;

use anyhow::Result;
use clap::value_parser;
use indicatif::HumanCount;
use serde_json::{Value, json};
use zero_data::{Counts, Dataset};
use zero_models::LlamaConfig;

use super::sources::{Sources, seq_len};
use crate::hub::{self, Part};
use crate::report;
use crate::status::bad_input;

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

pub fn run(args: &Args) -> Result<()> {
    args.sources.check()?;
    let folder = hub::folder_with(Part::Tokenizer, &args.model, args.revision.as_deref())?;
    let model = LlamaConfig::read(&folder).map_err(bad_input)?;
    let seq_len = seq_len(args.seq_len, &model, true);
    let data = args.sources.open(&folder, model.vocab_size(), seq_len)?;
    data.warn();

    let shown = (0..args.show.min(data.train.len())).map(|index| data.train.sample(index).map_err(bad_input));
    let shown: Vec<_> = shown.collect::<Result<_>>()?;
    let count = |data: &Dataset| data.counts().map_err(bad_input);
    let (counts, held_out) = (count(&data.train)?, data.eval.as_ref().map(count).transpose()?);
    let text = if args.json {
        let shown = shown.iter().map(|sample| {
            let text = data.encoder.show(sample);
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
            let text = printable(&data.encoder.show(sample));
            format!("sample {}: {tokens} tokens, {learned} «learned»{cut}\n{text}\n\n", at + 1)
        });
        let totals = [line(&counts, "training", seq_len)].into_iter();
        samples.chain(totals).chain(held_out.map(|counts| line(&counts, "evaluation", seq_len))).collect()
    };
    report::print(&text)
}

fn line(counts: &Counts, purpose: &str, seq_len: usize) -> String {
    let [samples, tokens, learned, longest, cut, empty] = [
        counts.samples,
        counts.tokens,
        counts.learned_tokens,
        counts.longest,
        counts.cut,
        counts.nothing_to_learn,
    ]
    .map(HumanCount);
    format!(
        "{purpose}: {samples} samples, {tokens} tokens, {learned} learned; the longest has {longest}, {cut} cut to \
         {seq_len}, {empty} with nothing to learn\n"
    )
}

/// Escapes the characters that a terminal would obey.
fn printable(text: &str) -> String {
    let is_command = |one: char| one.is_control() && !matches!(one, '\n' | '\t');
    text.chars()
        .map(|one| if is_command(one) { one.escape_default().to_string() } else { one.into() })
        .collect()
}
