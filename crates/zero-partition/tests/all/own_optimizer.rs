//! An optimizer written outside the crate.

use std::path::Path;

use anyhow::Result;
use serde_json::{Value, json};
use zero_partition::testing::on_ranks;
use zero_partition::*;

use crate::offload::offloads;
use crate::toy::{config, masters};

/// RMSprop with momentum.
struct RmsProp;

fn rule(gradient: f32, lr: f32, weight: &mut f32, square: &mut f32, velocity: &mut f32) {
    *square = 0.9 * *square + 0.1 * gradient * gradient;
    *velocity = 0.5 * *velocity + gradient / (square.sqrt() + 1e-8);
    *weight -= lr * *velocity;
}

impl Optimizer for RmsProp {
    fn state(&self) -> &[&str] {
        &["square_avg", "momentum_buffer"]
    }

    fn update(&mut self, _: &Device, updates: Vec<Update<'_>>) -> Result<()> {
        for update in updates {
            let mut state = update.state.into_iter().map(|view| view.typed::<f32>());
            let (squares, velocities) = (state.next().unwrap()?, state.next().unwrap()?);
            let weights = update.master.typed::<f32>()?;
            for (i, gradient) in update.gradient.typed::<f32>()?.iter().enumerate() {
                let gradient = gradient * update.gradient_scale as f32;
                rule(gradient, update.lr as f32, &mut weights[i], &mut squares[i], &mut velocities[i]);
            }
        }
        Ok(())
    }
}

const LENS: [usize; 2] = [11, 2];

/// Exact in bf16.
fn gradient(step: u64, id: usize) -> Vec<f32> {
    (0..LENS[id]).map(|i| ((step as usize * 5 + i * 3 + id) % 13) as f32 / 8.0 - 0.75).collect()
}

/// Trains up to step `last` from the newest checkpoint in `folder`, and saves. Returns the masters, and the bf16
/// parameter as it is gathered.
fn train(folder: &Path, ranks: usize, mut changes: Value, last: u64) -> Result<(Vec<f32>, Vec<bf16>)> {
    changes["gradient_clipping"] = json!(0);
    let config = config(changes);
    let results = on_ranks(ranks, |comm| {
        let mut checkpoints = Checkpoints::open(&comm, folder)?;
        let (newest, setup) = (checkpoints.newest()?, Setup::new(&comm, &config).optimizer(RmsProp));
        let specs = [("half", DType::BF16), ("single", DType::F32)].into_iter().zip(LENS);
        let specs =
            specs.map(|((name, dtype), len)| ParamSpec::new(name, [len], dtype).init(Init::Constant(1.0)));
        let mut partition = newest.iter().fold(setup, Setup::resume).partition(specs.collect())?;
        for step in partition.steps()..last {
            let whole = |id: usize| {
                let values =
                    comm.device().cast(&Buffer::from_vec(gradient(step, id)), partition.params()[id].dtype());
                (ParamId::new(id), values.ok().filter(|_| comm.rank() == ranks - 1))
            };
            partition.reduce_scatter(vec![whole(0), whole(1)])?;
            partition.step()?;
        }
        checkpoints.save(&partition, Value::Null)?;
        checkpoints.wait()?;
        let half = partition.allgather_params_coalesced(&[ParamId::new(0)])?.wait()?[0].to_vec()?;
        anyhow::Ok((masters(&partition)?, half))
    });
    Ok(results?.remove(0))
}

#[test]
fn it_matches_the_unsharded_rule_across_resumes_on_other_ranks_and_offload() -> Result<()> {
    let mut plain = [[1f32, 0.0, 0.0]; LENS[0] + LENS[1]];
    for step in 0..9 {
        for (gradient, [weight, square, velocity]) in (0..2).flat_map(|id| gradient(step, id)).zip(&mut plain)
        {
            rule(gradient, 0.01, weight, square, velocity);
        }
    }
    let want = plain.map(|[weight, ..]| weight);

    let scratch = tempfile::tempdir()?;
    let folder = scratch.path().join("checkpoints");
    train(&folder, 2, json!({}), 3)?;
    train(&folder, 5, offloads(scratch.path())[0].clone(), 6)?;
    let (masters, half) = train(&folder, 3, json!({}), 9)?;
    assert_eq!(masters, want);
    assert_eq!(half, want.map(bf16::from_f32)[..LENS[0]]);

    let (checkpoint, config) = (Checkpoint::open(folder.join("step-9"))?, config(json!({})));
    let specs = checkpoint.params();
    let adam = on_ranks(1, |comm| {
        Setup::new(&comm, &config).resume(&checkpoint).partition(specs.to_vec()).map(drop)
    });
    let message = adam.unwrap_err().to_string();
    assert!(message.contains("square_avg") && message.contains("exp_avg"), "{message}");
    Ok(())
}

/// Sets each weight to its place in the parameter, and keeps a state for matrices alone.
struct Places(&'static [&'static str]);

impl Optimizer for Places {
    fn state(&self) -> &[&str] {
        &["rows"]
    }

    fn state_of(&self, param: &ParamSpec) -> &[&str] {
        if param.shape().len() == 2 { self.0 } else { &[] }
    }

    fn update(&mut self, _: &Device, updates: Vec<Update<'_>>) -> Result<()> {
        for update in updates {
            for state in update.state {
                state.typed::<f32>()?.fill(update.shape[0] as f32);
            }
            let weights = update.master.typed::<f32>()?.iter_mut();
            weights.zip(update.offset..).for_each(|(weight, place)| *weight = place as f32);
        }
        Ok(())
    }
}

#[test]
fn an_update_has_its_offset_shape_and_own_state() -> Result<()> {
    let (scratch, matrix) = (tempfile::tempdir()?, ParamId::new(0));
    // Each shard of the matrix is streamed in two pieces.
    let specs =
        vec![ParamSpec::new("matrix", [11, 100_001], DType::F32), ParamSpec::new("row", [5], DType::F32)];
    let config = config(offloads(scratch.path())[2].clone());
    on_ranks(2, |comm| {
        let mut partition =
            Setup::new(&comm, &config).optimizer(Places(&["rows"])).partition(specs.clone())?;
        let ones = |id: usize| (ParamId::new(id), Some(Buffer::from_vec(vec![1f32; specs[id].numel()])));
        partition.reduce_scatter(vec![ones(0), ones(1)])?;
        partition.step()?;
        let masters = masters(&partition)?;
        if let Some(rows) = partition.read(matrix, Content::State("rows"))? {
            assert!(rows.to_vec::<f32>()? == vec![11.0; 1_100_011]);
            assert!(masters.into_iter().eq((0..1_100_011).chain(0..5).map(|place| place as f32)));
        }
        let lacking = partition.read(ParamId::new(1), Content::State("rows")).unwrap_err();
        assert!(lacking.to_string().contains("no optimizer state `rows`"), "{lacking}");
        anyhow::Ok(())
    })?;
    for (names, words) in [(&["rows", "rows"][..], "`rows` twice"), (&["other"], "list that in its `state`")]
    {
        let built = on_ranks(1, |comm| {
            Setup::new(&comm, &config).optimizer(Places(names)).partition(specs.clone()).map(drop)
        });
        assert!(built.unwrap_err().to_string().contains(words), "{words}");
    }
    Ok(())
}
