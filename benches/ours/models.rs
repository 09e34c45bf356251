//! The shapes of Llama models, and files of random weights for them.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::json;
use zero_partition::device::SliceMut;
use zero_partition::{Config, Content, DType, Init, Initialiser, Job, ParamSpec, Setup, Source, bf16};

pub const LORA_RANK: usize = 8;
const HEAD_DIM: usize = 64;

#[derive(Clone, Copy)]
pub struct Shape {
    pub vocabulary: usize,
    pub hidden: usize,
    pub inner: usize,
    pub layers: usize,
    pub kv_heads: usize,
}

pub const SMOL: Shape = Shape { vocabulary: 49152, hidden: 576, inner: 1536, layers: 30, kv_heads: 3 };

impl Shape {
    /// A block's bf16 weights and, with `lora`, its fp32 adapters.
    pub fn block(self, layer: usize, lora: bool) -> Vec<ParamSpec> {
        let (hidden, inner, keys) = (self.hidden, self.inner, self.kv_heads * HEAD_DIM);
        let linears = [
            ("self_attn.q_proj", hidden, hidden),
            ("self_attn.k_proj", hidden, keys),
            ("self_attn.v_proj", hidden, keys),
            ("self_attn.o_proj", hidden, hidden),
            ("mlp.gate_proj", hidden, inner),
            ("mlp.up_proj", hidden, inner),
            ("mlp.down_proj", inner, hidden),
        ];
        let name = |part: &str| format!("model.layers.{layer}.{part}.weight");
        let mut specs = Vec::new();
        for (linear, from, to) in linears {
            specs.push(ParamSpec::new(name(linear), [to, from], DType::BF16));
            if lora {
                specs.push(ParamSpec::new(name(&format!("{linear}.lora_A")), [LORA_RANK, from], DType::F32));
                specs.push(ParamSpec::new(name(&format!("{linear}.lora_B")), [to, LORA_RANK], DType::F32));
            }
        }
        specs.extend(["input_layernorm", "post_attention_layernorm"].map(|norm| self.norm(name(norm))));
        specs
    }

    /// All weights. The head is tied to the embedding.
    pub fn params(self, lora: bool) -> Vec<ParamSpec> {
        let table = ParamSpec::new("model.embed_tokens.weight", [self.vocabulary, self.hidden], DType::BF16);
        let blocks = (0..self.layers).flat_map(|layer| self.block(layer, lora));
        [table].into_iter().chain(blocks).chain([self.norm("model.norm.weight".into())]).collect()
    }

    pub fn parameters(self) -> usize {
        self.params(false).iter().map(ParamSpec::numel).sum()
    }

    /// The multiplications and additions that one token of a sample needs, forward and backward. Attention counts only
    /// the scores that its mask leaves, and nothing counts that is computed twice.
    pub fn operations(self, lora: bool, tokens: usize) -> usize {
        // The table is the head, and a frozen matrix has no gradient of its own.
        let products = |spec: &ParamSpec| if lora && spec.dtype() == DType::BF16 { 2 } else { 3 };
        let matrices = self.params(lora).into_iter().filter(|spec| spec.shape().len() == 2);
        matrices.map(|spec| 2 * products(&spec) * spec.numel()).sum::<usize>()
            + 6 * self.layers * self.hidden * tokens
    }

    fn norm(self, name: String) -> ParamSpec {
        ParamSpec::new(name, [self.hidden], DType::BF16).init(Init::Constant(1.0))
    }

    /// Writes a Hugging Face model of this shape into `folder`.
    pub fn write(self, folder: &Path) -> Result<()> {
        let config = json!({
            "architectures": ["LlamaForCausalLM"], "model_type": "llama", "tie_word_embeddings": true,
            "vocab_size": self.vocabulary, "hidden_size": self.hidden, "intermediate_size": self.inner,
            "num_hidden_layers": self.layers, "num_attention_heads": self.hidden / HEAD_DIM,
            "num_key_value_heads": self.kv_heads,
        });
        fs::write(folder.join("config.json"), config.to_string())?;
        let specs = self.params(false).into_iter().map(ParamSpec::frozen).collect();
        let (comm, config) = (Job::new().join()?, Config::default());
        let partition = Setup::new(&comm, &config).weights(&Noise::new()).partition(specs)?;
        Ok(partition
            .save(folder.join("model.safetensors"), Content::Weights, |spec| Some(spec.name().into()))?)
    }
}

/// Random bf16 matrices from one repeated run of values, because drawing a billion takes longer than any case.
pub struct Noise(Vec<bf16>);

impl Noise {
    pub fn new() -> Self {
        // A prime, so that no two rows are alike.
        const PERIOD: usize = 1_000_003;
        let mut random = fastrand::Rng::with_seed(0);
        Self((0..PERIOD).map(|_| bf16::from_f32((random.f32() - 0.5) * 0.06)).collect())
    }

    pub fn write(&self, out: &mut [bf16]) {
        out.chunks_mut(self.0.len()).for_each(|chunk| chunk.copy_from_slice(&self.0[..chunk.len()]));
    }
}

impl Source for Noise {
    fn fill(&self, spec: &ParamSpec, start: usize, out: SliceMut<'_>) -> Result<()> {
        if spec.shape().len() < 2 {
            return Initialiser::new(0).fill(spec, start, out);
        }
        self.write(out.typed().context("the noise is bf16")?);
        Ok(())
    }
}

/// The peers' settings, with the weights freed after each unit. `micro_batch` is in samples.
pub fn config(micro_batch: usize) -> serde_json::Value {
    json!({
        "train_micro_batch_size_per_gpu": micro_batch, "gradient_accumulation_steps": 1,
        "gradient_clipping": 1.0, "bf16": {"enabled": true},
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-4, "weight_decay": 0.01}},
        "zero_optimization": {
            "stage": 3, "stage3_max_reuse_distance": 0, "stage3_prefetch_bucket_size": 4_000_000,
        },
    })
}
