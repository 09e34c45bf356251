//! A linear layer, with its LoRA adapter if it has one.

use candle_core::{DType, Result, Tensor};
use candle_nn::{Init, VarBuilder};
use zero_candle::ops::{self, Lora};

use crate::lora::{Adaptation, LoraConfig};
use crate::names::{LORA_A, LORA_B};

pub(super) struct Linear {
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
    pub fn new(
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

    /// The tensors that may get a gradient.
    pub fn weights(&self) -> impl Iterator<Item = &Tensor> {
        let factors = self
            .adapter
            .iter()
            .flat_map(|adapter| [Some(&adapter.a), (!adapter.fixes_b).then_some(&adapter.b)]);
        [Some(&self.weight), self.bias.as_ref()].into_iter().chain(factors).flatten()
    }

    /// There is dropout only with a `seed`.
    pub fn forward(&self, x: &Tensor, seed: Option<u64>) -> Result<Tensor> {
        let fixed = self.adapter.as_ref().filter(|adapter| adapter.fixes_b).map(|adapter| adapter.b.detach());
        let lora = self.adapter.as_ref().map(|Adapter { a, b, scale, dropout, stream, .. }| {
            let lora = Lora::new(a, fixed.as_ref().unwrap_or(b), *scale);
            seed.map_or(lora, |seed| lora.dropout(*dropout, seed.wrapping_add(*stream)))
        });
        ops::linear(x, &self.weight, self.bias.as_ref(), lora)
    }
}
