//! Mistakes that would train the wrong thing in silence.

use anyhow::Result;
use candle_core::{D, DType, Module, Tensor};
use candle_nn::{Init, VarBuilder};
use zero_candle::layers::{Embedding, LayerNorm, Linear};
use zero_candle::ops::{self, Attention, Gelu};
use zero_candle::{Chain, Context};
use zero_partition::{Config, Job, MicroBatch, Model, ParamSpec, Setup};

use crate::twins::{CPU, assert_close, config, tokens, uniform};

fn linear(vb: VarBuilder) -> candle_core::Result<Linear> {
    Linear::no_bias(2, 2, vb)
}

fn names(chain: &Chain) -> Vec<(&str, bool)> {
    chain.params().iter().map(|spec| (spec.name(), spec.is_trainable())).collect()
}

fn frozen_if(part: &'static str) -> impl Fn(ParamSpec) -> ParamSpec + Send + Sync {
    move |spec| if spec.name().contains(part) { spec.frozen() } else { spec }
}

#[test]
fn contains_tensor_follows_the_files_or_is_refused() -> Result<()> {
    let head = |vb: VarBuilder| linear(if vb.contains_tensor("weight") { vb } else { vb.root().pp("table") });
    let start = || {
        let mut chain = Chain::new(DType::F32, CPU);
        chain.layer("table", linear).unwrap();
        chain
    };
    let text = start().layer("head", head).unwrap_err().to_string();
    assert!(text.contains("asked for `head.weight`") && text.contains("Chain::stored"), "{text}");
    assert_eq!(start().stored(["table.weight", "head.weight"]).layer("head", head)?.params().len(), 2);
    assert_eq!(start().stored(["table.weight"]).layer("head", head)?.params().len(), 1);
    Ok(())
}

#[test]
fn declarations_add_up_or_are_refused() -> Result<()> {
    let mut chain = Chain::new(DType::F32, CPU);
    chain.declare(frozen_if("base")).declare(frozen_if("norm"));
    chain.layer("base", linear)?.layer("norm", linear)?.layer("lora", linear)?;
    chain.declare(frozen_if("tail")).layer("tail", linear)?;
    assert_eq!(Vec::from_iter(names(&chain).iter().map(|name| name.1)), [false, false, true, false]);
    let text = chain.layer("base.1", linear).unwrap_err().to_string();
    assert!(text.contains("`base.1.weight` is adjusted by an earlier `declare`"), "{text}");

    chain.declare(frozen_if("lora"));
    let error = Setup::new(&Job::new().join()?, &config()).engine(chain).unwrap_err();
    assert!(error.is_bad_input() && error.to_string().contains("`declare` came after all 4"), "{error}");
    Ok(())
}

#[test]
fn a_failed_unit_leaves_the_chain_as_it_was() -> Result<()> {
    let mut chain = Chain::new(DType::F32, CPU);
    chain.layer("first", linear)?;
    let failing = |vb: VarBuilder| {
        vb.root().get((2, 2), "first.weight")?;
        vb.get(3, "weight")?;
        Linear::new(0, 0, vb)
    };
    assert!(chain.layer("second", failing).is_err());
    assert_eq!(names(&chain), [("first.weight", true)]);
    assert_eq!(chain.layer("second", linear)?.params()[1].shape(), [2, 2]);
    Ok(())
}

#[test]
fn padding_on_either_side_is_hidden_as_a_document() -> Result<()> {
    let x = uniform(0, 2 * 7, 8).reshape((2, 7, 8))?;
    let bounds = ops::document_bounds(&[[4, 3], [2, 5]], CPU)?;
    for options in [Attention::bidirectional(4), Attention::causal(4)] {
        let padded = ops::attention(&x, &x, &x, &options.clone().documents(&bounds))?;
        for (row, start, len) in [(0, 0, 4), (1, 2, 5)] {
            let alone = x.get(row)?.narrow(0, start, len)?;
            let want = ops::attention(&alone, &alone, &alone, &options)?;
            assert_close("attention", &padded.get(row)?.narrow(0, start, len)?, &want);
        }
    }
    Ok(())
}

const WIDTH: usize = 32;
type Op = fn(&Tensor) -> candle_core::Result<Tensor>;
const SOFTMAX: Op = |x| ops::softmax(x, D::Minus1);
const GELU: Op = |x| ops::gelu(x, Gelu::Tanh);

/// One transformer block whose queries, keys and values come from one matrix.
fn transformer(dtype: DType, frozen: &'static str, softmax: Op, activation: Op) -> Result<Chain> {
    let mut chain = Chain::new(dtype, CPU);
    chain.declare(frozen_if(frozen)).layer("table", |vb| Embedding::new(11, WIDTH, vb))?;
    chain.layer("block", |vb| {
        let init = Init::Randn { mean: 0.0, stdev: (WIDTH as f64).sqrt().recip() };
        let (norm, qkv) = (
            LayerNorm::new(WIDTH, 1e-5, vb.pp("norm"))?,
            vb.get_with_hints((3 * WIDTH, WIDTH), "qkv", init)?,
        );
        let (up, down) = (Linear::new(WIDTH, WIDTH, vb.pp("up"))?, Linear::new(WIDTH, WIDTH, vb.pp("down"))?);
        Ok(move |x: &Tensor| {
            let parts = ops::linear(&norm.forward(x)?, &qkv, None, None)?.chunk(3, 1)?;
            let [q, k, v] = [0, 1, 2].map(|part| parts[part].contiguous());
            let weights = softmax(&(q?.matmul(&k?.t()?)? / (WIDTH as f64).sqrt())?)?;
            let x = (x + weights.matmul(&v?)?)?;
            &x + down.forward(&activation(&up.forward(&x)?)?)?
        })
    })?;
    chain.unit("head", |vb| {
        let head = Linear::no_bias(WIDTH, 11, vb)?;
        Ok(move |x: &[Tensor], context: &Context| {
            Ok(vec![ops::cross_entropy(&x[0], head.weight(), &context.labels()[0], context.records())?])
        })
    })?;
    Ok(chain)
}

