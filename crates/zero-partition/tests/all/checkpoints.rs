//! Saving, resuming, and every way in which a checkpoint can be unusable.

mod format;
mod overrides;
mod scale;

use std::fs;
use std::path::Path;

use anyhow::Result;
use format::{copy, fixture_config, fixture_specs, fixture_steps};
use serde_json::{Value, json};
use tempfile::tempdir;
use zero_partition::*;

use crate::job;
use crate::offload::offloads;
use crate::toy::{Toy, config, masters, share};

/// A scale that starts too high and grows often, so that steps overflow before and after any checkpoint.
fn fp16() -> Value {
    json!({
        "fp16": {"enabled": true, "initial_scale_power": 21, "loss_scale_window": 1},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 20}},
    })
}

/// Trains up to step `last` from the newest checkpoint in `folder`, saving after every step.
pub fn train(folder: &Path, ranks: usize, changes: &Value, last: u64) -> Result<(Vec<StepReport>, Vec<f32>)> {
    let config = config(changes.clone());
    let results = job().threads(ranks, |comm| {
        let mut checkpoints = Checkpoints::open(&comm, folder)?;
        let newest = checkpoints.newest()?;
        // A resumed job takes its seed from the checkpoint.
        let setup = Setup::new(&comm, &config).seed(if newest.is_some() { 99 } else { 7 });
        let mut engine = newest.iter().fold(setup, Setup::resume).engine(Toy::tangled())?;
        let mut reports = Vec::new();
        for step in engine.partition().steps()..last {
            reports.push(engine.train_batch(&share(engine.partition().topology(), step as usize, 12))?.1);
            checkpoints.poll()?;
            checkpoints.save(engine.partition(), json!({"next": step + 1}))?;
        }
        while !checkpoints.poll()? {}
        anyhow::Ok((reports, masters(engine.partition())?))
    });
    Ok(results?.remove(0))
}

pub fn names(folder: &Path) -> Vec<String> {
    let mut names: Vec<_> = fs::read_dir(folder)
        .unwrap()
        .map(|entry| entry.unwrap().file_name().into_string().unwrap())
        .collect();
    names.sort();
    names
}

#[test]
fn any_ranks_stage_and_offload_resume_to_the_same_bits() -> Result<()> {
    let scratch = tempdir()?;
    let at = |name: &str| scratch.path().join(name);
    let (reports, weights) = train(&at("unbroken"), 2, &fp16(), 12)?;
    for half in [&reports[..5], &reports[5..]] {
        assert!(half.iter().any(StepReport::skipped) && !half.iter().all(StepReport::skipped), "{reports:?}");
    }
    assert_eq!(names(&at("unbroken")), ["step-11", "step-12"]);

    train(&at("stopped"), 2, &fp16(), 5)?;
    let zero = [json!({}), json!({"stage": 1}), offloads(scratch.path())[0]["zero_optimization"].clone()];
    for (ranks, zero) in [1, 4, 3].into_iter().zip(zero) {
        let (folder, mut changes) = (at(&ranks.to_string()), fp16());
        changes["zero_optimization"] = zero;
        copy(&at("stopped/step-5"), &folder.join("step-5"));
        assert_eq!(train(&folder, ranks, &changes, 9)?.0, reports[5..9]);
        assert_eq!(train(&folder, 2, &fp16(), 12)?, (reports[9..].to_vec(), weights.clone()));
    }
    Ok(())
}

#[test]
fn ranks_that_do_not_divide_the_batch_resume_to_the_same_bits() -> Result<()> {
    let (unbroken, folder, plain) = (tempdir()?, tempdir()?, json!({}));
    let (reports, weights) = train(unbroken.path(), 2, &plain, 3)?;
    assert!(train(folder.path(), 5, &plain, 1).unwrap_err().to_string().contains("train_batch_size"));
    train(folder.path(), 4, &plain, 1)?;
    assert_eq!(train(folder.path(), 5, &plain, 2)?.0, reports[1..2]);
    assert_eq!(train(folder.path(), 13, &plain, 3)?, (reports[2..].to_vec(), weights));

    // A loop that gives every rank its full accumulation would train on a larger batch.
    let (checkpoint, config) = (Checkpoint::open(folder.path().join("step-3"))?, config(plain));
    let overfed = job().threads(5, |comm| {
        let mut engine = Setup::new(&comm, &config).resume(&checkpoint).engine(Toy::tangled())?;
        engine.train_batch(&share(engine.partition().topology(), 3, 15))
    });
    assert!(
        overfed.unwrap_err().to_string().contains("15 micro-batches in all, but the global batch has 12")
    );
    Ok(())
}

#[test]
fn a_damaged_checkpoint_is_passed_over_and_replaced() -> Result<()> {
    let (folder, plain) = (tempdir()?, json!({}));
    let damage = |step: u64| {
        let path = folder.path().join(format!("step-{step}/rank-00001.safetensors"));
        let mut bytes = fs::read(&path).unwrap();
        *bytes.last_mut().unwrap() ^= 1;
        fs::write(path, bytes).unwrap();
    };
    let (reports, weights) = train(folder.path(), 2, &plain, 3)?;
    damage(3);
    fs::create_dir_all(folder.path().join("step-9.partial/left by a kill"))?;
    assert_eq!(train(folder.path(), 2, &plain, 3)?, (reports[2..].to_vec(), weights));
    assert_eq!(names(folder.path()), ["step-2", "step-3", "step-3.damaged-1"]);
    Checkpoint::open(folder.path().join("step-3"))?.verify()?;

    damage(2);
    damage(3);
    let text = train(folder.path(), 2, &plain, 4).unwrap_err().to_string();
    assert!(text.contains("step-3 is damaged") && text.contains("do not match their checksum"), "{text}");
    Ok(())
}

