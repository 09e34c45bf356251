//! Values in fp64, each with a bound on how far a kernel's fp32 arithmetic may take it.

use std::iter::Sum;
use std::ops::{Add, Mul, Sub};

use half::{bf16, f16};
use zero_ops::DType;

/// What a few fp32 operations may cost, relative to their operands. It is 16 roundings: more than the longest sum
/// here gathers in practice, and a 500th of one rounding to fp16.
pub const FP32: f64 = 1.0 / (1 << 20) as f64;

/// The largest relative error of rounding to `dtype`.
pub fn unit(dtype: DType) -> f64 {
    0.5f64.powi(match dtype {
        DType::BF16 => 8,
        DType::F16 => 11,
        _ => 24,
    })
}

pub fn rounded(value: f32, dtype: DType) -> f32 {
    match dtype {
        DType::BF16 => bf16::from_f32(value).to_f32(),
        DType::F16 => f16::from_f32(value).to_f32(),
        _ => value,
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Exact {
    pub value: f64,
    pub slack: f64,
}

impl Exact {
    /// The result of a few fp32 operations that cancel nothing.
    pub fn computed(value: f64) -> Self {
        Self::from(value).within(FP32)
    }

    /// After a further relative error.
    pub fn within(self, relative: f64) -> Self {
        self.or(relative * (self.value.abs() + self.slack))
    }

    /// After a further absolute error.
    pub fn or(self, absolute: f64) -> Self {
        Self { slack: self.slack + absolute, ..self }
    }

    /// After it was stored as `dtype`, in which it may be subnormal.
    pub fn stored(self, dtype: DType) -> Self {
        self.within(unit(dtype)).or(if dtype == DType::F16 { 0.5f64.powi(25) } else { 1e-37 })
    }

    /// `f` of it, for an `f` that is monotonic nearby.
    pub fn map(self, f: impl Fn(f64) -> f64) -> Self {
        let value = f(self.value);
        let slack = [-self.slack, self.slack].map(|step| (f(self.value + step) - value).abs());
        Self { value, slack: slack[0].max(slack[1]) }.within(FP32)
    }
}

impl From<f64> for Exact {
    fn from(value: f64) -> Self {
        Self { value, slack: 0.0 }
    }
}

impl<T: Into<Self>> Add<T> for Exact {
    type Output = Self;

    fn add(self, other: T) -> Self {
        let other = other.into();
        Self { value: self.value + other.value, slack: self.slack + other.slack }.within(unit(DType::F32))
    }
}

impl<T: Into<Self>> Sub<T> for Exact {
    type Output = Self;

    fn sub(self, other: T) -> Self {
        let other = other.into();
        self.add(Self { value: -other.value, ..other })
    }
}

impl<T: Into<Self>> Mul<T> for Exact {
    type Output = Self;

    fn mul(self, other: T) -> Self {
        let other = other.into();
        let slack = self.slack * (other.value.abs() + other.slack) + other.slack * self.value.abs();
        Self { value: self.value * other.value, slack }.within(unit(DType::F32))
    }
}

/// A sum in any order.
impl Sum for Exact {
    fn sum<I: Iterator<Item = Self>>(terms: I) -> Self {
        terms.fold(Self::default(), |sum, term| Self {
            value: sum.value + term.value,
            slack: sum.slack + term.slack + FP32 * term.value.abs(),
        })
    }
}

/// A row-major matrix.
pub fn table(rows: usize, cols: usize, entry: impl Fn(usize, usize) -> Exact) -> Vec<Exact> {
    (0..rows * cols).map(|index| entry(index / cols, index % cols)).collect()
}

pub fn sum(count: usize, term: impl Fn(usize) -> Exact) -> Exact {
    (0..count).map(term).sum()
}

/// The softmax of `scores`. The bound is first-order: each probability moves with its own score and with the mean.
pub fn softmax(scores: &[Exact]) -> Vec<Exact> {
    let largest = scores.iter().map(|score| score.value).fold(f64::MIN, f64::max);
    let total: f64 = scores.iter().map(|score| (score.value - largest).exp()).sum();
    let p = |score: &Exact| (score.value - largest).exp() / total;
    // The exponent is rounded too, so its error grows with the distance from the largest.
    let error = |score: &Exact| score.slack + FP32 * (1.0 + (largest - score.value).min(100.0));
    let mean: f64 = scores.iter().map(|score| p(score) * error(score)).sum();
    scores.iter().map(|score| Exact::from(p(score)).within((error(score) + mean).exp_m1())).collect()
}
