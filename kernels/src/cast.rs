//! Conversion between fp32, fp16 and bf16.

use bytemuck::{cast_slice, cast_slice_mut};
use half::{bf16, f16};

use crate::blocks::{BLOCK, STRIP, blocks};
use crate::isa::{Kernel, Lanes, Output};
use crate::{DType, Isa, Slice, SliceMut};

/// Copies `from` into `to`, rounding to nearest even if the dtypes differ. Overflow gives infinity.
///
/// # Panics
/// If the lengths differ, or if the dtypes differ and one is not [trainable](DType::is_trainable).
pub fn cast(isa: Isa, from: Slice<'_>, to: SliceMut<'_>) {
    assert_eq!(from.len(), to.len(), "a cast keeps the length");
    if from.dtype() == to.dtype() {
        to.bytes().copy_from_slice(from.bytes());
    } else {
        isa.run(Cast { from, to });
    }
}

struct Cast<'a, 'b> {
    from: Slice<'a>,
    to: SliceMut<'b>,
}

impl Kernel for Cast<'_, '_> {
    type Output = ();

    #[inline(always)]
    fn run(mut self, lanes: impl Lanes) {
        let mut scratch = [0.0; BLOCK];
        for block in blocks(self.from.len(), BLOCK) {
            let wide = &mut scratch[..block.len()];
            widen(lanes, self.from, block.start, wide);
            narrow(lanes, wide, self.to.reborrow().range(block));
        }
    }
}

/// Fills `wide` with the elements of `from` from `start` on.
#[inline(always)]
pub(crate) fn widen(lanes: impl Lanes, from: Slice<'_>, start: usize, wide: &mut [f32]) {
    let (bytes, len) = (from.bytes(), wide.len());
    match from.dtype() {
        DType::F32 => wide.copy_from_slice(&cast_slice(bytes)[start..][..len]),
        DType::F16 => lanes.widen_f16(&cast_slice(bytes)[start..][..len], wide),
        DType::BF16 => {
            for (wide, &bits) in wide.iter_mut().zip(&cast_slice::<u8, u16>(bytes)[start..][..len]) {
                *wide = f32::from_bits(u32::from(bits) << 16);
            }
        }
        other => panic!("kernels do not compute on {other}"),
    }
}

/// Rounds fp32 values into `to`.
#[inline(always)]
pub(crate) fn narrow(lanes: impl Lanes, from: &[f32], to: SliceMut<'_>) {
    match to.dtype() {
        DType::F32 => to.bytes().copy_from_slice(cast_slice(from)),
        DType::F16 => lanes.narrow_f16(from, cast_slice_mut(to.bytes())),
        DType::BF16 => {
            for (to, value) in cast_slice_mut::<u8, u16>(to.bytes()).iter_mut().zip(from) {
                let bits = value.to_bits();
                let nearest_even = bits.wrapping_add(0x7fff + ((bits >> 16) & 1));
                // Rounding could carry a NaN's payload into infinity.
                let quiet_nan = bits | 0x40_0000;
                *to = (if value.is_nan() { quiet_nan } else { nearest_even } >> 16) as u16;
            }
        }
        other => panic!("kernels do not compute on {other}"),
    }
}

/// The weights that an update rounds its master into, a strip at a time.
pub(crate) struct Weights<'a>(DType, Output<'a>);

impl<'a> Weights<'a> {
    #[inline(always)]
    pub fn new(weights: SliceMut<'a>) -> Self {
        Self(weights.dtype(), Output::new(weights.bytes()))
    }

    /// `master` has at most [`STRIP`] elements.
    #[inline(always)]
    pub fn append(&mut self, lanes: impl Lanes, master: &[f32]) {
        let halves = &mut [0u16; STRIP][..master.len()];
        match self.0 {
            DType::F32 => return self.1.append(cast_slice(master)),
            DType::F16 => narrow(lanes, master, SliceMut::new::<f16>(cast_slice_mut(halves))),
            DType::BF16 => narrow(lanes, master, SliceMut::new::<bf16>(cast_slice_mut(halves))),
            other => panic!("kernels do not compute on {other}"),
        }
        self.1.append(cast_slice(halves));
    }
}
