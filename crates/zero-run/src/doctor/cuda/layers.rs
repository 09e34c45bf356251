//! The speed of each fused op in bf16, forward and backward, through candle as training runs it.

use candle_core::{DType, Tensor, Var};
use zero_candle::ops::{self, Attention, Gelu, Lora, Rope};
use zero_partition::Device;

use super::speed::rate;
use crate::error::Result;

const HEAD: usize = 128;
const ADAPTER_RANK: usize = 16;

/// What a pass has to do at the least, or that amount a second.
#[derive(Clone, Copy)]
pub enum Work {
    /// Read and written.
    Bytes(f64),
    /// Two for each multiply-add.
    Operations(f64),
}

type Op<'a> = &'a dyn Fn(&[Tensor]) -> candle_core::Result<Tensor>;

/// Each pass's work a second, on activations of a quarter of `elements`, which is a power of two.
pub fn measure(
    device: &Device,
    candle: &candle_core::Device,
    elements: usize,
) -> Result<Vec<(String, Work)>> {
    // With the most elements, 8,192 tokens of 4,096, as two sequences.
    let width = (1 << (elements.ilog2() / 2).saturating_sub(1)).max(HEAD);
    let (len, classes) = ((elements / 8 / width).max(1), 4 * width);
    let tokens = 2 * len;
    let variable = |dims: &[usize], dtype| {
        // Not constants, which draw less power and so run at a higher clock.
        let values = (0..dims.iter().product())
            .map(|at: usize| (at.wrapping_mul(40_503) % 251) as f32 / 2048.0 - 0.06);
        let values =
            Tensor::from_vec(values.collect(), dims, &candle_core::Device::Cpu)?.to_device(candle)?;
        Result::<_>::Ok(Var::from_tensor(&ops::cast(&values, dtype)?)?.into_inner())
    };
    let half = |dims: &[usize]| variable(dims, DType::BF16);
    let (x, y, z) = (half(&[2, len, width])?, half(&[2, len, width])?, half(&[2, len, width])?);
    let (row, weight, table) = (half(&[width])?, half(&[width, width])?, half(&[classes, width])?);
    let (a, b) =
        (variable(&[ADAPTER_RANK, width], DType::F32)?, variable(&[width, ADAPTER_RANK], DType::F32)?);
    let ids = Tensor::from_iter((0..tokens).map(|token| (token * 7 % classes) as u32), candle)?;
    let (rope, frozen) = (Rope::new(HEAD, 1e4), weight.detach());

    let mut rates = Vec::new();
    let mut time = |name: &str, inputs: &[&Tensor], works: &[Work], op: Op<'_>| {
        let inputs: Vec<_> = inputs.iter().copied().cloned().collect();
        let output = op(&inputs)?;
        let upstream = output.detach();
        let passes: [(_, &dyn Fn() -> candle_core::Result<()>); 2] = [
            ("", &|| op(&inputs).map(drop)),
            (", backward", &|| ops::backward_from(&[(&output, &upstream)]).map(drop)),
        ];
        for ((suffix, pass), work) in passes.into_iter().zip(works) {
            let calls = rate(device, 1, || Ok(pass()?))?;
            let speed = match work {
                Work::Bytes(bytes) => Work::Bytes(bytes * calls),
                Work::Operations(operations) => Work::Operations(operations * calls),
            };
            rates.push((format!("{name}{suffix}"), speed));
        }
        Result::<_>::Ok(())
    };
    // In passes over the activations, and in multiply-adds for each of their elements.
    let passes = |count: usize| Work::Bytes((2 * count * tokens * width) as f64);
    let products = |count: usize| Work::Operations((2 * count * tokens * width) as f64);
    time("residual add", &[&x, &y], &[passes(3)], &|t| ops::add(&t[0], &t[1]))?;
    time("SwiGLU", &[&x, &y], &[3, 5].map(passes), &|t| ops::swiglu(&t[0], &t[1]))?;
    time("GELU", &[&x], &[2, 3].map(passes), &|t| ops::gelu(&t[0], Gelu::Erf))?;
    time("dropout", &[&x], &[2, 2].map(passes), &|t| ops::dropout(&t[0], 0.1, 0))?;
    time("rope", &[&x], &[2, 2].map(passes), &|t| ops::rope(&t[0], &rope))?;
    time("RMSNorm", &[&x, &row], &[2, 5].map(passes), &|t| ops::rms_norm(&t[0], &t[1], 1e-5))?;
    time("LayerNorm", &[&x, &row], &[2, 5].map(passes), &|t| ops::layer_norm(&t[0], &t[1], None, 1e-5))?;
    time("embedding", &[&table], &[2, 1 + classes / tokens].map(passes), &|t| ops::embedding(&t[0], &ids))?;
    time("linear", &[&x, &weight], &[width, 2 * width].map(products), &|t| {
        ops::linear(&t[0], &t[1], None, None)
    })?;
    time("linear with LoRA", &[&x, &a, &b], &[width, width].map(products), &|t| {
        ops::linear(&t[0], &frozen, None, Some(Lora::new(&t[1], &t[2], 2.0)))
    })?;
    // Two products over half of the keys, and five in backward, as FlashAttention counts them.
    time("causal attention", &[&x, &y, &z], &[len, 5 * len / 2].map(products), &|t| {
        ops::attention(&t[0], &t[1], &t[2], &Attention::causal(HEAD))
    })?;
    time("head with its gradients", &[&x, &table], &[products(3 * classes)], &|t| {
        ops::cross_entropy(&t[0], &t[1], &ids, true)
    })?;
    Ok(rates)
}
