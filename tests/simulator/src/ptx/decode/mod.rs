//! Turns a kernel's text into ops. Every part of an opcode must be understood, or it is an error.

mod allocate;
mod arithmetic;
mod assembler;
mod collective;
mod convert;
mod float;
mod integer;
mod memory;

pub(super) use assembler::Assembler;

use super::syntax::{Operand, Tokens, Type, Variable};
use super::{Action, Kernel, Parsed, Space, ZERO};

const UNKNOWN: &str = "unknown instruction";
/// The label after an inlined function.
const RETURN: &str = "end of the function";
/// Calls nested deeper than this are taken for recursion, which cannot be inlined.
const DEEPEST_CALL: usize = 8;

fn type_named(name: &str) -> Parsed<Type> {
    Ok(Type::named(name).ok_or(UNKNOWN)?)
}

/// A list of parameters in parentheses, if one follows.
fn parameters(tokens: &mut Tokens<'_>) -> Parsed<Vec<Variable>> {
    if !tokens.accept("(") {
        return Ok(Vec::new());
    }
    tokens.list(")", |tokens| tokens.expect(".param").and_then(|()| tokens.variable()))
}

impl Assembler<'_> {
    /// Decodes what follows the name of an `.entry`.
    pub(in crate::ptx) fn entry(&mut self, tokens: &mut Tokens<'_>) -> Parsed<Kernel> {
        self.line = tokens.line();
        for parameter in parameters(tokens)? {
            self.declare(Space::Param, &parameter)?;
        }
        while !tokens.accept("{") {
            let directive = tokens.take()?;
            self.line = tokens.line();
            let mut size = [tokens.number()? as u32, 1, 1];
            for size in &mut size[1..] {
                if tokens.accept(",") {
                    *size = tokens.number()? as u32;
                }
            }
            match directive {
                ".maxntid" => self.kernel.max_threads = Some(size.map(u64::from).iter().product()),
                ".reqntid" => self.kernel.required_block = Some(size),
                ".minnctapersm" | ".maxnreg" => {}
                other => return Err(format!("unknown directive `{other}`")),
            }
        }
        self.block(tokens)?;
        self.finish()
    }

    /// Decodes what follows an opening brace, through its closing one.
    fn block(&mut self, tokens: &mut Tokens<'_>) -> Parsed {
        self.scopes.push(Default::default());
        while !tokens.accept("}") {
            self.statement(tokens)?;
        }
        self.scopes.pop();
        Ok(())
    }

    fn statement(&mut self, tokens: &mut Tokens<'_>) -> Parsed {
        let first = tokens.take()?;
        self.line = tokens.line();
        match first {
            ";" => {}
            "{" => self.block(tokens)?,
            ".loc" | ".pragma" => tokens.skip_line(),
            ".shared" => drop(self.declare(Space::Shared, &tokens.variable()?)?),
            ".local" => drop(self.declare(Space::Local, &tokens.variable()?)?),
            ".param" => {
                let address = self.declare(Space::Local, &tokens.variable()?)?;
                self.arguments.insert(address);
            }
            ".reg" => {
                let predicates = tokens.peek() == Some(".pred");
                tokens.type_name()?;
                self.registers(tokens, predicates)?;
            }
            // CUDA's half-precision headers leave the space out.
            _ if first.starts_with(".reg.") => self.registers(tokens, first == ".reg.pred")?,
            "@" => {
                let (when, guard, opcode) = (!tokens.accept("!"), tokens.take()?, tokens.take()?);
                self.guarded(guard, when, opcode, &tokens.list(";", Tokens::operand)?)?;
            }
            label if tokens.accept(":") => self.label(label)?,
            opcode => self.instruction(opcode, &tokens.list(";", Tokens::operand)?)?,
        }
        Ok(())
    }

    fn registers(&mut self, tokens: &mut Tokens<'_>, predicates: bool) -> Parsed {
        let names = tokens.list(";", |tokens| {
            let name = tokens.take()?;
            if !tokens.accept("<") {
                return Ok(vec![name.to_owned()]);
            }
            let names = (0..tokens.number()?).map(|index| format!("{name}{index}")).collect();
            tokens.expect(">").map(|()| names)
        })?;
        for name in names.into_iter().flatten() {
            let register = self.declare_register(name);
            self.predicates.extend(predicates.then_some(register));
        }
        Ok(())
    }

    /// An instruction under `@guard` or `@!guard` becomes a branch around it.
    fn guarded(&mut self, guard: &str, when: bool, opcode: &str, operands: &[Operand<'_>]) -> Parsed {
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

    fn instruction(&mut self, opcode: &str, operands: &[Operand<'_>]) -> Parsed {
        let parts: Vec<&str> = opcode.split('.').collect();
        match (parts.as_slice(), operands) {
            (["bra"] | ["bra", "uni"], [Operand::Name(label)]) => self.branch(ZERO, false, label),
            (["ret"], []) if !self.calls.is_empty() => self.branch(ZERO, false, RETURN),
            (["ret" | "exit"], []) => self.emit(Action::Exit, &[], &[]),
            (["call"] | ["call", "uni"], _) => self.call(operands)?,
            (["trap"], []) => self.emit(Action::Trap, &[], &[]),
            (["ld" | "ldu" | "st" | "atom" | "red" | "cp" | "prefetch" | "membar" | "fence", ..], _) => {
                self.memory(&parts, operands)?;
            }
            (["bar" | "barrier" | "shfl" | "vote" | "redux" | "activemask", ..], _) => {
                self.collective(&parts, operands)?;
            }
            (["mma" | "ldmatrix" | "movmatrix", ..], _) => self.matrix(&parts, operands)?,
            _ => self.arithmetic(&parts, operands)?,
        }
        Ok(())
    }

    /// Inlines a function.
    fn call(&mut self, operands: &[Operand<'_>]) -> Parsed {
        let (results, name, arguments): (&[_], _, &[_]) = match operands {
            [Operand::List(results), Operand::Name(name), Operand::List(arguments)] => {
                (results, name, arguments)
            }
            [Operand::Name(name), Operand::List(arguments)] => (&[], name, arguments),
            _ => return Err(UNKNOWN.into()),
        };
        if *name == "__assertfail" {
            self.emit(Action::Trap, &[], &[]);
            return Ok(());
        }
        let start = self.module.functions.get(*name).filter(|_| self.calls.len() < DEEPEST_CALL);
        let start = start.ok_or_else(|| format!("`{name}` is recursive, or not in this module"))?;
        let mut tokens = Tokens::new(&self.module.text, *start);
        let mut formals = parameters(&mut tokens)?;
        tokens.take()?;
        formals.extend(parameters(&mut tokens)?);
        let actuals = [self.sources(results)?, self.sources(arguments)?].concat();
        if formals.len() != actuals.len() {
            return Err(format!("`{name}` has {} parameters and results", formals.len()));
        }
        while tokens.take()? != "{" {}
        self.scopes.push(formals.into_iter().map(|formal| formal.name).zip(actuals).collect());
        self.calls.push(self.kernel.ops.len());
        self.block(&mut tokens)?;
        self.label(RETURN)?;
        self.calls.pop();
        self.scopes.pop();
        Ok(())
    }
}
