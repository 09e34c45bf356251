//! What version 2 of the format added: encodings, state that differs by parameter, and what a loop has set.

use std::path::Path;

use anyhow::Result;
use serde_json::{Value, json};
use tempfile::tempdir;
use zero_partition::*;

use super::format::stored;
use crate::job;
use crate::toy::{Toy, config, masters};

const MATRIX: ParamId = ParamId::new(0);
const BIAS: ParamId = ParamId::new(1);
const LATE: ParamId = ParamId::new(2);
const BASE: ParamId = ParamId::new(3);
/// It takes 17 digits to write.
const RATE: f64 = 0.1 + 0.2;
const MOMENTUM: [f32; 6] = [0.1, -0.2, 0.3, 1e-30, 5.0, 6.0];

fn specs() -> Vec<ParamSpec> {
    let random = |name, shape: &[usize], dtype| {
        ParamSpec::new(name, shape, dtype).init(Init::Uniform { low: -1.0, high: 1.0 })
    };
    vec![
        random("matrix", &[2, 3], DType::BF16),
        random("bias", &[3], DType::F32).group("own"),
        random("late", &[2], DType::F16).frozen(),
        random("base", &[3, 64], DType::BF16).frozen().encoded(Encoding::NF4),
    ]
}

fn muon() -> Config {
    config(json!({"optimizer": {"type": "Muon"}}))
}

/// Saves a run on 2 ranks that has overridden all it can, and returns its weights.
fn save(folder: &Path) -> Result<Vec<f32>> {
    let config = muon();
    let all = job().threads(2, |comm| {
        let mut partition =
            Setup::new(&comm, &config).seed(3).group("own", Group::new()).partition(specs())?;
        partition.write(
            MATRIX,
            Content::State("momentum_buffer"),
            Some(&Buffer::from_vec(MOMENTUM.to_vec())),
        )?;
        partition.set_trainable(&[BIAS], false)?;
        partition.set_trainable(&[LATE], true)?;
        partition.set_lr(None, RATE)?;
        partition.set_schedule(Some("own"), |_| 0.5)?;
        let mut checkpoints = Checkpoints::open(&comm, folder)?;
        checkpoints.save(&partition, Value::Null)?;
        checkpoints.wait()?;
        masters(&partition)
    });
    Ok(all?.remove(0))
}

#[test]
fn encodings_freezing_and_rates_resume_from_the_fixture() -> Result<()> {
    let (folder, config) = (tempdir()?, muon());
    let want = save(folder.path())?;
    for path in [stored("checkpoint-v2-overrides"), Checkpoints::path(folder.path(), 0)] {
        let checkpoint = Checkpoint::open(path)?;
        checkpoint.verify()?;
        assert_eq!(checkpoint.params()[BASE.index()].encoding(), Some(Encoding::NF4));
        let all = job().threads(3, |comm| {
            let setup = Setup::new(&comm, &config).group("own", Group::new());
            let mut partition = setup.resume(&checkpoint).partition(specs())?;
            let trains = [MATRIX, BIAS, LATE, BASE].map(|id| partition.is_trainable(id));
            assert_eq!(trains, [true, false, true, false]);
            let momentum =
                partition.read_shard(MATRIX, Content::State("momentum_buffer"))?.to_vec::<f32>()?;
            assert_eq!(momentum, MOMENTUM[partition.shard_range(MATRIX)?]);
            assert!(partition.read_shard(MATRIX, Content::State("exp_avg_sq")).is_err());

            let refused = partition.step().unwrap_err().to_string();
            assert!(refused.contains("gave group `own` a schedule of its own"), "{refused}");
            partition.set_lr(Some("own"), None)?;
            assert_eq!(partition.step()?.lr(), RATE);
            masters(&partition)
        })?;
        assert_eq!(all[0], want);
    }
    Ok(())
}

#[test]
fn an_engine_refuses_to_resume_an_unfrozen_weight_that_it_declares_frozen() -> Result<()> {
    let (folder, config) = (tempdir()?, muon());
    save(folder.path())?;
    let checkpoint = Checkpoint::open(Checkpoints::path(folder.path(), 0))?;
    let refused = job().threads(2, |comm| {
        let setup = Setup::new(&comm, &config).group("own", Group::new()).resume(&checkpoint);
        setup.engine(Toy::new(specs(), &[&[0, 1, 2, 3]])).map(drop)
    });
    let refused = refused.unwrap_err().to_string();
    assert!(refused.contains("`late` was unfrozen in the checkpoint's run"), "{refused}");
    Ok(())
}
