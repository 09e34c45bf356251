//! `cvt`, as a chain of steps of which at most one rounds. Floats pass through `f64`, which holds them all.

use half::{bf16, f16};

use super::float::{from_single, single};
use super::syntax::Type;
use super::{Function, integer};

/// The steps of `cvt.{rounding}.{to}.{from}`; `rounding` may be empty.
pub(super) fn steps(rounding: &str, to: Type, from: Type) -> Option<Vec<Function>> {
    let extend = |ty| integer::step("to 64 bits", ty);
    let signed = matches!(from, Type::Signed(_));
    Some(match (from.is_integer(), to.is_integer(), rounding) {
        (true, true, "") => vec![extend(from), extend(to)],
        (true, false, "rn") if to == Type::F32 && signed => {
            vec![extend(from), |a, _, _| from_single(a as i64 as f32)]
        }
        (true, false, "rn") if to == Type::F32 => vec![extend(from), |a, _, _| from_single(a as f32)],
        // A 64-bit integer would be rounded twice on its way to half precision.
        (true, false, "rn") if to == Type::F64 || from.bits() < 64 => {
            let float: Function =
                if signed { |a, _, _| (a as i64 as f64).to_bits() } else { |a, _, _| (a as f64).to_bits() };
            vec![extend(from), float, narrow(to)]
        }
        (false, true, _) => vec![widen(from), whole(rounding)?, saturate(to, from)],
        (false, false, "") if to == from || to.bits() > from.bits() => vec![widen(from), narrow(to)],
        (false, false, "rn") if to != from => vec![widen(from), narrow(to)],
        (false, false, _) if to == from => vec![widen(from), whole(rounding)?, narrow(to)],
        _ => return None,
    })
}

fn widen(from: Type) -> Function {
    match from {
        Type::F16 => |a, _, _| f16::from_bits(a as u16).to_f64().to_bits(),
        Type::Bf16 => |a, _, _| f64::from(single(a << 16)).to_bits(),
        Type::F32 => |a, _, _| f64::from(single(a)).to_bits(),
        _ => integer::COPY,
    }
}

fn narrow(to: Type) -> Function {
    fn half(double: u64, round: fn(f32) -> u16) -> u64 {
        let value = f64::from_bits(double);
        if value.is_nan() { 0x7FFF } else { round(round_to_odd(value)).into() }
    }
    match to {
        Type::F16 => |a, _, _| half(a, |value| f16::from_f32(value).to_bits()),
        Type::Bf16 => |a, _, _| half(a, |value| bf16::from_f32(value).to_bits()),
        Type::F32 => |a, _, _| from_single(f64::from_bits(a) as f32),
        _ => integer::COPY,
    }
}

/// Keeps an inexact result off the ties of any narrower type, so that rounding again is harmless.
fn round_to_odd(value: f64) -> f32 {
    let nearest = value as f32;
    if f64::from(nearest) == value {
        return nearest;
    }
    let truncated = nearest.to_bits() - u32::from(f64::from(nearest).abs() > value.abs());
    f32::from_bits(truncated | 1)
}

fn whole(rounding: &str) -> Option<Function> {
    Some(match rounding {
        "rni" => |a, _, _| f64::from_bits(a).round_ties_even().to_bits(),
        "rzi" => |a, _, _| f64::from_bits(a).trunc().to_bits(),
        "rmi" => |a, _, _| f64::from_bits(a).floor().to_bits(),
        "rpi" => |a, _, _| f64::from_bits(a).ceil().to_bits(),
        _ => return None,
    })
}

/// Clamps to the integer's range. NaN gives zero, or only the top bit if either type has 64 bits.
fn saturate(to: Type, from: Type) -> Function {
    macro_rules! clamp {
        ($int:ty) => {
            if to.bits() == 64 || from.bits() == 64 {
                |a, _, _| match f64::from_bits(a) {
                    nan if nan.is_nan() => i128::from((1 as $int).rotate_right(1)) as u64,
                    value => i128::from(value as $int) as u64,
                }
            } else {
                |a, _, _| i128::from(f64::from_bits(a) as $int) as u64
            }
        };
    }
    match to {
        Type::Signed(8) => clamp!(i8),
        Type::Signed(16) => clamp!(i16),
        Type::Signed(32) => clamp!(i32),
        Type::Signed(_) => clamp!(i64),
        Type::Unsigned(8) => clamp!(u8),
        Type::Unsigned(16) => clamp!(u16),
        Type::Unsigned(32) => clamp!(u32),
        _ => clamp!(u64),
    }
}
