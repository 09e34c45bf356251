//! Pipelines at work. The toy model itself checks that integers and flags reach every unit unchanged.

use std::path::Path;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use anyhow::Result;
use serde_json::{Value, json};
use zero_partition::*;
use zero_pipe::ScheduleKind::{GPipe, Interleaved, OneFOneB, ZeroBubble, ZeroBubbleV};
use zero_pipe::{Pipeline, Split, Stages};

use crate::toy::{Toy, config, masters, micro_batch, share, tensor};
use crate::{field, recorded};

fn job() -> Job {
    Job::new().timeout(Duration::from_secs(60))
}

pub fn fp16(power: u32) -> Value {
    json!({"fp16": {"enabled": true, "initial_scale_power": power, "hysteresis": 1}})
}

pub type Trace = (Vec<(Loss, (Loss, StepReport))>, Vec<f32>);

/// Evaluates and trains in turn. The later batches have fewer micro-batches than there are stages or ranks.
pub fn run(mut trainer: impl Trainer<Model = Toy>, steps_apart: bool) -> Result<Trace> {
    let (topology, mut reports) = (trainer.partition().topology().clone(), Vec::new());
    for (step, count) in [12, 12, 7, 1].into_iter().enumerate() {
        let evaluated = trainer.eval_batch(&share(&topology, 9, count + 1))?;
        let batches = share(&topology, step, count);
        let trained = match steps_apart && step % 2 == 0 {
            true => (trainer.backward_batch(&batches)?, trainer.step()?),
            false => trainer.train_batch(&batches)?,
        };
        reports.push((evaluated, trained));
    }
    Ok((reports, masters(trainer.partition())?))
}

fn trace(ranks: usize, stages: Option<&Stages>, changes: &Value, evicts_under_tape: bool) -> Result<Trace> {
    let config = config(changes.clone());
    let mut traces = job().threads(ranks, |comm| {
        let mut toy = Toy::tangled();
        toy.evicts_under_tape = evicts_under_tape;
        match stages {
            Some(stages) => run(Pipeline::new(Setup::new(&comm, &config), toy, stages.clone())?, true),
            None => run(Setup::new(&comm, &config).engine(toy)?, ranks > 1),
        }
    })?;
    assert!(traces.iter().all(|trace| trace.0 == traces[0].0), "every rank learns the loss");
    Ok(traces.remove(0))
}

#[test]
fn any_split_and_schedule_give_the_bits_of_one_stage() -> Result<()> {
    for changes in [fp16(8), json!({"zero_optimization": {"max_reuse_distance": 1e9}})] {
        let want = trace(1, None, &changes, true)?;
        assert!(want.0.iter().all(|(_, (_, step))| !step.skipped()));
        assert_eq!(trace(2, None, &changes, true)?, want);
        for kind in [OneFOneB, GPipe, Interleaved(2), ZeroBubble, ZeroBubbleV] {
            for (stages, ranks) in [(1, 1), (2, 2), (2, 4), (3, 3), (3, 6)] {
                for (split, evicts) in [(Split::Even, true), (Split::Parameters, false)] {
                    let stages = Stages::new(stages).schedule(kind).split(split);
                    assert_eq!(trace(ranks, Some(&stages), &changes, evicts)?, want, "{stages:?} on {ranks}");
                }
            }
        }
        assert_eq!(trace(6, Some(&Stages::new(6)), &changes, false)?, want);
    }
    Ok(())
}

