//! One transformer block.

use std::num::NonZeroUsize;
use std::sync::Arc;

use candle_core::{Result, Tensor};
use candle_nn::VarBuilder;
use xxhash_rust::xxh3::xxh3_64_with_seed;
use zero_candle::ops::{self, Attention};

use super::linear::Linear;
use super::rows::Rows;
use crate::LlamaConfig;
use crate::family::Family;
use crate::lora::LoraConfig;
use crate::rope::Rotary;

pub(super) struct Block {
    attention_norm: Tensor,
    query: Linear,
    key: Linear,
    value: Linear,
    /// For each head of the queries, and of the keys.
    head_norms: Option<[Tensor; 2]>,
    output: Linear,
    mlp: Arc<Mlp>,
    mlp_tile: Option<NonZeroUsize>,
    rotary: Rotary,
    window: Option<usize>,
    head_dim: usize,
    eps: f64,
}

/// With the norm before it.
struct Mlp {
    norm: Tensor,
    gate: Linear,
    up: Linear,
    down: Linear,
    eps: f64,
}

/// The dropout seed for one `part` of the tokens, so that the parts do not repeat one mask.
fn seed_of_part(seed: Option<u64>, part: usize) -> Option<u64> {
    seed.map(|seed| if part == 0 { seed } else { xxh3_64_with_seed(&(part as u64).to_le_bytes(), seed) })
}

impl Block {
    pub fn new(
        config: &LlamaConfig,
        lora: Option<&LoraConfig>,
        layer: usize,
        vb: &VarBuilder<'_>,
    ) -> Result<Self> {
        let (hidden, inner) = (config.hidden_size, config.intermediate_size);
        let (queries, keys) = (config.heads * config.head_dim, config.kv_heads * config.head_dim);
        let mut stream = 0;
        let mut linear = |name: &str, from, to| {
            stream += 1;
            let biased =
                config.family == Family::Qwen2 && name.starts_with("self_attn") && !name.ends_with("o_proj");
            Linear::new(from, to, biased, lora, stream, &vb.pp(name))
        };
        let head_norm = |name| vb.get(config.head_dim, name);
        Ok(Self {
            attention_norm: vb.get(hidden, "input_layernorm.weight")?,
            query: linear("self_attn.q_proj", hidden, queries)?,
            key: linear("self_attn.k_proj", hidden, keys)?,
            value: linear("self_attn.v_proj", hidden, keys)?,
            head_norms: match config.family {
                Family::Qwen3 => {
                    Some([head_norm("self_attn.q_norm.weight")?, head_norm("self_attn.k_norm.weight")?])
                }
                _ => None,
            },
            output: linear("self_attn.o_proj", queries, hidden)?,
            mlp: Arc::new(Mlp {
                norm: vb.get(hidden, "post_attention_layernorm.weight")?,
                gate: linear("mlp.gate_proj", hidden, inner)?,
                up: linear("mlp.up_proj", hidden, inner)?,
                down: linear("mlp.down_proj", inner, hidden)?,
                eps: config.norm_eps,
            }),
            mlp_tile: config.mlp_tile,
            rotary: config.rotary.clone(),
            window: config.windows[layer],
            head_dim: config.head_dim,
            eps: config.norm_eps,
        })
    }

    /// There is dropout only with a `seed`.
    pub fn forward(&self, x: &Tensor, rows: &Rows<'_>, seed: Option<u64>) -> Result<Tensor> {
        // Tiles number their parts by rows, from 0 up, so ranks number theirs from the other end.
        let seed = seed_of_part(seed, rows.ranks.map_or(0, |ranks| ranks.rank().wrapping_neg()));
        let normed = ops::rms_norm(x, &self.attention_norm, self.eps)?;
        let [query, key, value] =
            [&self.query, &self.key, &self.value].map(|linear| linear.forward(&normed, seed));
        let (query, key) = match &self.head_norms {
            Some([queries, keys]) => (self.norm_heads(&query?, queries)?, self.norm_heads(&key?, keys)?),
            None => (query?, key?),
        };
        let attended = ops::attention(&query, &key, &value?, &self.attention(rows)?)?;
        drop((query, key));
        let x = ops::add(x, &self.output.forward(&attended, seed)?)?;

        let mlp = Arc::clone(&self.mlp);
        let y = match self.mlp_tile.filter(|tile| tile.get() < x.elem_count() / self.mlp.norm.elem_count()) {
            Some(tile) => ops::in_tiles(&x, &self.mlp.weights(), tile.get(), move |x, first| {
                mlp.forward(x, seed_of_part(seed, first))
            })?,
            None => mlp.forward(&x, seed)?,
        };
        ops::add(&x, &y)
    }

    fn attention(&self, rows: &Rows<'_>) -> Result<Attention> {
        let mut attention = Attention::causal(self.head_dim).rope(&self.rotary.rope(|| rows.longest())?);
        if let Some(factor) = self.rotary.attention_factor() {
            // transformers multiplies both the queries and the keys by it.
            attention = attention.scale(factor * factor / (self.head_dim as f64).sqrt());
        }
        let attention = self.window.into_iter().fold(attention, Attention::window);
        let attention = rows.documents.into_iter().fold(attention, Attention::documents);
        Ok(rows.ranks.into_iter().fold(attention, |attention, ranks| attention.across(ranks, rows.len)))
    }

    fn norm_heads(&self, x: &Tensor, weight: &Tensor) -> Result<Tensor> {
        let heads = ops::reshape(x, ((), self.head_dim))?;
        ops::reshape(&ops::rms_norm(&heads, weight, self.eps)?, x.shape())
    }
}

impl Mlp {
    fn weights(&self) -> Vec<&Tensor> {
        [&self.gate, &self.up, &self.down].into_iter().flat_map(Linear::weights).chain([&self.norm]).collect()
    }

    fn forward(&self, x: &Tensor, seed: Option<u64>) -> Result<Tensor> {
        let normed = ops::rms_norm(x, &self.norm, self.eps)?;
        let gated = ops::swiglu(&self.gate.forward(&normed, seed)?, &self.up.forward(&normed, seed)?)?;
        self.down.forward(&gated, seed)
    }
}
