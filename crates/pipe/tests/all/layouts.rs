//! Layouts that do not fit the batch, and loops that deal it wrongly.

use anyhow::Result;
use serde_json::{Value, json};
use zero_partition::testing::on_ranks;
use zero_partition::*;
use zero_pipe::ScheduleKind::{GPipe, Interleaved, OneFOneB};
use zero_pipe::{Pipeline, Schedule, Stages};

use crate::toy::{Toy, config, masters, share, tensor};

#[test]
fn a_run_resumes_to_the_same_bits_with_idle_ranks_and_hybrid_sharding() -> Result<()> {
    let config = config(json!({"train_batch_size": 3}));
    let train = |layouts: &[(usize, Stages, usize)]| {
        let (folder, mut weights) = (tempfile::tempdir()?, Vec::new());
        for (step, (ranks, stages, shard_ranks)) in layouts.iter().enumerate() {
            let all = on_ranks(*ranks, |comm| {
                let mut checkpoints = Checkpoints::open(&comm, folder.path())?;
                let newest = checkpoints.newest()?;
                let setup =
                    newest.iter().fold(Setup::new(&comm, &config).shard_ranks(*shard_ranks), Setup::resume);
                let mut pipeline = Pipeline::new(setup, Toy::tangled(), stages.clone())?;
                pipeline.train_batch(&share(pipeline.partition().topology(), step, 3))?;
                checkpoints.save(pipeline.partition(), Value::Null)?;
                checkpoints.wait()?;
                masters(pipeline.partition())
            });
            weights = all?.remove(0);
        }
        anyhow::Ok(weights)
    };
    let two = |kind| Stages::new(2).schedule(kind);
    let varied =
        [(3, Stages::new(1), 1), (2, two(Interleaved(2)), 1), (8, two(OneFOneB), 2), (4, two(GPipe), 1)];
    assert_eq!(train(&varied)?, train(&vec![(1, Stages::new(1), 1); 4])?);
    Ok(())
}

#[test]
fn the_largest_accumulation_costs_only_the_micro_batches_given() -> Result<()> {
    let config = config(json!({"train_batch_size": 1 << 24}));
    on_ranks(2, |comm| {
        let mut pipeline = Pipeline::new(Setup::new(&comm, &config), Toy::tangled(), Stages::new(2))?;
        assert!(!pipeline.train_batch(&share(pipeline.partition().topology(), 0, 2))?.1.skipped());
        anyhow::Ok(())
    })?;
    let error = Schedule::training(OneFOneB, 2, 1 << 24).unwrap_err().to_string();
    assert!(error.contains("limit of 1048576"), "{error}");
    Ok(())
}

#[test]
fn stages_that_take_their_batches_by_the_jobs_rank_are_refused() {
    let config = config(json!({}));
    let outcome = on_ranks(2, |comm| {
        let mut pipeline = Pipeline::new(Setup::new(&comm, &config), Toy::tangled(), Stages::new(2))?;
        let batch = MicroBatch::new(4.0).input("x", tensor(vec![0.5f32; 4]));
        pipeline.train_batch(&[batch.label(tensor(vec![comm.rank() as i64; 4]))])
    });
    let error = outcome.unwrap_err().to_string();
    assert!(error.contains("labels differ from rank 0's") && error.contains("data_rank"), "{error}");
}

#[test]
fn stages_compare_all_that_both_were_given_in_every_batch() -> Result<()> {
    let config = config(json!({}));
    on_ranks(2, |comm| {
        let mut pipeline = Pipeline::new(Setup::new(&comm, &config), Toy::tangled(), Stages::new(2))?;
        let (same, own) = (|| tensor(vec![0.5f32; 4]), || tensor(vec![comm.rank() as f32; 4]));
        let batch = |x, mask, label| [MicroBatch::new(4.0).input("x", x).side("mask", mask).label(label)];
        for _ in 0..7 {
            for (wrong, name) in [
                (batch(own(), same(), same()), "inputs `x`"),
                (batch(same(), own(), same()), "side data `mask`"),
                (batch(same(), same(), own()), "labels"),
            ] {
                let error = pipeline.train_batch(&wrong).unwrap_err().to_string();
                assert!(error.contains(&format!("its {name} differ from rank 0's")), "{error}");
            }
            pipeline.train_batch(&batch(same(), same(), same()))?;
        }
        let needed =
            if comm.rank() == 0 { MicroBatch::new(4.0).input("x", own()) } else { MicroBatch::new(4.0) };
        pipeline.train_batch(&[needed])?;
        anyhow::Ok(())
    })?;
    Ok(())
}

#[test]
fn uneven_batches_may_exceed_the_accumulation() -> Result<()> {
    let train = |ranks, stages: Stages, global: usize, uneven| {
        let config = config(json!({"train_batch_size": global}));
        on_ranks(ranks, |comm| {
            let setup = Setup::new(&comm, &config).uneven_batches(uneven);
            let mut pipeline = Pipeline::new(setup, Toy::tangled(), stages.clone())?;
            let trained = pipeline.train_batch(&share(pipeline.partition().topology(), 0, 7))?;
            anyhow::Ok((trained, masters(pipeline.partition())?))
        })
    };
    let want = train(1, Stages::new(1), 7, false)?.remove(0);
    assert_eq!(train(4, Stages::new(2).schedule(Interleaved(2)), 2, true)?[0], want);
    assert!(train(4, Stages::new(2), 4, false).is_err());
    Ok(())
}

#[test]
fn large_batches_are_compared_less_often() -> Result<()> {
    let config = config(json!({}));
    let refused = on_ranks(2, |comm| {
        let mut pipeline = Pipeline::new(Setup::new(&comm, &config), Toy::tangled(), Stages::new(2))?;
        let mut is_refused = |value: u8| {
            let batch = MicroBatch::new(1.0)
                .input("x", tensor(vec![0.5f32]))
                .side("image", tensor(vec![value; 1 << 20]));
            pipeline.eval_batch(&[batch]).is_err()
        };
        // A refused batch does not count, so each wrong one that is caught is followed by a right one.
        anyhow::Ok([(); 12].map(|()| is_refused(comm.rank() as u8) && !is_refused(0)))
    })?;
    let batches: Vec<_> =
        (1..).zip(refused[0]).filter_map(|(batch, refused)| refused.then_some(batch)).collect();
    assert_eq!(batches, [1, 2, 4, 7, 8, 11]);
    Ok(())
}
