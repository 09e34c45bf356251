//! The optimizers that keep at most one moment, SGD and Lion: unscale, clip, update and cast in one pass.
//!
//! Both move along a blend of the old moment and the gradient, and then blend the two again into the new moment.
//! With momentum `μ` and dampening `τ`:
//!
//! | Rule | `direction` | `carry` | `signed` |
//! | --- | --- | --- | --- |
//! | SGD | `μ`, `1 − τ` | `μ`, `1 − τ` | 0 |
//! | Nesterov's SGD | `μ²`, `1 + μ` | `μ`, 1 | 0 |
//! | Lion | `β₁`, `1 − β₁` | `β₂`, `1 − β₂` | 1 |

use crate::adam::flush;
use crate::blocks::{STRIP, blocks, fetch_ahead};
use crate::cast::Weights;
use crate::isa::{Kernel, Lanes};
use crate::{Isa, SliceMut};

/// The coefficients of one update of SGD or Lion, worked out in fp64 by the caller and rounded once.
#[derive(Clone, Copy, Debug, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct MomentumStep {
    /// Multiplies the gradient: undoes the loss scale and clips.
    pub gradient_scale: f32,
    /// The share of the weight added to the gradient: SGD's weight decay, else 0.
    pub l2: f32,
    /// Multiplies the weight: `1 − lr × decay` for Lion, else 1.
    pub shrink: f32,
    /// The learning rate.
    pub lr: f32,
    /// The shares of the old moment and of the gradient in the direction of the step.
    pub direction: [f32; 2],
    /// Their shares in the new moment.
    pub carry: [f32; 2],
    /// Unless this is 0, only the direction's sign is used.
    pub signed: u64,
}

impl MomentumStep {
    /// The update of one element. No product is fused into a sum, so that every device rounds alike.
    #[inline(always)]
    pub(crate) fn apply(&self, gradient: f32, master: &mut f32, moment: &mut f32) {
        let gradient = gradient * self.gradient_scale + *master * self.l2;
        let blend = *moment * self.direction[0] + gradient * self.direction[1];
        // The sign of zero is zero, so that an element that never had a gradient does not drift.
        let sign = if blend > 0.0 {
            1.0
        } else if blend < 0.0 {
            -1.0
        } else {
            blend
        };
        *moment = flush(*moment * self.carry[0] + gradient * self.carry[1]);
        *master = *master * self.shrink - self.lr * if self.signed != 0 { sign } else { blend };
    }
}

/// The memory of one update. All parts have the same length.
#[derive(Debug)]
pub struct MomentumShard<'a> {
    /// The summed gradient, still scaled.
    pub gradient: &'a [f32],
    /// The fp32 weights.
    pub master: &'a mut [f32],
    /// The moment. If there is none, it reads as zero.
    pub moment: Option<&'a mut [f32]>,
    /// The half-precision weights, which receive the rounded master.
    pub weight: Option<SliceMut<'a>>,
}

/// Updates a shard by SGD or Lion, in one pass over memory.
///
/// # Panics
/// If the parts' lengths differ, or the weight's dtype is not [trainable](crate::DType::is_trainable).
pub fn momentum(isa: Isa, step: MomentumStep, shard: MomentumShard<'_>) {
    let len = shard.gradient.len();
    let moment = shard.moment.as_ref().map_or(len, |moment| moment.len());
    assert_eq!([shard.master.len(), moment, shard.weight.as_ref().map_or(len, SliceMut::len)], [len; 3]);
    isa.run(Momentum(step, shard));
}

struct Momentum<'a>(MomentumStep, MomentumShard<'a>);

impl Kernel for Momentum<'_> {
    type Output = ();

    #[inline(always)]
    fn run(self, lanes: impl Lanes) {
        let Self(step, MomentumShard { gradient, master, mut moment, weight }) = self;
        let mut weight = weight.map(Weights::new);
        for block in blocks(gradient.len(), STRIP) {
            fetch_ahead(gradient, block.start, STRIP);
            fetch_ahead(master, block.start, STRIP);
            let master = &mut master[block.clone()];
            let elements = gradient[block.clone()].iter().zip(&mut *master);
            if let Some(moment) = &mut moment {
                fetch_ahead(moment, block.start, STRIP);
                for ((&gradient, master), moment) in elements.zip(&mut moment[block.clone()]) {
                    step.apply(gradient, master, moment);
                }
            } else {
                for (&gradient, master) in elements {
                    step.apply(gradient, master, &mut 0.0);
                }
            }
            if let Some(weight) = &mut weight {
                weight.append(lanes, master);
            }
        }
    }
}
