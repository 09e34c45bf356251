//! A sum of squares that does not depend on the order of its terms.
//!
//! The square of an fp32 value is exact in fp64. It is split into digits on a fixed grid: digit `k`
//! counts units of 2<sup>50k − 301</sup>, rounded to nearest. A value's digits depend on that value alone,
//! and digits add as integers, so any order and any grouping give the same sums. Only the two highest
//! digits that the largest value reaches are kept, which resolves 2<sup>−49</sup> of its square.

use crate::Isa;
use crate::blocks::{BLOCK, blocks, fetch_ahead};
use crate::isa::{Kernel, Lanes};

const DIGIT_BITS: i32 = 50;
const NON_FINITE_EXPONENT: u32 = 255;
/// The place that marks a sum with an infinite or NaN term: above every real one.
const NON_FINITE: i32 = i32::MAX;

/// The sum of the squares of some values, the same however they were ordered or grouped.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SquareSum {
    /// The grid position of `digits[0]`; `digits[1]` is one below.
    pub(crate) place: i32,
    pub(crate) digits: [i128; 2],
}

impl SquareSum {
    /// Bytes in [`to_bytes`](Self::to_bytes).
    pub const BYTES: usize = 36;

    /// Adds the values behind `other`.
    #[must_use]
    pub fn merge(self, other: Self) -> Self {
        let (high, low) = if self.place >= other.place { (self, other) } else { (other, self) };
        let [first, second] = match high.place - low.place {
            0 => low.digits,
            1 => [0, low.digits[0]],
            _ => [0, 0],
        };
        Self { place: high.place, digits: [high.digits[0] + first, high.digits[1] + second] }
    }

    /// The square root of the sum, or `None` if a value was infinite or NaN.
    pub fn norm(self) -> Option<f64> {
        (self.place != NON_FINITE).then(|| {
            let [high, low] = self.digits.map(|digit| digit as f64);
            (high * unit(self.place) + low * unit(self.place - 1)).sqrt()
        })
    }

    /// The form in which ranks exchange it.
    pub fn to_bytes(self) -> [u8; Self::BYTES] {
        let mut bytes = [0; Self::BYTES];
        bytes[..4].copy_from_slice(&self.place.to_ne_bytes());
        bytes[4..].copy_from_slice(bytemuck::bytes_of(&self.digits));
        bytes
    }

    /// Undoes [`to_bytes`](Self::to_bytes).
    pub fn from_bytes(bytes: [u8; Self::BYTES]) -> Self {
        let (place, digits) = bytes.split_at(4);
        Self { place: bytemuck::pod_read_unaligned(place), digits: bytemuck::pod_read_unaligned(digits) }
    }

    /// The sum over at most 2<sup>13</sup> values, beyond which a digit's sum could pass 64 bits.
    #[inline(always)]
    pub(crate) fn of_block(values: &[f32]) -> Self {
        let mut largest = 0;
        for value in values {
            largest = largest.max(value.abs().to_bits());
        }
        let exponent = largest >> 23;
        if exponent == NON_FINITE_EXPONENT {
            return Self { place: NON_FINITE, digits: [0, 0] };
        }
        // Every square is then below half a unit of the next place up, so its digit there is zero.
        let place = exponent.div_ceil(DIGIT_BITS as u32 / 2) as i32;

        // Adding 1.5 × 2^52 units rounds to a whole unit, and leaves the count in the low bits.
        let [high_bias, low_bias] = [place, place - 1].map(|place| (3u64 << 51) as f64 * unit(place));
        let (mut high, mut low) = (0u64, 0u64);
        for &value in values {
            let square = f64::from(value) * f64::from(value);
            let rounded = square + high_bias;
            let rest = square - (rounded - high_bias);
            high = high.wrapping_add(rounded.to_bits());
            low = low.wrapping_add((rest + low_bias).to_bits());
        }
        let digits = [(high, high_bias), (low, low_bias)].map(|(sum, bias)| {
            i128::from(sum.wrapping_sub(bias.to_bits().wrapping_mul(values.len() as u64)) as i64)
        });
        Self { place, digits }
    }
}

/// What one count of the digit at `place` is worth.
#[inline(always)]
fn unit(place: i32) -> f64 {
    f64::from_bits(((DIGIT_BITS * place - 301 + 1023) as u64) << 52)
}

/// Sums the squares of `values` and notes any infinity or NaN, in one pass over memory.
pub fn square_sum(isa: Isa, values: &[f32]) -> SquareSum {
    isa.run(Squares(values))
}

struct Squares<'a>(&'a [f32]);

impl Kernel for Squares<'_> {
    type Output = SquareSum;

    #[inline(always)]
    fn run(self, _: impl Lanes) -> SquareSum {
        let mut sum = SquareSum::default();
        for block in blocks(self.0.len(), BLOCK) {
            fetch_ahead(self.0, block.start, BLOCK);
            sum = sum.merge(SquareSum::of_block(&self.0[block]));
        }
        sum
    }
}