#[test]
fn zero_bubble_defers_only_where_it_can_and_gathers_nothing_more() -> Result<()> {
    let config = config(fp16(8));
    let train = |kind, splits, recompute| {
        job().threads(4, |comm| {
            let mut toy = Toy::tangled();
            toy.splits_backward = splits;
            let stages = Stages::new(2).split(Split::Even).schedule(kind);
            let mut pipeline = Pipeline::new(Setup::new(&comm, &config).recompute(recompute), toy, stages)?;
            let trained = pipeline.train_batch(&share(pipeline.partition().topology(), 0, 12))?;
            let toy = pipeline.engine().model();
            anyhow::Ok(((trained, masters(pipeline.partition())?, toy.installs), toy.most_deferred))
        })
    };
    let want: Vec<_> = train(OneFOneB, true, false)?.into_iter().map(|rank| rank.0).collect();
    // The second stage holds two micro-batches' work, of three units each. A whole pass holds one unit's.
    for (splits, recompute, deferred) in
        [(true, false, [1, 1, 6, 6]), (false, false, [1; 4]), (true, true, [1; 4])]
    {
        let (got, most): (Vec<_>, Vec<_>) = train(ZeroBubble, splits, recompute)?.into_iter().unzip();
        assert_eq!((&got, &most[..]), (&want, &deferred[..]), "{splits} {recompute}");
        let (trained, weights, _) = train(ZeroBubbleV, splits, recompute)?.remove(0).0;
        assert_eq!((&trained, &weights), (&want[0].0, &want[0].1));
    }
    Ok(())
}

#[test]
fn gradients_wait_for_their_step() -> Result<()> {
    let config = config(json!({}));
    job().threads(2, |comm| {
        let stages = Stages::new(2).schedule(ZeroBubbleV);
        let mut pipeline = Pipeline::new(Setup::new(&comm, &config), Toy::tangled(), stages)?;
        let (batches, before) = ([micro_batch(0, 0)], masters(pipeline.partition())?);
        pipeline.backward_batch(&batches)?;
        assert_eq!(masters(pipeline.partition())?, before);
        assert!(pipeline.train_batch(&batches).unwrap_err().to_string().contains("call `step` first"));
        assert!(pipeline.backward_batch(&batches).is_err());
        // The V ends where it began.
        assert_eq!(pipeline.predict_batch(&batches)?.len(), usize::from(comm.rank() == 0));
        assert!(!pipeline.step()?.skipped());
        assert!(pipeline.backward_batch(&[])?.mean().is_nan() && pipeline.step()?.skipped());
        anyhow::Ok(())
    })?;
    Ok(())
}

/// Trains up to step `last` from the newest checkpoint in `folder`, and saves there. `place` picks the device.
pub fn continued(
    folder: &Path,
    place: fn(Comm) -> Result<Comm>,
    (ranks, stages): (usize, usize),
    changes: &Value,
    last: usize,
) -> Result<Vec<f32>> {
    let config = config(changes.clone());
    let weights = job().threads(ranks, |comm| {
        let comm = place(comm)?;
        let mut checkpoints = Checkpoints::open(&comm, folder)?;
        let newest = checkpoints.newest()?;
        let setup = newest.iter().fold(
            Setup::new(&comm, &config).reduction(Reduction::Ordered).frozen_source("its initialiser"),
            Setup::resume,
        );
        let mut pipeline = Pipeline::new(setup, Toy::tangled(), Stages::new(stages))?;
        for step in pipeline.partition().steps() as usize..last {
            pipeline.train_batch(&share(pipeline.partition().topology(), step, 12))?;
        }
        checkpoints.save(pipeline.partition(), Value::Null)?;
        checkpoints.wait()?;
        masters(pipeline.partition())
    });
    Ok(weights?.remove(0))
}

#[test]
fn a_run_may_change_its_stages_and_offload_at_every_checkpoint() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let want = continued(&folder.path().join("unbroken"), Ok, (1, 1), &fp16(8), 8)?;
    let (mut offloaded, nvme) = (fp16(8), json!({"device": "nvme", "nvme_path": folder.path()}));
    offloaded["zero_optimization"] = json!({"offload_param": nvme, "offload_optimizer": nvme});
    let mut got = Vec::new();
    for (ranks, stages, changes, last) in
        [(2, 1, fp16(8), 2), (4, 2, offloaded, 4), (3, 3, fp16(8), 6), (2, 1, fp16(8), 8)]
    {
        got = continued(&folder.path().join("broken"), Ok, (ranks, stages), &changes, last)?;
    }
    assert_eq!(got, want);
    Ok(())
}

