//! Turns one instruction into ops. Every part of an opcode must be understood, or it is an error.

use super::assembler::{Assembler, CARRY};
use super::integer::{self, COPY};
use super::syntax::{Operand, Type};
use super::{Exchange, Function, Op, Parsed, Place, Register, Shuffle, Space, convert, float};
use crate::gpu::Use;

const UNKNOWN: &str = "unknown instruction";

/// Qualifiers of loads and stores that change no result.
const HINTS: [&str; 14] = [
    "weak",
    "volatile",
    "ca",
    "cg",
    "cs",
    "lu",
    "cv",
    "wb",
    "wt",
    "L1::no_allocate",
    "L1::evict_first",
    "L1::evict_last",
    "L2::128B",
    "L2::256B",
];
const SCOPES: [&str; 3] = ["cta", "gpu", "sys"];

fn type_named(name: &str) -> Parsed<Type> {
    Ok(Type::named(name).ok_or(UNKNOWN)?)
}

/// The function of an instruction such as `and` or `max`, for use in a reduction.
fn combiner(name: &str, ty: &str) -> Parsed<Function> {
    Ok(integer::lookup(name, type_named(ty)?).filter(|&(_, sources)| sources == 2).ok_or(UNKNOWN)?.0)
}

impl Assembler {
    pub fn instruction(&mut self, opcode: &str, operands: &[Operand<'_>]) -> Parsed {
        let parts: Vec<&str> = opcode.split('.').collect();
        match (parts.as_slice(), operands) {
            (["bra"] | ["bra", "uni"], [Operand::Name(label)]) => {
                let always = self.constant(1);
                self.branch(always, true, label);
            }
            (["ret" | "exit"], []) => self.emit(Op::Exit),
            (["trap"], []) => self.emit(Op::Trap),
            (["membar", "cta"] | ["fence", "sc" | "acq_rel", "cta"], []) => {}
            (["membar", "gl" | "sys"] | ["fence", "sc" | "acq_rel", "gpu" | "sys"], []) => {
                self.emit(Op::Fence)
            }
            (["ld" | "ldu", qualifiers @ .., ty], [to, address]) => {
                self.load(qualifiers, type_named(ty)?, to, address)?
            }
            (["st", qualifiers @ .., ty], [address, from]) => {
                let place = self.place(qualifiers, &HINTS, type_named(ty)?, address)?;
                let from = self.elements(from, place)?;
                self.emit(Op::Store { place, from });
            }
            (["atom", qualifiers @ .., ty], [to, address, from @ ..]) => {
                self.atomic(qualifiers, ty, to, address, from)?
            }
            (["red", qualifiers @ .., ty], [address, from @ ..]) => {
                self.atomic(qualifiers, ty, &Operand::Name("_"), address, from)?;
            }
            (["bar" | "barrier" | "shfl" | "vote" | "redux", ..], _) => self.collective(&parts, operands)?,
            (["mov", ty], [to, Operand::Vector(from)]) => self.pack(type_named(ty)?, to, from)?,
            (["mov", ty], [Operand::Vector(to), from]) => self.unpack(type_named(ty)?, to, from)?,
            (["setp", qualifiers @ .., ty], [to, from @ ..]) => {
                self.compare(qualifiers, type_named(ty)?, to, from)?
            }
            (_, [to, from @ ..]) => {
                let (to, from) = (self.destination(to).map_err(|_| UNKNOWN)?, self.sources(from)?);
                self.arithmetic(&parts, to, &from)?;
            }
            _ => return Err(UNKNOWN.into()),
        }
        Ok(())
    }

    fn arithmetic(&mut self, parts: &[&str], to: Register, from: &[Register]) -> Parsed {
        match (parts, from) {
            (["mov", ty], [_]) if Type::named(ty).is_some() => self.compute(to, COPY, from),
            (["selp", ty], [_, _, _]) if Type::named(ty).is_some() => {
                self.compute(to, |a, b, c| if c & 1 == 1 { a } else { b }, from);
            }
            // Lanes need not run together, and here they never do.
            (["activemask", "b32"], []) => {
                self.compute(to, |lane, _, _| 1 << lane, &[self.named("%laneid")?])
            }
            (["cvta", direction @ .., space, "u64"], &[address]) => {
                let window = self.constant(Space::named(space).ok_or(UNKNOWN)?.window());
                match direction {
                    [] => self.compute(to, |a, window, _| a.wrapping_add(window), &[address, window]),
                    ["to"] => self.compute(to, |a, window, _| a.wrapping_sub(window), &[address, window]),
                    _ => return Err(UNKNOWN.into()),
                }
            }
            (["cvt", "rn", pair @ ("f16x2" | "bf16x2"), "f32"], &[high, low]) => {
                let halves = [self.temporary(), self.temporary()];
                for (half, from) in halves.into_iter().zip([high, low]) {
                    self.arithmetic(&["cvt", "rn", pair.trim_end_matches("x2"), "f32"], half, &[from])?;
                }
                self.compute(to, integer::step("append below", Type::Unsigned(16)), &halves);
            }
            (["cvt", rounding @ .., target, source], &[from]) => {
                let steps = convert::steps(&rounding.join("."), type_named(target)?, type_named(source)?)
                    .ok_or(UNKNOWN)?;
                steps.into_iter().fold(from, |from, step| {
                    self.compute(to, step, &[from]);
                    to
                });
            }
            (["bfi", ty @ ("b32" | "b64")], &[field, base, at, length]) => {
                let mask = self.value(integer::step("field mask", type_named(ty)?), &[at, length]);
                let field = self.value(|field, at, _| field.unbounded_shl(at as u32 & 0xFF), &[field, at]);
                self.compute(to, |field, base, mask| field & mask | base & !mask, &[field, base, mask]);
            }
            ([name, rest @ ..], _) if ["addc", "subc", "madc"].contains(name) || rest.contains(&"cc") => {
                self.with_carry(name, rest, to, from)?;
            }
            ([name @ .., ty], _) => self.tabled(name, type_named(ty)?, to, from)?,
            _ => return Err(UNKNOWN.into()),
        }
        Ok(())
    }

    /// An instruction that is one function of its sources.
    fn tabled(&mut self, name: &[&str], ty: Type, to: Register, from: &[Register]) -> Parsed {
        let flushes = ty == Type::F32 && name.last() == Some(&"ftz");
        let name = name[..name.len() - usize::from(flushes)].join(".");
        let (function, sources) =
            integer::lookup(&name, ty).or_else(|| float::lookup(&name, ty)).ok_or(UNKNOWN)?;
        if sources != from.len() {
            return Err(format!("expected {sources} source operands"));
        }
        if !flushes {
            self.compute(to, function, from);
            return Ok(());
        }
        let from: Vec<Register> = from.iter().map(|&source| self.value(float::FLUSH, &[source])).collect();
        self.compute(to, function, &from);
        if !name.starts_with("setp") {
            self.compute(to, float::FLUSH, &[to]);
        }
        Ok(())
    }

    /// `add`, `sub` and `mad`, with a carry in (`addc`), a carry out (`.cc`), or both.
    fn with_carry(&mut self, name: &str, rest: &[&str], to: Register, from: &[Register]) -> Parsed {
        let (half, ty, carries_out) = match rest {
            [half @ .., "cc", ty] => (half, type_named(ty)?, true),
            [half @ .., ty] => (half, type_named(ty)?, false),
            [] => return Err(UNKNOWN.into()),
        };
        let flag = self.named(CARRY)?;
        let carry = if name.ends_with('c') { flag } else { self.constant(0) };
        let from = match (name.trim_end_matches('c'), half, from) {
            ("add" | "sub", [], &[a, b]) if ty.is_integer() => [a, b, carry],
            ("mad", [half @ ("lo" | "hi")], &[a, b, c]) if ty.is_integer() => {
                [self.value(integer::step(&format!("mul.{half}"), ty), &[a, b]), c, carry]
            }
            _ => return Err(UNKNOWN.into()),
        };
        let (sum, carry_out): (Function, _) = match name.starts_with("sub") {
            true => (|a, b, c| a.wrapping_sub(b).wrapping_sub(c), "carry of sub"),
            false => (|a, b, c| a.wrapping_add(b).wrapping_add(c), "carry of add"),
        };
        let result = self.value(sum, &from);
        if carries_out {
            self.compute(flag, integer::step(carry_out, ty), &from);
        }
        self.compute(to, COPY, &[result]);
        Ok(())
    }

    /// `setp.cmp{.and|.or|.xor}{.ftz} p{|q}, a, b{, c}`
    fn compare(&mut self, qualifiers: &[&str], ty: Type, to: &Operand<'_>, from: &[Operand<'_>]) -> Parsed {
        let ((p, q), from) = (self.destinations(to)?, self.sources(from)?);
        let (logic, test): (Vec<&str>, Vec<&str>) =
            qualifiers.iter().partition(|part| ["and", "or", "xor"].contains(part));
        let name = [&["setp"], test.as_slice()].concat();
        let (combine, other) = match (logic.as_slice(), from.as_slice()) {
            ([], _) if matches!(to, Operand::Name(_)) => return self.tabled(&name, ty, p, &from),
            ([], [_, _]) => (COPY, p),
            ([logic], &[_, _, other]) => (combiner(logic, "pred")?, self.value(COPY, &[other])),
            _ => return Err(UNKNOWN.into()),
        };
        let holds = self.temporary();
        self.tabled(&name, ty, holds, &from[..2])?;
        let fails = self.value(|holds, _, _| !holds, &[holds]);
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
        let (append, to) =
            (integer::step("append below", Self::piece(ty, from.len())?), self.destination(to)?);
        self.sources(from)?.into_iter().rev().reduce(|high, low| {
            self.compute(to, append, &[high, low]);
            to
        });
        Ok(())
    }

