//! `cvt`, as a chain of steps of which at most one rounds. Floats pass through `f64`, which holds them all.

use half::{bf16, f16};

use super::float::{flush, from_single, single};
use super::integer::{step, typed_step};
use crate::ptx::lanes::{Function, unary};
use crate::ptx::syntax::Type;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Rounding {
    Nearest,
    Zero,
    Down,
    Up,
}

impl Rounding {
    pub fn named(name: &str) -> Option<Self> {
        Some(match name {
            "rn" => Self::Nearest,
            "rz" => Self::Zero,
            "rm" => Self::Down,
            "rp" => Self::Up,
            _ => return None,
        })
    }

    /// Turns `bits`, which hold `nearest`, the nearest float to `exact`, into those of this rounding.
    #[inline(always)]
    fn redirect(self, bits: u64, nearest: f64, exact: f64) -> u64 {
        let away = if exact < 0.0 { self == Self::Down } else { self == Self::Up };
        match away {
            true => bits.wrapping_add((nearest.abs() < exact.abs()).into()),
            false => bits.wrapping_sub((nearest.abs() > exact.abs()).into()),
        }
    }
}

/// The steps of `cvt.{modifiers}.{to}.{from}`.
pub(super) fn steps(modifiers: &[&str], to: Type, from: Type) -> Option<Vec<Function>> {
    let (flags, rounding): (Vec<&str>, Vec<&str>) =
        modifiers.iter().partition(|modifier| ["ftz", "sat", "relu"].contains(modifier));
    let flushes = |ty| (ty == Type::F32 && flags.contains(&"ftz")).then(|| flush(ty));
    let mut steps = Vec::from_iter(flushes(from));
    steps.extend(rounded(&rounding.join("."), to, from)?);
    steps.extend(flushes(to));
    match (from.is_integer(), to.is_integer(), flags.as_slice()) {
        (true, true, ["sat"]) => steps.insert(1, saturate_integer(to, from)),
        (_, true, _) if flags.contains(&"relu") => return None,
        (_, true, _) => {}
        _ => steps.extend(clamps(to, flags.contains(&"sat"), flags.contains(&"relu"))),
    }
    Some(steps)
}

fn rounded(name: &str, to: Type, from: Type) -> Option<Vec<Function>> {
    let extend = |ty| typed_step("to 64 bits", ty);
    let signed = matches!(from, Type::Signed(_));
    Some(match (from, to, name) {
        // The common ones, in one step.
        (Type::F32, Type::F16, "rn") => vec![unary(|a| to_f16(single(a)))],
        (Type::F32, Type::Bf16, "rn") => vec![unary(|a| to_bf16(single(a)))],
        (Type::F16, Type::F32, "") => vec![unary(|a| from_single(from_f16(a)))],
        (Type::Bf16, Type::F32, "") => vec![unary(|a| from_single(single(a << 16)))],
        _ => match (from.is_integer(), to.is_integer(), name) {
            (true, true, "") if to.bits() == 64 => vec![extend(from)],
            (true, true, "") => vec![extend(from), extend(to)],
            (true, false, "rn") if to == Type::F64 && signed => {
                vec![extend(from), unary(|a| (a as i64 as f64).to_bits())]
            }
            (true, false, "rn") if to == Type::F64 => vec![extend(from), unary(|a| (a as f64).to_bits())],
            (true, false, _) if to != Type::F64 || from.bits() < 64 => {
                vec![extend(from), integer_to_odd(signed), narrow(to, Rounding::named(name)?)]
            }
            (false, true, _) => vec![widen(from), whole(name)?, saturate(to, from)],
            (false, false, "") if to.bits() > from.bits() || to == from => {
                vec![widen(from), narrow(to, Rounding::Nearest)]
            }
            (false, false, _) if to == from => vec![widen(from), whole(name)?, narrow(to, Rounding::Nearest)],
            (false, false, _) => vec![widen(from), narrow(to, Rounding::named(name)?)],
            _ => return None,
        },
    })
}

/// The steps of `.sat`, which clamps to 0..=1 and turns NaN into 0, and of `.relu`, which keeps NaN.
pub(super) fn clamps(ty: Type, saturates: bool, rectifies: bool) -> Vec<Function> {
    let clamp = match (saturates, rectifies) {
        (true, _) => {
            unary(|a| if f64::from_bits(a) > 0.0 { f64::from_bits(a).min(1.0).to_bits() } else { 0 })
        }
        (_, true) => unary(|a| if f64::from_bits(a) <= 0.0 { 0 } else { a }),
        _ => return Vec::new(),
    };
    vec![widen(ty), clamp, narrow(ty, Rounding::Nearest)]
}

