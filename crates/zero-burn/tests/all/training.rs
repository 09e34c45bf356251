//! The transformer, on ranks and through stages.

use std::ops::Range;
use std::path::Path;

use anyhow::Result;
use burn::prelude::{Device, Module, Tensor};
use burn::tensor::FloatDType;
use serde_json::json;
use zero_partition::testing::{check_model, on_ranks};
use zero_partition::{Checkpoints, Config, Content, Job, Model, Safetensors, Setup};
use zero_pipe::{Pipeline, Split, Stages};

use crate::plain::{self, AdamW};
use crate::transformer::{Whole, chain, micro_batch, rows};
use crate::{Weights, assert_close, config, numbers, weights};

const BLOCKS: usize = 2;
const SEED: u64 = 7;

#[derive(Debug, PartialEq)]
struct Trace {
    losses: Vec<f32>,
    norms: Vec<f32>,
    weights: Weights,
}

#[derive(Clone)]
struct Run<'a> {
    config: Config,
    dropout: f64,
    steps: Range<usize>,
    /// Where to resume from, if there is a checkpoint, and to save at the end.
    folder: Option<&'a Path>,
}

impl Run<'_> {
    fn new(changes: serde_json::Value) -> Self {
        Self { config: config(changes), dropout: 0.0, steps: 0..3, folder: None }
    }

    fn on(&self, ranks: usize, stages: usize) -> Result<Trace> {
        let mut traces = on_ranks(ranks, |comm| {
            let mut checkpoints = self.folder.map(|folder| Checkpoints::open(&comm, folder)).transpose()?;
            let newest = checkpoints.as_mut().map(Checkpoints::newest).transpose()?.flatten();
            let setup = newest.iter().fold(Setup::new(&comm, &self.config).seed(SEED), Setup::resume);
            let model = chain(zero_burn::compute_dtype(&self.config), BLOCKS, self.dropout)?;
            let mut pipeline = Pipeline::new(setup, model, Stages::new(stages).split(Split::Even))?;
            let topology = pipeline.partition().topology().clone();
            let (mut losses, mut norms) = (Vec::new(), Vec::new());
            for step in self.steps.clone() {
                let mine = (topology.data_rank()..4).step_by(topology.data_ranks());
                let (loss, report) =
                    pipeline.train_batch(&Vec::from_iter(mine.map(|at| micro_batch(step, at))))?;
                losses.push(loss.mean() as f32);
                norms.extend(report.grad_norm().map(|norm| norm as f32));
            }
            if let Some(checkpoints) = &mut checkpoints {
                checkpoints.save(pipeline.partition(), json!({}))?;
                checkpoints.wait()?;
            }
            anyhow::Ok(Trace { losses, norms, weights: weights(pipeline.partition())? })
        })?;
        Ok(traces.remove(0))
    }
}

fn first_weights() -> Result<Whole> {
    let initialiser = chain(FloatDType::F32, BLOCKS, 0.0)?.initialiser(SEED);
    Ok(zero_burn::load(Whole::new(BLOCKS, &Device::flex()), "", &*initialiser)?)
}

/// Plain burn, which takes each global batch in one piece.
fn reference() -> Result<Trace> {
    let (mut model, mut optimizer) = (first_weights()?.train(), AdamW::default());
    let (mut losses, mut norms) = (Vec::new(), Vec::new());
    for step in 0..3 {
        let (tokens, labels) = (0..4).map(|index| rows(step, index)).unzip();
        let loss = model.loss((Tensor::cat(tokens, 0), Tensor::cat(labels, 0)));
        let norm;
        (model, norm) = optimizer.step(model, &loss);
        losses.extend(numbers(loss));
        norms.push(norm);
    }
    Ok(Trace { losses, norms, weights: plain::weights(&model) })
}

/// The two differ in the order of fp32 sums. A step moves a weight by up to 0.01.
fn assert_matches_plain_burn(got: &Trace) -> Result<()> {
    let want = reference()?;
    assert_close("the loss", &got.losses, &want.losses, 1e-5);
    assert_close("the norm", &got.norms, &want.norms, 1e-5);
    assert!(got.weights.keys().eq(want.weights.keys()), "{:?}", got.weights.keys());
    for (name, values) in &got.weights {
        assert_close(name, values, &want.weights[name], 1e-5);
    }
    Ok(())
}

#[test]
fn two_ranks_match_plain_burn() -> Result<()> {
    let config = config(json!({}));
    let mut traces = on_ranks(2, |comm| {
        let mut engine =
            Setup::new(&comm, &config).seed(SEED).engine(chain(FloatDType::F32, BLOCKS, 0.0)?)?;
        let (mut losses, mut norms) = (Vec::new(), Vec::new());
        for step in 0..3 {
            let (loss, report) = engine.train_batch(&[0, 2].map(|at| micro_batch(step, at + comm.rank())))?;
            losses.push(loss.mean() as f32);
            norms.extend(report.grad_norm().map(|norm| norm as f32));
        }
        anyhow::Ok(Trace { losses, norms, weights: weights(engine.partition())? })
    })?;
    assert_matches_plain_burn(&traces.remove(0))
}

#[test]
fn two_stages_match_plain_burn() -> Result<()> {
    assert_matches_plain_burn(&Run::new(json!({})).on(2, 2)?)
}