    fn unpack(&mut self, ty: Type, to: &[Operand<'_>], from: &Operand<'_>) -> Parsed {
        let (bits, from) = (Self::piece(ty, to.len())?.bits(), self.source(from)?);
        for (index, to) in (0..).zip(to) {
            let shift = self.constant(u64::from(index * bits));
            self.compute(self.destination(to)?, |a, shift, _| a >> shift, &[from, shift]);
        }
        Ok(())
    }

    fn place(
        &mut self,
        qualifiers: &[&str],
        ignored: &[&str],
        ty: Type,
        address: &Operand<'_>,
    ) -> Parsed<Place> {
        let Operand::Address(base, offset) = address else { return Err("expected an address".into()) };
        let width = ty.bits() as u8 / 8;
        let mut place =
            Place { space: Space::Generic, base: self.source(base)?, offset: *offset, width, count: 1 };
        for qualifier in qualifiers.iter().filter(|qualifier| !ignored.contains(qualifier)) {
            match *qualifier {
                "v2" => place.count = 2,
                "v4" if width <= 4 => place.count = 4,
                space => place.space = Space::named(space).ok_or(UNKNOWN)?,
            }
        }
        Ok(place)
    }

    fn elements(&mut self, operand: &Operand<'_>, place: Place) -> Parsed<[Register; 4]> {
        let registers = match operand {
            Operand::Vector(elements) => self.sources(elements)?,
            scalar => vec![self.source(scalar)?],
        };
        if registers.len() != usize::from(place.count) {
            return Err(format!("expected {} elements", place.count));
        }
        Ok(std::array::from_fn(|index| registers[index % registers.len()]))
    }

    fn load(&mut self, qualifiers: &[&str], ty: Type, to: &Operand<'_>, address: &Operand<'_>) -> Parsed {
        let place = self.place(qualifiers, &[HINTS.as_slice(), &["nc"]].concat(), ty, address)?;
        let kind = if qualifiers.contains(&"nc") { Use::CachedRead } else { Use::Read };
        let to = self.elements(to, place)?;
        self.emit(Op::Load { place, kind, signed: matches!(ty, Type::Signed(_)), to });
        Ok(())
    }

    /// Only on integers: the order of floating-point atomics would change their sum.
    fn atomic(
        &mut self,
        qualifiers: &[&str],
        ty: &str,
        to: &Operand<'_>,
        address: &Operand<'_>,
        from: &[Operand<'_>],
    ) -> Parsed {
        let ty = type_named(ty)?;
        let definition = |name: &str| match name {
            "add" | "min" | "max" | "and" | "or" | "xor" => integer::lookup(name, ty),
            _ => integer::lookup(&format!("atomic {name}"), ty),
        };
        let operation = qualifiers.iter().find_map(|&name| Some((name, definition(name)?)));
        let (name, (function, _)) =
            operation.filter(|(_, (_, sources))| *sources == from.len() + 1).ok_or(UNKNOWN)?;
        let place = self.place(qualifiers, &[SCOPES.as_slice(), &[name, "relaxed"]].concat(), ty, address)?;
        let from = self.sources(from)?;
        self.emit(Op::Atomic {
            place,
            function,
            to: self.destination(to)?,
            from: [from[0], from[from.len() - 1]],
        });
        Ok(())
    }

    /// Barriers of the whole block, and exchanges within a warp.
    fn collective(&mut self, parts: &[&str], operands: &[Operand<'_>]) -> Parsed {
        let sink = Operand::Name("_");
        let (exchange, to, from, members) = match (parts, operands) {
            (["bar" | "barrier", "sync"] | ["barrier", "sync", "aligned"], [Operand::Number(_)]) => {
                let sink = self.destination(&sink)?;
                self.emit(Op::Barrier { reduce: COPY, to: sink, from: sink });
                return Ok(());
            }
            (["bar" | "barrier", "red", name, ty], [to, Operand::Number(_), from]) => {
                let reduce = combiner(if *name == "popc" { "add" } else { name }, ty)?;
                let from = self.source(from)?;
                let from = self.value(|predicate, _, _| predicate & 1, &[from]);
                self.emit(Op::Barrier { reduce, to: self.destination(to)?, from });
                return Ok(());
            }
            (["bar", "warp", "sync"], [members]) => (Exchange::Sync, &sink, &sink, members),
            (["shfl", "sync", mode, "b32"], [to, from, lane, bounds, members]) => {
                let mode = match *mode {
                    "up" => Shuffle::Up,
                    "down" => Shuffle::Down,
                    "bfly" => Shuffle::Butterfly,
                    "idx" => Shuffle::Index,
                    _ => return Err(UNKNOWN.into()),
                };
                let (lane, bounds, in_range) =
                    (self.source(lane)?, self.source(bounds)?, self.destinations(to)?.1);
                (Exchange::Shuffle { mode, lane, bounds, in_range }, to, from, members)
            }
            (["vote", "sync", "ballot", "b32"], [to, from, members]) => (Exchange::Ballot, to, from, members),
            (["vote", "sync", mode @ ("all" | "any"), "pred"], [to, from, members]) => (
                Exchange::Reduce(combiner(if *mode == "all" { "and" } else { "or" }, "pred")?),
                to,
                from,
                members,
            ),
            (["redux", "sync", name, ty], [to, from, members]) => {
                (Exchange::Reduce(combiner(name, ty)?), to, from, members)
            }
            _ => return Err(UNKNOWN.into()),
        };
        let (from, members) = (self.source(from)?, self.source(members)?);
        self.emit(Op::Warp { exchange, members, to: self.destinations(to)?.0, from });
        Ok(())
    }
}