#[test]
fn ranks_sit_as_in_deepspeed_and_hold_only_their_stage() -> Result<()> {
    let config = config(json!({"train_batch_size": 120}));
    for case in recorded("stages.json", "topology") {
        let (stages, replicas): (usize, usize) = (field(&case, "num_pp"), field(&case, "num_dp"));
        job().threads(stages * replicas, |comm| {
            let params = (0..stages).map(|id| ParamSpec::new(format!("w{id}"), [24], DType::F32)).collect();
            let ids: Vec<_> = (0..stages).collect();
            let toy = Toy::new(params, &ids.chunks(1).collect::<Vec<_>>());
            let mut pipeline = Pipeline::new(Setup::new(&comm, &config), toy, Stages::new(stages))?;
            let (topology, place) = (pipeline.partition().topology().clone(), &case["coords"][comm.rank()]);
            assert_eq!(
                (topology.stage(), topology.data_rank()),
                (field(place, "pipe"), field(place, "data"))
            );
            let pipe: Vec<_> = (0..stages).map(|stage| topology.rank_at(stage)).collect();
            assert!(field::<Vec<Vec<usize>>>(&case, "pipe_groups").contains(&pipe));
            for id in 0..stages {
                let len = pipeline.partition().ds_tensor(ParamId::new(id)).ok().map(Buffer::len);
                assert_eq!(len, (id == topology.stage()).then_some(24usize.div_ceil(replicas)));
            }
            let outputs = pipeline.predict_batch(&[micro_batch(0, 0), micro_batch(0, 1)])?;
            assert_eq!(outputs.len(), if topology.stage() + 1 == stages { 2 } else { 0 });
            anyhow::Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn a_fast_stage_does_not_run_away_in_evaluation() -> Result<()> {
    static PASSES: [AtomicUsize; 2] = [const { AtomicUsize::new(0) }; 2];
    let config = config(json!({}));
    let batches = || (0..100).map(|index| micro_batch(0, index)).collect::<Vec<_>>();
    let toy = || Toy::new(vec![ParamSpec::new("w", [3], DType::F32)], &[&[0], &[]]);
    let losses = job().threads(2, |comm| {
        let mut toy = toy();
        toy.on_forward = |unit| {
            std::thread::sleep(Duration::from_millis(unit as u64));
            PASSES[unit].fetch_add(1, SeqCst);
            assert!(PASSES[0].load(SeqCst) <= PASSES[1].load(SeqCst) + 16);
        };
        Pipeline::new(Setup::new(&comm, &config), toy, Stages::new(2))?.eval_batch(&batches())
    })?;
    assert_eq!(losses[0], Setup::new(&job().join()?, &config).engine(toy())?.eval_batch(&batches())?);
    Ok(())
}

#[test]
fn weights_stay_gathered_across_micro_batches() -> Result<()> {
    let config =
        config(json!({"zero_optimization": {"max_reuse_distance": 1e9, "param_persistence_threshold": 0}}));
    let installs = job().threads(4, |comm| {
        let stages = Stages::new(2).split(Split::At(vec![0, 2, 6]));
        let mut pipeline = Pipeline::new(Setup::new(&comm, &config), Toy::tangled(), stages)?;
        pipeline.train_batch(&share(pipeline.partition().topology(), 0, 12))?;
        anyhow::Ok(pipeline.engine().model().installs)
    })?;
    assert_eq!(installs, [4, 4, 5, 5]);
    Ok(())
}

/// Trains on the same batch at each step. In poisoned steps, one gradient of the last stage's second replica overflows.
fn with_overflows(config: Value, poisoned: &[bool]) -> Result<(Vec<StepReport>, Vec<f32>)> {
    let config = crate::toy::config(config);
    let results = job().threads(4, |comm| {
        let mut toy = Toy::tangled();
        toy.poisoned = Some(ParamId::new(4));
        let mut pipeline = Pipeline::new(Setup::new(&comm, &config), toy, Stages::new(2).split(Split::Even))?;
        let mut reports = Vec::new();
        for &poison in poisoned {
            let mut batches = share(pipeline.partition().topology(), 0, 4);
            if poison && comm.rank() % 2 == 1 {
                batches[1] = batches[1].clone().label(tensor(vec![0u8]));
            }
            reports.push(pipeline.train_batch(&batches)?.1);
        }
        anyhow::Ok((reports, masters(pipeline.partition())?))
    });
    let mut results = results?;
    assert!(results.iter().all(|result| result.0 == results[0].0));
    Ok(results.remove(0))
}

#[test]
fn an_overflow_on_one_stage_skips_the_step_on_all() -> Result<()> {
    for config in
        [json!({"fp16": {"enabled": true, "loss_scale": 64}}), json!({"bf16": {"enabled": true}}), json!({})]
    {
        let (reports, weights) = with_overflows(config.clone(), &[false, true, false])?;
        assert_eq!(reports.iter().map(StepReport::skipped).collect::<Vec<_>>(), [false, true, false]);
        assert_eq!(reports[1].grad_norm(), None);
        // The step after it shows that the moments did not move either.
        assert_eq!(weights, with_overflows(config, &[false, false])?.1);
    }
    Ok(())
}

#[test]
fn a_scale_stuck_at_its_minimum_names_the_parameter() -> Result<()> {
    let scales: Vec<_> =
        with_overflows(fp16(2), &[true, true, false])?.0.iter().map(StepReport::loss_scale).collect();
    assert_eq!(scales, [4.0, 2.0, 1.0]);
    let text = with_overflows(fp16(2), &[true; 3]).unwrap_err().to_string();
    assert!(
        text.starts_with("the gradient of `w4` is not finite even at the minimum loss scale of 1"),
        "{text}"
    );
    Ok(())
}

#[test]
fn impossible_layouts_are_refused() {
    let cases = [
        (7, Stages::new(7), "6 units cannot be cut into 7 parts"),
        (1, Stages::new(0), "cannot be cut into 0 parts"),
        (3, Stages::new(2), "3 rank(s) cannot be divided among 2 stages"),
        (8, Stages::new(2).schedule(Interleaved(2)), "cannot use 3 micro-batch(es)"),
        (2, Stages::new(2).split(Split::At(vec![0, 6])), "2 parts need 3 bounds"),
        (2, Stages::new(2).split(Split::At(vec![0, 6, 6])), "must rise from 0"),
        (2, Stages::new(2).split(Split::At(vec![0, 2, 5])), "must end at the number of units, 6"),
    ];
    for (ranks, stages, fault) in cases {
        let error = trace(ranks, Some(&stages), &json!({}), true).unwrap_err().downcast::<Error>().unwrap();
        assert!(error.is_bad_input() && error.to_string().contains(fault), "{error}");
    }
}

#[test]
fn stages_that_were_given_different_batches_say_so() {
    let config = config(json!({}));
    let result = job().threads(2, |comm| {
        Pipeline::new(Setup::new(&comm, &config), Toy::tangled(), Stages::new(2))?
            .train_batch(&[micro_batch(0, comm.rank())])
    });
    assert!(result.unwrap_err().to_string().contains("give all stages of a pipeline the same"));
}

#[test]
fn a_separate_step_knows_that_no_loss_scale_mends_a_forward_pass() {
    let config = config(fp16(30));
    let failure = |apart: bool| {
        let outcome = job().threads(2, |comm| {
            let mut pipeline = Pipeline::new(Setup::new(&comm, &config), Toy::tangled(), Stages::new(2))?;
            let batches = [MicroBatch::new(1.0).input("x", tensor(vec![f32::NAN]))];
            (0..3).try_for_each(|_| match apart {
                true => pipeline.backward_batch(&batches).and_then(|_| pipeline.step()).map(drop),
                false => pipeline.train_batch(&batches).map(drop),
            })?;
            pipeline.partition().check_progress()
        });
        outcome.unwrap_err().to_string()
    };
    assert_eq!(failure(true), failure(false));
}