#[test]
fn frozen_and_unused_weights_stay_and_a_tied_one_is_declared_once() -> Result<()> {
    let (before, after) = (plain::weights(&first_weights()?), Run::new(json!({})).on(2, 1)?.weights);
    let still = |name: &&String| before[*name] == after[*name];
    let still: Vec<_> = after.keys().filter(still).filter(|name| !name.contains("key.bias")).collect();
    assert_eq!(still, ["embed.positions.weight", "head.unused.bias", "head.unused.weight"]);
    assert!(!after.contains_key("head.table"));
    Ok(())
}

#[test]
fn dropout_gives_the_same_bits_on_any_layout() -> Result<()> {
    let run = Run { dropout: 0.3, ..Run::new(json!({})) };
    let want = run.on(1, 1)?;
    assert_ne!(want.losses[0], Run::new(json!({})).on(1, 1)?.losses[0]);
    for (ranks, stages) in [(4, 1), (4, 2), (4, 4)] {
        assert_eq!(run.on(ranks, stages)?, want, "{ranks} ranks in {stages} stages");
    }
    Ok(())
}

#[test]
fn dropout_changes_with_the_step_and_is_off_in_evaluation() -> Result<()> {
    let config = config(json!({"optimizer": {"type": "AdamW", "params": {"lr": 0}}}));
    let mut engine =
        Setup::new(&Job::new().join()?, &config).seed(SEED).engine(chain(FloatDType::F32, BLOCKS, 0.3)?)?;
    let batch = [micro_batch(0, 1)];
    assert_ne!(engine.train_batch(&batch)?.0, engine.train_batch(&batch)?.0);
    let want = numbers(first_weights()?.loss(rows(0, 1)));
    assert_close("the loss", &[engine.eval_batch(&batch)?.mean() as f32], &want, 1e-5);
    Ok(())
}

#[test]
fn a_checkpoint_resumes_on_other_ranks_and_stages() -> Result<()> {
    let (folder, unbroken) = (tempfile::tempdir()?, Run { dropout: 0.3, ..Run::new(json!({})) });
    let part = |steps| Run { steps, folder: Some(folder.path()), ..unbroken.clone() };
    let parts = [part(0..1).on(2, 1)?, part(1..2).on(4, 2)?, part(2..3).on(1, 1)?];
    let want = unbroken.on(2, 1)?;
    assert_eq!(parts.each_ref().map(|part| part.losses[0])[..], want.losses);
    assert_eq!(parts[2].weights, want.weights);
    Ok(())
}

#[test]
fn half_precision_follows_fp32_with_the_same_bits_on_any_layout() -> Result<()> {
    let want = reference()?;
    // A few units in the last place of a loss near 4: bf16 has 8 bits, and fp16 has 11.
    let bf16 = (json!({"bf16": {"enabled": true}}), 0.06);
    for (changes, tolerance) in [bf16, (json!({"fp16": {"enabled": true, "initial_scale_power": 8}}), 0.01)] {
        let run = Run::new(changes);
        let got = run.on(2, 1)?;
        assert_ne!(got.losses, want.losses);
        assert_close("the loss", &got.losses, &want.losses, tolerance);
        assert_close("the norm", &got.norms, &want.norms, 2.0 * tolerance);
        assert_eq!(run.on(2, 2)?, got);
    }
    Ok(())
}

#[test]
fn an_fp16_overflow_skips_the_step() -> Result<()> {
    let run = Run { steps: 0..1, ..Run::new(json!({"fp16": {"enabled": true, "initial_scale_power": 30}})) };
    let (got, untrained) = (run.on(2, 1)?, Run { steps: 0..0, ..run.clone() }.on(1, 1)?);
    assert!(got.losses[0].is_finite() && got.norms.is_empty());
    assert_eq!(got.weights, untrained.weights);
    Ok(())
}

#[test]
fn saved_weights_load_into_a_plain_module() -> Result<()> {
    let (folder, config) = (tempfile::tempdir()?, config(json!({})));
    let path = folder.path().join("model.safetensors");
    let losses = on_ranks(2, |comm| {
        let mut engine = Setup::new(&comm, &config).engine(chain(FloatDType::F32, BLOCKS, 0.3)?)?;
        engine.train_batch(&[micro_batch(0, comm.rank())])?;
        engine.partition().save(&path, Content::Master, |spec| Some(spec.name().to_owned()))?;
        anyhow::Ok(engine.eval_batch(&[micro_batch(1, 0)])?.mean() as f32)
    })?;
    let file = Safetensors::open([&path])?;
    let model = zero_burn::load(Whole::new(BLOCKS, &Device::flex()), "", &file)?;
    assert_close("the loss", &numbers(model.loss(rows(1, 0))), &losses[..1], 1e-5);
    let error = zero_burn::load(Whole::new(BLOCKS + 1, &Device::flex()), "", &file).unwrap_err();
    assert!(error.to_string().contains("loading `blocks.2."), "{error}");
    assert!(matches!(error, zero_burn::Error::Load { name, .. } if name.starts_with("blocks.2.")));
    Ok(())
}

/// Its finite differences also show that a recomputed unit drops the same elements.
#[test]
fn the_contract_holds_under_dropout() -> Result<()> {
    for dtype in [FloatDType::F32, FloatDType::BF16] {
        check_model(|| chain(dtype, 1, 0.3), |index| Ok(micro_batch(0, index)))?;
    }
    Ok(())
}
