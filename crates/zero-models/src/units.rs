//! Llama's forward code, as a chain of units: the embedding, each block, and the head.

use candle_core::{D, DType, Device, Result, Tensor, bail};
use candle_nn::{Init, VarBuilder};
use zero_candle::ops::{self, Lora, Rope};
use zero_candle::{Chain, Context};
use zero_partition::ParamSpec;

use crate::LlamaConfig;
use crate::family::Family;
use crate::lora::{Adaptation, LoraConfig};
use crate::names::{EMBEDDING, HEAD, LORA_A, LORA_B, is_factor};

/// The units. With an adapter, only what it names trains. `declare` then has the last word on each parameter.
pub(crate) fn chain(
    config: &LlamaConfig,
    lora: Option<&LoraConfig>,
    declare: impl Fn(ParamSpec) -> ParamSpec + Send + Sync + 'static,
    dtype: DType,
    device: &Device,
) -> crate::Result<Chain> {
    lora.iter().try_for_each(|lora| lora.check(config))?;
    let mut chain = Chain::new(dtype, device);
    let (adapter, model) = (lora.cloned(), config.clone());
    chain.declare(move |spec| {
        declare(match &adapter {
            // Not frozen, so that checkpoints hold it.
            Some(lora) if lora.fixes_b() && spec.name().ends_with(LORA_B) => spec.optional(),
            Some(lora) if !is_factor(spec.name()) && !lora.trains(spec.name(), &model) => spec.frozen(),
            _ => spec,
        })
    });
    let tied_head = lora.map_or(config.tied_head, |lora| lora.ties_head(config));
    let table_shape = (config.vocab_size, config.hidden_size);

    chain.unit("embedding", |vb| {
        let (table, padding) = (vb.root().get(table_shape, EMBEDDING)?, config.padding_token);
        let window = config.window.unwrap_or(usize::MAX);
        Ok(move |inputs: &[Tensor], _: &Context<'_>| {
            let ids = only(inputs)?;
            let len = ids.dim(D::Minus1)?;
            if len > window {
                bail!("{len} tokens exceed the model's `sliding_window` of {window}; cut them, as sliding is not implemented");
            }
            // The padding token's row gets no gradient from a look-up, as in PyTorch.
            Ok(vec![ops::embedding_with_padding(&table, ids, padding)?])
        })
    })?;

    let rope = Rope::from_frequencies(config.rope_frequencies.clone());
    for layer in 0..config.layers {
        chain.unit(&format!("model.layers.{layer}"), |vb| {
            let block = Block::new(config, lora, rope.clone(), &vb)?;
            Ok(move |inputs: &[Tensor], context: &Context<'_>| {
                Ok(vec![block.forward(only(inputs)?, context)?])
            })
        })?;
    }

    chain.unit("head", |vb| {
        let (norm, eps) = (vb.root().get(config.hidden_size, "model.norm.weight")?, config.norm_eps);
        let head = vb.root().get(table_shape, if tied_head { EMBEDDING } else { HEAD })?;
        Ok(move |inputs: &[Tensor], context: &Context<'_>| {
            let x = ops::rms_norm(only(inputs)?, &norm, eps)?;
            Ok(vec![match context.labels().first() {
                Some(labels) => ops::cross_entropy(&x, &head, labels, context.records())?,
                None => ops::linear(&x, &head, None, None)?,
            }])
        })
    })?;
    Ok(chain)
}

fn only(inputs: &[Tensor]) -> Result<&Tensor> {
    let [input] = inputs else { bail!("Llama takes one input, the tokens, but was given {}", inputs.len()) };
    Ok(input)
}

struct Block {
    attention_norm: Tensor,
    query: Linear,
    key: Linear,
    value: Linear,
    /// For each head of the queries, and of the keys.
    head_norms: Option<[Tensor; 2]>,
    output: Linear,
    mlp_norm: Tensor,
    gate: Linear,
    up: Linear,
    down: Linear,
    rope: Rope,
    eps: f64,
}

