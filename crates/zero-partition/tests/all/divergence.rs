//! A run that has gone wrong fails on every rank, and keeps what was good.

use anyhow::Result;
use serde_json::{Value, json};
use tempfile::tempdir;
use zero_partition::device::SliceMut;
use zero_partition::*;

use crate::checkpoints::names;
use crate::job;
use crate::offload::offloads;

const DTYPES: [DType; 3] = [DType::F32, DType::BF16, DType::F16];
const BAD: ParamId = ParamId::new(1);

fn sgd(lr: f64, mut json: Value) -> Config {
    json["optimizer"] = json!({"type": "SGD", "params": {"lr": lr}});
    json["gradient_clipping"] = json!(0);
    Config::from_json(json).unwrap()
}

fn specs(dtype: DType) -> Vec<ParamSpec> {
    ["good", "bad", "later"].map(|name| ParamSpec::new(name, [5], dtype)).into()
}

/// A step whose gradients are zero but for the last element of `bad` and `later`, which the last rank holds.
fn step(partition: &mut Partition, last: f32) -> zero_partition::Result<StepReport> {
    let gradient = |id: usize| {
        let values = Buffer::from_vec(vec![0.0, 0.0, 0.0, 0.0, if id == 0 { 0.0 } else { last }]);
        let values = Device::host().cast(&values, partition.params()[id].dtype()).unwrap();
        (ParamId::new(id), Some(values).filter(|_| partition.topology().data_rank() == 0))
    };
    let gradients = (0..3).map(gradient).collect();
    partition.reduce_scatter(gradients)?;
    partition.step()
}

