//! What else burn's modules can hold and return.

use anyhow::Result;
use burn::module::{Lora, Param, ParamId};
use burn::nn::{
    BatchNorm, BatchNormConfig, Identity, LayerNorm, LayerNormConfig, Linear, LinearConfig, LinearLayout,
};
use burn::prelude::*;
use burn::tensor::{DType, Distribution, FloatDType};
use serde_json::json;
use zero_burn::{Chain, Value};
use zero_partition::testing::{check_model, on_ranks};
use zero_partition::{Checkpoints, Init, Job, MicroBatch, Model, Setup};

use crate::{assert_close, config, noise, numbers, weights};

pub fn empty() -> Chain {
    Chain::new(FloatDType::F32, &Device::flex())
}

pub fn linear(inputs: usize, outputs: usize) -> impl Fn(&Device) -> Linear {
    move |device| LinearConfig::new(inputs, outputs).init(device)
}

/// Ends a chain in a unit with no weights, whose loss is the sum of squares.
pub fn squares(mut chain: Chain) -> Result<Chain> {
    let build = |_: &Device| Identity::new();
    chain.layer("loss", build, |_, x: Tensor<2>| x.cast(FloatDType::F32).square().sum())?;
    Ok(chain)
}

/// Four rows of three columns.
pub fn micro_batch(index: usize) -> MicroBatch<Value> {
    MicroBatch::new(4.0).input("x", noise([4, 3], index).into())
}

fn check(build: impl Fn() -> Result<Chain> + Sync) -> Result<()> {
    Ok(check_model(|| squares(build()?), |index| Ok(micro_batch(index)))?)
}

#[test]
fn weights_start_from_their_modules_initialisers_on_any_ranks() -> Result<()> {
    let draw = |ranks, seed, changes| {
        let config = config(changes);
        let draw = |comm| {
            let mut chain = empty();
            chain.declare(|spec| if spec.name() == "b.bias" { spec.init(Init::Constant(0.0)) } else { spec });
            for name in ["a", "b"] {
                chain.layer(name, linear(25, 25), Linear::forward::<2>)?;
            }
            chain.layer("norm", |device| LayerNormConfig::new(2).init(device), LayerNorm::forward::<2>)?;
            let eager =
                |device: &Device| Param::from_tensor(Tensor::<1>::random([9], Distribution::Default, device));
            chain.layer("eager", eager, |scale, x: Tensor<1>| x * scale.val())?;
            weights(Setup::new(&comm, &config).seed(seed).engine(chain)?.partition())
        };
        anyhow::Ok(on_ranks(ranks, draw)?.remove(0))
    };
    let (first, other) = (draw(1, 0, json!({}))?, draw(1, 1, json!({}))?);
    assert_eq!(draw(4, 0, json!({}))?, first);
    assert_eq!(
        draw(2, 0, json!({"zero_optimization": {"stage": 3, "offload_param": {"device": "cpu"}}}))?,
        first
    );
    assert!(first["a.weight"] != other["a.weight"] && first["eager"] != other["eager"]);
    assert_ne!(first["a.weight"], first["b.weight"]);
    // burn's `Linear` is uniform within one over the root of its inputs.
    let largest = first["a.weight"].iter().fold(0f32, |most, value| most.max(value.abs()));
    assert!(0.19 < largest && largest <= 0.2, "{largest}");
    assert_eq!([&first["norm.gamma"], &first["norm.beta"]], [&[1.0; 2], &[0.0; 2]]);
    assert_eq!(first["b.bias"], [0.0; 25]);
    Ok(())
}

#[test]
fn declaring_a_unit_draws_no_weight() -> Result<()> {
    let (module, mut chain) = (linear(3, 2)(&Device::flex()), empty());
    let weight = module.weight.clone();
    chain.layer("lazy", move |_| module.clone(), Linear::forward::<2>)?;
    assert!(!weight.is_initialized() && chain.params()[0].is_trainable());
    assert_eq!(chain.params()[0].shape(), [3, 2]);
    Ok(())
}

#[test]
fn modules_that_are_moved_in_and_drawn_at_declaration_differ() -> Result<()> {
    let draw = |ranks, seed| {
        let draw = |comm| {
            let (mut chain, device) = (empty(), Device::flex());
            for name in ["a", "b"] {
                let block = linear(3, 3)(&device);
                let build = move |_: &Device| block.clone().apply_lora(Lora::new(2, 4.0));
                chain.layer(name, build, Linear::forward::<2>)?;
            }
            for name in ["c", "d"] {
                let block = LinearConfig::new(3, 2).with_layout(LinearLayout::Col).init(&device);
                chain.layer(name, move |_| block.clone(), Linear::forward::<2>)?;
            }
            weights(Setup::new(&comm, &config(json!({}))).seed(seed).engine(chain)?.partition())
        };
        anyhow::Ok(on_ranks(ranks, draw)?.remove(0))
    };
    let (first, other) = (draw(1, 0)?, draw(1, 1)?);
    assert_ne!(first["a.weight"], first["b.weight"]);
    assert_ne!(first["a.weight.lora.a"], first["b.weight.lora.a"]);
    assert_ne!(first["c.weight"], first["d.weight"]);
    assert_eq!(draw(2, 0)?, first);
    // The seed reaches the factors, which `build` makes anew, but not the base.
    assert_ne!(first["a.weight.lora.a"], other["a.weight.lora.a"]);
    assert_eq!(first["a.weight"], other["a.weight"]);
    Ok(())
}

