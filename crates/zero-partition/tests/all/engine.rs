//! Level 2, on the toy model.

use anyhow::Result;
use serde_json::{Value, json};
use zero_partition::*;

use crate::job;
use crate::toy::{Toy, config, masters, micro_batch, share, tensor};

pub type Trace = (Vec<(Loss, StepReport)>, Vec<f32>);

/// Full batches, then ones that leave ranks idle.
pub fn train(ranks: usize, changes: Value, choose: impl Fn(Setup<'_>) -> Setup<'_> + Sync) -> Result<Trace> {
    let config = config(changes);
    let mut traces = job().threads(ranks, |comm| {
        let mut engine = choose(Setup::new(&comm, &config)).engine(Toy::tangled())?;
        let topology = engine.partition().topology().clone();
        let steps = [12, 12, 7, 1].into_iter().enumerate();
        let reports = steps.map(|(step, count)| engine.train_batch(&share(&topology, step, count)));
        anyhow::Ok((reports.collect::<Result<Vec<_>, _>>()?, masters(engine.partition())?))
    })?;
    assert!(traces.iter().all(|trace| trace.0 == traces[0].0));
    Ok(traces.remove(0))
}

#[test]
fn ranks_stages_budgets_and_recomputation_change_no_bit() -> Result<()> {
    let want = train(1, json!({}), |setup| setup)?;
    assert!(
        want.0
            .iter()
            .all(|(loss, step)| loss.metrics() == [loss.weight()] && step.grad_norm().unwrap() > 0.02)
    );
    for ranks in [1, 2, 3, 4, 6] {
        assert_eq!(train(ranks, json!({}), |setup| setup.recompute(true))?, want);
        let budgets = [
            json!({"stage": 0}),
            json!({"stage": 2}),
            json!({"prefetch_bucket_size": 0, "max_live_parameters": 0}),
            json!({"prefetch_bucket_size": 1e9, "max_reuse_distance": 1e9}),
            json!({"prefetch_bucket_size": 6, "max_reuse_distance": 30, "max_live_parameters": 40}),
        ];
        for zero in budgets {
            assert_eq!(
                train(ranks, json!({"zero_optimization": zero}), |setup| setup)?,
                want,
                "{ranks} {zero}"
            );
        }
    }
    Ok(())
}

#[test]
fn hybrid_sharding_changes_no_bit_under_ordered_reduction() -> Result<()> {
    let want = train(1, json!({}), |setup| setup)?;
    for (ranks, shard_ranks, stage, bucket) in
        [(2, 1, 3, 99), (4, 2, 3, 1), (6, 2, 1, 8), (6, 3, 2, 99), (3, 1, 0, 8)]
    {
        let changes = json!({"zero_optimization": {"stage": stage, "reduce_bucket_size": bucket}});
        assert_eq!(
            train(ranks, changes, |setup| setup.shard_ranks(shard_ranks))?,
            want,
            "{shard_ranks} of {ranks}"
        );
    }
    Ok(())
}

#[test]
fn a_dropped_handle_does_not_block_a_batch_but_its_gradients_would() -> Result<()> {
    let build = || anyhow::Ok(Setup::new(&job().join()?, &config(json!({}))).engine(Toy::tangled())?);
    let (mut engine, batch) = (build()?, [micro_batch(0, 0)]);
    drop(engine.forward(&batch[0])?);
    assert_eq!(engine.train_batch(&batch)?, build()?.train_batch(&batch)?);

    let (_, handle) = engine.forward(&batch[0])?;
    engine.backward(handle, vec![Some(tensor(vec![1f32]))])?;
    assert!(engine.train_batch(&batch).unwrap_err().to_string().contains("call `step` first"));
    Ok(())
}

#[test]
fn an_engine_refuses_a_config_that_asks_for_stages() {
    let error = train(2, json!({"pipeline": {"stages": 2}}), |setup| setup).unwrap_err().to_string();
    assert!(error.contains("`pipeline.stages` is 2") && error.contains("Pipeline::new"), "{error}");
}

#[test]
fn lists_that_differ_deep_inside_are_told_apart() {
    let outcome = job().threads(2, |comm| {
        let specs = (0..9).map(|id| ParamSpec::new(format!("w{id}"), [4], DType::F32));
        let partition = Setup::new(&comm, &Config::default()).partition(specs.collect())?;
        let ids = [0, 1, 2, 4 + comm.rank(), 8].map(ParamId::new);
        anyhow::Ok(partition.allgather_params_coalesced(&ids)?.wait()?)
    });
    let error = outcome.unwrap_err().to_string();
    assert!(error.contains("ids 0-2, 4, 8") && error.contains("ids 0-2, 5, 8"), "{error}");
}

#[test]
fn local_reduction_differs_only_by_rounding() -> Result<()> {
    let want = train(1, json!({}), |setup| setup)?;
    let runs = [
        train(4, json!({"zero_optimization": {"stage": 1}}), |setup| setup.reduction(Reduction::Local))?,
        train(4, json!({"zero_optimization": {"reduce_bucket_size": 8}}), |setup| {
            setup.shard_ranks(2).reduction(Reduction::Local)
        })?,
        train(6, json!({"zero_optimization": {"stage": 0}}), |setup| {
            setup.shard_ranks(3).reduction(Reduction::Local)
        })?,
        train(3, json!({}), |setup| setup.shard_ranks(1).reduction(Reduction::Local))?,
    ];
    // A dozen fp32 terms in another order, through four updates of 0.01.
    for (reports, weights) in runs {
        for ((_, got), (_, want)) in reports.iter().zip(&want.0) {
            assert!((got.grad_norm().unwrap() / want.grad_norm().unwrap() - 1.0).abs() < 1e-6);
        }
        assert!(
            weights.len() == want.1.len() && weights.iter().zip(&want.1).all(|(a, b)| (a - b).abs() < 1e-6)
        );
    }
    let text = train(4, json!({}), |setup| setup.shard_ranks(3)).unwrap_err().to_string();
    assert!(text.contains("use a divisor of 4"), "{text}");
    Ok(())
}

#[test]
fn the_jobs_seed_reaches_the_units() -> Result<()> {
    let first_loss = |seed| {
        // The weight starts the same under any seed, so only the unit's noise can move the loss.
        let mut toy = Toy::new(vec![ParamSpec::new("w", [3], DType::F32)], &[&[0]]);
        toy.params[0] = toy.params[0].clone().init(Init::Constant(1.0));
        let mut engine = Setup::new(&job().join()?, &config(json!({}))).seed(seed).engine(toy)?;
        anyhow::Ok(engine.train_batch(&[micro_batch(0, 0), micro_batch(0, 1)])?.0)
    };
    assert_eq!(first_loss(1)?, first_loss(1)?);
    assert_ne!(first_loss(1)?, first_loss(2)?);
    Ok(())
}

#[test]
fn replicas_add_their_gradients_a_bucket_at_a_time() -> Result<()> {
    let collectives = |bucket: usize| {
        let config = config(json!({"zero_optimization": {"reduce_bucket_size": bucket}}));
        let counts = job().threads(2, |comm| {
            let specs = (0..6).map(|id| ParamSpec::new(format!("w{id}"), [10], DType::F32));
            let mut partition = Setup::new(&comm, &config)
                .shard_ranks(1)
                .reduction(Reduction::Local)
                .partition(specs.collect())?;
            let gradient = |id| (ParamId::new(id), Some(Buffer::from_vec(vec![1f32; 10])));
            partition.reduce_scatter((0..6).map(gradient).collect())?;
            let before = comm.collectives();
            partition.step()?;
            anyhow::Ok(comm.collectives() - before)
        })?;
        anyhow::Ok(counts[0])
    };
    // Each further bucket is one more reduction and one more gather.
    let one = collectives(60)?;
    assert_eq!([collectives(30)? - one, collectives(20)? - one, collectives(1)? - one], [2, 4, 10]);
    Ok(())
}

#[test]
fn only_an_empty_frozen_or_optional_weight_may_get_no_first_gradient() -> Result<()> {
    let first_step = |idle: ParamSpec| {
        let toy = Toy::new(vec![ParamSpec::new("used", [3], DType::F32), idle], &[&[0]]);
        let mut engine = Setup::new(&job().join()?, &config(json!({}))).engine(toy)?;
        anyhow::Ok(engine.train_batch(&[micro_batch(0, 0)])?)
    };
    let idle = |len| ParamSpec::new("idle", [len], DType::F32);
    for excused in [idle(0), idle(1).frozen(), idle(1).optional()] {
        assert!(!first_step(excused)?.1.skipped());
    }
    let text = first_step(idle(1)).unwrap_err().to_string();
    assert!(text.starts_with("`idle` is trainable, but got no gradient"), "{text}");
    Ok(())
}

/// The most elements installed at once, and the installs of the second step, for 8 units of 10 elements.
fn residency(zero: Value, frozen: usize) -> Result<(usize, usize)> {
    let spec = |id| ParamSpec::new(format!("w{id}"), [10], DType::F32);
    let params = (0..8).map(|id| if id < frozen { spec(id).frozen() } else { spec(id) }).collect();
    let toy = Toy::new(params, &[&[0], &[1], &[2], &[3], &[4], &[5], &[6], &[7]]);
    let mut engine = Setup::new(&job().join()?, &config(json!({"zero_optimization": zero}))).engine(toy)?;
    let batches = share(engine.partition().topology(), 0, 2);
    engine.train_batch(&batches)?;
    let before = engine.model().installs;
    engine.train_batch(&batches)?;
    Ok((engine.model().most_live, engine.model().installs - before))
}

#[test]
fn weights_stay_gathered_as_far_as_the_budgets_allow() -> Result<()> {
    // Of 32 visits, the three at a change of direction find their unit still there.
    assert_eq!(residency(json!({}), 0)?, (10, 29));
    assert_eq!(residency(json!({"max_reuse_distance": 1e9}), 0)?, (80, 8));
    assert_eq!(residency(json!({"max_reuse_distance": 20}), 0)?, (20, 26));
    assert_eq!(residency(json!({"param_persistence_threshold": 10}), 0)?, (80, 8));
    assert_eq!(
        residency(json!({"param_persistence_threshold": 10, "model_persistence_threshold": 25}), 0)?.0,
        30
    );
    // The running unit and the prefetched one come first.
    assert_eq!(residency(json!({"max_reuse_distance": 1e9, "max_live_parameters": 20}), 0)?, (10, 29));
    for limit in [30, 45, 60] {
        let (most, installs) =
            residency(json!({"max_reuse_distance": 1e9, "max_live_parameters": limit}), 0)?;
        assert!(most <= limit && installs < 29, "{most} {installs}");
    }
    // Frozen weights outlast the step, and the backward pass stops above them.
    assert_eq!(residency(json!({"max_reuse_distance": 1e9}), 5)?, (80, 3));
    assert_eq!(residency(json!({}), 5)?, (10, 20));
    Ok(())
}

#[test]
fn floating_inputs_are_cast_and_bad_batches_cost_nothing() -> Result<()> {
    for (section, half) in [("fp16", DType::F16), ("bf16", DType::BF16)] {
        let config = config(json!({section: {"enabled": true}}));
        job().threads(2, |comm| {
            let mut engine = Setup::new(&comm, &config).engine(Toy::tangled())?;
            let mut seen = |batch| engine.eval_batch(&[batch]).map(|_| engine.model().seen[0].clone());
            assert_eq!(seen(micro_batch(0, 0))?, [half, DType::I64, DType::Bool]);
            assert_eq!(
                seen(MicroBatch::new(1.0).input("x", tensor(vec![65519.0f64, f64::NEG_INFINITY])))?,
                [half]
            );
            assert_eq!(seen(MicroBatch::new(1.0).exact_input("x", tensor(vec![1e9f32])))?, [DType::F32]);

            let large = if half == DType::F16 { 65520.0 } else { f32::MAX };
            let pixels = MicroBatch::new(1.0).input("pixels", tensor(vec![1.0, -large * comm.rank() as f32]));
            let text = engine.train_batch(&[pixels]).unwrap_err().to_string();
            assert!(
                text.starts_with("rank 1") && text.contains("`pixels`") && text.contains(half.name()),
                "{text}"
            );
            assert!(engine.train_batch(&vec![micro_batch(0, 0); 7]).unwrap_err().is_bad_input());
            assert!(engine.train_batch(&[MicroBatch::new(f64::NAN)]).unwrap_err().is_bad_input());
            assert_eq!(engine.train_batch(&[micro_batch(0, 0)])?.1.step(), 1);
            anyhow::Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn a_batch_with_no_weight_changes_nothing() -> Result<()> {
    let mut engine = Setup::new(&job().join()?, &config(json!({}))).engine(Toy::tangled())?;
    let before = masters(engine.partition())?;
    for batches in [vec![], vec![MicroBatch::new(0.0).input("x", tensor(vec![1f32]))]] {
        let (loss, step) = engine.train_batch(&batches)?;
        assert!(loss.mean().is_nan() && step.skipped());
    }
    assert_eq!(masters(engine.partition())?, before);
    Ok(())
}

#[test]
fn the_model_sees_edits_of_weights_that_it_held() -> Result<()> {
    let config = config(json!({"zero_optimization": {"stage": 0}}));
    let toy = Toy::new(vec![ParamSpec::new("w", [1], DType::F32)], &[&[0]]);
    let mut engine = Setup::new(&job().join()?, &config).engine(toy)?;
    let id = engine.partition().find("w").unwrap();
    let (_, handle) = engine.forward(&micro_batch(0, 0))?;
    engine.gathered(&[id])?.get_mut(id).unwrap().as_mut_slice::<f32>()?[0] = 0.0;
    assert!(matches!(engine.backward(handle, Vec::new()), Err(Error::Misuse(_))));
    let outputs = engine.predict_batch(&[MicroBatch::new(1.0).input("x", tensor(vec![5f32]))])?;
    assert_eq!(outputs[0][0].buffer.as_slice::<f32>()?, [0.1f32.tanh().powi(2)]);
    Ok(())
}
