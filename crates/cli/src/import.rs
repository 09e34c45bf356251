//! `zero import`: a checkpoint of DeepSpeed's becomes a run that `zero train --resume` continues.

use std::collections::{BTreeSet, HashMap};
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use candle_core::{Device, Tensor};
use zero_candle::compute_dtype;
use zero_models::Llama;
use zero_models::files::{ADAPTER_CONFIG, ADAPTER_WEIGHTS};
use zero_partition::deepspeed::ZeroCheckpoint;
use zero_partition::device::SliceMut;
use zero_partition::{Config, DType, Model, ParamSpec, Source};

use crate::hub;
use crate::status::{bad_input, refuse};
use crate::train::{
    CHECKPOINTS, IMPORTED_ADAPTER, IMPORTED_CONFIG, Imported, ParamGroup, State, holds_a_run,
};

/// What PEFT puts before a module's name.
const PEFT_PREFIX: &str = "base_model.model.";
const LORA_A: &str = ".lora_A.weight";
/// Where the run is put together, inside `--out`.
const PARTIAL: &str = ".import.partial";
/// What an import leaves. The checkpoint comes last, because it makes the folder a run.
const PARTS: [&str; 3] = [IMPORTED_CONFIG, IMPORTED_ADAPTER, CHECKPOINTS];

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
    if holds_a_run(out) {
        refuse!("{} already holds a run; choose another --out", out.display());
    } else if let Some(taken) = PARTS.iter().map(|part| out.join(part)).find(|path| path.exists()) {
        refuse!("{} exists, and would be replaced; move it, or choose another --out", taken.display());
    }
    let saved = ZeroCheckpoint::open(&args.folder)?.rename(our_name)?;

    let is_new = !out.exists();
    let unwritable = || format!("cannot write to {}", out.display());
    drop(fs::remove_dir_all(&staging));
    fs::create_dir_all(&staging).with_context(unwritable).map_err(bad_input)?;
    let imported = stage(args, &saved, &staging).and_then(|flags| {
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
fn stage(args: &Args, saved: &ZeroCheckpoint, folder: &Path) -> Result<String> {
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
    write(&folder.join(IMPORTED_CONFIG), format!("{json:#}\n").as_bytes())?;

    let (model_folder, model_name) = hub::folder(&args.model, args.revision.as_deref())?;
    let llama = Llama::open(model_folder).map_err(bad_input)?;
    let llama = args.revision.as_deref().into_iter().fold(llama, Llama::with_revision);
    let is_lora = saved.params().any(|spec| spec.name().ends_with(LORA_A));
    let settings = adapter_settings(args, saved, is_lora)?;
    let llama = match &settings {
        Some(settings) => {
            let adapter = folder.join(IMPORTED_ADAPTER);
            save_adapter(saved, settings, &adapter)?;
            llama.with_adapter(adapter).with_context(|| settings.display().to_string()).map_err(bad_input)?
        }
        None => llama,
    };
    let mut params = llama.chain(compute_dtype(&config), &Device::Cpu).map_err(bad_input)?.params().to_vec();
    if settings.is_none() {
        params = as_trained(params, saved, is_lora);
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
    let flags = if imported.knows_adapter { String::new() } else { lora_flags(saved) };
    let state = serde_json::to_value(State::imported(&llama, &model_name, imported)?)?;
    // An adapter's base stays in its own files. Any other frozen weights are kept, unless DeepSpeed left them out.
    let held: BTreeSet<_> = saved.params().map(ParamSpec::name).collect();
    let needs_base = is_lora || params.iter().any(|spec| !held.contains(spec.name()));
    let source = needs_base.then_some((model_name.as_str(), &llama as &dyn Source));
    saved.convert(folder.join(CHECKPOINTS), &params, &config, source, state)?;
    Ok(flags)
}

/// A parameter's name without what `torch.compile` and PEFT add. PEFT's unused copies of modules have none.
fn our_name(name: &str) -> Option<String> {
    let name = name.replace("_orig_mod.", "");
    let mut parts: Vec<_> = name.strip_prefix(PEFT_PREFIX).unwrap_or(&name).split('.').collect();
    // Each of these is followed by the adapter's own name.
    let holder = parts.iter().position(|part| ["lora_A", "lora_B", "modules_to_save"].contains(part));
    if let Some(at) = holder.filter(|at| at + 2 < parts.len()) {
        parts.remove(at + 1);
    }
    parts.retain(|part| !["base_layer", "modules_to_save"].contains(part));
    (!parts.contains(&"original_module")).then(|| parts.join("."))
}

/// The model's parameters, with only those trainable that were, and with an adapter's added.
fn as_trained(model: Vec<ParamSpec>, saved: &ZeroCheckpoint, is_lora: bool) -> Vec<ParamSpec> {
    let trained: HashMap<_, _> =
        saved.params().filter(|spec| spec.is_trainable()).map(|spec| (spec.name(), spec)).collect();
    let kept = model.into_iter().filter_map(|spec| match trained.contains_key(spec.name()) {
        true => (!is_lora).then_some(spec),
        false => Some(spec.frozen()),
    });
    let added = saved.params().filter(|spec| is_lora && spec.is_trainable());
    kept.chain(added.map(|spec| spec.clone().with_dtype(DType::F32))).collect()
}

/// The run's `adapter_config.json`, if it has an adapter and the file can be found.
fn adapter_settings(args: &Args, saved: &ZeroCheckpoint, is_lora: bool) -> Result<Option<PathBuf>> {
    let path = args.adapter.clone().unwrap_or_else(|| saved.path().join("..")).join(ADAPTER_CONFIG);
    match &args.adapter {
        Some(_) if !is_lora => refuse!("{} trained no LoRA adapter; drop --adapter", saved.path().display()),
        Some(_) => Ok(Some(path)),
        None => Ok(Some(path).filter(|path| is_lora && path.is_file())),
    }
}

/// Makes `folder` a PEFT adapter. The weights are the checkpoint's, since ZeRO-3 may have left empty ones beside it.
fn save_adapter(saved: &ZeroCheckpoint, settings: &Path, folder: &Path) -> Result<()> {
    let text = fs::read(settings)
        .with_context(|| format!("cannot read {}", settings.display()))
        .map_err(bad_input)?;
    fs::create_dir(folder).with_context(|| format!("cannot create {}", folder.display()))?;
    write(&folder.join(ADAPTER_CONFIG), &text)?;
    let mut tensors = HashMap::new();
    for spec in saved.params().filter(|spec| spec.is_trainable()) {
        let mut values = vec![0f32; spec.numel()];
        saved.fill(spec, 0, SliceMut::new(&mut values))?;
        tensors.insert(
            format!("{PEFT_PREFIX}{}", spec.name()),
            Tensor::from_vec(values, spec.shape(), &Device::Cpu)?,
        );
    }
    let path = folder.join(ADAPTER_WEIGHTS);
    candle_core::safetensors::save(&tensors, &path)
        .with_context(|| format!("cannot write {}", path.display()))?;
    Ok(fs::File::open(path)?.sync_all()?)
}

/// The flags for an adapter whose settings are unknown, as far as its weights show them.
fn lora_flags(saved: &ZeroCheckpoint) -> String {
    tracing::warn!(
        "DeepSpeed does not save LoRA's alpha or dropout; give `zero train` the run's, or its --adapter"
    );
    let modules =
        || saved.params().filter_map(|spec| Some((spec.name().strip_suffix(LORA_A)?, spec.shape().first()?)));
    let targets: BTreeSet<_> = modules().filter_map(|(module, _)| module.rsplit('.').next()).collect();
    let rank = modules().next().map_or(0, |(_, rank)| *rank);
    format!(" --lora {rank} --lora-targets {} --lora-alpha ALPHA", Vec::from_iter(targets).join(","))
}

fn write(path: &Path, contents: &[u8]) -> Result<()> {
    let written = fs::write(path, contents).and_then(|()| fs::File::open(path)?.sync_all());
    written.with_context(|| format!("cannot write {}", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_lose_what_wrappers_add() {
        for (theirs, ours) in [
            ("_orig_mod.model.norm.weight", Some("model.norm.weight")),
            ("base_model.model.a.q_proj.base_layer.bias", Some("a.q_proj.bias")),
            ("base_model.model.a.q_proj.lora_B.mine.weight", Some("a.q_proj.lora_B.weight")),
            ("base_model.model.lm_head.modules_to_save.default.weight", Some("lm_head.weight")),
            ("base_model.model.lm_head.original_module.weight", None),
        ] {
            assert_eq!(our_name(theirs).as_deref(), ours);
        }
    }
}
