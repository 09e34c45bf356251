//! LoRA on a Llama with an optimizer of the program's own: saved on one stage, and resumed on two.

use std::path::Path;

use anyhow::Result;
use candle_core::DType;
use serde_json::json;
use zero_models::{Llama, Lora, Sample, micro_batch};
use zero_partition::{Checkpoints, Config, Device, Job, Optimizer, Setup, StepReport, Update};
use zero_pipe::{Pipeline, ScheduleKind, Split, Stages};

const MODEL: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/reference/tiny-llama/model");

struct Adagrad;

impl Optimizer for Adagrad {
    fn state(&self) -> &[&str] {
        &["sum"]
    }

    fn update(&mut self, _: &Device, updates: Vec<Update<'_>>) -> Result<()> {
        for mut update in updates {
            let (sums, weights) = (update.state.remove(0).typed::<f32>()?, update.master.typed::<f32>()?);
            for (i, gradient) in update.gradient.typed::<f32>()?.iter().enumerate() {
                let gradient = gradient * update.gradient_scale as f32;
                sums[i] += gradient * gradient;
                weights[i] -= update.lr as f32 * gradient / (sums[i].sqrt() + 1e-10);
            }
        }
        Ok(())
    }
}

/// Goes on from the newest checkpoint in `folder` to step `last`, and returns that step's loss and report.
fn train(folder: &Path, stages: usize, last: u64) -> Result<(f64, StepReport)> {
    let llama = Llama::open(MODEL)?.with_lora(&Lora::new(4.try_into()?), 0);
    let config = Config::from_json(json!({
        "train_batch_size": 1, "bf16": {"enabled": true}, "optimizer": {"type": "AdamW", "params": {"lr": 0.01}},
    }))?;
    let results = Job::new().threads(stages, |comm| {
        let (device, mut checkpoints) = (candle_core::Device::Cpu, Checkpoints::open(&comm, folder)?);
        let newest = checkpoints.newest()?;
        let setup = Setup::new(&comm, &config).weights(&llama).optimizer(Adagrad).frozen_source("tiny-llama");
        let stages = Stages::new(stages).split(Split::Parameters).schedule(ScheduleKind::OneFOneB);
        let chain = llama.chain(DType::BF16, &device)?;
        let mut pipeline = Pipeline::new(newest.iter().fold(setup, Setup::resume), chain, stages)?;

        let sample = Sample::new((1..9).collect(), None, llama.config().vocab_size())?;
        let (batches, mut results) = ([micro_batch(&[sample], &device)?], Vec::new());
        for _ in pipeline.partition().steps()..last {
            let (loss, report) = pipeline.train_batch(&batches)?;
            results.push((loss.mean(), report));
        }
        checkpoints.save(pipeline.partition(), json!({"my": "state"}))?;
        checkpoints.wait()?;
        anyhow::Ok(results)
    })?;
    Ok(results[0][results[0].len() - 1])
}

#[test]
fn a_resumed_pipeline_follows_the_unbroken_run() -> Result<()> {
    let (unbroken, resumed) = (tempfile::tempdir()?, tempfile::tempdir()?);
    let (first, _) = train(resumed.path(), 1, 1)?;
    let (loss, report) = train(resumed.path(), 2, 4)?;
    assert!(loss < first && report.step() == 4 && !report.skipped());
    assert_eq!((loss, report), train(unbroken.path(), 1, 4)?);
    Ok(())
}
