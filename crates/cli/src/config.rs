//! `zero config`: what a `ds_config.json` resolves to, and what it ignores.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::Result;
use clap::value_parser;
use serde_json::Value;
use zero_partition::Config;
use zero_partition::config::Notice;

use crate::report;
use crate::settings::Settings;
use crate::status::bad_input;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A DeepSpeed ds_config.json
    file: PathBuf,
    /// The ranks of the job
    #[arg(long, value_name = "N", default_value = "1")]
    ranks: NonZeroUsize,
    /// Pipeline stages [default: the config's, or 1]
    #[arg(long, value_name = "N")]
    stages: Option<NonZeroUsize>,
    /// Resolve it for training a LoRA adapter, which has another automatic rate
    #[arg(long, value_name = "RANK", value_parser = value_parser!(u16).range(1..=4096))]
    lora: Option<u16>,
    /// Print one JSON object, under DeepSpeed's key names
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    settings: Settings,
}

pub fn run(args: &Args) -> Result<()> {
    let (config, data_ranks) =
        args.settings.resolve(Some(&args.file), args.stages, args.lora.is_some(), args.ranks.get())?;
    let in_force = config.to_json(data_ranks).map_err(bad_input)?;
    remark(&config);
    let text = if args.json { as_json(&config, in_force) } else { as_table(&config, &in_force) };
    report::print(&(text + "\n"))
}

/// Logs what a run should say of its config. The keys that have no effect take one line.
pub fn note(config: &Config) {
    let unused: Vec<_> =
        config.notices().iter().filter(|notice| !notice.is_unknown()).map(Notice::key).collect();
    if !unused.is_empty() {
        tracing::info!("config: no effect from {} (`zero config` says why)", unused.join(", "));
    }
    remark(config);
}

/// Logs what the config's author may not have meant.
fn remark(config: &Config) {
    for remark in config.remarks() {
        tracing::info!("config: {remark}");
    }
    for (reason, keys) in unused_keys(config, true) {
        tracing::warn!("config: no effect from {keys} ({reason})");
    }
}

/// The keys that have no effect, a line for each reason: the unknown keys, or else the known ones.
fn unused_keys(config: &Config, unknown: bool) -> impl Iterator<Item = (&str, String)> {
    let mut by_reason = BTreeMap::<_, Vec<_>>::new();
    for notice in config.notices().iter().filter(|notice| notice.is_unknown() == unknown) {
        by_reason.entry(notice.reason()).or_default().push(notice.key());
    }
    by_reason.into_iter().map(|(reason, keys)| (reason, keys.join(", ")))
}

/// The additions start with an underscore, which no key of DeepSpeed's does.
fn as_json(config: &Config, mut in_force: Value) -> String {
    let ignored = config.notices().iter().map(|notice| (notice.key(), notice.reason()));
    in_force["_left_to_the_run"] = config.left_to_the_run().into_iter().collect();
    in_force["_no_effect"] = ignored.collect();
    format!("{in_force:#}")
}

fn as_table(config: &Config, in_force: &Value) -> String {
    let (rows, open) = (leaves(in_force), config.left_to_the_run());
    let width = rows.iter().map(|(key, _)| key.len()).max().unwrap_or(0);
    let mut lines = vec!["In force:".to_owned()];
    for (key, value) in rows {
        lines.push(match open.iter().find(|row| row.0 == key) {
            Some((_, source)) => format!("  {key:width$}  (follows {source})"),
            None => format!("  {key:width$}  {value}"),
        });
    }
    if !config.notices().is_empty() {
        lines.push("\nNo effect:".to_owned());
    }
    let unused = [false, true].into_iter().flat_map(|unknown| unused_keys(config, unknown));
    lines.extend(unused.map(|(reason, keys)| format!("  {keys}\n      {reason}")));
    lines.join("\n")
}

/// Every value in `section` and the sections inside it, with its dotted path.
fn leaves(section: &Value) -> Vec<(String, &Value)> {
    let mut all = Vec::new();
    for (name, value) in section.as_object().into_iter().flatten() {
        if value.is_object() {
            all.extend(leaves(value).into_iter().map(|(path, leaf)| (format!("{name}.{path}"), leaf)));
        } else {
            all.push((name.clone(), value));
        }
    }
    all
}
