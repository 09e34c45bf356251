//! How far a run had come, and the settings that its state shows.

use std::fs::File;
use std::io::BufReader;
use std::path::Path;

use serde_json::{Value, json};
use zero_device::DType;

use super::archive::Archive;
use super::folder::Tag;
use super::layout::Shard;
use super::pickle::Object;
use crate::error::Result;
use crate::scaler::{MOST_STEPS, ScalerState};

#[derive(Debug)]
pub(super) struct Progress {
    pub(super) ranks: usize,
    pub(super) steps: u64,
    pub(super) skipped: u64,
    /// The schedule's position.
    pub(super) updates: u64,
    /// The updates that the optimizer has counted. Older versions make one when they start.
    pub(super) count: u64,
    pub(super) samples: Option<u64>,
    pub(super) scaler: Option<ScalerState>,
    /// The optimizer's `param_groups`, whose `params` are numbers of flat groups. An elastic checkpoint has none.
    pub(super) groups: Vec<Value>,
    pub(super) has_scheduler: bool,
    /// The run's config, unless DeepSpeed was given its path.
    pub(super) ds_config: Option<Value>,
    /// The keys of a config that can be told from the state alone.
    pub(super) implied: Value,
}

impl Progress {
    pub(super) fn read(tag: &Tag, model: &Archive, first: &Shard<'_>) -> Result<Self> {
        let count = |key| model.root().get(key)?.count::<u64>();
        let steps =
            model.expect(count("global_steps").filter(|&steps| steps < MOST_STEPS), "`global_steps`")?;
        let skipped = count("skipped_steps").unwrap_or(0).min(steps);
        let scheduler = model.root().get("lr_scheduler");
        let position = scheduler.and_then(|scheduler| match scheduler.get("last_batch_iteration") {
            Some(last) => last.int()?.checked_add(1)?.try_into().ok(),
            None => scheduler.get("last_epoch")?.count(),
        });
        let scaler = first.zero.get("loss_scaler");
        let dynamic = scaler.filter(|scaler| scaler.get("cur_iter").is_some());
        let groups = first.base.get("param_groups").map_or(Some(Value::Null), Object::to_json);
        Ok(Self {
            ranks: first.ranks()?,
            steps,
            skipped,
            updates: position.unwrap_or(steps - skipped),
            count: first.count().unwrap_or(steps - skipped),
            samples: count("global_samples"),
            scaler: dynamic.map(|scaler| model.expect(scaler_state(scaler), "loss scale")).transpose()?,
            groups: model.expect(groups, "`param_groups`")?.as_array().cloned().unwrap_or_default(),
            has_scheduler: scheduler.is_some(),
            ds_config: model.root().get("ds_config").and_then(Object::to_json).filter(Value::is_object),
            implied: implied(tag, model, first),
        })
    }
}

fn scaler_state(scaler: Object<'_>) -> Option<ScalerState> {
    let since = scaler.get("cur_iter")?.int()?.checked_sub(scaler.get("last_overflow_iter")?.int()?)?;
    let state = ScalerState {
        scale: scaler.get("cur_scale")?.number()?,
        hysteresis_left: scaler.get("cur_hysteresis")?.count().unwrap_or(0),
        clean_steps: u64::try_from(since).ok()?.checked_sub(1)?,
    };
    state.is_valid().then_some(state)
}

fn implied(tag: &Tag, model: &Archive, first: &Shard<'_>) -> Value {
    let of_scaler = |key| first.zero.get("loss_scaler")?.get(key)?.to_json();
    let is_dynamic = of_scaler("cur_iter").is_some();
    let mut tensors = model.root().get("module").into_iter().flat_map(Object::named);
    let is_fp16 = is_dynamic
        || tensors.any(|(_, tensor)| model.tensor(tensor).is_some_and(|(span, _)| span.dtype == DType::F16));
    let stage = first.zero.get("zero_stage").and_then(|stage| stage.unwrapped().int());
    let mut keys = json!({
        "gradient_clipping": first.zero.get("clip_grad").and_then(Object::number),
        "zero_optimization": {"stage": if first.is_stage_3 { 3 } else { stage.unwrap_or(1) }},
    });
    if tag.is_bf16 {
        keys["bf16"] = json!({"enabled": true});
    } else if is_fp16 {
        keys["fp16"] = json!({
            "enabled": true,
            "loss_scale": of_scaler("cur_scale").filter(|_| !is_dynamic),
            "loss_scale_window": of_scaler("scale_window"),
            "min_loss_scale": of_scaler("min_scale"),
            "hysteresis": of_scaler("delayed_shift"),
            "consecutive_hysteresis": of_scaler("consecutive_hysteresis"),
        });
    }
    keys
}

/// The `scheduler` section for the schedule that Hugging Face's Trainer made, if `folder` is one of its checkpoints.
/// It is null for a constant rate.
pub(super) fn trainer_scheduler(folder: &Path) -> Option<Value> {
    let arguments = Archive::open(&folder.join("training_args.bin")).ok()?;
    let number = |key| arguments.root().get(key)?.number().filter(|number| *number > 0.0);
    let name = arguments.root().get("lr_scheduler_type")?.unwrapped().text()?.to_ascii_lowercase();
    let state = File::open(folder.join("trainer_state.json")).ok()?;
    let total = serde_json::from_reader::<_, TrainerState>(BufReader::new(state)).ok()?.max_steps;
    // Version 5 takes a share in `warmup_steps`, and version 4 in `warmup_ratio`.
    let warmup = match (number("warmup_steps"), number("warmup_ratio")) {
        (Some(steps @ 1.0..), _) => steps,
        (share, ratio) => (share.or(ratio).unwrap_or(0.0) * total as f64).ceil(),
    } as u64;
    Some(match &*name {
        "constant" => Value::Null,
        "constant_with_warmup" => json!({"type": name, "params": {"warmup_num_steps": warmup}}),
        "linear" | "cosine" => {
            json!({"type": name, "params": {"warmup_num_steps": warmup, "total_num_steps": total}})
        }
        _ => return None,
    })
}

#[derive(serde::Deserialize)]
struct TrainerState {
    max_steps: u64,
}
