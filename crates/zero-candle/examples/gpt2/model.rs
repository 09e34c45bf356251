//! GPT-2 with LoRA on its attention, from transformers' files. Dropout is left out.
//!
//! With labels, the chain maps token ids to a loss. Without, it maps `[ids, cache 0, cache 1, ..]` to the next token
//! and the longer caches; the first call has none.

use std::path::Path;

use anyhow::{Context as _, ensure};
use candle_core::{D, DType, Device, Module, Result, Tensor};
use candle_nn::{Init, VarBuilder};
use serde_json::{Value, json};
use zero_candle::layers::{Embedding, LayerNorm, Linear};
use zero_candle::ops::{self, Attention, Gelu, Lora};
use zero_candle::{Chain, Context};
use zero_partition::{MicroBatch, Resident, Safetensors, Source};

const LORA_RANK: usize = 8;
const LORA_ALPHA: usize = 16;
const LORA_SCALE: f64 = LORA_ALPHA as f64 / LORA_RANK as f64;

/// What is needed of `config.json`.
#[derive(Clone, Copy, serde::Deserialize)]
pub struct Gpt2 {
    vocab_size: usize,
    pub n_positions: usize,
    n_embd: usize,
    n_head: usize,
    n_layer: usize,
    layer_norm_epsilon: f64,
    eos_token_id: u32,
}

/// Reads a file of settings, and refuses it if it differs from what this code `assumes`.
fn settings(path: &Path, assumes: Value) -> anyhow::Result<Value> {
    let bytes = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    let settings: Value = serde_json::from_slice(&bytes)?;
    for (key, assumed) in assumes.as_object().into_iter().flatten() {
        let (found, path) = (&settings[key], path.display());
        let agrees =
            found.is_null() || found == assumed || found.is_number() && found.as_f64() == assumed.as_f64();
        ensure!(agrees, "{path} has `{key}`: {found}, but this example is written for {assumed}");
    }
    Ok(settings)
}

/// The folder's model and, if it has one, its PEFT adapter.
pub fn weights(folder: &Path) -> anyhow::Result<impl Source + Sync + use<>> {
    let adapter = Some(folder.join("adapter_model.safetensors")).filter(|path| path.exists());
    if adapter.is_some() {
        let assumes = json!({
            "r": LORA_RANK, "lora_alpha": LORA_ALPHA, "target_modules": ["c_attn"],
            "alpha_pattern": {}, "use_rslora": false, "use_dora": false,
        });
        settings(&folder.join("adapter_config.json"), assumes)?;
    }
    Ok(Safetensors::open([folder.join("model.safetensors")].into_iter().chain(adapter))?
        .strip_prefix("base_model.model.")?
        .strip_prefix("transformer.")?
        .ignore(|name| name.ends_with(".attn.bias")) // a stored causal mask
        .transpose(|name| {
            ["c_attn.weight", "c_proj.weight", "c_fc.weight"].iter().any(|end| name.ends_with(end))
        })?
        .fresh(0, |name| name.contains("lora_")))
}

/// Rows of equal length, in which each token predicts the next.
pub fn micro_batch(rows: &[Vec<u32>]) -> Result<MicroBatch<Tensor>> {
    let tokens = Tensor::from_vec(rows.concat(), (rows.len(), ()), &Device::Cpu)?;
    let len = tokens.dim(1)? - 1;
    let (ids, labels) = (tokens.narrow(1, 0, len)?, tokens.narrow(1, 1, len)?);
    Ok(MicroBatch::new(labels.elem_count() as f64).input("ids", ids).label(labels))
}

impl Gpt2 {
    pub fn read(folder: &Path) -> anyhow::Result<Self> {
        let assumes = json!({
            "activation_function": "gelu_new", "tie_word_embeddings": true,
            "scale_attn_weights": true, "scale_attn_by_inverse_layer_idx": false,
        });
        Ok(serde_json::from_value(settings(&folder.join("config.json"), assumes)?)?)
    }

    pub fn chain(self, dtype: DType) -> Result<Chain> {
        let table = |vb: &VarBuilder| Embedding::new(self.vocab_size, self.n_embd, vb.root().pp("wte"));
        let mut chain = Chain::new(dtype, &Device::Cpu);
        chain.declare(|spec| if spec.name().contains("lora_") { spec } else { spec.frozen() });
        chain.unit("wpe", |vb| {
            let (tokens, places) = (table(&vb)?, Embedding::new(self.n_positions, self.n_embd, vb)?);
            Ok(move |x: &[Tensor], _: &Context| {
                let past = x.get(1).map_or(Ok(0), |cache| cache.dim(1))?;
                let positions = Tensor::arange(past as u32, (past + x[0].dim(1)?) as u32, x[0].device())?;
                let hidden = tokens.forward(&x[0])?.broadcast_add(&places.forward(&positions)?)?;
                Ok([&[hidden], &x[1..]].concat())
            })
        })?;
        for index in 0..self.n_layer {
            chain.unit(&format!("h.{index}"), |vb| {
                let block = Block::new(self, vb)?;
                Ok(move |x: &[Tensor], context: &Context| {
                    let (hidden, cache) = block.forward(&x[0], x.get(1 + index))?;
                    let others = x.get(2 + index..).unwrap_or_default();
                    Ok(match context.labels() {
                        [] => [&[hidden], &x[1..1 + index], &[cache], others].concat(),
                        _ => vec![hidden],
                    })
                })
            })?;
        }
        chain.unit("ln_f", |vb| {
            // Asking for the embedding's name again ties the head to it.
            let (head, norm) = (table(&vb)?, LayerNorm::new(self.n_embd, self.layer_norm_epsilon, vb)?);
            Ok(move |x: &[Tensor], context: &Context| {
                let hidden = norm.forward(&x[0])?;
                if let [labels] = context.labels() {
                    return Ok(vec![ops::cross_entropy(&hidden, head.weight(), labels, context.records())?]);
                }
                // GPT-2's logits are near -100, where bf16 cannot tell the best from the next.
                let last = ops::cast(&hidden.narrow(1, hidden.dim(1)? - 1, 1)?, DType::F32)?;
                let logits = ops::linear(&last, &ops::cast(head.weight(), DType::F32)?, None, None)?;
                Ok([&[logits.argmax(D::Minus1)?], &x[1..]].concat())
            })
        })?;
        Ok(chain)
    }

