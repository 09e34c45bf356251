//! candle's own `BatchNorm`, whose running statistics are declared as such.

use std::path::Path;

use anyhow::Result;
use candle_core::{Module, ModuleT, Tensor, Var};
use candle_nn::VarBuilder;
use zero_candle::layers::Linear;
use zero_partition::testing::{check_model, on_ranks};
use zero_partition::{Checkpoints, Content, Job, Setup};
use zero_pipe::{Pipeline, Split, Stages};

use crate::twins::{Blueprint, CPU, Named, Sample, Unit, assert_close, config, read, uniform, values};

const STATISTICS: [&str; 4] = ["u0.running_mean", "u0.running_var", "u1.running_mean", "u1.running_var"];

fn unit(index: usize, vb: VarBuilder) -> candle_core::Result<Unit> {
    if index == 2 {
        return Ok(Box::new(|x, labels, _| Ok(vec![(&x[0] - &labels[0])?.sqr()?.sum_all()?])));
    }
    let (linear, norm) = (Linear::no_bias(3, 3, vb.pp("fc"))?, candle_nn::batch_norm(3, 1e-2, vb)?);
    Ok(Box::new(move |x, _, training| Ok(vec![norm.forward_t(&linear.forward(&x[0])?, training)?.tanh()?])))
}

const MODEL: Blueprint = Blueprint {
    units: 3,
    build: unit,
    declare: |spec| if spec.name().contains("running") { spec.statistic() } else { spec },
};

fn sample(index: usize) -> Sample {
    Sample { weight: 15, inputs: vec![uniform(index, 5, 3)], labels: vec![uniform(100 + index, 5, 3)] }
}

/// Goes on from the newest checkpoint in `folder` to step `last`. Returns the weights before and after, and the loss
/// of one sample in evaluation.
fn train(
    folder: &Path,
    (ranks, stages): (usize, usize),
    recompute: bool,
    last: u64,
) -> Result<(Named, Named, f64)> {
    let mut results = on_ranks(ranks, |comm| {
        let (config, mut checkpoints) = (config(), Checkpoints::open(&comm, folder)?);
        let newest = checkpoints.newest()?;
        let setup = newest.iter().fold(Setup::new(&comm, &config), Setup::resume).frozen_source("nowhere");
        let stages = Stages::new(stages).split(Split::Even);
        let mut pipeline = Pipeline::new(setup.recompute(recompute), MODEL.chain()?, stages)?;
        let (start, topology) =
            (read(pipeline.partition(), Content::Weights)?, pipeline.partition().topology().clone());
        for _ in pipeline.partition().steps()..last {
            let mine = (topology.data_rank()..4).step_by(topology.data_ranks());
            pipeline.train_batch(&mine.map(|index| sample(index).micro_batch()).collect::<Vec<_>>())?;
        }
        checkpoints.save(pipeline.partition(), Default::default())?;
        checkpoints.wait()?;
        let loss = pipeline.eval_batch(&[sample(9).micro_batch()])?.mean();
        anyhow::Ok((start, read(pipeline.partition(), Content::Weights)?, loss))
    })?;
    Ok(results.remove(0))
}

#[test]
fn all_ranks_take_the_first_ones_statistics_and_a_replay_leaves_no_trace() -> Result<()> {
    for (layout, recompute) in [((1, 1), false), ((1, 1), true), ((2, 1), true), ((4, 2), false)] {
        let (start, end, loss) = train(tempfile::tempdir()?.path(), layout, recompute, 1)?;
        let plain = MODEL.plain(&start)?;
        plain.mean_loss((0..4).step_by(layout.0 / layout.1).map(sample))?;
        for name in STATISTICS {
            assert_close(name, &end[name], &plain.vars[name]);
            assert_ne!(values(&end[name]), values(&start[name]));
        }
        // The mean over ranks, which is this only if they all evaluate with those statistics.
        let want = (&MODEL.plain(&end)?.forward(&sample(9), false)?[0] / 15.0)?;
        assert_close("the loss", &Tensor::new(loss as f32, CPU)?, &want);
    }
    Ok(())
}

#[test]
fn statistics_resume_on_another_layout() -> Result<()> {
    let (unbroken, stopped) = (tempfile::tempdir()?, tempfile::tempdir()?);
    let (_, want, want_loss) = train(unbroken.path(), (2, 1), false, 4)?;
    train(stopped.path(), (2, 1), false, 2)?;
    let (_, got, loss) = train(stopped.path(), (4, 2), true, 4)?;
    want.iter().for_each(|(name, want)| assert_eq!(values(&got[name]), values(want), "{name}"));
    assert_eq!(loss, want_loss);
    Ok(())
}

#[test]
fn the_adapter_keeps_the_contract_with_statistics() -> Result<()> {
    Ok(check_model(|| MODEL.chain(), |index| Ok(sample(index).micro_batch()))?)
}

/// Each unit subtracts a running mean, and then moves it.
const CENTRED: Blueprint = Blueprint {
    build: |index, vb| {
        if index == 2 {
            return unit(index, vb);
        }
        let (linear, mean) =
            (Linear::no_bias(3, 3, vb.pp("fc"))?, Var::from_tensor(&vb.get(3, "running_mean")?)?);
        Ok(Box::new(move |x, _, _| {
            let y = linear.forward(&x[0])?;
            let centred = y.broadcast_sub(&mean.detach().copy()?)?.tanh()?;
            mean.set(&((mean.detach() + y.detach().mean(0)?)? * 0.5)?)?;
            Ok(vec![centred])
        }))
    },
    ..MODEL
};

#[test]
fn a_replay_reads_the_statistics_that_the_first_pass_did() -> Result<()> {
    let run = |recompute| {
        let (comm, config) = (Job::new().join()?, config());
        let mut engine = Setup::new(&comm, &config).recompute(recompute).engine(CENTRED.chain()?)?;
        for _ in 0..2 {
            engine.train_batch(&[0, 1, 2, 3].map(|index| sample(index).micro_batch()))?;
        }
        read(engine.partition(), Content::Weights)
    };
    let (want, got) = (run(false)?, run(true)?);
    want.iter().for_each(|(name, want)| assert_eq!(values(&got[name]), values(want), "{name}"));
    assert_ne!(values(&got["u1.running_mean"]), [0.0; 3]);
    Ok(())
}

#[test]
fn a_statistic_survives_a_gather_before_the_step_and_a_batch_that_overflows() -> Result<()> {
    let (comm, config) = (Job::new().join()?, config());
    let mut engine = Setup::new(&comm, &config).engine(MODEL.chain()?)?;
    let id = engine.partition().find(STATISTICS[0]).unwrap();
    let (_, handle) = engine.forward(&sample(0).micro_batch())?;
    let moved = engine.gathered(&[id])?.get(id).unwrap().to_vec::<f32>()?;
    assert_ne!(moved, [0.0; 3]);
    engine.backward(handle, vec![Some(Tensor::new(1f32, CPU)?)])?;
    engine.step()?;

    let spoilt = Sample { inputs: vec![(uniform(0, 5, 3) * f64::NAN)?], ..sample(0) };
    assert!(engine.train_batch(&[spoilt.micro_batch()])?.1.skipped());
    assert_eq!(values(&read(engine.partition(), Content::Weights)?[STATISTICS[0]]), moved);
    assert!(engine.eval_batch(&[sample(1).micro_batch()])?.mean().is_finite());
    Ok(())
}
