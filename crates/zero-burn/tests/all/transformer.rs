//! A small language model with a tied head, frozen positions and an unused layer: whole, and as a chain.

use anyhow::Result;
use burn::module::Param;
use burn::nn::attention::generate_autoregressive_mask;
use burn::nn::transformer::{TransformerEncoderConfig, TransformerEncoderLayer};
use burn::nn::{Embedding, EmbeddingConfig, LayerNorm, LayerNormConfig, Linear, LinearConfig};
use burn::prelude::*;
use burn::tensor::FloatDType;
use burn::tensor::activation::log_softmax;
use zero_burn::{Chain, Value};
use zero_partition::MicroBatch;

const TOKENS: usize = 11;
const WIDTH: usize = 6;
pub const LENGTH: usize = 5;

#[derive(Module, Debug)]
struct Embed {
    tokens: Embedding,
    positions: Embedding,
}

impl Embed {
    fn new(device: &Device) -> Self {
        let table = |rows| EmbeddingConfig::new(rows, WIDTH).init(device);
        let Embedding { weight } = table(LENGTH);
        Self { tokens: table(TOKENS), positions: Embedding { weight: weight.set_require_grad(false) } }
    }

    fn forward(&self, tokens: Tensor<2, Int>) -> (Tensor<3>, Tensor<3, Bool>) {
        let mask = generate_autoregressive_mask(tokens.dims()[0], LENGTH, &tokens.device());
        (self.tokens.forward(tokens) + self.positions.weight.val().unsqueeze(), mask)
    }
}

fn block(dropout: f64, device: &Device) -> TransformerEncoderLayer {
    TransformerEncoderLayer::new(&TransformerEncoderConfig::new(WIDTH, 7, 2, 1).with_dropout(dropout), device)
}

#[derive(Module, Debug)]
struct Head {
    norm: LayerNorm,
    unused: Linear,
    /// The embedding's table, where the head stands alone.
    table: Option<Param<Tensor<2>>>,
}

impl Head {
    fn new(table: Option<Param<Tensor<2>>>, device: &Device) -> Self {
        Self {
            norm: LayerNormConfig::new(WIDTH).init(device),
            unused: LinearConfig::new(2, 3).init(device),
            table,
        }
    }

    fn loss(&self, x: Tensor<3>, table: Tensor<2>, labels: Tensor<2, Int>) -> Tensor<1> {
        let logits = self.norm.forward(x).matmul(table.transpose().unsqueeze()).cast(FloatDType::F32);
        log_softmax(logits, 2).gather(2, labels.unsqueeze_dim(2)).sum().neg()
    }
}

#[derive(Module, Debug)]
pub struct Whole {
    embed: Embed,
    blocks: Vec<TransformerEncoderLayer>,
    head: Head,
}

impl Whole {
    pub fn new(blocks: usize, device: &Device) -> Self {
        let blocks = (0..blocks).map(|_| block(0.0, device)).collect();
        Self { embed: Embed::new(device), blocks, head: Head::new(None, device) }
    }

    /// The mean over all tokens.
    pub fn loss(&self, (tokens, labels): Rows) -> Tensor<1> {
        let count = labels.shape().num_elements() as f32;
        let (x, mask) = self.embed.forward(tokens);
        let x = self.blocks.iter().fold(x, |x, block| block.forward(x, None, Some(mask.clone())));
        self.head.loss(x, self.embed.tokens.weight.val(), labels) / count
    }
}

pub fn chain(dtype: FloatDType, blocks: usize, dropout: f64) -> Result<Chain> {
    let device = Device::flex();
    let mut chain = Chain::new(dtype, &device);
    chain.declare(|spec| if spec.name().contains("unused") { spec.optional() } else { spec });
    let embed = Embed::new(&device);
    let table = embed.tokens.weight.clone();
    let build = move |_: &Device| embed.clone();
    chain.unit("embed", build, |embed, inputs, _| {
        let (x, mask) = embed.forward(inputs[0].int()?);
        Ok(vec![x.into(), mask.into()])
    })?;
    for index in 0..blocks {
        let build = move |device: &Device| block(dropout, device);
        chain.unit(&format!("blocks.{index}"), build, |block, inputs, _| {
            let x = block.forward(inputs[0].float()?, None, Some(inputs[1].bool()?));
            Ok(vec![x.into(), inputs[1].clone()])
        })?;
    }
    let build = move |device: &Device| Head::new(Some(table.clone()), device);
    chain.unit("head", build, |head, inputs, context| {
        let table = head.table.as_ref().unwrap().val();
        Ok(vec![head.loss(inputs[0].float()?, table, context.labels()[0].int()?).into()])
    })?;
    Ok(chain)
}

/// Tokens and their labels.
pub type Rows = (Tensor<2, Int>, Tensor<2, Int>);

/// Micro-batch `index` of a step, which has one row or two.
pub fn rows(step: usize, index: usize) -> Rows {
    let (mut rng, count) = (fastrand::Rng::with_seed((100 * step + index) as u64), 1 + (step + index) % 2);
    let tokens: Vec<_> = (0..count * LENGTH).map(|_| rng.i32(0..TOKENS as i32)).collect();
    let labels = tokens.iter().map(|token| (token + 1) % TOKENS as i32).collect();
    let tensor =
        |values: Vec<i32>| Tensor::from_data(TensorData::new(values, [count, LENGTH]), &Device::flex());
    (tensor(tokens), tensor(labels))
}

pub fn micro_batch(step: usize, index: usize) -> MicroBatch<Value> {
    let (tokens, labels) = rows(step, index);
    MicroBatch::new(labels.shape().num_elements() as f64).input("tokens", tokens.into()).label(labels.into())
}