#[inline(always)]
fn from_f16(register: u64) -> f32 {
    f16::from_bits(register as u16).to_f32_const()
}

#[inline(always)]
fn to_f16(value: f32) -> u64 {
    if value.is_nan() { 0x7FFF } else { f16::from_f32_const(value).to_bits().into() }
}

#[inline(always)]
fn to_bf16(value: f32) -> u64 {
    if value.is_nan() { 0x7FFF } else { bf16::from_f32_const(value).to_bits().into() }
}

pub(super) fn widen(from: Type) -> Function {
    match from {
        Type::F16 => unary(|a| f64::from(from_f16(a)).to_bits()),
        Type::Bf16 => unary(|a| f64::from(single(a << 16)).to_bits()),
        Type::F32 => unary(|a| f64::from(single(a)).to_bits()),
        _ => step("mov"),
    }
}

pub(super) fn narrow(to: Type, rounding: Rounding) -> Function {
    /// `round` gives the bits of the nearest value, and `value` reads them.
    fn with(
        rounding: Rounding,
        round: impl Fn(f64) -> u64 + Sync + 'static,
        value: impl Fn(u64) -> f32 + Sync + 'static,
    ) -> Function {
        if rounding == Rounding::Nearest {
            return unary(move |a| round(f64::from_bits(a)));
        }
        unary(move |a| {
            let bits = round(f64::from_bits(a));
            rounding.redirect(bits, value(bits).into(), f64::from_bits(a))
        })
    }
    match to {
        Type::F16 => with(rounding, |exact| to_f16(round_to_odd(exact)), from_f16),
        Type::Bf16 => with(rounding, |exact| to_bf16(round_to_odd(exact)), |bits| single(bits << 16)),
        Type::F32 => with(rounding, |exact| from_single(exact as f32), single),
        _ => step("mov"),
    }
}

/// Keeps an inexact result off the ties of any narrower type, so that rounding again is harmless.
#[inline(always)]
fn round_to_odd(value: f64) -> f32 {
    let nearest = value as f32;
    if f64::from(nearest) == value {
        return nearest;
    }
    single(Rounding::Zero.redirect(nearest.to_bits().into(), nearest.into(), value) | 1)
}

/// Makes an `f64` of a 64-bit integer. Bits that do not fit are folded into one, as in [`round_to_odd`].
fn integer_to_odd(signed: bool) -> Function {
    unary(move |a| {
        let negative = signed && (a as i64) < 0;
        let size = if negative { a.wrapping_neg() } else { a };
        let size = if size >> 53 == 0 { size } else { (size | ((size & 0x7FF) + 0x7FF)) & !0x7FF };
        (size as f64).to_bits() | u64::from(negative) << 63
    })
}

fn whole(rounding: &str) -> Option<Function> {
    Some(match rounding {
        "rni" => unary(|a| f64::from_bits(a).round_ties_even().to_bits()),
        "rzi" => unary(|a| f64::from_bits(a).trunc().to_bits()),
        "rmi" => unary(|a| f64::from_bits(a).floor().to_bits()),
        "rpi" => unary(|a| f64::from_bits(a).ceil().to_bits()),
        _ => return None,
    })
}

fn limits(integer: Type) -> (i128, i128) {
    match integer {
        Type::Signed(bits) => (-1 << (bits - 1), (1 << (bits - 1)) - 1),
        _ => (0, (1 << integer.bits()) - 1),
    }
}

fn saturate_integer(to: Type, from: Type) -> Function {
    let ((least, greatest), signed) = (limits(to), matches!(from, Type::Signed(_)));
    unary(move |a| (if signed { i128::from(a as i64) } else { a.into() }).clamp(least, greatest) as u64)
}

/// Clamps to the integer's range. NaN gives zero, or only the top bit if either type has 64 bits.
fn saturate(to: Type, from: Type) -> Function {
    let (least, greatest) = limits(to);
    let top_bit = (if least < 0 { least } else { greatest / 2 + 1 }) as u64;
    let nan = if to.bits() == 64 || from.bits() == 64 { top_bit } else { 0 };
    unary(move |a| match f64::from_bits(a) {
        value if value.is_nan() => nan,
        value if least < 0 => (value as i64).clamp(least as i64, greatest as i64) as u64,
        value => (value as u64).min(greatest as u64),
    })
}