#[test]
fn a_failed_save_fails_on_every_rank_and_harms_nothing() -> Result<()> {
    let folder = tempdir()?;
    job().threads(2, |comm| {
        let mut partition = Setup::new(&comm, &fixture_config()).partition(fixture_specs())?;
        let mut checkpoints = Checkpoints::open(&comm, folder.path())?.keep(1.try_into()?);
        checkpoints.save(&partition, Value::Null)?;
        fixture_steps(&mut partition, 1)?;
        checkpoints.save(&partition, Value::Null)?;
        if comm.rank() == 0 {
            fs::create_dir(folder.path().join("step-1.partial/manifest.json"))?;
        }
        assert!(matches!(checkpoints.wait(), Err(Error::Checkpointing { rank: 0, .. })));
        assert_eq!(names(folder.path()), ["step-0"]);
        assert_eq!(checkpoints.newest()?.unwrap().step(), 0);
        checkpoints.save(&partition, Value::Null)?;
        Ok::<_, anyhow::Error>(checkpoints.wait()?)
    })?;
    assert_eq!(names(folder.path()), ["step-1"]);
    Ok(())
}

#[test]
fn a_rollback_or_an_interrupted_replacement_loses_nothing() -> Result<()> {
    let (folder, plain) = (tempdir()?, json!({}));
    train(folder.path(), 2, &plain, 3)?;
    fs::rename(folder.path().join("step-3"), folder.path().join("step-3.replaced"))?;
    let comm = job().join()?;
    let mut checkpoints = Checkpoints::open(&comm, folder.path())?;
    assert_eq!(checkpoints.newest()?.unwrap().step(), 3);

    let earlier = Checkpoint::open(folder.path().join("step-2"))?;
    let mut engine = Setup::new(&comm, &config(plain)).resume(&earlier).engine(Toy::tangled())?;
    checkpoints.save(engine.partition(), json!("again"))?;
    assert_eq!(checkpoints.newest()?.unwrap().state(), "again");
    assert_eq!(names(folder.path()), ["step-2", "step-3.superseded-1"]);

    // The check that gradients reach every parameter was passed before the checkpoint.
    let (_, handle) = engine.forward(&crate::toy::micro_batch(0, 0))?;
    engine.backward(handle, Vec::new())?;
    assert!(engine.step()?.skipped());
    Ok(())
}

#[test]
fn a_frozen_weight_that_one_rank_edited_is_saved() -> Result<()> {
    let folder = tempdir()?;
    job().threads(2, |comm| {
        let mut partition =
            Setup::new(&comm, &fixture_config()).frozen_source("seed").partition(fixture_specs())?;
        let mut gathered = partition.gathered(&[ParamId::new(3)])?;
        if comm.rank() == 0 {
            gathered.get_mut(ParamId::new(3));
        }
        gathered.commit()?;
        let mut checkpoints = Checkpoints::open(&comm, folder.path())?;
        checkpoints.save(&partition, Value::Null).and_then(|()| checkpoints.wait())
    })?;
    let checkpoint = Checkpoint::open(folder.path().join("step-0"))?;
    assert!(checkpoint.holds("base") && !checkpoint.holds("edited"));
    Ok(())
}

#[test]
fn ranks_must_share_the_folder() -> Result<()> {
    let folder = tempdir()?;
    let opened = job().threads(3, |comm| {
        Checkpoints::open(&comm, folder.path().join((comm.rank() / 2).to_string())).map(drop)
    });
    assert!(matches!(opened, Err(Error::FolderNotShared { rank: 2, .. })));
    Ok(())
}

#[test]
fn ranges_across_blocks_export_in_any_dtype() -> Result<()> {
    let folder = tempdir()?;
    let spec = |dtype| ParamSpec::new("w", [700_001], dtype).init(Init::Uniform { low: -1.0, high: 1.0 });
    let want = job().threads(2, |comm| {
        let partition = Setup::new(&comm, &Config::default()).partition(vec![spec(DType::F32)])?;
        let mut checkpoints = Checkpoints::open(&comm, folder.path())?;
        checkpoints.save(&partition, Value::Null)?;
        checkpoints.wait()?;
        masters(&partition)
    })?;
    let (checkpoint, path) =
        (Checkpoint::open(folder.path().join("step-0"))?, folder.path().join("w.safetensors"));
    let resumed = |comm| {
        masters(&Setup::new(&comm, &Config::default()).resume(&checkpoint).partition(vec![spec(DType::F32)])?)
    };
    assert!(job().threads(3, resumed)?[0] == want[0]);

    Safetensors::write(&path, &[spec(DType::BF16)], &checkpoint)?;
    let (file, rounded) =
        (fs::read(path)?, want[0].iter().map(|&value| bf16::from_f32(value)).collect::<Vec<_>>());
    assert!(
        safetensors::SafeTensors::deserialize(&file)?.tensor("w")?.data()
            == bytemuck::cast_slice::<_, u8>(&rounded)
    );
    Ok(())
}
