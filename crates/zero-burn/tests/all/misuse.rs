//! Mistakes, and what each is told.

use std::cell::Cell;

use anyhow::Result;
use burn::module::{Param, ParamId};
use burn::nn::Linear;
use burn::prelude::*;
use burn::tensor::{DType, FloatDType};
use serde_json::json;
use zero_burn::{Chain, Error, Value};
use zero_partition::testing::on_ranks;
use zero_partition::{Initialiser, Job, MicroBatch, Model, ParamSpec, Setup};

use crate::modules::{empty, linear, micro_batch, squares};
use crate::{config, noise};

#[track_caller]
fn assert_says<T>(result: Result<T, impl Into<anyhow::Error>>, parts: &[&str]) {
    let text = format!("{:#}", result.err().expect("it should fail").into());
    assert!(parts.iter().all(|part| text.contains(part)), "{text}");
}

/// A step on two ranks.
fn train(add: impl Fn(&mut Chain) -> Result<&mut Chain, Error> + Sync) -> Result<Vec<()>> {
    on_ranks(2, |comm| {
        let mut chain = empty();
        add(&mut chain)?;
        let mut engine = Setup::new(&comm, &config(json!({}))).engine(squares(chain)?)?;
        Ok(engine.train_batch(&[micro_batch(comm.rank())]).map(drop)?)
    })
}

#[test]
fn a_value_of_another_rank_or_kind_is_named() {
    let result = train(|chain| chain.layer("cube", linear(3, 2), Linear::forward::<3>));
    assert_says(result, &["unit `cube`", "`Tensor<3, Float>`", "F32 of shape [4, 3]"]);
    assert_says(Value::from(noise([2], 0)).int::<1>(), &["`Tensor<1, Int>`", "F32 of shape [2]"]);
}

#[test]
fn a_panic_in_burn_is_an_error_that_names_the_unit() {
    let result = train(|chain| chain.layer("narrow", linear(5, 2), Linear::forward::<2>));
    assert_says(result, &["the forward pass of unit `narrow`", "5"]);
    let build = |_: &Device| -> Linear { panic!("no such size") };
    assert_says(empty().layer("broken", build, Linear::forward::<2>), &["unit `broken`: no such size"]);
}

#[test]
fn an_unused_weight_is_named() {
    let result = train(|chain| chain.layer("idle", linear(3, 2), |_, x: Tensor<2>| x));
    assert_says(result, &["`idle.weight`", "no gradient"]);
}

#[test]
fn randomness_from_outside_burn_is_caught() {
    let result = train(|chain| {
        let calls = Cell::new(0);
        chain.layer("noisy", linear(3, 2), move |layer, x: Tensor<2>| {
            layer.forward(x) + noise([4, 2], calls.replace(calls.get() + 1))
        })
    });
    assert_says(result, &["unit `noisy` gave another result"]);
}

#[test]
fn a_tie_must_match_and_a_refused_unit_leaves_nothing() -> Result<()> {
    let (mut chain, first) = (empty(), linear(3, 2)(&Device::flex()));
    let weight = first.weight.clone();
    chain.layer("first", move |_| first.clone(), Linear::forward::<2>)?;
    let build = move |device: &Device| (linear(2, 2)(device), weight.clone());
    let result = chain.set_dtype(FloatDType::BF16).layer("second", build, |_, x: Tensor<2>| x);
    assert_says(result, &["`second.1` ([3, 2] bf16, trainable) is a clone of `first.weight` ([3, 2] fp32"]);
    assert_eq!((chain.params().len(), chain.units().len()), (2, 1));
    Ok(())
}

#[test]
fn declare_may_only_adjust() {
    let rename = |spec: ParamSpec| ParamSpec::new("other", spec.shape(), spec.dtype());
    for declare in [rename, ParamSpec::statistic] {
        let mut chain = empty();
        let result = chain.declare(declare).layer("a", linear(3, 2), Linear::forward::<2>);
        assert_says(result, &["`declare` replaced `a.weight`"]);
    }
}

#[test]
fn declare_may_not_turn_floats_into_integers_or_back() {
    let mut chain = empty();
    chain.declare(|spec| spec.frozen().with_dtype(zero_partition::DType::I8));
    assert_says(chain.layer("a", linear(3, 2), Linear::forward::<2>), &["changed `a.weight` from fp32 to"]);
    chain.declare(|spec| spec.with_dtype(zero_partition::DType::F32));
    let build = |device: &Device| Param::initialized(ParamId::new(), Tensor::<1, Int>::zeros([2], device));
    assert_says(chain.layer("order", build, |_, x: Tensor<2>| x), &["changed `order` from", "to fp32"]);
}

#[test]
fn errors_can_be_matched() {
    let error = Value::from(noise([2], 0)).bool::<3>().unwrap_err();
    assert!(matches!(error, Error::Mismatch { rank: 3, kind: "Bool", dtype: DType::F32, .. }), "{error:?}");
    let build = |_: &Device| -> Linear { panic!("no such size") };
    let error = empty().layer("broken", build, Linear::forward::<2>).unwrap_err();
    assert!(matches!(error, Error::Unit { unit, .. } if unit == "broken"));
}

#[test]
fn a_module_must_be_built_the_same_each_time() {
    let result = train(|chain| {
        let width = Cell::new(2);
        chain.layer("growing", move |device| linear(3, width.replace(3))(device), Linear::forward::<2>)
    });
    assert_says(result, &["`growing.weight`", "build the same module each time"]);
}

#[test]
fn the_cores_initialiser_does_not_stand_in_for_the_modules() -> Result<()> {
    let mut chain = empty();
    chain.layer("a", linear(3, 2), Linear::forward::<2>)?;
    let (comm, config) = (Job::new().join()?, config(json!({})));
    let result = Setup::new(&comm, &config).weights(&Initialiser::new(0)).engine(chain);
    assert_says(result, &["`a.weight`", "the model's `initialiser`"]);
    Ok(())
}

#[test]
fn a_gradient_must_fit_its_output() -> Result<()> {
    let mut chain = empty();
    chain.layer("a", linear(3, 2), Linear::forward::<2>)?;
    let mut engine = Setup::new(&Job::new().join()?, &config(json!({}))).engine(chain)?;
    let (_, handle) = engine.forward(&micro_batch(0))?;
    let result = engine.backward(handle, vec![Some(noise([2, 4], 0).into())]);
    assert_says(result, &["output 0 is F32 of shape [4, 2], but its gradient is F32 of shape [2, 4]"]);
    Ok(())
}

#[test]
fn an_unsupported_dtype_is_refused() -> Result<()> {
    let config = config(json!({"bf16": {"enabled": true}}));
    let mut engine = Setup::new(&Job::new().join()?, &config).engine(squares(empty())?)?;
    let wide = Tensor::<1, Int>::zeros([2], (&Device::flex(), DType::U64));
    assert_says(engine.eval_batch(&[MicroBatch::new(1.0).input("x", wide.into())]), &["U64 tensors are not"]);
    Ok(())
}
