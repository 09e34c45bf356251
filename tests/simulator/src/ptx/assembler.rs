//! Builds a kernel: gives names, constants and labels their places, and collects ops.

use std::collections::HashMap;

use super::syntax::{Operand, Variable};
use super::{Function, Kernel, Op, Parsed, Register, SPECIAL, Space, WARP};

/// The name under which the carry flag of `add.cc` and its relatives is kept as a register.
pub(super) const CARRY: &str = "carry flag";

pub(super) struct Assembler {
    pub kernel: Kernel,
    /// The line being decoded.
    pub line: u32,
    /// Innermost last. The first holds what is declared outside the body.
    scopes: Vec<HashMap<String, Register>>,
    constants: HashMap<u64, Register>,
    labels: HashMap<String, u32>,
    /// Branches, by index, whose targets are not filled in yet.
    jumps: Vec<(usize, String)>,
}

impl Assembler {
    pub fn new(name: &str) -> Self {
        let mut code = Self {
            kernel: Kernel { name: name.into(), ..Kernel::default() },
            line: 0,
            scopes: vec![HashMap::new()],
            constants: HashMap::new(),
            labels: HashMap::new(),
            jumps: Vec::new(),
        };
        for name in SPECIAL.into_iter().chain(["_"]) {
            code.declare_register(name.into());
        }
        code.declare_register(CARRY.into());
        code.define("WARP_SZ", WARP as u64);
        code.kernel.dynamic_shared = code.temporary();
        code
    }

    pub fn open_scope(&mut self) {
        self.scopes.push(HashMap::new());
    }

    pub fn close_scope(&mut self) {
        self.scopes.pop();
    }

    pub fn in_body(&self) -> bool {
        self.scopes.len() > 1
    }

    fn bind(&mut self, name: String, register: Register) {
        self.scopes.last_mut().expect("the outer scope is never closed").insert(name, register);
    }

    pub fn declare_register(&mut self, name: String) {
        let register = self.temporary();
        self.bind(name, register);
    }

    pub fn define(&mut self, name: &str, value: u64) {
        let register = self.constant(value);
        self.bind(name.into(), register);
    }

    pub fn declare(&mut self, space: Space, variable: &Variable<'_>) {
        let (kernel, length) = (&mut self.kernel, variable.bytes.len());
        let start;
        match space {
            Space::Shared if length == 0 => {
                return self.bind(variable.name.into(), self.kernel.dynamic_shared);
            }
            Space::Shared => {
                start = kernel.shared_end(variable.alignment);
                kernel.shared.push(start..start + length);
            }
            Space::Param => {
                start =
                    kernel.parameters.last().map_or(0, |last| last.end).next_multiple_of(variable.alignment);
                kernel.parameters.push(start..start + length);
            }
            _ => {
                start = kernel.local_bytes.next_multiple_of(variable.alignment);
                kernel.local_bytes = start + length;
            }
        }
        self.define(variable.name, start as u64);
    }

    /// A new register, which starts with a value that no kernel could want.
    pub fn temporary(&mut self) -> Register {
        self.kernel.registers.push(0xDEAD_BEEF_DEAD_BEEF);
        self.kernel.registers.len() as Register - 1
    }

    pub fn constant(&mut self, value: u64) -> Register {
        let registers = &mut self.kernel.registers;
        *self.constants.entry(value).or_insert_with(|| {
            registers.push(value);
            registers.len() as Register - 1
        })
    }

    pub fn named(&self, name: &str) -> Parsed<Register> {
        let register = self.scopes.iter().rev().find_map(|scope| scope.get(name));
        register.copied().ok_or_else(|| format!("unknown name `{name}`"))
    }

    pub fn source(&mut self, operand: &Operand<'_>) -> Parsed<Register> {
        match *operand {
            Operand::Name(name) => self.named(name),
            Operand::Number(value) => Ok(self.constant(value)),
            Operand::Not(name) => Ok(self.value(|p, _, _| !p, &[self.named(name)?])),
            _ => Err("expected a register or a constant".into()),
        }
    }

    pub fn sources(&mut self, operands: &[Operand<'_>]) -> Parsed<Vec<Register>> {
        operands.iter().map(|operand| self.source(operand)).collect()
    }

    pub fn destination(&self, operand: &Operand<'_>) -> Parsed<Register> {
        match operand {
            Operand::Name(name) => self.named(name),
            _ => Err("expected a register".into()),
        }
    }

    /// The two registers of `d|p`; the second is a sink if there is only `d`.
    pub fn destinations(&self, operand: &Operand<'_>) -> Parsed<(Register, Register)> {
        match operand {
            Operand::Pair(first, second) => Ok((self.named(first)?, self.named(second)?)),
            _ => Ok((self.destination(operand)?, self.named("_")?)),
        }
    }

    pub fn emit(&mut self, op: Op) {
        self.kernel.ops.push(op);
        self.kernel.lines.push(self.line);
    }

    /// Emits `to = function(from)`. Missing arguments are zero.
    pub fn compute(&mut self, to: Register, function: Function, from: &[Register]) {
        let mut padded = [self.constant(0); 3];
        padded[..from.len()].copy_from_slice(from);
        self.emit(Op::Compute { function, to, from: padded });
    }

    /// Computes into a new register.
    pub fn value(&mut self, function: Function, from: &[Register]) -> Register {
        let to = self.temporary();
        self.compute(to, function, from);
        to
    }

    pub fn label(&mut self, name: &str) -> Parsed {
        match self.labels.insert(name.into(), self.kernel.ops.len() as u32) {
            Some(_) => Err(format!("the label `{name}` is defined twice")),
            None => Ok(()),
        }
    }

    pub fn branch(&mut self, predicate: Register, when: bool, label: &str) {
        self.jumps.push((self.kernel.ops.len(), label.into()));
        self.emit(Op::Branch { predicate, when, target: 0 });
    }

    /// An instruction under `@guard` or `@!guard` becomes a branch around it.
    pub fn guarded(&mut self, guard: &str, when: bool, opcode: &str, operands: &[Operand<'_>]) -> Parsed {
        let guard = self.named(guard)?;
        if let ("bra" | "bra.uni", [Operand::Name(label)]) = (opcode, operands) {
            self.branch(guard, when, label);
            return Ok(());
        }
        let after = format!("after op {}", self.kernel.ops.len());
        self.branch(guard, !when, &after);
        self.instruction(opcode, operands)?;
        self.label(&after)
    }

    pub fn finish(mut self) -> Parsed<Kernel> {
        self.emit(Op::Exit);
        for (index, label) in &self.jumps {
            if let Op::Branch { target, .. } = &mut self.kernel.ops[*index] {
                *target = *self.labels.get(label).ok_or_else(|| format!("unknown label `{label}`"))?;
            }
        }
        Ok(self.kernel)
    }
}
