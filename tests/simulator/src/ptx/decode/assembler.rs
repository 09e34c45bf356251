//! Builds a kernel: gives names, constants and labels their places, and collects ops.

use std::collections::{HashMap, HashSet};

use crate::ptx::syntax::{Operand, Variable};
use crate::ptx::{
    Action, DYNAMIC_SHARED, Function, Kernel, Module, Op, Parsed, Register, SINK, SPECIAL, Space, WARP, ZERO,
};

/// The name under which the carry flag of `add.cc` and its relatives is kept as a register.
pub(super) const CARRY: &str = "carry flag";

pub(in crate::ptx) struct Assembler<'a> {
    pub(super) module: &'a Module,
    pub(super) kernel: Kernel,
    /// The line being decoded.
    pub line: u32,
    /// Innermost last. The first holds what is declared outside the body.
    pub(super) scopes: Vec<HashMap<String, Register>>,
    constants: HashMap<u64, Register>,
    pub(super) predicates: HashSet<Register>,
    /// The addresses of the arguments of calls, which live in local memory.
    pub(super) arguments: HashSet<Register>,
    /// The calls that are being inlined, each by the index of its first op. A label belongs to the last.
    pub(super) calls: Vec<usize>,
    labels: HashMap<(Vec<usize>, String), u32>,
    /// Branches, by index, whose targets are not filled in yet.
    jumps: Vec<(usize, (Vec<usize>, String))>,
}

impl<'a> Assembler<'a> {
    pub fn new(module: &'a Module, name: &str) -> Self {
        let mut code = Self {
            module,
            kernel: Kernel { name: name.into(), ..Kernel::default() },
            line: 1,
            scopes: vec![HashMap::new()],
            constants: HashMap::new(),
            predicates: HashSet::new(),
            arguments: HashSet::new(),
            calls: Vec::new(),
            labels: HashMap::new(),
            jumps: Vec::new(),
        };
        for name in SPECIAL.into_iter().chain(["_"]) {
            code.declare_register(name.into());
        }
        assert_eq!(code.constant(0), ZERO);
        code.declare_register(CARRY.into());
        code.define("WARP_SZ", WARP as u64);
        for (name, address) in &module.globals {
            code.define(name, *address);
        }
        code
    }
}

