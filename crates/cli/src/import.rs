//! `zero import`: a checkpoint of DeepSpeed's becomes a run that `zero train --resume` continues.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use candle_core::Device;
use zero_candle::compute_dtype;
use zero_models::files::ADAPTER_CONFIG;
use zero_models::{Import, Llama};
use zero_partition::{Config, Model, ParamSpec, Source};
use zero_run::RunFolder;

use crate::hub;
use crate::state::{IMPORTED_ADAPTER, IMPORTED_CONFIG, Imported, ParamGroup, State};
use crate::status::{bad_input, refuse};

/// Where the run is put together, inside `--out`.
const PARTIAL: &str = ".import.partial";
/// What an import leaves. The checkpoint comes last, because it makes the folder a run.
const PARTS: [&str; 3] = [IMPORTED_CONFIG, IMPORTED_ADAPTER, RunFolder::CHECKPOINTS];

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A ZeRO checkpoint: a tag's folder, the folder with `latest`, or a Trainer's checkpoint-N
    #[arg(value_name = "DEEPSPEED_FOLDER")]
    folder: PathBuf,
    /// The model that the run started from: a folder, or a name on the Hub
    #[arg(long, value_name = "HUB_ID|DIR")]
    model: PathBuf,
    /// The branch, tag or commit of a model on the Hub [default: main]
    #[arg(long, value_name = "NAME")]
    revision: Option<String>,
    /// The new run's folder, for `zero train --out DIR --resume`
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// The run's ds_config.json [default: the copy in the checkpoint]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// A folder with a LoRA run's adapter_config.json [default: the checkpoint's, as Trainer saves it]
    #[arg(long, value_name = "DIR")]
    adapter: Option<PathBuf>,
}

pub fn run(args: &Args) -> Result<()> {
    let (out, staging) = (&args.out, args.out.join(PARTIAL));
    if RunFolder::holds_a_run(out) {
        refuse!("{} already holds a run; choose another --out", out.display());
    } else if let Some(taken) = PARTS.iter().map(|part| out.join(part)).find(|path| path.exists()) {
        refuse!("{} exists, and would be replaced; move it, or choose another --out", taken.display());
    }
    let import = Import::open(&args.folder)?;
    let saved = import.checkpoint();

    let is_new = !out.exists();
    let unwritable = || format!("cannot write to {}", out.display());
    drop(fs::remove_dir_all(&staging));
    fs::create_dir_all(&staging).with_context(unwritable).map_err(bad_input)?;
    let imported = stage(args, &import, &staging).and_then(|flags| {
        zero_partition::sync_tree(&staging).with_context(unwritable)?;
        let mut made = PARTS.iter().filter(|part| staging.join(part).exists());
        made.try_for_each(|part| fs::rename(staging.join(part), out.join(part))).with_context(unwritable)?;
        zero_partition::sync_folder(out).with_context(unwritable)?;
        Ok(flags)
    });
    drop(fs::remove_dir_all(&staging));
    let flags = imported.inspect_err(|_| drop(is_new.then(|| fs::remove_dir(out))))?;
    tracing::info!(
        "imported step {} of {} rank(s) from {}",
        saved.steps(),
        saved.ranks(),
        saved.path().display()
    );
    tracing::info!(
        "go on with `zero train --resume{flags}`, this --model and --out, and the run's --data and --steps"
    );
    Ok(())
}

/// Writes the run into `folder`, and returns the flags that only its user can give it.
fn stage(args: &Args, import: &Import, folder: &Path) -> Result<String> {
    let (saved, is_lora) = (import.checkpoint(), import.has_adapter());
    let mut json = saved.ds_config(args.config.as_deref()).map_err(|error| match &args.config {
        Some(path) => bad_input(anyhow::Error::from(error).context(path.display().to_string())),
        None => bad_input(
            anyhow::Error::from(error).context("the run's config needs a change, in a copy for --config"),
        ),
    })?;
    let config = Config::from_json(json.clone())?;
    let batch = config.batch(saved.data_ranks(&config)).map_err(bad_input)?;
    // The checkpoint remembers it, and --micro-batch may then change it.
    json["train_micro_batch_size_per_gpu"] = "auto".into();
    let path = folder.join(IMPORTED_CONFIG);
    fs::write(&path, format!("{json:#}\n")).with_context(|| format!("cannot write {}", path.display()))?;

    let (model_folder, model_name) = hub::folder(&args.model, args.revision.as_deref())?;
    let llama = Llama::open(model_folder).map_err(bad_input)?;
    let llama = args.revision.as_deref().into_iter().fold(llama, Llama::with_revision);
    let settings = adapter_settings(args, saved.path(), is_lora)?;
    let llama = match &settings {
        Some(settings) => {
            let adapter = folder.join(IMPORTED_ADAPTER);
            let text = fs::read(settings).with_context(|| format!("cannot read {}", settings.display()));
            import.save_adapter(&text.map_err(bad_input)?, &adapter)?;
            llama.with_adapter(adapter).with_context(|| settings.display().to_string()).map_err(bad_input)?
        }
        None => llama,
    };
    let mut params = llama.chain(compute_dtype(&config), &Device::Cpu).map_err(bad_input)?.params().to_vec();
    if settings.is_none() {
        params = import.as_trained(params);
    }

    let groups = saved.groups(&config).into_iter();
    let imported = Imported {
        global_batch: batch.global(),
        micro_batch: batch.micro(),
        skipped: saved.skipped_steps(),
        knows_adapter: settings.is_some() || !is_lora,
        groups: groups
            .map(|group| ParamGroup { params: group.params, lr: group.lr, weight_decay: group.weight_decay })
            .collect(),
    };
    let flags = if imported.knows_adapter { String::new() } else { lora_flags(import) };
    let state = serde_json::to_value(State::imported(&llama, &model_name, imported)?)?;
    // An adapter's base stays in its own files. Any other frozen weights are kept, unless DeepSpeed left them out.
    let held: HashSet<_> = saved.params().map(ParamSpec::name).collect();
    let needs_base = is_lora || params.iter().any(|spec| !held.contains(spec.name()));
    let source = needs_base.then_some((model_name.as_str(), &llama as &dyn Source));
    saved.convert(folder.join(RunFolder::CHECKPOINTS), &params, &config, source, state)?;
    Ok(flags)
}

/// The run's `adapter_config.json`, if it has an adapter and the file can be found.
fn adapter_settings(args: &Args, saved: &Path, is_lora: bool) -> Result<Option<PathBuf>> {
    let path = args.adapter.clone().unwrap_or_else(|| saved.join("..")).join(ADAPTER_CONFIG);
    match &args.adapter {
        Some(_) if !is_lora => refuse!("{} trained no LoRA adapter; drop --adapter", saved.display()),
        Some(_) => Ok(Some(path)),
        None => Ok(Some(path).filter(|path| is_lora && path.is_file())),
    }
}

/// The flags for an adapter whose settings are unknown, as far as its weights show them.
fn lora_flags(import: &Import) -> String {
    tracing::warn!(
        "DeepSpeed does not save LoRA's alpha or dropout; give `zero train` the run's, or its --adapter"
    );
    let (rank, targets) = import.adapter_shape();
    format!(" --lora {rank} --lora-targets {} --lora-alpha ALPHA", targets.join(","))
}