#[test]
fn draws_between_units_differ() -> Result<()> {
    let list = |device: &Device| {
        let mut chain = empty();
        let [first, second, third] = ["a", "b", "b"].map(|name| {
            chain.layer(name, |_| Identity::new(), |_, x: Tensor<2>| x).unwrap();
            numbers(Tensor::<1>::random([4], Distribution::Default, device))
        });
        assert!(first != second && second != third && first != third, "{first:?} {second:?} {third:?}");
        Identity::new()
    };
    // Inside another chain's `build`, this test has the generator to itself.
    empty().layer("outer", list, |_, x: Tensor<2>| x)?;
    Ok(())
}

#[test]
fn a_column_major_weight_is_read_as_it_computes_unless_burn_loads_it() -> Result<()> {
    let build = |device: &Device| {
        LinearConfig::new(2, 2).with_bias(false).with_layout(LinearLayout::Col).init(device)
    };
    let (device, stored) = (Device::flex(), [1f32, 2.0, 3.0, 4.0]);
    let file = |_: &zero_partition::ParamSpec, _: usize, out: zero_partition::device::SliceMut<'_>| {
        out.typed().unwrap().copy_from_slice(&stored);
        Ok(())
    };
    assert_eq!(numbers(zero_burn::load(build(&device), "", &file)?.weight.val()), stored);

    // What burn's loaders do with each tensor of a file.
    let loaded = move |device: &Device| {
        let Linear { weight, bias } = build(device);
        let (id, tensor) = (weight.id, Tensor::<1>::from_floats(stored, device).reshape([2, 2]));
        Linear { weight: weight.transform_for_load(tensor, id), bias }
    };
    let mut chain = empty();
    chain.layer("a", loaded, Linear::forward::<2>)?;
    let engine = Setup::new(&Job::new().join()?, &config(json!({}))).engine(chain)?;
    assert_eq!(weights(engine.partition())?["a.weight"], [1.0, 3.0, 2.0, 4.0]);
    Ok(())
}

fn normalised() -> Result<Chain> {
    let mut chain = empty();
    chain.layer("norm", |device| BatchNormConfig::new(3).init(device), BatchNorm::forward::<2>)?;
    chain.layer("out", linear(3, 2), Linear::forward::<2>)?;
    Ok(chain)
}

#[test]
fn running_statistics_move_once_a_micro_batch_and_are_checkpointed() -> Result<()> {
    // The first rank's micro-batches, through plain burn. Nothing before the norm trains.
    let plain = BatchNormConfig::new(3).init(&Device::flex().autodiff());
    for index in [0, 2, 4, 6] {
        let _ = plain.forward(noise([4, 3], index).autodiff());
    }
    let plain = plain.valid();

    let (config, folder) = (config(json!({})), tempfile::tempdir()?);
    let mut results = on_ranks(2, |comm| {
        let mut engine = Setup::new(&comm, &config).engine(squares(normalised()?)?)?;
        for step in 0..2 {
            engine.train_batch(&[0, 2].map(|at| micro_batch(4 * step + at + comm.rank())))?;
            engine.eval_batch(&[micro_batch(9)])?;
        }
        let mut checkpoints = Checkpoints::open(&comm, folder.path())?;
        checkpoints.save(engine.partition(), json!({}))?;
        checkpoints.wait()?;
        anyhow::Ok((weights(engine.partition())?, engine.eval_batch(&[micro_batch(9)])?.mean()))
    })?;
    let (trained, loss) = results.remove(0);
    assert_eq!(trained["norm.running_mean"], numbers(plain.running_mean.value()));
    assert_eq!(trained["norm.running_var"], numbers(plain.running_var.value()));

    let comm = Job::new().join()?;
    let newest = Checkpoints::open(&comm, folder.path())?.newest()?.unwrap();
    let mut engine = Setup::new(&comm, &config).resume(&newest).engine(squares(normalised()?)?)?;
    assert_eq!(engine.eval_batch(&[micro_batch(9)])?.mean(), loss);
    // Evaluation normalises by the statistics, as the plain modules do with the same weights.
    let source = |spec: &zero_partition::ParamSpec, _: usize, out: zero_partition::device::SliceMut<'_>| {
        out.typed().unwrap().copy_from_slice(&trained[spec.name()]);
        Ok(())
    };
    let norm = zero_burn::load(plain, "norm", &source)?;
    let out = zero_burn::load(linear(3, 2)(&Device::flex()), "out", &source)?;
    let want = numbers(out.forward(norm.forward(noise([4, 3], 9))).square().sum() / 4.0);
    assert_close("the loss", &[loss as f32], &want, 1e-6);
    Ok(())
}

#[test]
fn the_contract_holds_with_running_statistics() -> Result<()> {
    check(normalised)
}

