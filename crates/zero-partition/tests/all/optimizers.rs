//! The optimizers that a config can name.

mod recorded;

use std::ops::Range;

use anyhow::Result;
use serde_json::{Value, json};
use tempfile::tempdir;
use zero_partition::*;

use crate::job;
use crate::offload::offloads;
use crate::toy::masters;

const STEPS: usize = 6;

fn gradient(step: usize) -> [f32; 3] {
    [0, 1, 2].map(|element| ((step * 5 + element * 3) % 7) as f32 / 4.0 - 0.75)
}

fn config(name: &str, mut params: Value) -> Value {
    params["lr"] = json!(0.1);
    json!({"gradient_clipping": 0, "optimizer": {"type": name, "params": params}})
}

fn cycled(mut config: Value) -> Value {
    let params =
        json!({"cycle_min_lr": 0.01, "cycle_max_lr": 0.1, "cycle_first_step_size": 2, "cycle_min_mom": 0.5});
    config["scheduler"] = json!({"type": "OneCycle", "params": params});
    config
}

/// Takes three weights, which start at 1, through `steps`. Only rank 0 has gradients.
fn train(setup: Setup<'_>, dtype: DType, steps: Range<usize>) -> Result<Partition> {
    let mut partition = setup.partition(vec![ParamSpec::new("w", [3], dtype).init(Init::Constant(1.0))])?;
    for step in steps {
        let gradient = Device::host().cast(&Buffer::from_vec(gradient(step).to_vec()), dtype)?;
        let leads = partition.topology().world().rank() == 0;
        partition.reduce_scatter(vec![(ParamId::new(0), leads.then_some(gradient))])?;
        partition.step()?;
    }
    Ok(partition)
}

fn weights(config: &Value, dtype: DType) -> Result<Vec<f32>> {
    masters(&train(Setup::new(&job().join()?, &Config::from_json(config.clone())?), dtype, 0..STEPS)?)
}

#[track_caller]
fn assert_weights(config: &Value, want: [f64; 3]) {
    // The gradients are exact in both dtypes, so the master weights do not depend on it.
    for dtype in [DType::F32, DType::BF16] {
        let got = weights(config, dtype).unwrap();
        // Six steps, each with a few fp32 roundings of numbers near 1.
        let close = got.iter().zip(want).all(|(&got, want)| (f64::from(got) - want).abs() <= 1e-6);
        assert!(close && got.len() == 3, "{config} in {dtype}: {got:?}, not {want:?}");
    }
}

/// The weights were recorded from PyTorch's optimizers in fp64, with DeepSpeed's `OneCycle`.
#[test]
fn sgd_and_adam_match_pytorch() {
    let adam = |mode| json!({"betas": [0.7, 0.9], "eps": 0.01, "weight_decay": 0.2, "adam_w_mode": mode});
    for (config, want) in [
        (config("SGD", json!({})), [0.975, 1.05, 0.95]),
        (config("SGD", json!({"dampening": 0.5, "weight_decay": 0.2})), [0.857038, 0.9368614, 0.8415489]),
        (
            config("SGD", json!({"momentum": 0.8, "dampening": 0.3, "weight_decay": 0.2})),
            [0.8907647, 0.7795792, 0.5806695],
        ),
        (
            config("SGD", json!({"momentum": 0.8, "nesterov": true, "weight_decay": 0.2})),
            [0.6708745, 0.7279462, 0.5154872],
        ),
        (config("Adam", adam(false)), [0.9101436, 0.7807845, 0.701415]),
        (config("Adam", adam(true)), [0.9592688, 0.9191106, 0.7174774]),
        (config("AdamW", json!({"torch_adam": true})), [1.1315063, 1.0260202, 0.7500657]),
        (cycled(config("AdamW", json!({}))), [1.0746617, 0.9172091, 0.9498287]),
        (cycled(config("SGD", json!({"momentum": 0.8}))), [1.0441416, 0.967718, 0.9219264]),
    ] {
        assert_weights(&config, want);
    }
}

/// Each element after `STEPS` of `rule`, which maps a weight and two moments by a gradient.
fn by_formula(rule: impl Fn([f64; 3], f64) -> [f64; 3]) -> [f64; 3] {
    [0, 1, 2]
        .map(|at| (0..STEPS).fold([1.0, 0.0, 0.0], |state, step| rule(state, gradient(step)[at].into()))[0])
}

#[test]
fn lion_and_uncorrected_adam_follow_their_formulas() {
    let lion = by_formula(|[weight, mean, _], gradient| {
        let blend = 0.9 * mean + 0.1 * gradient;
        let sign = if blend == 0.0 { 0.0 } else { blend.signum() };
        [weight - 0.1 * (sign + 0.2 * weight), 0.6 * mean + 0.4 * gradient, 0.0]
    });
    assert_weights(&config("Lion", json!({"betas": [0.9, 0.6], "weight_decay": 0.2})), lion);

    let adam = by_formula(|[weight, mean, variance], gradient| {
        let (mean, variance) = (0.7 * mean + 0.3 * gradient, 0.9 * variance + 0.1 * gradient * gradient);
        [weight - 0.1 * mean / (variance.sqrt() + 1e-8), mean, variance]
    });
    assert_weights(&config("Adam", json!({"betas": [0.7, 0.9], "bias_correction": false})), adam);
}

#[test]
fn each_resumes_on_other_ranks_and_offloaded_to_the_same_bits() -> Result<()> {
    for plain in [
        config("SGD", json!({})),
        config("SGD", json!({"momentum": 0.8, "dampening": 0.3})),
        cycled(config("Lion", json!({}))),
        cycled(config("AdamW", json!({}))),
    ] {
        let scratch = tempdir()?;
        let mut got = Vec::new();
        for (leg, zero) in offloads(scratch.path()).into_iter().take(2).chain([json!({})]).enumerate() {
            let mut json = plain.clone();
            json["zero_optimization"] = zero["zero_optimization"].clone();
            let config = Config::from_json(json)?;
            got = job().threads(leg + 2, |comm| {
                let mut checkpoints = Checkpoints::open(&comm, scratch.path().join("saved"))?;
                let newest = checkpoints.newest()?;
                let setup = newest.iter().fold(Setup::new(&comm, &config), Setup::resume);
                let partition = train(setup, DType::BF16, 2 * leg..2 * leg + 2)?;
                checkpoints.save(&partition, Value::Null)?;
                checkpoints.wait()?;
                masters(&partition)
            })?;
        }
        assert_eq!(got[0], weights(&plain, DType::BF16)?, "{plain}");
    }
    Ok(())
}

/// The config's rule, behind a state of the test's choosing.
struct Wrapped(config::UpdateRule, &'static [&'static str]);

impl Optimizer for Wrapped {
    fn state(&self) -> &[&str] {
        self.1
    }

    fn update(&mut self, device: &Device, updates: Vec<Update<'_>>) -> Result<()> {
        self.0.update(device, updates)
    }
}

#[test]
fn a_wrapped_rule_needs_its_own_state() -> Result<()> {
    let (comm, json) = (job().join()?, config("Adam", json!({})));
    let config = Config::from_json(json.clone())?;
    let rule = config.optimizer().rule();
    let run = |state| train(Setup::new(&comm, &config).optimizer(Wrapped(rule, state)), DType::F16, 0..STEPS);
    assert_eq!(masters(&run(rule.state())?)?, weights(&json, DType::F16)?);
    assert!(format!("{:#}", run(&["one"]).err().unwrap()).contains("exp_avg_sq"));
    Ok(())
}
