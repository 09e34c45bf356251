//! GELU: `x` times a distribution function of `x`, which is the normal one or a logistic curve near it.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use zero_device::{Buffer, Slice};

use super::elementwise::{map, map_parts, sigmoid};
use super::simd::{Simd, vectorised, vectors};
use super::{Cpu, Result};
use crate::Gelu;

/// `√(2/π)`
const SLOPE: f32 = FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
const CUBIC: f32 = 0.044_715;
/// Past this both distribution functions are exactly 0 or 1, and stopping here keeps powers of `x` finite.
const FAR: f32 = 20.0;
/// `erfc(z) = t exp(P(t) - z²)` within 1.2e-7 of its value, for `t = 1 / (1 + z/2)`. The highest power comes first.
const ERFC: [f32; 10] = [
    0.170_872_77,
    -0.822_152_23,
    1.488_515_9,
    -1.135_204,
    0.278_868_07,
    -0.186_288_06,
    0.096_784_18,
    0.374_091_96,
    1.000_023_7,
    -1.265_512_2,
];

/// The distribution function at `x`, and `x` times its density.
#[inline(always)]
fn distribution<S: Simd>(s: S, form: Gelu, x: S::V) -> [S::V; 2] {
    let (x, one) = (s.min(s.splat(FAR), s.max(s.splat(-FAR), x)), s.splat(1.0));
    let square = x * x;
    match form {
        Gelu::Erf => {
            let t = one / s.mul_add(s.max(x, s.splat(0.0) - x), s.splat(FRAC_1_SQRT_2 / 2.0), one);
            let mut polynomial = s.splat(0.0);
            for coefficient in ERFC {
                polynomial = s.mul_add(polynomial, t, s.splat(coefficient));
            }
            let exponent = square * s.splat(-0.5);
            let erfc = t * s.exp(polynomial + exponent);
            [
                s.mul_add(erfc, s.splat(0.5), s.where_positive(x, one - erfc)),
                x * s.exp(exponent) * s.splat(SLOPE / 2.0),
            ]
        }
        Gelu::Tanh => {
            let linear = x * s.splat(2.0 * SLOPE);
            let p = sigmoid(s, linear * s.mul_add(square, s.splat(CUBIC), one));
            [p, p * (one - p) * linear * s.mul_add(square, s.splat(3.0 * CUBIC), one)]
        }
    }
}

impl Cpu {
    /// GELU of each element.
    pub fn gelu(self, x: Slice<'_>, form: Gelu) -> Result<Buffer> {
        map!(self, x.dtype(), |s, x| x * distribution(s, form, x)[0])
    }

    /// The gradient of `x`.
    pub fn gelu_backward(self, x: Slice<'_>, dy: Slice<'_>, form: Gelu) -> Result<Buffer> {
        map!(self, x.dtype(), |s, x, dy| {
            let [below, slope] = distribution(s, form, x);
            dy * (below + slope)
        })
    }
}
