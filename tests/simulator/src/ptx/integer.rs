//! Integer and bit instructions, as the PTX ISA defines them.

use super::Function;
use super::syntax::Type;

/// An instruction's function, and how many sources it takes.
pub(super) type Definition = (Function, usize);

pub(super) const COPY: Function = |a, _, _| a;

/// The instruction `name` (its opcode without the type) on integers of type `ty`.
pub(super) fn lookup(name: &str, ty: Type) -> Option<Definition> {
    match ty {
        Type::Unsigned(8) => typed::<8, false>(name),
        Type::Unsigned(16) => typed::<16, false>(name),
        Type::Unsigned(32) => typed::<32, false>(name).or_else(|| word(name)),
        Type::Unsigned(64) => typed::<64, false>(name),
        Type::Signed(8) => typed::<8, true>(name),
        Type::Signed(16) => typed::<16, true>(name),
        Type::Signed(32) => typed::<32, true>(name),
        Type::Signed(64) => typed::<64, true>(name),
        _ => None,
    }
}

/// A function that [`lookup`] is known to have. Names with a space are steps of larger instructions.
pub(super) fn step(name: &str, ty: Type) -> Function {
    lookup(name, ty).expect("every integer type has this step").0
}

/// The value of a register's low `N` bits, signed if `S`.
fn int<const N: u32, const S: bool>(register: u64) -> i128 {
    let raised = register << (64 - N);
    if S { (raised as i64 >> (64 - N)).into() } else { (raised >> (64 - N)).into() }
}

fn bits<const N: u32>(register: u64) -> u64 {
    int::<N, false>(register) as u64
}

fn product<const N: u32, const S: bool>(a: u64, b: u64) -> i128 {
    int::<N, S>(a).wrapping_mul(int::<N, S>(b))
}

fn low_ones(count: u32) -> u64 {
    ((1u128 << count.min(64)) - 1) as u64
}

fn typed<const N: u32, const S: bool>(name: &str) -> Option<Definition> {
    Some(match name {
        "add" => (|a, b, _| a.wrapping_add(b), 2),
        "sub" => (|a, b, _| a.wrapping_sub(b), 2),
        "mul.lo" => (|a, b, _| a.wrapping_mul(b), 2),
        "mul.hi" => (|a, b, _| (product::<N, S>(a, b) >> N) as u64, 2),
        "mul.wide" => (|a, b, _| product::<N, S>(a, b) as u64, 2),
        "mad.lo" => (|a, b, c| a.wrapping_mul(b).wrapping_add(c), 3),
        "mad.hi" => (|a, b, c| ((product::<N, S>(a, b) >> N) as u64).wrapping_add(c), 3),
        "mad.wide" => (|a, b, c| (product::<N, S>(a, b) as u64).wrapping_add(c), 3),
        // Division by zero gives an unspecified value, and no fault.
        "div" => (|a, b, _| int::<N, S>(a).checked_div(int::<N, S>(b)).unwrap_or(-1) as u64, 2),
        "rem" => (|a, b, _| int::<N, S>(a).checked_rem(int::<N, S>(b)).unwrap_or(-1) as u64, 2),
        "abs" => (|a, _, _| int::<N, S>(a).unsigned_abs() as u64, 1),
        "neg" => (|a, _, _| a.wrapping_neg(), 1),
        "min" => (|a, b, _| int::<N, S>(a).min(int::<N, S>(b)) as u64, 2),
        "max" => (|a, b, _| int::<N, S>(a).max(int::<N, S>(b)) as u64, 2),
        "and" => (|a, b, _| a & b, 2),
        "or" => (|a, b, _| a | b, 2),
        "xor" => (|a, b, _| a ^ b, 2),
        "not" => (|a, _, _| !a, 1),
        "cnot" => (|a, _, _| (bits::<N>(a) == 0).into(), 1),
        "shl" => (|a, b, _| a.unbounded_shl(b as u32), 2),
        "shr" => (|a, b, _| (int::<N, S>(a) >> (b as u32).min(N)) as u64, 2),
        "popc" => (|a, _, _| bits::<N>(a).count_ones().into(), 1),
        "clz" => (|a, _, _| (bits::<N>(a).leading_zeros() - (64 - N)).into(), 1),
        "brev" => (|a, _, _| a.reverse_bits() >> (64 - N), 1),
        "bfind" => (|a, _, _| leading_bit::<N, S>(a).unwrap_or(u32::MAX).into(), 1),
        "bfind.shiftamt" => (|a, _, _| leading_bit::<N, S>(a).map_or(u32::MAX, |bit| N - 1 - bit).into(), 1),
        "bfe" => (extract::<N, S>, 3),
        "setp.eq" => (|a, b, _| (bits::<N>(a) == bits::<N>(b)).into(), 2),
        "setp.ne" => (|a, b, _| (bits::<N>(a) != bits::<N>(b)).into(), 2),
        "setp.lt" | "setp.lo" => (|a, b, _| (int::<N, S>(a) < int::<N, S>(b)).into(), 2),
        "setp.le" | "setp.ls" => (|a, b, _| (int::<N, S>(a) <= int::<N, S>(b)).into(), 2),
        "setp.gt" | "setp.hi" => (|a, b, _| (int::<N, S>(a) > int::<N, S>(b)).into(), 2),
        "setp.ge" | "setp.hs" => (|a, b, _| (int::<N, S>(a) >= int::<N, S>(b)).into(), 2),
        "atomic exch" => (|_, b, _| b, 2),
        "atomic cas" => (|old, b, c| if bits::<N>(old) == bits::<N>(b) { c } else { old }, 3),
        "atomic inc" => (|old, b, _| if bits::<N>(old) >= bits::<N>(b) { 0 } else { old + 1 }, 2),
        "atomic dec" => {
            (|old, b, _| if bits::<N>(old) == 0 || bits::<N>(old) > bits::<N>(b) { b } else { old - 1 }, 2)
        }
        "to 64 bits" => (|a, _, _| int::<N, S>(a) as u64, 1),
        "carry of add" => {
            (|a, b, c| ((int::<N, false>(a) + int::<N, false>(b) + i128::from(c)) >> N) as u64, 3)
        }
        "carry of sub" => (|a, b, c| (int::<N, false>(a) < int::<N, false>(b) + i128::from(c)).into(), 3),
        "append below" => (|high, low, _| high.unbounded_shl(N) | bits::<N>(low), 2),
        "field mask" => (|at, length, _| low_ones(length as u32 & 0xFF).unbounded_shl(at as u32 & 0xFF), 2),
        _ => return None,
    })
}

