//! What threads do together: barriers, exchanges within a warp, and the tensor cores' instructions.

use super::{Assembler, UNKNOWN, integer, type_named};
use crate::ptx::lanes::unary;
use crate::ptx::syntax::Operand;
use crate::ptx::{Action, Exchange, Function, Matrix, Parsed, Shuffle, Space};

/// The function of an instruction such as `and` or `max`, for use in a reduction.
pub(super) fn combiner(name: &str, ty: &str) -> Parsed<Function> {
    Ok(integer::lookup(name, type_named(ty)?).filter(|function| function.sources == 2).ok_or(UNKNOWN)?)
}

impl Assembler<'_> {
    pub(super) fn collective(&mut self, parts: &[&str], operands: &[Operand<'_>]) -> Parsed {
        let parts: Vec<&str> =
            parts.iter().copied().filter(|part| !["cta", "aligned"].contains(part)).collect();
        let sink = Operand::Name("_");
        let (exchange, to, from, members): (_, _, &[_], _) = match (parts.as_slice(), operands) {
            (["activemask", "b32"], [to]) => {
                let to = self.destination(to)?;
                self.emit(Action::ActiveMask, &[to], &[]);
                return Ok(());
            }
            (["bar" | "barrier", "sync"], [Operand::Number(_)]) => {
                self.emit(Action::Barrier(integer::step("or")), &[], &[]);
                return Ok(());
            }
            (["bar" | "barrier", "red", name, ty], [to, Operand::Number(_), from]) => {
                let reduce = combiner(if *name == "popc" { "add" } else { name }, ty)?;
                let (to, from) = (self.destination(to)?, self.source(from)?);
                let from = self.value(unary(|predicate| predicate & 1), &[from]);
                self.emit(Action::Barrier(reduce), &[to], &[from]);
                return Ok(());
            }
            (["bar", "warp", "sync"], [members]) => (Exchange::Sync, &sink, &[], members),
            (["shfl", "sync", mode, "b32"], [to, from @ .., members]) if from.len() == 3 => {
                let mode = match *mode {
                    "up" => Shuffle::Up,
                    "down" => Shuffle::Down,
                    "bfly" => Shuffle::Butterfly,
                    "idx" => Shuffle::Index,
                    _ => return Err(UNKNOWN.into()),
                };
                (Exchange::Shuffle(mode), to, from, members)
            }
            ([name, "sync", rest @ ..], [to, from, members]) => {
                let exchange = match (*name, rest) {
                    ("vote", ["ballot", "b32"]) => Exchange::Ballot,
                    ("vote", ["all", "pred"]) => Exchange::Reduce(integer::step("and")),
                    ("vote", ["any", "pred"]) => Exchange::Reduce(integer::step("or")),
                    ("redux", [name, ty]) => Exchange::Reduce(combiner(name, ty)?),
                    _ => return Err(UNKNOWN.into()),
                };
                (exchange, to, std::slice::from_ref(from), members)
            }
            _ => return Err(UNKNOWN.into()),
        };
        let (to, from) =
            (self.destinations(to)?, [vec![self.source(members)?], self.sources(from)?].concat());
        self.emit(Action::Exchange(exchange), &to, &from);
        Ok(())
    }

    pub(super) fn matrix(&mut self, parts: &[&str], operands: &[Operand<'_>]) -> Parsed {
        let [name, "sync", "aligned", rest @ ..] = parts else { return Err(UNKNOWN.into()) };
        match (*name, rest, operands) {
            ("mma", ["m16n8k16", "row", "col", "f32", ty @ ("f16" | "bf16"), same, "f32"], [d, a, b, c])
                if ty == same =>
            {
                let (to, from) =
                    (self.vector(d, 4)?, [self.vector(a, 4)?, self.vector(b, 2)?, self.vector(c, 4)?]);
                self.emit(Action::Matrix(Matrix::Multiply(type_named(ty)?)), &to, &from.concat());
            }
            ("ldmatrix", [qualifiers @ .., "b16"], [to, address]) if qualifiers.contains(&"m8n8") => {
                let (mut space, mut count) = (Space::Generic, None);
                for qualifier in qualifiers {
                    match *qualifier {
                        "m8n8" | "trans" => {}
                        "x1" | "x2" | "x4" => count = qualifier[1..].parse::<u8>().ok(),
                        "shared" | "shared::cta" => space = Space::Shared,
                        _ => return Err(UNKNOWN.into()),
                    }
                }
                let count = count.ok_or(UNKNOWN)?;
                let (to, (base, offset)) = (self.vector(to, count.into())?, self.address(address)?);
                self.emit(Action::Matrix(Matrix::Load { space, offset, count }), &to, &[base]);
                if qualifiers.contains(&"trans") {
                    self.emit(Action::Matrix(Matrix::Transpose { count }), &to, &to);
                }
            }
            ("movmatrix", ["m8n8", "trans", "b16"], [to, from]) => {
                let (to, from) = (self.destination(to)?, self.source(from)?);
                self.emit(Action::Matrix(Matrix::Transpose { count: 1 }), &[to], &[from]);
            }
            _ => return Err(UNKNOWN.into()),
        }
        Ok(())
    }
}
