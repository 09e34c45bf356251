//! Integer and bit instructions, as the PTX ISA defines them.

use crate::ptx::lanes::{Function, binary, ternary, unary};
use crate::ptx::syntax::Type;

/// The instruction `name` (its opcode without the type) on integers of type `ty`.
pub(super) fn lookup(name: &str, ty: Type) -> Option<Function> {
    untyped(name).or_else(|| match ty {
        Type::Unsigned(8) => resizing::<8, false>(name),
        Type::Unsigned(16) => typed::<16, false>(name),
        Type::Unsigned(32) => typed::<32, false>(name).or_else(|| word(name)),
        Type::Unsigned(64) => typed::<64, false>(name),
        Type::Signed(8) => resizing::<8, true>(name),
        Type::Signed(16) => typed::<16, true>(name),
        Type::Signed(32) => typed::<32, true>(name),
        Type::Signed(64) => typed::<64, true>(name),
        _ => None,
    })
}

/// A function that is the same for all types. Names with a space are steps of larger instructions.
pub(super) fn step(name: &str) -> Function {
    untyped(name).expect("the decoder names a step that exists")
}

/// A function that [`lookup`] is known to have.
pub(super) fn typed_step(name: &str, ty: Type) -> Function {
    lookup(name, ty).expect("the decoder names a step that exists")
}

/// A register's low `N` bits, extended with their sign if `S`.
#[inline(always)]
fn extended<const N: u32, const S: bool>(register: u64) -> u64 {
    let raised = register << (64 - N);
    if S { (raised as i64 >> (64 - N)) as u64 } else { raised >> (64 - N) }
}

#[inline(always)]
fn bits<const N: u32>(register: u64) -> u64 {
    extended::<N, false>(register)
}

fn int<const N: u32, const S: bool>(register: u64) -> i128 {
    let value = extended::<N, S>(register);
    if S { (value as i64).into() } else { value.into() }
}

#[inline(always)]
fn less<const N: u32, const S: bool>(a: u64, b: u64) -> bool {
    let (a, b) = (a << (64 - N), b << (64 - N));
    if S { (a as i64) < b as i64 } else { a < b }
}

/// The low 64 bits of a product.
#[inline(always)]
fn wide<const N: u32, const S: bool>(a: u64, b: u64) -> u64 {
    extended::<N, S>(a).wrapping_mul(extended::<N, S>(b))
}

#[inline(always)]
fn high<const N: u32, const S: bool>(a: u64, b: u64) -> u64 {
    if N < 64 {
        wide::<N, S>(a, b).unbounded_shr(N)
    } else {
        (int::<N, S>(a).wrapping_mul(int::<N, S>(b)) >> 64) as u64
    }
}

/// The quotient and the remainder. Division by zero gives an unspecified value, and no fault.
#[inline(always)]
fn divide<const N: u32, const S: bool>(a: u64, b: u64) -> (u64, u64) {
    match (extended::<N, S>(a), extended::<N, S>(b)) {
        (_, 0) => (u64::MAX, u64::MAX),
        (a, b) if S => ((a as i64).wrapping_div(b as i64) as u64, (a as i64).wrapping_rem(b as i64) as u64),
        (a, b) => (a / b, a % b),
    }
}

#[inline(always)]
fn shift_right<const N: u32, const S: bool>(a: u64, by: u64) -> u64 {
    let (a, by) = (extended::<N, S>(a), by as u32);
    if S { (a as i64 >> by.min(63)) as u64 } else { a.unbounded_shr(by) }
}

fn low_ones(count: u32) -> u64 {
    !u64::MAX.unbounded_shl(count)
}

fn untyped(name: &str) -> Option<Function> {
    Some(match name {
        "mov" => unary(|a| a),
        "selp" => ternary(|a, b, c| if c & 1 == 1 { a } else { b }),
        "add" => binary(u64::wrapping_add),
        "sub" => binary(u64::wrapping_sub),
        "neg" => unary(u64::wrapping_neg),
        "and" => binary(|a, b| a & b),
        "or" => binary(|a, b| a | b),
        "xor" => binary(|a, b| a ^ b),
        "not" => unary(|a| !a),
        "shl" => binary(|a, b| a.unbounded_shl(b as u32)),
        "atomic exch" => binary(|_, b| b),
        "field mask" => binary(|at, length| low_ones(length as u32 & 0xFF).unbounded_shl(at as u32 & 0xFF)),
        _ => return None,
    })
}

/// All that 8-bit types have.
fn resizing<const N: u32, const S: bool>(name: &str) -> Option<Function> {
    Some(match name {
        "to 64 bits" => unary(extended::<N, S>),
        "append below" => binary(|high, low| high.unbounded_shl(N) | bits::<N>(low)),
        _ => return None,
    })
}

