//! Instructions that need only a thread's own registers.

use super::assembler::CARRY;
use super::collective::combiner;
use super::convert::{self, Rounding};
use super::integer::{step, typed_step};
use super::{Assembler, UNKNOWN, float, integer, type_named};
use crate::ptx::lanes::{binary, ternary, unary};
use crate::ptx::syntax::{Operand, Type};
use crate::ptx::{Function, Parsed, Register, SINK, Space, ZERO};

const LOGIC: [&str; 3] = ["and", "or", "xor"];

/// Removes `modifier` from `parts`, and says whether it was there.
fn take(parts: &mut Vec<&str>, modifier: &str) -> bool {
    parts.extract_if(.., |part| *part == modifier).count() > 0
}

fn checked(function: Option<Function>, from: &[Register]) -> Parsed<Function> {
    let function = function.ok_or(UNKNOWN)?;
    if usize::from(function.sources) != from.len() {
        return Err(format!("expected {} source operands", function.sources));
    }
    Ok(function)
}

impl Assembler<'_> {
    pub(super) fn arithmetic(&mut self, parts: &[&str], operands: &[Operand<'_>]) -> Parsed {
        match (parts, operands) {
            (["mov", ty], [to, Operand::Vector(from)]) => self.pack(type_named(ty)?, to, from),
            (["mov", ty], [Operand::Vector(to), from]) => self.unpack(type_named(ty)?, to, from),
            (["setp", qualifiers @ .., ty], [to, from @ ..]) => {
                let (to, from) = (self.destinations(to)?, self.sources(from)?);
                self.compare(qualifiers, type_named(ty)?, to, &from)
            }
            (["lop3", "b32"], [to, from @ .., Operand::Number(table)]) if from.len() == 3 => {
                let (to, from) = (self.destination(to)?, self.sources(from)?);
                self.compute(to, integer::truth_table(*table as u8), &from);
                Ok(())
            }
            (_, [to, from @ ..]) => {
                let (to, from) = (self.destination(to).map_err(|_| UNKNOWN)?, self.sources(from)?);
                self.scalar(parts, to, &from)
            }
            _ => Err(UNKNOWN.into()),
        }
    }

    /// An instruction with one result.
    fn scalar(&mut self, parts: &[&str], to: Register, from: &[Register]) -> Parsed {
        match (parts, from) {
            ([name @ ("mov" | "selp"), ty], _) if Type::named(ty).is_some() => {
                self.compute(to, checked(Some(step(name)), from)?, from);
            }
            (["cvta", direction @ .., space, "u64"], &[address]) => {
                let window = self.constant(Space::named(space).ok_or(UNKNOWN)?.window());
                match direction {
                    [] => self.compute(to, step("add"), &[address, window]),
                    ["to"] => self.compute(to, step("sub"), &[address, window]),
                    _ => return Err(UNKNOWN.into()),
                }
            }
            (["cvt", modifiers @ .., pair @ ("f16x2" | "bf16x2"), "f32"], &[high, low]) => {
                let parts = [&["cvt"], modifiers, &[pair.trim_end_matches("x2"), "f32"]].concat();
                self.twice(&parts, to, &[high], &[low])?;
            }
            (["cvt", modifiers @ .., target, source], &[from]) => {
                let steps = convert::steps(modifiers, type_named(target)?, type_named(source)?);
                self.chain(to, &steps.ok_or(UNKNOWN)?, &[from]);
            }
            ([.., "f16x2" | "bf16x2"], _) => {
                // An integer result of `set` has 16 bits for each half too.
                let halved =
                    parts.iter().map(|&part| if part == "u32" { "u16" } else { part.trim_end_matches("x2") });
                let high: Vec<_> = from.iter().map(|&pair| self.value(unary(|a| a >> 16), &[pair])).collect();
                self.twice(&halved.collect::<Vec<_>>(), to, &high, from)?;
            }
            (["set", qualifiers @ .., result, ty], _) => {
                let holds = self.temporary();
                self.compare(qualifiers, type_named(ty)?, [holds, SINK], from)?;
                let truth = self.constant(match type_named(result)? {
                    Type::F16 => 0x3C00,
                    Type::Bf16 => 0x3F80,
                    Type::F32 => 0x3F80_0000,
                    _ => u64::MAX,
                });
                self.compute(to, step("selp"), &[truth, ZERO, holds]);
            }
            (["bfi", "b32" | "b64"], &[field, base, at, length]) => {
                let mask = self.value(step("field mask"), &[at, length]);
                let field =
                    self.value(binary(|field, at| field.unbounded_shl(at as u32 & 0xFF)), &[field, at]);
                self.compute(
                    to,
                    ternary(|field, base, mask| field & mask | base & !mask),
                    &[field, base, mask],
                );
            }
            ([name, rest @ ..], _) if ["addc", "subc", "madc"].contains(name) || rest.contains(&"cc") => {
                self.with_carry(name, rest, to, from)?;
            }
            ([name @ .., ty], _) => self.tabled(name, type_named(ty)?, to, from)?,
            _ => return Err(UNKNOWN.into()),
        }
        Ok(())
    }

    /// Packs the 16-bit results of two instructions into one register.
    fn twice(&mut self, parts: &[&str], to: Register, high: &[Register], low: &[Register]) -> Parsed {
        let halves = [self.temporary(), self.temporary()];
        self.scalar(parts, halves[0], high)?;
        self.scalar(parts, halves[1], low)?;
        self.compute(to, typed_step("append below", Type::Unsigned(16)), &halves);
        Ok(())
    }

    /// An instruction that is one function of its sources, with the steps that its modifiers ask for.
    fn tabled(&mut self, name: &[&str], ty: Type, to: Register, from: &[Register]) -> Parsed {
        if ty.is_integer() {
            self.compute(to, checked(integer::lookup(&name.join("."), ty), from)?, from);
            return Ok(());
        }
        let mut name = name.to_vec();
        let [flushes, saturates, rectifies] =
            ["ftz", "sat", "relu"].map(|modifier| take(&mut name, modifier));
        let gives_float = !matches!(name.first(), Some(&("setp" | "testp")));
        let mut before = Vec::from_iter(flushes.then(|| float::flush(ty)));
        let mut steps = Vec::new();
        match float::lookup(&name.join("."), ty) {
            Some(function) => steps.push(checked(Some(function), from)?),
            // Half precision and directed rounding go through `f64`, and round once from there.
            None if ty != Type::F64 => {
                let rounding = name.extract_if(.., |part| Rounding::named(part).is_some()).last();
                let rounding = rounding.and_then(Rounding::named);
                if rounding.is_none() && ty == Type::F32 {
                    return Err(UNKNOWN.into());
                }
                let rounding = rounding.unwrap_or(Rounding::Nearest);
                before.push(convert::widen(ty));
                steps.push(checked(float::unrounded(&name.join("."), rounding), from)?);
                steps.extend(gives_float.then(|| convert::narrow(ty, rounding)));
            }
            None => return Err(UNKNOWN.into()),
        }
        if gives_float {
            steps.extend(flushes.then(|| float::flush(ty)));
            steps.extend(convert::clamps(ty, saturates, rectifies));
        }
        let from: Vec<Register> = from
            .iter()
            .map(|&from| before.iter().fold(from, |from, &step| self.value(step, &[from])))
            .collect();
        self.chain(to, &steps, &from);
        Ok(())
    }

    /// `add`, `sub` and `mad`, with a carry in (`addc`), a carry out (`.cc`), or both.
    fn with_carry(&mut self, name: &str, rest: &[&str], to: Register, from: &[Register]) -> Parsed {
        let (half, ty, carries_out) = match rest {
            [half @ .., "cc", ty] => (half, type_named(ty)?, true),
            [half @ .., ty] => (half, type_named(ty)?, false),
            [] => return Err(UNKNOWN.into()),
        };
        if !ty.is_integer() || ty.bits() < 32 {
            return Err(UNKNOWN.into());
        }
        let flag = self.named(CARRY)?;
        let carry = if name.ends_with('c') { flag } else { ZERO };
        let from = match (name.trim_end_matches('c'), half, from) {
            ("add" | "sub", [], &[a, b]) => [a, b, carry],
            ("mad", [half @ ("lo" | "hi")], &[a, b, c]) => {
                [self.value(typed_step(&format!("mul.{half}"), ty), &[a, b]), c, carry]
            }
            _ => return Err(UNKNOWN.into()),
        };
        let (sum, carry_out) = match name.starts_with("sub") {
            true => (ternary(|a, b, c| a.wrapping_sub(b).wrapping_sub(c)), "carry of sub"),
            false => (ternary(|a, b, c| a.wrapping_add(b).wrapping_add(c)), "carry of add"),
        };
        let result = self.value(sum, &from);
        if carries_out {
            self.compute(flag, typed_step(carry_out, ty), &from);
        }
        self.compute(to, step("mov"), &[result]);
        Ok(())
    }

    /// `setp.cmp{.and|.or|.xor}{.ftz} p{|q}, a, b{, c}`
    fn compare(&mut self, qualifiers: &[&str], ty: Type, [p, q]: [Register; 2], from: &[Register]) -> Parsed {
        let (logic, test): (Vec<&str>, Vec<&str>) = qualifiers.iter().partition(|part| LOGIC.contains(part));
        let name = [&["setp"], test.as_slice()].concat();
        let (combine, other) = match (logic.as_slice(), from) {
            ([], _) if q == SINK => return self.tabled(&name, ty, p, from),
            ([], [_, _]) => (step("or"), ZERO),
            ([logic], &[_, _, other]) => (combiner(logic, "pred")?, self.value(step("mov"), &[other])),
            _ => return Err(UNKNOWN.into()),
        };
        let holds = self.temporary();
        self.tabled(&name, ty, holds, &from[..2])?;
        let fails = self.value(step("not"), &[holds]);
        self.compute(p, combine, &[holds, other]);
        self.compute(q, combine, &[fails, other]);
        Ok(())
    }

    /// The type of each of `count` pieces of `whole`.
    fn piece(whole: Type, count: usize) -> Parsed<Type> {
        let bits = [2, 4].contains(&count).then(|| whole.bits() / count as u32).filter(|&bits| bits >= 8);
        Ok(Type::Unsigned(bits.ok_or(UNKNOWN)?))
    }

    fn pack(&mut self, ty: Type, to: &Operand<'_>, from: &[Operand<'_>]) -> Parsed {
        let (append, to) = (typed_step("append below", Self::piece(ty, from.len())?), self.destination(to)?);
        self.sources(from)?.into_iter().rev().reduce(|high, low| {
            self.compute(to, append, &[high, low]);
            to
        });
        Ok(())
    }

    fn unpack(&mut self, ty: Type, to: &[Operand<'_>], from: &Operand<'_>) -> Parsed {
        let (bits, from) = (Self::piece(ty, to.len())?.bits(), self.source(from)?);
        for (index, to) in (0..).zip(to) {
            let (to, shift) = (self.destination(to)?, self.constant(u64::from(index * bits)));
            self.compute(to, typed_step("shr", Type::Unsigned(64)), &[from, shift]);
        }
        Ok(())
    }
}
