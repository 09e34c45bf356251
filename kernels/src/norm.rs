//! A sum of squares that does not depend on the order of its terms.
//!
//! The square of an fp32 value is exact in fp64. It is split into digits on a fixed grid: digit `k`
//! counts units of 2<sup>50k − 301</sup>, rounded to nearest. A value's digits depend on that value alone,
//! and digits add as integers, so any order and any grouping give the same sums. Only the two highest
//! digits that the largest value reaches are kept, which resolves 2<sup>−49</sup> of its square.

use crate::Isa;
use crate::isa::{Kernel, Lanes, prefetch};

const DIGIT_BITS: i32 = 50;
const NON_FINITE_EXPONENT: u32 = 255;
/// The place that marks a sum with an infinite or NaN term: above every real one.
const NON_FINITE: i32 = i32::MAX;
/// Values in a cache line, in a run between two looks at the largest, and between one that is read and one asked for.
const LINE: usize = 16;
const RUN: usize = 4096;
const AHEAD: usize = 1024;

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

    /// The square of one value.
    pub(crate) fn of(value: f32) -> Self {
        let place = place_of(value.abs().to_bits());
        if place == NON_FINITE {
            return Self { place, digits: [0, 0] };
        }
        let mut sums = LaneSums::<1>::new(place);
        sums.add(&[value]);
        sums.total(1)
    }
}

/// The highest place that the square of a value with these bits reaches. It is below half a unit of the next one up,
/// so its digits there and above are zero.
#[inline(always)]
fn place_of(magnitude: u32) -> i32 {
    match magnitude >> 23 {
        NON_FINITE_EXPONENT => NON_FINITE,
        exponent => exponent.div_ceil(DIGIT_BITS as u32 / 2) as i32,
    }
}

/// The digits at `place` and below it, summed lane by lane so that they stay in registers. They are right for at most
/// 2<sup>13</sup> values, beyond which a sum could pass 64 bits, and only if none reaches a higher place.
struct LaneSums<const LANES: usize> {
    place: i32,
    /// Adding 1.5 × 2^52 units rounds to a whole unit, and leaves the count in the low bits.
    biases: [f64; 2],
    high: [u64; LANES],
    low: [u64; LANES],
    largest: [u32; LANES],
}

impl<const LANES: usize> LaneSums<LANES> {
    #[inline(always)]
    fn new(place: i32) -> Self {
        let biases = [unit(place) * (3u64 << 51) as f64, unit(place - 1) * (3u64 << 51) as f64];
        Self { place, biases, high: [0; LANES], low: [0; LANES], largest: [0; LANES] }
    }

    #[inline(always)]
    fn add(&mut self, values: &[f32; LANES]) {
        let [high_bias, low_bias] = self.biases;
        for (lane, &value) in values.iter().enumerate() {
            let square = f64::from(value) * f64::from(value);
            let rounded = square + high_bias;
            let rest = square - (rounded - high_bias);
            self.high[lane] = self.high[lane].wrapping_add(rounded.to_bits());
            self.low[lane] = self.low[lane].wrapping_add((rest + low_bias).to_bits());
            self.largest[lane] = self.largest[lane].max(value.abs().to_bits());
        }
    }

    /// The sum, once `count` values have been added.
    #[inline(always)]
    fn total(&self, count: usize) -> SquareSum {
        let digit = |lanes: &[u64; LANES], bias: f64| {
            let sum = lanes.iter().fold(0u64, |sum, &lane| sum.wrapping_add(lane));
            i128::from(sum.wrapping_sub(bias.to_bits().wrapping_mul(count as u64)) as i64)
        };
        SquareSum {
            place: self.place,
            digits: [digit(&self.high, self.biases[0]), digit(&self.low, self.biases[1])],
        }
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
        for run in self.0.chunks(RUN) {
            let (lines, tail) = run.as_chunks::<LINE>();
            let mut last = [0.0; LINE];
            last[..tail.len()].copy_from_slice(tail);
            // The place seldom rises, so a run is summed at the present one as it is read, and again if it did.
            loop {
                let mut sums = LaneSums::<LINE>::new(sum.place);
                for line in lines {
                    prefetch::<true>(line.as_ptr().wrapping_add(AHEAD).cast());
                    sums.add(line);
                }
                sums.add(&last);
                let place = place_of(sums.largest.into_iter().fold(0, u32::max));
                if place <= sum.place {
                    sum = sum.merge(sums.total((lines.len() + 1) * LINE));
                    break;
                }
                sum = sum.merge(SquareSum { place, digits: [0, 0] });
                if place == NON_FINITE {
                    return sum;
                }
            }
        }
        sum
    }
}
