//! Several dtypes in one unit.

use anyhow::Result;
use burn::module::{Lora, Param};
use burn::nn::{BatchNormConfig, Linear};
use burn::prelude::*;
use burn::tensor::FloatDType::{BF16, F32};
use serde_json::json;
use zero_burn::Chain;
use zero_partition::testing::{check_model, on_ranks};
use zero_partition::{DType, Init, Job, Model, Setup, bf16};

use crate::modules::{linear, micro_batch, squares};
use crate::plain::AdamW;
use crate::{assert_close, config, noise, numbers, weights};

fn rounded<const D: usize>(tensor: Tensor<D>) -> Tensor<D> {
    tensor.cast(BF16).cast(F32)
}

fn adapted(device: &Device) -> Linear {
    linear(3, 2)(device).apply_lora(Lora::new(2, 4.0))
}

fn fp32_lora_on_bf16() -> Result<Chain> {
    let mut chain = Chain::new(BF16, &Device::flex());
    chain.declare(|spec| match spec.name() {
        "a.weight" => spec,
        // Not zeros, so that both factors have a gradient from the first step.
        "a.weight.lora.b" => spec.with_dtype(DType::F32).init(Init::Normal { mean: 0.0, std: 0.5 }),
        _ => spec.with_dtype(DType::F32),
    });
    chain.layer("a", adapted, |layer, x: Tensor<2>| {
        assert_eq!((layer.weight.base().dtype(), layer.weight.val().dtype()), (BF16.into(), F32.into()));
        layer.forward(x.cast(F32))
    })?;
    squares(chain)
}

#[test]
fn fp32_adapters_on_a_bf16_base_match_plain_burn_in_fp32() -> Result<()> {
    let chain = fp32_lora_on_bf16()?;
    for spec in chain.params() {
        assert_eq!(spec.dtype(), if spec.name() == "a.weight" { DType::BF16 } else { DType::F32 });
        assert_eq!(spec.is_trainable(), spec.name().contains("lora"));
    }
    let config = config(json!({"bf16": {"enabled": true}}));
    let mut results = on_ranks(2, |comm| {
        let mut engine = Setup::new(&comm, &config).engine(fp32_lora_on_bf16()?)?;
        let (first, mut norms) = (weights(engine.partition())?, Vec::new());
        for step in 0..3 {
            let (_, report) = engine.train_batch(&[micro_batch(2 * step + comm.rank())])?;
            norms.extend(report.grad_norm().map(|norm| norm as f32));
        }
        anyhow::Ok((first, norms, weights(engine.partition())?))
    })?;
    let (first, norms, last) = results.remove(0);
    let fits_bf16 = |name: &str| first[name].iter().all(|&value| bf16::from_f32(value).to_f32() == value);
    assert!(fits_bf16("a.weight") && !fits_bf16("a.weight.lora.a"));

    // The same sums, written out on fp32 tensors.
    let device = Device::flex().autodiff();
    let tensor = |name: &str, dims: [usize; 2]| {
        Tensor::<2>::from_data(TensorData::new(first[name].clone(), dims), &device)
    };
    let (base, bias) = (tensor("a.weight", [3, 2]), tensor("a.bias", [1, 2]));
    let mut factors =
        [tensor("a.weight.lora.a", [3, 2]), tensor("a.weight.lora.b", [2, 2])].map(Param::from_tensor);
    let (mut optimizer, mut want) = (AdamW::default(), Vec::new());
    for step in 0..3 {
        let x =
            rounded(Tensor::cat(vec![noise([4, 3], 2 * step), noise([4, 3], 2 * step + 1)], 0)).autodiff();
        let weight = base.clone() + factors[0].val().matmul(factors[1].val()) * 2.0;
        let loss = (x.matmul(weight) + bias.clone()).square().sum() / 8.0;
        let norm;
        (factors, norm) = optimizer.step(factors, &loss);
        want.push(norm);
    }
    // Only the order of fp32 sums differs. A factor or a gradient rounded to bf16 would move a norm by about 1e-3.
    for (norm, want) in norms.iter().zip(&want) {
        assert_close("the norm's ratio", &[norm / want], &[1.0], 1e-5);
    }
    assert_eq!(norms.len(), 3);
    for (name, factor) in ["a.weight.lora.a", "a.weight.lora.b"].into_iter().zip(factors) {
        assert_close(name, &last[name], &numbers(factor.val()), 1e-5);
    }
    assert_eq!(last["a.weight"], first["a.weight"]);
    Ok(())
}

#[test]
fn the_contract_holds_with_fp32_adapters_on_a_bf16_base() -> Result<()> {
    Ok(check_model(fp32_lora_on_bf16, |index| Ok(micro_batch(index)))?)
}

#[test]
fn a_batch_norm_keeps_fp32_statistics_beside_a_bf16_layer() -> Result<()> {
    let mut chain = Chain::new(BF16, &Device::flex());
    chain
        .declare(|spec| if spec.name().starts_with("block.0.") { spec.with_dtype(DType::F32) } else { spec });
    let build = |device: &Device| (BatchNormConfig::new(3).init(device), linear(3, 2)(device));
    chain.layer("block", build, |(norm, out), x: Tensor<2>| {
        out.forward(norm.forward(x.cast(F32)).cast(BF16))
    })?;
    let config = config(json!({"bf16": {"enabled": true}}));
    let mut engine = Setup::new(&Job::new().join()?, &config).engine(squares(chain)?)?;
    engine.train_batch(&[0, 1].map(micro_batch))?;

    let plain = BatchNormConfig::new(3).init(&Device::flex().autodiff());
    for index in [0, 1] {
        let _ = plain.forward(rounded(noise([4, 3], index)).autodiff());
    }
    let (trained, plain) = (weights(engine.partition())?, plain.valid());
    assert_eq!(trained["block.0.running_mean"], numbers(plain.running_mean.value()));
    assert_eq!(trained["block.0.running_var"], numbers(plain.running_var.value()));
    Ok(())
}

#[test]
fn a_tied_weight_has_the_dtype_that_its_first_use_was_given() -> Result<()> {
    let (mut chain, weight) = (Chain::new(BF16, &Device::flex()), linear(3, 2)(&Device::flex()).weight);
    chain.declare(|spec| if spec.name() == "first" { spec.with_dtype(DType::F32) } else { spec });
    for (name, dtype) in [("first", BF16), ("second", BF16), ("third", F32)] {
        let weight = weight.clone();
        chain.set_dtype(dtype).layer(name, move |_| weight.clone(), |_, x: Tensor<2>| x)?;
    }
    assert_eq!(Vec::from_iter(chain.params().iter().map(|spec| spec.dtype())), [DType::F32]);
    Ok(())
}