fn check(chain: Chain, seed: usize) -> Result<()> {
    let batch = MicroBatch::new(12.0).input("ids", tokens(seed, 12, 11)).label(tokens(seed + 1, 12, 11));
    Ok(Setup::new(&Job::new().join()?, &Config::default()).seed(seed as u64).check_backward(chain, &batch)?)
}

#[test]
fn the_first_step_check_finds_a_fused_qkv_behind_an_op_with_no_backward() -> Result<()> {
    for (seed, dtype) in [DType::F32, DType::BF16, DType::F16].into_iter().enumerate() {
        for activation in [GELU, ops::relu] {
            check(transformer(dtype, "nothing", SOFTMAX, activation)?, seed)?;
        }
        // Where the matrix is frozen, the harm is to the units before it.
        for (frozen, fault) in
            [("nothing", "`block.qkv` in unit `block`"), ("block", "input 0 of unit `block`")]
        {
            let chain = transformer(dtype, frozen, candle_nn::ops::softmax_last_dim, GELU)?;
            let text = check(chain, seed).unwrap_err().to_string();
            assert!(
                text.contains(fault) && !text.contains("`block.up") && !text.contains("`head`"),
                "{text}"
            );
        }
    }
    Ok(())
}

#[test]
fn the_first_step_check_finds_candles_gelu_in_fp16() -> Result<()> {
    check(transformer(DType::F16, "nothing", SOFTMAX, |x| GELU(&(x * 64.0)?))?, 0)?;
    let text = check(transformer(DType::F16, "nothing", SOFTMAX, |x| (x * 64.0)?.gelu())?, 0)
        .unwrap_err()
        .to_string();
    assert!(text.contains("`block.up.weight` in unit `block` is not finite"), "{text}");
    Ok(())
}

/// As in T5, a block passes on its position bias with the mask added, and a second block takes that too.
fn biased_attention(masked: f32, softmax: Op) -> Result<Chain> {
    let mut chain = Chain::new(DType::F32, CPU);
    chain.layer("table", |vb| Embedding::new(11, WIDTH, vb))?;
    for name in ["first", "second"] {
        chain.unit(name, |vb| {
            let init = Init::Randn { mean: 0.0, stdev: (WIDTH as f64).sqrt().recip() };
            let (qkv, bias) = (
                vb.get_with_hints((3 * WIDTH, WIDTH), "qkv", init)?,
                vb.get_with_hints((12, 12), "bias", init)?,
            );
            let mask = (0..12 * 12).map(|at| if at % 12 > at / 12 { masked } else { 0.0 });
            let mask = Tensor::from_iter(mask, CPU)?.reshape((12, 12))?;
            Ok(move |x: &[Tensor], _: &Context| {
                let bias = (&bias + x.get(1).unwrap_or(&mask))?;
                let parts = ops::linear(&x[0], &qkv, None, None)?.chunk(3, 1)?;
                let [q, k, v] = [0, 1, 2].map(|part| parts[part].contiguous());
                let weights = softmax(&((q?.matmul(&k?.t()?)? / (WIDTH as f64).sqrt())? + &bias)?)?;
                Ok(vec![(&x[0] + weights.matmul(&v?)?)?, bias])
            })
        })?;
    }
    chain.unit("loss", |_| Ok(|x: &[Tensor], _: &Context| Ok(vec![x[0].sqr()?.sum_all()?])))?;
    Ok(chain)
}

#[test]
fn the_first_step_check_sees_past_a_mask_that_flows_between_units() -> Result<()> {
    for masked in [f32::NEG_INFINITY, f32::MIN, -1e9] {
        check(biased_attention(masked, SOFTMAX)?, 0)?;
        let text =
            check(biased_attention(masked, candle_nn::ops::softmax_last_dim)?, 0).unwrap_err().to_string();
        for unit in ["first", "second"] {
            assert!(text.contains(&format!("`{unit}.qkv` in unit `{unit}` explains")), "{masked}: {text}");
        }
    }
    Ok(())
}

#[test]
fn the_first_step_check_reports_what_it_could_not_check() -> Result<()> {
    let mut chain = Chain::new(DType::F32, CPU);
    chain.unit("router", |vb| {
        let gate = vb.get_with_hints(2, "gate", Init::Const(1.0))?;
        Ok(move |_: &[Tensor], _: &Context| {
            let tied = gate.to_vec1::<f32>()? == [1.0; 2];
            Ok(vec![gate.narrow(0, 0, 1 + usize::from(tied))?.sqr()?])
        })
    })?;
    chain.unit("loss", |_| Ok(|x: &[Tensor], _: &Context| Ok(vec![x[0].sum_all()?])))?;
    let text = check(chain, 0).unwrap_err().to_string();
    assert!(text.contains("`router.gate` in unit `router` could not be checked"), "{text}");
    Ok(())
}