impl Assembler<'_> {
    pub(super) fn bind(&mut self, name: String, register: Register) {
        self.scopes.last_mut().expect("the outer scope is never closed").insert(name, register);
    }

    pub(super) fn declare_register(&mut self, name: String) -> Register {
        let register = self.temporary();
        self.bind(name, register);
        register
    }

    /// Binds `name` to a register of its own that holds `value`.
    fn define(&mut self, name: &str, value: u64) -> Register {
        let register = self.declare_register(name.into());
        self.kernel.registers[register as usize] = value;
        register
    }

    /// Gives the register that holds the variable's address.
    pub(super) fn declare(&mut self, space: Space, variable: &Variable) -> Parsed<Register> {
        let (kernel, length) = (&mut self.kernel, variable.bytes.len());
        let start;
        match space {
            Space::Shared if length == 0 => {
                kernel.dynamic_alignment = kernel.dynamic_alignment.max(variable.alignment);
                let register = self.named(DYNAMIC_SHARED)?;
                self.bind(variable.name.clone(), register);
                return Ok(register);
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
        Ok(self.define(&variable.name, start as u64))
    }

    /// A new register, which starts with a value that no kernel could want.
    pub(super) fn temporary(&mut self) -> Register {
        self.kernel.registers.push(0xDEAD_BEEF_DEAD_BEEF);
        self.kernel.registers.len() as Register - 1
    }

    pub(super) fn constant(&mut self, value: u64) -> Register {
        let registers = &mut self.kernel.registers;
        *self.constants.entry(value).or_insert_with(|| {
            registers.push(value);
            registers.len() as Register - 1
        })
    }

    /// A module's shared variable takes room only in the kernels that name it.
    pub(super) fn named(&mut self, name: &str) -> Parsed<Register> {
        if let Some(&register) = self.scopes.iter().rev().find_map(|scope| scope.get(name)) {
            return Ok(register);
        }
        let variable = self.module.shared.iter().find(|variable| variable.name == name);
        let register =
            self.declare(Space::Shared, variable.ok_or_else(|| format!("unknown name `{name}`"))?)?;
        self.scopes[0].insert(name.into(), register);
        Ok(register)
    }

    pub(super) fn source(&mut self, operand: &Operand<'_>) -> Parsed<Register> {
        match operand {
            Operand::Name(name) => self.named(name),
            Operand::Number(value) => Ok(self.constant(*value)),
            Operand::Not(name) => {
                let predicate = self.named(name)?;
                Ok(self.value(super::integer::step("not"), &[predicate]))
            }
            _ => Err("expected a register or a constant".into()),
        }
    }

    pub(super) fn sources(&mut self, operands: &[Operand<'_>]) -> Parsed<Vec<Register>> {
        operands.iter().map(|operand| self.source(operand)).collect()
    }

    pub(super) fn destination(&mut self, operand: &Operand<'_>) -> Parsed<Register> {
        match operand {
            Operand::Name(name) => self.named(name),
            _ => Err("expected a register".into()),
        }
    }

    /// The two registers of `d|p`; the second is the sink if there is only `d`.
    pub(super) fn destinations(&mut self, operand: &Operand<'_>) -> Parsed<[Register; 2]> {
        match operand {
            Operand::Pair(first, second) => Ok([self.named(first)?, self.named(second)?]),
            _ => Ok([self.destination(operand)?, SINK]),
        }
    }

    /// The `count` registers of `{a, b}`. One needs no braces.
    pub(super) fn vector(&mut self, operand: &Operand<'_>, count: usize) -> Parsed<Vec<Register>> {
        let registers = match operand {
            Operand::Vector(elements) => self.sources(elements)?,
            scalar => vec![self.source(scalar)?],
        };
        if registers.len() == count { Ok(registers) } else { Err(format!("expected {count} elements")) }
    }

    pub(super) fn emit(&mut self, action: Action, to: &[Register], from: &[Register]) {
        let mut op = Op { action, to: [SINK; _], from: [ZERO; _] };
        op.to[..to.len()].copy_from_slice(to);
        op.from[..from.len()].copy_from_slice(from);
        self.kernel.ops.push(op);
        self.kernel.lines.push(self.line);
    }

    /// Emits `to = function(from)`.
    pub(super) fn compute(&mut self, to: Register, function: Function, from: &[Register]) {
        self.emit(Action::Compute(function), &[to], from);
    }

    /// Computes into a new register.
    pub(super) fn value(&mut self, function: Function, from: &[Register]) -> Register {
        let to = self.temporary();
        self.compute(to, function, from);
        to
    }

    /// Emits `to = last(…(first(from)))`. There is at least one step.
    pub(super) fn chain(&mut self, to: Register, steps: &[Function], from: &[Register]) {
        self.compute(to, steps[0], from);
        for &step in &steps[1..] {
            self.compute(to, step, &[to]);
        }
    }

    pub(super) fn label(&mut self, name: &str) -> Parsed {
        match self.labels.insert((self.calls.clone(), name.into()), self.kernel.ops.len() as u32) {
            Some(_) => Err(format!("the label `{name}` is defined twice")),
            None => Ok(()),
        }
    }

    pub(super) fn branch(&mut self, predicate: Register, when: bool, label: &str) {
        self.jumps.push((self.kernel.ops.len(), (self.calls.clone(), label.into())));
        self.emit(Action::Branch { when, target: 0 }, &[], &[predicate]);
    }

    pub(super) fn finish(&mut self) -> Parsed<Kernel> {
        self.emit(Action::Exit, &[], &[]);
        for (index, label) in &self.jumps {
            self.line = self.kernel.lines[*index];
            if let Action::Branch { target, .. } = &mut self.kernel.ops[*index].action {
                *target = *self.labels.get(label).ok_or_else(|| format!("unknown label `{}`", label.1))?;
            }
        }
        let mut kernel = std::mem::take(&mut self.kernel);
        super::allocate::reuse_registers(&mut kernel);
        Ok(kernel)
    }
}