impl Block {
    fn new(config: &LlamaConfig, lora: Option<&LoraConfig>, rope: Rope, vb: &VarBuilder<'_>) -> Result<Self> {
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
            mlp_norm: vb.get(hidden, "post_attention_layernorm.weight")?,
            gate: linear("mlp.gate_proj", hidden, inner)?,
            up: linear("mlp.up_proj", hidden, inner)?,
            down: linear("mlp.down_proj", inner, hidden)?,
            rope,
            eps: config.norm_eps,
        })
    }

    fn forward(&self, x: &Tensor, context: &Context<'_>) -> Result<Tensor> {
        let normed = ops::rms_norm(x, &self.attention_norm, self.eps)?;
        let [query, key, value] =
            [&self.query, &self.key, &self.value].map(|linear| linear.forward(&normed, context));
        let (query, key) = match &self.head_norms {
            Some([queries, keys]) => (self.norm_heads(&query?, queries)?, self.norm_heads(&key?, keys)?),
            None => (query?, key?),
        };
        let attended = ops::causal_attention(&query, &key, &value?, &self.rope)?;
        let x = ops::add(x, &self.output.forward(&attended, context)?)?;

        let normed = ops::rms_norm(&x, &self.mlp_norm, self.eps)?;
        let gated = ops::swiglu(&self.gate.forward(&normed, context)?, &self.up.forward(&normed, context)?)?;
        ops::add(&x, &self.down.forward(&gated, context)?)
    }

    fn norm_heads(&self, x: &Tensor, weight: &Tensor) -> Result<Tensor> {
        let heads = ops::reshape(x, ((), self.rope.head_dim()))?;
        ops::reshape(&ops::rms_norm(&heads, weight, self.eps)?, x.shape())
    }
}

struct Linear {
    weight: Tensor,
    bias: Option<Tensor>,
    adapter: Option<Adapter>,
}

struct Adapter {
    a: Tensor,
    b: Tensor,
    fixes_b: bool,
    scale: f64,
    dropout: f64,
    /// Sets this adapter's dropout mask apart from the others' in its block.
    stream: u64,
}

impl Linear {
    fn new(
        from: usize,
        to: usize,
        biased: bool,
        lora: Option<&LoraConfig>,
        stream: u64,
        vb: &VarBuilder<'_>,
    ) -> Result<Self> {
        let adapter = |(lora, Adaptation { rank, scale }): (&LoraConfig, _)| -> Result<_> {
            // PEFT's start: A as any PyTorch linear's, and B zero, so that the adapter adds nothing yet.
            let bound = (from as f64).sqrt().recip();
            let start = match lora.init.as_deref() {
                Some("gaussian") => Init::Randn { mean: 0.0, stdev: (rank as f64).recip() },
                _ => Init::Uniform { lo: -bound, up: bound },
            };
            let fp32 =
                |shape: (usize, usize), name, init| vb.get_with_hints_dtype(shape, name, init, DType::F32);
            Ok(Adapter {
                a: fp32((rank, from), LORA_A, start)?,
                b: fp32((to, rank), LORA_B, Init::Const(0.0))?,
                fixes_b: lora.fixes_b(),
                scale,
                dropout: lora.dropout,
                stream,
            })
        };
        let weight = vb.get((to, from), "weight")?;
        let bias = biased.then(|| vb.get_with_hints(to, "bias", Init::Const(0.0))).transpose()?;
        Ok(Self {
            weight,
            bias,
            adapter: lora.and_then(|lora| Some((lora, lora.of(&vb.prefix())?))).map(adapter).transpose()?,
        })
    }

    fn forward(&self, x: &Tensor, context: &Context<'_>) -> Result<Tensor> {
        let fixed = self.adapter.as_ref().filter(|adapter| adapter.fixes_b).map(|adapter| adapter.b.detach());
        let lora = self.adapter.as_ref().map(|Adapter { a, b, scale, dropout, stream, .. }| {
            let dropout = if context.is_training() { *dropout } else { 0.0 };
            Lora::new(a, fixed.as_ref().unwrap_or(b), *scale)
                .dropout(dropout, context.seed().wrapping_add(*stream))
        });
        ops::linear(x, &self.weight, self.bias.as_ref(), lora)
    }
}
