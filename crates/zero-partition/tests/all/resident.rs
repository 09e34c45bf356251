//! What stays gathered: prefetch, the buckets of a regather, and the scope that keeps the whole model.

use anyhow::Result;
use serde_json::{Value, json};
use zero_partition::stage::Placement;
use zero_partition::*;

use crate::engine::train;
use crate::job;
use crate::toy::{Toy, config, micro_batch, share};

fn values(outputs: &[crate::toy::Tensor]) -> Result<Vec<f32>> {
    Ok(outputs[0].buffer.to_vec()?)
}

#[test]
fn ranks_run_different_numbers_of_passes_in_the_scope_and_train_on_as_before() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let nvme = json!({"device": "nvme", "nvme_path": folder.path()});
    let sections = [
        json!({"allgather_bucket_size": 12}),
        json!({"stage": 1}),
        json!({"max_reuse_distance": 1e9}),
        json!({"offload_param": nvme, "offload_optimizer": nvme}),
    ];
    for zero in sections {
        let changes = json!({"zero_optimization": zero});
        let (config, want) = (config(changes.clone()), train(3, changes, |setup| setup)?.0);
        job().threads(3, |comm| {
            let mut engine = Setup::new(&comm, &config).engine(Toy::tangled())?;
            let topology = engine.partition().topology().clone();
            assert_eq!(engine.train_batch(&share(&topology, 0, 12))?, want[0]);
            let batches: Vec<_> = (0..2 * comm.rank()).map(|index| micro_batch(9, index)).collect();
            let predicted = engine.predict_batch(&batches)?;

            let live = engine.model().live();
            let mut model = engine.keep_gathered()?;
            let collectives = comm.collectives();
            for (batch, predicted) in batches.iter().zip(&predicted) {
                assert_eq!(values(&model.forward(batch)?)?, values(predicted)?);
            }
            drop(model);
            assert_eq!((comm.collectives(), engine.model().live()), (collectives, live));
            assert_eq!(comm.device().idle_bytes(), 0);
            assert_eq!(engine.train_batch(&share(&topology, 1, 12))?, want[1]);
            anyhow::Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn a_pipelines_stage_has_the_whole_model_in_the_scope() -> Result<()> {
    let config = config(json!({"zero_optimization": {"allgather_bucket_size": 12}}));
    let mut alone = Setup::new(&job().join()?, &config).engine(Toy::tangled())?;
    let want = values(&alone.predict_batch(&[micro_batch(0, 0)])?[0])?;
    for (ranks, stages, bounds) in [(4, 2, vec![0, 1, 3, 4, 6]), (3, 3, vec![0, 2, 4, 6])] {
        job().threads(ranks, |comm| {
            let placement = Placement::new(bounds.clone(), stages)?;
            let mut engine = Setup::new(&comm, &config).stage(Toy::tangled(), placement)?;
            let live = engine.model().live();
            for passes in [comm.rank(), 1] {
                let mut model = engine.keep_gathered()?;
                for _ in 0..passes {
                    assert_eq!(values(&model.forward(&micro_batch(0, 0))?)?, want);
                }
                drop(model);
                assert_eq!(engine.model().live(), live);
            }
            anyhow::Ok(())
        })?;
    }
    Ok(())
}

/// The collectives of a second step of `units` units, each with two parameters of 10 elements.
fn collectives(zero: Value, units: usize) -> Result<u64> {
    let params = (0..2 * units).map(|id| ParamSpec::new(format!("w{id}"), [10], DType::F32));
    let lists: Vec<_> = (0..units).map(|unit| [2 * unit, 2 * unit + 1]).collect();
    let toy = Toy::new(params.collect(), &lists.iter().map(|ids| &ids[..]).collect::<Vec<_>>());
    let (comm, config) = (job().join()?, config(json!({"zero_optimization": zero})));
    let mut engine = Setup::new(&comm, &config.fill(&config::Fill::new().hidden_size(4))?).engine(toy)?;
    engine.train_batch(&[micro_batch(0, 0)])?;
    let before = comm.collectives();
    engine.train_batch(&[micro_batch(0, 0)])?;
    Ok(comm.collectives() - before)
}

#[test]
fn persistent_weights_are_regathered_a_bucket_at_a_time() -> Result<()> {
    for stage in 0..=3 {
        let with = |bucket: usize| {
            let zero =
                json!({"stage": stage, "param_persistence_threshold": 10, "allgather_bucket_size": bucket});
            collectives(zero, 6)
        };
        let one = with(120)?;
        assert_eq!([with(119)? - one, with(45)? - one, with(1)? - one], [1, 2, 11]);
    }
    Ok(())
}

#[test]
fn an_automatic_prefetch_takes_whole_units_that_are_over_the_budgets() -> Result<()> {
    // `"auto"` stands for 14 elements here. As a budget, that gathers each later unit in two halves.
    let whole = collectives(json!({"prefetch_bucket_size": 20}), 6)?;
    assert_eq!(collectives(json!({"prefetch_bucket_size": 14}), 6)?, whole + 10);
    assert_eq!(collectives(json!({"prefetch_bucket_size": "auto"}), 6)?, whole);
    Ok(())
}
