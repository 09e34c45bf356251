//! Each kernel one element at a time, as the reference for its vector and CUDA versions.
//!
//! Like the kernels, these panic on a dtype that is not [trainable](crate::DType::is_trainable).

use bytemuck::{cast_slice, cast_slice_mut};
use half::{bf16, f16};

use crate::{AdamShard, AdamStep, Codec, DType, MomentumShard, MomentumStep, Slice, SliceMut, SquareSum};

/// The element at `index`, as fp32.
pub fn get(values: Slice<'_>, index: usize) -> f32 {
    match values.dtype() {
        DType::F32 => cast_slice::<u8, f32>(values.bytes())[index],
        DType::F16 => cast_slice::<u8, f16>(values.bytes())[index].to_f32(),
        DType::BF16 => cast_slice::<u8, bf16>(values.bytes())[index].to_f32(),
        other => panic!("kernels do not compute on {other}"),
    }
}

fn set(values: SliceMut<'_>, index: usize, value: f32) {
    match values.dtype() {
        DType::F32 => cast_slice_mut(values.bytes())[index] = value,
        DType::F16 => cast_slice_mut(values.bytes())[index] = f16::from_f32(value),
        DType::BF16 => cast_slice_mut(values.bytes())[index] = bf16::from_f32(value),
        other => panic!("kernels do not compute on {other}"),
    }
}

/// The twin of [`cast`](crate::cast()).
pub fn cast(from: Slice<'_>, mut to: SliceMut<'_>) {
    for index in 0..from.len() {
        set(to.reborrow(), index, get(from, index));
    }
}

/// The twin of [`accumulate`](crate::accumulate()).
pub fn accumulate(sum: &mut [f32], fresh: bool, terms: &[Slice<'_>]) {
    for (index, sum) in sum.iter_mut().enumerate() {
        *sum = terms.iter().fold(if fresh { 0.0 } else { *sum }, |sum, &term| sum + get(term, index));
    }
}

/// The twin of [`square_sum`](crate::square_sum).
pub fn square_sum(values: &[f32]) -> SquareSum {
    values.iter().fold(SquareSum::default(), |sum, &value| sum.merge(SquareSum::of(value)))
}

/// The twin of [`adam`](crate::adam()).
pub fn adam(step: AdamStep, shard: AdamShard<'_>) {
    for (i, &gradient) in shard.gradient.iter().enumerate() {
        step.apply(gradient, &mut shard.master[i], &mut shard.mean[i], &mut shard.variance[i]);
    }
    if let Some(weight) = shard.weight {
        cast(Slice::new(shard.master), weight);
    }
}

/// The twin of [`momentum`](crate::momentum()).
pub fn momentum(step: MomentumStep, mut shard: MomentumShard<'_>) {
    for (i, &gradient) in shard.gradient.iter().enumerate() {
        let mut zero = 0.0;
        step.apply(
            gradient,
            &mut shard.master[i],
            shard.moment.as_mut().map_or(&mut zero, |all| &mut all[i]),
        );
    }
    if let Some(weight) = shard.weight {
        cast(Slice::new(shard.master), weight);
    }
}

/// The twin of [`encode`](crate::encode()).
pub fn encode(codec: Codec, from: Slice<'_>, magnitudes: Option<&[f32]>, to: &mut [u8]) {
    let code = codec.code();
    for (block, bytes) in to.chunks_exact_mut(codec.block_bytes()).enumerate() {
        let elements = codec.start(block)..codec.start(block + 1).min(from.len());
        let values: Vec<_> = elements.map(|index| get(from, index)).collect();
        let size = |value: &f32| if value.is_nan() { f32::INFINITY } else { value.abs() };
        let own = values.iter().map(size).fold(0.0, f32::max);
        let (factor, scale) = code.scaling(magnitudes.map_or(own, |given| given[block]));
        let nearest = |index: usize| code.nearest(values.get(index).unwrap_or(&0.0) * factor);
        let (codes, end) = bytes.split_at_mut(codec.block_bytes() - size_of::<f32>());
        for (at, byte) in codes.iter_mut().enumerate() {
            *byte = if code.bits() == 8 { nearest(at) } else { nearest(2 * at) << 4 | nearest(2 * at + 1) };
        }
        end.copy_from_slice(&scale.to_le_bytes());
    }
}

/// The twin of [`decode`](crate::decode()).
pub fn decode(codec: Codec, terms: &[&[u8]], mut to: SliceMut<'_>, fresh: bool) {
    for index in 0..to.len() {
        let value = |term: &&[u8]| {
            codec.code().level(codec.code_at(term, index)) * codec.scale(term, codec.block_of(index))
        };
        let held = (!fresh).then(|| get(to.as_slice(), index));
        let sum = held.into_iter().chain(terms.iter().map(value)).reduce(|sum, term| sum + term);
        set(to.reborrow(), index, sum.unwrap_or(0.0));
    }
}
