//! Tensors that pass through units: the decoder's tokens and a mask pass through the encoder, and the encoder's
//! output passes through the decoder, gathering a gradient from each block. One table is tied in three places.

use anyhow::Result;
use candle_core::{Module, Tensor};
use candle_nn::VarBuilder;
use zero_candle::layers::{LayerNorm, Linear};
use zero_candle::ops;
use zero_partition::testing::check_model;

use crate::twins::{Blueprint, CPU, RANDOM, Sample, Unit, tokens};

const WIDTH: usize = 6;
const VOCABULARY: usize = 11;

struct Attention {
    norm: LayerNorm,
    projections: [Linear; 3],
}

impl Attention {
    fn new(vb: VarBuilder) -> candle_core::Result<Self> {
        let linear = |name| Linear::no_bias(WIDTH, WIDTH, vb.pp(name));
        Ok(Self {
            norm: LayerNorm::new(WIDTH, 1e-5, vb.pp("norm"))?,
            projections: [linear("q")?, linear("k")?, linear("v")?],
        })
    }

    /// `visible` is u8, and says which rows of `memory` may be seen.
    fn forward(&self, x: &Tensor, memory: &Tensor, visible: &Tensor) -> candle_core::Result<Tensor> {
        let [q, k, v] = &self.projections;
        let scores = q.forward(&self.norm.forward(x)?)?.matmul(&k.forward(memory)?.t()?)?;
        let hidden = Tensor::full(-1e9f32, scores.shape(), CPU)?;
        let scores = visible.broadcast_as(scores.shape())?.where_cond(&scores, &hidden)?;
        x + ops::softmax(&scores, 1)?.matmul(&v.forward(memory)?)?
    }
}

/// What flows is the source, its mask and the target: each first as tokens, then as states.
fn unit(index: usize, vb: VarBuilder) -> candle_core::Result<Unit> {
    let table = || vb.root().get_with_hints((VOCABULARY, WIDTH), "shared", RANDOM);
    Ok(match index {
        0 | 2 => {
            let table = table()?;
            Box::new(move |x, _, _| {
                let mut x = x.to_vec();
                x[index] = ops::embedding(&table, &x[index])?;
                Ok(x)
            })
        }
        1 => {
            let attention = Attention::new(vb)?;
            Box::new(move |x, _, _| Ok([&[attention.forward(&x[0], &x[0], &x[1])?], &x[1..]].concat()))
        }
        3 | 4 => {
            let (own, cross) = (Attention::new(vb.pp("self"))?, Attention::new(vb.pp("cross"))?);
            Box::new(move |x, _, _| {
                let causal = Tensor::tril2(x[2].dim(0)?, x[1].dtype(), CPU)?;
                let target = cross.forward(&own.forward(&x[2], &x[2], &causal)?, &x[0], &x[1])?;
                Ok([&x[..2], &[target]].concat())
            })
        }
        _ => {
            let table = table()?;
            Box::new(move |x, labels, _| Ok(vec![ops::cross_entropy(&x[2], &table, &labels[0], false)?]))
        }
    })
}

const MODEL: Blueprint = Blueprint { units: 6, build: unit, declare: |spec| spec };

fn sample(index: usize) -> Sample {
    let (source, target) = (3 + index, 7 - index);
    let visible = Tensor::from_iter((0..source).map(|at| u8::from(at + 1 < source)), CPU).unwrap();
    Sample {
        weight: target,
        inputs: vec![tokens(index, source, VOCABULARY), visible, tokens(10 + index, target, VOCABULARY)],
        labels: vec![tokens(20 + index, target, VOCABULARY)],
    }
}

#[test]
fn an_encoder_decoder_has_the_unsharded_gradients() -> Result<()> {
    MODEL.check_gradients(sample).map(drop)
}

#[test]
fn the_adapter_keeps_the_contract() -> Result<()> {
    Ok(check_model(|| MODEL.chain(), |index| Ok(sample(index).micro_batch()))?)
}