#[test]
fn lora_trains_only_its_factors() -> Result<()> {
    let build = || {
        let mut chain = empty();
        for name in ["a", "b"] {
            chain.layer(
                name,
                |device| linear(3, 3)(device).apply_lora(Lora::new(2, 4.0)),
                Linear::forward::<2>,
            )?;
        }
        Ok(chain)
    };
    let chain: Chain = build()?;
    let trainable: Vec<_> =
        chain.params().iter().filter(|spec| spec.is_trainable()).map(|spec| spec.name()).collect();
    assert_eq!(trainable, ["a.weight.lora.a", "a.weight.lora.b", "b.weight.lora.a", "b.weight.lora.b"]);
    check(build)
}

#[derive(Module, Debug)]
struct Odd {
    columns: Linear,
    /// One layer, used twice.
    twice: [Linear; 2],
    order: Param<Tensor<1, Int>>,
    hidden: Param<Tensor<2, Bool>>,
    constant: Tensor<2>,
}

#[test]
fn the_contract_holds_with_column_major_shared_integer_and_boolean_parameters() -> Result<()> {
    let build = |device: &Device| {
        let shared = linear(2, 2)(device);
        Odd {
            columns: LinearConfig::new(3, 2).with_layout(LinearLayout::Col).init(device),
            twice: [shared.clone(), shared],
            order: Param::initialized(ParamId::new(), Tensor::from_data([1, 0, 1], device)),
            hidden: Param::initialized(ParamId::new(), Tensor::from_data([[false, false, true]], device)),
            constant: Tensor::full([1, 3], 0.5, device),
        }
    };
    check(|| {
        let mut chain = empty();
        chain.layer("odd", build, |odd, x: Tensor<2>| {
            let x = odd.twice.iter().fold(odd.columns.forward(x), |x, layer| layer.forward(x));
            x.select(1, odd.order.val()).mask_fill(odd.hidden.val().expand([4, 3]), 0.0)
                + odd.constant.clone()
        })?;
        assert_eq!(chain.params().len(), 6);
        Ok(chain)
    })
}

#[test]
fn the_contract_holds_with_side_outputs() -> Result<()> {
    check(|| {
        let mut chain = empty();
        chain.unit("fork", linear(3, 3), |fork, x, _| {
            let y = fork.forward(x[0].float::<2>()?);
            let (auxiliary, empty) = (y.clone().square().mean(), Tensor::<2>::empty([4, 0], &y.device()));
            let ignored = y.clone().exp();
            let (view, weight) = (y.clone().transpose(), fork.weight.val());
            Ok(vec![
                y.into(),
                auxiliary.into(),
                view.into(),
                weight.into(),
                x[0].clone(),
                empty.into(),
                ignored.into(),
            ])
        })?;
        chain.layer("frozen", |device| linear(3, 3)(device).freeze(), Linear::forward::<2>)?;
        chain.unit("join", linear(3, 3), |join, x, _| {
            assert_eq!(x[5].float::<2>()?.dims(), [4, 0]);
            let y = join.forward(x[0].float::<2>()?)
                + x[1].float::<1>()?.unsqueeze()
                + x[2].float::<2>()?.transpose();
            Ok(vec![(y + x[4].float::<2>()?.matmul(x[3].float()?)).into()])
        })?;
        Ok(chain)
    })
}

#[test]
fn units_may_differ_in_dtype_and_inputs_are_cast() -> Result<()> {
    let config = config(json!({"bf16": {"enabled": true}}));
    let mut chain = Chain::new(zero_burn::compute_dtype(&config), &Device::flex());
    chain.layer("norm", |device| BatchNormConfig::new(3).init(device), BatchNorm::forward::<2>)?;
    chain.set_dtype(FloatDType::F32).layer("head", linear(3, 2), |head, x: Tensor<2>| {
        assert_eq!((x.dtype(), head.weight.dtype()), (DType::BF16, DType::F32));
        head.forward(x.cast(FloatDType::F32))
    })?;
    let mut engine = Setup::new(&Job::new().join()?, &config).engine(squares(chain)?)?;
    let mut step = || engine.train_batch(&[micro_batch(0)]).map(|(loss, _)| loss.mean());
    assert!(step()? > step()?);
    Ok(())
}

#[test]
fn a_loss_outside_the_model_trains_like_one_inside() -> Result<()> {
    let (comm, config) = (Job::new().join()?, config(json!({})));
    let mut inside = Setup::new(&comm, &config).engine(squares(normalised()?)?)?;
    inside.train_batch(&[micro_batch(0)])?;

    let mut outside = Setup::new(&comm, &config).engine(normalised()?)?;
    let (outputs, handle) = outside.forward(&micro_batch(0))?;
    let y = outputs[0].float::<2>()?.autodiff().require_grad();
    let gradients = (y.clone().square().sum() / 4.0).backward();
    outside.backward(handle, vec![y.grad(&gradients).map(Value::from)])?;
    outside.step()?;
    assert_eq!(weights(outside.partition())?, weights(inside.partition())?);
    Ok(())
}
