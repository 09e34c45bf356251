//! Floating-point instructions.
//!
//! An approximate instruction has only a bound on its error. Most of those bounds are an ulp or two, and here
//! they give the host's result. `tanh` is allowed much more, and loses as much here.

use super::convert::Rounding;
use crate::ptx::lanes::{Function, binary, ternary, unary};
use crate::ptx::syntax::Type;

#[inline(always)]
pub(super) fn single(register: u64) -> f32 {
    f32::from_bits(register as u32)
}

/// Single-precision instructions return one NaN, whatever went in.
#[inline(always)]
pub(super) fn from_single(value: f32) -> u64 {
    (if value.is_nan() { 0x7FFF_FFFF } else { value.to_bits() }).into()
}

/// What `.ftz` does to the operands and the result of an instruction.
pub(super) fn flush(ty: Type) -> Function {
    match ty {
        Type::F16 => unary(|a| if a & 0x7C00 == 0 { a & 0x8000 } else { a }),
        Type::Bf16 => unary(|a| if a & 0x7F80 == 0 { a & 0x8000 } else { a }),
        Type::F32 => unary(|a| if a & 0x7F80_0000 == 0 { a & 0x8000_0000 } else { a }),
        _ => unary(|a| if a & 0x7FF << 52 == 0 { a & 1 << 63 } else { a }),
    }
}

macro_rules! instructions {
    ($name:expr, $get:path, $put:path, $sign:expr) => {{
        let holds = |name| {
            Some(match name {
                "eq" => binary(|a, b| ($get(a) == $get(b)).into()),
                "ne" => binary(|a, b| (($get(a) < $get(b)) | ($get(a) > $get(b))).into()),
                "lt" => binary(|a, b| ($get(a) < $get(b)).into()),
                "le" => binary(|a, b| ($get(a) <= $get(b)).into()),
                "gt" => binary(|a, b| ($get(a) > $get(b)).into()),
                "ge" => binary(|a, b| ($get(a) >= $get(b)).into()),
                "num" => binary(|a, b| (!$get(a).is_nan() & !$get(b).is_nan()).into()),
                // The unordered comparisons are the negations of the ordered ones.
                "equ" => binary(|a, b| u64::from(($get(a) < $get(b)) | ($get(a) > $get(b))) ^ 1),
                "neu" => binary(|a, b| ($get(a) != $get(b)).into()),
                "ltu" => binary(|a, b| u64::from($get(a) >= $get(b)) ^ 1),
                "leu" => binary(|a, b| u64::from($get(a) > $get(b)) ^ 1),
                "gtu" => binary(|a, b| u64::from($get(a) <= $get(b)) ^ 1),
                "geu" => binary(|a, b| u64::from($get(a) < $get(b)) ^ 1),
                "nan" => binary(|a, b| ($get(a).is_nan() | $get(b).is_nan()).into()),
                _ => return None,
            })
        };
        // Between equal values the bits decide, so that -0 is less than +0.
        let min = |a, b| if $get(a) == $get(b) { a | b } else { $put($get(a).min($get(b))) };
        let max = |a, b| if $get(a) == $get(b) { a & b } else { $put($get(a).max($get(b))) };
        let unordered = |a, b| $get(a).is_nan() | $get(b).is_nan();
        Some(match $name {
            "add" | "add.rn" => binary(|a, b| $put($get(a) + $get(b))),
            "sub" | "sub.rn" => binary(|a, b| $put($get(a) - $get(b))),
            "mul" | "mul.rn" => binary(|a, b| $put($get(a) * $get(b))),
            "fma.rn" | "mad.rn" => ternary(|a, b, c| $put($get(a).mul_add($get(b), $get(c)))),
            "div.rn" | "div.full" => binary(|a, b| $put($get(a) / $get(b))),
            "rcp.rn" | "rcp.approx" => unary(|a| $put(1.0 / $get(a))),
            "sqrt.rn" | "sqrt.approx" => unary(|a| $put($get(a).sqrt())),
            "rsqrt.approx" => unary(|a| $put(1.0 / $get(a).sqrt())),
            "ex2.approx" => unary(|a| $put($get(a).exp2())),
            "abs" => unary(|a| $put($get(a).abs())),
            "neg" => unary(|a| $put(-$get(a))),
            "copysign" => binary(|a, b| a & $sign | b & !$sign),
            "min" => binary(min),
            "max" => binary(max),
            "min.NaN" => {
                binary(move |a, b| if unordered(a, b) { $put($get(a) + $get(b)) } else { min(a, b) })
            }
            "max.NaN" => {
                binary(move |a, b| if unordered(a, b) { $put($get(a) + $get(b)) } else { max(a, b) })
            }
            "testp.finite" => unary(|a| $get(a).is_finite().into()),
            "testp.infinite" => unary(|a| $get(a).is_infinite().into()),
            "testp.number" => unary(|a| (!$get(a).is_nan()).into()),
            "testp.notanumber" => unary(|a| $get(a).is_nan().into()),
            "testp.subnormal" => unary(|a| $get(a).is_subnormal().into()),
            other => holds(other.strip_prefix("setp.")?)?,
        })
    }};
}