fn typed<const N: u32, const S: bool>(name: &str) -> Option<Function> {
    Some(match name {
        "mul.lo" | "mul.wide" => binary(wide::<N, S>),
        "mul.hi" => binary(high::<N, S>),
        "mad.lo" | "mad.wide" => ternary(|a, b, c| wide::<N, S>(a, b).wrapping_add(c)),
        "mad.hi" => ternary(|a, b, c| high::<N, S>(a, b).wrapping_add(c)),
        "div" => binary(|a, b| divide::<N, S>(a, b).0),
        "rem" => binary(|a, b| divide::<N, S>(a, b).1),
        "abs" if S => unary(|a| (extended::<N, S>(a) as i64).unsigned_abs()),
        "min" => binary(|a, b| if less::<N, S>(a, b) { a } else { b }),
        "max" => binary(|a, b| if less::<N, S>(a, b) { b } else { a }),
        "cnot" if !S => unary(|a| (bits::<N>(a) == 0).into()),
        "shr" => binary(shift_right::<N, S>),
        "setp.eq" => binary(|a, b| (bits::<N>(a ^ b) == 0).into()),
        "setp.ne" => binary(|a, b| (bits::<N>(a ^ b) != 0).into()),
        "setp.lt" | "setp.lo" => binary(|a, b| less::<N, S>(a, b).into()),
        "setp.le" | "setp.ls" => binary(|a, b| (!less::<N, S>(b, a)).into()),
        "setp.gt" | "setp.hi" => binary(|a, b| less::<N, S>(b, a).into()),
        "setp.ge" | "setp.hs" => binary(|a, b| (!less::<N, S>(a, b)).into()),
        "atomic cas" if !S => ternary(|old, b, c| if bits::<N>(old ^ b) == 0 { c } else { old }),
        _ if const { N >= 32 } => return resizing::<N, S>(name).or_else(|| long::<N, S>(name)),
        _ => return resizing::<N, S>(name),
    })
}

/// Instructions that exist only for 32 and 64 bits.
fn long<const N: u32, const S: bool>(name: &str) -> Option<Function> {
    Some(match name {
        "popc" if !S => unary(|a| bits::<N>(a).count_ones().into()),
        "clz" if !S => unary(|a| (bits::<N>(a).leading_zeros() - (64 - N)).into()),
        "brev" if !S => unary(|a| a.reverse_bits() >> (64 - N)),
        "bfind" => unary(|a| leading_bit::<N, S>(a).unwrap_or(u32::MAX).into()),
        "bfind.shiftamt" => unary(|a| leading_bit::<N, S>(a).map_or(u32::MAX, |bit| N - 1 - bit).into()),
        "bfe" => ternary(extract::<N, S>),
        "carry of add" => {
            ternary(|a, b, c| ((int::<N, false>(a) + int::<N, false>(b) + i128::from(c)) >> N) as u64)
        }
        "carry of sub" => ternary(|a, b, c| (int::<N, false>(a) < int::<N, false>(b) + i128::from(c)).into()),
        _ => return None,
    })
}

/// Instructions that exist only for 32 bits.
fn word(name: &str) -> Option<Function> {
    fn pair(low: u64, high: u64) -> u64 {
        high << 32 | bits::<32>(low)
    }
    Some(match name {
        "shf.l.wrap" => ternary(|a, b, c| pair(a, b) << (c & 31) >> 32),
        "shf.l.clamp" => ternary(|a, b, c| pair(a, b) << (c as u32).min(32) >> 32),
        "shf.r.wrap" => ternary(|a, b, c| pair(a, b) >> (c & 31)),
        "shf.r.clamp" => ternary(|a, b, c| pair(a, b) >> (c as u32).min(32)),
        "prmt" => ternary(|a, b, c| permute(pair(a, b), c)),
        "atomic inc" => binary(|old, b| if less::<32, false>(old, b) { old.wrapping_add(1) } else { 0 }),
        "atomic dec" => {
            binary(
                |old, b| if old as u32 == 0 || less::<32, false>(b, old) { b } else { old.wrapping_sub(1) },
            )
        }
        _ => return None,
    })
}

/// `lop3`: bit `4a + 2b + c` of the table is the result for the bits `a`, `b` and `c`.
pub(super) fn truth_table(table: u8) -> Function {
    ternary(move |a, b, c| {
        let rows = (0..8).filter(|row| table >> row & 1 == 1);
        let literal = |value: u64, wanted: u32| if wanted == 0 { !value } else { value };
        rows.fold(0, |sum, row| sum | literal(a, row & 4) & literal(b, row & 2) & literal(c, row & 1))
    })
}

/// The highest bit that differs from the sign.
fn leading_bit<const N: u32, const S: bool>(a: u64) -> Option<u32> {
    let value = extended::<N, S>(a);
    (if S && (value as i64) < 0 { !value } else { value }).checked_ilog2()
}

#[inline(always)]
fn extract<const N: u32, const S: bool>(a: u64, at: u64, length: u64) -> u64 {
    let length = (length as u32 & 0xFF).min(64);
    let field = shift_right::<N, S>(a, at & 0xFF);
    let negative = S && length > 0 && field >> (length - 1) & 1 == 1;
    if negative { field | !low_ones(length) } else { field & low_ones(length) }
}

/// Each nibble of `selectors` picks a byte; its top bit asks for that byte's sign instead.
#[inline(always)]
fn permute(bytes: u64, selectors: u64) -> u64 {
    let mut picked = 0;
    for at in 0..4 {
        let selector = selectors >> (4 * at);
        let byte = bytes >> (8 * (selector & 7)) & 0xFF;
        picked |= (if selector & 8 == 0 { byte } else { (byte >> 7) * 0xFF }) << (8 * at);
    }
    picked
}