/// Instructions that exist only for 32 bits.
fn word(name: &str) -> Option<Definition> {
    fn pair(low: u64, high: u64) -> u64 {
        high << 32 | bits::<32>(low)
    }
    Some(match name {
        "shf.l.wrap" => (|a, b, c| pair(a, b) << (c & 31) >> 32, 3),
        "shf.l.clamp" => (|a, b, c| pair(a, b) << (c as u32).min(32) >> 32, 3),
        "shf.r.wrap" => (|a, b, c| pair(a, b) >> (c & 31), 3),
        "shf.r.clamp" => (|a, b, c| pair(a, b) >> (c as u32).min(32), 3),
        "prmt" => (|a, b, c| permute(pair(a, b), c), 3),
        _ => return None,
    })
}

/// The highest bit that differs from the sign.
fn leading_bit<const N: u32, const S: bool>(a: u64) -> Option<u32> {
    let value = int::<N, S>(a);
    (if value < 0 { !value } else { value }).checked_ilog2()
}

fn extract<const N: u32, const S: bool>(a: u64, at: u64, length: u64) -> u64 {
    let length = (length as u32 & 0xFF).min(64);
    let field = int::<N, S>(a) >> (at as u32 & 0xFF).min(N);
    let negative = S && length > 0 && field >> (length - 1) & 1 == 1;
    if negative { field as u64 | !low_ones(length) } else { field as u64 & low_ones(length) }
}

/// Each nibble of `selectors` picks a byte; its top bit asks for that byte's sign instead.
fn permute(bytes: u64, selectors: u64) -> u64 {
    let picked = [0, 4, 8, 12].map(|shift| {
        let selector = selectors >> shift;
        let byte = bytes.to_le_bytes()[selector as usize & 7];
        if selector & 8 == 0 { byte } else { (byte as i8 >> 7) as u8 }
    });
    u32::from_le_bytes(picked).into()
}