    /// Continues `prompt` greedily. No pass is collective, so each rank stops when its own text ends.
    pub fn generate(
        self,
        model: &mut Resident<Chain>,
        prompt: &[u32],
        most: usize,
    ) -> anyhow::Result<Vec<u32>> {
        let (mut state, mut tokens) = (vec![Tensor::new(prompt, &Device::Cpu)?.unsqueeze(0)?], Vec::new());
        let most = most.min((self.n_positions + 1).saturating_sub(prompt.len()));
        while tokens.len() < most && tokens.last() != Some(&self.eos_token_id) {
            let batch =
                state.into_iter().fold(MicroBatch::new(0.0), |batch, x| batch.exact_input("state", x));
            state = model.forward(&batch)?;
            tokens.push(state[0].reshape(())?.to_scalar()?);
        }
        Ok(tokens)
    }
}

struct Block {
    head_dim: usize,
    norms: [LayerNorm; 2],
    qkv: Linear,
    lora: [Tensor; 2],
    out: Linear,
    up: Linear,
    down: Linear,
}

impl Block {
    fn new(config: Gpt2, vb: VarBuilder) -> Result<Self> {
        let (width, bound) = (config.n_embd, (config.n_embd as f64).sqrt().recip());
        let norm = |name| LayerNorm::new(width, config.layer_norm_epsilon, vb.pp(name));
        let fp32 = vb.pp("attn.c_attn").to_dtype(DType::F32);
        let a = fp32.get_with_hints(
            (LORA_RANK, width),
            "lora_A.weight",
            Init::Uniform { lo: -bound, up: bound },
        )?;
        Ok(Self {
            head_dim: width / config.n_head,
            norms: [norm("ln_1")?, norm("ln_2")?],
            qkv: Linear::new(width, 3 * width, vb.pp("attn.c_attn"))?,
            lora: [a, fp32.get_with_hints((3 * width, LORA_RANK), "lora_B.weight", Init::Const(0.0))?],
            out: Linear::new(width, width, vb.pp("attn.c_proj"))?,
            up: Linear::new(width, 4 * width, vb.pp("mlp.c_fc"))?,
            down: Linear::new(4 * width, width, vb.pp("mlp.c_proj"))?,
        })
    }

    /// Also returns the keys and values so far. With those of the `past`, `x` is one token.
    fn forward(&self, x: &Tensor, past: Option<&Tensor>) -> Result<(Tensor, Tensor)> {
        let (width, lora) = (x.dim(2)?, Lora::new(&self.lora[0], &self.lora[1], LORA_SCALE));
        let qkv = ops::linear(&self.norms[0].forward(x)?, self.qkv.weight(), self.qkv.bias(), Some(lora))?;
        let (q, kv) = (qkv.narrow(2, 0, width)?, qkv.narrow(2, width, 2 * width)?);
        let kv = past.map_or(Ok(kv.clone()), |past| Tensor::cat(&[past, &kv], 1))?;
        let (k, v) = (kv.narrow(2, 0, width)?, kv.narrow(2, width, width)?);
        let attended = match past {
            None => ops::attention(&q, &k, &v, &Attention::causal(self.head_dim))?,
            Some(_) => self.attend_to_all(&q, &k, &v)?,
        };
        let x = ops::add(x, &self.out.forward(&attended)?)?;
        let inner = ops::gelu(&self.up.forward(&self.norms[1].forward(&x)?)?, Gelu::Tanh)?;
        Ok((ops::add(&x, &self.down.forward(&inner)?)?, kv))
    }

    /// One query against more keys, which `ops::attention` does not take.
    fn attend_to_all(&self, q: &Tensor, k: &Tensor, v: &Tensor) -> Result<Tensor> {
        let heads = |x: &Tensor| {
            let x = x.to_dtype(DType::F32)?.reshape((x.dim(0)?, x.dim(1)?, (), self.head_dim))?;
            x.transpose(1, 2)?.contiguous()
        };
        let scores = (heads(q)?.matmul(&heads(k)?.t()?)? / (self.head_dim as f64).sqrt())?;
        ops::softmax(&scores, D::Minus1)?.matmul(&heads(v)?)?.reshape(q.shape())?.to_dtype(q.dtype())
    }
}