/// The instruction `name` (its opcode without the type, `.ftz` and `.sat`), if the host has it for type `ty`.
pub(super) fn lookup(name: &str, ty: Type) -> Option<Function> {
    match ty {
        Type::F32 => approximate(name).or_else(|| instructions!(name, single, from_single, (1 << 31))),
        Type::F64 => instructions!(name, f64::from_bits, f64::to_bits, (1 << 63)),
        _ => None,
    }
}

/// The approximations that exist only in single precision.
fn approximate(name: &str) -> Option<Function> {
    Some(match name {
        // The reciprocal of a divisor above 2^126 is flushed to zero.
        "div.approx" => binary(|a, b| {
            let reciprocal = 1.0 / single(b);
            from_single(single(a) * if reciprocal.is_subnormal() { reciprocal * 0.0 } else { reciprocal })
        }),
        "lg2.approx" => unary(|a| from_single(single(a).log2())),
        "sin.approx" => unary(|a| from_single(single(a).sin())),
        "cos.approx" => unary(|a| from_single(single(a).cos())),
        // Its relative error is up to 2^-11.
        "tanh.approx" => unary(|a| from_single(single(a).tanh()) & !0xFFF),
        _ => return None,
    })
}

/// The instruction `name` on narrower floats that were widened to `f64`. Rounding its result to their type gives
/// what rounding the exact value would.
pub(super) fn unrounded(name: &str, rounding: Rounding) -> Option<Function> {
    let (double, down) = (f64::from_bits, rounding == Rounding::Down);
    Some(match name {
        "add" => binary(move |a, b| sum_to_odd(double(a), double(b), down)),
        "sub" => binary(move |a, b| sum_to_odd(double(a), -double(b), down)),
        "fma" | "mad" => ternary(move |a, b, c| sum_to_odd(double(a) * double(b), double(c), down)),
        "tanh.approx" => unary(move |a| double(a).tanh().to_bits()),
        // Products are exact, and `f64` has more than twice the digits that a quotient or a root needs.
        "div" | "rcp" | "sqrt" => return lookup(&format!("{name}.rn"), Type::F64),
        _ => return lookup(name, Type::F64),
    })
}

/// An inexact sum gets an odd last bit, which keeps it off every value and tie of a narrower type.
#[inline(always)]
fn sum_to_odd(a: f64, b: f64, down: bool) -> u64 {
    // Rounding down, opposite values cancel to -0.
    let sum = if down { -(-a - b) } else { a + b };
    let error = (a - (sum - (sum - a))) + (b - (sum - a));
    if error == 0.0 || !sum.is_finite() {
        return sum.to_bits();
    }
    sum.to_bits().wrapping_sub(((error < 0.0) != (sum < 0.0)).into()) | 1
}
