//! Loads, stores, atomics, fences and asynchronous copies.

use super::{Assembler, UNKNOWN, integer, type_named};
use crate::gpu::Use;
use crate::ptx::syntax::{Operand, Type};
use crate::ptx::{Action, Parsed, Place, Register, SINK, Space, ZERO};

/// Qualifiers of loads and stores that change no result.
const HINTS: [&str; 16] = [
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
    "L1::evict_normal",
    "L1::evict_first",
    "L1::evict_last",
    "L2::64B",
    "L2::128B",
    "L2::256B",
];
const SCOPES: [&str; 3] = ["cta", "gpu", "sys"];

impl Assembler<'_> {
    pub(super) fn memory(&mut self, parts: &[&str], operands: &[Operand<'_>]) -> Parsed {
        match (parts, operands) {
            (["membar", "cta"] | ["fence", "sc" | "acq_rel", "cta"], []) => {}
            (["membar", "gl" | "sys"] | ["fence", "sc" | "acq_rel", "gpu" | "sys"], []) => {
                self.emit(Action::Fence, &[], &[]);
            }
            (["prefetch", "L1" | "L2"] | ["prefetch", "global", "L1" | "L2"], [_]) => {}
            (["ld" | "ldu", qualifiers @ .., ty], [to, address]) => {
                let (ty, ignored) = (type_named(ty)?, [HINTS.as_slice(), &["nc"]].concat());
                let (place, base) = self.place(qualifiers, &ignored, ty, address)?;
                let kind = if qualifiers.contains(&"nc") { Use::CachedRead } else { Use::Read };
                let to = self.vector(to, place.count.into())?;
                self.emit(Action::Load { place, kind, signed: matches!(ty, Type::Signed(_)) }, &to, &[base]);
            }
            (["st", qualifiers @ .., ty], [address, from]) => {
                let (place, base) = self.place(qualifiers, &HINTS, type_named(ty)?, address)?;
                let from = [vec![base], self.vector(from, place.count.into())?].concat();
                self.emit(Action::Store(place), &[], &from);
            }
            (["atom", qualifiers @ .., ty], [to, address, from @ ..]) => {
                let to = self.destination(to)?;
                self.atomic(qualifiers, type_named(ty)?, to, address, from)?;
            }
            (["red", qualifiers @ .., ty], [address, from @ ..]) => {
                self.atomic(qualifiers, type_named(ty)?, SINK, address, from)?;
            }
            (["cp", "async", "commit_group"], []) => self.emit(Action::CommitCopies, &[], &[]),
            (["cp", "async", "wait_group"], &[Operand::Number(pending)]) => {
                self.emit(Action::AwaitCopies { pending: pending as u32 }, &[], &[]);
            }
            (["cp", "async", "wait_all"], []) => {
                self.emit(Action::CommitCopies, &[], &[]);
                self.emit(Action::AwaitCopies { pending: 0 }, &[], &[]);
            }
            (
                ["cp", "async", cache @ ("ca" | "cg"), "shared" | "shared::cta", "global", hints @ ..],
                [to, from, Operand::Number(length), read @ ..],
            ) if hints.iter().all(|hint| hint.starts_with("L2::") && HINTS.contains(hint)) => {
                if !matches!((*cache, length), (_, 16) | ("ca", 4 | 8)) {
                    return Err(format!("cp.async.{cache} cannot copy {length} bytes"));
                }
                self.copy_async(to, from, *length, read)?;
            }
            _ => return Err(UNKNOWN.into()),
        }
        Ok(())
    }

    pub(super) fn address(&mut self, address: &Operand<'_>) -> Parsed<(Register, i32)> {
        let Operand::Address(base, offset) = address else { return Err("expected an address".into()) };
        Ok((self.source(base)?, i32::try_from(*offset).map_err(|_| "the offset needs more than 32 bits")?))
    }

    /// A memory operand, and its base register.
    fn place(
        &mut self,
        qualifiers: &[&str],
        ignored: &[&str],
        ty: Type,
        address: &Operand<'_>,
    ) -> Parsed<(Place, Register)> {
        let (base, offset) = self.address(address)?;
        let mut place = Place { space: Space::Generic, offset, width: ty.bits() as u8 / 8, count: 1 };
        for qualifier in qualifiers.iter().filter(|qualifier| !ignored.contains(qualifier)) {
            match *qualifier {
                "v2" => place.count = 2,
                "v4" if place.width <= 4 => place.count = 4,
                "param" if self.arguments.contains(&base) || !self.calls.is_empty() => {
                    place.space = Space::Local
                }
                space => place.space = Space::named(space).ok_or(UNKNOWN)?,
            }
        }
        Ok((place, base))
    }

    fn atomic(
        &mut self,
        qualifiers: &[&str],
        ty: Type,
        to: Register,
        address: &Operand<'_>,
        from: &[Operand<'_>],
    ) -> Parsed {
        if !ty.is_integer() {
            return Err("the order of floating-point atomics would change their sum".into());
        }
        let function = |name: &str| match name {
            "add" | "min" | "max" | "and" | "or" | "xor" => integer::lookup(name, ty),
            _ => integer::lookup(&format!("atomic {name}"), ty),
        };
        let operation = qualifiers.iter().find_map(|&name| Some((name, function(name)?)));
        let (name, function) = operation
            .filter(|(_, function)| usize::from(function.sources) == from.len() + 1)
            .ok_or(UNKNOWN)?;
        let (place, base) =
            self.place(qualifiers, &[SCOPES.as_slice(), &[name, "relaxed"]].concat(), ty, address)?;
        let from = [vec![base], self.sources(from)?].concat();
        self.emit(Action::Atomic(place, function), &[to], &from);
        Ok(())
    }

    /// `read` is how many of the bytes to read, or a predicate that says to read none. The rest become zeros.
    fn copy_async(
        &mut self,
        to: &Operand<'_>,
        from: &Operand<'_>,
        length: u64,
        read: &[Operand<'_>],
    ) -> Parsed {
        let ((to, offset), (mut from, from_offset)) = (self.address(to)?, self.address(from)?);
        if from_offset != 0 {
            let from_offset = self.constant(from_offset as u64);
            from = self.value(integer::step("add"), &[from, from_offset]);
        }
        let all = self.constant(length);
        let read = match self.sources(read)?[..] {
            [] => all,
            [ignore] if self.predicates.contains(&ignore) => {
                self.value(integer::step("selp"), &[ZERO, all, ignore])
            }
            [read] => read,
            _ => return Err(UNKNOWN.into()),
        };
        let place = Place { space: Space::Shared, offset, width: 4, count: length as u8 / 4 };
        self.emit(Action::CopyAsync(place), &[], &[to, from, read]);
        Ok(())
    }
}
