//! Pipelines of a convolutional network on fp32 images, over shared memory.

#[path = "support/conv_pipe.rs"]
mod conv_pipe;

use std::fs;

use anyhow::Result;
use clap::Parser;
use conv_pipe::{example, folder, matches_recording};
use serde_json::Value;
use zero_partition::{Config, DType, Job, Safetensors};

#[test]
fn fp16_trains_on_fp32_images() -> Result<()> {
    [2, 4].into_iter().try_for_each(|ranks| {
        Job::new().threads(ranks, |comm| conv_pipe::fp16_trains_on_fp32_images(&comm)).map(drop)
    })
}

#[test]
fn the_recorded_config_is_the_reported_one() -> Result<()> {
    let path = folder().join("fp16/ds_config.json");
    let mut reported: Value = serde_json::from_slice(&fs::read(&path)?)?;
    reported["fp16"] = serde_json::json!({
        "enabled": true, "fp16_master_weights_and_grads": false, "loss_scale": 0, "loss_scale_window": 500,
        "hysteresis": 2, "min_loss_scale": 1, "initial_scale_power": 15,
    });
    assert_eq!(Config::from_json(reported)?.entries(), Config::read(&path)?.entries());
    Ok(())
}

#[test]
fn overflows_skip_and_rescale_as_recorded() -> Result<()> {
    let reports = Job::new().threads(2, |comm| matches_recording(&comm, "fp16-overflow", "fp32_sums"))?;
    assert!(reports[0].iter().any(|report| report.skipped()) && reports[0] == reports[1]);
    Ok(())
}

#[test]
fn fp32_matches_pytorch_with_and_without_clipping() -> Result<()> {
    ["fp32", "fp32-clip"]
        .into_iter()
        .try_for_each(|case| Job::new().threads(2, |comm| matches_recording(&comm, case, "torch")).map(drop))
}

#[test]
fn the_example_learns_the_digits_in_fp16() -> Result<()> {
    let out = tempfile::tempdir()?;
    let paths = [folder(), folder().join("fp16/ds_config.json"), out.path().to_owned()];
    let [dir, config, to] = paths.each_ref().map(|path| path.to_str().unwrap());
    let args =
        example::Args::parse_from(["conv_pipeline", dir, "--config", config, "--out", to, "--steps", "600"]);
    let train = || Job::new().threads(2, |comm| example::Trainer::new(&comm, &args)?.run(&args));
    train()?;

    let scores: Value = serde_json::from_slice(&fs::read(out.path().join("eval.json"))?)?;
    assert!(scores["accuracy"].as_f64().unwrap() >= 0.96, "{scores}");
    assert_eq!(
        Safetensors::open([out.path().join("final.safetensors")])?.dtype("0.weight"),
        Some(DType::F32)
    );
    assert!(train().unwrap_err().to_string().contains("choose a new --out"));
    assert_eq!(fs::read_to_string(out.path().join("metrics.jsonl"))?.lines().count(), 600);
    Ok(())
}
