//! Adam and AdamW: unscale, clip, update and cast in one pass.

use crate::blocks::{STRIP, blocks, fetch_ahead};
use crate::cast::Weights;
use crate::isa::{Kernel, Lanes};
use crate::{Isa, SliceMut};

/// The coefficients of one update, worked out in fp64 by the caller and rounded once.
#[derive(Clone, Copy, Debug, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct AdamStep {
    /// Multiplies the gradient: undoes the loss scale and clips.
    pub gradient_scale: f32,
    /// The share of the weight added to the gradient: Adam's weight decay, else 0.
    pub l2: f32,
    /// Multiplies the weight: `1 − lr × decay` for AdamW, else 1.
    pub shrink: f32,
    /// `β₁` and `β₂`.
    pub betas: [f32; 2],
    /// `1 − β₁` and `1 − β₂`.
    pub complements: [f32; 2],
    /// `lr / (1 − β₁ᵗ)`.
    pub step_size: f32,
    /// `1 / √(1 − β₂ᵗ)`.
    pub deviation_scale: f32,
    /// Added to the denominator.
    pub eps: f32,
}

impl AdamStep {
    /// The update of one element. No product is fused into a sum, so that every device rounds alike.
    #[inline(always)]
    pub(crate) fn apply(&self, gradient: f32, master: &mut f32, mean: &mut f32, variance: &mut f32) {
        let gradient = gradient * self.gradient_scale + *master * self.l2;
        *mean = flush(*mean * self.betas[0] + gradient * self.complements[0]);
        *variance = flush(*variance * self.betas[1] + gradient * gradient * self.complements[1]);
        let denominator = variance.sqrt() * self.deviation_scale + self.eps;
        *master = *master * self.shrink - self.step_size * (*mean / denominator);
    }
}

/// A moment that gets no gradient decays into subnormals, on which CPUs are many times slower.
#[inline(always)]
pub(crate) fn flush(moment: f32) -> f32 {
    if moment.abs() < f32::MIN_POSITIVE { 0.0 } else { moment }
}

/// The memory of one update. All parts have the same length.
#[derive(Debug)]
pub struct AdamShard<'a> {
    /// The summed gradient, still scaled.
    pub gradient: &'a [f32],
    /// The fp32 weights.
    pub master: &'a mut [f32],
    /// The first moment.
    pub mean: &'a mut [f32],
    /// The second moment.
    pub variance: &'a mut [f32],
    /// The half-precision weights, which receive the rounded master.
    pub weight: Option<SliceMut<'a>>,
}

/// Updates a shard in one pass over memory.
///
/// # Panics
/// If the parts' lengths differ, or the weight's dtype is not [trainable](crate::DType::is_trainable).
pub fn adam(isa: Isa, step: AdamStep, shard: AdamShard<'_>) {
    let len = shard.gradient.len();
    let weight = shard.weight.as_ref().map_or(len, SliceMut::len);
    assert_eq!([shard.master.len(), shard.mean.len(), shard.variance.len(), weight], [len; 4]);
    isa.run(Adam(step, shard));
}

struct Adam<'a>(AdamStep, AdamShard<'a>);

impl Kernel for Adam<'_> {
    type Output = ();

    #[inline(always)]
    fn run(self, lanes: impl Lanes) {
        let Self(step, AdamShard { gradient, master, mean, variance, weight }) = self;
        let mut weight = weight.map(Weights::new);
        for block in blocks(gradient.len(), STRIP) {
            for values in [gradient, master, mean, variance] {
                fetch_ahead(values, block.start, STRIP);
            }
            let master = &mut master[block.clone()];
            let moments = mean[block.clone()].iter_mut().zip(&mut variance[block.clone()]);
            for ((&gradient, master), (mean, variance)) in
                gradient[block.clone()].iter().zip(&mut *master).zip(moments)
            {
                step.apply(gradient, master, mean, variance);
            }
            if let Some(weight) = &mut weight {
                weight.append(lanes, master);
            }
        }
    }
}
