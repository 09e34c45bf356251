//! How a step moves the loss scale and the schedule, and what it hands to the optimizer.

use anyhow::Result;
use serde_json::{Value, json};
use tempfile::tempdir;
use zero_partition::*;

use crate::job;
use crate::toy::masters;

/// One weight, from 0, under plain gradient descent at a rate of 1.
fn partition(comm: &Comm, mut json: Value, checkpoint: Option<&Checkpoint>) -> Result<Partition> {
    json["optimizer"] = json!({"type": "SGD", "params": {"lr": 1}});
    let config = Config::from_json(json)?;
    let setup = checkpoint.into_iter().fold(Setup::new(comm, &config), Setup::resume);
    Ok(setup.partition(vec![ParamSpec::new("w", [1], DType::F32).init(Init::Constant(0.0))])?)
}

fn step(partition: &mut Partition, gradient: f32) -> Result<StepReport> {
    let scaled = Buffer::from_vec(vec![gradient * partition.loss_scale() as f32]);
    partition.reduce_scatter(vec![(ParamId::new(0), Some(scaled))])?;
    Ok(partition.step()?)
}

/// The scale after each step of `script`, in which `.` is clean, `!` overflows, and `-` has no gradient.
fn scales(partition: &mut Partition, script: &str) -> Result<Vec<f64>> {
    let after = |mark| {
        let before = partition.loss_scale();
        let report = match mark {
            '-' => partition.step()?,
            _ => step(partition, if mark == '!' { f32::INFINITY } else { 0.5 })?,
        };
        assert_eq!((report.loss_scale(), report.skipped()), (before, mark != '.'));
        Ok(partition.loss_scale())
    };
    script.chars().map(after).collect()
}

fn fp16(power: u8, window: u8, hysteresis: u8, minimum: u8) -> Value {
    json!({"fp16": {"enabled": true, "initial_scale_power": power, "loss_scale_window": window,
                    "hysteresis": hysteresis, "min_loss_scale": minimum}})
}

#[test]
fn the_scale_moves_on_the_exact_step() -> Result<()> {
    let comm = job().join()?;
    let mut consecutive = fp16(3, 9, 2, 1);
    consecutive["fp16"]["consecutive_hysteresis"] = json!(true);
    for (config, script, want) in [
        // A window and one more step, and then every window.
        (fp16(3, 2, 1, 1), ".....", &[8, 8, 16, 16, 32][..]),
        (fp16(3, 2, 1, 1), "..!...", &[8, 8, 4, 4, 4, 8]),
        (fp16(3, 2, 1, 1), "..--.", &[8, 8, 8, 8, 16]),
        (fp16(3, 2, 0, 1), "!!", &[4, 2]),
        // Only growth refills the hysteresis, unless it is consecutive.
        (fp16(3, 2, 3, 1), "!.!!!...!!!", &[8, 8, 8, 4, 2, 2, 2, 4, 4, 4, 2]),
        (consecutive, "!.!.!!", &[8, 8, 8, 8, 8, 4]),
        (fp16(3, 2, 1, 3), "!!", &[4, 3]),
    ] {
        let got = scales(&mut partition(&comm, config, None)?, script)?;
        assert_eq!(got, want.iter().copied().map(f64::from).collect::<Vec<_>>(), "{script}");
    }
    let mut stuck = partition(&comm, fp16(0, 2, 2, 1), None)?;
    assert_eq!(scales(&mut stuck, "!")?, [1.0]);
    assert!(matches!(scales(&mut stuck, "!").unwrap_err().downcast()?, Error::ScaleAtMinimum { .. }));
    Ok(())
}

#[test]
fn a_resumed_scale_keeps_its_place_under_the_new_rules() -> Result<()> {
    let (comm, folder) = (job().join()?, tempdir()?);
    let mut saved = partition(&comm, fp16(3, 2, 3, 1), None)?;
    assert_eq!(scales(&mut saved, "!.")?, [8.0, 8.0]);
    let mut checkpoints = Checkpoints::open(&comm, folder.path())?;
    checkpoints.save(&saved, Value::Null)?;
    checkpoints.wait()?;
    let newest = checkpoints.newest()?;
    for (config, script, want) in [
        (fp16(6, 2, 3, 1), "..", [8.0, 16.0]),
        (fp16(1, 2, 3, 1), "!!", [8.0, 4.0]),
        (fp16(3, 2, 1, 1), "!!", [4.0, 2.0]),
        (fp16(6, 9, 3, 32), "..", [32.0, 32.0]),
        (fp16(4, 9, 3, 32), "..", [16.0, 16.0]),
        (json!({"fp16": {"enabled": true, "loss_scale": 5}}), "!!", [5.0, 5.0]),
    ] {
        assert_eq!(
            scales(&mut partition(&comm, config.clone(), newest.as_ref())?, script)?,
            want,
            "{config}"
        );
    }
    Ok(())
}

#[test]
fn a_skipped_step_holds_the_schedule_and_a_growing_scale_spares_the_gradient() -> Result<()> {
    let mut config = fp16(3, 1, 1, 1);
    let params = json!({"lr_range_test_min_lr": 1, "lr_range_test_step_size": 1});
    config["scheduler"] = json!({"type": "LRRangeTest", "params": params});
    let mut partition = partition(&job().join()?, config, None)?;
    for (number, gradient, lr, weight) in
        [(1, 0.5, 1.0, -0.5), (2, f32::NAN, 2.0, -0.5), (3, 0.5, 2.0, -1.5), (4, 0.5, 3.0, -3.0)]
    {
        let report = step(&mut partition, gradient)?;
        assert_eq!((report.step(), report.lr(), masters(&partition)?[0]), (number, lr, weight));
    }
    assert_eq!(partition.loss_scale(), 8.0);
    Ok(())
}

#[test]
fn clipping_only_shrinks_and_adds_deepspeeds_epsilon() -> Result<()> {
    let comm = job().join()?;
    for (limit, gradient, want) in
        [(2.0, 1.5, 1.5), (2.0, -8.0, -2.0), (0.0, 8.0, 8.0), (1e-6, 3e-6, 0.75e-6)]
    {
        let mut partition = partition(&comm, json!({"gradient_clipping": limit}), None)?;
        assert_eq!(step(&mut partition, gradient)?.grad_norm(), Some(gradient.abs().into()));
        let got = -masters(&partition)?[0];
        assert!((got / want - 1.0).abs() <= 1e-6, "{gradient} under {limit} became {got}");
    }
    Ok(())
}
