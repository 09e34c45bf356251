//! Floating-point instructions that round to nearest. The approximate ones have no defined bits, and so
//! no place in kernels that must match a scalar twin.

use std::cmp::Ordering::{Equal, Greater, Less};

use super::Function;
use super::integer::Definition;
use super::syntax::Type;

pub(super) fn single(register: u64) -> f32 {
    f32::from_bits(register as u32)
}

/// Single-precision instructions return one NaN, whatever went in.
pub(super) fn from_single(value: f32) -> u64 {
    if value.is_nan() { 0x7FFF_FFFF } else { value.to_bits().into() }
}

/// What `.ftz` does to the operands and the result of a single-precision instruction.
pub(super) const FLUSH: Function = |a, _, _| if single(a).is_subnormal() { a & 0x8000_0000 } else { a };

macro_rules! instructions {
    ($name:expr, $get:path, $put:path, $sign:expr) => {
        Some(match $name {
            "add" | "add.rn" => (|a, b, _| $put($get(a) + $get(b)), 2),
            "sub" | "sub.rn" => (|a, b, _| $put($get(a) - $get(b)), 2),
            "mul" | "mul.rn" => (|a, b, _| $put($get(a) * $get(b)), 2),
            "fma.rn" | "mad.rn" => (|a, b, c| $put($get(a).mul_add($get(b), $get(c))), 3),
            "div.rn" => (|a, b, _| $put($get(a) / $get(b)), 2),
            "rcp.rn" => (|a, _, _| $put(1.0 / $get(a)), 1),
            "sqrt.rn" => (|a, _, _| $put($get(a).sqrt()), 1),
            "abs" => (|a, _, _| $put($get(a).abs()), 1),
            "neg" => (|a, _, _| $put(-$get(a)), 1),
            "copysign" => (|a, b, _| a & $sign | b & !$sign, 2),
            // Between equal values the bits decide, so that -0 is less than +0.
            "min" => (|a, b, _| if $get(a) == $get(b) { a | b } else { $put($get(a).min($get(b))) }, 2),
            "max" => (|a, b, _| if $get(a) == $get(b) { a & b } else { $put($get(a).max($get(b))) }, 2),
            "testp.finite" => (|a, _, _| $get(a).is_finite().into(), 1),
            "testp.infinite" => (|a, _, _| $get(a).is_infinite().into(), 1),
            "testp.number" => (|a, _, _| (!$get(a).is_nan()).into(), 1),
            "testp.notanumber" => (|a, _, _| $get(a).is_nan().into(), 1),
            "testp.subnormal" => (|a, _, _| $get(a).is_subnormal().into(), 1),
            "setp.eq" => holds!($get, Some(Equal)),
            "setp.ne" => holds!($get, Some(Less | Greater)),
            "setp.lt" => holds!($get, Some(Less)),
            "setp.le" => holds!($get, Some(Less | Equal)),
            "setp.gt" => holds!($get, Some(Greater)),
            "setp.ge" => holds!($get, Some(Greater | Equal)),
            "setp.num" => holds!($get, Some(Less | Equal | Greater)),
            "setp.equ" => holds!($get, None | Some(Equal)),
            "setp.neu" => holds!($get, None | Some(Less | Greater)),
            "setp.ltu" => holds!($get, None | Some(Less)),
            "setp.leu" => holds!($get, None | Some(Less | Equal)),
            "setp.gtu" => holds!($get, None | Some(Greater)),
            "setp.geu" => holds!($get, None | Some(Greater | Equal)),
            "setp.nan" => (|a, b, _| ($get(a).is_nan() || $get(b).is_nan()).into(), 2),
            _ => return None,
        })
    };
}

macro_rules! holds {
    ($get:path, $orders:pat) => {
        (|a, b, _| matches!($get(a).partial_cmp(&$get(b)), $orders).into(), 2)
    };
}

/// The instruction `name` (its opcode without the type) on floats of type `ty`.
pub(super) fn lookup(name: &str, ty: Type) -> Option<Definition> {
    match ty {
        Type::F32 => instructions!(name, single, from_single, (1 << 31)),
        Type::F64 => instructions!(name, f64::from_bits, f64::to_bits, (1 << 63)),
        _ => None,
    }
}
