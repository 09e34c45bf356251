//! Adding an adapter to its base, a range of a weight at a time.

use candle_core::Tensor;
use zero_partition::device::SliceMut;
use zero_partition::{Buffer, DType, Device, ParamSpec, Source};

use crate::lora::{Adaptation, LoraConfig};
use crate::names::{LORA_A, LORA_B};

/// Gives `W + scale * B A` for a weight that has an adapter, and any other as it is.
pub(super) struct Merged<'a> {
    /// Has the weights and the factors.
    pub(super) source: &'a dyn Source,
    pub(super) lora: Option<&'a LoraConfig>,
}

impl Source for Merged<'_> {
    fn fill(&self, spec: &ParamSpec, start: usize, out: SliceMut<'_>) -> anyhow::Result<()> {
        let adapted =
            spec.name().strip_suffix(".weight").and_then(|module| Some((module, self.lora?.of(module)?)));
        let (Some((module, Adaptation { rank, scale })), &[all_rows, columns]) = (adapted, spec.shape())
        else {
            return self.source.fill(spec, start, out);
        };
        // The whole rows that the range touches.
        let first = start / columns;
        let rows = first..(start + out.len()).div_ceil(columns);
        let read = |name: &str, shape: [usize; 2], rows: std::ops::Range<usize>| {
            let spec = ParamSpec::new(format!("{module}.{name}"), shape, DType::F32);
            let mut values = vec![0f32; rows.len() * shape[1]];
            self.source.fill(&spec, rows.start * shape[1], SliceMut::new(&mut values))?;
            anyhow::Ok(Tensor::from_vec(values, (rows.len(), shape[1]), &candle_core::Device::Cpu)?)
        };
        let (a, b) = (read(LORA_A, [rank, columns], 0..rank)?, read(LORA_B, [all_rows, rank], rows.clone())?);
        let sum = (read("weight", [all_rows, columns], rows)? + (b.matmul(&a)? * scale)?)?;
        let wanted = sum.flatten_all()?.narrow(0, start - first * columns, out.len())?.to_vec1::<f32>()?;
        let rounded = Device::host().cast(&Buffer::from_vec(wanted), out.dtype())?;
        out.bytes().copy_from_slice(rounded.host()?.bytes());
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Llama;

    /// Large weights are written in pieces, which start and end inside rows.
    #[test]
    fn a_merge_in_pieces_is_the_merge_of_the_whole() -> anyhow::Result<()> {
        let tiny = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/reference/tiny-llama");
        let llama = Llama::open(tiny.join("model"))?.with_adapter(tiny.join("adapter"))?;
        let spec = ParamSpec::new("model.layers.0.self_attn.o_proj.weight", [35, 280], DType::F32);
        let read = |lora, piece: usize| {
            let mut values = vec![0f32; spec.numel()];
            for (index, values) in values.chunks_mut(piece).enumerate() {
                Merged { source: &llama, lora }.fill(&spec, index * piece, SliceMut::new(values)).unwrap();
            }
            values
        };
        let whole = read(llama.lora(), spec.numel());
        assert_ne!(whole, read(None, spec.numel()));
        for piece in [77, 2 * 280 + 5] {
            // The product of a few terms below 1 may be summed in another order.
            assert!(
                read(llama.lora(), piece).iter().zip(&whole).all(|(got, want)| (got - want).abs() <= 2e-6)
            );
        }
        Ok(())
    }
}
