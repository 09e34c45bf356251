//! The plan as JSON, or as tables.

use anyhow::Result;
use indicatif::HumanCount;
use serde_json::json;
use zero_partition::DType;

use super::args::Args;
use super::workload::Workload;

pub fn report(args: &Args, workload: &Workload) -> Result<String> {
    let planner = workload.planner(args)?;
    let (plan, model, seq_len) = (planner.plan()?, args.model.display().to_string(), workload.seq_len);
    let dtype = workload.config.half_dtype().unwrap_or(DType::F32).to_string();
    let mut json = plan.to_json();
    (json["model"], json["dtype"], json["seq_len"]) = (json!(model), json!(dtype), json!(seq_len));

    let mut verdict = String::new();
    if let Some(gib) = args.gpu_memory {
        let bytes = (gib * f64::from(1 << 30)) as u64;
        let fits = plan.peak_bytes() <= bytes;
        let remedy = if fits { None } else { planner.remedy(bytes)? };
        verdict = match &remedy {
            _ if fits => format!("It fits in {gib} GiB.\n"),
            Some(remedy) => {
                format!("It does not fit in {gib} GiB. The cheapest change that would:\n{remedy}")
            }
            None => format!("It does not fit in {gib} GiB, even with every saving and many more GPUs.\n"),
        };
        let remedy =
            remedy.map(|it| json!({"flags": it.flags(), "config": it.config(), "plan": it.plan().to_json()}));
        (json["fits"], json["remedy"]) = (json!(fits), json!(remedy));
    }
    if args.json {
        return Ok(format!("{json:#}\n"));
    }
    let [trainable, all] =
        ["trainable_parameters", "parameters"].map(|key| HumanCount(json[key].as_u64().unwrap_or(0)));
    Ok(format!(
        "{model} in {dtype}: {trainable} of {all} parameters train\n\
         ranks: {}, ZeRO stage: {}, micro-batch: {} x {seq_len} tokens, accumulation: {}\n\n{plan}{verdict}",
        args.ranks, json["zero_stage"], json["micro_batch"], json["accumulation"],
    ))
}
