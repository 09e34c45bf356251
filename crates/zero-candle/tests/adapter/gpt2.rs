//! The example's GPT-2, against what transformers and PEFT give for a tiny random one.

#[allow(dead_code, reason = "its `main` only reads the arguments")]
#[path = "../../examples/gpt2/main.rs"]
mod example;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use example::model::{self, Gpt2, micro_batch};
use serde_json::json;
use zero_candle::{Chain, compute_dtype};
use zero_partition::testing::on_ranks;
use zero_partition::{Comm, Config, Job, Setup, Trainer};
use zero_pipe::{Pipeline, Stages};

#[derive(serde::Deserialize)]
struct Answers {
    rows: Vec<Vec<u32>>,
    loss: f64,
    grad_norm: f64,
    most_new_tokens: usize,
    prompts: Vec<Vec<u32>>,
    generated: Vec<Vec<u32>>,
}

fn folder() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/reference/gpt2")
}

fn answers() -> Result<Answers> {
    Ok(serde_json::from_slice(&fs::read(folder().join("results.json"))?)?)
}

fn config(precision: &str) -> Result<Config> {
    Ok(Config::from_json(json!({
        "train_batch_size": 4,
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": precision == "bf16"},
        "fp16": {"enabled": precision == "fp16", "initial_scale_power": 10},
        "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0},
        "optimizer": {"type": "AdamW", "params": {"lr": 0.01}},
    }))?)
}

fn trainer(comm: &Comm, precision: &str, stages: usize) -> Result<Box<dyn Trainer<Model = Chain>>> {
    let (config, weights) = (config(precision)?, model::weights(&folder())?);
    let (setup, chain) =
        (Setup::new(comm, &config).weights(&weights), Gpt2::read(&folder())?.chain(compute_dtype(&config))?);
    Ok(match stages {
        1 => Box::new(setup.engine(chain)?),
        _ => Box::new(Pipeline::new(setup, chain, Stages::new(stages))?),
    })
}

/// The loss and the gradient's norm.
fn step(trainer: &mut dyn Trainer<Model = Chain>, rows: &[Vec<u32>]) -> Result<[f64; 2]> {
    let topology = trainer.partition().topology();
    let mine = rows.chunks(1).skip(topology.data_rank()).step_by(topology.data_ranks());
    let (loss, report) = trainer.train_batch(&mine.map(micro_batch).collect::<Result<Vec<_>, _>>()?)?;
    Ok([loss.mean(), report.grad_norm().unwrap_or(f64::NAN)])
}

#[test]
fn the_first_step_is_transformers_and_the_loss_falls() -> Result<()> {
    let want = answers()?;
    for (precision, ranks, stages, tolerance) in
        [("fp32", 2, 1, 2e-5), ("bf16", 2, 1, 1e-2), ("fp16", 4, 2, 1e-2)]
    {
        let steps = on_ranks(ranks, |comm| {
            let mut trainer = trainer(&comm, precision, stages)?;
            (0..4).map(|_| step(&mut *trainer, &want.rows)).collect::<Result<Vec<_>>>()
        })?
        .remove(0);
        for (got, want) in steps[0].iter().zip([want.loss, want.grad_norm]) {
            assert!((got / want - 1.0).abs() < tolerance, "{precision}: {got}, and not {want}");
        }
        assert!(steps[3][0] < steps[0][0] - 0.05, "{precision}: {steps:?}");
    }
    Ok(())
}

#[test]
fn ranks_that_finish_at_different_times_generate_transformers_tokens_and_train_on() -> Result<()> {
    let (want, gpt2) = (answers()?, Gpt2::read(&folder())?);
    assert!(want.generated.iter().any(|tokens| tokens.len() != want.generated[0].len()));
    for stages in [1, 2] {
        on_ranks(want.prompts.len(), |comm| {
            let mut trainer = trainer(&comm, "fp32", stages)?;
            let prompt = &want.prompts[comm.rank()];
            let tokens =
                gpt2.generate(&mut trainer.engine_mut().keep_gathered()?, prompt, want.most_new_tokens)?;
            assert_eq!(tokens, want.generated[comm.rank()]);
            assert!((step(&mut *trainer, &want.rows)?[0] / want.loss - 1.0).abs() < 2e-5);
            anyhow::Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn it_passes_the_first_step_check() -> Result<()> {
    let (comm, weights, batch) =
        (Job::new().join()?, model::weights(&folder())?, micro_batch(&answers()?.rows[..1])?);
    for config in [config("bf16")?, config("fp16")?] {
        let chain = Gpt2::read(&folder())?.chain(compute_dtype(&config))?;
        Setup::new(&comm, &config).weights(&weights).check_backward(chain, &batch)?;
    }
    Ok(())
}

/// A copy of the model, with a tokenizer whose words are its ids.
fn copy_with_tokenizer() -> Result<tempfile::TempDir> {
    let copy = tempfile::tempdir()?;
    for file in fs::read_dir(folder())? {
        let file = file?;
        fs::copy(file.path(), copy.path().join(file.file_name()))?;
    }
    let vocabulary: serde_json::Map<_, _> = (0..37).map(|id| (id.to_string(), json!(id))).collect();
    let tokenizer = json!({
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "1"},
        "pre_tokenizer": {"type": "WhitespaceSplit"},
    });
    fs::write(copy.path().join("tokenizer.json"), tokenizer.to_string())?;
    Ok(copy)
}

#[test]
fn the_example_trains_and_generates_in_both_half_dtypes() -> Result<()> {
    let copy = copy_with_tokenizer()?;
    let text = copy.path().join("text");
    fs::write(&text, answers()?.rows.concat().iter().map(|id| format!("{id} ")).collect::<String>())?;
    let arguments = [copy.path().display().to_string(), text.display().to_string(), "--pipeline".into()];
    let (sharded, pipelined) = (example::run(&arguments[..2])?, example::run(&arguments)?);
    for (losses, tokens) in sharded.iter().chain(&pipelined) {
        assert!((losses[0] / pipelined[0].0[0] - 1.0).abs() < 1e-2, "{losses:?}");
        assert!(losses[losses.len() - 1] < losses[0] - 0.05, "{losses:?}");
        // It stops at the limit, or at the model's end token.
        assert!(tokens.len() == 24 || tokens.last() == Some(&13), "{tokens:?}");
    }
    Ok(())
}

#[test]
fn settings_that_the_example_does_not_follow_are_refused() -> Result<()> {
    let copy = copy_with_tokenizer()?;
    fs::write(copy.path().join("adapter_config.json"), r#"{"r": 8, "lora_alpha": 8}"#)?;
    let text = model::weights(copy.path()).err().unwrap().to_string();
    assert!(text.contains("`lora_alpha`: 8, but this example is written for 16"), "{text}");
    fs::write(copy.path().join("config.json"), r#"{"activation_function": "relu"}"#)?;
    let text = Gpt2::read(copy.path()).err().unwrap().to_string();
    assert!(text.contains("`activation_function`"), "{text}");
    Ok(())
}