#[test]
fn ten_non_finite_steps_in_a_row_end_the_job_in_every_dtype() -> Result<()> {
    let configs =
        [json!({}), json!({"bf16": {"enabled": true}}), json!({"fp16": {"enabled": true, "loss_scale": 8}})];
    for (dtype, json) in DTYPES.into_iter().zip(configs) {
        let config = sgd(0.1, json);
        job().threads(2, |comm| {
            let mut partition = Setup::new(&comm, &config).partition(specs(dtype))?;
            for _ in 0..9 {
                assert!(step(&mut partition, f32::NAN)?.skipped());
            }
            step(&mut partition, 1.0)?;
            partition.check_progress()?;
            for _ in 0..9 {
                step(&mut partition, f32::INFINITY)?;
                // A step with no gradient shows nothing either way.
                partition.step()?;
            }
            assert!(matches!(partition.check_progress(), Err(Error::Diverged { first: 11, .. })));
            let error = step(&mut partition, f32::NAN).unwrap_err();
            assert!(error.to_string().contains("`bad`") && !error.is_bad_input(), "{error}");
            anyhow::Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn the_search_for_a_loss_scale_is_no_divergence_but_no_progress_either() -> Result<()> {
    let config = sgd(0.1, json!({"fp16": {"enabled": true, "initial_scale_power": 30}}));
    let mut partition = Setup::new(&job().join()?, &config).partition(specs(DType::F16))?;
    partition.check_progress()?;
    for _ in 0..20 {
        step(&mut partition, f32::INFINITY)?;
    }
    assert!(matches!(partition.check_progress(), Err(Error::NoProgress { steps: 20, .. })));
    step(&mut partition, 1.0)?;
    step(&mut partition, f32::INFINITY)?;
    assert_eq!((partition.steps(), partition.updates()), (22, 1));
    Ok(partition.check_progress()?)
}

#[test]
fn the_update_that_overflows_a_weight_fails_on_every_rank() -> Result<()> {
    let folder = tempdir()?;
    // Each rate takes the weight over its dtype's limit in this many steps. The master of fp16 stays finite.
    for (dtype, lr, steps) in [(DType::F32, 1e39, 1), (DType::BF16, 1e38, 4), (DType::F16, 1e4, 7)] {
        for json in [
            json!({}),
            json!({"zero_optimization": {"stage": 3, "offload_optimizer": offloads(folder.path())[2]["zero_optimization"]["offload_optimizer"]}}),
        ] {
            let config = sgd(lr, json);
            job().threads(2, |comm| {
                let mut partition = Setup::new(&comm, &config).partition(specs(dtype))?;
                let error = (0..9).find_map(|_| step(&mut partition, 1.0).err()).unwrap();
                // An infinite rate spoils even the weights that have no gradient.
                let name = if steps == 1 { "good" } else { "bad" };
                assert!(matches!(&error, Error::NonFiniteWeights { param, step, .. } if param == name && *step == steps), "{error}");
                anyhow::Ok(())
            })?;
        }
    }
    Ok(())
}

#[test]
fn weights_that_are_not_finite_are_refused_at_load_on_every_rank() -> Result<()> {
    let folder = tempdir()?;
    let path = folder.path().join("w.safetensors");
    for (value, dtype) in
        [(f32::NAN, DType::F32), (f32::NEG_INFINITY, DType::BF16), (7e4, DType::F16), (f32::MAX, DType::BF16)]
    {
        let values = [0.0, 0.0, 0.0, 0.0, value];
        let view = safetensors::tensor::TensorView::new(
            safetensors::Dtype::F32,
            vec![5],
            bytemuck::cast_slice(&values),
        )?;
        std::fs::write(&path, safetensors::serialize([("w", view)], None)?)?;
        let (file, spec) = (Safetensors::open([&path])?, ParamSpec::new("w", [5], dtype));
        for spec in [spec.clone(), spec.frozen()] {
            let errors = job().threads(3, |comm| {
                anyhow::Ok(
                    Setup::new(&comm, &Config::default())
                        .weights(&file)
                        .partition(vec![spec.clone()])
                        .unwrap_err(),
                )
            })?;
            for error in errors {
                assert!(error.to_string().contains("element 4 of `w`") && error.is_bad_input(), "{error}");
            }
            let copied = Safetensors::write(folder.path().join("copy"), &[spec], &file);
            assert!(matches!(copied, Err(Error::NonFiniteSource { .. })));
        }
    }
    assert_eq!(names(folder.path()), ["w.safetensors"]);
    Ok(())
}

#[test]
fn weights_that_are_not_finite_are_neither_saved_nor_exported() -> Result<()> {
    for frozen in [false, true] {
        let folder = tempdir()?;
        let exported = job().threads(2, |comm| {
            let mut specs = specs(DType::BF16);
            if frozen {
                specs[1] = specs[1].clone().frozen();
            }
            let mut partition = Setup::new(&comm, &Config::default()).partition(specs)?;
            let mut checkpoints = Checkpoints::open(&comm, folder.path())?.keep(1.try_into()?);
            checkpoints.save(&partition, Value::Null)?;
            partition.step()?;
            partition.gathered(&[BAD])?.get_mut(BAD).unwrap().as_mut_slice()?[4] = bf16::NAN;
            let error =
                checkpoints.save(&partition, Value::Null).and_then(|()| checkpoints.wait()).unwrap_err();
            assert!(error.to_string().contains("`bad` are not finite"), "{error}");
            anyhow::Ok(
                partition.save(folder.path().join("w"), Content::Weights, |spec| Some(spec.name().into()))?,
            )
        });
        assert!(exported.unwrap_err().to_string().contains("`bad` are not finite"));
        assert_eq!(names(folder.path()), ["step-0"]);
    }
    Ok(())
}

#[test]
fn the_last_checkpoint_before_the_trouble_outlives_pruning() -> Result<()> {
    let kept = |gradients: &[f32], pinned: Option<u64>| {
        let (comm, folder) = (job().join()?, tempdir()?);
        let mut partition = Setup::new(&comm, &sgd(1e-9, json!({}))).partition(specs(DType::F32))?;
        let mut checkpoints = Checkpoints::open(&comm, folder.path())?.keep(1.try_into()?);
        checkpoints.pin(pinned);
        for &gradient in gradients {
            step(&mut partition, gradient)?;
            checkpoints.save(&partition, Value::Null)?;
        }
        checkpoints.wait()?;
        anyhow::Ok(names(folder.path()).join(" ").replace("step-", ""))
    };
    const NAN: f32 = f32::NAN;
    assert_eq!(kept(&[1.0, 2.0, NAN, NAN, NAN], None)?, "2 5");
    assert_eq!(kept(&[1.0, 2.0, 1e3, 1e9, 0.0, 1e20], None)?, "2 6");
    assert_eq!(kept(&[1.0, 2.0, 1e3, 1e9, NAN, NAN], None)?, "2 4 6");
    assert_eq!(kept(&[1.0, 2.0, 1e3, NAN, 3.0], None)?, "5");
    assert_eq!(kept(&[1.0, 2.0, 1.0, 2.0], Some(2))?, "2 4");
    Ok(())
}

/// A job for each rate and gradient, which resumes, takes one step, and saves. One checkpoint is kept.
fn one_step_jobs(folder: &std::path::Path, jobs: &[(f64, f32)]) -> Result<String> {
    let comm = job().join()?;
    for &(lr, gradient) in jobs {
        let mut checkpoints = Checkpoints::open(&comm, folder)?.keep(1.try_into()?);
        let (newest, config) = (checkpoints.newest()?, sgd(lr, json!({})));
        let setup = newest.iter().fold(Setup::new(&comm, &config), Setup::resume);
        let mut partition = setup.partition(specs(DType::F32))?;
        step(&mut partition, gradient)?;
        checkpoints.save(&partition, Value::Null)?;
        checkpoints.wait()?;
    }
    Ok(names(folder).join(" ").replace("step-", ""))
}

#[test]
fn a_resume_forgets_no_trouble() -> Result<()> {
    let (healthy, folder) = ((1e-9, 1.0), tempdir()?);
    assert_eq!(one_step_jobs(folder.path(), &[healthy, healthy])?, "2");
    assert_eq!(one_step_jobs(folder.path(), &[(1e-9, f32::NAN); 9])?, "11 2");
    let error = one_step_jobs(folder.path(), &[(1e-9, f32::NAN)]).unwrap_err();
    assert!(matches!(error.downcast()?, Error::Diverged { first: 3, last: 12, .. }));

    let kept = |jobs: &[(f64, f32)]| one_step_jobs(tempdir()?.path(), jobs);
    assert_eq!(kept(&[healthy, (1e-9, 1e4), (1e-9, 1e6), (1e-9, 1e8)])?, "1 4");
    // The gradients stay as they were, so only the length of the update warns of these weights.
    assert_eq!(kept(&[healthy, healthy, (1e6, 1.0)])?, "2 3");
    assert_eq!(kept(&[healthy, healthy, (1e6, 1.0), (1e6, 1.0), (1e6, 1.0)])?, "2 5");
    Ok(())
}

/// Fails or spoils a weight in the second step, on the last rank alone.
struct Faulty {
    here: bool,
    spoils: bool,
    state: &'static [&'static str],
}

impl Optimizer for Faulty {
    fn state(&self) -> &[&str] {
        self.state
    }

    fn update(&mut self, _: &Device, updates: Vec<Update<'_>>) -> Result<()> {
        for update in updates.into_iter().filter(|update| self.here && update.count == 2 && update.id == BAD)
        {
            anyhow::ensure!(self.spoils, "the matrix is singular");
            update.master.typed::<f32>()?[0] = f32::NAN;
        }
        Ok(())
    }
}

#[test]
fn an_optimizers_fault_on_one_rank_fails_the_step_on_all() -> Result<()> {
    for (spoils, words) in [(false, "the matrix is singular"), (true, "`bad` are not finite after step 2")] {
        let errors = std::sync::Mutex::new(Vec::new());
        let _ = job().threads(3, |comm| {
            let (config, optimizer) =
                (Config::default(), Faulty { here: comm.rank() == 2, spoils, state: &[] });
            let mut partition =
                Setup::new(&comm, &config).optimizer(optimizer).partition(specs(DType::BF16))?;
            step(&mut partition, 1.0)?;
            let error = step(&mut partition, 1.0).unwrap_err();
            errors.lock().unwrap().push(error.to_string());
            anyhow::Ok(())
        });
        let errors = errors.into_inner()?;
        assert!(errors.len() == 3 && errors.iter().all(|error| error.contains(words)), "{errors:?}");
    }
    Ok(())
}

#[test]
fn state_names_that_clash_are_refused() -> Result<()> {
    for state in [&["sum", "sum"][..], &["master"]] {
        let (comm, config) = (job().join()?, Config::default());
        let setup = Setup::new(&comm, &config).optimizer(Faulty { here: false, spoils: false, state });
        let error = setup.partition(specs(DType::F32)).unwrap_err();
        assert!(error.to_string().contains(&format!("`{}` twice", state[0])), "{error}");
    }
    Ok(())
}

#[test]
fn a_source_that_fails_on_one_rank_fails_the_load_on_all() -> Result<()> {
    let source = |_: &ParamSpec, start: usize, _: SliceMut<'_>| {
        anyhow::ensure!(start == 0, "the server has gone");
        Ok(())
    };
    job().threads(2, |comm| {
        let error =
            Setup::new(&comm, &Config::default()).weights(&source).partition(specs(DType::F32)).unwrap_err();
        assert!(error.to_string().contains("the server has gone"), "{error}");
        comm.barrier("the job goes on")
    })?;
    Ok(())
}

#[test]
fn a_group_at_rate_zero_stays_still_under_any_schedule() -> Result<()> {
    let scheduler = json!({"type": "WarmupLR", "params": {"warmup_min_lr": 1, "warmup_max_lr": 1}});
    let (comm, config) = (job().join()?, sgd(0.0, json!({"scheduler": scheduler})));
    let with = |lr| {
        let mut specs = specs(DType::F32);
        specs[1] = specs[1].clone().group("own");
        Setup::new(&comm, &config).group("own", Group::new().lr(lr)).partition(specs)
    };
    let mut partition = with(0.0)?;
    step(&mut partition, 1.0)?;
    let last = |id| anyhow::Ok(partition.ds_tensor(ParamId::new(id))?.as_slice::<f32>()?[4]);
    assert_eq!([last(1)?, last(2)?], [0.0, -1.0]);
    assert!(with(0.5).unwrap_err().to_string().contains("set `optimizer.params.lr`"));
    Ok(())
}
